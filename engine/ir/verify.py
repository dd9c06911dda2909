"""Checking that a graph is well formed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anabranch.engine.ir import nodes
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.nodes import Block, Node, Value
from anabranch.engine.ir.operators import REGISTRY

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph


def where(node: Node) -> str:
    """The node, with the layer and the line that it came from."""
    layer = f" in layer {node.scope}" if node.scope else ""
    return f"{node}{layer}, from {node.origin}" if node.origin else f"{node}{layer}"


def verify(graph: Graph) -> None:
    """Check order, scope, use lists and arity. An operator that is not registered passes."""
    _verify_block(graph.block, set())


def _verify_block(block: Block, visible: set[Value]) -> None:
    defined = list(block.inputs)
    visible.update(defined)
    for node in (*block, block._last):
        try:
            _verify_node(node, visible)
        except GraphError as error:
            raise GraphError(f"{error}, at {where(node)}") from None
        for nested in node.blocks:
            _verify_block(nested, visible)
        defined += node.outputs
        visible.update(node.outputs)
    visible.difference_update(defined)


def _verify_node(node: Node, visible: set[Value]) -> None:
    for position, value in enumerate(node._inputs):
        if value not in visible:
            raise GraphError(f"{value!r} is used before it is defined, or outside its block")
        if (node, position) not in value._uses:
            raise GraphError(f"the use list of {value!r} lacks a use")
    for value in node.outputs:
        if any(user._inputs[position : position + 1] != [value] for user, position in value._uses):
            raise GraphError(f"the use list of {value!r} has a stale entry")
    arguments = node.arguments
    if len(arguments) != len(node._inputs) + len(node.attributes):
        raise GraphError("two arguments have the same name")
    if node.task or node.target in REGISTRY:
        args, _ = node.op.arrange(arguments)
        if node.target == nodes.CONSTANT and args[0] not in node.block.graph.constants:
            raise GraphError(f"the graph has no constant named {args[0]!r}")
        _verify_blocks_of(node, len(args))


def _verify_blocks_of(node: Node, argument_count: int) -> None:
    results = len(node.outputs)
    expected: list[tuple[int, int]] = []
    if node.target == nodes.IF:
        expected = [(0, results), (0, results)]
    elif node.target == nodes.LOOP:
        if argument_count != results + 2:
            raise GraphError(f"a loop takes a trip count, a condition and its {results} values")
        expected = [(results + 1, results + 1)]
    found = [(len(block.inputs), len(block.outputs)) for block in node.blocks]
    if found != expected:
        raise GraphError(f"expected blocks with (inputs, outputs) of {expected}, got {found}")
