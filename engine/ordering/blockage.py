"""Noticing code that is blocked on a lock, an event or a queue, which no future tells of."""

from __future__ import annotations

import dis
import threading
from functools import lru_cache, partial
from inspect import getattr_static
from itertools import pairwise
from queue import SimpleQueue
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from anabranch.devices.reach import LIBRARIES
from anabranch.devices.structure import find_arrays
from anabranch.devices.threads import FREE_THREADED
from anabranch.futures import Future
from anabranch.futures.lowlevel import CoroutineEnd

_WAITING_MODULES = {
    *("threading", "queue", "asyncio.locks", "asyncio.queues", "trio._sync", "trio._channel"),
    *("anyio._core._synchronization", "anyio.streams.memory"),
}
# A thread whose innermost frame is in one of these has nothing to do, unless it is in a caller.
_IDLE_PACKAGES = {"anabranch", "asyncio", "concurrent", "selectors", "threading", "trio", "uvloop"}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_CALLERS = {
    ("anabranch.engine.runtime.jobs", "_advance"),
    ("anabranch.engine.runtime.run", "_advance"),
    ("concurrent.futures.thread", "run"),
}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def blocked_at(link: Future[Any], frames: dict[int, FrameType]) -> tuple[FrameType, int] | None:
    """Where its code is blocked so. That stays equal until the code goes on."""
    if isinstance(link, CoroutineEnd):
        stack = link.frames()
        called = [*stack[:1], *(callee for caller, callee in pairwise(stack) if _is_users(caller))]
        found = [frame for frame in called if _module_of(frame) in _WAITING_MODULES]
    else:
        found = list(filter(None, [frames.get(thread.ident) for thread in link.running_threads()]))
        if not _is_a_wait(link.running_function()):
            found = [frame for frame in found if _is_users(frame) and _is_blocked(frame)]
    return (found[0], found[0].f_lasti) if found else None


def _is_a_wait(function: Any) -> bool:
    """As in `submit(event.wait)`, where no frame is the user's."""
    owner = getattr(function.func if type(function) is partial else function, "__self__", None)
    is_thread = isinstance(owner, threading.Thread)
    return type(owner).__module__ in {*_WAITING_MODULES, "_thread", "_queue"} and not is_thread


def awaits_pool(link: Future[Any], frames: dict[int, FrameType]) -> bool:
    """Whether its running code is waiting for the work of a `ThreadPoolExecutor`."""
    for frame in (
        frames.get(thread.ident) for thread in link.running_threads() if not thread.waiters
    ):
        while frame is not None and _module_of(frame) == "threading":
            frame = frame.f_back
        if frame is not None and _module_of(frame).startswith("concurrent."):
            return True
    return False


def has_busy_thread(frames: list[FrameType]) -> bool:
    """Whether some thread is on its way, and so may yet release what others are blocked on."""
    has_timer = any(isinstance(thread, threading.Timer) for thread in threading.enumerate())
    return has_timer or any(_has_work(f) and not _is_blocked(f) for f in frames)


def _has_work(innermost: FrameType) -> bool:
    if _module_of(innermost).partition(".")[0] not in _IDLE_PACKAGES:
        return True
    # Work that is written in C has no frame, and a kernel's frames are ours.
    return any((_module_of(f), f.f_code.co_name) in _CALLERS for f, _ in walk_stack(innermost))


def _is_users(frame: FrameType) -> bool:
    """A library blocks so for a device, a process or a server, and none of those needs a run."""
    while _module_of(frame) in _WAITING_MODULES and frame.f_back:
        frame = frame.f_back
    is_library = frame.f_code.co_filename.startswith(LIBRARIES)
    return not (is_library or _module_of(frame).startswith("anabranch."))


def _is_blocked(frame: FrameType) -> bool:
    """Locks and `SimpleQueue` are written in C, so only their caller's instruction shows them."""
    if _module_of(frame) in _WAITING_MODULES:
        return True
    *path, method = _callee_at(frame.f_code, frame.f_lasti)
    # A device array's `get` is merely slow. Without a GIL, running frames are unsafe to read.
    if method == "get" and path and _is_users(frame) and not FREE_THREADED:
        return _leads_to_a_queue(path, frame)
    return method in ("__enter__", "acquire", "get")


def _leads_to_a_queue(path: list[str], frame: FrameType) -> bool:
    owner = frame.f_locals.get(path[0], frame.f_globals.get(path[0]))
    for name in path[1:]:
        part = getattr_static(owner, name, owner)
        owner = owner if hasattr(type(part), "__get__") else part
    return bool(find_arrays(owner, (SimpleQueue,)))


@lru_cache(maxsize=256)
def _callee_at(code: CodeType, offset: int) -> list[str]:
    """What this instruction calls, as `["self", "items", "get"]`, as far as that can be told."""
    *before, last = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if last.opname == "BEFORE_WITH" or (before and before[-1].opname == "LOAD_SPECIAL"):
        return ["__enter__"]
    # A method's name, its object and its call begin at one place in the source.
    own = [step for step in before if _start_of(step) == _start_of(last)]
    names = [step.argval for step in own if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    if "CALL" not in last.opname or not names:
        return [""]
    roots = [step.argval for step in own if step.opname.startswith(_VARIABLE_LOADS)]
    return [roots[0], *names] if roots and type(roots[0]) is str else names[-1:]


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
