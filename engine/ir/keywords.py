"""Inputs that were exported or traced by keyword, and what their order means.

An archive lists them as its exporter happened to pass them, and does not record the order of
`forward`. So one may go by position only where no other could have been meant. A traced
function may have gone through its `**kwargs`, and then every call must keep their order.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from anabranch.engine.ir.nodes import KEYWORD_ORDER
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.type_rules import conflicts
from anabranch.engine.ir.types import DictType, LiteralType, SequenceType, TensorType, Type

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

# By position: an input's name, and the names of those that could be taken for it.
Lookalikes = Mapping[int, tuple[str, list[str]]]


def lookalikes(graph: Graph) -> Lookalikes:
    keywords = {i: value for i, value in enumerate(graph.inputs) if value in graph.by_keyword}
    found = {}
    for position, value in keywords.items():
        others = (other for other in keywords.values() if other is not value)
        if names := [other.name for other in others if not _differ(value.type, other.type)]:
            found[position] = (value.name, names)
    return found


def possible_swap(alike: Lookalikes, count: int, named: Collection[str]) -> str | None:
    """What is wrong, if anything, with giving `count` inputs by position and these by name."""
    for position, (name, others) in alike.items():
        if position < count and (unnamed := [other for other in others if other not in named]):
            return (
                f"the inputs {name!r} and {unnamed[0]!r} were exported by keyword, so their order "
                f"is unknown and they could be swapped: pass them by name, as in {name}=..."
            )
    return None


def used_orders(graph: Graph) -> dict[tuple[str, ...], SourceLine | None]:
    """The keywords whose order the graph rests on, each with the line that used it."""
    notes = (node for node in graph.block if node.target == KEYWORD_ORDER)
    return {tuple(note.attributes.get("names", ())): note.origin for note in notes}


def wrong_order(
    orders: Mapping[tuple[str, ...], SourceLine | None], given: Sequence[str]
) -> str | None:
    for names, line in orders.items():
        if [name for name in given if name in names] != [name for name in names if name in given]:
            place = f", at {line}" if line else ""
            return (
                f"the traced function used the order of its **kwargs{place}: "
                f"pass {', '.join(names)} in that order, or trace it with the other"
            )
    return None


def _differ(one: Type, other: Type) -> bool:
    """Whether no argument fits both. Dtypes do not tell, since arguments may be converted."""
    match one, other:
        case TensorType(_, first), TensorType(_, second):
            return conflicts(TensorType(None, first), TensorType(None, second))
        case (LiteralType(), TensorType(_, shape)) | (TensorType(_, shape), LiteralType()):
            return bool(shape)
        case (DictType(), TensorType()) | (TensorType(), DictType()):
            return True
        case (LiteralType(), DictType() | SequenceType()):
            return True
        case (DictType() | SequenceType(), LiteralType()):
            return True
    return False
