"""What rewritten code calls in front of a region. None means that its own code is to run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device, device_of
from anabranch.engine.jit import mirrors
from anabranch.engine.jit.context import Context
from anabranch.engine.jit.declining import BEFORE_A_STORE, PastDeclining, raise_unless_ours
from anabranch.engine.jit.programs import Refusal, RegionProgram
from anabranch.engine.jit.prologue import MISS
from anabranch.engine.jit.recording import example_of
from anabranch.engine.jit.regions import Region, Step
from anabranch.engine.jit.specializing import Obstacle, Specialization, specialize
from anabranch.engine.jit.timing import Timing
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache

LEAST_SECONDS = 2.5e-5  # NumPy is done with less before a program has begun.
LEAST_SIZE = 128  # Of all operands together.
_SURE_SECONDS = 5e-4  # One timing of less may be noise.
_BRANCH_SECONDS = 5e-4
_PROLOGUE_SECONDS = 7e-7  # For each operand, and a few times more. Plain runs mostly skip it.
_MOST_CASES = 8
_MOST_VALUES = 4
_MOST_SKIPS = 64
_IDLE_RUNS = 8
_TRIALS_WITHOUT_KERNELS = 3


def modes_to_report() -> dict[str, Any] | None:
    """If the caller has asked to hear of floating-point errors, settings that raise for those."""
    modes = np.geterr()
    kinds = set(modes.values()) - {"ignore"}
    if not kinds or (kinds == {"warn"} and not _has_filter()):
        return None
    return {name: "raise" for name, mode in modes.items() if mode != "ignore"}


_last_filters: list[tuple[Any, bool]] = [(None, False)]  # Comparing costs less than reading.


def _has_filter() -> bool:
    filters, answer = _last_filters[0]
    if warnings.filters != filters:
        filters = list(warnings.filters)
        _last_filters[0] = filters, (answer := _asks_for_warnings(filters))
    return answer


def _asks_for_warnings(filters: Sequence[Any]) -> bool:
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category):
            if action != "ignore":
                return True
            if not (message or module or line):
                break
    return False


class Case:
    """A region for inputs of certain types."""

    def __init__(self, path: FastPath, work: Specialization) -> None:
        self.work = work
        self.programs: dict[Device, RegionProgram] = {}
        self.timings: dict[int, Timing] = {}
        self.remark = ""  # Why its own code ran, when it last did for a passing reason.
        self._path = path
        execute = self._on_device if path.context.device or work.on_device else self._on_host
        self.run: Callable[..., Any] = partial(work.run, execute)

    def _on_host(self, operands: list[Any], size: int) -> Sequence[Any] | None:
        path = self._path
        timing = self.timings.get(size.bit_length())
        if timing is None:
            timing = self.timings[size.bit_length()] = Timing()
        program = self.programs.get(CPU)
        is_worthy = size >= LEAST_SIZE and timing.seconds(False) >= LEAST_SECONDS
        is_chosen = program and is_worthy and timing.prefers_program(program.may_gain)
        if not (program and is_chosen and path.context.may_start()):
            may_plan = is_worthy and not (program or self.work.obstacles)
            path.start_clock(
                self, timing, size, list(map(example_of, operands)) if may_plan else None
            )
            return None
        path.note_worth()
        modes = modes_to_report()
        if modes and program.written:  # NumPy would raise after the write, which cannot be undone.
            path.leave_store()
            return None
        scheduler = path.context.engine.work_scheduler
        is_long, start = timing.seconds(False) > _BRANCH_SECONDS, perf_counter()
        try:
            if modes is None:
                results = program.run(operands, scheduler, is_long)
            else:
                with np.errstate(**modes):
                    results = program.run(operands, scheduler, is_long)
        except Exception as error:
            self._decline_for(error, program)
            timing.note_failure(perf_counter() - start, size)
            return None
        timing.note(True, perf_counter() - start + _PROLOGUE_SECONDS * (4 + len(operands)), size)
        if timing.runs[1] <= _TRIALS_WITHOUT_KERNELS and not timing.pays:
            kernel_cache.later(timing.try_again, None)
        return results

    def _on_device(self, operands: list[Any], size: int) -> Sequence[Any] | None:
        """Times say nothing here, since kernels are only queued."""
        path, homes = self._path, set(filter(None, map(device_of, operands)))
        has_host_arrays = any(type(operand) is np.ndarray for operand in operands)
        device = path.context.device
        if len(homes) > 1 or (device is None and has_host_arrays):
            return None
        device = device or next(iter(homes))
        if not homes and modes_to_report():
            self.remark = "np.errstate or a filter of warnings asks for checks"
            return None
        path.note_worth()
        if device not in self.programs:
            self.plan(list(map(example_of, operands)), device)
        if (program := self.programs.get(device)) is None:
            return None
        try:
            results = mirrors.run(program, operands)
        except Exception as error:
            self._decline_for(error, program)
            results = None
        if results is None:
            path.leave_store()
        return results

    def _decline_for(self, error: Exception, program: RegionProgram) -> None:
        raise_unless_ours(error)
        if program.written and not isinstance(error, BEFORE_A_STORE):
            raise PastDeclining from error
        self.remark = f"it met a {type(error).__name__}"

    def plan(self, examples: Sequence[Any], device: Device) -> None:
        path, start = self._path, perf_counter()
        if self.work.obstacles or not path.context.may_spend():
            return
        try:
            program = RegionProgram(path.region, self.work, examples, path.file, device)
            self.programs[device] = program
            path.context.unrequested += [program.compiled.graph] * (device is CPU)
        except Refusal as refusal:
            self.work.obstacles[refusal.step] = refusal.obstacle
        except Exception as error:
            raise_unless_ours(error)
            reason = f"it could not be compiled: {error}"
            self.work.obstacles[self.work.steps[-1]] = Obstacle(reason, is_barrier=False)
        path.note_obstacles(self.work.obstacles)
        path.context.spent += perf_counter() - start
        path.context.may_start()


class FastPath:
    """While `is_awake` is false, rewritten code goes straight to the region's own."""

    def __init__(self, region: Region, file: str, context: Context) -> None:
        self.region, self.file, self.context = region, file, context
        self.is_awake = True
        self.is_timing = False
        self.is_worthy = False
        self.cases: tuple[Case, ...] = ()
        self.barriers: dict[int, str] = {}
        self.without_store: FastPath | None = None
        if region.without_store and (context.device or region.without_store.computes):
            self.without_store = FastPath(region.without_store, file, context)
            self.without_store.is_awake = False
        self._is_store_left = False
        self._idle_runs = self._small_runs = self._skips = self._skipped = 0
        self._clocks: dict[int, tuple[Any, ...]] = {}  # By thread.

    def wake(self) -> None:
        self.is_awake, self._idle_runs, self._skips, self._skipped = True, 0, 0, 0
        if self._is_store_left and self.without_store:
            self.without_store.wake()

    def run(self, *inputs: Any) -> Any:
        if self._skips > 0:
            self._skips -= 1
            return None
        try:
            for case in self.cases:
                if (outputs := case.run(*inputs)) is not MISS:
                    break
            else:
                if (new := self._add_case(inputs)) is None:
                    self._note_idle_run()
                    return None
                outputs = (case := new).run(*inputs)
        except PastDeclining as stop:
            raise stop.__cause__ or stop from None
        except Exception as error:  # The region's own code raises it again, at the right line.
            raise_unless_ours(error)
            self._note_idle_run()
            return None
        if not case.work.steps:
            self._note_idle_run()
        return None if outputs is MISS else outputs

    def _note_idle_run(self) -> None:
        """After enough of them in a row it sleeps, for the rest of this call at least."""
        self._idle_runs += 1
        if self._idle_runs >= _IDLE_RUNS * (1 + 7 * self.is_worthy) and not self.context.device:
            self.is_awake, self._idle_runs = False, 0
            if self.is_worthy:
                self.context.sleepers.add(self)

    def _add_case(self, inputs: Sequence[Any]) -> Case | None:
        context, start = self.context, perf_counter()
        if (self.barriers and not context.device) or not context.may_spend():
            return None
        try:
            work = specialize(self.region, inputs, mirrors.read if context.device else None)
        finally:
            context.spent += perf_counter() - start
        case = Case(self, work)
        self.cases = (case, *self.cases[: _MOST_CASES - 1])
        self.note_obstacles(work.obstacles or self._steps_that_keep_changing(work))
        return case

    def _steps_that_keep_changing(self, work: Specialization) -> dict[Step, Obstacle]:
        """Each value of a number that a graph fixes would need a program of its own."""
        changing = {
            setting
            for setting in work.settings
            if len({repr(case.work.settings.get(setting)) for case in self.cases}) > _MOST_VALUES
        }
        readers = [step for step in work.steps if not changing.isdisjoint(step.args)]
        return dict.fromkeys(readers, Obstacle("an axis, a size or an exponent keeps changing"))

    def note_obstacles(self, obstacles: dict[Step, Obstacle]) -> None:
        for step, obstacle in obstacles.items():
            if obstacle.is_barrier and step.index not in self.barriers:
                self.barriers[step.index] = str(obstacle)
                self.context.changes += 1
        if [step.index for step in obstacles] == [self.region.steps[-1].index]:
            self.leave_store()

    def leave_store(self) -> None:
        """Have the region's own code make the store, after a fast path for the rest."""
        self._is_store_left = True
        if self.without_store:
            self.without_store.is_awake = True

    def note_worth(self) -> None:
        self.context.worthy_runs += 1
        self._idle_runs = self._small_runs = 0
        if not self.is_worthy:
            self.is_worthy = True
            self.context.changes += 1

    def start_clock(self, case: Case, timing: Timing, size: int, examples: Any) -> None:
        self._clocks[get_ident()] = case, timing, size, examples, perf_counter()
        self.is_timing = True

    def stop_clock(self) -> None:
        """Rewritten code calls this after the region's own, while `is_timing` is true."""
        end, clock = perf_counter(), self._clocks.pop(get_ident(), None)
        self.is_timing = bool(self._clocks)
        if clock is None:
            return
        case, timing, size, examples, start = clock
        timing.note(False, end - start, size, 1 + self._skipped)
        seconds = timing.seconds(False)
        least = LEAST_SECONDS if timing.runs[0] > 1 else _SURE_SECONDS
        if size >= LEAST_SIZE and seconds >= LEAST_SECONDS:
            self.note_worth()
            if examples is not None and seconds >= least:
                case.plan(examples, CPU)
        else:
            self._small_runs += 1
        # Even a prologue would be a noticeable part of a short region that gains nothing.
        is_settled = timing.runs[0] > 2 and seconds < _SURE_SECONDS
        pays = any(other.pays for each in self.cases for other in list(each.timings.values()))
        most = self._small_runs // _IDLE_RUNS if pays else _MOST_SKIPS
        self._skips = self._skipped = min(2 * self._skipped + 1, most, _MOST_SKIPS) * is_settled
