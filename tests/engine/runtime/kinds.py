"""The kinds of work that an engine takes, behind one call, and the means to hold work up."""

import asyncio
import contextlib
import threading
import time

import anyio
import numpy as np
import pytest
import trio
import uvloop

import anabranch as ab
from tests.rigs import TIMEOUT, free_for_idle_threads
from tests.stress.harness import single

KINDS = ["task", "blocking task", "ordered task", "run", "ordered run", "batched request"]
RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
    "anyio on asyncio": anyio.run,
    "anyio on trio": lambda main: anyio.run(main, backend="trio"),
}
on_every_loop = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)


def submitter(kind, engine, function, **limits):
    """A function of `x` that gives a future of `function(x)`. A batcher needs arrays for both."""
    if "task" in kind:
        options = dict.fromkeys(kind.split()[:-1], True)
        work = ab.task(function, **options) if options else function
        return lambda x: engine.submit(work, x)
    if kind == "batched request":
        return ab.Batcher(engine.compile(single(function)), 1, 0, **limits).submit
    work = ab.task(function, ordered=kind == "ordered run")
    return engine.compile(single(work), **limits).submit


def writer(kind, engine, function, **limits):
    """Likewise for `function(x, y)`, which writes `x`."""
    work = ab.task(function, mutates=[0])
    if kind == "task":
        return lambda x, y=None: engine.submit(work, x, y)
    graph = ab.Graph()
    graph.output(graph.call(work, graph.input("x"), graph.input("y")))
    program = engine.compile(graph, **limits)
    return lambda x, y=None: program.submit(x, y)


def row(value=1.0):
    return np.full(1, value)


def same(x):
    return x


class Door:
    """Its calls return their first argument, once it is open."""

    def __init__(self):
        self._arrivals, self._opened = threading.Semaphore(0), threading.Event()
        self.open = self._opened.set

    def __call__(self, x=None, *others):
        self._arrivals.release()
        assert self._opened.wait(TIMEOUT)
        return x

    def await_caller(self):
        assert self._arrivals.acquire(timeout=TIMEOUT)


@contextlib.contextmanager
def all_workers_busy(engine):
    door = Door()
    try:
        for _ in range(engine.threads):
            engine.submit(door)
            door.await_caller()
        yield
    finally:
        door.open()


def in_thread(function, *args):
    """A future of a call that may block."""
    outcome = ab.Future()

    def call():
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def until(condition):
    """For states that nothing announces."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_freed(reference):
    free_for_idle_threads()
    return reference() is None
