"""Which memory a run's inputs let it read and write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from weakref import ref

import numpy as np

from anabranch.devices.foreign import is_foreign, memory_of
from anabranch.devices.registry import accelerators
from anabranch.devices.structure import ATOMS, Leaves, find_arrays
from anabranch.engine.ordering.regions import Layout
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED

# The keys and attributes that lead to the written part of a value. None if it is only read.
Written: TypeAlias = Sequence[Any] | None
# What keeps some memory allocated, its layout if that is not the owner's, and if it is written.
Use: TypeAlias = tuple[Callable[[], Any], Layout | None, bool]


class Uses:
    """It refers to arrays weakly, so that they can be freed early."""

    __slots__ = ("found", "futures", "unsearched")

    def __init__(self) -> None:
        self.found: list[Use] = []
        self.futures: dict[Future[Any], list[Written]] = {}
        self.unsearched: list[object] = []  # Objects that are read. A search can be long.

    def add_reads(self, values: Sequence[Any]) -> None:
        for value in values:
            if type(value) is np.ndarray and value.base is None:  # As `add` would, less two calls.
                self.found.append((ref(value), None, False))
            else:
                self.add(value, None)

    def add(self, value: Any, path: Written) -> None:
        if type(value) is np.ndarray and not path:
            self._add_array(value, path is not None)
            return
        whole, writes = value, path is not None
        while path and not isinstance(value, Future):
            value, path = _part_of(value, path[0]), path[1:]
        if type(value) in ATOMS:
            return
        types = _array_types()
        leaves = Leaves(value, object)
        objects = list(leaves.mutable)
        for leaf in leaves.found:
            if isinstance(leaf, types):
                self._add_array(leaf, writes)
            elif isinstance(leaf, Future):
                self.futures.setdefault(leaf, []).append(path)
            elif not isinstance(leaf, np.generic) and not self._add_view_of(leaf, writes):
                objects.append(id(leaf))
                if writes:
                    self.search(leaf, True)
                else:
                    self.unsearched.append(leaf)
        # A list, a dict or an object is memory too. A reader may know only the one around it.
        if objects and whole is not value:
            objects.append(id(whole))
        self.found += [(_always, Layout(None, identity), writes) for identity in objects]

    def add_arrival(self, future: Future[Any]) -> None:
        for path in list(self.futures.get(future, ())) if future.settle_state == SUCCEEDED else ():
            self.add(future.settled_value, path)

    def search(self, value: object, writes: bool) -> None:
        for array in find_arrays(value, _array_types()):
            self._add_array(array, writes)

    def _add_array(self, array: Any, writes: bool) -> None:
        base = array.base
        if base is not None and isinstance(base, (np.ndarray, type(array))):
            self.found.append((ref(base), Layout.of(array), writes))
        else:
            self.found.append((ref(array), None, writes))

    def _add_view_of(self, value: Any, writes: bool) -> bool:
        """For another library's tensor, or a buffer."""
        try:
            array = memory_of(value) if is_foreign(value) else np.asarray(memoryview(value))
        except Exception:  # It is neither, or else the check of the inputs reports it.
            return False
        self.found.append((lambda: array, None, writes))
        return True


def _array_types() -> tuple[type[Any], ...]:
    return (np.ndarray, *(backend.array_type for backend in accelerators()))


def _part_of(value: Any, step: Any) -> Any:
    """If there is no such part, the check of the inputs says so."""
    try:
        is_attribute = type(step) is tuple and not isinstance(value, dict)
        return getattr(value, step[0]) if is_attribute else value[step]
    except Exception:
        return None


def _always() -> bool:
    return True
