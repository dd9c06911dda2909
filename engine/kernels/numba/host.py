"""Calling a formula's compiled kernels on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import address_of, addresses_of, pool
from anabranch.engine.kernels.formulas import BOOL, REALS, Formula
from anabranch.engine.kernels.geometry import Shape
from anabranch.engine.kernels.numba.nests import (
    Axis,
    Chunks,
    Nest,
    axis_to_cut,
    copy_along,
    merged_axes,
)
from anabranch.engine.kernels.numba.write_back import WriteBack, parts_for
from anabranch.engine.kernels.overlaps import Overlap, Overlaps
from anabranch.engine.kernels.spaces import Space, dense_strides
from anabranch.engine.kernels.totals import Total, accumulating, is_compensated, totals_of

_FEW = 16  # Fewer rows than this are cut up, and shorter ones are read across the memory order.
_CHUNK_ELEMENTS = 1 << 15
_MAX_CHUNKS = 32
_OVERLAPS_KEPT = 8
_CHUNK_ROWS = 64  # Of totals that a chunk adds up at least, so that its own take little memory.
_NUMBERS = {int: np.int64, float: np.float64, complex: np.complex128}


def as_array(operand: Any) -> Any:
    """Raises OverflowError for an int of more than 64 bits."""
    if type(operand) is np.ndarray:
        return operand
    return np.array(operand, _NUMBERS.get(type(operand)))


def itemsize_of(layout: Any) -> int:
    dtype = layout[0] if type(layout) is tuple else np.dtype(_NUMBERS.get(layout, layout))
    return int(dtype.itemsize)


def host_kernel(
    formula: Formula,
    layouts: Sequence[Any],
    space: Space,
    strides: list[Shape],
    order: list[int],
    shifts: Sequence[Mapping[int, int]],
) -> HostKernel | None:
    """For results with these `strides` in the space, whose axes lie in this `order` in memory.

    `shifts` has those of each operand, if some are rolled.
    """
    rank, totals = len(space.shape), totals_of(formula) if formula.row else []
    axes = merged_axes(space.shape, space.row, order, [*space.strides, *strides], shifts)
    width = space.shape[-1]
    if formula.row == (-1,) and width <= _FEW and not axes[-1].is_reduced and not totals:
        order = sorted(order, key=lambda axis: axis == rank - 1)
        axes = merged_axes(space.shape, space.row, order, [*space.strides, *strides])
    reduced = [axis.is_reduced for axis in axes]
    has_whole_rows = reduced[-1] and sum(reduced) == 1
    if totals and not (has_whole_rows and space.size >= _FEW * axes[-1].size):
        return _Accumulating(formula, layouts, axes, totals)
    if formula.row and not has_whole_rows:
        return None
    if formula.stores:
        return _Storing(formula, layouts, axes, space, order)
    return HostKernel(formula, layouts, axes)


class HostKernel:
    """For operands of one layout."""

    def __init__(self, formula: Formula, layouts: Sequence[Any], axes: list[Axis]) -> None:
        self._formula, self._axes = formula, axes
        self._numbers = [n for n, layout in enumerate(layouts) if type(layout) is not tuple]
        self._itemsizes = list(map(itemsize_of, layouts))
        self._itemsizes += [formula.terms[index].dtype.itemsize for index in formula.results]
        self._nests: dict[bool, Nest] = {}  # By whether they check for errors.

    def request(self) -> None:
        self._nest(False).request()

    def run(self, operands: Sequence[Any], results: Sequence[Any], checks: bool) -> bool:
        """Fill the results, and make the store. False if NumPy has to, and nothing was stored.

        With `checks`, that is also so wherever NumPy might have an error to report.
        """
        nest = self._nests.get(checks) or self._nest(checks)
        arrays = self._arrays(operands) if nest.is_ready() else None
        return arrays is not None and nest.run(addresses_of((*arrays, *results)))

    def _nest(self, checks: bool) -> Nest:
        nest = self._nests[checks] = Nest(self._formula, self._axes, self._itemsizes, (), checks)
        return nest

    def _arrays(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        """None if an int does not fit. NumPy raises for some of those, and not for others."""
        if not self._numbers:
            return operands
        for position, low, high in self._formula.limits:
            if not low <= operands[position] <= high:
                return None
        arrays = list(operands)
        try:
            for position in self._numbers:
                arrays[position] = as_array(arrays[position])
        except OverflowError:
            return None
        return arrays


class _Accumulating(HostKernel):
    """Reductions over any axes. The innermost loop follows the memory, and totals are added to."""

    def __init__(
        self, formula: Formula, layouts: Sequence[Any], axes: list[Axis], totals: list[Total]
    ) -> None:
        super().__init__(formula, layouts, axes)
        count, along_rows = len(layouts), axes[-1].is_reduced
        self._totals = totals
        self._width = math.prod(axis.size for axis in axes if axis.is_reduced)
        self._length = math.prod(axis.size for axis in axes) // self._width
        self._derived, self._pairs = accumulating(formula, count, along_rows)
        self._compensated = [t.result for t in totals if is_compensated(t, along_rows)]
        # For each array of the derived formula, the one of the given formula whose layout it has.
        results = [count + n for n in (*range(formula.result_count), *self._compensated)]
        like = [*range(count), *(results[result] for _, result in self._pairs), *results]
        self._axes = [a._replace(strides=tuple(a.strides[n] for n in like)) for a in axes]
        self._itemsizes = [self._itemsizes[n] for n in like]
        cut, number = self._split()
        is_total = [n - count in [total.result for total in totals] for n in like]
        steps = [self._length * size * n for size, n in zip(self._itemsizes, is_total, strict=True)]
        self._chunks = Chunks(cut, number, steps) if number > 1 else None
        self._number = max(number, 1)

    def _split(self) -> tuple[int, int]:
        """A reduced axis and its number of chunks, if threads cannot share the others well."""
        axes, kept = self._axes, axis_to_cut(self._axes, False)
        cut = axis_to_cut(axes, True) or 0
        if kept is not None and kept < len(axes) - 1 and axes[kept].size >= _FEW:
            return cut, 1
        if any(total.op == "prod" and total.dtype in REALS for total in self._totals):
            return cut, 1
        most = self._width * self._length // _CHUNK_ELEMENTS, self._width // _CHUNK_ROWS
        return cut, min(axes[cut].size, _MAX_CHUNKS, *most)

    def _nest(self, checks: bool) -> Nest:
        nest = self._nests[checks] = Nest(
            self._derived, self._axes, self._itemsizes, self._pairs, checks, chunks=self._chunks
        )
        return nest

    def run(self, operands: Sequence[Any], results: Sequence[Any], checks: bool) -> bool:
        nest = self._nests.get(checks) or self._nest(checks)
        if not nest.is_ready() or (arrays := self._arrays(operands)) is None:
            return False
        places, ends = addresses_of(results), []
        for total in self._totals:
            parts = flat = results[total.result].ravel("K")
            has_lost = total.result in self._compensated
            if has_lost or self._number > 1:
                parts = np.empty((self._number * (1 + has_lost), self._length), total.dtype)
                places[total.result] = address_of(parts)
            if has_lost:
                places.append(address_of(parts) + parts.nbytes // 2)
            parts.fill(total.identity)
            ends.append((total, parts, flat))
        if not nest.run([*addresses_of(arrays), *[places[n] for _, n in self._pairs], *places]):
            return False
        for total, parts, flat in ends:
            total.finish(np, parts, flat, self._width)
        return True


class _Storing(HostKernel):
    """It writes straight into the target, unless it reads other elements of that or may decline.
    Then it fills a *stage*, which is copied. Any mask has a stage too."""

    def __init__(
        self,
        formula: Formula,
        layouts: Sequence[Any],
        axes: list[Axis],
        space: Space,
        order: list[int],
    ) -> None:
        super().__init__(formula, layouts, axes)
        self._space, self._order, self._target_layout = space, order, layouts[-1]
        self._may_decline = formula.may_decline
        self._is_masked = formula.mask is not None
        self._staged = [layouts[-1][0], *[BOOL] * self._is_masked]  # The dtypes of the stages.
        self._copying: tuple[Nest | None, list[Shape]] | None = None
        rolled = {n for axis in axes for n, shift in enumerate(axis.shifts) if shift}
        self._overlaps = Overlaps(layouts, space, formula.operands, rolled)
        self._direct: dict[Overlap, Nest | WriteBack | None] = {}

    def request(self) -> None:
        position = len(self._space.strides) - 1
        same = (position,) * (position in self._formula.operands)
        nest = self._staging(False) if self._may_decline else self._in_place(same)
        nest.request()
        if nest.is_long:  # Whether it reads its target is not known yet. These kernels are shared.
            sizes = [dtype.itemsize for dtype in self._staged]
            axis = Axis(nest.size, False, (*sizes, sizes[0]))
            copy_along([axis], sizes[0], self._is_masked).request()

    def run(self, operands: Sequence[Any], results: Sequence[Any], checks: bool) -> bool:
        if (arrays := self._arrays(operands)) is None:
            return False
        addresses = addresses_of((*arrays, *results, arrays[-1]))
        if not (checks or self._may_decline):
            overlap = self._overlaps.find(arrays, addresses)
            if overlap.small and not overlap.is_shifted:
                raise NeedsCopies(overlap.small)
            if (direct := self._direct_for(overlap)) and direct.is_ready():
                return direct.run(addresses)
            if not overlap.is_shifted:
                return False
        nest = self._nests.get(checks) or self._staging(checks)
        if not nest.is_ready():
            return False
        self._copying = self._copying or self._plan_copy()
        target, (copying, steps) = arrays[-1], self._copying
        stages = [pool.empty((target.size,), dtype) for dtype in self._staged]
        if not nest.run([*addresses[:-1], *addresses_of(stages)]):
            return False
        if copying and copying.is_ready():
            return copying.run(addresses_of((*stages, target)))
        pairs = zip(stages, steps, strict=True)
        stage, *mask = (np.ndarray(target.shape, x.dtype, x, 0, own) for x, own in pairs)
        np.copyto(target, stage, where=mask[0] if mask else True)
        return True

    def _direct_for(self, overlap: Overlap) -> Nest | WriteBack | None:
        try:
            return self._direct[overlap]
        except KeyError:
            if len(self._direct) >= _OVERLAPS_KEPT:
                self._direct.clear()
            direct = self._direct[overlap] = self._plan_directly(overlap)
            return direct

    def _plan_directly(self, overlap: Overlap) -> Nest | WriteBack | None:
        """None if it needs a stage for the whole target."""
        if not overlap.is_shifted:
            return self._in_place(overlap.same)
        steps = tuple(axis.strides[-1] for axis in self._axes)
        is_nested = abs(steps[0]) == max(map(abs, steps)) and not self._formula.row
        is_rolled = any(axis.shifts for axis in self._axes)
        if not (overlap.distance and is_nested) or is_rolled or self._is_masked:
            return None
        staging, margin = self._staging(False), -(-overlap.distance // abs(steps[0]))
        parts = parts_for(self._axes[0].size, staging.axes[0].strides[-1], margin)
        return WriteBack(staging, margin, parts, steps) if parts and staging.is_possible else None

    def _in_place(self, same: tuple[int, ...]) -> Nest:
        last = self._formula.result_count - 1
        pairs = tuple((position, last) for position in same) if last else ()
        return Nest(self._formula, self._axes, self._itemsizes, pairs, stores=True)

    def _staging(self, checks: bool) -> Nest:
        sizes = tuple(axis.size if axis.strides[-1] else 1 for axis in self._axes)
        own = [dtype.itemsize for dtype in self._staged]
        axes = [
            axis._replace(strides=(*axis.strides[:-1], *(step * size * (n > 1) for size in own)))
            for axis, n, step in zip(self._axes, sizes, dense_strides(sizes, 1), strict=True)
        ]
        formula, itemsizes = self._formula.for_stage(), [*self._itemsizes[:-1], *own]
        nest = self._nests[checks] = Nest(formula, axes, itemsizes, (), checks)
        return nest

    def _plan_copy(self) -> tuple[Nest | None, list[Shape]]:
        """The loops that copy a stage, unless NumPy is as fast, and the strides of the stages."""
        dtype, shape, strides = self._target_layout
        order = [axis for axis in self._order if axis < len(shape)]
        steps = [dense_strides(shape, own.itemsize, order) for own in self._staged]
        axes = merged_axes(shape, (), order, [*steps, strides])
        nest = copy_along(axes, dtype.itemsize, self._is_masked)
        return nest if nest.is_long or self._is_masked else None, steps


class NeedsCopies(Exception):
    """The operands at these positions are small, and lie in the target."""
