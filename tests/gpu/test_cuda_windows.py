"""Convolutions and pools on CUDA give the CPU's answer, in few launches and with no upload."""

from functools import partial

import numpy as np
import pytest

from anabranch.engine.ops.aten.cuda import convolution, launching
from tests.gpu.launches import FLOATS, Call, normal, spoilt

# The operator, the shapes of its input and weight, its options, and its launches with a bias.
CONVOLUTIONS = {
    "3 x 3": ("conv2d", (2, 3, 7, 6), (5, 3, 3, 3), {"padding": [1, 1]}, 2),
    "1 x 1": ("conv2d", (2, 3, 7, 6), (5, 3, 1, 1), {}, 2),
    "1 x 1, strided": ("conv2d", (2, 3, 7, 6), (5, 3, 1, 1), {"stride": [2, 2]}, 2),
    "1 x 1, padded": ("conv2d", (2, 3, 7, 6), (5, 3, 1, 1), {"padding": [0, 1]}, 2),
    "1 x 1, grouped": ("conv2d", (1, 4, 7, 6), (10, 2, 1, 1), {"groups": 2}, 2),
    "uneven": (
        "conv2d",
        (2, 3, 9, 11),
        (5, 3, 2, 3),
        {"stride": [2, 3], "padding": [3, 0], "dilation": [3, 2]},
        2,
    ),
    "same": ("conv2d.padding", (2, 3, 7, 6), (5, 3, 2, 4), {"padding": "same"}, 2),
    "no batch": ("conv2d", (3, 7, 6), (1, 3, 3, 3), {}, 2),
    "grouped": ("conv2d", (3, 4, 7, 6), (10, 2, 3, 3), {"padding": [1, 1], "groups": 2}, 3),
    "depthwise": ("conv2d", (2, 4, 7, 6), (4, 1, 3, 3), {"padding": [1, 1], "groups": 4}, 1),
    "small groups": ("conv1d", (2, 6, 9), (4, 3, 3), {"stride": [2], "groups": 2}, 1),
    "1-D": ("conv1d", (2, 3, 20), (5, 3, 4), {"stride": [3], "padding": [2]}, 2),
    "3-D": ("conv3d", (2, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"padding": [1, 0, 1]}, 2),
    "transposed": (
        "conv_transpose2d.input",
        (2, 3, 4, 5),
        (3, 5, 3, 2),
        {"stride": [2, 3], "padding": [1, 0], "output_padding": [1, 2], "dilation": [1, 2]},
        2,
    ),
    "transposed, grouped": ("conv_transpose1d", (3, 4, 5), (4, 3, 3), {"groups": 2}, 3),
    "transposed, 3-D": ("conv_transpose3d.input", (1, 2, 2, 3, 2), (2, 3, 2, 2, 3), {}, 2),
}
POOLS = {
    "max": ("max_pool2d", (2, 3, 9, 8), [3, 3], [2, 2], [1, 1]),
    "indices": ("max_pool2d_with_indices", (2, 3, 9, 8), [3, 2], [2, 3], [1, 1], [2, 1], True),
    "indices, 1-D": ("max_pool1d_with_indices", (3, 90), [40], [7], [20]),
    "indices, 3-D": ("max_pool3d_with_indices", (2, 5, 6, 7), [4, 4, 3], [1, 2, 2], [1, 2, 1]),
    "adaptive max": ("adaptive_max_pool2d", (2, 3, 9, 8), [4, 11]),
    "global max": ("adaptive_max_pool2d", (1, 2, 100, 90), [1, 1]),
    "average": ("avg_pool2d", (2, 3, 9, 8), [3, 3], [2, 2], [1, 1], True),
    "average inside": ("avg_pool2d", (3, 9, 8), [3, 3], [2, 2], [1, 1], True, False),
    "divisor": ("avg_pool3d", (1, 2, 4, 5, 6), [2, 2, 2], [], [0, 0, 0], False, True, 3),
    "adaptive average": ("adaptive_avg_pool1d", (2, 3, 10), [4]),
    "global average": ("adaptive_avg_pool2d", (2, 3, 7, 7), [1, 1]),
}


@pytest.fixture
def call(engine):
    return partial(Call, engine)


def layer(case, dtype="f4"):
    name, shape, filters, options, launches = CONVOLUTIONS[case]
    outputs = filters[1] * options.get("groups", 1) if "transpose" in name else filters[0]
    operands = [normal(*sizes, dtype=dtype) for sizes in (shape, filters, (outputs,))]
    return name, operands, options, launches


def reversed_in_memory(x):
    return x.T.copy().T


@pytest.mark.parametrize("case", list(CONVOLUTIONS))
def test_convolutions(call, case):
    name, (x, weight, bias), options, launches = layer(case)
    call(name, x, weight, bias, **options).check(launches)
    call(name, spoilt(x), weight, **options).check(launches)
    call(name, x, spoilt(weight), bias, **options).check()
    call(name, reversed_in_memory(x), reversed_in_memory(weight), bias[::-1], **options).check()


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("case", ["3 x 3", "1 x 1", "grouped", "depthwise", "transposed"])
def test_convolutions_in_each_dtype(call, case, dtype):
    name, operands, options, launches = layer(case, dtype)
    call(name, *operands, **options).check(launches)


@pytest.mark.parametrize("block", [1, 500, 2400])
@pytest.mark.parametrize("case", ["3 x 3", "grouped"])
def test_a_large_convolution_goes_in_blocks(call, monkeypatch, case, block):
    monkeypatch.setattr(convolution, "_BLOCK", block)
    name, (x, *weights), options, _ = layer(case)
    call(name, normal(3, *x.shape[1:]), *weights, **options).check()


def test_kernels_loop_over_what_the_grid_does_not_cover(call, monkeypatch):
    monkeypatch.setattr(launching, "_MAX_BLOCKS", 1)
    for case in ("3 x 3", "depthwise", "transposed"):
        name, operands, options, _ = layer(case)
        call(name, *operands, **options).check()
    for case in ("adaptive max", "indices, 1-D", "global max"):
        name, shape, *settings = POOLS[case]
        call(name, normal(*shape), *settings).check()


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_empty_axes(call, dtype):
    empty, bias = normal(0, 3, 7, 6, dtype=dtype), normal(3, dtype=dtype)
    call("conv2d", empty, normal(3, 3, 3, 3, dtype=dtype), bias, padding=[1, 1]).check()
    call("conv_transpose2d.input", empty, normal(3, 3, 3, 3, dtype=dtype), bias).check()
    call("conv1d", normal(2, 0, 5, dtype=dtype), normal(3, 0, 2, dtype=dtype), bias).check()
    call("max_pool2d_with_indices", empty, [2, 2]).check()
    call("max_pool2d", empty, [2, 2]).check()
    call("avg_pool2d", empty, [2, 2]).check()
    call("adaptive_avg_pool2d", normal(2, 3, 4, dtype=dtype), [0, 2]).check()


def test_windows_that_do_not_fit(call):
    x = normal(2, 4, 3, 3)
    call("conv2d", x, normal(5, 4, 4, 4)).check_error()
    call("conv2d", x, normal(5, 2, 1, 1), groups=2).check_error()
    call("conv2d", x, normal(5, 4, 1, 1), normal(4)).check_error()
    call("max_pool2d", x, [4, 4]).check_error()
    call("max_pool2d", x, [2, 2], [1, 1], [1, 1], [4, 4]).check_error()


@pytest.mark.parametrize("case", list(POOLS))
def test_pools(call, case):
    name, shape, *settings = POOLS[case]
    x = normal(*shape)
    call(name, x, *settings).check(launches=1)
    call(name, reversed_in_memory(spoilt(x)), *settings).check(launches=1)
    # Ties, and several NaN in a window, decide the indices.
    call(name, np.where(x > 1.5, np.nan, x.round()), *settings).check()
    call(name, x.round(), *settings).check()
    call(name, np.full_like(x, -np.inf), *settings).check()


@pytest.mark.parametrize("dtype", [*FLOATS[1:], np.dtype("u1"), np.dtype("i8")], ids=str)
@pytest.mark.parametrize("case", ["indices", "average"])
def test_pools_in_each_dtype(call, case, dtype):
    name, shape, *settings = POOLS[case]
    call(name, (normal(*shape) * 50).astype("i8").astype(dtype), *settings).check(launches=1)


def test_the_average_of_halves_is_not_summed_in_halves(call):
    call("adaptive_avg_pool2d", np.full((1, 2, 9, 9), 6e4, "f2"), [1, 1]).check(launches=1)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_with_its_own_elements(engine, mode):
    x = normal(2, 3, 4, 5, 6, dtype="f2")
    Call(engine, "pad", x, [5, 0, 1, 4, 2, 3], mode).check(launches=1)
    Call(engine, "pad", x[0, 0].T[::-1], [1, 2], mode).check(launches=1)
    Call(engine, "pad", x[0], [-2, 1, 1, -1], mode).check()
    too_wide = Call(engine, "pad", x[0], [7, 0, 0, 0], mode)
    too_wide.check() if mode == "replicate" else too_wide.check_error()
