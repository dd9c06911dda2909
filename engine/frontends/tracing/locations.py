"""The kinds of Python state: how each is read, compared and put back."""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import functools
import gc
import io
import itertools
import operator
import queue
import random
import sys
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import current_stream, device_of, to_device, to_host
from anabranch.devices.structure import ATOMS
from anabranch.engine.frontends.tracing.bytecode import instructions
from anabranch.engine.ir.contents import attributes_of, cell_contents, dict_of, have_same_bytes

MISSING: Any = object()
# The name of state that code may know by any name, such as an argument of a partial.
UNNAMED = "?"
UNKNOWN_POSITION = -1  # The position of a file that is closed, or is being read by lines.
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


@functools.cache
def is_users(module: Any) -> bool:
    package = str(module).partition(".")[0]
    is_ours = package in ("anabranch", "numpy")
    return not (is_ours or package.startswith("namedtuple_") or package in sys.stdlib_module_names)


def has_next(item: Any) -> bool:
    """`hasattr` would run the class's code, which for a `MagicMock` makes another mock."""
    return any(callable(vars(kind).get("__next__")) for kind in type(item).__mro__)


class Name(NamedTuple):
    """How code spells some state: `name`, `.name` for an attribute or `=name` for a parameter."""

    text: str
    owner: int | None = None  # For an attribute of one instance, the id of that.


class Location:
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

    def differences(self) -> list[tuple[Any, Any, Any]]:
        """Each key whose part has changed, with the old part and the new one."""
        before, now = self.before, self.read()
        if _are_identical(before, now) and _are_identical(before.values(), now.values()):
            return []
        parts = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now)
        return [(key, old, new) for key, old, new in parts if not self.is_same(old, new)]

    def names(self, key: Any) -> set[Name]:
        """Empty if this part goes by its holder's name."""
        return set()


class Attributes(Location):
    def read(self) -> dict[Any, Any]:
        if issubclass(type(self.owner), type):
            return {k: v for k, v in vars(self.owner).items() if not k.startswith("__")}
        return attributes_of(self.owner) | {"__class__": type(self.owner)}

    def write(self, key: Any, value: Any) -> None:
        base: Any = type if issubclass(type(self.owner), type) else object
        own = dict_of(self.owner) if base is object else {}
        if key in own and value is MISSING:
            del own[key]
        elif key in own:
            own[key] = value
        elif value is MISSING:
            base.__delattr__(self.owner, key)
        else:
            base.__setattr__(self.owner, key, value)

    def names(self, key: Any) -> set[Name]:
        kind = type(self.owner)
        if issubclass(kind, type):
            return {Name(f".{key}")}
        # Other objects of the standard library, such as queues, are read through their methods.
        is_plain = kind.__module__ in ("types", "builtins", "_thread", "unittest.mock", "argparse")
        return {Name(f".{key}", id(self.owner))} if is_plain or is_users(kind.__module__) else set()


class Items(Location):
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
    def __init__(self, owner: Any, name: str) -> None:
        self.name = name
        super().__init__(owner)

    def read(self) -> dict[Any, Any]:
        return {self.name: self.owner.get(self.name, MISSING)}

    def names(self, key: Any) -> set[Name]:
        return {Name(key), Name(f".{key}")}


class Cell(Global):
    def read(self) -> dict[Any, Any]:
        return {self.name: (cell_contents(self.owner) or [MISSING])[0]}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value

    def names(self, key: Any) -> set[Name]:
        return {Name(key)}


class Variable(Items):
    """A `ContextVar`. Once it is set, only the token of that call can unset it."""

    def read(self) -> dict[Any, Any]:
        try:
            return {None: self.owner.get()}
        except LookupError:
            return {}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self.owner.set(value)


class Elements(Location):
    def read(self) -> dict[Any, Any]:
        is_array = isinstance(self.owner, np.ndarray)
        return {None: list(self.owner.flat if is_array else self.owner)}

    def write(self, key: Any, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, np.ndarray):
            for position, part in enumerate(value):
                owner[np.unravel_index(position, owner.shape)] = part
        else:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)

    def is_same(self, one: Any, other: Any) -> bool:
        return _are_identical(one, other)


class KeyOrder(Location):
    """That of a dict's keys, as long as they are the same keys."""

    def read(self) -> dict[Any, Any]:
        is_ordered = isinstance(self.owner, collections.OrderedDict)
        return {None: list((collections.OrderedDict if is_ordered else dict).keys(self.owner))}

    def write(self, key: Any, value: Any) -> None:
        for moved in value:
            self.owner[moved] = self.owner.pop(moved)

    def is_same(self, one: Any, other: Any) -> bool:
        return _are_identical(one, other) or set(map(id, one)) != set(map(id, other))


class Data(Location):
    """The numbers in an array on any device, or in a buffer such as those of `ctypes`."""

    def _view(self) -> Any:
        owner = self.owner
        if isinstance(owner, np.ndarray):  # Not by `to_host`, which waits for a CPU stream.
            return np.asarray(owner)
        return to_host(owner) if device_of(owner) else np.frombuffer(owner, np.uint8)

    def read(self) -> dict[Any, Any]:
        return {None: self._view().copy()}

    def write(self, key: Any, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, array.array | bytearray):  # Its length may have changed.
            data = value.tobytes()
            owner[:] = array.array(owner.typecode, data) if type(owner) is array.array else data
        elif device := device_of(owner):
            with current_stream(device) as stream:
                owner[...] = to_device(value, device)
            stream.synchronize()
        elif value.shape == (view := self._view()).shape and view.flags.writeable:
            view[...] = value

    def differences(self) -> list[tuple[Any, Any, Any]]:
        try:
            old, now = self.before[None], self._view()
        except ValueError:  # The buffer has been released.
            return []
        return [] if have_same_bytes(old, now) else [(None, old, now.copy())]


class RngState(Location):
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
        if type(one) is dict:
            return all(self.is_same(part, other.get(key)) for key, part in one.items())
        return have_same_bytes(one, other) if type(one) is np.ndarray else bool(one == other)


class NativeState(Location):
    """What an extension object or a file keeps. A change shows, but cannot be put back."""

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if isinstance(owner, io.IOBase):
            try:
                return {None: owner.tell() if owner.seekable() else 0}
            except (OSError, ValueError):
                return {None: UNKNOWN_POSITION}
        if type(owner) is queue.SimpleQueue:
            return {None: owner.qsize()}
        if type(owner) is types.GeneratorType:
            numbers = [part for part in gc.get_referents(owner) if type(part) in ATOMS]
            return {None: (owner.gi_frame and owner.gi_frame.f_lasti, repr(numbers))}
        if hasattr(type(owner), "hexdigest"):  # A hash keeps its state behind a pointer.
            with contextlib.suppress(TypeError):
                return {None: owner.hexdigest()}
        # Its own fields, after the header with the reference count.
        header = object.__basicsize__
        return {None: ctypes.string_at(id(owner) + header, type(owner).__basicsize__ - header)}

    def write(self, key: Any, value: Any) -> None:
        pass

    def is_same(self, one: Any, other: Any) -> bool:
        return bool(one == other)


class Position(NativeState):
    """How far an iterator, or a file that is only read, has got."""


def sources_of(iterator: Any) -> list[Any]:
    """The iterators that it takes its items from."""
    parts = (x for p in gc.get_referents(iterator) for x in (p if type(p) is tuple else [p]))
    return [part for part in parts if has_next(part)]


def is_endless(iterator: Any) -> bool:
    kind = type(iterator)
    if kind is types.GeneratorType:
        if not any(item.opname in _RETURNS for item in instructions(iterator.gi_code)):
            return True
    elif kind not in (map, zip, filter, enumerate, itertools.accumulate):
        return kind in (itertools.count, itertools.cycle)
    sources = sources_of(iterator)
    return bool(sources) and all(map(is_endless, sources))


class Clock(Position):
    """A clock that a partial or an iterator calls. No frame shows such a call."""

    def read(self) -> dict[Any, Any]:
        return {None: object()}


@dataclass(eq=False)
class Change:
    location: Location
    key: Any
    old: Any
    new: Any
    names: set[Name]
    item: str | None  # Its key, where `names` are those of the dict itself.

    def now(self) -> Any:
        return self.location.read().get(self.key, MISSING)

    def put(self, value: Any) -> None:
        with contextlib.suppress(KeyError, AttributeError):  # It is gone already.
            self.location.write(self.key, value)

    def undo(self) -> None:
        self.put(self.old)

    @property
    def is_draw(self) -> bool:
        return type(self.location) is RngState

    @property
    def is_unnamed(self) -> bool:
        return Name(UNNAMED) in self.names

    @property
    def takes_items(self) -> bool:
        kind = type(self.location)
        if kind is Elements:
            return len(self.new) < len(self.old)
        if type(self.location.owner) is queue.SimpleQueue:
            return bool(self.new < self.old)
        return kind is Position or (kind is Items and self.new is MISSING)

    @property
    def fills_a_cache(self) -> bool:
        """As opposed to setting a flag or a count."""
        if not isinstance(self.location, Attributes | Items) or type(self.new) is bool:
            return False
        if type(self.key) is str and type(self.new) in (int, str):
            return False
        return self.old is MISSING or self.old is None

    def __str__(self) -> str:
        texts = (name.text for name in self.names)
        name = min(texts, key=lambda name: (name == UNNAMED, name[0] == ".", len(name), name))
        return "an object's state" if name == UNNAMED else f"`{name.lstrip('.=')}`"


def _are_identical(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
