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
from anabranch.engine.runtime.workers import Activity
from anabranch.futures import future as future_module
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
    monkeypatch.setattr(future_module, "spawn", publishers.append)
    with ab.testing.hold("sim:0"):
        filling = engine.submit(ab.task(start_download, device="sim:0"), np.ones(3))
        total = engine.submit(np.sum, filling)
        until_quiet(engine)
    assert engine._core.activity.tokens
    closed = engine._core.close(cancel=False)
    publishers.pop()()
    closed.wait(TIMEOUT)
    assert total.value() == 3


def test_a_wake_that_comes_before_the_wait_is_not_lost():
    activity = Activity()
    activity.begin()
    activity.wake()
    assert not activity.wait(None)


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
