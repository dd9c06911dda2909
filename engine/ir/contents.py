"""What an object holds, as plain data that can be compared with what it holds later."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import types
import zlib
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from anabranch.devices.structure import ATOMS, Opaque

_DEEPEST = 40  # A long linked list must not overflow the stack.


def attributes_of(item: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. None of its own code runs."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(item, "__dict__")
    for kind in type(item).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(item)
    return found


def cell_contents(cell: types.CellType) -> list[Any]:
    """Its value, unless it is empty."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def checksum(array: Any) -> Any:
    plain = np.asarray(array)
    data = plain.tobytes() if plain.dtype.hasobject else plain.ravel().view(np.uint8).data
    return plain.dtype, plain.shape, zlib.crc32(data)


def contents(item: Any, names: Container[str] | None = None) -> Any:
    """Equal for objects that hold equal values. Of attributes, only `names` count, if given."""
    known: dict[int, tuple[Any, Any]] = {}  # Holds what it has seen, so that no id is reused.

    def visit(part: Any, depth: int) -> Any:
        if type(part) in ATOMS:
            return part if type(part) in (str, bytes, int) else (type(part).__name__, repr(part))
        if id(part) not in known:
            known[id(part)] = part, type(part).__name__  # All that a cycle sees of it.
            if depth < _DEEPEST:
                known[id(part)] = part, _held(part, names, lambda inner: visit(inner, depth + 1))
        return known[id(part)][1]

    return visit(item, 0)


def _held(item: Any, names: Container[str] | None, inner: Callable[[Any], Any]) -> Any:
    kind = type(item)
    if issubclass(kind, np.ndarray | np.generic):
        return checksum(item)
    if issubclass(kind, enum.Enum | np.dtype | range | slice | type | np.ufunc):
        return repr(item)
    if issubclass(kind, Opaque | types.ModuleType):
        return kind.__name__
    parts: Any = None
    attributes = attributes_of(item)
    if issubclass(kind, dict):
        parts = [(inner(key), inner(part)) for key, part in list(dict.items(item))]
    elif issubclass(kind, list | tuple | collections.deque | bytearray):
        parts = list(map(inner, item))
    elif issubclass(kind, set | frozenset):
        parts = sorted(map(repr, map(inner, item)))
    elif kind is types.MethodType:
        parts = inner((item.__func__, item.__self__))
    elif kind is functools.partial:
        parts = inner((item.func, item.args, item.keywords))
    elif kind is types.FunctionType:
        parts = item.__qualname__
        cells = map(cell_contents, item.__closure__ or ())
        attributes |= zip(item.__code__.co_freevars, cells, strict=True)
    elif kind.__module__ in ("datetime", "decimal", "fractions", "array"):
        parts = repr(item)
    if names is not None:
        shared = {k: v for base in kind.__mro__[-2::-1] for k, v in vars(base).items()}
        attributes = {name: part for name, part in (shared | attributes).items() if name in names}
    return kind.__name__, parts, {name: inner(part) for name, part in attributes.items()}
