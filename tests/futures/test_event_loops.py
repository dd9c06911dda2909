import asyncio
import contextvars
import gc
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio
import uvloop

import anabranch as ab
from tests.futures.test_future import MyError, done, failed
from tests.rigs import TIMEOUT

RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
}


@pytest.fixture(params=RUNNERS)
def run(request):
    return RUNNERS[request.param]


async def until(condition):
    with anyio.fail_after(TIMEOUT):
        while not condition():
            await anyio.lowlevel.checkpoint()


def test_one_future_serves_every_kind_of_waiter_at_once():
    future, all_waiting = ab.Future(), threading.Barrier(4, timeout=TIMEOUT)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, all_waiting.wait)
            return await future

    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(run, main) for run in RUNNERS.values()] + [pool.submit(future.wait)]
        all_waiting.wait()
        future.set_result(7)
    assert [wait.result() for wait in waits] == [7] * 4


def test_ten_thousand_awaiters_add_no_thread(run):
    future, values = ab.Future(), []

    async def wait():
        values.append(await future)

    async def main():
        threads = threading.active_count()
        async with anyio.create_task_group() as group:
            for _ in range(10_000):
                group.start_soon(wait)
            await until(lambda: len(future.done_listeners) == 10_000)
            assert threading.active_count() <= threads
            future.set_result(1)

    run(main)
    assert values == [1] * 10_000


def test_a_cancel_scope_detaches_only_its_own_waiter(run):
    async def main():
        future = ab.Future()
        for _ in range(100):
            with anyio.move_on_after(0) as scope:
                await future
            assert scope.cancelled_caught
        assert (future.done(), future.done_listeners) == (False, {})
        threading.Thread(target=future.set_result, args=(1,)).start()
        return await future

    assert run(main) == 1


def test_errors_cross_the_bridge(run, engine):
    async def main():
        with pytest.raises(ZeroDivisionError):
            await engine.submit(lambda: 1 / 0)
        with pytest.raises(RuntimeError) as caught:
            await engine.submit(next, iter([]))
        assert isinstance(caught.value.__cause__, StopIteration)
        cancelled = ab.Future()
        cancelled.cancel()
        with pytest.raises(ab.FutureCancelled):
            await cancelled

    run(main)


def test_a_coroutine_callback_runs_on_the_loop_and_in_the_context_that_chained_it(run):
    variable = contextvars.ContextVar("variable")

    async def callback(parent):
        await anyio.lowlevel.checkpoint()
        return await parent + 1, threading.current_thread(), variable.get()

    async def main():
        variable.set("chainer")
        future = ab.Future()
        child = future.then_async(callback)
        threading.Thread(target=future.set_result, args=(1,)).start()
        with pytest.raises(MyError):
            await failed(MyError()).then_async(callback)
        return await child

    assert run(main) == (2, threading.current_thread(), "chainer")


@pytest.mark.parametrize("through", ["then_async", "submit"])
@pytest.mark.parametrize("started", [False, True])
def test_cancelling_stops_the_coroutine(run, engine, through, started):
    steps = []

    async def forever(*_):
        steps.append("started")
        try:
            await anyio.sleep_forever()
        finally:
            steps.append(ab.stop_requested())

    async def main():
        future = done(1).then_async(forever) if through == "then_async" else engine.submit(forever)
        await until(lambda: steps or not started)
        future.cancel()
        await until(lambda: len(steps) == 2 or not started)

    run(main)
    assert steps == ["started", True] if started else "started" not in steps[1:]


def test_a_coroutine_whose_loop_ends_still_completes_its_future(run):
    async def main():
        parent = ab.Future()
        running = done(1).then_async(lambda parent: anyio.sleep_forever())
        await anyio.lowlevel.checkpoint()
        return parent, running, parent.then_async(lambda parent: anyio.sleep(0))

    parent, running, unstarted = run(main)
    parent.set_result(1)
    with pytest.raises((ab.FutureCancelled, ab.BrokenPromise)):
        running.wait(TIMEOUT)
    with pytest.raises(ab.BrokenPromise, match="loop closed"):
        unstarted.wait(TIMEOUT)


def test_a_loop_that_is_closed_under_a_coroutine_breaks_its_future():
    async def start():
        future = done(1).then_async(lambda parent: asyncio.sleep(1000))
        for _ in range(3):
            await asyncio.sleep(0)
        return future

    loop = asyncio.new_event_loop()
    future = loop.run_until_complete(start())
    loop.close()
    with pytest.raises(ab.BrokenPromise):
        future.wait(TIMEOUT)
    del future
    gc.collect()  # asyncio reports its abandoned task now, and not during another test.


def test_a_coroutine_callback_needs_a_loop():
    with pytest.raises(RuntimeError, match="not called on an event loop"):
        done(1).then_async(lambda parent: asyncio.sleep(0)).wait()


def test_a_blocking_wait_on_a_loops_thread_warns_and_names_the_async_form(run):
    async def main():
        warns = pytest.warns(RuntimeWarning, match="await future")
        with warns as caught, pytest.raises(TimeoutError):
            ab.Future().result(0.001)
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            assert done(1).wait() == 1

    run(main)


def test_a_closed_loop_is_harmless(capfd, caplog):
    future, loop = ab.Future(), asyncio.new_event_loop()

    async def leave_waiters():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)
        return future.to_asyncio()

    loop.run_until_complete(leave_waiters())
    loop.close()
    child = future.then(ab.Future.value)
    future.set_result(1)
    gc.collect()
    assert (child.value(), capfd.readouterr().err, caplog.records) == (1, "", [])


async def test_asyncios_own_combinators(engine):
    never, release = ab.Future(), threading.Event()
    assert await asyncio.gather(engine.submit(abs, -1), done(2)) == [1, 2]
    assert await asyncio.wait_for(engine.submit(abs, -3), TIMEOUT) == 3
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(never, 0.001)

    async def wait(future):
        return await future

    with pytest.raises(ExceptionGroup) as caught:
        async with asyncio.TaskGroup() as group:
            group.create_task(wait(never))
            group.create_task(wait(engine.submit(lambda: 1 / 0)))
    assert caught.group_contains(ZeroDivisionError)

    slow = engine.submit(release.wait, TIMEOUT)
    asyncio.get_running_loop().call_soon(release.set)
    assert await asyncio.wait([slow, never], return_when="FIRST_COMPLETED") == ({slow}, {never})
    assert (never.done(), never.done_listeners) == (False, {})


async def test_a_burst_of_completions_wakes_the_loop_once(monkeypatch):
    loop, wakes = asyncio.get_running_loop(), []
    futures = [ab.Future() for _ in range(500)]
    waiters = [asyncio.ensure_future(future) for future in futures]
    await until(lambda: futures[-1].done_listeners)
    original = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda f: wakes.append(f) or original(f))
    if write := getattr(os, "eventfd_write", None):
        monkeypatch.setattr(os, "eventfd_write", lambda *args: wakes.append(args) or write(*args))
    completer = threading.Thread(target=lambda: [future.set_result(1) for future in futures])
    completer.start()
    completer.join()
    assert await asyncio.gather(*waiters) == [1] * 500
    assert len(wakes) == 1


async def await_another_thread():
    future = ab.Future()
    asyncio.get_running_loop().call_soon(threading.Thread(target=future.set_result, args=[1]).start)
    return await future


@pytest.mark.skipif(not hasattr(os, "eventfd"), reason="only Linux has eventfd")
def test_loops_that_come_and_go_or_take_turns_keep_no_more_files(monkeypatch):
    made, closed, make, close = [], [], os.eventfd, os.close
    monkeypatch.setattr(os, "eventfd", lambda *args: made.append(make(*args)) or made[-1])
    monkeypatch.setattr(os, "close", lambda fd: closed.append(fd) or close(fd))
    with asyncio.Runner() as first, asyncio.Runner() as second:
        assert [runner.run(await_another_thread()) for runner in [first, second] * 5] == [1] * 10
    assert len(made) == 2
    uvloop.run(await_another_thread())
    trio.run(until, lambda: gc.collect() is None or set(made) <= set(closed))


def test_a_resumed_task_may_run_its_loop_again():
    async def main():
        await await_another_thread()
        loop, outer = asyncio.get_running_loop(), asyncio.current_task()
        asyncio.tasks._leave_task(loop, outer)
        inner = loop.create_task(await_another_thread())
        loop.set_exception_handler(lambda loop, context: inner.cancel())
        while not inner.done():
            loop._run_once()
        asyncio.tasks._enter_task(loop, outer)
        return inner.result()

    assert asyncio.run(main()) == 1


async def test_asyncio_futures_come_in_and_go_out():
    task = asyncio.create_task(asyncio.sleep(0, 5))
    assert await (await asyncio.to_thread(lambda: [ab.as_future(task)]))[0] == 5
    with pytest.raises(RuntimeError, match="StopIteration"):
        await failed(StopIteration()).to_asyncio()
    future = ab.Future()
    future.to_asyncio().cancel()
    await until(lambda: not future.done_listeners)
    converted = future.to_asyncio()
    threading.Thread(target=future.set_result, args=(6,)).start()
    assert await converted == 6
