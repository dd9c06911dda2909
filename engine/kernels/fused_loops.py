"""Running elementwise and row-wise operators as one loop.

On the host that is a compiled kernel once there is one, and until then the members' own kernels
on blocks that fit the cache. Operands that neither suits get the members one after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.cuda.launching import DeviceKernel
from anabranch.engine.kernels.formulas import Axes, Formula
from anabranch.engine.kernels.geometry import (
    PLANS_KEPT,
    Block,
    Geometry,
    cut,
    layouts_of,
    line_up_loop,
    part_of,
)
from anabranch.engine.kernels.numba.host import HostKernel
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.threads import parallel

BLOCK_BYTES = 1 << 18  # Smaller ones fit a nearer cache, but threads then queue for the GIL.
_COMPILED_BLOCKS = 4  # A compiled kernel has no intermediates, and takes so many at a time.
_SHARED_SECONDS = 4e-4  # By the estimate for NumPy. Less is not worth waking another worker.
_QUIET = {"ignore", "warn"}


def repays(passes: int, size: int) -> bool:
    """Whether NumPy would take longer than a fused loop takes to prepare, counted in elements."""
    return passes * (size + 1500) >= 40_000


class _Plan(NamedTuple):
    geometry: Geometry
    size: int
    is_cut: list[bool]  # For each operand, whether blocks get a part of it.


class FusedLoop:
    def __init__(
        self, use_numba: bool, routine: Routine, formula: Formula | None, has_rows: bool
    ) -> None:
        self.routine = routine
        self.formula = formula
        self.has_rows = has_rows
        self.seconds = routine.seconds
        self._dtype = routine.result.dtype
        self._seconds_per_element = routine.seconds / max(routine.result.example.size, 1)
        self.compiled = HostKernel(formula) if formula and use_numba else None
        self.obeys_errstate = any(node.target.startswith("numpy.") for node in routine.members)
        passes = formula.passes if formula else 2 * len(routine.members)
        self._plan_for = lru_cache(PLANS_KEPT)(partial(_plan, routine.expected, has_rows, passes))

    def needs_numpy(self) -> bool:
        """Only NumPy can raise for an overflow."""
        return self.obeys_errstate and not _QUIET.issuperset(np.geterr().values())

    def request(self) -> None:
        if self.compiled:
            types = [*self.routine.expected, self.routine.result]
            self.compiled.request([getattr(type_, "example", None) for type_ in types])

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        plan = self._plan_for(layouts_of(operands))
        if plan is None:
            return self.routine.run(None, None, *operands)
        kernel = None if self.compiled and self.needs_numpy() else self.compiled
        shape, merged = plan.geometry.shape, plan.geometry.merged
        fits = out is not None and out.shape == shape and out.dtype == self._dtype
        is_in_place = fits and any(map(partial(_overlaps, out), operands))
        if not (fits and out.flags.c_contiguous) or (is_in_place and kernel and kernel.may_decline):
            out, is_in_place = pool.empty(shape, self._dtype), False
        is_long = plan.size * self._seconds_per_element > _SHARED_SECONDS
        threads = parallel.available_threads() if is_long else 1
        limit = BLOCK_BYTES // max(self._dtype.itemsize, 4)
        if kernel and kernel.is_in_use and threads > 1 and plan.size > limit * _COMPILED_BLOCKS:
            limit *= _COMPILED_BLOCKS
        elif kernel and (kernel.is_in_use or plan.size <= limit):
            if kernel.run(operands, out):
                return out
            kernel = None
        if plan.size <= limit:
            return self.routine.run(out, None if is_in_place else out, *operands)
        if self.has_rows:
            blocks = cut(merged[:-1], max(limit // merged[-1], 1), threads)
        else:
            blocks = cut(merged, limit, threads)
        pairs = zip(operands, plan.geometry.shapes, plan.is_cut, strict=True)
        given = [x.reshape(own) if is_cut else x for x, own, is_cut in pairs]
        whole = out.reshape(merged)

        def run_block(block: Block) -> None:
            target, pairs = whole[block], zip(given, plan.is_cut, strict=True)
            parts = [part_of(x, block) if is_cut else x for x, is_cut in pairs]
            if not (kernel and kernel.run(parts, target)):
                self.routine.fill(target, None if is_in_place else target, parts)

        parallel.parallel_for(run_block, blocks, threads)
        return out


def _overlaps(out: Any, operand: Any) -> bool:
    # Within fused rows, the operand may be another view of the block that `out` is.
    return operand is out or (type(operand) is np.ndarray and np.may_share_memory(out, operand))


def _plan(
    expected: Sequence[Any], has_rows: bool, passes: int, layouts: Sequence[Any]
) -> _Plan | None:
    geometry = line_up_loop(layouts, expected, has_rows)
    if geometry is None or not repays(passes, size := math.prod(geometry.shape)):
        return None
    # A vector along the rows stays as it is, since a layer norm expects its weight that way.
    is_cut = [math.prod(own[:-1] if has_rows else own) > 1 for own in geometry.shapes]
    return _Plan(geometry, size, is_cut)


class DeviceLoop:
    """A device without a compiler, which the simulator is, launches the members in turn."""

    def __init__(self, routine: Routine, formula: Formula, axes: Axes | None = None) -> None:
        self.routine = routine
        self.seconds = routine.seconds
        self.formula = formula
        device = routine.members[-1].device or CPU
        self._kernel = None
        if device.kind == "cuda":
            self._kernel = DeviceKernel(formula, routine.expected, device.xp, axes)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        result = self._kernel.run(operands, out) if self._kernel else None
        return self.routine.run(None, None, *operands) if result is None else result
