"""Pooling. A window is a box, so it is reduced one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ops.aten.cuda import pooling as cuda
from anabranch.engine.ops.aten.cuda.windows import Axis
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.rules import (
    INT64,
    Tensor,
    along,
    as_rows,
    contiguous,
    is_half,
    is_integral,
    on_axis,
    per_axis,
    widened,
)
from anabranch.engine.ops.bounds import check_indices

_POOL: dict[str, Any] = {"seconds_per_element": 4e-9}
_ONLY_PADDING = "a pooling window holds nothing but padding"


class _Windows(NamedTuple):
    """The windows along one axis, as host arrays with a column for each."""

    positions: Tensor  # A tap that is outside repeats the nearest one inside.
    inside: Tensor
    padded_length: Tensor


def _windows(axis: Axis) -> _Windows:
    size, count, taps, stride, before, dilation = axis
    numbers: Tensor = np.arange(count)
    if stride:
        first, end, padded_end = numbers * stride - before, size, size + before
    else:
        first = numbers * size // count
        end = padded_end = -((numbers + 1) * -size // count)
    positions = first + dilation * np.arange(taps)[:, None]
    inside = (positions >= 0) & (positions < end)
    lowest = positions[inside.argmax(axis=0), numbers]
    highest = lowest + dilation * (inside.sum(axis=0) - 1)
    return _Windows(positions.clip(lowest, highest), inside, (positions < padded_end).sum(axis=0))


def _sliding(
    sizes: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Axis]:
    settings = (
        per_axis(item, len(sizes)) for item in (kernel, stride or kernel, padding, dilation)
    )
    found = []
    for size, taps, step, pad, gap in zip(sizes, *settings, strict=True):
        if min(taps, step, gap) < 1:
            raise ValueError("kernel sizes, strides and dilations must be positive")
        room = size + 2 * pad - gap * (taps - 1) - 1
        count = (room + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= size + pad  # None starts in the padding.
        if count < 1:
            raise ValueError(f"a pooling window of {taps} exceeds an axis of size {size}")
        last = (count - 1) * step - pad
        early = range(-pad, min(last + 1, 0), step)
        if last >= size or pad > gap * (taps - 1) or any(first % gap >= size for first in early):
            raise ValueError(_ONLY_PADDING)
        found.append(Axis(size, count, taps, step, pad, gap))
    return found


def _adaptive(sizes: Sequence[int], output_size: Any) -> list[Axis]:
    found = []
    for size, count in zip(sizes, per_axis(output_size, len(sizes)), strict=True):
        if count and not size:
            raise ValueError(_ONLY_PADDING)
        longest = -((size + count - math.gcd(size, count)) // -count) if count else 1
        found.append(Axis(size, count, longest, stride=0))
    return found


def _by_dim(x: Tensor, axes: list[Axis]) -> list[tuple[int, _Windows]]:
    return list(enumerate(map(_windows, axes), x.ndim - len(axes)))


def _largest(xp: Any, x: Tensor, axes: list[Axis]) -> Tensor:
    if cuda.suits_kernels(xp, x, len(axes)):
        return cuda.largest(xp, x, axes, with_indices=False)
    dtype, x = x.dtype, widened(x)
    for dim, (positions, _, _) in _by_dim(x, axes):
        x = x.take(xp.asarray(positions), dim).max(axis=dim)
    return x.astype(dtype, copy=False)


def _largest_with_indices(xp: Any, x: Tensor, axes: list[Axis]) -> Any:
    if cuda.suits_kernels(xp, x, len(axes)):
        return cuda.largest(xp, x, axes, with_indices=True)
    dtype, x, spatial = x.dtype, widened(x), x.shape[x.ndim - len(axes) :]
    indices = xp.broadcast_to(xp.arange(math.prod(spatial)).reshape(spatial), x.shape)
    # In this order the first of equal values in a window wins, as in PyTorch.
    for dim, (positions, _, _) in reversed(_by_dim(x, axes)):
        taps = xp.asarray(positions)
        values, places = x.take(taps, dim), indices.take(taps, dim)
        x, indices = values[along(dim, 0)], places[along(dim, 0)]
        for tap in range(1, len(positions)):
            value = values[along(dim, tap)]
            wins = (value > x) | (value != value)
            x, indices = xp.maximum(x, value), xp.where(wins, places[along(dim, tap)], indices)
    return contiguous(x).astype(dtype, copy=False), contiguous(indices)


def _average(
    xp: Any, x: Tensor, axes: list[Axis], count_padding: bool, divisor: int | None = None
) -> Tensor:
    if cuda.suits_kernels(xp, x, len(axes)):
        return cuda.average(xp, x, axes, count_padding, divisor)
    narrow, x = x.dtype, widened(x)
    dtype, counts = x.dtype, np.ones((), int)
    for dim, (positions, inside, length) in _by_dim(x, axes):
        taps = x.take(xp.asarray(positions), dim)
        if not inside.all():
            taps = xp.where(on_axis(xp.asarray(inside), dim, x.ndim), taps, dtype.type(0))
        x = taps.sum(axis=dim)
        counts = np.multiply.outer(counts, length if count_padding else inside.sum(axis=0))
    quotient = x / (
        divisor or xp.asarray(counts.astype(np.float64 if is_integral(dtype) else dtype))
    )
    return quotient.astype(narrow, copy=False)


def _declare_pooling(rank: int) -> None:
    def sliding(self: Tensor, *settings: Any) -> list[Axis]:
        return _sliding(self.shape[-rank:], *settings)

    common = schema("self kernel_size", stride=[], padding=[0] * rank)
    maximum = common | {"dilation": [1] * rank, "ceil_mode": False}
    aten(f"max_pool{rank}d", maximum, **_POOL)(
        lambda xp, self, *settings: _largest(xp, self, sliding(self, *settings))
    )
    aten(f"max_pool{rank}d_with_indices", maximum, **_POOL)(
        lambda xp, self, *settings: _largest_with_indices(xp, self, sliding(self, *settings))
    )
    aten(f"adaptive_max_pool{rank}d", **_POOL)(
        lambda xp, self, output_size: _largest_with_indices(
            xp, self, _adaptive(self.shape[-rank:], output_size)
        )
    )

    mean = common | {"ceil_mode": False, "count_include_pad": True}
    if rank > 1:
        mean["divisor_override"] = None

    @aten(f"avg_pool{rank}d", mean, **_POOL)
    def average(xp: Any, self: Tensor, *settings: Any) -> Tensor:
        return _average(xp, self, sliding(self, *settings[:3], 1, settings[3]), *settings[4:])

    @aten(f"adaptive_avg_pool{rank}d" + f" _adaptive_avg_pool{rank}d" * (rank > 1), **_POOL)
    def adaptive_average(xp: Any, self: Tensor, output_size: list[int]) -> Tensor:
        has_kernel = cuda.suits_kernels(xp, self, rank) and not is_integral(self.dtype)
        if per_axis(output_size, rank) == [1] * rank and not has_kernel:
            spatial = tuple(range(self.ndim - rank, self.ndim))
            mean = contiguous(widened(self).mean(axis=spatial, keepdims=True))
            return mean.astype(self.dtype) if is_half(self.dtype) else mean
        return _average(xp, self, _adaptive(self.shape[-rank:], output_size), False)


for _rank in (1, 2, 3):
    _declare_pooling(_rank)


@aten("max_unpool3d", ignores=schema("stride padding"))
@aten("max_unpool2d")
def _unpool(xp: Any, self: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    rank, size = len(output_size), math.prod(output_size)
    check_indices(xp, indices, size, allow_negative=False)
    rows = as_rows(self, rank)
    result = xp.zeros((len(rows), size), self.dtype)
    result[xp.arange(len(rows))[:, None], as_rows(indices, rank)] = rows
    return result.reshape((*self.shape[:-rank], *output_size))


@aten("fractional_max_pool2d fractional_max_pool3d", widen=True, **_POOL)
def _fractional(
    xp: Any, self: Tensor, kernel_size: list[int], output_size: list[int], random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each channel has windows of its own, placed by its samples."""
    rank = len(output_size)
    rows = as_rows(self, rank)
    samples = random_samples.reshape(-1, rank)[: len(rows), :: -1 if rank == 2 else 1]
    places = xp.zeros((len(rows), 1, 1), INT64)  # By channel, window and tap.
    for dim, (size, taps, count) in enumerate(
        zip(self.shape[-rank:], per_axis(kernel_size, rank), output_size, strict=True)
    ):
        if count + taps - 1 > size:
            raise ValueError(f"{count} windows of {taps} do not fit an axis of size {size}")
        step, shift = (size - taps) / max(count - 1, 1), samples[:, dim, None]
        numbers = xp.arange(count, dtype=self.dtype)
        first = xp.trunc((numbers + shift) * step) - xp.trunc(shift * step)
        first[:, -1] = size - taps
        new = first.astype(INT64)[:, None, :, None, None] + xp.arange(taps)
        shape = (len(rows), places.shape[1] * count, places.shape[2] * taps)
        places = (places[:, :, None, :, None] * size + new).reshape(shape)
    best = xp.take_along_axis(rows[:, None], places, 2).argmax(axis=2)
    indices = xp.take_along_axis(places, best[..., None], 2)[..., 0]
    pair = xp.take_along_axis(rows, indices, 1), indices
    values, indices = (result.reshape((*self.shape[:-rank], *output_size)) for result in pair)
    return values, indices
