"""Writes at arrays of indices, with or without combining what meets at one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.aten.conversions import copy_into
from anabranch.engine.ops.aten.declaring import alias, aten, mutation, parameters_of, schema
from anabranch.engine.ops.aten.indexing import embedding, is_mask, numpy_index, positions_along
from anabranch.engine.ops.aten.reductions import scan
from anabranch.engine.ops.aten.rules import (
    INT64,
    Tensor,
    along,
    as_dtype,
    axis,
    is_integral,
    literal,
    widened,
)
from anabranch.engine.ops.aten.shapes import as_strided, diagonal, select, slice_
from anabranch.engine.ops.bounds import check_indices

_SCATTER: dict[str, Any] = {"seconds_per_element": 5e-9}
_WIDE: dict[str, Any] = {"widen": True, **_SCATTER}
_UFUNCS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def combine_at(xp: Any, ufunc: str, flat: Tensor, places: Tensor, values: Tensor) -> None:
    """`ufunc.at` for vectors. CuPy has it only for some ufuncs and dtypes."""
    function = getattr(xp, ufunc)
    if xp is np or (ufunc == "add" and flat.dtype.kind == "f"):
        function.at(flat, places, values)
        return
    order = places.argsort()
    places = places[order]

    def combine(earlier: Tensor, its_place: Tensor, later: Tensor, place: Tensor) -> list[Tensor]:
        return [xp.where(its_place == place, function(earlier, later), later), place]

    running, _ = scan([values[order], places], 0, combine)
    # All who share a place write the same total, so it does not matter who wins.
    flat[places] = function(flat[places], running[xp.searchsorted(places, places, "right") - 1])


def _reduce_into(
    xp: Any, target: Tensor, index: Any, values: Any, reduce: str, include_self: bool = True
) -> None:
    if reduce not in _UFUNCS:
        raise ValueError(f"the reduction is one of {', '.join(_UFUNCS)}, not {reduce!r}")
    places = xp.arange(target.size).reshape(target.shape)[index]
    spread = xp.empty(places.shape, widened(target.dtype.type(0)).dtype)
    if not spread.size:
        return
    spread[...] = values
    places, values, flat = places.reshape(-1), spread.reshape(-1), widened(target).flatten()
    if not include_self:  # Any value that arrives is neutral for an extreme.
        flat[places] = {"add": 0, "multiply": 1}.get(_UFUNCS[reduce], values)
    combine_at(xp, _UFUNCS[reduce], flat, places, values)
    if reduce == "mean":
        counts = xp.full(flat.size, float(include_self))
        combine_at(xp, "add", counts, places, xp.ones(places.size))
        counts = xp.maximum(counts, 1).astype(flat.dtype)
        flat = flat // counts if is_integral(flat.dtype) else flat / counts
    target[...] = flat.reshape(target.shape)


@mutation("scatter.src", schema("self dim index src"), **_SCATTER)
@mutation("scatter.value", schema("self dim index value"), **_SCATTER)
@mutation("scatter.reduce", schema("self dim index src reduce"), **_SCATTER)
@mutation("scatter.value_reduce", schema("self dim index value reduce"), **_SCATTER)
@mutation("scatter_reduce.two", schema("self dim index src reduce", include_self=True), **_SCATTER)
def _scatter(
    xp: Any, self: Tensor, dim: int, index: Tensor, src: Any, reduce: Any = None, *rest: bool
) -> None:
    if not index.size:
        return
    target, index = xp.atleast_1d(self), xp.atleast_1d(index)
    positions = positions_along(xp, target.shape, axis(dim, self.ndim), index)
    values = literal(src, self.dtype)
    if values.ndim:
        values = values[tuple(map(slice, index.shape))]
        if values.shape != index.shape:
            raise ValueError(f"an index of shape {index.shape} exceeds a source of {src.shape}")
    if reduce is None:
        target[positions] = values
    else:
        _reduce_into(xp, target, positions, values, reduce, *rest)


mutation("scatter_add", **_SCATTER)(
    lambda xp, self, dim, index, src: _scatter(xp, self, dim, index, src, "sum")
)


@mutation("index_put", **_SCATTER)
def _index_put(
    xp: Any, self: Tensor, indices: list[Tensor], values: Any, accumulate: bool = False
) -> None:
    index, values = numpy_index(xp, self.shape, indices), literal(values, self.dtype)
    if accumulate:
        _reduce_into(xp, self, index, values, "sum")
    elif xp is not np and len(index) == 1 and is_mask(index[0]) and values.size == 1:
        mask = index[0].reshape(index[0].shape + (1,) * (self.ndim - index[0].ndim))
        # Indexing by a mask would make the host wait to count it.
        self[...] = xp.where(mask, widened(values).reshape(()), widened(self))
    else:
        self[index] = values


alias("_unsafe_index_put", "index_put")


@aten("put", in_place=True, **_SCATTER)
def _put(xp: Any, self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = self.flatten()
    _index_put(xp, flat, [index.reshape(-1)], source.reshape(index.size), accumulate)
    return flat.reshape(self.shape)


def _slices_at(xp: Any, self: Tensor, dim: int, index: Tensor, negative: bool = False) -> Any:
    target, dim = xp.atleast_1d(self), axis(dim, self.ndim)
    check_indices(xp, index, target.shape[dim], allow_negative=negative)
    return target, along(dim, index.reshape(-1))


@mutation("index_copy")
def _index_copy(xp: Any, self: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    target, slices = _slices_at(xp, self, dim, index)
    target[slices] = source


@mutation("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(xp: Any, self: Tensor, dim: int, index: Tensor, value: Any) -> None:
    target, slices = _slices_at(xp, self, dim, index, negative=True)
    target[slices] = literal(value, self.dtype)


@mutation("index_reduce", **_SCATTER)
def _index_reduce(
    xp: Any,
    self: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> None:
    target, slices = _slices_at(xp, self, dim, index)
    _reduce_into(xp, target, slices, source, reduce, include_self)


@mutation("index_add", **_SCATTER)
def _index_add(xp: Any, self: Tensor, dim: int, index: Tensor, source: Any, alpha: Any = 1) -> None:
    scaled = source if alpha == 1 else widened(source) * literal(alpha, self.dtype)
    _index_reduce(xp, self, dim, index, scaled, "sum")


@aten("masked_scatter", in_place=True, **_SCATTER)
def _masked_scatter(xp: Any, self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    self, mask = xp.broadcast_arrays(self, mask)
    fail_if(mask.sum() > source.size, ValueError("the mask picks more than the source holds"))
    if not (source.size and self.size):
        return self.copy()
    ranks = xp.maximum(mask.reshape(-1).cumsum() - 1, 0)
    taken = source.reshape(-1).take(xp.minimum(ranks, source.size - 1)).reshape(self.shape)
    return xp.where(mask, widened(taken), widened(self)).astype(self.dtype, order="C", copy=False)


def _declare_view_scatter(name: str, view: Callable[..., Tensor]) -> None:
    """The pure form of a write through a view."""

    def kernel(xp: Any, self: Tensor, src: Tensor, *settings: Any) -> Tensor:
        result = self.copy()
        copy_into(xp, view(xp, result, *settings), src)
        return result

    aten(name, schema("self src") | parameters_of(view))(kernel)


_declare_view_scatter("as_strided_scatter", as_strided)
_declare_view_scatter("diagonal_scatter", diagonal)
_declare_view_scatter("select_scatter", select)
_declare_view_scatter("slice_scatter", slice_)


@aten("", in_place="fill_diagonal_")
def _with_diagonal(xp: Any, self: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    result = self.copy()
    step = sum(math.prod(self.shape[dim + 1 :]) for dim in range(self.ndim))
    end = None if wrap else step * min(self.shape)
    result.reshape(-1)[:end:step] = literal(fill_value, self.dtype)
    return result


_BAGS = schema(
    "weight indices offsets",
    scale_grad_by_freq=False,
    mode=0,
    sparse=False,
    per_sample_weights=None,
    include_last_offset=False,
)


@aten("embedding_bag", _BAGS, **_WIDE)
@aten("_embedding_bag _embedding_bag_forward_only", _BAGS | {"padding_idx": -1}, **_WIDE)
def _embedding_bag(
    xp: Any, weight: Tensor, indices: Tensor, offsets: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    """Only the first result means anything outside a backward pass."""
    _, mode, _, scales, has_last_offset, *padding = settings
    count, rows = len(offsets) - has_last_offset, embedding(xp, weight, indices)
    if scales is not None:
        rows *= scales[:, None]
    bags = xp.searchsorted(as_dtype(offsets, INT64), xp.arange(len(indices)), "right") - 1
    fail_if((bags < 0).any(), ValueError("the first bag must start at offset 0"))
    if padding and padding[0] is not None:
        bags = xp.where(indices == padding[0], count, bags)  # To a bag that is dropped.
    result = xp.zeros((count + 1, weight.shape[1]), weight.dtype)
    _reduce_into(xp, result, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return result[:count], bags, xp.zeros(count, INT64), xp.zeros(count, INT64)


@aten("embedding_bag.padding_idx", schema(" ".join([*_BAGS, "padding_idx"])), **_WIDE)
def _padded_bags(xp: Any, weight: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Here a negative index counts from the end. In the other forms, -1 stands for none."""
    *others, padding = args
    if padding is not None:
        if not -len(weight) <= padding < len(weight):
            raise IndexError(f"padding_idx {padding} is out of range for {len(weight)} embeddings")
        padding %= len(weight)
    return _embedding_bag(xp, weight, *others, padding)


@aten("bincount", data_dependent=True)
def _bincount(xp: Any, self: Tensor, weights: Tensor = None, minlength: int = 0) -> Tensor:
    fail_if((self < 0).any(), ValueError("only numbers that are not negative can be counted"))
    dtype = INT64 if weights is None else np.float32 if weights.dtype == np.float32 else np.float64
    totals = xp.zeros(max(int(self.max()) + 1 if self.size else 0, minlength))
    amounts = xp.ones(self.size) if weights is None else weights.astype(np.float64)
    if self.size:
        combine_at(xp, "add", totals, as_dtype(self, INT64), amounts)
    return totals.astype(dtype)


@aten("histc", **_WIDE)
def _histogram(xp: Any, self: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    values, counts = self.reshape(-1), xp.zeros(bins)
    if self.size:
        if min == max:
            low, high = values.min(), values.max()
            min, max = xp.where(low == high, low - 1, low), xp.where(low == high, high + 1, high)
        inside = (values >= min) & (values <= max)
        places = xp.where(inside, (values - min) * bins / (max - min), 0).astype(INT64)
        combine_at(xp, "add", counts, xp.minimum(places, bins - 1), inside.astype(np.float64))
    return counts.astype(self.dtype)
