"""A first-come, first-served limit on the runs, or the bytes, in flight."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict

from anabranch.devices.threads import guarded
from anabranch.engine.ir.errors import Overloaded
from anabranch.futures import Future
from anabranch.futures.future import SUCCEEDED


class Gate:
    def __init__(self, capacity: int, max_queued: int | None = None) -> None:
        self._capacity = capacity
        self._max_queued = max_queued
        self._empty()

    def _empty(self) -> None:
        self._process = os.getpid()
        self._lock = guarded(threading.RLock())
        self._free = self._capacity
        self._inside: dict[Future[None], int] = {}
        self._queue: OrderedDict[Future[None], int] = OrderedDict()

    def enter(self, ticket: Future[None], weight: int) -> None:
        """Complete `ticket` on admission. Give it to `leave` afterwards, admitted or not."""
        if self._process != os.getpid():  # Forked: those inside stayed behind.
            self._empty()
        with self._lock:
            must_queue = bool(self._queue) or weight > self._free
            if must_queue and self._max_queued is not None and len(self._queue) >= self._max_queued:
                raise Overloaded(
                    f"{len(self._inside)} runs are in flight and {len(self._queue)} are queued, "
                    "which is the limit"
                )
            self._queue[ticket] = weight
            self._admit()

    def leave(self, ticket: Future[None]) -> None:
        with self._lock:
            self._queue.pop(ticket, None)
            self._free += self._inside.pop(ticket, 0)
            admitted = self._admit()
        for waiting in admitted:
            waiting._announce(True)

    def _admit(self) -> list[Future[None]]:
        admitted = []
        while self._queue and next(iter(self._queue.values())) <= self._free:
            ticket, weight = self._queue.popitem(last=False)
            self._inside[ticket] = weight
            self._free -= weight
            ticket._settle(SUCCEEDED, None, None)
            admitted.append(ticket)
        return admitted
