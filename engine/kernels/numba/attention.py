"""Calling the compiled attention kernel on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import address_of
from anabranch.engine.kernels.geometry import PLANS_KEPT
from anabranch.engine.kernels.numba.builder.abi import (
    MAX_TILE_BYTES,
    NO_MASK,
    NUMBER_MASK,
    QUERY_BLOCK,
    TRUTH_MASK,
)
from anabranch.engine.kernels.numba.call_lists import (
    FIRST_ROW,
    LEAST_PART_SECONDS,
    MOST_PART_SECONDS,
    ROWS,
    SCRATCH,
    CallList,
    KernelCall,
    Launch,
    Piece,
    given,
    tapered,
)
from anabranch.engine.kernels.numba.handwritten import Tiled
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from anabranch.engine.ops.costs import SECONDS_PER_MULTIPLY_ADD

_HEADER = 8  # Given numbers before those of the operands.
_LEAST_QUERIES = 2 * QUERY_BLOCK  # Of one head in a part, since each part packs the keys again.


class AttentionKernel:
    """Its table has a range of the queries of all heads; scratch memory; the numbers of groups
    and of heads in a group; the length, span, depth and width; the kind of mask; the address of the
    scale; and for each operand its address and its strides for batch, group, head and row."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        table = [FIRST_ROW, ROWS, SCRATCH, *map(given, range(_HEADER + 5 * 5))]
        self.call_list = CallList(
            [KernelCall(kernel_cache.handle_for(Tiled("attention", dtype)), table)]
        )
        self.launch_for = lru_cache(PLANS_KEPT)(self._launch)
        self._numbers_for = lru_cache(PLANS_KEPT)(_numbers)

    def _launch(self, query: Sequence[int], value: Sequence[int], threads: int) -> Launch:
        """For operands of these shapes."""
        (batch, heads, length, depth), (_, _, span, width) = query, value
        rows, size = batch * heads * length, self._dtype.itemsize
        seconds = span * (depth + width) * SECONDS_PER_MULTIPLY_ADD
        unit = length if length < 3 * _LEAST_QUERIES else QUERY_BLOCK
        least = max(int(LEAST_PART_SECONDS / seconds), min(length, _LEAST_QUERIES))
        most = max(int(MOST_PART_SECONDS / seconds), 8 * _LEAST_QUERIES)
        pieces = [Piece(*span) for span in tapered(rows, threads, least, most, unit)]
        wide_span, wide_width = (n + MAX_TILE_BYTES // size for n in (span, width))
        count = wide_span * depth + wide_width * span + QUERY_BLOCK * (wide_span + wide_width + 1)
        return self.call_list.launch([(range(1), pieces)], threads, count * size, rows * seconds)

    def numbers(self, scale: Any, *operands: Any) -> list[int] | None:
        """What a launch is given for the query, key, value, result and mask, if the kernel can read
        them. `scale` is an array."""
        layouts = tuple([(x.shape, x.strides, x.itemsize) for x in operands])
        if (template := self._numbers_for(layouts)) is None:
            return None
        numbers = template.copy()
        numbers[_HEADER - 1] = address_of(scale)
        numbers[_HEADER : _HEADER + 5 * len(operands) : 5] = map(address_of, operands)
        return numbers


def _numbers(layouts: Sequence[Any]) -> list[int] | None:
    (_, heads, length, depth), (_, groups, span, width) = layouts[0][0], layouts[2][0]
    mask_kind = NO_MASK if len(layouts) == 4 else TRUTH_MASK if layouts[4][2] == 1 else NUMBER_MASK
    numbers = [groups, heads // groups, length, span, depth, width, mask_kind, 0]
    columns = depth, depth, width, width, span
    for position, (shape, strides, itemsize) in enumerate(layouts):
        steps = [step * (n > 1) for n, step in zip(shape, strides, strict=True)]
        batch, head, row, column = (0, 0, 0, 0, *steps)[-4:]
        if column != itemsize and columns[position] > 1:
            return None
        is_shared = position in (1, 2)  # By the heads of a group.
        numbers += [0, batch, *((head, 0) if is_shared else (head * (heads // groups), head)), row]
    return numbers + [0] * (5 * (mask_kind == NO_MASK))
