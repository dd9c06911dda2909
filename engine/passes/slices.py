"""Recognising slices, which can be taken on any device since they read no data."""

from __future__ import annotations

import math
from typing import Any

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.types import ScalarType, TensorType
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.ops.prim import LEN, PROPERTY, SIZE

_SELECT = "torch.ops.aten.select.int"
_SLICE = "torch.ops.aten.slice.Tensor"


def slice_key(node: Node) -> Any:
    """The `key` for which `node` is the view `array[key]` of its first input, or else None."""
    if node.target not in (GET_ITEM, _SELECT, _SLICE) or len(node.outputs) != 1:
        return None
    (array, *args), _ = node._op.arrange(node.arguments)
    if not isinstance(array, Value) or array is not node._inputs[0]:
        return None
    if node.target == GET_ITEM:
        return args[0] if _is_basic(args[0]) else None
    axis, *bounds = args
    if not all(type(item) is int or item is None for item in args):
        return None
    key = bounds[0] if node.target == _SELECT else slice(*bounds)
    whole = slice(None)
    return (*[whole] * axis, key) if axis >= 0 else (..., key, *[whole] * (-axis - 1))


def _is_basic(key: Any, is_part: bool = False) -> bool:
    """Whether it holds only ints, slices, None and `...`. A tuple inside one is an array."""
    if isinstance(key, Value):
        producer = key.producer
        if producer.target == nodes.LITERAL:
            return _is_basic(producer.attributes.get("value"), is_part)
        if producer.target == nodes.TUPLE_PACK:
            return _is_basic(tuple(producer.arguments.values()), is_part)
        if producer.target == nodes.SLICE_PACK:
            return not any(bound.type._may_hold_arrays() for bound in producer._inputs)
        return isinstance(key.type, ScalarType) and key.type.kind is int
    if type(key) is tuple:
        return not is_part and all(_is_basic(part, True) for part in key)
    return key is None or key is ... or type(key) in (int, slice)


def only_sliced(graph: Graph) -> set[Value]:
    """The arrays of which only slices are read, which cost less to move than the whole."""
    slices = {node: None for node in graph.block.walk() if slice_key(node) is not None}
    moved: dict[Value, float] = {}  # How many elements of each have to move.
    # Last first, since a slice may be read only through slices of its own.
    for whole in reversed(dict.fromkeys(node._inputs[0] for node in slices)):
        users = [user for user in whole.users if user.target not in (SIZE, LEN, PROPERTY)]
        # In a loop, a slice would be moved on every trip.
        if all(user in slices and user.block is whole.producer.block for user in users):
            total = sum(moved.get(user.output, _size(user.output)) for user in users)
            if total < _size(whole) < math.inf:
                moved[whole] = total
    return set(moved)


def _size(value: Value) -> float:
    type_ = value.type
    return type_.example.size if isinstance(type_, TensorType) and type_.example else math.inf
