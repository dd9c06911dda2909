"""Keeping a run's intermediates within `memory_limit`, by running fewer strands at once."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from anabranch.devices.threads import guarded
from anabranch.engine.ir.sizes import Symbol

T = TypeVar("T")


class Demand(NamedTuple):
    """Bytes, per strand in serial order."""

    live: list[int]  # Held when it starts, if all before it have finished and none after began.
    extra: list[int]  # The most that it adds while it runs.

    @property
    def serial_peak(self) -> int:
        return max(map(operator.add, self.live, self.extra), default=0)


class MemoryNeeds(Protocol):
    """What a plan tells of its block's intermediates."""

    limit: int
    is_outermost: bool

    def measure(self, sizes: Mapping[Symbol, int], scale: float) -> Demand: ...


class MemoryBudget(Generic[T]):
    """Lets strands run ahead of the serial order only as far as memory allows.

    The earliest unfinished strand always fits, so a run never gets stuck.
    """

    def __init__(self, demand: Demand, limit: int) -> None:
        self._live = demand.live
        self._extra_before = [0, *itertools.accumulate(demand.extra)]
        self._limit = limit
        self._lock = guarded(threading.RLock())  # A finalizer may cancel the run at any moment.
        self._finished = [False] * len(demand.live)
        self._earliest = self._admitted = 0
        self._held_back: dict[int, T] = {}
        self._widen()

    def _widen(self) -> list[T]:
        count, extra_before = len(self._live), self._extra_before
        while self._earliest < count and self._finished[self._earliest]:
            self._earliest += 1
        released = []
        while self._admitted < count:
            extra = extra_before[self._admitted + 1] - extra_before[self._earliest]
            if self._live[self._earliest] + extra > self._limit:
                break
            if strand_run := self._held_back.pop(self._admitted, None):
                released.append(strand_run)
            self._admitted += 1
        return released

    def admits(self, index: int, strand_run: T) -> bool:
        """If not, it is kept, and `retire` or `open` returns it later."""
        with self._lock:
            if index >= self._admitted:
                self._held_back[index] = strand_run
                return False
            return True

    def retire(self, index: int) -> list[T]:
        with self._lock:
            self._finished[index] = True
            return self._widen()

    def open(self) -> list[T]:
        """For a run that has stopped, whose strands will only be skipped."""
        with self._lock:
            self._admitted = len(self._live)
            released, self._held_back = self._held_back, {}
            return list(released.values())
