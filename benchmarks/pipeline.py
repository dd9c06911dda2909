"""How near pipelines of sleeping stages come to the ideal, and what they cost per item.

The peers are threads and queues written by hand, and SPDL if it is installed.
"""

import asyncio
import collections
import functools
import importlib.util
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anabranch as ab
from benchmarks.harness import alternate, duration, report

STAGES, ITEMS, SECONDS = 4, 64, 0.01
HAS_SPDL = importlib.util.find_spec("spdl") is not None
END = object()


def nap(x, times=1):
    time.sleep(SECONDS * times)
    return x + 1


def by_threads(fn, items, count=1):
    """A stage by hand: `count` threads, and bounded queues that keep the items in order."""
    calls, results = queue.Queue(1), queue.Queue(count)

    def feed():
        for item in items:
            results.put(result := queue.SimpleQueue())
            calls.put((item, result))
        for _ in range(count):
            calls.put(END)
        results.put(END)

    def work():
        for item, result in iter(calls.get, END):
            result.put(fn(item))

    for target in (feed, *[work] * count):
        threading.Thread(target=target).start()
    return (result.get() for result in iter(results.get, END))


def forked(items, count):
    """The same items for each of `count` branches by hand."""
    queues = [queue.Queue(4) for _ in range(count)]

    def feed():
        for item in itertools.chain(items, [END]):
            for branch in queues:
                branch.put(item)

    threading.Thread(target=feed).start()
    return [iter(branch.get, END) for branch in queues]


def by_spdl(items, stages):
    """Each stage is a function, and how many of its calls run at once."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(items)
    for fn, count in stages:
        builder.pipe(fn, concurrency=count, output_order="input" if count > 1 else "completion")
    pipeline = builder.add_sink(2).build(num_threads=sum(count for _, count in stages))
    with pipeline.auto_stop():
        return list(pipeline)


def compare(work, ideal, expected, rivals):
    """`ideal` is the time with no hand-offs, and includes filling the pipeline."""

    def checked(rival):
        assert list(rival()) == expected

    times = alternate(*(functools.partial(checked, rival) for rival in rivals.values()), rounds=3)
    ours, *peers = (ideal / seconds for seconds in times)
    detail = ", ".join(f"{name} {s:.1%}" for name, s in zip(list(rivals)[1:], peers, strict=True))
    report(f"{work} / ideal", f"{ours:.1%}", ours >= 0.9, ">= 90%", detail)


def replicas(engine, count, others):
    """Each replica has one item. The stages on either side need `others` of the time for theirs."""
    slow, quick = (functools.partial(nap, times=times) for times in (count, others))
    items = range(ITEMS)
    middle = ab.Pipeline.stage(slow, devices=[f"sim:{n}" for n in range(count)], depth=1)
    first, last = (ab.task(quick, ordered=True) for _ in range(2))
    pipeline = ab.Pipeline(engine, [first, middle, last])
    rivals = {
        "ours": lambda: pipeline.map(items),
        "by hand": lambda: by_threads(quick, by_threads(slow, by_threads(quick, items), count)),
    }
    if HAS_SPDL:
        rivals["SPDL"] = lambda: by_spdl(items, [(quick, 1), (slow, count), (quick, 1)])
    ideal = (ITEMS + (count + 1) * others) * SECONDS
    work = f"{count} replicas, between stages {others:.0%} busy"
    compare(work, ideal, [x + 3 for x in items], rivals)


def branches(engine):
    """One stage beside three. SPDL cannot join branches, so there they are in a line."""
    items = range(ITEMS)
    short, *long = (ab.task(nap, ordered=True) for _ in range(4))
    pipeline = ab.Pipeline(engine, [ab.Pipeline.branch(short, long), sum])

    def by_hand():
        left, right = forked(items, 2)
        right = by_threads(nap, by_threads(nap, by_threads(nap, right)))
        return map(sum, zip(by_threads(nap, left), right, strict=True))

    rivals = {"ours": lambda: pipeline.map(items), "by hand": by_hand}
    if HAS_SPDL:
        line = [lambda x: (nap(x), x), *[lambda pair: (pair[0], nap(pair[1]))] * 3, sum]
        rivals["SPDL"] = lambda: by_spdl(items, [(fn, 1) for fn in line])
    ideal = (ITEMS + 2) * SECONDS
    compare("Branches of 1 and 3 sleeping stages", ideal, [2 * x + 4 for x in items], rivals)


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
    if HAS_SPDL:
        (peer,) = alternate(lambda: by_spdl(range(count), [(abs, 1)] * 3), rounds=3)
        print(f"an item through 3 empty stages of SPDL: {duration(peer / count)}")


if __name__ == "__main__":
    with ab.Engine(threads=2) as engine:
        overhead(engine)  # First: once a device is in use, every task is searched for its arrays.
    with ab.Engine(threads=8) as engine:
        overlap(engine)
        branches(engine)
        for count, others in [(2, 0.5), (4, 0.5), (4, 1)]:
            replicas(engine, count, others)
