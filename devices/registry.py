"""The one table of back ends, and the signs that any is in use.

Until one is, futures look for no arrays and record no events. `has_streams` tells, and the hottest
paths write its test out, since a call would add a tenth to the life of a future.
"""

from __future__ import annotations

import contextlib
import importlib
from sys import modules
from typing import TYPE_CHECKING, NamedTuple

from anabranch.devices.errors import DeviceError

if TYPE_CHECKING:
    from anabranch.devices.backend import Backend

SIM_DEVICES = 8
# A user may import these first, and have work on a GPU before any back end is loaded.
ARRAY_LIBRARY, TENSOR_LIBRARY = "cupy", "torch"

# Flags, as lists, which are the quickest thing to ask.
own_streams: list[None] = []  # A stream may have work, even if `ARRAY_LIBRARY` is not imported.
unwatched: list[None] = [None]  # `watch_tensor_library` is yet to be called.
tensors_on_gpu: list[None] = []


class Registration(NamedTuple):
    module: str
    simulated: int | None
    if_missing: str


registered: dict[str, Registration] = {"cpu": Registration("anabranch.devices.cpu", None, "{}")}
_signs: list[tuple[str, str]] = []  # A module, and the kind of device that is in use once it is.
_loaded: dict[str, Backend] = {}


def register(
    kind: str,
    module: str,
    *,
    library: str | None = None,
    simulated: int | None = None,
    if_missing: str = "the back end cannot be imported: {}",
) -> None:
    """Make `kind:0`, `kind:1` and so on the names of devices. Nothing is imported yet.

    Args:
        module: It has the `Backend`, as `BACKEND`.
        library: A module that can make its arrays while `module` is not imported.
        simulated: For devices that need no hardware, and so are not listed: how many there are.
        if_missing: What to say if `module` cannot be imported, with `{}` for the reason.
    """
    if kind in registered or not kind.isidentifier():
        raise ValueError(f"{kind!r} cannot name a new kind of device")
    _signs.append((library or module, kind))
    registered[kind] = Registration(module, simulated, if_missing)
    if library not in (None, ARRAY_LIBRARY):
        # The hottest paths look for one library: a test of several takes twice as long.
        own_streams[:] = [None]


register(
    "cuda",
    "anabranch.devices.cuda",
    library=ARRAY_LIBRARY,
    if_missing="CUDA needs CuPy, which cannot be imported ({}). Install Anabranch with its "
    "'cuda12' or 'cuda13' extra, or try the simulated device 'sim:0'.",
)
register("sim", "anabranch.devices.sim", simulated=SIM_DEVICES)


def load_backend(kind: str) -> Backend:
    """Import a back end at its first use."""
    if kind not in _loaded:
        try:
            _loaded[kind] = importlib.import_module(registered[kind].module).BACKEND
        except ImportError as error:
            raise DeviceError(registered[kind].if_missing.format(error)) from error
    return _loaded[kind]


def accelerators() -> list[Backend]:
    """The back ends whose arrays can exist in this process. It imports no array library."""
    found = []
    for sign, kind in _signs:
        if sign in modules and modules.get(sign) is not None:
            found.append(_loaded.get(kind) or load_backend(kind))
    return found


def has_streams() -> bool:
    """Whether any stream may have work."""
    return bool(own_streams) or ARRAY_LIBRARY in modules


def watch_tensor_library() -> None:
    """Once it is imported: count streams as in use from the moment that it first uses a GPU."""
    with contextlib.suppress(AttributeError):  # Another thread is still importing it.
        modules[TENSOR_LIBRARY].cuda._lazy_call(_note_tensors_on_gpu)
        unwatched.clear()


def _note_tensors_on_gpu() -> None:
    tensors_on_gpu.append(None)
    own_streams.append(None)
