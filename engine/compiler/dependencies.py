"""Which nodes of a block must come before which: by data, by memory and by effect."""

from __future__ import annotations

from collections import defaultdict
from weakref import WeakKeyDictionary

from anabranch.engine.ir import Block, Graph, Node, Value
from anabranch.engine.ir.nodes import (
    CONSTANT,
    FORK,
    LAZY,
    LITERAL,
    LOOP,
    WAIT,
    nodes_within,
    reads_of,
)
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ops.prim import GUARD, RAISE
from anabranch.engine.passes.aliases import Aliases, has_effects


def is_bound_ahead(node: Node) -> bool:
    return node.target in (CONSTANT, LITERAL)


def turnstiles_of(node: Node) -> list[Turnstile]:
    """Those of the ordered tasks that `node` may call, by waiting for a lazy too."""
    found = []
    for inner in nodes_within(node):
        if inner.task and inner.task.turnstile:
            found.append(inner.task.turnstile)
        elif inner.target == WAIT and any(v.producer.target != FORK for v in inner.operands):
            found += _lazy_turnstiles(inner.block.graph)
    return found


_by_graph: WeakKeyDictionary[Graph, list[Turnstile]] = WeakKeyDictionary()


def _lazy_turnstiles(graph: Graph) -> list[Turnstile]:
    # Only a compiler's own copy gets here, and that no longer changes.
    if graph not in _by_graph:
        lazies = (node for node in graph.block.walk() if node.target == LAZY)
        tasks = (inner.task for node in lazies for inner in nodes_within(node) if inner.task)
        _by_graph[graph] = list(dict.fromkeys(t.turnstile for t in tasks if t.turnstile))
    return _by_graph[graph]


def _checks_in(node: Node) -> list[Node]:
    """Those whose failure is the node's own. A fork's or a lazy's belongs to its wait."""
    if node.target in (FORK, LAZY):
        return []
    nested = [check for block in node.blocks for inner in block for check in _checks_in(inner)]
    return [node] if node.op.check else nested


class _MemoryOrder:
    """Reads follow the last write, and a write follows the reads since."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._last_write: dict[Value, Node] = {}
        self._reads_since: dict[Value, list[Node]] = defaultdict(list)

    def add(self, node: Node, writes: frozenset[Value], needs: list[Node]) -> None:
        for storage in self._aliases.reads(node) | writes:
            if storage in self._last_write:
                needs.append(self._last_write[storage])
            if storage in writes:
                needs += self._reads_since.pop(storage, ())
                self._last_write[storage] = node
            else:
                self._reads_since[storage].append(node)


class _EffectOrder:
    """Keeps checks, ordered tasks and random draws in program order, each among its own kind.

    Nothing starts after a raise, or on inputs that a guard refuses. Nothing is written after any
    check has failed. No operator runs on a size that a guard refuses, or its error could come
    first; sizes that come from tasks are exempt, so that tasks still overlap.
    """

    def __init__(self) -> None:
        self._last: dict[str, Node] = {}
        self._unfinished: list[Node] = []  # The effects that a raise must let happen.
        self._input_only: set[Node] = set()  # They look only at the inputs' shapes and numbers.
        self._after_tasks: set[Node] = set()

    def add(self, node: Node, writes: bool, needs: list[Node]) -> None:
        op = node.op
        is_opaque = bool(node.task or node.blocks or op.waits)
        if is_opaque or not self._after_tasks.isdisjoint(needs):
            self._after_tasks.add(node)
        elif self._input_only.issuperset(needs) and (op.structural or _on_numbers(node)):
            self._input_only.add(node)

        leads = self._leads(node) if is_opaque or op.check or op.random else []
        if "raise" in leads:
            needs += self._unfinished
            self._unfinished = []
        elif writes or (is_opaque and has_effects(node)):
            self._unfinished.append(node)
        if last := self._last:
            follows = ["raise", "guard", *leads, "check" * writes, "size" * (node.task is None)]
            needs += [last[kind] for kind in follows if kind in last]
        for kind in leads:
            last[kind] = node

    def _leads(self, node: Node) -> list[str]:
        leads = []
        if checks := _checks_in(node):
            leads.append("guard" if node in self._input_only else "check")
            if node.target != LOOP and any(check.target == RAISE for check in checks):
                leads.append("raise")
            elif node.target == GUARD and node not in self._after_tasks:
                leads.append("size")
        if turnstiles_of(node):
            leads.append("ordered")
        if any(inner.op.random for inner in nodes_within(node)):
            leads.append("random")
        return leads


def find_dependencies(block: Block, aliases: Aliases) -> dict[Node, list[Node]]:
    """Each node that has to run, in program order, with the earlier ones that it waits for."""
    before: dict[Node, list[Node]] = {}
    memory, effects = _MemoryOrder(aliases), _EffectOrder()
    for node in block:
        if is_bound_ahead(node):
            continue
        needs = [value.producer for value in reads_of(node) if value.producer in before]
        writes = aliases.writes(node)
        if aliases.written:
            memory.add(node, writes, needs)
        effects.add(node, bool(writes), needs)
        before[node] = needs if len(needs) < 2 else list(dict.fromkeys(needs))
    return before


def _on_numbers(node: Node) -> bool:
    return not any(value.type.may_hold_arrays() for value in (*node.outputs, *node.operands))
