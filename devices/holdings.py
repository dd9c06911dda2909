"""The device arrays that a value holds or a function can read, in groups that readers share.

Sharing keeps n readers of n arrays from holding n squared references.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from anabranch.devices.backend import Array, Lane
from anabranch.devices.device import Device, accelerators, backend_of, device_of
from anabranch.devices.lifetime import lend, root_of
from anabranch.devices.stream import current_lane
from anabranch.devices.structure import ATOMS, NOT_ENTERED, Opaque

_LARGE = 32
# Through these the whole process can be reached, and they hold no data of the user's.
_PLUMBING = {"logging", "threading", "asyncio", "_asyncio", "uvloop", "trio", "concurrent"}


class Held:
    """Arrays that stay alive for as long as it does."""

    __slots__ = ("__weakref__", "arrays", "devices")

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self.arrays: dict[int, Array] = {}
        self.devices: tuple[Device, ...] = ()
        self.add(arrays)

    def add(self, arrays: Sequence[Array]) -> None:
        new = dict(zip(map(id, arrays), arrays, strict=True))
        if fresh := [new[key] for key in new.keys() - self.arrays.keys()]:
            self.devices = _devices_of(fresh if self.arrays else arrays, self.devices)
            self.arrays |= new

    def held(self) -> Held:
        return self

    def lend(self, to_any_user_stream: bool) -> None:
        for array in list(self.arrays.values()):
            if device := device_of(array):
                lend(array, device, current_lane(device), to_any_user_stream=to_any_user_stream)


class Noted:
    """Arrays that are referred to weakly: the producer may replace what its container holds."""

    __slots__ = ("_held", "_lent_to", "_references", "devices")

    def __init__(self, arrays: Sequence[Array]) -> None:
        roots = {id(root): root for root in map(root_of, arrays)}
        self._references = list(map(weakref.ref, roots.values()))
        self._held: weakref.ref[Held] | None = None
        self._lent_to: list[tuple[weakref.ref[Lane], bool]] = []
        self.devices = _devices_of(arrays, ())

    def held(self) -> Held:
        """Those that are still alive."""
        if self._held is None or (held := self._held()) is None:
            held = Held([array for ref in self._references if (array := ref()) is not None])
            self._held = weakref.ref(held)
        return held

    def lend(self, to_any_user_stream: bool) -> None:
        """Keep them from reuse under this thread's current streams."""
        loans = [(weakref.ref(current_lane(d)), to_any_user_stream) for d in self.devices]
        if not all(loan in self._lent_to for loan in loans):
            self.held().lend(to_any_user_stream)
            self._lent_to = [*self._lent_to[-_LARGE:], *loans]


def _devices_of(arrays: Iterable[Array], known: tuple[Device, ...]) -> tuple[Device, ...]:
    devices = tuple(dict.fromkeys([*known, *filter(None, map(device_of, arrays))]))
    for device in devices:
        backend_of(device)  # It counts as in use from now on.
    return devices


# For each large container, by its identity, what its readers are holding of it.
_shared: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()


def held_by(values: Iterable[object], limit: float, *, in_code: bool) -> list[Held]:
    """The device arrays among the `limit` objects that are nearest to `values`.

    With `in_code`, a function leads to its closure, its defaults, its `self`, and the globals that
    it names, for as long as the search stays in the first function's module.
    """
    array_types = tuple([backend.array_type for backend in accelerators()])
    groups: list[Held] = []
    loose, pending = [], deque(values if array_types else ())
    seen: dict[int, object] = {}  # Holds what it has seen, so that no id is reused meanwhile.
    module = None
    while pending and limit > 0:
        item = pending.popleft()
        kind: Any = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)], limit = item, limit - 1
        if issubclass(kind, array_types):
            loose.append(item)
        elif in_code and isinstance(item, types.MethodType):
            pending += (item.__self__, item.__func__)
        elif in_code and isinstance(item, types.FunctionType):
            pending += (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__)
            if not (item.__module__ or "").startswith("anabranch."):
                module = item.__globals__ if module is None else module
                if item.__globals__ is module:
                    pending += map(module.get, _names_in(item.__code__))
        elif _is_entered(kind) and not _is_long_and_other(item, limit, array_types):
            # The collector's view covers slots too, runs none of the object's own code, and is
            # a snapshot, so another thread may change the container meanwhile.
            parts = gc.get_referents(item)
            if len(parts) >= _LARGE:
                kinds = set(map(type, parts)) - ATOMS
                if kinds and kinds.issubset(array_types):
                    groups.append(_share(item, [p for p in parts if type(p) in kinds]))
                    continue
                if all(issubclass(k, Opaque) and not issubclass(k, array_types) for k in kinds):
                    continue
            pending += parts
    return [Held(loose), *groups] if loose else groups


def _share(container: object, arrays: list[Array]) -> Held:
    held = _shared.get(id(container))
    if held is None or len(held.arrays) > 2 * len(arrays):  # Most have left the container.
        held = _shared[id(container)] = Held()
    held.add(arrays)
    return held


def _is_long_and_other(item: Any, limit: float, array_types: tuple[type[Any], ...]) -> bool:
    """Whether it is past the limit, and its first item is no array. Reading it would be slow."""
    if type(item) not in (list, tuple, set, deque, dict) or len(item) <= limit:
        return False
    try:
        return not isinstance(
            next(iter(item.values() if type(item) is dict else item)), array_types
        )
    except (RuntimeError, StopIteration):  # Another thread has just changed it.
        return False


@lru_cache(maxsize=1024)
def _is_entered(kind: type) -> bool:
    is_plumbing = str(kind.__module__).partition(".")[0] in _PLUMBING
    return not issubclass(kind, NOT_ENTERED) and (not is_plumbing or "Queue" in kind.__name__)


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return (*code.co_names, *(name for names in inner for name in names))
