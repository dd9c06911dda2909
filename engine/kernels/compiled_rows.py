"""Fused rows as a call list, so that their threads need the GIL only to begin.

With many rows, a part takes a few of them through every member, and intermediates stay in its
thread's cache. With few, that would have each thread read all the weights for little arithmetic.
Then each member is a phase, and the threads share a product's columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.buffer_plans import BufferPlan, Layout, Step
from anabranch.engine.kernels.buffers import addresses_of, pool
from anabranch.engine.kernels.fused_loops import FusedLoop
from anabranch.engine.kernels.geometry import PLANS_KEPT
from anabranch.engine.kernels.matrices import PackedMatrix
from anabranch.engine.kernels.numba.builder.abi import MAX_TILE_BYTES, TILE_ROWS
from anabranch.engine.kernels.numba.call_lists import (
    FIRST_ROW,
    LEAST_PART_SECONDS,
    MOST_PART_SECONDS,
    ROWS,
    SCRATCH,
    CallList,
    KernelCall,
    Launch,
    Linear,
    Piece,
    Rows,
    given,
    tapered,
)
from anabranch.engine.kernels.numba.host import as_array
from anabranch.engine.kernels.numba.nests import call_on_rows
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.kernels.row_maps import Product
from anabranch.engine.threads import parallel

# Rows in a part that goes through every member. Fewer would wait for the weights to come from
# memory, and more would push the intermediates out of the cache, unless those are narrow.
_LEAST_ROWS, _MOST_ROWS, _MOST_BYTES = 4 * TILE_ROWS, 12 * TILE_ROWS, 1 << 18
_PHASED_ROWS = 224  # Beyond two small parts for each thread. With fewer, the members are phases.
_SECONDS_PER_ELEMENT = 5e-10  # Of a compiled loop.
# The given numbers begin with these. The operands' addresses follow.
_ALL_ROWS, _SHARED_MEMORY, _OUT = map(given, range(3))
_FIRST_OPERAND = 3


class _Draft(NamedTuple):
    call_list: CallList
    loop_bytes: int  # Of scratch memory for loops, whatever the number of rows.


def _seconds(step: Step, rows: int) -> float:
    if isinstance(step.kernel, Product):
        return step.kernel.matrix.seconds_for(rows)
    return rows * step.width * _SECONDS_PER_ELEMENT


class CompiledRows:
    def __init__(self, buffer_plan: BufferPlan) -> None:
        self._steps, self._row_bytes = buffer_plan
        kernels = [step.kernel for step in self._steps]
        self._matrices = [kernel.matrix for kernel in kernels if isinstance(kernel, Product)]
        self._numpy_loop = next(
            (k for k in kernels if isinstance(k, FusedLoop) and k.obeys_errstate), None
        )
        self._seconds_for = lru_cache(PLANS_KEPT)(self._seconds)
        self._is_packed = False
        self._draft_for = lru_cache(16)(self._draft)
        self._launch_for = lru_cache(PLANS_KEPT)(self._launch)

    def run(self, layouts: tuple[Layout, ...], shape: tuple[int, ...], operands: Any) -> Any:
        """The result, which has `shape`, or None if NumPy has to make it."""
        if not self._is_packed:
            if any(matrix.form.uses_blas for matrix in self._matrices):
                return None
            self._is_packed = True
        if self._numpy_loop and self._numpy_loop.needs_numpy():
            return None
        rows = math.prod(shape[:-1])
        is_long = self._seconds_for(rows) > 4 * LEAST_PART_SECONDS
        planned = self._launch_for(layouts, rows, parallel.available_threads() if is_long else 1)
        if planned is None or not planned[0].call_list.is_ready(rows * shape[-1]):
            return None
        launch, shared_bytes = planned
        try:
            arrays = [x if type(x) is np.ndarray else as_array(x) for x in operands]
        except OverflowError:
            return None
        out = pool.empty(shape, self._steps[-1].dtype)
        _memory, shared = pool.scratch(shared_bytes)
        run_launch(launch, [rows, shared, *addresses_of([out, *arrays])])
        return out

    def _seconds(self, rows: int) -> float:
        return sum(_seconds(step, rows) for step in self._steps)

    def _launch(
        self, layouts: tuple[Layout, ...], rows: int, threads: int
    ) -> tuple[Launch, int] | None:
        """The launch, and the bytes of intermediates that its threads share."""
        seconds, row_bytes = self._seconds_for(rows) / rows, self._row_bytes
        is_phased = threads > 1 and rows < _PHASED_ROWS + 2 * _LEAST_ROWS * threads
        if (draft := self._draft_for(layouts, is_phased)) is None:
            return None
        if is_phased:
            phases = [
                (range(index, index + 1), _pieces_of(step, rows, threads))
                for index, step in enumerate(self._steps)
            ]
        else:
            least = max(_LEAST_ROWS, int(LEAST_PART_SECONDS / seconds))
            most = max(_MOST_ROWS, least, _MOST_BYTES // (row_bytes + MAX_TILE_BYTES))
            pieces = [Piece(*span) for span in tapered(rows, threads, least, most, TILE_ROWS)]
            phases = [(range(len(self._steps)), pieces)]
        tallest = max(piece.rows for _, pieces in phases for piece in pieces)
        own_bytes = draft.loop_bytes + tallest * (MAX_TILE_BYTES + row_bytes * (not is_phased))
        launch = draft.call_list.launch(phases, threads, own_bytes, rows * seconds)
        return launch, rows * row_bytes * is_phased

    def _draft(self, layouts: Sequence[Layout], is_phased: bool) -> _Draft | None:
        """A thread's scratch memory has room for a product's last columns, then for intermediates
        unless those are shared, and then for what a loop saves."""
        places = [
            Rows(given(position) + FIRST_ROW * layout.row_step, *layout)
            for position, layout in enumerate(layouts, _FIRST_OPERAND)
        ]
        scratch = SCRATCH + ROWS * (MAX_TILE_BYTES + self._row_bytes * (not is_phased))
        calls: list[KernelCall] = []
        loop_bytes = 0
        for step in self._steps:
            kernel: Any = step.kernel
            operands = [places[position] for position in step.reads]
            out = Rows(_start(step.offset, step.layout.row_step, is_phased), *step.layout)
            places.append(out)
            if isinstance(kernel, Product):
                assert isinstance(kernel.matrix.form, PackedMatrix)
                if not kernel.matrix.can_read(*operands):
                    return None
                calls.append(kernel.matrix.form.call(operands[0], out))
            elif made := call_on_rows(kernel.formula, operands, out, scratch):
                calls.append(made[0])
                loop_bytes = max(loop_bytes, made[1])
            else:
                return None
        return _Draft(CallList(calls), loop_bytes)


def _pieces_of(step: Step, rows: int, threads: int) -> list[Piece]:
    """A loop is cut between rows. So is a product, but only if it has too few panels."""
    seconds = _seconds(step, rows) / rows
    if not isinstance(step.kernel, Product):
        least = int(LEAST_PART_SECONDS / seconds / 4)  # Its rows are in other cores' caches anyway.
        return [Piece(*span) for span in tapered(rows, threads, least, rows, 1)]
    width, unit = step.width, step.kernel.matrix.form.granule
    layers = math.ceil(2 * threads / math.ceil(width / unit))
    height = min(max(math.ceil(rows / layers / TILE_ROWS) * TILE_ROWS, _LEAST_ROWS), rows)
    least, most = (
        math.ceil(limit / (height * seconds) * width)
        for limit in (LEAST_PART_SECONDS, MOST_PART_SECONDS)
    )
    return [
        Piece(first, min(height, rows - first), *band)
        for band in tapered(width, threads, least, most, unit)
        for first in range(0, rows, height)
    ]


def _start(offset: int | None, row_step: int, is_phased: bool) -> Linear:
    if offset is None:
        return _OUT + FIRST_ROW * row_step
    if is_phased:
        return _SHARED_MEMORY + _ALL_ROWS * offset + FIRST_ROW * row_step
    return SCRATCH + ROWS * (MAX_TILE_BYTES + offset)
