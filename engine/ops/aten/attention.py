"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.ops.aten.cuda.attention import attend
from anabranch.engine.ops.aten.declaring import aten
from anabranch.engine.ops.aten.rules import Tensor, widened

_ATTENTION_BLOCK = 1 << 18  # Scores per block, so that the softmax passes stay in cache.


@aten("scaled_dot_product_attention", seconds_per_element=2e-8)
def attention(
    xp: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    heads_last: bool = False,
) -> Any:
    """With `heads_last`, CUDA lays the result out so that joining its heads copies nothing."""
    if dropout_p:
        raise ValueError("attention with dropout is for training: export the model in eval mode")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if is_cuda(xp):
        mask = None if is_causal else attn_mask
        result = attend(xp, query, key, value, mask, is_causal, scale, enable_gqa, heads_last)
        if result is not None:
            return result
    dtype = query.dtype
    query, key, value = map(widened, (query, key, value))
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        key, value = (xp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    length, span = query.shape[-2], key.shape[-2]
    if is_causal:
        attn_mask = xp.tri(length, span, dtype=bool)
    bias = mask_as_bias(xp, attn_mask, query.dtype)
    query = query * scale
    operands = [query, key.swapaxes(-1, -2), value, *([] if bias is None else [bias])]
    batch = np.broadcast_shapes(*(operand.shape[:-2] for operand in operands))
    scores = math.prod(batch) * length * span
    if xp is not np or not batch or scores <= _ATTENTION_BLOCK:
        return _attend(xp, *operands).astype(dtype, order="C", copy=False)
    operands = [np.broadcast_to(operand, batch + operand.shape[-2:]) for operand in operands]
    result = np.empty((*batch, length, value.shape[-1]), dtype)
    step = max(1, _ATTENTION_BLOCK // (length * span))
    for outer in np.ndindex(batch[:-1]):
        for start in range(0, batch[-1], step):
            block = (*outer, slice(start, start + step))
            result[block] = _attend(np, *(operand[block] for operand in operands))
    return result


def mask_as_bias(xp: Any, mask: Any, dtype: Any) -> Any:
    if mask is None:
        return None
    mask = xp.atleast_2d(mask)
    if mask.dtype != bool:
        return widened(mask)
    if xp is np and mask.all():
        return None
    return xp.where(mask, dtype.type(0), dtype.type(-math.inf))


def _attend(xp: Any, query: Tensor, keys: Tensor, value: Tensor, bias: Tensor = None) -> Any:
    scores = query @ keys
    if not scores.size:
        return scores @ value
    if bias is not None:
        fits = np.broadcast_shapes(scores.shape, bias.shape) == scores.shape
        scores = xp.add(scores, bias, out=scores if fits else None)
    # The two floors make a fully masked row give zeros, as in PyTorch, and not NaN.
    limits = np.finfo(scores.dtype)
    scores -= xp.maximum(scores.max(axis=-1, keepdims=True), limits.min)
    xp.exp(scores, out=scores)
    result = scores @ value
    result /= xp.maximum(scores @ xp.ones((scores.shape[-1], 1), scores.dtype), limits.tiny)
    return result
