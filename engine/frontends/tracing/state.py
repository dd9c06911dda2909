"""The Python state that code can reach: noting it, finding changes, and undoing them."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from anabranch.devices.structure import ATOMS, Opaque
from anabranch.engine.ir.contents import attributes_of, cell_contents, checksum, contents

MISSING: Any = object()
# The name of state that code may know by any name, such as an argument of a partial.
UNNAMED = "?"

_OURS = ("anabranch", "numpy")
# Other threads change these all the time, and no result is read from them.
_NOT_ENTERED = frozenset(
    {"anabranch", "asyncio", "concurrent", "logging", "threading", "weakref", "_pytest", "typing"}
)
_LONGEST_ENTERED = 10_000  # The items of a longer container are compared, and not looked into.
_LARGEST_COPY = 1 << 26  # Bytes. Of a larger array only a sample is compared.


@functools.cache
def is_users(module: Any) -> bool:
    package = str(module).partition(".")[0]
    is_made = package.startswith("namedtuple_")
    return not (is_made or package in _OURS or package in sys.stdlib_module_names)


class Place:
    """Something that can change. `read` gives its parts by key, and `write` sets one of them."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def is_same(self, one: Any, other: Any) -> bool:
        return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)

    def names(self, key: Any) -> set[str]:
        """How code spells this part: `name` or `.name`. Empty if it goes by its holder's name."""
        return set()


class Attributes(Place):
    def read(self) -> dict[Any, Any]:
        if issubclass(type(self.owner), type):
            return {k: v for k, v in vars(self.owner).items() if not k.startswith("__")}
        return attributes_of(self.owner)

    def write(self, key: Any, value: Any) -> None:
        base: Any = type if issubclass(type(self.owner), type) else object
        if value is MISSING:
            base.__delattr__(self.owner, key)
        else:
            base.__setattr__(self.owner, key, value)

    def names(self, key: Any) -> set[str]:
        kind = type(self.owner)
        # Other objects of the standard library, such as queues, are read through their methods.
        is_plain = issubclass(kind, type | types.SimpleNamespace | types.FunctionType)
        is_read_by_name = is_plain or kind.__module__ in ("unittest.mock", "argparse")
        return {f".{key}"} if is_read_by_name or is_users(kind.__module__) else set()


class Items(Place):
    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.owner))

    def write(self, key: Any, value: Any) -> None:
        is_ordered = isinstance(self.owner, collections.OrderedDict)
        base: Any = collections.OrderedDict if is_ordered else dict
        if value is MISSING:
            base.__delitem__(self.owner, key)
        else:
            base.__setitem__(self.owner, key, value)


class Global(Items):
    def __init__(self, owner: dict[str, Any], name: str) -> None:
        self.name = name
        super().__init__(owner)

    def read(self) -> dict[Any, Any]:
        return {self.name: self.owner.get(self.name, MISSING)}

    def names(self, key: Any) -> set[str]:
        return {key, f".{key}"}


class Cell(Global):
    def read(self) -> dict[Any, Any]:
        return {self.name: (cell_contents(self.owner) or [MISSING])[0]}

    def write(self, key: Any, value: Any) -> None:
        cell: Any = self.owner
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    def names(self, key: Any) -> set[str]:
        return {key}


class Elements(Place):
    def read(self) -> dict[Any, Any]:
        return {None: list(self.owner)}

    def write(self, key: Any, value: Any) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(value)

    def is_same(self, one: Any, other: Any) -> bool:
        return _are_identical(one, other)


class Data(Place):
    def read(self) -> dict[Any, Any]:
        array = np.asarray(self.owner)
        if array.nbytes > _LARGEST_COPY:
            return {None: array.flat[:: array.size // 65521 + 1]}
        return {None: array.copy()}

    def write(self, key: Any, value: Any) -> None:
        if value.shape == self.owner.shape:
            np.asarray(self.owner)[...] = value

    def is_same(self, one: Any, other: Any) -> bool:
        return bool(checksum(one) == checksum(other))


class Draws(Place):
    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if isinstance(owner, random.Random):
            return {None: owner.getstate()}
        if isinstance(owner, np.random.SeedSequence):
            return {None: owner.n_children_spawned}
        if isinstance(owner, np.random.RandomState):
            return {None: owner.get_state(legacy=False)}
        return {None: owner.state if hasattr(owner, "state") else owner.get_state().numpy()}

    def write(self, key: Any, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, random.Random):
            owner.setstate(value)
        elif isinstance(owner, np.random.BitGenerator):
            owner.state = value
        elif isinstance(owner, np.random.RandomState):
            owner.set_state(value)
        elif not isinstance(owner, np.random.SeedSequence):
            owner.set_state(sys.modules["torch"].from_numpy(value))

    def is_same(self, one: Any, other: Any) -> bool:
        return bool(one == other if type(one) is tuple else contents(one) == contents(other))


class Position(Place):
    """How far an iterator or a file has been read. That cannot be put back."""

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if isinstance(owner, io.IOBase):
            try:
                return {
                    None: owner.tell() if owner.seekable() and not _is_appended_to(owner) else 0
                }
            except (OSError, ValueError):  # It is closed, or is being read by lines.
                return {None: -1}
        if type(owner) is itertools.cycle:  # It does not show its position.
            return {None: object()}
        frame = getattr(owner, "gi_frame", None)
        shown = repr(owner) if type(owner) is itertools.count else operator.length_hint(owner)
        numbers = [part for part in gc.get_referents(owner) if type(part) in ATOMS]
        return {None: (shown, frame and frame.f_lasti, repr(numbers))}

    def write(self, key: Any, value: Any) -> None:
        pass

    def is_same(self, one: Any, other: Any) -> bool:
        return bool(one == other)


@dataclass(eq=False)
class Change:
    place: Place
    key: Any
    old: Any
    new: Any
    names: set[str]
    item: str | None  # Its key, where `names` are those of the dict itself.

    def now(self) -> Any:
        return self.place.read().get(self.key, MISSING)

    def undo(self) -> None:
        with contextlib.suppress(KeyError, AttributeError):  # It is gone already.
            self.place.write(self.key, self.old)

    def __str__(self) -> str:
        name = min(self.names, key=lambda name: (name == UNNAMED, name[0] == ".", len(name), name))
        return "an object's state" if name == UNNAMED else f"`{name.lstrip('.=')}`"


class State:
    """Each place is noted when it is first met, and compared with that later."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self._seen: dict[Any, Any] = {}  # Holds what it has seen, so that no id is reused.
        # For each object, the names that it was met under, and the ids of what holds it.
        self._holders: dict[int, set[str | int]] = collections.defaultdict(set)
        self._pending: list[Any] = []

    def add(self, item: Any, name: str = UNNAMED) -> None:
        self._meet([item], [name])
        self._walk()

    def has_met(self, item: Any) -> bool:
        return id(item) in self._seen

    def add_generators(self) -> None:
        """Those behind the functions of `random`, `np.random` and `torch`."""
        self.add(np.random.mtrand._rand, ".random")
        self.add(random.random.__self__, "random")  # type: ignore[attr-defined]
        self.add(getattr(sys.modules.get("torch"), "default_generator", None), "torch")

    def add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """What `code` names in its own module, and in the modules that it names."""
        if code in self._seen:
            return
        self._seen[code] = code
        imported = [sys.modules.get(name) for name in code.co_names if is_users(name)]
        namespaces = [namespace, *(vars(m) for m in imported if type(m) is types.ModuleType)]
        for space in namespaces:
            for name in code.co_names:
                item = space.get(name)
                if (id(space), name) not in self._seen:
                    self._seen[id(space), name] = space
                    self._note(Global(space, name))
                is_module = type(item) is types.ModuleType and is_users(item.__name__)
                if is_module and not any(vars(item) is known for known in namespaces):
                    namespaces.append(vars(item))
        self._walk()

    def _meet(self, items: Iterable[Any], holders: Iterable[str | int]) -> None:
        for item in items:
            if type(item) not in ATOMS and item is not MISSING:
                self._holders[id(item)].update(holders)
                self._pending.append(item)

    def _note(self, place: Place) -> None:
        self.places.append(place)
        for key, part in place.before.items() if len(place.before) <= _LONGEST_ENTERED else ():
            if isinstance(place, Elements):
                self._meet(part if len(part) <= _LONGEST_ENTERED else (), [id(place.owner)])
            elif isinstance(place, Items | Attributes) and type(part) not in ATOMS:
                self._meet([part], place.names(key) or [id(place.owner)])

    def _walk(self) -> None:
        while self._pending:
            item = self._pending.pop()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                for place in self._enter(item):
                    self._note(place)

    def _enter(self, item: Any) -> Iterator[Place]:
        kind, inside = type(item), [id(item)]
        if issubclass(kind, Opaque | types.ModuleType | np.generic):
            return
        if issubclass(kind, type):
            if is_users(item.__module__) and item.__module__.partition(".")[0] not in _NOT_ENTERED:
                self._meet(item.__bases__, inside)
                self._meet([vars(item).get("__call__")], inside)
                yield Attributes(item)
            return
        if kind.__module__.partition(".")[0] in _NOT_ENTERED:
            return
        if issubclass(kind, np.ndarray):
            if item.flags.writeable:
                yield Data(item)
        elif kind is np.random.Generator:
            self._meet([item.bit_generator, item.bit_generator.seed_seq], inside)
        elif _is_generator(kind):
            yield Draws(item)
        elif kind is types.FunctionType:
            yield from self._enter_function(item)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self._meet([item.__self__, getattr(item, "__func__", None)], inside)
        elif issubclass(kind, io.IOBase):
            yield Position(item)
        else:
            if issubclass(kind, dict):
                yield Items(item)
            elif issubclass(kind, list | set | collections.deque | bytearray):
                yield Elements(item)
            elif issubclass(kind, tuple | frozenset | functools.partial | staticmethod | property):
                self._meet(gc.get_referents(item), inside)
            elif hasattr(kind, "__next__") and not is_users(kind.__module__):
                self._meet(gc.get_referents(item), inside)
                yield Position(item)
            if kind.__dictoffset__ or hasattr(kind, "__slots__"):
                self._meet([kind], inside)
                yield Attributes(item)

    def _enter_function(self, function: types.FunctionType) -> Iterator[Place]:
        code = function.__code__
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1],
            (function.__defaults__ or ())[::-1],
            strict=False,
        )
        for name, default in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            self._meet([default], [f"={name}"])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                yield Cell(cell, name)  # type: ignore[arg-type]
        yield Attributes(function)

    def _names_of(self, item: Any) -> set[str]:
        holders: list[str | int] = [id(item)]
        for holder in holders:
            if isinstance(holder, int):
                holders += self._holders[holder].difference(holders)
        return {holder for holder in holders if isinstance(holder, str)} or {UNNAMED}

    def changes(self, places: Iterable[Place] | None = None) -> list[Change]:
        found = []
        for place in self.places if places is None else places:
            before, now = place.before, place.read()
            if _are_identical(before, now) and _are_identical(before.values(), now.values()):
                continue
            for key in {**before, **now}:
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if not place.is_same(old, new):
                    names = place.names(key) or self._names_of(place.owner)
                    is_item = type(place) is Items and type(key) is str
                    is_item = is_item and names == self._holders[id(place.owner)]
                    found.append(Change(place, key, old, new, names, key if is_item else None))
        return found

    def copy(self) -> State:
        """The same places and all that they hold by now, noted afresh."""
        twin = State()
        twin._holders = self._holders
        for place in self.places:
            if isinstance(place, Global):
                twin._seen[id(place.owner)] = place.owner
                twin._note(type(place)(place.owner, place.name))
            else:
                twin._pending.append(place.owner)
        twin._walk()
        return twin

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

        stored = State()
        stored._seen = dict(self._seen)
        holders = (p for p in self.places if isinstance(p, Items | Attributes | Elements))
        found = self.changes(holders)
        changed = {each.place: None for each in found}
        stored._meet([each.new for each in found], [])
        stored._walk()
        for place in [*changed, *stored.places]:
            if isinstance(place, Items | Attributes | Elements):
                for key, old in place.read().items():
                    new = list(map(deeply, old)) if isinstance(place, Elements) else deeply(old)
                    if (new_key := deeply(key)) is not key:
                        place.write(key, MISSING)
                    if new_key is not key or not place.is_same(old, new):
                        place.write(new_key, new)


def _are_identical(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_appended_to(file: io.IOBase) -> bool:
    """A log is written at its end. What is in memory is writable even if it is only read."""
    if isinstance(file, io.StringIO | io.BytesIO):
        return file.tell() == len(file.getvalue())
    return file.writable()


def _is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpys = np.random.BitGenerator | np.random.RandomState | np.random.SeedSequence
    return issubclass(kind, numpys) or (kind.__module__, kind.__name__) == ("torch._C", "Generator")
