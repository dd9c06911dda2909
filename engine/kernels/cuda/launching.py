"""Launching a formula's generated kernel on CuPy arrays, on the current stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.cuda.source import ENTRY, OPTIONS, WARP, source_of
from anabranch.engine.kernels.formulas import Axes, Formula
from anabranch.engine.kernels.geometry import (
    PLANS_KEPT,
    Shape,
    are_rows,
    extents,
    is_as_planned,
    layouts_of,
    line_up,
)
from anabranch.engine.ops.cuda_indexing import MAX_INT, index_type

_THREADS = 128
_WARP_ROW = 1 << 11  # A longer row gets a block of threads.
_ROW_BLOCK_THREADS = 512
# One block would leave a GPU idle for long. CuPy can split a row, but only if there is no other.
_LONG_ROW = 1 << 18


class _Launch(NamedTuple):
    kernel: Callable[[tuple[Any, ...]], None]
    shape: Shape
    sizes: list[Any]  # And the result's strides.
    strides: list[list[Any] | None]  # None for a number.


class DeviceKernel:
    def __init__(
        self, formula: Formula, expected: Sequence[Any], xp: Any, axes: Axes | None = None
    ) -> None:
        self._xp = xp
        self._dtype = formula.terms[-1].dtype
        self._launch_for = lru_cache(PLANS_KEPT)(partial(_prepare, xp, formula, expected, axes))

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
        launch.kernel((*args, out))
        return out


@lru_cache(maxsize=1024)
def _kernel(xp: Any, source: str) -> Any:
    return xp.RawKernel(source, ENTRY, OPTIONS)


def _prepare(
    xp: Any, formula: Formula, expected: Sequence[Any], axes: Axes | None, layouts: Sequence[Any]
) -> _Launch | None:
    is_array = [type(layout) is tuple for layout in layouts]
    if not all(map(is_as_planned, layouts, expected)):
        return None
    if not all(type(layout) is tuple or layout in (int, float) for layout in layouts):
        return None
    arrays = list(map(_in_elements, layouts))
    given = arrays[0][0]
    if axes and axes.groups and given[1] % axes.groups:
        return None
    if axes and axes.by_channel:
        if any(own != given[1:2] for own, _ in arrays[1:] if own):
            return None
        arrays = [_by_channel(*array, len(given), axes.groups) for array in arrays]
    if not (geometry := line_up(arrays)):
        return None
    shape = geometry.shape
    if axes and shape != arrays[0][0]:
        return None
    if not axes and formula.has_rows and not are_rows(arrays, expected, shape[-1]):
        return None
    row = axes.row if axes else (len(shape) - 1,) * formula.has_rows
    arrays.append((shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))))
    outer, outer_steps = _merged(arrays, shape, [a for a in range(len(shape)) if a not in row])
    inner, inner_steps = _merged(arrays, shape, row)
    items, width = math.prod(outer), math.prod(inner)
    if not formula.has_rows:
        inner, inner_steps = (), [()] * len(arrays)
    per_row = _threads_per_row(items, width, is_dense=inner_steps[-1][-1:] == (1,))
    threads = max(per_row, _THREADS)
    blocks = -(-items * per_row // threads)
    if blocks > MAX_INT or (width > _LONG_ROW and items == 1):  # A grid can have no more blocks.
        return None
    index = index_type(items * width)
    source = source_of(formula, len(outer), len(inner), per_row, is_array, np.dtype(index))
    *strides, own = (
        list(map(np.int64, a + b)) for a, b in zip(outer_steps, inner_steps, strict=True)
    )
    return _Launch(
        partial(_kernel(xp, source), (blocks,), (threads,)),
        given if axes else shape,
        [*map(index, outer + inner), *own],
        [steps if has_steps else None for steps, has_steps in zip(strides, is_array, strict=True)],
    )


def _in_elements(layout: Any) -> tuple[Shape, Shape]:
    shape, strides = extents(layout)
    return shape, tuple(step // layout[0].itemsize for step in strides)


def _by_channel(shape: Shape, steps: Shape, rank: int, groups: int) -> tuple[Shape, Shape]:
    """An operand's layout with its channels on axis 1, and that axis cut into any groups."""
    if len(shape) == 1:
        shape, steps = (1, *shape) + (1,) * (rank - 2), (0, *steps) + (0,) * (rank - 2)
    if shape and groups:
        size = shape[1] // groups
        return (shape[0], groups, size, *shape[2:]), (steps[0], size * steps[1], *steps[1:])
    return shape, steps


def _merged(
    arrays: Sequence[tuple[Shape, Shape]], shape: Shape, axes: Sequence[int]
) -> tuple[Shape, list[Shape]]:
    """These axes as the fewest that will do, one at least: their sizes, and each array's steps."""
    sizes = (1, *(shape[axis] for axis in axes))
    layouts = []
    for own, steps in arrays:
        full = [0] * (len(shape) - len(own)) + [
            s * (n > 1) for n, s in zip(own, steps, strict=True)
        ]
        layouts.append((sizes, (0, *(full[axis] for axis in axes))))
    geometry = line_up(layouts)
    assert geometry is not None
    rank = max(sum(n > 1 for n in geometry.merged), 1)
    return geometry.merged[-rank:], [steps[-rank:] for steps in geometry.strides]


def _threads_per_row(rows: int, width: int, is_dense: bool) -> int:
    """How many threads share a row, so that neighbouring threads touch neighbouring memory."""
    if width == 1 or (not is_dense and rows >= width):
        return 1
    return WARP if width <= _WARP_ROW else _ROW_BLOCK_THREADS
