"""The error and gamma functions and GELU, which NumPy lacks."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from anabranch.devices import device_of
from anabranch.devices.device import backend_of

# erf(x / sqrt 2) = tanh(x * P(x * x)), with P's coefficients from a minimax fit on |x| <= 5.6.
# GELU is then within 7e-8 of exact, below float32's own rounding. Highest power first.
GELU_POLYNOMIAL = np.array(
    [
        1.8093641238059455e-09,
        -1.3364690517291e-07,
        3.973113795901085e-06,
        -5.527794589295877e-05,
        -3.2954746586691215e-05,
        0.03633391132633423,
        0.7978844926624761,
    ],
    np.float32,
)
LARGEST_SQUARE = np.float32(5.6**2)  # Beyond it tanh has saturated.
# GELU(x) = x / (1 + exp(-x F)) with F = c + a1 / (s + b1 + a2 / (s + b2 + a3 / (s + b3))) and
# s = x * x, within 7e-9 by a minimax fit. NumPy needs fewer passes for F than for P.
_GELU_FRACTION = (
    *(9.555456932066452, -1035.5616238677517, 134.50361157961726),
    *(-22.72629317684629, -24.215814815373523, 1106.7055717161818, 37.671791991995526),
)
_BLOCK = 1 << 17  # Elements, at most. The blocks in use then stay in cache.


def _native(name: str, x: Any) -> Any:
    if device := device_of(x):
        function = backend_of(device).special_function(name)
        assert function is not None
        return function(x)
    return np.vectorize(getattr(math, name), otypes=[np.float64])(x).astype(x.dtype)


def erf(x: Any) -> Any:
    if device_of(x) or x.dtype != np.float32:
        return _native("erf", x)
    scaled = x * math.sqrt(2)
    square = np.minimum(scaled * scaled, LARGEST_SQUARE)
    term = square * GELU_POLYNOMIAL[0]
    for coefficient in GELU_POLYNOMIAL[1:-1]:
        term += coefficient
        term *= square
    return np.tanh((term + GELU_POLYNOMIAL[-1]) * scaled)


def erfc(x: Any) -> Any:
    return _native("erfc", x)


def erfinv(xp: Any, x: Any) -> Any:
    """Newton's method on erf, or on the logarithm of erfc in the tails, where erf is flat."""
    size = abs(x.astype(np.float64))
    tail = xp.log1p(-size)
    root = xp.sqrt(-math.pi / 4 * xp.log1p(-size * size))
    for _ in range(4):
        slope, rest = 2 / math.sqrt(math.pi) * xp.exp(-root * root), erfc(root)
        root = root + xp.where(size < 0.5, size - erf(root), (xp.log(rest) - tail) * rest) / slope
    return xp.copysign(xp.where(size == 1, math.inf, root), x)


def log_gamma(xp: Any, x: Any) -> Any:
    """Stirling's series ten steps further up, with the reflection formula below zero."""
    wide = x.astype(np.float64)
    size = xp.where(wide < 0, 1 - wide, wide)
    far = size + 10
    series = sum(
        c / far ** (2 * i + 1) for i, c in enumerate((1 / 12, -1 / 360, 1 / 1260, -1 / 1680))
    )
    result = (far - 0.5) * xp.log(far) - far + math.log(2 * math.pi) / 2 + series
    for step in range(10):
        result = result - xp.log(size + step)
    reflected = xp.log(math.pi / abs(xp.sin(math.pi * (wide - xp.rint(wide))))) - result
    return xp.where(xp.isinf(wide), math.inf, xp.where(wide < 0, reflected, result))


def gelu(xp: Any, x: Any, out: Any = None) -> Any:
    if xp is np and x.dtype == np.float32:
        if x.flags.c_contiguous:
            return _gelu_in_blocks(x, out)
        # In the order of its memory, so that the result has its layout, as in PyTorch.
        order = np.argsort([-stride for stride in x.strides], kind="stable")
        return _gelu_in_blocks(x.transpose(order), None).transpose(np.argsort(order))
    result = erf(x * math.sqrt(0.5))
    result += 1
    result *= 0.5
    result *= x
    return result


@cache
def fastest_exp(dtype: np.dtype[Any]) -> tuple[Any, float]:
    """A ufunc f and a factor with f(factor * x) = exp(x). exp2 is faster where it is vectorised."""
    targets = opt_func_info("^exp2$", dtype.name).get("exp2", {}).values()
    is_vectorised = any(not target["current"].startswith("baseline") for target in targets)
    return (np.exp2, 1 / math.log(2)) if is_vectorised else (np.exp, 1.0)


@cache
def _gelu_steps() -> tuple[Any, ...]:
    """The exponential, and the fraction's numbers for it, innermost first."""
    exp, factor = fastest_exp(np.dtype(np.float32))
    c, a1, *inner = _GELU_FRACTION
    # A ufunc takes an array without axes faster than a number.
    return exp, *(np.array(n, np.float32) for n in (*inner[::-1], -a1 * factor, -c * factor, 1))


@np.errstate(all="ignore")
def _gelu_in_blocks(x: Any, out: Any) -> Any:
    if out is None or not out.flags.c_contiguous:
        out = np.empty(x.shape, np.float32)
    source, target = x.reshape(-1), out.reshape(-1)
    size = -(-x.size // max(math.ceil(x.size / _BLOCK), 1)) or 1
    for start in range(0, x.size, size):
        _gelu_of_block(source[start : start + size], target[start : start + size])
    return out


def _gelu_of_block(x: Any, out: Any) -> Any:
    """It overflows on the way, so the caller silences NumPy's warnings."""
    exp, b3, a3, b2, a2, b1, a1, c, one = _gelu_steps()
    # As one allocation: the C library would hand two back to the system after every call.
    room = np.empty((2, *x.shape), np.float32)
    square = np.square(x, room[0])
    term = np.add(square, b3, room[1])
    for numerator, addend in ((a3, b2), (a2, b1)):
        np.divide(numerator, term, term)
        term += square
        term += addend
    np.divide(a1, term, term)
    term += c
    term *= x
    exp(term, term)
    term += one
    return np.divide(x, term, out)
