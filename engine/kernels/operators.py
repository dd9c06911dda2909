"""The operators that fusion adds. Each calls its first argument, a kernel object, on the rest."""

from __future__ import annotations

import operator
import re
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir import Graph, Node
from anabranch.engine.ir.operators import EVERY_ARGUMENT, Op, declare

ATTENTION = "fused.Attention"
FUSED_LOOP = "fused.Loop"
FUSED_ROWS = "fused.Rows"
ROW_MAP = "fused.RowMap"
SAME_SHAPE = "fused.SameShape"
WINDOWS = "fused.Windows"
_PREFIX = re.compile(r"^(torch\.ops\.aten\.|numpy\.(ndarray\.)?)")


def kernel_of(node: Node) -> Any:
    return node.attributes["0"]


def name_of(node: Node) -> str:
    """A node's target, or for a fused one what it does, such as `product+add+gelu`."""
    if node.target in (FUSED_LOOP, FUSED_ROWS):
        members = kernel_of(node).routine.members
        names = (name_of(member) for member in members if member.target != SAME_SHAPE)
        return "+".join(_PREFIX.sub("", name).partition(".")[0] for name in names)
    return kernel_of(node).name if node.target in (ATTENTION, ROW_MAP, WINDOWS) else node.target


def request_kernels(graph: Graph) -> None:
    """Ask in the background for the kernels that the example shapes need. It never waits."""
    for node in graph.block.walk():
        if node.target == FUSED_LOOP and node.device is CPU:
            kernel_of(node).request()


def _seconds(node: Node) -> float | None:
    return getattr(node.attributes.get("0"), "seconds", None)


def _declare(name: str, **traits: Any) -> None:
    declare(Op(name, lambda xp: operator.call, **traits))


def _same_shape(result: Any, written: Any) -> Any:
    """What is left of `written += x` once that is a pure node. Nothing else reads `result`."""
    if result.shape != written.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {written.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    is_reordered = type(written) is np.ndarray and result.strides != written.strides
    if not is_reordered or written.flags.c_contiguous:
        return result
    ordered = np.empty_like(written)
    ordered[...] = result
    return ordered


declare(Op(SAME_SHAPE, lambda xp: _same_shape, seconds_per_element=0))
_declare(ATTENTION, seconds_per_element=2e-8)
_declare(FUSED_LOOP, cost=_seconds, elementwise=True, writes=("into",))
_declare(FUSED_ROWS, cost=_seconds)
_declare(ROW_MAP, cost=_seconds)
_declare(WINDOWS, views=EVERY_ARGUMENT, seconds_per_element=0)
