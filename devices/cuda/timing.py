"""CUDA events with timing on. Those that order work have it off, which makes them cheaper."""

from __future__ import annotations

import cupy
from cupy.cuda import runtime

from anabranch.devices.backend import BackendStream, Stamp
from anabranch.devices.cuda.selection import selecting
from anabranch.devices.cuda.statuses import reporting


class CudaStamp(Stamp):
    __slots__ = ("_device", "_event")
    is_simulated = False

    def __init__(self, stream: BackendStream) -> None:
        with reporting(stream.device):  # An event belongs to the device that is current.
            native = cupy.cuda.Event(disable_timing=False)
            native.record(stream.native)
        self._event = native
        self._device = stream.device.index

    def seconds_since(self, other: CudaStamp) -> float | None:
        try:
            with selecting(self._device):  # Else CUDA may set up a context on another.
                # Any status but zero: not reached yet, or never to be, as the device has failed.
                if runtime.eventQuery(self._event.ptr) or runtime.eventQuery(other._event.ptr):
                    return None
                return float(cupy.cuda.get_elapsed_time(other._event, self._event)) / 1e3
        except runtime.CUDARuntimeError:
            return None
