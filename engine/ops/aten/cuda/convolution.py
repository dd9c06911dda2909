"""Convolution as a kernel that pads, unfolds and places the bias, and one matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.engine.ops.aten.cuda.launching import are_floats, blocks_for, launch, steps
from anabranch.engine.ops.aten.cuda.products import MAX_SIZE, gemm, multiply
from anabranch.engine.ops.aten.cuda.windows import MAX_RANK, Axis, image_settings
from anabranch.engine.ops.aten.rules import FLOAT32, Tensor, contiguous, is_half

_BLOCK = 1 << 26  # Unfolded elements at a time, which bounds the memory.
_FEW_OUTPUTS = 4  # Of a group. Unfolding its input would cost more than convolving it.


def suits_kernels(x: Tensor, weight: Tensor, bias: Tensor, outputs: int) -> bool:
    return bool(
        are_floats(x, weight, bias)
        and (bias is None or bias.shape == (outputs,))
        and 0 < x.ndim - 2 <= MAX_RANK
        and x.size
        and weight.size
    )


def _bias_step(bias: Tensor) -> int:
    return 0 if bias is None else steps(bias)[0]


def convolve(
    xp: Any, x: Tensor, weight: Tensor, bias: Tensor, axes: Sequence[Axis], groups: int
) -> Tensor:
    """None if a row of the result is too long for cuBLAS."""
    (samples, channels), outputs = x.shape[:2], len(weight)
    counts = [axis.windows for axis in axes]
    image = image_settings(samples, channels, axes, steps(x))
    if groups > 1 and outputs // groups <= _FEW_OUTPUTS:
        out = xp.empty((samples, outputs, *counts), x.dtype)
        settings = [*image, outputs, outputs // groups, channels // groups, _bias_step(bias)]
        operands = x, contiguous(weight), bias, out
        launch(xp, "convolution.convolve", blocks_for(out.size), settings, *operands)
        return out

    # cuBLAS has one batch axis. If the groups take it, the samples lie side by side in a matrix.
    matrices, side_by_side = (samples, 1) if groups == 1 else (1, samples)
    pitch = side_by_side * math.prod(counts)
    if pitch > MAX_SIZE:
        return None
    filters = weight.reshape(groups, outputs // groups, -1)
    depth = filters.shape[2]
    out = xp.empty((matrices, outputs, pitch), x.dtype)
    is_unfolded = side_by_side == 1 and all(axis == Axis(axis.size, axis.size) for axis in axes)
    is_unfolded = is_unfolded and x[0].flags.c_contiguous
    room = matrices * pitch if is_unfolded else max(_BLOCK // (groups * depth), 1)  # In columns.
    at_once = max(room // pitch, 1)
    for matrix in range(0, matrices, at_once):
        for first in range(0, pitch, room):
            source = x[matrix : matrix + at_once] if groups == 1 else x
            part = out[matrix : matrix + at_once, :, first : first + room]
            count, _, width = part.shape
            columns = source if is_unfolded else xp.empty((count, groups * depth, width), x.dtype)
            rows = 0 if is_unfolded else channels, 0 if bias is None else outputs
            settings = [*image, count, first, width, *rows, _bias_step(bias), pitch]
            blocks = blocks_for(count * sum(rows) * width)
            launch(xp, "convolution.unfold", blocks, settings, source, bias, columns, part)
            columns = columns.reshape(-1, depth, width)
            part = part.reshape(len(columns), -1, width)
            gemm(xp, filters, columns, part, beta=int(bias is not None))
    if groups > 1:
        out = contiguous(out.reshape(outputs, samples, -1).swapaxes(0, 1))
    return out.reshape(samples, outputs, *counts)


def convolve_transposed(
    xp: Any, x: Tensor, weight: Tensor, bias: Tensor, axes: Sequence[Axis], groups: int
) -> Tensor:
    """`axes` are those of the result. None if a row of the input is too long for cuBLAS."""
    (samples, channels), outputs = x.shape[:2], groups * weight.shape[1]
    if x.size // channels > MAX_SIZE:
        return None
    filters = weight.reshape(groups, channels // groups, -1).swapaxes(1, 2)
    dtype, taps = FLOAT32 if is_half(x.dtype) else x.dtype, math.prod(weight.shape[2:])
    if groups == 1:
        windows = multiply(xp, filters, x.reshape(samples, channels, -1), dtype)
        windows = windows.reshape(samples, outputs, taps, *x.shape[2:])
    else:
        columns = x.swapaxes(0, 1).reshape(groups, channels // groups, -1)
        windows = multiply(xp, filters, columns, dtype)
        windows = xp.moveaxis(windows.reshape(outputs, taps, samples, *x.shape[2:]), 2, 0)
    sample_step, channel_step, tap_step, *own = steps(windows)
    out = xp.empty((samples, outputs, *(axis.size for axis in axes)), x.dtype)
    image = image_settings(samples, outputs, axes, [sample_step, channel_step, *own])
    settings = [*image, tap_step, _bias_step(bias)]
    launch(xp, "convolution.fold", blocks_for(out.size), settings, out, windows, bias)
    return out
