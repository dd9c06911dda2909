"""A kernel's nested loops over arrays of one layout, and how threads share them."""

from __future__ import annotations

import itertools
import math
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anabranch.engine.kernels.buffers import address_of
from anabranch.engine.kernels.formulas import BOOL, Formula, FormulaBuilder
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
    FIRST_ARRAY,
    SCRATCH_ITEMSIZE,
    STRIDED,
    UNIFORM,
    Variant,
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
    shifts: Shape = ()  # By which the first arrays are rolled, if any is.


def merged_axes(
    shape: Shape,
    row: Sequence[int],
    order: Sequence[int],
    strides: Sequence[Shape],
    shifts: Sequence[Mapping[int, int]] = (),
) -> list[Axis]:
    """From the outermost loop to the innermost, with neighbours as one where every array allows."""
    axes: list[Axis] = []
    columns = list(zip(*strides, strict=True))
    for axis in order:
        size, is_reduced, steps = shape[axis], axis in row, columns[axis]
        if size == 1:
            continue
        own = tuple([rolled.get(axis - len(shape), 0) % size for rolled in shifts])
        own = own if any(own) else ()
        if axes and not own and axes[-1][1:] == (is_reduced, tuple([n * size for n in steps]), ()):
            size *= axes.pop().size
        axes.append(Axis(size, is_reduced, steps, own))
    return axes or [Axis(1, False, (0,) * len(strides))]


def axis_to_cut(axes: Sequence[Axis], is_reduced: bool) -> int | None:
    """The outermost that is long enough, or else the longest."""
    places = [place for place, axis in enumerate(axes) if axis.is_reduced == is_reduced]
    return max(places, key=lambda place: min(axes[place].size, _EVEN_SHARES), default=None)


def _kind(step: int, itemsize: int) -> int:
    return step // itemsize if -itemsize <= step < STRIDED * itemsize else STRIDED


def call_on_rows(
    formula: Formula, operands: Sequence[Rows], out: Rows, scratch: Linear
) -> tuple[KernelCall, int] | None:
    """A simple loop's entry in the call list of fused rows, and the scratch bytes that it needs."""
    matrices = [*operands, out]
    if formula.may_decline or formula.limits or (formula.row and not 1 < out.width <= MAX_ROW):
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
        self.axes, self._stores, self._chunks = axes, stores, chunks
        self.itemsizes = itemsizes
        self._is_in_pieces = bool(chunks) or any(axis.shifts for axis in axes)
        self._padding = [Axis(1, False, (0,) * count)] * (AXES - len(axes))
        kinds = list(map(_kind, steps, itemsizes))
        for unread in set(range(count - formula.result_count)) - formula.operands.keys():
            kinds[unread] = UNIFORM
        is_short = width <= _UNROLLED_WIDTH and self._cut != len(axes) - 1 and not axes[-1].shifts
        depth = max(len(axes), AXES)
        variant = Variant(formula, tuple(kinds), overwritten, depth, width * is_short, checks)
        self._handle = kernel_cache.handle_for(variant)
        self._scratch_bytes = variant.scratch_rows() * width * SCRATCH_ITEMSIZE
        self._may_decline = checks or formula.may_decline
        self.size = math.prod(axis.size for axis in axes)
        self.seconds = self.size * (formula.cost * _SECONDS_PER_COST + _SECONDS_PER_ROW / width)
        self.is_long = self._cut is not None and self.seconds > 2 * LEAST_PART_SECONDS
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
        sizes, _, strides, _ = zip(*self._padding, *self.axes, strict=True)
        return [*sizes, *(step for steps in zip(*strides, strict=True) for step in steps)]

    def request(self) -> None:
        if self.is_possible:
            kernel_cache.request(self._handle)
            if self.is_long or self._is_in_pieces:
                kernel_cache.request(kernel_cache.handle_for(Executor()))

    def is_ready(self) -> bool:
        """If not, the work that NumPy now does counts towards a request."""
        if not self.is_possible:
            return False
        if self._is_in_pieces:
            return self._call_list().is_ready(self.size)
        if self._handle.function is None:
            kernel_cache.note_use(self._handle, self.size)
            if self.is_long and parallel.available_threads() > 1:  # One process can build both.
                kernel_cache.note_use(kernel_cache.handle_for(Executor()), self.size)
            return False
        return True

    def run(self, addresses: Sequence[int]) -> bool:
        """Once it is ready. False if the kernel has declined, after writing what it pleased."""
        flag = array("q", [0]) if self._may_decline else None
        flag_address = flag.buffer_info()[0] if flag else 0
        threads = parallel.available_threads() if self.is_long else 1
        is_cut = threads > 1 or (self.is_long and self.seconds > MOST_PART_SECONDS)
        # Another thread may have just made a second list, so the one to launch is asked again.
        calls = self._call_list() if is_cut or self._is_in_pieces else None
        if calls and calls.is_ready(self.size):
            launch = self._launches.get(threads) or self._launch(calls, threads)
            run_launch(launch, [flag_address, *addresses])
        else:
            scratch = np.empty(self._scratch_bytes, np.uint8) if self._scratch_bytes else None
            head = self._pack(
                0 if scratch is None else address_of(scratch), flag_address, *addresses
            )
            self._handle.function(head + self._rest)  # type: ignore[misc]
        return not (flag and flag[0])

    def call(self, starts: Sequence[Linear], rows: Linear | int) -> KernelCall:
        """An entry of a call list, for so many rows of the outermost axis."""
        return self._call(starts, [rows, *(axis.size for axis in self.axes[1:])])

    def _call(self, starts: Sequence[Linear], sizes: Sequence[Linear | int]) -> KernelCall:
        rest: list[Linear | int] = [*self._sizes_and_strides()]
        rest[len(self._padding) : len(self._padding) + len(sizes)] = sizes
        return KernelCall(self._handle, [SCRATCH, given(0), *starts, *rest])

    def _boxes(self) -> list[tuple[range, ...]]:
        """Within each, no array that is rolled wraps around."""
        cuts = (sorted({0, *axis.shifts, axis.size}) for axis in self.axes)
        spans = (itertools.starmap(range, itertools.pairwise(own)) for own in cuts)
        return list(itertools.product(*spans))

    def _call_list(self) -> CallList:
        self._calls = self._calls or CallList(list(map(self._call_for, self._boxes())))
        return self._calls

    def _call_for(self, box: Sequence[range]) -> KernelCall:
        """A part's rows are along the axis that is cut. Its first column is its chunk's number."""
        assert self._cut is not None
        starts = []
        for n, step in enumerate(self.axes[self._cut].strides):
            start = given(1 + n) + FIRST_ROW * step
            for (size, _, strides, shifts), span in zip(self.axes, box, strict=True):
                start += (span.start - sum(shifts[n : n + 1])) % size * strides[n]
            starts.append(start + FIRST_COLUMN * self._chunks.steps[n] if self._chunks else start)
        sizes = [ROWS if axis == self._cut else len(span) for axis, span in enumerate(box)]
        return self._call(starts, sizes)

    def _launch(self, calls: CallList, threads: int) -> Launch:
        phases = [
            (range(n, n + 1), self._pieces(box, threads)) for n, box in enumerate(self._boxes())
        ]
        launch = calls.launch(phases, threads, self._scratch_bytes, self.seconds)
        self._launches[threads] = launch._replace(stores=self._stores)
        return self._launches[threads]

    def _pieces(self, box: Sequence[range], threads: int) -> list[Piece]:
        assert self._cut is not None
        size = len(box[self._cut])
        if self._chunks:
            ends = [size * n // self._chunks.number for n in range(self._chunks.number + 1)]
            return [Piece(ends[n], ends[n + 1] - ends[n], n) for n in range(len(ends) - 1)]
        seconds = self.seconds * math.prod(map(len, box)) / self.size
        least, most = (
            math.ceil(size * limit / seconds)
            for limit in (LEAST_PART_SECONDS / 2, MOST_PART_SECONDS)
        )
        unit = CACHE_LINE if self._cut == len(self.axes) - 1 else 1
        return [Piece(*span) for span in tapered(size, threads, least, most, unit)]


def copy_along(axes: Sequence[Axis], itemsize: int, is_masked: bool = False) -> Nest:
    """The loops that copy a stage to the target of a store. A mask comes between those two."""
    builder = FormulaBuilder()
    dtype = np.dtype(f"u{itemsize}" if itemsize <= 8 else complex)
    value = builder.operand(0, dtype)
    if is_masked:
        mask = builder.operand(1, BOOL)
        builder.mask, value = mask.index, mask.choose(value, 0, dtype)
    return Nest(builder.finish([value]), axes, [itemsize, *[1] * is_masked, itemsize], stores=True)
