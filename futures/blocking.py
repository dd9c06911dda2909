"""Blocking a thread on a future, without the deadlocks that this invites."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from anabranch.devices.threads import nap
from anabranch.futures.dispatch import Listener, ThreadState, drain, local
from anabranch.futures.loops import running_loop

if TYPE_CHECKING:
    from anabranch.futures.future import Future


# How many links up a returned future is searched for the one that is to take its outcome. A whole
# search would make a queue of futures, each chained on the last, take quadratic time.
MAX_LINKS_SEARCHED = 64


class Deadline:
    """One timeout shared by several waits."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._end is None else self._end - time.monotonic()


class _Sleeper:
    __slots__ = ("asleep",)
    _is_waiter = True

    def __init__(self) -> None:
        self.asleep = threading.Lock()
        self.asleep.acquire()

    def _fire(self, source: Future[Any], thread: ThreadState) -> None:
        if self.asleep.locked():
            self.asleep.release()


def block(future: Future[Any], timeout: float | None, async_form: str | None) -> None:
    """Sleep until `future` is done. `async_form` is the advice for a caller on an event loop."""
    thread = local.thread
    if thread.depth or thread.lazies or thread.work is not None:
        _untangle(future, thread)
    if not future._state and (timeout is None or timeout > 0):
        if async_form and running_loop() is not None:
            _warn(f"this wait blocks the event loop: use `{async_form}` instead")
        sleeper, deadline = _Sleeper(), Deadline(timeout)
        try:
            future._listeners[sleeper] = True
            if not future._state:
                with thread.workers.standing_in() if thread.workers else nullcontext():
                    while True:  # With no condition, for the reason given in `drain`.
                        if sleeper.asleep.acquire(timeout=(seconds := nap(timeout))):
                            break
                        if timeout is not None and seconds >= timeout:
                            break
                        timeout = deadline.remaining()
        finally:
            future._listeners.pop(sleeper, None)
    if not future._state:
        raise TimeoutError("the future did not complete in time")


def upstream(future: Future[Any]) -> Iterator[tuple[Future[Any], bool]]:
    """`future` and the pending ones that it waits for, each with whether it cannot do without."""
    pending, seen = [(future, True)], {future}
    while pending and not future._state:
        link, is_needed = pending.pop()
        yield link, is_needed
        for sources, needed in ((link._sources(), is_needed), (link._candidates(), False)):
            for source in sources:
                if not source._state and source not in seen:
                    seen.add(source)
                    pending.append((source, needed))


def needs(future: Future[Any], other: Future[Any] | None) -> bool:
    """Whether `future` is `other`, or cannot succeed without it, as far as a short search shows."""
    found = [future]
    for link in found:
        if link is other:
            return True
        for source in islice(link._sources(), MAX_LINKS_SEARCHED + 1 - len(found)):
            if not source._state:
                found.append(source)
    return False


def waiting_for_itself() -> RuntimeError:
    return RuntimeError("a task or callback cannot wait for its own future: it would hang")


def _untangle(future: Future[Any], thread: ThreadState) -> None:
    """Run the callbacks that this thread owes `future`, and refuse a wait on its own work.

    Queued work that it needs goes to the front, so that few workers are blocked at a time.
    """
    for link, is_needed in upstream(future):
        if is_needed and (link is thread.work or link._is_running_on(thread)):
            raise waiting_for_itself()
        link._hurry()
        for source in (*link._sources(), *link._candidates()) if thread.depth else ():
            if source._state and (entry := (cast(Listener, link), source)) in thread.stack:
                # It is queued behind the callback that is waiting, so it has to go first.
                thread.stack.append(entry)
                drain(thread, len(thread.stack) - 1)
    if thread.depth and not future._state:
        drain(thread, thread.floor)


def _warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("anabranch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
