"""Copying blocks and nodes, within a graph or into another."""

from __future__ import annotations

from anabranch.engine.ir import order
from anabranch.engine.ir.nodes import Block, Node, Value


def copy_block(source: Block, target: Block, copies: dict[Value, Value]) -> None:
    for value in source.inputs:
        copies[value] = target.add_input(value.type, value.name)
    for node in source:
        copy_node(node, target.output_node, copies)
    for value in source.outputs:
        target.add_output(copies[value])


def copy_node(node: Node, before: Node, copies: dict[Value, Value]) -> Node:
    """Copy `node` to just before another. `copies` maps its inputs, and gains its outputs."""
    duplicate = Node(before.block, node.target, node.task)
    for name, value in zip(node.operand_names, node.operands, strict=True):
        duplicate.add_input(name, copies[value])
    duplicate.attributes.update(node.attributes)
    duplicate.device, duplicate.origin, duplicate.scope = node.device, node.origin, node.scope
    duplicate.task_views, duplicate.errstate = node.task_views, node.errstate
    order.link(duplicate, before)
    for block in node.blocks:
        copy_block(block, duplicate.add_block(), copies)
    for value in node.outputs:
        copies[value] = duplicate.add_output(value.type, value.name)
    return duplicate
