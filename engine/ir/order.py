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
    previous = successor._previous
    node._previous, node._next = previous, successor
    previous._next = successor._previous = node
    if successor is node.block._last:
        node._order = previous._order + GAP
        successor._order = node._order + GAP
    else:
        step = min((successor._order - previous._order) // 2, _STEP)
        node._order = previous._order + step
        if not step:
            _make_room(node)


def unlink(node: Node) -> None:
    # It keeps `_next`, so that an iteration or an insertion point that rests on it goes on.
    node._previous._next, node._next._previous = node._next, node._previous


def _make_room(start: Node) -> None:
    """Spread out the shortest run of nodes from `start` that is sparse enough.

    This is Dietz and Sleator's rule, which keeps the amortised cost logarithmic.
    """
    base, last = start._previous._order, start.block._last
    crowd, end = [start], start._next
    while end is not last and end._order - base <= (len(crowd) + 1) ** 2:
        crowd.append(end)
        end = end._next
    if end is last:
        last._order = base + (len(crowd) + 1) * GAP
    step = (end._order - base) // (len(crowd) + 1)
    for index, node in enumerate(crowd, 1):
        node._order = base + index * step
