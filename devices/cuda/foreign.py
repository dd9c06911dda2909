"""Finding the streams on which other libraries use their GPU arrays."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from sys import modules
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import cupy
from cupy.cuda import runtime

from anabranch.devices import faults
from anabranch.devices.backend import Array, ArrayGroup, BackendStream, Event
from anabranch.devices.cuda.selection import selecting
from anabranch.devices.device import Device, backend_of
from anabranch.devices.foreign import DLPACK_CUDA, cuda_interface_of, has_dlpack
from anabranch.devices.pool import StreamPool
from anabranch.devices.pytorch import tensor_types
from anabranch.devices.registry import load_backend
from anabranch.devices.stream import current_backend_stream, wait_for
from anabranch.devices.structure import NOT_ENTERED

StreamAt = Callable[[Device, int], BackendStream]  # The stream with a handle.


class _Named:
    """A stream that an array's interface has named. It is valid only while that array lives."""

    def __init__(self, stream: BackendStream) -> None:
        self.stream = stream


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.named: WeakValueDictionary[BackendStream, _Named] = WeakValueDictionary()


_per_thread = _PerThread()


def named_streams(device: Device) -> list[BackendStream]:
    """The streams of the arrays that this thread has handed over, and that are still in use."""
    return [named.stream for named in _per_thread.named.values() if named.stream.device is device]


def foreign_among(objects: Iterable[object], stream_at: StreamAt) -> ArrayGroup | None:
    candidates = [item for item in objects if _may_be_an_array(type(item))]  # type: ignore[arg-type]
    found = [(item, device) for item in candidates if (device := _device_of(item))]
    return ForeignArrays(found, stream_at) if found else None


def array_over(foreign: Any, stream_at: StreamAt) -> Array:
    """CuPy alone would block the host on the interface's stream, and copy from another GPU."""
    device = _device_of(foreign) or Device(runtime.getDevice())  # An empty one has no address.
    owner = ForeignArrays([(foreign, device)], stream_at)
    interface = {**foreign.__cuda_array_interface__, "stream": None}
    with selecting(device.index):
        array = cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=owner))
    for event in owner.library_work():
        wait_for(current_backend_stream(device), event)
    return array


@lru_cache(maxsize=1024)
def _may_be_an_array(kind: type) -> bool:
    if issubclass(kind, (cupy.ndarray, *NOT_ENTERED)):
        return False
    names = ("__dlpack_device__", "__cuda_array_interface__")
    return bool(kind.__dictoffset__) or any(hasattr(kind, name) for name in names)


def _device_of(item: Any) -> Device | None:
    try:
        if has_dlpack(item):
            kind, index = item.__dlpack_device__()
            if kind not in DLPACK_CUDA:
                return None
        elif (interface := cuda_interface_of(item)) and (address := interface["data"][0]):
            index = runtime.pointerGetAttributes(address).device
        else:
            return None
        backend_of(device := Device(int(index)))  # It counts as in use from now on.
    except Exception:  # As for a tensor that has no memory.
        return None
    return device


@cache
def _waiting_streams(device: Device) -> StreamPool:
    """Streams that only wait. They are apart from the device's pool, so as to hold up no kernel."""
    return StreamPool(device)


def _work_behind_dlpack(arrays: list[Any], device: Device) -> Event:
    """DLPack names no stream, but makes the one that it is given wait for its own."""
    (waiting,) = taken = _waiting_streams(device).take()
    try:
        with selecting(device.index):
            for array in arrays:
                try:
                    array.__dlpack__(stream=waiting.native.ptr)
                except Exception:  # It cannot be exported, or the code has just deleted it.
                    waiting.wait(backend_of(device).default_stream(device).record())
        return waiting.record_or_finish()
    finally:
        _waiting_streams(device).give_back(taken)


class ForeignArrays(ArrayGroup):
    __slots__ = ("_arrays", "_named", "_stream_at", "devices")

    def __init__(self, arrays: list[tuple[Any, Device]], stream_at: StreamAt) -> None:
        self._arrays, self._stream_at = arrays, stream_at
        self._named: set[_Named] = set()
        self.devices = tuple(dict.fromkeys(device for _, device in arrays))

    def _usable(self) -> list[tuple[Any, Device]]:
        """A failed device has no streams. Whatever needs it hears of that in another way."""
        return [entry for entry in self._arrays if entry[1] not in faults.failed]

    def _stream_named_by(self, array: Any, device: Device) -> BackendStream | None:
        if isinstance(array, tensor_types()):
            pointer = modules["torch"].cuda.current_stream(device.index).cuda_stream
            return self._stream_at(device, pointer)
        if (pointer := (cuda_interface_of(array) or {}).get("stream")) is None:
            return None
        stream = self._stream_at(device, pointer)
        self._named.add(_per_thread.named.setdefault(stream, _Named(stream)))
        return stream

    def library_streams(self) -> Iterable[BackendStream]:
        default = load_backend("cuda").default_stream
        return {self._stream_named_by(*entry) or default(entry[1]) for entry in self._usable()}

    def library_work(self) -> Sequence[Event]:
        streams: dict[BackendStream, None] = {}
        exporters: dict[Device, list[Any]] = {}
        for array, device in self._usable():
            stream = self._stream_named_by(array, device)
            if has_dlpack(array) and not isinstance(array, tensor_types()):
                exporters.setdefault(device, []).append(array)
            else:
                stream = stream or backend_of(device).default_stream(device)
            if stream:
                streams[stream] = None
        behind_dlpack = [_work_behind_dlpack(some, device) for device, some in exporters.items()]
        return [*(stream.record_or_finish() for stream in streams), *behind_dlpack]

    def lend(self, to_any_user_stream: bool) -> None:
        for array, device in self._usable():
            if isinstance(array, tensor_types()):
                with contextlib.suppress(NotImplementedError):  # A sparse or quantized one.
                    array.record_stream(modules["torch"].cuda.current_stream(device.index))
