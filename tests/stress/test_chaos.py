"""Thousands of runs in flight, of random graphs, while all that can go wrong does."""

import contextlib
import random
from collections import Counter
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.pool import pool_of
from anabranch.engine.runtime import scheduler
from tests.stress.harness import PATIENCE, Injected, amount, in_threads, until
from tests.stress.troubles import CudaTroubles, SimTroubles

WAVES = 20
EXAMPLE = np.zeros((3, 3))

# The error that the run's fragile nodes are to raise. A run has its submitter's context.
doom = ContextVar("doom", default=None)


def fragile(a):
    if (error := doom.get()) is not None:
        raise error
    return a * 0.75


def blend(a, b):
    return a * 0.5 + b


async def later(a):
    return a + 1


def random_function(seed, devices):
    ordered = ab.task(blend, ordered=True)

    def function(x, y):
        rng = random.Random(seed)
        values = [x, y]
        for _ in range(rng.randint(1, 6)):
            a, b = rng.choices(values, k=2)
            with ab.on_device(rng.choice(devices)):
                match rng.randrange(12):
                    case 0:
                        made = np.tanh(a @ b)
                    case 1:
                        made = a + b
                        made[0] = (b * 2)[1]
                    case 2:
                        made = ab.task(blend, blocking=True)(a, b)
                    case 3:
                        made = ordered(a, b)
                    case 4:
                        made = ab.task(later, returns=EXAMPLE)(a)
                    case 5:
                        # Not 0, which a centred array sums to but for rounding.
                        made = ab.cond(a.sum() > 0.1, lambda v: v * 2, ab.task(fragile), b)
                    case 6:
                        _, made = ab.while_loop(lambda n, v: n < 2, lambda n, v: (n + 1, -v), 0, a)
                    case 7:
                        made = ab.join(ab.fork(ab.task(blend), a, b))
                    case 8:
                        made = ab.join(ab.Lazy(ab.task(fragile), a))
                    case 9:
                        made = a.T - b.mean()
                    case _:
                        made = ab.task(blend)(a, b)
            values.append(made)
        with ab.on_device(rng.choice(devices)):
            return ab.task(fragile)(values[-1]), rng.choice(values[2:])

    return function


class Subject:
    """A program, and the interpreter's answers for a few inputs."""

    def __init__(self, engine, rng, devices):
        seed = rng.randrange(1 << 32)
        self.devices = set(devices)
        self.graph = ab.trace(random_function(seed, devices), EXAMPLE, EXAMPLE)
        self.ordered_calls = str(self.graph).count("ordered=true")
        self.options = {
            "optimize": rng.random() < 0.7,
            "max_in_flight": rng.choice([None, None, 3, 100]),
            "memory_limit": rng.choice([None, None, 4000]),
            "output_device": rng.choice([None, "cpu"]),
        }
        self.program = engine.compile(self.graph, **self.options)
        self.inputs = np.random.default_rng(seed).standard_normal((3, 2, 3, 3))
        on_the_host = ab.trace(random_function(seed, ["cpu"] * len(devices)), EXAMPLE, EXAMPLE)
        self.answers = [ab.interpret(on_the_host, x, y) for x, y in self.inputs]


class Trial:
    """One run, and the errors that have been aimed at it."""

    def __init__(self, subject, rng, start):
        self.subject, self.case = subject, rng.randrange(len(subject.inputs))
        self.doom = Injected() if rng.random() < 0.1 else None
        self.start, self.was_cancelled = start, False
        self.endings = []
        x, y = subject.inputs[self.case]
        token = doom.set(self.doom)
        with ab.priority(self.case - 1):
            self.future = subject.program.submit(start.then(lambda _: x), y)
        doom.reset(token)
        self.future.add_done_callback(self.endings.append)

    def read(self):
        """While a GPU is still failed. Afterwards, the work that it skipped would seem finished."""
        try:
            self.value, self.error = self.future.result(PATIENCE), None
        except Exception as error:
            self.error = error

    def verdict(self, storm):
        assert self.endings == [self.future]
        try:
            if self.error is not None:
                raise self.error
            outputs = ab.to_host(self.value)
        except Exception as error:
            if error is self.doom:
                return "failed node"
            if isinstance(error, ab.FutureCancelled) and self.was_cancelled:
                return "cancelled"
            if storm.explains_by_closing(error, self.start):
                return "shut down"
            if storm.troubles.explains_by_fault(error, self.subject.devices):
                return "device fault"
            if storm.troubles.explains_by_memory(error, self.subject.devices):
                return "out of memory"
            if isinstance(error, ab.StateError) and self.subject.ordered_calls > 1:
                return "failed node"  # An earlier run has ended between two of those.
            error.add_note(f"{self.subject.options}\n{self.subject.graph}")
            raise
        assert self.doom is None and not self.was_cancelled
        np.testing.assert_allclose(outputs, self.subject.answers[self.case], rtol=1e-9, atol=1e-9)
        return "answer"


class Storm:
    """The runs' inputs arrive in waves, each with its trouble, however slow the machine is."""

    def __init__(self, engine, rng, troubles, cancels_at_close):
        self.engine, self.troubles, self.cancels_at_close = engine, troubles, cancels_at_close
        first, second = troubles.devices
        places = [["cpu"]] * 3 + [["cpu", first], ["cpu", second], [first, second]]
        subjects = [Subject(engine, rng, devices) for devices in places * 4]
        self.waves = []
        for _ in range(WAVES):
            start = ab.Future()
            trials = [
                Trial(rng.choice(subjects), rng, start) for _ in range(troubles.runs // WAVES)
            ]
            self.waves.append((start, trials))
        self.trials = [trial for _, trials in self.waves for trial in trials]
        assert sum(not trial.future.done() for trial in self.trials) == troubles.runs

    def explains_by_closing(self, error, start):
        if self.cancels_at_close:
            return isinstance(error, ab.FutureCancelled) and "engine was closed" in str(error)
        # A plain close finishes all but the last wave, whose inputs never come.
        return isinstance(error, ab.EngineClosed) and start is self.waves[-1][0]

    def until_quiet(self):
        until(lambda: not self.engine.work_scheduler.workers._unfinished)

    def weather(self, rng):
        starts = [start for start, _ in self.waves]
        try:
            self.send_waves(starts, rng)
        finally:  # After a failure too, or the meddlers would wait for waves that never come.
            for start in starts:
                start.cancel()

    def send_waves(self, starts, rng):
        troubles = self.troubles
        for number, start in enumerate(starts[:-4]):
            trouble = [
                contextlib.nullcontext(),
                troubles.hold(rng.choice(troubles.devices)),
                troubles.short_of_memory(rng),
            ]
            with trouble[number % 3]:
                start.set_result(None)
                self.until_quiet()
        # A fault fails every run of its device that is in flight, so it comes late.
        with troubles.hold(troubles.devices[0]):
            starts[-4].set_result(None)
            self.until_quiet()
            starts[-3].set_result(None)
            with troubles.fault():
                self.until_quiet()
        starts[-2].set_result(None)
        self.engine.close(self.cancels_at_close)

    def meddle(self, rng):
        """Cancel runs and time out on them, at whatever point they have reached."""
        for start, trials in self.waves:
            list(ab.as_completed([start], PATIENCE * WAVES))
            for trial in rng.sample(trials, len(trials) // 10):
                with contextlib.suppress(Exception):
                    trial.future.result(rng.choice([0, 1e-4, 1e-3]))
                if rng.random() < 0.5 and trial.future.cancel():
                    trial.was_cancelled = True


@pytest.fixture(params=["sim", "cuda"])
def troubles(request):
    return SimTroubles() if request.param == "sim" else CudaTroubles()


@pytest.mark.parametrize("number", range(amount(1, 12)))
def test_each_run_ends_with_the_interpreters_answer_or_the_error_aimed_at_it(
    troubles, number, rng, monkeypatch, request
):
    monkeypatch.setattr(
        scheduler, "GRACE_SECONDS", PATIENCE
    )  # No node is stuck, but some are slow.
    if number % 3 == 2:
        request.getfixturevalue("fast_switching")
    with troubles.throughout():
        with ab.Engine(threads=rng.randint(2, 5)) as engine:
            storm = Storm(engine, rng, troubles, cancels_at_close=number % 2 == 1)
            parties = (storm.weather, storm.meddle, storm.meddle)
            in_threads(*[partial(party, random.Random(rng.random())) for party in parties])
        for trial in storm.trials:
            trial.read()

    verdicts = Counter(trial.verdict(storm) for trial in storm.trials)
    failures = {"failed node", "cancelled", "device fault", "out of memory", "shut down"}
    assert verdicts.keys() == {"answer", *failures}
    assert verdicts["answer"] > troubles.runs / 3
    assert (engine.work_scheduler.pending, engine.work_scheduler.counter.tokens) == ({}, [])
    for device in troubles.devices:
        assert not any(pool_of(ab.Device(device))._borrowers.values())
