"""Compiling the `.cu` files of this package, and launching their kernels on the current stream."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from anabranch.engine.ops.aten.rules import DType, Tensor

THREADS = 256
_MAX_BLOCKS = 1 << 20  # Each kernel loops over what its grid does not cover.

# By `dtype.char`: how an element is stored, and what it is computed in.
_FLOATS = {
    "e": ("Half", "float"),
    "E": ("Bfloat", "float"),
    "f": ("float", "float"),
    "d": ("double", "double"),
}
_INTEGERS = {"?": "bool", "b": "signed char", "B": "unsigned char", "h": "short", "i": "int"}
_INTEGERS |= {"l": "long", "q": "long long"}
_TYPES = _FLOATS | {char: (name, "long long") for char, name in _INTEGERS.items()}


def is_storable(dtype: DType) -> bool:
    return dtype.char in _TYPES


def are_floats(first: Tensor, *others: Tensor) -> bool:
    """Whether those that are not None have one floating-point dtype, which the kernels know."""
    return first.dtype.char in _FLOATS and all(x is None or x.dtype == first.dtype for x in others)


def steps(x: Tensor) -> list[int]:
    """Its strides, in elements."""
    return [stride // x.itemsize for stride in x.strides]


def blocks_for(count: int, each: int = THREADS) -> int:
    return -(-count // each)


@cache
def _kernel(xp: Any, name: str, dtype: DType, **macros: Any) -> Any:
    file, _, entry = name.partition(".")
    stored, wide = _TYPES[dtype.char]
    lines = [
        f"#define {macro} {_TYPES[value.char][0] if isinstance(value, np.dtype) else int(value)}"
        for macro, value in {"THREADS": THREADS, **macros}.items()
    ]
    common, own = ((files(__package__) / f"{part}.cu").read_text() for part in ("common", file))
    lines += [common, f"using Stored = {stored};", f"using Wide = {wide};", own]
    return xp.RawKernel("\n".join(lines), entry)


def launch(
    xp: Any, name: str, blocks: int, settings: Sequence[int], *args: Any, **macros: Any
) -> None:
    """Launch `file.kernel` for the dtype of the first of `args`. A macro is an int or a dtype.

    The kernel's first parameter is a struct of 64-bit integers. It gets `settings` by value, so
    that nothing is uploaded.
    """
    if blocks:
        struct = np.array(settings, np.int64).view(f"V{8 * len(settings)}")
        kernel = _kernel(xp, name, args[0].dtype, **macros)
        kernel((min(blocks, _MAX_BLOCKS),), (THREADS,), (struct, *args))
