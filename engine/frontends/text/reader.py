"""Building a graph as its text is parsed. Each public method is the action of a rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lark import Token

from anabranch.devices import Device, DeviceError
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.text import nativert
from anabranch.engine.frontends.text.literals import text_of
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import Fault, brief
from anabranch.engine.frontends.text.types import TypeReader
from anabranch.engine.ir import Graph, Node, Task, Value
from anabranch.engine.ir.nodes import by_position
from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.types import ANY, ListType, TensorType, Type
from anabranch.engine.ir.verify import verify

_NOTES = {
    "device": '@device("cuda:0")',
    "errstate": '@errstate(divide="ignore")',
    "scope": '@scope("encoder.0")',
    "source": '@source("model.py", 12)',
    "task": "@task(pure=true), after a call of an &object",
    "views": '@views("0")',
}
_ERROR_MODES = [(k, m) for k in ("divide", "over", "under", "invalid") for m in ("ignore", "warn")]
_WARNING_ACTIONS = ("ignore", "always", "all", "default", "module", "once")
_TASK_OPTIONS = {"device", "pure", "ordered", "mutates", "blocking"}


class _Definition(NamedTuple):
    token: Token
    type: Type
    by_keyword: bool = False


class _Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


def verify_at(graph: Graph, places: dict[Node, Token]) -> None:
    """Verify `graph`, and blame the token that the faulty node came from."""

    def blame(node: Node, problem: str) -> Fault:
        while node not in places:  # A node that only prepares an argument precedes its reader.
            node = node.following
        return Fault(places[node], problem)

    verify(graph, blame)


class GraphReader(TypeReader):
    def __init__(self, graph: Graph, supplied: Supplied, has_header: bool) -> None:
        super().__init__(graph, supplied, has_header)
        self._values: dict[str, Value] = {}
        self._places: dict[Node, Token] = {}
        self._open: list[tuple[Node, tuple[_Definition, ...]]] = []  # Their blocks are being read.

    def start(self, *_: Any) -> None:
        verify_at(self._graph, self._places)

    def header(self, version: Token) -> None:
        """`parse` has checked the version, since a later one need not fit this grammar."""

    def definition(self, token: Token, type_: Type = ANY) -> _Definition:
        return _Definition(token, type_)

    def list_definition(self, token: Token) -> _Definition:
        return _Definition(token, ListType(TensorType()))

    def by_keyword(self, definition: _Definition) -> _Definition:
        return definition._replace(by_keyword=True)

    def _new_name(self, token: Token) -> str:
        name = text_of(token)
        if not name or name in self._values:
            raise Fault(token, f"{brief(token)} is already defined" if name else "an empty name")
        return name

    def use(self, token: Token) -> Value:
        try:
            return self._values[text_of(token)]
        except KeyError:
            raise Fault(token, f"{brief(token)} is not defined before this") from None

    def graph_head(self, *definitions: _Definition) -> None:
        graph = self._graph
        for token, type_, by_keyword in definitions:
            name = self._new_name(token)
            if not self._has_header and name in graph.constants:  # NativeRT's weights are inputs.
                graph.constant_names[id(graph.constants[name])] = name
                self._values[name] = graph.constant(graph.constants[name])
            else:
                self._values[name] = graph.input(name, type_)
                if by_keyword:
                    graph.by_keyword.add(self._values[name])

    def block_head(self, *definitions: _Definition) -> None:
        block = self._open[-1][0].add_block()
        self._graph.insertion_point = block.output_node
        for token, type_, _ in definitions:
            name = self._new_name(token)
            self._values[name] = block.add_input(type_, name)

    def results(self, token: Token, *items: Any) -> None:
        end = self._graph.insertion_point
        self._places[end] = token
        for item in items:
            end.block.add_output(self._graph.value_of(item))

    def block(self, *_: Any) -> None:
        self._graph.insertion_point = self._open[-1][0].block.output_node

    def positional(self, item: Any) -> tuple[None, Any]:
        return None, item

    def keyword(self, token: Token, item: Any) -> tuple[Token, Any]:
        return token, item

    def bare_list(self, token: Token, *numbers: Token) -> tuple[Token, Any]:
        if self._has_header:
            raise Fault(numbers[1], "a list needs brackets and commas")
        return token, list(map(self.number, numbers))

    def arguments(self, *given: tuple[Token | None, Any]) -> _Arguments:
        args, kwargs = [], {}
        previous = None
        for token, item in given:
            if token is None and previous is None:
                args.append(item)
            elif token is None and previous is not None:
                raise Fault(previous, "an argument without a name follows this named one")
            elif token is not None:
                name, previous = text_of(token), token
                if name in kwargs:
                    raise Fault(token, f"the argument {brief(token)} is given twice")
                kwargs[name] = item
        return _Arguments(args, kwargs)

    def note(self, token: Token, arguments: _Arguments) -> tuple[Token, _Arguments]:
        if token not in _NOTES:
            raise Fault(token, f"expected one of {', '.join(_NOTES)}, got {brief(token)}")
        return token, arguments

    def call(
        self,
        outputs: tuple[_Definition, ...],
        token: Token,
        given: _Arguments,
        *notes: tuple[Token, _Arguments],
    ) -> None:
        name = text_of(token)
        target: str | Task = name
        op = REGISTRY.get(name)
        is_supplied = not self._has_header and op is None and name in self._supplied.functions
        if token.type == "REFERENCE" or is_supplied:
            options = next((note.kwargs for kind, note in notes if kind == "task"), {})
            target = self._supplied.task(token, name, options)
            op = target.op
        arguments = named_arguments(token, op, *given)
        if not self._has_header and isinstance(target, str):
            target, arguments = nativert.translate(self._graph, target, arguments, len(outputs))
        point = self._graph.insertion_point
        node = point.block.insert(point, target, arguments, ())
        node.device = node.task.device if node.task else None
        for note in notes:
            _annotate(node, *note)
        self._places[node] = token
        self._open.append((node, outputs))

    def node(self, *_: Any) -> None:
        node, outputs = self._open.pop()
        for output in outputs:
            name = self._new_name(output.token)
            self._values[name] = node.add_output(output.type, name)


def named_arguments(
    token: Token, op: Op | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    if not args:
        return kwargs
    if op is None:
        named = by_position(args)
        if twice := named.keys() & kwargs.keys():
            raise Fault(token, f"the argument {twice.pop()} is given twice")
        return named | kwargs
    try:
        return op.name_arguments(args, kwargs)
    except GraphError as error:
        raise Fault(token, str(error)) from None


def _annotate(node: Node, token: Token, note: _Arguments) -> None:
    match token.value, note.args, bool(note.kwargs):
        case "device", [str(name) | (Device() as name)], False:
            try:
                node.device = Device(name)
            except DeviceError as error:
                raise Fault(token, str(error)) from None
        case "scope", [str(scope)], False:
            node.scope = scope
        case "source", [str(file), int(line)], False:
            node.origin = SourceLine(file, line)
        case "views", names, False if all(type(name) is str for name in names):
            node.task_views = frozenset(names)
        case "errstate", [], True if all(map(_is_error_mode, note.kwargs.items())):
            node.errstate = dict(note.kwargs)
        case "task", [], _ if node.task and note.kwargs.keys() <= _TASK_OPTIONS:
            pass  # The task was made with them.
        case _:
            raise Fault(token, f"expected a note like {_NOTES[token]}")


def _is_error_mode(item: tuple[str, Any]) -> bool:
    kind, mode = item
    if kind != "warnings" or type(mode) is not tuple:
        return item in _ERROR_MODES
    return all(
        type(entry) is tuple
        and list(map(type, entry)) == [str] * 3
        and entry[0] in _WARNING_ACTIONS
        for entry in mode
    )
