import io
import subprocess
import sys

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import FOLDER, assert_answers, path_of

TEXT = """# Größe
graph(%x):
  %y = torch.ops.aten.add.Tensor(self=%x, other=1)
  return(%y)
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_graph_text_loads_whatever_its_name_and_line_ends(tmp_path, encoding, newline):
    path = tmp_path / "graph.pt2"
    path.write_text(TEXT, encoding, newline=newline)
    for source in (path, io.BytesIO(path.read_bytes())):
        assert ab.interpret(ab.load(source), np.arange(2)).tolist() == [1, 2]


def test_a_fault_in_graph_text_names_its_line_and_file(tmp_path):
    path = tmp_path / "graph.txt"
    path.write_text(TEXT.replace("self=%x", "self=%z"), "utf-8")
    with pytest.raises(ab.ParseError, match=r"graph\.txt") as caught:
        ab.load(path)
    assert caught.value.line == 3


@pytest.mark.parametrize(
    "content", [b" \n", b"PKG-INFO", b"not a model", TEXT.encode("latin-1"), TEXT.encode("utf-16")]
)
def test_other_text_is_no_graph(content):
    with pytest.raises(ab.ArchiveError, match=r"no \.pt2 archive, nor graph text in UTF-8"):
        ab.load(io.BytesIO(content))


def test_a_huge_file_of_another_kind_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 28)
    with pytest.raises(ab.ArchiveError, match="past the limit"):
        ab.load(tmp_path / "huge")


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in FOLDER.glob("*.pt2") if "custom" not in path.stem)
)
def test_an_archives_graph_survives_being_saved_as_text(engine, name):
    graph = ab.load(path_of(name))
    assert_answers(engine.compile(ab.load(io.BytesIO(str(graph).encode()), graph.constants)), name)


def test_an_archive_takes_no_constants():
    with pytest.raises(TypeError, match="for graph text"):
        ab.load(path_of("layers"), {"head.bias": np.zeros(2)})


def test_loading_an_archive_imports_nothing_heavy():
    code = "import sys, anabranch; anabranch.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, path_of("layers")]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in modules
    assert not {"lark", "ml_dtypes", "torch"} & set(modules)
