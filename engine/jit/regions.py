"""Finding regions: straight runs of operations that may turn out to be array work.

A region has no branch and calls no foreign code. Only its last step may change an array that was
there before. So a fast path can give up at any earlier point, and the function's own code runs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.engine.jit.callees import Call
from anabranch.engine.jit.instructions import (
    BUILDERS,
    IN_PLACE,
    OPERATORS,
    Kind,
    Operation,
    make_list,
    store_item,
)
from anabranch.engine.jit.liveness import Liveness

_MOST_OPERATIONS = 1000  # After so many, a region ends with its statement.


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A value in a region. With no function it is an input, or the constant `detail`.

    For `getattr`, `detail` is the name, and for `operator.call` the names of the keywords.
    """

    function: Callable[..., Any] | None
    args: tuple[Step, ...] = ()
    detail: Any = None
    index: int = -1  # Of its operation.
    line: int = 0
    is_constant: bool = False


# From the step of a call to the steps of the function's body, and its result.
Expansion = Callable[[Step], tuple[list[Step], Step]]


@dataclass(slots=True, eq=False)
class Region:
    """It stands for the operations from `start` up to `end`."""

    start: int
    end: int
    taken: list[Step] = field(default_factory=list)  # From the stack, the top one last.
    loaded: dict[Step, Any] = field(default_factory=dict)  # Each with its instruction.
    steps: list[Step] = field(default_factory=list)
    left: list[Step] = field(default_factory=list)  # On the stack.
    assigned: dict[str, Step] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # Assigned, and never read again.
    without_store: Region | None = None  # The same but for its last step, if that may write.

    @property
    def inputs(self) -> list[Step]:
        return [*self.taken, *self.loaded]

    @property
    def outputs(self) -> list[Step]:
        return [*self.assigned.values(), *reversed(self.left)]

    @property
    def computes(self) -> bool:
        return any(s.function in OPERATORS or s.function is operator.call for s in self.steps)


def may_write(step: Step) -> bool:
    """Whether it may change an array that the region has not made."""
    if step.function is operator.call:
        return "out" in step.detail
    if step.function in IN_PLACE:
        maker = step.args[0].function
        return maker not in OPERATORS and maker is not operator.call
    return step.function is store_item


class Parser:
    """Follows operations with a stack of steps. None stands for a call's NULL."""

    def __init__(self, start: int, expansions: Mapping[int, Expansion]) -> None:
        self.region = Region(start, start)
        self.loads: dict[Step, tuple[str, str]] = {}  # The scope and name of each loaded input.
        self.rebound = 0  # Such variables' old arrays are held until the region ends.
        self._expansions = expansions
        self.stack: list[Any] = []
        self.statement = start  # Where the stack was last empty.
        self._variables: dict[Any, Step] = {}

    def can_take(self, operation: Operation) -> bool:
        """What is lower on the stack may be a NULL, unless something computes with it."""
        if operation.kind is Kind.STORE:
            return bool(self.stack)
        if operation.kind in (Kind.COPY, Kind.SWAP):
            return bool(operation.arg <= len(self.stack))
        return operation.kind not in (Kind.MARK, Kind.OTHER)

    def take(self, operation: Operation) -> None:
        stack, arg = self.stack, operation.arg
        if not stack:
            self.statement = self.region.end
        match operation.kind:
            case Kind.LOAD:
                if arg not in self._variables:
                    self._variables[arg] = Step(None)
                    self.region.loaded[self._variables[arg]] = operation.last
                    self.loads[self._variables[arg]] = arg
                stack.append(self._variables[arg])
            case Kind.CONSTANT:
                stack.append(Step(None, detail=arg, is_constant=True))
            case Kind.STORE:
                self.rebound += (
                    self._variables.get(arg) in self.loads and stack[-1].function is not None
                )
                self._variables[arg] = self.region.assigned[arg[1]] = stack.pop()
            case Kind.NULL:
                stack.append(None)
            case Kind.COPY:
                stack.append(stack[-arg])
            case Kind.SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case Kind.ATTRIBUTE | Kind.METHOD:
                self._add(operation, getattr, self._pop(1), arg)
                stack += [None] * (operation.kind is Kind.METHOD)
            case Kind.APPLY:
                self._add(operation, arg[0], self._pop(arg[1]))
            case Kind.CALL:
                self._add(operation, operator.call, filter(None, self._pop(arg[0] + 2)), arg[1])
        self.region.end += 1

    def _pop(self, count: int) -> list[Step]:
        while len(self.stack) < count:
            self.stack.insert(0, Step(None))
            self.region.taken.insert(0, self.stack[0])
        popped, self.stack[-count:] = self.stack[-count:], []
        return popped

    def _add(self, operation: Operation, function: Any, args: Any, detail: Any = None) -> None:
        args = tuple(args)
        if function in BUILDERS - {make_list} and all(arg.is_constant for arg in args):
            constant = function(*(arg.detail for arg in args))
            self.stack.append(Step(None, detail=constant, is_constant=True))
            return
        step = Step(function, args, detail, self.region.end, operation.last.lineno or 0)
        expand = self._expansions.get(step.index)
        steps, result = expand(step) if expand else ([step], step)
        self.region.steps += steps
        self.stack += [result] * (function is not store_item)


class RegionFinder:
    """`barriers` has the operations that are known not to suit a region."""

    def __init__(
        self,
        operations: Sequence[Operation],
        calls: Sequence[Call],
        expansions: Mapping[int, Expansion],
        liveness: Liveness | None,
        barriers: Collection[int],
    ) -> None:
        self._operations, self._expansions, self._liveness = operations, expansions, liveness
        self.barriers = {*barriers, *filter(self._is_barrier, range(len(operations)))}
        self.barriers -= {*expansions, *(c.index for c in calls if c.may_join)} - {*barriers}
        nulls = {i for i, op in enumerate(operations) if op.kind in (Kind.NULL, Kind.METHOD)}
        stores: set[int] = set()
        for call in calls:  # A region holds the whole of a call, or only parts of its arguments.
            span = range(min(call.null, call.callee), call.index + 1)
            if not (self.barriers.isdisjoint(span) and stores.isdisjoint(span)):
                self.barriers |= {call.callee, call.index}
                continue
            nulls.discard(call.null)
            if "out" in operations[call.index].arg[1]:
                stores.add(call.index)
        self.barriers |= nulls  # Those of the calls that no region holds.

    def _is_barrier(self, index: int) -> bool:
        operation = self._operations[index]
        if operation.kind is Kind.STORE:  # A later error must find it assigned.
            return bool(
                self._liveness and self._liveness.is_seen_by_handler(operation.arg[1], index)
            )
        return operation.kind in (Kind.CALL, Kind.MARK, Kind.OTHER)

    def __iter__(self) -> Iterator[Region]:
        start = 0
        while start < len(self._operations):
            end = self._end_from(start)
            if region := self._region(start, end):
                last = region.steps[-1]
                if may_write(last) and last.function is not operator.call:
                    region.without_store = self._region(start, last.index)
                yield region
            start = max(end, start + 1)

    def _end_from(self, start: int) -> int:
        parser = Parser(start, self._expansions)
        region = parser.region
        for index in range(start, len(self._operations)):
            operation = self._operations[index]
            is_full = not parser.stack and (index - start > _MOST_OPERATIONS or parser.rebound > 1)
            if index in self.barriers or is_full or not parser.can_take(operation):
                break
            parser.take(operation)
            if region.steps and may_write(last := region.steps[-1]):
                earlier = {step for step in region.steps if step.index < parser.statement}
                # Work that the store does not need would keep it from joining a fused loop.
                if earlier and earlier.isdisjoint(ancestors_of(last)):
                    return parser.statement
                break
        return region.end

    def _region(self, start: int, end: int) -> Region | None:
        while end > start and self._operations[end - 1].kind in (Kind.LOAD, Kind.CONSTANT):
            end -= 1
        parser = Parser(start, self._expansions)
        for operation in self._operations[start:end]:
            parser.take(operation)
        region = parser.region
        region.left = parser.stack
        assert self._liveness is not None
        region.unread = [n for n in region.assigned if not self._liveness.is_live(n, end)]
        for name in region.unread:
            del region.assigned[name]
        return region if region.steps and None not in region.left else None


def ancestors_of(step: Step) -> set[Step]:
    found, waiting = set[Step](), [step]
    while waiting:
        new = {*waiting.pop().args} - found
        found |= new
        waiting += new
    return found
