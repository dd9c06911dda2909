"""Finding the device arrays that a value holds, or that a function can read."""

from __future__ import annotations

import gc
import math
import sys
import types
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from anabranch.devices.backend import ArrayGroup
from anabranch.devices.device import Device
from anabranch.devices.fence import Fence
from anabranch.devices.foreign import prepare_for_tensors
from anabranch.devices.holdings import LARGE, HeldArrays, devices_of, share, share_again
from anabranch.devices.registry import accelerators
from anabranch.devices.structure import ATOMS, NOT_ENTERED, Opaque

_CONTAINERS = (list, tuple, set, deque, dict)
# Through these the whole process can be reached, and they hold no data of the user's.
_INFRASTRUCTURE = {"logging", "threading", "asyncio", "_asyncio", "uvloop", "trio", "concurrent"}
# Objects with these are read by code that names none of their attributes.
_HOOKS = ("__getattr__", "__getitem__", "__iter__", "__dataclass_fields__", "__matmul__")
LIBRARIES = (sys.prefix, sys.base_prefix, "<frozen")


def arrays_of(value: object) -> Fence:
    """The device arrays in `value`, through containers and attributes.

    It has the work of other libraries' streams. That of ours is for `origin_here` to tell.
    """
    prepare_for_tensors(value)
    groups = Reach([value], math.inf, in_code=False).groups
    return Fence([event for group in groups for event in group.library_work()], arrays=groups)


class Reach:
    """The device arrays among the `limit` objects that are nearest to `roots`.

    With `in_code`, a function leads to its closure, its defaults, its `self`, and the globals and
    methods that it names. `named` then has the devices that are reached by names which the code
    uses. It is unlikely to touch the others, as when `self` merely has weights too.
    """

    def __init__(self, roots: Iterable[object], limit: float, *, in_code: bool = True) -> None:
        self.groups: list[ArrayGroup] = []
        self.named: set[Device] = set()
        backends = accelerators()
        self._types = tuple([backend.array_type for backend in backends])
        self._limit, self._in_code = limit, in_code
        self._loose: list[object] = []
        self._pending = deque(roots if self._types else ())
        self._seen: dict[int, object] = {}  # Holds what it has seen, so that no id is reused.
        self._names = {"__call__"}
        self._unnamed: dict[str, list[object]] = {}
        self._classes: set[type] = set()
        self._module: object = None
        self._search()
        for backend in backends:
            if foreign := backend.foreign_among(self._seen.values()):
                self.groups.append(foreign)
        if self._loose or self.groups:
            self.named = {*devices_of(self._loose), *(d for g in self.groups for d in g.devices)}
        if self._unnamed:
            self._pending += [item for items in self._unnamed.values() for item in items]
            self._in_code = False
            self._search()
        if self._loose:
            self.groups.append(HeldArrays(self._loose))

    def _search(self) -> None:
        pending, seen = self._pending, self._seen
        while pending and self._limit > 0:
            item = pending.popleft()
            kind: Any = type(item)
            if kind in ATOMS or id(item) in seen:
                continue
            seen[id(item)] = item
            self._limit -= 1
            if issubclass(kind, self._types):
                self._loose.append(item)
            elif kind is types.FunctionType and self._in_code:
                self._enter_function(item)
            elif kind is types.MethodType and self._in_code:
                pending += (item.__self__, item.__func__)  # type: ignore[attr-defined]
            elif _is_entered(kind):
                if self._in_code and _has_own_attributes(kind):
                    self._enter_object(item)
                else:
                    self._enter_container(item)

    def _enter_function(self, function: Any) -> None:
        closure, code = function.__closure__, function.__code__
        if closure or function.__defaults__ or function.__kwdefaults__:
            self._pending += (*(closure or ()), function.__defaults__, function.__kwdefaults__)
        if (function.__module__ or "").startswith("anabranch."):
            return
        self._module = self._module or function.__module__
        if function.__module__ != self._module and code.co_filename.startswith(LIBRARIES):
            return
        names = _names_in(code)
        self._pending += map(function.__globals__.get, names)
        if self._classes:
            new = names - self._names
            self._pending += [item for name in new for item in self._unnamed.pop(name, ())]
            self._pending += [_method(kind, name) for kind in self._classes for name in new]
        self._names |= names

    def _enter_object(self, item: Any) -> None:
        if (kind := type(item)) not in self._classes:
            self._classes.add(kind)
            self._pending += [_method(kind, name) for name in self._names]
        for name, part in list(object.__getattribute__(item, "__dict__").items()):
            if name in self._names or name == "__wrapped__":
                self._pending.append(part)
            elif type(part) not in ATOMS:
                self._unnamed.setdefault(name, []).append(part)

    def _enter_container(self, item: Any) -> None:
        snapshot = None
        if type(item) in _CONTAINERS and len(item) >= LARGE:
            items = item.values() if type(item) is dict else item
            try:
                if group := share_again(item, items):
                    self.groups.append(group)
                    return
                first = next(iter(items), None)
                if len(item) > self._limit and not isinstance(first, self._types):
                    return  # It is past the limit, and reading it would be slow.
                snapshot = tuple(items)
            except RuntimeError:  # Another thread has just changed it.
                pass
        # The collector's view covers slots too, runs none of the object's own code, and is a
        # snapshot, so another thread may change the container meanwhile.
        parts = gc.get_referents(item)
        if len(parts) >= LARGE:
            kinds = set(map(type, parts)) - ATOMS
            if kinds and kinds.issubset(self._types):
                # With other items, an array could later take the address of one of those.
                if snapshot and set(map(type, snapshot)) - {types.NoneType} == kinds:
                    parts = list(snapshot)
                else:
                    snapshot = None
                self.groups.append(share(item, [p for p in parts if type(p) in kinds], snapshot))
                return
            if all(issubclass(k, Opaque) and not issubclass(k, self._types) for k in kinds):
                return
        self._pending += parts


@lru_cache(maxsize=1024)
def _is_entered(kind: type) -> bool:
    is_infrastructure = str(kind.__module__).partition(".")[0] in _INFRASTRUCTURE
    return not issubclass(kind, NOT_ENTERED) and (not is_infrastructure or "Queue" in kind.__name__)


@lru_cache(maxsize=1024)
def _has_own_attributes(kind: type) -> bool:
    """Whether all that its objects hold is in their `__dict__`, and is read only by name."""
    bases = [vars(base) for base in kind.__mro__[:-1]]
    is_plain = not any(base.get("__slots__") or "__new__" in base for base in bases)
    has_hooks = any(name in base for base in bases for name in _HOOKS)
    return bool(kind.__dictoffset__) and is_plain and not has_hooks


def _method(kind: type, name: str) -> object:
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    # A task, a static method or a property stands for its function.
    function = getattr(found, "__wrapped__", None) or getattr(found, "fget", found)
    return function if type(function) is types.FunctionType else None


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return frozenset(code.co_names).union(*inner)
