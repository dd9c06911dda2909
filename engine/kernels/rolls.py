"""`np.roll` as an operand of a fused loop.

Between the places where one wraps around, every operand is an ordinary view. So the loop is cut
into *boxes* at those places, and one kernel serves them all.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anabranch.engine.ir import Node, Value
from anabranch.engine.kernels.sites import rank_of

ROLL = "numpy.roll"
MAX_BOXES = 64


class Rolled(NamedTuple):
    """An operand of a formula."""

    source: int  # Its position among the node's operands.
    shifts: dict[int, int]  # By the axis, counted from the end.


def shifts_of(node: Node) -> dict[int, int] | None:
    """None unless they are known, and are along the axes of an array of a known type."""
    given = {{"1": "shift", "2": "axis"}.get(name, name): x for name, x in node.attributes.items()}
    rank = rank_of(node.arguments.get("0"))
    if not rank or len(node.operands) != 1 or not {"shift"} <= given.keys() <= {"shift", "axis"}:
        return None
    axis = 0 if rank == 1 and given.get("axis") is None else given.get("axis")
    shifts, axes = (x if type(x) is tuple else (x,) for x in (given["shift"], axis))
    if len(shifts) != len(axes) or not all(type(n) is int for n in (*shifts, *axes)):
        return None
    if not all(-rank <= each < rank for each in axes):
        return None
    total = Counter[int]()
    for shift, each in zip(shifts, axes, strict=True):
        total[each % rank - rank] += shift
    return dict(total)


def _unrolled(value: Value, rolls: Iterable[Node]) -> tuple[Value, dict[int, int]]:
    total = Counter[int]()
    while value.producer in rolls:
        total.update(shifts_of(value.producer) or {})
        value = value.producer.operands[0]
    return value, dict(total)


def count_boxes(rolls: Iterable[Node]) -> int:
    cuts = defaultdict[int, set[int]](lambda: {0})
    for node in rolls:
        for axis, shift in _unrolled(node.output, rolls)[1].items():
            cuts[axis].add(shift)
    return math.prod(map(len, cuts.values()))


def rolled(operands: Sequence[Value], inputs: Sequence[Value], rolls: list[Node]) -> list[Rolled]:
    """How the operands of a formula come from the inputs of its node."""
    pairs = (_unrolled(value, rolls) for value in operands)
    return [Rolled(inputs.index(source), shifts) for source, shifts in pairs]
