"""The Python in the README and the manual runs. The blocks of a page share their names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The page on models needs PyTorch, so an oracle test runs it.
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if page.name != "models.md" and "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    subprocess.run([sys.executable, "-W", "error", "-c", "\n".join(blocks)], check=True, cwd=ROOT)


def test_the_way_through_the_code_names_files_and_functions_that_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"`((?:api|devices|futures|engine|tests)/[\w./]*)`", text))
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(?:\w+\.)?(\w+)`(?:\s+in|,\s+of)\s+`([\w/]+\.py)`", text):
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text("utf-8")), (name, path)
