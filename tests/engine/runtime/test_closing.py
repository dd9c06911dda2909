"""A close ends work whose input never comes, and waits for running work in a cancelled scope."""

import asyncio
import concurrent.futures
import contextlib
import signal
import threading
import weakref

import anyio
import pytest

import anabranch as ab
from anabranch.engine.runtime import scheduler, stalls
from tests.engine.runtime.kinds import (
    KINDS,
    Door,
    in_thread,
    on_every_loop,
    row,
    same,
    submitter,
    until,
)
from tests.rigs import TIMEOUT

FOREIGN = concurrent.futures.Future()  # Nothing completes it.
WAITERS = ["task", "blocking task", "run", "coroutine"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "_LOOK_SECONDS", 0.002)


def waiting_for(future, waiter, engine):
    async def awaiting():
        return await future

    if waiter == "coroutine":
        return engine.submit(awaiting)
    return submitter(waiter, engine, lambda _: future.wait())(0)


def close(engine):
    in_thread(engine.close).wait(TIMEOUT)


@pytest.mark.parametrize("waiter", WAITERS)
@pytest.mark.parametrize("kind", [*KINDS, "plain future"])
def test_a_close_ends_work_whose_input_never_comes_and_what_waits_for_it(
    engine, impatient, kind, waiter
):
    never = ab.Future()
    parked = never if kind == "plain future" else submitter(kind, engine, same)(never)
    waiting = waiting_for(parked, waiter, engine)
    close(engine)
    assert isinstance(waiting.exception(), ab.EngineClosed)
    assert parked is never or isinstance(parked.exception(), ab.EngineClosed)
    assert not never.done()


def test_a_close_ends_a_task_that_reads_a_pipeline_whose_item_never_comes(engine, impatient):
    never = ab.Future()
    reader = engine.submit(lambda: list(ab.Pipeline(engine, [abs]).map([never])))
    close(engine)
    assert isinstance(reader.exception(), ab.EngineClosed)


def test_a_task_that_outlives_its_failed_wait_still_finishes(engine, impatient):
    parked = engine.submit(same, ab.Future())

    def task():
        with contextlib.suppress(ab.EngineClosed):
            parked.wait()
        return engine.submit(abs, -1).wait()

    last = engine.submit(str, engine.submit(task))
    close(engine)
    assert last.value() == "1"


@pytest.mark.parametrize("maker", ["this engine", "another engine"])
@pytest.mark.parametrize("waiter", WAITERS)
def test_a_close_waits_for_an_input_that_is_being_made(
    engine, impatient, monkeypatch, waiter, maker
):
    door, looks, look = Door(), [], scheduler.StallWatch.look
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", 0)
    monkeypatch.setattr(scheduler.StallWatch, "look", lambda watch: looks.append(look(watch)))
    with ab.Engine(threads=1) as other:
        late = (engine if maker == "this engine" else other).submit(door, row())
        waiting = waiting_for(engine.submit(same, late), waiter, engine)
        closed = in_thread(engine.close)
        until(lambda: len(looks) > 4 or closed.done())
        door.open()
        closed.wait(TIMEOUT)
    assert waiting.value() == 1


class Lingering:
    """Work that, once it is cancelled, goes on until the closing engine has waited for it."""

    def __init__(self, monkeypatch):
        self.started, self.has_returned, self._looks = ab.Future(), False, []
        monkeypatch.setattr(scheduler, "GRACE_SECONDS", TIMEOUT)
        monkeypatch.setattr(scheduler, "_LOOK_SECONDS", 0.002)
        monkeypatch.setattr(scheduler.StallWatch, "look", lambda watch: self._looks.append(None))

    def __call__(self, x):
        self.started.set_result(None)
        until(ab.stop_requested)
        self._looks.clear()
        until(lambda: len(self._looks) > 2)
        self.has_returned = True
        return x


@on_every_loop
@pytest.mark.parametrize("cancelled", ["in the block", "while closing"])
@pytest.mark.parametrize("kind", ["task", "run", "batched request"])
def test_leaving_the_block_in_a_cancelled_scope_waits_for_running_work(
    run, monkeypatch, kind, cancelled
):
    work = Lingering(monkeypatch)

    async def main():
        with anyio.CancelScope() as scope:
            async with ab.Engine(threads=2) as engine:
                future = submitter(kind, engine, work)(row())
                await work.started
                scope.cancel()
                if cancelled == "in the block":
                    await anyio.sleep_forever()
        return scope.cancelled_caught, future.cancelled(), work.has_returned

    assert run(main) == (True, True, True)


async def test_leaving_the_block_waits_for_running_work_through_repeated_cancels(monkeypatch):
    work = Lingering(monkeypatch)

    async def serve():
        async with ab.Engine(threads=1) as engine:
            await engine.submit(work, 0)

    task = asyncio.create_task(serve())
    await work.started
    while task.cancel():
        await asyncio.sleep(0.001)
    assert (task.cancelled(), work.has_returned) == (True, True)


class Reply(ab.Future):
    pass


@pytest.mark.parametrize("never", [Reply, lambda: ab.as_future(FOREIGN)])
@pytest.mark.parametrize("wait", ["wait", "concurrent", "own loop"])
def test_a_close_ends_work_on_any_outside_future_however_it_is_waited_for(impatient, never, wait):
    async def awaited():
        return await parked

    ways = {
        "wait": lambda: parked.wait(),
        "concurrent": lambda: parked.to_concurrent().result(),
        "own loop": lambda: asyncio.run(awaited()),
    }
    engine = ab.Engine(2)
    parked = engine.submit(abs, never())
    waiter = engine.submit(ways[wait])
    in_thread(engine.close).wait(TIMEOUT)
    assert isinstance(waiter.exception(), ab.EngineClosed)


def test_a_close_waits_for_a_task_that_waits_for_another_librarys_future(impatient, monkeypatch):
    stalls_seen, end_stall = [], stalls._end_stall
    monkeypatch.setattr(stalls, "_end_stall", lambda *args: stalls_seen.append(end_stall(*args)))
    engine, foreign = ab.Engine(1), concurrent.futures.Future()
    waiter = engine.submit(lambda: ab.as_future(foreign).wait())
    closed = in_thread(engine.close)
    until(lambda: stalls_seen)
    foreign.set_result(1)
    closed.wait(TIMEOUT)
    assert waiter.value() == 1


@pytest.mark.parametrize("caller", ["one-shot handler", "weak reference"])
def test_a_close_that_has_broken_in_does_not_wait_for_the_lock_beneath_it(monkeypatch, caller):
    def handler(number, frame):
        signal.signal(number, previous)
        engine.close()

    def job():
        with lock:
            return 1

    monkeypatch.setattr("anabranch.engine.engine.GRACE_SECONDS", 0.01)
    engine, lock = ab.Engine(1), threading.Lock()
    with lock:
        future = engine.submit(job)
        if caller == "one-shot handler":
            previous = signal.signal(signal.SIGTERM, handler)
            signal.raise_signal(signal.SIGTERM)
        else:
            owners = [Reply()]
            reference = weakref.ref(owners[0], lambda _: engine.close())
            owners.clear()
            assert reference() is None
    assert engine.work_scheduler.closing and future.wait(TIMEOUT) == 1
