"""Linear layers, normalisation, softmax and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.ops.aten.rules import aten
from anabranch.engine.ops.costs import product_cost

# Up to this many rows BLAS is about twice as fast with the weights as the left operand.
_FEW_ROWS = 48
_ATTENTION_BLOCK = 1 << 18  # Scores per block, so that the softmax passes stay in cache.


def _widened(x: Any) -> Any:
    """PyTorch accumulates half-precision types in float32."""
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


@aten("linear", cost=product_cost("input"))
def _linear(xp: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    if xp is np and len(rows) <= _FEW_ROWS and weight.ndim == 2:
        result = np.ascontiguousarray((weight @ rows.T).T)
    else:
        result = rows @ weight.T
    if bias is not None:
        result += bias
    return result.astype(input.dtype, copy=False).reshape(input.shape[:-1] + weight.shape[:-1])


@aten("layer_norm", seconds_per_element=2e-9)
def _layer_norm(
    xp: Any,
    input: Any,
    normalized_shape: list[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    width = math.prod(normalized_shape)
    rows = _widened(input).reshape(-1 if width else 0, width)
    if xp is np:  # As products, these sums are several times faster than NumPy's reductions.
        centred = rows - (rows @ np.full(width, 1 / max(width, 1), rows.dtype))[:, None]
        variance = np.einsum("ij,ij->i", centred, centred)[:, None] / max(width, 1)
    else:
        centred = rows - rows.mean(axis=1, keepdims=True)
        variance = (centred * centred).mean(axis=1, keepdims=True)
    centred *= 1 / xp.sqrt(variance + eps)
    if weight is not None:
        centred *= weight.reshape(width)
    if bias is not None:
        centred += bias.reshape(width)
    return centred.astype(input.dtype, copy=False).reshape(input.shape)


@aten("softmax.int", seconds_per_element=4e-9)
def _softmax(xp: Any, self: Any, dim: int, dtype: Any = None) -> Any:
    self = self if dtype is None else self.astype(dtype)
    if not self.size:
        return self.copy()
    wide = xp.atleast_1d(_widened(self))
    weights = xp.exp(wide - wide.max(axis=dim, keepdims=True))
    weights /= weights.sum(axis=dim, keepdims=True)
    return weights.astype(self.dtype, copy=False).reshape(self.shape)


def _input_unless_training(node: Node) -> Value | None:
    arguments = node.arguments
    return arguments["input"] if arguments["train"] is False else None


@aten("dropout", views=("input",), random=True, passes_on=_input_unless_training)
def _dropout(xp: Any, input: Any, p: float, train: bool, *, rng: Any) -> Any:
    if not train or p == 0:
        return input
    kept = rng.random(input.shape, dtype=np.float32) >= p
    return (input * kept * (1 / (1 - p) if p < 1 else 0)).astype(input.dtype)


@aten("scaled_dot_product_attention", seconds_per_element=2e-8)
def _attention(
    xp: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise ValueError("attention with dropout is for training: export the model in eval mode")
    dtype = query.dtype
    query, key, value = map(_widened, (query, key, value))
    if enable_gqa and (repeats := query.shape[-3] // key.shape[-3]) > 1:
        key, value = xp.repeat(key, repeats, -3), xp.repeat(value, repeats, -3)
    length, span = query.shape[-2], key.shape[-2]
    if is_causal:
        attn_mask = xp.tri(length, span, dtype=bool)
    bias = _mask_as_bias(xp, attn_mask, query.dtype)
    query = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    operands = [query, key.swapaxes(-1, -2), value, *([] if bias is None else [bias])]
    batch = np.broadcast_shapes(*(operand.shape[:-2] for operand in operands))
    scores = math.prod(batch) * length * span
    if xp is not np or not batch or scores <= _ATTENTION_BLOCK:
        return _attend(xp, *operands).astype(dtype, copy=False)
    operands = [np.broadcast_to(operand, batch + operand.shape[-2:]) for operand in operands]
    result = np.empty((*batch, length, value.shape[-1]), dtype)
    step = max(1, _ATTENTION_BLOCK // (length * span))
    for outer in np.ndindex(batch[:-1]):
        for start in range(0, batch[-1], step):
            block = (*outer, slice(start, start + step))
            result[block] = _attend(np, *(operand[block] for operand in operands))
    return result


def _mask_as_bias(xp: Any, mask: Any, dtype: Any) -> Any:
    if mask is None:
        return None
    mask = xp.atleast_2d(mask)
    if mask.dtype != bool:
        return mask
    if xp is np and mask.all():
        return None
    return xp.where(mask, dtype.type(0), dtype.type(-math.inf))


def _attend(xp: Any, query: Any, keys: Any, value: Any, bias: Any = None) -> Any:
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
