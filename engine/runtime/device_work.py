"""The device work of one run: the streams that it has borrowed, and the events behind them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from anabranch.devices import Device
from anabranch.devices.backend import Array, BackendStream, Event
from anabranch.devices.checks import FlagCheck
from anabranch.devices.fence import Fence, latest, merge_fences, record_fence
from anabranch.devices.lease import Lease
from anabranch.devices.lifetime import hold_until
from anabranch.devices.pool import pool_of
from anabranch.devices.threads import guarded
from anabranch.engine.ir.notes import blame, node_on_stack

if TYPE_CHECKING:
    from anabranch.engine.runtime.frames import StrandRun

_MAX_UNSENT_CHECKS = 256  # Each keeps its flags, and nested loops make them without bound.


class DeviceWork:
    """The half of `Run` that knows of devices, and nothing of workers."""

    def __init__(self, origin: Fence | None) -> None:
        self.origin = origin
        self.tracks_devices = origin is not None
        self.streams: dict[Device, list[BackendStream]] = {}
        self.leases: dict[Lease, None] = {}  # Of the tasks that are under way.
        self.trips_ahead: deque[Fence] = deque()  # Of its loops, for the device to catch up with.
        self.kept: list[Any] = []  # What must outlive its device work.
        self._events: tuple[Event, ...] = ()
        self._after: Fence | None = None  # The device work that it began behind.
        self._events_lock = guarded(threading.Lock())

    def _take_streams(self, device: Device, count: int) -> None:
        self.streams[device] = pool_of(device).take(
            count, self._after.events if self._after else ()
        )

    def _give_back(self) -> None:
        """Of its streams, and of all that it has kept, once the devices have done with that."""
        for device, streams in self.streams.items():
            pool_of(device).give_back(streams)
        for event in self._events:
            hold_until(event, self.kept)
        self.kept = []

    def note_work(self, fence: Fence) -> None:
        """Hear of work that a task has queued on streams other than the run's."""
        with self._events_lock:
            self._events = latest([*self._events, *fence.events])
            self._after = (self._after or Fence()).with_scope(fence.scope)

    def queued_so_far(self) -> Fence | None:
        """For the reader of a run that ends early, who may go on to change its inputs."""
        try:
            events = [
                stream.record_or_finish()
                for streams in list(self.streams.values())
                for stream in streams
            ]
        except Exception:  # The device has failed.
            return None
        # Tasks first: one that ends meanwhile has added its work to the run's own by then.
        in_tasks = [lease.so_far() for lease in list(self.leases)]
        own = (self._after or Fence()).with_scope(self.streams).order_only([*events, *self._events])
        work = merge_fences([own, *in_tasks])
        return work if work and work.events else None

    def _failed_check(self, strand_run: StrandRun) -> BaseException | None:
        checks = strand_run.fence.checks if strand_run.fence else ()
        known = [check.verdict() for check in checks if Fence(check.events).has_passed()]
        with self._events_lock, contextlib.suppress(Exception):  # The device may have failed.
            known += [check.known_error() for check in strand_run.unsent]
        return next(filter(None, known), None)

    def _record(self, strand_run: StrandRun) -> Event | None:
        """Leave successors an event to wait for, and hold what was borrowed until it fires."""
        fence, stream, event = strand_run.fence, strand_run.stream, None
        if stream is not None:
            event = stream.record()
            event.inherited = strand_run.strand.has_heir
            if strand_run.borrowed:
                hold_until(event, strand_run.borrowed)
                strand_run.borrowed = []
            with self._events_lock:
                self._events = latest([*self._events, event])
            fence = fence or Fence()
            kind = stream.device.kind
            unimplied = [other for other in fence.events if other.source.device.kind != kind]
            fence = fence.without_arrays().but(events=[event, *unimplied])
        if strand_run.strand.is_opaque or strand_run.strand.suspends:  # Either may have waited.
            fence = record_fence((), fence)
        strand_run.frame.fences[strand_run.strand] = fence
        if strand_run.unsent:
            strand_run.frame.unsent[strand_run.strand] = strand_run.unsent
        return event

    def _all_work(self, after: Fence | None) -> Fence | None:
        """`after`, with the last event of every stream that the run has used."""
        after, before = (after or Fence()).without_arrays(), self._after or Fence()
        # Its own events come later, but do not tell of a fault on another device.
        foreign = [e for e in before.events if e.source.device not in self.streams]
        unfinished = [event for event in foreign if not event.has_passed()]
        events = latest([*after.events, *unfinished, *self._events])
        return after.but(events=events, scope=after.scope.union(before.scope, self.streams))


def defer_check(strand_run: StrandRun, flags: Array, error: Exception) -> None:
    blame(error, node_on_stack(sys._getframe()))
    strand_run.unsent += (FlagCheck(flags, error),)
    if len(strand_run.unsent) >= _MAX_UNSENT_CHECKS:
        strand_run.send_checks()
