"""One straight-line Python function per strand."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import STRAND_FILE
from anabranch.engine.ops.calls import GLOBALS, Call, Writer, cached_code_of, code_of
from anabranch.engine.ops.costs import estimate
from anabranch.engine.runtime.plan import HAND_OFF_SECONDS, Strand

_GLOBALS = GLOBALS | {"now": time.perf_counter_ns}


@dataclass(slots=True)
class StrandCall(Call):
    """How a strand carries out a node."""

    in_steps: bool = False  # It is a generator, and takes the strand_run first.
    rng: Callable[[Any], Any] | None = None  # Makes the kernel's generator from the strand_run.
    # A generator for a result whose type is not in the set. It takes the strand_run and result.
    settle: tuple[frozenset[type], Callable[..., Any]] | None = None
    on_streams: Callable[..., Any] | None = None  # A generator, for a run that tracks devices.
    checks: list[tuple[Value, Callable[[Any], None]]] = field(default_factory=list)  # Of outputs.
    spare: list[Value] = field(default_factory=list)  # Operands that could take the result.


@dataclass(slots=True)
class Storage:
    """Where the values of a block live between strands."""

    slots: Mapping[Value, int]
    sole_reader: Mapping[Value, Strand]  # This strand empties the slot as it reads it.
    bound: Mapping[Value, Any]


def generate(
    strand: Strand, calls: list[StrandCall], storage: Storage, cache: dict[str, CodeType]
) -> None:
    """Give `strand` its function, `function(slots, strand_run)`."""
    writer = _Writer(strand, calls, storage)
    for position, (node, call) in enumerate(zip(strand.nodes, calls, strict=True)):
        writer.write_node(position, node, call)
    source = writer.source("strand", "slots", "strand_run")
    if source not in cache:
        cache[source] = code_of(source, STRAND_FILE)
    strand.function = FunctionType(cache[source], _GLOBALS, None, tuple(writer.bound))
    strand.source = source
    strand.lines = writer.line_nodes
    strand.suspends = any(call.in_steps or call.settle for call in calls)


def with_marks(strand: Strand) -> Callable[..., Any]:
    """A copy of the strand's function that calls its keyword `mark` with the time of each node.

    Its lines keep their numbers, so an error finds its node as usual.
    """
    header, *lines = strand.source.split("\n ")
    marked = None
    for index, (line, node) in enumerate(zip(lines, strand.lines[2:], strict=True)):
        if node is not marked and not line.startswith("if "):  # That may stop before the node.
            lines[index], marked = f"mark(now()); {line}", node
    source = "\n ".join([header.replace("):", ", *, mark):"), *lines])
    code = cached_code_of(source, STRAND_FILE)
    return FunctionType(code, _GLOBALS, None, strand.function.__defaults__)


class _Writer(Writer):
    def __init__(self, strand: Strand, calls: list[StrandCall], storage: Storage) -> None:
        super().__init__(calls)
        self._strand = strand
        self._storage = storage
        self._unchecked_seconds = 0.0

    def operand(self, node: Node | None, item: Any) -> str:
        if not isinstance(item, Value):
            return self.bind(item)
        if item in self._storage.bound:
            return self.bind(self._storage.bound[item])
        if item not in self.registers:
            slot = f"slots[{self.bind(self._storage.slots[item])}]"
            is_last = self._storage.sole_reader.get(item) is self._strand
            self.emit(node, f"{self.allocate(item)} = {slot}" + f"; {slot} = None" * is_last)
        return self.registers[item]

    def write_node(self, position: int, node: Node, call: StrandCall) -> None:
        self._check_for_stop(position, node)
        result = self.assign(node, call, node.outputs, self._expression(node, call))
        if call.settle:
            plain, settle = map(self.bind, call.settle)
            pending = f"{result} = yield from {settle}(strand_run, {result})"
            self.emit(node, f"if type({result}) not in {plain}: {pending}")
        self.unpack(node, node.outputs)
        for value, check in call.checks:
            self.emit(node, f"{self.bind(check)}({self.registers[value]})")
        for value in node.outputs:
            if value in self._storage.slots:
                slot = self.bind(self._storage.slots[value])
                self.emit(node, f"slots[{slot}] = {self.registers[value]}")
        self.drop_unread(node, node.outputs)

    def _check_for_stop(self, position: int, node: Node) -> None:
        """Look for a cancel before each costly node, and now and then among cheap ones."""
        seconds, varies = estimate(node)
        self._unchecked_seconds += math.inf if varies else seconds
        if self._unchecked_seconds >= HAND_OFF_SECONDS and position:
            self.emit(node, "if strand_run.run.stopped: return")
            # A costly node is followed by a check too, even if the next one is cheap.
            self._unchecked_seconds = math.inf if varies or seconds >= HAND_OFF_SECONDS else 0.0

    def _expression(self, node: Node, call: StrandCall) -> str:
        parts = self.arguments(node, call)
        if call.rng:
            parts.append(f"rng={self.bind(call.rng)}(strand_run)")
        for value in call.spare:
            if self.last_use[value] is call and value not in self._storage.slots:
                parts.append(f"out={self.registers[value]}")
                break
        given, with_run = ", ".join(parts), ", ".join(["strand_run", *parts])
        if call.in_steps:
            return f"yield from {self.bind(call.function)}({with_run})"
        plain = f"{self.bind(call.function)}({given})"
        if call.on_streams is None:
            return plain
        in_steps = f"yield from {self.bind(call.on_streams)}({with_run})"
        return f"({in_steps}) if strand_run.run.tracks_devices else {plain}"
