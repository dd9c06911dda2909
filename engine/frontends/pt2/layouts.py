"""Giving a result PyTorch's order in memory, where a program could tell the difference.

PyTorch lays some results out by columns, such as those of `linalg`. That decides whether a later
`reshape` is a view or a copy, and so what a write reaches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from anabranch.engine.frontends.pt2.budget import NODE, Budget
from anabranch.engine.frontends.pt2.schema import hint_of
from anabranch.engine.ir import Graph, Node, Value
from anabranch.engine.ir.matching import aten, atens
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import ANY

_VIEWS_BY_LAYOUT = atens(
    "contiguous flatten.using_ints ravel reshape reshape_as view view_as _unsafe_view"
)
_READ_STRIDES = atens("as_strided as_strided_ as_strided_copy as_strided_scatter sym_stride.int")


def restore_layouts(graph: Graph, recorded: Mapping[Value, Any], budget: Budget) -> None:
    """`recorded` has the archive's sizes and strides for the results of nodes."""
    known = [node for node in graph.block.walk() if node.target in REGISTRY]

    def given_to(targets: frozenset[str]) -> set[Value]:
        return _with_bases(v for node in known if node.target in targets for v in node.inputs)

    written = _with_bases(value for node in known for value in node.written())
    observed = given_to(_READ_STRIDES) | (written and written & given_to(_VIEWS_BY_LAYOUT))
    for value, meta in recorded.items():
        if value in observed and not _bases(value.producer) and (order := _unusual_order(meta)):
            budget.spend(3 * NODE)
            _lay_out(graph, value, order)


def _bases(node: Node) -> list[Value]:
    return node.viewed() if node.target in REGISTRY else []


def _with_bases(values: Iterable[Value]) -> set[Value]:
    found, pending = set[Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += _bases(value.producer)
    return found


def _unusual_order(meta: Mapping[str, Any]) -> list[int] | None:
    """The axes from the longest stride to the shortest, unless that is their own order."""
    strides = [math.inf if n is None else n for n in map(hint_of, meta.get("strides", ()))]
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    long = [axis for axis in order if meta["sizes"][axis] != {"as_int": 1}]
    return None if long == sorted(long) else order


def _lay_out(graph: Graph, value: Value, order: list[int]) -> None:
    uses, back = value.uses, list(map(order.index, range(len(order))))
    with graph.inserting_after(value.producer):
        moved = graph.insert(aten("permute"), {"self": value, "dims": order}, [ANY]).output
        dense = graph.insert(aten("contiguous"), {"self": moved}, [ANY]).output
        result = graph.insert(aten("permute"), {"self": dense, "dims": back}, [value.type]).output
    for user, position in uses:
        user.set_input(position, result)
