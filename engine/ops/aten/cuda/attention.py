"""Attention in one launch, or two for a few queries with many keys. It copies no operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.engine.ops.aten.cuda.launching import are_floats, blocks_for, is_storable, launch
from anabranch.engine.ops.aten.rules import BOOL, Tensor
from anabranch.engine.ops.cuda_indexing import broadcast_steps

_SIDE = 16  # As in attention.cu.
_ENOUGH_BLOCKS = 512  # To keep a large GPU busy.
_LEAST_PART = 256  # Of the keys, for one block.


def attend(
    xp: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    is_causal: bool,
    scale: float,
    enable_gqa: bool,
    heads_last: bool,
) -> Tensor:
    """The result, or None for operands that do not fit each other or the kernel."""
    if not are_floats(query, key, value) or not (mask is None or is_storable(mask.dtype)):
        return None
    batch = _batch_shape(query, key, value, mask, enable_gqa)
    if batch is None:
        return None
    (length, depth), (span, width) = query.shape[-2:], value.shape[-2:]
    if heads_last and batch:
        out = xp.empty((*batch[:-1], length, batch[-1], width), query.dtype).swapaxes(-2, -3)
    else:
        out = xp.empty((*batch, length, width), query.dtype)
    if not out.size:
        return out

    batch, matrices = (1,) * (2 - len(batch)) + batch, math.prod(batch)
    is_double = query.itemsize == 8  # Its tiles take twice the shared memory.
    rows = 1 if length <= 2 * _SIDE or is_double else 4
    columns = 2 if width <= 2 * _SIDE else 4 if width <= 4 * _SIDE else 8
    blocks = matrices * blocks_for(length, rows * _SIDE) * blocks_for(width, columns * _SIDE)
    parts = max(min(_ENOUGH_BLOCKS // blocks, span // _LEAST_PART), 1)
    sums = None
    if parts > 1:
        sums = xp.empty((matrices, length, parts, width + 2), "f8" if is_double else "f4")

    settings = [matrices, length, span, depth, width, is_causal, parts, blocks_for(span, parts)]
    settings += batch
    for operand in (query, key, value, out if mask is None else mask, out):
        settings += _layout(operand, batch)
    mask_dtype = BOOL if mask is None else mask.dtype
    macros = {"RANK": len(batch), "ROWS": rows, "COLUMNS": columns, "Mask": mask_dtype}
    operands = query, key, value, mask, out, sums, np.float64(scale)
    launch(xp, "attention.attend", blocks * parts, settings, *operands, **macros)
    if parts > 1:
        launch(xp, "attention.join_parts", blocks_for(out.size), settings, out, sums, **macros)
    return out


def _batch_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, enable_gqa: bool
) -> tuple[int, ...] | None:
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        return None
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return None
    shapes = [key.shape[:-2], value.shape[:-2]]
    if enable_gqa and key.shape[-3] != (heads := query.shape[-3]):
        if any(not shape[-1] or heads % shape[-1] for shape in shapes):
            return None
        shapes = [(*shape[:-1], heads) for shape in shapes]
    scores = query.shape[-2], key.shape[-2]
    try:
        full = np.broadcast_shapes(
            query.shape[:-2] + scores,
            *(shape + scores for shape in shapes),
            () if mask is None else mask.shape,
        )
    except ValueError:
        return None
    return full[:-2] if full[-2:] == scores else None


def _layout(x: Tensor, batch: tuple[int, ...]) -> list[int]:
    absent = len(batch) + 2 - x.ndim
    shape = (1,) * absent + x.shape
    repeats = [full // own for full, own in zip(batch, shape, strict=False)]
    return [*repeats, *[0] * absent, *broadcast_steps(x)]
