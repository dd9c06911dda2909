"""Running a plan on the calling thread, which saves the hand-offs to and from a worker."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import SimpleNamespace
from typing import Any

from anabranch.devices.fence import Fence
from anabranch.devices.stream import current_backend_stream, entered_device
from anabranch.engine.ir.notes import blame, node_in_traceback
from anabranch.engine.ir.operators import as_result
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.observer import Observer
from anabranch.engine.runtime.plan import Plan, Strand
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures.lowlevel import block, local


class _InlineStrand:
    """In place of a `StrandRun`. A device's checks are made at once, so none is ever waited for."""

    __slots__ = ("strand",)
    run = SimpleNamespace(stopped=False)

    def __init__(self, strand: Strand) -> None:
        self.strand = strand

    @property
    def fence(self) -> Fence:
        """All that has been queued so far, which a download on another stream must follow."""
        return Fence([current_backend_stream(entered_device()).record()])

    def send_checks(self) -> None:
        pass


def run_inline(plan: Plan, inputs: list[Any], observer: Observer | None) -> Any:
    """Strands use the current stream. None may draw at random, or pause but for a download."""
    slots = plan.initial_slots.copy()
    slots[: len(inputs)] = inputs
    frame = None if observer is None else observer.inline_run_began(plan)
    readers = [len(counter) for counter in plan.counters] if plan.counters else []
    try:
        for strand in plan.strands:
            strand_run = _InlineStrand(strand)
            if frame is None or (observed := frame.strand_ready(strand)) is None:
                _step(slots, strand_run, None)
            else:
                try:
                    observed.step(partial(_step, slots, strand_run), None)
                finally:
                    observed.finished()
            for slot, counter in strand.releases:
                readers[counter] -= 1
                if not readers[counter]:
                    slots[slot] = None
    except Exception as error:
        blame(error, node_in_traceback(error))
        raise
    finally:
        if frame is not None:
            frame.closed(plan.leaves)
    return as_result([*map(slots.__getitem__, plan.result_slots)])


def _step(slots: list[Any], strand_run: Any, function: Callable[..., Any] | None) -> None:
    steps = (function or strand_run.strand.function)(slots, strand_run)
    for wait in steps or ():
        block(wait.future, None, None)


class _CallersRun(Run):
    """The caller drives it, and waits only for the strands that workers have begun."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler, None, copy_context())
        self.ended = threading.Lock()
        self.ended.acquire()
        self._has_driver = False

    def drive(self, plan: Plan, inputs: list[Any]) -> None:
        thread = local.thread
        work = thread.work
        try:
            self.begin(partial(self.run_plan, plan, {}, inputs), (), plan)
            self._has_driver = True
            self._drive()
            self.ended.acquire()
        except BaseException:
            self.stop()
            raise
        finally:
            thread.work = work

    def _post(self) -> None:
        if self._has_driver:
            super()._post()

    def must_give_way(self) -> bool:
        return False  # Its caller may be the only worker, and waits with no stand-in.

    def wind_up(self, root: StrandRun) -> Fence | None:
        try:
            return super().wind_up(root)
        finally:
            self.ended.release()


def run_with_helpers(plan: Plan, inputs: list[Any], scheduler: Scheduler) -> Any:
    """`run_inline` for a plan on the CPU, whose other branches idle workers may take."""
    run = _CallersRun(scheduler)
    future = run.future
    run.drive(plan, list(inputs))
    return future.result()
