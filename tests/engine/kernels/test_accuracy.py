"""Sums and norms of rows whose mean is far larger than their spread."""

import numpy as np
import pytest

import anabranch as ab
from tests.engine.kernels.helpers import (
    Builder,
    check_every_form,
    compiled_calls,
    far_batch_norm,
    normal,
    warm_up,
)

LONG = 60_001


def centred(x):
    return x - x.mean(-1, keepdims=True)


def standardized(x, axes=-1):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def offset_rows(width):
    """The first is constant."""
    spreads = np.float32([0, 1e-3, 1, 1])[:, None]
    return normal(8, 4, width) * spreads + np.float32([1e6 / 3, 100, 4e4, 0])[:, None]


@pytest.mark.parametrize(("dtype", "step"), [(np.float32, 1), (np.float32, 2), (np.float64, -1)])
def test_a_compiled_sum_is_within_a_few_roundings(engine, dtype, step):
    x = np.full((4, LONG * abs(step)), 1e4 / 3, dtype)[:, ::step]
    x[1] += normal(LONG)
    x[2, 700] = np.inf
    with np.errstate(invalid="ignore"):
        program, expected = engine.compile(ab.trace(centred, x)), centred(x)
        warm_up(program, x)
        with compiled_calls() as calls:
            result = program(x)
    assert calls
    np.testing.assert_allclose(result, expected, rtol=0, atol=6 * np.spacing(x[0, 0]))


@pytest.mark.parametrize("width", [300, LONG])
def test_a_layer_norm_in_every_form(engine, width):
    x, b = offset_rows(width), Builder()
    graph = b.finish(b.neg(b.layer_norm(b.input(x), [width])))
    program = engine.compile(graph)
    warm_up(program, x)
    with compiled_calls() as calls:
        compiled = program(x)
    assert calls
    for result in (ab.interpret(graph, x), compiled, engine.compile(graph, jit=False)(x)):
        np.testing.assert_allclose(result, -standardized(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [3, 300, 5000])
def test_the_other_norms_and_the_variance(width, order):
    x, b = offset_rows(width).copy(order), Builder()
    given, settings = b.input(x), (None, None, None, None, True, 0.1, 1e-5, False)
    norms = b.group_norm(given, 4), b.instance_norm(given, *settings)
    graph = b.finish(*norms, b.batch_norm(given, *settings), b.var__correction(given, [-1], 0))
    *norms, variance = ab.interpret(graph, x)
    for result, axes in zip(norms, (-1, -1, (0, 2)), strict=True):
        np.testing.assert_allclose(result, standardized(x, axes), rtol=0, atol=1e-4)
    np.testing.assert_allclose(variance, x.astype(np.float64).var(-1), rtol=1e-4)


def test_a_batch_norm_whose_running_mean_is_large():
    x, b = offset_rows(300), Builder()
    mean, variance = (moment((0, 2), np.float64).astype(x.dtype) for moment in (x.mean, x.var))
    given = b.input(x), None, None, b.input(mean), b.input(variance)
    result = ab.interpret(b.finish(b.batch_norm(*given, False, 0.1, 1e-5, False)), *b.inputs)
    expected = (x.astype(np.float64) - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)


def test_sums_that_share_a_loop_and_sums_that_cannot(engine):
    def moments(x):
        first, second = x.mean(-1, keepdims=True), (x * x).mean(-1, keepdims=True)
        return (x - first) / second + (x * second).sum(-1, keepdims=True) / x.shape[-1]

    for x in (normal(200, 300), normal(40, 1500), normal(40, 3000)[:, ::2]):
        check_every_form(engine, ab.trace(moments, x), x)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_large_running_mean_among_the_weights(engine, device, optimize):
    graph, x, expected = far_batch_norm()
    result = ab.to_host(engine.compile(graph, device=device, optimize=optimize)(x))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)


def test_powers_and_logarithms_that_are_whole_numbers_are_exact(engine):
    def function(x, y):
        power = np.power(x, y)
        return power, np.log10(power), np.log2(power)

    x, y = (np.tile(grid, (40, 1)) for grid in np.meshgrid(np.arange(2.0, 40), np.arange(11.0)))
    program = engine.compile(ab.trace(function, x, y))
    warm_up(program, x, y)
    with compiled_calls() as calls:
        power, decimal, binary = program(x, y)
    assert calls
    exact = x.astype(int) ** y.astype(int)
    np.testing.assert_array_equal(power[exact < 2**53], exact[exact < 2**53])
    np.testing.assert_array_equal(decimal[x == 10], y[x == 10])
    np.testing.assert_array_equal(binary[x == 8], 3 * y[x == 8])
