"""Ways in which other libraries have failed their users, where no other test plays one whole."""

import asyncio
import contextlib
import gc
import sys
import threading
import tracemalloc
import weakref
from functools import partial

import anyio
import numpy as np
import pytest

import anabranch as ab
from tests.stress.harness import PATIENCE, Injected, amount, in_threads, single, until


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_nodes_stop_iteration_reaches_its_awaiter(engine, backend):
    program = engine.compile(single(lambda x: next(iter(x))))

    async def main():
        with anyio.fail_after(PATIENCE), pytest.raises(RuntimeError) as caught:
            await program.run([])
        assert isinstance(caught.value.__cause__, StopIteration)

    anyio.run(main, backend=backend)


def test_submitted_branches_fail_alone(engine):
    def fail(x):
        raise Injected

    source, calls = engine.submit(abs, -2), []
    good = engine.submit(str, engine.submit(float, source))
    bad = engine.submit(calls.append, engine.submit(fail, source))
    result, error = ab.gather([good, bad], return_exceptions=True).wait(PATIENCE)
    assert (result, type(error), calls) == ("2.0", Injected, [])


def test_a_cancelled_node_keeps_its_place_until_it_returns_and_frees_it_once(engine):
    inside, followers, leave = [], [], threading.Semaphore(0)

    def node(x):
        inside.append(x)
        assert leave.acquire(timeout=PATIENCE)
        return x

    graph = ab.Graph()
    graph.output(graph.call(followers.append, graph.call(node, graph.input("x"))))
    program = engine.compile(graph, max_in_flight=1)
    runs = [program.submit(n) for n in range(3)]
    until(lambda: inside)
    assert runs[0].cancel()
    for count in (1, 2, 3):
        until(lambda count=count: len(inside) >= count)
        until(
            lambda: len(engine.work_scheduler.workers._unfinished) == 1
        )  # Only the worker in the node.
        assert inside == list(range(count))
        leave.release()
    ab.wait_all(runs[1:], PATIENCE)
    assert followers == [1, 2]


def test_a_hundred_thousand_timed_out_awaits_leave_memory_flat():
    shutdown = ab.Future()

    async def time_out(times):
        for _ in range(times):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await shutdown

    with asyncio.Runner() as runner:
        runner.run(time_out(amount(9_000, 90_000)))
        tracemalloc.start(50)
        line = sys._getframe().f_lineno + 1
        runner.run(time_out(amount(1_000, 10_000)))
        gc.collect()
        # The type cache keeps up to 4,096 of the attribute names that asyncio makes for lookups.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
    # That call's alone: other threads may be at work, and without a GIL the collector allocates.
    ours = snapshot.filter_traces([tracemalloc.Filter(True, __file__, line, all_frames=True)])
    grown = sum(trace.size for trace in ours.traces)
    assert (shutdown.done_listeners, grown < 20_000) == ({}, True)


async def test_ten_thousand_large_inputs_are_held_back_and_the_loop_keeps_turning(engine):
    alive, most, release = weakref.WeakSet(), [0], ab.Future()

    class Large(bytearray):
        __hash__ = object.__hash__

    def inputs():
        for _ in range(10_000):
            alive.add(item := Large(100_000))
            most[0] = max(most[0], len(alive))
            yield item

    async def consume():
        stages = [lambda item: release.then(lambda _: len(item))]
        return [size async for size in ab.Pipeline(engine, stages, depth=8).map(inputs())]

    consumer = asyncio.ensure_future(consume())
    async with asyncio.timeout(PATIENCE):
        while len(alive) < 8:  # The stage is stuck, so this goes on only if the loop turns.
            await asyncio.sleep(0.001)
        release.set_result(None)
        assert await consumer == [100_000] * 10_000
    assert most[0] < 50


async def test_submitters_past_the_limits_are_refused_and_their_inputs_let_go(engine):
    release, inputs = threading.Event(), []  # So no worker is free to clear up after them.
    graph = single(lambda x: release.wait(PATIENCE))
    program = engine.compile(graph, max_in_flight=8, max_queued=8)
    runs = []
    for _ in range(10_000):
        large = np.empty(1 << 20, np.uint8)
        inputs.append(weakref.ref(large))
        runs.append(program.submit(large))
    del large
    assert [run.done() for run in runs] == [False] * 16 + [True] * (len(runs) - 16)
    held = sum(alive() is not None for alive in inputs)
    release.set()
    assert (held, await ab.gather(runs[:16])) == (16, [True] * 16)
    assert {type(run.exception()) for run in runs[16:]} == {ab.Overloaded}


@pytest.mark.parametrize("callers", [1, 4])
def test_a_line_of_tiny_nodes_costs_at_most_one_hand_off_a_run(engine, callers, monkeypatch):
    def line(x):
        for _ in range(500):
            x = np.sqrt(x + 1)
        return x

    x, posts = np.ones(16), []
    program, workers = engine.compile(ab.trace(line, x), jit=False), engine.work_scheduler.workers
    post = workers.post
    monkeypatch.setattr(workers, "post", lambda job, *order: posts.append(job) or post(job, *order))
    called = in_threads(*[partial(program, x)] * callers)
    assert posts == []
    submitted = in_threads(*[lambda: program.submit(x).wait(PATIENCE)] * callers)
    assert len(posts) == callers
    np.testing.assert_allclose([*called, *submitted], [line(x)] * 2 * callers)
