"""Moving arrays between the host and devices."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices.backend import Array, BackendStream
from anabranch.devices.cpu import host_work
from anabranch.devices.device import CPU, Device, DeviceLike, backend_of, device_of
from anabranch.devices.errors import InputError, WrongDevice
from anabranch.devices.fence import device_arrays
from anabranch.devices.foreign import as_array, is_foreign, is_on_gpu
from anabranch.devices.lifetime import hold_until, lend
from anabranch.devices.pool import pool_of
from anabranch.devices.stream import (
    Stream,
    current_backend_stream,
    enter,
    leave,
    stream_for_arrays,
    wait_for,
)
from anabranch.devices.structure import find_arrays, map_leaves
from anabranch.devices.subclasses import lost_meaning


def to_device(x: Any, device: DeviceLike) -> Any:
    """Return `x` on `device`: an array, or lists, tuples, dicts and dataclasses of arrays.

    The copy is queued on the device's current stream, after the work on the source's current
    stream, and the host does not wait. The source may be changed or dropped at once. An array
    that is already there is returned as it is.
    """
    target = Device(device)
    if not (isinstance(x, np.ndarray) or device_of(x)):
        if loss := lost_meaning(x):
            raise InputError(f"on {target}, {loss}")
        x = as_array(x) if is_foreign(x) else map_leaves(x, _adopted)
        if not (device_arrays(x) or find_arrays(x, (np.ndarray,))):
            x = as_array(x)
    if target is CPU:
        return to_host(x)
    stream = stream_for_arrays(target)
    follow_host_stream()

    def move(array: Any) -> Any:
        source = device_of(array)
        if source is None or source is target:
            return bring(array, stream)
        source_stream = current_backend_stream(source)
        if source.kind != target.kind:
            return bring(to_host(array), stream)
        wait_for(stream, source_stream.record())
        moved = bring(array, stream)
        # Otherwise the caller's next write to the source could overtake the copy.
        wait_for(source_stream, stream.record())
        return moved

    enter(stream)
    try:
        return map_leaves(x, move)
    finally:
        leave()


def _adopted(leaf: Any) -> Any:
    return as_array(leaf) if is_foreign(leaf) else leaf


def to_host(x: Any) -> Any:
    """Return `x` in host memory, once the current stream of its device has produced it."""

    def fetch(array: Any) -> Any:
        array = as_array(array) if is_on_gpu(array) else array
        device = device_of(array)
        if device is None:
            return array
        # Our own wait first, since the driver's cannot be interrupted.
        current_backend_stream(device).synchronize(None)
        return backend_of(device).download(array, blocking=True)

    follow_host_stream()
    return map_leaves(x, fetch)


def follow_host_stream() -> None:
    """Wait for the jobs of the current CPU stream, which may be writing what is to be copied."""
    if event := host_work():
        event.synchronize()


def record_stream(x: Any, stream: Stream) -> None:
    """Declare that `stream` uses the arrays in `x`, which were allocated on another stream.

    Their memory is then not reused until `stream` has finished all that it was given while they
    were alive. Futures and programs do this for you.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"expected a Stream, got {type(stream).__name__}")
    for array in device_arrays(x):
        device = device_of(array)
        if device is None or device.kind != stream.device.kind:
            raise WrongDevice(f"an array on {device} cannot be used by a stream of {stream.device}")
        lend(array, device, stream.backend_stream)


def bring(array: Any, stream: BackendStream) -> Any:
    """Queue a copy of `array` on `stream`, which is current and already ordered after its producer.

    What is no array, or is on that device, is returned as it is.
    """
    target = stream.device
    backend = backend_of(target)
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or array.dtype.kind in "SUMm":
            raise TypeError(f"an array of dtype {array.dtype} cannot be moved to {target}")
        if loss := lost_meaning(array):
            raise InputError(f"on {target}, {loss}")
        moved, staging = backend.upload(array, target, blocking=False)
        hold_until(stream.record(), (moved, staging))
        return moved
    source = device_of(array)
    if source is None or source is target:
        return array
    if source.kind != target.kind:
        raise WrongDevice(f"cannot copy from {source} to {target}: go through to_host()")
    packed = array if array.flags.c_contiguous else _pack(array, source, stream)
    moved = backend.copy_across(packed, target)
    hold_until(stream.record(), (array, packed, moved))
    return moved


def _pack(array: Array, source: Device, reader: BackendStream) -> Array:
    """A contiguous copy, made on the array's own device at this point in `reader`'s order."""
    pool = pool_of(source)
    (stream,) = pool.take()
    enter(stream)
    try:
        wait_for(stream, reader.record())
        packed = array.copy(order="C")
        wait_for(reader, stream.record())
        return packed
    finally:
        leave()
        pool.give_back([stream])


def start_download(array: Any) -> Any:
    """Queue a copy to the host on the current stream. It is valid once that stream has passed."""
    device = device_of(array)
    if device is None:
        return array
    host = backend_of(device).download(array, blocking=False)
    hold_until(current_backend_stream(device).record(), (array, host))
    return host
