"""Matching a call's arguments to a graph's inputs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from anabranch.devices import Device
from anabranch.engine.compiler.input_checks import InputChecker
from anabranch.engine.errors import InputError
from anabranch.engine.ir import Graph
from anabranch.engine.ir.keywords import lookalikes, possible_swap, used_orders, wrong_order
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import LiteralType, OptionalType, examples_in
from anabranch.engine.passes.as_given import AsGiven
from anabranch.engine.passes.ownership import Path
from anabranch.engine.passes.widening import Widening


class Accepted(NamedTuple):
    values: list[Any]
    sizes: dict[Symbol, int]
    scale: float  # How large the inputs are beside the examples, where sizes vary.
    widened: Sequence[Any]  # For the inputs that `AsGiven.rewrite` adds.

    def with_widened(self) -> list[Any]:
        return [*self.values, *self.widened] if self.widened else self.values


@dataclass(frozen=True, slots=True)
class _WrittenParts:
    """No list, since objects for each of a thousand arrays would set off the collector."""

    inputs: Mapping[str, Any]
    paths: Iterable[Path]

    def __iter__(self) -> Iterator[tuple[Any, Path]]:
        return ((self.inputs[path[0]], path[1:]) for path in self.paths)


class Signature:
    def __init__(self, graph: Graph, written: Mapping[Path, Device]) -> None:
        self.types = {value.name: value.type for value in graph.inputs}
        self._lookalikes = lookalikes(graph)
        self._orders = used_orders(graph)
        self.written = written
        self.writes = bool(written)
        as_given = AsGiven(graph)
        self._widening = Widening(graph, as_given.narrow_readers, as_given.parts)
        self._as_given = {path: path in as_given.widened for path in as_given.parts.values()}
        self.widened = list(as_given.widened)
        tensors = [t for value in graph.inputs for t in examples_in(value.type) or ()]
        self.is_dynamic = any(not type_.is_static for type_, _ in tensors)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments in the order of the inputs."""
        types = self.types
        if self._lookalikes and (problem := possible_swap(self._lookalikes, len(args), kwargs)):
            self._refuse(problem)
        if len(args) == len(types) and not kwargs:
            return list(args)
        if len(args) > len(types):
            self._refuse(f"got {len(args)} inputs")
        given = dict(zip(types, args, strict=False))
        for name in kwargs:
            if name not in types:
                self._refuse(f"got the unexpected input {name!r}")
            if name in given:
                self._refuse(f"got the input {name!r} twice")
        given |= kwargs
        if self._orders and (problem := wrong_order(self._orders, list(given))):
            self._refuse(problem)
        for name, type_ in types.items():
            if name not in given:
                if not isinstance(type_, LiteralType | OptionalType):
                    self._refuse(f"the input {name!r} is missing")
                given[name] = type_.value if isinstance(type_, LiteralType) else None
        return [given[name] for name in types]

    def unbind(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Arguments that `bind` turns into `values`."""
        count = min(self._lookalikes, default=len(values))
        return values[:count], dict(zip(list(self.types)[count:], values[count:], strict=True))

    def written_among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments that the graph writes, of a call that has not been checked."""
        named = {**dict(zip(self.types, args, strict=False)), **kwargs}
        return [named[path[0]] for path in self.written if path[0] in named]

    def written_in(self, values: Sequence[Any]) -> Iterable[tuple[Any, Path]]:
        """Each bound argument that the graph writes, with the path to the written part."""
        if not self.written:
            return ()
        return _WrittenParts(dict(zip(self.types, values, strict=True)), self.written)

    def _refuse(self, problem: str) -> NoReturn:
        expected = ", ".join(f"{name}: {type_}" for name, type_ in self.types.items())
        raise InputError(f"{problem}; expected ({expected})")

    def accept(self, values: Sequence[Any], unbounded: Container[Symbol] = ()) -> Accepted:
        """Check bound arguments, and convert those that are only read and differ harmlessly.

        The `unbounded` sizes may exceed their upper bounds.
        """
        check = InputChecker(self.written, self._widening, self._as_given, unbounded)
        types = self.types.items()
        accepted = [check.value(v, t, (name,)) for v, (name, t) in zip(values, types, strict=True)]
        check.derived_sizes()
        if check.widened:
            check.harmless_widening()
        if self.written:
            check.no_overlap(dict(zip(self.types, accepted, strict=True)))
        widened = [check.widened_copies[path] for path in self.widened] if self.widened else ()
        return Accepted(accepted, check.sizes, check.scale, widened)
