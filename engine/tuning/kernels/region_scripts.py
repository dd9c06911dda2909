"""A region as a script, so that its threads need the GIL only to begin.

With many rows, a part takes a few of them through every member, and intermediates stay in its
thread's cache. With few, that would have each thread read all the weights for little arithmetic.
Then each member is a phase, and the threads share a product's columns.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.ops.costs import SECONDS_PER_MULTIPLY_ADD
from anabranch.engine.tuning.kernels.groups import Group
from anabranch.engine.tuning.kernels.resources import Resources
from anabranch.engine.tuning.kernels.routines import Routine
from anabranch.engine.tuning.kernels.row_maps import Product
from anabranch.engine.tuning.native.host import Rows, address_of, as_array
from anabranch.engine.tuning.native.recipes import MAX_TILE_BYTES, TILE_ROWS
from anabranch.engine.tuning.native.scripts import (
    FIRST_ROW,
    LEAST_PART_SECONDS,
    ROWS,
    SCRATCH,
    Call,
    Job,
    Linear,
    Piece,
    Script,
    given,
    tapered,
    whole_lines,
)

# Rows in a part that goes through every member. Fewer would wait for the weights to come from
# memory, and more would push the intermediates out of the cache, unless those are narrow.
_LEAST_ROWS, _MOST_ROWS, _MOST_BYTES = 4 * TILE_ROWS, 16 * TILE_ROWS, 1 << 18
_PHASED_ROWS = 160  # For each hand. With fewer, the members are phases.
_SECONDS_PER_ELEMENT = 5e-10  # Of a compiled group.
# The given numbers begin with these. The operands' addresses follow.
_ALL_ROWS, _SHARED_MEMORY, _OUT = map(given, range(3))
_FIRST_OPERAND = 3


class Layout(NamedTuple):
    """An operand as a matrix. Steps are bytes, and zero where it broadcasts."""

    width: int
    itemsize: int
    row_step: int
    column_step: int


class _Draft(NamedTuple):
    script: Script
    row_bytes: int  # Of intermediates.
    group_bytes: int  # Of scratch memory for groups, whatever the number of rows.


def _kernel(node: Node) -> Any:
    return node.attributes.get("0")


def _width(value: Any) -> int:
    return value.type.example.shape[-1]  # type: ignore[no-any-return]


def _dtype(value: Any) -> np.dtype[Any]:
    return value.type.dtype  # type: ignore[no-any-return]


def can_script(routine: Routine) -> bool:
    """Whether each member may come to have a compiled kernel."""
    return all(
        (isinstance(kernel, Product) and kernel.depth == 1)
        or (isinstance(kernel, Group) and kernel.compiled is not None)
        for kernel in map(_kernel, routine.members)
    )


class RegionScripts:
    def __init__(self, resources: Resources, routine: Routine) -> None:
        self._resources = resources
        self._routine = routine
        kernels = list(map(_kernel, routine.members))
        self._matrices = [kernel.matrix for kernel in kernels if isinstance(kernel, Product)]
        self._fussy = [k for k in kernels if isinstance(k, Group) and k.obeys_errstate][:1]
        self._row_seconds = [
            _width(node.outputs[0])
            * (
                k.matrix.depth * SECONDS_PER_MULTIPLY_ADD
                if isinstance(k, Product)
                else _SECONDS_PER_ELEMENT
            )
            for node, k in zip(routine.members, kernels, strict=True)
        ]
        # Members forget what they read once they have left the graph.
        self._reads = [node._op.arrange(node.arguments)[0][1:] for node in routine.members]
        self._offsets, self._row_bytes = _lay_out(routine)
        self._seconds_per_row = sum(self._row_seconds)
        self._is_packed = False
        self._draft_for = lru_cache(16)(self._draft)
        self._job_for = lru_cache(64)(self._job)

    def run(self, layouts: tuple[Layout, ...], shape: tuple[int, ...], operands: Any) -> Any:
        """The result, which has `shape`, or None if NumPy has to make it."""
        if not self._is_packed:
            if any(matrix.form.uses_blas for matrix in self._matrices):
                return None
            self._is_packed = True
        if self._fussy and self._fussy[0].needs_numpy():
            return None
        resources, rows = self._resources, math.prod(shape[:-1])
        is_long = rows * self._seconds_per_row > 4 * LEAST_PART_SECONDS
        planned = self._job_for(layouts, rows, resources.team.hands() if is_long else 1)
        if planned is None or not planned[0].script.is_ready(rows * shape[-1]):
            return None
        job, shared_bytes = planned
        out = resources.buffers.empty(shape, self._routine.result.dtype)
        _held, shared = resources.buffers.scratch(shared_bytes)
        arrays = [out, *map(as_array, operands)]
        resources.team.perform(job, [rows, shared, *map(address_of, arrays)], resources.buffers)
        return out

    def _job(self, layouts: tuple[Layout, ...], rows: int, hands: int) -> tuple[Job, int] | None:
        """The job, and the bytes of intermediates that its threads share."""
        seconds = self._seconds_per_row
        is_phased = hands > 1 and rows < _PHASED_ROWS * hands
        if (draft := self._draft_for(layouts, is_phased)) is None:
            return None
        script, row_bytes, group_bytes = draft
        if is_phased:
            parts, own_bytes = script.parts(self._phases(rows, hands)), rows * MAX_TILE_BYTES
        else:
            least = max(_LEAST_ROWS, int(LEAST_PART_SECONDS / seconds))
            most = max(_MOST_ROWS, least, _MOST_BYTES // (row_bytes + MAX_TILE_BYTES))
            pieces = [Piece(*stretch) for stretch in tapered(rows, hands, least, most, TILE_ROWS)]
            parts = script.parts([(range(len(script.orders)), pieces)])
            own_bytes = max(piece.rows for piece in pieces) * (row_bytes + MAX_TILE_BYTES)
        job = Job(script, parts, hands, whole_lines(group_bytes + own_bytes), rows * seconds)
        return job, rows * row_bytes * is_phased

    def _phases(self, rows: int, hands: int) -> Iterator[tuple[range, list[Piece]]]:
        for index, node in enumerate(self._routine.members):
            share = LEAST_PART_SECONDS / (rows * self._row_seconds[index])
            if isinstance(kernel := _kernel(node), Product):
                width, unit = kernel.matrix.width, kernel.matrix.form.granule
                bands = tapered(width, hands, int(share * width), width, unit)
                pieces = [Piece(0, rows, *band) for band in bands]
            else:
                stretches = tapered(rows, hands, int(share * rows / 4), rows, 1)
                pieces = [Piece(*stretch) for stretch in stretches]
            yield range(index, index + 1), pieces

    def _draft(self, layouts: Sequence[Layout], is_phased: bool) -> _Draft | None:
        """A thread's scratch memory has room for a product's last columns, then for intermediates
        unless those are shared, and then for what a group saves."""
        routine = self._routine
        offsets, row_bytes = self._offsets, self._row_bytes
        places = {
            value: Rows(given(position) + FIRST_ROW * layout.row_step, *layout)
            for position, (value, layout) in enumerate(
                zip(routine.inputs, layouts, strict=True), _FIRST_OPERAND
            )
        }
        homes: dict[int | None, Rows] = {}
        calls: list[Call] = []
        group_bytes, group_scratch = (
            0,
            SCRATCH + ROWS * (MAX_TILE_BYTES + row_bytes * (not is_phased)),
        )
        for node, reads in zip(routine.members, self._reads, strict=True):
            result, kernel = node.outputs[0], _kernel(node)
            offset, width, size = offsets[result], _width(result), _dtype(result).itemsize
            out = Rows(_start(offset, width * size, is_phased), width, size, width * size, size)
            if offset not in homes or homes[offset][1:] != out[1:]:
                homes[offset] = out
            out = places[result] = homes[offset]  # The same object, if a group works in place.
            operands = [places[value] for value in reads]
            if isinstance(kernel, Product):
                made = kernel.matrix.form.call(*operands, out)
            else:
                made = kernel.compiled.call(operands, out, group_scratch)
            if made is None:
                return None
            calls.append(made[0])
            group_bytes = max(group_bytes, made[1])
        return _Draft(Script(calls), row_bytes, group_bytes)


def _start(offset: int | None, row_step: int, is_phased: bool) -> Linear:
    if offset is None:
        return _OUT + FIRST_ROW * row_step
    if is_phased:
        return _SHARED_MEMORY + _ALL_ROWS * offset + FIRST_ROW * row_step
    return SCRATCH + ROWS * (MAX_TILE_BYTES + offset)


def _lay_out(routine: Routine) -> tuple[dict[Value, int | None], int]:
    """Where each member's result begins, and where the last ends, in bytes for each row. None
    stands for the region's own result. A group overwrites an operand that nothing else needs."""
    overwritten: dict[Node, Value] = {}
    for node in routine.members:
        result = node.outputs[0]
        for value in routine.dying(node) if isinstance(_kernel(node), Group) else ():
            if (_width(value), _dtype(value)) == (_width(result), _dtype(result)):
                overwritten.setdefault(node, value)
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


def _row_bytes(value: Value) -> int:
    return whole_lines(_width(value) * _dtype(value).itemsize)
