"""Generated kernels: halves, norms along any axes and strided operands, each in one launch."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import anabranch as ab
from anabranch.engine.ir.matching import aten
from anabranch.engine.ir.types import ANY, type_of
from anabranch.engine.kernels.cuda import launching as cuda
from tests.engine.kernels.helpers import Builder, far_batch_norm
from tests.gpu.launches import launches, queued_by

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
halves = pytest.mark.parametrize("dtype", [np.float16, bfloat16])


def values(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(1, 3, shape).astype(dtype)


def awkward_pair(dtype):
    """Every pair of the edge values, and ordinary ones."""
    edges = np.array([0, np.inf, np.nan, 1, 0.1, 2048, 300, 3e-7, 6e4], np.float32)
    edges = np.concatenate([edges, -edges])
    pairs = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return tuple(np.hstack([pairs, values("f4", 2, 700)]).astype(dtype).reshape(2, 32, 32))


def built(build, *inputs):
    builder = Builder()
    return builder.finish(build(builder, *map(builder.input, inputs)))


def check(engine, graph, *inputs, ulps=0, floor=0):
    """It gives the CPU's answer in one launch. `floor` allows for terms that cancel."""
    program = engine.compile(graph, device="cuda:0")
    actual, expected = ab.to_host(program(*inputs)), ab.interpret(graph, *inputs)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    eps = float(finfo(expected.dtype).eps) if ulps else 0
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_allclose(actual, expected, rtol=ulps * eps, atol=floor)
    zeros = (actual == 0) & (expected == 0) & (not floor)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
    assert launches(queued_by(program, *inputs, warm_up=0)) == 1


EXACT = {
    "add": lambda b, x, y: b.add__Tensor(x, y),
    "each step is rounded": lambda b, x, y: b.sub__Tensor(b.add__Tensor(x, y), x),
    "in place": lambda b, x, y: b.relu_(b.add___Tensor(b.neg(x), y)),
    "alpha is not": lambda b, x, y: b.add__Tensor(x, y, 0.1),
    "numbers are not": lambda b, x, y: b.div__Scalar(b.mul__Scalar(x, 1e5), 3.3),
    "comparisons round numbers": lambda b, x, y: b.eq__Scalar(x, 0.1),
    "masks": lambda b, x, y: b.masked_fill__Scalar(b.relu(x), b.lt__Tensor(x, y), -np.inf),
    "bounds": lambda b, x, y: b.maximum(b.clamp(x, -0.1, 0.3), y),
    "conversions": lambda b, x, y: b.to__dtype(
        b.mul__Scalar(b.to__dtype(x, np.dtype("f8")), 1.001), x.type.dtype
    ),
}


@halves
@pytest.mark.parametrize("build", EXACT.values(), ids=EXACT)
def test_halves_are_rounded_where_the_cpu_rounds_them(engine, build, dtype):
    pair = awkward_pair(dtype)
    check(engine, built(build, *pair), *pair)


@halves
def test_integers_are_rounded_before_they_meet_halves(engine, dtype):
    inputs = np.full(8, -2048, dtype), np.arange(2045, 2053)
    check(engine, built(lambda b, x, n: b.add__Tensor(x, n), *inputs), *inputs)


NUMPY = {
    "arithmetic": lambda x, y, k: (x * 0.1 + y) / k - x,
    "comparisons": lambda x, y, k: np.where((x == 0.1) | (y == k), x, y),
    "extremes": lambda x, y, k: np.minimum(np.maximum(x, y), -y),
}


@halves
@pytest.mark.parametrize("function", NUMPY.values(), ids=NUMPY)
def test_numpys_halves_round_their_numbers_too(engine, function, dtype):
    inputs = *awkward_pair(dtype), 0.1
    check(engine, ab.trace(function, *inputs), *inputs)


def test_numpys_clip_and_reductions_take_float16(engine):
    x, y = awkward_pair(np.float16)
    check(engine, ab.trace(lambda x, y: -np.clip(x, y, 1), x, y), x, y)
    centre = ab.trace(lambda x: x - x.mean(-1, keepdims=True) + x.max(-1, keepdims=True), x)
    check(engine, centre, x, ulps=1)


def test_a_number_that_does_not_fit_a_half_is_still_refused(engine):
    x = np.ones(4, np.float16)
    graph = built(lambda b, x: b.masked_fill__Scalar(x, b.gt__Scalar(x, 0), 1.0), x)
    graph.outputs[0].producer.attributes["value"] = 1e9
    with pytest.raises(OverflowError):
        engine.compile(graph, device="cuda:0")(x)


IMAGE, CHANNELS = (3, 6, 5, 7), [(6,)] * 4
NORMS = {
    "gelu": (lambda b, x: b.gelu(x), IMAGE),
    "silu": (lambda b, x: b.silu(x), IMAGE),
    "softmax": (lambda b, x: b.softmax__int(x, -1), IMAGE),
    "softmax to float32": (lambda b, x: b.softmax__int(x, -1, np.dtype("f4")), IMAGE),
    "softmax of a vector": (lambda b, x: b.softmax__int(x, 0), (50,)),
    "softmax of long rows": (lambda b, x: b.softmax__int(x, 1), (2, 20_001)),
    "softmax of channels": (lambda b, x: b.softmax__int(x, 1), IMAGE),
    "softmax of a few columns": (lambda b, x: b.log_softmax__int(x, 0), (70, 3)),
    "layer_norm": (lambda b, x, w, c: b.layer_norm(x, [7], w, c), IMAGE, (7,), (7,)),
    "layer_norm of planes": (lambda b, x, w: b.layer_norm(x, [5, 7], w), IMAGE, (5, 7)),
    "rms_norm": (lambda b, x, w: b.rms_norm(x, [7], w), IMAGE, (7,)),
    "group_norm": (lambda b, x, w, c: b.group_norm(x, 2, w, c), IMAGE, (6,), (6,)),
    "instance_norm": (
        lambda b, x, w: b.instance_norm(x, w, None, None, None, True, 0.1, 1e-5, False),
        *(IMAGE, (6,)),
    ),
    "batch_norm": (lambda b, *a: b.batch_norm(*a, False, 0.1, 20.0, False), IMAGE, *CHANNELS),
    "batch_norm of rows": (
        lambda b, x, m, v: b.batch_norm(x, None, None, m, v, False, 0.1, 20.0, False),
        *((6, 6), (6,), (6,)),
    ),
    "batch_norm in training": (
        lambda b, *a: b.batch_norm(*a, True, 0.1, 1e-5, False),
        *(IMAGE, *CHANNELS),
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_or_an_activation_is_one_launch(engine, name, dtype):
    build, *shapes = NORMS[name]
    inputs = [values(dtype, *shape, seed=n) for n, shape in enumerate(shapes)]
    is_wide = dtype is np.float32 or "float32" in name
    floor = 1e-7 if "softmax" in name else 1e-5
    check(engine, built(build, *inputs), *inputs, ulps=32 if is_wide else 1, floor=floor)


def test_strided_operands_take_the_generated_kernel(engine):
    x = values("f4", 6, 6)
    check(engine, ab.trace(lambda x: np.tanh(x + x.T) * 2, x), x, ulps=4)
    check(engine, ab.trace(lambda x: x.T[::-1] - x.T.max(-1, keepdims=True), x), x)
    x = values("f2", *IMAGE)
    graph = built(lambda b, x: b.group_norm(b.permute(x, [0, 1, 3, 2]), 3), x)
    check(engine, graph, x, ulps=1, floor=1e-5)


def test_a_kernel_counts_in_64_bits_where_32_would_not_do(engine, monkeypatch):
    monkeypatch.setattr("anabranch.engine.ops.cuda_indexing.MAX_INT", 100)
    x = values("f4", *IMAGE)
    check(engine, built(lambda b, x: b.softmax__int(x, -1), x), x, ulps=32)


FIRST_USE = """
import numpy as np, anabranch as ab
from anabranch.engine.kernels.cuda.launching import DeviceKernel

x = np.ones((4, 4), "f4")
graph = ab.trace(lambda x: np.tanh(x + x.T) * 2, x)
with ab.Engine(threads=1) as engine:
    program = engine.compile(graph, device="cuda:0")
    fused = ab.to_host(program(x))
    DeviceKernel.run = lambda *operands: None  # It declines, and the members are launched.
    assert np.allclose([fused, ab.to_host(program(x))], np.tanh(2) * 2)
"""


def test_a_fused_loops_members_may_be_the_first_kernels_of_a_process():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True, timeout=100)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_large_running_mean_is_subtracted_first(engine, optimize):
    graph, x, expected = far_batch_norm()
    program = engine.compile(graph, device="cuda:0", optimize=optimize)
    np.testing.assert_allclose(ab.to_host(program(x)), expected, rtol=0, atol=1e-5)
    assert launches(queued_by(program, x)) == 1


def test_a_decomposed_instance_norm_is_one_launch(engine):
    graph, x = ab.Graph(), values("f2", *IMAGE)
    arguments = {"weight": None, "bias": None, "training": True, "momentum": 0.1, "eps": 1e-5}
    arguments["input"] = graph.input("x", type_of(x))
    target = aten("_native_batch_norm_legit.no_stats")
    graph.output(graph.insert(target, arguments, [type_of(x), ANY, ANY]).outputs[0])
    check(engine, graph, x, ulps=1, floor=1e-5)


def test_a_few_very_long_rows_are_one_launch(engine, monkeypatch):
    monkeypatch.setattr(cuda, "_LONG_ROW", 10)
    x = values("f2", *IMAGE)
    check(engine, built(lambda b, x: b.group_norm(x, 2), x), x, ulps=1, floor=1e-5)


def test_a_conversion_joins_its_fused_loop(engine):
    x = values("f4", *IMAGE)
    check(engine, built(lambda b, x: b._to_copy(b.lt__Scalar(x, 1), x.type.dtype), x), x)
