"""Calling compiled kernels on NumPy arrays."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anabranch.engine.tuning.formulas import Formula
from anabranch.engine.tuning.kernels.geometry import line_up
from anabranch.engine.tuning.native.numba_source import (
    ANGLES,
    AXES,
    DENSE,
    SCRATCH_ITEMSIZE,
    STRIDED,
    UNIFORM,
    Variant,
)
from anabranch.engine.tuning.native.recipes import QUERY_BLOCK, Tiled
from anabranch.engine.tuning.native.workshop import Order, workshop

# Partial sums are added in turn, where NumPy adds in pairs, so longer rows would lose precision.
_MAX_ROW = 1 << 16


def address_of(array: Any) -> int:
    """What NumPy's C macro `PyArray_DATA` reads. `array.ctypes.data` takes five times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class _Launch:
    """What the calls with one layout of operands share."""

    def __init__(self, formula: Formula, kinds: tuple[int, ...], table: list[int]) -> None:
        self.table = table
        self.pack = struct.Struct(f"{len(table)}q").pack
        rows = Variant(formula, kinds, None).scratch_rows()
        self.scratch_bytes = rows * table[AXES - 1] * SCRATCH_ITEMSIZE
        self.orders: dict[int | None, Order] = {}  # By the operand that is overwritten.
        self._variant = formula, kinds

    def order(self, overwritten: int | None) -> Order:
        if overwritten not in self.orders:
            self.orders[overwritten] = workshop.order_for(Variant(*self._variant, overwritten))
        return self.orders[overwritten]


class HostKernel:
    def __init__(self, formula: Formula) -> None:
        self.is_in_use = False
        # It learns of a huge angle only as it goes, so it must not have overwritten an operand.
        self.may_decline = any(term.op in ANGLES for term in formula.terms)
        self._launch_for = lru_cache(64)(lambda layouts: _prepare(formula, layouts))

    def run(self, operands: Sequence[Any], out: Any) -> bool:
        """Fill `out`, which is C-contiguous and may be an operand. False if NumPy has to."""
        arrays = [x if type(x) is np.ndarray else _as_array(x) for x in operands]
        arrays.append(out)
        launch = self._launch_for(tuple([(x.shape, x.strides, x.itemsize) for x in arrays]))
        if launch is None:
            return False
        addresses = list(map(address_of, arrays))
        first = addresses.index(addresses[-1])
        order = launch.order(first if first < len(operands) else None)
        if order.function is None:
            workshop.note_use(order, out.size)
            return False
        self.is_in_use = True
        scratch = np.empty(launch.scratch_bytes, np.uint8) if launch.scratch_bytes else None
        table = launch.table.copy()
        table[AXES :: AXES + 1] = *addresses, 0 if scratch is None else address_of(scratch)
        return not order.function(launch.pack(*table))


def _as_array(number: Any) -> Any:
    return np.asarray(number, None if isinstance(number, np.generic) else float)


def _prepare(formula: Formula, layouts: Sequence[Any]) -> _Launch | None:
    geometry = line_up([layout[:2] for layout in layouts], formula.has_rows)
    if not geometry or geometry.shape != layouts[-1][0] or math.prod(geometry.merged[:-AXES]) > 1:
        return None
    if formula.has_rows and geometry.merged[-1] > _MAX_ROW:
        return None
    table, kinds = list(((1,) * AXES + geometry.merged)[-AXES:]), []
    for strides, (_, _, itemsize) in zip(geometry.strides, layouts, strict=True):
        if strides[-1] % itemsize:  # A field of a structured array.
            return None
        kinds.append({0: UNIFORM, itemsize: DENSE}.get(strides[-1], STRIDED))
        table += [0, *((0,) * AXES + strides)[-AXES:]]
    return _Launch(formula, tuple(kinds[:-1]), [*table, 0])


class AttentionKernel:
    """Its table has three outer sizes; the length, span, depth and width; the addresses of the
    scale and of scratch memory; and each operand's address and four outer strides."""

    _TABLE = struct.Struct("34q")

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._recipe = Tiled("attention", dtype)
        self._order = workshop.order_for(self._recipe)

    def is_ready(self, scores: int) -> bool:
        if self._order.function is None:
            workshop.note_use(self._order, scores)
        return self._order.function is not None

    def run(self, scale: float, query: Any, key: Any, value: Any, out: Any, *bias: Any) -> None:
        """The operands all have four axes or all five, and dense rows."""
        assert self._order.function is not None
        *outer, length, depth = query.shape
        span, width = value.shape[-2:]
        tile = self._recipe.tile_width()
        wide_span, wide_width = span + -span % tile, width + -width % tile
        count = wide_span * depth + wide_width * span + QUERY_BLOCK * (wide_span + wide_width + 1)
        # Zeros, since stray denormal numbers in the padding would be slow to multiply.
        scratch, factor = np.zeros(count + tile, query.dtype), np.array([scale], float)
        start = address_of(scratch) + -address_of(scratch) % (tile * query.itemsize)
        table = [1, *outer][-3:]
        table += [length, span, depth, width, address_of(factor), start]
        for x in (query, key, value, out, *bias):
            steps = [step if n > 1 else 0 for n, step in zip(x.shape, x.strides, strict=True)]
            table += [address_of(x), *(0, *steps)[-5:-1]]
        self._order.function(self._TABLE.pack(*table, *(0,) * (5 * (not bias))))
