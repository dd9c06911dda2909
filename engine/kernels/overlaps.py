"""Which operands of a store share memory with its target."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.spaces import Space, reach

_KEPT = 64
_SMALL_SHARE = 4  # Of the target. Copying so little costs less than writing the target twice.
_MAX_WORK = 200  # For NumPy's exact test, which can take exponential time.


class Overlap(NamedTuple):
    same: tuple[int, ...]  # The positions of the operands that are the target's very elements,
    small: tuple[int, ...]  # and of the small ones that may have some of them.
    is_shifted: bool  # A large one has some.
    distance: int  # If all that overlap are the target moved by some bytes, the most of those.


class Overlaps:
    """For one layout of the operands. The answer then depends only on their distances."""

    def __init__(
        self,
        layouts: Sequence[Any],
        space: Space,
        read: Iterable[int],
        rolled: Collection[int] = (),
    ) -> None:
        self._layouts, self._space, self._rolled = layouts, space, rolled
        first, last = _reach(layouts[-1])
        # An operand can meet the target only if its distance from that is between these.
        self._near = [
            (position, first - own[1], last - own[0])
            for position in read
            if type(layouts[position]) is tuple and (own := _reach(layouts[position]))
        ]
        # The distance of a small one makes no difference, and is often another in each call.
        limit = math.prod(layouts[-1][1]) / _SMALL_SHARE
        self._small = {n for n, _, _ in self._near if math.prod(layouts[n][1]) <= limit}
        self._known: dict[tuple[int | None, ...], Overlap] = {}

    def find(self, arrays: Sequence[Any], addresses: Sequence[int]) -> Overlap:
        """The target is the last array, and has the last address."""
        start, small = addresses[-1], self._small
        key = tuple(
            [
                (n in small or d) if a < (d := addresses[n] - start) < b else None
                for n, a, b in self._near
            ]
        )
        if (found := self._known.get(key)) is None:
            if len(self._known) >= _KEPT:
                self._known.clear()
            found = self._known[key] = self._classify(arrays, key)
        return found

    def _classify(self, arrays: Sequence[Any], distances: Sequence[int | None]) -> Overlap:
        same, small, shifted = [], [], []
        target, strides = self._layouts[-1], self._space.strides
        for (position, _, _), distance in zip(self._near, distances, strict=True):
            if distance is None:
                continue
            is_alike = (self._layouts[position][0], strides[position]) == (target[0], strides[-1])
            if is_alike and not distance and position not in self._rolled:
                same.append(position)
            elif position in self._small:
                small.append(position)
            elif _may_share(arrays[position], arrays[-1]):
                shifted.append(abs(distance) * is_alike)
        most = max(shifted) if shifted and all(shifted) and not small else 0
        return Overlap(tuple(same), tuple(small), bool(shifted), most)


@lru_cache(16)  # The operands of a stencil have one layout.
def _reach(layout: Any) -> tuple[int, int]:
    dtype, shape, strides = layout
    return reach(shape, strides, dtype.itemsize)


def _may_share(array: Any, other: Any) -> bool:
    """Two columns of one matrix lie within each other's bounds, and share nothing."""
    if type(array) is not np.ndarray:  # It is on a device.
        return True
    return bool(np.may_share_memory(array, other, _MAX_WORK))  # type: ignore[arg-type]
