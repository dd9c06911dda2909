"""A store that reads its target's neighbouring rows, made a few rows at a time.

Each part computes its rows in scratch memory, and copies them while they are in the cache. Only
its first and last rows, which other parts read, are put aside until all parts have ended.
"""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.geometry import Shape
from anabranch.engine.kernels.numba.call_lists import (
    FIRST_COLUMN,
    FIRST_ROW,
    ROWS,
    SCRATCH,
    CallList,
    Launch,
    Piece,
    given,
)
from anabranch.engine.kernels.numba.nests import Axis, Nest, copy_along
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.threads import parallel

_PART_BYTES = 1 << 16
_ROWS_PER_MARGIN = 6
_LEAST_PARTS = 4


def parts_for(rows: int, row_bytes: int, margin: int) -> int:
    """How many parts, or 0 if one stage for the whole target does as well."""
    parts = rows // max(_PART_BYTES // row_bytes, _ROWS_PER_MARGIN * margin)
    return parts if parts >= _LEAST_PARTS else 0


class WriteBack:
    """`staging` fills a dense stage. Along its outermost axis, an element of the target is read
    from at most `margin` rows away."""

    def __init__(self, staging: Nest, margin: int, parts: int, target_strides: Shape) -> None:
        itemsize, pairs = staging.itemsizes[-1], zip(staging.axes, target_strides, strict=True)
        axes = [Axis(axis.size, False, (axis.strides[-1], step)) for axis, step in pairs]
        copying = copy_along(axes, itemsize)
        keeping = copy_along([a._replace(strides=a.strides[:1] * 2) for a in axes], itemsize)
        rows, _, (row_bytes, step), _ = copying.axes[0]
        steps = staging.axes[0].strides[:-1]
        starts = [given(1 + n) + FIRST_ROW * own for n, own in enumerate(steps)]
        target, edge_bytes = given(1 + len(steps)) + FIRST_ROW * step, margin * row_bytes
        head = given(0) + FIRST_COLUMN * (2 * edge_bytes)
        tail, last = head + edge_bytes, ROWS + -margin
        self._calls = CallList(
            [
                staging.call([*starts, SCRATCH], ROWS),
                copying.call([SCRATCH + edge_bytes, target + margin * step], last + -margin),
                keeping.call([SCRATCH, head], margin),
                keeping.call([SCRATCH + last * row_bytes, tail], margin),
                copying.call([head, target], margin),
                copying.call([tail, target + last * step], margin),
            ]
        )
        ends = [rows * n // parts for n in range(parts + 1)]
        self._pieces = [Piece(ends[n], ends[n + 1] - ends[n], n) for n in range(parts)]
        self._scratch_bytes = (rows // parts + 1) * row_bytes
        self._edge_bytes = 2 * parts * edge_bytes
        self._seconds, self._size = staging.seconds + copying.seconds, staging.size
        self._launches: dict[int, Launch] = {}

    def request(self) -> None:
        self._calls.request()

    def is_ready(self) -> bool:
        return self._calls.is_ready(self._size)

    def run(self, addresses: Sequence[int]) -> bool:
        threads = parallel.available_threads()
        if (launch := self._launches.get(threads)) is None:
            phases = [(range(4), self._pieces), (range(4, 6), self._pieces)]
            launch = self._calls.launch(phases, threads, self._scratch_bytes, self._seconds)
            launch = self._launches[threads] = launch._replace(stores=True)
        _memory, edges = pool.scratch(self._edge_bytes)
        run_launch(launch, [edges, *addresses])
        return True
