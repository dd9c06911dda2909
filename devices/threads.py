"""Thread helpers: a cache of daemon threads for work that sleeps, and waits that suit Ctrl-C."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

L = TypeVar("L")

log = logging.getLogger("anabranch")

FREE_THREADED = "free-threading" in sys.version
NAP_SECONDS = 0.05
_IDLE_SECONDS = 5.0

# What a signal's handler raises between any two steps of the main thread: Ctrl-C, or `sys.exit()`.
INTERRUPTS = (KeyboardInterrupt, SystemExit)
NO_THREAD = (RuntimeError, MemoryError)  # What starting one raises when the system has none left.

_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
# One token per idle thread. Whoever pops a token owes the queue a job, or is that thread leaving.
_idle: list[None] = []


def start_afresh(thread: threading.Thread) -> None:
    """Start a thread that serves everyone. Free-threaded Python would give it our context."""
    Context().run(thread.start)


def spawn(job: Callable[[], object]) -> None:
    """Run `job` at once on a thread of its own."""
    try:
        _idle.pop()
    except IndexError:
        start_afresh(threading.Thread(target=_serve, name="anabranch-helper", daemon=True))
    _jobs.put(job)


def spawn_or_call(job: Callable[[], object]) -> None:
    """`spawn` for a job that must not be lost. Where no thread can be had, it runs on this one."""
    try:
        spawn(job)
    except NO_THREAD:
        job()


def _serve() -> None:
    while True:
        try:
            job = _jobs.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                _idle.pop()
            except IndexError:
                continue  # Our token has just been taken, so a job is on its way.
            return
        try:
            job()
        except BaseException:
            log.exception("a background job failed")
        del job
        _idle.append(None)


def nap(remaining: float | None) -> float:
    """The timeout for the next try at a lock, of a wait with `remaining` seconds to go.

    A sleeping thread misses a Ctrl-C that came just before it slept, or went to another thread.
    Without a GIL it also holds up the finalizers of the objects that it made, such as a promise's.
    """
    must_look_up = FREE_THREADED or threading.current_thread() is threading.main_thread()
    longest = NAP_SECONDS if must_look_up else threading.TIMEOUT_MAX
    return longest if remaining is None else min(max(remaining, 0), longest)


class _Guarded:
    """A lock that is taken by a loop instead of a call, since only a call runs signal handlers."""

    __slots__ = ("__exit__", "_lock", "_take", "acquire", "locked", "release")

    def __init__(self, lock: Any) -> None:
        self._lock, self._take = (lock,), type(lock).acquire
        self.acquire, self.locked, self.release = lock.acquire, lock.locked, lock.release
        self.__exit__ = lock.__exit__

    def __enter__(self) -> None:
        for _ in map(self._take, self._lock):
            return


def guarded(lock: L) -> L:
    """`lock`, such that Ctrl-C cannot come between a `with` taking it and the block beginning.

    Python 3.14 allows that, and the lock is then held for ever.
    """
    return cast(L, _Guarded(lock)) if sys.version_info >= (3, 14) else lock


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, which inherits our locks but none of our threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _forget_threads() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _idle.clear()


after_fork(_forget_threads)
