"""Noticing a batch whose values lie outside those of the batches that were checked.

A task may scale a batch only if its maximum passes a limit, or mend it only if it has a NaN.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anabranch.devices import CPU, device_of
from anabranch.engine.passes.ownership import Path
from anabranch.engine.serving.batch_inputs import on_its_device
from anabranch.engine.serving.batch_trees import foreign_to_host

# For each input: its least and greatest finite value, and whether it has a NaN, an infinity or a
# row of zeros.
Extremes: TypeAlias = Mapping[Path, Sequence[Any]]

_MARGIN = 0.01
_MOST_RECORDS = 32  # After this many, a value must double: a counter sets a record in every batch.


def extremes_of(array: Any) -> list[Any]:
    """They are arrays on its own device, made on the current stream."""
    array = foreign_to_host(array)
    xp, kind = (device_of(array) or CPU).xp, array.dtype.kind
    if not array.size or kind in "OSU" or array.dtype.fields:
        return [0] * 5
    with on_its_device(array), np.errstate(all="ignore"):
        if kind not in "biuf":  # Times and bfloat16 too.
            array = xp.abs(array) if kind == "c" else array.astype(np.float64)
        has_empty_row = xp.any(xp.all(array.reshape(len(array), -1) == 0, axis=1))
        low, high = array.min(), array.max()
        if kind in "biu" or (xp is np and np.isfinite(low) and np.isfinite(high)):
            return [low, high, False, False, has_empty_row]
        finite = xp.where(xp.isfinite(array), array, 0)
        flags = [xp.any(xp.isnan(array)), xp.any(xp.isinf(array)), has_empty_row]
        return [finite.min(), finite.max(), *flags]


class Records:
    def __init__(self) -> None:
        self._greatest: dict[Path, list[float]] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._greatest)

    def are_broken_by(self, extremes: Extremes) -> bool:
        margin = _MARGIN if self._count < _MOST_RECORDS else 1.0
        return any(
            new > old and (new - old > margin * abs(old) or _order(new) != _order(old))
            for path, found in extremes.items()
            for new, old in zip(_upwards(found), self._greatest.get(path, ()), strict=False)
        )

    def add(self, extremes: Extremes) -> None:
        self._count += self.are_broken_by(extremes)
        for path, found in extremes.items():
            new = _upwards(found)
            self._greatest[path] = list(map(max, new, self._greatest.get(path, new)))


def _upwards(found: Sequence[Any]) -> list[float]:
    low, *others = map(float, found)
    return [-low, *others]


def _order(number: float) -> tuple[int, ...]:
    """Limits tend to be powers of two or ten, so passing one counts however narrowly."""
    if not number or math.isinf(number):
        return ()
    logarithms = math.log2(abs(number)), math.log10(abs(number))
    return *map(math.floor, logarithms), *map(math.ceil, logarithms)
