"""The trace in progress, if any. Tasks and graphs record themselves when called inside one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from anabranch.engine.errors import GraphError
    from anabranch.engine.ir.graph import Graph
    from anabranch.engine.ir.task import Task


class ActiveTrace(Protocol):
    graph: Graph

    def note_refusal(self, error: GraphError) -> None: ...

    def call_task(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def call_graph(self, graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


class _Recording(threading.local):
    recorder: ActiveTrace | None = None


recording = _Recording()


class SourceLine(NamedTuple):
    """The line of the user's code that a node came from."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def users_line() -> SourceLine | None:
    frame = users_frame()
    return None if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)


def users_frame() -> FrameType | None:
    """The innermost frame on the stack that is neither ours nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if package_of(frame) not in ("anabranch", "numpy", "contextlib"):
            return frame
        frame = frame.f_back
    return None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
