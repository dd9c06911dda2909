"""Waiting for the accepted runs of a program or a session that is closing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from anabranch.devices.threads import NO_THREAD
from anabranch.engine.runtime.scheduler import GRACE_SECONDS
from anabranch.futures import Future, after
from anabranch.futures.lowlevel import ThreadState, coroutine_work, local, wait_graph


class AllEnded(Future[None]):
    """Unlike a collector, it reads no run's error, so one that nobody reads is still logged."""

    is_waiter = True

    def __init__(self, runs: list[Future[Any]]) -> None:
        super().__init__()
        self._runs = dict.fromkeys(runs)
        for run in runs:
            if not run.listen_if_pending(self):
                self._runs.pop(run, None)
        if not self._runs:
            self.settle_as_signal()

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._runs.pop(source, None)
        if not self._runs:
            self.settle_as_signal()

    def source_futures(self) -> Iterable[Future[Any]]:
        return list(self._runs)


class AllEndedOrStalled(AllEnded):
    """For a caller who waits, and may be the only one who could let the runs go on.

    It also completes if they need the caller's own work. So it does if for a while they have all
    waited for futures that nothing is known to be working on.
    """

    def __init__(self, runs: list[Future[Any]]) -> None:
        super().__init__(runs)
        coroutine = coroutine_work.get()
        self._caller = local.thread.work or (coroutine and coroutine.owner and coroutine.owner())
        self._stalled_on: set[Future[Any]] | None = None
        self._look()

    def _look(self, timer: Future[None] | None = None) -> None:
        if self.settle_state or (timer and timer.has_failed()):
            return
        graph = wait_graph([self])
        leaves = {link for link, awaited in graph.items() if not awaited}
        if self._caller in graph or leaves == self._stalled_on:
            self.settle_as_signal()
            return
        self._stalled_on = None if [leaf for leaf in leaves if leaf.has_producer()] else leaves
        try:
            pause = after(GRACE_SECONDS)
        except NO_THREAD:
            if self._stalled_on is not None:
                self.settle_as_signal()
        else:
            self.add_done_callback(lambda _: pause.cancel())
            pause.add_done_callback(self._look)
