"""Streams, and each thread's current device and stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from anabranch.devices.backend import Event, Lane
from anabranch.devices.device import CPU, Device, DeviceLike, accelerators, backend_of
from anabranch.devices.lifetime import note_user_lane
from anabranch.devices.structure import Opaque


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Lane, Any, object]] = []
        self.used: dict[Device, Lane] | None = None


_entered = _Entered()


def enter(lane: Lane, keep_alive: object = None) -> None:
    """Make `lane` and its device current on this thread, until the matching `leave()`."""
    _entered.stack.append((lane, lane.enter(), keep_alive))


def leave() -> None:
    lane, token, _ = _entered.stack.pop()
    lane.leave(token)


def note_streams_in(used: dict[Device, Lane] | None) -> dict[Device, Lane] | None:
    """Have `used` collect the streams that this thread gets arrays on. Returns what did before."""
    outer, _entered.used = _entered.used, used
    return outer


def lane_for_arrays(device: Device) -> Lane:
    """`current_lane`, for a thread that is about to have arrays there, and may queue kernels."""
    lane = current_lane(device)
    if _entered.used is not None and not lane.is_users:
        _entered.used[device] = lane
    return lane


def entered_device() -> Device:
    """The device of this thread's innermost `with stream:`."""
    stack = _entered.stack
    return stack[-1][0].device if stack else CPU


def current_lane(device: Device) -> Lane:
    return backend_of(device).current_lane(device)


def wait_for(lane: Lane, event: Event) -> None:
    """Order `lane` after `event`. Between two back ends only the host can carry the order."""
    if event._source is lane:
        return
    if lane.device is CPU or lane.device.kind == event._source.device.kind:
        lane.wait(event)
    else:
        event.synchronize()


class Stream(Opaque):
    """An ordered queue of work on one device. Different streams run concurrently.

    `with stream:` makes it and its device current. That belongs to the thread, so never
    `await` inside the block.
    """

    __slots__ = ("__weakref__", "_lane")

    def __init__(self, device: DeviceLike) -> None:
        device = Device(device)
        self._adopt(backend_of(device).new_lane(device))
        self._lane.is_users = True
        note_user_lane(self._lane)

    def _adopt(self, lane: Lane) -> None:
        self._lane = lane
        lane.handle = weakref.ref(self)

    @property
    def device(self) -> Device:
        """The device that it belongs to."""
        return self._lane.device

    @property
    def native(self) -> Any:
        """The `cupy.cuda.Stream` behind a CUDA stream; None on other devices."""
        return self._lane.native

    def record(self) -> Event:
        """Return an event that fires once the work queued so far has finished."""
        return self._lane.record()

    def wait(self, event: Event) -> None:
        """Order later work after `event`.

        The host does not wait, unless this is an accelerator's stream and the event comes from
        another kind of device.
        """
        if not isinstance(event, Event):
            raise TypeError(f"expected an Event from Stream.record(), got {type(event).__name__}")
        wait_for(self._lane, event)

    def synchronize(self, timeout: float | None = None) -> None:
        """Sleep until the work queued so far has finished, and raise its first error."""
        self._lane.synchronize(timeout)

    def submit(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Run `fn(*args)` in stream order, with this stream current.

        On the CPU it runs later, on the stream's thread, and the next `synchronize` raises its
        error. On an accelerator it runs now, on your thread, and its kernels are queued.
        """

        def job() -> None:
            with self:
                fn(*args, **kwargs)

        self._lane.submit(job)

    def __enter__(self) -> Stream:
        enter(self._lane, self)
        return self

    def __exit__(self, *exception: object) -> None:
        leave()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._lane is self._lane

    def __hash__(self) -> int:
        return hash(self._lane)

    def __repr__(self) -> str:
        return f"<{self._lane}>"


def current_device() -> Device:
    """The device of the innermost `with stream:`, or the GPU chosen through CuPy, or the CPU."""
    device = entered_device()
    for backend in accelerators():
        device = backend.selected_device(device)
    return device


def current_stream(device: DeviceLike | None = None) -> Stream:
    """This thread's current stream on `device`, by default on the current device."""
    lane = current_lane(current_device() if device is None else Device(device))
    stream: Stream | None = lane.handle()
    if stream is None:
        stream = object.__new__(Stream)
        stream._adopt(lane)
    return stream
