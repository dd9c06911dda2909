"""A plain function or a task, as a program that a batcher can run."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anabranch.engine.compiler import task_paths
from anabranch.engine.compiler.signature import Signature
from anabranch.engine.errors import GraphError, InputError
from anabranch.engine.ir import Graph
from anabranch.engine.ir.task import Task, bound
from anabranch.engine.ir.types import ANY
from anabranch.engine.passes.ownership import Path
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import Runnable
from anabranch.engine.serving.batch_inputs import Joiner, Rows

if TYPE_CHECKING:
    from anabranch.engine.engine import Engine

_POSITIONAL = "*"  # Among a call's arguments by name: how many of the first came by position.


def as_program(
    fn: Callable[..., Any], engine: Engine, pad: Mapping[str, Any], pads_left: bool
) -> tuple[Runnable, Interface, Joiner]:
    """Its one input is a dict of a call's arguments, so that they may be any."""
    task = found if isinstance(found := bound(fn), Task) else Task(fn)
    if task.turnstile or task.op.writes:
        problem = "is ordered, and so has state" if task.turnstile else "writes an argument"
        raise GraphError(f"cannot batch the task {task.name!r}: it {problem}")
    function = task.fn

    def call(arguments: Mapping[str, Any]) -> Any:
        args, kwargs = _unbound(arguments)
        return task_paths.call(function, *args, **kwargs)

    async def call_and_await(arguments: Mapping[str, Any]) -> Any:
        return await call(arguments)

    caller = call_and_await if inspect.iscoroutinefunction(function) else call
    caller.__name__ = task.name
    graph = Graph()
    graph.output(
        graph.call(Task(caller, task.device, blocking=task.blocking), graph.input("arguments"))
    )
    program, signature = engine.compile(graph), _CallSignature(graph, task)
    interface = replace(program.interface(), signature=signature)
    inputs = dict.fromkeys(signature.names(list(pad)), ANY)
    return program, interface, _CallJoiner(replace(interface, inputs=inputs), pad, pads_left)


def _unbound(arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    *items, (_, count) = arguments.items()
    return [value for _, value in items[:count]], dict(items[count:])


class _CallSignature(Signature):
    """The function is called as the request was made: a wrapper may tell positions from names."""

    def __init__(self, graph: Graph, task: Task) -> None:
        super().__init__(graph, {})
        self._name = task.name
        fn = task.fn
        if hasattr(fn, "named_modules"):  # A PyTorch module's `__call__` takes anything.
            fn = getattr(fn, "forward", fn)
        try:
            self._signature = inspect.signature(fn)
        except ValueError:  # Some built-ins have none.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters.values()
        self._by_position = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._check = functools.lru_cache(maxsize=64)(functools.partial(_check, self._signature))

    def names(self, wanted: list[str]) -> list[str]:
        """Those of its parameters, and those of `wanted` that `*args` or `**kwargs` may have."""
        kinds = {p.name: p.kind for p in self._signature.parameters.values()}
        rest = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        named = [name for name, kind in kinds.items() if kind not in rest]
        return named if rest.isdisjoint(kinds.values()) else [*named, *wanted, _POSITIONAL]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            self._check(len(args), *kwargs)
        except TypeError as error:
            raise InputError(f"{error}; expected {self._name}{self._signature}") from None
        unnamed = map(str, itertools.count(len(self._by_position)))
        arguments = dict(zip(itertools.chain(self._by_position, unnamed), args, strict=False))
        if twice := arguments.keys() & kwargs.keys():
            raise InputError(f"a batcher cannot take {twice.pop()!r} by position and by name too")
        return [{**arguments, **kwargs, _POSITIONAL: len(args)}]

    def unbind(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return _unbound(values[0])


def _check(signature: inspect.Signature, count: int, *names: str) -> None:
    signature.bind(*range(count), **dict.fromkeys(names))


class _CallJoiner(Joiner):
    def inputs_of(self, rows: Rows) -> list[Any]:
        return [rows.values]

    def _named(self, inputs: Sequence[Any], any_rows: bool) -> dict[str, Any]:
        return dict(inputs[0])

    def _with_rows(self, arrays: Mapping[Path, Any]) -> dict[Path, Any]:
        """The first array has the rows. One of another length, such as a table, is shared."""
        rows = next((array.shape[0] for array in arrays.values()), None)
        return {path: array for path, array in arrays.items() if array.shape[0] == rows}
