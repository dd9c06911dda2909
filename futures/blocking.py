"""Blocking a thread on a future, without the deadlocks that this invites."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from contextlib import nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from anabranch.devices.threads import nap
from anabranch.futures.dependencies import expedite, upstream, waiting_for_itself
from anabranch.futures.dispatch import Listener, ThreadState, Waiter, drain, local, note_wait
from anabranch.futures.loops import Loop, running_loop
from anabranch.futures.priorities import pass_priority_on, priorities_in_use

if TYPE_CHECKING:
    from anabranch.futures.future import Future

_FIRST_LOOK_SECONDS = 2e-4


class Deadline:
    """One timeout shared by several waits."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._end is None else self._end - time.monotonic()


class ThreadWaiter(Waiter):
    __slots__ = ("asleep", "work")

    def __init__(self, future: Future[Any], is_endless: bool, work: Future[Any] | None) -> None:
        self.future, self.is_endless, self.refusal = future, is_endless, None
        self.work = work  # That of the thread that sleeps.
        self.asleep = threading.Lock()
        self.asleep.acquire()

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if self.asleep.locked():
            self.asleep.release()


def block(future: Future[Any], timeout: float | None, async_form: str | None) -> None:
    """Sleep until `future` is done. `async_form` is the advice for a caller on an event loop."""
    thread = local.thread
    future.break_if_orphaned()
    if thread.depth or thread.lazies or thread.work is not None:
        _prepare_nested_wait(future, thread)
    if not future.settle_state and (timeout is None or timeout > 0):
        loop = running_loop()
        if async_form and loop is not None:
            _warn(f"this wait blocks the event loop: use `{async_form}` instead")
        waiter = ThreadWaiter(future, timeout is None and thread.work is not None, thread.work)
        lists = note_wait(waiter, thread)
        try:
            if priorities_in_use:  # After `note_wait`, by which a later promotion finds it.
                pass_priority_on(future, thread.work)
            if future.listen_if_pending(waiter):
                with thread.workers.standing_in() if thread.workers else nullcontext():
                    _sleep(waiter, timeout, loop)
        finally:
            for waiters in lists:
                waiters.pop(waiter, None)
            future.done_listeners.pop(waiter, None)
        waiter.raise_if_refused()
    if not future.settle_state:
        raise TimeoutError("the future did not complete in time")


def _sleep(waiter: ThreadWaiter, timeout: float | None, loop: Loop | None) -> None:
    deadline, began = Deadline(timeout), time.monotonic()
    while True:  # With no condition, for the reason given in `drain`.
        seconds = nap(timeout)
        if loop is not None:
            seconds = min(seconds, _check_coroutines(waiter.future, loop, began))
        if waiter.asleep.acquire(timeout=seconds):
            break
        if timeout is not None and seconds >= timeout:
            break
        timeout = deadline.remaining()


def _check_coroutines(future: Future[Any], loop: Loop, began: float) -> float:
    """Returns when to look again: nothing announces that the wait has come to need one."""
    from anabranch.futures import coroutines  # It builds on Future, which builds on this.

    blocked_for = time.monotonic() - began
    coroutines.unblock_coroutines(future, loop, blocked_for)
    return _FIRST_LOOK_SECONDS + blocked_for / 4


def _prepare_nested_wait(future: Future[Any], thread: ThreadState) -> None:
    """Run the callbacks that this thread owes `future`, and refuse a wait on its own work."""
    for link, is_needed in upstream(future):
        if is_needed and (link is thread.work or link.runner_thread is thread):
            raise waiting_for_itself()
        for source in (*link.source_futures(), *link.candidate_futures()) if thread.depth else ():
            if source.settle_state and (entry := (cast(Listener, link), source)) in thread.stack:
                # It is queued behind the callback that is waiting, so it has to go first.
                thread.stack.append(entry)
                drain(thread, len(thread.stack) - 1)
    if thread.depth and not future.settle_state:
        drain(thread, thread.floor)
    if not future.settle_state:
        expedite(future)


def _warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("anabranch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
