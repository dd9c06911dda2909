"""Launching a formula's generated kernel on CuPy arrays, on the current stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.tuning.formulas import Formula
from anabranch.engine.tuning.kernels.geometry import PLANS_KEPT, layouts_of, line_up_group
from anabranch.engine.tuning.native.cuda_source import ENTRY, OPTIONS, WARP, source_of

_THREADS = 128
_MAX_SIZE = (1 << 31) - 1  # The kernel counts in 32 bits.
_MAX_ROW = 1 << 14  # One warp would take too long over a longer one.


class _Launch(NamedTuple):
    kernel: Any
    shape: tuple[int, ...]
    grid: tuple[int]
    sizes: list[Any]
    strides: list[list[Any] | None]  # None for a number.


class DeviceKernel:
    def __init__(self, formula: Formula, expected: Sequence[Any], xp: Any) -> None:
        self._xp = xp
        self._dtype = formula.terms[-1].dtype
        self._launch_for = lru_cache(PLANS_KEPT)(partial(_prepare, xp, formula, expected))

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        """The result, or None if the kernel does not suit these operands."""
        launch = self._launch_for(layouts_of(operands, self._xp.ndarray))
        if launch is None:
            return None
        fits = out is not None and (out.shape, out.dtype) == (launch.shape, self._dtype)
        if not (fits and out.flags.c_contiguous):
            out = self._xp.empty(launch.shape, self._dtype)
        args = launch.sizes.copy()
        for operand, strides in zip(operands, launch.strides, strict=True):
            args += [np.float64(operand)] if strides is None else [operand, *strides]
        launch.kernel(launch.grid, (_THREADS,), (*args, out))
        return out


@lru_cache(maxsize=1024)
def _kernel(xp: Any, source: str) -> Any:
    return xp.RawKernel(source, ENTRY, OPTIONS)


def _prepare(
    xp: Any, formula: Formula, expected: Sequence[Any], layouts: Sequence[Any]
) -> _Launch | None:
    geometry = line_up_group(layouts, expected, formula.has_rows)
    if geometry is None or math.prod(geometry.shape) > _MAX_SIZE:
        return None
    merged = geometry.merged
    if formula.has_rows and merged[-1] > _MAX_ROW:
        return None
    rank = max(sum(n > 1 for n in merged), 1 + formula.has_rows)
    strides: list[list[Any] | None] = []
    for layout, steps in zip(layouts, geometry.strides, strict=True):
        if type(layout) is tuple:
            strides.append([np.int64(step // layout[0].itemsize) for step in steps[-rank:]])
        elif layout in (int, float):
            strides.append(None)
        else:
            return None
    source = source_of(formula, rank, [steps is not None for steps in strides])
    threads = math.prod(merged[:-1]) * WARP if formula.has_rows else math.prod(merged)
    sizes = list(map(np.uint32, merged[-rank:]))
    return _Launch(_kernel(xp, source), geometry.shape, (-(-threads // _THREADS),), sizes, strides)
