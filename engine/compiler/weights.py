"""A program's constants, each put once on every device that reads it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device, to_host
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
    def __init__(self, constants: Mapping[str, Any], written: Collection[str]) -> None:
        self._constants = constants
        self.written = written
        self._placed: dict[tuple[int, Device], Any] = {}
        self.fence: Fence | None = None  # Every run follows the uploads.

    def get(self, name: str, device: Device) -> Any:
        host = self._constants[name]
        key = (id(host), device)  # Tied weights are one array under several names.
        if key not in self._placed:
            if device is not CPU:
                self._placed[key] = self._upload(host, device)
            else:
                self._placed[key] = np.array(host) if name in self.written else host
        return self._placed[key]

    def restore(self, after: Fence | None, values: Mapping[str, Any] | None = None) -> Fence | None:
        """Give the written ones these values or their first. In place, for the bound plan."""
        if values is None:
            values = {name: self._constants[name] for name in self.written}
        initial = {id(self._constants[name]): array for name, array in values.items()}
        for (key, device), array in self._placed.items():
            if key in initial and device is not CPU:
                with Lease(after, device=device) as lease:
                    fresh, _ = backend_of(device).upload(initial[key], device, blocking=True)
                    array[...] = fresh
                after = merge_fences([after, Fence(lease.fence.events)])
            elif key in initial:
                array[...] = initial[key]
        return after

    def current(self) -> dict[str, Any]:
        """Host copies of the written ones, as `restore` takes them. No run may be under way."""
        if self.fence:
            self.fence.order_current_streams()
        names = {id(self._constants[name]): name for name in self.written}
        placed = self._placed.items()
        return {names[key]: np.array(to_host(array)) for (key, _), array in placed if key in names}

    def _upload(self, host: Any, device: Device) -> Any:
        with Lease(None, device=device) as lease:
            array, _ = backend_of(device).upload(host, device, blocking=True)
        self.fence = merge_fences([self.fence, Fence(lease.fence.events)])
        for event in lease.fence.events:
            event.inherited = True  # Or the first run would keep to this stream, busy or not.
        return array
