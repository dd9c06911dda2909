import asyncio
import concurrent.futures
import threading

import dask
import numpy as np
import pytest
import uvloop

import anabranch as ab
from tests.engine.runtime.kinds import Door, all_workers_busy, in_thread, same, until
from tests.futures.test_future import MyError
from tests.rigs import TIMEOUT


@pytest.fixture
def executor(engine):
    return engine.as_executor()


def test_it_keeps_the_contract_of_an_executor(executor):
    assert isinstance(executor, concurrent.futures.Executor)
    assert list(executor.map(pow, [2, 3], [3, 2], timeout=TIMEOUT)) == [8, 9]
    calls = [executor.submit(dict, fn=1), executor.submit(int, "x")]
    assert not concurrent.futures.wait(calls, TIMEOUT).not_done
    assert (calls[0].result(), type(calls[1].exception())) == ({"fn": 1}, ValueError)
    with pytest.raises(TypeError, match="needs a function"):
        executor.submit(1)


@pytest.mark.parametrize("kind", [ab.Future, concurrent.futures.Future])
def test_futures_pass_as_they_are(executor, kind):
    pending = kind()
    assert executor.submit(same, pending).result(TIMEOUT) is pending


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_it_serves_run_in_executor(run, executor):
    async def main():
        loop = asyncio.get_running_loop()
        with pytest.raises(ValueError, match="invalid literal"):
            await loop.run_in_executor(executor, int, "x")
        return (await loop.run_in_executor(executor, threading.current_thread)).name

    assert run(main()) == "anabranch-worker"


def test_dask_uses_every_worker(engine, executor):
    everyone = threading.Barrier(engine.threads, timeout=TIMEOUT)
    calls = [dask.delayed(lambda: everyone.wait(), pure=False)() for _ in range(engine.threads)]
    assert sorted(dask.compute(*calls, scheduler=executor)) == list(range(engine.threads))


def test_a_call_can_be_cancelled_only_until_it_starts(engine, executor):
    door, calls = Door(), []
    with all_workers_busy(engine):
        queued = executor.submit(calls.append, 1)
        assert (queued.running(), queued.cancel(), queued.cancel()) == (False, True, True)
        assert concurrent.futures.wait([queued], TIMEOUT).done == {queued}
    started = executor.submit(door, 2)
    door.await_caller()
    assert (started.running(), started.cancel()) == (True, False)
    door.open()
    assert (started.result(TIMEOUT), calls) == (2, [])


def test_a_shutdown_waits_for_its_own_calls_and_leaves_the_engine_open():
    with ab.Engine(threads=1) as engine:
        executor, door, never = engine.as_executor(), Door(), ab.Future()
        engine.submit(id, never)
        started, queued = executor.submit(door, 1), executor.submit(int)
        door.await_caller()
        shutdown = in_thread(lambda: (executor.shutdown(cancel_futures=True), started.done()))
        until(queued.cancelled)
        with pytest.raises(RuntimeError, match="after shutdown"):
            executor.submit(int)
        door.open()
        assert shutdown.result(TIMEOUT) == (None, True)
        assert engine.as_executor().submit(abs, -1).result(TIMEOUT) == 1


def test_a_callback_may_shut_it_down(executor):
    door, has_returned = Door(), threading.Event()
    executor.submit(door).add_done_callback(lambda _: (executor.shutdown(), has_returned.set()))
    door.open()
    assert has_returned.wait(TIMEOUT)


def test_a_task_may_wait_for_a_call_on_the_only_worker():
    def parent():
        with engine.as_executor() as executor:
            first, second = executor.submit(abs, -1).result(TIMEOUT), executor.submit(abs, -2)
        return first, second.result(0)

    with ab.Engine(threads=1) as engine:
        assert engine.submit(parent).result(TIMEOUT) == (1, 2)


def test_a_close_of_the_engine_ends_every_call():
    door, engine = Door(), ab.Engine(threads=1)
    executor = engine.as_executor()
    started, queued = executor.submit(door), executor.submit(int)
    door.await_caller()
    closed = in_thread(engine.close, True)
    assert not concurrent.futures.wait([started, queued], TIMEOUT).not_done
    door.open()
    closed.result(TIMEOUT)
    assert (type(started.exception()), queued.cancelled()) == (ab.FutureCancelled, True)
    with pytest.raises(ab.EngineClosed):
        executor.submit(int)
    executor.shutdown()


def test_tasks_keep_their_options(executor):
    calls = []
    step = ab.task(calls.append, ordered=True)
    list(executor.map(step, range(50), timeout=TIMEOUT))
    assert calls == list(range(50))
    moved = executor.submit(ab.task(same, device="sim:0"), np.ones(1)).result(TIMEOUT)
    assert isinstance(moved, ab.Device("sim:0").xp.ndarray)


def test_any_error_is_delivered(executor):
    def throw(error):
        raise error

    for error in (MyError(), SystemExit(), StopIteration()):
        assert executor.submit(throw, error).exception(TIMEOUT) is error


def test_a_call_follows_its_arguments_kernels_and_is_done_once_its_own_have_run(rig, executor):
    producer = ab.Stream(rig.device)
    with rig.stall(producer), producer:
        call = executor.submit(lambda x: x * 2, rig.full(1) + 1)
        until(call.job.done)
        assert not call.done()
    assert rig.read(call.result(TIMEOUT)) == 4
