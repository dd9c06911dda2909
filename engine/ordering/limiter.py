"""A first-come, first-served limit on the runs, or the bytes, in flight."""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from anabranch.devices.fence import FinishedWork
from anabranch.engine.errors import Overloaded
from anabranch.engine.ordering.reentry import afterwards
from anabranch.futures import Future
from anabranch.futures.lowlevel import awaited_until_end


class Limiter:
    """Call its methods `exclusively`. Each may be repeated."""

    def __init__(self, capacity: int, max_queued: int | None = None) -> None:
        self.capacity = capacity
        self._max_queued = max_queued
        self.finished = FinishedWork()  # Of those that have left.
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self._free = self.capacity
        self._inside: dict[Future[None], int] = {}
        self._queue: OrderedDict[Future[None], int] = OrderedDict()
        self._expected: dict[Future[None], None] = {}

    def expect(self, ticket: Future[None], *, enters_at_once: bool = False) -> None:
        """Count `ticket` as queued from now on, or refuse it. Give it to `leave` in the end."""
        if self._process != os.getpid():  # Forked: those inside stayed behind.
            self._empty()
        # Those that are expected keep nobody from a free place: it may be making their input.
        if not (enters_at_once and self._free):
            self._require_room(len(self._queue) + len(self._expected))
        self._expected[ticket] = None

    def enter(self, ticket: Future[None], weight: int) -> None:
        """Have an expected ticket complete on admission. Others may have filled the queue."""
        if ticket in self._expected:
            self._require_room(len(self._queue))
            self._queue[ticket] = weight
            del self._expected[ticket]
        self._admit()

    def _require_room(self, queued: int) -> None:
        if self._max_queued is not None and queued >= self._max_queued + self._free:
            raise Overloaded(
                f"{len(self._inside)} runs are in flight and {queued} are queued, "
                "which is the limit"
            )

    def leave(self, ticket: Future[None]) -> None:
        self._expected.pop(ticket, None)
        self._queue.pop(ticket, None)
        if ticket in self._inside:  # With no call in between, before which Ctrl-C could come.
            self._free += self._inside[ticket]
            del self._inside[ticket]
        self._admit()

    def step_back(self, ticket: Future[None], renewed: Future[None]) -> None:
        """Let others pass. `renewed` is expected in place of `ticket`."""
        self.leave(ticket)
        self._expected[renewed] = None

    def _admit(self) -> None:
        while self._queue:
            ticket, weight = next(iter(self._queue.items()))
            if weight > self._free:
                return
            afterwards(ticket.settle_as_signal)
            self._inside[ticket] = weight
            self._free -= weight
            del self._queue[ticket]


class Ticket(Future[None]):
    """A ticket that leads to the work that keeps it out."""

    __slots__ = ("_holder", "limiter")
    is_in_line = True

    def __init__(self, limiter: Limiter, holder: Future[Any]) -> None:
        super().__init__()
        self.limiter, self._holder = limiter, weakref.ref(holder)

    def awaited(self) -> Iterable[Future[Any]]:
        inside = list(self.limiter._inside) if self in self.limiter._queue else ()
        holders = [other._holder() for other in inside if isinstance(other, Ticket)]
        return [future for holder in holders for future in awaited_until_end(holder)]
