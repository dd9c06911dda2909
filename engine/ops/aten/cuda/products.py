"""Matrix products as one strided call of cuBLAS, which sums halves in float32 and rounds once.

CuPy's own `matmul` widens batches of halves, copies transposed ones, and launches six kernels to
build arrays of pointers for a broadcast.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.ops.aten.cuda.launching import steps
from anabranch.engine.ops.aten.rules import FLOAT32, DType, Tensor, contiguous, is_half

MAX_SIZE = (1 << 31) - 1  # Of an axis, since cuBLAS takes an int.
# By `dtype.char`, the name of CUDA's type.
_TYPES = {"e": "R_16F", "E": "R_16BF", "f": "R_32F", "d": "R_64F", "F": "C_32F", "D": "C_64F"}
_PLAIN, _TRANSPOSED = 0, 1
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, or else partial sums may be rounded to halves.
_ROUND_ONCE = 16
_MAY_USE_TF32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")  # CuPy's switch.


Names = Sequence[Any]  # Of an operand's axes.
# Beyond this a reduction, which spreads over the GPU, is worth its launches.
_LONG_VECTOR = 1 << 14


def _are_operands(xp: Any, left: Tensor, right: Tensor) -> bool:
    if not is_cuda(xp) or left.dtype != right.dtype or left.dtype.char not in _TYPES:
        return False
    return bool(left.ndim and right.ndim and left.size and right.size)


def suits_cublas(xp: Any, left: Tensor, right: Tensor) -> bool:
    """Whether `multiply` takes these operands."""
    if not _are_operands(xp, left, right):
        return False
    if left.ndim == right.ndim == 1 and left.size > _LONG_VECTOR and not is_half(left.dtype):
        return False
    depth = left.shape[-1]
    fits = depth == right.shape[-min(right.ndim, 2)]
    return bool(fits and max(depth, left.size // depth, right.size // depth) <= MAX_SIZE)


def multiply(xp: Any, left: Tensor, right: Tensor, dtype: DType) -> Tensor:
    """`left @ right` in new memory. For halves, `dtype` may be float32."""
    if left.ndim == 1:
        result = multiply(xp, left[None], right, dtype)
        return result.squeeze(-min(right.ndim, 2))
    if right.ndim == 1:
        return multiply(xp, left, right[:, None], dtype).squeeze(-1)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if left.size > rows * depth and left.shape[:-2] != right.shape[:-2]:
        return _multiply_broadcast(xp, left, right, batch, dtype)
    out = xp.empty((math.prod(batch), rows, columns), dtype)
    gemm(xp, left.reshape(-1, rows, depth), right.reshape(-1, depth, columns), out)
    return out.reshape(*batch, rows, columns)


def _multiply_broadcast(
    xp: Any, left: Tensor, right: Tensor, batch: tuple[int, ...], dtype: DType
) -> Tensor:
    def without_broadcast_axes(x: Tensor, names: str) -> tuple[Tensor, list[Any]]:
        own = {a: batch[a] for a in range(2 - x.ndim, 0) if x.shape[a - 2] == batch[a]}
        return x.reshape(*own.values(), *x.shape[-2:]), [*own, *names]

    operands = *without_broadcast_axes(left, "mk"), *without_broadcast_axes(right, "kn")
    return contract(xp, *operands, [*range(-len(batch), 0), *"mn"], dtype)


def contract(
    xp: Any, left: Tensor, lefts: Names, right: Tensor, rights: Names, kept: Names, dtype: DType
) -> Tensor:
    """An `einsum` of two operands with named axes, or None unless it is one matrix product.

    An axis that only one operand has joins its rows or columns, so that neither is repeated.
    """
    if not _are_operands(xp, left, right):
        return None
    if any(len(set(names)) < len(names) for names in (lefts, rights, kept)):
        return None
    sizes = dict(zip((*lefts, *rights), left.shape + right.shape, strict=False))
    shapes = [tuple(sizes.get(name) for name in names) for names in (lefts, rights)]
    keeps_unshared = set(lefts) ^ set(rights) <= set(kept) <= set(sizes)
    if shapes != [left.shape, right.shape] or not keeps_unshared:
        return None
    batch = [name for name in kept if name in lefts and name in rights]
    summed = [name for name in lefts if name not in kept]
    rows = [name for name in kept if name not in rights]
    columns = [name for name in kept if name not in lefts]
    if not summed:
        return None

    def as_matrices(x: Tensor, names: Names, *parts: Names) -> Tensor:
        x = x.transpose([names.index(name) for part in parts for name in part])
        return x.reshape([math.prod(sizes[name] for name in part) for part in parts])

    left = as_matrices(left, lefts, batch, rows, summed)
    right = as_matrices(right, rights, batch, summed, columns)
    if not suits_cublas(xp, left, right):
        return None
    order = [*batch, *rows, *columns]
    product = multiply(xp, left, right, dtype).reshape([sizes[name] for name in order])
    return contiguous(product.transpose([order.index(name) for name in kept]))


def numpy_matmul(xp: Any, left: Any, right: Any, /, *args: Any, **options: Any) -> Any:
    are_arrays = isinstance(left, xp.ndarray) and isinstance(right, xp.ndarray)
    if are_arrays and not args and not options and suits_cublas(xp, left, right):
        return multiply(xp, left, right, FLOAT32 if left.dtype.kind == "V" else left.dtype)
    if are_arrays:  # NumPy has no product in bfloat16.
        left, right = (x.astype(FLOAT32) if x.dtype.kind == "V" else x for x in (left, right))
    return xp.matmul(left, right, *args, **options)


def multiply_add(
    xp: Any, addend: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """`beta * addend + alpha * left @ right`, or None if cuBLAS would not give just that."""
    if not suits_cublas(xp, left, right) or addend.dtype != left.dtype:
        return None
    if alpha == 0:  # cuBLAS would skip the product, and with it any NaN.
        return None
    is_batch = left.ndim == right.ndim == 3 and len(left) == len(right)
    if not (is_batch or left.ndim == 2 >= right.ndim) or addend.ndim > min(left.ndim, right.ndim):
        return None
    result = out = xp.empty(left.shape[:-1] + right.shape[left.ndim - 1 :], left.dtype)
    if beta != 0:
        result[...] = addend
    if not is_batch:
        left, right, out = (x.reshape(1, len(x), -1) for x in (left, right, out))
    gemm(xp, left, right, out, alpha, beta)
    return result


def _as_operand(x: Tensor) -> tuple[Tensor, int, int, int]:
    """The array to read, whether its matrices are transposed, their pitch, and their distance."""
    (count, rows, columns), (apart, down, across) = x.shape, steps(x)
    apart *= count > 1
    for form, lines, pitch, length, step in (
        (_PLAIN, rows, down, columns, across),
        (_TRANSPOSED, columns, across, rows, down),
    ):
        pitch = pitch if lines > 1 else length
        if (step == 1 or length == 1) and length <= pitch <= MAX_SIZE and apart >= 0:
            return x, form, pitch, apart
    return _as_operand(x.copy() if apart else x[:1].copy())


def gemm(xp: Any, left: Tensor, right: Tensor, out: Tensor, alpha: Any = 1, beta: Any = 0) -> None:
    """`out = alpha * left @ right + beta * out`, for batches of matrices that are not empty.

    A batch of one is repeated. The rows of `out` must be contiguous.
    """
    cublas, runtime = xp.cuda.cublas, xp.cuda.runtime
    count, rows, columns = out.shape
    wide = FLOAT32 if is_half(out.dtype) else out.dtype
    precision = "64F" if wide.char in "dD" else "32F"
    if _MAY_USE_TF32 and left.dtype.char in "fF":
        precision = "32F_FAST_TF32"
    factors = np.array([alpha, beta], wide)
    # cuBLAS goes by columns, so it is asked for the transpose: right' @ left'.
    operands = _as_operand(right), _as_operand(left), _as_operand(out)
    first, second, result = (
        (x.data.ptr, getattr(runtime, f"CUDA_{_TYPES[x.dtype.char]}"), pitch, apart)
        for x, _, pitch, apart in operands
    )
    # The handle is this thread's, for the current device. CuPy puts it on the current stream in
    # each call, and refuses a stream that is being captured.
    handle = xp.cuda.get_cublas_handle()
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, mode | _ROUND_ONCE)
    try:
        cublas.gemmStridedBatchedEx(
            handle,
            *(operands[0][1], operands[1][1]),
            *(columns, rows, left.shape[2]),
            *(factors.ctypes.data, *first, *second),
            *(factors.ctypes.data + wide.itemsize, *result),
            count,
            getattr(cublas, f"CUBLAS_COMPUTE_{precision}"),
            cublas.CUBLAS_GEMM_DEFAULT,
        )
    finally:
        cublas.setMathMode(handle, mode)
