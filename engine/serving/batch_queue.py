"""When requests that wait become a batch. This knows nothing of arrays or programs."""

from __future__ import annotations

import itertools
import math
import os
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from anabranch.devices.threads import INTERRUPTS, NO_THREAD
from anabranch.engine.errors import Overloaded
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.serving.batch_lengths import Lengths, is_worth_padding, length_class
from anabranch.futures import Future, after
from anabranch.futures.lowlevel import SUCCEEDED, ThreadState


class _Prioritised(Protocol):
    work_priority: int


R = TypeVar("R", bound=_Prioritised)

_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Batch(Generic[R]):
    requests: dict[R, None] = field(default_factory=dict)  # Those that still want their answer.
    rows: int = 0


class _Entry(NamedTuple, Generic[R]):
    """A request that waits. Entries sort in the order of service."""

    rank: int  # Its priority, negated.
    due: float
    number: int
    request: R
    group: Hashable
    rows: int = 0
    lengths: Lengths = ()
    length_class: tuple[int, ...] = ()


@dataclass(slots=True, eq=False)
class _Bucket(Generic[R]):
    """The waiting requests of one group, in a sorted line for each class of lengths."""

    lines: dict[tuple[int, ...], list[_Entry[R]]] = field(default_factory=dict)
    rows: int = 0


def _entry(request: R, due: float, group: Hashable, rows: int, lengths: Lengths) -> _Entry[R]:
    rank, number = -request.work_priority, next(_numbers)
    return _Entry(rank, due, number, request, group, rows, lengths, length_class(lengths))


def _may_share(entries: list[_Entry[R]]) -> bool:
    return not entries[0].lengths or is_worth_padding((e.rows, e.lengths) for e in entries)


class BatchQueue(Generic[R]):
    """Calls `start` with each batch and a request of it. Whoever wins `claim` must call `end`.

    Call its methods `exclusively`.

    A batch starts when fewer are running than there are `replicas`. Otherwise it starts when a
    group could fill one or a request is due, unless `most_running` are: it would only queue
    elsewhere, and here it can still grow. It is built around the most urgent request that has
    waited longest, so no length is passed over for ever.
    """

    is_waiter = True  # It listens to its timer.

    def __init__(
        self,
        start: Callable[[Batch[R], R], None],
        max_size: int,
        max_delay: float,
        max_queued: int | None,
        most_running: int | None,
        replicas: int,
    ) -> None:
        self._start = start
        self._max_size = max_size
        self._max_delay = max_delay
        self._max_queued = max_queued
        self._most_running = most_running or math.inf
        self._replicas = replicas
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self._expected: dict[R, None] = {}  # Their inputs have yet to arrive.
        self._parts: dict[R, None] = {}  # Of requests that were split, which count in their place.
        self._waiting: OrderedDict[R, _Entry[R]] = OrderedDict()  # The soonest due comes first.
        self._order: list[_Entry[R]] = []
        self._buckets: dict[Hashable, _Bucket[R]] = {}
        self._full: OrderedDict[_Bucket[R], None] = OrderedDict()
        self._running: OrderedDict[Batch[R], bool] = OrderedDict()  # Whether it is claimed.
        self._batch_of: dict[R, Batch[R]] = {}
        self._has_timer = False  # Or is about to.
        self._timers: dict[Future[None], None] = {}  # Racing threads may each have started one.

    def expect(self, request: R) -> None:
        """Count `request` as queued from now on, or refuse it."""
        if self._process != os.getpid():  # Forked: the batches and the timer stayed behind.
            self._empty()
        if self._max_queued is not None:
            # Batches that have started count too, or the limit would grow with the cores.
            oldest = next(iter(self._running)).requests if self._running else ()
            served = max(len(oldest), 1)  # Parts share no batch, so one stands for its whole.
            queued = len(self._expected) + len(self._waiting) + len(self._batch_of)
            queued -= len(self._parts) + served
            if queued >= self._max_queued:
                raise Overloaded(f"{queued} requests are queued, which is the limit")
        self._expected[request] = None

    def add(self, request: R, group: Hashable, rows: int, lengths: Lengths = ()) -> None:
        """For one that is expected, and has not been withdrawn."""
        try:
            if request in self._expected:
                del self._expected[request]
                due = time.monotonic() + self._max_delay
                self._enter(_entry(request, due, group, rows, lengths))
                self._start_what_may()
        except INTERRUPTS:
            self._mend()
            raise

    def add_part(self, part: R) -> None:
        """It fills a batch. It is never refused, since its whole request was not."""
        self._parts[part] = self._expected[part] = None
        self.add(part, object(), self._max_size)

    def promote(self, request: R) -> None:
        """Move up one whose priority has risen. It stays due when it was."""
        try:
            if entry := self._waiting.get(request):
                self._unlist(entry)
                self._enter(entry._replace(rank=-request.work_priority))
        except INTERRUPTS:
            self._mend()
            raise

    def withdraw(self, request: R) -> Batch[R] | None:
        """Forget a request, wherever it is. Returns its batch if nobody wants that any more."""
        try:
            self._expected.pop(request, None)
            self._parts.pop(request, None)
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

    def is_running(self, request: R) -> bool:
        """This may be called at any time."""
        return request in self._batch_of

    def ahead_of(self, request: R) -> list[Batch[R]]:
        """Its batch, or those that it waits behind. This may be called at any time."""
        if batch := self._batch_of.get(request):
            return [batch]
        return list(self._running) if request in self._waiting else []

    def end(self, batch: Batch[R], to_run_alone: Sequence[R]) -> None:
        del self._running[batch]
        for request in batch.requests:
            del self._batch_of[request]
            self._parts.pop(request, None)
        again = [_entry(r, -math.inf, object(), 0, ()) for r in to_run_alone if r in batch.requests]
        for entry in reversed(again):
            self._enter(entry)
            self._waiting.move_to_end(entry.request, last=False)
        self._start_what_may()

    def _mend(self) -> None:
        """Finish a change that Ctrl-C cut short, going by `_waiting` and `_running` alone."""
        self._batch_of = {request: batch for batch in self._running for request in batch.requests}
        waiting, self._waiting = self._waiting, OrderedDict()
        self._order, self._buckets, self._full = [], {}, OrderedDict()
        for request, entry in waiting.items():
            if request not in self._batch_of:
                self._enter(entry._replace(rank=-request.work_priority))
        for batch in [batch for batch, is_claimed in self._running.items() if not is_claimed]:
            if batch.requests:
                self._begin(batch)
            else:
                del self._running[batch]
        self._stop_timer()
        self._start_what_may()

    def _enter(self, entry: _Entry[R]) -> None:
        self._waiting[entry.request] = entry
        bucket = self._buckets.get(entry.group) or self._buckets.setdefault(entry.group, _Bucket())
        insort(self._order, entry)
        insort(bucket.lines.setdefault(entry.length_class, []), entry)
        bucket.rows += entry.rows
        if bucket.rows >= self._max_size:
            self._full[bucket] = None

    def _unlist(self, entry: _Entry[R]) -> None:
        bucket = self._buckets[entry.group]
        line = bucket.lines[entry.length_class]
        del self._order[bisect_left(self._order, entry)], line[bisect_left(line, entry)]
        bucket.rows -= entry.rows
        if bucket.rows < self._max_size:
            self._full.pop(bucket, None)
        if not line:
            del bucket.lines[entry.length_class]
        if not bucket.lines:
            del self._buckets[entry.group]

    def _leave(self, request: R) -> None:
        self._unlist(self._waiting.pop(request))
        if self._has_timer and not self._waiting:
            self._stop_timer()

    def _start_what_may(self) -> None:
        while self._waiting and len(self._running) < self._most_running:
            first = self._order[0]
            if len(self._running) < self._replicas or self._soonest_due() <= time.monotonic():
                self._begin(self._take(first))
            elif self._full:
                bucket = next(iter(self._full))
                self._full.move_to_end(bucket)  # Full groups take turns.
                head = min(line[0] for line in bucket.lines.values())
                self._begin(self._take(first if first.rank < head.rank else head))
            else:
                if not self._has_timer and self._max_delay < math.inf:
                    afterwards(partial(self._start_timer, self._soonest_due()))
                    self._has_timer = True
                return

    def _soonest_due(self) -> float:
        return next(iter(self._waiting.values())).due

    def _begin(self, batch: Batch[R]) -> None:
        afterwards(partial(self._start, batch, next(iter(batch.requests))))

    def _take(self, first: _Entry[R]) -> Batch[R]:
        chosen = self._choose(first)
        batch: Batch[R] = Batch(rows=sum(entry.rows for entry in chosen))
        self._running[batch] = False
        for entry in chosen:
            batch.requests[entry.request] = None  # First, so that at no moment is it nowhere.
            self._batch_of[entry.request] = batch
            self._leave(entry.request)
        return batch

    def _choose(self, first: _Entry[R]) -> list[_Entry[R]]:
        """The head of a line, and its company."""
        if len(self._waiting) == 1:
            return [first]
        bucket = self._buckets[first.group]
        # One replica must not take the rows that would keep the others busy.
        unanswered = bucket.rows + sum(batch.rows for batch in self._running)
        room = min(self._max_size, math.ceil(unanswered / self._replicas))
        chosen: list[_Entry[R]] = []
        for entry in bucket.lines[first.length_class]:
            if chosen and entry.rows > room:
                break
            chosen.append(entry)
            room -= entry.rows
        while not _may_share(chosen):  # Several axes, each padded a little, add up.
            room += sum(entry.rows for entry in chosen[len(chosen) // 2 :])
            del chosen[len(chosen) // 2 :]
        # Other lengths come along only as a whole line, which is what saves a run.
        for other in sorted(bucket.lines, key=partial(math.dist, first.length_class))[1:]:
            line = bucket.lines[other]
            rows = sum(entry.rows for entry in line) if len(line) <= room else room + 1
            if rows <= room and _may_share(chosen + line):
                chosen += line
                room -= rows
        return sorted(chosen)

    def _start_timer(self, due: float) -> None:
        """Later requests are due later, so one timer serves, even if its own request leaves."""
        try:
            timer = after(due - time.monotonic())
        except NO_THREAD:  # Those that wait start when a batch ends, or with the next request.
            self._has_timer = False
            return
        self._timers[timer] = None
        timer.add_listener(self)
        if not self._has_timer:  # It was stopped before it was there.
            timer.cancel()

    def _stop_timer(self) -> None:
        self._has_timer = False
        for timer in list(self._timers):
            afterwards(timer.cancel)

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._timers.pop(source, None)
        if source.settle_state == SUCCEEDED:
            exclusively(self._start_those_due)

    def _start_those_due(self) -> None:
        try:
            self._has_timer = False
            self._start_what_may()
        except INTERRUPTS:
            self._mend()
            raise
