"""The operators that tuning adds. Each calls its first argument, a kernel object, on the rest."""

from __future__ import annotations

import operator
from typing import Any

from anabranch.engine.ir import Node
from anabranch.engine.ir.operators import EVERY_ARGUMENT, Op, declare

ATTENTION = "tuned.Attention"
GROUP = "tuned.Group"
REGION = "tuned.Region"
ROW_MAP = "tuned.RowMap"
WINDOWS = "tuned.Windows"


def kernel_of(node: Node) -> Any:
    return node.attributes["0"]


def name_of(node: Node) -> str:
    """A node's target, or for a tuned one what it does, such as `product+add+gelu`."""
    if node.target in (GROUP, REGION):
        names = map(name_of, kernel_of(node).routine.members)
        return "+".join(
            name.removeprefix("torch.ops.aten.").removeprefix("numpy.").partition(".")[0]
            for name in names
        )
    return kernel_of(node).name if node.target in (ATTENTION, ROW_MAP, WINDOWS) else node.target


def _seconds(node: Node) -> float | None:
    return getattr(node.attributes.get("0"), "seconds", None)


def _declare(name: str, **traits: Any) -> None:
    declare(Op(name, lambda xp: operator.call, **traits))


_declare(ATTENTION, seconds_per_element=2e-8)
_declare(GROUP, cost=_seconds, elementwise=True)
_declare(REGION, cost=_seconds)
_declare(ROW_MAP, cost=_seconds)
_declare(WINDOWS, views=EVERY_ARGUMENT, seconds_per_element=0)
