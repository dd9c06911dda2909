"""Device names, and the back ends that stand behind them."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from anabranch.devices.errors import DeviceError, WrongDevice
from anabranch.devices.registry import accelerators, load_backend, registered

if TYPE_CHECKING:
    from anabranch.devices.backend import Backend

_NAME = re.compile(r"(\w+)(?::([0-9]{1,4}))?")


class Device:
    """A place where arrays live: `"cpu"`, `"cuda:1"` or `"sim:0"`. An int means that GPU.

    Naming a device needs no hardware, so a graph can mention GPUs that `placement` later maps
    elsewhere. Using an absent one raises `DeviceError`. A device equals its name.
    """

    __slots__ = ("_name", "_usable", "index", "kind")
    _known: ClassVar[dict[str, Device]] = {}

    kind: str
    index: int
    _name: str
    _usable: Backend | None

    def __new__(cls, name: DeviceLike) -> Device:
        if isinstance(name, Device):
            return name
        # Anything else goes by its text, which is how a torch.device gets in.
        text = f"cuda:{name}" if type(name) is int else str(name)
        if known := cls._known.get(text):
            return known
        match = _NAME.fullmatch(text)
        if not match or match[1] not in registered:
            *others, last = [repr(kind if kind == "cpu" else f"{kind}:N") for kind in registered]
            raise WrongDevice(f"{name!r} is no device: expected {', '.join(others)} or {last}")
        kind, index = match[1], 0 if match[1] == "cpu" else int(match[2] or 0)
        if (count := registered[kind].simulated) and index >= count:
            raise WrongDevice(f"there is no {text}: use {kind}:0 to {kind}:{count - 1}")
        device = super().__new__(cls)
        device.kind, device.index, device._usable = kind, index, None
        device._name = "cpu" if kind == "cpu" else f"{kind}:{index}"
        # setdefault keeps one object per device under a race, so `is` compares devices.
        return cls._known.setdefault(device._name, device)

    @property
    def xp(self) -> Any:
        """The array namespace: NumPy, CuPy or the simulator's."""
        return backend_of(self).namespace(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self._name)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (self._name,)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"


DeviceLike: TypeAlias = Device | str | int

CPU = Device("cpu")


def backend_of(device: Device) -> Backend:
    """The back end of `device`. Raises `DeviceError` if the device is not there."""
    if device._usable is None:
        backend = load_backend(device.kind)
        backend.require(device)
        backend.devices_in_use[device] = None
        device._usable = backend
    return device._usable


def is_cuda(xp: Any) -> bool:
    """Whether an array namespace is CuPy itself, and so can run kernels of our own."""
    return bool(xp.__name__ == "cupy")


def device_of(value: object) -> Device | None:
    """The accelerator that holds `value`, or None unless it is an accelerator's array."""
    for backend in accelerators():
        if isinstance(value, backend.array_type):
            return backend.device_of(value)
    return None


def available_devices() -> list[Device]:
    """The CPU and every GPU present. The simulated devices always exist and are not listed."""
    found: list[Device] = []
    for kind, entry in list(registered.items()):
        with contextlib.suppress(DeviceError):
            count = 0 if entry.simulated else load_backend(kind).count()
            found += [Device(f"{kind}:{index}") for index in range(count)]
    return found
