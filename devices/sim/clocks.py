"""Simulated streams and events, ordered by vector clocks.

A clock maps each stream to the number of its operations that are known to come first. Streams
have one, and so has each host thread. All of the simulator's state is under one lock.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from anabranch.devices import faults
from anabranch.devices.backend import BackendStream, Event, OnFired
from anabranch.devices.device import Device
from anabranch.devices.threads import after_fork, guarded

if TYPE_CHECKING:
    from anabranch.devices.sim.capture import SimCapture

# A stream's device and number. Clocks hold these, not streams, which can then be collected.
StreamId: TypeAlias = tuple[int, int]
Clock: TypeAlias = dict[StreamId, int]


def advance(clock: Clock, other: Clock) -> None:
    streams = machine.last_access
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick and stream in streams:
            clock[stream] = tick
    if len(clock) > len(streams):
        for retired in clock.keys() - streams.keys():
            del clock[retired]


def merged(clock: Clock, other: Clock) -> Clock:
    """Their join, leaving both unchanged. It is `clock` itself if `other` adds nothing."""
    joined = dict(clock)
    advance(joined, other)
    return clock if joined == clock else joined


def has_passed(clock: Clock, stream: StreamId, tick: int) -> bool:
    known = max(clock.get(stream, 0), machine.last_recovery)
    return tick <= known or stream not in machine.last_access


class Machine:
    def __init__(self) -> None:
        self.lock = guarded(threading.RLock())
        self.ticks = itertools.count(1)  # One sequence for all streams, so a hold is one number.
        self.holds: list[tuple[int, int | None, int]] = []  # Device, stream or all, first tick.
        self.changes = 0  # To the streams' clocks.
        self.last_recovery = 0  # The tick at which a fault last ended.
        self.listeners: list[tuple[SimEvent, OnFired]] = []
        self.arrivals: list[tuple[Clock, Callable[[], object]]] = []
        self.waited_for: Clock = {}  # By any thread, explicitly.
        self.let_go: Clock = {}  # How far our own streams had got when we released memory.
        self.last_access: Clock = {}  # Of each stream that has not been retired.
        self._dropped: list[StreamId] = []

    def add_stream(self, backend_stream: SimStream) -> None:
        """Also retire the streams that are gone and were waited for, which keeps clocks short."""
        with self.lock:
            for _ in range(len(self._dropped)):
                stream = self._dropped.pop(0)
                if self.waited_for.get(stream, 0) >= self.last_access[stream]:
                    del self.last_access[stream]
                else:
                    self._dropped.append(stream)
            self.last_access.setdefault(backend_stream.id, 0)
        if backend_stream.id[1]:
            weakref.finalize(backend_stream, self._dropped.append, backend_stream.id).atexit = False

    def is_pending(self, clock: Clock) -> bool:
        return any(
            tick > since and device == held_device and held_number in (None, number)
            for held_device, held_number, since in self.holds
            for (device, number), tick in clock.items()
        )

    def on_arrival(self, stream: SimStream, write: Callable[[], object]) -> None:
        """Write to host memory once `stream` has got this far, as an asynchronous copy does."""
        with self.lock:
            clock = {**stream.clock, stream.id: next(self.ticks)}  # A hold keeps this back too.
            if self.is_pending(clock):
                self.arrivals.append((clock, write))
            else:
                write()

    @contextlib.contextmanager
    def hold(self, device: Device, stream: SimStream | None) -> Iterator[None]:
        with self.lock:
            hold = (device.index, stream.id[1] if stream else None, next(self.ticks))
            self.holds.append(hold)
        try:
            yield
        finally:
            with self.lock:
                self.holds.remove(hold)
                # Under the lock, so that nobody sees an event fire before the copies ahead of it.
                arrivals, self.arrivals = self.arrivals, []
                for clock, write in arrivals:
                    if self.is_pending(clock):
                        self.arrivals.append((clock, write))
                    else:
                        write()
            self._tell(lambda event: not self.is_pending(event.clock), None)

    @contextlib.contextmanager
    def fault(self, device: Device, error: BaseException) -> Iterator[None]:
        faults.failed[device] = error
        try:
            self._tell(lambda event: event.source.device is device, error)
            faults.report(device, error)
            yield
        finally:
            # No event could be recorded meanwhile, so work that was cut short is in no order.
            self.last_recovery = next(self.ticks)
            faults.failed.pop(device, None)

    def _tell(self, is_due: Callable[[SimEvent], bool], error: BaseException | None) -> None:
        with self.lock:
            listeners, self.listeners, due = self.listeners, [], []
            for event, callback in listeners:
                if is_due(event):
                    event.fired = error is None
                    due.append(callback)
                else:
                    self.listeners.append((event, callback))
        for callback in due:
            callback(error)

    def forget_threads(self) -> None:
        self.lock = guarded(threading.RLock())


machine = Machine()
after_fork(machine.forget_threads)


class HostThread:
    """What one thread has waited for, by itself or through a hand-off."""

    def __init__(self) -> None:
        # Starting a thread is a hand-off too, but one that cannot be observed.
        self.clock = machine.waited_for
        self.current: dict[Device, SimStream] = {}
        self._hand_off: SimEvent | None = None
        self.last_work: tuple[object, Sequence[Event]] = (None, ())
        self.mark = object()  # For events to know it by. Its own hand-off would form a cycle.

    def hand_off(self) -> SimEvent | None:
        if self.clock and (self._hand_off is None or self._hand_off.clock is not self.clock):
            self._hand_off = SimEvent(None, 0, self.clock)
        return self._hand_off


class _Host(threading.local):
    def __init__(self) -> None:
        self.thread = HostThread()


host = _Host()


class SimEvent(Event):
    __slots__ = ("_seen_by", "clock")

    def __init__(self, source: object, order: int, clock: Clock) -> None:
        super().__init__(source, order)
        self.clock = clock
        self._seen_by: object = None

    def poll(self) -> bool:
        if not self.fired:
            with machine.lock:
                faults.raise_if_failed(self.source.device)
                self.fired = not machine.is_pending(self.clock)
        return self.fired

    def notify(self, callback: OnFired) -> None:
        with machine.lock:
            error = None if self.fired else faults.failed.get(self.source.device)
            if error is None and machine.is_pending(self.clock):
                machine.listeners.append((self, callback))
                return
            self.fired = error is None
        callback(error)

    def acknowledge(self) -> None:
        thread = host.thread
        if self._seen_by is not thread.mark and self.clock is not thread.clock:
            with machine.lock:
                thread.clock = merged(thread.clock, self.clock)
                machine.waited_for = merged(machine.waited_for, self.clock)
            self._seen_by = thread.mark

    def _as_hand_off(self) -> Event:
        return SimEvent(None, 0, self.clock)

    def _combine(self, other: Event) -> Event:
        assert isinstance(other, SimEvent)
        if other.clock is self.clock:
            return self
        with machine.lock:
            clock = merged(self.clock, other.clock)
        return self if clock is self.clock else SimEvent(None, 0, clock)


class SimStream(BackendStream):
    capture: SimCapture | None = None  # What records its work, if that is not to run.

    def __init__(self, device: Device, number: int) -> None:
        super().__init__(device)
        self.id = (device.index, number)
        self.clock: Clock = {}
        self._last_host_clock: Clock | None = None
        _streams[self.id] = self
        machine.add_stream(self)

    def tick(self) -> int:
        """Queue one operation, after all that this thread has waited for. Needs the lock."""
        faults.raise_if_failed(self.device)
        if host.thread.clock is not self._last_host_clock:
            self._last_host_clock = host.thread.clock
            advance(self.clock, host.thread.clock)
        machine.changes += 1
        tick = self.clock[self.id] = next(machine.ticks)
        return tick

    def record(self) -> Event:
        with machine.lock:
            return SimEvent(self, self.tick(), dict(self.clock))

    def unfinished_work(self) -> Event | None:
        # No tick: the thread that asks may be one of ours, and must not order the user's work.
        with machine.lock:
            event = SimEvent(self, self.clock.get(self.id, 0), dict(self.clock))
            event.fired = not machine.is_pending(self.clock)  # On a GPU there would be none.
            return event if self.clock else None

    def wait(self, event: Event) -> None:
        assert isinstance(event, SimEvent)
        with machine.lock:
            faults.raise_if_failed(self.device)
            machine.changes += 1
            advance(self.clock, event.clock)

    def busy(self) -> bool:
        with machine.lock:
            return machine.is_pending(self.clock)

    def enter(self) -> Any:
        current = host.thread.current
        previous, current[self.device] = current.get(self.device), self
        return previous

    def leave(self, token: Any) -> None:
        if token is None:
            del host.thread.current[self.device]
        else:
            host.thread.current[self.device] = token

    def __str__(self) -> str:
        return describe(self.id)


_streams: weakref.WeakValueDictionary[StreamId, SimStream] = weakref.WeakValueDictionary()


def is_dropped_and_idle(stream: StreamId, tick: int) -> bool:
    """Whether the user has dropped the stream, and no hold keeps its work up to `tick` pending."""
    backend_stream = _streams.get(stream)
    is_dropped = backend_stream is None or (
        backend_stream.is_users and backend_stream.handle() is None
    )
    return is_dropped and not machine.is_pending({stream: tick})


def describe(stream: StreamId) -> str:
    device, number = stream
    return f"stream {number} of sim:{device}" if number else f"the default stream of sim:{device}"


_default_streams: dict[Device, SimStream] = {}


def default_stream(device: Device) -> SimStream:
    return _default_streams.get(device) or _default_streams.setdefault(device, SimStream(device, 0))


def current_backend_stream(device: Device) -> SimStream:
    return host.thread.current.get(device) or default_stream(device)
