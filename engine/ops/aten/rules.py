"""PyTorch's rules for dtypes, literals and dimensions, which all ATen operators share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from anabranch.engine.ir.scalar import Scalar

Tensor: TypeAlias = Any  # An array of the kernel's namespace.
DType: TypeAlias = "np.dtype[Any]"

BOOL = np.dtype(bool)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
NUMBERS = {bool: BOOL, int: INT64, float: FLOAT32, complex: np.dtype(np.complex64)}

_CATEGORY = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}  # bfloat16 has the kind "V".


def category(dtype: DType) -> int:
    return _CATEGORY[dtype.kind]


def is_integral(dtype: DType) -> bool:
    return dtype.kind in "biu"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize < 4 and dtype.kind in "fV"


def widened(x: Tensor) -> Tensor:
    """PyTorch computes half-precision types in float32."""
    return x.astype(FLOAT32) if is_half(x.dtype) else x


def floating(x: Tensor) -> Tensor:
    return x.astype(FLOAT32) if is_integral(x.dtype) else x


def limits(dtype: DType) -> Any:
    if dtype.kind == "V":
        import ml_dtypes

        return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)


def default_dtype(number: Any) -> DType:
    return NUMBERS.get(type(number)) or number.dtype


def promote_types(one: DType, other: DType) -> DType:
    if one == other:
        return one
    low, high = sorted((one, other), key=category)
    if category(low) < 2 and category(low) < category(high):
        return high  # Unlike in NumPy, an integer never widens a float.
    return np.promote_types(*(FLOAT32 if dtype.kind == "V" else dtype for dtype in (one, other)))


def result_type(*operands: Any) -> DType:
    """Tensors with axes decide. A 0-d tensor, then a number, counts only by a higher category."""
    ranks: list[DType | None] = [None, None, None]
    for operand in operands:
        dtype = NUMBERS.get(type(operand))
        rank = 2 if dtype is not None else 0 if operand.ndim else 1
        dtype = operand.dtype if dtype is None else dtype
        known = ranks[rank]
        ranks[rank] = dtype if known is None else promote_types(known, dtype)
    result = None
    for dtype in ranks:
        if result is None:
            result = dtype
        elif dtype is not None and category(dtype) > category(result):
            keeps_precision = category(result) == 2 and result.itemsize == 8
            result = np.dtype(np.complex128) if keeps_precision else dtype
    assert result is not None
    return result


def as_dtype(operand: Any, dtype: DType) -> Any:
    """An operand of arithmetic, where a number that does not fit wraps round."""
    if type(operand) not in NUMBERS:
        return operand if operand.dtype == dtype else operand.astype(dtype)
    if dtype.kind == "f" and abs(operand) < 6e4:
        return dtype.type(operand)
    with np.errstate(over="ignore"):
        return np.asarray(operand).astype(dtype)[()]


def promoted(*tensors: Tensor) -> list[Tensor]:
    dtype = result_type(*tensors)
    return [as_dtype(tensor, dtype) for tensor in tensors]


def literal(value: Any, dtype: DType) -> Any:
    """A value to store in a tensor of `dtype`. A number that does not fit raises OverflowError."""
    if type(value) not in NUMBERS:
        return as_dtype(value, dtype)
    return widened(Scalar(value).to(dtype))  # Exactly, and CuPy takes no bfloat16 scalar.


def filling(value: Any, dtype: DType, count: int = 1) -> Any:
    """A `literal` for `count` elements. A single half-precision one may overflow to infinity."""
    if count == 1 and is_half(dtype) and type(value) in (int, float):
        return widened(as_dtype(value, dtype))
    return literal(value, dtype)


def contiguous(x: Tensor) -> Tensor:
    return x if x.flags.c_contiguous else x.copy()


def axis(dim: int, ndim: int) -> int:
    extent = max(ndim, 1)
    if not -extent <= dim < extent:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return dim % extent


def axes(dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes that a reduction covers. None and an empty list both mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    chosen = tuple(axis(dim, ndim) for dim in listed) if listed else tuple(range(ndim))
    return chosen if ndim else ()


def along(dim: int, index: Any) -> tuple[Any, ...]:
    """An index for the non-negative axis `dim`. The ellipsis keeps a single element a view."""
    return (*(slice(None),) * dim, index, ...)


def on_axis(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """`vector`, shaped to broadcast along the axis `dim` of a tensor with `ndim` axes."""
    return vector.reshape(vector.shape + (1,) * (ndim - dim - 1))


def per_axis(setting: int | Sequence[int], rank: int) -> list[int]:
    """A stride or the like, where a single number stands for every spatial axis."""
    listed = [setting] if isinstance(setting, int) else list(setting)
    if len(listed) not in (1, rank):
        raise ValueError(f"expected 1 or {rank} numbers, got {listed}")
    return listed * (rank // len(listed))


def as_rows(x: Tensor, trailing: int = 1) -> Tensor:
    """A matrix whose rows hold the last `trailing` axes. Unlike -1, this works for empty ones."""
    split = x.ndim - trailing
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))
