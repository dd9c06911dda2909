"""Fused rows of products and formulas as steps on matrices, with a place for each result."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.kernels.fused_loops import FusedLoop
from anabranch.engine.kernels.lowering import formula_of
from anabranch.engine.kernels.numba.call_lists import whole_lines
from anabranch.engine.kernels.operators import FUSED_LOOP, ROW_MAP
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.kernels.row_maps import Product


class Layout(NamedTuple):
    """An operand as a matrix. Steps are bytes, and zero where it broadcasts."""

    width: int
    itemsize: int
    row_step: int
    column_step: int


class Step(NamedTuple):
    kernel: Product | FusedLoop
    reads: list[int]  # Positions among the node's operands, which the steps' results follow.
    width: int
    dtype: np.dtype[Any]
    offset: int | None  # Of the result, in bytes for each row. None is the node's own result.

    @property
    def layout(self) -> Layout:
        size = self.dtype.itemsize
        return Layout(self.width, size, self.width * size, size)


class BufferPlan(NamedTuple):
    steps: list[Step]
    row_bytes: int  # Of all intermediates.


def plan_buffers(routine: Routine) -> BufferPlan | None:
    """While the members are still in the graph. None if one is of another kind."""
    kernels: dict[Node, tuple[Product | FusedLoop, list[Value]]] = {}
    for node in routine.members:
        if (found := _kernel_and_operands(node)) is None:
            return None
        kernels[node] = found
    results = [node.outputs[0] for node in routine.members]
    positions = {value: position for position, value in enumerate([*routine.inputs, *results])}
    # A fused loop works in place on an intermediate that nothing else needs.
    overwritten = {
        node: value
        for node, (kernel, _) in kernels.items()
        if isinstance(kernel, FusedLoop)
        for value in reversed(routine.dying(node))
        if _row(value) == _row(node.outputs[0])
    }
    offsets, row_bytes = _lay_out(routine, overwritten)
    steps = []
    for (kernel, operands), result in zip(kernels.values(), results, strict=True):
        reads = [positions[value] for value in operands]
        steps.append(Step(kernel, reads, *_row(result), offsets[result]))
    return BufferPlan(steps, row_bytes)


def _kernel_and_operands(node: Node) -> tuple[Product | FusedLoop, list[Value]] | None:
    if node.target not in (FUSED_LOOP, ROW_MAP):  # It was too small to be fused by itself.
        operands = list(dict.fromkeys(node.operands))
        formula = formula_of([node], operands)
        if formula is None:
            return None
        return FusedLoop(True, Routine([node], operands), formula, False), operands
    kernel, *operands = node.op.arrange(node.arguments)[0]
    is_product = isinstance(kernel, Product) and kernel.depth == 1
    return (kernel, operands) if is_product or getattr(kernel, "formula", None) else None


def _row(value: Any) -> tuple[int, np.dtype[Any]]:
    return value.type.example.shape[-1], value.type.dtype


def _row_bytes(value: Value) -> int:
    width, dtype = _row(value)
    return whole_lines(width * dtype.itemsize)


def _lay_out(
    routine: Routine, overwritten: dict[Node, Value]
) -> tuple[dict[Value, int | None], int]:
    """Where each result begins, and where the last one ends."""
    last = routine.members[-1]
    offsets: dict[Value, int | None] = {last.outputs[0]: None}
    while last in overwritten:
        offsets[overwritten[last]], last = None, overwritten[last].producer
    free: dict[int, list[int | None]] = defaultdict(list)
    end = 0
    for node in routine.members:
        result, size = node.outputs[0], _row_bytes(node.outputs[0])
        if node in overwritten:
            offsets[result] = offsets[overwritten[node]]
        elif result not in offsets and free[size]:
            offsets[result] = free[size].pop()
        elif result not in offsets:
            offsets[result], end = end, end + size
        for value in routine.dying(node):
            if value is not overwritten.get(node):
                free[_row_bytes(value)].append(offsets[value])
    return offsets, end
