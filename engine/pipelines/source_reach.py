"""What a source can still do to an item that it has given, going by the kind of source."""

from __future__ import annotations

import collections
import dis
import functools
import sys
from types import CodeType
from typing import Any

import numpy as np

_CONTAINERS: Any = ([], (), set(), collections.deque(), {}, {}.values(), {}.items(), range(0))
_OVER_CONTAINERS: Any = frozenset([*(type(iter(each)) for each in _CONTAINERS), type(reversed([]))])
_BY_INDEX = type(iter(np.empty(0)))
LOOKS_AT_VARIABLES = frozenset(["eval", "exec", "f_locals", "locals", "vars"])
_NEVER_GO_ON = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RERAISE", "RAISE_VARARGS")


def runs_no_code(iterator: Any) -> bool:
    """Whether it only goes through what exists already, and so refills nothing."""
    kind = type(iterator)
    if kind not in (zip, enumerate, _BY_INDEX):
        return kind in _OVER_CONTAINERS
    parts = iterator.__reduce__()[1]
    if kind is _BY_INDEX:
        return type(parts[0]) in (np.ndarray, np.memmap)
    return all(map(runs_no_code, parts[:1] if kind is enumerate else parts))


def spent_references(source: Any) -> collections.Counter[int]:
    """By the identity of their values, the variables that a generator will never read again.

    In `x = load(path); yield x` the generator still holds the array, but has no way to refill it.
    """
    found: collections.Counter[int] = collections.Counter()
    while frame := getattr(source, "gi_frame", None) or getattr(source, "ag_frame", None):
        if names := _spent_variables(frame.f_code, frame.f_lasti):
            variables = frame.f_locals
            found.update([id(variables[name]) for name in names if name in variables])
            if sys.version_info < (3, 13):  # It is a copy, which would hold them all once more.
                variables.clear()
        source = getattr(source, "gi_yieldfrom", None)
    return found


@functools.lru_cache(maxsize=256)
def _spent_variables(code: CodeType, offset: int) -> frozenset[str]:
    if not LOOKS_AT_VARIABLES.isdisjoint(code.co_names):
        return frozenset()
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    positions = {step.offset: position for position, step in enumerate(steps)}
    here = max(position for at, position in positions.items() if at <= offset)
    # Any handler may be entered before the variable gets its next value.
    starts = [here, *(positions[entry.target] for entry in bytecode.exception_entries)]  # type: ignore[attr-defined]

    def is_read(name: str) -> bool:
        pending, seen = list(starts), set(starts)
        while pending:
            step = steps[position := pending.pop()]
            names = step.argval if type(step.argval) is tuple else (step.argval,)
            if "FAST" in step.opname and name in names:
                if step.opname == "STORE_FAST_LOAD_FAST" and names[0] == name:
                    continue
                if "LOAD" in step.opname:
                    return True
                continue
            following = [] if step.opname.startswith(_NEVER_GO_ON) else [position + 1]
            if step.opcode in dis.hasjrel:
                following.append(positions[step.argval])
            pending += [later for later in following if later not in seen and later < len(steps)]
            seen.update(following)
        return False

    names = set(code.co_varnames).difference(code.co_cellvars)
    return frozenset(name for name in names if not is_read(name))
