"""Finding and replacing the arrays inside a value."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import types
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from anabranch.devices.backend import Array


class Opaque:
    """Objects that the search for arrays does not enter, such as futures, streams and programs."""

    __slots__ = ()


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

NOT_ENTERED = (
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


def find_arrays(
    value: object, array_types: tuple[type[Any], ...], seen: dict[int, object] | None = None
) -> list[Array]:
    """Every array of these types that `value` holds, through containers and attributes.

    `seen` gets the objects that were met. It holds them, so that no id is reused meanwhile.
    """
    if isinstance(value, array_types):
        return [value]
    found = []
    seen = {} if seen is None else seen
    pending = [value]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(kind, array_types):
            found.append(item)
        elif not issubclass(kind, NOT_ENTERED):
            # The collector's view covers slots too, runs none of the object's own code, and is
            # a snapshot, so another thread may change the container meanwhile.
            pending += gc.get_referents(item)
    return found


def map_leaves(value: Any, change: Callable[[Any], Any], *, in_dataclasses: bool = True) -> Any:
    """Apply `change` to what lists, tuples, dicts and dataclasses hold, plain scalars aside.

    A container in which nothing changes is returned itself, so that writes to it still count.
    """
    leaves = Leaves(value, object, in_dataclasses=in_dataclasses)
    return leaves.replaced([change(leaf) for leaf in leaves.found])


class _Container:
    """What one container held when it was read, and where it was met."""

    __slots__ = ("holders", "items", "keys", "original")

    def __init__(self, original: Any, keys: list[Any], items: list[Any]) -> None:
        self.original = original
        self.keys = keys
        self.items = items
        self.holders: list[tuple[_Container, int]] = []


class Leaves:
    """The objects of one `kind` that nested containers hold, in order, and a way to replace them.

    Each container is read once, in one step. So sharing and cycles cost nothing extra, and what
    other threads do to it meanwhile or afterwards changes nothing.
    """

    __slots__ = ("_places", "_top", "found", "mutable")

    def __init__(self, value: Any, kind: type, *, in_dataclasses: bool = False) -> None:
        self.found: list[Any] = []
        self._places: list[tuple[_Container, int]] = []
        self._top = _Container([value], [], [value])
        seen: dict[int, _Container] = {}
        unfinished = [(self._top, enumerate(self._top.items))]
        while unfinished:
            holder, items = unfinished[-1]
            for position, item in items:
                if type(item) in ATOMS:
                    continue
                if (container := seen.get(id(item))) is not None:
                    container.holders.append((holder, position))
                elif (container := _read(item, in_dataclasses)) is not None:
                    seen[id(item)] = container
                    container.holders.append((holder, position))
                    if not ATOMS.issuperset(map(type, container.items)):
                        unfinished.append((container, enumerate(container.items)))
                        break
                elif isinstance(item, kind):
                    self.found.append(item)
                    self._places.append((holder, position))
            else:
                unfinished.pop()
        # The identities of the containers that could be changed.
        self.mutable = [key for key, part in seen.items() if not isinstance(part.original, tuple)]

    def replaced(self, replacements: Iterable[Any]) -> Any:
        """The value with these in place of `found`. Only containers that lead to one are new."""
        changed: dict[_Container, list[Any]] = {}
        for (holder, position), old, new in zip(
            self._places, self.found, replacements, strict=True
        ):
            if new is not old:
                (changed.get(holder) or changed.setdefault(holder, [*holder.items]))[position] = new
        if not changed:
            return self._top.items[0]
        containers = list(changed)
        unmade_parts = dict.fromkeys(containers, 0)
        for container in containers:
            for holder, _ in container.holders:
                if holder not in changed:
                    changed[holder], unmade_parts[holder] = [*holder.items], 0
                    containers.append(holder)
                unmade_parts[holder] += 1
        # A tuple needs its parts to exist. All else is filled last, which is how a cycle closes.
        ready = [c for c in containers if not (isinstance(c.original, tuple) and unmade_parts[c])]
        made = []
        for container in ready:
            made.append(new := _make(container, changed[container]))
            for holder, position in container.holders:
                changed[holder][position] = new
                unmade_parts[holder] -= 1
                if not unmade_parts[holder] and isinstance(holder.original, tuple):
                    ready.append(holder)
        for container, new in zip(ready, made, strict=True):
            _fill(new, container.keys, changed[container])
        return changed[self._top][0]


def _read(value: Any, in_dataclasses: bool) -> _Container | None:
    if isinstance(value, list | tuple):
        return _Container(value, [], list(value))
    if isinstance(value, dict):
        while True:
            # In one step, with none of its own code. A change just before that is noticed.
            with contextlib.suppress(RuntimeError):
                parts = list(chain(iter(dict.keys(value)), iter(dict.values(value))))
                return _Container(value, parts[: len(parts) // 2], parts[len(parts) // 2 :])
    if in_dataclasses and dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _Container(value, names, [getattr(value, name) for name in names])
    return None


def _make(container: _Container, items: list[Any]) -> Any:
    original = container.original
    if isinstance(original, tuple):
        return getattr(original, "_make", tuple)(items)
    if isinstance(original, list):
        return items
    return {} if type(original) is dict else copy.copy(original)


def _fill(made: Any, keys: list[Any], items: list[Any]) -> None:
    if isinstance(made, dict):
        for added in made.keys() - keys:  # Since it was read.
            del made[added]
        for key, item in zip(keys, items, strict=True):
            made[key] = item
    elif keys:
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(made, key, item)  # The dataclass may be frozen.
