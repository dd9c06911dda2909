"""Multiplying by halves or int8 on the host, without a float32 copy of the whole matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.rules import FLOAT32, is_half

_BLOCK = 1 << 16  # Elements that are widened at a time, and are still in cache for BLAS.
_MOST_COLUMNS = 512
_FEW_ELEMENTS = 1 << 12  # For fewer, one slow pass beats several calls.


def _room_for(x: Any) -> Any:
    """A float32 array in the order of `x`, at the start of memory that has an element to spare."""
    memory = np.empty(x.size + 1, FLOAT32)
    memory[0] = 0
    is_by_column = x.flags.fnc or (x.ndim == 2 and abs(x.strides[0]) < abs(x.strides[1]))
    return memory[:-1].reshape(x.shape, order="F" if is_by_column else "C")


def _widen_into(out: Any, x: Any) -> None:
    """NumPy converts halves one at a time. Moving their bits is about four times as fast.

    `out` is from `_room_for`, or the start of such an array that has been filled before.
    """
    if x.itemsize != 2 or x.size < _FEW_ELEMENTS or not np.little_endian:
        out[...] = x
        return
    bits, signed, unsigned = out.view(np.uint32), x.view(np.int16), x.view(np.uint16)
    if x.dtype != np.float16:
        # Stored two bytes on, each is the upper half of its float and zeroes the next one's lower.
        np.ndarray(out.shape, np.uint32, out.base, 2, out.strides)[...] = unsigned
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
    _widen_into(out := _room_for(x), x)
    return out


def multiply_narrow(rows: Any, right: Any, out: Any = None) -> Any:
    """`rows @ right` for two matrices, of which the first and the result are float32."""
    depth, width = right.shape
    out = np.empty((len(rows), width), FLOAT32) if out is None else out
    # BLAS packs the rows again for each block, so many rows need wide blocks.
    step = max(_BLOCK // max(depth, 1) // 16 * 16, min(4 * len(rows), _MOST_COLUMNS), 16)
    room = _room_for(right[:, :step])
    for first in range(0, max(width, 1), step):
        block = room[:, : width - first]
        _widen_into(block, right[:, first : first + step])
        np.matmul(rows, block, out[:, first : first + step])
    return out
