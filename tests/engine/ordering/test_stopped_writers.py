"""A call that is cancelled or fails does not return while its nodes can still write its inputs."""

import asyncio
import threading

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.programs import runnable
from anabranch.engine.runtime import waits
from tests.engine.runtime.kinds import Door, on_every_loop, until
from tests.futures.test_future import MyError
from tests.rigs import TIMEOUT


class LateWriter:
    """A program whose node writes only once its caller waits for that, or has left."""

    def __init__(self, engine, monkeypatch, *, fails):
        self.started, self.go = ab.Future(), threading.Event()

        def write(x):
            self.started.set_result(None)
            assert self.go.wait(TIMEOUT)
            x += 1

        def fail():
            self.started.wait(TIMEOUT)
            raise MyError

        def telling(wait):
            return lambda *args: (self.go.set(), wait(*args))[1]

        for module, name in ((runnable, "block"), (waits, "wait_shielded")):
            monkeypatch.setattr(module, name, telling(getattr(module, name)))
        graph = ab.Graph()
        written = graph.call(ab.task(write, mutates=[0]), graph.input("x"))
        graph.output(written, *[graph.call(fail) for _ in range(fails)])
        self.program = engine.compile(graph)


def test_a_failed_call_raises_only_after_the_last_write(engine, monkeypatch):
    x = np.zeros(1)
    with pytest.raises(MyError):
        LateWriter(engine, monkeypatch, fails=True).program(x)
    assert x[0] == 1


def test_an_interrupted_call_raises_only_after_the_last_write(engine, monkeypatch):
    x, late = np.zeros(1), LateWriter(engine, monkeypatch, fails=False)

    def interrupt(*args):
        late.started.wait(TIMEOUT)
        raise KeyboardInterrupt

    monkeypatch.setattr("anabranch.engine.runtime.run_future.RunFuture.blocking_result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        late.program(x)
    assert x[0] == 1


@on_every_loop
def test_a_failed_await_raises_only_after_the_last_write(engine, monkeypatch, run):
    x, late = np.zeros(1), LateWriter(engine, monkeypatch, fails=True)

    async def main():
        with pytest.raises(MyError):
            await late.program.run(x)
        return x[0]

    assert run(main) == 1


@on_every_loop
def test_a_cancelled_scope_is_left_only_after_the_last_write(engine, monkeypatch, run):
    x, late = np.zeros(1), LateWriter(engine, monkeypatch, fails=False)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(late.program.run, x)
            await late.started
            group.cancel_scope.cancel()
        return x[0]

    assert run(main) == 1


async def test_repeated_cancels_do_not_cut_the_wait_for_a_writer_short(engine):
    door, graph = Door(), ab.Graph()
    graph.output(graph.call(ab.task(door, mutates=[0]), graph.input("x")))
    task = asyncio.create_task(engine.compile(graph).run(np.zeros(1)))
    await asyncio.to_thread(door.await_caller)
    for _ in range(10):
        assert task.cancel()
        await asyncio.sleep(0)
    door.open()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_every_loop
def test_a_cancelled_call_that_only_reads_waits_for_no_node(engine, run):
    door, graph = Door(), ab.Graph()
    graph.output(graph.call(door, graph.input("x")))

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(engine.compile(graph).run, np.zeros(1))
            await anyio.to_thread.run_sync(door.await_caller)
            group.cancel_scope.cancel()

    run(main)
    assert engine.work_scheduler.pending
    door.open()
    until(lambda: not engine.work_scheduler.pending)
