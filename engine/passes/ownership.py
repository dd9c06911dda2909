"""Who owns which memory: the caller's inputs, the graph's constants, and the outputs."""

from __future__ import annotations

from anabranch.devices import CPU, Device
from anabranch.engine.ir import Graph, Value, nodes
from anabranch.engine.ops.prim import COPY, READY
from anabranch.engine.passes.aliases import Aliases, input_parts, may_change
from anabranch.engine.passes.aliases import Path as Path


def copy_constant_outputs(graph: Graph) -> Graph:
    """Copy each output that may be a view of a constant, since the caller may write to it."""
    constants = [node.output for node in graph.block.walk() if node.target == nodes.CONSTANT]
    if not constants:
        return graph
    aliases = Aliases(graph)
    shared = aliases.views_of(constants)
    # A copy cannot look inside a future, so what one is given is copied instead.
    makers = dict.fromkeys(value.producer for value in aliases.returned_unwaited)
    pending = [graph.block.output_node, *(node for node in makers if node.target == READY)]
    pending += [
        node.blocks[0].output_node for node in makers if node.target in (nodes.FORK, nodes.LAZY)
    ]
    while pending:
        reader = pending.pop()
        for position, value in enumerate(reader.inputs):
            if value not in shared or not may_change(value):
                continue
            if value.producer.target in nodes.PACKS and len(value.use_set) == 1:
                pending.append(value.producer)
            else:
                copy = reader.block.insert(reader, COPY, {"value": value}, [value.type])
                copy.device = value.producer.device
                reader.set_input(position, copy.output)
    return graph


def written_inputs(graph: Graph, aliases: Aliases) -> dict[Path, Device]:
    """The inputs, or parts of inputs, that the graph writes, and the device that writes each."""
    if not aliases.written:
        return {}
    aliases = Aliases(graph, parts_apart=True)
    written = aliases.surely_written()
    homes: dict[Value, Device] = {}
    for node in graph.block.walk():
        for value in node.written():
            for storage in aliases.storages(value):
                homes.setdefault(storage, node.device or CPU)
    return {
        path: homes[storage]
        for value, path in input_parts(graph).items()
        if value in written
        for storage in aliases.storages(value)
    }


def returns_written_inputs(graph: Graph) -> bool:
    """Whether an output may share memory with an input that the graph writes."""
    aliases = Aliases(graph)
    returned = aliases.sources_of(graph.outputs)
    return any(value in returned and value in aliases.written for value in graph.inputs)


def written_constants(graph: Graph, aliases: Aliases) -> set[str]:
    """The names of the constants that are state: the graph changes them from run to run."""
    producers = (value.producer for value in aliases.surely_written())
    return {node.attributes["name"] for node in producers if node.target == nodes.CONSTANT}
