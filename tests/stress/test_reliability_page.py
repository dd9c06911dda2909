"""The page on reliability names only tests and benchmarks that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reliability.md").read_text(encoding="utf-8")


def defined_under(folder):
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("test_*.py"))
    return set(re.findall(r"^(?:async )?def (test_\w+)", "\n".join(sources), re.MULTILINE))


def test_the_tests_that_it_names_exist():
    named = set(re.findall(r"\btest_\w+", PAGE))
    assert len(named) > 50
    assert named - defined_under("tests") == set()


def test_those_that_need_a_gpu_are_marked():
    named, marked = (set(re.findall(rf"`(test_\w+)`{mark}", PAGE)) for mark in ("", "†"))
    assert marked == named & defined_under("tests/gpu")


def test_the_benchmarks_that_it_names_exist():
    named = re.findall(r"python -m benchmarks (\w+)", PAGE)
    assert named
    assert [name for name in named if not (ROOT / f"benchmarks/{name}.py").exists()] == []
