"""Multiplying by halves or int8 on the host, without a float32 copy of the whole matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.rules import FLOAT32, is_half

_BLOCK = 1 << 16  # Elements that are widened at a time, and are still in cache for BLAS.
_MOST_COLUMNS = 512
_FEW_ELEMENTS = 1 << 12  # For fewer, one slow pass beats several calls.


def _widen_into(out: Any, x: Any) -> None:
    """NumPy converts halves one at a time. Moving their bits is four to six times as fast."""
    if x.itemsize != 2 or x.size < _FEW_ELEMENTS:
        out[...] = x
        return
    bits, signed, unsigned = out.view(np.uint32), x.view(np.int16), x.view(np.uint16)
    if x.dtype != np.float16:
        bits[...] = unsigned
        bits <<= 16
    elif signed.max() >= 0x7C00 or unsigned.max() >= 0xFC00:  # It has an infinity or a NaN.
        out[...] = x
    else:
        bits[...] = signed
        bits <<= 13
        bits &= 0x8FFFFFFF
        out *= 2.0**112  # The difference between the biases of the two exponents.


def widened_quickly(x: Any) -> Any:
    if not is_half(x.dtype):
        return x
    _widen_into(out := np.empty(x.shape, FLOAT32, "F" if x.flags.fnc else "C"), x)
    return out


def multiply_narrow(rows: Any, right: Any, out: Any = None) -> Any:
    """`rows @ right` for two matrices, of which the first and the result are float32."""
    depth, width = right.shape
    out = np.empty((len(rows), width), FLOAT32) if out is None else out
    # BLAS packs the rows again for each block, so many rows need wide blocks.
    step = max(_BLOCK // max(depth, 1) // 16 * 16, min(4 * len(rows), _MOST_COLUMNS), 16)
    room = np.empty_like(right[:, :step], FLOAT32)
    for first in range(0, max(width, 1), step):
        block = room[:, : width - first]
        _widen_into(block, right[:, first : first + step])
        np.matmul(rows, block, out[:, first : first + step])
    return out
