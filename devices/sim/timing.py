"""The simulator's timestamps: the host's time when no hold keeps the stream back any more."""

from __future__ import annotations

import time

from anabranch.devices.backend import BackendStream, Stamp
from anabranch.devices.sim.clocks import SimStream, machine


class SimStamp(Stamp):
    __slots__ = ("_taken_at",)
    is_simulated = True

    def __init__(self, stream: BackendStream) -> None:
        assert isinstance(stream, SimStream)
        self._taken_at: int | None = None
        # No tick: a profile must not add order, or it could hide a race.
        machine.on_arrival(stream, self._take)

    def _take(self) -> None:
        self._taken_at = time.perf_counter_ns()

    def seconds_since(self, other: SimStamp) -> float | None:
        if self._taken_at is None or other._taken_at is None:
            return None
        return (self._taken_at - other._taken_at) / 1e9
