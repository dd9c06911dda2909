"""Saying where in a graph an error arose, without changing its type.

A generated function has one node per line, so this costs nothing until something fails.
"""

import contextlib
from types import FrameType, TracebackType

from anabranch.engine.ir import Node
from anabranch.engine.ir.verify import where

STRAND_FILE = "<anabranch strand>"
ROUTINE_FILE = "<anabranch routine>"  # That of a fused node, which runs its members in turn.


def blame(error: BaseException, node: Node | None) -> None:
    if node is not None:
        note = f"in {where(node)}, on {node.device or 'cpu'}"
        if note not in getattr(error, "__notes__", ()):  # One error object can fail many runs.
            with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
                error.add_note(note)


def _node_at(frame: FrameType, line: int | None) -> Node | None:
    if frame.f_code.co_filename != STRAND_FILE or line is None:
        return None
    node: Node | None = frame.f_locals["strand_run"].strand.lines[line]
    return node


def node_on_stack(frame: FrameType | None) -> Node | None:
    while frame is not None:
        if node := _node_at(frame, frame.f_lineno):
            return node
        frame = frame.f_back
    return None


def node_in_traceback(error: BaseException) -> Node | None:
    traceback = error.__traceback__
    while traceback is not None:
        if node := _node_at(traceback.tb_frame, traceback.tb_lineno):
            return _member_in(traceback.tb_next) or node
        traceback = traceback.tb_next
    return None


def _member_in(traceback: TracebackType | None) -> Node | None:
    """The node that a fused one was running. A strand further in is some other program's."""
    member = None
    while traceback and (frame := traceback.tb_frame).f_code.co_filename != STRAND_FILE:
        if frame.f_code.co_filename == ROUTINE_FILE:
            member = frame.f_globals["lines"][traceback.tb_lineno]
        traceback = traceback.tb_next
    return member
