"""Futures beside `torch.futures`, and submits beside `loop.run_in_executor`."""

import asyncio
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch.futures

import anabranch as ab
from benchmarks.harness import alternate, report, report_speedup

MANY = 20_000


def create_set_read(library):
    future_class = library.Future
    for index in range(MANY):
        future = future_class()
        future.set_result(index)
        value = future.wait()
    assert value == MANY - 1


def increment(parent):
    return parent.value() + 1


def chains(library):
    for _ in range(MANY // 100):
        head = tail = library.Future()
        for _ in range(100):
            tail = tail.then(increment)
        head.set_result(0)
        assert tail.wait() == 100


def collect(library):
    futures = [library.Future() for _ in range(MANY)]
    collected = library.collect_all(futures)
    for index, future in enumerate(futures):
        future.set_result(index)
    assert len(collected.wait()) == MANY


def one():
    return 1


def submits():
    async def one_at_a_time(start):
        for _ in range(2000):
            assert await start(one) == 1

    async def together(start, gather):
        assert sum(await gather([start(one) for _ in range(MANY)])) == MANY

    with asyncio.Runner() as runner, ab.Engine(threads=2) as engine, ThreadPoolExecutor(2) as pool:
        in_executor = partial(runner.get_loop().run_in_executor, pool)
        ours, peer = alternate(
            lambda: runner.run(one_at_a_time(engine.submit)),
            lambda: runner.run(one_at_a_time(in_executor)),
            rounds=21,
        )
        report_speedup("await one submit, beside run_in_executor", ours / 2000, peer / 2000, 1.2)
        ours, peer = alternate(
            lambda: runner.run(together(engine.submit, ab.gather)),
            lambda: runner.run(together(in_executor, lambda futures: asyncio.gather(*futures))),
        )
        report_speedup("20,000 submits together, beside run_in_executor", ours, peer, 4)


def pending_size():
    futures = [None] * MANY
    tracemalloc.start()
    for index in range(MANY):
        futures[index] = ab.Future()
    size = tracemalloc.get_traced_memory()[0] / MANY
    tracemalloc.stop()
    report("a pending future", f"{size:.0f} B", size < 250, "< 250 B")


if __name__ == "__main__":
    for work, function, target in [
        ("create, set and read", create_set_read, 2.5),
        ("a then link, in chains of 100", chains, 1.5),
        ("collect_all over 20,000, per future", collect, 1.5),
    ]:
        ours, peer = alternate(
            partial(function, ab), partial(function, torch.futures), rounds=21, before=gc.collect
        )
        report_speedup(f"{work}, beside torch.futures", ours / MANY, peer / MANY, target)
    submits()
    pending_size()
