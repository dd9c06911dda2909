"""Keeping a run's intermediates within `memory_limit`, by running fewer strands at once."""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anabranch.devices import CPU
from anabranch.devices.fence import device_arrays
from anabranch.devices.structure import find_arrays
from anabranch.devices.threads import guarded
from anabranch.engine.compiler.dependencies import is_bound_ahead
from anabranch.engine.compiler.strands import Strand
from anabranch.engine.errors import MemoryLimitError
from anabranch.engine.ir import Block, Node, Value
from anabranch.engine.ir.nodes import LOOP, TRANSFER, reads_of
from anabranch.engine.ir.sizes import Symbol, evaluate
from anabranch.engine.ir.types import examples_in
from anabranch.engine.ir.verify import where

if TYPE_CHECKING:
    from anabranch.engine.runtime.frames import StrandRun


class Demand(NamedTuple):
    """Bytes, per strand in serial order."""

    live: list[int]  # Held when it starts, if all before it have finished and none after began.
    extra: list[int]  # The most that it adds while it runs.

    @property
    def serial_peak(self) -> int:
        return max(map(operator.add, self.live, self.extra), default=0)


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
    size = sum(a.nbytes for a in (*find_arrays(result, (np.ndarray,)), *device_arrays(result)))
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


class MemoryBudget:
    """Lets strands run ahead of the serial order only as far as memory allows.

    The earliest unfinished strand always fits, so a run never gets stuck.
    """

    def __init__(self, demand: Demand, limit: int) -> None:
        self._live = demand.live
        self._extra_before = [0, *itertools.accumulate(demand.extra)]
        self._limit = limit
        self._lock = guarded(threading.RLock())  # A finalizer may cancel the run at any moment.
        self._finished = [False] * len(demand.live)
        self._earliest = self._admitted = 0
        self._held_back: dict[int, StrandRun] = {}
        self._widen()

    def _widen(self) -> list[StrandRun]:
        count, extra_before = len(self._live), self._extra_before
        while self._earliest < count and self._finished[self._earliest]:
            self._earliest += 1
        released = []
        while self._admitted < count:
            extra = extra_before[self._admitted + 1] - extra_before[self._earliest]
            if self._live[self._earliest] + extra > self._limit:
                break
            if strand_run := self._held_back.pop(self._admitted, None):
                released.append(strand_run)
            self._admitted += 1
        return released

    def admits(self, strand_run: StrandRun) -> bool:
        """If not, it is kept, and `retire` or `open` returns it later."""
        with self._lock:
            if strand_run.strand.index >= self._admitted:
                self._held_back[strand_run.strand.index] = strand_run
                return False
            return True

    def retire(self, strand: Strand) -> list[StrandRun]:
        with self._lock:
            self._finished[strand.index] = True
            return self._widen()

    def open(self) -> list[StrandRun]:
        """For a run that has stopped, whose strands will only be skipped."""
        with self._lock:
            self._admitted = len(self._live)
            released, self._held_back = self._held_back, {}
            return list(released.values())
