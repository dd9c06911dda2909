"""Calls of the user's small functions as steps of the caller's region, so that fusion crosses them.

Such a function is one region that stores nothing, and then returns. Only its code is fixed: its
globals, cells and defaults are looked up in each run, on the function that is called then.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from anabranch.engine.frontends.tracing.rewriting import can_rewrite
from anabranch.engine.jit.callees import Call, find_calls
from anabranch.engine.jit.instructions import Kind, Listing
from anabranch.engine.jit.regions import Expansion, Parser, RegionFinder, Step, may_write

_DEEPEST = 3
_MOST_BYTES = 4000  # Of bytecode.
_LEFT_OUT = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def function_of(callee: Any, expected: tuple[Any, bool]) -> Any:
    """None unless it has the code that was inlined, and is bound or not as that was."""
    code, is_bound = expected
    function = callee.__func__ if is_bound and type(callee) is MethodType else callee
    is_same = type(function) is FunctionType and function.__code__ is code
    return function if is_same and is_bound == (function is not callee) else None


def _receiver(method: MethodType, function: Any, _: None) -> Any:
    return method.__self__


def _global(function: Any, name: str) -> Any:
    names = function.__globals__
    return names[name] if name in names else function.__builtins__[name]


def _cell(function: Any, position: int) -> Any:
    return function.__closure__[position].cell_contents


def _default(function: Any, key: int | str) -> Any:
    return (function.__kwdefaults__ if type(key) is str else function.__defaults__)[key]


LOOKUPS = frozenset([function_of, _receiver, _global, _cell, _default])


def expansions(listing: Listing, calls: Sequence[Call], depth: int = 0) -> dict[int, Expansion]:
    """For those of the calls that can be inlined, by the index of their operation."""
    found: dict[int, Expansion] = {}
    for call in calls if depth < _DEEPEST else ():
        operation = listing.operations[call.index]
        if call.function is not None and operation.kind is Kind.CALL:
            body = _Body.of(call.function, depth)
            if body and body.binds(*operation.arg):
                found[call.index] = body.expand
    return found


@dataclasses.dataclass(slots=True)
class _Body:
    code: Any
    is_bound: bool
    parser: Parser

    @staticmethod
    def of(callee: Any, depth: int) -> _Body | None:
        is_bound = type(callee) is MethodType
        function = callee.__func__ if is_bound else callee
        code = function.__code__
        is_simple = not (code.co_flags & _LEFT_OUT or code.co_exceptiontable or code.co_cellvars)
        if not (is_simple and len(code.co_code) <= _MOST_BYTES and can_rewrite(code)):
            return None
        listing = Listing(code)
        operations = listing.operations
        start = [operation.name for operation in operations].index("RESUME") + 1
        if any(op.ends_block for op in operations[:-1]):
            return None
        calls = list(find_calls(operations, function, callee.__self__ if is_bound else None))
        inner = expansions(listing, calls, depth + 1)
        barriers = RegionFinder(operations, calls, inner, None, ()).barriers
        parser = Parser(start, inner)
        for index, operation in enumerate(operations[start:-1], start):
            if index in barriers or not parser.can_take(operation):
                return None
            parser.take(operation)
        region = parser.region
        if operations[-1].name != "RETURN_VALUE" or any(map(may_write, region.steps)):
            return None
        return _Body(code, is_bound, parser) if region.computes else None

    def _parameters(self) -> tuple[str, ...]:
        code = self.code
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]  # type: ignore[no-any-return]

    def binds(self, count: int, keywords: tuple[str, ...]) -> bool:
        """Whether such a call is sound, given defaults for the rest."""
        code, names = self.code, self._parameters()
        positional = count - len(keywords) + self.is_bound
        by_keyword = names[max(positional, code.co_posonlyargcount) :]
        read = {name for scope, name in self.parser.loads.values() if scope == "local"}
        return positional <= code.co_argcount and {*keywords} <= {*by_keyword} and read <= {*names}

    def expand(self, call: Step) -> tuple[list[Step], Step]:
        steps: list[Step] = []

        def add(function: Any, args: Sequence[Step], detail: Any) -> Step:
            steps.append(Step(function, tuple(args), detail, call.index, call.line))
            return steps[-1]

        (callee, *args), code = call.args, self.code
        function = add(function_of, [callee], (code, self.is_bound))
        args = [add(_receiver, [callee, function], None), *args] if self.is_bound else args
        names, first = self._parameters(), len(args) - len(call.detail)
        given = dict(zip([*names[:first], *call.detail], args, strict=True))
        for position, name in enumerate(names):
            if name not in given:
                key = position - code.co_argcount if position < code.co_argcount else name
                given[name] = add(_default, [function], key)
        values: dict[Step, Step] = {}
        for step, (scope, name) in self.parser.loads.items():
            if scope == "local":
                values[step] = given[name]
            elif scope == "global":
                values[step] = add(_global, [function], name)
            else:
                values[step] = add(_cell, [function], code.co_freevars.index(name))
        for step in self.parser.region.steps:
            values[step] = add(step.function, [values.get(a, a) for a in step.args], step.detail)
        (result,) = self.parser.stack
        return steps, values.get(result, result)
