"""Groups of device arrays that their readers share, so that n readers of n arrays cost n."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence

from anabranch.devices.backend import Array, Event, Lane
from anabranch.devices.device import Device, backend_of, device_of
from anabranch.devices.lifetime import lend, root_of
from anabranch.devices.stream import current_lane, lane_for_arrays

_LANES_REMEMBERED = 32


class Held:
    """Arrays that stay alive for as long as it does."""

    __slots__ = ("__weakref__", "_passed", "arrays", "devices")

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self._passed: dict[Lane, Event] = {}
        self.arrays = dict(zip(map(id, arrays), arrays, strict=True))
        self.devices = devices_of(arrays)

    def held(self) -> Held:
        return self

    def lend(self, to_any_user_stream: bool) -> None:
        for array in list(self.arrays.values()):
            if device := device_of(array):
                lend(array, device, current_lane(device), to_any_user_stream=to_any_user_stream)

    def note_hold(self, event: Event) -> None:
        """Hear that it is held until `event`, on a stream that is not the pool's."""
        self._passed[event._source] = event

    def __del__(self) -> None:
        for lane, event in getattr(self, "_passed", {}).items():
            backend_of(lane.device).released(self.arrays.values(), event)


class _Store(Held):
    """All that the readers of one large container have found in it."""

    __slots__ = ()


class _Share(Held):
    """It holds a whole store, but stands only for the devices of what its own reader found."""

    __slots__ = ("_store",)

    def __init__(self, store: _Store, devices: tuple[Device, ...]) -> None:
        self._store, self.arrays, self.devices = store, store.arrays, devices

    def note_hold(self, event: Event) -> None:
        self._store.note_hold(event)


_stores: weakref.WeakValueDictionary[int, _Store] = weakref.WeakValueDictionary()


# What each of the latest containers held. It outlives the store, which goes whenever no reader
# is under way, and spares the next reader from asking every array for its device.
_contents: deque[tuple[int, list[weakref.ref[Array]], tuple[Device, ...]]] = deque(maxlen=8)


def share_again(container: object, items: Collection[object]) -> Held | None:
    """The arrays of a large container, if its `items` are those that it had when last shared."""
    for key, references, devices in list(_contents):
        if key == id(container) and len(references) == len(items):
            arrays = list(items)
            if all(map(operator.is_, map(operator.call, references), arrays)):
                return _share(container, arrays, devices)
    return None


def share(container: object, arrays: Sequence[Array]) -> Held:
    devices = devices_of(arrays)
    _contents.appendleft((id(container), list(map(weakref.ref, arrays)), devices))
    return _share(container, arrays, devices)


def _share(container: object, arrays: Sequence[Array], devices: tuple[Device, ...]) -> Held:
    store = _stores.get(id(container))
    if store is None or len(store.arrays) > 2 * len(arrays):  # Most have left the container.
        store = _stores[id(container)] = _Store()
    store.arrays.update(zip(map(id, arrays), arrays, strict=True))
    return _Share(store, devices)


class Noted:
    """Arrays that are referred to weakly: the producer may replace what its container holds."""

    __slots__ = ("_held", "_lent_to", "_references", "devices")

    def __init__(self, arrays: Sequence[Array]) -> None:
        roots = {id(root): root for root in map(root_of, arrays)}
        self._references = list(map(weakref.ref, roots.values()))
        self._held: weakref.ref[Held] | None = None
        self._lent_to: list[tuple[weakref.ref[Lane], bool]] = []
        self.devices = devices_of(arrays)

    def held(self) -> Held:
        """Those that are still alive."""
        if self._held is None or (held := self._held()) is None:
            held = Held([array for ref in self._references if (array := ref()) is not None])
            self._held = weakref.ref(held)
        return held

    def lend(self, to_any_user_stream: bool) -> None:
        """Keep them from reuse under this thread's current streams."""
        loans = [(weakref.ref(lane_for_arrays(d)), to_any_user_stream) for d in self.devices]
        if not all(loan in self._lent_to for loan in loans):
            self.held().lend(to_any_user_stream)
            self._lent_to = [*self._lent_to[-_LANES_REMEMBERED:], *loans]


def devices_of(arrays: Iterable[Array]) -> tuple[Device, ...]:
    devices = tuple(dict.fromkeys(filter(None, map(device_of, arrays))))
    for device in devices:
        backend_of(device)  # It counts as in use from now on.
    return devices
