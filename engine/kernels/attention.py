"""Attention over blocks of heads or of queries, whose scores stay in cache, shared by workers."""

from __future__ import annotations

import math
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from anabranch.devices import Device
from anabranch.engine.kernels.buffers import aligned_empty, pool
from anabranch.engine.kernels.formulas import REALS, computed_as, is_narrow
from anabranch.engine.kernels.geometry import PLANS_KEPT, Block, cut, extents, layouts_of, part_of
from anabranch.engine.kernels.numba.attention import AttentionKernel
from anabranch.engine.ops.aten.attention import attention
from anabranch.engine.ops.aten.narrow import widened_quickly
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
    """With `heads_last`, the result is laid out so that joining its heads copies nothing.

    With `reads_cache`, the keys after the last one that the mask shows are taken to be unused
    slots, and are not read.
    """

    name = "attention"

    def __init__(self, use_numba: bool, heads_last: bool, reads_cache: bool = False) -> None:
        self._reads_cache = reads_cache
        self._use_numba = use_numba
        self._heads_last = heads_last

    def __call__(
        self, query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: Any, gqa: bool
    ) -> Any:
        layouts = layouts_of((query, key, value, mask))
        if not _is_regular(layouts, gqa):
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
        if mask is not None and (mask.ndim != 4 or mask.size > span):
            mask = _unexpanded(mask)
        if self._reads_cache and mask is not None and mask.shape[-1] > 1:
            span = _used_slots(mask)
        if not (self._use_numba and self._run_compiled(query, key, value, out, mask, scale, span)):
            mask = None if mask is None else _unexpanded(mask)[..., :span]
            self._run_in_blocks(query, key[:, :, :span], value[:, :, :span], out, mask, scale)
        return out

    def _run_compiled(
        self, query: Any, key: Any, value: Any, out: Any, mask: Any, scale: float, span: int
    ) -> bool:
        kernel = _compiled(query.dtype)
        if not kernel.call_list.is_ready(out.size // out.shape[-1] * span):
            return False
        masks = _dense_masks(mask, key.shape[2], query.dtype)
        return kernel.run((query, key, value, out, *masks), scale, span)

    @np.errstate(all="ignore")
    def _run_in_blocks(
        self, query: Any, key: Any, value: Any, out: Any, mask: Any, scale: float
    ) -> None:
        (batch, heads, length, _), (_, groups, span, _) = query.shape, value.shape
        operands = [*map(widened_quickly, (query, key, value)), out]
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
            np.divide(weighted, sums, out, casting="unsafe")
        else:
            out[...] = attention(np, query, key, value, mask, scale=scale)


def _unexpanded(mask: Any) -> Any:
    """With four axes. If it was expanded, a copy of it should not be."""
    mask = np.asarray(mask).reshape((1,) * (4 - mask.ndim) + mask.shape)
    return mask[tuple([slice(None if step else 1) for step in mask.strides])]


def _used_slots(mask: Any) -> int:
    """How many keys there are up to the last that any query sees, and at least one."""
    is_seen = mask if mask.dtype == bool else mask != -math.inf
    if is_seen.size > is_seen.shape[-1]:
        is_seen = is_seen.any(axis=(0, 1, 2))
    return len(is_seen.tobytes().rstrip(b"\0")) or 1


def _hides_nothing(mask: Any) -> bool:
    return bool(mask.dtype.kind == "b" and np.count_nonzero(mask) == mask.size)


def _dense_masks(mask: Any, span: int, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """The mask, if one is needed, as the compiled kernel reads it: with an entry for each key."""
    if mask is None or (mask.shape[-1] == 1 and _hides_nothing(mask)):
        return ()
    if mask.dtype != bool:
        with np.errstate(all="ignore"):
            mask = mask.astype(computed_as(dtype), copy=False)
    if (mask.shape[-1], mask.strides[-1]) != (span, mask.itemsize):
        mask = np.broadcast_to(mask, (*mask.shape[:-1], span)).copy()
    return (mask,)


@lru_cache(16)
def _ones(count: int, dtype: np.dtype[Any]) -> Any:
    return np.ones((count, 1), dtype)


@lru_cache(PLANS_KEPT)
def _is_regular(layouts: tuple[Any, ...], gqa: bool) -> bool:
    """For the layouts of the query, key, value and mask."""
    if any(type(x) is not tuple or len(x[1]) != 4 or 0 in x[1] for x in layouts[:3]):
        return False
    (dtype, *others), (query, key, value), _ = zip(*layouts[:3], strict=True)
    (batch, heads, length, depth), (_, groups, span, _) = query, key
    if key != (batch, groups, span, depth) or value[:3] != key[:3]:
        return False
    if others != [dtype, dtype] or not (dtype in REALS or is_narrow(dtype)):
        return False
    if groups not in (1, heads) and (heads % groups or not gqa):
        return False
    sizes, full = extents(layouts[3])[0][::-1], (span, length, heads, batch)
    return len(sizes) <= 4 and all(n in (1, m) for n, m in zip(sizes, full, strict=False))
