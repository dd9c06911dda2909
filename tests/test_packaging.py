"""What is installed is what the tree holds, and what is promised can be reached."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_listed_packages_are_those_of_the_tree():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    folders = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in setup["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert sorted(setup["packages"]) == sorted(folders)


def test_every_pinned_name_is_reached_from_a_plain_import():
    """In a new process, where no other import has set an attribute on the package."""
    pinned = (ROOT / "tests/public_names.txt").read_text("utf-8").splitlines()
    program = "\n".join(["import anabranch", *(line.partition("(")[0] for line in pinned)])
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_make_quick_has_tests_of_every_package():
    lists = re.findall(r"(?m)^QUICK_\w+ :=((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text("utf-8"))
    named = set(re.split(r"[\s/]", " ".join(lists)))
    packages = {path.parent.name for path in ROOT.glob("engine/*/__init__.py")}
    assert {"devices", "futures", *packages} - named == set()
