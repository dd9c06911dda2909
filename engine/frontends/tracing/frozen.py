"""Whether a finished trace has frozen something that the next plain call would find changed."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import itertools
import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anabranch.devices.structure import ATOMS
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.tracing.bytecode import instruction_at, instructions, shared_names
from anabranch.engine.frontends.tracing.dataflow import DataFlow, Site
from anabranch.engine.frontends.tracing.identity import TYPE_DIFFERS
from anabranch.engine.frontends.tracing.locations import (
    UNKNOWN_POSITION,
    Attributes,
    Change,
    Clock,
    Global,
    NativeState,
    Position,
    RngState,
    is_endless,
    sources_of,
)
from anabranch.engine.frontends.tracing.proxies import Traced
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.frontends.tracing.watcher import CLOCK, DRAW
from anabranch.engine.ir import Block, Graph, Value, nodes
from anabranch.engine.ir.contents import AttributeSnapshot, contents
from anabranch.engine.ir.recording import SourceLine, users_line
from anabranch.engine.ir.types import LiteralType, Type, item_types
from anabranch.engine.ops.prim import GUARD

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

_REMEDY = "ab.task(..., ordered=True), or pass"
_IN_A_BLOCK = (
    "is changed in a branch, loop or lazy, which is traced once however often it runs. Return the "
    "value from it, or carry it through the loop"
)
_BY_A_TASK = (
    "is changed by a task, and every run would read what it holds now. Return it from the task"
)
_WARNINGS_READ = (
    "the warnings of traced calls are recorded here and feed the result, so every run would reuse "
    f"those of the example. {USE_A_TASK}"
)
_DIFFERS = (
    "a second call gave another graph, so the function reads something that changes, such as a "
    f"file, a clock or another thread's state. Read that in {_REMEDY} it as an input"
)


class _Suspect(NamedTuple):
    what: Change | Site
    line: SourceLine | None
    feeds: bool  # Whether it is known to feed the result.


class FrozenStateCheck:
    def __init__(self, recorder: Recorder, trace_again: Callable[[bool], Recorder]) -> None:
        self._recorder = recorder
        self._watcher = watcher = recorder.watcher
        self._trace_again = trace_again
        self._changes = [
            change
            for change in watcher.state.changes()
            if not change.is_draw and not watcher.task_state.has_undone(change)
        ]
        root = next(iter(watcher.callers), None)
        self._start = SourceLine(root.co_filename, root.co_firstlineno) if root else users_line()
        self._flow: DataFlow | None = None

    @property
    def flow(self) -> DataFlow:
        if self._flow is None:  # Most traces need no source parsed.
            everything = self._recorder.graph.block.walk()
            effects = {node.origin for node in everything if node.task or node.written()}
            self._flow = DataFlow(self._watcher.callers, effects, self._watcher.owners)
        return self._flow

    def _feeding(self, changes: list[Change]) -> Iterator[tuple[Change, SourceLine]]:
        """Those that feed the result, each with a line that reads it. Mostly there is none."""
        if changes and (line := self.flow.from_changes(changes)):
            if len(changes) == 1:
                yield changes[0], line
            else:
                yield from self._feeding(changes[: len(changes) // 2])
                yield from self._feeding(changes[len(changes) // 2 :])

    def _running_out(self, changes: list[Change]) -> Iterator[tuple[Change, SourceLine]]:
        """Taking an item matters even if it is dropped, where it will fail in a later call."""
        taken = {change.location: change for change in changes if change.takes_items}
        known = (*self._watcher.state.locations, *taken) if taken else ()
        endless = [at.owner for at in known if type(at) is Position and is_endless(at.owner)]
        renewed = {id(item) for owner in endless for item in (owner, *sources_of(owner))}
        for change in (c for at, c in taken.items() if id(at.owner) not in renewed):
            if line := self.flow.from_changes([change], run_out=True):
                yield change, line

    def _task_that_reads(self, change: Change) -> SourceLine | None:
        """Runs repeat a task, and not the assignment that the function made for it."""
        if not isinstance(change.location, Attributes | Global):
            return None
        if not any(change.key in shared_names(code, "STORE") for code in self._watcher.callers):
            return None
        for node in self._recorder.graph.block.walk():
            code = getattr(node.task and node.task.fn, "__code__", None)
            if code and change.key in shared_names(code, "LOAD") - shared_names(code, "STORE"):
                return node.origin
        return None

    def _is_hidden(self, change: Change) -> bool:
        return change.is_unnamed or self.flow.may_miss({name.text for name in change.names})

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
        return not any(node.written() for node in self._recorder.graph.block.walk())

    def check(self) -> None:
        problems = dict.fromkeys(self._watcher.type_reads, TYPE_DIFFERS)
        problems |= dict.fromkeys(self._watcher.warning_logs, _WARNINGS_READ)
        for site, problem in problems.items():
            if self.flow.from_sites([site]) or self.flow.lacks_source(site):
                raise refusal(problem, site.line)
        in_doubt = [*self._check_blocks(), *self._check_tasks()]
        self._check_state()
        if in_doubt:
            self._check_without(in_doubt)

    def _check_blocks(self) -> Iterator[tuple[Change, GraphError]]:
        """Refuse what must not be changed in a block, and give what may be only a cache."""
        changes = self._watcher.block_changes
        line: SourceLine | None
        sure = [c for c in changes if not c.fills_a_cache and not c.is_draw]
        for change, line in itertools.chain(self._feeding(sure), self._running_out(sure)):
            raise refusal(f"{change} {_IN_A_BLOCK}", line)
        for change in sure:
            # With no source to go by, a variable of the function's own is taken to matter.
            if not self._watcher.state.has_met(change.location.owner) and self.flow.lacks_source():
                raise refusal(f"{change} {_IN_A_BLOCK}", self._start)
        caches = [change for change in changes if change.fills_a_cache]
        for change in changes if not caches else ():
            if change.is_draw and (line := self._line_of_draws(change)):
                raise self._refusal(change, line)
        return self._in_doubt([*caches, *(c for c in sure if c.is_unnamed)], _IN_A_BLOCK)

    def _check_tasks(self) -> Iterator[tuple[Change, GraphError]]:
        changes = [c for c in self._watcher.task_state.changes if not c.is_draw]
        # A container may be just passed to the task. What is rebound is read by value.
        rebound = [c for c in changes if isinstance(c.location, Attributes | Global)]
        for change, line in self._feeding([c for c in rebound if not c.fills_a_cache]):
            raise refusal(f"{change} {_BY_A_TASK}", line)
        return self._in_doubt(changes, _BY_A_TASK)

    def _in_doubt(self, changes: list[Change], problem: str) -> Iterator[tuple[Change, GraphError]]:
        unnamed = ((change, self._start) for change in changes if change.is_unnamed)
        for change, line in itertools.islice(itertools.chain(self._feeding(changes), unnamed), 1):
            error = refusal(f"{change} {problem}", line, is_noted=False)
            yield from ((each, error) for each in changes)

    def _check_without(self, in_doubt: list[tuple[Change, GraphError]]) -> None:
        """If blocks and tasks only filled caches, the graph is the same when they leave nothing."""
        current = [(change, change.now()) for change, _ in in_doubt]
        for change, _ in reversed(in_doubt):
            change.undo()
        try:
            with self._second_trace(lambda: in_doubt[0][1], undoes_blocks=True):
                pass
        finally:
            for change, value in current:
                change.put(value)

    def _line_of_draws(self, change: Change) -> SourceLine | None:
        sites = self._watcher.draw_sites.get(id(change.location.owner))
        return self.flow.from_sites(sites) if sites else self.flow.from_changes([change])

    def _check_state(self) -> None:
        """Refuse what feeds the result, unless a second trace shows that it was only a cache."""
        watcher = self._watcher
        line: SourceLine | None
        changes = [c for c in self._changes if not (c.fills_a_cache and self._is_constant(c.new))]
        for change, line in self._feeding(list(filter(_is_used_up, changes))):
            raise self._refusal(change, line)
        suspects = []
        for change, line in self._running_out(changes):
            if change.new is UNKNOWN_POSITION and not watcher.state.has_named("seek"):
                raise self._refusal(change, line)
            suspects.append(_Suspect(change, line, True))
        for change in watcher.draws:
            line = self._line_of_draws(change)
            feeds = bool(line) or not isinstance(change.location.owner, random.Random)
            suspects.append(_Suspect(change, line or self._start, feeds))
        for site in watcher.sources:
            if (line := self.flow.from_sites([site])) or self.flow.lacks_source(site):
                suspects.append(_Suspect(site, site.line, bool(line) and not _seeds_afresh(site)))
        for change in changes:
            if line := self._task_that_reads(change):
                suspects.append(_Suspect(change, line, True))
        first_read = next(self._feeding(changes), None)
        io_line = self.flow.from_sites(watcher.io_sites) if watcher.io_sites else None
        is_needed = suspects or first_read or io_line or any(map(self._is_hidden, changes))
        # It also shows what the source does not, so it is made wherever it has no effects.
        has_native_state = any(isinstance(change.location, NativeState) for change in changes)
        has_effects = watcher.has_logged or watcher.io_sites or has_native_state
        is_possible = not has_effects and len(changes) == len(self._changes)
        if not (is_needed or (is_possible and (changes or watcher.state.is_partial))):
            return

        def blame() -> GraphError:
            if first_read and not io_line:
                return self._refusal(*first_read)
            if suspects:
                return self._refusal(*suspects[0][:2])
            if changes and not io_line:
                return self._refusal(changes[0], self._start)
            return refusal(_DIFFERS, io_line or self._start)

        drawn = [what for what, _, _ in suspects if isinstance(what, Change)]
        between = {change: contents(change.now()) for change in (*changes, *drawn)}
        with self._second_trace(blame) as second:
            going_on = [c for c in between if contents(c.now()) != between[c]]
            for what, line, feeds in suspects:
                if feeds and what in (second.watcher.sources if type(what) is Site else going_on):
                    raise self._refusal(what, line)
            for change, line in self._feeding([c for c in going_on if not c.is_draw]):
                raise self._refusal(change, line)

    @contextlib.contextmanager
    def _second_trace(
        self, blame: Callable[[], GraphError], *, undoes_blocks: bool = False
    ) -> Iterator[Recorder]:
        """It must give the same graph. What it changes is undone."""
        state = self._watcher.state.copy()
        try:
            try:
                second = self._trace_again(undoes_blocks)
            except Exception as error:
                raise blame() from error
            yield second
            if list(_outline(self._recorder.graph)) != list(_outline(second.graph)):
                raise blame()
        finally:
            for change in state.changes():
                change.undo()

    def _refusal(self, suspect: Change | Site, line: SourceLine | None) -> GraphError:
        if isinstance(suspect, Site):
            what = self._watcher.sources[suspect]
        elif not (what := {RngState: DRAW, Clock: CLOCK}.get(type(suspect.location), "")):
            problem = f"the function changes {suspect} and reads it, so every run would start from"
            return refusal(
                f"{problem} the same state. Keep it in {_REMEDY} it in and return it", line
            )
        problem = f"{what} while tracing this, and every run would reuse the values"
        return refusal(f"{problem}. Do that in {_REMEDY} them as an input", line)

    def pin_objects(self) -> None:
        """Give each object among the inputs a record of the attributes that the result rests on."""
        for value in self._recorder.graph.inputs:
            self._pin(value.type)

    def _pin(self, type_: Type) -> None:
        for part in (item_types(type_) or dict(getattr(type_, "attributes", ()))).values():
            self._pin(part)
        if not isinstance(type_, LiteralType) or type(type_.value) in ATOMS:
            return
        if isinstance(type_.value, enum.Enum | np.dtype | type | np.ufunc):
            return
        changed = {name.text for change in self._changes for name in change.names}

        @functools.cache
        def is_read(name: str) -> bool:
            """Whether the attribute or nonlocal feeds the result, and is no cache or counter."""
            spellings = {name, f".{name}"}
            if name.startswith("__") or spellings & changed:
                return False
            return bool(self.flow.may_miss(spellings) or self.flow.from_names(spellings))

        held = AttributeSnapshot(type_.value, is_read, self._recorder.captures.copy_of)
        object.__setattr__(type_, "held", held)


def _is_used_up(change: Change) -> bool:
    """A second call would take another item from an iterator. A file may be rewound first."""
    location = change.location
    return isinstance(location, Position) and not isinstance(location.owner, io.IOBase)


def _seeds_afresh(site: Site) -> bool:
    """`RandomState(0)` asks the system for entropy, and then discards it."""
    return bool(instruction_at(*site).arg) and any(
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
    has_effects = node.task or node.blocks or node.written()
    return node.target != GUARD and bool(has_effects or not needed.isdisjoint(node.outputs))
