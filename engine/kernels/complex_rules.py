"""Complex arithmetic in terms of real and imaginary parts, with the roundings that NumPy makes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.engine.kernels.formulas import Element
from anabranch.engine.kernels.sites import Rule, Site, require

Parts = tuple[Any, Any]
RULES: dict[str, Rule] = {}  # For nodes that read or make complex numbers.
# These only move elements, so their usual rules serve.
MOVERS = frozenset(
    f"numpy.{name}"
    for name in ("astype", "copy", "ndarray.__getitem__", "ndarray.__setitem__", "ndarray.astype",
                 "ndarray.copy", "positive", "where")
)  # fmt: skip

# Whether NumPy rounds a product and a sum together, which depends on the processor.
_PROBE = np.full(8, 1 + 2**-30 + 1j)
_IS_FUSED = bool((_PROBE * _PROBE).real[0] != 2**-29)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a.apply("multiply_add", b, c) if _IS_FUSED else a * b + c


def _product(x: Parts, y: Parts) -> Parts:
    return _multiply_add(x[0], y[0], -(x[1] * y[1])), _multiply_add(x[0], y[1], x[1] * y[0])


def _plain_product(x: Parts, y: Parts) -> Parts:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _quotient(x: Parts, y: Parts) -> Parts:
    """By Smith's method, which divides by the larger part of `y` first."""
    (a, b), (c, d), dtype = x, y, x[0].dtype
    is_flat = c.apply("absolute").apply("greater_equal", d.apply("absolute"))
    larger, smaller = is_flat.choose(c, d, dtype), is_flat.choose(d, c, dtype)
    is_zero = is_flat.apply("and", c.apply("equal", 0))
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    real = is_flat.choose(a + b * ratio, a * ratio + b, dtype) * scale
    imag = is_flat.choose(b - a * ratio, b * ratio - a, dtype) * scale
    return is_zero.choose(a * math.inf, real, dtype), is_zero.choose(b * math.inf, imag, dtype)


def _exponential(x: Parts) -> Parts:
    """C has rules of its own where the size overflows. A kernel declines an infinite angle."""
    (a, b), dtype = x, x[0].dtype
    is_ordinary = (a < math.floor(math.log(np.finfo(dtype).max))).apply("and", b.apply("equal", b))
    size, angle = a.apply("exp"), is_ordinary.choose(b, math.inf, dtype)
    return size * angle.apply("cos"), size * angle.apply("sin")


def _arithmetic(names: str, count: int, formula: Callable[..., Parts]) -> None:
    def rule(site: Site, *items: Any) -> Any:
        require(len(items) == count and site.dtype.kind == "c")
        return site.joined(*formula(*(site.number(item).parts() for item in items)))

    RULES.update(dict.fromkeys((f"numpy.{name}" for name in names.split()), rule))


_arithmetic("add", 2, lambda x, y: (x[0] + y[0], x[1] + y[1]))
_arithmetic("subtract", 2, lambda x, y: (x[0] - y[0], x[1] - y[1]))
_arithmetic("multiply", 2, _product)
_arithmetic("divide", 2, _quotient)
_arithmetic("negative", 1, lambda x: (-x[0], -x[1]))
_arithmetic("conjugate ndarray.conj ndarray.conjugate", 1, lambda x: (x[0], -x[1]))
_arithmetic("square", 1, lambda x: _product(x, x))
_arithmetic("exp", 1, _exponential)


def _power(site: Site, x: Any, exponent: Any, /) -> Any:
    require(type(exponent) in (int, float) and exponent in (2, 3))
    parts = site.number(x).parts()
    result = _plain_product(parts, parts)
    result = result if exponent == 2 else _plain_product(parts, result)
    is_zero = parts[0].apply("equal", 0).apply("and", parts[1].apply("equal", 0))
    return is_zero.choose(0, site.joined(*result), site.dtype)  # Whatever the signs of its parts.


def _absolute(site: Site, x: Element, /) -> Any:
    (a, b), dtype = (part.apply("absolute") for part in x.parts()), site.dtype
    larger, smaller = a.apply("maximum", b), a.apply("minimum", b)
    ratio = smaller / larger.apply("equal", 0).choose(1, larger, dtype)
    size = _multiply_add(ratio, ratio, 1).apply("sqrt") * larger
    is_infinite = a.apply("equal", math.inf).apply("or", b.apply("equal", math.inf))
    return is_infinite.choose(math.inf, size, dtype)


RULES["numpy.power"] = _power
RULES["numpy.absolute"] = _absolute
RULES["numpy.angle"] = lambda site, x, /: x.parts()[1].apply("arctan2", x.parts()[0])
