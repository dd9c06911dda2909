"""A matrix product whose right operand was packed ahead.

BLAS packs both operands in every call, which for a few rows takes as long as the arithmetic. Here
the weights lie in panels of `tile_width` columns, each contiguous, and rows are read in place.
Halves and int8 stay so in their panels, and are widened in registers.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .abi import CACHE_LINE, GROUP_TRAILER, TILE_ROWS
from .elementary import inlined, pointer
from .storage import Storage
from .vectors import call, emit_prefetch, primitive, splat

_DEPTH_BLOCK = 384  # So much of a panel stays in the nearest caches while all rows pass it.
_STREAMED_DEPTH = 8 * _DEPTH_BLOCK
_ROW_BLOCK = 22 * TILE_ROWS

_INT64 = ir.IntType(64)


def _tile(storage: Storage, height: int, lanes: int, vectors: int, is_group: bool) -> Any:
    """Sums for `height` rows of one panel, all held in registers. Addresses and steps are bytes.

    On its way it fetches from `ahead` on, so that the next panel comes from memory meanwhile.
    With `is_group`, zero points and scales follow the weights.
    """
    size, scalar = np.dtype(storage.real).itemsize, storage.computed
    vector, panel_step = ir.VectorType(scalar, lanes), lanes * vectors * storage.size
    zeros = ir.Constant(vector, None)
    # Each addition to a sum waits for the last. So few rows get several sums, which take turns.
    turns = max(4 // height, 1)

    def emit(builder: Any, *args: Any) -> None:
        rows, row_step, panel, out, out_step, depth, adds, ahead, ahead_step = args

        def address(base: Any, step: Any, index: Any, offset: int = 0) -> Any:
            return builder.add(builder.add(base, builder.mul(step, index)), _INT64(offset))

        def at(kind: Any, *place: Any) -> Any:
            return builder.inttoptr(address(*place), kind.as_pointer())

        def load_row(index: Any) -> list[Any]:
            return [
                storage.load(builder, address(panel, _INT64(panel_step), index, offset), lanes)
                for offset in range(0, panel_step, lanes * storage.size)
            ]

        def add_step(index: Any, turn: int) -> None:
            coming = address(ahead, ahead_step, index)
            if not turn * panel_step % CACHE_LINE:
                emit_prefetch(builder, coming)
            if panel_step > 2 * CACHE_LINE:  # With few tiles, a step skips lines.
                emit_prefetch(builder, builder.add(coming, builder.ashr(ahead_step, _INT64(1))))
            weights = load_row(index)
            if is_group:
                weights = list(map(builder.fsub, weights, zero_points))
            for row, start in enumerate(starts):
                x = splat(builder, builder.load(builder.gep(start, [index])), lanes)
                for column, weight in enumerate(weights):
                    total = all_sums[turn][row, column]
                    name = f"llvm.fmuladd.v{lanes}f{8 * size}"
                    builder.store(
                        call(builder, name, vector, x, weight, builder.load(total)), total
                    )

        places = [(row, column) for row in range(height) for column in range(vectors)]
        sums, *others = all_sums = [
            {place: cgutils.alloca_once_value(builder, zeros) for place in places}
            for _ in range(turns)
        ]
        starts = [at(scalar, rows, row_step, _INT64(row)) for row in range(height)]
        zero_points = load_row(depth) if is_group else []
        whole = builder.and_(depth, _INT64(-turns))
        with cgutils.for_range_slice(builder, _INT64(0), whole, _INT64(turns)) as (first, _):
            for turn in range(turns):
                add_step(builder.add(first, _INT64(turn)), turn)
        if others:
            with cgutils.for_range(builder, depth, start=whole) as loop:
                add_step(loop.index, 0)
        for other in others:
            for place, total in sums.items():
                builder.store(builder.fadd(builder.load(total), builder.load(other[place])), total)
        for (_, column), total in sums.items() if is_group else ():
            scales = at(
                vector, panel, _INT64(panel_step), depth, panel_step + column * lanes * size
            )
            builder.store(builder.fmul(builder.load(total), builder.load(scales, align=1)), total)
        targets = {
            (r, c): at(vector, out, out_step, _INT64(r), c * lanes * size) for r, c in places
        }
        with builder.if_then(builder.icmp_signed("!=", adds, _INT64(0))):
            for place, total in sums.items():
                earlier = builder.load(targets[place], align=size)
                builder.store(builder.fadd(builder.load(total), earlier), total)
        for place, total in sums.items():
            builder.store(builder.load(total), targets[place], align=size)

    return primitive(numba.void(*[numba.int64] * 9), emit)


def _strip_multiplier(storage: Storage, lanes: int, vectors: int, is_group: bool) -> Any:
    """A function that multiplies `count` rows by one panel, a tile at a time."""
    six, four, two, one = (
        _tile(storage, height, lanes, vectors, is_group) for height in (TILE_ROWS, 4, 2, 1)
    )
    panel_bytes = lanes * vectors * storage.size

    def multiply(count: int, operands: Any) -> None:
        rows, row_step, panel, out, out_step, depth, adds, ahead = operands
        ahead_step = -(-panel_bytes // -(-count // TILE_ROWS))  # Each tile fetches its share.
        while count > 0:
            args = rows, row_step, panel, out, out_step, depth, adds, ahead, ahead_step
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


def _panel_rows(group: int) -> Any:
    """A function that counts the rows of a panel that hold so many rows of weights."""
    size, trailer = group or 1, GROUP_TRAILER * bool(group)
    return inlined(lambda depth: depth + depth // size * trailer)


def multiplier(storage: Storage, lanes: int, vectors: int, group: int = 0) -> Any:
    """A function that multiplies `count` rows by packed panels.

    Unless `width` fills the last panel, `spare` must have room for a panel's part of each row.
    """
    strip, real = _strip_multiplier(storage, lanes, vectors, bool(group)), storage.real
    panel_rows, unit = _panel_rows(group), group or 1
    cached, streamed = (max(most // unit, 1) * unit for most in (_DEPTH_BLOCK, _STREAMED_DEPTH))
    tile_width, size = lanes * vectors, np.dtype(real).itemsize
    step, panel_step = tile_width * size, tile_width * storage.size

    def multiply(*operands: int) -> None:
        count, depth, width, panels, spare, rows, row_step, out, out_step = operands
        whole, rest = width // tile_width, width % tile_width
        panel_bytes = panel_rows(depth) * panel_step
        for first in range(0, count, _ROW_BLOCK):
            height = min(_ROW_BLOCK, count - first)
            # One tile reads each weight once, which is fastest in the order of their addresses.
            most = cached if count > 2 else streamed
            for start in range(0, depth, most):
                end = min(start + most, depth)
                part = group if group else end - start
                for index in range(whole + (rest > 0)):
                    # A whole tile would overrun the rows, so the last few columns go aside first.
                    aside = index == whole
                    to = spare + first * step if aside else out + first * out_step + index * step
                    to_step = step if aside else out_step
                    for number in range((end - start) // unit if group else 1):
                        at = start + number * unit
                        block = rows + first * row_step + at * size
                        panel = panels + index * panel_bytes + panel_rows(at) * panel_step
                        ahead = panel + panel_bytes
                        strip(height, (block, row_step, panel, to, to_step, part, at, ahead))
        for row in range(count if rest else 0):
            source = pointer(spare + row * step, real)
            target = pointer(out + row * out_step + whole * step, real)
            for column in range(rest):
                target[column] = source[column]

    return inlined(multiply)


def product(stored: str, lanes: int, vectors: int, group: int = 0) -> Any:
    """The kernel. Its table has the arguments of `multiplier`, and a band's start and width."""
    storage = Storage(stored)
    multiply, panel_rows = multiplier(storage, lanes, vectors, group), _panel_rows(group)
    size, weight_size = np.dtype(storage.real).itemsize, storage.size

    def kernel(t: Any) -> int:
        width, panels = min(t[10], t[2] - t[9]), t[3] + t[9] * panel_rows(t[1]) * weight_size
        multiply(t[0], t[1], width, panels, t[4], t[5], t[6], t[7] + t[9] * size, t[8])
        return 0

    return kernel
