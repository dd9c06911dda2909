"""The formulas of the operators that only NumPy has, or for which it has rules of its own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.kernels.formulas import BOOL, REALS, Element
from anabranch.engine.kernels.operators import SAME_SHAPE
from anabranch.engine.kernels.sites import RULES, Rule, Site, rank_of, require, rule_for
from anabranch.engine.ops.numpy_elements import TAKES_ROOTS

_DOUBLE = REALS[1]
_MULTIPLIED = 4  # Each multiplication rounds, so a higher power of a float is left to `power`.
_EXACT_DECIMALS = 10  # Beyond that, a power of ten is not exact in float32.
REDUCERS: set[str] = set()


def _on_integers(op: str, name: str) -> None:
    @rule_for(name)
    def apply(site: Site, x: Any, y: Any, /) -> Any:
        require(site.dtype.kind in "biu")
        return site.number(x).apply(op, y)


def _on_truths(op: str) -> None:
    rule_for(f"logical_{op}")(lambda site, x, /, *others: site.number(x).apply(op, *others))


for _op in ("and", "or", "xor"):
    _on_integers(_op, f"bitwise_{_op}")
for _op in ("left_shift", "right_shift"):
    _on_integers(_op, _op)
for _op in ("and", "or", "xor", "not"):
    _on_truths(_op)


@rule_for("invert")
def _invert(site: Site, x: Any, /) -> Any:
    return site.number(x).apply("not" if site.dtype == BOOL else "invert")


@rule_for("sign")
def _sign(site: Site, x: Any, /) -> Any:
    require(site.half is None or site.half == np.float16)  # bfloat16 keeps a zero's sign.
    x, dtype = site.number(x), site.dtype
    result = (x > 0).choose(1, x.apply("equal", 0).choose(0, x, dtype), dtype)
    return result if dtype.kind == "u" else (x < 0).choose(-1, result, dtype)


def _divided(site: Site, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """For floats: the operands, and what is left of a quotient that is rounded towards zero."""
    require(site.half is None)
    x, y = site.real(x), site.real(y)
    return x, y, x.apply("fmod", y)


def _is_across_zero(rest: Any, y: Any) -> Any:
    return rest.apply("not_equal", 0).apply("and", (y < 0).apply("xor", rest < 0))


@rule_for("remainder")
def _remainder(site: Site, x: Any, y: Any, /) -> Any:
    if site.dtype.kind != "f":
        return site.number(x).apply("remainder", y)
    x, y, rest = _divided(site, x, y)
    return _is_across_zero(rest, y).choose(rest + y, rest, x.dtype).apply("copysign", y)


@rule_for("floor_divide")
def _floor_divide(site: Site, x: Any, y: Any, /) -> Any:
    if site.dtype.kind != "f":
        return site.number(x).apply("floor_divide", y)
    x, y, rest = _divided(site, x, y)
    near = (x - rest) / y - site.real(_is_across_zero(rest, y))
    whole = near.apply("floor")
    whole = (near - whole > 0.5).choose(whole + 1, whole, x.dtype)
    return y.apply("equal", 0).choose(x / y, whole.apply("copysign", x / y), x.dtype)


@rule_for("around round")
def _round(site: Site, x: Any, /, decimals: Any = 0) -> Any:
    require(site.half is None and type(decimals) is int and 0 <= decimals <= _EXACT_DECIMALS)
    x, scale = site.real(x), 10.0**decimals
    return (x * scale).apply("rint") / scale if decimals else x.apply("rint")


def _hyperbolic(x: Any, near: Any) -> Any:
    """`near`, unless `x` is so far from zero that its exponential might overflow first."""
    root = (x.apply("absolute") / 2).apply("exp")
    return (x.apply("absolute") > 40).choose(root / 2 * root, near, x.dtype)


@rule_for("sinh")
def _sinh(site: Site, x: Any, /) -> Any:
    less = site.real(x).apply("absolute").apply("expm1")
    return _hyperbolic(site.real(x), (less + less / (less + 1)) / 2).apply("copysign", x)


@rule_for("cosh")
def _cosh(site: Site, x: Any, /) -> Any:
    power = site.real(x).apply("absolute").apply("exp")
    return _hyperbolic(site.real(x), (power + 1 / power) / 2)


def _size(site: Site, x: Any) -> Any:
    (x,) = site.compared(x)
    require(x.dtype in REALS)
    return x.apply("absolute")


def _in_doubles(site: Site, op: str, *items: Any) -> Any:
    """These need more digits than their result has, and the kernels have them for doubles."""
    first, *others = (site.cast(site.real(item), _DOUBLE) for item in items)
    return site.real(first.apply(op, *others))


def _cosine(x: Any) -> Any:
    """Of the angle whose sine is `x`."""
    return ((1 - x) * (1 + x)).apply("sqrt")


def _degrees(site: Site, x: Any, /) -> Any:
    return site.real(x) * (site.dtype.type(180) / site.dtype.type(math.pi))


def _radians(site: Site, x: Any, /) -> Any:
    return site.real(x) * (site.dtype.type(math.pi) / site.dtype.type(180))


_FORMULAS: dict[str, Rule] = {
    "arccos": lambda site, x, /: _cosine(site.real(x)).apply("arctan2", x),
    "arcsin": lambda site, x, /: site.real(x).apply("arctan2", _cosine(site.real(x))),
    "arctan": lambda site, x, /: site.real(x).apply("arctan2", 1),
    "arctan2": lambda site, y, x, /: site.real(y).apply("arctan2", x),
    "copy ndarray.copy positive": lambda site, x, /: site.number(x),
    "copysign": lambda site, x, y, /: site.real(x).apply("copysign", y),
    "deg2rad radians": _radians,
    "degrees rad2deg": _degrees,
    "exp2": lambda site, x, /: _in_doubles(site, "power", 2, x),
    "hypot": lambda site, x, y, /: site.real(x).apply("hypot", y),
    "isfinite": lambda site, x, /: _size(site, x) < math.inf,
    "isinf": lambda site, x, /: _size(site, x).apply("equal", math.inf),
    "log10": lambda site, x, /: _in_doubles(site, "log10", x),
    "log2": lambda site, x, /: _in_doubles(site, "log2", x),
    "tan": lambda site, x, /: site.real(x).apply("sin") / site.real(x).apply("cos"),
    "trunc": lambda site, x, /: site.real(x).apply("trunc"),
}
for _names, _formula in _FORMULAS.items():
    rule_for(_names)(_formula)


def multiplied(x: Any, exponent: int) -> Any:
    """A positive power, by squaring."""
    if exponent == 1:
        return x
    root = multiplied(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@rule_for("power")
def _power(site: Site, x: Any, exponent: Any, /) -> Any:
    x, is_known = site.number(x), type(exponent) in (int, float)
    if site.dtype not in REALS:  # NumPy refuses a negative exponent, so it must be known.
        require(is_known and 0 < exponent < 64)
        return multiplied(x, exponent)
    if is_known and exponent in range(1, _MULTIPLIED + 1):
        return multiplied(x, int(exponent))
    if is_known and exponent in (-1, -2, -3):
        return multiplied(1 / x, int(-exponent))
    if is_known and exponent == 0.5 and TAKES_ROOTS:
        return x.apply("sqrt")
    if is_known and exponent in (-1.5, -0.5, 0.5, 1.5, 2.5):
        # A power of minus zero or minus infinity is positive, unlike their roots.
        x = x.apply("equal", -math.inf).choose(math.inf, x, x.dtype) + 0
        root = x.apply("sqrt")
        if exponent < 0:
            return 1 / root / x if exponent < -1 else 1 / root
        return root if exponent < 1 else multiplied(x, int(exponent)) * root
    result = _in_doubles(site, "power", x, exponent)
    if is_known or rank_of(site.node.arguments["1"]) or not TAKES_ROOTS:
        return result
    return site.real(exponent).apply("equal", 0.5).choose(x.apply("sqrt"), result, x.dtype)


def _reduction(names: str, formula: Rule, rounds_once: bool = False) -> None:
    REDUCERS.update(f"numpy.{name}" for name in names.split())

    def reduce(site: Site, x: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
        require(isinstance(x, Element) and type(keepdims) is bool)
        if site.half is not None:  # NumPy rounds after each step of the others, and in bfloat16.
            require(site.half == np.float16 and rounds_once)
            return formula(site, site.row(x, axis, keepdims))
        site.cover(axis)
        return formula(site, x)

    for name in names.split():
        if name.endswith(".reduce"):  # Its axis is 0 by default.
            rule_for(name)(
                lambda site, x, /, axis=0, *, keepdims=False: reduce(
                    site, x, axis, keepdims=keepdims
                )
            )
        else:
            rule_for(name)(reduce)


def _variance(site: Site, x: Any) -> Any:
    centred = site.real(x) - site.real(x).mean()
    return (centred * centred).mean()


def _product(site: Site, x: Any) -> Any:
    # In another order, one part could overflow and another underflow.
    require(site.dtype not in REALS or len(x.builder.row) == 1)
    return site.number(x).apply("prod")


_reduction("sum add.reduce", lambda site, x: site.number(x).apply("sum"), True)
_reduction("max amax maximum.reduce", lambda site, x: site.number(x).apply("max"), True)
_reduction("min amin minimum.reduce", lambda site, x: site.number(x).apply("min"), True)
_reduction("mean", lambda site, x: site.real(x).mean(), True)
_reduction("any logical_or.reduce", lambda site, x: site.number(x).apply("max"))
_reduction("all logical_and.reduce", lambda site, x: site.number(x).apply("min"))
_reduction("count_nonzero", lambda site, x: site.number(site.cast(x, BOOL)).apply("sum"))
_reduction("prod multiply.reduce", _product)
_reduction("var", _variance)
_reduction("std", lambda site, x: _variance(site, x).apply("sqrt"))


def _same_shape(site: Site, result: Any, written: Any, /) -> Any:
    written.apply("whole")
    return result


RULES[SAME_SHAPE] = _same_shape


def _is_mask(site: Site) -> bool:
    array, index = (site.node.arguments[name] for name in "01")
    mask = tensor_of(index)
    return bool(mask and mask.dtype == BOOL and 0 < rank_of(index) == rank_of(array))


@rule_for("ndarray.__getitem__")
def _select(site: Site, x: Any, mask: Any, /) -> Any:
    """Only for the value of a store under the same mask, which picks these elements again."""
    require(_is_mask(site))
    return x.apply("whole")


@rule_for("ndarray.__setitem__")
def _store(site: Site, target: Any, index: Any, value: Any, /) -> Any:
    given = site.node.arguments["2"]
    if not rank_of(given) and site.dtype.kind in "iu":
        # What NumPy makes of a single number that does not fit depends on the kind of index.
        dtype = getattr(tensor_of(given) or given, "dtype", None)
        require(dtype is None or np.can_cast(dtype, site.dtype))
        require(not isinstance(value, Element) or value.dtype.kind != "f")
    if index is ...:
        require(rank_of(given) <= len(site.shape))
        return site.number(value)
    require(_is_mask(site))
    mask = index.apply("whole")
    mask.builder.mask = mask.index
    return mask.choose(value, target.apply("whole"), site.dtype)
