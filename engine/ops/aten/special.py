"""The error function and GELU, which NumPy lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.devices import device_of
from anabranch.devices.device import backend_of

# erf(x / sqrt 2) = tanh(x * P(x * x)), with P's coefficients from a minimax fit on |x| <= 5.6.
# GELU is then within 7e-8 of exact, below float32's own rounding. Highest power first.
_POLYNOMIAL = np.array(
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
_LARGEST_SQUARE = np.float32(5.6**2)  # Beyond it tanh has saturated.
_BLOCK = 1 << 16  # Elements. The four blocks in use then stay in a 1 MB cache.

_exact_erf = np.vectorize(math.erf, otypes=[np.float64])


def erf(x: Any) -> Any:
    if device := device_of(x):
        function = backend_of(device).special_function("erf")
        assert function is not None
        return function(x)
    return _exact_erf(x).astype(x.dtype)


def gelu(xp: Any, x: Any, out: Any = None) -> Any:
    if xp is np and x.dtype == np.float32:
        return _gelu_in_blocks(x, out)
    wide = x if x.dtype.itemsize >= 4 else x.astype(np.float32)
    result = erf(wide * math.sqrt(0.5))
    result += 1
    result *= wide
    result *= 0.5
    return result.astype(x.dtype, copy=False)


def _gelu_in_blocks(x: Any, out: Any) -> Any:
    if out is None or not out.flags.c_contiguous:
        out = np.empty(x.shape, np.float32)
    source, target = x.reshape(-1), out.reshape(-1)
    squares, terms = np.empty((2, min(_BLOCK, x.size)), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, x.size, _BLOCK):
            block = source[start : start + _BLOCK]
            square, term = squares[: block.size], terms[: block.size]
            np.multiply(block, block, square)
            np.minimum(square, _LARGEST_SQUARE, out=square)
            np.multiply(square, _POLYNOMIAL[0], term)
            for coefficient in _POLYNOMIAL[1:-1]:
                term += coefficient
                term *= square
            term += _POLYNOMIAL[-1]
            term *= block
            np.tanh(term, term)
            term *= 0.5
            term += 0.5
            np.multiply(term, block, target[start : start + _BLOCK])
    return out
