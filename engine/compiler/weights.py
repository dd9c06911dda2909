"""A program's constants, each put once on every device that reads it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease


def snapshot(constants: Mapping[str, Any]) -> dict[str, Any]:
    """Read-only constants. Those that their owner could still change are copied."""
    frozen: dict[int, Any] = {}
    for array in constants.values():
        if id(array) not in frozen:
            frozen[id(array)] = np.array(array) if array.flags.writeable else array
            frozen[id(array)].flags.writeable = False
    return {name: frozen[id(array)] for name, array in constants.items()}


class Weights:
    def __init__(self, constants: Mapping[str, Any]) -> None:
        self._constants = constants
        self._placed: dict[tuple[int, Device], Any] = {}
        self.fence: Fence | None = None  # Every run follows the uploads.

    def get(self, name: str, device: Device) -> Any:
        host = self._constants[name]
        key = (id(host), device)  # Tied weights are one array under several names.
        if key not in self._placed:
            self._placed[key] = host if device is CPU else self._upload(host, device)
        return self._placed[key]

    def _upload(self, host: Any, device: Device) -> Any:
        with Lease(None, device=device) as lease:
            array, _ = backend_of(device).upload(host, device, blocking=True)
        self.fence = merge_fences([self.fence, Fence(lease.fence.events)])
        for event in lease.fence.events:
            event.inherited = True  # Or the first run would keep to this stream, busy or not.
        return array
