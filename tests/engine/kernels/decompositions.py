"""Attention as `run_decompositions()` spells it."""

import math

import numpy as np

from tests.engine.kernels.helpers import Builder

FLOAT32 = np.dtype("f4")


def _matmul(b, left, right):
    *batch, rows, _ = left.type.shape
    flat = (
        b.view(b.expand(x, [*batch, *x.type.shape[-2:]]), [-1, *x.type.shape[-2:]])
        for x in (left, right)
    )
    return b.view(b.bmm(*flat), [*batch, rows, right.type.shape[-1]])


def _repeated(b, x, heads):
    batch, own, *rest = x.type.shape
    whole = b.clone(b.expand(b.unsqueeze(x, 2), [batch, own, heads // own, *rest]))
    return b.view(whole, [batch, heads, *rest])


def _bias(b, is_seen):
    ends = (b.scalar_tensor(end, FLOAT32) for end in (0.0, -math.inf))
    return b.where__self(is_seen, *ends)


def decomposed_attention(*arrays, diagonal=None, dim=-1, fill=0, returns_weights=False):
    """Of a query, key, value and perhaps a mask. Only a `diagonal` of 0 is causal."""
    b = Builder()
    query, key, value, *masks = map(b.input, arrays)
    dtype, (_, heads, length, depth), span = query.type.dtype, query.type.shape, key.type.shape[2]
    if dtype != FLOAT32:
        query, key, value = (b._to_copy(x, FLOAT32) for x in (query, key, value))
    if key.type.shape[1] != heads:
        key, value = (_repeated(b, x, heads) for x in (key, value))
    if diagonal is not None:
        columns = b.unsqueeze(b.arange__start_step(0, span), -2)
        rows = b.unsqueeze(b.arange__start_step(0, length), -1)
        is_earlier = b.le__Scalar(b.sub__Tensor(columns, rows), diagonal)
        masks = [b.logical_and(is_earlier, b.full([length, span], True))]
    query, keys = (b.mul__Scalar(x, depth**-0.25) for x in (query, b.permute(key, [0, 1, 3, 2])))
    scores = _matmul(b, query, keys)
    for mask in masks:
        scores = b.add__Tensor(scores, _bias(b, mask) if mask.type.dtype == bool else mask)
    plain = b._softmax(scores, dim, False)
    is_seen = b.any__dim(b.logical_not(b.eq__Scalar(scores, -math.inf)), -1, True)
    weights = b.where__self(b.logical_not(is_seen), b.full_like(plain, fill), plain)
    result = _matmul(b, weights, value)
    result = result if dtype == FLOAT32 else b._to_copy(result, dtype)
    result = b.permute(b.clone(b.permute(result, [2, 0, 1, 3]), "contiguous_format"), [1, 2, 0, 3])
    return b.finish(result, *[weights] * returns_weights)


def operands(dtype="f4", heads=4, length=5, span=7):
    rng = np.random.default_rng(0)
    shapes = (2, 4, length, 3), (2, heads, span, 3), (2, heads, span, 6)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


MASK = np.tri(5, 7, -1, bool)  # Its first row is masked throughout.
# The operands and the options. The last one's mask is too large for `compile` to work out.
FORMS = {
    "plain": (operands(), {}),
    "masked": ([*operands(), MASK], {}),
    "biased": ([*operands(), np.arange(7, dtype="f4")], {}),
    "causal": (operands(), {"diagonal": 0}),
    "grouped halves": ([*operands("f2", heads=2), MASK], {}),
    "long": (operands(length=130, span=1030), {"diagonal": 0}),
}
