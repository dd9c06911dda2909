"""Plain arrays that a traced function uses. It may have captured them, or just made them."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from anabranch.devices import CPU, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.subclasses import lost_meaning
from anabranch.engine.frontends.tracing.bytecode import index_at, instructions, operation_of
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.ir.contents import have_same_bytes
from anabranch.engine.ir.recording import SourceLine, users_frame, users_line

WRITES_CAPTURED = (
    "this writes to an array that is captured, read-only or not traced. Pass it as an input, or "
    "make it with np.zeros_like(x) or np.zeros(shape, like=x), or write it in ab.task(...)"
)


class _Replacement:
    """A traced copy that has taken a plain array's place.

    Writing to it is right only if nobody can look at the plain array afterwards, as in
    `total += x`. So the plain array must die on the very line that replaced it.
    """

    def __init__(self, plain: Any, example: Any) -> None:
        self.example = example
        self.line = users_line()
        self.plain_has_died = False
        self._plain = weakref.ref(plain, self._died) if plain.base is None else None

    def _died(self, _: object) -> None:
        self.plain_has_died = users_line() == self.line


class Captures:
    def __init__(self) -> None:
        self._snapshots: dict[int, Any] = {}
        self._replacements: dict[int, _Replacement] = {}
        self._written: dict[_Replacement, SourceLine | None] = {}

    def snapshot(self, array: Any) -> Any:
        """A read-only copy. It is compared at each use, since the function may change the array."""
        if loss := lost_meaning(array):
            raise refusal(f"{loss}, or use ab.task(...)")
        current, known = to_host(array), self._snapshots.get(id(array))
        if known is None or not have_same_bytes(known, np.asarray(current)):
            known = self._snapshots[id(array)] = np.array(current)
            known.flags.writeable = False
        return known

    def copy_of(self, array: Any) -> Any:
        """The graph's own copy if it has one, so that the data are held only once."""
        known = self._snapshots.get(id(array))
        return known if known is not None and have_same_bytes(known, array) else np.array(array)

    def replace(self, plain: Any, example: Any) -> None:
        """Note that the traced array with this example goes on in the place of `plain`."""
        self._replacements[id(example)] = _Replacement(plain, example)

    def is_replacement(self, example: Any) -> bool:
        return id(backend_of(CPU).memory_of(example)) in self._replacements

    def note_write(self, example: Any) -> None:
        if self._replacements and self.is_replacement(example):
            replacement = self._replacements[id(backend_of(CPU).memory_of(example))]
            self._written.setdefault(replacement, users_line())

    def refuse_lost_writes(self) -> None:
        for replacement, line in self._written.items():
            if not replacement.plain_has_died:
                raise refusal(WRITES_CAPTURED, line)


def would_rebind_shared_name() -> bool:
    """Whether the user's line is like `self.total += x`, which would store a proxy there."""
    frame = users_frame()
    if frame is None or operation_of(frame) != "BINARY_OP":
        return False
    store = instructions(frame.f_code)[index_at(frame.f_code, frame.f_lasti) + 1]
    is_own_cell = store.opname == "STORE_DEREF" and store.argval in frame.f_code.co_cellvars
    return not (store.opname.startswith("STORE_FAST") or is_own_cell)
