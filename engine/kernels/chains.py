"""Attention and the regions after it, for which workers meet only once.

Each link first makes room for its result, and says how to fill some rows of it. A worker then
takes its rows through all the links.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.attention import Attention
from anabranch.engine.kernels.geometry import Fill
from anabranch.engine.kernels.regions import Region, are_few
from anabranch.engine.kernels.routines import Routine

_ATTENTION_OPERANDS = 7


class JoinedAttention:
    """Attention, and the views that join its heads. The routines' inputs follow its operands."""

    def __init__(self, attention: Attention, whole: Routine, views: Routine) -> None:
        self._attention = attention
        self._whole = whole  # In a routine, an error names its own node.
        self._join = partial(views.run, None, None)

    def __call__(self, *operands: Any) -> Any:
        return self._whole.run(None, None, *operands[_ATTENTION_OPERANDS:])

    def start(self, *operands: Any) -> tuple[Any, Fill] | None:
        """None unless there are rows to share, and each is the memory of one query's heads."""
        queries = np.shape(operands[0])
        if len(queries) != 4 or are_few(queries[0] * queries[2]):
            return None
        if (started := self._attention.start(*operands[:_ATTENTION_OPERANDS])) is None:
            return None
        heads, fill = started
        joined = self._join(heads, *operands[_ATTENTION_OPERANDS:])
        batch, count, length, width = heads.shape
        is_dense = joined.flags.c_contiguous and heads.swapaxes(1, 2).flags.c_contiguous
        is_in_line = is_dense and joined.shape == (batch, length, count * width)
        return (joined, fill) if is_in_line and np.may_share_memory(joined, heads) else None


class Link(NamedTuple):
    kernel: JoinedAttention | Region
    reads: list[int]  # Positions among the chain's operands, which the links' results follow.


class Chain:
    """Its results are those of its regions. From a link that cannot start on, each runs alone."""

    def __init__(self, links: Sequence[Link], name: str, seconds: float) -> None:
        self.name = name
        self.seconds = seconds
        self._links = links
        self._regions = [kernel for kernel, _ in links if isinstance(kernel, Region)]

    def __call__(self, *operands: Any) -> Any:
        values, fills = list(operands), list[Fill]()
        for kernel, reads in self._links:
            started = kernel.start(*map(values.__getitem__, reads))
            # If the rows do not pair up, a worker would read rows that are another's to fill.
            if started is None or (fills and started[0].shape[:-1] != values[-1].shape[:-1]):
                break
            values.append(started[0])
            fills.append(started[1])
        if fills:
            self._finish(fills, values[-1])
        for kernel, reads in self._links[len(fills) :]:
            values.append(kernel(*map(values.__getitem__, reads)))
        results = values[-len(self._regions) :]
        return results if len(results) > 1 else results[0]

    def _finish(self, fills: Sequence[Fill], last: Any) -> None:
        region, rows = self._regions[0], math.prod(last.shape[:-1])
        region.share(partial(_fill_all, fills), rows, self.seconds / region.seconds)


def _fill_all(fills: Sequence[Fill], rows: slice) -> None:
    for fill in fills:
        fill(rows)
