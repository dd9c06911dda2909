"""A matrix product whose right operand was packed ahead.

BLAS packs both operands in every call, which for a few rows takes as long as the arithmetic. Here
the weights lie in panels of `tile_width` columns, each contiguous, and rows are read in place.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .abi import CACHE_LINE, TILE_ROWS
from .elementary import inlined, pointer
from .vectors import call, emit_prefetch, primitive, splat

_DEPTH_BLOCK = 384  # So much of a panel stays in the nearest caches while all rows pass it.
_ROW_BLOCK = 22 * TILE_ROWS

_INT64 = ir.IntType(64)


def _tile(real: Any, height: int, lanes: int, vectors: int) -> Any:
    """Sums for `height` rows of one panel, all held in registers. Addresses and steps are bytes.

    On its way it fetches from `ahead` on, so that the next panel comes from memory meanwhile.
    """
    size = np.dtype(real).itemsize
    scalar = ir.FloatType() if size == 4 else ir.DoubleType()
    vector = ir.VectorType(scalar, lanes)
    zeros = ir.Constant(vector, None)

    def emit(builder: Any, *args: Any) -> None:
        rows, row_step, panel, panel_step, out, out_step, depth, adds, ahead, ahead_step = args

        def at(kind: Any, base: Any, step: Any, index: Any, offset: int = 0) -> Any:
            start = builder.add(base, builder.mul(step, index))
            return builder.inttoptr(builder.add(start, _INT64(offset)), kind.as_pointer())

        places = [(row, column) for row in range(height) for column in range(vectors)]
        sums = {place: cgutils.alloca_once_value(builder, zeros) for place in places}
        starts = [at(scalar, rows, row_step, _INT64(row)) for row in range(height)]
        with cgutils.for_range(builder, depth) as loop:
            coming = builder.add(ahead, builder.mul(ahead_step, loop.index))
            emit_prefetch(builder, coming)
            if lanes * vectors * size > 2 * CACHE_LINE:  # With few tiles, a step skips lines.
                emit_prefetch(builder, builder.add(coming, builder.ashr(ahead_step, _INT64(1))))
            weights = [
                builder.load(
                    at(vector, panel, panel_step, loop.index, c * lanes * size), align=size
                )
                for c in range(vectors)
            ]
            for row, start in enumerate(starts):
                x = splat(builder, builder.load(builder.gep(start, [loop.index])), lanes)
                for column, weight in enumerate(weights):
                    total = sums[row, column]
                    name = f"llvm.fmuladd.v{lanes}f{8 * size}"
                    builder.store(
                        call(builder, name, vector, x, weight, builder.load(total)), total
                    )
        targets = {
            (r, c): at(vector, out, out_step, _INT64(r), c * lanes * size) for r, c in places
        }
        with builder.if_then(builder.icmp_signed("!=", adds, _INT64(0))):
            for place, total in sums.items():
                earlier = builder.load(targets[place], align=size)
                builder.store(builder.fadd(builder.load(total), earlier), total)
        for place, total in sums.items():
            builder.store(builder.load(total), targets[place], align=size)

    return primitive(numba.void(*[numba.int64] * 10), emit)


def _strip_multiplier(real: Any, lanes: int, vectors: int) -> Any:
    """A function that multiplies `count` rows by one panel, a tile at a time."""
    six, four, two, one = (_tile(real, height, lanes, vectors) for height in (TILE_ROWS, 4, 2, 1))
    panel_bytes = lanes * vectors * np.dtype(real).itemsize

    def multiply(count: int, operands: Any) -> None:
        rows, row_step, panel, panel_step, out, out_step, depth, adds, ahead = operands
        ahead_step = -(-panel_bytes // -(-count // TILE_ROWS))  # Each tile fetches its share.
        while count > 0:
            args = rows, row_step, panel, panel_step, out, out_step, depth, adds, ahead, ahead_step
            # Two tiles of four keep more sums going than one of six and one of two.
            if count >= TILE_ROWS and count != 8:
                six(*args)
                height = TILE_ROWS
            elif count >= 4:
                four(*args)
                height = 4
            elif count >= 2:
                two(*args)
                height = 2
            else:
                one(*args)
                height = 1
            count, rows, out = count - height, rows + height * row_step, out + height * out_step
            ahead += ahead_step * depth

    return inlined(multiply)


def multiplier(real: Any, lanes: int, vectors: int) -> Any:
    """A function that multiplies `count` rows by packed panels.

    Unless `width` fills the last panel, `spare` must have room for a panel's part of each row.
    """
    strip, size = _strip_multiplier(real, lanes, vectors), np.dtype(real).itemsize
    tile_width = lanes * vectors
    step = tile_width * size

    def multiply(*operands: int) -> None:
        count, depth, width, panels, spare, rows, row_step, out, out_step = operands
        whole, rest = width // tile_width, width % tile_width
        for first in range(0, count, _ROW_BLOCK):
            height = min(_ROW_BLOCK, count - first)
            for start in range(0, depth, _DEPTH_BLOCK):
                part = min(_DEPTH_BLOCK, depth - start)
                block = rows + first * row_step + start * size
                for index in range(whole + (rest > 0)):
                    panel = panels + (index * depth + start) * step
                    # A whole tile would overrun the rows, so the last few columns go aside first.
                    aside = index == whole
                    to = spare + first * step if aside else out + first * out_step + index * step
                    to_step, ahead = step if aside else out_step, panel + depth * step
                    strip(height, (block, row_step, panel, step, to, to_step, part, start, ahead))
        for row in range(count if rest else 0):
            source = pointer(spare + row * step, real)
            target = pointer(out + row * out_step + whole * step, real)
            for column in range(rest):
                target[column] = source[column]

    return inlined(multiply)


def product(real: Any, lanes: int, vectors: int) -> Any:
    """The kernel. Its table has the arguments of `multiplier`, and a band's start and width."""
    multiply, size = multiplier(real, lanes, vectors), np.dtype(real).itemsize

    def kernel(t: Any) -> int:
        skipped, width = t[9] * size, min(t[10], t[2] - t[9])
        multiply(t[0], t[1], width, t[3] + skipped * t[1], t[4], t[5], t[6], t[7] + skipped, t[8])
        return 0

    return kernel
