"""The future of a run, and its outcome before the device's checks are known."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.devices.fence import Fence
from anabranch.engine.ir.notes import node_on_stack
from anabranch.engine.ir.verify import where
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.engine.runtime.scheduler import Work
from anabranch.futures import Future
from anabranch.futures.lowlevel import ThreadState, Unchecked

if TYPE_CHECKING:
    from anabranch.engine.runtime.run import Run


class RunFuture(Work):
    __slots__ = ("counts", "owners", "run", "unchecked")

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run: Run | None = run
        self.unchecked: Unchecked | None = None
        self.owners: Sequence[Future[Any]] = ()  # The lazy or the requests that it is run for.
        self.counts: RunCounts | None = None

    def count_outcome(self) -> None:
        if self.counts is not None and self.settle_state:
            self.counts.end(self, self.settle_state)

    def offer_unchecked(self) -> None:
        """For a run that may queue kernels."""
        self.unchecked = self.unchecked or Unchecked(self)

    @property
    def is_expedited(self) -> bool:  # type: ignore[override]
        return (run := self.run) is not None and run.is_expedited

    def on_abandon(self) -> None:
        self.count_outcome()
        if run := self.run:
            run.stop()

    def queued_so_far(self) -> Fence | None:
        return run.queued_so_far() if (run := self.run) else None

    def cover(self, work: Fence | None) -> None:
        super().cover(work)
        if owners := self.owners:
            self.owners = ()
            for owner in owners:
                owner.cover(work)

    def for_device_run(self) -> Future[Any]:
        unchecked = self.unchecked
        return self if unchecked is None or self.settle_state else unchecked

    def announce(self, settled: bool) -> bool:
        if settled and self.settle_state and (unchecked := self.unchecked):
            unchecked.follow(self)
            self.unchecked = None
        return super().announce(settled)

    def on_expedite(self) -> None:
        if run := self.run:
            run.expedite()

    def on_promote(self, level: int) -> bool:
        if (is_news := super().on_promote(level)) and (run := self.run):
            run.promote(level)
        return is_news

    def source_futures(self) -> Iterable[Future[Any]]:
        if not (run := self.run):
            return ()
        earlier = filter(None, [turn.previous for turn in list(run.turns.values())])
        return [*run.input_futures, *(wait.future for wait in list(run.waits)), *earlier]

    def has_running_code(self) -> bool:
        return self.run is not None

    def running_threads(self) -> Iterable[ThreadState]:
        return list(run.threads) if (run := self.run) else []

    def done(self) -> bool:
        if (run := self.run) and run.place:
            run.place.is_polled = True
        return super().done()

    def describe(self, thread: threading.Thread) -> str:
        node = node_on_stack(sys._current_frames().get(thread.ident or 0))
        return where(node) if node else "a run"
