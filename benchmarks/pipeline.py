"""How near a pipeline of sleeping stages comes to the ideal, and what it costs per item."""

import asyncio
import collections
import time
from concurrent.futures import ThreadPoolExecutor

import anabranch as ab
from benchmarks.harness import alternate, duration, report

STAGES, ITEMS, SECONDS = 4, 64, 0.01


def nap(x):
    time.sleep(SECONDS)
    return x + 1


def overlap(engine):
    """Each stage is ordered, so it works on one item at a time, as a device of its own would."""
    pipeline = ab.Pipeline(engine, [ab.task(nap, ordered=True) for _ in range(STAGES)])
    expected = list(range(STAGES, STAGES + ITEMS))

    def serial():
        for x in range(ITEMS):
            for _ in range(STAGES):
                x = nap(x)

    def plain():
        assert list(pipeline.map(iter(range(ITEMS)))) == expected

    async def on_a_loop():
        assert [y async for y in pipeline.map(iter(range(ITEMS)))] == expected

    alone, *times = alternate(serial, plain, lambda: asyncio.run(on_a_loop()), rounds=3)
    ideal = ITEMS / (ITEMS + STAGES - 1)
    for loop, seconds in zip(("for", "async for"), times, strict=True):
        share = alone / (STAGES * seconds) / ideal
        work = f"4 sleeping stages, 64 items, {loop} / ideal"
        detail = f"{duration(seconds)} against {duration(alone)} serial"
        report(work, f"{share:.1%}", share >= 0.9, ">= 90%", detail)


def overhead(engine, count=5000):
    """No target: three stages that do nothing, beside a chain of bounded maps over threads."""
    pipeline = ab.Pipeline(engine, [abs] * 3)

    def bounded_map(pool, items):
        pending = collections.deque()
        for item in items:
            pending.append(pool.submit(abs, item))
            if len(pending) == 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    with ThreadPoolExecutor(engine.threads) as pool:

        def by_hand():
            return sum(bounded_map(pool, bounded_map(pool, bounded_map(pool, range(count)))))

        assert sum(pipeline.map(range(count))) == by_hand()
        ours, peer = alternate(lambda: sum(pipeline.map(range(count))), by_hand, rounds=5)
    print(
        f"an item through 3 empty stages: {duration(ours / count)}, "
        f"and {duration(peer / count)} by hand on a ThreadPoolExecutor"
    )


if __name__ == "__main__":
    with ab.Engine(threads=STAGES) as engine:
        overlap(engine)
    with ab.Engine(threads=2) as engine:
        overhead(engine)
