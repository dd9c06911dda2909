"""A parallel loop, with which idle workers help the one that runs a large node.

The caller takes parts too, and waits only for those that a helper has begun. So it never waits
for a queued job, and loses nothing when no worker is free.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from anabranch.devices.threads import NO_THREAD, after_fork
from anabranch.engine.threads.blas import budget
from anabranch.engine.threads.timing import as_parts_of_this_node
from anabranch.engine.threads.workers import Workers
from anabranch.futures import Future, FutureCancelled
from anabranch.futures.lowlevel import local

T = TypeVar("T")

# After a product, OpenBLAS's threads spin for about this long on the cores that helpers need.
_BLAS_SPIN_SECONDS = 0.1

# Of each pool, the helpers that have stayed in compiled code for more. They have `idle()`.
polling: WeakKeyDictionary[Workers, Any] = WeakKeyDictionary()
after_fork(polling.clear)  # Their locks and slots may be held by threads that stayed behind.

_enclosing: ContextVar[_Loop | None] = ContextVar("enclosing_loop", default=None)
_helpers: ContextVar[Workers | None] = ContextVar("helpers", default=None)
_last_helped = -_BLAS_SPIN_SECONDS


class helped_by:
    """Inside the block, loops on any thread invite these workers, and no cancel is raised."""

    __slots__ = ("_token", "_workers")

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def __enter__(self) -> None:
        self._token = _helpers.set(self._workers)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _helpers.reset(self._token)


def is_helped() -> bool:
    """Whether this runs in the place of its caller's own NumPy code, inside `helped_by`."""
    return _helpers.get() is not None


def current_workers() -> Any:
    """Those that a loop on this thread may invite, if any."""
    return _helpers.get() or local.thread.workers


def available_threads() -> int:
    """How many threads would share a loop now, the caller included."""
    workers = current_workers()
    if not isinstance(workers, Workers) or _enclosing.get():
        return 1
    idle = workers.idle() + (pollers.idle() if (pollers := polling.get(workers)) else 0)
    # With none idle and none queued, one may well be about to finish.
    return 1 if idle < 0 else min(1 + max(idle, 1), workers.size)


def parallel_for(body: Callable[[T], object], parts: Sequence[T], threads: int) -> None:
    """Call `body` on each part, on up to `threads` threads, and return when all have ended."""
    loop, helpers = _Loop(as_parts_of_this_node(body), parts), min(threads, len(parts)) - 1
    with _without_blas_threads() if helpers else alone():
        for _ in range(helpers):
            invite(loop.take_parts)
        loop.take_parts()
        loop.finish()
    if helpers:
        note_help()


def invite(job: Callable[[], object]) -> bool:
    """Post a helper's job. If no thread can start, the caller takes more parts."""
    try:
        current_workers().post(job)
    except NO_THREAD:  # Raising would leave earlier helpers at work.
        return False
    return True


def _current_work() -> Future[Any] | None:
    """A helper has none of its own, but must see the cancel of the run that it helps."""
    if _helpers.get():
        return None
    loop = _enclosing.get()
    return loop.work if loop else local.thread.work


def raise_if_cancelled() -> None:
    if (work := _current_work()) is not None and work.cancelled():
        raise FutureCancelled("the run was cancelled")


class _Loop:
    def __init__(self, body: Callable[[Any], object], parts: Sequence[Any]) -> None:
        self.body: Any = body
        self.errors: list[BaseException] = []
        self.ended = threading.Lock()
        self.ended.acquire()
        self.work: Future[Any] | None = _current_work()
        self._context = copy_context()
        self._waiting = list(reversed(parts))
        self._unfinished = list(range(len(parts)))  # Whoever pops the zero was the last.

    def take_parts(self) -> None:
        if self._waiting:
            self._context.copy().run(self._take_parts)

    def _take_parts(self) -> None:
        _enclosing.set(self)
        while True:
            try:
                part = self._waiting.pop()
            except IndexError:
                return
            try:
                raise_if_cancelled()
                if not self.errors:
                    self.body(part)
            except BaseException as error:
                self.errors.append(error)
            if not self._unfinished.pop():
                self.ended.release()

    def finish(self) -> None:
        self.ended.acquire()
        self.body = self.work = None  # A helper's job may stay in the queue for a long time.
        if self.errors:
            del self.errors[1:]
            raise self.errors.pop()


def note_help() -> None:
    global _last_helped
    _last_helped = time.monotonic()


def expects_helpers() -> bool:
    """Whether they were at work so lately that BLAS had better not wake its own threads."""
    return not _enclosing.get() and time.monotonic() < _last_helped + _BLAS_SPIN_SECONDS


def alone() -> contextlib.AbstractContextManager[None]:
    """For calls of BLAS outside a loop. They get its threads unless helpers are expected."""
    # A BLAS thread that woke now would spin on a helper's core. The helper's jobs would then
    # stay queued, so the next node would run alone too, and wake it again.
    return _without_blas_threads() if expects_helpers() else contextlib.nullcontext()


@contextlib.contextmanager
def _without_blas_threads() -> Iterator[None]:
    workers = current_workers()
    size = workers.size if isinstance(workers, Workers) and workers.manages_blas else 0
    if size:
        budget.adjust(size, size)
    try:
        yield
    finally:
        if size:
            budget.adjust(size, -size)
