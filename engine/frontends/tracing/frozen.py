"""Whether a finished trace has frozen something that the next plain call would find changed."""

from __future__ import annotations

import enum
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices.structure import ATOMS
from anabranch.engine.frontends.tracing.bytecode import instructions
from anabranch.engine.frontends.tracing.flow import Flow, Site
from anabranch.engine.frontends.tracing.identity import TYPE_DIFFERS
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.frontends.tracing.state import (
    MISSING,
    UNNAMED,
    Attributes,
    Change,
    Data,
    Draws,
    Elements,
    Global,
    Position,
)
from anabranch.engine.frontends.tracing.tracers import Traced
from anabranch.engine.frontends.tracing.watch import DRAW
from anabranch.engine.ir import Block, Graph, Value, nodes
from anabranch.engine.ir.contents import contents
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.types import DictType, LiteralType, ObjectType, SequenceType, Type
from anabranch.engine.ops.prim import GUARD

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

_REMEDY = "ab.task(..., ordered=True), or pass"


class Review:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watch = watch = recorder.watch
        self._changes = [c for c in watch.state.changes() if type(c.place) is not Draws]
        root = next(iter(watch.callers), None)
        self._flow: Flow | None = None
        self._start = root and SourceLine(root.co_filename, root.co_firstlineno)

    @property
    def flow(self) -> Flow:
        if self._flow is None:  # Most traces need no source parsed.
            everything = self._recorder.graph.block.walk()
            effects = {node.origin for node in everything if node.task or node._written()}
            self._flow = Flow(self._watch.callers, effects)
        return self._flow

    def _line_fed_by(self, change: Change) -> SourceLine | None:
        return self.flow.from_names(change.names, change.item)

    def _task_that_reads(self, change: Change) -> SourceLine | None:
        """Runs repeat a task, and not the assignment that the function made for it."""
        if not isinstance(change.place, Attributes | Global):
            return None
        if not any(_uses(code, "STORE_", change.key) for code in self._watch.callers):
            return None
        for node in self._recorder.graph.block.walk():
            code = getattr(node.task and node.task.fn, "__code__", None)
            if code and _uses(code, "LOAD_", change.key) and not _uses(code, "STORE_", change.key):
                return node.origin
        return None

    def _is_hidden(self, change: Change) -> bool:
        return UNNAMED in change.names or self.flow.may_miss(change.names)

    def _is_constant(self, item: Any) -> bool:
        """Whether it is like `np.asarray(table, like=x)`: traced, and yet the same in every run."""
        if not issubclass(type(item), Traced):
            return False
        pending = [item._value.producer]
        for node in pending:
            if node.task or not node.target.startswith(("numpy.", nodes.CONSTANT)):
                return False
            sources = {x.producer for x in node.arguments.values() if type(x) is Value}
            pending += sources.difference(pending)
        return not any(node._written() for node in self._recorder.graph.block.walk())

    def check(self, trace_again: Callable[[], Recorder]) -> None:
        """Refuse what feeds the result, unless a second trace shows that it was only a cache."""
        watch = self._watch
        for site in watch.type_reads:
            if self.flow.from_site(site) or self.flow.lacks_source(site):
                raise refusal(TYPE_DIFFERS, site.line)
        for change in watch.block_changes:
            # Draws and caches are judged for the trace as a whole.
            if type(change.place) is Draws or _fills_a_cache(change):
                continue
            line = self._line_fed_by(change)
            # With no source to go by, a variable of the function's own is taken to matter.
            is_own = not watch.state.has_met(change.place.owner)
            if line or (is_own and self.flow.lacks_source()):
                raise refusal(
                    f"{change} is changed in a branch, loop or lazy, which is traced once however "
                    "often it runs. Return the value from it, or carry it through the loop",
                    line or self._start,
                )
        for change in watch.task_changes:
            # A container may be just passed to the task. What is rebound is read by value.
            if isinstance(change.place, Attributes | Global) and (
                line := self._line_fed_by(change)
            ):
                raise refusal(
                    f"an ordered task changes {change}, and every run would read the value that it "
                    "has now. Return it from the task",
                    line,
                )
        # Each with its line, and whether it is known to feed the result.
        suspects: list[tuple[Any, SourceLine | None, bool]] = []
        for change in watch.draws:
            line = self._line_fed_by(change)
            feeds = bool(line) or not isinstance(change.place.owner, random.Random)
            suspects.append((change, line or self._start, feeds))
        for site in watch.sources:
            if (line := self.flow.from_site(site)) or self.flow.lacks_source(site):
                suspects.append((site, site.line, bool(line) and not _seeds_afresh(site)))
        for change in self._changes:
            if _fills_a_cache(change) and self._is_constant(change.new):
                continue
            line = self._line_fed_by(change) or self._task_that_reads(change)
            if line and type(change.place) is Position:
                raise self._refusal(change, line)
            if line or self._is_hidden(change):
                suspects.append((change, line or self._start, bool(line)))
        if suspects:
            self._compare(suspects, trace_again)

    def _compare(self, suspects: list[Any], trace_again: Callable[[], Recorder]) -> None:
        changes = [suspect for suspect, _, _ in suspects if isinstance(suspect, Change)]
        between = {change: contents(change.now()) for change in changes}
        first = list(_outline(self._recorder.graph))
        state = self._watch.state.copy()
        try:
            try:
                second = trace_again()
            except Exception as error:
                raise self._refusal(*suspects[0][:2]) from error
            for suspect, line, feeds in suspects:
                if isinstance(suspect, Site):
                    goes_on = suspect in second.watch.sources
                else:
                    goes_on = contents(suspect.now()) != between[suspect]
                if feeds and goes_on:
                    raise self._refusal(suspect, line)
            # A captured array that is overwritten alike in each call counts as it was at each use.
            is_scratch = all(
                isinstance(suspect, Change) and type(suspect.place) is Data and feeds
                for suspect, _, feeds in suspects
            )
            if not is_scratch and first != list(_outline(second.graph)):
                raise self._refusal(*suspects[0][:2])
        finally:
            for change in state.changes():
                change.undo()

    def _refusal(self, suspect: Change | Site, line: SourceLine | None) -> Exception:
        if isinstance(suspect, Site) or type(suspect.place) is Draws:
            what = self._watch.sources[suspect] if isinstance(suspect, Site) else DRAW
            problem = f"{what} while tracing this, and every run would reuse the values"
            return refusal(f"{problem}. Do that in {_REMEDY} them as an input", line)
        problem = f"the function changes {suspect} and reads it, so every run would start from the"
        return refusal(f"{problem} same state. Keep it in {_REMEDY} it in and return it", line)

    def pin_objects(self) -> None:
        """Give each object among the inputs a record of the attributes that the result rests on."""
        for value in self._recorder.graph.inputs:
            value.type = self._pinned(value.type)

    def _pinned(self, type_: Type) -> Type:
        if isinstance(type_, SequenceType):
            return replace(type_, items=tuple(map(self._pinned, type_.items)))
        if isinstance(type_, DictType):
            return DictType(tuple((key, self._pinned(item)) for key, item in type_.items))
        if isinstance(type_, ObjectType):
            return replace(
                type_, attributes=tuple((k, self._pinned(t)) for k, t in type_.attributes)
            )
        if not isinstance(type_, LiteralType) or type(type_.value) in ATOMS:
            return type_
        if isinstance(type_.value, enum.Enum | np.dtype | type | np.ufunc):
            return type_
        read = _NamesRead(self.flow, {name for change in self._changes for name in change.names})
        held = contents(type_.value, read)
        object.__setattr__(type_, "_held", (frozenset(read.found), held))
        return type_


class _NamesRead:
    """The attributes and nonlocals that feed the result, less caches and counters."""

    def __init__(self, flow: Flow, changed: set[str]) -> None:
        self._flow = flow
        self._changed = changed
        self._answers: dict[str, bool] = {}
        self.found: set[str] = set()

    def __contains__(self, name: Any) -> bool:
        if name not in self._answers:
            spellings = {name, f".{name}"}
            self._answers[name] = not (name.startswith("__") or spellings & self._changed) and bool(
                self._flow.may_miss(spellings) or self._flow.from_names(spellings)
            )
            self.found.update([name] * self._answers[name])
        return self._answers[name]


def _uses(code: CodeType, verb: str, name: str) -> bool:
    kinds = [verb + kind for kind in ("ATTR", "DEREF", "GLOBAL")]
    return any(item.opname in kinds and item.argval == name for item in instructions(code))


def _fills_a_cache(change: Change) -> bool:
    """As opposed to setting a flag or a count."""
    if isinstance(change.place, Position | Elements | Data) or type(change.new) is bool:
        return False
    if type(change.key) is str and type(change.new) in (int, str):
        return False
    return change.old is MISSING or change.old is None


def _seeds_afresh(site: Site) -> bool:
    """`RandomState(0)` asks the system for entropy, and then discards it."""
    return any(
        item.argval == "RandomState" and item.positions and item.positions.lineno == site.line.line
        for item in instructions(site.code)
    )


def _outline(graph: Graph) -> Iterator[Any]:
    """What the graph computes, as plain data. Guards are left out: a full cache needs fewer."""
    numbers: dict[Value, int] = {}

    def spell(item: Any) -> Any:
        return ("value", numbers[item]) if type(item) is Value else contents(item)

    def visit(block: Block, needed: set[Value]) -> Iterator[Any]:
        numbers.update((value, len(numbers)) for value in block.inputs)
        for node in block:
            if _is_needed(node, needed):
                if node.target == nodes.CONSTANT:
                    yield contents(graph.constants[node.arguments["name"]])
                else:
                    yield node.target, {name: spell(x) for name, x in node.arguments.items()}
                for inner in node.blocks:
                    yield from visit(inner, needed)
                numbers.update((value, len(numbers)) for value in node.outputs)
        yield list(map(spell, block.outputs))

    needed = set(graph.outputs)
    everything = list(graph.block.walk())
    needed.update(value for node in everything for b in node.blocks for value in b.outputs)
    for node in reversed(everything):
        if _is_needed(node, needed):
            needed.update(item for item in node.arguments.values() if type(item) is Value)
    return visit(graph.block, needed)


def _is_needed(node: Any, needed: set[Value]) -> bool:
    has_effects = node.task or node.blocks or node._written()
    return node.target != GUARD and bool(has_effects or not needed.isdisjoint(node.outputs))
