"""Device names, and the back ends that stand behind them."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from anabranch.devices.errors import DeviceError, WrongDevice

if TYPE_CHECKING:
    from anabranch.devices.backend import Backend

SIM_DEVICES = 8
SIM_MODULE = "anabranch.devices.sim"

_NAME = re.compile(r"(cpu|cuda|sim)(?::([0-9]{1,4}))?")
_backends: dict[str, Backend] = {}

# Not empty once the simulator or a CPU stream is in use. A list is the quickest thing to ask.
own_streams: list[None] = []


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
        if not match:
            raise WrongDevice(f"{name!r} is no device: expected 'cpu', 'cuda:N' or 'sim:N'")
        kind, index = match[1], 0 if match[1] == "cpu" else int(match[2] or 0)
        if kind == "sim" and index >= SIM_DEVICES:
            raise WrongDevice(f"there is no {text}: use sim:0 to sim:{SIM_DEVICES - 1}")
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


def load_backend(kind: str) -> Backend:
    """Import a back end at its first use."""
    if kind not in _backends:
        try:
            module = importlib.import_module(f"anabranch.devices.{kind}")
        except ImportError as error:
            raise DeviceError(
                f"CUDA needs CuPy, which cannot be imported ({error}). Install Anabranch with its "
                "'cuda12' or 'cuda13' extra, or try the simulated device 'sim:0'."
            ) from error
        _backends[kind] = module.BACKEND
    return _backends[kind]


def backend_of(device: Device) -> Backend:
    """The back end of `device`. Raises `DeviceError` if the device is not there."""
    if device._usable is None:
        backend = load_backend(device.kind)
        backend.require(device)
        backend.devices_in_use[device] = None
        device._usable = backend
    return device._usable


def accelerators() -> list[Backend]:
    """The back ends whose arrays can exist in this process. Loads neither CuPy nor `sim`."""
    modules = sys.modules
    found = [load_backend("sim")] if SIM_MODULE in modules else []
    if modules.get("cupy") is not None:
        found.append(load_backend("cuda"))
    return found


def is_cuda(xp: Any) -> bool:
    """Whether an array namespace is CuPy itself, and so can run kernels of our own."""
    return bool(xp.__name__ == "cupy")


def has_streams() -> bool:
    """Whether any stream may have work. The hottest paths write this out."""
    return bool(own_streams) or "cupy" in sys.modules


def device_of(value: object) -> Device | None:
    """The accelerator that holds `value`, or None unless it is an accelerator's array."""
    for backend in accelerators():
        if isinstance(value, backend.array_type):
            return backend.device_of(value)
    return None


def available_devices() -> list[Device]:
    """The CPU and every GPU present. The simulated devices always exist and are not listed."""
    try:
        gpus = load_backend("cuda").count()
    except DeviceError:
        gpus = 0
    return [CPU, *map(Device, range(gpus))]
