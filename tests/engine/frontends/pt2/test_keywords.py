"""Inputs that were exported by keyword cannot be swapped by position."""

import copy
import json
import pickle

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import assert_same, calls_of, edited, path_of

REFUSAL = r"'[xy]' and '[xy]' were exported by keyword.*pass them by name"
X, Y = np.ones((2, 3), np.float32), np.zeros((2, 3), np.float32)
ROUTES = {
    "as it is": lambda graph: graph,
    "copy": ab.Graph.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda graph: pickle.loads(pickle.dumps(graph)),
    "text": lambda graph: ab.parse(str(graph), graph.constants),
    "split": lambda graph: ab.split(graph, ["cpu"])[0],
}


def difference(x="float32[n, 3]", y="float32[n, 3]"):
    return ab.parse(
        f"anabranch format 1 graph(%x: {x} @keyword, %y: {y} @keyword):"
        "%z: float32[n, 3] = torch.ops.aten.sub.Tensor(%x, %y) return(%z)"
    )


def test_an_archive_marks_its_keywords():
    def by_keyword(program):
        call = program["graph_module"]["module_call_graph"][0]["signature"]
        version, spec = json.loads(call["in_spec"])
        positional, keywords = spec["children_spec"]
        keywords["children_spec"], positional["children_spec"] = positional["children_spec"], []
        keywords["context"] = json.dumps(call["forward_arg_names"])
        call["in_spec"] = json.dumps([version, spec])

    graph, call = ab.load(edited("derived_sizes", by_keyword)), calls_of("derived_sizes")[0]
    named = dict(zip((value.name for value in graph.inputs), call["args"], strict=True))
    assert_same(ab.interpret(graph, **named), call["result"])
    with pytest.raises(ab.InputError, match="exported by keyword"):
        ab.interpret(graph, *call["args"])


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_keywords_that_look_alike_go_only_by_name(engine, route):
    program = engine.compile(route(difference()))
    assert_same(program(y=Y, x=X), X - Y)
    with pytest.raises(ab.InputError, match=REFUSAL):
        program(Y, X)


def test_a_position_serves_where_no_other_input_could_be_meant():
    assert_same(ab.interpret(difference(), X, y=Y), X - Y)
    assert_same(ab.interpret(difference(y="float32[3]"), X, Y[0]), X - Y)
    call = calls_of("nested")[0]
    answer = ab.interpret(ab.load(path_of("nested")), *call["args"], *call["kwargs"].values())
    assert_same(answer, call["result"])


def test_dtypes_do_not_tell_keywords_apart():
    with pytest.raises(ab.InputError, match=REFUSAL):
        ab.interpret(difference(y="int64[n, 3]"), [[1, 2, 3]], [[4, 5, 6]])


def test_a_graph_that_takes_in_another_cannot_swap_them():
    graph = difference()
    assert_same(ab.interpret(ab.trace(lambda a, b: graph(y=b, x=a), X, Y), X, Y), X - Y)
    with pytest.raises(ab.GraphError, match=REFUSAL):
        ab.trace(lambda a, b: graph(a, b), X, Y)
    with pytest.raises(ab.GraphError, match=REFUSAL):
        ab.Graph().inline(graph, [X, Y])


def test_a_batcher_and_a_pipeline_cannot_swap_them(engine):
    program = engine.compile(difference())
    batcher = ab.Batcher(program, max_size=4, max_delay=0)
    assert_same(batcher.submit(y=Y, x=X).result(30), X - Y)
    with pytest.raises(ab.InputError, match=REFUSAL):
        batcher.submit(Y, X)
    pipeline = ab.Pipeline(engine, [program])
    assert_same(list(pipeline.map([{"y": Y, "x": X}])), [X - Y])
    with pytest.raises(ab.InputError, match=REFUSAL):
        list(pipeline.map([(Y, X)]))
