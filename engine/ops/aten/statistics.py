"""Functions and distributions given by samples: slopes, areas, histograms and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.reductions import cumulative_sum, sum_
from anabranch.engine.ops.aten.rules import (
    BOOL,
    INT64,
    Tensor,
    along,
    as_dtype,
    as_rows,
    axis,
    contiguous,
    floating,
    is_integral,
    on_axis,
    promoted,
    result_type,
    widened,
)
from anabranch.engine.ops.aten.scattering import combine_at


def _gradient(xp: Any, self: Tensor, spacing: Any, dim: Any, edge_order: int) -> list[Tensor]:
    dims = range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [axis(each, self.ndim) for each in dims]
    if not isinstance(spacing, list | tuple):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if len(spacing) != len(dims) or len(set(dims)) != len(dims):
        raise ValueError(f"expected one spacing for each of some distinct dimensions, got {dims}")
    if self.dtype in (BOOL, np.uint8):
        raise TypeError(f"a gradient needs numbers with a sign, not {self.dtype}")

    def along_axis(step: Any, dim: int) -> Tensor:
        step = floating(step) if hasattr(step, "dtype") else step
        values = floating(as_dtype(self, result_type(self, step)))
        if hasattr(step, "dtype"):
            step = widened(as_dtype(step, values.dtype))
        slopes = xp.gradient(widened(values), step, axis=dim, edge_order=edge_order)
        return slopes.astype(values.dtype, order="C", copy=False)

    return list(map(along_axis, spacing, dims))


for _overloads, _parameters in {
    "scalarint": schema("self", spacing=None, dim=None),
    "scalarrayint tensorarrayint": schema("self spacing", dim=None),
    "scalararray scalarrayarray tensorarray": schema("self spacing dim"),
}.items():
    for _overload in _overloads.split():
        aten(f"gradient.{_overload}", _parameters | {"edge_order": 1})(_gradient)
aten("gradient.array")(
    lambda xp, self, dim, edge_order=1: _gradient(xp, self, None, dim, edge_order)
)


def _declare_trapezoid(name: str, total: Any, unit: float = 1) -> None:
    @aten(f"{name}.x", schema("y x", dim=-1))
    @aten(f"{name}.dx", schema("y", dx=unit, dim=-1))
    def kernel(xp: Any, y: Tensor, x: Any, dim: int) -> Tensor:
        dim = axis(dim, y.ndim)
        if y.dtype == BOOL or not y.ndim:
            raise TypeError(f"cannot integrate a {y.dtype} tensor of shape {y.shape}")
        before, after = along(dim, slice(-1)), along(dim, slice(1, None))
        y = floating(as_dtype(y, result_type(y, x)))
        if hasattr(x, "dtype"):
            if x.ndim == 1 and len(x) != y.shape[dim]:
                raise ValueError(f"there are {len(x)} positions for {y.shape[dim]} samples")
            x = on_axis(x, dim, y.ndim) if x.ndim == 1 else x
            x = widened(x)[(None,) * (y.ndim - x.ndim)]
            x = widened(as_dtype(x[after] - x[before], y.dtype))
        wide = widened(y)
        return (total(xp, (wide[before] + wide[after]) * x, dim) / 2).astype(y.dtype, copy=False)


_declare_trapezoid("trapezoid", sum_)
_declare_trapezoid("trapz", sum_, 1.0)
_declare_trapezoid("cumulative_trapezoid", cumulative_sum)


def _even_edges(xp: Any, values: Tensor, count: int, ends: Any) -> Tensor:
    if count < 1:
        raise ValueError(f"a histogram needs at least one bin, got {count}")
    dtype, values = values.dtype, widened(values)
    if ends is None:
        ends = (values.min(), values.max()) if values.size else (0, 1)
    low, high = (xp.asarray(end, values.dtype) for end in ends)
    is_valid = xp.isfinite(low) & xp.isfinite(high) & (low <= high)
    fail_if(~is_valid, ValueError("a histogram's range must be finite and ascending"))
    margin = (low == high) * values.dtype.type(0.5)
    low, high = low - margin, high + margin
    # PyTorch steps inwards from both ends. The last bit decides the bin of a value on an edge.
    step, places = (high - low) / count, xp.arange(count + 1, dtype=np.float64)
    edges = xp.where(places < (count + 1) // 2, low + step * places, high - step * (count - places))
    return edges.astype(dtype)


def _edges(xp: Any, self: Tensor, bins: Any, ends: Any) -> list[Tensor]:
    if self.ndim < 2 or self.dtype.kind not in "fV":
        raise TypeError(f"expected rows of floats, got {self.dtype} {self.shape}")
    rank = self.shape[-1]
    bins = [bins] * rank if isinstance(bins, int) else bins
    if len(bins) != rank or (ends is not None and len(ends) != 2 * rank):
        raise ValueError(f"expected bins, and two ends of any range, for each of {rank} dimensions")
    if any(not isinstance(given, int) and (given.ndim != 1 or given.size < 2) for given in bins):
        raise ValueError("the edges of bins must be a vector of at least two numbers")
    return [
        _even_edges(xp, self[..., i], given, ends and ends[2 * i : 2 * i + 2])
        if isinstance(given, int)
        else given.copy()
        for i, given in enumerate(bins)
    ]


_COUNTING: dict[str, Any] = {"seconds_per_element": 5e-8}
_WEIGHED = {"weight": None, "density": False}
_IN_RANGE = schema("self bins", range=None, **_WEIGHED)


@aten("histogramdd histogramdd.int_bins histogramdd.TensorList_bins", _IN_RANGE, **_COUNTING)
def _histogram(
    xp: Any, self: Tensor, bins: Any, ends: Any, weight: Tensor, density: bool
) -> tuple[Tensor, list[Tensor]]:
    edges, points = _edges(xp, self, bins, ends), as_rows(self)
    if weight is not None and (weight.size != len(points) or weight.dtype != self.dtype):
        raise ValueError(f"the weights {weight.shape} do not fit the points {self.shape}")
    weights = xp.ones(len(points)) if weight is None else weight.reshape(-1).astype(np.float64)
    places = xp.zeros(len(points), INT64)
    for i, edge in enumerate(map(widened, edges)):
        values, count = contiguous(widened(points[:, i])), len(edge) - 1
        weights = xp.where((values >= edge[0]) & (values <= edge[-1]), weights, 0)
        places = places * count + (xp.searchsorted(edge, values, "right") - 1).clip(0, count - 1)
    shape = [len(edge) - 1 for edge in edges]
    totals = xp.zeros(math.prod(shape))
    combine_at(xp, "add", totals, places, weights)
    totals = totals.reshape(shape)
    if density:
        totals /= totals.sum()
        for i, edge in enumerate(map(widened, edges)):
            totals /= on_axis(edge[1:] - edge[:-1], i, len(edges))
    return totals.astype(self.dtype), edges


@aten("histogram.bin_ct", schema("self", bins=100, range=None, **_WEIGHED), **_COUNTING)
def _flat_histogram(xp: Any, self: Tensor, bins: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    totals, (edges,) = _histogram(xp, self.reshape(self.size, 1), [bins], *rest)
    return totals, edges


aten("histogram.bins_tensor", schema("self bins", **_WEIGHED), **_COUNTING)(
    lambda xp, self, bins, *rest: _flat_histogram(xp, self, bins, None, *rest)
)
aten("_histogramdd_bin_edges", ignores=_WEIGHED)(
    lambda xp, self, bins, range=None: _edges(xp, self, bins, range)
)
aten("_histogramdd_from_bin_cts", _IN_RANGE, **_COUNTING)(lambda *args: _histogram(*args)[0])
aten("_histogramdd_from_bin_tensors", schema("self bins", **_WEIGHED), **_COUNTING)(
    lambda xp, self, bins, *rest: _histogram(xp, self, bins, None, *rest)[0]
)


@aten("cov", widen=True, seconds_per_element=1e-8)
def _covariance(
    xp: Any, self: Tensor, correction: int = 1, fweights: Tensor = None, aweights: Tensor = None
) -> Tensor:
    if self.ndim > 2 or self.dtype == BOOL:
        raise ValueError(
            f"expected a row of numbers for each variable, got {self.dtype} {self.shape}"
        )
    rows = xp.atleast_2d(floating(self))
    weights = xp.ones(rows.shape[1], rows.real.dtype)
    for given, are_counts in ((fweights, True), (aweights, False)):
        if given is not None:
            if (
                given.ndim > 1
                or given.size != weights.size
                or is_integral(given.dtype) != are_counts
            ):
                raise ValueError("fweights are integers and aweights floats, one for each column")
            fail_if((given < 0).any(), ValueError("weights cannot be negative"))
            weights = xp.multiply(*promoted(weights, given.reshape(-1)))
    total = weights.sum()
    if weights.size:
        fail_if(total == 0, ValueError("the weights add up to zero"))
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    deviations = rows - sum_(xp, rows * weights, 1, True) / total
    return (deviations @ (deviations * weights).conj().T / xp.maximum(total - lost, 0)).squeeze()


@aten("corrcoef", widen=True, seconds_per_element=1e-8)
def _correlation(xp: Any, self: Tensor) -> Tensor:
    matrix = _covariance(xp, self)
    if not matrix.ndim:
        return matrix / matrix
    spreads = xp.sqrt(matrix.diagonal().real)
    matrix = matrix / spreads[:, None] / spreads
    parts = matrix.view(spreads.dtype)  # Rounding may take them past 1.
    return xp.minimum(xp.maximum(parts, -1), 1).view(matrix.dtype)
