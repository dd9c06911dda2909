"""Groups beside `asyncio.TaskGroup`, timers, and an urgent task beside a `ThreadPoolExecutor`."""

import asyncio
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, duration, report, report_speedup

MEMBERS = 10_000
TIMERS = 100_000
WORKERS = 2
TASK_SECONDS = 0.005
BACKLOG = 20  # Background tasks that are queued at any time.
PROBES = 200


async def nothing():
    pass


def group_cost(engine, runner):
    """What the same futures cost without a group is taken off, for both libraries."""

    def futures(add):
        for future in [add(ab.Future()) for _ in range(MEMBERS)]:
            future.set_result(None)

    def added():
        with engine.group() as group:
            futures(group.add)

    async def submitted():
        async with engine.group() as group:
            for _ in range(MEMBERS):
                group.submit(int)

    async def submitted_alone():
        jobs = [engine.submit(int) for _ in range(MEMBERS)]
        while jobs:
            await jobs.pop()

    async def tasks():
        async with asyncio.TaskGroup() as group:
            for _ in range(MEMBERS):
                group.create_task(nothing())

    async def tasks_alone():
        started = [asyncio.create_task(nothing()) for _ in range(MEMBERS)]
        while started:
            await started.pop()

    on_loop = [submitted, submitted_alone, tasks, tasks_alone]
    rivals = [added, lambda: futures(lambda future: future)]
    rivals += [lambda main=main: runner.run(main()) for main in on_loop]
    seconds = [total / MEMBERS for total in alternate(*rivals, rounds=15, before=gc.collect)]
    add, submit, peer = np.subtract(seconds[::2], seconds[1::2])
    for work, cost in [("a group, per added member", add), ("a group, per submitted one", submit)]:
        detail = f"asyncio.TaskGroup adds {duration(peer)}"
        report(work, duration(cost), cost <= 5e-6, "<= 5 us", detail)


def timers(runner):
    before = threading.active_count()
    pending = [ab.after(3600) for _ in range(TIMERS)]
    added = threading.active_count() - before
    report("threads for 100,000 pending timers", str(added), added <= 1, "1")
    for timer in pending:
        timer.cancel()

    def set_and_cancel(start):
        for timer in [start(3600) for _ in range(TIMERS // 10)]:
            timer.cancel()

    async def on_asyncio():
        loop = asyncio.get_running_loop()
        set_and_cancel(lambda seconds: loop.call_later(seconds, int))

    ours, peer = alternate(lambda: set_and_cancel(ab.after), lambda: runner.run(on_asyncio()))
    count = TIMERS // 10
    report_speedup("set and cancel a timer, beside call_later", ours / count, peer / count, 0)

    def lateness():
        due = time.monotonic() + 0.002
        ab.after(0.002).result()
        return time.monotonic() - due

    late = [lateness() for _ in range(PROBES)]
    detail = f"median {duration(np.median(late))}"
    report("a timer's lateness, p99", duration(np.percentile(late, 99)), True, "none", detail)


def waits_of_urgent_tasks(submit, submit_urgently):
    """From the submit to the start, while each background task that ends submits another."""
    rng, waits, is_over = random.Random(0), [], threading.Event()

    def background():
        time.sleep(TASK_SECONDS)
        if not is_over.is_set():
            submit(background)

    for _ in range(WORKERS + BACKLOG):
        submit(background)
    for _ in range(PROBES):
        time.sleep(rng.uniform(0, TASK_SECONDS))
        submitted = time.perf_counter()
        waits.append(submit_urgently(time.perf_counter).result() - submitted)
    is_over.set()
    time.sleep(2 * TASK_SECONDS)  # So that none is about to submit when the pool shuts down.
    return waits


def urgent_task():
    def submit_urgently(fn):
        with ab.priority(1):
            return engine.submit(fn)

    with ab.Engine(WORKERS) as engine:
        ours = np.percentile(waits_of_urgent_tasks(engine.submit, submit_urgently), 99)
    with ThreadPoolExecutor(WORKERS) as pool:
        peer = np.percentile(waits_of_urgent_tasks(pool.submit, pool.submit), 99)
    report(
        "an urgent task's wait behind 5 ms tasks, p99",
        duration(ours),
        ours <= 1.2 * TASK_SECONDS,  # A sleep runs a little over.
        "<= 6 ms",
        f"a ThreadPoolExecutor with {BACKLOG} queued: {duration(peer)}",
    )


if __name__ == "__main__":
    with asyncio.Runner() as runner:
        timers(runner)
        with ab.Engine(WORKERS) as engine:
            group_cost(engine, runner)
    urgent_task()
