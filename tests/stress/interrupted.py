"""A process that sends itself Ctrl-C at random moments: `python -m tests.stress.interrupted`.

It takes a seed and a count, and prints one JSON record for each interrupt. The work never ends by
itself, so an interrupt that is lost shows as a hang.
"""

import asyncio
import faulthandler
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
from functools import partial
from queue import SimpleQueue

import numpy as np

import anabranch as ab
from tests.stress.harness import PATIENCE, single

THREADS = 2


def repeat(step, arm):
    arm()
    while True:
        step()


def workloads(engine, started):
    """A check of the engine, and the kinds of work. Each calls its argument to order the signal."""
    x, step = np.linspace(0, 1, 20_000), ab.task(abs, ordered=True)

    def node(value):
        started.append(None)
        return np.sin(value)

    def four_lines_of_nodes(value):
        values = [value] * 4
        for _ in range(250):
            values = [ab.task(node, returns=x)(value) for value in values]
        return values

    def on_a_device(value):
        with ab.on_device("sim:0"):
            return ab.task(abs)(value) + value

    def until_stopped(value):
        while not ab.stop_requested():
            time.sleep(0.001)

    def chain():
        tail = head = ab.Future()
        for _ in range(500):
            tail = tail.then(ab.Future.value)
        head.set_result(1)

    async def awaiting(arm):
        arm()  # Only now, because asyncio's own start does not survive an interrupt.
        while True:
            await thousand_nodes.run(x)

    thousand_nodes = engine.compile(ab.trace(four_lines_of_nodes, x))
    inline = engine.compile(ab.trace(np.negative, x))
    limited = engine.compile(single(step), max_in_flight=1, memory_limit=1000)
    device = engine.compile(ab.trace(on_a_device, x), output_device="cpu")
    polling = engine.compile(single(until_stopped))

    def all_is_well():
        assert limited.submit(-2).result(PATIENCE) == engine.submit(step, -2).result(PATIENCE) == 2
        assert np.array_equal(device.submit(x).result(PATIENCE), 2 * x)

    steps = {
        "a run of 1,000 nodes": lambda: thousand_nodes(x),
        "a node that polls": lambda: polling(0),
        "short calls": lambda: inline(x),
        "ordered and limited work": lambda: (limited(1), engine.submit(step, 1).wait()),
        "a device": lambda: device(x),
        "a chain of callbacks": chain,
        "a wait without end": lambda: ab.Future().wait(),
    }
    kinds = {name: partial(repeat, step) for name, step in steps.items()}
    return all_is_well, kinds | {"asyncio": lambda arm: asyncio.run(awaiting(arm))}


def interrupt(work, delay):
    """Returns the seconds from the signal to its exception: by the clock, and of our CPU time."""
    cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
    orders, sent = SimpleQueue(), []

    def now():
        return time.perf_counter(), time.clock_gettime(cpu_clock)

    def send():
        while orders.get():
            time.sleep(delay)
            sent.append(now())
            os.kill(os.getpid(), signal.SIGINT)

    def dropped(unraisable):
        """Python discards an interrupt that lands in a finalizer. A user would press again."""
        if unraisable.exc_type is KeyboardInterrupt:
            orders.put(True)
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = dropped
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        work(partial(orders.put, True))
    except KeyboardInterrupt:
        arrived = now()
    orders.put(False)
    sender.join()
    return [end - start for start, end in zip(sent[-1], arrived, strict=True)]


def main(seed, count):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    logging.disable()
    rng, started = random.Random(seed), []
    with ab.Engine(THREADS) as engine:
        all_is_well, kinds = workloads(engine, started)
        all_is_well()
        asyncio.run(asyncio.sleep(0))
        gc.freeze()  # A full collection would be counted against the engine.
        for number in range(count):
            faulthandler.dump_traceback_later(2 * PATIENCE, exit=True)
            name = list(kinds)[number % len(kinds)]
            wall, cpu = interrupt(kinds[name], 10 ** rng.uniform(-5, -1.5))
            started.clear()
            all_is_well()
            record = {"work": name, "wall": wall, "cpu": cpu, "late_nodes": len(started)}
            print(json.dumps(record))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
