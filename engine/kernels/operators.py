"""The operators that fusion adds. Most call their first argument, a kernel object, on the rest."""

from __future__ import annotations

import operator
import re
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir import Graph, Node
from anabranch.engine.ir.matching import aten
from anabranch.engine.ir.operators import EVERY_ARGUMENT, REGISTRY, Op, declare

ATTENTION = "fused.Attention"
CACHE_WRITE = "fused.CacheWrite"
FUSED_LOOP = "fused.Loop"
FUSED_ROWS = "fused.Rows"
ROTARY = "fused.Rotary"
ROW_MAP = "fused.RowMap"
SAME_SHAPE = "fused.SameShape"
WINDOWS = "fused.Windows"
_IN_PLACE: dict[str, Any] = {"views": ("0",), "writes": ("0",)}
_PREFIX = re.compile(r"^(torch\.ops\.aten\.|numpy\.(ndarray\.)?)")


def kernel_of(node: Node) -> Any:
    return node.attributes["0"]


def name_of(node: Node) -> str:
    """A node's target, or for a fused one what it does, such as `product+add+gelu`."""
    if node.target in (FUSED_LOOP, FUSED_ROWS):
        members = kernel_of(node).routine.members
        names = (name_of(member) for member in members if member.target != SAME_SHAPE)
        return "+".join(_PREFIX.sub("", name).partition(".")[0] for name in names)
    has_kernel = node.target in (ATTENTION, ROTARY, ROW_MAP, WINDOWS)
    return kernel_of(node).name if has_kernel else node.target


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


def _write_cache(cache: Any, dim: int, index: Any, source: Any) -> Any:
    """`index_copy_`. A decoder's one new slot is a slice, which is several times faster."""
    shape = cache.shape
    if index.shape == (1,) and source.shape == (*shape[:dim], 1, *shape[dim + 1 :]):
        slot = index.item()
        if 0 <= slot < shape[dim]:
            cache[(*[slice(None)] * dim, slice(slot, slot + 1))] = source
            return cache
    return REGISTRY[aten("index_copy_")].kernel_for(np)(cache, dim, index, source)


# Both are so short beside the products around them that another worker is never worth waking.
declare(Op(CACHE_WRITE, lambda xp: _write_cache, **_IN_PLACE, seconds_per_element=0))
_declare(ROTARY, seconds_per_element=0)
declare(Op(SAME_SHAPE, lambda xp: _same_shape, seconds_per_element=0))
_declare(ATTENTION, seconds_per_element=2e-8)
_declare(FUSED_LOOP, cost=_seconds, elementwise=True, writes=("into",))
_declare(FUSED_ROWS, cost=_seconds)
_declare(ROW_MAP, cost=_seconds)
_declare(WINDOWS, views=EVERY_ARGUMENT, seconds_per_element=0)
