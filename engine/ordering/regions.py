"""The memory that arrays cover, and an index that finds the regions which overlap one."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU, Device, device_of
from anabranch.devices.device import backend_of

_OVERLAP_EFFORT = 10_000


class Layout(NamedTuple):
    """Where an array's elements lie. A container is one byte, at its identity, on no device."""

    device: Device | None
    address: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    itemsize: int = 1

    @classmethod
    def of(cls, array: Any) -> Layout:
        device = CPU if type(array) is np.ndarray else device_of(array) or CPU
        address = backend_of(device).address_of(array)
        return cls(device, address, array.shape, array.strides, array.dtype.itemsize)


class Region:
    """`owner` gives what keeps the memory allocated, or None once its address may be reused."""

    __slots__ = ("_stand_in", "high", "layout", "low", "owner", "period", "run")

    def __init__(self, layout: Layout, owner: Callable[[], object]) -> None:
        self.layout, self.owner = layout, owner
        self.low, self.high = layout.address, layout.address + layout.itemsize
        for count, step in zip(layout.shape, layout.strides, strict=True):
            if step < 0:
                self.low += (count - 1) * step
            else:
                self.high += (count - 1) * step
        # It lies in runs of this many bytes, which begin at multiples of `period` from `low`.
        self.run, self.period = _runs_of(layout)
        self._stand_in: Any = None

    def shares_memory(self, other: Region, *, exactly: bool = False) -> bool:
        """For two whose bounds overlap. They may still interleave, as a matrix's columns do.

        Unless it is asked `exactly`, a pair that is too hard to tell counts as shared.
        """
        if self.owner() is None or other.owner() is None:
            return False
        if self is other or self.layout == other.layout:
            return True
        effort = -1 if exactly else _OVERLAP_EFFORT
        try:
            return bool(
                np.shares_memory(self._as_array(), other._as_array(), max_work=effort)  # type: ignore[arg-type]
            )
        except np.exceptions.TooHardError:
            return True

    def _as_array(self) -> Any:
        """An array at the same addresses, which may be a device's. It must never be read."""
        if self._stand_in is None:
            _, address, shape, strides, itemsize = self.layout
            interface: dict[str, Any] = {
                "data": (address, True),
                "shape": shape,
                "strides": strides,
            }
            interface |= {"typestr": f"|V{itemsize}", "version": 3}
            self._stand_in = np.asarray(SimpleNamespace(__array_interface__=interface))
        return self._stand_in


def _runs_of(layout: Layout) -> tuple[int, int]:
    """The period is 0 if there are no gaps that another array could fill."""
    run, period = layout.itemsize, 0
    for step, count in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if count > 1 and (period or step > run):
            period = math.gcd(period, step)
        elif count > 1:
            run += (count - 1) * step
    return run, period if period > run else 0


class _Class(NamedTuple):
    device: Device | None
    bits: int  # Of a region's whole length.
    period: int
    run_bits: int


class RegionIndex:
    """Regions of about one length share a sorted list, in which those near an address are close.

    A matrix's columns all have nearly the same bounds, so those are sorted by where in the period
    they begin.
    """

    def __init__(self) -> None:
        self._lists: dict[_Class, list[Any]] = {}

    def add(self, region: Region) -> None:
        insort(self._lists.setdefault(_class_of(region), []), region, key=_order)

    def discard(self, region: Region) -> None:
        if (position := self._position_of(region)) is not None:
            regions = self._lists[_class_of(region)]
            del regions[position]
            if not regions:
                del self._lists[_class_of(region)]

    def _position_of(self, region: Region) -> int | None:
        regions = self._lists.get(_class_of(region), [])
        for position in range(bisect_left(regions, _order(region), key=_order), len(regions)):
            if regions[position] is region:
                return position
            if _order(regions[position]) != _order(region):
                break
        return None

    def near(self, region: Region) -> Iterator[Any]:
        """Those that may share memory with it, itself included. Their bounds overlap its own."""
        for class_, regions in self._lists.items():
            for start, stop in _spans(region, class_) if class_[0] is region.layout.device else ():
                first = bisect_left(regions, start, key=_order)
                for other in regions[first : bisect_left(regions, stop, first, key=_order)]:
                    if other.high > region.low and other.low < region.high:
                        yield other


def _class_of(region: Region) -> _Class:
    bits, run = (region.high - region.low).bit_length(), region.run if region.period else 0
    return _Class(region.layout.device, bits, region.period, run.bit_length())


def _order(region: Region) -> int:
    """With a period: by stretches of memory as long as the region, then by the place in it."""
    if not region.period:
        return region.low
    stretch = region.low >> (region.high - region.low).bit_length()
    return stretch * region.period + region.low % region.period


def _spans(region: Region, class_: _Class) -> list[tuple[int, int]]:
    """The ranges of `_order` in which members of the class may meet `region`."""
    _, bits, period, run_bits = class_
    if not period:
        return [(region.low - (1 << bits), region.high)]
    first, last = (region.low >> bits) - 1, region.high >> bits
    own = region.run if region.period and not region.period % period else region.high - region.low
    length = (1 << run_bits) + own
    if length >= period or last - first > 4:
        return [(first * period, (last + 1) * period)]
    start = (region.low - (1 << run_bits)) % period
    parts = [(start, min(start + length, period)), (0, start + length - period)]
    bases = range(first * period, (last + 1) * period, period)
    return [(base + low, base + high) for base in bases for low, high in parts if low < high]
