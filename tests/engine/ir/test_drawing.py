import html
import io
import re
import shutil
import sys
from xml.etree import ElementTree

import graphviz
import numpy as np
import pytest
from matplotlib.image import imread

import anabranch as ab
from anabranch import ir
from tests.engine.frontends.pt2.samples import FOLDER

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


class Picture:
    """DOT, read back: the lines and colour of each box, its frames, and the arrows."""

    def __init__(self, graph, **options):
        self.lines, self.colours, self.frames, self.arrows = {}, {}, {}, set()
        frames = []
        for line in map(str.strip, graph.to_dot(**options).splitlines()):
            if line.startswith("subgraph"):
                frames.append(line)
            elif line == "}":
                frames = frames[:-1]
            elif arrow := re.fullmatch(r"(n\d+) -> (n\d+)", line):
                self.arrows.add(arrow.groups())
            elif box := re.match(r"(n\d+) \[label", line):
                cells = re.findall(r"<td>(.*?)</td>", line)
                self.lines[box[1]] = [html.unescape(re.sub("<.*?>", "", cell)) for cell in cells]
                self.colours[box[1]] = re.search(r'fillcolor="(#\w+)"', line)[1]
                self.frames[box[1]] = tuple(frames)

    def title(self, box):
        return self.lines[box][0].partition("  on ")[0]

    @property
    def titles(self):
        return sorted(map(self.title, self.lines))

    @property
    def flow(self):
        return {(self.title(tail), self.title(head)) for tail, head in self.arrows}

    def __getitem__(self, title):
        (box,) = (box for box in self.lines if self.title(box) == title)
        return box


def layered(layers, nodes_each=4):
    graph = ab.Graph()
    x = graph.input("x")
    for layer in range(layers):
        for part in ("attention", "output"):
            with graph.in_scope(f"layer.{layer}.{part}"):
                for _ in range(nodes_each):
                    x = graph.call(np.sin, x)
    graph.output(x)
    return graph


def chain(length):
    graph = ab.Graph()
    x = first = graph.input("x")
    for _ in range(length):
        x = graph.call(np.add, x, first)
    graph.output(x)
    return graph


def test_arrows_follow_the_data_and_weights_are_named_where_they_are_read():
    graph = ab.Graph()
    x = graph.input("x", ir.TensorType("float32", ("n", 3)))
    scaled = graph.call(np.multiply, x, graph.constant(np.ones(3), "encoder.dense.weight"))
    graph.output(graph.call(np.stack, [scaled, graph.call(np.cos, x)], axis=1))
    picture = Picture(graph)
    assert picture.flow == {
        *(("x", "multiply"), ("x", "cos")),
        *(("multiply", "stack"), ("cos", "stack"), ("stack", "output")),
    }
    assert picture.lines[picture["x"]] == ["x", "float32[n, 3]"]
    assert "dense.weight" in picture.lines[picture["multiply"]]
    assert "axis=1" in picture.lines[picture["stack"]]


def test_a_list_that_is_changed_keeps_its_box():
    graph = ab.Graph()
    items = graph.value_of([])
    graph.insert("prim.Append", {"container": items, "item": graph.input("x")}, [])
    graph.output(items)
    assert Picture(graph).flow == {("ListPack", "Append"), ("x", "Append"), ("ListPack", "output")}


def test_each_device_has_a_colour_of_its_own():
    graph = ab.Graph()
    x = graph.input("x")
    devices = [None, "cpu", "cuda:0", "sim:0", "sim:1", "sim:7", "cuda:9"]
    for number, device in enumerate(devices * 2):
        with graph.on_device(device):
            graph.call(f"op{number}", x)
    picture = Picture(graph)
    colours = [picture.colours[picture[f"op{number}"]] for number in range(14)]
    assert len(set(colours)) == 7
    assert colours[:7] == colours[7:]
    assert picture.lines[picture["op2"]][0] == "op2  on cuda:0"


def test_blocks_are_frames_inside_frames():
    graph = ab.Graph()
    x, flag = graph.input("x"), graph.input("flag", bool)

    def trip(_, y):
        return True, graph.cond(flag, lambda: graph.call(np.sin, y), lambda: graph.call(np.cos, x))

    graph.output(graph.loop(trip, x))
    picture = Picture(graph)
    loop, body, branch, sin, cos = (
        picture.frames[picture[title]] for title in ("Loop", "each trip", "If", "sin", "cos")
    )
    assert (body[:-1], branch[:-1], sin[:-1], cos[:-1]) == (loop, body, branch, branch)
    assert picture.lines[picture["Loop"]] == ["Loop", "true"]  # It has no limit on its trips.
    assert sin == picture.frames[picture["if true"]] != cos
    assert {("x", "cos"), ("each trip", "sin"), ("end of Loop", "output")} <= picture.flow


def test_a_large_graph_folds_as_little_as_keeps_it_legible():
    assert Picture(layered(6)).titles.count("sin") == 48
    assert "layer.11.attention" in Picture(layered(12)).titles
    picture = Picture(layered(40))
    assert ("layer.38", "layer.39") in picture.flow
    assert picture.lines[picture["layer.0"]][1:3] == ["8 nodes", "8 sin"]
    assert Picture(layered(40), depth=99).titles.count("sin") == 320


def test_a_fold_ends_where_the_device_changes():
    graph = layered(2)
    for node in graph.find_nodes(scope="layer.1.output"):
        node.device = ab.Device("sim:1")
    picture = Picture(graph, depth=0)
    folds = [lines[:2] for lines in picture.lines.values() if len(lines) > 1]
    assert folds == [["top level", "12 nodes"], ["top level  on sim:1", "4 nodes"]]


def test_one_scope_is_drawn_with_what_enters_and_leaves_it():
    graph = layered(12, nodes_each=1)
    before, first, last = (node.output.name for node in graph.nodes[1:4])
    picture = Picture(graph, scope="layer.1")
    assert picture.flow == {(before, "sin"), ("sin", "sin"), ("sin", last)}
    assert first not in picture.titles
    with pytest.raises(ab.GraphError, match=r"the scope 'lay' has nothing to draw.*: layer"):
        graph.to_dot(scope="lay")
    with pytest.raises(ValueError, match="depth must be"):
        graph.to_dot(depth=-1)


def test_a_huge_picture_is_refused_before_any_layout(monkeypatch, tmp_path):
    monkeypatch.setattr(graphviz.Digraph, "pipe", lambda *_, **__: pytest.fail("it was laid out"))
    graph = chain(999)
    with pytest.raises(ab.GraphError, match="limited to 1,000 boxes"):
        graph.draw(tmp_path / "huge.png")
    assert not list(tmp_path.iterdir())
    assert "Not drawn: a picture is limited" in graph._repr_mimebundle_()["text/plain"]
    assert len(Picture(graph).lines) == 1001


def test_an_arrow_that_would_slow_the_layout_is_named_in_its_box():
    picture = Picture(chain(300))
    named = {box for box, lines in picture.lines.items() if "reads %x" in lines}
    drawn = {head for tail, head in picture.arrows if tail == picture["x"]}
    assert len(drawn) < 100
    assert len(named) + len(drawn) == len(named | drawn) == 300


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    graph = chain(1)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match="Graphviz's `dot` program"):
        graph.draw(tmp_path / "graph.svg")
    assert "`dot` program" in graph._repr_mimebundle_(include=None, exclude=None)["text/plain"]
    with pytest.raises(ValueError, match=r"must end in \.svg, \.png or \.dot"):
        graph.draw(tmp_path / "graph.jpg")
    assert not list(tmp_path.iterdir())
    graph.draw(tmp_path / "graph.DOT")
    assert (tmp_path / "graph.DOT").read_text() == graph.to_dot()
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="'viz' extra"):
        graph.to_dot()


def texts_in(svg):
    return [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


@needs_dot
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name, name) for name in ('<b>&amp;"x"</b>', "a\\N\\G\\l\\", "{a|b}]]>é😀 &#60;")),
        ('"]; n0 -> n0; //', '"]; n0 -> n0; //'),
        ("\x1b[31m\n\0\ud800\u202e", "\\u001b[31m\\n\\u0000\\ud800\\u202e"),
        ("x" * 100_000, "x" * 47 + "…"),
    ],
    ids=range(6),
)
def test_names_stay_text(name, shown):
    graph = ab.Graph()
    with graph.in_scope(name):
        graph.output(graph.call(name, graph.call(np.sin, graph.input(name))))
    svg = graph.to_svg()
    assert texts_in(svg).count(shown) == (2 if shown.endswith("…") else 3)
    assert svg.count('class="edge"') == 3


@needs_dot
def test_a_png_has_the_devices_colour_and_a_notebook_gets_svg():
    graph = chain(1)
    graph.nodes[0].device = ab.Device("cuda:1")
    picture = Picture(graph)
    pixels = np.round(imread(io.BytesIO(graph.to_png()))[..., :3] * 255)
    colour = list(bytes.fromhex(picture.colours[picture["add"]][1:]))
    assert (pixels == colour).all(axis=-1).mean() > 0.1
    assert "add" in texts_in(graph._repr_mimebundle_()["image/svg+xml"])


@needs_dot
@pytest.mark.parametrize("name", ["branches", "loop", "mapped", "nested", "layers", "writes"])
def test_exported_programs_are_drawn_with_all_their_inputs(name):
    graph = ab.load(FOLDER / f"{name}.pt2")
    for drawn in (graph, ab.passes.place(graph.copy(), "sim:0")):
        assert {value.name for value in graph.inputs} <= set(texts_in(drawn.to_svg()))
