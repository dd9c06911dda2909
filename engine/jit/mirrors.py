"""Keeping arrays on a device from one region to the next, while Python holds host arrays.

A mirror is a device's copy of a host array. A result gets a host array that is not filled in yet.
Before anything runs that could touch an array's elements, rewritten code has what the device wrote
copied back, and the mirrors dropped. All of it is on the calling thread's current stream.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from anabranch.devices import Device, device_of, to_device, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.stream import enter, leave, stream_for_arrays
from anabranch.devices.structure import ATOMS, map_leaves
from anabranch.engine.jit.guards import is_array
from anabranch.engine.jit.programs import RegionProgram
from anabranch.engine.jit.recording import axis_order, empty_in_order
from anabranch.engine.kernels.buffers import address_of

# A part of an array that is more than so much larger, and than so many bytes, goes by itself.
_LEAST_SHARE, _SMALL_BYTES = 16, 1 << 20
_MOST_WRITTEN = 256

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # An offset in elements, shape and strides.


def _owner_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _layout_in(owner: Any, array: Any) -> Layout:
    return (address_of(array) - address_of(owner)) // array.itemsize, array.shape, array.strides


class _Mirror:
    """Only the parts that were written go back, since other threads may be writing the rest."""

    def __init__(self, owner: weakref.ref[Any], flat: Any, device: Device) -> None:
        self.owner, self.flat, self._device = owner, flat, device
        self.written: dict[Layout, None] = {}
        self.is_unfilled = False  # The host array has never had any values.

    def view(self, layout: Layout) -> Any:
        offset, shape, strides = layout
        return self._device.xp.lib.stride_tricks.as_strided(self.flat[offset:], shape, strides)

    def write_back(self) -> None:
        owner: Any = self.owner()
        for layout in list(self.written) if owner is not None else ():
            offset, shape, strides = layout
            memory = owner.ravel("K")
            part = np.ndarray(shape, owner.dtype, memory, offset * owner.itemsize, strides)
            with entered(self._device):
                part[...] = to_host(self.view(layout))
            del self.written[layout]
        self.is_unfilled = False


class Mirrors:
    """Those of one call of an `ab.jit` function."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.by_owner: dict[int, _Mirror] = {}

    def _add(self, owner: Any, flat: Any) -> _Mirror:
        key, by_owner = id(owner), self.by_owner
        reference = weakref.ref(owner, lambda _: by_owner.pop(key, None))
        mirror = by_owner[key] = _Mirror(reference, flat, self.device)
        return mirror

    def find(self, array: Any) -> tuple[_Mirror, Layout] | None:
        """Memory that no array owns gets no mirror, since it may have other names."""
        owner = _owner_of(array)
        is_dense = owner.flags.forc or owner.transpose(axis_order(owner)).flags.c_contiguous
        is_whole = owner.base is None and is_dense and owner.dtype == array.dtype
        steps = (address_of(array) - address_of(owner), *array.strides)
        if not (is_whole and array.size) or any(step % array.itemsize for step in steps):
            return None
        mirror = self.by_owner.get(id(owner))
        if not mirror and owner.nbytes <= max(_SMALL_BYTES, _LEAST_SHARE * array.nbytes):
            mirror = self._add(owner, to_device(np.asarray(owner).ravel("K"), self.device))
        return (mirror, _layout_in(owner, array)) if mirror else None

    def host_array_for(self, array: Any, order: Sequence[int]) -> Any:
        """One that stands for an array on the device, and gets its elements if they are needed."""
        host = empty_in_order(array.shape, array.dtype, order)
        if host.size:
            mirror = self._add(host, array.transpose(order).ravel())
            mirror.written[_layout_in(host, host)], mirror.is_unfilled = None, True
        return host

    def device_array_for(self, host: Any) -> Any:
        if type(host) is not np.ndarray:
            return to_device(host, self.device) if device_of(host) else host
        if found := self.find(host):
            return found[0].view(found[1])
        self.write_back(_owner_of(host))
        return to_device(host, self.device)

    def moved_to(self, home: Device, result: Any, moved: dict[int, Any]) -> Any:
        """Other containers than tuples may be the caller's own, and stay as they are."""
        if type(result) is tuple:
            return tuple(self.moved_to(home, item, moved) for item in result)
        mirror = type(result) is np.ndarray and self.by_owner.get(id(_owner_of(result)))
        if mirror and mirror.written and id(result) not in moved:
            with entered(self.device):
                moved[id(result)] = to_device(self.device_array_for(result), home)
        return moved.get(id(result), result)

    def publish(self, value: Any) -> None:
        """Other threads may read what is kept in an object, so that must be filled in."""
        if type(value) in ATOMS or isinstance(value, np.generic):
            return
        key = id(_owner_of(value)) if type(value) is np.ndarray else None
        for owner, mirror in list(self.by_owner.items()):
            if mirror.is_unfilled and key in (None, owner):
                mirror.write_back()

    def write_back(self, owner: Any = None) -> None:
        """For one owner of memory, or for all."""
        if owner is None or owner.base is not None:
            for mirror in list(self.by_owner.values()):
                mirror.write_back()
        elif own := self.by_owner.get(id(owner)):
            own.write_back()

    def drop(self) -> None:
        self.write_back()
        self.by_owner.clear()


current: ContextVar[Mirrors] = ContextVar("mirrors")


@contextlib.contextmanager
def entered(device: Device) -> Iterator[None]:
    """Make the device current, with the stream that the thread has there."""
    enter(stream_for_arrays(device))
    try:
        yield
    finally:
        leave()


def read(function: Callable[..., Any], array: Any, *args: Any) -> Any:
    """A prologue's call, which gives a view or else has read elements."""
    result, owner = function(array, *args), _owner_of(array)
    if function is len or (type(result) is np.ndarray and _owner_of(result) is owner):
        return result
    current.get().write_back(owner)
    return function(array, *args)


def call_on(device: Device, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """If the array arguments are on a device, so is a result that its array work has made."""
    backend_of(device)
    mirrors = Mirrors(device)
    homes = {device_of(x) for x in (*args, *kwargs.values()) if is_array(x)}
    token = current.set(mirrors)
    try:
        result = function(*args, **kwargs)
        if len(homes) == 1 and (home := homes.pop()):
            result = mirrors.moved_to(home, result, {})
        return result
    finally:
        current.reset(token)
        mirrors.drop()


def run(program: RegionProgram, operands: list[Any]) -> Sequence[Any] | None:
    """The results, on the device of any operand that has one. None if it cannot make the store."""
    device, mirrors = program.device, current.get(None)
    home = next(filter(None, map(device_of, operands)), None)
    targets = [x for x in map(operands.__getitem__, program.written) if device_of(x) is not device]
    with entered(device):
        if mirrors is None or mirrors.device is not device:
            return program.run(operands, None, False)
        found = [mirrors.find(x) if _can_be_written(x) else None for x in targets]
        if not all(found):
            return None
        given = list(map(mirrors.device_array_for, operands))
        results = program.run(list(given), None, False)
        for mirror, layout in filter(None, found):
            mirror.written[layout] = None
            if len(mirror.written) > _MOST_WRITTEN:
                mirror.write_back()
        known = {id(there): here for there, here in zip(given, operands, strict=True)}
        if home is None:
            return _for_host(results, known, program.result_orders(operands) if results else ())
        moved = map_leaves(results, lambda x: to_device(x, home) if device_of(x) else x)
        return [known.get(id(old), new) for old, new in zip(results, moved, strict=True)]


def _can_be_written(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.writeable and _owner_of(array).flags.writeable


def _for_host(
    results: Sequence[Any], known: dict[int, Any], layouts: Sequence[Any]
) -> Sequence[Any]:
    mirrors, orders = current.get(), iter(layouts)

    def for_host(result: Any) -> Any:
        if not device_of(result):
            return result
        if not result.ndim:
            return known[id(result)] if id(result) in known else to_host(result)[()]
        order = next(orders, None) or tuple(range(result.ndim))
        if id(result) not in known:
            known[id(result)] = mirrors.host_array_for(result, order)
        return known[id(result)]

    return map_leaves(results, for_host)  # type: ignore[no-any-return]
