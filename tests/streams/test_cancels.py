"""Code goes on after a cancel. Once it has ended, the error's reader follows all its kernels."""

import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.programs.runs import ProgramRun
from tests.engine.runtime.kinds import Door
from tests.engine.serving.batching import until
from tests.rigs import TIMEOUT
from tests.stress.harness import single


@pytest.mark.parametrize("reader", ["itself", "child", "callback", "outcomes", "later outcomes"])
@pytest.mark.parametrize("way", ["coroutine", "task", "callback", "run", "lazy"])
def test_a_cancel_covers_the_kernels_that_come_after_it(way, reader):
    x, door, began = ab.to_device(np.ones(2), "sim:0"), Door(), threading.Event()

    def add(x):
        began.set()
        door()
        x += 1

    async def add_in_clean_up(x):
        try:
            began.set()
            await ab.Future()
        finally:
            x += 1

    with ab.Engine(2) as engine:
        if way == "run":
            graph = ab.Graph()
            graph.output(graph.call(ab.task(add, mutates=[0]), graph.input("x")))
            future = engine.compile(graph, device="sim:0").submit(x)
        elif way == "callback":
            future = engine.submit(lambda x: x, x).then(lambda f: add(f.value()), executor=engine)
        elif way == "lazy":
            future = ab.Lazy(add, x)
            engine.submit(lambda: future.then(id))
            assert began.wait(TIMEOUT)
        else:
            future = engine.submit(add if way == "task" else add_in_clean_up, x)
        child = future.then(ab.Future.value)
        outcomes = ab.gather([future], return_exceptions=True)
        assert began.wait(TIMEOUT)
        assert future.cancel()
        door.open()
    if reader == "callback":
        assert future.then(lambda _: ab.to_host(x + 0).tolist()).result(TIMEOUT) == [2, 2]
        return
    if reader == "later outcomes":
        outcomes = ab.gather([future], return_exceptions=True)
    if "outcomes" in reader:
        (error,) = outcomes.result(TIMEOUT)
    else:
        error = (child if reader == "child" else future).exception()
    assert isinstance(error, ab.FutureCancelled)
    assert ab.to_host(x).tolist() == [2, 2]


@pytest.mark.parametrize("way", ["fork", "lazy", "request"])
def test_a_cancel_covers_the_later_kernels_of_the_run_behind_it(way):
    x, door = ab.to_device(np.ones(2), "sim:0"), Door()
    read = ab.task(lambda x: door(x) + 1, returns=np.ones(2))
    with ab.Engine(2) as engine:
        if way == "request":
            future = ab.Batcher(engine.compile(single(read), device="sim:0"), 1, 0).submit(x)
        else:
            graph = ab.trace(lambda x: [(ab.fork if way == "fork" else ab.Lazy)(read, x)], x)
            (future,) = engine.compile(graph, device="sim:0").submit(x).wait(TIMEOUT)
            future.then(id)
        door.await_caller()
        assert future.cancel()
        door.open()
    assert isinstance(future.exception(), ab.FutureCancelled)
    x += 1
    assert ab.to_host(x).tolist() == [2, 2]


@pytest.mark.parametrize("kernel", ["before the cancel", "after the cancel"])
def test_a_cancel_covers_a_run_that_the_batcher_is_still_starting(monkeypatch, kernel):
    x, in_task, in_start = ab.to_device(np.ones(2), "sim:0"), Door(), Door()
    is_early, start = kernel == "before the cancel", ProgramRun.start
    read = ab.task(lambda x: in_task(x + 1) if is_early else in_task(x) + 1, returns=np.ones(2))
    monkeypatch.setattr(ProgramRun, "start", lambda run: in_start(start(run)))
    with ab.Engine(2) as engine:
        program = engine.compile(single(read), device="sim:0")
        future = ab.Batcher(program, 2, 0).submit(x)
        try:
            in_task.await_caller()
            in_start.await_caller()
            assert future.cancel()
            if not is_early:
                in_task.open()
                until(lambda: program.statistics().finished)
            assert isinstance(future.exception(), ab.FutureCancelled)
            x += 1
        finally:
            in_task.open()
            in_start.open()
    assert ab.to_host(x).tolist() == [2, 2]
