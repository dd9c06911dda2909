"""A kernel's nested loops over arrays of one layout, and how threads share them."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anabranch.engine.kernels.buffers import address_of
from anabranch.engine.kernels.formulas import Formula
from anabranch.engine.kernels.geometry import Shape
from anabranch.engine.kernels.numba.builder.abi import CACHE_LINE, MAX_TABLE
from anabranch.engine.kernels.numba.call_lists import (
    FIRST_COLUMN,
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
from anabranch.engine.kernels.numba.handwritten import Executor
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.kernels.numba.source import (
    AXES,
    DENSE,
    FIRST_ARRAY,
    SCRATCH_ITEMSIZE,
    STRIDED,
    UNIFORM,
    Variant,
    may_decline,
)
from anabranch.engine.threads import parallel

# A kernel goes over a row several times, which gains little once the row has left the cache.
MAX_ROW = 1 << 16
_UNROLLED_WIDTH = 4
_MAX_AXES = 8  # Python nests no more than twenty blocks.
_EVEN_SHARES = 16  # An axis of this length can be cut finely enough.
_SECONDS_PER_COST = 8e-12  # For each byte of the widest term.
_SECONDS_PER_ROW = 3e-9


class Axis(NamedTuple):
    size: int
    is_reduced: bool
    strides: Shape  # Of each array.


def merged_axes(
    shape: Shape, row: Sequence[int], order: Sequence[int], strides: Sequence[Shape]
) -> list[Axis]:
    """From the outermost loop to the innermost, with neighbours as one where every array allows."""
    axes: list[Axis] = []
    columns = list(zip(*strides, strict=True))
    for axis in order:
        size, is_reduced, steps = shape[axis], axis in row, columns[axis]
        if size == 1:
            continue
        if axes and axes[-1][1:] == (is_reduced, tuple([step * size for step in steps])):
            size *= axes.pop().size
        axes.append(Axis(size, is_reduced, steps))
    return axes or [Axis(1, False, (0,) * len(strides))]


def axis_to_cut(axes: Sequence[Axis], is_reduced: bool) -> int | None:
    """The outermost that is long enough, or else the longest."""
    places = [place for place, axis in enumerate(axes) if axis.is_reduced == is_reduced]
    return max(places, key=lambda place: min(axes[place].size, _EVEN_SHARES), default=None)


def _kind(step: int, itemsize: int) -> int:
    return UNIFORM if not step else DENSE if step == itemsize else STRIDED


def call_on_rows(
    formula: Formula, operands: Sequence[Rows], out: Rows, scratch: Linear
) -> tuple[KernelCall, int] | None:
    """A simple loop's entry in the call list of fused rows, and the scratch bytes that it needs."""
    matrices = [*operands, out]
    if may_decline(formula) or formula.limits or (formula.row and not 1 < out.width <= MAX_ROW):
        return None
    steps = [x.column_step * (x.width > 1) for x in matrices]
    if any(step % x.itemsize for step, x in zip(steps, matrices, strict=True)):
        return None
    variant = Variant(formula, tuple(map(_kind, steps, [x.itemsize for x in matrices])))
    is_one_row = not formula.row and out.width > 1
    is_one_row &= all(x.row_step == s * out.width for s, x in zip(steps, matrices, strict=True))
    table: list[Linear | int] = [scratch, 0, *(x.start for x in matrices)]
    table += (1, 1, 1, ROWS * out.width) if is_one_row else (1, 1, ROWS, out.width)
    for step, x in zip(steps, matrices, strict=True):
        table += [0, 0, x.row_step, step]
    scratch_bytes = variant.scratch_rows() * out.width * SCRATCH_ITEMSIZE
    return KernelCall(kernel_cache.handle_for(variant), table), scratch_bytes


class Chunks(NamedTuple):
    """A reduced axis in pieces, each with totals of its own. They depend on the shape alone."""

    axis: int
    number: int
    steps: Sequence[int]  # For each array, the bytes from one piece's to the next one's.


class Nest:
    def __init__(
        self,
        formula: Formula,
        axes: Sequence[Axis],
        itemsizes: Sequence[int],
        overwritten: tuple[tuple[int, int], ...] = (),
        checks: bool = False,
        stores: bool = False,
        chunks: Chunks | None = None,
    ) -> None:
        count, width, steps = len(itemsizes), axes[-1].size, axes[-1].strides
        self._cut = chunks.axis if chunks else axis_to_cut(axes, False)
        self._axes, self._stores, self._chunks = axes, stores, chunks
        self._padding = [Axis(1, False, (0,) * count)] * (AXES - len(axes))
        kinds = list(map(_kind, steps, itemsizes))
        for unread in set(range(count - formula.result_count)) - formula.operands().keys():
            kinds[unread] = UNIFORM
        is_short = width <= _UNROLLED_WIDTH and self._cut != len(axes) - 1
        depth = max(len(axes), AXES)
        variant = Variant(formula, tuple(kinds), overwritten, depth, width * is_short, checks)
        self._handle = kernel_cache.handle_for(variant)
        self._scratch_bytes = variant.scratch_rows() * width * SCRATCH_ITEMSIZE
        self._may_decline = checks or may_decline(formula)
        self._size = math.prod(axis.size for axis in axes)
        widest = max(term.dtype.itemsize for term in formula.terms if term.op != "operand")
        cost = (formula.cost + formula.result_count) * widest
        self._seconds = self._size * (cost * _SECONDS_PER_COST + _SECONDS_PER_ROW / width)
        self.is_long = self._cut is not None and self._seconds > 2 * LEAST_PART_SECONDS
        self._pack = struct.Struct(f"{FIRST_ARRAY + count}Q").pack
        self._rest = array("q", self._sizes_and_strides()).tobytes()
        self._calls: CallList | None = None
        self._launches: dict[int, Launch] = {}  # By the number of threads.
        self.is_possible = (
            depth <= _MAX_AXES
            and FIRST_ARRAY + count + (count + 1) * depth <= MAX_TABLE
            and not (self._scratch_bytes and width > MAX_ROW)
            # A field of a structured array may lie at any distance from the next.
            and not any(step % size for step, size in zip(steps, itemsizes, strict=True))
        )

    def _sizes_and_strides(self) -> list[int]:
        sizes, _, strides = zip(*self._padding, *self._axes, strict=True)
        return [*sizes, *(step for steps in zip(*strides, strict=True) for step in steps)]

    def request(self) -> None:
        if self.is_possible:
            kernel_cache.request(self._handle)
            if self.is_long or self._chunks:
                kernel_cache.request(kernel_cache.handle_for(Executor()))

    def is_ready(self) -> bool:
        """If not, the work that NumPy now does counts towards a request."""
        if not self.is_possible:
            return False
        if self._chunks:
            return self._call_list().is_ready(self._size)
        if self._handle.function is None:
            kernel_cache.note_use(self._handle, self._size)
            if self.is_long and parallel.available_threads() > 1:  # One process can build both.
                kernel_cache.note_use(kernel_cache.handle_for(Executor()), self._size)
            return False
        return True

    def run(self, addresses: Sequence[int]) -> bool:
        """Once it is ready. False if the kernel has declined, after writing what it pleased."""
        flag = array("q", [0]) if self._may_decline else None
        flag_address = flag.buffer_info()[0] if flag else 0
        threads = parallel.available_threads() if self.is_long else 1
        is_cut = threads > 1 or (self.is_long and self._seconds > MOST_PART_SECONDS)
        if self._chunks or (is_cut and self._call_list().is_ready(self._size)):
            launch = self._launches.get(threads) or self._launch(threads)
            run_launch(launch, [flag_address, *addresses])
        else:
            scratch = np.empty(self._scratch_bytes, np.uint8) if self._scratch_bytes else None
            head = self._pack(
                0 if scratch is None else address_of(scratch), flag_address, *addresses
            )
            self._handle.function(head + self._rest)  # type: ignore[misc]
        return not (flag and flag[0])

    def _call_list(self) -> CallList:
        self._calls = self._calls or self._list_calls()
        return self._calls

    def _list_calls(self) -> CallList:
        """A part's rows are along the axis that is cut. Its first column is its chunk's number."""
        assert self._cut is not None
        starts: list[Linear] = []
        for n, step in enumerate(self._axes[self._cut].strides):
            start = given(1 + n) + FIRST_ROW * step
            starts.append(start + FIRST_COLUMN * self._chunks.steps[n] if self._chunks else start)
        rest: list[Linear | int] = [*self._sizes_and_strides()]
        rest[len(self._padding) + self._cut] = ROWS
        return CallList([KernelCall(self._handle, [SCRATCH, given(0), *starts, *rest])])

    def _launch(self, threads: int) -> Launch:
        assert self._cut is not None
        size = self._axes[self._cut].size
        if self._chunks:
            ends = [size * n // self._chunks.number for n in range(self._chunks.number + 1)]
            pieces = [Piece(ends[n], ends[n + 1] - ends[n], n) for n in range(len(ends) - 1)]
        else:
            least, most = (
                math.ceil(size * seconds / self._seconds)
                for seconds in (LEAST_PART_SECONDS / 2, MOST_PART_SECONDS)
            )
            unit = CACHE_LINE if self._cut == len(self._axes) - 1 else 1
            pieces = [Piece(*span) for span in tapered(size, threads, least, most, unit)]
        phases = [(range(1), pieces)]
        launch = self._call_list().launch(phases, threads, self._scratch_bytes, self._seconds)
        self._launches[threads] = launch._replace(stores=self._stores)
        return self._launches[threads]
