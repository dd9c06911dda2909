"""How much memory a block's intermediates take, for `memory_limit`."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.devices import CPU
from anabranch.devices.fence import all_arrays
from anabranch.engine.compiler.dependencies import is_bound_ahead
from anabranch.engine.errors import MemoryLimitError
from anabranch.engine.ir import Block, Node, Value
from anabranch.engine.ir.nodes import LOOP, TRANSFER, reads_of
from anabranch.engine.ir.sizes import Symbol, evaluate
from anabranch.engine.ir.types import examples_in
from anabranch.engine.ir.verify import where
from anabranch.engine.runtime.memory import Demand
from anabranch.engine.runtime.plan import Strand


def allocates(node: Node) -> bool:
    """False for views and bookkeeping. A task or a transfer is presumed to allocate."""
    if node.task or node.target == TRANSFER or node.blocks:
        return True
    is_view = node.viewed() and (node.op.seconds_per_element == 0 or node.written())
    return not (is_view or node.op.structural or is_bound_ahead(node))


def _too_large(node: Node, size: int, others: int, limit: int) -> MemoryLimitError:
    beside = f", beside {others:,} bytes of other values" if others else ""
    return MemoryLimitError(
        f"{where(node)} needs {size:,} bytes{beside}, which exceeds memory_limit={limit:,} "
        "even with one branch running at a time"
    )


def check_size(node: Node, limit: int, result: Any) -> None:
    """For a result whose size could only be estimated."""
    size = sum(array.nbytes for array in all_arrays(result))
    if size > limit:
        raise _too_large(node, size, 0, limit)


class Footprint:
    """When each intermediate is allocated and freed, if strands run one after another."""

    def __init__(
        self, block: Block, strands: Sequence[Strand], limit: int, nested: Mapping[Block, Footprint]
    ) -> None:
        self.limit = limit
        self.is_outermost = block.owner is None
        self._nested = nested
        self._strands = strands
        self.outputs = set(block.outputs)  # These are the caller's, and no intermediates.
        strand_of = {node: strand for strand in strands for node in strand.nodes}
        last_reader: dict[Value, Node] = {}
        order = {node: position for position, node in enumerate(strand_of)}
        readers: dict[Value, set[Strand]] = defaultdict(set)
        for node in reversed(strand_of):
            for value in reads_of(node):
                last_reader.setdefault(value, node)
                readers[value].add(strand_of[node])
            if not allocates(node):  # A view keeps its source alive.
                for source, view in itertools.product(node.viewed(), node.outputs):
                    if view in self.outputs:
                        self.outputs.add(source)
                    ends = (last_reader[source], last_reader.get(view, node))
                    last_reader[source] = max(ends, key=order.__getitem__)
                    readers[source] |= readers[view]
        self._freed_by: dict[Node, list[Value]] = defaultdict(list)
        self._freed_after: dict[Strand, list[Value]] = defaultdict(list)
        for node, strand in strand_of.items():
            for value in node.outputs if allocates(node) else ():
                last = last_reader.get(value, node)
                reader = strand_of[last]
                # What several strands read, or another stream, goes only when the reader ends.
                if readers[value] <= {reader} and (reader is strand or reader.device is CPU):
                    self._freed_by[last].append(value)
                else:
                    self._freed_after[reader].append(value)

    def measure(self, sizes: Mapping[Symbol, int], scale: float) -> Demand:
        """Raises `MemoryLimitError` if even the serial order does not fit."""
        demand = Demand([], [])
        held: dict[Value, int] = {}
        live = 0
        for strand in self._strands:
            start = peak = live
            for node in strand.nodes:
                outputs = [v for v in node.outputs if v not in self.outputs and allocates(node)]
                made = {value: _bytes(value, sizes, scale) for value in outputs}
                needed = sum(size or 0 for size in made.values())
                if node.target == LOOP:  # A trip's results are made beside the last one's.
                    needed *= 2
                inside = (self._nested[block].measure(sizes, scale) for block in node.blocks)
                inner_peak = max((block.serial_peak for block in inside), default=0)
                # Only a result of unknown size makes a block ask for the whole limit.
                is_unknown = None in made.values() or inner_peak == self.limit
                needed += 0 if inner_peak == self.limit else inner_peak
                if live + needed > self.limit:
                    raise _too_large(node, needed, live, self.limit)
                # A result of unknown size may need everything, so its strand runs alone.
                peak = self.limit if is_unknown else max(peak, live + needed)
                for value in node.outputs:
                    held[value] = made.get(value) or 0
                    live += held[value]
                live -= sum(held.pop(value) for value in self._freed_by.get(node, ()))
            live -= sum(held.pop(value) for value in self._freed_after.get(strand, ()))
            demand.live.append(start)
            demand.extra.append(peak - start)
        return demand


def _bytes(value: Value, sizes: Mapping[Symbol, int], scale: float) -> int | None:
    tensors = examples_in(value.type)
    if tensors is None:
        return None
    total = 0
    for type_, example in tensors:
        shape: list[Any] = (
            [None] if type_.shape is None else [evaluate(n, sizes) for n in type_.shape]
        )
        count = math.ceil(example.size * scale) if None in shape else math.prod(shape)
        total += count * example.itemsize
    return total
