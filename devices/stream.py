"""Streams, and each thread's current device and stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from anabranch.devices.backend import BackendStream, Event
from anabranch.devices.device import CPU, Device, DeviceLike, backend_of
from anabranch.devices.lifetime import note_user_stream
from anabranch.devices.registry import accelerators
from anabranch.devices.structure import Opaque


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[BackendStream, Any, object]] = []
        self.used: dict[Device, BackendStream] | None = None


_entered = _Entered()


def enter(stream: BackendStream, keep_alive: object = None) -> None:
    """Make `stream` and its device current on this thread, until the matching `leave()`."""
    _entered.stack.append((stream, stream.enter(), keep_alive))


def leave() -> None:
    stream, token, _ = _entered.stack.pop()
    stream.leave(token)


def note_streams_in(used: dict[Device, BackendStream] | None) -> dict[Device, BackendStream] | None:
    """Have `used` collect the streams that this thread gets arrays on. Returns what did before."""
    outer, _entered.used = _entered.used, used
    return outer


def stream_for_arrays(device: Device) -> BackendStream:
    """The current stream, for a thread that will soon have arrays there and may queue kernels."""
    stream = current_backend_stream(device)
    if _entered.used is not None and not stream.is_users:
        _entered.used[device] = stream
    return stream


def entered_device() -> Device:
    """The device of this thread's innermost `with stream:`."""
    stack = _entered.stack
    return stack[-1][0].device if stack else CPU


def current_backend_stream(device: Device) -> BackendStream:
    return backend_of(device).current_backend_stream(device)


def wait_for(stream: BackendStream, event: Event) -> None:
    """Order `stream` after `event`. Between two back ends only the host can carry the order."""
    if event.source is stream:
        return
    if stream.device is CPU or stream.device.kind == event.source.device.kind:
        stream.wait(event)
    else:
        event.synchronize()


class Stream(Opaque):
    """An ordered queue of work on one device. Different streams run concurrently.

    `with stream:` makes it and its device current. That belongs to the thread, so never
    `await` inside the block.
    """

    __slots__ = ("__weakref__", "backend_stream")

    def __init__(self, device: DeviceLike) -> None:
        device = Device(device)
        self._adopt(backend_of(device).new_stream(device))
        self.backend_stream.is_users = True
        note_user_stream(self.backend_stream)

    def _adopt(self, stream: BackendStream) -> None:
        self.backend_stream = stream
        stream.handle = weakref.ref(self)

    @property
    def device(self) -> Device:
        """The device that it belongs to."""
        return self.backend_stream.device

    @property
    def native(self) -> Any:
        """The `cupy.cuda.Stream` behind a CUDA stream; None on other devices."""
        return self.backend_stream.native

    def record(self) -> Event:
        """Return an event that fires once the work queued so far has finished."""
        return self.backend_stream.record()

    def wait(self, event: Event) -> None:
        """Order later work after `event`.

        The host does not wait, unless this is an accelerator's stream and the event comes from
        another kind of device.
        """
        if not isinstance(event, Event):
            raise TypeError(f"expected an Event from Stream.record(), got {type(event).__name__}")
        wait_for(self.backend_stream, event)

    def synchronize(self, timeout: float | None = None) -> None:
        """Sleep until the work queued so far has finished, and raise its first error."""
        self.backend_stream.synchronize(timeout)

    def submit(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Run `fn(*args)` in stream order, with this stream current.

        On the CPU it runs later, on the stream's thread, and the next `synchronize` raises its
        error. On an accelerator it runs now, on your thread, and its kernels are queued.
        """

        def job() -> None:
            with self:
                fn(*args, **kwargs)

        self.backend_stream.submit(job)

    def __enter__(self) -> Stream:
        enter(self.backend_stream, self)
        return self

    def __exit__(self, *exception: object) -> None:
        leave()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.backend_stream is self.backend_stream

    def __hash__(self) -> int:
        return hash(self.backend_stream)

    def __repr__(self) -> str:
        return f"<{self.backend_stream}>"


def current_device() -> Device:
    """The device of the innermost `with stream:`, or the GPU chosen through CuPy, or the CPU."""
    device = entered_device()
    for backend in accelerators():
        device = backend.selected_device(device)
    return device


def current_stream(device: DeviceLike | None = None) -> Stream:
    """This thread's current stream on `device`, by default on the current device."""
    backend_stream = current_backend_stream(current_device() if device is None else Device(device))
    stream: Stream | None = backend_stream.handle()
    if stream is None:
        stream = object.__new__(Stream)
        stream._adopt(backend_stream)
    return stream
