"""Finding the streams on which other libraries use their GPU arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from sys import modules
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda import runtime

from anabranch.devices.backend import Event, Lane
from anabranch.devices.device import Device, backend_of
from anabranch.devices.foreign import DLPACK_CUDA, cuda_interface_of
from anabranch.devices.holdings import Group
from anabranch.devices.pytorch import tensor_types
from anabranch.devices.structure import Opaque, find_arrays

if TYPE_CHECKING:
    from anabranch.devices.cuda.backend import CudaBackend


def foreign_in(value: object, backend: CudaBackend) -> Group | None:
    seen: dict[int, object] = {}
    find_arrays(value, (cupy.ndarray,), seen)
    candidates = [item for item in seen.values() if _may_be_an_array(type(item))]  # type: ignore[arg-type]
    found = [(item, device) for item in candidates if (device := _device_of(item))]
    return Foreign(found, backend) if found else None


@lru_cache(maxsize=1024)
def _may_be_an_array(kind: type) -> bool:
    if issubclass(kind, cupy.ndarray | np.ndarray | Opaque | type):
        return False
    names = ("__dlpack_device__", "__cuda_array_interface__")
    return bool(kind.__dictoffset__) or any(hasattr(kind, name) for name in names)


def _device_of(item: Any) -> Device | None:
    with contextlib.suppress(Exception):  # As for a tensor that has no memory.
        if hasattr(type(item), "__dlpack_device__"):
            kind, index = item.__dlpack_device__()
            return Device(int(index)) if kind in DLPACK_CUDA else None
        if (interface := cuda_interface_of(item)) and (address := interface["data"][0]):
            return Device(runtime.pointerGetAttributes(address).device)
    return None


class Foreign(Group):
    __slots__ = ("_arrays", "_backend", "_lanes_met", "devices")

    def __init__(self, arrays: list[tuple[Any, Device]], backend: CudaBackend) -> None:
        self._arrays, self._backend = arrays, backend
        self._lanes_met: dict[Lane, None] = {}  # So that a stream outlives what names it.
        self.devices = tuple(dict.fromkeys(device for _, device in arrays))
        for device in self.devices:
            backend_of(device)  # It counts as in use from now on.

    def _lane_named_by(self, array: Any, device: Device) -> Lane | None:
        if isinstance(array, tensor_types()):
            pointer = modules["torch"].cuda.current_stream(device.index).cuda_stream
            return self._backend.lane_at(device, pointer)
        if (pointer := (cuda_interface_of(array) or {}).get("stream")) is None:
            return None
        self._lanes_met[lane := self._backend.lane_at(device, pointer)] = None
        return lane

    def library_lanes(self) -> Iterable[Lane]:
        default = self._backend.default_lane
        return {self._lane_named_by(*entry) or default(entry[1]) for entry in self._arrays}

    def library_work(self) -> Sequence[Event]:
        lanes: dict[Lane, None] = {}
        followers: dict[Device, Any] = {}
        for array, device in self._arrays:
            lane = self._lane_named_by(array, device)
            if hasattr(type(array), "__dlpack__") and not isinstance(array, tensor_types()):
                # DLPack names no stream, but makes the one that it is given wait for its own.
                follower: Any = followers.get(device) or self._backend.new_lane(device)
                followers[device], lanes[follower] = follower, None
                with follower.selected():
                    array.__dlpack__(stream=follower.native.ptr)
            else:
                lane = lane or self._backend.default_lane(device)
            if lane:
                lanes[lane] = None
        return [lane.record_or_finish() for lane in lanes]

    def lend(self, to_any_user_stream: bool) -> None:
        for array, device in self._arrays:
            if isinstance(array, tensor_types()):
                array.record_stream(modules["torch"].cuda.current_stream(device.index))
