"""What became of a function's array work, line by line, and what would help."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterator, Sequence

from anabranch.devices import CPU
from anabranch.engine.jit.fast_paths import Case, FastPath
from anabranch.engine.jit.functions import Function, Functions
from anabranch.engine.jit.instructions import Kind
from anabranch.engine.jit.regions import Step, may_write
from anabranch.engine.kernels.numba.kernel_cache import has_numba, kernel_cache

_SMALL = (
    "it takes too little time to gain. Work on larger arrays, or on whole ones in place of rows"
)


def explain(name: str, functions: Functions) -> str:
    lines: list[str] = []
    plainly = "ran plainly on the CPU" if functions.context.device else "ran plainly"
    for function in list(functions.known.values()):
        code = function.listing.code
        if entries := sorted(_entries(function, plainly), key=lambda entry: entry[0][0].index):
            lines.append(f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})")
        for steps, remarks in entries:
            lines += [f"  {_heading(function, steps)}", *(f"    {item}" for item in remarks)]
    lines += [
        f"{code.co_qualname} {plainly}: {why}" for code, why in [*functions.left_out.values()]
    ]
    if not (functions.known or lines):
        return f"{name} has not been called yet, or has no Python code of its own"
    if not lines:
        return f"{name} {plainly}: it has no operations on whole arrays, outside other libraries"
    if functions.context.device:
        return "\n".join(lines)
    if not has_numba():
        lines.append("Fused loops run on NumPy's kernels. Install the `jit` extra to compile them.")
    elif kernel_cache.is_busy:
        lines.append("Kernels are still being compiled, so gains may grow.")
    return "\n".join(lines)


def _heading(function: Function, steps: Sequence[Step]) -> str:
    """The lines, and the last step's own text if that is less than its line."""
    first, last = min(step.line for step in steps), max(step.line for step in steps)
    at = function.listing.operations[steps[-1].index].last.location
    text = linecache.getline(function.listing.code.co_filename, first)
    if at and first == last == at.end_lineno and not may_write(steps[-1]):
        text = text.encode()[at.col_offset : at.end_col_offset].decode(errors="replace")
    place = f"line {first}" if first == last else f"lines {first} to {last}"
    return f"{place}: {text.strip()}" if text.strip() else place


def _entries(function: Function, plainly: str) -> Iterator[tuple[Sequence[Step], list[str]]]:
    for index, reason in function.barriers.items():
        line = function.listing.operations[index].last.lineno or 0
        yield [Step(None, index=index, line=line)], [f"{plainly}: {reason}"]
    for outer in function.paths:
        path, inner = outer, outer.without_store
        if inner and any(map(_has_run, inner.cases)) and not any(map(_has_run, outer.cases)):
            path = inner
        works = (case for case in path.cases if case.work.steps or case.work.obstacles)
        cases = [case for case in works if case.work.has_arrays]
        if remarks := list({item: None for case in cases for item in _remarks(case, plainly)}):
            if any(case.programs for case in cases):
                remarks.append(f"the work runs here, because {_ending(function, outer)}")
            yield path.region.steps, remarks


def _has_run(case: Case) -> bool:
    timings = list(case.timings.values())
    return any(timing.runs[1] for timing in timings) if timings else bool(case.programs)


def _remarks(case: Case, plainly: str) -> Iterator[str]:
    for obstacle in list(case.work.obstacles.values()):
        yield f"{plainly}: {obstacle}"
    if not (case.programs or case.work.obstacles or case.remark):
        yield f"{plainly}: {_SMALL}"
    for device, program in list(case.programs.items()):
        place = "" if device is CPU else f" on {device}"
        for name in program.fused:
            yield f"{'fused' if '+' in name else 'one loop'}{place}: {name}"
        yield from (f"{plainly}: {device} lacks {name}" for name in program.lacking)
        if program.unfused:
            manner = "side by side" if program.has_branches and device is CPU else "one by one"
            counts = Counter(program.unfused).items()
            names = (name + f" ({count} times)" * (count > 1) for name, count in counts)
            yield f"ran {manner}{place}: {', '.join(names)}"
    timings = sorted(case.timings.values(), key=lambda timing: timing.size)
    if measured := [timing for timing in timings if all(timing.runs)]:
        timing = measured[-1]
        plain, deferred = timing.seconds(False), timing.seconds(True)
        figures = f"{plain / deferred:.2f}x ({deferred * 1e3:.3g} ms, plainly {plain * 1e3:.3g} ms)"
        yield f"gain: {figures}" if timing.pays else f"ran plainly: deferring gave {figures}"
    elif CPU in case.programs:
        yield "gain: not measured yet" if case.programs[CPU].may_gain else "nothing to fuse"
    if case.remark:
        yield f"{plainly} at least once: {case.remark}"


def _ending(function: Function, path: FastPath) -> str:
    if may_write(path.region.steps[-1]):
        return "it stores into an array"
    calls = {call.index: call.name for call in function.calls}
    for index in range(path.region.end, len(function.listing.operations)):
        operation = function.listing.operations[index]
        if index in function.barriers:
            return function.barriers[index]
        if index in calls:
            return f"it calls {calls[index]}. Arithmetic on both sides of a call cannot be fused"
        if operation.name.startswith(("RETURN", "YIELD")):
            return "the function returns or yields"
        if operation.name.startswith(("POP_JUMP", "JUMP_IF", "COMPARE_OP", "TO_BOOL")):
            return "a branch reads a value"
        if operation.name.startswith(("JUMP", "FOR_ITER")):
            return "a loop or a branch begins or ends"
        if operation.kind is Kind.APPLY and index != path.region.end:
            return "the next statement has a loop of its own"
        if operation.kind in (Kind.APPLY, Kind.OTHER):
            break
    return "Python keeps or reads a value"
