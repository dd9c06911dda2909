"""A graph as flat rows of plain data, for `pickle` and `copy`.

Left to themselves, those would follow the links between nodes, and recurse once for each.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.engine.ir import order
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.nodes import Block, Node, Value, with_ends
from anabranch.engine.ir.task import for_pickle

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph


@collector_paused()
def flatten(graph: Graph) -> dict[str, Any]:
    """Blocks and values go by number, so a graph that is being edited need not be well formed."""
    everything = list(with_ends(graph.block))
    blocks = {graph.block: 0}
    for node in everything:
        blocks.update({block: len(blocks) + i for i, block in enumerate(node.blocks)})
    values = {v: i for i, v in enumerate(v for node in everything for v in node.outputs)}
    tasks = {node.task: for_pickle(node.task) for node in everything if node.task}
    rows = [
        (
            blocks[node.block],
            node.target,
            node.task and tasks[node.task],
            node.attributes,
            (node.device, node.origin, node.scope, node.task_views, node.errstate),
            len(node.blocks),
            [(value.name, value.type) for value in node.outputs],
            [(name, values[v]) for name, v in zip(node.operand_names, node.operands, strict=True)],
        )
        for node in everything
    ]
    by_keyword = [values[value] for value in graph.inputs if value in graph.by_keyword]
    arrays = {name: x for name, x in graph.constants.items() if type(x) is np.ndarray}
    strided = {id(x): _Strided(x) for x in arrays.values() if not x.flags.forc}
    return {
        "rows": rows,
        "constants": {name: strided.get(id(x), x) for name, x in graph.constants.items()},
        "read_only": [name for name, x in arrays.items() if not x.flags.writeable],
        "by_keyword": by_keyword,
    }


class _Strided:
    """Unpickles as the array, with its axes in the same order in memory and its repeats still
    shared. NumPy would write those out, and `as_strided` would then read other elements."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        x = self._array
        distinct = x[tuple(slice(None if stride else 1) for stride in x.strides)]
        axes = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        return _laid_out, (np.ascontiguousarray(distinct.transpose(axes)), axes, x.shape)


def _laid_out(stored: np.ndarray[Any, Any], axes: list[int], shape: tuple[int, ...]) -> Any:
    array = stored.transpose(np.argsort(axes))
    return array if array.shape == shape else np.broadcast_to(array, shape)


@collector_paused()
def restore(graph: Graph, state: dict[str, Any]) -> None:
    """Fill an empty graph with what `flatten` gave."""
    blocks, rows = [graph.block], state["rows"]
    ends = {number: position for position, (number, *_) in enumerate(rows)}
    begun: set[Block] = set()
    values: list[Value] = []
    made = []
    for position, (number, target, task, attributes, notes, nested, outputs, _) in enumerate(rows):
        block = blocks[number]
        if block not in begun:
            begun.add(block)
            node = block.input_node
        elif position == ends[number]:
            node = block.output_node
        else:
            node = Node(block, target, task)
            order.link(node, block.output_node)
        node.attributes.update(attributes)
        node.device, node.origin, node.scope, node.task_views, node.errstate = notes
        blocks += [node.add_block() for _ in range(nested)]
        values += [node.add_output(type_, name) for name, type_ in outputs]
        made.append(node)
    for node, (*_, inputs) in zip(made, rows, strict=True):
        for name, number in inputs:
            node.add_input(name, values[number])
    graph.constants = dict(state["constants"])
    for name in state["read_only"]:
        graph.constants[name].flags.writeable = False
    graph.constant_names = {id(array): name for name, array in graph.constants.items()}
    graph.by_keyword = {values[number] for number in state["by_keyword"]}
