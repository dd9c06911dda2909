"""What tasks change when they run on the examples, apart from their arguments."""

from __future__ import annotations

import contextlib
import copy
import io
import types
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.engine.frontends.tracing.dataflow import STORES, DataFlow
from anabranch.engine.frontends.tracing.locations import Change, Global, NativeState, Position
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.frontends.tracing.state import ReachableState
from anabranch.engine.ir import Graph, Task
from anabranch.engine.ir.task import Turnstile


class _TaskReads:
    """What some tasks can reach, and the source that tells which of that feeds their results."""

    def __init__(self, tasks: Sequence[Task], state: ReachableState) -> None:
        self.tasks = tasks
        self._met = state.met()
        self._codes = list(state.unwatched)
        self._flow: DataFlow | None = None

    def reads(self, change: Change) -> bool:
        location, owner = change.location, change.location.owner
        key = (id(owner), location.name) if type(location) is Global else id(owner)
        if key not in self._met or change.is_draw or _is_resource(change):
            return False
        self._flow = self._flow or DataFlow.of_tasks(self._codes, list(map(_code_of, self.tasks)))
        if all(_code_of(t) in self._flow.definitions or t.name in STORES for t in self.tasks):
            return bool(self._flow.from_changes([change]))
        return any(t.turnstile for t in self.tasks) and not isinstance(owner, io.IOBase)


class TaskState:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._to_undo: set[Change] = set()
        # For each part of a location, its changes, with the tasks and all the changes of that call.
        self._calls: dict[Any, list[tuple[Change, Sequence[Task], list[Change]]]] = {}
        # These go by the tasks' identities.
        self._readers: dict[Any, _TaskReads] = {}
        self._stateless: set[Any] = set()
        self._drawing: set[Any] = set()
        self._keeping: set[Any] = set()

    @contextlib.contextmanager
    def observe(self, tasks: Sequence[Task], given: Sequence[Any]) -> Iterator[ReachableState]:
        """For one call of these. They may keep state in what they are `given`."""
        is_ordered = any(task.turnstile for task in tasks)
        state = ReachableState(is_whole=is_ordered)
        tasks = [
            task for task in tasks if task.turnstile or identity_of(task) not in self._stateless
        ]
        if not tasks:
            yield state
            return
        identities = list(map(identity_of, tasks))
        state.add_generators()
        state.add_unwatched((*(task.fn for task in tasks), *given))
        try:
            yield state
        finally:
            changes = state.changes()
            self.changes += changes
            self._to_undo.update(changes if is_ordered else (c for c in changes if c.is_draw))
        reader = self._readers.setdefault(tuple(identities), _TaskReads(tasks, state))
        if not changes:
            self._stateless.update(identities)
            return
        if any(change.is_draw for change in changes):
            self._drawing.update(identities)
        for change in changes:
            part = (id(change.location.owner), change.key)
            self._calls.setdefault(part, []).append((change, tasks, changes))
            is_stuck = is_ordered and type(change.location) is Position
            if is_stuck or (isinstance(change.location, NativeState) and reader.reads(change)):
                raise refusal(
                    f"a task advanced {change} for the example, which cannot be undone. Give the "
                    "task an example of its result, with ab.task(..., returns=...)"
                )

    def undo(self) -> None:
        """Forget the examples. A task that only logs or counts its calls is left as it is."""
        for calls in self._calls.values():
            readers = [reader for reader in self._readers.values() if reader.reads(calls[0][0])]
            for change, tasks, changes in calls if readers else ():
                self._to_undo.update(changes)
                if not change.fills_a_cache:
                    self._keeping.update(map(identity_of, tasks))
            if not all(change.fills_a_cache for change, _, _ in calls):
                self._keeping.update(identity_of(task) for each in readers for task in each.tasks)
        for change in reversed(self.changes):
            if change in self._to_undo:
                change.undo()

    def has_undone(self, change: Change) -> bool:
        """Undoing looks like a change to whoever first met the location after the task had run."""
        calls = self._calls.get((id(change.location.owner), change.key), ())
        return any(made in self._to_undo for made, _, _ in calls)

    def declare(self, graph: Graph) -> None:
        """Order the tasks that turned out to keep state, and merge none that draws."""
        turnstile = Turnstile()
        for node in graph.block.walk() if self._keeping or self._drawing else ():
            if (task := node.task) and not task.turnstile:
                # Waits on I/O must go on overlapping, whatever they count or number.
                keeps = identity_of(task) in self._keeping and not task.blocking
                if keeps or (task.pure and identity_of(task) in self._drawing):
                    node.task = duplicate = copy.copy(task)
                    duplicate.pure, duplicate.turnstile = False, turnstile if keeps else None


def _is_resource(change: Change) -> bool:
    """Such as a model or a connection that a first call sets up. It is not made twice."""
    package = type(change.new).__module__.partition(".")[0]
    return change.fills_a_cache and package not in ("builtins", "numpy", "collections")


def _function_of(task: Task) -> Any:
    fn: Any = task.fn
    fn = getattr(fn, "func", fn)
    fn = getattr(fn, "__func__", fn)
    return fn if type(fn) is types.FunctionType else type(fn).__call__


def _code_of(task: Task) -> Any:
    return getattr(_function_of(task), "__code__", None)


def identity_of(task: Task) -> Any:
    """The same for tasks that are made afresh from one function."""
    fn = task.fn
    if type(fn) is types.MethodType:
        return id(fn.__func__), id(fn.__self__)
    if type(fn) is types.FunctionType:
        return id(fn.__code__), *map(id, fn.__closure__ or ())
    return id(fn)
