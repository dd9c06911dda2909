"""What the generated CUDA kernels share: C's integer types, and how elements are counted."""

from __future__ import annotations

from typing import Any

import numpy as np

MAX_INT = (1 << 31) - 1
INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}  # By their bytes.


def integer_type(dtype: np.dtype[Any]) -> str:
    return f"{'un' * (dtype.kind == 'u')}signed {INTEGERS[dtype.itemsize]}"


def index_type(elements: int) -> Any:
    return np.uint32 if elements <= MAX_INT else np.uint64  # 32 bits divide faster than 64.


def unravel(count: str, flat: str, axes: range) -> list[str]:
    """Lines that take `flat` apart into the indices `i0`, ... of axes with the sizes `n0`, ..."""
    later = (f"const {count} i{a} = rest % n{a}; rest /= n{a};" for a in axes[:0:-1])
    return [f"{count} rest = {flat};", *later, f"const {count} i{axes.start} = rest;"]


def offset(name: object, rank: int) -> str:
    return " + ".join(f"i{axis} * s{name}_{axis}" for axis in range(rank)) or "0"


def broadcast_steps(array: Any) -> list[int]:
    """Its strides in elements, and zero along an axis of one."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [stride // array.itemsize if size > 1 else 0 for size, stride in pairs]
