"""Sorting, selection by rank, searching and distinct values. NaN counts as the largest value."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.aten.declaring import aten, parameters_of, schema
from anabranch.engine.ops.aten.elementwise import lerp
from anabranch.engine.ops.aten.reductions import scan
from anabranch.engine.ops.aten.rules import (
    INT64,
    Tensor,
    as_dtype,
    as_rows,
    axes,
    axis,
    result_type,
    widened,
)
from anabranch.engine.ops.bounds import check_indices

_SORT: dict[str, Any] = {"widen": True, "seconds_per_element": 3e-8}
Pair = tuple[Tensor, Tensor]


def _order(x: Tensor, descending: bool) -> Tensor:
    """The stable order along the last axis."""
    if not x.size:
        return x.astype(INT64)
    if not descending:
        return x.argsort(axis=-1, kind="stable")
    return x.shape[-1] - 1 - x[..., ::-1].argsort(axis=-1, kind="stable")[..., ::-1]


def _axis_last(xp: Any, self: Tensor, dim: int) -> Tensor:
    return xp.atleast_1d(self).swapaxes(axis(dim, self.ndim), -1)


def _picked(xp: Any, self: Tensor, dim: int, positions: Tensor, keepdim: bool = True) -> Pair:
    """The values at `positions` in the rows, and those positions, with the axis back in place."""
    pair = xp.take_along_axis(_axis_last(xp, self, dim), positions, -1), positions
    dim = axis(dim, self.ndim)
    values, indices = (result.swapaxes(dim, -1).copy() for result in pair)
    if keepdim and self.ndim:
        return values, indices
    return values.squeeze(dim), indices.squeeze(dim)


@aten("sort", **_SORT)
def _sort(xp: Any, self: Tensor, dim: int = -1, descending: bool = False) -> Pair:
    return _picked(xp, self, dim, _order(_axis_last(xp, self, dim), descending))


aten("argsort", parameters_of(_sort), **_SORT)(lambda xp, *args: _sort(xp, *args)[1])
_STABLE = schema("self stable", dim=-1, descending=False)  # Every sort here is stable.
aten("sort.stable", _STABLE, **_SORT)(lambda xp, self, _, *rest: _sort(xp, self, *rest))
aten("argsort.stable", _STABLE, **_SORT)(lambda xp, self, _, *rest: _sort(xp, self, *rest)[1])
aten("msort", **_SORT)(lambda xp, self: _sort(xp, self, 0)[0])


@aten("topk", ignores={"sorted": True}, **_SORT)
def _top(xp: Any, self: Tensor, k: int, dim: int = -1, largest: bool = True) -> Pair:
    rows = _axis_last(xp, self, dim)
    size = rows.shape[-1]
    if not 0 <= k <= size:
        raise IndexError(f"cannot take the top {k} of {size} elements")
    if xp is not np or not 0 < 16 * k < size:
        return _picked(xp, self, dim, _order(rows, largest)[..., :k])
    split = rows.argpartition(size - k if largest else k - 1, axis=-1)
    chosen = np.sort(split[..., size - k :] if largest else split[..., :k])
    order = _order(np.take_along_axis(rows, chosen, -1), largest)
    return _picked(xp, self, dim, np.take_along_axis(chosen, order, -1))


@aten("kthvalue", **_SORT)
def _kth(xp: Any, self: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    rows = _axis_last(xp, self, dim)
    if not 1 <= k <= rows.shape[-1]:
        raise IndexError(f"there is no element number {k} among {rows.shape[-1]}")
    return _picked(xp, self, dim, _order(rows, False)[..., k - 1 : k], keepdim)


@aten("median.dim", **_SORT)
def _median(xp: Any, self: Tensor, dim: int, keepdim: bool = False) -> Pair:
    """The lower of two middle values, or the first NaN."""
    rows = _axis_last(xp, self, dim)
    middle, is_nan = _order(rows, False)[..., (rows.shape[-1] - 1) // 2], rows != rows
    positions = xp.where(is_nan.any(axis=-1), is_nan.argmax(axis=-1), middle)
    return _picked(xp, self, dim, positions[..., None], keepdim)


@aten("median", **_SORT)
def _overall_median(xp: Any, self: Tensor) -> Tensor:
    return _median(xp, self.reshape(-1), 0)[0] if self.size else xp.full((), np.nan, self.dtype)


@aten("nanmedian.dim", **_SORT)
def _median_of_numbers(xp: Any, self: Tensor, dim: int, keepdim: bool = False) -> Pair:
    rows = _axis_last(xp, self, dim)
    if not rows.shape[-1]:
        raise IndexError("an empty axis has no median")
    middle = xp.maximum((rows == rows).sum(axis=-1, keepdims=True) - 1, 0) // 2
    return _picked(xp, self, dim, xp.take_along_axis(_order(rows, False), middle, -1), keepdim)


aten("nanmedian", **_SORT)(
    lambda xp, self: (
        _median_of_numbers(xp, self.reshape(-1), 0)[0] if self.size else _overall_median(xp, self)
    )
)


@aten("searchsorted.Tensor searchsorted.Scalar", seconds_per_element=2e-8)
def _search(
    xp: Any,
    sorted_sequence: Tensor,
    self: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor = None,
) -> Tensor:
    dtype, side = result_type(sorted_sequence, self), side or ("right" if right else "left")
    edges, values = (xp.asarray(widened(as_dtype(x, dtype))) for x in (sorted_sequence, self))
    if sorter is not None:
        check_indices(xp, sorter, edges.shape[-1], allow_negative=False)
        edges = xp.take_along_axis(edges, sorter, -1)
    if edges.ndim == 1:
        found = xp.searchsorted(edges, values.reshape(-1), side)
    else:
        found = xp.empty(as_rows(values).shape, INT64)
        for row, pair in enumerate(zip(as_rows(edges), as_rows(values), strict=True)):
            found[row] = xp.searchsorted(*pair, side)
    return found.astype(np.int32 if out_int32 else INT64, copy=False).reshape(values.shape)


aten("bucketize.Tensor bucketize.Scalar", seconds_per_element=2e-8)(
    lambda xp, self, boundaries, out_int32=False, right=False: _search(
        xp, boundaries, self, out_int32, right
    )
)


def _runs(xp: Any, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first item of each run of equal ones, the run of each item, and the runs' lengths."""
    rows, starts = as_rows(items, items.ndim - 1), xp.ones(len(items), bool)
    starts[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    first = xp.flatnonzero(starts)
    ends = xp.concatenate([first, xp.full(1, len(items))])[1:]
    return items[first], starts.cumsum() - 1, ends - first


def _if_wanted(xp: Any, result: Tensor, is_wanted: bool) -> Tensor:
    return result if is_wanted else xp.empty(0, INT64)


@aten("unique_consecutive", data_dependent=True, widen=True)
def _unique_consecutive(
    xp: Any,
    self: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> tuple[Tensor, ...]:
    if dim is not None and (dim, self.ndim) != (0, 1):
        values, inverse, counts = _runs(xp, self.swapaxes(dim, 0))
        return values.swapaxes(dim, 0), inverse, counts
    values, inverse, counts = _runs(xp, self.reshape(-1))
    inverse = inverse.reshape(self.shape)
    return values, _if_wanted(xp, inverse, return_inverse), _if_wanted(xp, counts, return_counts)


_UNIQUE_OPTIONS = {"sorted": True, "return_inverse": False, "return_counts": False}


@aten("_unique2", schema("self", **_UNIQUE_OPTIONS), data_dependent=True, **_SORT)
def _unique(xp: Any, self: Tensor, _: bool, inverts: bool, counts: bool) -> tuple[Tensor, ...]:
    flat = self.reshape(-1)
    order, inverse = _order(flat, False), xp.empty(self.size, INT64)
    values, inverse[order], lengths = _runs(xp, flat[order])
    inverse = inverse.reshape(self.shape)
    return values, _if_wanted(xp, inverse, inverts), _if_wanted(xp, lengths, counts)


@aten("unique_dim", ignores=_UNIQUE_OPTIONS, data_dependent=True, **_SORT)
def _unique_slices(xp: Any, self: Tensor, dim: int) -> tuple[Tensor, ...]:
    items = xp.moveaxis(self, dim, 0)
    order = xp.lexsort(as_rows(items, items.ndim - 1).T[::-1].copy())
    inverse = xp.empty(len(items), INT64)
    values, inverse[order], counts = _runs(xp, items[order])
    return xp.moveaxis(values, 0, dim), inverse, counts


@aten("mode", **_SORT)
def _most_common(xp: Any, self: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most common values, and the last place that has it."""
    rows = _axis_last(xp, self, dim)
    order = _order(rows, False)
    ranked, ranks = xp.take_along_axis(rows, order, -1), xp.arange(rows.shape[-1])
    starts = xp.zeros(rows.shape, INT64)
    starts[..., 1:] = (ranked[..., 1:] != ranked[..., :-1]) * ranks[1:]
    (starts,) = scan([starts], rows.ndim - 1, lambda one, other: [xp.maximum(one, other)])
    ends = (ranks - starts).argmax(axis=-1)[..., None]
    return _picked(xp, self, dim, xp.take_along_axis(order, ends, -1), keepdim)


@aten("quantile quantile.scalar", **_SORT)
def _quantile(
    xp: Any,
    self: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
    *,
    skips_nan: bool = False,
) -> Tensor:
    if not self.size:
        raise ValueError("an empty tensor has no quantiles")
    rows = self.reshape(-1) if dim is None else xp.moveaxis(xp.atleast_1d(self), dim, -1)
    ranked, fractions = xp.sort(rows), xp.asarray(q, self.dtype)
    fits = (fractions >= 0) & (fractions <= 1)
    fail_if(~fits.all(), ValueError("a quantile lies between 0 and 1"))
    last = xp.full((*rows.shape[:-1], 1), rows.shape[-1] - 1)
    if skips_nan:
        last = xp.maximum(last - xp.isnan(ranked).sum(axis=-1, keepdims=True), 0)
    at = fractions.reshape(-1).clip(0, 1) * last.astype(self.dtype)

    def value_at(rank: Tensor) -> Tensor:
        return xp.take_along_axis(ranked, xp.minimum(rank.astype(INT64), last).clip(0), -1)

    if rounding := {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.rint}.get(interpolation):
        result = value_at(rounding(at))
    else:
        weight = {"linear": at - xp.floor(at), "midpoint": at.dtype.type(0.5)}[interpolation]
        result = lerp(xp, value_at(xp.floor(at)), value_at(xp.ceil(at)), weight)
    result = xp.where(xp.isnan(value_at(last)), np.nan, result)
    over = axes(dim, self.ndim)
    kept = [1 if i in over else n for i, n in enumerate(self.shape) if keepdim or i not in over]
    return xp.moveaxis(result, -1, 0).copy().reshape((*fractions.shape, *kept))


aten("nanquantile nanquantile.scalar", parameters_of(_quantile), **_SORT)(
    partial(_quantile, skips_nan=True)
)
