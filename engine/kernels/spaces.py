"""The elements that a formula ranges over in one call, and the arrays that take its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import REDUCTIONS, Formula
from anabranch.engine.kernels.geometry import Shape


class Space(NamedTuple):
    shape: Shape  # What the operands broadcast to.
    row: tuple[int, ...]  # The axes that are reduced.
    strides: list[Shape]  # Each operand's along those of `shape`, and zero where it broadcasts.
    is_reduced: list[bool]  # For each result, whether it has one element for a whole row.
    shapes: list[Shape]  # Of the results, as they are returned.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def spread(self, result: int, strides: Shape) -> Shape:
        """The strides of a result, along the axes of `shape`."""
        own = iter(strides)
        is_dropped, is_reduced = len(strides) < len(self.shape), self.is_reduced[result]
        steps = [0 if is_dropped and a in self.row else next(own) for a in range(len(self.shape))]
        return tuple(
            0 if n == 1 or (is_reduced and axis in self.row) else step
            for axis, (n, step) in enumerate(zip(self.shape, steps, strict=True))
        )


def space_of(formula: Formula, arrays: Sequence[tuple[Shape, Shape]]) -> Space | None:
    """For operands of these shapes and strides. None if they are empty, or if the members would
    raise, or would give results of other shapes than one loop does."""
    arrays = formula.with_all_axes(arrays)
    if not (shape := joint_shape([own for own, _ in arrays])) or 0 in shape:
        return None
    rank = len(shape)
    row = tuple(rank + axis for axis in formula.row)
    # Each set of axes is an int, with a bit for each axis that is longer than one.
    axes_of = {own: _long_axes(own) for own in {own for own, _ in arrays}}
    full = _long_axes(shape)
    reduced = full & sum(1 << ~axis for axis in formula.row)
    if row and not reduced:
        return None
    spans: list[int] = []
    for op, _, args, detail in formula.terms:
        span = axes_of[arrays[detail][0]] if op == "operand" else 0
        for index in args:
            span |= spans[index]
        if (op == "whole" and span != full) or (op in REDUCTIONS and reduced & ~span):
            return None
        spans.append(span & ~reduced if op in REDUCTIONS else span)
    spans = spans[-formula.result_count :]
    if formula.stores:
        if spans[-1] & ~axes_of[arrays[-1][0]]:
            return None
        spans[-1] = axes_of[arrays[-1][0]]
    if not {full, full & ~reduced}.issuperset(spans):
        return None
    dropped = tuple(n for axis, n in enumerate(shape) if axis not in row)
    kept = tuple(1 if axis in row else n for axis, n in enumerate(shape))
    shapes = [
        dropped if position in formula.dropped else shape if span == full else kept
        for position, span in enumerate(spans, len(arrays))
    ]
    strides = {array: broadcast_strides(*array, rank) for array in set(arrays)}
    return Space(shape, row, [strides[x] for x in arrays], [s != full for s in spans], shapes)


def joint_shape(shapes: Sequence[Shape]) -> Shape | None:
    first, *others = set(shapes) - {()} or [()]
    try:
        return np.broadcast_shapes(first, *others) if others else first
    except ValueError:
        return None


def _long_axes(shape: Shape) -> int:
    return sum(1 << place for place, n in enumerate(reversed(shape)) if n > 1)


def broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    own = [step * (n > 1) for n, step in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(shape)) + tuple(own)


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    """`order` has the axes from the outermost to the innermost."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(strides)


def memory_order(strides: Shape) -> list[int]:
    """From the outermost axis to the innermost. One without a stride stays where it is."""
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -abs(strides[a])))
    return [next(moving) if step else axis for axis, step in enumerate(strides)]


def overlaps_itself(dtype: np.dtype[Any], shape: Shape, strides: Shape) -> bool:
    """It errs towards yes."""
    itemsize = dtype.itemsize
    for step, n in sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1):
        if step < itemsize:
            return True
        itemsize += step * (n - 1)
    return False


def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where an array's bytes begin and end, from its first element."""
    spans = [step * (n - 1) for n, step in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + itemsize


def miniature(layout: Any) -> Any:
    """An operand of ones, with its axes in the same order in memory but none longer than two."""
    if type(layout) is not tuple:
        return layout(1)
    dtype, shape, strides = layout
    steps = sorted({abs(step) for step in strides} - {0})
    own = [dtype.itemsize << steps.index(abs(step)) if step else 0 for step in strides]
    memory = np.ones((len(shape) + 1) << len(shape), dtype)
    return np.ndarray([min(n, 2) for n in shape], dtype, memory, 0, own)
