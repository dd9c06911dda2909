"""Comparing graphs field by field, without the printer that is under test."""

import dataclasses
import struct

import numpy as np

import anabranch as ab


def exactly(item):
    """Equal only for what cannot be told apart: 1, 1.0 and True differ, as 0.0 and -0.0 do."""
    kind = type(item)
    if kind is float:
        return kind, "nan" if item != item else struct.pack("d", item), np.signbit(item)
    if kind is complex:
        return kind, exactly(item.real), exactly(item.imag)
    if isinstance(item, np.inexact) or (isinstance(item, np.generic) and item != item):
        return kind, repr(item)
    if isinstance(item, np.dtype):
        return kind, item.str, item.name
    if isinstance(item, list | tuple):
        return kind, [exactly(part) for part in item]
    if isinstance(item, dict):
        return kind, exactly(list(item.items()))
    if kind is slice:
        return kind, exactly((item.start, item.stop, item.step))
    if dataclasses.is_dataclass(kind):
        return kind, [exactly(getattr(item, field.name)) for field in dataclasses.fields(item)]
    return kind, id(item) if kind is np.ndarray else item


def outline(block):
    def defined(values):
        return [(value.name, exactly(value.type)) for value in values]

    nodes = [
        (
            (node.target, node.task, node.device, node.scope, node.origin, node.task_views),
            list(zip(node.operand_names, [value.name for value in node.inputs], strict=True)),
            exactly(node.attributes),
            defined(node.outputs),
            [outline(nested) for nested in node.blocks],
        )
        for node in block
    ]
    return defined(block.inputs), nodes, [value.name for value in block.outputs]


def round_trip(graph):
    """The graph that `graph`'s text gives, once it is seen to be the same."""
    twin = ab.parse(str(graph), graph.constants, graph.functions)
    assert outline(twin.block) == outline(graph.block)
    assert exactly(twin.constants) == exactly(graph.constants)
    assert str(twin) == str(graph)
    return twin
