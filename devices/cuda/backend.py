"""Finding GPUs, naming CuPy's current stream, and copying to, from and between GPUs."""

from __future__ import annotations

import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from anabranch.devices.backend import Array, ArrayGroup, Backend, BackendStream, Event, Stamp
from anabranch.devices.cuda.capture import CudaCapture
from anabranch.devices.cuda.flags import any_of_each
from anabranch.devices.cuda.foreign import array_over, foreign_among, named_streams
from anabranch.devices.cuda.selection import selecting
from anabranch.devices.cuda.statuses import reporting
from anabranch.devices.cuda.streams import CudaStream, PerThreadDefaultStream
from anabranch.devices.cuda.timing import CudaStamp
from anabranch.devices.device import CPU, Device
from anabranch.devices.errors import DeviceError
from anabranch.devices.lifetime import note_user_stream
from anabranch.devices.pytorch import current_stream_on

_NO_DEVICE = 100
_ALTERNATIVES = "Use 'cpu' or the simulated 'sim:0' instead, or remap it with placement=."


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.default_streams: dict[Device, BackendStream] = {}


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class CudaBackend(Backend):
    library_name = "CuPy"
    array_type = cupy.ndarray
    has_foreign_arrays = True

    def __init__(self) -> None:
        super().__init__()
        self._streams: weakref.WeakValueDictionary[tuple[int, int], BackendStream]
        self._streams = weakref.WeakValueDictionary()
        # Apart from those, since nothing of ours keeps these streams from being destroyed.
        self._borrowed_streams = self._streams.copy()
        self._default_streams: dict[Device, BackendStream] = {}
        self._per_thread = _PerThread()

    @cached_property
    def _device_count(self) -> tuple[int, Any]:
        try:
            return runtime.getDeviceCount(), None
        except runtime.CUDARuntimeError as error:
            return 0, error

    def count(self) -> int:
        return self._device_count[0]

    def describe(self, device: Device) -> str:
        properties = runtime.getDeviceProperties(device.index)
        return f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.1f} GiB"

    def require(self, device: Device) -> None:
        count, error = self._device_count
        if error is not None and error.status != _NO_DEVICE:
            raise DeviceError(
                f"{device} needs an NVIDIA driver, and none that suits this CuPy was found "
                f"({error}). Install or update the driver. {_ALTERNATIVES}"
            )
        if device.index >= count:
            raise DeviceError(
                f"there is no {device}: {count} GPU(s) are visible to this process. Check "
                f"CUDA_VISIBLE_DEVICES. {_ALTERNATIVES}"
            )

    def namespace(self, device: Device) -> Any:
        return cupy

    def new_stream(self, device: Device) -> BackendStream:
        return self.new_pool_stream(device, 0)

    def new_pool_stream(self, device: Device, urgency: int) -> BackendStream:
        with reporting(device):  # To CUDA lower is more urgent, and it clamps what is out of range.
            stream = cupy.cuda.Stream(non_blocking=True, priority=-urgency or None)
        backend_stream = self._streams[device.index, stream.ptr] = CudaStream(device, stream)
        return backend_stream

    def current_backend_stream(self, device: Device) -> BackendStream:
        stream = cupy.cuda.get_current_stream(device.index)
        if stream.ptr == runtime.streamPerThread:
            streams = self._per_thread.default_streams
            if device not in streams:
                streams[device] = PerThreadDefaultStream(device, stream)
            return streams[device]
        if not stream.ptr:
            return self.default_stream(device)
        known = self._streams.get(key := (device.index, stream.ptr))
        if known is None:
            known = self._streams[key] = foreign = CudaStream(device, stream)
            foreign.is_foreign = True
            note_user_stream(known)
        return known

    def stream_at(self, device: Device, pointer: int) -> BackendStream:
        """The stream with this handle, which may be another library's."""
        if pointer in (runtime.streamDefault, runtime.streamLegacy):
            return self.default_stream(device)
        if pointer == runtime.streamPerThread:
            return PerThreadDefaultStream(device, cupy.cuda.Stream.ptds)
        if (current := self.current_backend_stream(device)).native.ptr == pointer:
            return current
        key = (device.index, pointer)
        if stream := self._streams.get(key) or self._borrowed_streams.get(key):
            return stream
        stream = CudaStream(device, cupy.cuda.Stream.from_external(_Handle(pointer)))
        return self._borrowed_streams.setdefault(key, stream)

    def foreign_among(self, objects: Iterable[object]) -> ArrayGroup | None:
        return foreign_among(objects, self.stream_at)

    def array_over(self, foreign: object) -> Array:
        return array_over(foreign, self.stream_at)

    def library_streams(self, device: Device) -> Iterable[BackendStream]:
        return filter(None, [self._pytorch_stream(device), *named_streams(device)])

    def current_work(self) -> Sequence[Event]:
        work = super().current_work()
        if "torch" not in sys.modules:
            return work
        streams = {*filter(None, map(self._pytorch_stream, list(self.devices_in_use)))}
        streams -= {event.source for event in work}
        return [*work, *filter(None, [stream.backlog() for stream in streams])]

    def _pytorch_stream(self, device: Device) -> BackendStream | None:
        pointer = current_stream_on(device.index)
        return None if pointer is None else self.stream_at(device, pointer)

    def default_stream(self, device: Device) -> BackendStream:
        streams = self._default_streams
        return streams.get(device) or streams.setdefault(
            device, CudaStream(device, cupy.cuda.Stream.null)
        )

    def selected_device(self, entered: Device) -> Device:
        if entered.kind == "cuda":
            return Device(runtime.getDevice())
        # GPU 0 is always selected by default, so only another one shows that the user chose.
        if entered is CPU and self.count() > 1 and (index := runtime.getDevice()):
            return Device(index)
        return entered

    def device_of(self, array: Array) -> Device:
        return Device(array.data.device_id)

    def memory_of(self, array: Array) -> object:
        return array.data.mem

    def address_of(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def upload(self, host: Array, device: Device, blocking: bool) -> tuple[Array, object]:
        dtype = host.dtype.newbyteorder("=") if not host.dtype.isnative else host.dtype
        array = cupy.empty(host.shape, dtype)
        if not host.size:
            return array, None
        if blocking:  # Weights: pinned memory of their size would stay cached for good.
            staging = np.asarray(host, dtype, order="C")
        else:
            # Staged even if `host` is pinned, since the caller may change it at once.
            staging = cupyx.empty_pinned(host.shape, dtype)
            np.copyto(staging, host)
        array.set(staging)
        if blocking:
            cupy.cuda.get_current_stream().synchronize()
        return array, staging

    def download(self, array: Array, blocking: bool) -> Array:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        with selecting(array.data.device_id):
            # Packed here, because `get` would do it in a way that forgets `Stream.use()`.
            packed = array if array.flags.c_contiguous else array.copy(order="C")
            if blocking:
                return packed.get()
            return packed.get(out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)

    def copy_across(self, array: Array, device: Device) -> Array:
        copy = cupy.empty(array.shape, array.dtype)
        if array.size:
            copy.data.copy_from_device_async(array.data, array.nbytes)
        return copy

    def any_of_each(self, flags: Sequence[Array]) -> Array:
        return any_of_each(flags)

    def new_capture(self, home: BackendStream) -> CudaCapture:
        return CudaCapture(home)

    def stamp(self, stream: BackendStream) -> Stamp | None:
        try:
            return CudaStamp(stream)
        except (DeviceError, MemoryError):
            return None

    def special_function(self, name: str) -> Callable[..., Array] | None:
        return getattr(importlib.import_module("cupyx.scipy.special"), name, None)
