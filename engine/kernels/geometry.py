"""How the operands of a fused node line up at run time, and how they are cut into blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anabranch.engine.ir.types import TensorType

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = tuple[slice, ...]
PLANS_KEPT = 256  # By each kernel. Texts come in a hundred lengths or more, and each has its own.
_ALL = slice(None)


class Geometry(NamedTuple):
    """Operands that broadcast together, with neighbouring axes merged where all of them allow."""

    shape: Shape  # What they broadcast to.
    merged: Shape  # The same after merging, and padded with ones to the same rank.
    shapes: list[Shape]  # Each operand's, likewise.
    strides: list[Shape]  # In bytes, and zero along an axis that it lacks.


def line_up(layouts: Sequence[tuple[Shape, Shape]], keeps_last: bool = False) -> Geometry | None:
    """The geometry for these shapes and strides, or None if they do not broadcast or are empty."""
    try:
        shape = np.broadcast_shapes(*(own for own, _ in layouts))
    except ValueError:
        return None
    rank = len(shape)
    if not rank or 0 in shape:
        return None
    columns = [
        [(1, 0)] * (rank - len(own)) + [(n, s * (n > 1)) for n, s in zip(own, steps, strict=True)]
        for own, steps in layouts
    ]
    axes: list[list[tuple[int, int]]] = []  # For each, every operand's size and stride.
    for position, axis in enumerate(map(list, zip(*columns, strict=True))):
        if keeps_last and position == rank - 1:
            axes.append(axis)
        elif shape[position] == 1:
            continue
        elif axes and all(map(_continues, axes[-1], axis)):
            axes[-1] = [(n * m, step) for (n, _), (m, step) in zip(axes[-1], axis, strict=True)]
        else:
            axes.append(axis)
    axes[:0] = [[(1, 0)] * len(layouts)] * (rank - len(axes))
    operands = list(zip(*axes, strict=True))
    return Geometry(
        shape,
        tuple(max(n for n, _ in axis) for axis in axes),
        [tuple(n for n, _ in operand) for operand in operands],
        [tuple(step for _, step in operand) for operand in operands],
    )


def _continues(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    return (outer[0] == 1) == (inner[0] == 1) and outer[1] == inner[0] * inner[1]


def is_row_major(shape: Shape, strides: Shape) -> bool:
    """If all operands are, NumPy's own result is C-contiguous too, as a fused node's is."""
    steps = [abs(step) for n, step in zip(shape, strides, strict=True) if n > 1 and step]
    return steps == sorted(steps, reverse=True)


def cut(shape: Shape, limit: int, threads: int = 1) -> list[Block]:
    """Even blocks of about `limit` elements or fewer. Their number suits `threads` threads."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= limit)
    size, outer = shape[axis], math.prod(shape[:axis])
    count = -(-size // (limit // math.prod(shape[axis + 1 :])))
    while count < size and outer * count % threads and outer * count < 8 * threads:
        count += 1
    bounds = itertools.pairwise(size * part // count for part in range(count + 1))
    pieces = [slice(*pair) for pair in bounds]
    singles = ([slice(index, index + 1) for index in range(n)] for n in shape[:axis])
    return list(itertools.product(*singles, pieces))


def part_of(operand: Any, block: Block) -> Any:
    """An operand of full rank within a block. An axis that it broadcasts stays whole."""
    return operand[tuple([_ALL if n == 1 else s for n, s in zip(operand.shape, block)])]  # noqa: B905


def layouts_of(operands: Sequence[Any], array: Any = np.ndarray) -> tuple[Any, ...]:
    """All that a plan for these operands may depend on."""
    return tuple([(x.dtype, x.shape, x.strides) if type(x) is array else type(x) for x in operands])


def extents(layout: Any) -> tuple[Shape, Shape]:
    return layout[1:] if type(layout) is tuple else ((), ())


def is_as_planned(layout: Any, planned: Any) -> bool:
    """A task may return another dtype or rank than it did when traced, or no array at all."""
    if not isinstance(planned, TensorType):
        return layout is planned.kind
    rank = len(planned.shape or ())
    if type(layout) is tuple:
        return bool(layout[0] == planned.dtype and len(layout[1]) == rank)
    return not rank and planned.dtype is not None and layout is planned.dtype.type


def are_rows(arrays: Sequence[tuple[Shape, Shape]], expected: Sequence[Any], width: int) -> bool:
    """Whether the operands that were planned as rows have this width, and the rest are columns."""
    return width > 1 and all(
        shape[-1] == (1 if planned.example.shape[-1] == 1 else width)
        for (shape, _), planned in zip(arrays, expected, strict=True)
        if shape
    )
