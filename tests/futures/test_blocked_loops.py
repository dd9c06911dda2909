"""A blocking wait on a loop's thread, as in a notebook's cell, starves no coroutine."""

import queue
import threading

import anyio
import pytest
import sniffio

import anabranch as ab
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import coroutines
from tests.engine.runtime.kinds import Door, on_every_loop, same, submitter
from tests.futures.test_future import done
from tests.rigs import TIMEOUT

pytestmark = pytest.mark.filterwarnings("ignore:this wait blocks the event loop")


async def library(_=None):
    await anyio.sleep(0)
    return sniffio.current_async_library()


WAITS = {
    "task": lambda engine: engine.submit(library).result(TIMEOUT),
    "run": lambda engine: submitter("run", engine, library)(0).result(TIMEOUT),
    "pipeline": lambda engine: next(ab.Pipeline(engine, [library]).map([0])),
    "then_async": lambda engine: done(0).then_async(library).result(TIMEOUT),
    "input": lambda engine: engine.submit(same, engine.submit(library)).result(TIMEOUT),
    "nested": lambda engine: engine.submit(lambda: engine.submit(library).wait()).wait(TIMEOUT),
    "wait_all": lambda engine: ab.wait_all([engine.submit(library)], TIMEOUT)[0],
    "as_completed": lambda engine: next(ab.as_completed([engine.submit(library)], TIMEOUT)).value(),
    "concurrent": lambda engine: engine.submit(library).to_concurrent().result(TIMEOUT),
}


@on_every_loop
@pytest.mark.parametrize("wait", WAITS)
def test_a_coroutine_that_a_blocked_loop_needs_runs_on_another(engine, run, wait):
    async def main():
        expected = "asyncio" if wait == "pipeline" else sniffio.current_async_library()
        assert WAITS[wait](engine) == expected

    run(main)


@on_every_loop
def test_a_wait_for_a_coroutine_that_has_started_on_the_blocked_loop_raises(
    engine, run, monkeypatch
):
    monkeypatch.setattr(coroutines, "_SHORT_WAIT_SECONDS", 0)
    started, go = ab.Future(), ab.Future()

    async def work():
        started.set_result(None)
        return await go

    async def main():
        future = engine.submit(work)
        await started
        with pytest.raises(RuntimeError, match="Await the future instead"):
            future.result(TIMEOUT)
        go.set_result(1)
        return await future

    assert run(main) == 1


@on_every_loop
def test_a_wait_for_a_plain_future_lets_the_coroutine_that_completes_it_start(
    engine, run, monkeypatch
):
    monkeypatch.setattr(coroutines, "_MOVE_AFTER_SECONDS", 0.001)
    plain = ab.Future()

    async def work():
        plain.set_result(1)

    async def main():
        future = engine.submit(work)
        value = plain.result(TIMEOUT)
        await future
        return value

    assert run(main) == 1


@on_every_loop
def test_a_coroutine_that_the_wait_does_not_need_stays_on_its_loop(engine, run):
    async def thread():
        return threading.current_thread()

    async def main():
        other = engine.submit(thread)
        return engine.submit(thread).result(TIMEOUT), await other

    needed, other = run(main)
    assert other is threading.current_thread() is not needed


@on_every_loop
def test_a_plain_close_on_a_loop_finishes_a_coroutine_that_has_yet_to_start(run):
    async def main():
        with ab.Engine(threads=1) as engine:
            future = engine.submit(library)
        assert future.value() == sniffio.current_async_library()

    run(main)


@on_every_loop
def test_a_close_spares_a_coroutine_that_is_being_handed_to_its_loop(run, monkeypatch):
    door, start, refuse = Door(), coroutines.CoroutineFuture.start, Scheduler.refuse_new_work
    monkeypatch.setattr(coroutines.CoroutineFuture, "start", lambda *args: start(*door(args)))
    monkeypatch.setattr(Scheduler, "refuse_new_work", lambda core: (refuse(core), door.open()))

    async def main():
        with ab.Engine(threads=1) as engine:
            future = engine.submit(library)
            door.await_caller()
        assert future.value() == sniffio.current_async_library()

    run(main)


@on_every_loop
def test_a_coroutine_may_itself_block_on_another(engine, run):
    async def nest(depth):
        return depth and 1 + engine.submit(nest, depth - 1).result(TIMEOUT)

    async def main():
        return await nest(3)

    assert run(main) == 3


@on_every_loop
def test_a_coroutine_that_a_needed_task_waits_for_unseen_is_moved_too(engine, run, monkeypatch):
    def job():
        rows = queue.Queue()

        async def fetch():
            rows.put(7)

        engine.submit(fetch)
        return rows.get(timeout=TIMEOUT)

    async def main():
        assert engine.submit(job).result(TIMEOUT) == 7

    monkeypatch.setattr(coroutines, "_MOVE_AFTER_SECONDS", 0.001)
    run(main)
