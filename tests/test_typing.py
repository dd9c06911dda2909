"""mypy and pyright infer the types of results, and accept the Python on the manual's pages."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ONLY_FOR_THE_ORACLE = ("cupy", "cupyx", "scipy", "torch", "transformers")
# Strict, except that the manual's code need not be annotated.
MYPY_SETTINGS = f"""
[mypy]
strict = True
[mypy-{",".join(f"{name}.*" for name in (*ONLY_FOR_THE_ORACLE, "dask", "distributed"))}]
ignore_missing_imports = True
follow_imports = skip
[mypy-pages.*]
disallow_untyped_defs = False
disallow_incomplete_defs = False
disallow_untyped_calls = False
disallow_untyped_decorators = False
"""

pytestmark = pytest.mark.timeout(900)


def code_of(page):
    """Its Python, with each line where it is on the page."""
    text = page.read_text(encoding="utf-8")
    parts = re.split(r"(?<=```python\n)(.*?)(?=```)", text, flags=re.DOTALL)
    return "".join(part if n % 2 else "\n" * part.count("\n") for n, part in enumerate(parts))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    shutil.copy(ROOT / "tests/typing_cases.py", folder)
    (folder / "pages").mkdir()
    (folder / "pages/__init__.py").touch()
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        if (code := code_of(page)).strip():
            (folder / f"pages/{page.stem.replace('-', '_')}.py").write_text(code, encoding="utf-8")
    assert len(list(folder.glob("pages/*.py"))) > 10
    return folder


def check(project, *command, **environment):
    return subprocess.run(
        [sys.executable, "-m", *command],
        cwd=project,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_mypy(project):
    (project / "mypy.ini").write_text(MYPY_SETTINGS)
    done = check(project, "mypy", f"--cache-dir={ROOT / '.mypy_cache/manual'}", ".")
    assert done.returncode == 0, done.stdout + done.stderr


def test_pyright(project):
    settings = {"typeCheckingMode": "standard", "reportUnnecessaryTypeIgnoreComment": "error"}
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
    # With this it uses the copy in its wheel, and asks no server for a newer one.
    offline = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = check(project, "pyright", "--outputjson", "--pythonpath", sys.executable, **offline)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    absent = re.compile(rf'Import "({"|".join(ONLY_FOR_THE_ORACLE)})\b')
    errors = [
        f"{Path(found['file']).name}:{found['range']['start']['line'] + 1}: {found['message']}"
        for found in report["generalDiagnostics"]
        if found["severity"] == "error" and not absent.match(found["message"])
    ]
    assert report["summary"]["filesAnalyzed"] > 10
    assert not errors, "\n".join(errors)
