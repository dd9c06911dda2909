"""Rotary position embeddings on the host, as one pass in place of seven operators."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.buffers import address_of, addresses_of, pool
from anabranch.engine.kernels.formulas import Formula, FormulaBuilder, computed_as
from anabranch.engine.kernels.geometry import PLANS_KEPT, Shape, layouts_of
from anabranch.engine.kernels.numba.nests import Nest, merged_axes
from anabranch.engine.kernels.spaces import broadcast_strides, dense_strides, joint_shape

_SIGNS = np.array([-1, 1], np.float32)


class _Plan(NamedTuple):
    nest: Nest
    half_bytes: int  # From the start of a row of `x` to its second half.


class Rotary:
    """`x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin`, for arrays of one dtype."""

    name = "rotary"

    def __init__(self, use_numba: bool) -> None:
        self._use_numba = use_numba

    def __call__(self, x: Any, cos: Any, sin: Any) -> Any:
        plan = _plan(layouts_of((x, cos, sin))) if self._use_numba else None
        if plan is None or not plan.nest.is_ready():
            return _in_numpy(x, cos, sin)
        out = pool.empty(x.shape, x.dtype)
        addresses = addresses_of((x, cos, sin, _SIGNS, out))
        plan.nest.run([address_of(x) + plan.half_bytes, *addresses])
        return out


@np.errstate(all="ignore")
def _in_numpy(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + np.concatenate((-x[..., half:], x[..., :half]), -1) * sin


@cache
def _formula(dtype: np.dtype[Any]) -> Formula:
    """Its first operand is `x` with its halves swapped. It rounds where the operators do."""
    builder, wide = FormulaBuilder(), computed_as(dtype)
    swapped, x, cos, sin = (builder.cast(builder.operand(n, dtype), wide) for n in range(4))
    products = x * cos, swapped * builder.operand(4, _SIGNS.dtype) * sin
    straight, crossed = (builder.cast(builder.cast(term, dtype), wide) for term in products)
    return builder.finish([builder.cast(straight + crossed, dtype)])


@lru_cache(PLANS_KEPT)
def _plan(layouts: tuple[Any, ...]) -> _Plan | None:
    """The last axis counts as two: which half, and the place in it."""
    if any(type(layout) is not tuple or layout[0] != layouts[0][0] for layout in layouts):
        return None
    dtype, shape, _ = layouts[0]
    if 0 in shape or shape[-1] % 2 or joint_shape([own for _, own, _ in layouts]) != shape:
        return None
    half, rank = shape[-1] // 2, len(shape)

    def in_halves(own: Shape, strides: Shape) -> Shape:
        *outer, step = broadcast_strides(own, strides, rank)
        return (*outer, half * step, step)

    x, cos, sin = (in_halves(*layout[1:]) for layout in layouts)
    swapped, signs = (*x[:-2], -x[-2], x[-1]), (*[0] * (rank - 1), _SIGNS.itemsize, 0)
    strides = [swapped, x, cos, sin, signs, in_halves(shape, dense_strides(shape, dtype.itemsize))]
    axes = merged_axes((*shape[:-1], 2, half), (), range(rank + 1), strides)
    sizes = [*[dtype.itemsize] * 4, _SIGNS.itemsize, dtype.itemsize]
    return _Plan(Nest(_formula(dtype), axes, sizes), x[-2])
