"""A program that shows the batches it gets, and can be kept busy."""

import contextlib
import queue
import threading
import time

import numpy as np

import anabranch as ab
from tests.rigs import TIMEOUT

NEVER = float("inf")


class Spy:
    """`spy(x)` is a task that passes `x` on. Inside `busy`, each call is held."""

    def __init__(self):
        self.shapes = []
        self._arrivals = queue.SimpleQueue()
        self._free = threading.Event()
        self._free.set()

    def __call__(self, x):
        return ab.task(self._watch)(x)

    def _watch(self, x):
        self.shapes.append(x.shape)
        if not self._free.is_set():
            self._arrivals.put(x.shape)
            assert self._free.wait(TIMEOUT)
        return x

    def next_batch(self):
        return self._arrivals.get(timeout=TIMEOUT)

    @contextlib.contextmanager
    def busy(self, batcher, *inputs):
        """Occupy the program with one request. `shapes` then lists the batches after it."""
        self._free.clear()
        try:
            first = batcher.submit(*inputs)
            self.next_batch()
            self.shapes.clear()
            yield first
        finally:
            self._free.set()


def spied(engine, fn, *examples, dynamic=(0,), **options):
    """A spy, and a program of `fn` whose first input the spy sees."""
    spy = Spy()
    names = ["x", "y"][: len(examples)]
    spying = [lambda x: fn(spy(x)), lambda x, y: fn(spy(x), y)][len(examples) - 1]
    axes = dynamic if isinstance(dynamic, dict) else dict.fromkeys(names, dynamic)
    return spy, engine.compile(ab.trace(spying, *examples, dynamic=axes), **options)


def numbered(*shapes):
    """Arrays of these shapes, no two elements of which are equal."""
    return [
        1000.0 * number + np.arange(1, 1 + np.prod(shape)).reshape(shape)
        for number, shape in enumerate(shapes)
    ]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def results(futures):
    return [future.result(TIMEOUT) for future in futures]


def until(holds):
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)
