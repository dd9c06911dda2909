"""`submit`, `cancel` and `close` from a signal handler or a finalizer, at every point of a call.

The points are those of `test_interrupt_points`. The short form visits every one with `submit` and
`cancel`, and a sample with `close`, which needs a new engine each time.
"""

import contextlib
import gc
import itertools
import signal
import sys
import weakref

import numpy as np
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import same, submitter, writer
from tests.stress.harness import PATIENCE, amount
from tests.stress.points import OURS
from tests.stress.test_interrupt_points import ends

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")

KINDS = ["task", "ordered task", "limited run", "writing run", "batched request"]
ACTIONS = ["submit", "cancel"]


class Doomed:
    pass


def by_signal(intrude):
    previous = signal.signal(signal.SIGUSR1, lambda number, frame: intrude())
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def by_finalizer(intrude):
    weakref.finalize(Doomed(), intrude)


def break_in(point, way, intrude, action):
    """Call `action`, and `intrude` at that point of it. Returns whether there was such a point."""
    points = itertools.count()

    def profile(frame, event, argument):
        is_point = event in ("call", "c_return") and frame.f_code.co_filename.startswith(OURS)
        if is_point and next(points) == point:
            sys.setprofile(None)
            way(intrude)

    gc.disable()
    try:
        sys.setprofile(profile)
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(points) > point


def submitter_of(kind, engine):
    if kind == "writing run":
        write, memory = writer("run", engine, lambda x, y: y), np.zeros(1)
        return lambda x: write(memory, x)
    if kind == "limited run":
        return submitter("ordered run", engine, same, max_in_flight=1, memory_limit=1000)
    return submitter(kind, engine, same)


@pytest.mark.parametrize("way", [by_signal, by_finalizer])
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_submit_and_cancel_may_break_in_at_any_point(kind, action, way):
    engine = ab.Engine(2, manage_blas=False)
    submit = submitter_of(kind, engine)

    def play(point):
        own, other, accepted = submit(ab.Future()), submit(ab.Future()), []

        def accept():
            accepted.append(submit(np.ones(1)))

        actions = {"submit": accept, "cancel": own.cancel}
        has_struck = break_in(point, way, lambda: (other.cancel(), accept()), actions[action])
        assert other.cancelled() == has_struck
        own.cancel()
        other.cancel()
        assert ab.wait_all(accepted, PATIENCE) == [1] * (has_struck + (action == "submit"))
        return has_struck

    assert next(point for point in itertools.count() if not play(point)) > 5
    engine.work_scheduler.close(cancel=False).wait(PATIENCE)
    assert not engine.work_scheduler.pending


@pytest.mark.parametrize("action", [*ACTIONS, "wait", "close"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_close_may_break_in_at_any_point(kind, action, rng):
    def play(point, way, cancel):
        engine = ab.Engine(1, manage_blas=False)
        submit = submitter_of(kind, engine)
        futures = [submit(np.ones(1)), submit(ab.Future()) if action != "wait" else None]
        actions = {
            "submit": lambda: futures.append(submit(np.ones(1))),
            "cancel": lambda: futures[1].cancel(),
            "wait": lambda: submit(np.ones(1)).wait(PATIENCE),
            "close": engine.close,
        }

        def act():
            with contextlib.suppress(ab.EngineClosed, ab.FutureCancelled):
                actions[action]()

        has_struck = break_in(point, way, lambda: engine.close(cancel), act)
        assert engine.work_scheduler.closing or not has_struck
        engine.work_scheduler.close(cancel=False).wait(PATIENCE)
        ends(*filter(None, futures))
        assert cancel or futures[0].value() == 1
        return has_struck

    options = list(itertools.product([by_signal, by_finalizer], [False, True]))
    point = 0
    while all(play(point, *option) for option in rng.sample(options, amount(1, 4))):
        point += rng.randint(1, amount(20, 1))
    assert point > 0
