"""The thread that looks for deadlocks is never lost, since no other would take its place."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import deadlocks, places
from tests.engine.runtime.kinds import submitter, until, writer
from tests.rigs import TIMEOUT


@pytest.fixture(autouse=True)
def no_watcher_yet():
    until(lambda: deadlocks.Watched.no_thread)


def resolve_a_cycle(engine):
    """The first call's input comes from the second, so only the watcher can let them end."""
    step, go = submitter("ordered run", engine, lambda x: x + 1), ab.Future()
    first = step(go.then_async(lambda _: step(0)))
    go.set_result(None)
    assert first.wait(TIMEOUT) == 2


def test_a_look_may_find_a_place_whose_holder_has_yet_to_wait(engine, monkeypatch):
    looked = []

    def look_at_once():
        for place in list(deadlocks.Watched.waiting):
            place.is_polled = True
        looked.append(deadlocks.look())
        deadlocks.keep_watch()

    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr(places, "keep_watch", look_at_once)
    double = engine.compile(ab.trace(lambda row: row * 2, np.ones(2)))

    def fill(matrix, _):
        with ThreadPoolExecutor(1) as pool:
            matrix[:] = list(pool.map(double, matrix))

    writer("task", engine, fill)(matrix := np.ones((1, 2))).wait(TIMEOUT)
    assert looked
    assert matrix.sum() == 4


def test_it_goes_on_after_errors_and_logs_the_first(engine, monkeypatch, logged):
    errors, look = [KeyError(), KeyError()], deadlocks.look
    first = errors[-1]

    def fail_twice(**options):
        if errors:
            raise errors.pop()
        return look(**options)

    monkeypatch.setattr(deadlocks, "look", fail_twice)
    resolve_a_cycle(engine)
    assert logged() == [first]


def test_a_start_that_ctrl_c_cuts_short_is_made_up_for(engine, monkeypatch):
    def interrupted(job):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(deadlocks.Watched, "waiting", {None: True})
        patch.setattr(deadlocks, "spawn", interrupted)
        deadlocks.keep_watch()
    resolve_a_cycle(engine)
