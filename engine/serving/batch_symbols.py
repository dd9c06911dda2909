"""Telling a mask from a table, where an export gives either one a size symbol of its own.

With `Dim.AUTO`, PyTorch unites two sizes only if an operator needs them equal. A model that reads
`mask[arange(batch)]` does not, so no type says that the mask has a row for each of the batch's.
"""

from __future__ import annotations

from collections.abc import Container

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.sizes import Size, Symbol, symbols_in
from anabranch.engine.ir.types import ScalarType

_FIRST_ROWS = {"torch.ops.aten.slice.Tensor", "torch.ops.aten.narrow.default"}
_LOOK_UPS = {"torch.ops.aten.index.Tensor", "torch.ops.aten.index_select.default"}


def goes_with_the_rows(graph: Graph, symbol: Symbol, rows: Container[Size]) -> bool:
    """Whether an axis of this size stays in front, until it is read at the positions of `rows`."""
    for node in graph.block.walk():
        is_read = any(_shape(value)[:1] == (symbol,) for value in node.inputs)
        for shape in filter(None, map(_shape, node.outputs)):
            if any(symbol in symbols_in(size) for size in shape[1:]):
                return False
            if is_read and shape[0] != symbol and not (shape[0] in rows and _is_by_position(node)):
                return False
    return True


def _shape(value: Value) -> tuple[Size, ...]:
    return getattr(value.type, "shape", None) or ()


def _is_by_position(node: Node) -> bool:
    """Whether it picks rows by sizes alone, and by no input's data."""
    if node.target not in _LOOK_UPS:
        return node.target in _FIRST_ROWS
    index = node.arguments.get("indices", node.arguments.get("index"))
    if isinstance(index, Value) and index.producer.target in nodes.PACKS:
        index = index.producer.arguments["0"]
    pending = [index] if isinstance(index, Value) else []
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value in value.producer.block.inputs:
            return False
        sources = {v for v in value.producer.inputs if not isinstance(v.type, ScalarType)} - seen
        pending += sources
        seen |= sources
    return True
