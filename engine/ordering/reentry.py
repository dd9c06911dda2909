"""Staying right when a signal handler or a finalizer calls us in the middle of our own work.

All queues that admit work change under one lock, so no two locks can be taken in opposite orders.
A change that interrupts another on the same thread is put off until that one is done.
"""

from __future__ import annotations

import enum
import inspect
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar

from anabranch.devices.threads import INTERRUPTS, after_fork, guarded

T = TypeVar("T")


class _Section:
    lock = guarded(threading.RLock())
    entered_by: int | None = None  # The thread that is making a change.


class _Deferred(threading.local):
    def __init__(self) -> None:
        self.calls: dict[Callable[[], object], bool] = {}


_deferred = _Deferred()
put_off: dict[Callable[[], object], None] = {}  # Work that was accepted may be among these.


def exclusively(change: Callable[[], T]) -> T | None:
    """Return `change()`, called under the lock. Where it has to be put off, return None."""
    try:
        with _Section.lock:
            if _Section.entered_by is not None:
                put_off[change] = None
                afterwards(partial(_make_up_for, change))
                return None
            try:
                _Section.entered_by = threading.get_ident()
                return change()
            finally:
                _Section.entered_by = None
    finally:
        try:
            _catch_up()
        except INTERRUPTS:
            _catch_up()
            raise


def _make_up_for(change: Callable[[], object]) -> None:
    exclusively(change)
    put_off.pop(change, None)


def afterwards(call: Callable[[], object]) -> None:
    """From a change: have `call` made once the lock is free, and again if Ctrl-C cuts it short.

    Waking anybody belongs here. It may start a thread, and wait for that, whose first finalizer
    may want the lock.
    """
    _deferred.calls[call] = True


def _catch_up() -> None:
    calls = _deferred.calls
    if not calls or _Section.entered_by == threading.get_ident():
        return
    for call in list(calls):
        try:
            if calls.pop(call, False):
                call()
        except INTERRUPTS:
            calls[call] = True
            raise


def _forked() -> None:
    _Section.lock, _Section.entered_by = guarded(threading.RLock()), None
    put_off.clear()


after_fork(_forked)


class Interrupted(enum.Enum):
    """What the calling code has broken in on, and so holds up for as long as it waits."""

    NOTHING = enum.auto()
    OTHER_CODE = enum.auto()  # It may hold a lock that a task needs.
    OUR_CODE = enum.auto()  # Workers may well be waiting for what it was about to do.


# These call none of the user's code, so any that runs above them has broken in.
_NEVER_CALLING_OUT = {
    f"anabranch.{package}.{module}"
    for package, modules in {
        "devices": "threads",
        "futures": "base dispatch future signals",
        "engine.threads": "workers",
        "engine.ordering": "access deadlocks limiter places reentry regions turns wait",
        "engine.runtime": "scheduler waits",
        "engine.serving": "batch_queue",
        "engine.pipelines": "batches branches calls flow inboxes items queues",
    }.items()
    for module in modules.split()
}
_ASLEEP = ("anabranch.futures.blocking", "_sleep")


def interrupted() -> Interrupted:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _module_of(frame):
        frame = frame.f_back
    handlers, is_handler, is_asleep = _handlers(), False, False
    while frame is not None and (caller := frame.f_back) is not None:
        is_handler |= frame.f_code in handlers or frame.f_code.co_name == "__del__"
        if (module := _module_of(caller)) and not _module_of(frame):
            if (module, caller.f_code.co_name) == _ASLEEP:
                is_asleep = True
            elif is_handler or module in _NEVER_CALLING_OUT:
                return Interrupted.OUR_CODE
        frame = caller
    return Interrupted.OTHER_CODE if is_handler and not is_asleep else Interrupted.NOTHING


def has_a_handlers_arguments() -> bool:
    """Whether a caller was given the frame that it broke in on, or a dead weak reference.

    This finds what `interrupted` cannot. But it keeps the callers' variables alive, so it is asked
    only when a wait is getting nowhere.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not _module_of(frame):
            names, rest, _, variables = inspect.getargvalues(frame)
            given = [*map(variables.get, names), *variables.get(rest or "", ())]
            for argument in given:
                is_dead = isinstance(argument, weakref.ref) and argument() is None
                if is_dead or (argument is frame.f_back and argument is not None):
                    return True
        frame = frame.f_back
    return False


def _module_of(frame: FrameType) -> str:
    """Its name, if the module is one of ours."""
    name: str = frame.f_globals.get("__name__") or ""
    return name if name.startswith("anabranch.") else ""


def _handlers() -> set[CodeType | None]:
    def code_of(handler: Any) -> CodeType | None:
        function = handler.func if isinstance(handler, partial) else handler
        return getattr(function, "__code__", None) or getattr(
            type(function).__call__, "__code__", None
        )

    functions = [weakref.finalize.__call__, *map(signal.getsignal, signal.valid_signals())]
    return {code_of(function) for function in functions if callable(function)}
