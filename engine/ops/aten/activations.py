"""Activation functions, and softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops.aten import special
from anabranch.engine.ops.aten.declaring import alias, aten, schema
from anabranch.engine.ops.aten.elementwise import clamp
from anabranch.engine.ops.aten.pointwise import pointwise
from anabranch.engine.ops.aten.reductions import sum_
from anabranch.engine.ops.aten.rules import (
    FLOAT32,
    Tensor,
    axis,
    contiguous,
    is_integral,
    literal,
    on_axis,
    widened,
)


@pointwise("relu", seconds_per_element=1e-9)
def relu(xp: Any, self: Tensor, *, out: Tensor = None) -> Tensor:
    larger = elements.ufunc("maximum", xp)
    return larger(self.dtype.type(0), self, out=out)  # In this order, -0.0 stays.


@pointwise("gelu")
def gelu(xp: Any, self: Tensor, approximate: str = "none", *, out: Tensor = None) -> Tensor:
    if approximate == "none":
        return special.gelu(xp, self, out)
    if approximate != "tanh":
        raise ValueError(f"GELU's approximation is 'none' or 'tanh', not {approximate!r}")
    inner = self * self
    inner *= 0.044715 * math.sqrt(2 / math.pi)
    inner += math.sqrt(2 / math.pi)
    inner *= self
    result = xp.tanh(inner)
    result += 1
    result *= 0.5
    result *= self
    return result


def _one_plus_exp_of_minus(xp: Any, x: Tensor) -> Tensor:
    result = xp.exp(-x)
    result += 1
    return result


@pointwise("sigmoid", to_float=True)
def sigmoid(xp: Any, self: Tensor, *, out: Tensor = None) -> Tensor:
    return xp.divide(1, _one_plus_exp_of_minus(xp, self), out=out)


@pointwise("silu")
def _silu(xp: Any, self: Tensor, *, out: Tensor) -> Tensor:
    return xp.divide(self, _one_plus_exp_of_minus(xp, self), out=out)


@pointwise("elu")
def _elu(xp: Any, self: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return xp.where(self >= 0, self * scale, xp.expm1(self * input_scale) * (alpha * scale))


@pointwise("softplus", in_place=False)
def _softplus(xp: Any, self: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    scaled = self * beta
    return xp.where(scaled > threshold, self, xp.log1p(xp.exp(scaled)) / beta)


def _limit(value: Any, dtype: Any) -> Any:
    """On integers a limit loses its fraction first, and a negative one does not wrap round."""
    if is_integral(dtype) and (value := int(value)) < 0 and dtype.kind == "u":
        raise OverflowError(f"hardtanh on {dtype} cannot have the negative limit {value}")
    return literal(value, dtype)


@pointwise("hardtanh", checked="min_val max_val", check=_limit)
def _hardtanh(xp: Any, self: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    return clamp(xp, self, _limit(min_val, self.dtype), _limit(max_val, self.dtype))


@pointwise("threshold", checked="value")
def _threshold(xp: Any, self: Tensor, threshold: Any, value: Any) -> Tensor:
    return xp.where(self <= literal(threshold, self.dtype), literal(value, self.dtype), self)


@pointwise("leaky_relu")
def leaky_relu(xp: Any, self: Tensor, negative_slope: Any = 0.01) -> Tensor:
    return xp.where(self > 0, self, self * literal(negative_slope, self.dtype))


@pointwise("log_sigmoid", in_place=False)
def log_sigmoid(xp: Any, self: Tensor) -> Tensor:
    return xp.minimum(self, 0) - xp.log1p(xp.exp(-abs(self)))


pointwise("hardsigmoid")(lambda xp, self: clamp(xp, self + 3, 0, 6) / 6)
pointwise("hardswish")(lambda xp, self: self * clamp(xp, self + 3, 0, 6) / 6)
pointwise("mish")(lambda xp, self: self * xp.tanh(_softplus(xp, self)))
pointwise("relu6")(lambda xp, self: clamp(xp, self, 0, 6))
pointwise("selu")(lambda xp, self: _elu(xp, self, 1.6732632423543772, 1.0507009873554805))
pointwise("celu")(lambda xp, self, alpha=1.0: _elu(xp, self, alpha, 1, 1 / alpha))
pointwise("hardshrink", in_place=False)(
    lambda xp, self, lambd=0.5: xp.where(abs(self) <= lambd, 0, self)
)
pointwise("softshrink", in_place=False)(
    lambda xp, self, lambd=0.5: self - clamp(xp, self, -lambd, lambd)
)
pointwise("_prelu_kernel", 2, schema("self weight"), in_place=False)(leaky_relu)


@aten("prelu", widen=True)
def _prelu(xp: Any, self: Tensor, weight: Tensor) -> Tensor:
    slope = weight.reshape(()) if weight.size == 1 else on_axis(weight, 1, self.ndim)
    return leaky_relu(xp, self, slope)


@aten("glu", widen=True, seconds_per_element=2e-9)
def _glu(xp: Any, self: Tensor, dim: int = -1) -> Tensor:
    value, gate = xp.split(self, 2, axis(dim, self.ndim))
    return value * sigmoid(xp, gate)


def softmax(xp: Any, x: Tensor, dim: int) -> Tensor:
    weights = xp.exp(x - x.max(axis=dim, keepdims=True))
    weights /= sum_(xp, weights, dim, True)
    return weights


def log_softmax(xp: Any, x: Tensor, dim: int) -> Tensor:
    shifted = x - x.max(axis=dim, keepdims=True)
    shifted -= xp.log(sum_(xp, xp.exp(shifted), dim, True))
    return shifted


def _safe_softmax(xp: Any, x: Tensor, dim: int) -> Tensor:
    """A row that is masked throughout gives zeros."""
    floors = np.finfo(x.dtype)
    weights = xp.exp(x - xp.maximum(x.max(axis=dim, keepdims=True), floors.min))
    weights /= xp.maximum(sum_(xp, weights, dim, True), floors.tiny)
    return weights


def _declare_softmax(formula: Any, overloads: str, core_overload: str = "") -> None:
    @aten(overloads, seconds_per_element=4e-9)
    def kernel(xp: Any, self: Tensor, dim: int, dtype: Any = None) -> Tensor:
        self = self if dtype is None else self.astype(dtype, copy=False)
        if not self.size:
            return self.copy()
        result = formula(xp, xp.atleast_1d(widened(self)), axis(dim, self.ndim))
        return contiguous(result.astype(self.dtype, copy=False)).reshape(self.shape)

    aten(core_overload, schema("self dim half_to_float"), seconds_per_element=4e-9)(
        lambda xp, self, dim, to_float: kernel(xp, self, dim, FLOAT32 if to_float else None)
    )


_declare_softmax(softmax, "softmax.int", "_softmax")
_declare_softmax(log_softmax, "log_softmax.int", "_log_softmax")
_declare_softmax(_safe_softmax, "_safe_softmax")
alias("special_expit", "sigmoid")
alias("special_log_softmax", "log_softmax.int")
alias("special_softmax", "softmax.int")
