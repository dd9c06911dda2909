"""Where a graph's nodes may be cut into stages, and which cuts balance them best.

A cut is a position in the list of working nodes: the node there is the first of a stage.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.nodes import nodes_within, reads_of
from anabranch.engine.ir.types import (
    ANY,
    FutureType,
    LazyType,
    ScalarType,
    TensorType,
    Type,
    examples_in,
)
from anabranch.engine.ops.costs import CALL_SECONDS, estimate
from anabranch.engine.ops.prim import GET_ATTR, READY
from anabranch.engine.passes.aliases import NOTHING, Aliases, has_effects

# The slowest stage may be this much slower than it has to be, if less then crosses the cuts.
_SLACK = 1.05
_UNKNOWN_BYTES = 1 << 20


class Cuts:
    """`work` is the nodes that belong to one stage each.

    The others are constants and what follows from those alone. Each stage repeats the ones it
    needs, so no weight is ever forwarded.
    """

    def __init__(self, graph: Graph) -> None:
        self._aliases = aliases = Aliases(graph)
        self.work: list[Node] = []
        self.repeated: dict[Node, None] = {}
        handed_out = aliases.handed_out()
        for node in graph.block:
            is_repeated = node.target == nodes.CONSTANT or (
                not (node.task or node.blocks or has_effects(node))
                and node.target not in (GET_ATTR, nodes.TRANSFER, READY)
                and all(value.producer in self.repeated for value in node.operands)
                and not aliases.touches_written(node)
                and not any(value in handed_out for value in node.outputs)
            )
            if is_repeated:
                self.repeated[node] = None
            else:
                self.work.append(node)

        # Each value that may have to be forwarded, with the first and the last cut that it crosses.
        first = dict.fromkeys(graph.inputs, 0)
        self._spans: dict[Value, tuple[int, int]] = {}
        for position, node in enumerate([*self.work, graph.block.output_node]):
            for value in reads_of(node):
                if value in first:
                    self._spans[value] = first[value], position
            first.update(dict.fromkeys(node.outputs, position + 1))
        self._spans = {value: self._spans[value] for value in first if value in self._spans}

        self._last_write: dict[Value, int] = {}  # By storage.
        for position, node in enumerate(self.work):
            self._last_write.update(dict.fromkeys(aliases.writes(node), position))
        self._unsure = _typed_by_example(graph)
        self._barriers = [
            *self._memory_barriers(graph),
            *self._future_barriers(),
            *self._order_barriers(),
        ]

    def crossing(self, cut: int) -> list[Value]:
        return [value for value, (first, last) in self._spans.items() if first <= cut <= last]

    def type_when_forwarded(self, value: Value) -> Type:
        """A stage converts and checks its inputs, so it is told only what holds in every run."""
        # A list that has been appended to no longer has the type that it began with.
        is_updated = self._aliases.storages(value) and not isinstance(value.type, TensorType)
        return ANY if is_updated or value in self._unsure else value.type

    def is_written_after(self, value: Value, cut: int) -> bool:
        storages = self._aliases.storages(value)
        return any(self._last_write.get(storage, -1) >= cut for storage in storages)

    def objection(self, cut: int) -> str | None:
        return next((why for first, last, why in self._barriers if first <= cut <= last), None)

    def _memory_barriers(self, graph: Graph) -> Iterator[tuple[int, int, str]]:
        """A later stage gets copies, so it may write only what it has under one name."""
        aliases = self._aliases
        for value in graph.inputs:
            for storage in aliases.storages(value):
                why = f"the input {value.name!r} is written later"
                yield 0, self._last_write.get(storage, -1), why

        names_of: dict[Value, list[tuple[int, int, Value]]] = defaultdict(list)
        for value, (first, last) in self._spans.items():
            for storage in aliases.storages(value):
                names_of[storage].append(
                    (first, min(last, self._last_write.get(storage, -1)), value)
                )
        for names in names_of.values():
            taken_until = -1
            for first, last, value in names:
                is_array = isinstance(value.type, TensorType)
                why = f"the memory of {value!r} is shared, and is written later"
                yield first, min(last, taken_until) if is_array else last, why
                taken_until = max(taken_until, last)

        constants = (node for node in graph.block.walk() if node.target == nodes.CONSTANT)
        state = {
            s: node.attributes["name"] for node in constants for s in aliases.storages(node.output)
        }
        users: dict[Value, list[int]] = defaultdict(list)
        for position, node in enumerate([*self.work, graph.block.output_node]) if state else ():
            # Once written for the last time, it can be forwarded like any other value.
            reads = [v for v in reads_of(node) if v.producer.target == nodes.CONSTANT]
            reads += [
                inner.output for inner in nodes_within(node) if inner.target == nodes.CONSTANT
            ]
            written = NOTHING if node is graph.block.output_node else aliases.writes(node)
            for storage in written.union(*map(aliases.storages, reads)) & state.keys():
                users[storage].append(position)
        for storage, positions in users.items():
            why = f"the state {state[storage]!r} is used on both sides"
            yield positions[0] + 1, positions[-1], why

    def _future_barriers(self) -> Iterator[tuple[int, int, str]]:
        """A program waits for a future among its inputs, which would force a lazy."""
        unwaited: set[Value] = set()
        for node in self.work:
            is_maker = any(n.target in (nodes.FORK, nodes.LAZY, READY) for n in nodes_within(node))
            is_holder = (node.op.structural or node.blocks) and node.target != nodes.WAIT
            if is_maker or (is_holder and not unwaited.isdisjoint(reads_of(node))):
                unwaited.update(v for v in node.outputs if not isinstance(v.type, TensorType))
        for value, (first, last) in self._spans.items():
            if value in unwaited or isinstance(value.type, FutureType | LazyType):
                yield first, last, f"{value!r} has not been waited for yet"

    def _order_barriers(self) -> Iterator[tuple[int, int, str]]:
        """In two stages, one item's second call could come after the next item's first."""
        first: dict[object, int] = {}
        for position, node in enumerate(self.work):
            for task in (inner.task for inner in nodes_within(node)):
                if task and task.turnstile:
                    start = first.setdefault(task.turnstile, position)
                    why = f"the ordered task {task.name} is called on both sides"
                    yield start + 1, position, why

    def balanced(self, stages: int) -> list[int]:
        """The cuts that forward least, of those whose slowest stage is about as fast as any's."""
        count = len(self.work)
        barred = _totals(count, ((first, last, 1) for first, last, _ in self._barriers))
        edges = [0, *(cut for cut in range(1, count) if not barred[cut]), count]
        if len(edges) <= stages:
            raise GraphError(self._too_few(stages, len(edges) - 1, barred))
        sizes = ((first, last, _bytes(value)) for value, (first, last) in self._spans.items())
        traffic = _totals(count, sizes)
        elapsed = [0.0, *itertools.accumulate(_seconds(self.work))]
        times = [elapsed[edge] for edge in edges]
        chosen = _cheapest(times, [traffic[edge] for edge in edges], stages)
        return [edges[index] for index in chosen]

    def _too_few(self, stages: int, most: int, barred: Sequence[int]) -> str:
        cut = next((cut for cut in range(1, len(self.work)) if barred[cut]), None)
        reason = f"it has only {len(self.work)} node(s) that do work"
        if cut is not None:
            reason = f"it has at most {most}. Before {self.work[cut]}, {self.objection(cut)}"
        return f"cannot cut the graph into {stages} stages: {reason}"


def _typed_by_example(graph: Graph) -> set[Value]:
    """The values whose Python type may be another than the example's, as a task's result may."""
    unsure: set[Value] = set()
    for node in graph.block:
        is_open = node.task or node.blocks or node.op.on_host or node.target == "_operator.pow"
        if is_open or not unsure.isdisjoint(node.operands):
            unsure.update(value for value in node.outputs if not _is_fixed(value.type))
    return unsure


def _is_fixed(type_: Type) -> bool:
    if isinstance(type_, TensorType):
        return type_.dtype is not None
    return isinstance(type_, ScalarType) and type_.size is not None


def _totals(count: int, spans: Iterator[tuple[int, int, int]]) -> list[int]:
    """For each cut, the sum of the amounts whose span, both ends included, covers it."""
    steps = [0] * (count + 2)
    for first, last, amount in spans:
        if first <= last:
            steps[first] += amount
            steps[last + 1] -= amount
    return list(itertools.accumulate(steps))


def _bytes(value: Value) -> int:
    tensors = examples_in(value.type)
    return _UNKNOWN_BYTES if tensors is None else sum(e.size * e.itemsize for _, e in tensors)


def _seconds(work: Sequence[Node]) -> list[float]:
    """A task, or a node on arrays of unknown size, counts as one of the costlier nodes."""
    costs = [
        [estimate(inner)[0] for inner in nodes_within(node) if not inner.blocks] for node in work
    ]
    known = [cost for part in costs for cost in part if CALL_SECONDS < cost < math.inf]
    unknown = statistics.fmean(known, known) if known else 1e-3
    return [
        sum(unknown if cost == math.inf else cost for cost in part) or CALL_SECONDS
        for part in costs
    ]


def _least_bottleneck(times: Sequence[float], stages: int) -> float:
    low, high = 0.0, times[-1]
    while high - low > high * 1e-3:
        limit, reached = (low + high) / 2, 0
        for _ in range(stages):
            reached = bisect.bisect_right(times, times[reached] + limit) - 1
        low, high = (low, limit) if reached == len(times) - 1 else (limit, high)
    return high


def _cheapest(times: Sequence[float], traffic: Sequence[int], stages: int) -> list[int]:
    """Indices into `times`, which says how much work lies before each possible cut."""
    limit = _least_bottleneck(times, stages) * _SLACK
    # For each way to end a stage: the bytes forwarded so far, and how far from even the cuts are.
    best: dict[int, tuple[int, float]] = {0: (0, 0.0)}
    starts: list[dict[int, int]] = []
    for stage in range(1, stages + 1):
        window: deque[int] = deque()  # The starts within reach, cheapest first.
        earlier, best, start_of = best, {}, {}
        for end in range(1, len(times)):
            if end - 1 in earlier:
                while window and earlier[window[-1]] >= earlier[end - 1]:
                    window.pop()
                window.append(end - 1)
            while window and times[end] - times[window[0]] > limit:
                window.popleft()
            if window:
                forwarded, unevenness = earlier[window[0]]
                unevenness += abs(times[end] - times[-1] * stage / stages)
                best[end], start_of[end] = (forwarded + traffic[end], unevenness), window[0]
        starts.append(start_of)
    cuts = [len(times) - 1]
    for start_of in reversed(starts[1:]):
        cuts.append(start_of[cuts[-1]])
    return cuts[:0:-1]
