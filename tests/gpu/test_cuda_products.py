"""Matrix products on CUDA give the CPU's answer, rounded once, with no copy of their weights."""

from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.matching import aten
from anabranch.engine.ops.aten.products import linear, matmul
from tests.engine.kernels.helpers import Builder
from tests.gpu.launches import FLOATS, Call, assert_close, launches_of, normal, spoilt
from tests.rigs import gpus

# Each operator's operands, and its launches.
FAMILY = {
    "linear": ([(2, 5, 8), (6, 8), (6,)], 2),
    "addmm": ([(5, 1), (5, 8), (8, 6)], 2),
    "addmv": ([(1,), (5, 8), (8,)], 2),
    "baddbmm": ([(5, 6), (3, 5, 8), (3, 8, 6)], 2),
    "addbmm": ([(6,), (3, 5, 8), (3, 8, 6)], 5),
    "bmm": ([(3, 5, 8), (3, 8, 6)], 1),
    "mm": ([(5, 8), (8, 6)], 1),
    "mv": ([(5, 8), (8,)], 1),
    "dot": ([(8,), (8,)], 2),
    "inner": ([(2, 5, 8), (6, 8)], 1),
    "bilinear": ([(5, 4), (5, 8), (6, 4, 8), (6,)], 6),
}


@pytest.fixture
def call(engine):
    return partial(Call, engine)


def operands(shapes, dtype="f4"):
    return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("c8")], ids=str)
@pytest.mark.parametrize("name", list(FAMILY))
def test_each_operator_and_dtype(call, name, dtype):
    shapes, launches = FAMILY[name]
    call(name, *operands(shapes, dtype)).check(launches)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(("beta", "alpha"), [(0.5, -2), (0, 1), (1, 0)])
@pytest.mark.parametrize("which", [0, 1])
def test_factors_with_nan_and_infinities(call, dtype, beta, alpha, which):
    given = operands([(5, 6), (5, 8), (8, 6)], dtype)
    given[which] = spoilt(given[which])
    call("addmm", *given, beta=beta, alpha=alpha).check()


@pytest.mark.parametrize(
    ("left", "right", "launches"),
    [
        ((5, 8), (2, 3, 8, 6), 1),
        ((2, 3, 5, 8), (8, 6), 1),
        ((2, 3, 5, 8), (1, 1, 8, 6), 1),
        ((8,), (2, 3, 8, 6), 1),
        ((2, 3, 5, 8), (8,), 1),
        ((2, 3, 5, 8), (2, 1, 8, 6), 1),
        ((2, 3, 5, 8), (3, 8, 6), 3),
        ((3, 5, 8), (2, 3, 8, 6), 3),
        ((2, 1, 4, 5, 8), (3, 4, 8, 6), 4),
        ((3, 1, 1), (3, 1, 1), 1),
    ],
    ids=str,
)
def test_broadcasts(call, left, right, launches):
    for dtype in FLOATS[:2]:
        call("matmul", *operands([left, right], dtype)).check(launches)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_a_traced_broadcast(engine, dtype):
    left, right = operands([(5, 8), (2, 3, 8, 6)], dtype)
    graph = ab.Graph()
    graph.output(graph.call(np.matmul, graph.input("left"), graph.input("right")))
    program, given = engine.compile(graph, device="cuda:0"), ab.to_device((left, right), "cuda:0")
    assert_close(program(*given), np.matmul(left, right))
    assert launches_of(program, *given) == 1


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    ("equation", "shapes", "launches"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 6, 8)], 1),
        ("ibh,hnd->ibnd", [(5, 2, 8), (8, 3, 4)], 1),
        ("...qd,...kd->k...q", [(2, 3, 5, 8), (3, 6, 8)], 3),
        ("ij,ij->", [(5, 8), (5, 8)], 1),
        ("...i,...i->", [(5, 8), (8,)], None),
        ("ii,ij->j", [(5, 5), (5, 8)], None),
        ("ij,jk->i", [(5, 8), (8, 6)], None),
        ("bij,bjk->bik", [(1, 5, 8), (3, 8, 6)], None),
    ],
)
def test_einsum(engine, equation, shapes, launches, dtype):
    graph, inputs = ab.Graph(), operands(shapes, dtype)
    graph.output(graph.call(aten("einsum"), equation, [graph.input("a"), graph.input("b")]))
    program, given = engine.compile(graph, device="cuda:0"), ab.to_device(inputs, "cuda:0")
    assert_close(program(*given), ab.interpret(graph, *inputs))
    assert launches is None or launches_of(program, *given) <= launches


def test_tensordot(call):
    call("tensordot", *operands([(2, 5, 8), (5, 8, 6)], "f2"), [1, -1], [0, 1]).check(launches=1)
    call("tensordot", *operands([(5, 2, 8), (8, 6, 5)], "f2"), [0, 2], [2, 0]).check(launches=3)
    call("tensordot", *operands([(2, 1), (5, 6)], "f2"), [1], [0]).check()
    call("inner", *operands([(2, 5), ()], "f2")).check()


def test_a_bias_joins_the_group_after_it(engine):
    b, (x, weight, bias) = Builder(), operands(FAMILY["linear"][0])
    graph = b.finish(b.gelu(b.linear(b.input(x), weight, bias)))
    program, given = engine.compile(graph, device="cuda:0"), ab.to_device(x, "cuda:0")
    assert_close(program(given), ab.interpret(graph, x))
    assert launches_of(program, given) == 2


def test_strided_operands(call):
    left, right = operands([(3, 8, 8), (3, 8, 8)])
    call("bmm", left.swapaxes(1, 2), right.swapaxes(1, 2)).check(launches=1)
    call("bmm", left[:, 1:4, 2:7], right.swapaxes(0, 1)[:3].swapaxes(1, 2)[:, :5]).check(launches=1)
    call("bmm", left, np.broadcast_to(right[0], right.shape)).check(launches=1)
    call("bmm", left[::-1], right[:, :, ::2]).check(launches=3)
    call("bmm", left[:, ::-1], np.broadcast_to(right[0, 0], right.shape)).check(launches=3)
    call("mv", left[0], right[0, :, 3]).check(launches=1)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("sizes", [(0, 5, 8, 6), (3, 0, 8, 6), (3, 5, 0, 6), (3, 5, 8, 0)], ids=str)
def test_empty_axes(call, dtype, sizes):
    b, m, k, n = sizes
    call("linear", *operands([(b, m, k), (n, k), (n,)], dtype)).check()
    call("baddbmm", *operands([(n,), (b, m, k), (b, k, n)], dtype)).check()
    call("addbmm", *operands([(n,), (b, m, k), (b, k, n)], dtype)).check()
    call("matmul", *operands([(m, k), (b, k, n)], dtype)).check()


def test_unusual_biases(call):
    for shapes in [(2, 5, 8), (6, 8), (5, 6)], [(8,), (6, 8), ()], [(5, 8), (8,), ()]:
        call("linear", *operands(shapes, "f2")).check()
    call("linear", *operands([(5, 8), (6, 8)], "f2"), normal(6)).check()


def test_operands_that_do_not_fit(call):
    call("mm", *operands([(5, 8), (7, 6)])).check_error()
    call("bmm", *operands([(2, 5, 8), (3, 8, 6)])).check_error()
    call("linear", *operands([(5, 8), (6, 8), (5,)])).check_error()
    call("addmm", *operands([(1, 5, 6), (5, 8), (8, 6)])).check_error()
    call("mm", normal(5, 8), normal(8, 6, dtype="f2")).check_error()


def test_half_weights_are_not_copied(cupy):
    x, weight = ab.to_device(operands([(2, 1, 256), (2, 256, 256)], "f2"), "cuda:0")
    sizes, allocate = [], cupy.cuda.get_allocator()
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or allocate(size)):
        linear(cupy, x, weight[0], weight[0, 0])
        matmul(cupy, x, weight.swapaxes(1, 2))
        matmul(cupy, cupy.stack([x, x, x]), weight)
    assert 0 < max(sizes) <= 3 * x.nbytes


def test_a_product_follows_the_current_stream(rig, cupy):
    x = cupy.zeros((4, 4), "f2")
    matmul(cupy, x + 0, x)  # The handle has now been on another stream.
    cupy.cuda.Device().synchronize()
    with ab.Stream(rig.device):
        rig.lag()
        assert (ab.to_host(matmul(cupy, x + 1, x + 2)) == 8).all()


def test_each_gpu_has_its_own_handle_and_kernels(engine):
    if len(gpus()) < 2:
        pytest.skip("needs two GPUs")
    b, (x, weight) = Builder(), operands([(2, 3, 5, 5), (4, 3, 3, 3)])
    graph = b.finish(b.max_pool2d(b.conv2d(b.input(x), weight), [2, 2]))
    for device in gpus()[:2] * 2:
        assert_close(engine.compile(graph, device=device)(x), ab.interpret(graph, x))


def test_a_product_refuses_a_capture(cupy):
    x = cupy.ones((4, 4), "f2")
    matmul(cupy, x, x)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(NotImplementedError, match="cuBLAS"):
                matmul(cupy, x, x)
        finally:
            stream.end_capture()
