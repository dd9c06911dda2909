"""The error and gamma functions and GELU, which NumPy lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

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
_BLOCK = 1 << 16  # Elements. The four blocks in use then stay in a 1 MB cache.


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


def _gelu_in_blocks(x: Any, out: Any) -> Any:
    """x / (1 + exp(-2 x P)), since exp is faster than tanh. P only grows beyond the fit's range."""
    if out is None or not out.flags.c_contiguous:
        out = np.empty(x.shape, np.float32)
    source, target = x.reshape(-1), out.reshape(-1)
    squares, terms = np.empty((2, min(_BLOCK, x.size)), np.float32)
    first, *middle, last = -2 * GELU_POLYNOMIAL
    with np.errstate(all="ignore"):
        for start in range(0, x.size, _BLOCK):
            block = source[start : start + _BLOCK]
            square, term = squares[: block.size], terms[: block.size]
            np.square(block, square)
            np.multiply(square, first, term)
            for coefficient in middle:
                term += coefficient
                term *= square
            term += last
            term *= block
            np.exp(term, term)
            term += 1
            np.divide(block, term, target[start : start + _BLOCK])
    return out
