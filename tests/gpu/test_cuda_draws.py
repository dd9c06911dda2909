"""A draw is one kernel without state. It has the right distribution, and follows the seed."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import anabranch as ab
from anabranch.engine.ir.matching import aten
from anabranch.engine.ops import draws
from tests.gpu.launches import launches, queued_by

SIZE, FLAT = 20_000, math.sqrt(1 / 12)
# The arguments, where `...` is an array of 0.25, and the mean and deviation of the result.
ATEN = {
    "rand_like": ([...], 0.5, FLAT),
    "randn_like": ([...], 0, 1),
    "randint_like.low_dtype": ([..., -2, 2], -0.5, math.sqrt(1.25)),
    "normal.Tensor_Tensor": ([..., ...], 0.25, 0.25),
    "normal_functional": ([..., 3.0, 2.0], 3, 2),
    "uniform": ([..., -1.0, 3.0], 1, 4 * FLAT),
    "exponential": ([..., 2.0], 0.5, 0.5),
    "bernoulli": ([...], 0.25, math.sqrt(3 / 16)),
    "bernoulli.p": ([..., 0.5], 0.5, 0.5),
    "dropout": ([..., 0.75, True], 0.25, math.sqrt(3 / 16)),
}
NUMPY = {
    "random": ([SIZE], 0.5, FLAT),
    "uniform": ([2, 4, [SIZE]], 3, 2 * FLAT),
    "normal": ([..., 3], 0.25, 3),
    "randint": ([3, None, SIZE], 1, math.sqrt(2 / 3)),
}


def graph_of(target, *args):
    graph = ab.Graph()
    x = graph.input("x")
    graph.output(graph.call(target, *(x if arg is ... else arg for arg in args)))
    return graph


def check(engine, target, dtype, args, mean, deviation):
    graph, x = graph_of(target, *args), np.full(SIZE, 0.25, dtype)
    program = engine.compile(graph, device="cuda:0", seed=0)
    drawn = ab.to_host(program(x))
    assert (drawn.dtype, drawn.shape) == (ab.interpret(graph, x).dtype, (SIZE,))
    drawn = (drawn.astype(float) - mean) / deviation
    assert abs(drawn.mean()) < 0.04 and abs(drawn.std() - 1) < 0.04
    assert abs((drawn[1:] * drawn[:-1]).mean()) < 0.04
    assert launches(queued_by(program, x, warm_up=0)) == 1 + ("randint_like" in target)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("name", ATEN)
def test_atens_draws(engine, name, dtype):
    check(engine, aten(name), dtype, *ATEN[name])


@pytest.mark.parametrize("name", NUMPY)
def test_numpys_draws(engine, name):
    check(engine, f"numpy.random.{name}", np.float64, *NUMPY[name])


def test_a_seed_repeats_a_sequence_of_runs_whose_draws_all_differ(engine):
    graph = ab.Graph()
    graph.output(*(graph.call("numpy.random.random", 4) for _ in range(2)))

    def sequence(seed):
        program = engine.compile(graph, device="cuda:0", seed=seed)
        return np.array([ab.to_host(run.result()) for run in [program.submit() for _ in range(3)]])

    np.testing.assert_array_equal(sequence(1), sequence(1))
    assert len(np.unique([sequence(seed) for seed in (1, 2, None, None)])) == 4 * 3 * 2 * 4


def test_the_bits_are_those_of_philox(cupy):
    """The answer for a counter and a key of zeros is 6627e8d5 e169c58d bc57ac4c 9b00dbd8."""
    rng = draws.CounterGenerator(cupy, 0)
    first, second = (int(rng.integers(-(1 << 63), 1 << 63, ())) + (1 << 63) for _ in range(2))
    assert first == 0x6627E8D5_E169C58D != second


def test_an_empty_range_is_refused(engine):
    with pytest.raises(ValueError, match="from 3 up to 3"):
        engine.compile(graph_of("numpy.random.randint", 3, 3), device="cuda:0")(0)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_dropout_with_its_mask(engine, dtype):
    program = engine.compile(graph_of(aten("native_dropout"), ..., 0.75, True), device="cuda:0")
    x = np.full(SIZE, 0.25, dtype)
    result, kept = ab.to_host(program(x))
    assert (result.dtype, kept.dtype) == (dtype, bool) and abs(kept.mean() - 0.25) < 0.02
    np.testing.assert_array_equal(result.astype(float), kept)
    assert launches(queued_by(program, x)) == 2


def test_dropout_of_whole_channels(engine):
    program = engine.compile(graph_of(aten("feature_dropout"), ..., 0.5, True), device="cuda:0")
    x = np.ones((8, 8, 5), np.float32)
    result = ab.to_host(program(x))
    assert set(result.flat) == {0, 2} and (result == result[..., :1]).all()
    assert launches(queued_by(program, x)) == 2
