"""The memory that arrays cover, and an index that finds the regions which overlap one."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU, Device, device_of
from anabranch.devices.device import backend_of

_OVERLAP_EFFORT = 10_000
_low = attrgetter("low")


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
        return cls(device, address, array.shape, array.strides, array.itemsize)


class Region:
    """`owner` gives what keeps the memory allocated, or None once its address may be reused."""

    __slots__ = ("_stand_in", "high", "layout", "low", "owner")

    def __init__(self, layout: Layout, owner: Callable[[], object]) -> None:
        self.layout, self.owner = layout, owner
        self.low, self.high = layout.address, layout.address + layout.itemsize
        for count, step in zip(layout.shape, layout.strides, strict=True):
            if step < 0:
                self.low += (count - 1) * step
            else:
                self.high += (count - 1) * step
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


class RegionIndex:
    """Regions of about one length share a sorted list, in which those near an address are close."""

    def __init__(self) -> None:
        self._lists: dict[tuple[Device | None, int], list[Any]] = {}

    def add(self, region: Region) -> None:
        insort(self._lists.setdefault(_class_of(region), []), region, key=_low)

    def discard(self, region: Region) -> None:
        if (position := self._position_of(region)) is not None:
            regions = self._lists[_class_of(region)]
            del regions[position]
            if not regions:
                del self._lists[_class_of(region)]

    def _position_of(self, region: Region) -> int | None:
        regions = self._lists.get(_class_of(region), [])
        for position in range(bisect_left(regions, region.low, key=_low), len(regions)):
            if regions[position] is region:
                return position
            if regions[position].low != region.low:
                break
        return None

    def near(self, region: Region) -> Iterator[Any]:
        """Those whose bounds overlap its own, itself included."""
        for (device, bits), regions in self._lists.items():
            if device is region.layout.device:
                first = bisect_left(regions, region.low - (1 << bits), key=_low)
                end = bisect_left(regions, region.high, key=_low)
                for other in regions[first:end]:
                    if other.high > region.low:
                        yield other


def _class_of(region: Region) -> tuple[Device | None, int]:
    return region.layout.device, (region.high - region.low).bit_length()
