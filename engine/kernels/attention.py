"""Attention over blocks of heads or of queries, whose scores stay in cache, shared by workers."""

from __future__ import annotations

import math
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from anabranch.devices import Device
from anabranch.engine.kernels.buffers import aligned_empty, pool
from anabranch.engine.kernels.formulas import REALS
from anabranch.engine.kernels.geometry import Block, cut, part_of
from anabranch.engine.kernels.numba.attention import AttentionKernel
from anabranch.engine.kernels.numba.call_lists import LEAST_PART_SECONDS
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.ops.aten.attention import attention
from anabranch.engine.ops.aten.special import fastest_exp
from anabranch.engine.ops.costs import SECONDS_PER_MULTIPLY_ADD
from anabranch.engine.threads import parallel

_BLOCK_SCORES = 1 << 18
_MIN_QUERIES = 64  # BLAS repacks the keys and values for each block.
_SHARED_SECONDS = 1.5e-4
_LEAST_SUM = 1e-15  # Of a row's exponentials. Above it, those that have underflowed do not count.


_compiled = cache(AttentionKernel)


def _seconds(query: Any, value: Any) -> float:
    (batch, heads, length, depth), (_, _, span, width) = query.shape, value.shape
    return batch * heads * length * span * (depth + width) * SECONDS_PER_MULTIPLY_ADD  # type: ignore[no-any-return]


class DeviceAttention:
    """The operator's own kernel, which may be free to choose its result's layout."""

    name = "attention"

    def __init__(self, device: Device, heads_last: bool) -> None:
        self._device = device
        self._heads_last = heads_last

    def __call__(self, query: Any, key: Any, value: Any, mask: Any, *settings: Any) -> Any:
        xp, heads_last = self._device.xp, self._heads_last
        return attention(xp, query, key, value, mask, 0.0, *settings, heads_last=heads_last)


class Attention:
    """With `heads_last`, the result is laid out so that joining its heads copies nothing."""

    name = "attention"

    def __init__(self, use_numba: bool, heads_last: bool) -> None:
        self._use_numba = use_numba
        self._heads_last = heads_last

    def __call__(
        self, query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: Any, gqa: bool
    ) -> Any:
        if not _is_regular(query, key, value, mask, gqa):
            with np.errstate(all="ignore"):
                return attention(np, query, key, value, mask, 0.0, is_causal, scale, gqa)
        (batch, heads, length, depth), (_, _, span, width) = query.shape, value.shape
        dtype = query.dtype
        if self._heads_last:
            out = pool.empty((batch, length, heads, width), dtype).swapaxes(1, 2)
        else:
            out = pool.empty((batch, heads, length, width), dtype)
        scale = 1 / math.sqrt(depth) if scale is None else float(scale)
        mask = np.tri(length, span, dtype=bool) if is_causal else mask
        if mask is not None:
            mask = np.asarray(mask).reshape((1,) * (4 - mask.ndim) + mask.shape)
            if 0 in mask.strides:  # It was expanded, and a copy of it should not be.
                mask = mask[tuple([slice(None if step else 1) for step in mask.strides])]
        work = query, key, value, out, mask, scale
        if not (self._use_numba and self._run_compiled(*work)):
            self._run_in_blocks(*work)
        return out

    def _run_compiled(
        self, query: Any, key: Any, value: Any, out: Any, mask: Any, scale: float
    ) -> bool:
        kernel = _compiled(query.dtype)
        if not kernel.call_list.is_ready(out.size // out.shape[-1] * key.shape[2]):
            return False
        factor, masks = np.array([scale]), _dense_masks(mask, key.shape[2], query.dtype)
        numbers = kernel.numbers(factor, query, key, value, out, *masks)
        if numbers is None:
            return False
        is_long = _seconds(query, value) > 4 * LEAST_PART_SECONDS
        threads = parallel.available_threads() if is_long else 1
        run_launch(kernel.launch_for(query.shape, value.shape, threads), numbers)
        return True

    @np.errstate(all="ignore")
    def _run_in_blocks(
        self, query: Any, key: Any, value: Any, out: Any, mask: Any, scale: float
    ) -> None:
        (batch, heads, length, _), (_, groups, span, _) = query.shape, value.shape
        operands = [query, key, value, out]
        if mask is not None and not _hides_nothing(mask):
            operands.append(mask)
        if groups not in (1, heads):  # The heads that share keys get an axis of their own.
            operands = [
                x.reshape(len(x), min(x.shape[1], groups), -1, *x.shape[2:]) for x in operands
            ]
        rows = batch * heads * length
        threads = parallel.available_threads() if _seconds(query, value) > _SHARED_SECONDS else 1
        attend, limit = partial(self._attend, scale), max(_BLOCK_SCORES // span, _MIN_QUERIES)
        limit = max(min(limit, -(-rows // threads)), 1)
        if rows <= limit:
            with parallel.alone():
                attend(*operands)
            return
        query, key, value, target, *masks = operands

        def attend_to(block: Block) -> None:
            heads = block[: query.ndim - 2]
            shared = part_of(key, heads), part_of(value, heads)
            attend(query[block], *shared, target[block], *(part_of(x, block) for x in masks))

        parallel.parallel_for(attend_to, cut(query.shape[:-1], limit, threads), threads)

    def _attend(
        self, scale: float, query: Any, key: Any, value: Any, out: Any, mask: Any = None
    ) -> None:
        (*head, length, _), (span, width), dtype = query.shape, value.shape[-2:], query.dtype
        is_additive = mask is not None and mask.dtype != bool
        exp, factor = (np.exp, 1.0) if is_additive else fastest_exp(dtype)
        keys, scores = key.swapaxes(-1, -2), pool.empty((*head, length, span), dtype)
        if length < _MIN_QUERIES:
            np.matmul(query * (scale * factor), keys, scores)
            weighted = None
        else:  # BLAS is faster on dense keys and aligned results, which repays making them.
            weighted = aligned_empty((*head, length, width), dtype)
            np.matmul(
                query, np.multiply(keys, scale * factor, aligned_empty(keys.shape, dtype)), scores
            )
        # Subtracting each row's maximum first would cost two passes, and is seldom needed.
        if is_additive:
            scores += mask.astype(dtype, copy=False)
        exp(scores, scores)
        if mask is not None and not is_additive:
            scores *= mask.astype(dtype)
        sums = scores @ _ones(span, dtype)
        weighted = np.matmul(scores, value, weighted)
        # These find a NaN as `min` and `max` do, with a fraction of a reduction's preparations.
        least, most = sums.item(sums.argmin()), sums.item(sums.argmax())
        # An infinite value gives NaN or infinity, by whether its weight has underflowed.
        if _LEAST_SUM < least <= most < math.inf and math.isfinite(np.add.reduce(weighted, None)):
            np.divide(weighted, sums, out)
        else:
            out[...] = attention(np, query, key, value, mask, scale=scale)


def _hides_nothing(mask: Any) -> bool:
    return bool(mask.dtype.kind == "b" and np.count_nonzero(mask) == mask.size)


def _dense_masks(mask: Any, span: int, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """The mask, if one is needed, as the compiled kernel reads it: with an entry for each key."""
    if mask is None or (mask.shape[-1] == 1 and _hides_nothing(mask)):
        return ()
    if mask.dtype != bool:
        with np.errstate(all="ignore"):
            mask = mask.astype(dtype, copy=False)
    if (mask.shape[-1], mask.strides[-1]) != (span, mask.itemsize):
        mask = np.broadcast_to(mask, (*mask.shape[:-1], span)).copy()
    return (mask,)


@lru_cache(16)
def _ones(count: int, dtype: np.dtype[Any]) -> Any:
    return np.ones((count, 1), dtype)


def _is_regular(query: Any, key: Any, value: Any, mask: Any, gqa: bool) -> bool:
    for x in (query, key, value):
        if type(x) is not np.ndarray or x.ndim != 4 or x.dtype != query.dtype or not x.size:
            return False
    batch, heads, length, depth = query.shape
    _, groups, span, _ = key.shape
    if key.shape != (batch, groups, span, depth) or value.shape[:3] != key.shape[:3]:
        return False
    if query.dtype not in REALS or (groups not in (1, heads) and (heads % groups or not gqa)):
        return False
    sizes = () if mask is None else mask.shape[::-1]
    full = (span, length, heads, batch)
    return len(sizes) <= 4 and all(n in (1, m) for n, m in zip(sizes, full, strict=False))
