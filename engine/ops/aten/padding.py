"""Padding. The amounts go from the last axis to the first, and a negative one crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.engine.ops.aten.creation import full
from anabranch.engine.ops.aten.cuda.padding import padded
from anabranch.engine.ops.aten.declaring import aten
from anabranch.engine.ops.aten.rules import Tensor

Margins = Sequence[tuple[int, int]]  # Before and after, for the trailing axes in their own order.


def _margins(pad: Sequence[int], ndim: int) -> Margins:
    if len(pad) % 2 or len(pad) > 2 * ndim:
        raise ValueError(f"{list(pad)} is no padding for a tensor with {ndim} dimensions")
    return list(zip(pad[::2], pad[1::2], strict=True))[::-1]


def with_margins(xp: Any, x: Tensor, margins: Margins, value: Any = 0) -> Tensor:
    lead = x.ndim - len(margins)
    shape, source, target = list(x.shape[:lead]), [], []
    for size, (before, after) in zip(x.shape[lead:], margins, strict=True):
        kept = max(size + min(before, 0) + min(after, 0), 0)
        shape.append(size + before + after)
        source.append(slice(max(-before, 0), max(-before, 0) + kept))
        target.append(slice(max(before, 0), max(before, 0) + kept))
    result = full(xp, shape, value, x.dtype)
    result[(..., *target)] = x[(..., *source)]
    return result


def _source_positions(xp: Any, size: int, before: int, after: int, mode: str) -> Tensor:
    positions = xp.arange(-before, size + after)
    if mode == "replicate":
        return positions.clip(0, size - 1)
    if mode not in ("reflect", "circular"):
        raise ValueError(f"there is no padding mode {mode!r}")
    if max(before, after) > size - (mode == "reflect"):
        raise ValueError(f"{mode} padding of {max(before, after)} exceeds an axis of size {size}")
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(positions))
    start, end = max(-before, 0), size + min(after, 0)  # It wraps round what is left by cropping.
    return (positions - start) % (end - start) + start


@aten("pad")
def pad_(
    xp: Any, self: Tensor, pad: list[int], mode: str = "constant", value: Any = None
) -> Tensor:
    margins = _margins(pad, self.ndim)
    if mode == "constant" or not margins:
        return with_margins(xp, self, margins, 0 if value is None else value)
    if (result := padded(xp, self, margins, mode)) is not None:
        return result
    for dim, (before, after) in enumerate(margins, self.ndim - len(margins)):
        self = self.take(_source_positions(xp, self.shape[dim], before, after, mode), dim)
    return self


aten("constant_pad_nd")(lambda xp, self, pad, value=0: pad_(xp, self, pad, "constant", value))
aten("reflection_pad1d reflection_pad2d reflection_pad3d")(
    lambda xp, self, padding: pad_(xp, self, padding, "reflect")
)
aten("replication_pad1d replication_pad2d replication_pad3d")(
    lambda xp, self, padding: pad_(xp, self, padding, "replicate")
)
