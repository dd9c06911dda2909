"""Tasks and callbacks inherit their submitter's loop for coroutines, and not its library's mark."""

import threading

import anyio
import pytest
import sniffio

import anabranch as ab
from tests.engine.runtime.kinds import KINDS, in_thread, on_every_loop, row, submitter
from tests.futures.test_future import done
from tests.rigs import TIMEOUT


async def thread(_=None):
    return threading.current_thread()


@on_every_loop
@pytest.mark.parametrize("completer", ["already done", "its loop", "a thread", "another loop"])
@pytest.mark.parametrize("link", ["then", "executor", "then_async", "add_done_callback"])
def test_a_callbacks_coroutine_runs_on_the_loop_that_registered_it(engine, run, link, completer):
    parent, submitted = done(0) if completer == "already done" else ab.Future(), ab.Future()

    def callback(_):
        submitted.set_result(engine.submit(thread))
        return submitted

    async def complete():
        parent.set_result(0)

    async def main():
        if link == "executor":
            parent.then(callback, executor=engine)
        else:
            getattr(parent, link)(callback)
        if completer == "its loop":
            await complete()
        elif completer == "a thread":
            await in_thread(parent.set_result, 0)
        elif completer == "another loop":
            await in_thread(anyio.run, complete)
        return await (await submitted)

    assert run(main) is threading.current_thread()


@on_every_loop
@pytest.mark.parametrize("kind", [*KINDS[:-1], "pipeline"])
def test_a_tasks_coroutine_runs_on_the_loop_that_submitted_the_task(engine, run, kind):
    def task(_):
        return engine.submit(lambda: engine.submit(thread))

    async def main():
        if kind == "pipeline":
            return await anext(ab.Pipeline(engine, [task]).map([0]))
        return await submitter(kind, engine, task)(0)

    assert run(main) is threading.current_thread()


@on_every_loop
def test_a_callback_from_no_loop_does_not_borrow_its_completers(engine, run):
    parent = ab.Future()
    child = parent.then_async(lambda _: engine.submit(thread))

    async def main():
        parent.set_result(0)
        return await child

    assert run(main).name == "anabranch-loop"


@on_every_loop
def test_once_that_loop_has_ended_the_engines_own_takes_over(engine, run):
    parent = ab.Future()

    async def main():
        return [
            parent.then_async(lambda _: engine.submit(thread)),
            engine.submit(lambda _: engine.submit(thread), parent),
        ]

    futures = run(main)
    parent.set_result(0)
    assert [ran_on.name for ran_on in ab.wait_all(futures, TIMEOUT)] == ["anabranch-loop"] * 2


@on_every_loop
@pytest.mark.parametrize("kind", [*KINDS, "stage", "source", "callback"])
def test_a_worker_does_not_seem_to_be_in_its_submitters_async_library(engine, run, kind):
    def check(x):
        with pytest.raises(sniffio.AsyncLibraryNotFoundError):
            sniffio.current_async_library()
        anyio.run(anyio.sleep, 0)
        return x

    async def main():
        if kind == "callback":
            return await done(0).then(lambda _: check(1), executor=engine)
        if kind in KINDS:
            return await submitter(kind, engine, check)(row(1))
        stage, items = (check, [1]) if kind == "stage" else (abs, map(check, [1]))
        return await anext(ab.Pipeline(engine, [stage]).map(items))

    assert run(main) == 1
