"""Noting which way a task's Python goes, for a batcher to check the batches that go a new way."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, TypeAlias

Instructions: TypeAlias = set[tuple[str, int, int]]  # A file, a function's line and an offset.

# Set for a run whose tasks are to be followed.
executed: ContextVar[Instructions | None] = ContextVar("executed", default=None)

_MOST_EVENTS = 300  # Each takes about 1 µs, so a longer task is then left alone.
_LIBRARIES = frozenset(["anabranch", "cupy", "numpy", "torch", *sys.stdlib_module_names])


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = executed.get()
    if found is None or sys.gettrace() is not None:  # A debugger keeps its events.
        return fn(*args, **kwargs)
    sys.settrace(_Follower(found))
    try:
        return fn(*args, **kwargs)
    finally:
        sys.settrace(None)


class _Follower:
    __slots__ = ("_events", "_found")

    def __init__(self, found: Instructions) -> None:
        self._found = found
        self._events = 0

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Follower | None:
        self._events += 1
        if self._events > _MOST_EVENTS:
            sys.settrace(None)
            return None
        if event == "opcode":
            code = frame.f_code  # Which is slow to hash.
            self._found.add((code.co_filename, code.co_firstlineno, frame.f_lasti))
        elif event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _LIBRARIES or not _branches(frame.f_code):
                return None
            # Only this order brings the events in both Python 3.12 and 3.13.
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            sys.settrace(self)
            frame.f_trace = self
        return self


@functools.lru_cache(maxsize=1024)
def _branches(code: CodeType) -> bool:
    jumps = (step.opcode in dis.hasjrel for step in dis.get_instructions(code))
    return bool(code.co_exceptiontable) or any(jumps)
