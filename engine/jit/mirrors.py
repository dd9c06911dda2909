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
from anabranch.devices.stream import enter, leave, stream_for_arrays
from anabranch.devices.structure import map_leaves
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
            mirror = self._add(host, to_device(array, self.device).transpose(order).ravel())
            mirror.written[_layout_in(host, host)] = None
        return host

    def device_array_for(self, host: Any) -> Any:
        if found := self.find(host):
            return found[0].view(found[1])
        self.write_back(_owner_of(host))
        return to_device(host, self.device)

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


def run(program: RegionProgram, operands: list[Any], is_for_host: bool) -> Sequence[Any] | None:
    """The results, where the operands are. None if the device cannot make the store."""
    if any(device_of(operand) not in (None, program.device) for operand in operands):
        return None
    with entered(program.device):
        return _run(program, operands) if is_for_host else program.run(operands, None, False)


def _run(program: RegionProgram, operands: list[Any]) -> Sequence[Any] | None:
    mirrors = current.get()
    targets = [operands[place] for place in program.written]
    found = [
        mirrors.find(x) if type(x) is np.ndarray and x.flags.writeable else None for x in targets
    ]
    if not all(found):
        return None
    given = [mirrors.device_array_for(x) if type(x) is np.ndarray else x for x in operands]
    results = program.run(list(given), None, False)
    for mirror, layout in filter(None, found):
        mirror.written[layout] = None
        if len(mirror.written) > _MOST_WRITTEN:
            mirror.write_back()
    known = {id(there): here for there, here in zip(given, operands, strict=True)}

    orders = iter(program.result_orders(operands) if results else ())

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
