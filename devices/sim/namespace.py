"""The simulator's array namespace: the part of NumPy that CuPy has, as logged launches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices.device import Device
from anabranch.devices.errors import WrongDevice
from anabranch.devices.sim import indexing
from anabranch.devices.sim.array import SimArray, launch, out_among
from anabranch.devices.sim.surface import SURFACE, require_keywords, require_name
from anabranch.devices.structure import map_leaves

_WRITE_FIRST_ARGUMENT = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_WRITE_FIRST_ARGUMENT |= {"shuffle"}
_UPLOAD = {"array", "asanyarray", "asarray"}
_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like"}
# These launch nothing, and answer with host values.
_ON_THE_HOST = {"broadcast_shapes", "can_cast", "common_type", "iscomplexobj", "isfortran"}
_ON_THE_HOST |= {"isrealobj", "isscalar", "issubdtype", "may_share_memory", "min_scalar_type"}
_ON_THE_HOST |= {"ndim", "promote_types", "result_type", "shape", "shares_memory", "size"}
# CuPy reads a value back to size or check these results.
_WAIT_FOR_THE_DEVICE = {"argwhere", "bincount", "compress", "extract", "flatnonzero", "histogram"}
_WAIT_FOR_THE_DEVICE |= {"nanmax", "nanmin", "nonzero", "trim_zeros", "unique"}
_GIVE_DEVICE_SCALARS = {"allclose", "array_equal", "array_equiv", "count_nonzero"}
_NOT_SIMULATED = {"RandomState": "default_rng", "mgrid": "meshgrid", "ogrid": "meshgrid"}
_NOT_SIMULATED |= {"c_": "column_stack", "r_": "concatenate"}
_UFUNC_KEYWORDS = {"casting", "dtype", "out"}
_UFUNC_METHODS = {
    "accumulate": {"add", "multiply"},
    "reduce": {"add", "multiply"},
    "reduceat": {"add"},
    "at": {"add", "subtract", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"},
}


class Namespace:
    """Stands in for `cupy` or one of its sub-modules. New arrays go to its own device."""

    def __init__(self, device: Device, path: str = "cupy") -> None:
        self._device = device
        self._path = path
        self.__name__ = path.replace("cupy", str(device))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = self._find(name)
        setattr(self, name, found)
        return found

    def _find(self, name: str) -> Any:
        path = f"{self._path}.{name}"
        if path in SURFACE:
            return Namespace(self._device, path)
        if path == "cupy.ndarray":
            return SimArray
        if path == "cupy.asnumpy":
            return lambda array: array.get() if isinstance(array, SimArray) else np.asarray(array)
        if path == "cupy.random.default_rng":
            return partial(Generator, self._device)
        if path == "cupy.get_array_module":
            return lambda *xs: next((x.device.xp for x in xs if isinstance(x, SimArray)), np)
        require_name(self._path, name)
        if name in _NOT_SIMULATED:
            raise AttributeError(f"{path} is not simulated: use {_NOT_SIMULATED[name]} instead")
        original: Any = np
        for part in path.split(".")[1:]:
            original = getattr(original, part)
        if isinstance(original, np.ufunc) and not original.signature:
            return Ufunc(original, self._device)
        if callable(original) and not inspect.isclass(original):
            return partial(self._call, name, indexing.FUNCTIONS.get(name, original))
        return original

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        require_keywords(self._path, name, kwargs)
        if name in _ON_THE_HOST:
            args = map_leaves(args, lambda a: a._data if isinstance(a, SimArray) else a)
            return function(*args, **kwargs)
        if name in _UPLOAD and args:
            kwargs.pop("blocking", None)
            args = (map_leaves(args[0], self._upload), *args[1:])
        if name in _GIVE_DEVICE_SCALARS:
            function = partial(_as_array, function)
        if self._path == "cupy.random" and name != "randint" and "dtype" in kwargs:
            function = partial(_as_array, function, _dtype=kwargs.pop("dtype"))
        writes = out_among(name, args)
        if name in _WRITE_FIRST_ARGUMENT or (name == "nan_to_num" and not kwargs.get("copy", True)):
            writes = list(args[:1]) or [
                kwargs[key] for key in ("dst", "a", "arr", "x") if key in kwargs
            ]
        return launch(
            name,
            function,
            args,
            kwargs,
            writes,
            device=self._device,
            waits=name in _WAIT_FOR_THE_DEVICE or (name == "where" and len(args) == 1),
            reads_arguments=name not in _SHAPE_ONLY,
            fills_result=name not in ("empty", "empty_like"),
        )

    def _upload(self, item: Any) -> Any:
        if isinstance(item, SimArray) and item.device is not self._device:
            raise WrongDevice(f"use to_device() to copy from {item.device} to {self._device}")
        if isinstance(item, np.ndarray):
            return launch("a copy from the host", partial(np.array, item), (), device=self._device)
        return item

    def __repr__(self) -> str:
        return f"<array namespace {self.__name__}>"


def _as_array(
    function: Callable[..., Any], /, *args: Any, _dtype: Any = None, **kwargs: Any
) -> Any:
    return np.asarray(function(*args, **kwargs), _dtype)


class Ufunc:
    def __init__(self, ufunc: np.ufunc, device: Device) -> None:
        self._ufunc = ufunc
        self._device = device
        self.__name__, self.nin, self.nout = ufunc.__name__, ufunc.nin, ufunc.nout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self.__name__
        if unknown := kwargs.keys() - _UFUNC_KEYWORDS:
            raise TypeError(f"{name} takes no argument {unknown.pop()!r} in CuPy")
        if any(isinstance(operand, list | tuple) for operand in args):
            raise TypeError(f"{name} got a list on a device: make it an array first")
        outs = [out for out in args[self.nin :] if out is not None]
        return launch(name, self._ufunc, args, kwargs, outs, device=self._device)

    def __getattr__(self, method: str) -> Any:
        if method != "outer" and self.__name__ not in _UFUNC_METHODS.get(method, ()):
            raise AttributeError(f"CuPy has no {self.__name__}.{method}")

        def call(*args: Any, **kwargs: Any) -> Any:
            writes = args[:1] if method == "at" else ()
            function = getattr(self._ufunc, method)
            if method == "at":
                function = partial(indexing.at, self._ufunc)
            return launch(f"{self.__name__}.{method}", function, args, kwargs, writes)

        return call


class Generator:
    """Its state is device memory, so drawing from it on two unordered streams is a race."""

    def __init__(self, device: Device, seed: Any = None) -> None:
        self._host = np.random.default_rng(seed)
        self._state = device.xp.zeros(1)

    def __getattr__(self, name: str) -> Any:
        require_name("Generator", name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            require_keywords("Generator", name, kwargs)

            def kernel(_state: Any, /, *args: Any, **kwargs: Any) -> Any:
                return np.asarray(getattr(self._host, name)(*args, **kwargs))

            return launch(f"random {name}", kernel, (self._state, *args), kwargs, [self._state])

        return draw
