"""Running products and the fused loops between them on a share of the rows at a time.

Workers then meet once for a whole block of a model, and its intermediates stay small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from anabranch.engine.kernels.buffer_plans import Layout, plan_buffers
from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.compiled_rows import CompiledRows
from anabranch.engine.kernels.geometry import (
    PLANS_KEPT,
    Block,
    Geometry,
    Shape,
    cut,
    extents,
    is_as_planned,
    is_row_major,
    layouts_of,
    line_up,
    part_of,
)
from anabranch.engine.kernels.numba.host import itemsize_of
from anabranch.engine.kernels.operators import ROW_MAP, kernel_of
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.ops.costs import example_shape
from anabranch.engine.threads import parallel

# BLAS repacks the weights for every call. With fewer rows than this, that takes over, and
# threads do better to share each product's columns.
_MIN_ROWS = 48
_BLOCK_ROWS = 512
_BLOCK_ELEMENTS = 1 << 18  # Of the widest intermediate. Narrow rows come in larger blocks.
_SHARED_SECONDS = 1e-4  # By an estimate that counts products at a quarter.


class _Plan(NamedTuple):
    geometry: Geometry  # Of the rows.
    shapes: list[Any]  # For each operand that differs from row to row.
    shape: Shape  # Of the result.
    rows: int
    matrices: tuple[Layout, ...] | None  # If the rows of each operand are evenly spaced.


class FusedRows:
    def __init__(self, use_numba: bool, routine: Routine) -> None:
        self.routine = routine
        self.seconds = routine.seconds
        example = routine.result.example.shape
        self._seconds_per_row = routine.seconds / max(math.prod(example[:-1]), 1)
        maps = [node for node in routine.members if node.target == ROW_MAP]
        widest = max(kernel_of(node).widest for node in maps)
        self._block_rows = max(_BLOCK_ROWS, _BLOCK_ELEMENTS // widest)
        depths = {node.operands[0]: kernel_of(node).depth for node in maps}
        # How many of each operand's axes belong to one row, and what their sizes were planned as.
        tails = [(example_shape(v) or ())[-depths.get(v, 1) :] for v in routine.inputs]
        buffer_plan = plan_buffers(routine) if use_numba else None
        self._compiled = CompiledRows(buffer_plan) if buffer_plan else None
        self._plan_for = lru_cache(PLANS_KEPT)(partial(_plan, routine, tails))

    def __call__(self, *operands: Any) -> Any:
        plan = self._plan_for(layouts_of(operands))
        if plan is None:
            return self.routine.run(None, None, *operands)
        geometry, shapes, shape, rows, matrices = plan
        if self._compiled and matrices:
            out = self._compiled.run(matrices, shape, operands)
            if out is not None:
                return out
        is_long = rows * self._seconds_per_row > _SHARED_SECONDS
        threads = parallel.available_threads() if is_long else 1
        threads = threads if rows >= _MIN_ROWS * threads else 1
        limit = min(self._block_rows, -(-rows // threads))
        if rows <= limit:
            return self.routine.run(None, None, *operands)
        out = pool.empty(shape, self.routine.result.dtype)
        given = [x.reshape(own) if own else x for x, own in zip(operands, shapes, strict=True)]
        whole = out.reshape(*geometry.merged, -1)

        def run_block(block: Block) -> None:
            target = whole[block]
            parts = [part_of(x, block) if own else x for x, own in zip(given, shapes, strict=True)]
            self.routine.fill(target, target, parts)

        parallel.parallel_for(run_block, cut(geometry.merged, limit, threads), threads)
        return out


def _plan(routine: Routine, tails: Sequence[Shape], layouts: Sequence[Any]) -> _Plan | None:
    if not all(map(is_as_planned, layouts, routine.expected)):
        return None
    heads = []
    for layout, tail in zip(layouts, tails, strict=True):
        shape, strides = extents(layout)
        rank = len(shape) - len(tail)
        if shape[rank:] != tail or (len(tail) == 1 and not is_row_major(shape, strides)):
            return None
        heads.append((shape[:rank], strides[:rank]))
    geometry = line_up(heads)
    if not geometry or len(geometry.shape) != len(routine.result.shape) - 1:
        return None
    pairs = zip(geometry.shapes, tails, strict=True)
    shapes = [math.prod(head) > 1 and (*head, *tail) for head, tail in pairs]
    is_flat = math.prod(geometry.merged[:-1]) == 1
    matrices = tuple(map(_as_matrix, layouts, geometry.strides)) if is_flat else None
    shape = (*geometry.shape, routine.result.example.shape[-1])
    return _Plan(geometry, shapes, shape, math.prod(geometry.shape), matrices)


def _as_matrix(layout: Any, row_strides: tuple[int, ...]) -> Layout:
    if type(layout) is not tuple:
        return Layout(1, itemsize_of(layout), 0, 0)
    dtype, shape, strides = layout
    return Layout((1, *shape)[-1], dtype.itemsize, row_strides[-1], (0, *strides)[-1])
