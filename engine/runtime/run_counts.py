"""The runs of a program or a session that have yet to end, and counts of the others."""

from __future__ import annotations

from typing import Any

from anabranch.engine.statistics import Statistics, Tally
from anabranch.futures import Future
from anabranch.futures.lowlevel import CANCELLED, FAILED, SUCCEEDED


class RunCounts:
    """It takes no lock. All that a session counts, the program that is its `whole` counts too."""

    def __init__(self, whole: RunCounts | None = None) -> None:
        self._whole = whole
        self.unfinished: dict[Future[Any], None] = {}
        self._running: dict[Future[Any], None] = {}
        self.ended = {state: Tally() for state in (SUCCEEDED, FAILED, CANCELLED, None)}

    def add(self, run: Future[Any]) -> None:
        self.unfinished[run] = None
        if self._whole:
            self._whole.add(run)

    def note_start(self, run: Future[Any]) -> None:
        self._running[run] = None
        if self._whole:
            self._whole.note_start(run)

    def end(self, run: Future[Any], state: int | None) -> None:
        """`state` is None for a refusal. Only the first call counts."""
        try:
            del self.unfinished[run]
        except KeyError:
            pass
        else:
            next(self.ended[state])
        self._running.pop(run, None)
        if self._whole:
            self._whole.end(run, state)

    def has_any(self) -> bool:
        return bool(self.unfinished) or any(map(int, self.ended.values()))

    def statistics(self, bytes_held: int) -> Statistics:
        for run in list(self._running):  # The caller may have read a result before it was counted.
            if run.settle_state:
                self.end(run, run.settle_state)
        running, ended = len(self._running), self.ended
        return Statistics(
            queued=max(len(self.unfinished) - running, 0),
            running=running,
            finished=int(ended[SUCCEEDED]),
            failed=int(ended[FAILED]),
            cancelled=int(ended[CANCELLED]),
            refused=int(ended[None]),
            bytes_held=bytes_held,
        )
