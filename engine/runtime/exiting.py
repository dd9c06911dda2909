"""What becomes of the work of open engines when the interpreter exits."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time

from anabranch.devices.threads import after_fork
from anabranch.engine.runtime import core as cores
from anabranch.engine.runtime.core import Core
from anabranch.engine.runtime.stalls import StallWatch
from anabranch.futures.dispatch import Process

_LONGEST_PAUSE_SECONDS = 0.02


class _Exit:
    was_interrupted = False


def _is_normal() -> bool:
    # An error that ends a script is left here. At a prompt it is only the latest of many.
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    return not (has_failed or _Exit.was_interrupted)


def _finish_accepted_work() -> None:
    """All engines together, since the work of one may start work on another."""
    engines = [core for core in cores.all_cores() if core.give_up_at is None]
    reopened = [core for core in engines if not core.closing]
    watches = [StallWatch(core, cores.GRACE_SECONDS) for core in engines]
    Process.is_exiting, pause, was_idle = True, 1e-4, False
    try:
        for core in reopened:
            core.refuse_new_work()
        # Twice in a row: work may have passed to an engine that has been looked at already.
        while not ((is_idle := not any(map(_is_busy, engines))) and was_idle):
            for watch in watches:
                watch.core.cancel_coroutines()
                watch.look()
            was_idle, pause = is_idle, min(2 * pause, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
    except BaseException:
        _Exit.was_interrupted = True
        raise
    finally:
        Process.is_exiting = False
        for core in reopened:
            core.closing = core.is_winding_down()


def _is_busy(core: Core) -> bool:
    return bool(core.activity.tokens) and core.give_up_at is None


def before_exit_handlers() -> None:
    """Tasks may need what those remove, and a child of `multiprocessing` runs none of them."""
    # Any other thread that exit waits for may be a server, for which the program goes on.
    pools = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    others = set(threading.enumerate()) - {threading.main_thread(), *pools}
    if _is_normal() and all(thread.daemon for thread in others):
        _finish_accepted_work()


def _at_exit() -> None:
    try:
        if _is_normal():
            _finish_accepted_work()
    finally:
        _cancel_the_rest()


def _cancel_the_rest() -> None:
    """Running nodes get a moment. Workers are daemons, so that is all."""
    deadline = time.monotonic() + cores.GRACE_SECONDS
    everyone = cores.all_cores()
    unwarned = [core for core in everyone if core.give_up_at is None]
    for core in unwarned:
        core.cancel_at_exit(deadline)
    for core in everyone:
        last_moment = min(core.give_up_at or deadline, deadline)
        while core.activity.tokens and time.monotonic() < last_moment:
            time.sleep(1e-3)
        while core.readers and time.monotonic() < deadline:
            time.sleep(1e-3)
        if core.activity.tokens and core in unwarned:
            core.report_stuck_work()


atexit.register(_at_exit)
with contextlib.suppress(RuntimeError):  # That moment has passed.
    threading._register_atexit(before_exit_handlers)  # type: ignore[attr-defined]
after_fork(lambda: setattr(Process, "is_exiting", False))
