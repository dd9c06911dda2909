"""Finding the arrays of which a device reads only small views."""

from __future__ import annotations

import math
from typing import Any

from anabranch.devices import CPU, Device
from anabranch.engine.ir import Block, Graph, Node, Value, nodes
from anabranch.engine.ir.types import ScalarType, TensorType
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.ops.prim import LEN, PROPERTY, SIZE, USES_WIDTH
from anabranch.engine.ops.views import RESHAPES, VIEWS

_LOOKS = (SIZE, LEN, PROPERTY, USES_WIDTH, "torch.ops.aten.sym_size.int")


def is_view(node: Node, device: Device) -> bool:
    """Whether `device` can take it of its first input, wherever that lies."""
    if node.target not in VIEWS or len(node.outputs) != 1:
        return False
    if node.target in RESHAPES and device is CPU:  # It might have to wait for a download.
        return False
    args, _ = node.op.arrange(node.arguments)
    if not (args and node.operands and args[0] is node.operands[0]):
        return False
    if node.target == GET_ITEM:
        return is_basic(args[1])
    return not any(value.type.may_hold_arrays() for value in node.operands[1:])


def is_basic(key: Any, is_part: bool = False) -> bool:
    """Whether it holds only ints, slices, None and `...`. A tuple inside one is an array."""
    if isinstance(key, Value):
        producer = key.producer
        if producer.target == nodes.LITERAL:
            return is_basic(producer.attributes.get("value"), is_part)
        if producer.target == nodes.TUPLE_PACK:
            return is_basic(tuple(producer.arguments.values()), is_part)
        if producer.target == nodes.SLICE_PACK:
            return not any(bound.type.may_hold_arrays() for bound in producer.operands)
        return isinstance(key.type, ScalarType) and key.type.kind is int
    if type(key) is tuple:
        return not is_part and all(is_basic(part, True) for part in key)
    return key is None or key is ... or type(key) in (int, slice)


def only_sliced(graph: Graph, default: Device) -> set[tuple[Value, Device]]:
    """Each array and device that reads only views of it, which cost less to move than the whole."""
    views = {node: None for node in graph.block.walk() if is_view(node, node.device or default)}
    moved: dict[tuple[Value, Device], float] = {}  # How many elements have to move.
    # Last first, since a view may be read only through views of its own.
    for whole, device in reversed(
        dict.fromkeys((n.operands[0], n.device or default) for n in views)
    ):
        users = [
            u for u in whole.users if u.target not in _LOOKS and (u.device or default) is device
        ]
        # In a loop, a slice would be moved on every trip.
        if all(u in views and not outermost_loop(u, whole.producer.block) for u in users):
            total = sum(moved.get((user.output, device), _size(user.output)) for user in users)
            if total < _size(whole) < math.inf:
                moved[whole, device] = total
    return set(moved)


def outermost_loop(node: Node, within: Block) -> Node | None:
    """Of the loops that enclose `node` and lie inside `within`."""
    found = None
    while node.block is not within and (owner := node.block.owner):
        node = owner
        found = node if node.target == nodes.LOOP else found
    return found


def _size(value: Value) -> float:
    type_ = value.type
    return type_.example.size if isinstance(type_, TensorType) and type_.example else math.inf
