"""Generated functions give the plain call's results, over several calls with different data."""

import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import anabranch as ab
from anabranch.engine.jit import decorator
from tests.engine.jit.programs import Generator, arguments, load
from tests.jit_checks import assert_same, outcome
from tests.rigs import require_gpu

TIMES = 20 if os.environ.get("ANABRANCH_STRESS") == "long" else 1


def observed(function, module, seed, width):
    args = arguments(module, seed, width)
    result = outcome(function, args)
    return [result, args[:3], vars(args[3]), module.captured]


def check(seed, width=5, **options):
    source = Generator(seed).source()
    module = load(source)
    jitted = ab.jit(module.function, **options)
    for call in range(6):
        expected = observed(module.function, module, call, width)
        try:
            assert_same(observed(jitted, module, call, width), expected)
        except AssertionError as error:
            error.add_note(f"call {call} of\n{source}\n{jitted.explain()}")
            raise


@pytest.mark.parametrize("seed", range(60 * TIMES))
def test_on_the_host(ran, seed, monkeypatch):
    if seed % 2:  # Once a call has found nothing new, later ones get only the worthy regions.
        monkeypatch.setattr(decorator, "_CALLS_PER_PROBE", math.inf)
        monkeypatch.setattr(decorator, "_SURPRISE", math.inf)
    check(seed)
    assert ran


@pytest.mark.parametrize("seed", range(1000, 1000 + 4 * TIMES))
def test_with_arrays_large_enough_to_fuse(ran, engine, seed):
    check(seed, width=20_000, engine=engine)
    assert any(program.fused for program in ran)


@pytest.mark.parametrize("seed", range(2000, 2000 + 20 * TIMES))
def test_with_warnings_as_errors(ran, seed):
    warnings.simplefilter("error")
    check(seed)
    assert ran


@pytest.mark.parametrize("seed", range(3000, 3000 + 30 * TIMES))
def test_on_the_simulator(ran, seed):
    check(seed, device="sim:0")
    assert ran and all(program.device == "sim:0" for program in ran)


@pytest.mark.parametrize("seed", range(4000, 4000 + 3 * TIMES))
def test_on_cuda(ran, seed):
    require_gpu()
    check(seed, device="cuda:0")
    assert ran and all(program.device == "cuda:0" for program in ran)


@pytest.mark.parametrize("device", [None, "sim:0"])
@pytest.mark.parametrize("seed", range(5000, 5000 + 4 * TIMES))
def test_from_many_threads(ran, engine, seed, device):
    source = Generator(seed).source().replace("scribble(", "(").replace("def (", "def unused(")
    module = load(source.replace("captured", "c"))
    jitted = ab.jit(module.function, engine, device)

    def call(function, number):
        args = arguments(load(source), number)
        state = module.State(args[3].field)
        return [outcome(function, (*args[:3], state, *args[4:])), args[:3], vars(state)]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(call, [jitted] * 24, range(24)))
    for number, result in enumerate(results):
        assert_same(result, call(module.function, number))
    assert ran
