"""Saying which line of a function cannot be traced, and what to write instead."""

from __future__ import annotations

import linecache

from anabranch.engine.errors import GraphError
from anabranch.engine.ir.recording import SourceLine, recording, users_line

USE_A_TASK = "Wrap that code in ab.task(...), which runs it on real values"
USE_JIT = "Or use ab.jit, which runs the Python on every call"


def refusal(
    problem: str, line: SourceLine | None = None, *, is_noted: bool = True, jit_helps: bool = True
) -> GraphError:
    line = line or users_line()
    text = linecache.getline(*line).strip() if line else ""
    problem += f". {USE_JIT}" * jit_helps
    error = GraphError(f"cannot trace {line}: {problem}" + f"\n    {text}" * bool(text))
    if is_noted and recording.recorder is not None:
        recording.recorder.note_refusal(error)
    return error
