"""One straight-line Python function per strand.

Kernels, constants, literals, keyword names and slot numbers all reach the function as bound
arguments with generated names, so no text from a user or a file enters the source.
"""

from __future__ import annotations

import builtins
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import STRAND_FILE
from anabranch.engine.ops.costs import estimate
from anabranch.engine.runtime.plan import HAND_OFF_SECONDS, Strand

# C code that imports, as NumPy does to warn, looks for `__import__` in its caller's built-ins.
_GLOBALS = {"__name__": __name__, "__builtins__": builtins, "now": time.perf_counter_ns}


@dataclass(slots=True)
class Call:
    """How a node is carried out. Operands are values or literals."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    in_steps: bool = False  # It is a generator, and takes the strand_run first.
    rng: Callable[[Any], Any] | None = None  # Makes the kernel's generator from the strand_run.
    # A generator for a result whose type is not in the set. It takes the strand_run and result.
    settle: tuple[frozenset[type], Callable[..., Any]] | None = None
    on_streams: Callable[..., Any] | None = None  # A generator, for a run that tracks devices.
    checks: list[tuple[Value, Callable[[Any], None]]] = field(default_factory=list)  # Of outputs.
    spare: list[Value] = field(default_factory=list)  # Operands that could take the result.

    def values(self) -> list[Value]:
        return [item for item in (*self.args, *self.kwargs.values()) if isinstance(item, Value)]


@dataclass(slots=True)
class Storage:
    """Where the values of a block live between strands."""

    slots: Mapping[Value, int]
    sole_reader: Mapping[Value, Strand]  # This strand empties the slot as it reads it.
    bound: Mapping[Value, Any]


def generate(
    strand: Strand, calls: list[Call], storage: Storage, cache: dict[str, CodeType]
) -> None:
    """Give `strand` its function, `function(slots, strand_run)`."""
    writer = _Writer(strand, calls, storage)
    for position, (node, call) in enumerate(zip(strand.nodes, calls, strict=True)):
        writer.write(position, node, call)
    parameters = "".join(f", b{index}" for index in range(len(writer.bound)))
    source = "\n ".join([f"def strand(slots, strand_run{parameters}):", *writer.lines])
    if source not in cache:
        cache[source] = _compile(source)
    strand.function = FunctionType(cache[source], _GLOBALS, None, tuple(writer.bound))
    strand.source = source
    strand.lines = [None, None, *writer.line_nodes]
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
    return FunctionType(_compile_marked(source), _GLOBALS, None, strand.function.__defaults__)


def _compile(source: str) -> CodeType:
    module = compile(source, STRAND_FILE, "exec")
    return next(item for item in module.co_consts if isinstance(item, CodeType))


_compile_marked = lru_cache(maxsize=64)(_compile)  # The strands of a wide graph are much alike.


class _Writer:
    def __init__(self, strand: Strand, calls: list[Call], storage: Storage) -> None:
        self._strand = strand
        self._storage = storage
        self.lines: list[str] = []
        self.line_nodes: list[Node] = []
        self.bound: list[Any] = []
        self._bound_names: dict[int, str] = {}
        self._registers: dict[Value, str] = {}
        self._free: list[str] = []
        self._register_count = 0
        self._unchecked_seconds = 0.0
        self._last_use = {
            value: position for position, call in enumerate(calls) for value in call.values()
        }

    def _emit(self, node: Node, line: str) -> None:
        self.lines.append(line)
        self.line_nodes.append(node)

    def _bind(self, thing: Any) -> str:
        if id(thing) not in self._bound_names:
            self._bound_names[id(thing)] = f"b{len(self.bound)}"
            self.bound.append(thing)
        return self._bound_names[id(thing)]

    def _allocate(self, value: Value) -> str:
        if not self._free:
            self._free.append(f"v{self._register_count}")
            self._register_count += 1
        register = self._registers[value] = self._free.pop()
        return register

    def _operand(self, node: Node, operand: Any) -> str:
        if not isinstance(operand, Value):
            return self._bind(operand)
        if operand in self._storage.bound:
            return self._bind(self._storage.bound[operand])
        if operand not in self._registers:
            slot = f"slots[{self._bind(self._storage.slots[operand])}]"
            is_last = self._storage.sole_reader.get(operand) is self._strand
            self._emit(node, f"{self._allocate(operand)} = {slot}" + f"; {slot} = None" * is_last)
        return self._registers[operand]

    def write(self, position: int, node: Node, call: Call) -> None:
        self._check_for_stop(position, node)
        expression = self._expression(position, node, call)
        dying = [
            self._registers.pop(operand)
            for operand in call.values()
            if self._last_use[operand] == position and operand in self._registers
        ]
        self._free += dying
        targets = [self._allocate(value) for value in node.outputs]
        result = targets[0] if len(targets) == 1 else "result"
        self._emit(node, f"{result} = {expression}")
        stale = [register for register in dying if register not in targets]
        if stale:
            self._emit(node, " = ".join([*stale, "None"]))
        if call.settle:
            plain, settle = map(self._bind, call.settle)
            pending = f"{result} = yield from {settle}(strand_run, {result})"
            self._emit(node, f"if type({result}) not in {plain}: {pending}")
        if len(targets) != 1:
            self._emit(node, f"{', '.join(targets)} = result; " * bool(targets) + "result = None")
        for value, register in zip(node.outputs, targets, strict=True):
            for checked, check in call.checks:
                if checked is value:
                    self._emit(node, f"{self._bind(check)}({register})")
            if value in self._storage.slots:
                self._emit(node, f"slots[{self._bind(self._storage.slots[value])}] = {register}")
            if value not in self._last_use:
                self._emit(node, f"{register} = None")
                self._free.append(self._registers.pop(value))

    def _check_for_stop(self, position: int, node: Node) -> None:
        """Look for a cancel before each costly node, and now and then among cheap ones."""
        seconds, varies = estimate(node)
        self._unchecked_seconds += math.inf if varies else seconds
        if self._unchecked_seconds >= HAND_OFF_SECONDS and position:
            self._emit(node, "if strand_run.run.stopped: return")
            # A costly node is followed by a check too, even if the next one is cheap.
            self._unchecked_seconds = math.inf if varies or seconds >= HAND_OFF_SECONDS else 0.0

    def _expression(self, position: int, node: Node, call: Call) -> str:
        parts = [self._operand(node, operand) for operand in call.args]
        if call.kwargs:
            pairs = (f"{self._bind(k)}: {self._operand(node, v)}" for k, v in call.kwargs.items())
            parts.append(f"**{{{', '.join(pairs)}}}")
        if call.rng:
            parts.append(f"rng={self._bind(call.rng)}(strand_run)")
        for value in call.spare:
            if self._last_use[value] == position and value not in self._storage.slots:
                parts.append(f"out={self._registers[value]}")
                break
        given, with_activation = ", ".join(parts), ", ".join(["strand_run", *parts])
        if call.in_steps:
            return f"yield from {self._bind(call.function)}({with_activation})"
        plain = f"{self._bind(call.function)}({given})"
        if call.on_streams is None:
            return plain
        in_steps = f"yield from {self._bind(call.on_streams)}({with_activation})"
        return f"({in_steps}) if strand_run.run.tracks_devices else {plain}"
