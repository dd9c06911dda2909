"""Reductions and order statistics with NumPy's values and errors, where CuPy's differ."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.bounds import require_within

QUANTILE_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def _interpolates(dtype: np.dtype[Any], q: Any) -> bool:
    """Early versions of NumPy do so for a Python int too, which makes NaN beside an infinity."""
    if type(q) is not int or dtype.kind != "f":
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(np.quantile(np.array([0, np.inf]), 1)))


def stored(result: Any, out: Any) -> Any:
    if out is None:
        return result
    out[...] = result
    return out


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def _reduced_rows(xp: Any, a: Any, axis: Any, keepdims: bool) -> tuple[Any, list[int]]:
    """A matrix with a row for each result of a reduction, and the shape of those results."""
    over = _axes(a, axis)
    kept = [n for i, n in enumerate(a.shape) if i not in over]
    rows = xp.moveaxis(a, over, tuple(range(-len(over), 0))).reshape(math.prod(kept), -1)
    return rows, [1 if i in over else n for i, n in enumerate(a.shape)] if keepdims else kept


def spread(
    name: str, xp: Any, a: Any, ddof: Any = 0, dtype: Any = None, out: Any = None, **options: Any
) -> Any:
    """`std`, `var` and their `nan` forms. Given a dtype, CuPy's still take the mean in `a`'s."""
    axis = options.get("axis")
    name = name if a.dtype.kind in "fc" else name.removeprefix("nan")
    dtype = a.dtype if dtype is None and a.dtype.kind == "V" else dtype
    if dtype is not None:
        a = a.astype(np.promote_types(a.dtype, dtype), copy=False)
    if name.startswith("nan"):
        result = getattr(xp, name)(a, ddof=ddof, **options)
        if ddof > 0:
            result = xp.where((a == a).sum(axis=axis).reshape(result.shape) > ddof, result, np.nan)
    elif ddof < math.prod(a.shape[i] for i in _axes(a, axis)):
        result = getattr(xp, name)(a, ddof=ddof, **options)
    else:  # With no degree of freedom left NumPy divides by zero, and CuPy gives NaN.
        result = getattr(xp, name)(a, **options) / 0
    return stored(result if dtype is None else result.astype(dtype, copy=False), out)


def nanmedian(
    xp: Any,
    a: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    """CuPy's puts the largest finite number for NaN, which then sorts before infinity."""
    if a.dtype.kind != "f":
        return stored(xp.nanmedian(a, axis, keepdims=keepdims), out)
    rows, shape = _reduced_rows(xp, a, axis, keepdims)
    ranked, counts = xp.sort(rows), (rows == rows).sum(axis=1, keepdims=True)
    low, high = (xp.take_along_axis(ranked, k // 2, 1) for k in (counts - 1, counts))
    return stored(xp.where(counts % 2, low, (low + high) / 2).reshape(shape), out)


def nan_arg_extreme(name: str, xp: Any, a: Any, axis: int | None = None, **options: Any) -> Any:
    if a.dtype.kind in "fc" and a.size:
        is_nan = xp.isnan(a)
        fail_if(is_nan.all(axis=axis).any(), ValueError("All-NaN slice encountered"))
        a = xp.where(is_nan, np.inf if name == "argmin" else -np.inf, a)
    return getattr(xp, name)(a, axis=axis, **options)


def average(
    xp: Any, a: Any, axis: Any = None, weights: Any = None, returned: bool = False, **options: Any
) -> Any:
    """CuPy's waits for the device to check the weights."""
    if weights is None:
        mean = xp.mean(a, axis, **options)
        count = a.size / mean.size
        return (mean, xp.full_like(mean, count)) if returned else mean
    if weights.shape != a.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        over = _axes(a, axis)
        if weights.shape != tuple(a.shape[i] for i in over):
            raise ValueError("Shape of weights must be consistent with shape of a along the axis.")
        shape = [n if i in over else 1 for i, n in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(over).tolist()).reshape(shape)
    dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
    total = weights.sum(axis, dtype, **options)
    fail_if((total == 0).any(), ZeroDivisionError("Weights sum to zero, can't be normalized"))
    mean = xp.multiply(a, weights, dtype=dtype).sum(axis, **options) / total
    return (mean, xp.broadcast_to(total, mean.shape).copy()) if returned else mean


def quantile(
    name: str,
    xp: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    """CuPy's overlooks NaN, mixes in the next row, and reads outside the array for a bad `q`."""
    on_device, whole = isinstance(q, xp.ndarray), 100 if name == "percentile" else 1
    host_q = np.zeros(q.shape, q.dtype) if on_device else q
    if not a.size:
        empty = np.empty(a.shape, a.dtype)
        result = getattr(np, name)(empty, host_q, axis, method=method, keepdims=keepdims)
        return stored(xp.asarray(result), out)
    if on_device and a.dtype == bool and method in ("linear", "midpoint") and q.dtype.kind == "f":
        host_q = q.get()  # Booleans cannot be interpolated, so only the kind of error is open.
    # This checks a `q` from the host too.
    dtype = getattr(np, name)(np.zeros(1, a.dtype), host_q, method=method).dtype
    fractions = q if on_device else xp.asarray(q)
    if on_device and q.size:
        fits = (q >= 0) & (q <= whole)
        fail_if(~fits.all(), ValueError(f"{name.title()}s must be in the range [0, {whole}]"))
        fractions = xp.where(fits, q, 0)
    rows, shape = _reduced_rows(xp, a, axis, keepdims)
    ranked, last = xp.sort(rows), rows.shape[1] - 1
    at = last * (fractions / 100 if whole == 100 else fractions).reshape(-1)

    def value_at(rank: Any) -> Any:
        return ranked.take(xp.minimum(rank.astype(np.int64), last), 1)

    if rounding := {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.rint}.get(method):
        result = value_at(rounding(at))
    elif at.dtype.kind != "f" and method == "linear" and not _interpolates(a.dtype, q):
        result = value_at(at)
    else:
        below = xp.floor(at)
        weight = (at - below if method == "linear" else (at > below) / 2).astype(dtype)
        low, high = value_at(below), value_at(below + 1)
        step = high - low
        result = xp.where(weight < 0.5, low + step * weight, high - step * (1 - weight))
    if a.dtype.kind == "f":
        result = xp.where(xp.isnan(ranked[:, -1:]), np.nan, result)
    return stored(result.T.astype(dtype, order="C").reshape((*fractions.shape, *shape)), out)


def add_reduceat(
    xp: Any, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    """CuPy subtracts running totals, so one NaN or large term spoils all the later sums."""
    starts, size = xp.asarray(indices).astype(np.int64), array.shape[axis]
    error = IndexError(f"an index is out of range for add.reduceat on an axis of size {size}")
    require_within(starts, size, error)
    dtype = np.add.reduce(np.zeros(1, array.dtype), dtype=dtype).dtype
    sums = xp.moveaxis(array, axis, -1).astype(np.float32 if dtype == np.float16 else dtype)
    starts = xp.clip(starts, 0, size - 1)
    lengths = xp.maximum(xp.concatenate([starts, xp.full(1, size)])[1:] - starts, 1)
    total, width = xp.full((*sums.shape[:-1], starts.size), -0.0, sums.dtype), 1
    while width <= size:  # `sums` holds the sum of each run of `width` terms.
        taken = lengths & width
        total = xp.where(taken, total + sums.take(starts, -1), total)
        sums, starts, width = sums[..., :-width] + sums[..., width:], starts + taken, width * 2
    return stored(xp.moveaxis(total, -1, axis).astype(dtype, order="C"), out)


def histogram(
    xp: Any, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if a.dtype.kind in "biu":
        a = a.astype(np.float64)  # CUB would count integers up to one beyond the last edge.
    elif range is not None or not isinstance(bins, int | np.integer):
        is_number = a == a  # CuPy puts NaN in the first bin.
        a, weights = a[is_number], None if weights is None else weights[is_number]
    counts, edges = xp.histogram(a, bins, range, density=density, weights=weights)
    return counts if density or weights is None else counts.astype(weights.dtype), edges


def digitize(xp: Any, x: Any, bins: Any, right: bool = False) -> Any:
    result = xp.digitize(x, bins, right)
    is_mixed = (bins[1:] > bins[:-1]).any() & (bins[1:] < bins[:-1]).any()
    fail_if(is_mixed, ValueError("bins must be monotonically increasing or decreasing"))
    return result


def lexsort(xp: Any, keys: Any) -> Any:
    """CuPy's takes only vectors, as the rows of one array."""
    first, *others = keys
    order = xp.argsort(first, kind="stable")
    for key in others:
        within = xp.argsort(xp.take_along_axis(key, order, -1), kind="stable")
        order = xp.take_along_axis(order, within, -1)
    return order


def unique(xp: Any, ar: Any, axis: int | None = None, **options: Any) -> Any:
    """CuPy orders slices by subtracting them, which overflows and makes NaN."""
    if axis is None or not ar.size:
        return xp.unique(ar, axis=axis, **options)
    rows = xp.moveaxis(ar, axis, 0).reshape(ar.shape[axis], -1)
    order, ranks = lexsort(xp, rows.T[::-1]), xp.zeros(len(rows), np.int64)
    ranks[order[1:]] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1).cumsum()
    _, first, *rest = xp.unique(ranks, **options | {"return_index": True})
    extras = [first, *rest] if options.get("return_index") else rest
    return (ar.take(first, axis), *extras) if extras else ar.take(first, axis)
