"""Copying blocks and nodes, within a graph or into another."""

from __future__ import annotations

from anabranch.engine.ir import order
from anabranch.engine.ir.nodes import Block, Node, Value


def copy_block(source: Block, target: Block, twins: dict[Value, Value]) -> None:
    for value in source.inputs:
        twins[value] = target.add_input(value.type, value.name)
    for node in source:
        copy_node(node, target.output_node, twins)
    for value in source.outputs:
        target.add_output(twins[value])


def copy_node(node: Node, before: Node, twins: dict[Value, Value]) -> Node:
    """Copy `node` to just before another. `twins` maps its inputs, and gains its outputs."""
    twin = Node(before.block, node.target, node.task)
    for name, value in zip(node.operand_names, node.operands, strict=True):
        twin.add_input(name, twins[value])
    twin.attributes.update(node.attributes)
    twin.device, twin.origin, twin.scope = node.device, node.origin, node.scope
    twin.task_views, twin.errstate = node.task_views, node.errstate
    order.link(twin, before)
    for block in node.blocks:
        copy_block(block, twin.add_block(), twins)
    for value in node.outputs:
        twins[value] = twin.add_output(value.type, value.name)
    return twin
