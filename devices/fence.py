"""What a consumer must wait for before it touches a value."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from anabranch.devices.backend import Array, Event, OnFired
from anabranch.devices.checks import Check, outstanding
from anabranch.devices.device import Device, accelerators, device_of
from anabranch.devices.lifetime import lend, root_of
from anabranch.devices.stream import current_device, current_lane, wait_for
from anabranch.devices.structure import ATOMS, find_arrays


def latest(events: Iterable[Event]) -> tuple[Event, ...]:
    """The last of `events` on each stream, which implies the others."""
    last: dict[object, Event] = {}
    for event in events:
        rival = last.get(event._source)
        if rival is None or rival._order < event._order:
            last[event._source] = event
    return tuple(last.values())


def combined(hand_offs: Iterable[Event]) -> tuple[Event, ...]:
    """One hand-off for all, or a fence that is passed on for ever would keep one per thread."""
    whole: Event | None = None
    for hand_off in hand_offs:
        whole = whole._combine(hand_off) if whole else hand_off
    return (whole,) if whole else ()


class Fence:
    """The device work behind a value. Immutable, so futures share it.

    `hand_offs` tell the simulator what the producing threads had waited for.
    """

    __slots__ = ("arrays", "checks", "device", "events", "hand_offs", "landings")

    def __init__(
        self,
        events: Sequence[Event] = (),
        hand_offs: Sequence[Event] = (),
        arrays: Sequence[weakref.ref[Array]] = (),
        device: Device | None = None,
        checks: Sequence[Check] = (),
    ) -> None:
        self.events = events
        self.hand_offs = hand_offs
        self.arrays = arrays  # Weak: the producer may replace what its container holds.
        self.device = device
        self.checks = checks
        self.landings: list[Any] = []  # The futures layer caches its wait for the events here.

    def devices(self) -> list[Device]:
        return list(dict.fromkeys(event._source.device for event in self.events))

    def live_arrays(self) -> list[Array]:
        return [array for reference in self.arrays if (array := reference()) is not None]

    def without_arrays(self) -> Fence:
        """The order alone, which says nothing of a value or of the device to work on."""
        return Fence(self.events, self.hand_offs, (), None, self.checks)

    def accept_hand_offs(self) -> None:
        for hand_off in self.hand_offs:
            hand_off._acknowledge()

    def order_current_streams(self) -> None:
        """Make this thread's current streams wait, and keep the memory safe for their reads."""
        self.accept_hand_offs()
        for event in self.events:
            wait_for(current_lane(event._source.device), event)
        self._lend(to_any_user_stream=False)

    def accept_finished(self) -> None:
        """After the events have fired: make the value safe on whichever stream reads it."""
        self.accept_hand_offs()
        for event in self.events:
            event._acknowledge()
        self._lend(to_any_user_stream=True)

    def _lend(self, to_any_user_stream: bool) -> None:
        for array in self.live_arrays():
            if device := device_of(array):
                lend(array, device, current_lane(device), to_any_user_stream=to_any_user_stream)

    def notify(self, callback: OnFired) -> None:
        """Call back once, after the last event or at the first fault. It must not block."""
        if not self.events:
            callback(None)
            return
        # Popping is atomic, so exactly one thread sees each list run out.
        remaining = list(range(len(self.events)))
        once = [callback]
        checks = self.checks

        def fired(error: BaseException | None) -> None:
            if error is None:
                if remaining.pop():
                    return
                error = next((check.error for check in checks if check.failed), None)
            try:
                tell = once.pop()
            except IndexError:
                return
            tell(error)

        for event in self.events:
            event._notify(fired)


class FinishedWork:
    """Device work that is known to have finished, for whoever starts on the strength of that.

    A real device needs no telling. The simulator would see no order, and report a race.
    """

    def __init__(self) -> None:
        self._parts: dict[Fence, None] = {}

    def add(self, work: Fence) -> None:
        fired = filter(None, [event._as_hand_off() for event in work.events])
        if hand_offs := [*fired, *work.hand_offs]:
            earlier = list(self._parts)
            hand_offs += [hand_off for part in earlier for hand_off in part.hand_offs]
            self._parts[Fence((), combined(hand_offs))] = None  # First, so that none is missed.
            for part in earlier:
                self._parts.pop(part, None)

    def fence(self) -> Fence | None:
        return join(list(self._parts)) if self._parts else None


def join(fences: Iterable[Fence | None]) -> Fence | None:
    """One fence for all of `fences`. The first that names a device gives it."""
    parts = list(dict.fromkeys(fence for fence in fences if fence is not None))
    if len(parts) < 2:
        return parts[0] if parts else None
    return Fence(
        latest(event for part in parts for event in part.events),
        combined(hand_off for part in parts for hand_off in part.hand_offs),
        list({id(array): array for part in parts for array in part.arrays}.values()),
        next((part.device for part in parts if part.device), None),
        outstanding(check for part in parts for check in part.checks),
    )


def device_arrays(value: object) -> list[Array]:
    """The accelerators' arrays that `value` holds."""
    if type(value) in ATOMS or not (backends := accelerators()):
        return []
    return find_arrays(value, tuple(backend.array_type for backend in backends))


def capture(arrays: Iterable[Array], after: Fence | None = None) -> Fence | None:
    """The fence of `arrays`, as produced by this thread's current streams.

    `after` is what has been recorded already: the devices that it covers get no second event.
    """
    hand_offs = [event for backend in accelerators() if (event := backend.hand_off())]
    roots: dict[int, weakref.ref[Array]] = {}
    devices: dict[Device, None] = {}
    for array in arrays:
        if device := device_of(array):
            devices[device] = None
            roots[id(root_of(array))] = weakref.ref(root_of(array))
    if after is None:
        if not devices:
            return Fence((), hand_offs) if hand_offs else None
        after = _NOTHING
    covered = after.devices()
    events = [*after.events, *(current_lane(d).record() for d in devices if d not in covered)]
    selected: Device | None = after.device or current_device()
    if selected and selected.kind == "cpu":
        selected = next(iter(devices or covered), None)
    waits = combined([*after.hand_offs, *hand_offs])
    return Fence(events, waits, list(roots.values()), selected, after.checks)


_NOTHING = Fence()
