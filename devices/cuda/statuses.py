"""Telling a device's fault, which lasts, from an error that concerns only one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from cupy.cuda import runtime

from anabranch.devices import faults
from anabranch.devices.cuda.selection import selecting
from anabranch.devices.device import Device
from anabranch.devices.errors import DeviceError
from anabranch.devices.threads import spawn_or_call

NOT_READY = 600
OF_CAPTURE = range(900, 911)
_OUT_OF_MEMORY = 2
# After these, CUDA refuses all further work: memory and link errors, and faults in a kernel.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, *range(714, 720)})


def is_fault(device: Device, status: int) -> bool:
    if status in _STICKY or device in faults.failed:
        return True
    if status in OF_CAPTURE:
        return False
    try:  # A device that has failed refuses even this.
        with selecting(device.index):
            runtime.memGetInfo()
    except runtime.CUDARuntimeError as error:
        return error.status not in OF_CAPTURE and error.status != _OUT_OF_MEMORY
    return False


def translated(device: Device, cause: Any) -> Exception:
    """Turn an error of a stream or event call into ours. A fault fails all that awaits `device`."""
    if is_fault(device, cause.status):
        message = f"{device} has failed: {cause}. CUDA recovers from this only in a new process."
        faults.failed.setdefault(device, DeviceError(message))
        # On another thread, since ours may hold a lock and the watchers run users' callbacks.
        spawn_or_call(partial(faults.report, device, DeviceError(message)))
        return DeviceError(message)
    if cause.status in OF_CAPTURE:
        return DeviceError(f"{device} is capturing a CUDA graph, which forbids this: {cause}")
    if cause.status == _OUT_OF_MEMORY:
        return MemoryError(f"{device} is out of memory: {cause}. Free some, and try again.")
    return DeviceError(f"{device} refused a call, but is still usable: {cause}")


@contextlib.contextmanager
def reporting(device: Device) -> Iterator[None]:
    """Select `device`, and turn a CUDA error meanwhile into ours."""
    try:
        with selecting(device.index):
            yield
    except runtime.CUDARuntimeError as error:
        raise translated(device, error) from error
