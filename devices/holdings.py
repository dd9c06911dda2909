"""Groups of device arrays that their readers share, so that n readers of n arrays cost n."""

from __future__ import annotations

import copy
import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from anabranch.devices.backend import Array, ArrayGroup, BackendStream, Event
from anabranch.devices.device import Device, backend_of, device_of
from anabranch.devices.lifetime import lend, root_of
from anabranch.devices.stream import current_backend_stream, stream_for_arrays

LARGE = 32
_STREAMS_REMEMBERED, _CONTAINERS_REMEMBERED = 128, 16


class HeldArrays(ArrayGroup):
    """Arrays that stay alive for as long as it does."""

    __slots__ = ("__weakref__", "_arrays", "_passed", "devices")

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._passed: dict[BackendStream, Event] = {}
        self._arrays = dict(zip(map(id, arrays), arrays, strict=True))
        self.devices = devices_of(arrays)

    def alive(self) -> list[Array]:
        return list(self._arrays.values())

    def identities(self) -> Iterable[Hashable]:
        return self._arrays

    def lend(self, to_any_user_stream: bool) -> None:
        for array in self._arrays.values():
            if device := device_of(array):
                stream = current_backend_stream(device)
                lend(array, device, stream, to_any_user_stream=to_any_user_stream)

    def note_hold(self, event: Event) -> None:
        self._passed[event.source] = event

    def __del__(self) -> None:
        for stream, event in getattr(self, "_passed", {}).items():
            backend_of(stream.device).released(self._arrays.values(), event)


class WeakArrays(ArrayGroup):
    """Arrays that are referred to weakly: the producer may replace what its container holds.

    A reader holds a few. Many are lent once to each stream, which serves all its later readers.
    """

    __slots__ = ("_held", "_lent", "_references", "devices")

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._references: list[weakref.ref[Array]] = []
        self._held: weakref.ref[HeldArrays] | None = None
        # How many have been lent to each stream, from the first on.
        self._lent: dict[tuple[weakref.ref[BackendStream], bool], int] = {}
        self.devices = devices_of(arrays)
        self._add(arrays)

    def _add(self, arrays: Sequence[Array]) -> None:
        roots = {id(root): root for root in map(root_of, arrays)}
        self._references += list(map(weakref.ref, roots.values()))

    def alive(self) -> list[Array]:
        return [array for ref in self._references if (array := ref()) is not None]

    def identities(self) -> Iterable[Hashable]:
        return [(id(self._references), len(self._references))]

    def for_reader(self) -> ArrayGroup:
        if len(self._references) >= LARGE:
            return self
        if self._held is None or (held := self._held()) is None:
            held = HeldArrays(self.alive())
            self._held = weakref.ref(held)
        return held

    def borrow(self) -> None:
        for device in self.devices:
            self._lend_to(current_backend_stream(device), False)

    def lend(self, to_any_user_stream: bool) -> None:
        for device in self.devices:
            self._lend_to(stream_for_arrays(device), to_any_user_stream)

    def _lend_to(self, stream: BackendStream, to_any_user_stream: bool) -> None:
        key, count = (weakref.ref(stream), to_any_user_stream), len(self._references)
        for reference in self._references[self._lent.get(key, 0) : count]:
            if device_of(array := reference()) is stream.device:
                lend(array, stream.device, stream, to_any_user_stream=to_any_user_stream)
        if len(self._lent) > _STREAMS_REMEMBERED:
            self._lent.clear()
        self._lent[key] = count


class _Contents:
    """The arrays that a large container has been seen to hold."""

    def __init__(self) -> None:
        self.arrays = WeakArrays([])
        self.homes: dict[int, Device | None] = {}  # By identity, of those that are still alive.
        self.watches: list[weakref.ref[Array]] = []
        # Where its items lay, how many arrays were alive then, and the group that stood for them.
        self.last: tuple[bytes, int, WeakArrays] | None = None

    def add(self, arrays: Sequence[Array]) -> None:
        self.arrays._add(arrays)  # First, since another reader takes `homes` to mean that.
        self.homes.update(zip(map(id, arrays), map(device_of, arrays), strict=True))
        self.watches += [weakref.ref(a, partial(self.homes.pop, id(a))) for a in arrays]


_contents: OrderedDict[int, _Contents] = OrderedDict()


def _addresses_in(items: tuple[object, ...]) -> bytes:
    """The tuple's own pointers. Comparing these is quicker by far than any loop over its items."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def share_again(container: object, items: Iterable[object]) -> ArrayGroup | None:
    """The arrays of a large container, if its `items` are those that it had when last shared."""
    if (contents := _contents.get(id(container))) and (last := contents.last):
        addresses, alive, group = last
        # An array that has died may have left its address to another.
        if _addresses_in(tuple(items)) == addresses and len(contents.homes) == alive:
            return group
    return None


def share(
    container: object, arrays: Sequence[Array], items: tuple[object, ...] | None
) -> ArrayGroup:
    """`items` is all that it holds, for `share_again`, if that is just these arrays and None."""
    by_identity = dict(zip(map(id, arrays), arrays, strict=True))
    contents = _contents.pop(id(container), None) or _Contents()
    new = by_identity.keys() - contents.homes.keys()
    if len(contents.watches) + len(new) >= 2 * len(by_identity):  # Half have left the container.
        contents, new = _Contents(), set(by_identity)
    contents.add([by_identity[identity] for identity in new])
    group = copy.copy(contents.arrays)
    group.devices = tuple(filter(None, dict.fromkeys(map(contents.homes.get, by_identity))))
    for device in group.devices:
        backend_of(device)  # It counts as in use from now on.
    contents.last = (_addresses_in(items), len(contents.homes), group) if items else None
    _contents[id(container)] = contents
    if len(_contents) > _CONTAINERS_REMEMBERED:
        _contents.popitem(last=False)
    return group


def devices_of(arrays: Iterable[Array]) -> tuple[Device, ...]:
    devices = tuple(dict.fromkeys(filter(None, map(device_of, arrays))))
    for device in devices:
        backend_of(device)  # It counts as in use from now on.
    return devices
