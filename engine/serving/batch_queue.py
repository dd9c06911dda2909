"""When requests that wait become a batch. This knows nothing of arrays or programs."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from anabranch.devices.threads import guarded, spawn
from anabranch.engine.ir.errors import Overloaded

R = TypeVar("R")


@dataclass(slots=True, eq=False)
class Batch(Generic[R]):
    requests: dict[R, None] = field(default_factory=dict)  # Those that still want their answer.


@dataclass(slots=True, eq=False)
class _Group(Generic[R]):
    key: Hashable
    requests: OrderedDict[R, int] = field(default_factory=OrderedDict)  # Each with its rows.
    rows: int = 0


class BatchQueue(Generic[R]):
    """Calls `start` with each batch, under its lock. Whoever wins `claim` must then call `end`.

    A batch starts when none is running. Otherwise it starts when it is full or a request is due,
    unless `most_running` are: it would only queue elsewhere, and here it can still grow.
    """

    def __init__(
        self,
        start: Callable[[Batch[R]], None],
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
        # Taken directly: a condition's own `with` is Python code, which Ctrl-C can leave locked.
        lock = threading.RLock()
        self._lock = guarded(lock)
        self._emptied = threading.Condition(lock)
        # When each is due, its group and its rows. Soonest first.
        self._waiting: OrderedDict[R, tuple[float, _Group[R], int]] = OrderedDict()
        self._groups: dict[Hashable, _Group[R]] = {}
        self._full: OrderedDict[_Group[R], None] = OrderedDict()
        self._running: OrderedDict[Batch[R], bool] = OrderedDict()  # Whether it is claimed.
        self._batch_of: dict[R, Batch[R]] = {}
        self._has_timer = False

    def add(self, request: R, group: Hashable, rows: int) -> None:
        if self._process != os.getpid():  # Forked: the batches and the timer stayed behind.
            self._empty()
        with self._lock:
            if self._running and self._max_queued is not None:
                # Batches that have started count too, or the limit would grow with the cores.
                oldest = next(iter(self._running))
                queued = len(self._waiting) + len(self._batch_of) - len(oldest.requests)
                if queued >= self._max_queued:
                    raise Overloaded(f"{queued} requests are queued, which is the limit")
            try:
                self._enter(request, group, rows, time.monotonic() + self._max_delay)
                self._start_what_may()
            except KeyboardInterrupt:
                self._mend()
                raise

    def withdraw(self, request: R) -> Batch[R] | None:
        """Forget a request, wherever it is. Returns its batch if nobody wants that any more."""
        with self._lock:
            try:
                if request in self._waiting:
                    self._leave(request)
                elif batch := self._batch_of.pop(request, None):
                    del batch.requests[request]
                    return None if batch.requests else batch
            except KeyboardInterrupt:
                self._mend()
                raise
        return None

    def claim(self, batch: Batch[R]) -> bool:
        """True for one caller at most: after Ctrl-C, a batch may be started a second time."""
        with self._lock:
            if self._running.get(batch, True):
                return False
            self._running[batch] = True
            return True

    def members(self, batch: Batch[R]) -> list[R]:
        with self._lock:
            return list(batch.requests)

    def end(self, batch: Batch[R], to_run_alone: Sequence[R]) -> None:
        with self._lock:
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
        self._groups, self._full = {}, OrderedDict()
        for request, (due, group, rows) in waiting.items():
            if request not in self._batch_of:
                self._enter(request, group.key, rows, due)
        for batch in [batch for batch, is_claimed in self._running.items() if not is_claimed]:
            if batch.requests:
                self._start(batch)
            else:
                del self._running[batch]
        self._emptied.notify()
        self._start_what_may()

    def _enter(self, request: R, key: Hashable, rows: int, due: float) -> None:
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(key))
        self._waiting[request] = (due, group, rows)
        group.requests[request] = rows
        group.rows += rows
        if group.rows >= self._max_size:
            self._full[group] = None

    def _leave(self, request: R) -> None:
        _, group, _ = self._waiting.pop(request)
        group.rows -= group.requests.pop(request)
        if group.rows < self._max_size:
            self._full.pop(group, None)
        if not group.requests:
            del self._groups[group.key]
        if not self._waiting:
            self._emptied.notify()  # The timer has nothing left to wait for.

    def _may_start_another(self) -> bool:
        return bool(self._waiting) and len(self._running) < self._most_running

    def _start_what_may(self) -> None:
        while self._may_start_another():
            due, group, _ = next(iter(self._waiting.values()))
            if not self._running or due <= time.monotonic():
                self._start(self._take(group))
            elif self._full:
                self._start(self._take(next(iter(self._full))))
            else:
                if not self._has_timer:
                    spawn(self._keep_time)
                    self._has_timer = True
                return

    def _take(self, group: _Group[R]) -> Batch[R]:
        batch: Batch[R] = Batch()
        self._running[batch] = False
        room = self._max_size
        while group.requests:
            request, rows = next(iter(group.requests.items()))
            if batch.requests and rows > room:
                break
            room -= rows
            batch.requests[request] = None  # First, so that at no moment is it nowhere.
            self._batch_of[request] = batch
            self._leave(request)
        return batch

    def _keep_time(self) -> None:
        """A thread, since no one event loop is sure to outlive the requests of the others."""
        with self._lock:
            try:
                while self._may_start_another():
                    due, _, _ = next(iter(self._waiting.values()))
                    self._emptied.wait(min(due - time.monotonic(), threading.TIMEOUT_MAX))
                    self._start_what_may()
            finally:
                self._has_timer = False
