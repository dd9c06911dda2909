"""The Python state that code can reach: noting it, finding changes, and undoing them."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import functools
import gc
import io
import mmap
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from anabranch.devices.registry import accelerators
from anabranch.devices.structure import ATOMS, Opaque
from anabranch.engine.frontends.tracing import locations
from anabranch.engine.frontends.tracing.locations import (
    MISSING,
    UNNAMED,
    Attributes,
    Change,
    Elements,
    Global,
    Items,
    Location,
    Name,
    is_users,
)
from anabranch.engine.ir.contents import attributes_of

_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
CLOCKS = {name + unit for name in _TIMERS for unit in ("", "_ns")}
CLOCKS |= {"localtime", "gmtime", "strftime", "ctime", "asctime"}
# With these, code can reach an attribute without naming it.
REACH_ANY_ATTRIBUTE = {"vars", "getattr", "setattr", "attrgetter", "asdict", "astuple", "__dict__"}

# Other threads change these all the time, and no result is read from them, except from a few.
_NOT_ENTERED = {"anabranch", "asyncio", "concurrent", "logging", "threading", "_pytest", "typing"}
_ENTERED = {"Event", "Semaphore", "BoundedSemaphore", "Queue", "LifoQueue", "PriorityQueue"}
_ENTERED |= {"Cursor", "Enumerated", "Zipped"}  # They stand in for iterators of the user's.
# Their extension objects never change, or only in ways that no result shows.
_CONSTANT = {"builtins", "numpy", "datetime", "decimal", "re", "_thread", "_abc", "_asyncio"}
_WRAPPERS = (tuple, frozenset, functools.partial, staticmethod, classmethod, property)
_BUFFERS = (array.array, bytearray, memoryview, mmap.mmap, ctypes.c_int.__mro__[-2])
_CACHED = type(functools.cache(id))
_LONGEST_ENTERED = 10_000  # The items of a longer container are compared, and not looked into.
_LARGEST_COPY = 1 << 26  # Bytes.


class ReachableState:
    """Each location is noted when it is first met, and compared with that later.

    The user's objects are entered only by the attributes that some code has named, so the cost
    does not grow with what else they hold. `is_whole` enters all, and copies arrays of any size.
    """

    def __init__(self, *, is_whole: bool = False) -> None:
        self.locations: list[Location] = []
        self.generators: list[Location] = []
        self.is_partial = False  # Whether something was met in which a change would not show.
        self.unwatched: dict[types.CodeType, Any] = {}  # Found by `add_unwatched`, with globals.
        self._is_whole = self._enters_all = is_whole
        self._reads_functions = False
        self._device_arrays = tuple(backend.array_type for backend in accelerators())
        self._named = {"__class__", "__wrapped__"}
        self._unnamed: dict[str, list[Location]] = collections.defaultdict(list)
        self._seen: dict[Any, Any] = {}  # Holds what it has seen, so that no id is reused.
        # For each object, the names that it was met under, and the ids of what holds it.
        self._holders: dict[int, set[Name | int]] = collections.defaultdict(set)
        self._pending: list[Any] = []

    def add(self, item: Any, name: str = UNNAMED) -> None:
        self._meet([item], [Name(name)])
        self._walk()

    def add_unwatched(self, item: Any) -> None:
        """For code whose frames are not seen. Any function that it can reach is taken to run."""
        self._reads_functions = True
        self.add(item)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """What `code` names: attributes, and globals of its own module and of those it names."""
        if id(code) not in self._seen:
            self._enter_code(code, namespace)
            self._walk()

    def add_generators(self) -> None:
        """Those behind the functions of `random`, `np.random` and `torch`."""
        self.add(np.random.mtrand._rand, ".random")
        self.add(random.random.__self__, "random")  # type: ignore[attr-defined]
        self.add(getattr(sys.modules.get("torch"), "default_generator", None), "torch")

    def has_named(self, name: str) -> bool:
        return name in self._named

    def met(self) -> set[Any]:
        """The ids of all that it has met."""
        return set(self._seen)

    def has_met(self, item: Any) -> bool:
        return id(item) in self._seen

    def _enter_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._seen[id(code)] = code
        names = code.co_names
        self._named.update(names)
        self._enters_all |= not REACH_ANY_ATTRIBUTE.isdisjoint(names)
        for name in list(self._unnamed) if self._enters_all else names:
            for location in self._unnamed.pop(name, ()):
                self._meet([location.before[name]], location.names(name))
        if "environ" in names or "getenv" in names:
            self._meet([os.environ], map(Name, ("environ", ".environ", "getenv", ".getenv")))
        self.is_partial |= "globals" in names
        imported = [sys.modules.get(name) for name in names if is_users(name)]
        namespaces = [namespace, *(vars(m) for m in imported if type(m) is types.ModuleType)]
        for space in namespaces:
            for name in names:
                item = space.get(name)
                if (id(space), name) not in self._seen:
                    self._seen[id(space), name] = space
                    self._note(Global(space, name))
                is_module = type(item) is types.ModuleType and is_users(item.__name__)
                if is_module and not any(vars(item) is known for known in namespaces):
                    namespaces.append(vars(item))

    def _meet(self, items: Iterable[Any], holders: Iterable[Name | int]) -> None:
        for item in items:
            if type(item) not in ATOMS and item is not MISSING:
                self._holders[id(item)].update(holders)
                self._pending.append(item)

    def _is_out_of_reach(self, location: Location, key: Any) -> bool:
        if self._enters_all or type(location) is not Attributes or key in self._named:
            return False
        kind: Any = type(location.owner)
        return _has_only_users_code(kind)

    def _note(self, location: Location) -> None:
        self.locations.append(location)
        inside = [id(location.owner)]
        if type(location) is locations.RngState:
            self.generators.append(location)
        elif isinstance(location, Elements | Items | Attributes):
            before = location.before
            parts = before[None] if type(location) is Elements else before.values()
            if len(parts) > _LONGEST_ENTERED:
                self.is_partial |= not ATOMS.issuperset(map(type, parts))
            elif type(location) in (Elements, Items):
                self._meet(parts, inside)
            else:
                for key, part in before.items():
                    if self._is_out_of_reach(location, key):
                        self._unnamed[key].append(location)
                    elif type(part) not in ATOMS:
                        self._meet([part], location.names(key) or inside)

    def _walk(self) -> None:
        while self._pending:
            item = self._pending.pop()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                for location in self._enter(item):
                    self._note(location)

    def _enter(self, item: Any) -> Iterator[Location]:
        kind, inside = type(item), [id(item)]
        if kind is list:
            yield Elements(item)
        elif issubclass(kind, (np.ndarray, *self._device_arrays)):
            yield from self._enter_array(item)
        elif issubclass(kind, Opaque | types.ModuleType | np.generic):
            return
        elif issubclass(kind, type):
            if is_users(item.__module__) and _package(item) not in _NOT_ENTERED:
                self._meet([*item.__bases__, vars(item).get("__call__")], inside)
                yield Attributes(item)
        elif _package(kind) in _NOT_ENTERED and kind.__name__ not in _ENTERED:
            return
        elif kind is np.random.Generator:
            self._meet([item.bit_generator, item.bit_generator.seed_seq], inside)
        elif _is_generator(kind):
            yield locations.RngState(item)
        elif kind is types.FunctionType:
            yield from self._enter_function(item)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self._meet([item.__self__, getattr(item, "__func__", None)], inside)
        elif issubclass(kind, io.IOBase):
            yield (locations.Position if _is_only_read(item) else locations.NativeState)(item)
        else:
            yield from self._enter_builtin_part(item)
            if kind.__dictoffset__ or hasattr(kind, "__slots__") or kind is threading.local:
                yield Attributes(item)

    def _enter_array(self, item: Any) -> Iterator[Location]:
        if not isinstance(item, np.ndarray):
            if self._is_whole:  # Reading it waits for the device.
                yield locations.Data(item)
            self.is_partial = True
        elif item.dtype == object:
            yield Elements(item)
        elif item.flags.writeable:
            if item.nbytes <= _LARGEST_COPY or (self._is_whole and not isinstance(item, np.memmap)):
                yield locations.Data(item)
            else:
                self.is_partial = True

    def _enter_builtin_part(self, item: Any) -> Iterator[Location]:
        """What it holds other than attributes."""
        kind, inside = type(item), [id(item)]
        is_iterator = locations.has_next(item) and not is_users(kind.__module__)
        if issubclass(kind, dict):
            yield from (Items(item), locations.KeyOrder(item))
        elif issubclass(kind, list | set | collections.deque):
            yield Elements(item)
        elif issubclass(kind, _WRAPPERS) or is_iterator:
            parts = gc.get_referents(item)
            self._meet(parts, inside)
            if not issubclass(kind, tuple | frozenset) and any(map(_is_clock, parts)):
                yield locations.Clock(item)
            elif is_iterator:
                yield locations.Position(item)
        elif issubclass(kind, _BUFFERS):
            try:
                is_small = np.frombuffer(item, np.uint8).size <= _LARGEST_COPY
            except (ValueError, BufferError):  # It is closed, or has gaps.
                is_small = False
            yield from [locations.Data(item)] if is_small else ()
            self.is_partial |= not is_small
        elif kind is weakref.ref:
            self._meet([item()], inside)
        elif kind is contextvars.ContextVar:
            yield locations.Variable(item)
        elif kind is _CACHED:
            self.is_partial = True
        elif not (kind.__dictoffset__ or hasattr(kind, "__slots__") or _package(kind) in _CONSTANT):
            yield locations.NativeState(item)

    def _enter_function(self, function: types.FunctionType) -> Iterator[Location]:
        code = function.__code__
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1],
            (function.__defaults__ or ())[::-1],
            strict=False,
        )
        for name, default in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            self._meet([default], [Name(f"={name}")])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                yield locations.Cell(cell, name)
        yield Attributes(function)
        # All of a library would be reached, and little of it runs.
        is_own = is_users(function.__globals__.get("__name__")) and not is_installed(code)
        codes = [code] if self._reads_functions and is_own else []
        for each in codes:
            codes += (part for part in each.co_consts if type(part) is types.CodeType)
            self.unwatched[each] = function.__globals__
            self._enter_code(each, function.__globals__)

    def _names_of(self, item: Any) -> set[Name]:
        holders: list[Name | int] = [id(item)]
        known = set(holders)
        for holder in holders:
            if isinstance(holder, int):
                holders += self._holders[holder] - known
                known |= self._holders[holder]
        return {holder for holder in holders if isinstance(holder, Name)} or {Name(UNNAMED)}

    def changes(self, among: Iterable[Location] | None = None) -> list[Change]:
        """What is out of the code's reach is left out: another thread has changed that."""
        found = []
        for location in self.locations if among is None else among:
            for key, old, new in location.differences():
                if not self._is_out_of_reach(location, key):
                    names = location.names(key) or self._names_of(location.owner)
                    is_item = type(location) is Items and type(key) is str
                    is_item = is_item and names == self._holders[id(location.owner)]
                    found.append(Change(location, key, old, new, names, key if is_item else None))
        return found

    def copy(self) -> ReachableState:
        """The same locations and all that they hold by now, noted afresh."""
        new = ReachableState()
        new._holders, new._named, new._enters_all = self._holders, self._named, self._enters_all
        for location in self.locations:
            if isinstance(location, Global):
                new._seen[id(location.owner)] = location.owner
                new._note(type(location)(location.owner, location.name))
            else:
                new._pending.append(location.owner)
        new._walk()
        return new

    def replace(self, change: Callable[[Any], Any]) -> None:
        """Apply `change` to all that has been stored since, and to the parts of that."""

        def deeply(item: Any) -> Any:
            if not issubclass(type(item), tuple):
                return change(item)
            parts = list(map(deeply, item))
            if all(map(operator.is_, parts, item)):
                return item
            rebuilt = tuple.__new__(type(item), parts)
            for name, part in attributes_of(item).items():
                object.__setattr__(rebuilt, name, part)
            return rebuilt

        holders = (p for p in self.locations if isinstance(p, Items | Attributes | Elements))
        found = self.changes(holders)
        stored = ReachableState()
        stored._seen, stored._enters_all = dict(self._seen), True
        stored._meet([each.new for each in found if type(each.location) is not Elements], [])
        stored._meet([x for each in found if type(each.location) is Elements for x in each.new], [])
        stored._walk()
        for location in [*{each.location: None for each in found}, *stored.locations]:
            if isinstance(location, Items | Attributes | Elements):
                for key, old in location.read().items():
                    new = list(map(deeply, old)) if isinstance(location, Elements) else deeply(old)
                    if (new_key := deeply(key)) is not key:
                        location.write(key, MISSING)
                    if new_key is not key or not location.is_same(old, new):
                        location.write(new_key, new)


def is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _has_only_users_code(kind: type) -> bool:
    """The standard library's methods are not watched, so what they name is not known."""
    inert = ("builtins", "types", "abc", "typing")
    return all(is_users(base.__module__) or base.__module__ in inert for base in kind.__mro__)


def _is_clock(item: Any) -> bool:
    is_builtin = type(item) is types.BuiltinFunctionType
    return is_builtin and item.__self__ is time and item.__name__ in CLOCKS


def _is_only_read(file: io.IOBase) -> bool:
    """A log is written at its end. What is in memory is writable even if it is only read."""
    if file.closed:
        return False
    if isinstance(file, io.StringIO | io.BytesIO):
        return file.tell() != len(file.getvalue())
    return not file.writable()


def _is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpys = np.random.BitGenerator | np.random.RandomState | np.random.SeedSequence
    return issubclass(kind, numpys) or (kind.__module__, kind.__name__) == ("torch._C", "Generator")
