"""Sums, extremes, moments, norms and running totals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.engine.ops import numpy_linalg
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.elementwise import log_add_exp
from anabranch.engine.ops.aten.rules import (
    BOOL,
    INT64,
    Tensor,
    along,
    as_dtype,
    axes,
    axis,
    contiguous,
    floating,
    is_integral,
    on_axis,
    widened,
)
from anabranch.engine.ops.bounds import check_indices
from anabranch.engine.ops.numpy_elements import arg_extreme

Axes = tuple[int, ...]
_DOT_BLOCK = 1024  # BLAS adds in turn to a few partial sums, so a longer dot product would drift.


def _count(x: Tensor, over: Axes) -> int:
    return math.prod(x.shape[dim] for dim in over)


def _accumulated_as(self: Tensor, dtype: Any) -> Any:
    return dtype if dtype is not None else INT64 if is_integral(self.dtype) else self.dtype


def _totalling(total: Callable[[Any, Tensor, Axes, bool], Tensor]) -> Callable[..., Tensor]:
    def kernel(xp: Any, self: Tensor, dim: Any, keepdim: bool = False, dtype: Any = None) -> Tensor:
        dtype = _accumulated_as(self, dtype)
        result = total(xp, widened(as_dtype(self, dtype)), axes(dim, self.ndim), keepdim)
        return result.astype(dtype, order="C", copy=False)

    return kernel


def _sum(xp: Any, x: Tensor, over: Axes, keepdim: bool) -> Tensor:
    is_long = x.dtype == np.float32 and _sequential_terms(x, over) > 256
    return x.sum(axis=over, keepdims=keepdim, dtype=np.float64 if is_long else None)


def _sequential_terms(x: Tensor, over: Axes) -> int:
    """Sums are pairwise only along memory. Across it, a long float32 sum would drift."""
    run = 1
    for dim in sorted(over, key=x.strides.__getitem__):
        if x.strides[dim] == run * x.itemsize:
            run *= x.shape[dim]
    return _count(x, over) // max(run, 1)


def row_sums(rows: Tensor, squared: bool = False) -> Tensor:
    """A column of sums, on the host. As products, they are several times faster than `sum`."""

    def total(x: Tensor) -> Tensor:
        other = x if squared else np.ones(x.shape[-1], x.dtype)
        return x @ other if x.ndim == 2 and not squared else np.vecdot(x, other)

    count, rest = divmod(rows.shape[-1], _DOT_BLOCK)
    if rows.shape[-1] <= _DOT_BLOCK:
        return total(rows)[..., None]
    blocks = rows[..., rest:].reshape(*rows.shape[:-1], count, _DOT_BLOCK)
    sums = total(blocks).sum(axis=-1, dtype=np.float64)
    if rest:
        sums += total(rows[..., :rest])
    return sums[..., None].astype(rows.dtype, copy=False)


def _mean(xp: Any, x: Tensor, over: Axes, keepdim: bool) -> Tensor:
    if is_integral(x.dtype):
        raise TypeError(f"a mean needs a floating-point or complex dtype, not {x.dtype}")
    return _sum(xp, x, over, keepdim) / _count(x, over)


def _declare_total(whole: str, by_dim: str, total: Any) -> Callable[..., Tensor]:
    kernel = aten(by_dim)(_totalling(total))
    aten(whole)(lambda xp, self, dtype=None: kernel(xp, self, None, False, dtype))
    return kernel


def _without_nan(xp: Any, x: Tensor) -> Tensor:
    return xp.where(x != x, x.dtype.type(0), x)


sum_ = _declare_total("sum", "sum.dim_IntList", _sum)
mean = _declare_total("mean", "mean.dim", _mean)
_declare_total("prod", "prod.dim_int", lambda xp, x, over, keep: x.prod(axis=over, keepdims=keep))
_OPTIONAL = schema("self", dim=None, keepdim=False, dtype=None)
aten("nansum", _OPTIONAL)(_totalling(lambda xp, x, *how: _sum(xp, _without_nan(xp, x), *how)))
aten("nanmean", _OPTIONAL)(
    _totalling(lambda xp, x, *how: _sum(xp, _without_nan(xp, x), *how) / _sum(xp, x == x, *how))
)
aten("count_nonzero")(lambda xp, self, dim=None: sum_(xp, as_dtype(self, BOOL), dim))
aten("count_nonzero.dim_IntList")(lambda xp, self, dim: sum_(xp, as_dtype(self, BOOL), dim))
aten("trace")(lambda xp, self: sum_(xp, self.diagonal(), None))


def _declare_logical(name: str) -> None:
    @aten(f"{name}.dims")
    @aten(f"{name}.dim", schema("self dim", keepdim=False))
    @aten(name, schema("self"))
    def kernel(xp: Any, self: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        over = () if dim == [] else axes(dim, self.ndim)
        result = contiguous(getattr(as_dtype(self, BOOL), name)(axis=over, keepdims=keepdim))
        return result.astype(np.uint8) if self.dtype == np.uint8 else result


_declare_logical("all")
_declare_logical("any")


def _declare_extreme(name: str) -> Callable[..., Tensor]:
    @aten(f"a{name}", schema("self", dim=[], keepdim=False), widen=True)
    @aten(name, schema("self"), widen=True)
    def value(xp: Any, self: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return contiguous(getattr(self, name)(axis=axes(dim, self.ndim), keepdims=keepdim))

    @aten(f"arg{name}", widen=True)
    def index(xp: Any, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        dim = axis(dim, self.ndim) if dim is not None and self.ndim else None
        positions = arg_extreme(f"arg{name}", xp, self, dim, keepdims=keepdim)
        return positions.astype(INT64, copy=False)

    aten(f"{name}.dim", widen=True)(
        lambda xp, self, dim, keepdim=False: (
            value(xp, self, dim, keepdim),
            index(xp, self, dim, keepdim),
        )
    )
    return value


_largest, _smallest = _declare_extreme("max"), _declare_extreme("min")
aten("aminmax", widen=True)(
    lambda xp, self, dim=None, keepdim=False: (
        _smallest(xp, self, dim, keepdim),
        _largest(xp, self, dim, keepdim),
    )
)


def centred(xp: Any, x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and that mean, with its axes kept."""
    centre = mean(xp, x, dim, True)
    deviation = x - centre
    rounding = mean(xp, deviation, dim, True)  # Of the first mean. It may exceed the spread.
    deviation -= rounding
    return deviation, xp.where(xp.isfinite(rounding), centre + rounding, centre)


def _declare_variance(name: str, takes_root: bool, with_mean: bool) -> None:
    @aten(f"{name}.correction", widen=True, seconds_per_element=3e-9)
    def kernel(
        xp: Any, self: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
    ) -> Any:
        deviation, centre = centred(xp, self, dim)
        deviation = abs(deviation) if self.dtype.kind == "c" else deviation
        freedom = _count(self, axes(dim, self.ndim)) - (1 if correction is None else correction)
        spread = sum_(xp, deviation * deviation, dim, keepdim) / max(freedom, 0)
        spread = xp.sqrt(spread) if takes_root else spread
        return (spread, centre.reshape(spread.shape)) if with_mean else spread

    aten(name, widen=True)(lambda xp, self, unbiased=True: kernel(xp, self, None, int(unbiased)))
    aten(f"{name}.dim", widen=True)(
        lambda xp, self, dim, unbiased=True, keepdim=False: kernel(
            xp, self, dim, int(unbiased), keepdim
        )
    )


for _name in ("var", "std", "var_mean", "std_mean"):
    _declare_variance(_name, _name.startswith("std"), _name.endswith("mean"))


@aten("logsumexp special_logsumexp", widen=True, seconds_per_element=4e-9)
def _log_sum_exp(xp: Any, self: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    self = floating(self)
    if not self.size:
        return xp.log(sum_(xp, self, dim, keepdim))
    peak = _largest(xp, self.real, dim, True)
    peak = xp.where(xp.isinf(peak), 0, peak)
    total = sum_(xp, xp.exp(self - peak), dim, keepdim)
    return xp.log(total) + peak.reshape(total.shape)


@aten("linalg_vector_norm", seconds_per_element=2e-9)
def vector_norm(
    xp: Any, self: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    self = self if dtype is None else as_dtype(self, dtype)
    sizes = abs(widened(self))
    if ord == 2:
        result = xp.sqrt(sum_(xp, sizes * sizes, dim, keepdim))
    elif math.isinf(ord):
        result = (_largest if ord > 0 else _smallest)(xp, sizes, dim, keepdim)
    elif ord == 0:
        result = sum_(xp, sizes != 0, dim, keepdim)
    else:
        result = sum_(xp, sizes**ord, dim, keepdim) ** (1 / ord)
    return result.astype(sizes.dtype if self.dtype.kind == "c" else self.dtype, copy=False)


@aten("norm.Scalar", schema("self", p=2))
@aten("norm.ScalarOpt_dim", schema("self p dim", keepdim=False))
@aten("norm.ScalarOpt_dim_dtype", schema("self p dim keepdim dtype"))
def _p_norm(xp: Any, self: Tensor, p: Any, *rest: Any) -> Tensor:
    return vector_norm(xp, self, 2 if p is None else p, *rest)


_MATRIX_OPTIONS = {"dim": [-2, -1], "keepdim": False, "dtype": None}


@aten("linalg_matrix_norm.str_ord", schema("self", ord="fro", **_MATRIX_OPTIONS))
@aten("linalg_matrix_norm", schema("self ord", **_MATRIX_OPTIONS))
@aten("linalg_norm.ord_str", schema("self ord", dim=None, keepdim=False, dtype=None))
@aten("linalg_norm", schema("self", ord=None, dim=None, keepdim=False, dtype=None))
def norm(xp: Any, self: Tensor, ord: Any, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    over = axes(dim, self.ndim)
    if ord in (None, "fro") or len(over) != 2:
        return _p_norm(xp, self, None if ord == "fro" else ord, dim, keepdim, dtype)
    self = self if dtype is None else as_dtype(self, dtype)
    result = numpy_linalg.norm(xp, widened(self), ord, over, keepdim)
    return result.astype(self.real.dtype, copy=False)


def _declare_cumulative(name: str) -> Callable[..., Tensor]:
    @aten(name, in_place=True, seconds_per_element=3e-9)
    def kernel(xp: Any, self: Tensor, dim: int, dtype: Any = None) -> Tensor:
        dtype = _accumulated_as(self, dtype)
        terms = xp.atleast_1d(widened(as_dtype(self, dtype)))
        precision = np.float64 if terms.dtype == np.float32 else None  # As PyTorch's on the CPU.
        result = getattr(terms, name)(axis=axis(dim, self.ndim), dtype=precision)
        return result.astype(dtype, order="C", copy=False).reshape(self.shape)

    return kernel


cumulative_sum = _declare_cumulative("cumsum")
_declare_cumulative("cumprod")


def scan(arrays: list[Tensor], dim: int, combine: Callable[..., list[Tensor]]) -> list[Tensor]:
    """Running results of `combine(*earlier, *later)`, by doubling: CuPy accumulates only sums."""
    arrays, reach = [array.copy() for array in arrays], 1
    while reach < arrays[0].shape[dim]:
        earlier, later = along(dim, slice(-reach)), along(dim, slice(reach, None))
        combined = combine(*(array[part] for part in (earlier, later) for array in arrays))
        for array, update in zip(arrays, combined, strict=True):
            array[later] = update
        reach *= 2
    return arrays


def _declare_cumulative_extreme(name: str, beats: str) -> None:
    @aten(name, widen=True, seconds_per_element=2e-8)
    def kernel(xp: Any, self: Tensor, dim: int) -> tuple[Tensor, ...]:
        def combine(old: Tensor, old_at: Tensor, new: Tensor, new_at: Tensor) -> list[Tensor]:
            wins = getattr(xp, beats)(new, old) | (new != new)
            return [xp.where(wins, new, old), xp.where(wins, new_at, old_at)]

        x, dim = xp.atleast_1d(self), axis(dim, self.ndim)
        positions = xp.broadcast_to(on_axis(xp.arange(x.shape[dim]), dim, x.ndim), x.shape)
        return tuple(result.reshape(self.shape) for result in scan([x, positions], dim, combine))


_declare_cumulative_extreme("cummax", "greater_equal")
_declare_cumulative_extreme("cummin", "less_equal")


@aten("logcumsumexp", widen=True, seconds_per_element=5e-8)
def _log_cumsum_exp(xp: Any, self: Tensor, dim: int) -> Tensor:
    result, dim = xp.atleast_1d(self), axis(dim, self.ndim)
    if self.dtype.kind == "c":  # In turn, since the order decides the logarithm's branch.
        result = result.copy()
        for before, here in itertools.pairwise(xp.moveaxis(result[..., None], dim, 0)):
            here[...] = log_add_exp(xp, here, before)
    else:
        (result,) = scan([result], dim, lambda a, b: [xp.logaddexp(a, b)])
    return result.reshape(self.shape)


aten("_is_all_true")(lambda xp, self: self.all())
aten("_is_any_true")(lambda xp, self: self.any())
aten("frobenius_norm.dim")(lambda xp, self, dim, keepdim=False: _p_norm(xp, self, 2, dim, keepdim))


@aten("sum_to_size", views=("self",))
def _sum_to_size(xp: Any, self: Tensor, size: list[int]) -> Tensor:
    wanted = (None,) * (self.ndim - len(size)) + tuple(size)
    over = [dim for dim, count in enumerate(wanted) if count != self.shape[dim]]
    return (sum_(xp, self, over) if over or not size else self).reshape(size)


aten("dist", promote=2, widen=True)(lambda xp, self, other, p=2: vector_norm(xp, self - other, p))


@aten("renorm", in_place=True, widen=True)
def _limit_norms(xp: Any, self: Tensor, p: Any, dim: int, maxnorm: Any) -> Tensor:
    others = [i for i in range(self.ndim) if i != axis(dim, self.ndim)]
    norms = vector_norm(xp, self, p, others, True)
    return self * xp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@aten("embedding_renorm", in_place=True, widen=True)
def _limit_rows(
    xp: Any, self: Tensor, indices: Tensor, max_norm: float, norm_type: float
) -> Tensor:
    check_indices(xp, indices, len(self))
    result, rows = self.copy(), indices.reshape(-1)
    result[rows] = _limit_norms(xp, self[rows], norm_type, 0, max_norm)
    return result
