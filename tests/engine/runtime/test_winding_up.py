"""Work that could hang, or be left behind, at its very end."""

import asyncio
import gc
import threading
import warnings
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.transfer import start_download
from anabranch.engine.runtime.scheduler import Work
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import base
from tests.rigs import TIMEOUT, until_quiet


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_task_cannot_return_a_future_that_waits_for_its_own(engine, in_a_graph):
    def task(_):
        return engine.submit(abs, own.then(ab.Future.value))

    graph, start = ab.Graph(), ab.Future()
    graph.output(graph.call(task, graph.input("x")))
    own = engine.compile(graph).submit(start) if in_a_graph else engine.submit(task, start)
    start.set_result(None)
    with pytest.raises(RuntimeError, match="it would hang"):
        own.wait(TIMEOUT)


def test_a_coroutine_that_is_returned_after_a_cancel_is_closed(engine):
    own = ab.Future()

    def task():
        own.wait(TIMEOUT).cancel()
        return asyncio.sleep(0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        own.set_result(engine.submit(task))
        until_quiet(engine)
        gc.collect()
    assert (own.value().cancelled(), caught) == (True, [])


def test_a_close_waits_for_host_memory_that_is_still_filling(monkeypatch):
    engine, publishers = ab.Engine(threads=1), []
    monkeypatch.setattr(base, "spawn_or_call", publishers.append)
    with ab.testing.hold("sim:0"):
        filling = engine.submit(ab.task(start_download, device="sim:0"), np.ones(3))
        total = engine.submit(np.sum, filling)
        until_quiet(engine)
    assert engine.work_scheduler.counter.tokens
    closed = engine.work_scheduler.close(cancel=False)
    publishers.pop()()
    closed.wait(TIMEOUT)
    assert total.value() == 3


def test_a_wake_that_comes_before_the_wait_is_not_lost():
    counter = WorkCounter()
    counter.begin()
    counter.wake()
    assert not counter.wait(None)


def test_work_goes_on_when_the_system_refuses_a_further_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    graph = ab.Graph()
    graph.output(*(graph.call(abs, -n) for n in range(8)))
    with ab.Engine(threads=4) as engine, monkeypatch.context() as patch:
        engine.submit(int).wait(TIMEOUT)
        patch.setattr(threading.Thread, "start", refuse)
        assert engine.compile(graph).submit().wait(TIMEOUT) == tuple(range(8))


def test_an_error_from_a_fork_keeps_its_origin_and_forms_no_cycle():
    class Watched(Exception):
        pass

    def fail(x):
        raise Watched

    task = ab.task(fail, returns=1.0)
    gc.disable()
    try:
        with ab.Engine(threads=1) as engine:
            run = engine.compile(ab.trace(lambda x: ab.join(ab.fork(task, x)), 1.0)).submit(1.0)
        last = run.exception().__traceback__
        while last.tb_next:
            last = last.tb_next
        assert last.tb_frame.f_code is fail.__code__
        error = weakref.ref(run.exception())
        del run, last
        assert error() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("part", ["fork", "lazy", "submit", "run"])
def test_work_that_starts_a_part_while_a_close_cancels_the_rest_is_cancelled_too(part):
    is_sweeping, has_tried, hold = threading.Event(), threading.Event(), ab.Future()

    class Earlier(Work):
        """The close stays with this one until the later work has started its part, or failed to."""

        def on_abandon(self):
            is_sweeping.set()
            assert has_tried.wait(TIMEOUT)

    def gate(x):
        assert is_sweeping.wait(TIMEOUT)
        return x

    def inner(x):
        has_tried.set()
        return hold

    gated, held = (ab.task(function, returns=np.ones(1)) for function in (gate, inner))
    parts = {
        "fork": lambda x: ab.join(ab.fork(held, x)),
        "lazy": lambda x: ab.join(ab.Lazy(held, x)),
        "submit": ab.task(lambda x: engine.submit(inner, x), returns=np.ones(1)),
        "run": ab.task(lambda x: nested.submit(x), returns=np.ones(1)),
    }
    with ab.Engine(threads=2) as engine:
        nested = engine.compile(ab.trace(lambda x: held(x), np.ones(1)))
        program = engine.compile(ab.trace(lambda x: parts[part](gated(x)), np.ones(1)))
        engine.work_scheduler.register(earlier := Earlier())
        later = program.submit(np.ones(1))
        later.add_done_callback(lambda _: has_tried.set())
        engine.close(cancel=True)
    assert earlier.cancelled() and later.cancelled()
    assert "the engine was closed" in str(later.exception())
    assert list(engine.work_scheduler.pending) == [earlier]
