"""How tasks and strands wait without holding a thread: they are generators, and yield a `Wait`."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

from anabranch.devices.threads import INTERRUPTS
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import Future
from anabranch.futures.lowlevel import ThreadState, expedite, priorities_in_use, promote

T = TypeVar("T")

Steps: TypeAlias = Generator[Any, None, T]


class Parked(Protocol):
    """A job, a run or a batch, at a pause."""

    @property
    def stopped(self) -> bool: ...
    @property
    def is_expedited(self) -> bool: ...


class Wait:
    """A pause until `future` is done.

    `is_sure` says that it will complete by itself, so a closing engine waits for it, as it does
    for a place in line. If the waiter is stopped, the pause ends at once. With `cancels`, that
    future is cancelled instead, which must bring `future` to its end. `reason` is what a profile
    says was waited for.
    """

    __slots__ = ("_cancels", "_counter", "_is_sure", "_resume", "future", "reason")
    is_waiter = takes_outcome = True

    def __init__(
        self,
        future: Future[Any],
        *,
        is_sure: bool = False,
        cancels: Future[Any] | None = None,
        reason: str = "a future",
    ) -> None:
        self.future = future
        self.reason = reason
        self._is_sure = is_sure or future.is_in_line
        self._cancels = cancels
        self._resume: Callable[[], object] | None = None

    def start(
        self, resume: Callable[[], object], counter: WorkCounter, parked: Parked | None = None
    ) -> None:
        """Call `resume`, from any thread, when done or interrupted. It must not block.

        If Ctrl-C cuts it short it is called again, and must then do only what is left.
        """
        self._counter = counter
        if self._is_sure:
            counter.begin()
            if self.future.is_in_line:
                counter.in_line[self] = self.future
        self._resume = resume
        self.future.add_listener(self)
        if parked is None:
            return
        if parked.stopped:  # Before there was a wait to interrupt.
            self.interrupt()
            return
        if parked.is_expedited:
            expedite(self.future)
        if priorities_in_use:
            promote(self.future, getattr(parked, "work_priority", 0))

    def interrupt(self) -> None:
        if self._cancels is not None:
            self._cancels.cancel()
        else:
            self.wake()

    def wake(self) -> None:
        """End the pause, whether or not `future` is done."""
        try:
            if self.future.done_listeners.pop(self, False):
                self._finish()
        except INTERRUPTS:
            self._finish()
            raise

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._finish()

    def _finish(self) -> None:
        if (resume := self._resume) is None:
            return
        self._counter.in_line.pop(self, None)
        resume()
        if self._is_sure:  # After the resumption is queued, so the engine never looks idle.
            self._is_sure = False
            del self._counter.tokens[-1]  # Not by a call, before which Ctrl-C could come.
        self._counter.tell_if_idle()
        self._resume = None


def until(
    future: Future[Any],
    *,
    is_sure: bool = False,
    cancels: Future[Any] | None = None,
    reason: str = "a future",
) -> Steps[None]:
    if not future.settle_state:
        yield Wait(future, is_sure=is_sure, cancels=cancels, reason=reason)
