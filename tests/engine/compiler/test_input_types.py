import dataclasses
import enum
import re
from typing import NamedTuple

import numpy as np
import pytest

import anabranch as ab
from anabranch import ir


class Mode(enum.Enum):
    FAST = 1


class Pair(NamedTuple):
    count: int
    rate: float


@dataclasses.dataclass
class Layer:
    weight: object


LAYER = ir.ObjectType(Layer, {"weight": ir.TensorType("float32")})


def identity(type_):
    graph = ab.Graph()
    graph.output(graph.input("x", type_))
    return graph


@pytest.mark.parametrize(
    ("type_", "given", "expected"),
    [
        (None, None, None),
        (bool, np.True_, True),
        (int, np.int8(3), 3),
        (float, 3, 3.0),
        (complex, 1.5, 1.5 + 0j),
        (str, "a", "a"),
        (ir.ScalarType(float, ir.Symbol("s", 0, 1)), 0.5, 0.5),
        (ab.Device, "sim:1", ab.Device("sim:1")),
        (np.dtype, np.float32, np.dtype("float32")),
        (int | None, None, None),
        (float | None, 1, 1.0),
        (list[float], (1, 2), [1.0, 2.0]),
        (tuple[int, str], (1, "a"), (1, "a")),
        (Pair, (1, 2), Pair(1, 2.0)),
        (dict[str, float], {"a": 1}, {"a": 1.0}),
        (ir.DictType({"a": ir.ScalarType(int)}), {"a": 1}, {"a": 1}),
        (Mode, Mode.FAST, Mode.FAST),
        (Layer, Layer(1), Layer(1)),
        (ir.LiteralType(float("nan")), float("nan"), float("nan")),
    ],
)
def test_a_value_of_the_right_type_arrives_as_pythons_own(engine, type_, given, expected):
    graph = identity(type_)
    assert repr(ab.interpret(graph, given)) == repr(expected)
    assert repr(engine.compile(graph)(given)) == repr(expected)


@pytest.mark.parametrize(
    ("type_", "given", "message"),
    [
        (None, 0, "expected None, got 0"),
        (bool, 1, "expected bool, got 1"),
        (int, True, "expected int, got True"),
        (int, 1.0, "expected int, got 1.0"),
        (float, "1", "expected float, got str"),
        (str, None, "expected str, got None"),
        (ir.ScalarType(float, ir.Symbol("s", 0, 1)), 1.5, "is 1.5, but expected from 0 to 1"),
        (ab.Device, "tpu", "expected Device, got str"),
        (np.dtype, None, "expected DType, got None"),
        (np.dtype, "wide", "expected DType, got str"),
        (np.float32, np.ones(2), "expected float32, got float64[2]"),
        (ir.TensorType("float64", ("n", "n")), np.ones((2, 3)), "axis 1 is 3, but expected 2"),
        (int | None, "a", "expected int, got str"),
        (list[int], 3, "expected list[int, ...], got 3"),
        (list[int], [1, "a"], "input 'x'[1]: expected int, got str"),
        (Pair, (1,), "expected Pair[int, float], got a tuple of 1"),
        (dict[str, int], {1: 1}, "expected keys of the type str, got 1"),
        (dict[str, int], {"a": None}, "input 'x'['a']: expected int, got None"),
        (Mode, 1, "expected Mode, got 1"),
        (LAYER, 3, "expected Layer(weight: float32), got 3"),
        (LAYER, Layer(np.ones(1)), "input 'x'.weight: expected float32, got float64[1]"),
        (LAYER, Layer([1.0]), "an attribute is never converted"),
        (ir.ObjectType(object, {"a": ir.Type()}), Layer(1), "without the attribute 'a'"),
        (ab.Future[int], "a", "expected int, got str"),
        (ab.Lazy[int], "a", "expected int, got str"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(engine, type_, given, message):
    graph = identity(type_)
    with pytest.raises(ab.InputError, match=re.escape(message)):
        ab.interpret(graph, given)
    with pytest.raises(ab.InputError, match=re.escape(message)):
        engine.compile(graph)(given)


def test_an_optional_input_may_be_omitted():
    assert ab.interpret(identity(int | None)) is None


def test_a_list_that_needs_no_conversion_is_the_callers_own():
    items = [1, 2]
    assert ab.interpret(identity(list[int]), items) is items


@pytest.mark.parametrize("type_", ["float32", 3, int | str, int | str | None])
def test_what_is_no_type_is_refused(type_):
    with pytest.raises(ab.GraphError, match="type"):
        ab.Graph().input("x", type_)


@pytest.mark.parametrize("type_", [ab.Future[int], ab.Lazy[int]])
def test_a_future_or_its_value_can_be_waited_for(engine, type_):
    graph = ab.Graph()
    graph.output(graph.call("prim.Wait", graph.input("x", type_)))
    for given in (3, engine.submit(int, "3"), ab.Lazy(int, "3")):
        assert ab.interpret(graph, given) == engine.compile(graph)(given) == 3


def test_a_size_that_differs_names_the_input_that_set_it(engine):
    graph = ab.Graph()
    x = graph.input("x", ir.TensorType("float64", (2, "n")))
    y = graph.input("y", ir.TensorType("float64", ("n",)))
    graph.output(graph.call("numpy.add", x, y))
    message = "input 'y': axis 0 is 4, but expected 3, to match axis 1 of input 'x'"
    with pytest.raises(ab.InputError, match=message):
        engine.compile(graph)(np.ones((2, 3)), np.ones(4))


@pytest.mark.parametrize("rows", [2, 2_000_000])
def test_a_call_converts_its_inputs_once_on_whichever_thread_it_runs(engine, monkeypatch, rows):
    program = engine.compile(ab.trace(np.sort, np.ones(2, np.int64), dynamic={"a": [0]}))
    signature, checks = program.compiled.signature, []
    accept = signature.accept
    monkeypatch.setattr(signature, "accept", lambda values: checks.append(1) or accept(values))
    answer = program(np.arange(rows, dtype=np.int32)[::-1])
    np.testing.assert_array_equal(answer, np.arange(rows, dtype=np.int64), strict=True)
    assert checks == [1]
