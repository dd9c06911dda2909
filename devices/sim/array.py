"""Simulated device arrays, and the launch that logs an operation on them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anabranch.devices.device import Device
from anabranch.devices.errors import WrongDevice
from anabranch.devices.sim import indexing
from anabranch.devices.sim.clocks import SimStream, current_backend_stream, machine
from anabranch.devices.sim.memory import Block, allocate
from anabranch.devices.sim.surface import require_keywords, require_name
from anabranch.devices.stream import entered_device
from anabranch.devices.structure import Opaque, map_leaves

_WRITING_METHODS = frozenset({"fill", "partition", "put", "sort"})
_WAITING_METHODS = frozenset({"compress", "nonzero"})


class SimArray(Opaque, NDArrayOperatorsMixin):
    """An array on a simulated device. Like CuPy's, it never turns into NumPy's by itself."""

    __slots__ = ("__weakref__", "_block", "_data", "base")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, data: Any, block: Block, base: SimArray | None = None) -> None:
        self._data = data
        self._block = block
        self.base = base

    def _view(self, data: Any) -> SimArray:
        return SimArray(data, self._block, self if self.base is None else self.base)

    @property
    def device(self) -> Device:
        return self._block.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        require_name("ndarray", name)
        if callable(getattr(np.ndarray, name)):
            return partial(self._call_method, name)
        if name in ("T", "mT", "real", "imag"):
            return launch(name, operator.attrgetter(name), (self,))
        if name in ("data", "flat"):
            raise AttributeError(f"the simulator cannot follow accesses through .{name}")
        return getattr(self._data, name)

    def _call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        require_keywords("ndarray", name, kwargs)
        method = indexing.METHODS.get(name) or getattr(np.ndarray, name)
        if name in ("item", "tolist", "tobytes", "dump", "dumps", "tofile"):
            return method(self.get(), *args, **kwargs)
        writes = [self] if name in _WRITING_METHODS else out_among(name, (self, *args))
        return launch(name, method, (self, *args), kwargs, writes, waits=name in _WAITING_METHODS)

    def get(
        self, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> Any:
        """Copy to the host on `stream` or the current one, and wait for it."""
        backend_stream = stream.backend_stream if stream else current_backend_stream(self.device)
        log(backend_stream, "a copy to the host", [self], [])
        host = np.array(self._data, order=order)
        if out is not None and not blocking:
            machine.on_arrival(backend_stream, partial(np.copyto, out, host))
            return out
        backend_stream.synchronize(None)
        if out is not None:
            out[...] = host
        return host if out is None else out

    def set(self, arr: Any, stream: Any = None) -> None:
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError(f"set needs a host array of shape {self.shape} and dtype {self.dtype}")
        log(
            stream.backend_stream if stream else current_backend_stream(self.device),
            "a copy from the host",
            [],
            [self],
        )
        self._data[...] = arr

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a device array does not convert to NumPy implicitly: use to_host()")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self.device.xp, ufunc.__name__, None)
        if function is None:
            return NotImplemented
        return (function if method == "__call__" else getattr(function, method))(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        target = self.device.xp
        for part in [*function.__module__.split(".")[1:], function.__name__]:
            target = getattr(target, part, None)
        return NotImplemented if target is None else target(*args, **kwargs)

    def _basic_view(self, index: Any) -> SimArray | None:
        parts = index if isinstance(index, tuple) else (index,)
        basic = (int, np.integer, slice, type(None), type(...))
        if not all(isinstance(part, basic) and not isinstance(part, bool) for part in parts):
            return None
        # The ellipsis keeps a single element a view, as it is in CuPy.
        return self._view(self._data[parts if ... in parts else (*parts, ...)])

    def __getitem__(self, index: Any) -> Any:
        view = self._basic_view(index)
        if view is not None:
            return view
        index, has_mask = self._on_device(index)
        return launch("indexing", indexing.get_item, (self, index), waits=has_mask)

    def __setitem__(self, index: Any, value: Any) -> None:
        target, has_mask = self._basic_view(index), False
        if target is None:
            target, (index, has_mask) = self, self._on_device(index)
        else:
            index = ...
        launch(
            "assignment", indexing.set_item, (target, index, value), {}, [target], waits=has_mask
        )

    def _on_device(self, index: Any) -> tuple[Any, bool]:
        """CuPy uploads host indices. It waits to count a mask's true elements."""
        parts = [
            self.device.xp.asarray(part) if isinstance(part, np.ndarray) else part
            for part in (index if isinstance(index, tuple) else (index,))
        ]
        return tuple(parts), any(isinstance(p, SimArray) and p.dtype == bool for p in parts)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[SimArray]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __complex__(self) -> complex:
        return complex(self.get())

    def __format__(self, spec: str) -> str:
        return format(self.get(), spec) if spec else repr(self)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __repr__(self) -> str:
        # Showing the values would be a host wait, and would hide the race being debugged.
        return f"<{self.dtype} array of shape {self.shape} on {self.device}>"


@cache
def _position_of_out(name: str) -> int | None:
    function = getattr(np, name, None)
    if isinstance(function, np.ufunc):
        return function.nin
    if name in ("dot", "concatenate"):  # Written in C, so they have no signature in old NumPy.
        return 2
    code = getattr(getattr(function, "_implementation", None), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return names.index("out") if "out" in names else None


def out_among(name: str, args: Sequence[Any]) -> list[SimArray]:
    """The `out` of NumPy's function or method `name`, if it was given by position."""
    position = _position_of_out(name)
    return [] if position is None else [out for out in args[position:][:1] if out is not None]


def _call_site() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("anabranch.devices", "numpy")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"


def log(
    stream: SimStream, name: str, reads: Sequence[SimArray], writes: Sequence[SimArray]
) -> None:
    what = f"{name} at {_call_site()}"
    with machine.lock:
        tick = machine.last_access[stream.id] = stream.tick()
        for array in reads:
            array._block.access(stream, tick, array._data, False, what)
        for array in writes:
            array._block.access(stream, tick, array._data, True, what)


def _device_for(name: str, arrays: Sequence[SimArray], default: Device | None) -> Device:
    devices = {array.device for array in arrays}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise WrongDevice(f"{name} got arrays on {listed}: move them with to_device() first")
    device = devices.pop() if devices else default or entered_device()
    if device.kind != "sim":
        raise WrongDevice(f"{name} got no simulated array, and no simulated device is current")
    return device


def launch(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    writes: Sequence[SimArray] = (),
    *,
    device: Device | None = None,
    waits: bool = False,
    reads_arguments: bool = True,
    fills_result: bool = True,
    is_opaque: bool = False,
) -> Any:
    """Run a NumPy function on simulated arrays, as one operation on the current stream."""
    arrays: list[SimArray] = []

    def unwrap(item: Any) -> Any:
        if isinstance(item, SimArray):
            arrays.append(item)
            return item._data
        if isinstance(item, np.ndarray):
            raise TypeError(f"{name} got a NumPy array on a device: move it with to_device() first")
        return item

    kwargs = dict(kwargs or {})
    out = kwargs.get("out")
    writes = [*writes, *(x for x in (out if isinstance(out, tuple) else [out]) if x is not None)]
    host_args, host_kwargs = map_leaves((tuple(args), kwargs), unwrap)
    stream = current_backend_stream(_device_for(name, arrays, device))
    reads = [array for array in arrays if reads_arguments and not any(array is w for w in writes)]
    capture, compute = stream.capture, partial(function, *host_args, **host_kwargs)
    if capture:
        capture.admit(name, function, args, host_args)
    elif writes:
        _require_current(name, stream)
        log(stream, name, reads, writes)  # First, so that a refused write changes nothing.
    with np.errstate(all="ignore"):  # A GPU gives no floating-point warnings.
        result = capture.dry_run(compute, writes) if capture else compute()

    fresh: list[SimArray] = []
    targets: list[Any] = []  # For each array in the result, its new memory if it has any.

    def wrap(item: Any) -> Any:
        if not isinstance(item, np.ndarray | np.generic):
            return item
        targets.append(None)
        for array in arrays:
            if item is array._data:
                return array
        for array in arrays:
            if isinstance(item, np.ndarray) and np.may_share_memory(item, array._data):
                return array._view(item)
        if item.dtype.hasobject or item.dtype.kind in "SUMm":
            raise ValueError(f"{name}: devices do not support the dtype {item.dtype}")
        data = targets[-1] = np.asarray(item)
        block = capture.allocate(data) if capture else allocate(stream, data.nbytes)
        fresh.append(SimArray(data, block))
        return fresh[-1]

    wrapped = map_leaves(result, wrap)
    if capture:
        if fills_result and (fresh or writes or is_opaque):
            capture.append(stream, name, compute, reads, [*writes, *fresh], targets)
    elif fresh or (is_opaque and not writes):  # Or else it wrote in place, or only made a view.
        if arrays:
            _require_current(name, stream)
        log(stream, name, () if writes else reads, fresh if fills_result else ())
    if waits:
        stream.synchronize(None)
    return wrapped


def _require_current(name: str, stream: SimStream) -> None:
    current = entered_device()
    if current.kind == "sim" and current is not stream.device:
        raise WrongDevice(f"{name} got arrays on {stream.device} while {current} is current")
