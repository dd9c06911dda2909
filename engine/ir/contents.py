"""What an object holds, as plain data that can be compared with what it holds later."""

from __future__ import annotations

import collections
import enum
import functools
import threading
import types
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anabranch.devices.structure import ATOMS, Opaque

_DEEPEST = 40  # A long linked list must not overflow the stack.
_ARRAYS = (np.ndarray, np.generic)
_SPELLED = (enum.Enum, np.dtype, range, slice, type, np.ufunc)
_CLOSED = (Opaque, types.ModuleType)
_SEQUENCES = (list, tuple, collections.deque, bytearray)


def dict_of(item: Any) -> dict[str, Any]:
    """Its `__dict__`, if it has one. None of its own code runs."""
    base: Any = threading.local if issubclass(type(item), threading.local) else object
    try:
        return base.__getattribute__(item, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


def attributes_of(item: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots."""
    found = dict(dict_of(item))
    for kind in type(item).__mro__ if hasattr(type(item), "__slots__") else ():
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    found[name] = slot.__get__(item)
                except AttributeError:
                    continue
    return found


def cell_contents(cell: types.CellType) -> list[Any]:
    """Its value, unless it is empty."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def have_same_bytes(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.nbytes < 1 << 16 or one.dtype.hasobject or one.itemsize not in (1, 2, 4, 8):
        return bool(one.tobytes() == other.tobytes())
    is_dense = one.flags.forc and one.strides == other.strides
    if is_dense and one.nbytes % 8 == 0:
        return bool((one.ravel("K").view("u8") == other.ravel("K").view("u8")).all())
    return bool((one.view(f"u{one.itemsize}") == other.view(f"u{one.itemsize}")).all())


@dataclass(slots=True)
class _Bytes:
    array: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is _Bytes and have_same_bytes(self.array, other.array)


def checksum(array: Any) -> Any:
    array = np.asarray(array)
    data = array.tobytes() if array.dtype.hasobject else array.ravel().view(np.uint8).data
    return array.dtype, array.shape, zlib.crc32(data)


class AttributeSnapshot:
    """The attributes of an object that a trace has read, at any depth, as they were then.

    Arrays are compared with a copy, which is exact and takes half the time of a checksum.
    """

    def __init__(self, item: Any, is_read: Callable[[str], bool], copy: Callable[..., Any]) -> None:
        found: set[str] = set()

        def choose(names: Iterable[str]) -> Iterable[str]:
            found.update(chosen := list(filter(is_read, names)))
            return chosen

        self._then = contents(item, choose, lambda array: _Bytes(copy(array)))
        self._names = frozenset(found)

    def has_changed(self, item: Any) -> bool:
        return bool(contents(item, self._names.intersection, _Bytes) != self._then)


def contents(
    item: Any,
    choose: Callable[[Iterable[str]], Iterable[str]] | None = None,
    summary: Callable[[Any], Any] = checksum,
) -> Any:
    """Equal for objects that hold equal values. `choose` gives the attributes that count."""
    known: dict[int, tuple[Any, Any]] = {}  # Holds what it has seen, so that no id is reused.
    shared: dict[type, dict[str, Any]] = {}
    depth = 0

    def visit(part: Any) -> Any:
        nonlocal depth
        kind = type(part)
        if kind in ATOMS:
            return (kind.__name__, repr(part)) if kind in (bool, float, complex) else part
        if issubclass(kind, _ARRAYS):
            return summary(np.asarray(part))
        if id(part) not in known:
            known[id(part)] = part, kind.__name__  # All that a cycle sees of it.
            if depth < _DEEPEST:
                depth += 1
                known[id(part)] = part, held_by(part, kind)
                depth -= 1
        return known[id(part)][1]

    def held_by(part: Any, kind: type) -> Any:
        if issubclass(kind, _SPELLED):
            return repr(part)
        if issubclass(kind, _CLOSED):
            return kind.__name__
        attributes = attributes_of(part)
        if kind is types.FunctionType:
            cells = map(cell_contents, part.__closure__ or ())
            attributes |= zip(part.__code__.co_freevars, cells, strict=True)
        if choose is not None:
            if kind not in shared:
                bases = map(vars, kind.__mro__[-2::-1])
                shared[kind] = {name: base[name] for base in bases for name in choose(base)}
            attributes = shared[kind] | {name: attributes[name] for name in choose(attributes)}
        parts = _parts_of(part, visit)
        return kind.__name__, parts, {name: visit(inner) for name, inner in attributes.items()}

    return visit(item)


def _parts_of(item: Any, inner: Callable[[Any], Any]) -> Any:
    kind = type(item)
    if issubclass(kind, dict):
        return [(inner(key), inner(part)) for key, part in list(dict.items(item))]
    if issubclass(kind, _SEQUENCES):
        return list(map(inner, item))
    if issubclass(kind, set | frozenset):
        return sorted(map(repr, map(inner, item)))
    if kind is types.MethodType:
        return inner((item.__func__, item.__self__))
    if kind is functools.partial:
        return inner((item.func, item.args, item.keywords))
    if kind is types.FunctionType:
        return item.__qualname__
    return repr(item) if kind.__module__ in ("datetime", "decimal", "fractions", "array") else None
