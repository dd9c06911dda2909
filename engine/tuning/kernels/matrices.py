"""The constant right operand of a product, which is laid out anew once it has proved busy.

That happens in the background, so loading, compiling and a first answer copy no weights.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.engine.tuning.kernels.resources import Resources, aligned_empty
from anabranch.engine.tuning.native.host import Rows, address_of
from anabranch.engine.tuning.native.recipes import Tiled
from anabranch.engine.tuning.native.scripts import (
    COLUMNS,
    FIRST_COLUMN,
    ROWS,
    SCRATCH,
    Call,
    Linear,
)
from anabranch.engine.tuning.native.workshop import Order, workshop

_LAY_OUT_AT_USE = 3
_MANY_ROWS = 256  # From here on, the layout of the weights makes no difference to BLAS.
_STRIP = 32  # Columns that are copied at a time, so that both sides stay in cache.
_TABLE = struct.Struct("11q")


class BlasMatrix:
    """Matrices that stand side by side."""

    uses_blas = True
    granule = 16

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate((part.shape[1] for part in parts), initial=0))

    def multiply(self, rows: Any, out: Any, band: slice) -> None:
        for part, start in zip(self.parts, self._starts, strict=False):
            first, end = max(band.start, start), min(band.stop, start + part.shape[1])
            if first < end:
                np.matmul(rows, part[:, first - start : end - start], out[:, first:end])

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


class PackedMatrix:
    """Panels of `granule` columns, for the compiled kernel. The last is padded with zeros."""

    uses_blas = False

    def __init__(self, source: BlasMatrix, width: int, order: Order) -> None:
        assert order.function is not None
        self._function: Callable[[bytes], int] = order.function
        self._order = order
        self._width = width
        depth, dtype = len(source.parts[0]), source.parts[0].dtype
        self.granule = step = Tiled("product", dtype).tile_width()
        self._panels = aligned_empty((-(-width // step), depth, step), dtype)
        self._panels[-1] = 0
        for first, strip in source.strips(step):
            self._panels[first // step, :, : strip.shape[1]] = strip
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

    def call(self, rows: Rows, out: Rows) -> tuple[Call, int] | None:
        """Its call in a script. Scratch memory begins with room for a tile's part of each row."""
        _, depth, _ = self._panels.shape
        if (rows.width, rows.itemsize) != (depth, out.itemsize):
            return None
        if depth > 1 and rows.column_step != rows.itemsize:
            return None
        table: list[Linear | int] = [ROWS, depth, self._width, self._address, SCRATCH]
        table += [rows.start, rows.row_step, out.start, out.row_step, FIRST_COLUMN, COLUMNS]
        return Call(self._order, table), 0

    def dense(self) -> Any:
        return np.hstack(self._panels)[:, : self._width]


class Matrix:
    """Nodes that read the same weights share one."""

    def __init__(self, resources: Resources, parts: Sequence[Any]) -> None:
        self.form: BlasMatrix | PackedMatrix = BlasMatrix(parts)
        self.dtype = parts[0].dtype
        self.depth, self.width = len(parts[0]), sum(part.shape[1] for part in parts)
        self._resources = resources
        self._is_dense = len(parts) == 1 and parts[0].flags.c_contiguous
        # One token for each use until it is laid out. Whoever pops the zero asks for that.
        self._countdown = [] if self._is_dense and not resources.jit else [*range(_LAY_OUT_AT_USE)]

    def note_use(self, rows: int) -> None:
        if self._countdown and (self._resources.jit or rows < _MANY_ROWS):
            try:
                is_due = not self._countdown.pop()
            except IndexError:
                return
            if is_due and self._resources.may_copy(self.depth * self.width * self.dtype.itemsize):
                recipe = Tiled("product", self.dtype) if self._resources.jit else None
                workshop.later(self._lay_out, recipe)

    def _lay_out(self, order: Order | None) -> None:
        assert isinstance(self.form, BlasMatrix)
        if order and order.function:
            self.form = PackedMatrix(self.form, self.width, order)
        elif not self._is_dense:
            self.form = BlasMatrix([self.form.dense()])
