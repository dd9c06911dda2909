"""The counts and gauges that everything with a queue reports."""

from __future__ import annotations

import itertools
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics:
    """A snapshot, read without stopping the work, so its numbers may be moments apart.

    `queued`, `running` and `bytes_held` are gauges. The others only grow, and each piece of work
    ends up in one of them.
    """

    queued: int
    running: int
    finished: int
    failed: int
    cancelled: int
    refused: int
    bytes_held: int


class Tally(itertools.count):  # type: ignore[type-arg]
    """`next(tally)` adds one, atomically and with no lock. `int(tally)` reads it."""

    __slots__ = ()

    def __int__(self) -> int:
        return int(repr(self).removeprefix("Tally(")[:-1])  # A count shows its value only there.
