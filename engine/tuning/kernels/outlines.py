"""A region of products and formulas as steps on matrices, with a place for each result."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.tuning.kernels.groups import Group
from anabranch.engine.tuning.kernels.routines import Routine
from anabranch.engine.tuning.kernels.row_maps import Product
from anabranch.engine.tuning.native.scripts import whole_lines


class Layout(NamedTuple):
    """An operand as a matrix. Steps are bytes, and zero where it broadcasts."""

    width: int
    itemsize: int
    row_step: int
    column_step: int


class Step(NamedTuple):
    kernel: Product | Group
    reads: list[int]  # Positions among the region's operands, which the steps' results follow.
    overwritten: int | None  # The position in `reads` of the one whose place the result takes.
    width: int
    dtype: np.dtype[Any]
    offset: int | None  # Of the result, in bytes for each row. None is the region's own result.

    @property
    def layout(self) -> Layout:
        size = self.dtype.itemsize
        return Layout(self.width, size, self.width * size, size)


class Outline(NamedTuple):
    steps: list[Step]
    row_bytes: int  # Of all intermediates.


def outline_of(routine: Routine) -> Outline | None:
    """While the members are still in the graph. None if one is of another kind."""
    kernels = [node.attributes.get("0") for node in routine.members]
    if not all(
        (isinstance(kernel, Product) and kernel.depth == 1)
        or (isinstance(kernel, Group) and kernel.formula is not None)
        for kernel in kernels
    ):
        return None
    results = [node.outputs[0] for node in routine.members]
    positions = {value: position for position, value in enumerate([*routine.inputs, *results])}
    overwritten = _overwritten(routine)
    offsets, row_bytes = _lay_out(routine, overwritten)
    steps = []
    for node, result in zip(routine.members, results, strict=True):
        kernel, *reads = node._op.arrange(node.arguments)[0]
        taken = reads.index(overwritten[node]) if node in overwritten else None
        steps.append(
            Step(kernel, [positions[v] for v in reads], taken, *_row(result), offsets[result])
        )
    return Outline(steps, row_bytes)


def _row(value: Any) -> tuple[int, np.dtype[Any]]:
    return value.type.example.shape[-1], value.type.dtype


def _row_bytes(value: Value) -> int:
    width, dtype = _row(value)
    return whole_lines(width * dtype.itemsize)


def _overwritten(routine: Routine) -> dict[Node, Value]:
    """A group works in place on an intermediate that nothing else needs."""
    return {
        node: value
        for node in routine.members
        if isinstance(node.attributes["0"], Group)
        for value in reversed(routine.dying(node))
        if _row(value) == _row(node.outputs[0])
    }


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
