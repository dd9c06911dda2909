"""Running a generator that yields what it waits for, on an engine's workers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from anabranch.engine.ordering.wait import Steps, Wait
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import Future
from anabranch.futures.lowlevel import promote


class Driver:
    """Its methods may be repeated, and called from any thread: each step is still taken once."""

    def __init__(
        self, scheduler: Scheduler, steps: Steps[None], priority: int, *, goes_first: bool = False
    ) -> None:
        self._scheduler = scheduler
        self._steps = steps
        self._goes_first = goes_first
        self.work_priority = priority
        self._due = [None]
        self._wait: Wait | None = None
        self.is_expedited = self.stopped = False

    def step(self) -> None:
        try:
            self._due.pop()
        except IndexError:
            return
        if wait := next(self._steps, None):
            self._wait = wait
            wait.start(partial(self._resume, wait), self._scheduler.counter, self)

    def _resume(self, wait: Wait) -> None:
        if self._wait is wait:
            self._wait, self._due = None, [None]
        self.post()

    def post(self) -> None:
        if self._due and self.stopped:
            self._scheduler.post_clean_up(self.step)
        elif self._due:
            is_urgent = self._goes_first or self.is_expedited
            self._scheduler.workers.post(self.step, is_urgent, self.work_priority)

    def expedite(self) -> None:
        if not self.is_expedited:
            self.is_expedited = True
            self.post()

    def promote(self, level: int) -> None:
        if level > self.work_priority:
            self.work_priority = level  # Before the wait is read. `step` does the reverse.
            self.post()
            for future in self.awaited():
                promote(future, level)

    def stop(self) -> None:
        """Cut its waits short, so that the steps come to their end."""
        self.stopped = True
        if wait := self._wait:
            wait.interrupt()
        self.post()

    def awaited(self) -> Iterable[Future[Any]]:
        return [wait.future] if (wait := self._wait) else []
