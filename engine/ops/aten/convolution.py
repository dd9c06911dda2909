"""Convolution in any number of dimensions, as matrix products over unfolded windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.ir import Node
from anabranch.engine.ops.aten.cuda import convolution as cuda
from anabranch.engine.ops.aten.cuda.windows import Axis
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.padding import Margins, with_margins
from anabranch.engine.ops.aten.rules import Tensor, contiguous, is_half, on_axis, per_axis, widened
from anabranch.engine.ops.aten.shapes import restrided
from anabranch.engine.ops.costs import example_shape

# Unfolded elements at a time: on the host few enough for the cache, on a device for its memory.
_HOST_BLOCK = 1 << 20
_DEVICE_BLOCK = 1 << 26

Sizes = Sequence[int]


def _cost(node: Node) -> float | None:
    weight, result = example_shape(node.arguments.get("weight")), example_shape(node.outputs[0])
    return None if not weight or not result else math.prod(result + weight[1:]) * 3e-11


def window_counts(sizes: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> list[int]:
    if min(*kernel, *stride, *dilation) < 1:
        raise ValueError("kernel sizes, strides and dilations must be positive")
    settings = zip(sizes, kernel, stride, dilation, strict=True)
    counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in settings]
    if min(counts) < 1:
        raise ValueError(f"the kernel {list(kernel)} exceeds the padded input {list(sizes)}")
    return counts


def _windows(
    xp: Any, x: Tensor, kernel: Sizes, stride: Sizes, margins: Margins, dilation: Sizes
) -> Tensor:
    """A view of the padded `x` with the axes (batch, channel, *tap, *position)."""
    if any(before or after for before, after in margins):
        x = with_margins(xp, x, margins)
    counts = window_counts(x.shape[2:], kernel, stride, dilation)
    steps = [a * b for by in (dilation, stride) for a, b in zip(x.strides[2:], by, strict=True)]
    return restrided(xp, x, (*x.shape[:2], *kernel, *counts), (*x.strides[:2], *steps))


def overlap_add(xp: Any, windows: Tensor, sizes: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """The adjoint of `_windows`: each window is added to where it would have come from."""
    rank = len(sizes)
    kernel, counts = windows.shape[2 : 2 + rank], windows.shape[2 + rank :]
    result = xp.zeros((*windows.shape[:2], *sizes), windows.dtype)
    for tap in np.ndindex(*kernel):
        settings = zip(tap, counts, stride, dilation, strict=True)
        part = result[(..., *(slice(t * d, t * d + n * s, s) for t, n, s, d in settings))]
        part += windows[(slice(None), slice(None), *tap)]
    return result


def _forward(
    xp: Any,
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    margins: Margins,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    rank, outputs = weight.ndim - 2, len(weight)
    windows = _windows(xp, x, weight.shape[2:], stride, margins, dilation)
    counts, depth = windows.shape[2 + rank :], math.prod(weight.shape[1:])
    filters = weight.reshape(groups, outputs // groups, depth)

    def multiply(block: Tensor) -> Tensor:
        positions = block.shape[2 + rank :]
        columns = contiguous(block).reshape(len(block), groups, depth, math.prod(positions))
        return (filters @ columns).reshape(len(block), outputs, *positions)

    limit = _HOST_BLOCK if xp is np else _DEVICE_BLOCK
    limit = max(limit, groups * depth * 512)  # A narrower product would not repay the filters.
    if windows.size <= limit or windows.flags.c_contiguous:
        return multiply(windows)
    result = xp.empty((len(x), outputs, *counts), x.dtype)
    per_sample = windows.size // len(x)
    samples, rows = max(limit // per_sample, 1), max(limit * counts[0] // per_sample, 1)
    for first in range(0, len(x), samples):
        for row in range(0, counts[0], rows):
            batch, band = slice(first, first + samples), slice(row, row + rows)
            result[batch, :, band] = multiply(windows[(batch, *(slice(None),) * (1 + rank), band)])
    return result


def _transposed(
    xp: Any,
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    margins: Margins,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    (batch, channels, *counts), kernel = x.shape, weight.shape[2:]
    filters = weight.reshape(groups, channels // groups, math.prod(weight.shape[1:]))
    columns = filters.swapaxes(1, 2) @ x.reshape(batch, *filters.shape[:2], math.prod(counts))
    windows = columns.reshape(batch, groups * weight.shape[1], *kernel, *counts)
    sizes = _covered(counts, kernel, stride, dilation)
    result = overlap_add(xp, windows, sizes, stride, dilation)
    return with_margins(xp, result, [(-before, -after) for before, after in margins])


def _covered(counts: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> list[int]:
    settings = zip(counts, kernel, stride, dilation, strict=True)
    return [(n - 1) * s + d * (k - 1) + 1 for n, k, s, d in settings]


def _on_cuda(
    xp: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    transposed: bool,
    stride: Sizes,
    margins: Margins,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """None for what the kernels there do not take."""
    outputs = weight.shape[1] * groups if transposed else len(weight)
    if not cuda.suits_kernels(x, weight, bias, outputs) or len(weight) % groups:
        return None
    kernel, befores = weight.shape[2:], [before for before, _ in margins]
    if transposed:
        counts, covered = x.shape[2:], _covered(x.shape[2:], kernel, stride, dilation)
        sizes = [n - sum(margin) for n, margin in zip(covered, margins, strict=True)]
        if min(*sizes, *stride, *dilation) < 1:
            return None
    else:
        sizes = x.shape[2:]
        padded = [n + sum(margin) for n, margin in zip(sizes, margins, strict=True)]
        counts = window_counts(padded, kernel, stride, dilation)
    axes = list(map(Axis, sizes, counts, kernel, stride, befores, dilation))
    compute = cuda.convolve_transposed if transposed else cuda.convolve
    return compute(xp, x, weight, bias, axes, groups)


@aten(
    "_convolution", ignores=schema("benchmark deterministic cudnn_enabled allow_tf32"), cost=_cost
)
@aten("convolution", cost=_cost)
def _convolve(
    xp: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    x = input[None] if input.ndim == rank + 1 else input
    channels = len(weight) if transposed else weight.shape[1] * groups
    if is_half(x.dtype) and x.dtype != weight.dtype:
        x, weight = widened(x), widened(weight)
    if x.ndim != weight.ndim or x.shape[1] != channels or x.dtype != weight.dtype:
        raise ValueError(
            f"{weight.dtype} weights of shape {weight.shape} in {groups} groups do not fit "
            f"a {input.dtype} input of shape {input.shape}"
        )
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        totals = {"same": reach, "valid": [0] * rank}[padding]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        extra = per_axis(output_padding if transposed else 0, rank)
        margins = [(p, p - e) for p, e in zip(per_axis(padding, rank), extra, strict=True)]
    settings = stride, margins, dilation, groups
    result = _on_cuda(xp, x, weight, bias, transposed, *settings) if is_cuda(xp) else None
    if result is None:
        compute = _transposed if transposed else _forward
        result = compute(xp, widened(x), widened(weight), *settings)
        if bias is not None:
            result += on_axis(widened(bias), 1, result.ndim)
    result = result.astype(input.dtype, copy=False)
    return result if x.ndim == input.ndim else result[0]


def _plain(xp: Any, input: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    stride, padding, dilation, groups = settings
    return _convolve(xp, input, weight, bias, stride, padding, dilation, False, [0], groups)


def _plain_transposed(xp: Any, input: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    stride, padding, extra, groups, dilation = settings
    return _convolve(xp, input, weight, bias, stride, padding, dilation, True, extra, groups)


for _rank in (1, 2, 3):
    _ones, _zeros = [1] * _rank, [0] * _rank
    _common = schema("input weight", bias=None, stride=_ones, padding=_zeros)
    _rest = {"dilation": _ones, "groups": 1}
    aten(f"conv{_rank}d", _common | _rest, cost=_cost)(_plain)
    aten(f"conv{_rank}d.padding", _common | {"padding": "valid"} | _rest, cost=_cost)(_plain)
    _rest = {"output_padding": _zeros, "groups": 1, "dilation": _ones}
    _overload = f"conv_transpose{_rank}d" + ".input" * (_rank > 1)
    aten(_overload, _common | _rest, cost=_cost)(_plain_transposed)


@aten("im2col")
def _unfold(
    xp: Any, self: Tensor, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    kernel, margins = per_axis(kernel_size, 2), [(p, p) for p in per_axis(padding, 2)]
    x = self if self.ndim == 4 else self[None]
    windows = _windows(xp, x, kernel, per_axis(stride, 2), margins, per_axis(dilation, 2))
    shape = (*self.shape[:-3], math.prod(windows.shape[1:4]), math.prod(windows.shape[4:]))
    return windows.copy().reshape(shape)


@aten("col2im", schema("self output_size kernel_size dilation padding stride"), widen=True)
def _fold(xp: Any, self: Tensor, *settings: Sizes) -> Tensor:
    output_size, kernel, dilation, padding, stride = (per_axis(item, 2) for item in settings)
    sizes = [n + 2 * p for n, p in zip(output_size, padding, strict=True)]
    counts = window_counts(sizes, kernel, stride, dilation)
    channels = self.shape[-2] // math.prod(kernel)
    windows = self.reshape(math.prod(self.shape[:-2]), channels, *kernel, *counts)
    padded = overlap_add(xp, windows, sizes, stride, dilation)
    result = with_margins(xp, padded, [(-p, -p) for p in padding])
    return result if self.ndim == 3 else result[0]
