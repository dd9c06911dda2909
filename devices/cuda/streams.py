"""CUDA streams."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
from cupy.cuda import runtime

from anabranch.devices import faults
from anabranch.devices.backend import BackendStream, Event
from anabranch.devices.cuda.events import CudaEvent, Waiter
from anabranch.devices.cuda.selection import restore, select, selecting
from anabranch.devices.cuda.statuses import NOT_READY, OF_CAPTURE, is_fault, reporting
from anabranch.devices.device import Device
from anabranch.devices.errors import DeviceError
from anabranch.devices.lifetime import release_held_memory
from anabranch.devices.threads import guarded

Plans = list[tuple[Any, Any]]


def _allocate(allocator: Callable[[int], Any], size: int) -> Any:
    # The retry is here, not around the caller, which may already have had effects.
    try:
        return allocator(size)
    except cupy.cuda.memory.OutOfMemoryError:
        release_held_memory()
    return allocator(size)


def _swap_fft_plans(incoming: Plans) -> Plans:
    """Replace this thread's cached FFT plans, and return those that were there."""
    cache = cupy.fft.config.get_plan_cache()
    outgoing = [(key, node.plan) for key, node in cache] if cache.get_curr_size() else []
    for key, _ in outgoing:
        del cache[key]
    for key, plan in reversed(incoming):
        cache[key] = plan
    return outgoing


class CudaStream(BackendStream):
    is_foreign = False

    def __init__(self, device: Device, stream: Any) -> None:
        super().__init__(device)
        self._stream = stream
        self.waiter = Waiter()
        self._recording = guarded(threading.RLock())
        self._recorded = 0
        # CuPy caches FFT plans per thread, and each plan has one work area, so a thread that
        # moves between streams would race with itself. The plans stay with the stream instead,
        # and whoever enters it takes a set for their sole use.
        self._fft_plans: list[Plans] = []

    @property
    def native(self) -> Any:
        return self._stream

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return reporting(self.device)

    def record(self) -> Event:
        with self.selected():
            try:
                # The lock keeps the events' numbers in the order in which the stream gets them.
                with self._recording:
                    native = cupy.cuda.Event(block=True, disable_timing=True)
                    native.record(self._stream)
                    self._recorded += 1
                    return CudaEvent(self, self._recorded, native)
            except runtime.CUDARuntimeError as error:
                # Without an event, nothing keeps the memory that queued work uses from reuse.
                if error.status not in OF_CAPTURE and not self._is_capturing():
                    self._stream.synchronize()
                raise

    def record_or_finish(self) -> Event:
        order = self._recorded
        try:
            return self.record()
        except (DeviceError, MemoryError):
            if self.device in faults.failed or self._is_capturing():
                raise
        passed = CudaEvent(self, order, None)
        passed.fired = True
        return passed

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        if not event.fired:
            with self.selected():
                try:
                    self._stream.wait_event(event.native)
                except runtime.CUDARuntimeError as error:
                    if error.status in OF_CAPTURE:
                        raise
                    event.poll()  # First, since the fault may be that of the event's device.
                    if is_fault(self.device, error.status):
                        raise
                    event.native.synchronize()  # The host can carry the order instead.

    def busy(self) -> bool:
        # Querying a stream that is being captured would spoil the capture. A failed device reads
        # as idle here, and is reported by the next event.
        try:
            with selecting(self.device.index):  # The null stream is the selected device's.
                status = (
                    NOT_READY if self._is_capturing() else runtime.streamQuery(self._stream.ptr)
                )
        except runtime.CUDARuntimeError as error:
            status = error.status
        if not status or status in OF_CAPTURE:
            return False
        return status == NOT_READY or not is_fault(self.device, status)

    def is_abandoned(self) -> bool:
        # A stream that the user made through CuPy has no handle. Its last references are then
        # ours, and the argument's.
        is_dropped = self.handle() is None and sys.getrefcount(self._stream) <= 2
        return super().is_abandoned() or (self.is_foreign and is_dropped and not self.busy())

    def _is_capturing(self) -> bool:
        try:
            return bool(self._stream.ptr and self._stream.is_capturing())
        except runtime.CUDARuntimeError:
            return False

    def backlog(self) -> Event | None:
        try:
            with self.selected():
                return None if self._is_capturing() else self.unfinished_work()
        except (DeviceError, MemoryError):  # Either way, no work is left to wait for.
            return None

    def enter(self) -> Any:
        selection = select(self.device.index)
        outer_stream = cupy.cuda.get_current_stream()
        outer_plans = None
        if outer_stream.ptr != self._stream.ptr:
            try:
                plans = self._fft_plans.pop()
            except IndexError:
                plans = []
            outer_plans = _swap_fft_plans(plans)
        self._stream.__enter__()
        allocator = cupy.cuda.get_allocator()
        if getattr(allocator, "func", None) is not _allocate:
            allocator = partial(_allocate, allocator)
        retrying = cupy.cuda.using_allocator(allocator)
        retrying.__enter__()
        return selection, outer_stream, outer_plans, retrying

    def leave(self, token: Any) -> None:
        selection, outer_stream, outer_plans, retrying = token
        retrying.__exit__(None, None, None)
        # CuPy restores the null stream on whichever device is current, and the code inside may
        # have selected another.
        if runtime.getDevice() != self.device.index:
            runtime.setDevice(self.device.index)
        self._stream.__exit__(None, None, None)
        if cupy.cuda.get_current_stream().ptr != outer_stream.ptr:
            outer_stream.use()  # CuPy's `with` forgets an earlier `use()`.
        if outer_plans is not None and (plans := _swap_fft_plans(outer_plans)):
            self._fft_plans.append(plans)
        restore(selection)

    def __str__(self) -> str:
        return f"stream {self._stream.ptr:#x} of {self.device}"


class PerThreadDefaultStream(CudaStream):
    """CUDA's per-thread default stream, whose one handle means another stream in each thread."""

    def backlog(self) -> Event | None:
        # The legacy default stream waits for every thread's default stream.
        with contextlib.suppress(DeviceError, MemoryError):
            return CudaStream(self.device, cupy.cuda.Stream.null).record()
        return None
