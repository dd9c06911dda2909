"""Letting idle workers help the one that runs a large node.

The caller takes parts too, and waits only for those that a helper has begun. So it never waits
for a queued job, and loses nothing when no worker is free.
"""

from __future__ import annotations

import contextlib
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from anabranch.devices.threads import after_fork
from anabranch.engine.kernels.buffers import Buffers
from anabranch.engine.kernels.numba.call_lists import Job
from anabranch.engine.kernels.numba.host import address_of
from anabranch.engine.kernels.numba.part_queue import Board
from anabranch.engine.kernels.numba.polling import Crew
from anabranch.engine.threads.blas import budget
from anabranch.engine.threads.timing import as_parts_of_this_node, current
from anabranch.engine.threads.workers import Workers
from anabranch.futures import Future, FutureCancelled
from anabranch.futures.lowlevel import local

# After a product, OpenBLAS's threads spin for about this long on the cores that helpers need.
_BLAS_SPIN_SECONDS = 0.1

_enclosing: ContextVar[_Share | None] = ContextVar("enclosing_share", default=None)


def _current_work() -> Future[Any] | None:
    """A helper has none of its own, but must see the cancel of the run that it helps."""
    share = _enclosing.get()
    return share.work if share else local.thread.work


def _raise_if_cancelled(work: Future[Any] | None) -> None:
    if work is not None and work.cancelled():
        raise FutureCancelled("the run was cancelled")


class _Share:
    def __init__(self, task: Callable[[Any], object], parts: Sequence[Any]) -> None:
        self.task: Any = task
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
                _raise_if_cancelled(self.work)
                if not self.errors:
                    self.task(part)
            except BaseException as error:
                self.errors.append(error)
            if not self._unfinished.pop():
                self.ended.release()

    def finish(self) -> None:
        self.ended.acquire()
        self.task = self.work = None  # A helper's job may stay in the queue for a long time.
        if self.errors:
            del self.errors[1:]
            raise self.errors.pop()


class WorkerTeam:
    def __init__(self) -> None:
        self._last_shared = -_BLAS_SPIN_SECONDS
        self._crews: WeakKeyDictionary[Workers, Crew] = WeakKeyDictionary()

    def hands(self) -> int:
        workers = local.thread.workers
        if not isinstance(workers, Workers) or _enclosing.get():
            return 1
        idle, crew = workers.idle(), self._crews.get(workers)
        if crew and not crew.leading.locked():
            idle += len(crew.seats)
        # With none idle and none queued, one may well be about to finish.
        return 1 if idle < 0 else min(1 + max(idle, 1), workers.size)

    def share(self, task: Callable[[Any], object], parts: Sequence[Any], hands: int) -> None:
        share, helpers = _Share(as_parts_of_this_node(task), parts), min(hands, len(parts)) - 1
        workers: Any = local.thread.workers
        with self._without_blas_threads() if helpers else self.alone():
            # Without threads the caller takes more. Raising would leave earlier helpers at work.
            with contextlib.suppress(RuntimeError, MemoryError):
                for _ in range(helpers):
                    workers.post(share.take_parts)
            share.take_parts()
            share.finish()
        if helpers:
            self._last_shared = time.monotonic()

    def perform(self, job: Job, given: Sequence[int], buffers: Buffers) -> None:
        memory = buffers.aligned(job.hands * job.scratch_bytes)
        numbers, scratch = array("q", given), address_of(memory)
        check = partial(_raise_if_cancelled, _current_work())
        # A profile has to see each helper come and go.
        if job.hands > 1 and current.track is None:
            workers: Any = local.thread.workers
            crew = self._crews.get(workers) or self._crews.setdefault(workers, Crew())
            if crew.leading.acquire(blocking=False):
                try:
                    crew.lead(workers, job, numbers, scratch, check)
                finally:
                    crew.leading.release()
                self._last_shared = time.monotonic()
                return
        board = Board()
        board.post(job, numbers, scratch)
        if job.hands == 1:
            board.work(0, check, waits=False)
        else:
            self.share(partial(board.work, check=check, waits=False), range(job.hands), job.hands)

    def blas_kernels(self) -> set[str | None]:
        return budget.kernels()

    def is_warm(self) -> bool:
        return not _enclosing.get() and time.monotonic() < self._last_shared + _BLAS_SPIN_SECONDS

    def alone(self) -> contextlib.AbstractContextManager[None]:
        # A BLAS thread that woke now would spin on a helper's core. The helper's jobs would then
        # stay queued, so the next node would run alone too, and wake it again.
        return self._without_blas_threads() if self.is_warm() else contextlib.nullcontext()

    @contextlib.contextmanager
    def _without_blas_threads(self) -> Iterator[None]:
        workers = local.thread.workers
        size = workers.size if isinstance(workers, Workers) and workers.manages_blas else 0
        if size:
            budget.adjust(size, size)
        try:
            yield
        finally:
            if size:
                budget.adjust(size, -size)


team = WorkerTeam()
after_fork(team._crews.clear)  # Their seats and boards may be taken by threads that stayed behind.
