"""The one rule by which code is ordered on streams: on its way in, and on its way out."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from itertools import chain
from typing import Any

from anabranch.devices import faults
from anabranch.devices.backend import ArrayGroup, BackendStream, Event
from anabranch.devices.cpu import host_jobs, host_work
from anabranch.devices.device import CPU, Device, backend_of
from anabranch.devices.fence import Fence, latest, merge_fences
from anabranch.devices.lifetime import hold_until
from anabranch.devices.pool import pool_of
from anabranch.devices.reach import Reach
from anabranch.devices.registry import accelerators
from anabranch.devices.stream import (
    current_backend_stream,
    current_device,
    enter,
    entered_device,
    leave,
    note_streams_in,
    wait_for,
)

# How many objects are searched for the arrays that code can read. Most code has no device, and
# must not pay for a large `self`.
MAX_SEARCHED, MAX_SEARCHED_WITHOUT_DEVICE = 4096, 256


class _Latest(threading.local):
    state: list[Any] | None = None
    origin = Fence()


_latest = _Latest()


def origin_here(code: object = None) -> Fence:
    """This thread's current device, and the work on its current streams, for `code` to follow.

    It covers every device in use, since it is not yet known where the inputs will lie.
    """
    backends = accelerators()
    # No generator: Python drops a Ctrl-C that comes while it closes an unfinished one.
    if code is not None and [backend for backend in backends if not backend.devices_in_use]:
        Reach([code], MAX_SEARCHED_WITHOUT_DEVICE)  # It may bring one into use.
    device = entered_device()
    state: list[Any] = [host_work()]
    for backend in backends:
        device = backend.selected_device(device)
        state += (backend.current_work(), backend.hand_off())
    state.append(device)
    if state != _latest.state:  # Mostly nothing has changed, and many callbacks share one.
        events = filter(None, [state[0], *chain.from_iterable(state[1:-1:2])])
        origin = Fence([*events], [*filter(None, state[2:-1:2])], device=device)
        _latest.origin, _latest.state = origin, state
    return _latest.origin


def with_origin(
    after: Fence | None, origin: Fence | None, devices: Iterable[Device] = ()
) -> Fence | None:
    """`after`, and the work of `origin` on `devices` and on those that the arrays lie on."""
    if origin is None:
        return after
    concerned = {*devices, *(after.homes() if after else ())}
    events = [event for event in origin.events if event.source.device in concerned]
    if events or origin.hand_offs:
        return merge_fences([after, Fence(events, origin.hand_offs)])
    return after


def host_work_since(jobs: int) -> Fence | None:
    """What code that had no lease has queued on the CPU stream. `jobs` is from `host_jobs`."""
    event = host_work() if host_jobs() != jobs else None
    return Fence([event], recorded=()) if event else None


def is_on_host(after: Fence | None, origin: Fence | None, code: object) -> bool:
    """Whether `code` has nothing to do with a device, and so may be called with no lease."""
    if after and (after.events or after.arrays):
        return False
    if Reach([code], MAX_SEARCHED_WITHOUT_DEVICE).groups:
        return False
    for fence in filter(None, (after, origin)):
        fence.accept_hand_offs()
    return True


class Lease:
    """Inside the block, code is ordered after its inputs and after whoever started it.

    Each device that it needs has a pool stream current. One that it can merely reach, through a
    closure or `self`, keeps its current stream, and that waits as well. Leaving the block, also by
    an error, sets `fence` to all the work that was queued, and holds what the code could read
    until that has finished. It may be entered again, as for each step of a coroutine.

    Args:
        after: The work behind the inputs, and their arrays.
        origin: From `origin_here`. Its work on a CPU stream is the caller's to wait for.
        code: What is to be called.
        device: Where it must run. Otherwise that is where its arrays lie, or else `default`, or
            else where its input was made.
        devices: Further ones that it needs.
        stream: A stream to use on its device, in place of the pool's.
        state_streams: For code with state: the one stream that it uses on each device that it has
            ever needed. It may keep any array and drop it in a later call, which is safe only if
            it is known in advance which stream that call will read it on.
    """

    def __init__(
        self,
        after: Fence | None,
        *,
        origin: Fence | None = None,
        code: Iterable[object] = (),
        device: Device | None = None,
        default: Device | None = None,
        devices: Iterable[Device] = (),
        stream: BackendStream | None = None,
        state_streams: dict[Device, BackendStream] | None = None,
    ) -> None:
        after = after or Fence()
        self._inputs = [group.for_reader() for group in after.arrays]
        homes = list(dict.fromkeys(home for held in self._inputs for home in held.devices))
        needed = [*devices] if device else [*homes, *devices]
        if device is None and len(homes) != 1 and default is not CPU:
            device = default
        if device is None and (choices := homes or needed):
            device = after.device if after.device in choices else choices[0]
        # A device that is only handed down is not handed on, or no chain would ever leave it.
        self._is_handed_down = device is None and after.device not in faults.failed
        self.device = (after.device if self._is_handed_down else device) or CPU
        needed = [other for other in dict.fromkeys(needed) if other is not self.device]
        # The last one entered is the current one.
        self.devices = needed if self.device is CPU else [*needed, self.device]
        self.code = list(code)
        self.fence = (with_origin(after, origin, self.devices) or after).with_scope(homes)
        self.reaches_a_device = bool(self.devices)
        self.origin = origin
        self.has_state = state_streams is not None
        self._own_streams = {stream.device: stream} if stream else {}
        if state_streams is not None:
            for new in set(self.devices) - state_streams.keys():
                state_streams[new] = backend_of(new).new_stream(new)
            self._own_streams = state_streams
        self._entered: list[tuple[BackendStream, bool]] = []  # Each with whether it is the pool's.
        self._reached: list[ArrayGroup] = []
        self._named: set[Device] = set()
        self._is_stepping = False
        self.searches = True  # Otherwise it goes by what it found when it was last entered.
        self._others: dict[Device, BackendStream] = {}  # The current streams of the other devices.
        self._outer: dict[Device, BackendStream] | None = None
        self._host_jobs = 0
        self._depth = 0

    def follow(self, origin: Fence) -> None:
        """Before it is entered: come after a second thread's streams too."""
        self.origin = merge_fences([self.origin, origin])
        self.fence = with_origin(self.fence, origin, self.devices) or self.fence

    def __enter__(self) -> Lease:
        """Raises the error of a device that it needs, or that had yet to make its input."""
        if not self._depth:
            try:
                self._open()
            except BaseException:
                self._leave_streams()
                raise
            self._outer = note_streams_in(self._others)
        self._depth += 1
        return self

    def _open(self) -> None:
        self.fence.raise_if_faulted()
        for device in self.devices:
            faults.raise_if_failed(device)
        if self.searches:
            self._reached, self._named = self._search()
        others = self._other_devices()
        self.reaches_a_device |= bool(self._named.intersection(others))
        self.fence = with_origin(self.fence, self.origin, self._named) or self.fence
        after = with_origin(self.fence, self.origin, others) or self.fence
        after.accept_hand_offs()
        self._host_jobs = host_jobs()
        outer = current_device() if self._own_streams and self.device is CPU else None
        for device in others:
            if device in self._own_streams:
                self._enter(device, after)
            after.order(stream := current_backend_stream(device))
            if device in self._named or device in self._own_streams:
                self._others[device] = stream
        if outer is not None and self._entered:
            self._keep_current(outer)
        for device in self.devices:
            self._enter(device, after)
            for event in after.events:
                if event.source.device.kind == device.kind:
                    wait_for(current_backend_stream(device), event)
        for group in (*self._inputs, *self._reached):
            group.borrow()
            for stream in group.library_streams():
                after.order(stream)
        for group in self._inputs if self.has_state else ():
            group.lend(to_any_user_stream=False)

    def _enter(self, device: Device, after: Fence) -> None:
        own = self._own_streams.get(device)
        stream = own or pool_of(device).take(after=after.events)[0]
        try:
            enter(stream)
        except BaseException:
            pool_of(device).give_back([] if own else [stream])
            raise
        self._entered.append((stream, not own))

    def _keep_current(self, device: Device) -> None:
        enter(stream := current_backend_stream(device))
        self._entered.append((stream, False))

    def _search(self) -> tuple[list[ArrayGroup], set[Device]]:
        if not self.code:
            return [], set()
        limit = MAX_SEARCHED if self.reaches_a_device else MAX_SEARCHED_WITHOUT_DEVICE
        reach = Reach(self.code, limit)
        return reach.groups, reach.named

    def _other_devices(self) -> list[Device]:
        """Those that it does not need, and goes on without if they have failed."""
        reached = [device for held in self._reached for device in held.devices]
        others = dict.fromkeys([*reached, *self._own_streams, *self._others])
        return [d for d in others if d not in self.devices and d not in faults.failed]

    def __exit__(self, kind: object = None, *exception: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        try:
            self._close(has_failed=kind is not None)
        finally:
            note_streams_in(self._outer)
            self._others, self._outer = {}, None
            if not self._is_stepping:
                self._reached = []
            self._leave_streams()

    def _close(self, has_failed: bool) -> None:
        if (self._reached or self.has_state) and not self._is_stepping:  # It may have new ones.
            groups, named = self._search()
            for group in groups:
                group.borrow()
            self._reached, self._named = [*self._reached, *groups], self._named | named
        after, others = self.fence, self._other_devices()
        used = [device for device in others if device in self._named or device in self._others]
        self.reaches_a_device |= bool(used)
        # Whatever it returned, since it may have written in place.
        streams = [stream for stream, _ in self._entered if stream.device in self.devices]
        own = [stream.record_or_finish() for stream in streams]
        held = [*self._inputs, *self._reached]
        own += [event for group in held for event in group.library_work()]
        for event in own:
            hold_until(event, held)  # Even for nothing, so that it is seen to fire before a fault.
        for device in others:
            if backlog := current_backend_stream(device).backlog():
                for group in held:
                    group.note_hold(backlog)
                hold_until(backlog, held)
                own += [backlog] if device in used else []
        if host_jobs() != self._host_jobs and (host_event := host_work()):
            if has_failed:  # No reader of an error waits for a stream.
                host_event.synchronize()
            else:
                own.append(host_event)
        is_its_own = self.device is not CPU and (
            not self._is_handed_down or self.device in self._named
        )
        self.fence = Fence(
            latest([*own, *filter(self._is_still_needed, after.events)]),
            after.hand_offs,
            device=self.device if is_its_own else None,
            checks=after.checks,
            scope=after.scope.union(self.devices, used),
            recorded=self.devices,
        )

    def _is_still_needed(self, event: Event) -> bool:
        """Its own events come later, but do not tell of a fault on another device."""
        device = event.source.device
        if not any(own.kind == device.kind for own in self.devices):
            return True
        return device not in self.devices and not event.has_passed()

    def begin_steps(self, variables: Iterable[object]) -> bool:
        """For a coroutine that starts with these. Returns whether its steps need streams."""
        self.fence.accept_hand_offs()
        self.code += variables
        self._is_stepping = True
        return bool(self.reaches_a_device or self.fence.events or self._search()[0])

    def cover(self, streams: dict[Device, BackendStream]) -> None:
        """Add the work on `streams`, which code that needed no streams at first has come to use."""
        with self:
            self._others |= streams

    def reached_arrays(self) -> set[object]:
        return {key for group in self._reached for key in group.identities()}

    def watch_for(self, watcher: faults.Watcher) -> None:
        """Have `watcher` fail with the devices that the code uses, and with no others."""
        faults.forget(watcher)
        for device in (*self.devices, *self._named):
            faults.watch(device, watcher)
        for event in self.fence.events:
            if not event.fired:
                faults.watch(event.source.device, watcher, until=event)

    def so_far(self) -> Fence:
        """`fence`, from any thread, while the block may still be running."""
        try:
            streams = [stream for stream, _ in list(self._entered) if stream.device is not CPU]
            events = [stream.record_or_finish() for stream in streams]
            events += filter(None, [stream.backlog() for stream in list(self._others.values())])
        except Exception:  # The device has failed.
            events = []
        return self.fence.with_scope(event.source.device for event in events).order_only(events)

    def _leave_streams(self) -> None:
        while self._entered:
            stream, is_borrowed = self._entered.pop()
            leave()
            if is_borrowed:
                pool_of(stream.device).give_back([stream])
