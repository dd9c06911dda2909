"""Calling the compiled attention kernel on NumPy arrays."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import addresses_of
from anabranch.engine.kernels.formulas import computed_as
from anabranch.engine.kernels.geometry import PLANS_KEPT, layouts_of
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
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.kernels.spaces import broadcast_strides
from anabranch.engine.ops.costs import SECONDS_PER_MULTIPLY_ADD
from anabranch.engine.threads import parallel

_HEADER = 8  # Given numbers before those of the operands.
_PACKING = 32  # Packing the keys and values of a head takes as long as so many queries.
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
        self._launch_for = lru_cache(PLANS_KEPT)(self._launch)

    def run(self, operands: Sequence[Any], scale: float, span: int) -> bool:
        """On the query, key, value, result and any mask, reading the first `span` keys. Its call
        list is ready. False if the kernel cannot read these layouts."""
        if (template := _numbers(layouts_of(operands))) is None:
            return False
        numbers, factor = template.copy(), array("d", [scale])
        numbers[3], numbers[_HEADER - 1] = span, factor.buffer_info()[0]
        numbers[_HEADER : _HEADER + 5 * len(operands) : 5] = addresses_of(operands)
        sizes = len(operands[0]) * numbers[0] * numbers[1], *numbers[2:6]
        launch = self._launch_for(*sizes, 1)
        if launch.seconds > 4 * LEAST_PART_SECONDS:
            launch = self._launch_for(*sizes, parallel.available_threads())
        run_launch(launch, numbers)
        return True

    def _launch(
        self, heads: int, length: int, span: int, depth: int, width: int, threads: int
    ) -> Launch:
        rows, size = heads * length, computed_as(self._dtype).itemsize
        seconds = span * (depth + width) * SECONDS_PER_MULTIPLY_ADD * max(_PACKING / length, 1)
        unit = length if length < 3 * _LEAST_QUERIES else QUERY_BLOCK
        least = max(int(LEAST_PART_SECONDS / seconds), min(length, _LEAST_QUERIES))
        most = max(int(MOST_PART_SECONDS / seconds), 8 * _LEAST_QUERIES)
        pieces = [Piece(*span) for span in tapered(rows, threads, least, most, unit)]
        wide_span, wide_width = (n + MAX_TILE_BYTES // size for n in (span, width))
        count = wide_span * depth + wide_width * span
        count += QUERY_BLOCK * (wide_span + wide_width + 1 + depth)
        return self.call_list.launch([(range(1), pieces)], threads, count * size, rows * seconds)


@lru_cache(PLANS_KEPT)
def _numbers(layouts: Sequence[Any]) -> list[int] | None:
    """What a launch is given, without the addresses."""
    (_, heads, length, depth), (_, groups, span, width) = layouts[0][1], layouts[2][1]
    mask_kind, members = NO_MASK, heads // groups
    if len(layouts) > 4:
        mask_kind = TRUTH_MASK if layouts[4][0].kind == "b" else NUMBER_MASK
    # With one query each, the heads of a group become the rows of one, and share its packed keys.
    counts = [1, members] if length == 1 else [members, length]
    numbers = [groups, *counts, span, depth, width, mask_kind, 0]
    columns = depth, depth, width, width, span
    for position, (dtype, shape, strides) in enumerate(layouts):
        batch, head, row, column = broadcast_strides(shape, strides, 4)
        if column != dtype.itemsize and columns[position] > 1:
            return None
        if position in (1, 2):  # The heads of a group share these.
            numbers += [0, batch, head, 0, row]
        else:
            numbers += [0, batch, head * members, *((0, head) if length == 1 else (head, row))]
    return numbers + [0] * (5 * (mask_kind == NO_MASK))
