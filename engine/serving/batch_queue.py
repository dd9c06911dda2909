"""When requests that wait become a batch. This knows nothing of arrays or programs."""

from __future__ import annotations

import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from typing import Generic, TypeVar

from anabranch.devices.threads import INTERRUPTS, NO_THREAD, spawn
from anabranch.engine.errors import Overloaded
from anabranch.engine.ordering.reentry import afterwards, exclusively

R = TypeVar("R")


@dataclass(slots=True, eq=False)
class Batch(Generic[R]):
    requests: dict[R, None] = field(default_factory=dict)  # Those that still want their answer.


@dataclass(slots=True, eq=False)
class _Bucket(Generic[R]):
    """The waiting requests of one group."""

    key: Hashable
    requests: OrderedDict[R, int] = field(default_factory=OrderedDict)  # Each with its rows.
    rows: int = 0


class BatchQueue(Generic[R]):
    """Calls `start` with each batch and a request of it. Whoever wins `claim` must call `end`.

    Call its methods `exclusively`.

    A batch starts when none is running. Otherwise it starts when it is full or a request is due,
    unless `most_running` are: it would only queue elsewhere, and here it can still grow.
    """

    def __init__(
        self,
        start: Callable[[Batch[R], R], None],
        max_size: int,
        max_delay: float,
        max_queued: int | None,
        most_running: int | None,
    ) -> None:
        self._start = start
        self._max_size = max_size
        self._max_delay = max_delay
        self._max_queued = max_queued
        self._most_running = most_running or math.inf
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self._emptied: SimpleQueue[None] = SimpleQueue()
        self._expected: dict[R, None] = {}  # Their inputs have yet to arrive.
        # When each is due, its bucket and its rows. Soonest first.
        self._waiting: OrderedDict[R, tuple[float, _Bucket[R], int]] = OrderedDict()
        self._buckets: dict[Hashable, _Bucket[R]] = {}
        self._full: OrderedDict[_Bucket[R], None] = OrderedDict()
        self._running: OrderedDict[Batch[R], bool] = OrderedDict()  # Whether it is claimed.
        self._batch_of: dict[R, Batch[R]] = {}
        self._has_timer = False

    def expect(self, request: R) -> None:
        """Count `request` as queued from now on, or refuse it."""
        if self._process != os.getpid():  # Forked: the batches and the timer stayed behind.
            self._empty()
        if self._max_queued is not None:
            # Batches that have started count too, or the limit would grow with the cores.
            served = len(next(iter(self._running)).requests) if self._running else 1
            queued = len(self._expected) + len(self._waiting) + len(self._batch_of) - served
            if queued >= self._max_queued:
                raise Overloaded(f"{queued} requests are queued, which is the limit")
        self._expected[request] = None

    def add(self, request: R, group: Hashable, rows: int) -> None:
        """For one that is expected, and has not been withdrawn."""
        try:
            if request in self._expected:
                del self._expected[request]
                self._enter(request, group, rows, time.monotonic() + self._max_delay)
                self._start_what_may()
        except INTERRUPTS:
            self._mend()
            raise

    def withdraw(self, request: R) -> Batch[R] | None:
        """Forget a request, wherever it is. Returns its batch if nobody wants that any more."""
        try:
            self._expected.pop(request, None)
            if request in self._waiting:
                self._leave(request)
            elif batch := self._batch_of.pop(request, None):
                del batch.requests[request]
                return None if batch.requests else batch
        except INTERRUPTS:
            self._mend()
            raise
        return None

    def claim(self, batch: Batch[R]) -> bool:
        """True for one caller at most: after Ctrl-C, a batch may be started a second time."""
        if self._running.get(batch, True):
            return False
        self._running[batch] = True
        return True

    def ahead_of(self, request: R) -> list[Batch[R]]:
        """Its batch, or those that it waits behind. This alone may be called at any time."""
        if batch := self._batch_of.get(request):
            return [batch]
        return list(self._running) if request in self._waiting else []

    def end(self, batch: Batch[R], to_run_alone: Sequence[R]) -> None:
        del self._running[batch]
        for request in batch.requests:
            del self._batch_of[request]
        for request in reversed(to_run_alone):
            if request in batch.requests:
                self._enter(request, object(), 0, -math.inf)
                self._waiting.move_to_end(request, last=False)
        self._start_what_may()

    def _mend(self) -> None:
        """Finish a change that Ctrl-C cut short, going by `_waiting` and `_running` alone."""
        self._batch_of = {request: batch for batch in self._running for request in batch.requests}
        waiting, self._waiting = self._waiting, OrderedDict()
        self._buckets, self._full = {}, OrderedDict()
        for request, (due, bucket, rows) in waiting.items():
            if request not in self._batch_of:
                self._enter(request, bucket.key, rows, due)
        for batch in [batch for batch, is_claimed in self._running.items() if not is_claimed]:
            if batch.requests:
                self._begin(batch)
            else:
                del self._running[batch]
        self._emptied.put(None)
        self._start_what_may()

    def _enter(self, request: R, key: Hashable, rows: int, due: float) -> None:
        bucket = self._buckets.get(key) or self._buckets.setdefault(key, _Bucket(key))
        self._waiting[request] = (due, bucket, rows)
        bucket.requests[request] = rows
        bucket.rows += rows
        if bucket.rows >= self._max_size:
            self._full[bucket] = None

    def _leave(self, request: R) -> None:
        _, bucket, _ = self._waiting.pop(request)
        bucket.rows -= bucket.requests.pop(request)
        if bucket.rows < self._max_size:
            self._full.pop(bucket, None)
        if not bucket.requests:
            del self._buckets[bucket.key]
        if self._has_timer and not self._waiting:
            self._emptied.put(None)  # The timer has nothing left to wait for.

    def _may_start_another(self) -> bool:
        return bool(self._waiting) and len(self._running) < self._most_running

    def _start_what_may(self) -> None:
        while self._may_start_another():
            due, bucket, _ = next(iter(self._waiting.values()))
            if not self._running or due <= time.monotonic():
                self._begin(self._take(bucket))
            elif self._full:
                self._begin(self._take(next(iter(self._full))))
            else:
                if not self._has_timer:
                    afterwards(self._start_timer)
                    self._has_timer = True
                return

    def _begin(self, batch: Batch[R]) -> None:
        afterwards(partial(self._start, batch, next(iter(batch.requests))))

    def _take(self, bucket: _Bucket[R]) -> Batch[R]:
        batch: Batch[R] = Batch()
        self._running[batch] = False
        room = self._max_size
        while bucket.requests:
            request, rows = next(iter(bucket.requests.items()))
            if batch.requests and rows > room:
                break
            room -= rows
            batch.requests[request] = None  # First, so that at no moment is it nowhere.
            self._batch_of[request] = batch
            self._leave(request)
        return batch

    def _start_timer(self) -> None:
        try:
            spawn(self._keep_time)
        except NO_THREAD:  # Those that wait start when a batch ends, or with the next request.
            self._has_timer = False

    def _keep_time(self) -> None:
        """A thread, since no one event loop is sure to outlive the requests of the others."""
        while (due := exclusively(self._next_due)) is not None:
            with suppress(Empty):
                self._emptied.get(timeout=min(max(due - time.monotonic(), 0), TIMEOUT_MAX))

    def _next_due(self) -> float | None:
        self._start_what_may()
        self._has_timer = self._may_start_another()
        return next(iter(self._waiting.values()))[0] if self._has_timer else None
