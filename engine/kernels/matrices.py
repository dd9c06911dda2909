"""The constant right operand of a product, which is laid out anew once it has proved busy.

That happens in the background, so loading, compiling and a first answer copy no weights.
Halves and int8 keep their width in every form, and multiply rows of float32.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import address_of, aligned_empty, trim_heap
from anabranch.engine.kernels.formulas import computed_as
from anabranch.engine.kernels.groups import GroupedMatrix, Groups, dequantized_panels
from anabranch.engine.kernels.numba.builder.abi import MAX_TILE_BYTES, TILE_ROWS
from anabranch.engine.kernels.numba.call_lists import (
    COLUMNS,
    FIRST_COLUMN,
    ROWS,
    SCRATCH,
    KernelCall,
    Linear,
    Rows,
)
from anabranch.engine.kernels.numba.handwritten import Tiled
from anabranch.engine.kernels.numba.kernel_cache import KernelHandle, kernel_cache
from anabranch.engine.ops.aten.narrow import multiply_narrow
from anabranch.engine.ops.costs import SECONDS_PER_MULTIPLY_ADD
from anabranch.engine.threads.blas import budget

_LAY_OUT_AT_USE = 3
_MAX_COPIED_BYTES = 1 << 30  # For a program. They take memory beside the originals.
_TRIMMED_BYTES = 1 << 24  # Trimming goes over the whole heap, so it waits for this much.
_MANY_ROWS = 256  # From here on, the layout of the weights makes no difference to BLAS.
_STRIP = 32  # Columns that are copied at a time, so that both sides stay in cache.
# With these kernels OpenBLAS multiplies in place, on one thread, up to so many multiply-adds.
_IN_PLACE_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_IN_PLACE_LIMIT = 100**3
_STACKED_SIZE = 1 << 16  # Smaller weights gain nothing.
_ROWS_PER_READ = 10  # Fewer take no less time, since they wait for the weights to come from memory.
_TABLE = struct.Struct("11q")


class BlasMatrix:
    """Matrices that stand side by side."""

    uses_blas = True
    granule = 16

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.has_threads = parts[0].itemsize >= 4  # Widening takes longest, and BLAS does none.
        self._multiply: Any = np.matmul if self.has_threads else multiply_narrow
        self._starts = list(itertools.accumulate((part.shape[1] for part in parts), initial=0))

    def multiply(self, rows: Any, out: Any, band: slice) -> None:
        for part, start in zip(self.parts, self._starts, strict=False):
            first, end = max(band.start, start), min(band.stop, start + part.shape[1])
            if first < end:
                self._multiply(rows, part[:, first - start : end - start], out[:, first:end])

    def strips(self, width: int) -> Any:
        """Each run of `width` columns, with its first one's index."""
        for first in range(0, self._starts[-1], width):
            pairs = zip(self.parts, self._starts, strict=False)
            pieces = [
                part[:, max(first - at, 0) : max(first + width - at, 0)] for part, at in pairs
            ]
            pieces = [piece for piece in pieces if piece.size]
            yield first, pieces[0] if len(pieces) == 1 else np.hstack(pieces)

    def dense(self) -> Any:
        result = aligned_empty((len(self.parts[0]), self._starts[-1]), self.parts[0].dtype)
        for first, strip in self.strips(_STRIP):
            result[:, first : first + _STRIP] = strip
        return result

    def panels(self, width: int) -> Any:
        """Runs of `width` columns, each contiguous. The last is padded with zeros."""
        depth, dtype = len(self.parts[0]), self.parts[0].dtype
        result = aligned_empty((-(-self._starts[-1] // width), depth, width), dtype)
        result[-1] = 0
        for first, strip in self.strips(width):
            result[first // width, :, : strip.shape[1]] = strip
        return result


class StackedMatrix:
    """Panels of `granule` columns, for one `matmul` over a stack of small products.

    BLAS then packs neither operand, which for a few rows takes as long as the arithmetic.
    """

    uses_blas, has_threads = True, False

    def __init__(self, source: BlasMatrix, width: int, granule: int) -> None:
        self.granule = granule
        self._width = width
        self._panels = source.panels(granule)[:, None]
        self._most_rows = _IN_PLACE_LIMIT // self._panels[0].size

    def multiply(self, rows: Any, out: Any, band: slice) -> None:
        step, stop = self.granule, min(band.stop, self._width)
        first, end = band.start // step, stop // step
        height = _stack_height(len(rows), self._most_rows)
        if rest := len(rows) % height:
            self.multiply(rows[-rest:], out[-rest:], band)
            rows, out = rows[:-rest], out[:-rest]
        stack = rows.reshape(-1, height, rows.shape[1])
        if first < end:
            tiles = out[:, first * step : end * step].reshape(-1, height, end - first, step)
            # In this order a panel stays in cache while all rows pass it.
            np.matmul(stack, self._panels[first:end], tiles.transpose(2, 0, 1, 3), order="C")
        if rest := stop % step:
            tiles = out[:, stop - rest : stop].reshape(-1, height, rest)
            np.matmul(stack, self._panels[end, :, :, :rest], tiles)

    def dense(self) -> Any:
        return np.hstack(self._panels[:, 0])[:, : self._width]


@lru_cache(1024)
def _stack_height(rows: int, most: int) -> int:
    """BLAS is slow on an odd row, and a remainder of rows has to read all the weights again."""
    if rows <= most:
        return rows
    heights = range(most // 2 * 2, TILE_ROWS - 1, -2)
    return next((n for n in heights if not rows % n), most // TILE_ROWS * TILE_ROWS)


class PackedMatrix:
    """Panels of `granule` columns, for the compiled kernel."""

    uses_blas = has_threads = False

    def __init__(
        self, source: BlasMatrix | GroupedMatrix, width: int, handle: KernelHandle
    ) -> None:
        assert handle.function is not None and isinstance(handle.source, Tiled)
        self._function: Callable[[bytes], int] = handle.function
        self._handle = handle
        self._width = width
        self.granule = handle.source.tile_width()
        self._is_grouped = bool(handle.source.group)
        self._panels = source.panels(self.granule)
        self._address = address_of(self._panels)

    def multiply(self, rows: Any, out: Any, band: slice) -> None:
        spare = (
            np.empty((len(rows), self.granule), rows.dtype) if self._width % self.granule else None
        )
        table = _TABLE.pack(
            *(*rows.shape, self._width, self._address),
            0 if spare is None else address_of(spare),
            *(address_of(rows), rows.strides[0]),
            *(address_of(out), out.strides[0]),
            *(band.start, band.stop - band.start),
        )
        self._function(table)

    def call(self, rows: Rows, out: Rows) -> KernelCall:
        """For a call list. Scratch memory begins with room for a tile's part of each row."""
        table: list[Linear | int] = [ROWS, rows.width, self._width, self._address, SCRATCH]
        table += [rows.start, rows.row_step, out.start, out.row_step, FIRST_COLUMN, COLUMNS]
        return KernelCall(self._handle, table)

    def dense(self) -> Any:
        panels = dequantized_panels(self._panels) if self._is_grouped else self._panels
        return np.hstack(panels)[:, : self._width]


class Matrix:
    """Nodes that read the same weights share one. A program's matrices share `copied_bytes`."""

    _replaced_bytes = 0  # Since the heap was trimmed. Only the kernel cache's thread counts them.

    def __init__(
        self,
        parts: Sequence[Any],
        use_numba: bool,
        copied_bytes: list[int],
        groups: Groups | None = None,
    ) -> None:
        self.form: BlasMatrix | GroupedMatrix | StackedMatrix | PackedMatrix = (
            GroupedMatrix(parts[0].T, groups) if groups else BlasMatrix(parts)
        )
        self._source = Tiled("product", parts[0].dtype, getattr(self.form, "group", 0))
        self.stored, self.dtype = parts[0].dtype, computed_as(parts[0].dtype)
        self.depth, self.width = len(parts[0]), sum(part.shape[1] for part in parts)
        self._use_numba, self._copied_bytes = use_numba, copied_bytes
        self._is_dense = len(parts) == 1 and parts[0].flags.c_contiguous
        # One token for each use until it is laid out. Whoever pops the zero asks for that.
        self._countdown = [*range(_LAY_OUT_AT_USE)]
        self._is_waiting = False  # To be laid out in the background.
        self._granule: int | None = None

    def can_read(self, rows: Any) -> bool:
        """Whether `multiply` takes rows of this layout as they are."""
        size = self.dtype.itemsize
        is_dense = rows.column_step == size or self.depth == 1
        return bool((rows.width, rows.itemsize) == (self.depth, size) and is_dense)

    def seconds_for(self, rows: int) -> float:
        return max(rows, _ROWS_PER_READ) * self.depth * self.width * SECONDS_PER_MULTIPLY_ADD

    def note_use(self, rows: int) -> None:
        if not self._countdown:
            if self._is_waiting:
                kernel_cache.resume()
            return
        use_numba, is_wide = self._use_numba, self.stored == self.dtype
        gains_in_blas = self._stacked_granule() or (rows < _MANY_ROWS and not self._is_dense)
        if use_numba or (is_wide and gains_in_blas):
            try:
                is_due = not self._countdown.pop()
            except IndexError:
                return
            # Narrow ones are not counted: with their copy they take no more than float32 would.
            size = self.depth * self.width * self.dtype.itemsize * is_wide
            if is_due and sum(self._copied_bytes) + size <= _MAX_COPIED_BYTES:
                self._copied_bytes.append(size)
                self._is_waiting = True
                kernel_cache.later(self._lay_out, self._source if use_numba else None)

    def _stacked_granule(self) -> int:
        """The width of the stacked form's panels, or zero if that form would be no faster."""
        if self._granule is None:
            self._granule = self._choose_granule()
        return self._granule

    def _choose_granule(self) -> int:
        kernels = budget.kernels()
        if self.depth * self.width >= _STACKED_SIZE and kernels and kernels <= _IN_PLACE_KERNELS:
            for size in (MAX_TILE_BYTES, MAX_TILE_BYTES // 2):
                granule: int = size // self.dtype.itemsize
                if granule <= self.width and TILE_ROWS * self.depth * granule <= _IN_PLACE_LIMIT:
                    return granule
        return 0

    def _lay_out(self, handle: KernelHandle | None) -> None:
        # A forked child repeats the callback that was under way, which may have been all but done.
        try:
            if isinstance(self.form, BlasMatrix | GroupedMatrix):
                self._replace(self.form, handle)
                self._release_original()
        finally:
            self._is_waiting = False

    def _release_original(self) -> None:
        """If it was freed, that was in another thread's heap, which the next copies cannot use."""
        Matrix._replaced_bytes += self.depth * self.width * self.stored.itemsize
        if Matrix._replaced_bytes >= _TRIMMED_BYTES:
            Matrix._replaced_bytes = 0
            trim_heap()

    def _replace(self, form: BlasMatrix | GroupedMatrix, handle: KernelHandle | None) -> None:
        if handle and handle.function:
            self.form = PackedMatrix(form, self.width, handle)
        elif isinstance(form, GroupedMatrix) or self.stored != self.dtype:
            return
        elif granule := self._stacked_granule():
            self.form = StackedMatrix(form, self.width, granule)
        elif not self._is_dense:
            self.form = BlasMatrix([form.dense()])
