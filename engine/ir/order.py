"""A block's nodes as a linked list, numbered so that any two compare in constant time."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anabranch.engine.ir.nodes import Node

# Each node has a number that grows along its block. A node that goes between two others takes
# only a step of their gap, since the next one usually goes right after it.
GAP = 1 << 32
_STEP = 1 << 10
ERASED = -1


def link(node: Node, successor: Node) -> None:
    previous = successor.preceding
    node.preceding, node.following = previous, successor
    previous.following = successor.preceding = node
    if successor is node.block.output_node:
        node.order = previous.order + GAP
        successor.order = node.order + GAP
    else:
        step = min((successor.order - previous.order) // 2, _STEP)
        node.order = previous.order + step
        if not step:
            _make_room(node)


def unlink(node: Node) -> None:
    # It keeps `following`, so that an iteration or an insertion point that rests on it goes on.
    node.preceding.following, node.following.preceding = node.following, node.preceding


def _make_room(start: Node) -> None:
    """Spread out the shortest run of nodes from `start` that is sparse enough.

    This is Dietz and Sleator's rule, which keeps the amortised cost logarithmic.
    """
    base, last = start.preceding.order, start.block.output_node
    run, end = [start], start.following
    while end is not last and end.order - base <= (len(run) + 1) ** 2:
        run.append(end)
        end = end.following
    if end is last:
        last.order = base + (len(run) + 1) * GAP
    step = (end.order - base) // (len(run) + 1)
    for index, node in enumerate(run, 1):
        node.order = base + index * step
