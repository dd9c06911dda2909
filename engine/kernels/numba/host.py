"""Calling compiled kernels on NumPy arrays."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import Formula
from anabranch.engine.kernels.geometry import PLANS_KEPT, line_up
from anabranch.engine.kernels.numba.call_lists import ROWS, KernelCall, Linear
from anabranch.engine.kernels.numba.kernel_cache import KernelHandle, kernel_cache
from anabranch.engine.kernels.numba.source import (
    ANGLES,
    AXES,
    DENSE,
    SCRATCH_ITEMSIZE,
    STRIDED,
    UNIFORM,
    Variant,
)

# A kernel goes over a row several times, which gains little once the row has left the cache.
_MAX_ROW = 1 << 16


def address_of(array: Any) -> int:
    """What NumPy's C macro `PyArray_DATA` reads. `array.ctypes.data` takes five times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class _Plan:
    """What the calls with one layout of operands share."""

    def __init__(self, formula: Formula, kinds: tuple[int, ...], table: list[int]) -> None:
        self.table = table
        self.pack = struct.Struct(f"{len(table)}q").pack
        rows = Variant(formula, kinds, None).scratch_rows()
        self.scratch_bytes = rows * table[AXES - 1] * SCRATCH_ITEMSIZE
        self.handles: dict[int | None, KernelHandle] = {}  # By the operand that is overwritten.
        self._variant = formula, kinds

    def handle(self, overwritten: int | None) -> KernelHandle:
        if overwritten not in self.handles:
            self.handles[overwritten] = kernel_cache.handle_for(
                Variant(*self._variant, overwritten)
            )
        return self.handles[overwritten]


class Rows(NamedTuple):
    """A matrix in a call list. `start` is the address of a part's first row. Steps are bytes."""

    start: Linear
    width: int
    itemsize: int
    row_step: int
    column_step: int


class HostKernel:
    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self.is_in_use = False
        # It learns of a huge angle only as it goes, so it must not have overwritten an operand.
        self.may_decline = any(term.op in ANGLES for term in formula.terms)
        self._plan_for = lru_cache(PLANS_KEPT)(lambda layouts: _prepare(formula, layouts))

    def request(self, examples: Sequence[Any]) -> None:
        """Ask for the kernel that dense operands and a result of these shapes would need."""
        layouts = []
        for shape, size in (example or ((), 8) for example in examples):
            strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            layouts.append((shape, strides, size))
        if plan := self._plan_for(tuple(layouts)):
            kernel_cache.request(plan.handle(None))

    def run(self, operands: Sequence[Any], out: Any) -> bool:
        """Fill `out`, which is C-contiguous and may be an operand. False if NumPy has to."""
        arrays = list(map(as_array, operands))
        arrays.append(out)
        plan = self._plan_for(tuple([(x.shape, x.strides, x.itemsize) for x in arrays]))
        if plan is None:
            return False
        addresses = list(map(address_of, arrays))
        first = addresses.index(addresses[-1])
        handle = plan.handle(first if first < len(operands) else None)
        if handle.function is None:
            kernel_cache.note_use(handle, out.size)
            return False
        self.is_in_use = True
        scratch = np.empty(plan.scratch_bytes, np.uint8) if plan.scratch_bytes else None
        table = plan.table.copy()
        table[AXES :: AXES + 1] = *addresses, 0 if scratch is None else address_of(scratch)
        return not handle.function(plan.pack(*table))

    def call(
        self, operands: Sequence[Rows], out: Rows, overwritten: int | None, scratch: Linear
    ) -> tuple[KernelCall, int] | None:
        """Its entry in a call list, and the scratch bytes that it needs."""
        formula, matrices = self._formula, [*operands, out]
        if self.may_decline or (formula.has_rows and not 1 < out.width <= _MAX_ROW):
            return None
        steps = [x.column_step * (x.width > 1) for x in matrices]
        if any(step % x.itemsize for step, x in zip(steps, matrices, strict=True)):
            return None
        kinds = tuple(map(_kind, steps, [x.itemsize for x in operands]))
        variant = Variant(formula, kinds, overwritten)
        is_one_row = not formula.has_rows and out.width > 1
        is_one_row &= all(x.row_step == s * out.width for s, x in zip(steps, matrices, strict=True))
        table: list[Linear | int] = [1, 1, ROWS, out.width]
        if is_one_row:
            table[2:] = 1, ROWS * out.width
        for step, x in zip(steps, matrices, strict=True):
            table += [x.start, 0, 0, x.row_step, step]
        scratch_bytes = variant.scratch_rows() * out.width * SCRATCH_ITEMSIZE
        return KernelCall(kernel_cache.handle_for(variant), [*table, scratch]), scratch_bytes


def _kind(step: int, itemsize: int) -> int:
    return {0: UNIFORM, itemsize: DENSE}.get(step, STRIDED)


def as_array(operand: Any) -> Any:
    if type(operand) is np.ndarray:
        return operand
    return np.asarray(operand, None if isinstance(operand, np.generic) else float)


def _prepare(formula: Formula, layouts: Sequence[Any]) -> _Plan | None:
    geometry = line_up([layout[:2] for layout in layouts], formula.has_rows)
    if not geometry or geometry.shape != layouts[-1][0] or math.prod(geometry.merged[:-AXES]) > 1:
        return None
    if formula.has_rows and geometry.merged[-1] > _MAX_ROW:
        return None
    table, kinds = list(((1,) * AXES + geometry.merged)[-AXES:]), []
    for strides, (_, _, itemsize) in zip(geometry.strides, layouts, strict=True):
        if strides[-1] % itemsize:  # A field of a structured array.
            return None
        kinds.append(_kind(strides[-1], itemsize))
        table += [0, *((0,) * AXES + strides)[-AXES:]]
    return _Plan(formula, tuple(kinds[:-1]), [*table, 0])
