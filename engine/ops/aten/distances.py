"""Distances, similarities and the losses that a model may return beside its answer."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.activations import log_sigmoid, log_softmax
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.indexing import gather
from anabranch.engine.ops.aten.reductions import mean, sum_, vector_norm
from anabranch.engine.ops.aten.rules import (
    Tensor,
    as_dtype,
    floating,
    on_axis,
    result_type,
    widened,
)

_NONE, _MEAN, _SUM = range(3)
_BLOCK = 1 << 22  # Differences held at a time.
_WIDE: dict[str, Any] = {"widen": True, "seconds_per_element": 4e-9}
_PAIR: dict[str, Any] = {"promote": 2, **_WIDE}


@aten("_cdist_forward", schema("x1 x2 p compute_mode"), widen=True, seconds_per_element=2e-8)
@aten("cdist", widen=True, seconds_per_element=2e-8)
def _distances(xp: Any, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    rows, columns = x1.shape[-2], x2.shape[-2]
    if p == 2 and (compute_mode == 1 or (not compute_mode and max(rows, columns) > 25)):
        squares = (x1 * x1).sum(axis=-1)[..., None] + (x2 * x2).sum(axis=-1)[..., None, :]
        return xp.sqrt(xp.maximum(squares - 2 * (x1 @ x2.swapaxes(-1, -2)), 0))
    result = xp.empty((*np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), rows, columns), x1.dtype)
    step = max(_BLOCK * rows // max(result.size * x1.shape[-1], 1), 1)
    for start in range(0, rows, step):
        differences = x1[..., start : start + step, None, :] - x2[..., None, :, :]
        result[..., start : start + step, :] = vector_norm(xp, differences, p, -1)
    return result


aten("_euclidean_dist", **_WIDE)(lambda xp, x1, x2: _distances(xp, x1, x2, 2, 1))


@aten("pdist _pdist_forward", widen=True, seconds_per_element=2e-8)
def _distances_within(xp: Any, self: Tensor, p: float = 2.0) -> Tensor:
    pairs = tuple(map(xp.asarray, np.triu_indices(len(self), 1)))
    return _distances(xp, self, self, p, 2)[pairs]


aten("pairwise_distance", **_PAIR)(
    lambda xp, x1, x2, p=2.0, eps=1e-6, keepdim=False: vector_norm(
        xp, floating(x1 - x2) + eps, p, -1, keepdim
    )
)


@aten("cosine_similarity", **_PAIR)
def _cosine(xp: Any, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    one, other = (
        x / xp.maximum(vector_norm(xp, x, 2, dim, True), eps) for x in xp.broadcast_arrays(x1, x2)
    )
    return sum_(xp, one * other, dim)


def _reduced(xp: Any, losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return (mean if reduction == _MEAN else sum_)(xp, losses, None)


@aten("smooth_l1_loss", **_PAIR)
def _smooth_l1(
    xp: Any, self: Tensor, target: Tensor, reduction: int = 1, beta: Any = 1.0
) -> Tensor:
    gap = abs(self - target)
    return _reduced(xp, xp.where(gap < beta, gap * gap / 2 / beta, gap - beta / 2), reduction)


aten("huber_loss", **_WIDE)(
    lambda xp, self, target, reduction=1, delta=1.0: (
        _smooth_l1(xp, self, as_dtype(target, self.dtype), reduction, delta) * delta
    )
)
aten("l1_loss", **_PAIR)(
    lambda xp, self, target, reduction=1: _reduced(xp, abs(self - target), reduction)
)
aten("mse_loss", **_PAIR)(
    lambda xp, self, target, reduction=1: _reduced(xp, (self - target) ** 2, reduction)
)


@aten("binary_cross_entropy", **_WIDE)
def _binary_entropy(
    xp: Any, self: Tensor, target: Tensor, weight: Tensor = None, reduction: int = 1
) -> Tensor:
    yes, no = xp.maximum(xp.log(self), -100), xp.maximum(xp.log1p(-self), -100)
    losses = (target - 1) * no - target * yes
    return _reduced(xp, losses if weight is None else losses * weight, reduction)


@aten("binary_cross_entropy_with_logits", seconds_per_element=4e-9)
def _binary_entropy_of_logits(
    xp: Any,
    self: Tensor,
    target: Tensor,
    weight: Tensor = None,
    pos_weight: Tensor = None,
    reduction: int = 1,
) -> Tensor:
    dtype, self, target = target.dtype, widened(self), widened(target)
    if pos_weight is not None and pos_weight.dtype.kind in "iu":
        pos_weight = (pos_weight - 1).astype(target.dtype) + 1  # It wraps round in PyTorch too.
    positive = target if pos_weight is None else target * widened(pos_weight)
    losses = (target - 1) * log_sigmoid(xp, -self) - positive * log_sigmoid(xp, self)
    losses = losses if weight is None else losses * widened(weight)
    return _reduced(xp, losses, reduction).astype(dtype, copy=False)


def _by_class(log_probabilities: Tensor, weight: Tensor) -> tuple[Tensor, int]:
    dim = min(log_probabilities.ndim - 1, 1)
    if weight is None:
        return -log_probabilities, dim
    return -log_probabilities * on_axis(weight, dim, log_probabilities.ndim), dim


@aten("nll_loss nll_loss_nd", **_WIDE)
def _negative_log_likelihood(
    xp: Any,
    self: Tensor,
    target: Tensor,
    weight: Tensor = None,
    reduction: int = 1,
    ignore_index: int = -100,
    *,
    smoothing: float = 0.0,
) -> Tensor:
    (costs, dim), counted = _by_class(self, weight), target != ignore_index
    classes = xp.where(counted, target, 0)
    losses = gather(xp, costs, dim, xp.expand_dims(classes, dim)).squeeze(dim)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * costs.mean(axis=dim)
    losses = xp.where(counted, losses, 0)
    if reduction != _MEAN:
        return _reduced(xp, losses, reduction)
    shares = counted if weight is None else weight.take(classes) * counted
    return losses.sum() / shares.sum().astype(self.dtype)


@aten("cross_entropy_loss", seconds_per_element=4e-9)
def _cross_entropy(
    xp: Any,
    self: Tensor,
    target: Tensor,
    weight: Tensor = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    logs = log_softmax(xp, widened(self), min(self.ndim - 1, 1))
    scales = None if weight is None else widened(weight)
    if target.shape != self.shape:
        losses = _negative_log_likelihood(
            xp, logs, target, scales, reduction, ignore_index, smoothing=label_smoothing
        )
        return as_dtype(losses, self.dtype)
    dtype = result_type(*(x for x in (self, target, weight) if x is not None))
    costs, dim = _by_class(logs, scales)
    smoothed = widened(target) * (1 - label_smoothing) + label_smoothing / self.shape[dim]
    return as_dtype(_reduced(xp, sum_(xp, costs * smoothed, dim), reduction), dtype)


@aten("kl_div", **_PAIR)
def _divergence(
    xp: Any, self: Tensor, target: Tensor, reduction: int = 1, log_target: bool = False
) -> Tensor:
    if log_target:
        return _reduced(xp, xp.exp(target) * (target - self), reduction)
    losses = xp.where(target == 0, 0, target * xp.log(target)) - target * self
    return _reduced(xp, losses, reduction)
