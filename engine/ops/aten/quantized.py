"""Quantised arithmetic: ATen's products of int8, `quantized_decomposed`, and torchao's operators.

One step's rounding can move a value to the next integer, so each takes PyTorch's steps in its order
and its dtypes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import Kernel, Op, declare
from anabranch.engine.ops.aten.declaring import aten, parameters_of
from anabranch.engine.ops.aten.narrow import multiply_narrow
from anabranch.engine.ops.aten.rules import (
    FLOAT32,
    INT64,
    Tensor,
    as_dtype,
    as_rows,
    axis,
    is_half,
    is_integral,
    limits,
    on_axis,
    result_type,
    widened,
)
from anabranch.engine.ops.costs import ProductCost

DECOMPOSED, TORCHAO = QUANTIZED = ("torch.ops.quantized_decomposed.", "torch.ops.torchao.")

_FLOAT64, _INT32 = np.dtype(np.float64), np.dtype(np.int32)
_EXACT_DEPTH = 512  # A sum of so many products of bytes is below 2**24, and so exact in float32.


def _quantized(prefix: str, overloads: str) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        def kernel_for(xp: Any) -> Any:
            return np.errstate(all="ignore")(partial(kernel, xp))

        for name in overloads.split():
            target = prefix + (name if "." in name else f"{name}.default")
            declare(Op(target, kernel_for, parameters_of(kernel)))
        return kernel

    return register


def _in_float32(xp: Any, rows: Tensor, right: Tensor) -> Tensor:
    rows = rows.astype(FLOAT32, copy=False)
    return multiply_narrow(rows, right) if xp is np else rows @ right.astype(FLOAT32)


@aten("_int_mm", cost=ProductCost("self"))
def _int_mm(xp: Any, self: Tensor, mat2: Tensor) -> Tensor:
    """BLAS has no integers, and NumPy's own product is a hundred times slower."""
    if self.dtype not in (np.int8, np.uint8) or mat2.dtype != np.int8:
        raise TypeError(f"_int_mm multiplies int8, got {self.dtype} and {mat2.dtype}")
    if mat2.ndim != 2 or self.shape[-1:] != mat2.shape[:1]:
        raise ValueError(f"cannot multiply the shapes {self.shape} and {mat2.shape}")
    rows = as_rows(self)
    result = xp.zeros((len(rows), mat2.shape[1]), _INT32)
    for first in range(0, len(mat2), _EXACT_DEPTH):
        part = slice(first, first + _EXACT_DEPTH)
        result += _in_float32(xp, rows[:, part], mat2[part]).astype(_INT32)
    return result.reshape(self.shape[:-1] + mat2.shape[1:])


@aten("_weight_int8pack_mm", cost=ProductCost("self"))
def _weight_int8pack_mm(xp: Any, self: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return (_in_float32(xp, self, mat2.T) * widened(scales)).astype(self.dtype, copy=False)


def _arithmetic(name: str) -> Callable[[Any, Any, Any], Tensor]:
    def apply(xp: Any, x: Any, y: Any) -> Tensor:
        dtype = result_type(x, y)
        dtype = FLOAT32 if name == "divide" and is_integral(dtype) else dtype
        computed = FLOAT32 if is_half(dtype) else dtype
        return as_dtype(getattr(xp, name)(as_dtype(x, computed), as_dtype(y, computed)), dtype)

    return apply


_add, _subtract, _multiply, _divide, _larger, _smaller = map(
    _arithmetic, ("add", "subtract", "multiply", "divide", "maximum", "minimum")
)


def _round(xp: Any, x: Tensor) -> Tensor:
    return as_dtype(xp.rint(widened(x)), x.dtype)


def _clamp(xp: Any, x: Tensor, low: Any, high: Any) -> Tensor:
    return _smaller(xp, _larger(xp, x, low), high)


def _range(dtype: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Those that are not given are the dtype's."""
    least, most = (
        (int if is_integral(dtype) else float)(n) for n in (limits(dtype).min, limits(dtype).max)
    )
    low, high = least if low is None else low, most if high is None else high
    if any(type(n) in (int, float) and not least <= n <= most for n in (low, high)):
        raise ValueError(f"the range from {low} to {high} does not fit {dtype}")
    return low, high


def _quantize(
    xp: Any,
    x: Tensor,
    scale: Any,
    zero: Any,
    low: Any,
    high: Any,
    dtype: Any,
    is_late: bool = False,
) -> Tensor:
    """With `is_late`, it rounds after it has added the zero point."""
    x = _multiply(xp, x, 1.0 / scale if type(scale) in (int, float) else _divide(xp, 1.0, scale))
    x = x if is_late else _round(xp, x)
    x = x if zero is None else _add(xp, x, zero)
    x = _clamp(xp, _round(xp, x) if is_late else x, *_range(dtype, low, high))
    return widened(x).astype(dtype)


def _dequantize(xp: Any, x: Tensor, scale: Any, zero: Any, dtype: Any) -> Tensor:
    x = x if zero is None else _subtract(xp, x, zero)
    return as_dtype(_multiply(xp, x, scale), FLOAT32 if dtype is None else dtype)


def _number(item: Any, dtype: Any = None) -> Any:
    """A tensor of one element acts as a number does. Reading it would make the host wait."""
    if type(item) in (int, float):
        return item
    return item.reshape(()) if dtype is None else item.reshape(()).astype(dtype)


def _per_tensor(name: str) -> str:
    return f"{name}_per_tensor {name}_per_tensor.tensor {name}_per_tensor.tensor2"


@_quantized(DECOMPOSED, _per_tensor("quantize"))
def _quantize_per_tensor(
    xp: Any, input: Tensor, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: Any
) -> Tensor:
    x = widened(input).reshape(-1)
    zero, low, high = map(_number, (zero_point, quant_min, quant_max))
    return _quantize(xp, x, _number(scale, _FLOAT64), zero, low, high, dtype).reshape(input.shape)


@_quantized(DECOMPOSED, _per_tensor("dequantize"))
def _dequantize_per_tensor(
    xp: Any,
    input: Tensor,
    scale: Any,
    zero_point: Any,
    quant_min: Any,
    quant_max: Any,
    dtype: Any,
    out_dtype: Any = None,
) -> Tensor:
    x = input.reshape(-1).astype(FLOAT32 if out_dtype is None else out_dtype)
    return _dequantize(xp, x, _number(scale), _number(zero_point), x.dtype).reshape(input.shape)


def _by_channel(x: Tensor, dim: int, *vectors: Tensor) -> list[Tensor]:
    return [v if v is None else on_axis(v.reshape(-1), axis(dim, x.ndim), x.ndim) for v in vectors]


@_quantized(DECOMPOSED, "quantize_per_channel")
def _quantize_per_channel(
    xp: Any,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: Any,
) -> Tensor:
    scale, zero = _by_channel(input, axis, scales, zero_points)
    return _quantize(xp, widened(input), scale, zero, quant_min, quant_max, dtype)


@_quantized(DECOMPOSED, "dequantize_per_channel")
def _dequantize_per_channel(
    xp: Any,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: Any,
    out_dtype: Any = None,
) -> Tensor:
    scale, zero = _by_channel(input, axis, scales, zero_points)
    return _dequantize(xp, input, scale, zero, out_dtype)


@_quantized(DECOMPOSED, "fake_quant_per_channel")
def _fake_quantize_per_channel(
    xp: Any,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> Tensor:
    scale, zero = _by_channel(input, axis, scales.astype(FLOAT32), zero_points.astype(_INT32))
    whole = _quantize(xp, input, scale, zero, quant_min, quant_max, FLOAT32)
    return _dequantize(xp, whole, scale, zero, FLOAT32)


_quantized(DECOMPOSED, "quantize_per_token")(
    lambda xp, input, scales, zero_points, quant_min, quant_max, dtype: _quantize(
        xp, input, scales, zero_points, quant_min, quant_max, dtype, is_late=True
    )
)
_quantized(DECOMPOSED, "dequantize_per_token")(
    lambda xp, input, scales, zero_points, quant_min, quant_max, dtype, output_dtype: _dequantize(
        xp, input, scales, zero_points, output_dtype
    )
)
_quantized(DECOMPOSED, "convert_element_type.no_fuse")(lambda xp, input, dtype: input.astype(dtype))


def _in_blocks(x: Tensor, block: Sequence[int], *parameters: Tensor) -> list[Tensor]:
    """With each axis as two, the block and the place in it, so that the parameters broadcast."""
    pairs = list(zip(x.shape, block, strict=False))
    if len(block) != x.ndim or any(n and (size < 1 or n % size) for n, size in pairs):
        raise ValueError(f"a tensor of shape {x.shape} is not made of blocks of {tuple(block)}")
    counts = [n // size if size else 1 for n, size in pairs]
    spread = [n for count in counts for n in (count, 1)]
    blocks = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    return [blocks, *(p if p is None else p.reshape(spread) for p in parameters)]


@_quantized(DECOMPOSED, "quantize_per_channel_group")
def _quantize_per_group(
    xp: Any,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: Any,
    group_size: int,
) -> Tensor:
    x, scale, zero = _in_blocks(input, (1, min(group_size, input.shape[-1])), scales, zero_points)
    return _quantize(xp, x, scale, zero, quant_min, quant_max, dtype, True).reshape(input.shape)


@_quantized(DECOMPOSED, "dequantize_per_channel_group")
def _dequantize_per_group(
    xp: Any,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: Any,
    group_size: int,
    output_dtype: Any,
) -> Tensor:
    x, scale, zero = _in_blocks(input, (1, min(group_size, input.shape[-1])), scales, zero_points)
    return _dequantize(xp, x, scale, zero, output_dtype).reshape(input.shape)


@_quantized(TORCHAO, "quantize_affine")
def _quantize_affine(
    xp: Any,
    input: Tensor,
    block_size: list[int],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: Any,
    quant_min: Any = None,
    quant_max: Any = None,
) -> Tensor:
    x, scale, zero = _in_blocks(input, block_size, scale, zero_point)
    return _quantize(xp, x, scale, zero, quant_min, quant_max, output_dtype).reshape(input.shape)


@_quantized(TORCHAO, "dequantize_affine")
def _dequantize_affine(
    xp: Any,
    input: Tensor,
    block_size: list[int],
    scale: Tensor,
    zero_point: Tensor,
    input_dtype: Any,
    quant_min: Any = None,
    quant_max: Any = None,
    output_dtype: Any = FLOAT32,
) -> Tensor:
    zero_point = zero_point if zero_point is None else zero_point.astype(output_dtype)
    x, scale, zero = _in_blocks(input.astype(output_dtype), block_size, scale, zero_point)
    return _dequantize(xp, x, scale, zero, output_dtype).reshape(input.shape)


def _extremes(xp: Any, x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    """The least and the greatest, in a range that includes zero."""
    wide = widened(x)
    least = xp.minimum(wide.min(axis=axes, keepdims=True), 0)
    most = xp.maximum(wide.max(axis=axes, keepdims=True), 0)
    return as_dtype(least, x.dtype), as_dtype(most, x.dtype)


def _symmetric_scale(xp: Any, least: Tensor, most: Tensor, steps: float) -> Tensor:
    return _divide(xp, _larger(xp, _multiply(xp, least, -1), most), steps)


def _affine(
    xp: Any, least: Tensor, most: Tensor, low: Any, high: Any, eps: Any
) -> tuple[Tensor, Tensor]:
    scale = _larger(xp, _divide(xp, _subtract(xp, most, least), float(high - low)), eps)
    zero = _subtract(xp, low, _round(xp, _divide(xp, least, scale)))
    return scale, widened(_clamp(xp, zero, low, high))


@_quantized(TORCHAO, "choose_qparams_affine")
def _choose_affine(
    xp: Any,
    input: Tensor,
    mapping_type: str,
    block_size: list[int],
    target_dtype: Any,
    quant_min: Any = None,
    quant_max: Any = None,
    eps: float | None = None,
    scale_dtype: Any = None,
    zero_point_dtype: Any = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    (x,), (low, high) = _in_blocks(input, block_size), _range(target_dtype, quant_min, quant_max)
    least, most = _extremes(xp, x, tuple(range(1, x.ndim, 2)))
    eps = float(limits(input.dtype).smallest_normal) if eps is None else eps
    if mapping_type == "ASYMMETRIC":
        scale, zero = _affine(xp, least, most, low, high, eps)
        zero = zero.astype(_INT32 if zero_point_dtype is None else zero_point_dtype)
    else:
        if mapping_type == "SYMMETRIC":
            scale = _symmetric_scale(xp, least, most, (high - low) / 2)
        elif mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
            scale = _larger(xp, _divide(xp, least, float(low)), _divide(xp, most, float(high)))
        else:
            raise ValueError(f"there is no mapping type {mapping_type!r}")
        scale, middle = _larger(xp, scale, eps), int((high + low + 1) / 2)
        zero = xp.full(scale.shape, middle, INT64)
        zero = zero.astype(input.dtype if zero_point_dtype is None else zero_point_dtype)
    pairs = zip(x.shape[::2], block_size, strict=True)
    shape = [count for count, size in pairs if keepdim or count != 1 or size == 1]
    scale = as_dtype(scale, input.dtype if scale_dtype is None else scale_dtype)
    return scale.reshape(shape), zero.reshape(shape)


@_quantized(DECOMPOSED, "choose_qparams.tensor")
def _choose(
    xp: Any, input: Tensor, quant_min: int, quant_max: int, eps: float, dtype: Any
) -> tuple[Tensor, Tensor]:
    least, most = _extremes(xp, input.reshape(-1), 0)
    scale, zero = _affine(xp, least, most, quant_min, quant_max, xp.full(1, eps, FLOAT32))
    return scale.astype(_FLOAT64), zero.astype(INT64)


@_quantized(DECOMPOSED, "choose_qparams_symmetric.tensor")
def _choose_symmetric(
    xp: Any, input: Tensor, quant_min: int, quant_max: int, eps: float, dtype: Any
) -> tuple[Tensor, Tensor]:
    least, most = _extremes(xp, input.reshape(-1), 0)
    scale = widened(_symmetric_scale(xp, least, most, (quant_max - quant_min) / 2))
    return _larger(xp, scale, eps).astype(_FLOAT64), xp.full(1, 128 * (dtype == np.uint8), INT64)


@_quantized(DECOMPOSED, "choose_qparams_per_token")
def _choose_per_token(xp: Any, input: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    if dtype != np.int8:
        raise ValueError(f"tokens are quantised to int8, not {dtype}")
    largest = _symmetric_scale(xp, *_extremes(xp, input, -1), 1.0)
    largest = widened(largest) if input.dtype == np.float16 else largest
    scale = _divide(xp, _larger(xp, largest, 1e-5), 127)
    return scale, xp.zeros(scale.shape, scale.dtype)


@_quantized(
    DECOMPOSED, "choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl"
)
def _choose_per_token_asymmetric(xp: Any, input: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    least, most = _extremes(xp, input, -1)
    scale, _ = _affine(xp, least, most, -128, 127, float(limits(FLOAT32).eps))
    least, most = _divide(xp, least, scale), _divide(xp, most, scale)
    error = widened(_add(xp, _add(xp, least, -128), _add(xp, most, 127)))
    choices = (widened(_subtract(xp, *pair)) for pair in ((-128, least), (127, most)))
    zero = xp.rint(_clamp(xp, xp.where(error > 0, *choices), -128, 127))
    return scale.astype(_FLOAT64), zero.astype(INT64)
