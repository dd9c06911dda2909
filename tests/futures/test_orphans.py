"""No future stays pending once nothing can complete it."""

import asyncio
import concurrent.futures
import gc

import anyio
import pytest
import uvloop

import anabranch as ab
from tests.engine.runtime.kinds import in_thread, on_every_loop, until
from tests.futures.test_future import done
from tests.rigs import TIMEOUT

on_asyncio = pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
ENDINGS = (ab.BrokenPromise, ab.FutureCancelled)


@on_asyncio
@pytest.mark.parametrize("adapted", ["on the loop", "while it is stopped", "after its close"])
def test_an_adapter_fails_when_the_loop_of_its_original_closes(new_loop, adapted):
    async def adapt():
        return ab.as_future(original)

    loop = new_loop()
    original = loop.create_future()
    if adapted == "after its close":
        loop.close()
    adapter = loop.run_until_complete(adapt()) if adapted == "on the loop" else None
    adapter = adapter or ab.as_future(original)
    loop.close()
    with pytest.raises(ab.BrokenPromise):
        adapter.wait(TIMEOUT)


@on_asyncio
def test_an_adapter_gets_a_result_that_came_as_the_loop_closed(new_loop):
    loop = new_loop()
    original = loop.create_future()
    adapter = ab.as_future(original)
    original.set_result(1)
    loop.close()
    assert adapter.wait(TIMEOUT) == 1


def test_an_adapter_fails_when_its_original_is_dropped():
    with pytest.raises(ab.BrokenPromise):
        ab.as_future(concurrent.futures.Future()).wait(TIMEOUT)


@pytest.mark.parametrize("use", ["wait", "await", "gather", "input"])
@pytest.mark.parametrize("link", ["then", "then_async"])
def test_the_child_of_a_dropped_future_fails_whoever_needs_it(engine, link, use):
    child = getattr(ab.Future(), link)(done)

    async def awaiting():
        with anyio.fail_after(TIMEOUT):
            await child

    with pytest.raises(ab.BrokenPromise):
        {
            "wait": lambda: child.wait(TIMEOUT),
            "await": lambda: anyio.run(awaiting),
            "gather": lambda: ab.gather([child]).wait(TIMEOUT),
            "input": lambda: engine.submit(id, child).wait(TIMEOUT),
        }[use]()


def test_a_wait_on_the_main_thread_notices_that_the_parent_is_dropped():
    parents = [ab.Future()]
    child = parents[0].then(id)
    in_thread(lambda: (until(lambda: child.done_listeners), parents.clear()))
    with pytest.raises(ab.BrokenPromise):
        child.wait(TIMEOUT)


@on_every_loop
@pytest.mark.parametrize("way", ["submit", "then_async"])
def test_a_coroutines_future_ends_with_its_loop(engine, run, way):
    started = ab.Future()

    async def for_ever(_):
        started.set_result(None)
        await anyio.sleep_forever()

    async def main():
        future = engine.submit(for_ever, 0) if way == "submit" else done(0).then_async(for_ever)
        await started
        return [future]

    (future,) = run(main)
    with pytest.raises(ENDINGS):
        future.wait(TIMEOUT)


@on_asyncio
def test_a_coroutine_that_a_closing_loop_never_started_fails(new_loop):
    async def main():
        return [parent.then_async(asyncio.sleep)]

    loop, parent = new_loop(), ab.Future()
    (child,) = loop.run_until_complete(main())
    parent.set_result(0)
    loop.close()
    gc.collect()
    with pytest.raises(ENDINGS):
        child.wait(TIMEOUT)


@pytest.mark.parametrize("waiter", ["task", "coroutine", "argument"])
def test_a_wait_that_is_under_way_hears_that_the_parent_was_dropped(engine, waiter):
    async def awaited():
        return await child

    parents = [ab.Future()]
    child = parents[0].then(id)
    work = {"task": [lambda: child.wait()], "coroutine": [awaited], "argument": [id, child]}
    future = engine.submit(*work[waiter])
    until(lambda: child.done_listeners)
    parents.clear()
    with pytest.raises(ab.BrokenPromise):
        future.wait(TIMEOUT)
