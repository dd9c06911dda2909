"""How a pipeline's stages spend their time, for its statistics and for a profile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

SOURCE, CONSUMER = "the source", "the consumer"
# For each call: over a shorter time it does not pay to look whether it was waiting for a worker.
LEAST_QUEUEING_SECONDS = 1e-4


@dataclass(frozen=True, slots=True)
class StageStatistics:
    """The three times add up to that of the loops, and are means over the calls it can run at once.

    It is busy while an item's call or device work is unfinished, blocked while a result waits to
    be taken, and otherwise starved: of items, or of workers that other work has taken.
    """

    name: str
    running: int = 0
    finished: int = 0
    failed: int = 0
    busy_seconds: float = 0.0
    starved_seconds: float = 0.0
    blocked_seconds: float = 0.0

    def __add__(self, other: StageStatistics) -> StageStatistics:
        return StageStatistics(
            self.name,
            self.running + other.running,
            self.finished + other.finished,
            self.failed + other.failed,
            self.busy_seconds + other.busy_seconds,
            self.starved_seconds + other.starved_seconds,
            self.blocked_seconds + other.blocked_seconds,
        )


def bottleneck_among(stages: Iterable[StageStatistics]) -> str | None:
    busiest = max(stages, key=lambda stage: stage.busy_seconds)
    return busiest.name if busiest.busy_seconds else None


class Meter:
    """Of one stage in one loop. One thread at a time writes it, and any may read it."""

    __slots__ = ("_began", "_ended", "_state", "failed", "finished", "name", "width")

    def __init__(self, name: str, width: int = 1) -> None:
        self.name = name
        self.finished = self.failed = 0
        self.width = width  # How many calls it can run at once.
        self._began = perf_counter()
        self._ended: float | None = None
        # Since when how many places are busy and blocked, and the totals until then. It is one
        # tuple, so that a reader counts no time twice.
        self._state = (self._began, 0, 0, 0.0, 0.0)

    def note(self, now: float, working: int, done: int) -> None:
        """From `now` on it works on so many items, and holds so many results."""
        since, was_working, was_done, busy, blocked = self._state
        width, span = self.width, now - since
        if working + done > width:
            working = min(working, width)
            done = width - working
        self._state = now, working, done, busy + span * was_working, blocked + span * was_done

    def discount(self, seconds: float) -> None:
        """Its calls were not busy after all for that long, in sum."""
        since, working, done, busy, blocked = self._state
        self._state = since, working, done, busy - seconds, blocked

    def stop(self, now: float) -> None:
        self.note(now, 0, 0)
        self._ended = now

    def read(self) -> StageStatistics:
        since, working, done, busy, blocked = self._state
        now = self._ended or perf_counter()
        busy = max(busy + (now - since) * working, 0.0) / self.width
        blocked = (blocked + (now - since) * done) / self.width
        starved = max(now - self._began - busy - blocked, 0.0)
        return StageStatistics(
            self.name, working, self.finished, self.failed, busy, starved, blocked
        )


def added(totals: Iterable[StageStatistics], meters: Iterable[Meter]) -> list[StageStatistics]:
    return [total + meter.read() for total, meter in zip(totals, meters, strict=True)]
