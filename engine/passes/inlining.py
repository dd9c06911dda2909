"""Replacing a node by the nodes of its block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.engine.ir import Block, Graph, Node
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.nodes import CALL


@collector_paused()
def inline_calls(graph: Graph) -> Graph:
    """Put the body of each `prim.Call` in its place, so that the other passes see through it."""
    for node in [node for node in graph.block.walk() if node.target == CALL]:
        splice(node, node.blocks[0], node.op.arrange(node.arguments)[0])
    return graph


def splice(node: Node, block: Block, arguments: Sequence[Any] = ()) -> None:
    """Replace `node` by one of its blocks, whose parameters get `arguments`."""
    graph = block.graph
    with graph.inserting_before(node):
        for parameter, argument in zip(block.inputs, arguments, strict=True):
            parameter.replace_all_uses_with(graph.value_of(argument))
    for inner in list(block):
        inner.move_before(node)
    for output, result in zip(node.outputs, block.outputs, strict=True):
        output.replace_all_uses_with(result)
    node.erase()
