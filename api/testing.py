"""Controls for testing stream code on the simulated devices `sim:0` to `sim:7`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from anabranch.devices import Device, DeviceLike, Stream
from anabranch.devices.errors import WrongDevice
from anabranch.devices.sim.array import launch
from anabranch.devices.sim.clocks import SimStream, machine

__all__ = ["hold", "inject_fault", "kernel"]


def _simulated(device: DeviceLike) -> Device:
    device = Device(device)
    if device.kind != "sim":
        raise WrongDevice(f"this works on simulated devices only, not on {device}")
    return device


def hold(stream_or_device: Stream | DeviceLike) -> AbstractContextManager[None]:
    """Keep new events of a stream, or of all streams of a device, pending inside the block.

    So are the events of any stream that waits for those. A host wait on one of them blocks, as it
    would behind a long kernel.
    """
    if not isinstance(stream_or_device, Stream):
        return machine.hold(_simulated(stream_or_device), None)
    device, stream = _simulated(stream_or_device.device), stream_or_device.backend_stream
    assert isinstance(stream, SimStream)
    return machine.hold(device, stream)


def inject_fault(device: DeviceLike, error: BaseException) -> AbstractContextManager[None]:
    """Fail `device` inside the block: its pending futures, launches and waits all get `error`."""
    if not isinstance(error, BaseException):
        raise TypeError(f"expected an exception instance, got {error!r}")
    return machine.fault(_simulated(device), error)


def kernel(fn: Callable[..., Any], writes: Iterable[int | str] = ()) -> Callable[..., Any]:
    """Make a NumPy function run on simulated arrays as one launch, like your own CUDA kernel.

    `writes` gives the positions or keywords of the arguments that it writes. It reads the others.
    """
    written = list(writes)
    name = getattr(fn, "__name__", "a kernel")

    @wraps(fn)
    def launch_kernel(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        if missing := [key for key in written if key not in arguments]:
            raise TypeError(f"{name} is declared to write argument {missing[0]!r}, but got none")
        return launch(name, fn, args, kwargs, [arguments[key] for key in written], is_opaque=True)

    return launch_kernel
