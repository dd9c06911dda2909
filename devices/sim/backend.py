"""The simulator behind the back-end contract."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from anabranch.devices.backend import Array, Backend, BackendStream, Event, Stamp
from anabranch.devices.device import Device
from anabranch.devices.registry import SIM_DEVICES
from anabranch.devices.sim import clocks
from anabranch.devices.sim.array import SimArray, launch, log
from anabranch.devices.sim.capture import SimCapture, side_streams
from anabranch.devices.sim.clocks import SimEvent, SimStream, machine, merged
from anabranch.devices.sim.memory import Block, allocate
from anabranch.devices.sim.namespace import Namespace
from anabranch.devices.sim.surface import SURFACE
from anabranch.devices.sim.timing import SimStamp

_namespace = cache(Namespace)
_stream_numbers = itertools.count(1)


def _copy_in(data: Any, device: Device, name: str, reads: list[SimArray]) -> SimArray:
    stream = clocks.current_backend_stream(device)
    copy = np.array(data, None if data.dtype.isnative else data.dtype.newbyteorder("="), order="C")
    array = SimArray(copy, allocate(stream, copy.nbytes))
    log(stream, name, reads, [array])
    return array


class SimBackend(Backend):
    library_name = "CuPy"  # It refuses what that would.
    array_type = SimArray
    prefers_warm_streams = False  # Spreading work over streams exposes more missing events.

    def count(self) -> int:
        return SIM_DEVICES

    def namespace(self, device: Device) -> Any:
        return _namespace(device)

    def new_stream(self, device: Device) -> BackendStream:
        return SimStream(device, next(_stream_numbers))

    def current_backend_stream(self, device: Device) -> BackendStream:
        return clocks.current_backend_stream(device)

    def default_stream(self, device: Device) -> BackendStream:
        return clocks.default_stream(device)

    def current_work(self) -> Sequence[Event]:
        """Every submit and `then` asks, and mostly nothing has changed."""
        thread = clocks.host.thread
        state = (machine.changes, *thread.current.values())
        if state != thread.last_work[0]:
            thread.last_work = (state, super().current_work())
        return thread.last_work[1]

    def device_of(self, array: Array) -> Device:
        device: Device = array.device
        return device

    def memory_of(self, array: Array) -> object:
        return array._block

    def address_of(self, array: Array) -> int:
        return array._data.__array_interface__["data"][0]  # type: ignore[no-any-return]

    def upload(self, host: Array, device: Device, blocking: bool) -> tuple[Array, object]:
        array = _copy_in(host, device, "a copy from the host", [])
        return array, None

    def download(self, array: Array, blocking: bool) -> Array:
        if blocking:
            return array.get()
        stream = clocks.current_backend_stream(array.device)
        log(stream, "a copy to the host", [array], [])
        # Garbage until the stream gets here, so that reading too early gives a wrong answer.
        host = np.ndarray(array.shape, array.dtype, bytearray(b"\xff") * array.nbytes)
        machine.on_arrival(stream, partial(np.copyto, host, array._data.copy()))
        return host

    def copy_across(self, array: Array, device: Device) -> Array:
        return _copy_in(array._data, device, "a copy between devices", [array])

    def released(self, held: Iterable[object], event: Event) -> None:
        assert isinstance(event, SimEvent)
        with machine.lock:
            stream = event.source
            if stream.id[1] and not stream.is_users:
                # Work on our own streams also holds what cannot be listed, such as closures.
                # The branches of its replays count as its own work.
                sides = {s.id: event.clock.get(s.id, 0) for s in side_streams.get(stream, ())}
                machine.let_go = merged(machine.let_go, sides | {stream.id: event._order})
            before = after = None
            for thing in held:
                block = thing._block if type(thing) is SimArray else thing
                if type(block) is Block:
                    if after is None or block.finished is not before:  # A group shares one clock.
                        before, after = block.finished, merged(event.clock, block.finished)
                    block.finished = after

    def hand_off(self) -> Event | None:
        return clocks.host.thread.hand_off()

    def new_capture(self, home: BackendStream) -> SimCapture:
        return SimCapture(home)

    def stamp(self, stream: BackendStream) -> Stamp | None:
        return SimStamp(stream)

    def special_function(self, name: str) -> Callable[..., Array] | None:
        if name not in ("erf", "erfc"):  # Those need no SciPy.
            ufunc = getattr(sys.modules.get("scipy.special"), name, None)
            if ufunc is None or name not in SURFACE["cupyx.scipy.special"]:
                return None
            return lambda *arrays: launch(name, ufunc, arrays)
        exact = np.vectorize(getattr(math, name), otypes=[float])
        return lambda x: launch(name, lambda data: exact(data).astype(data.dtype), (x,))
