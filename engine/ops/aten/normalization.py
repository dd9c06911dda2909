"""Normalisation layers.

In training mode `batch_norm` and `instance_norm` use the statistics of their input, and leave
the running ones alone: to declare that write would make all runs in eval mode take turns.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.reductions import centred, row_sums, sum_
from anabranch.engine.ops.aten.rules import (
    Tensor,
    as_dtype,
    as_rows,
    axis,
    is_integral,
    on_axis,
    widened,
)

_NORM: dict[str, Any] = {"widen": True, "seconds_per_element": 2e-9}
_BATCH = "input weight bias running_mean running_var"
# A mean this many deviations from zero is subtracted first, which costs a pass but keeps digits.
FAR_MEAN = 64
Triple = tuple[Tensor, Tensor, Tensor]


def _row_means(xp: Any, rows: Tensor, squared: bool = False) -> Tensor:
    width = max(rows.shape[1], 1)
    if xp is np and rows.dtype.kind != "c":
        return row_sums(rows, squared) / width
    return (rows * rows if squared else rows).sum(axis=1, keepdims=True) / width


def _standardize(xp: Any, rows: Tensor, eps: float) -> Triple:
    """Each row with mean 0 and variance 1, and columns of the means and the inverse deviations."""
    mean = _row_means(xp, rows)
    result = rows - mean
    rounding = _row_means(xp, result)  # Of the first mean. It may exceed the row's spread.
    result -= rounding
    scale = 1 / xp.sqrt(_row_means(xp, result, squared=True) + eps)
    result *= scale
    return result, mean + rounding, scale


def _trailing_rows(input: Tensor, normalized_shape: list[int]) -> Tensor:
    if input.shape[input.ndim - len(normalized_shape) :] != tuple(normalized_shape):
        raise ValueError(f"expected a shape that ends in {normalized_shape}, got {input.shape}")
    return as_rows(input, len(normalized_shape))


def _affine(fresh: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight is not None:
        fresh *= weight
    if bias is not None:
        fresh += bias
    return fresh


def _affine_by_channel(fresh: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _affine(fresh, *(v if v is None else on_axis(v, 1, fresh.ndim) for v in (weight, bias)))


@aten("native_layer_norm", **_NORM)
def _layer_norm(
    xp: Any, input: Tensor, normalized_shape: list[int], weight: Tensor, bias: Tensor, eps: float
) -> Triple:
    rows, mean, scale = _standardize(xp, _trailing_rows(input, normalized_shape), eps)
    kept = input.shape[: input.ndim - len(normalized_shape)] + (1,) * len(normalized_shape)
    return _affine(rows.reshape(input.shape), weight, bias), mean.reshape(kept), scale.reshape(kept)


_LAYER = schema("input normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True)
aten("layer_norm", _LAYER, **_NORM)(lambda xp, *args: _layer_norm(xp, *args[:-1])[0])


@aten("rms_norm", **_NORM)
def _rms_norm(
    xp: Any, input: Tensor, normalized_shape: list[int], weight: Tensor = None, eps: Any = None
) -> Tensor:
    rows = _trailing_rows(input, normalized_shape)
    eps = np.finfo(input.dtype).eps if eps is None else eps
    scaled = rows * (1 / xp.sqrt(_row_means(xp, rows, squared=True) + eps))
    return _affine(scaled.reshape(input.shape), weight, None)


@aten("native_group_norm", schema("input weight bias N C HxW group eps"), **_NORM)
def _group_norm_with_statistics(
    xp: Any, input: Tensor, weight: Any, bias: Any, *rest: Any
) -> Triple:
    *_, groups, eps = rest
    batch, channels, *spatial = input.shape
    if channels % groups:
        raise ValueError(f"{channels} channels do not divide into {groups} groups")
    grouped = input.reshape(batch * groups, channels // groups * math.prod(spatial))
    rows, mean, scale = _standardize(xp, grouped, eps)
    result = _affine_by_channel(rows.reshape(input.shape), weight, bias)
    return result, mean.reshape(batch, groups), scale.reshape(batch, groups)


@aten("group_norm", ignores={"cudnn_enabled": True}, **_NORM)
def _group_norm(
    xp: Any, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _group_norm_with_statistics(xp, input, weight, bias, num_groups, eps)[0]


def _batch_statistics(xp: Any, input: Tensor) -> Triple:
    """The input less its channels' means, those means, and the variances."""
    others = (0, *range(2, input.ndim))
    count = max(math.prod(input.shape[dim] for dim in others), 1)
    deviation, mean = centred(xp, input, others)
    return deviation, mean.reshape(-1), sum_(xp, deviation * deviation, others) / count


@aten("native_batch_norm", **_NORM)
def _batch_norm(
    xp: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Triple:
    x, mean, variance = (
        _batch_statistics(xp, input) if training else (input, running_mean, running_var)
    )
    mean, variance = (as_dtype(v, x.dtype) if is_integral(v.dtype) else v for v in (mean, variance))
    inverse = 1 / xp.sqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    shift = bias
    if not training:
        is_far, near = abs(mean * inverse) > FAR_MEAN, mean
        if xp is not np or is_far.any():  # A device cannot tell without a wait.
            x, near = x - on_axis(xp.where(is_far, mean, 0), 1, x.ndim), xp.where(is_far, 0, mean)
        shift = -near * scale if bias is None else bias - near * scale
    result = _affine_by_channel(x * on_axis(scale, 1, input.ndim), None, shift)
    saved = (mean, inverse) if training else (xp.empty(0, input.dtype), xp.empty(0, input.dtype))
    return result.astype(input.dtype, order="C", copy=False), *saved


aten("batch_norm", schema(f"{_BATCH} training momentum eps cudnn_enabled"), **_NORM)(
    lambda xp, *args: _batch_norm(xp, *args[:-1])[0]
)
aten("_native_batch_norm_legit_no_training", schema(f"{_BATCH} momentum eps"), **_NORM)(
    lambda xp, *args: _batch_norm(xp, *args[:5], *(False, *args[5:]))
)
aten(
    "_native_batch_norm_legit.no_stats", schema("input weight bias training momentum eps"), **_NORM
)(lambda xp, *args: _batch_norm(xp, *args[:3], *(None, None, *args[3:])))


@aten("_native_batch_norm_legit_functional", schema(f"{_BATCH} training momentum eps"))
def _batch_norm_with_update(xp: Any, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *vectors, training, momentum, _ = args
    wide: Any = [widened(x) if hasattr(x, "dtype") else x for x in (input, *args)]
    result, *saved = _batch_norm(xp, *wide)
    running = wide[3:5]
    if training:
        _, mean, variance = _batch_statistics(xp, wide[0])
        count = input.size // input.shape[1]
        seen = (mean, variance * count / (count - 1))
        running = [old + momentum * (new - old) for old, new in zip(running, seen, strict=True)]
    return (
        result.astype(input.dtype, copy=False),
        *(statistic.astype(vectors[2].dtype, copy=False) for statistic in saved),
        *(new.astype(vectors[2].dtype) for new in running),
    )


@aten(
    "_native_batch_norm_legit",
    schema(f"{_BATCH} training momentum eps"),
    writes=("running_mean", "running_var"),
)
def _batch_norm_updating(xp: Any, *args: Any) -> tuple[Tensor, ...]:
    *results, args[3][...], args[4][...] = _batch_norm_with_update(xp, *args)
    return tuple(results)


@aten("instance_norm", schema(f"{_BATCH} use_input_stats momentum eps cudnn_enabled"), **_NORM)
def _instance_norm(xp: Any, input: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    mean, variance, use_input_stats, _, eps, _ = rest
    if use_input_stats:
        return _group_norm(xp, input, input.shape[1], weight, bias, eps)
    return _batch_norm(xp, input, weight, bias, mean, variance, False, 0, eps)[0]


@aten("_weight_norm_interface")
def _weight_norm(xp: Any, v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    # Here -1 stands for the whole tensor, and not for the last axis.
    others = tuple(i for i in range(v.ndim) if dim == -1 or i != axis(dim, v.ndim))
    wide = widened(v)
    norm = xp.sqrt(sum_(xp, wide * wide, others, True) if others else wide * wide)
    return (wide * (widened(g) / norm)).astype(v.dtype, copy=False), norm


aten("_weight_norm", **_NORM)(lambda xp, v, g, dim=0: _weight_norm(xp, v, g, dim)[0])
