"""Resting a replica that is much slower than another.

Where items keep their order, the others can pass it by only a few. So while it has any work at all,
it sets the rate of the whole stage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.futures import Future

# Its quickest recent item is set against another's slowest, so that neither a first call nor items
# of unequal cost make it look slow.
_RECENT = 3
_SLOWER_BY = 2  # From here on, even one other replica does more without it.
_LEAST_SECONDS = 1e-3  # Shorter times show little but the scheduling of threads.
# Times its time for an item. Then it is tried again, and holds the others up again, so each rest
# is longer than the last while it stays slow.
_FIRST_REST, _GROWTH, _LONGEST_REST = 4, 4, 64


class Pacing:
    def __init__(self, replicas: int, start_timer: Callable[[float], Future[Any]]) -> None:
        self._seconds: list[deque[float]] = [deque(maxlen=_RECENT) for _ in range(replicas)]
        self._start_timer = start_timer
        self._next_rest = [_FIRST_REST] * replicas
        self.rests: dict[int, Future[Any]] = {}

    def note(self, replica: int, seconds: float) -> None:
        """It has taken that long over an item."""
        (recent := self._seconds[replica]).append(seconds)
        if len(recent) == _RECENT and not self._is_resting(replica):
            best = min(max(times) for times in self._seconds if len(times) == _RECENT)
            if min(recent) > max(_SLOWER_BY * best, _LEAST_SECONDS):
                rest = self._next_rest[replica]
                self.rests[replica] = self._start_timer(rest * min(recent))
                self._next_rest[replica] = min(rest * _GROWTH, _LONGEST_REST)
            else:
                self._next_rest[replica] = _FIRST_REST

    def _is_resting(self, replica: int) -> bool:
        return replica in self.rests and not self.rests[replica].done()

    def at_work(self, replicas: Sequence[int]) -> Sequence[int]:
        """Those that are not resting, or else all of them."""
        return [replica for replica in replicas if not self._is_resting(replica)] or replicas
