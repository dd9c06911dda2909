"""A limit on the runs, or the bytes, in flight. The most urgent go first, and else the earliest."""

from __future__ import annotations

import heapq
import itertools
import os
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from anabranch.devices.fence import FinishedWork
from anabranch.engine.errors import Overloaded
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.futures import Future
from anabranch.futures.lowlevel import awaited_until_end

_numbers = itertools.count()


class Limiter:
    """Call its methods `exclusively`. Each may be repeated."""

    def __init__(self, capacity: int, max_queued: int | None = None) -> None:
        self.capacity = capacity
        self._max_queued = max_queued
        self.finished = FinishedWork()  # Of those that have left.
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self.free = self.capacity
        self._inside: dict[Ticket, int] = {}
        self._queue: dict[Ticket, int] = {}
        # A heap of the queue. It may have tickets that have left, and twice those that moved up.
        self._line: list[tuple[int, int, Ticket]] = []
        self._expected: dict[Ticket, None] = {}

    def expect(self, ticket: Ticket, *, enters_at_once: bool = False) -> None:
        """Count `ticket` as queued from now on, or refuse it. Give it to `leave` in the end."""
        if self._process != os.getpid():  # Forked: those inside stayed behind.
            self._empty()
        # Those that are expected keep nobody from a free place: it may be making their input.
        if ticket.may_be_refused and not (enters_at_once and self.free):
            self._require_room(len(self._queue) + len(self._expected))
        self._expected[ticket] = None

    def enter(self, ticket: Ticket, weight: int) -> None:
        """Have an expected ticket complete on admission. Others may have filled the queue."""
        if ticket in self._expected:
            if ticket.may_be_refused:
                self._require_room(len(self._queue))
            self._line_up(ticket)
            self._queue[ticket] = weight
            del self._expected[ticket]
        self._admit()

    def move_up(self, ticket: Ticket) -> None:
        if ticket in self._queue:
            self._line_up(ticket)
            self._admit()

    def _line_up(self, ticket: Ticket) -> None:
        if len(self._line) > 2 * len(self._queue) + 16:
            self._line = sorted(queued.rank() for queued in self._queue)
        heapq.heappush(self._line, ticket.rank())

    def _require_room(self, queued: int) -> None:
        if self._max_queued is not None and queued >= self._max_queued + self.free:
            raise Overloaded(
                f"{len(self._inside)} runs are in flight and {queued} are queued, "
                "which is the limit"
            )

    def leave(self, ticket: Ticket) -> None:
        self._expected.pop(ticket, None)
        self._queue.pop(ticket, None)
        if ticket in self._inside:  # With no call in between, before which Ctrl-C could come.
            self.free += self._inside[ticket]
            del self._inside[ticket]
        self._admit()

    def step_back(self, ticket: Ticket, renewed: Ticket) -> None:
        """Let others pass. `renewed` is expected in place of `ticket`."""
        self.leave(ticket)
        self._expected[renewed] = None

    def _admit(self) -> None:
        while self._queue:
            ticket = self._line[0][2]
            if (weight := self._queue.get(ticket)) is None:
                heapq.heappop(self._line)
                continue
            if weight > self.free:
                return
            afterwards(ticket.settle_as_signal)
            self._inside[ticket] = weight
            self.free -= weight
            del self._queue[ticket]
        self._line.clear()


class Ticket(Future[None]):
    """A ticket that leads to the work that keeps it out."""

    __slots__ = ("_holder", "_level", "_number", "limiter", "may_be_refused")
    is_in_line = True

    def __init__(self, limiter: Limiter, holder: Future[Any], may_be_refused: bool = True) -> None:
        super().__init__()
        self.may_be_refused = may_be_refused
        self.limiter, self._holder = limiter, weakref.ref(holder)
        # Not its `work_priority`, which would say that those who keep it out have been promoted.
        self._level: int = getattr(holder, "work_priority", 0)
        self._number = next(_numbers)

    def rank(self) -> tuple[int, int, Ticket]:
        return -self._level, self._number, self

    def move_up(self, level: int) -> None:
        if level > self._level:
            self._level = level
            exclusively(partial(self.limiter.move_up, self))

    def on_promote(self, level: int) -> bool:
        self.move_up(level)
        return super().on_promote(level)

    def awaited(self) -> Iterable[Future[Any]]:
        inside = list(self.limiter._inside) if self in self.limiter._queue else ()
        holders = [other._holder() for other in inside]
        return [future for holder in holders for future in awaited_until_end(holder)]
