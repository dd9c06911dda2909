"""Running a short plan on the calling thread, which saves the hand-offs to and from a worker."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from anabranch.engine.ir.notes import blame, node_in_traceback
from anabranch.engine.ir.operators import as_result
from anabranch.engine.runtime.observer import Observer
from anabranch.engine.runtime.plan import Plan

_NEVER_STOPPED = SimpleNamespace(stopped=False)


def run_inline(plan: Plan, inputs: list[Any], observer: Observer | None) -> Any:
    """No strand of `plan` may pause, draw random numbers or need a stream."""
    slots = plan.initial_slots.copy()
    slots[: len(inputs)] = inputs
    frame = None if observer is None else observer.inline_run_began(plan)
    try:
        for strand in plan.strands:
            strand_run = SimpleNamespace(run=_NEVER_STOPPED, strand=strand)
            if frame is None or (observed := frame.strand_ready(strand)) is None:
                strand.function(slots, strand_run)
                continue
            try:
                observed.step(partial(_step, slots, strand_run), None)
            finally:
                observed.finished()
    except Exception as error:
        blame(error, node_in_traceback(error))
        raise
    finally:
        if frame is not None:
            frame.closed(plan.leaves)
    return as_result([slots[slot] for slot in plan.result_slots])


def _step(slots: list[Any], strand_run: Any, function: Callable[..., Any] | None) -> None:
    (function or strand_run.strand.function)(slots, strand_run)
