"""Spelling a view that NumPy has made as reshaping, slicing and transposing, which devices have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np


def dense_order(memory: Any) -> list[int]:
    """The order of axes in which an array that owns its memory is C-contiguous."""
    axes = list(range(memory.ndim))
    return axes if memory.flags.c_contiguous else sorted(axes, key=lambda a: -memory.strides[a])


def view_like(view: Any, dense: Any, whole: Any) -> Any:
    """What is to `whole` as `view` is to the C-contiguous `dense`. None if it has no spelling."""
    if view.dtype != dense.dtype or not (view.flags.writeable and dense.flags.c_contiguous):
        return None
    if not view.size:
        return (whole.reshape(-1)[:0] if dense.size else whole).reshape(view.shape)
    for shape in _grids(view, dense):
        grid = dense.reshape(shape)
        if found := _index_into(grid, view):
            steps = dense.shape, shape, *found, view.shape
            if _layout(_apply(dense, *steps)) == _layout(view):
                return _apply(whole, *steps)
    return None


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _layout(array: Any) -> Any:
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return _address(array), array.shape, strides


def _grids(view: Any, dense: Any) -> Iterator[tuple[int, ...]]:
    """Shapes that the memory may have had when it was sliced."""
    yield dense.shape
    steps = {abs(stride) // view.itemsize for stride in _layout(view)[2]} - {0}
    for count in range(len(steps), -1, -1):
        for chosen in itertools.combinations(sorted(steps, reverse=True), count):
            pairs = list(itertools.pairwise([dense.size, *chosen, 1]))
            if all(outer % inner == 0 for outer, inner in pairs):
                yield tuple(outer // inner for outer, inner in pairs)


def _index_into(grid: Any, view: Any) -> tuple[tuple[Any, ...], list[int]] | None:
    """The index that would select it, and the order to put the remaining axes in."""
    first = (_address(view) - _address(grid)) // grid.itemsize
    index: list[Any] = [int(start) for start in np.unravel_index(first, grid.shape)]
    axes = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size > 1:
            fits = (a for a, s in enumerate(grid.strides) if grid.shape[a] > 1 and stride % s == 0)
            axis = next(fits, None)
            if axis is None or axis in axes or not stride:
                return None
            start, step = index[axis], stride // grid.strides[axis]
            last = start + (size - 1) * step
            if not 0 <= last < grid.shape[axis]:
                return None
            stop = last + 1 if step > 0 else last - 1 if last else None
            index[axis] = slice(start, stop, step if step != 1 else None)
            axes.append(axis)
    return tuple(index), [sorted(axes).index(axis) for axis in axes]


def _apply(array: Any, own: Any, grid: Any, index: Any, order: list[int], shape: Any) -> Any:
    """Steps that would change nothing are left out."""
    if grid != own:
        array = array.reshape(grid)
    if math.prod(shape) < math.prod(grid) or any(getattr(part, "step", None) for part in index):
        array = array[index if order else (*index, ...)]
    elif order != sorted(order) and len(order) < len(grid):
        array = array.squeeze()
    if order != sorted(order):
        array = array.transpose(order)
    return array if array.shape == shape else array.reshape(shape)
