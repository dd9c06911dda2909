"""CUDA events, and the threads that sleep on them.

Host callbacks are no option: they can deadlock on the GIL, and are skipped after a fault.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from functools import partial
from typing import Any

from cupy.cuda import runtime

from anabranch.devices import faults
from anabranch.devices.backend import Event, OnFired
from anabranch.devices.cuda.selection import selecting
from anabranch.devices.cuda.statuses import NOT_READY, OF_CAPTURE, is_fault, translated
from anabranch.devices.errors import DeviceError
from anabranch.devices.threads import NO_THREAD, guarded, log, spawn

_ATTEMPTS = 8  # At a wait that a healthy device refuses.


class CudaEvent(Event):
    __slots__ = ("native",)

    def __init__(self, stream: Any, order: int, native: Any) -> None:
        super().__init__(stream, order)
        self.native = native

    def poll(self) -> bool:
        if not self.fired:
            device = self.source.device
            try:
                with selecting(device.index):  # Else CUDA may make a context on another.
                    # The raw status, because CuPy's `done` reads a failed device as "not yet".
                    status = runtime.eventQuery(self.native.ptr)
            except runtime.CUDARuntimeError as error:
                status = error.status
            if not status:
                self.fired = True
            elif status != NOT_READY and (status in OF_CAPTURE or is_fault(device, status)):
                raise translated(device, runtime.CUDARuntimeError(status))
        return self.fired

    def notify(self, callback: OnFired) -> None:
        try:
            fired = self.poll()
        except DeviceError as error:
            callback(error)
            return
        if fired:
            callback(None)
        else:
            self.source.waiter.add(self, callback)

    def _block(self) -> Exception | None:
        # Whoever is told of an error takes it that no work is left, so a refusal is not enough.
        for _ in range(_ATTEMPTS):
            try:
                if not self.poll():
                    with self.source.selected():
                        self.native.synchronize()
                    self.fired = True
                return None
            except (DeviceError, MemoryError) as failure:
                error = failure
                if self.source.device in faults.failed:
                    break
        return error

    def block_and_call(self, callback: OnFired) -> None:
        error = self._block()
        try:
            callback(error)
        except Exception:
            log.exception("a callback on a CUDA event failed")


class Waiter:
    """Sleeps on one stream's events in their order, and has a thread only while there are any."""

    def __init__(self) -> None:
        self._lock = guarded(threading.RLock())
        self._arrivals = itertools.count()
        self._queue: list[tuple[int, int, CudaEvent, OnFired]] = []
        self._asleep_on: int | None = None

    def add(self, event: CudaEvent, callback: OnFired) -> None:
        try:
            with self._lock:
                if self._asleep_on is not None and event._order < self._asleep_on:
                    # The sleeper cannot be woken, and the work after this event may take for ever.
                    spawn(partial(event.block_and_call, callback))
                    return
                if self._asleep_on is None:
                    spawn(self._drain)
                    self._asleep_on = -1
                heapq.heappush(self._queue, (event._order, next(self._arrivals), event, callback))
        except NO_THREAD:
            event.block_and_call(callback)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._asleep_on = None
                    return
                self._asleep_on, _, event, callback = heapq.heappop(self._queue)
            event.block_and_call(callback)
            del event, callback
