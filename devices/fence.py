"""What a consumer must wait for before it touches a value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anabranch.devices import faults
from anabranch.devices.backend import Array, ArrayGroup, BackendStream, Event, OnFired
from anabranch.devices.checks import Check, outstanding
from anabranch.devices.device import CPU, Device, backend_of
from anabranch.devices.holdings import HeldArrays, WeakArrays
from anabranch.devices.registry import accelerators
from anabranch.devices.stream import (
    current_backend_stream,
    current_device,
    stream_for_arrays,
    wait_for,
)
from anabranch.devices.structure import ATOMS, find_arrays

_FEW, _FEW_CHECKS = 24, 4


def latest(events: Iterable[Event]) -> tuple[Event, ...]:
    """The last of `events` on each stream, which implies the others."""
    last: dict[object, Event] = {}
    for event in events:
        rival = last.get(event.source)
        if rival is None or rival._order < event._order:
            last[event.source] = event
    return tuple(last.values())


def _events_of(checks: Iterable[Check]) -> tuple[Event, ...]:
    return latest(event for check in checks for event in check.events)


def combined(hand_offs: Iterable[Event]) -> tuple[Event, ...]:
    """One hand-off for all, or a fence that is passed on for ever would keep one per thread."""
    whole: Event | None = None
    for hand_off in hand_offs:
        whole = whole._combine(hand_off) if whole else hand_off
    return (whole,) if whole else ()


class Fence:
    """The device work behind a value. Immutable, so futures share it.

    Args:
        hand_offs: Tell the simulator what the producing threads had waited for.
        device: Where code that takes the value runs, unless its arrays say otherwise.
        scope: Devices whose memory the work has touched, perhaps from another device's stream.
        recorded: Devices whose events stand for all that the producer has queued there. By
            default, all that it has events of.
    """

    __slots__ = (
        "arrays",
        "checks",
        "completions",
        "device",
        "events",
        "hand_offs",
        "recorded",
        "scope",
    )

    def __init__(
        self,
        events: Sequence[Event] = (),
        hand_offs: Sequence[Event] = (),
        *,
        arrays: Sequence[ArrayGroup] = (),
        device: Device | None = None,
        checks: Sequence[Check] = (),
        scope: frozenset[Device] = frozenset(),
        recorded: Sequence[Device] | None = None,
    ) -> None:
        self.events = events
        self.hand_offs = hand_offs
        self.arrays = arrays
        self.device = device
        self.checks = checks
        self.scope = scope
        self.recorded = recorded
        self.completions: list[Any] = []  # The futures layer caches its wait for the events here.

    def but(self, **changes: Any) -> Fence:
        names = ("events", "hand_offs", "arrays", "device", "checks", "scope", "recorded")
        return Fence(**{name: getattr(self, name) for name in names} | changes)

    def with_scope(self, devices: Iterable[Device]) -> Fence:
        scope = self.scope.union(devices)
        return self if len(scope) == len(self.scope) else self.but(scope=scope)

    def without_arrays(self) -> Fence:
        """The order and its checks, which say nothing of a value or of the device to work on."""
        scope = self.scope.union(self.homes()) if self.arrays else self.scope
        return Fence(self.events, self.hand_offs, checks=self.checks, scope=scope)

    def order_only(self, later: Sequence[Event] = ()) -> Fence:
        """For whoever must come after this work and `later`, but is not to blame for its errors."""
        scope = self.scope.union(self.homes())
        return Fence(latest([*self.events, *later]), self.hand_offs, scope=scope)

    def devices(self) -> list[Device]:
        return list(dict.fromkeys(event.source.device for event in self.events))

    def homes(self) -> list[Device]:
        """The devices that its arrays lie on."""
        return list(dict.fromkeys(device for group in self.arrays for device in group.devices))

    def live_arrays(self) -> list[Array]:
        return [array for group in self.arrays for array in group.alive()]

    def on_host(self) -> Fence | None:
        """Its work on CPU streams, if that is unfinished. Only the host can wait for it."""
        events = [e for e in self.events if e.source.device is CPU and not e.fired]
        return Fence(events) if events else None

    def verdict(self) -> Fence | None:
        """What must pass before its checks are known to have, unless that is known already."""
        checks = outstanding(self.checks) if self.checks else ()
        return Fence(_events_of(checks), checks=checks) if checks else None

    def has_passed(self) -> bool:
        return all(event.has_passed() for event in self.events)

    def raise_if_faulted(self) -> None:
        for event in self.events:
            event.poll()

    def accept_hand_offs(self) -> None:
        for hand_off in self.hand_offs:
            hand_off.acknowledge()

    def order(self, stream: BackendStream) -> None:
        """Make `stream` wait for all the work that may touch its device's memory."""
        device = stream.device
        is_touched = device in self.scope or device in self.homes()
        for event in self.events:
            source = event.source.device
            if source is device or (is_touched and source.kind == device.kind):
                wait_for(stream, event)

    def order_current_streams(self) -> None:
        """Make this thread's current streams wait, and keep the memory safe for their reads."""
        self.accept_hand_offs()
        for device in self.scope.union(self.devices(), self.homes()):
            if device is not CPU and device not in faults.failed:
                self.order(stream_for_arrays(device))
                # Its inputs may be theirs.
                for stream in backend_of(device).library_streams(device):
                    self.order(stream)
        for group in self.arrays:
            for stream in group.library_streams():
                self.order(stream)
            group.lend(to_any_user_stream=False)

    def accept_finished(self) -> None:
        """After the events have fired: make the value safe on whichever stream reads it."""
        self.accept_hand_offs()
        for event in self.events:
            event.acknowledge()
        for group in self.arrays:
            group.lend(to_any_user_stream=True)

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
                error = next(filter(None, [check.verdict() for check in checks]), None)
            try:
                tell = once.pop()
            except IndexError:
                return
            tell(error)

        for event in self.events:
            event.notify(fired)


class FinishedWork:
    """Device work that is known to have finished, for whoever starts on the strength of that.

    A real device needs no telling. The simulator would see no order, and report a race.
    """

    def __init__(self) -> None:
        self._parts: dict[Fence, None] = {}

    def add(self, work: Fence) -> None:
        # A failed device's events never fired, and whoever followed them would wait for ever.
        events = [event for event in work.events if event.source.device not in faults.failed]
        fired = filter(None, [event._as_hand_off() for event in events])
        if hand_offs := [*fired, *work.hand_offs]:
            earlier = list(self._parts)
            hand_offs += [hand_off for part in earlier for hand_off in part.hand_offs]
            self._parts[Fence((), combined(hand_offs))] = None  # First, so that none is missed.
            for part in earlier:
                self._parts.pop(part, None)

    def fence(self) -> Fence | None:
        return merge_fences(list(self._parts)) if self._parts else None


def merge_fences(fences: Iterable[Fence | None]) -> Fence | None:
    """One fence for all of `fences`. The first that names a device gives it."""
    parts = list(dict.fromkeys(fence for fence in fences if fence is not None))
    if len(parts) < 2:
        return parts[0] if parts else None
    events = latest(event for part in parts for event in part.events)
    hand_offs = [hand_off for part in parts for hand_off in part.hand_offs]
    # Or a fence that is passed on for ever would keep an event of each stream that it has met.
    if len(events) > _FEW and (passed := {event for event in events if event.has_passed()}):
        hand_offs += filter(None, [event._as_hand_off() for event in passed])
        events = tuple(event for event in events if event not in passed)
    groups = list(dict.fromkeys(group for part in parts for group in part.arrays))
    if len(groups) > _FEW:
        foreign = [group for group in groups if not isinstance(group, HeldArrays | WeakArrays)]
        groups = [WeakArrays([array for group in groups for array in group.alive()]), *foreign]
    checks = outstanding(check for part in parts for check in part.checks)
    return Fence(
        events,
        combined(hand_offs),
        arrays=groups,
        device=next((part.device for part in parts if part.device), None),
        checks=[Check(checks, _events_of(checks))] if len(checks) > _FEW_CHECKS else checks,
        scope=frozenset().union(*(part.scope for part in parts)),
    )


def device_arrays(value: object) -> list[Array]:
    """The accelerators' arrays that `value` holds."""
    if type(value) in ATOMS or not (backends := accelerators()):
        return []
    return find_arrays(value, tuple(backend.array_type for backend in backends))


def all_arrays(value: object) -> list[Array]:
    """Those and NumPy's, in one search, which does not enter a device's array."""
    return find_arrays(value, (np.ndarray, *(backend.array_type for backend in accelerators())))


def record_fence(
    arrays: Sequence[Array], after: Fence | None = None, foreign: ArrayGroup | None = None
) -> Fence | None:
    """The fence of `arrays` and `foreign` ones, as produced by this thread's current streams.

    `after` is what has been recorded already: the devices that it covers get no second event.
    """
    hand_offs = [event for backend in accelerators() if (event := backend.hand_off())]
    if after is None and not (arrays or foreign):
        return Fence((), hand_offs) if hand_offs else None
    selected = current_device() if after is None or after is UNSTARTED else after.device
    after = after or UNSTARTED
    groups = [group for group in (WeakArrays(arrays) if arrays else None, foreign) if group]
    homes = dict.fromkeys([device for group in groups for device in group.devices])
    covered = after.devices() if after.recorded is None else after.recorded
    events = [
        current_backend_stream(device).record_or_finish()
        for device in homes
        if device not in covered
    ]
    events += foreign.library_work() if foreign else ()
    return Fence(
        latest([*after.events, *events]) if events else after.events,
        combined([*after.hand_offs, *hand_offs]),
        arrays=groups,
        device=next(iter(homes), None) if selected in (None, CPU) else selected,
        checks=after.checks,
        scope=after.scope,
    )


UNSTARTED = Fence()  # As `after`: nothing came before, and the current device counts.
