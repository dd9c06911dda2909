"""Giving tasks an integer input as it came, while operators get it widened.

A task's Python sees the dtype, and the types of a graph promise nothing about its result. So
it can take a narrow array, and so can the nodes that serve only tasks.
"""

from __future__ import annotations

import dataclasses

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.types import ANY, TensorType, Type, item_types
from anabranch.engine.passes.aliases import Aliases, Path, input_parts
from anabranch.engine.passes.ownership import written_inputs
from anabranch.engine.passes.widening import reads_only_a_shape, works_in_any_width


class AsGiven:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.narrow_readers: set[Node] = set()
        self.parts: dict[Value, Path] = {}  # The inputs that are not widened.
        self.widened: dict[Path, TensorType] = {}  # Those that other nodes need widened as well.
        if not any(node.task for node in graph.block.walk()):
            return
        inputs = {value.name: value.type for value in graph.inputs}
        parts = input_parts(graph)
        types = {path: type_ for path in parts.values() if (type_ := _integers_at(inputs, path))}
        if not types:
            return
        readers = _narrow_readers(graph, parts)
        paths = {path for value, path in parts.items() if not readers.isdisjoint(value.users)}
        written = written_inputs(graph, Aliases(graph)) if paths & types.keys() else {}
        for value, path in parts.items():
            is_written = any(path[:length] in written for length in range(1, len(path) + 1))
            if path in paths and path in types and not is_written:
                self.parts[value] = path
        reached = set(self.parts)
        for node in filter(readers.__contains__, graph.block.walk()):
            if not reached.isdisjoint(node.operands):
                self.narrow_readers.add(node)
                reached.update(() if node.task else node.outputs)
        # In an order that every copy of the graph agrees on.
        for value, path in sorted(self.parts.items(), key=lambda pair: repr(pair[1])):
            if any(map(self._needs_widened, value.users)):
                self.widened[path] = types[path]

    def _needs_widened(self, user: Node) -> bool:
        return user not in self.narrow_readers and not reads_only_a_shape(user)

    def rewrite(self) -> Graph:
        """Add an input for each widened copy, which `Signature.accept` supplies."""
        graph = self._graph
        widened = {
            path: graph.input(graph.unique_name("widened"), type_)
            for path, type_ in self.widened.items()
        }
        for value, path in self.parts.items():
            for user in filter(self._needs_widened, value.users):
                for position, operand in enumerate(user.inputs):
                    if operand is value:
                        user.set_input(position, widened[path])
        results = (value for node in self.narrow_readers if not node.task for value in node.outputs)
        for value in (*self.parts, *results):  # No kernel may count on their dtypes.
            type_ = value.type
            value.type = (
                dataclasses.replace(type_, dtype=None) if isinstance(type_, TensorType) else ANY
            )
        return graph


def _integers_at(inputs: dict[str, Type], path: Path) -> TensorType | None:
    type_ = inputs[path[0]]
    for key in path[1:]:
        fields = {(name,): item for name, item in getattr(type_, "attributes", ())}
        type_ = (fields or item_types(type_)).get(key, ANY)
    if isinstance(type_, TensorType) and type_.dtype is not None and type_.dtype.kind in "iu":
        return type_
    return None


def _narrow_readers(graph: Graph, parts: dict[Value, Path]) -> set[Node]:
    """Tasks, NumPy's work on their results, and the nodes whose results go only to those."""
    found: set[Node] = set()
    order = [node for node in graph.block.walk() if parts.keys().isdisjoint(node.outputs)]
    for node in order:
        if node.task or (
            node.target.startswith(("numpy.", nodes.GET_ITEM, nodes.UNPACK))
            and any(value.producer in found for value in node.operands)
            and all(getattr(value.type, "dtype", None) is None for value in node.outputs)
            and node.outputs
        ):
            found.add(node)
    for node in reversed(order):
        users = [u for value in node.outputs for u in value.users if not reads_only_a_shape(u)]
        if users and found.issuperset(users) and works_in_any_width(node):
            found.add(node)
    return found
