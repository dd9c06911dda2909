"""Checking that a graph is well formed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from anabranch.devices import Device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import nodes
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.nodes import Block, Node, Value, type_of_argument
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.type_rules import conflicts
from anabranch.engine.ir.types import (
    DictType,
    FutureType,
    LazyType,
    ListType,
    MappingType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    type_of,
)

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

_INT = ScalarType(int)


def where(node: Node) -> str:
    """The node, with the layer and the line that it came from."""
    layer = f" in layer {node.scope}" if node.scope else ""
    return f"{node}{layer}, from {node.origin}" if node.origin else f"{node}{layer}"


@collector_paused()
def verify(graph: Graph, blame: Callable[[Node, str], Exception] | None = None) -> None:
    """Check order, scope, use lists, names, arity and types.

    An operator that is not registered passes. `blame` makes the error from a node and its fault.
    """
    _Verifier(blame or _located).run(graph)


def _located(node: Node, problem: str) -> Exception:
    return GraphError(f"{problem}, at {where(node)}")


class _Verifier:
    def __init__(self, blame: Callable[[Node, str], Exception]) -> None:
        self._blame = blame
        self._visible: set[Value] = set()
        self._values: dict[str, Value] = {}
        self._use_count = 0
        self._sound_calls: set[tuple[Any, ...]] = set()  # Targets with their arguments' names.

    def run(self, graph: Graph) -> None:
        self._block(graph.block)
        # Each use was found in its list, so a list has a stale entry just if there are more.
        if self._use_count != sum(len(value.use_set) for value in self._values.values()):
            users = set(nodes.with_ends(graph.block))
            for value in self._values.values():
                for user, position in value.use_set:
                    if user not in users or user.operands[position : position + 1] != [value]:
                        problem = f"the use list of {value!r} has a stale entry"
                        raise self._blame(value.producer, problem)

    def _block(self, block: Block) -> None:
        defined: list[Value] = []
        for node in (block.input_node, *block, block.output_node):
            for nested in node.blocks:
                self._block(nested)
            try:
                self._edges(node)
                if node.task or node.target in REGISTRY:
                    self._call(node)
            except GraphError as error:
                raise self._blame(node, str(error)) from None
            defined += node.outputs
        self._visible.difference_update(defined)

    def _edges(self, node: Node) -> None:
        visible = self._visible
        for position, value in enumerate(node.operands):
            if value not in visible:
                raise GraphError(f"{value!r} {_why_not_visible(value, node)}")
            if (node, position) not in value.use_set:
                raise GraphError(f"the use list of {value!r} lacks a use")
        self._use_count += len(node.operands)
        for value in node.outputs:
            if value.producer is not node or value in visible:
                raise GraphError(f"{value!r} is defined twice")
            if self._values.setdefault(value.name, value) is not value:
                raise GraphError(f"two values are named {value!r}")
            if not isinstance(value.type, Type):
                raise GraphError(f"the type of {value!r}: expected a Type, got {value.type!r}")
            visible.add(value)
        if node.device is not None and type(node.device) is not Device:
            raise GraphError(f"its device: expected a Device or None, got {node.device!r}")
        for name, item in node.attributes.items():
            if type(item) is Value:
                raise GraphError(f"the attribute {name!r} is a value: use set_argument")

    def _call(self, node: Node) -> None:
        call = (node.task or node.target, *node.operand_names, *node.attributes)
        if call not in self._sound_calls:
            arguments = node.arguments
            if len(arguments) != len(call) - 1:
                raise GraphError("two arguments have the same name")
            node.op.arrange(arguments)
            self._sound_calls.add(call)
        if rule := _CONTROL_RULES.get(node.target):
            rule(node, node.op.arrange(node.arguments)[0])
        elif node.blocks:
            _expect_blocks(node)
        elif rule := _TYPE_RULES.get(node.target):
            rule(node, node.op.arrange(node.arguments)[0])


def _why_not_visible(value: Value, reader: Node) -> str:
    producer = value.producer
    if producer.order < 0 or value not in producer.outputs:
        return "is used, but has been removed"
    if any(node.block is producer.block for node in reader._ancestry()):
        return "is used before it is defined"
    return "is used outside its block"


def _expect(what: str, expected: Type, found: Type) -> None:
    if conflicts(expected, found):
        raise GraphError(f"{what}: expected {expected}, got {found}")


def _expect_flow(sources: Iterable[Any], targets: Iterable[Value]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if conflicts(target.type, found := type_of_argument(source)):
            raise GraphError(f"{target!r}: expected {target.type}, got {found} from {source!r}")


def _expect_blocks(node: Node, *expected: tuple[int, int]) -> None:
    found = [(len(block.inputs), len(block.outputs)) for block in node.blocks]
    if found != list(expected):
        raise GraphError(f"expected blocks with (inputs, outputs) of {list(expected)}, got {found}")


def _only_output(node: Node) -> Value:
    if len(node.outputs) != 1:
        raise GraphError(f"expected one output, got {len(node.outputs)}")
    return node.outputs[0]


def _expect_condition(item: Any) -> None:
    found = type_of_argument(item)
    shape = found.shape if isinstance(found, TensorType) else None
    is_many = any(type(size) is int and size != 1 for size in shape or ())
    if is_many or isinstance(found, FutureType | LazyType):
        raise GraphError(f"its condition: expected bool, got {found}")


def _check_if(node: Node, args: list[Any]) -> None:
    _expect_blocks(node, *[(0, len(node.outputs))] * 2)
    _expect_condition(args[0])
    for block in node.blocks:
        _expect_flow(block.outputs, node.outputs)


def _check_loop(node: Node, args: list[Any]) -> None:
    count = len(node.outputs)
    if len(args) != count + 2:
        raise GraphError(f"a loop takes a trip count, a condition and its {count} values")
    _expect_blocks(node, (count + 1, count + 1))
    (trip, *inside), (go_on, *following) = node.blocks[0].inputs, node.blocks[0].outputs
    _expect("its trip count", ScalarType(float), type_of_argument(args[0]))  # It may be infinite.
    _expect(f"the trip number {trip!r}", trip.type, _INT)
    _expect_condition(args[1])
    _expect_condition(go_on)
    for sources in (args[2:], following):
        _expect_flow(sources, inside)
        _expect_flow(sources, node.outputs)


def _check_deferred(node: Node, args: list[Any]) -> None:
    _expect_blocks(node, (0, 1))
    output, kind = _only_output(node), FutureType if node.target == nodes.FORK else LazyType
    _expect(repr(output), output.type, kind(node.blocks[0].outputs[0].type))


def _check_call(node: Node, args: list[Any]) -> None:
    _expect_blocks(node, (len(args), len(node.outputs)))
    _expect_flow(args, node.blocks[0].inputs)
    _expect_flow(node.blocks[0].outputs, node.outputs)


def _expect_result(node: Node, result: Type) -> None:
    """A node with several outputs unpacks its result."""
    outputs = node.outputs
    if len(outputs) == 1:
        if conflicts(outputs[0].type, result):
            _expect(repr(outputs[0]), outputs[0].type, result)
    elif outputs and isinstance(result, SequenceType) and result.kind is not list:
        if len(result.items) != len(outputs):
            raise GraphError(f"expected {len(outputs)} values to unpack, got {result}")
        for output, item in zip(outputs, result.items, strict=True):
            _expect(repr(output), output.type, item)


def _check_constant(node: Node, args: list[Any]) -> None:
    constants, output = node.block.graph.constants, _only_output(node)
    if not isinstance(args[0], str) or args[0] not in constants:
        raise GraphError(f"the graph has no constant named {args[0]!r} in `constants`")
    _expect(f"the constant {args[0]!r}", output.type, type_of(constants[args[0]]))


def _check_passed_on(node: Node, args: list[Any]) -> None:
    _expect_result(node, type_of_argument(args[0]))


def _check_pack(node: Node, args: list[Any]) -> None:
    kind = list if node.target == nodes.LIST_PACK else tuple
    _expect_result(node, SequenceType(kind, tuple(map(type_of_argument, args))))


def _check_dict_pack(node: Node, args: list[Any]) -> None:
    keys = node.attributes.get("keys")
    if "keys" not in node.operand_names and (
        not isinstance(keys, tuple | list) or len(keys) != len(args)
    ):
        raise GraphError(f"its keys: expected a tuple of {len(args)}, got {keys!r}")


def _check_get_item(node: Node, args: list[Any]) -> None:
    container, key = type_of_argument(args[0]), args[1]
    if isinstance(container, ListType) and type(key) is int:
        _expect_result(node, container.item)
    elif isinstance(container, MappingType):
        _expect("its key", container.key, type_of_argument(key))
        _expect_result(node, container.value)
    # A list or a dict may have been changed since it got its type.
    elif isinstance(container, SequenceType) and container.kind is not list and type(key) is int:
        if not -len(container.items) <= key < len(container.items):
            raise GraphError(f"{container} has no item {key}")
        _expect_result(node, container.items[key])
    elif isinstance(container, FutureType | LazyType):
        raise GraphError(f"expected a container, got {container}")


def _check_wait(node: Node, args: list[Any]) -> None:
    awaited = type_of_argument(args[0])
    if isinstance(awaited, FutureType | LazyType):
        _expect_result(node, awaited.item)
    elif isinstance(awaited, TensorType | ScalarType | SequenceType | ListType | DictType):
        raise GraphError(f"expected a future or a lazy value, got {awaited}")


_Rule = Callable[[Node, list[Any]], None]
_CONTROL_RULES: dict[str, _Rule] = {
    nodes.IF: _check_if,
    nodes.LOOP: _check_loop,
    nodes.FORK: _check_deferred,
    nodes.LAZY: _check_deferred,
    nodes.CALL: _check_call,
}
_TYPE_RULES: dict[str, _Rule] = {
    nodes.CONSTANT: _check_constant,
    nodes.LITERAL: _check_passed_on,
    nodes.TRANSFER: _check_passed_on,
    nodes.UNPACK: _check_passed_on,
    nodes.LIST_PACK: _check_pack,
    nodes.TUPLE_PACK: _check_pack,
    nodes.DICT_PACK: _check_dict_pack,
    nodes.GET_ITEM: _check_get_item,
    nodes.WAIT: _check_wait,
}
