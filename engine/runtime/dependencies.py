"""Which nodes of a block must come before which: by data, by memory and by effect."""

from __future__ import annotations

from collections import defaultdict

from anabranch.engine.ir import Block, Node, Value
from anabranch.engine.ir.nodes import CONSTANT, LITERAL, reads_of
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.passes.aliases import Aliases


def is_bound_ahead(node: Node) -> bool:
    return node.target in (CONSTANT, LITERAL)


def nodes_within(node: Node) -> list[Node]:
    return [node, *(inner for block in node.blocks for inner in block.walk())]


def turnstiles_of(node: Node) -> list[Turnstile]:
    return [n.task.turnstile for n in nodes_within(node) if n.task and n.task.turnstile]


def find_dependencies(block: Block, aliases: Aliases) -> dict[Node, list[Node]]:
    """Each node that has to run, in program order, with the earlier ones that it waits for."""
    before: dict[Node, list[Node]] = {}
    last_write: dict[Value, Node] = {}
    reads_since: dict[Value, list[Node]] = defaultdict(list)
    last_of_kind: dict[str, Node] = {}
    input_only: set[Node] = set()  # Nodes that look at nothing but the inputs' shapes and numbers.

    for node in block:
        if is_bound_ahead(node):
            continue
        needs = [value.producer for value in reads_of(node) if value.producer in before]
        op = node.op
        is_input_only = (op.structural or _on_numbers(node)) and input_only.issuperset(needs)
        if is_input_only:
            input_only.add(node)

        writes = aliases.writes(node)
        for storage in aliases.reads(node) | writes:
            if storage in last_write:
                needs.append(last_write[storage])
            if storage in writes:
                needs += reads_since.pop(storage, ())
                last_write[storage] = node
            else:
                reads_since[storage].append(node)

        # Nothing starts on inputs that a guard refuses, and nothing is written after any check
        # has failed.
        follows, leads = ["guard"], []
        if op.check:
            leads.append("guard" if is_input_only else "check")
        if writes:
            follows.append("check")
        if (node.task or node.blocks) and turnstiles_of(node):
            leads.append("ordered")
        if op.random or (node.blocks and any(inner.op.random for inner in nodes_within(node))):
            leads.append("random")
        if last_of_kind:
            needs += [last_of_kind[kind] for kind in (*follows, *leads) if kind in last_of_kind]
        for kind in leads:
            last_of_kind[kind] = node
        before[node] = needs if len(needs) < 2 else list(dict.fromkeys(needs))
    return before


def _on_numbers(node: Node) -> bool:
    if node.task or node.blocks:
        return False
    return not any(value.type.may_hold_arrays() for value in (*node.outputs, *node._inputs))
