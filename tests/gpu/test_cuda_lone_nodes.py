"""A node that no rewrite reaches is one launch too: untyped, in place, or with rewrites off."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.matching import aten
from anabranch.engine.ir.types import ANY
from tests.engine.compiler.replay.helpers import WARM
from tests.engine.kernels.helpers import Builder
from tests.gpu.launches import BFLOAT16, Call, assert_close, launches, normal, queued_by, spoilt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IMAGE = (2, 4, 3, 5)
# A tuple is the shape of an array.
CALLS = {
    "add.Tensor": (IMAGE, (5,)),
    "gelu": (IMAGE,),
    "softmax.int": (IMAGE, 1),
    "layer_norm": (IMAGE, [5], (5,), (5,)),
    "group_norm": (IMAGE, 2, (4,), None),
    "batch_norm": (IMAGE, (4,), (4,), (4,), (4,), False, 0.1, 20.0, False),
}


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_an_untyped_node(engine, name, dtype):
    args = [normal(*arg, dtype=dtype) if type(arg) is tuple else arg for arg in CALLS[name]]
    Call(engine, name, spoilt(args[0]), *args[1:]).check(launches=1)


def test_an_untyped_node_follows_its_operands(engine):
    graph = ab.Graph()
    graph.output(graph.call(aten("mul.Tensor"), graph.input("x"), graph.input("y")))
    program, x = engine.compile(graph, device="cuda:0"), normal(3, 4, dtype="f2")
    others = [x, x[:, :1], 0.1, 7, True, normal(4), np.arange(4), np.array(0.1), x[:0, None]]
    for pair in [*((x, y) for y in others), (x[0, 0, ...], x), (np.arange(4), 2)]:
        assert_close(program(*pair), ab.interpret(graph, *pair))
    with pytest.raises(ValueError, match="broadcast"):
        program(x, x.T)


@pytest.mark.parametrize("option", [{"optimize": False}, {"memory_limit": 1 << 20}], ids=str)
def test_a_norm_with_unread_statistics_and_no_rewrites(engine, option):
    graph, x = ab.Graph(), normal(*IMAGE, dtype="f2")
    arguments = {"normalized_shape": [5], "weight": None, "bias": None, "eps": 1e-5}
    arguments["input"] = graph.input("x")
    graph.output(graph.insert(aten("native_layer_norm"), arguments, [ANY] * 3).outputs[0])
    program = engine.compile(graph, device="cuda:0", **option)
    assert_close(program(x), ab.interpret(graph, x))
    assert launches(queued_by(program, x)) == 1


def test_a_norm_whose_statistics_are_read_keeps_them(engine):
    Call(engine, "native_layer_norm", normal(*IMAGE, dtype="f2"), [5], None, None, 1e-5).check()


WRITES = {
    "plain": (lambda b, x: b.add___Tensor(x, normal(40, dtype="f2")), 1),
    "with itself": (lambda b, x: b.mul___Tensor(x, x), 1),
    "through a view": (lambda b, x: b.gelu_(b.slice__Tensor(x, 1, 0, 9)), 2),
    "overlapping": (lambda b, x: b.sub___Tensor(x, b.t(x)), 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_an_input(engine, name):
    (write, count), b, x = WRITES[name], Builder(), normal(40, 40, dtype="f2")
    graph = b.finish(write(b, b.input(x.copy())))
    program, written = engine.compile(graph, device="cuda:0"), ab.to_device(x, "cuda:0")
    assert_close(program(written), ab.interpret(graph, x))
    assert_close(written, x)
    assert launches(queued_by(program, written)) == count


def test_a_write_that_does_not_fit_is_still_refused(engine):
    Call(engine, "add_.Tensor", normal(4, dtype="f2"), normal(3, 4, dtype="f2")).check_error()


def test_they_are_replayed(engine):
    graph, x = ab.Graph(), normal(3, 4, dtype="f2")
    value = graph.input("x")
    for _ in range(6):
        value = graph.call(aten("gelu"), value)
    graph.output(value)
    program = engine.compile(graph, device="cuda:0", capture=True)
    assert queued_by(program, x, warm_up=WARM)["replayed fused"] == 6
    assert_close(program(-x), ab.interpret(graph, -x))
