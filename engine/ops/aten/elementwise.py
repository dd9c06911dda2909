"""Arithmetic, comparisons and mathematical functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops.aten import special
from anabranch.engine.ops.aten.declaring import alias, aten, schema
from anabranch.engine.ops.aten.pointwise import both, pointwise, ufunc
from anabranch.engine.ops.aten.rules import (
    BOOL,
    FLOAT32,
    Tensor,
    as_dtype,
    filling,
    is_integral,
    limits,
    literal,
    result_type,
    widened,
)

_PAIR = "self other"
_CHEAP: dict[str, Any] = {"seconds_per_element": 1e-9}


def _scaled(operand: Tensor, alpha: Any) -> Tensor:
    return operand if alpha == 1 else operand * literal(alpha, operand.dtype)


@pointwise(both("add"), 2, checked="alpha", **_CHEAP)
def _add(xp: Any, self: Tensor, other: Tensor, alpha: Any = 1, *, out: Tensor) -> Tensor:
    return xp.add(self, _scaled(other, alpha), out=out)


@pointwise(both("sub subtract"), 2, checked="alpha", **_CHEAP)
def _subtract(xp: Any, self: Tensor, other: Tensor, alpha: Any = 1, *, out: Tensor) -> Tensor:
    return xp.subtract(self, _scaled(other, alpha), out=out)


@pointwise(both("rsub"), 2, checked="alpha", in_place=False, **_CHEAP)
def _subtract_from(xp: Any, self: Tensor, other: Tensor, alpha: Any = 1, *, out: Tensor) -> Tensor:
    return xp.subtract(other, _scaled(self, alpha), out=out)


def _divisor(other: Tensor) -> Tensor:
    if is_integral(other.dtype) and other.size:
        fail_if((other == 0).any(), ZeroDivisionError("integer division by zero"))
    return other


@pointwise("floor_divide floor_divide.Scalar", 2, in_place=both("floor_divide_"))
def _floor_divide(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    return elements.ufunc("floor_divide", xp)(self, _divisor(other))


@pointwise("remainder.Scalar_Tensor", 2, in_place=False)
@pointwise(both("remainder"), 2)
def _remainder(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    if is_integral(self.dtype):
        return xp.remainder(self, _divisor(other))
    rest = xp.fmod(self, other)  # Unlike in NumPy, a zero has the sign of `self`.
    return xp.where((rest != 0) & ((rest < 0) != (other < 0)), rest + other, rest)


@pointwise(both("fmod"), 2)
def _truncated_rest(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    return elements.ufunc("fmod", xp)(self, _divisor(other))


@aten("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode", in_place=True)
def _divide_rounding(xp: Any, self: Tensor, other: Any, rounding_mode: str | None) -> Tensor:
    dtype = result_type(self, other)
    if rounding_mode is None and is_integral(dtype):
        dtype = FLOAT32
    self, other = widened(as_dtype(self, dtype)), widened(as_dtype(other, dtype))
    if rounding_mode is None:
        result = xp.divide(self, other)
    elif rounding_mode == "floor":
        result = _floor_divide(xp, self, other)
    elif rounding_mode != "trunc":
        raise ValueError(f"the rounding mode is 'floor', 'trunc' or None, not {rounding_mode!r}")
    elif is_integral(dtype):
        result = (self - _truncated_rest(xp, self, other)) // other
    else:
        result = xp.trunc(self / other)
    return result.astype(dtype, copy=False)


@pointwise(
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", 2, checked="exponent", in_place=both("pow_")
)
def _power(xp: Any, self: Tensor, exponent: Tensor, *, out: Tensor) -> Tensor:
    is_number = isinstance(exponent, np.generic)
    if is_number and exponent == 2:
        return xp.multiply(self, self, out=out)
    if is_number and exponent == 3:  # As in GELU. NumPy's power is some fifty times slower.
        return xp.multiply(self * self, self, out=out)
    if is_number and exponent in (0.5, -0.5):
        return xp.sqrt(self) if exponent > 0 else 1 / xp.sqrt(self)
    if self.dtype == BOOL:
        return self | ~exponent
    if self.dtype.kind != "i":
        return xp.power(self, exponent, out=out)
    if is_number and exponent < 0:
        raise ValueError("an integer tensor cannot be raised to a negative integer power")
    is_fraction = (exponent < 0) & (abs(self) != 1)
    # Of a negative exponent only the parity counts, and the lowest has no absolute value.
    exponent = exponent if is_number else xp.maximum(exponent, exponent & 1)
    return xp.power(self, exponent) * ~is_fraction


@pointwise("clamp clamp.Tensor clip clip.Tensor", 3, checked="min max", **_CHEAP)
def clamp(xp: Any, self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp needs a minimum or a maximum")
    # Of two zeros these give the second, and PyTorch keeps the sign of `self`.
    self = self if min is None else elements.ufunc("maximum", xp)(min, self)
    return self if max is None else elements.ufunc("minimum", xp)(max, self)


@pointwise("clamp_min clamp_min.Tensor", 2, checked="min", **_CHEAP)
def _clamp_below(xp: Any, self: Tensor, min: Any, *, out: Tensor) -> Tensor:
    return elements.ufunc("maximum", xp)(min, self, out=out)


@pointwise("clamp_max clamp_max.Tensor", 2, checked="max", **_CHEAP)
def _clamp_above(xp: Any, self: Tensor, max: Any, *, out: Tensor) -> Tensor:
    return elements.ufunc("minimum", xp)(max, self, out=out)


@aten("where.self where.ScalarOther where.ScalarSelf where.Scalar", seconds_per_element=2e-9)
def where(xp: Any, condition: Tensor, self: Any, other: Any) -> Tensor:
    dtype = result_type(self, other)
    choices = (widened(filling(choice, dtype)) for choice in (self, other))
    return xp.where(condition, *choices).astype(dtype, copy=False)


@aten(both("masked_fill"), in_place=True, seconds_per_element=2e-9)
def _masked_fill(xp: Any, self: Tensor, mask: Tensor, value: Any) -> Tensor:
    filled = xp.where(mask, widened(literal(value, self.dtype)), widened(self))
    return filled.astype(self.dtype, order="C", copy=False)


@aten("nan_to_num", in_place=True)
def _replace_non_finite(
    xp: Any, self: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Tensor:
    if is_integral(self.dtype):
        return self.copy("K")
    largest, wide = float(limits(self.dtype).max), widened(self)
    result = wide
    for found, given, default in (
        (xp.isnan(wide), nan, 0.0),
        (wide == math.inf, posinf, largest),
        (wide == -math.inf, neginf, -largest),
    ):
        result = xp.where(found, as_dtype(default if given is None else given, wide.dtype), result)
    return result.astype(self.dtype, copy=False)


aten("square", in_place=True, widen=True)(
    lambda xp, self: self.astype(np.int64) if self.dtype == BOOL else self * self
)
# Not pointwise, since a complex tensor gives a real one.
aten("abs absolute", in_place=True, widen=True)(lambda xp, self: xp.abs(self))


@pointwise(both("lerp"), 3)
def lerp(xp: Any, self: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """It steps from the nearer end, so that a weight of 1 gives `end` however far off `self` is."""
    is_near, gap = abs(weight) < 0.5, end - self
    if isinstance(is_near, np.bool_):
        return self + weight * gap if is_near else end + (weight - 1) * gap
    return xp.where(is_near, self + weight * gap, end + (weight - 1) * gap)


@pointwise("logit", to_float=True)
def _logit(xp: Any, self: Tensor, eps: float | None = None) -> Tensor:
    self = self if eps is None else clamp(xp, self, eps, 1 - eps)
    return xp.log(self / (1 - self))


def _declare_ignoring_nan(name: str) -> None:
    @pointwise(name, 2, in_place=False)
    def formula(xp: Any, self: Tensor, other: Tensor) -> Tensor:
        result = getattr(xp, name)(self, other)
        # Of two zeros, PyTorch on the CPU gives the first. NumPy's choice goes by their position.
        return xp.where(self == other, self, result) if xp is np else result


_declare_ignoring_nan("fmax")
_declare_ignoring_nan("fmin")


@pointwise("logaddexp", 2, in_place=False)
def log_add_exp(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    if self.dtype.kind != "c":
        return xp.logaddexp(self, other)
    is_less = self.real < other.real
    low, high = xp.where(is_less, self, other), xp.where(is_less, other, self)
    with np.errstate(all="ignore"):
        result = high + xp.log1p(xp.exp(low - high))
        infinite = xp.where(low.real < 0, low, xp.log(xp.exp(low) + xp.exp(high)))
    return xp.where(xp.isinf(low.real) & (low.real == high.real), infinite, result)


@pointwise("isclose", 2, predicate=True, in_place=False)
def _is_close(
    xp: Any,
    self: Tensor,
    other: Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    return xp.isclose(self, other, rtol, atol, equal_nan)


def _rounding(overloads: str, name: str) -> None:
    pointwise(overloads, **_CHEAP)(
        lambda xp, self: self.copy("K") if is_integral(self.dtype) else getattr(xp, name)(self)
    )


def _logical(name: str, arguments: str) -> None:
    def kernel(xp: Any, *operands: Tensor) -> Tensor:
        return getattr(xp, name)(*(as_dtype(operand, BOOL) for operand in operands))

    aten(name, schema(arguments), in_place=True)(kernel)


@pointwise("sign")
def _sign(xp: Any, self: Tensor) -> Tensor:
    return self.copy() if self.dtype == BOOL else (self > 0).astype(self.dtype) - (self < 0)


ufunc(both("mul multiply"), "multiply", _PAIR, **_CHEAP)
ufunc(both("div divide true_divide"), "divide", _PAIR, to_float=True, **_CHEAP)
ufunc("neg negative", "negative", **_CHEAP)
ufunc("bitwise_not", "invert", **_CHEAP)
ufunc("maximum max.other", "maximum", _PAIR, in_place=False, **_CHEAP)
ufunc("minimum min.other", "minimum", _PAIR, in_place=False, **_CHEAP)
ufunc("atan2 arctan2", "arctan2", _PAIR, to_float=True)
ufunc(both("copysign"), "copysign", _PAIR, to_float=True)
ufunc("hypot", "hypot", _PAIR, to_float=True)
for _name in ("gcd", "lcm"):
    ufunc(_name, _name, _PAIR)
ufunc("logaddexp2", "logaddexp2", _PAIR, in_place=False)
for _name in ("and", "or", "xor"):
    ufunc(both(f"bitwise_{_name} __{_name}__"), f"bitwise_{_name}", _PAIR, **_CHEAP)
    ufunc(f"bitwise_{_name}.Scalar_Tensor", f"bitwise_{_name}", _PAIR, in_place=False)
    _logical(f"logical_{_name}", _PAIR)
_logical("logical_not", "self")
for _name in ("left", "right"):
    _overloads = f"bitwise_{_name}_shift.Tensor bitwise_{_name}_shift.Tensor_Scalar"
    ufunc(f"{_overloads} {both(f'__{_name[0]}shift__')}", f"{_name}_shift", _PAIR)
ufunc(both("eq"), "equal", _PAIR, predicate=True, **_CHEAP)
ufunc(both("ne not_equal"), "not_equal", _PAIR, predicate=True, **_CHEAP)
ufunc(both("ge greater_equal"), "greater_equal", _PAIR, predicate=True, **_CHEAP)
ufunc(both("gt greater"), "greater", _PAIR, predicate=True, **_CHEAP)
ufunc(both("le less_equal"), "less_equal", _PAIR, predicate=True, **_CHEAP)
ufunc(both("lt less"), "less", _PAIR, predicate=True, **_CHEAP)
for _name in ("isfinite", "isinf", "isnan", "signbit"):
    ufunc(_name, _name, predicate=True, in_place=False, **_CHEAP)
for _name in ("cos", "cosh", "sin", "sinh", "tan", "tanh"):
    ufunc(_name, _name, to_float=True)
    ufunc(f"a{_name} arc{_name}", f"arc{_name}", to_float=True)
for _name in (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log10",
    "log1p",
    "log2",
    "sqrt",
    "deg2rad",
    "rad2deg",
):
    ufunc(_name, _name, to_float=True)
_rounding("ceil", "ceil")
_rounding("floor", "floor")
_rounding("round", "rint")
_rounding("trunc fix", "trunc")

pointwise("erf", to_float=True)(lambda xp, self: special.erf(self))
pointwise("erfc", to_float=True)(lambda xp, self: special.erfc(self))
pointwise("erfinv", to_float=True)(lambda xp, self: special.erfinv(xp, self))
pointwise("lgamma", to_float=True)(lambda xp, self: special.log_gamma(xp, self))
pointwise("reciprocal", to_float=True)(lambda xp, self: 1 / self)
pointwise("rsqrt", to_float=True)(lambda xp, self: 1 / xp.sqrt(self))
pointwise("sinc", to_float=True)(lambda xp, self: elements.sinc(xp, self))
pointwise("frac")(lambda xp, self: self - xp.trunc(self))
pointwise("round.decimals")(lambda xp, self, decimals: elements.rounded(xp, self, decimals))
pointwise("sgn")(lambda xp, self: xp.sign(self) if self.dtype.kind == "c" else _sign(xp, self))
pointwise("isneginf", predicate=True, in_place=False)(lambda xp, self: self == -math.inf)
pointwise("isposinf", predicate=True, in_place=False)(lambda xp, self: self == math.inf)
aten("isreal")(lambda xp, self: self.imag == 0)
aten("conj_physical", views=("self",))(
    lambda xp, self: xp.conj(self) if self.dtype.kind == "c" else self
)
aten("_conj_physical")(lambda xp, self: xp.conj(self) if self.dtype.kind == "c" else self.copy())
aten("frexp.Tensor", widen=True)(lambda xp, self: tuple(xp.frexp(self)))
pointwise("heaviside", 2)(lambda xp, self, values: xp.where(self == 0, values, self > 0))
pointwise(
    "xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self",
    2,
    to_float=True,
    in_place="xlogy_.Tensor xlogy_.Scalar_Other",
)(lambda xp, self, other: xp.where((self == 0) & ~xp.isnan(other), 0, self * xp.log(other)))
pointwise("ldexp.Tensor", 2, to_float=True, in_place="ldexp_")(
    lambda xp, self, other: self * xp.exp2(other)
)
pointwise("addcdiv", 3)(
    lambda xp, self, tensor1, tensor2, value=1: self + _scaled(tensor1, value) / tensor2
)
pointwise("addcmul", 3)(
    lambda xp, self, tensor1, tensor2, value=1: self + _scaled(tensor1, value) * tensor2
)


@aten("float_power.Tensor_Tensor float_power.Tensor_Scalar float_power.Scalar")
def _power_in_float64(xp: Any, self: Any, exponent: Any) -> Tensor:
    dtype = np.dtype(complex if result_type(self, exponent).kind == "c" else float)
    return xp.power(as_dtype(self, dtype), as_dtype(exponent, dtype))


for _name in ("erf", "erfc", "erfinv", "exp2", "expm1", "log1p", "logit", "sinc"):
    alias(f"special_{_name}", _name)
alias("special_gammaln", "lgamma")
alias("special_xlogy", "xlogy.Tensor")
alias("special_xlogy.self_scalar", "xlogy.Scalar_Self")
alias("special_xlogy.other_scalar", "xlogy.Scalar_Other")
