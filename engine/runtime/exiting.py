"""What becomes of the work of open engines when the interpreter exits."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable

from anabranch.devices.threads import NO_THREAD, after_fork
from anabranch.engine.runtime.scheduler import GRACE_SECONDS, all_schedulers
from anabranch.engine.runtime.stalls import StallWatch
from anabranch.futures.lowlevel import Process

_LONGEST_PAUSE_SECONDS = 0.02
_IDLE_IN_A_POOL = ("concurrent.futures.thread", "_worker")


class _Exit:
    was_interrupted = False
    thread: threading.Thread | None = None  # While it waits for other threads, and then for work.


def is_normal() -> bool:
    # An error that ends a script is left here. At a prompt it is only the latest of many.
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    return not (has_failed or _Exit.was_interrupted)


def finish_accepted_work() -> None:
    """All engines together, since the work of one may start work on another."""
    engines = [scheduler for scheduler in all_schedulers() if scheduler.give_up_at is None]
    reopened = [scheduler for scheduler in engines if not scheduler.closing]
    accepted = [work for scheduler in engines for work in list(scheduler.pending)]
    watches = [StallWatch(scheduler, GRACE_SECONDS) for scheduler in engines]

    def is_any_left() -> bool:
        while accepted and accepted[-1].settle_state:
            accepted.pop()
        return bool(accepted)

    Process.is_exiting = True
    try:
        for work in accepted:
            work.on_exit()
        # Any thread may be helping that work. After it, a daemon must not keep the exit waiting.
        _wait_while_busy(watches, is_any_left)
        for scheduler in reopened:
            scheduler.refuse_new_work()
        _wait_while_busy(watches, lambda: True)
    except BaseException:
        _Exit.was_interrupted = True
        raise
    finally:
        Process.is_exiting = False
        for scheduler in reopened:
            scheduler.closing = scheduler.is_winding_down()


def _wait_while_busy(watches: list[StallWatch], goes_on: Callable[[], bool]) -> None:
    pause, was_idle = 1e-4, False
    while goes_on() and not _Exit.was_interrupted:
        is_idle = not any(
            w.scheduler.counter.tokens and w.scheduler.give_up_at is None for w in watches
        )
        if is_idle and was_idle:  # Twice: work may have passed to an engine that was looked at.
            return
        for watch in watches:
            watch.scheduler.cancel_coroutines()
            watch.look()
        was_idle, pause = is_idle, min(2 * pause, _LONGEST_PAUSE_SECONDS)
        time.sleep(pause)


def threads_at_work() -> list[threading.Thread]:
    """Those that the exit waits for, less the idle ones of pools. The program goes on for them."""
    frames, excepted = sys._current_frames(), (threading.main_thread(), threading.current_thread())
    return [
        thread
        for thread in threading.enumerate()
        if not (thread.daemon or thread in excepted) and (frame := frames.get(thread.ident or 0))
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) != _IDLE_IN_A_POOL
    ]


def before_exit_handlers() -> None:
    """Tasks may need what those remove, and a child of `multiprocessing` runs none of them."""
    if not is_normal() or _Exit.thread is not None:
        return
    if not threads_at_work():
        finish_accepted_work()
        return
    with contextlib.suppress(*NO_THREAD):  # Then it is left to the exit handler.
        thread = threading.Thread(target=_finish_after_threads, name="anabranch-exit", daemon=False)
        thread.start()
        _Exit.thread = thread


def _finish_after_threads() -> None:
    while (threads := threads_at_work()) and not _Exit.was_interrupted:
        threads[0].join(10 * _LONGEST_PAUSE_SECONDS)
    finish_accepted_work()
    _Exit.thread = None


def _at_exit() -> None:
    _Exit.was_interrupted |= _Exit.thread is not None  # Ctrl-C has ended the wait for it.
    try:
        if is_normal():
            finish_accepted_work()
    finally:
        _cancel_the_rest()


def _cancel_the_rest() -> None:
    """Running nodes get a moment. Workers are daemons, so that is all."""
    deadline = time.monotonic() + GRACE_SECONDS
    everyone = all_schedulers()
    unwarned = [scheduler for scheduler in everyone if scheduler.give_up_at is None]
    for scheduler in unwarned:
        scheduler.cancel_at_exit(deadline)
    for scheduler in everyone:
        last_moment = min(scheduler.give_up_at or deadline, deadline)
        while scheduler.counter.tokens and time.monotonic() < last_moment:
            time.sleep(1e-3)
        while scheduler.readers and time.monotonic() < deadline:
            time.sleep(1e-3)
        if scheduler.counter.tokens and scheduler in unwarned:
            scheduler.report_stuck_work()


atexit.register(_at_exit)
with contextlib.suppress(RuntimeError):  # That moment has passed.
    threading._register_atexit(before_exit_handlers)  # type: ignore[attr-defined]
after_fork(lambda: setattr(Process, "is_exiting", False))
