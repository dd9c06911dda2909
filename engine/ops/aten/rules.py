"""What all ATen operators share: how they are named, and PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import Kernel, define

FLOAT32 = np.dtype(np.float32)

_CATEGORY = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}  # bfloat16 has the kind "V".
_DEFAULTS = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: FLOAT32,
    complex: np.dtype(np.complex64),
}


def aten(*overloads: str, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Declare a kernel for `torch.ops.aten.<overload>`. A bare name means `.default`."""
    names = [name if "." in name else f"{name}.default" for name in overloads]
    return define(*(f"torch.ops.aten.{name}" for name in names), **traits)


def category(dtype: np.dtype[Any]) -> int:
    return _CATEGORY[dtype.kind]


def default_dtype(number: Any) -> np.dtype[Any]:
    return _DEFAULTS[type(number)]


def _promote_pair(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any]:
    if one == other:
        return one
    low, high = sorted((one, other), key=category)
    if category(low) < 2 and category(low) < category(high):
        return high  # Unlike in NumPy, an integer never widens a float.
    return np.promote_types(*(FLOAT32 if dtype.kind == "V" else dtype for dtype in (one, other)))


def result_type(*operands: Any) -> np.dtype[Any]:
    """Tensors with axes decide. A 0-d tensor, then a number, counts only by a higher category."""
    ranks: list[np.dtype[Any] | None] = [None, None, None]
    for operand in operands:
        rank = 2 if type(operand) in _DEFAULTS else 0 if operand.ndim else 1
        dtype = default_dtype(operand) if rank == 2 else operand.dtype
        known = ranks[rank]
        ranks[rank] = dtype if known is None else _promote_pair(known, dtype)
    result, *weaker = (dtype for dtype in ranks if dtype is not None)
    for dtype in weaker:
        if category(dtype) > category(result):
            keeps_precision = category(result) == 2 and result.itemsize == 8
            result = np.dtype(np.complex128) if keeps_precision else dtype
    return result


def as_dtype(operand: Any, dtype: np.dtype[Any]) -> Any:
    if type(operand) in _DEFAULTS:
        return dtype.type(operand)
    return operand if operand.dtype == dtype else operand.astype(dtype)


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    dtype = result_type(*operands)
    if to_float and category(dtype) < 2:
        dtype = FLOAT32
    return [as_dtype(operand, dtype) for operand in operands]


def tensor(result: Any) -> Any:
    """NumPy gives a scalar where PyTorch gives a 0-d tensor."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def axis(dim: int, ndim: int) -> int:
    extent = max(ndim, 1)
    if not -extent <= dim < extent:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return dim % extent
