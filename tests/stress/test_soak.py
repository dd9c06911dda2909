"""A million runs with the cycle collector off leave the process as they found it."""

import asyncio
import gc
import os
import sys
import threading
from collections import Counter

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import lifetime
from anabranch.devices.sim import memory
from anabranch.devices.sim.clocks import SimEvent
from anabranch.devices.threads import FREE_THREADED
from tests.rigs import free_for_idle_threads
from tests.stress.harness import PATIENCE, Injected, amount, single

BATCH = 100
IO_THREADS = 20  # More than a batch is likely to need at once.
GOOD, BAD = np.ones(4), -np.ones(4)


def checked(x):
    if x[0] < 0:
        raise Injected
    return x


async def later(x):
    return checked(x)


def on_a_device(x):
    x = ab.task(checked)(x)
    with ab.on_device("sim:0"):
        return x + ab.task(abs)(x)


def rows(x):
    return x + ab.task(checked)(x)


def forking(x):
    return ab.join(ab.fork(ab.task(checked), x)) + ab.cond(x[0] > 0, abs, np.negative, x)


def ways_to_run(engine):
    """Functions from an input to a future, and how often to use each."""

    def compiled(function, **options):
        return engine.compile(ab.trace(function, GOOD), **options).submit

    step, io = ab.task(checked, ordered=True), ab.task(checked, blocking=True)
    plain = compiled(lambda x: ab.task(checked)(x) + 1)
    pipeline = ab.Pipeline(engine, [checked, abs])
    return {
        plain: 20,
        compiled(lambda x: step(x) * ab.task(abs)(x), max_in_flight=4, memory_limit=10_000): 2,
        compiled(lambda x: io(x) + 1): 1,
        compiled(lambda x: ab.task(later, returns=GOOD)(x)): 1,
        compiled(lambda x: ab.task(checked)(x), max_in_flight=1, max_queued=1): 2,
        compiled(forking): 1,
        compiled(lambda x: ab.join(ab.Lazy(ab.task(checked), x))): 1,
        compiled(on_a_device): 1,
        compiled(on_a_device, output_device="cpu"): 1,
        ab.Batcher(engine.compile(ab.trace(rows, GOOD, dynamic={"x": [0]})), 8, 0.001).submit: 1,
        lambda x: engine.submit(next, pipeline.map([x, x])): 1,
        lambda x: plain(engine.submit(checked, x)): 2,
        lambda x: plain(x).then_async(lambda run: engine.submit(later, run)): 1,
        lambda x: plain(x).then(ab.Future.value, executor=engine): 1,
    }


def fill_the_io_pool(engine):
    """Its threads start as needed and stay, and each holds over a hundred blocks of memory."""
    everyone = threading.Barrier(IO_THREADS, timeout=PATIENCE)
    meet = ab.task(lambda _: everyone.wait(), blocking=True)
    program = engine.compile(single(meet))
    ab.gather([program.submit(GOOD) for _ in range(IO_THREADS)]).result(PATIENCE)


def live_events():
    return sum(type(thing) is SimEvent for thing in gc.get_objects())


async def census(engine):
    """What the process holds, once the engine is idle."""
    async with asyncio.timeout(PATIENCE):
        while engine.work_scheduler.counter.tokens or engine.work_scheduler.pending:
            await asyncio.sleep(0.001)
    lifetime.release_held_memory()
    # First, because it also empties Python's free lists, which take many runs to fill.
    in_cycles = gc.collect()
    free_for_idle_threads()
    return {
        "objects in cycles": in_cycles,
        "memory blocks": sys.getallocatedblocks(),
        "device bytes": memory.bytes_in_use(ab.Device("sim:0")),
        "events": live_events(),
        "threads": sum(thread.name != "anabranch-io" for thread in threading.enumerate()),
        "files": len(os.listdir("/dev/fd")),  # noqa: PTH208
    }


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.skipif(os.name != "posix", reason="counts files in /dev/fd")
def test_memory_threads_events_and_files_stay_flat(rng, no_collector):
    endings, shutdown = Counter(), ab.Future()

    async def batches(ways, runs):
        for _ in range(runs // BATCH):
            starts = rng.choices(list(ways), list(ways.values()), k=BATCH)
            futures = [start(BAD if rng.random() < 0.1 else GOOD) for start in starts]
            for future in rng.sample(futures, BATCH // 10):
                future.cancel()
            async with asyncio.timeout(PATIENCE):
                await ab.collect_any([shutdown, ab.gather(futures, return_exceptions=True)])
            endings.update(type(future.exception()).__name__ for future in futures)

    runs = amount(12_000, 1_000_000)
    with ab.Engine(threads=3) as engine, asyncio.Runner() as runner:
        ways = ways_to_run(engine)
        fill_the_io_pool(engine)
        runner.run(batches(ways, 2000))
        before = runner.run(census(engine))
        runner.run(batches(ways, runs))
        after = runner.run(census(engine))
        io_threads = len(engine.work_scheduler.blocking_workers.threads)

    assert endings.keys() == {"NoneType", "Injected", "FutureCancelled", "Overloaded"}
    # The same allowance for either number of runs. One object per cancelled run exceeds it.
    allowed = {"memory blocks": 1000, "device bytes": 4096, "events": 50, "threads": 2, "files": 0}
    growth = {what: after[what] - before[what] for what in allowed}
    assert {what: count for what, count in growth.items() if count > allowed[what]} == {}
    # Without a GIL, the collector also frees what an idle thread made and another has dropped.
    assert after["objects in cycles"] < (20_000 if FREE_THREADED else 100)
    assert io_threads < BATCH
