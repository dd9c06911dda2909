"""An engine's count of its tasks, and its limit on those that are queued."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anabranch.engine.errors import Overloaded
from anabranch.engine.statistics import Statistics, Tally
from anabranch.engine.threads.workers import Workers
from anabranch.futures import Future

# Set in the context of an accepted task, so its callbacks are known on whatever thread they run.
accepted_by: ContextVar[object] = ContextVar("accepted_by", default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStatistics(Statistics):
    """The counts are of tasks. `bytes_held` is that of the queued ones' array arguments."""

    busy_workers: int
    pending: int  # Tasks, runs, batched requests and pipelines that have yet to be wound up.


class Ledger:
    def __init__(self) -> None:
        self.queued: dict[Future[Any], int] = {}  # With the bytes of each one's array arguments.
        self.accepted, self.refused = Tally(), Tally()
        self.ended = [Tally() for _ in range(4)]  # By `settle_state`.

    def refusal(self, max_queued: int, workers: Workers) -> Overloaded | None:
        """For a task that has just joined `queued`, so that racing submits cannot all slip in.

        Tasks that a free worker has yet to pick up do not count, or a burst would be refused by
        an idle engine.
        """
        queued = self.queued
        while (count := len(queued)) > max_queued:
            free = workers.free(not_yet_running=queued)
            if count == len(queued):  # Otherwise one may have been counted as queued and running.
                if count <= max_queued + free:
                    break
                return Overloaded(f"{count - 1} tasks are queued, and max_queued is {max_queued}")
        return None

    def statistics(self, workers: Workers, pending: int) -> EngineStatistics:
        accepted = int(self.accepted)  # First, so that work which passes meanwhile is not running.
        sizes = list(self.queued.values())
        _, finished, failed, cancelled = map(int, self.ended)
        return EngineStatistics(
            queued=len(sizes),
            running=max(accepted - len(sizes) - finished - failed - cancelled, 0),
            finished=finished,
            failed=failed,
            cancelled=cancelled,
            refused=int(self.refused),
            bytes_held=sum(sizes),
            busy_workers=workers.size - workers.free(),
            pending=pending,
        )
