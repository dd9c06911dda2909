"""The device side of completing a future: where its value lives, and when the device is done."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from anabranch.devices import CPU, Device, DeviceLike, device_of
from anabranch.devices.cpu import host_work
from anabranch.devices.device import backend_of
from anabranch.devices.errors import WrongDevice
from anabranch.devices.fence import UNSTARTED, Fence, device_arrays, merge_fences, record_fence
from anabranch.devices.foreign import foreign_in
from anabranch.devices.holdings import devices_of
from anabranch.devices.lifetime import lend
from anabranch.devices.stream import current_backend_stream, entered_device
from anabranch.devices.structure import ATOMS, find_arrays

# The devices that a future's value may be on. None allows any; an empty set turns all this off.
Bound: TypeAlias = tuple[Device, ...] | None


def parse_bound(devices: Iterable[DeviceLike]) -> tuple[Device, ...]:
    if isinstance(devices, str | int | Device):
        raise TypeError(f"devices must be a list, such as [{devices!r}]")
    names = list(devices)
    if any(str(name) == "cpu" for name in names):
        raise WrongDevice("devices lists accelerators, such as 'cuda:0'; for none, pass []")
    bound = sorted({Device(name) for name in names}, key=lambda device: device.index)
    if len({device.kind for device in bound}) > 1:
        raise WrongDevice(f"devices must be of one kind, got {_listed(bound)}")
    for device in bound:
        backend_of(device)
    return tuple(device for device in bound if device is not CPU)


def _listed(devices: Iterable[Device]) -> str:
    return ", ".join(sorted(map(str, devices)))


def fence_of(
    value: object, arrays: Iterable[object] | None, bound: Bound, after: Fence | None
) -> tuple[Fence | None, Fence | None]:
    """Record the work behind `value`. Also returns what must pass before host code may see it."""
    if bound == ():
        return record_fence(()), None
    searched = value if arrays is None else list(arrays)
    found, foreign = device_arrays(searched), foreign_in(searched)
    if bound and (strays := {*devices_of(found), *(foreign.devices if foreign else ())} - {*bound}):
        raise WrongDevice(
            f"the value is on {_listed(strays)}, but this future allows only {_listed(bound)}"
        )
    # With a set of devices, callbacks get streams in any case, so the current device matters.
    fence = record_fence(found, after or (UNSTARTED if bound else None), foreign)
    for array in found if after is None or after.recorded is not None else ():
        # The producer's stream need not be the one that allocated it.
        if (device := device_of(array)) and not (after and device in (after.recorded or ())):
            lend(array, device, current_backend_stream(device))
    if fence and not (fence.events or fence.hand_offs or fence.arrays or fence.checks or bound):
        fence = None
    unfinished = fence.on_host() if fence else None
    if arrays is not None or type(value) in ATOMS:
        return fence, unfinished
    writers = [device for device in bound or (entered_device(),) if device is not CPU]
    host_event = host_work() if after is None else None
    if not (writers or host_event or (fence and fence.events)):
        return fence, None
    on_host = find_arrays(value, (np.ndarray,))
    if fence and on_host and not (found or foreign or bound):
        fence = fence.but(device=None)  # What takes it runs where it lies.
    if host_event and on_host:
        unfinished = Fence([host_event])
    if may_be_filling(on_host):
        covered = fence.devices() if fence else []
        events = [
            current_backend_stream(device).record_or_finish()
            for device in writers
            if device not in covered
        ]
        fence = merge_fences([fence, Fence(events)])
        if fence and not all(event.poll() for event in fence.events):
            unfinished = merge_fences([unfinished, Fence(fence.events)])
    return fence, unfinished


def may_be_filling(value: object) -> bool:
    """Whether `value` holds host memory that a queued copy could still be writing."""
    # A device writes asynchronously only to pinned memory, which NumPy's allocator never gives.
    memory_of = backend_of(CPU).memory_of
    return any(
        not isinstance(memory_of(array), np.ndarray) for array in find_arrays(value, (np.ndarray,))
    )
