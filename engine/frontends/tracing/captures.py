"""Plain arrays that a traced function reads. It may have captured them, or just made them."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from anabranch.devices import CPU, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.subclasses import lost_meaning
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.ir.contents import have_same_bytes
from anabranch.engine.ir.recording import SourceLine, users_line

WRITES_CAPTURED = (
    "this writes to an array that is captured, read-only or not traced. Pass it as an input, or "
    "write a copy of it, or write it in ab.task(...)"
)
_IS_STALE = (
    "this uses a view of an array that was not traced then, and has been written since. Copy the "
    "view, or make that array with np.zeros(shape, like=x)"
)


def memory_of(array: Any) -> Any:
    return backend_of(CPU).memory_of(array)


class OwnReference(weakref.ref):  # type: ignore[type-arg]
    """The tracer's weak reference to a plain array. Any other would notice its being replaced."""

    __slots__ = ()


class _Replacement:
    """A traced copy of a plain array that enters or leaves a branch or a loop.

    Writing to it is right only if nobody can look at the plain array afterwards, as in
    `ab.while_loop(test, body, np.zeros(3))`. So that must die on the very line that copied it.
    """

    def __init__(self, plain: Any, example: Any) -> None:
        self.example = example
        self.lines = [users_line()]
        self.plain_has_died = False
        self.plain = OwnReference(plain, self._died if plain.base is None else None)

    def _died(self, _: object) -> None:
        self.plain_has_died = users_line() in self.lines


class Captures:
    def __init__(self) -> None:
        self._snapshots: dict[int, Any] = {}
        self._replacements: dict[int, _Replacement] = {}
        self._written: dict[_Replacement, SourceLine | None] = {}
        # By the id of plain memory: a weak reference to it, and each copy with its array's id.
        self._copies: dict[int, list[tuple[weakref.ref[Any], Any, int]]] = {}
        self._sources: dict[int, tuple[Any, OwnReference]] = {}  # By id: a snapshot, its array.
        self._viewed: dict[int, Any] = {}  # Plain arrays, by the id of a snapshot that has views.
        self._stale: dict[int, Any] = {}  # Copies of memory that has become traced, by their ids.

    def snapshot(self, array: Any) -> Any:
        """A read-only copy. It is compared at each use, since the function may change the array."""
        if loss := lost_meaning(array):
            raise refusal(f"{loss}, or use ab.task(...)")
        current, known = to_host(array), self._snapshots.get(id(array))
        if known is None or not have_same_bytes(known, np.asarray(current)):
            known = self._snapshots[id(array)] = np.array(current)
            known.flags.writeable = False
        self._note_copy(array, known)
        if type(array) is np.ndarray:
            self._sources[id(known)] = known, OwnReference(array)
        return known

    def _note_copy(self, array: Any, copy: Any) -> None:
        if type(array) is np.ndarray and type(memory := memory_of(array)) is np.ndarray:
            copies = self._copies.setdefault(id(memory), [])
            if not (copies and copies[-1][1] is copy and copies[-1][0]() is memory):
                copies.append((OwnReference(memory), copy, id(array)))

    def copy_of(self, array: Any) -> Any:
        """The graph's own copy if it has one, so that the data are held only once."""
        known = self._snapshots.get(id(array))
        return known if known is not None and have_same_bytes(known, array) else np.array(array)

    def note_view(self, example: Any) -> None:
        """A traced view of a snapshot stands for one of its array, which would show its changes."""
        if self._sources and type(example) is np.ndarray:
            source = self._sources.get(key := id(memory_of(example)))
            if source and (plain := source[1]()) is not None and key not in self._stale:
                self._viewed[key] = plain

    def forget(self, memory: Any) -> None:
        """It has become traced, so its copies no longer say what it holds."""
        for reference, copy, key in self._copies.pop(id(memory), ()):
            if reference() is memory:
                self._stale[id(copy)] = copy
                self._viewed.pop(id(copy), None)
                self._snapshots.pop(key, None)

    def require_current(self, example: Any) -> None:
        if (self._stale or self._viewed) and type(example) is np.ndarray:
            copy = memory_of(example)
            plain = self._viewed.get(id(copy))
            if id(copy) in self._stale or not (plain is None or have_same_bytes(copy, plain)):
                raise refusal(_IS_STALE)

    def note_choice(self, example: Any) -> None:
        """A branch or a loop may give back a plain array itself, which would show its changes."""
        replacement = self._replacements.get(id(example))
        is_unwritten = replacement is not None and replacement not in self._written
        if is_unwritten and type(plain := self._replacements[id(example)].plain()) is np.ndarray:
            self._viewed[id(example)] = plain

    def replace(self, plain: Any, example: Any) -> None:
        """Note that the traced array with this example goes on in the place of `plain`."""
        self._replacements[id(example)] = _Replacement(plain, example)
        self._note_copy(plain, example)

    def is_replacement(self, example: Any) -> bool:
        return id(memory_of(example)) in self._replacements

    def note_write(self, example: Any) -> None:
        if self._replacements and self.is_replacement(example):
            replacement = self._replacements[key := id(memory_of(example))]
            self._written.setdefault(replacement, users_line())
            if key in self._viewed:  # If nothing else holds the plain array, it dies here.
                replacement.lines.append(users_line())
                del self._viewed[key]

    def refuse_lost_writes(self) -> None:
        for replacement, line in self._written.items():
            if not replacement.plain_has_died:
                raise refusal(WRITES_CAPTURED, line)
