"""What became of a function's array work, line by line, and what would help."""

from __future__ import annotations

import linecache
from collections.abc import Iterator

from anabranch.devices import CPU
from anabranch.engine.jit.fast_paths import Case, FastPath
from anabranch.engine.jit.functions import Function, Functions
from anabranch.engine.jit.instructions import Kind
from anabranch.engine.jit.regions import may_write
from anabranch.engine.kernels.numba.kernel_cache import has_numba

_SMALL = (
    "ran plainly: it takes too little time to gain. Work on larger arrays, "
    "or on whole arrays in place of rows or elements"
)


def explain(name: str, functions: Functions) -> str:
    lines: list[str] = []
    for function in list(functions.known.values()):
        code = function.listing.code
        if entries := sorted(_entries(function), key=lambda entry: entry[:2]):
            lines.append(f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})")
        for first, last, remarks in entries:
            place = f"line {first}" if first == last else f"lines {first} to {last}"
            text = linecache.getline(code.co_filename, first).strip()
            lines += [f"  {place}: {text}".rstrip(": "), *(f"    {item}" for item in remarks)]
    for code, reason in list(functions.left_out.values()):
        lines.append(f"{code.co_qualname} ran plainly: {reason}")
    if not (functions.known or lines):
        return f"{name} has not been called yet, or has no Python code of its own"
    if not lines:
        return f"{name} ran plainly: it has no array operations outside other libraries' code"
    if not (has_numba() or functions.context.device):
        lines.append("Fused loops run on NumPy's kernels. Install the `jit` extra to compile them.")
    return "\n".join(lines)


def _entries(function: Function) -> Iterator[tuple[int, int, list[str]]]:
    operations = function.listing.operations
    for index, reason in function.barriers.items():
        line = operations[index].last.lineno or 0
        yield line, line, [f"one step ran plainly on the CPU: {reason}"]
    for path in function.paths:
        inner = path.without_store
        is_inner = inner and any(case.programs and _has_run(case) for case in inner.cases)
        if inner and is_inner and not any(map(_has_run, path.cases)):
            path = inner
        cases = [case for case in path.cases if case.work.has_arrays]
        if remarks := list(dict.fromkeys(item for case in cases for item in _remarks(case))):
            if any(case.programs for case in cases) and (ending := _ending(function, path)):
                remarks.append(f"the work runs here, because {ending}")
            lines = [step.line for step in path.region.steps]
            yield min(lines), max(lines), remarks


def _has_run(case: Case) -> bool:
    timings = list(case.timings.values())
    return any(timing.runs[1] for timing in timings) if timings else bool(case.programs)


def _remarks(case: Case) -> Iterator[str]:
    for obstacle in list(case.work.obstacles.values()):
        yield f"ran plainly on the CPU: {obstacle}"
    if not (case.programs or case.work.obstacles or case.remark):
        yield _SMALL
    for device, program in list(case.programs.items()):
        place = "" if device is CPU else f" on {device}"
        yield from (f"fused{place}: {name}" for name in program.fused)
        if program.unfused:
            manner = "side by side" if program.has_branches and device is CPU else "one by one"
            yield f"ran {manner}{place}: {', '.join(program.unfused)}"
    timings = sorted(case.timings.values(), key=lambda timing: timing.size)
    if measured := [timing for timing in timings if all(timing.runs)]:
        timing = measured[-1]
        plain, deferred = timing.seconds(False), timing.seconds(True)
        figures = f"{plain / deferred:.1f}x ({deferred * 1e3:.3g} ms, plainly {plain * 1e3:.3g} ms)"
        yield f"gain: {figures}" if timing.pays else f"ran plainly: deferring gave {figures}"
    elif CPU in case.programs:
        yield "gain: not measured yet"
    if case.remark:
        yield f"ran plainly on the CPU at least once: {case.remark}"


def _ending(function: Function, path: FastPath) -> str | None:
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
            return "the function returns"
        if operation.name.startswith(("POP_JUMP", "JUMP_IF")):
            return "a branch reads a value"
        if operation.name.startswith(("JUMP", "FOR_ITER")):
            return "a loop or a branch begins or ends"
        if operation.kind is Kind.APPLY or operation.name.startswith(("STORE_ATTR", "UNPACK")):
            return "Python keeps or reads a value"
    return None
