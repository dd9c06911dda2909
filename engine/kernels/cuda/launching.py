"""Launching a formula's generated kernel on CuPy arrays, on the current stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.cuda.source import ENTRY, OPTIONS, WARP, Form, source_of
from anabranch.engine.kernels.formulas import Axes, Formula, is_narrow
from anabranch.engine.kernels.geometry import (
    PLANS_KEPT,
    Shape,
    extents,
    is_as_planned,
    layouts_of,
    line_up,
)
from anabranch.engine.kernels.overlaps import Overlaps
from anabranch.engine.kernels.spaces import (
    Space,
    broadcast_strides,
    dense_strides,
    joint_shape,
    overlaps_itself,
    space_of,
)
from anabranch.engine.kernels.totals import totals_of
from anabranch.engine.ops.cuda_indexing import MAX_INT, index_type

_THREADS = 128
_WARP_ROW = 1 << 11  # A longer row gets a block of threads.
_ROW_BLOCK_THREADS = 512
# One block would leave a GPU idle for long. CuPy can split a row, but only if there is no other.
_LONG_ROW = 1 << 18
_PART_STEPS = 32  # A thread takes at least so many elements of a row that is split.
_BUSY_THREADS = 1 << 17
_ARGUMENT_BYTES = 4096


class _Launch(NamedTuple):
    kernel: Callable[[tuple[Any, ...]], None]
    sizes: list[Any]
    strides: list[Any]  # Of each operand, or for a number the type that it is passed as.
    results: list[tuple[Shape, np.dtype[Any], list[Any]]]  # As dense arrays, with their strides.
    overlaps: Overlaps | None  # For a store that may write its target directly.
    parts: int
    width: int


class DeviceKernel:
    def __init__(
        self, formula: Formula, expected: Sequence[Any], xp: Any, axes: Axes | None = None
    ) -> None:
        self._xp = xp
        self._formula = formula
        self._totals = totals_of(formula)
        self._launch_for = lru_cache(PLANS_KEPT)(partial(_prepare, xp, formula, expected, axes))

    def run(self, operands: Sequence[Any], out: Any) -> list[Any] | None:
        """The results, once any store is made, or None if the kernel does not suit the operands."""
        xp, stores = self._xp, self._formula.stores
        launch = self._launch_for(layouts_of(operands, xp.ndarray))
        if launch is None or (args := self._arguments(launch, operands)) is None:
            return None
        is_direct = launch.overlaps is not None and _is_apart(launch.overlaps, operands)
        if self._formula.mask is not None and not is_direct:  # A stage would be copied whole.
            return None
        dense = launch.results[: len(launch.results) - is_direct]
        fits = out is not None and (out.shape, out.dtype) == dense[0][:2] and out.flags.c_contiguous
        results = [out] if fits else [xp.empty(shape, dtype) for shape, dtype, _ in dense]
        totals, written = self._totals if launch.parts > 1 else [], results.copy()
        for total in totals:
            written[total.result] = xp.empty(
                (launch.parts, results[total.result].size), total.dtype
            )
        for array, (_, _, strides) in zip(written, dense, strict=True):
            args += [array, *strides]
        launch.kernel((*args, operands[-1], *launch.strides[-1]) if is_direct else tuple(args))
        for total in totals:
            flat = results[total.result].reshape(-1)
            total.finish(xp, written[total.result], flat, launch.width)
        if stores and not is_direct:
            operands[-1][...] = results.pop()
        return results

    def _arguments(self, launch: _Launch, operands: Sequence[Any]) -> list[Any] | None:
        """None if an int does not fit, which is for the members to report."""
        for position, low, high in self._formula.limits:
            if not low <= operands[position] <= high:
                return None
        args = launch.sizes.copy()
        try:
            for operand, strides in zip(operands, launch.strides, strict=True):
                args += [operand, *strides] if type(strides) is list else [strides(operand)]
        except OverflowError:
            return None
        return args


def _is_apart(overlaps: Overlaps, operands: Sequence[Any]) -> bool:
    """Whether no thread would read what another has written."""
    addresses = [x.data.ptr if type(x) is type(operands[-1]) else 0 for x in operands]
    overlap = overlaps.find(operands, addresses)
    return not (overlap.small or overlap.is_shifted)


@lru_cache(maxsize=1024)
def _kernel(xp: Any, source: str) -> Any:
    return xp.RawKernel(source, ENTRY, OPTIONS)


def _prepare(
    xp: Any, formula: Formula, expected: Sequence[Any], axes: Axes | None, layouts: Sequence[Any]
) -> _Launch | None:
    if not all(map(is_as_planned, layouts, expected)):
        return None
    is_array = [type(layout) is tuple for layout in layouts]
    dtypes = {term.detail: term.dtype for term in formula.terms if term.op == "operand"}
    if any(is_narrow(dtype) and not is_array[position] for position, dtype in dtypes.items()):
        return None
    arrays = list(map(_in_elements, layouts))
    if formula.stores and (not is_array[-1] or overlaps_itself(*layouts[-1])):
        return None
    if not (space := _space_along(axes, arrays) if axes else space_of(formula, arrays)):
        return None
    shape, row = space.shape, space.row
    dense = [space.spread(n, dense_strides(own, 1)) for n, own in enumerate(space.shapes)]
    steps = [*space.strides, *dense]
    outer, outer_steps = _merged(steps, shape, [a for a in range(len(shape)) if a not in row])
    inner, inner_steps = _merged(steps, shape, row)
    items, width = math.prod(outer), math.prod(inner)
    if not formula.has_rows:
        inner, inner_steps = (), [()] * len(steps)
    # The result is read out in the order of the rows, unless it has one element for each.
    leading = inner_steps[: len(arrays)] if space.is_reduced[-1] else inner_steps[-1:]
    per_row = _threads_per_row(items, width, is_dense=(1,) in [own[-1:] for own in leading])
    parts = _parts(formula, items, width, per_row)
    threads = max(per_row, _THREADS)
    blocks = -(-items * parts * per_row // threads)
    if blocks > MAX_INT or (width > _LONG_ROW and items == parts == 1):  # A grid has no more.
        return None
    if 8 * (len(steps) + 1) * (1 + len(outer) + len(inner)) > _ARGUMENT_BYTES:
        return None
    index = index_type(items * width)
    form = Form(
        len(outer), len(inner), per_row, is_array, space.is_reduced, np.dtype(index), parts > 1
    )
    strides = [list(map(np.int64, a + b)) for a, b in zip(outer_steps, inner_steps, strict=True)]
    shapes = [layouts[0][1]] if axes else space.shapes
    result_types = [formula.terms[goal].dtype for goal in formula.results]
    is_direct = formula.stores and not space.is_reduced[-1]
    return _Launch(
        partial(_kernel(xp, source_of(formula, form)), (blocks,), (threads,)),
        list(map(index, outer + inner + (parts,) * (parts > 1))),
        [strides[n] if is_array[n] else dtypes[n].type for n in range(len(arrays))],
        list(zip(shapes, result_types, strides[len(arrays) :], strict=True)),
        Overlaps(layouts, space, formula.operands) if is_direct else None,
        parts,
        width,
    )


def _space_along(axes: Axes, arrays: list[tuple[Shape, Shape]]) -> Space | None:
    """That of a norm, whose first operand has the full shape."""
    given = arrays[0][0]
    if axes.groups and given[1] % axes.groups:
        return None
    if axes.by_channel:
        if any(own != given[1:2] for own, _ in arrays[1:] if own):
            return None
        arrays = [_by_channel(*array, len(given), axes.groups) for array in arrays]
    shape = arrays[0][0]
    if not shape or 0 in shape or joint_shape([own for own, _ in arrays]) != shape:
        return None
    strides = [broadcast_strides(*array, len(shape)) for array in arrays]
    return Space(shape, axes.row, strides, [False], [shape])


def _parts(formula: Formula, rows: int, width: int, per_row: int) -> int:
    """Into how many each row is split, so that a few long ones keep a GPU busy."""
    totals = totals_of(formula)
    if not totals or any(total.op == "prod" or is_narrow(total.dtype) for total in totals):
        return 1
    return max(min(width // (per_row * _PART_STEPS), _BUSY_THREADS // (rows * per_row)), 1)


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
    strides: Sequence[Shape], shape: Shape, axes: Sequence[int]
) -> tuple[Shape, list[Shape]]:
    """These axes as the fewest that will do, one at least: their sizes, and each array's steps."""
    sizes = (1, *(shape[axis] for axis in axes))
    layouts = [(sizes, (0, *(steps[axis] for axis in axes))) for steps in strides]
    geometry = line_up(layouts)
    assert geometry is not None
    rank = max(sum(n > 1 for n in geometry.merged), 1)
    return geometry.merged[-rank:], [steps[-rank:] for steps in geometry.strides]


def _threads_per_row(rows: int, width: int, is_dense: bool) -> int:
    """How many threads share a row, so that neighbouring threads touch neighbouring memory."""
    if width == 1 or (not is_dense and rows >= width):
        return 1
    return WARP if width <= _WARP_ROW else _ROW_BLOCK_THREADS
