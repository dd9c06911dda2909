"""Resizing, one axis at a time, and sampling at given coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.engine.ops.aten.creation import linspace
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.rules import FLOAT32, INT64, Tensor, is_integral, on_axis

_RESIZE: dict[str, Any] = {"widen": True, "seconds_per_element": 8e-9}
_SCALES = {1: "scales", 2: "scales_h scales_w", 3: "scales_d scales_h scales_w"}
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

# Positions and weights, each with a row per tap and a column per output. None is a weight of 1.
Taps = tuple[Tensor, Tensor]


def _triangle(xp: Any, distance: Tensor) -> Tensor:
    return xp.maximum(1 - abs(distance), 0)


def _cubic(xp: Any, distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = xp.minimum(abs(distance), 2)
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _step(size: int, count: int, scale: float | None, align_corners: bool, dtype: Any) -> Any:
    """The distance in the input between two outputs, rounded as PyTorch rounds it."""
    if align_corners:
        return dtype.type(size - 1) / dtype.type(count - 1) if count > 1 else dtype.type(0)
    return dtype.type(1 / scale) if scale else dtype.type(size) / dtype.type(count)


def _nearest(size: int, count: int, step: Any, align_corners: bool) -> Taps:
    return (np.arange(count, dtype=FLOAT32) * np.float32(step)).astype(INT64)[None], None


def _nearest_in_image(size: int, count: int, step: Any, align_corners: bool) -> Taps:
    """For images alone, PyTorch ignores the scale where the size stays or doubles."""
    return _nearest(size, count, size / count if count in (size, 2 * size) else step, False)


def _nearest_exact(size: int, count: int, step: Any, align_corners: bool) -> Taps:
    return ((np.arange(count) + 0.5) * np.float32(step)).astype(FLOAT32).astype(INT64)[None], None


def _sources(count: int, step: Any, align_corners: bool) -> Tensor:
    outputs = np.arange(count, dtype=step.dtype)
    return outputs * step if align_corners else (outputs + 0.5) * step - 0.5


def _linear(size: int, count: int, step: Any, align_corners: bool) -> Taps:
    if size == count:
        return np.arange(count)[None], None
    sources = _sources(count, step, align_corners).clip(0, size - 1)
    positions = sources.astype(INT64) + np.arange(2)[:, None]
    return positions, _triangle(np, positions - sources)


def _bicubic(size: int, count: int, step: Any, align_corners: bool) -> Taps:
    sources = _sources(count, step, align_corners)
    positions = np.floor(sources).astype(INT64) + np.arange(-1, 3)[:, None]
    return positions, _cubic(np, positions - sources)


def _antialiased(shape: Callable[[Tensor], Tensor], radius: int) -> Callable[..., Taps]:
    def taps(size: int, count: int, step: Any, align_corners: bool) -> Taps:
        if size == count:
            return np.arange(count)[None], None
        stretch, centres = max(float(step), 1), (np.arange(count) + 0.5) * step
        first = (centres - radius * stretch + 0.5).astype(INT64).clip(0)
        positions = first + np.arange(2 * math.ceil(radius * stretch) + 1)[:, None]
        weights = shape((positions - centres + 0.5) / stretch) * (positions < size)
        return positions, weights / weights.sum(axis=0)

    return taps


def _resize(
    xp: Any,
    x: Tensor,
    method: Callable[..., Taps],
    output_size: Sequence[int],
    align_corners: bool,
    scales: Sequence[float | None],
) -> Tensor:
    precision = FLOAT32 if is_integral(x.dtype) else x.dtype
    if x.dtype == np.uint8 and method not in (_nearest, _nearest_in_image, _nearest_exact):
        precision = np.dtype(np.float64)
    if x.ndim != len(output_size) + 2 or min(*output_size, *x.shape[2:]) < 1:
        raise ValueError(f"cannot resize a tensor of shape {x.shape} to {list(output_size)}")
    for dim in reversed(range(2, x.ndim)):
        size, count = x.shape[dim], output_size[dim - 2]
        step = _step(size, count, scales[dim - 2], align_corners, precision)
        positions, weights = method(size, count, step, align_corners)
        positions = positions.clip(0, size - 1)
        if weights is None:
            x = x.take(xp.asarray(positions[0]), dim)
        elif x.dtype == np.uint8:
            x = x.copy() if size == count else _mix_bytes(xp, x, dim, positions, weights)
        elif is_integral(x.dtype):
            raise TypeError(f"only floats and uint8 can be interpolated, not {x.dtype}")
        else:
            x = _mix(xp, x, dim, positions, weights.astype(precision))
    return x


def _mix(xp: Any, x: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    positions, weights = xp.asarray(positions), on_axis(xp.asarray(weights), dim, x.ndim)
    result = x.take(positions[0], dim) * weights[0]
    for tap in range(1, len(positions)):
        result += x.take(positions[tap], dim) * weights[tap]
    return result


def _mix_bytes(xp: Any, x: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    """As PyTorch does it: with 16-bit weights, and rounding to bytes after each axis."""
    weights, largest = weights.copy(), weights[0].max()
    for tap in range(1, len(positions)):  # Taps beyond an edge join the edge's before rounding.
        joined = weights[tap - 1] * (positions[tap] == positions[tap - 1])
        weights[tap - 1] -= joined
        weights[tap] += joined
        largest = max(largest, weights[tap].max())
    bits = next((n for n in range(22) if int(0.5 + largest * 2 ** (n + 1)) >= 1 << 15), 22)
    whole = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    total = _mix(xp, x, dim, positions, whole) + (1 << bits - 1)
    return (total >> bits).clip(0, 255).astype(np.uint8)


def _declare_resizing(name: str, rank: int, method: Callable[..., Taps]) -> None:
    corners = "" if "nearest" in name else "align_corners"

    def by_size(xp: Any, self: Tensor, output_size: list[int], *rest: Any) -> Tensor:
        return _resize(xp, self, method, output_size, bool(corners and rest[0]), rest[-rank:])

    def by_size_or_scale(xp: Any, input: Tensor, output_size: Any, *rest: Any) -> Tensor:
        scales = rest[-1] or [None] * rank
        if output_size is None:
            output_size = [int(n * by) for n, by in zip(input.shape[2:], scales, strict=True)]
        return by_size(xp, input, output_size, *rest[:-1], *scales)

    optional = dict.fromkeys(_SCALES[rank].split())
    aten(name, schema(f"self output_size {corners}", **optional), **_RESIZE)(by_size)
    parameters = schema(f"input output_size {corners} scale_factors")
    aten(f"{name}.vec", parameters, **_RESIZE)(by_size_or_scale)


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _declare_resizing(
        f"upsample_nearest{_rank}d", _rank, _nearest_in_image if _rank == 2 else _nearest
    )
    _declare_resizing(f"_upsample_nearest_exact{_rank}d", _rank, _nearest_exact)
    _declare_resizing(f"upsample_{_name}{_rank}d", _rank, _linear)
_declare_resizing("upsample_bicubic2d", 2, _bicubic)
_declare_resizing("_upsample_bilinear2d_aa", 2, _antialiased(lambda d: _triangle(np, d), 1))
_declare_resizing("_upsample_bicubic2d_aa", 2, _antialiased(lambda d: _cubic(np, d, -0.5), 2))


def _apply_padding(
    xp: Any, at: Tensor, size: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if padding_mode == _ZEROS:
        return at
    if padding_mode == _REFLECTION:
        low, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
        at = span - abs(xp.fmod(abs(at - low), 2 * span) - span) + low
    return at.clip(0, size - 1)


def _grid_taps(
    xp: Any, coordinates: Tensor, size: int, mode: int, padding_mode: int, align_corners: bool
) -> list[Taps]:
    shifted = (coordinates + 1) / 2
    at = shifted * (size - 1) if align_corners else shifted * size - 0.5
    if mode != _BICUBIC:  # Which confines each tap by itself.
        at = _apply_padding(xp, at, size, padding_mode, align_corners)
    taps = []
    for offset in {_BILINEAR: (0, 1), _NEAREST: (0,), _BICUBIC: (-1, 0, 1, 2)}[mode]:
        place = xp.rint(at) if mode == _NEAREST else xp.floor(at) + offset
        if mode == _BICUBIC:
            weight = _cubic(xp, place - at)
            place = _apply_padding(xp, place, size, padding_mode, align_corners)
        else:
            weight = xp.ones_like(at) if mode == _NEAREST else _triangle(xp, place - at)
        inside = (place >= 0) & (place < size)
        taps.append((xp.where(inside, place, 0).astype(INT64), weight * inside))
    return taps


@aten("grid_sampler grid_sampler_2d grid_sampler_3d", **_RESIZE)
def _sample_grid(
    xp: Any,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    batch, channels, *sizes = input.shape
    per_axis = [
        _grid_taps(xp, grid[..., -1 - dim], size, interpolation_mode, padding_mode, align_corners)
        for dim, size in enumerate(sizes)
    ]
    samples, pixels = on_axis(xp.arange(batch), 0, grid.ndim - 1), xp.moveaxis(input, 1, -1)
    result = xp.zeros((*grid.shape[:-1], channels), input.dtype)
    for corner in itertools.product(*per_axis):
        positions, weights = zip(*corner, strict=True)
        result += pixels[(samples, *positions)] * math.prod(w[..., None] for w in weights)
    return xp.moveaxis(result, -1, 1).copy()


@aten("affine_grid_generator", widen=True)
def _affine_grid(xp: Any, theta: Tensor, size: list[int], align_corners: bool) -> Tensor:
    spatial = size[2:]
    points = xp.ones((*spatial, len(spatial) + 1), theta.dtype)
    for dim, count in enumerate(spatial):
        places = linspace(xp, -1 if count > 1 else 0, 1, count, theta.dtype)
        places = places if align_corners else places * (count - 1) / count
        points[..., -2 - dim] = on_axis(places, dim, len(spatial))
    moved = points.reshape(1, -1, len(spatial) + 1) @ theta.swapaxes(1, 2)
    return moved.reshape(len(theta), *spatial, len(spatial))
