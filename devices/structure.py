"""Finding and replacing the arrays inside a value."""

import copy
import dataclasses
import gc
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.devices.backend import Array


class Opaque:
    """Objects that the search for arrays does not enter, such as futures, streams and programs."""

    __slots__ = ()


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_NOT_ENTERED = (
    Opaque,
    type,
    np.generic,
    np.ndarray,
    BaseException,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
)


def find_arrays(value: object, array_types: tuple[type[Any], ...]) -> list[Array]:
    """Every array of these types that `value` holds, through containers and attributes."""
    if isinstance(value, array_types):
        return [value]
    found = []
    seen: dict[int, object] = {}  # Holds what it has seen, so that no id is reused meanwhile.
    pending = [value]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(kind, array_types):
            found.append(item)
        elif not issubclass(kind, _NOT_ENTERED):
            # The collector's view covers slots too, runs none of the object's own code, and is
            # a snapshot, so another thread may change the container meanwhile.
            pending += gc.get_referents(item)
    return found


def captured_by(code: object) -> list[object]:
    """A function or a coroutine, with what its variables refer to now, whatever they do later."""
    parts = [getattr(code, "__closure__", None) or (), gc.get_referents(code)]
    held = [item for part in parts for item in part]
    cells = [item for item in held if isinstance(item, types.CellType)]
    return [code, *held, *gc.get_referents(*cells)]


def map_leaves(value: Any, change: Callable[[Any], Any], *, in_dataclasses: bool = True) -> Any:
    """Apply `change` to what lists, tuples, dicts and dataclasses hold, plain scalars aside.

    A container in which nothing changes is returned itself, so that writes to it still count.
    """
    return _map(value, change, in_dataclasses, set())


def _map(
    value: Any, change: Callable[[Any], Any], in_dataclasses: bool, enclosing: set[int]
) -> Any:
    if type(value) in ATOMS:
        return value
    keys: Any
    if isinstance(value, list | tuple):
        keys, items = (), value
    elif isinstance(value, dict):
        keys, items = list(value), list(value.values())
    elif in_dataclasses and dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        items = [getattr(value, key) for key in keys]
    else:
        return change(value)
    if id(value) in enclosing or ATOMS.issuperset(map(type, items)):
        return value
    enclosing.add(id(value))
    changed = [_map(item, change, in_dataclasses, enclosing) for item in items]
    enclosing.remove(id(value))
    if all(new is old for new, old in zip(changed, items, strict=True)):
        return value
    if isinstance(value, tuple):
        return value._make(changed) if hasattr(value, "_make") else tuple(changed)
    if isinstance(value, list):
        return changed
    rebuilt = copy.copy(value)
    for key, item in zip(keys, changed, strict=True):
        if isinstance(rebuilt, dict):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # The dataclass may be frozen.
    return rebuilt
