"""Random graphs over three devices, with many runs in flight, equal the interpreter."""

import contextlib
import random

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT, rig_for, until_quiet

DEVICES = ["sim:0", "sim:1", "sim:2"]
EXAMPLE = np.zeros((4, 4))


def random_function(seed, lag=lambda: None):
    def blend(a, b):
        if ab.current_device() != "cpu":
            lag()
        return a * 0.5 + b

    def bump(a):
        a += 1

    def function(x, y):
        rng = random.Random(seed)
        values, writable = [x, y], []
        for _ in range(rng.randint(5, 30)):
            a, b = rng.choice(values), rng.choice(values)
            target = rng.choice(writable) if writable else None
            with ab.on_device(rng.choice([*DEVICES, *DEVICES, "cpu"])):
                match rng.randrange(10):
                    case 0:
                        writable.append(a + b)
                        values.append(writable[-1])
                    case 1:
                        values.append(np.tanh(a @ b))
                    case 2:
                        values.append(a.T)
                    case 3:
                        values.append(a * np.full((4, 4), rng.random()) - b.mean())
                    case 4 if target is not None:
                        target[rng.randrange(4)] = (a * 0.5)[1]
                    case 5 if target is not None:
                        target *= 0.5
                    case 6 if target is not None:
                        ab.task(bump, mutates=[0])(target)
                    case 7:
                        values.append(ab.task(blend, ordered=rng.random() < 0.3)(a, b))
                    case _:
                        writable.append(ab.task(blend)(a, b))
                        values.append(writable[-1])
        return [values[-1], *rng.sample(values, 2)]

    return function


def check(engine, seed, stall, lag=lambda: None, **options):
    graph = ab.trace(
        random_function(seed, lag), EXAMPLE, EXAMPLE, dynamic={"x": [0]} if seed % 2 else {}
    )
    program = engine.compile(graph, optimize=seed % 3 > 0, **options)
    inputs = np.random.default_rng(seed).standard_normal((12, 2, 4, 4))
    home = options.get("placement", {}).get("sim:1", "sim:1")
    with stall:
        with ab.Stream(home):
            futures = [program.submit(x, ab.to_device(y, home)) for x, y in inputs]
        # Each run has then queued all that it can, and is done or waits for a download.
        until_quiet(engine)
    for (x, y), future in zip(inputs, futures, strict=True):
        actual = ab.to_host(future.result(TIMEOUT))
        np.testing.assert_allclose(actual, ab.interpret(graph, x, y), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(actual, random_function(seed)(x, y), rtol=1e-9, atol=1e-9)


@contextlib.contextmanager
def all_held():
    with contextlib.ExitStack() as holds:
        for device in DEVICES:
            holds.enter_context(ab.testing.hold(device))
        yield


@pytest.mark.parametrize("seed", range(60))
def test_on_three_simulated_devices(engine, seed):
    check(engine, seed, all_held(), memory_limit=20_000 if seed % 5 == 0 else None)


@pytest.mark.parametrize("seed", range(25))
def test_with_all_three_mapped_onto_cuda(engine, seed):
    rig = rig_for("cuda")
    placement = dict.fromkeys(DEVICES, rig.device)

    def lag():
        if ab.current_device() is rig.device:
            rig.spin(0.001)

    check(engine, seed, contextlib.nullcontext(), lag, placement=placement)


@pytest.mark.parametrize("seed", range(30))
def test_under_cancels_faults_and_closing_each_run_ends_and_gives_everything_back(seed):
    rng, fault, engine = random.Random(seed), OSError("fault"), ab.Engine(threads=3)
    graph = ab.trace(random_function(seed), EXAMPLE, EXAMPLE)
    limits = {"max_in_flight": rng.choice([None, 2]), "memory_limit": rng.choice([None, 20_000])}
    program = engine.compile(graph, **limits)
    x, y = np.random.default_rng(seed).random((2, 4, 4))
    expected = ab.interpret(graph, x, y)
    with ab.testing.hold("sim:1"):
        futures = [program.submit(engine.submit(np.copy, x), y) for _ in range(12)]
        for future in rng.sample(futures, 4):
            engine.submit(future.cancel)
        if seed % 3 == 0:
            with ab.testing.inject_fault("sim:0", fault):
                until_quiet(engine)
    engine.close(cancel=seed % 4 == 0)
    assert not engine.work_scheduler.pending
    for future in futures:
        if (error := future.exception()) is None:
            np.testing.assert_allclose(ab.to_host(future.result(TIMEOUT)), expected)
        elif isinstance(error, ab.StateError):  # An earlier run ended between two ordered tasks.
            assert len(program.compiled.turnstiles) > 1
        else:
            assert error is fault or isinstance(error, ab.FutureCancelled)
