"""Noticing code that is blocked on a lock, an event or a queue, which no future tells of."""

from __future__ import annotations

import dis
import threading
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from anabranch.devices.reach import LIBRARIES
from anabranch.futures import Future
from anabranch.futures.coroutines import Ending

_WAITING_MODULES = {
    *("threading", "queue", "asyncio.locks", "asyncio.queues", "trio._sync", "trio._channel"),
    *("anyio._core._synchronization", "anyio.streams.memory"),
}
# A thread whose innermost frame is in one of these has nothing to do.
_IDLE_PACKAGES = {"anabranch", "asyncio", "concurrent", "selectors", "threading", "trio", "uvloop"}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def blocked_at(link: Future[Any], frames: dict[int, FrameType]) -> tuple[FrameType, int] | None:
    """Where its code is blocked so. That stays equal until the code goes on."""
    if isinstance(link, Ending):
        callees = [callee for caller, callee in pairwise(link.frames()) if _is_users(caller)]
        found = [frame for frame in callees if _module_of(frame) in _WAITING_MODULES]
    else:
        innermost = [frames.get(thread.ident) for thread in link._threads()]
        found = [frame for frame in innermost if frame and _is_blocked(frame) and _is_users(frame)]
    return (found[0], found[0].f_lasti) if found else None


def awaits_pool(link: Future[Any], frames: dict[int, FrameType]) -> bool:
    """Whether its running code is waiting for the work of a `ThreadPoolExecutor`."""
    for frame in (frames.get(thread.ident) for thread in link._threads() if not thread.waiters):
        while frame is not None and _module_of(frame) == "threading":
            frame = frame.f_back
        if frame is not None and _module_of(frame).startswith("concurrent."):
            return True
    return False


def has_busy_thread(frames: dict[int, FrameType]) -> bool:
    """Whether some thread is on its way, and so may yet release what others are blocked on."""
    return any(isinstance(thread, threading.Timer) for thread in threading.enumerate()) or not all(
        _module_of(frame).partition(".")[0] in _IDLE_PACKAGES or _is_blocked(frame)
        for frame in frames.values()
    )


def _is_users(frame: FrameType) -> bool:
    """A library blocks so for a device, a process or a server, and none of those needs a run."""
    while _module_of(frame) in _WAITING_MODULES and frame.f_back:
        frame = frame.f_back
    is_library = frame.f_code.co_filename.startswith(LIBRARIES)
    return not (is_library or _module_of(frame).startswith("anabranch."))


def _is_blocked(frame: FrameType) -> bool:
    return _module_of(frame) in _WAITING_MODULES or _may_block(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _may_block(code: CodeType, offset: int) -> bool:
    """Locks and `SimpleQueue` are written in C, so only their caller's instruction shows them."""
    *before, last = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if last.opname == "BEFORE_WITH" or (before and before[-1].opname == "LOAD_SPECIAL"):
        return True
    # A method's name and its call begin at one place in the source.
    names = [
        step.argval
        for step in before
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _start_of(step) == _start_of(last)
    ]
    return "CALL" in last.opname and names[-1:] in (["acquire"], ["get"])


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
