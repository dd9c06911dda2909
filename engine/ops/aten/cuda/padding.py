"""Padding by reflection, replication or wrapping round, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.engine.ops.aten.cuda.launching import blocks_for, launch, steps
from anabranch.engine.ops.aten.cuda.pooling import suits_kernels
from anabranch.engine.ops.aten.cuda.windows import MAX_RANK, Axis, image_settings
from anabranch.engine.ops.aten.rules import Tensor

_MODES = ("reflect", "replicate", "circular")


def padded(xp: Any, x: Tensor, margins: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """None for margins that crop, or that the mode cannot fill."""
    rank = len(margins)
    if mode not in _MODES or rank > MAX_RANK or not suits_kernels(xp, x, rank):
        return None
    axes = []
    for size, (before, after) in zip(x.shape[-rank:], margins, strict=True):
        is_too_wide = mode != "replicate" and max(before, after) > size - (mode == "reflect")
        if min(before, after) < 0 or is_too_wide:
            return None
        axes.append(Axis(size, before + size + after, before=before))
    out = xp.empty((*x.shape[:-rank], *(axis.windows for axis in axes)), x.dtype)
    images = x[(None,) * (rank + 2 - x.ndim)]
    settings = image_settings(images.shape[0], images.shape[1], axes, steps(images))
    launch(xp, "padding.pad", blocks_for(out.size), settings, x, out, MODE=_MODES.index(mode))
    return out
