"""What the stress tests share: how long they go on, and threads whose errors fail the test."""

import os
import threading
import time

import anabranch as ab
from anabranch.engine.ordering import access

FORM = os.environ.get("ANABRANCH_STRESS") or "short"
if FORM not in ("short", "long"):
    raise ValueError(f"ANABRANCH_STRESS must be 'short' or 'long', got {FORM!r}")

PATIENCE = 120  # Seconds. Only a failing test waits this long, however busy the machine.


class Injected(Exception):
    """An error that a test has caused on purpose."""


def amount(short, long):
    return long if FORM == "long" else short


def until(condition):
    """For states that nothing announces."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def forget_other_accesses(patch):
    """The table of memory in use is the process's, and other tests may have left work in it."""
    for name in access._Table.__annotations__:
        patch.setattr(access._Table, name, type(getattr(access._Table, name))())


def single(function):
    """A graph of one task."""
    graph = ab.Graph()
    graph.output(graph.call(function, graph.input("x")))
    return graph


def in_threads(*functions):
    """Call them all at once, and return their results or raise the first of their errors."""
    start, results, errors = threading.Barrier(len(functions)), {}, []

    def call(index, function):
        try:
            start.wait(PATIENCE)
            results[index] = function()
        except BaseException as error:
            errors.append(error)

    # Daemons, so that one that hangs does not keep the process from ending.
    threads = [threading.Thread(target=call, args=job, daemon=True) for job in enumerate(functions)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(functions))]
