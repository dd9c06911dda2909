"""Joining, repeating and reordering: new tensors made of the elements of others."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.aten.declaring import aten
from anabranch.engine.ops.aten.padding import with_margins
from anabranch.engine.ops.aten.rules import (
    BOOL,
    Tensor,
    along,
    as_dtype,
    axes,
    axis,
    contiguous,
    promote_types,
    promoted,
    widened,
)
from anabranch.engine.ops.aten.shapes import diagonal, meshgrid, unsqueeze


@aten("cat concat concatenate")
def cat(xp: Any, tensors: list[Tensor], dim: int = 0) -> Tensor:
    dtype = functools.reduce(promote_types, (tensor.dtype for tensor in tensors))
    # An empty vector joins with anything, which is how caches begin.
    parts = [as_dtype(tensor, dtype) for tensor in tensors if tensor.shape != (0,)]
    if not parts:
        return xp.empty(0, dtype)
    return contiguous(xp.concatenate(parts, axis(dim, parts[0].ndim)))


aten("stack")(lambda xp, tensors, dim=0: cat(xp, [unsqueeze(xp, t, dim) for t in tensors], dim))
aten("hstack")(
    lambda xp, tensors: cat(xp, [*map(xp.atleast_1d, tensors)], int(tensors[0].ndim > 1))
)
aten("vstack")(lambda xp, tensors: cat(xp, [*map(xp.atleast_2d, tensors)]))
aten("dstack")(lambda xp, tensors: cat(xp, [*map(xp.atleast_3d, tensors)], 2))
aten("column_stack")(
    lambda xp, tensors: cat(xp, [t if t.ndim > 1 else t.reshape(t.size, 1) for t in tensors], 1)
)


@aten("repeat")
def _repeat(xp: Any, self: Tensor, repeats: list[int]) -> Tensor:
    if len(repeats) < self.ndim:
        raise ValueError(f"{repeats} repeats too few axes of a tensor of shape {self.shape}")
    pairs = list(zip(repeats, (1,) * (len(repeats) - self.ndim) + self.shape, strict=True))
    spread = self.reshape([n for _, size in pairs for n in (1, size)])
    repeated = xp.broadcast_to(spread, tuple(n for pair in pairs for n in pair))
    return repeated.copy().reshape([count * size for count, size in pairs])


aten("tile")(lambda xp, self, dims: _repeat(xp, self, [1] * (self.ndim - len(dims)) + list(dims)))


@aten("repeat_interleave.Tensor", data_dependent=True)
def _repeated_positions(xp: Any, repeats: Tensor, output_size: int | None = None) -> Tensor:
    ends = repeats.cumsum()
    total = int(repeats.sum()) if output_size is None else output_size
    is_invalid = (repeats < 0).any() | (repeats.sum() != total)
    fail_if(is_invalid, ValueError("repeats must not be negative, and must add up to output_size"))
    return xp.searchsorted(ends, xp.arange(total), "right").astype(repeats.dtype, copy=False)


@aten("repeat_interleave.self_Tensor", data_dependent=True)
@aten("repeat_interleave.self_int")
def _repeat_each(
    xp: Any, self: Tensor, repeats: Any, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    self, dim = (self.reshape(-1), 0) if dim is None else (self, axis(dim, self.ndim))
    if isinstance(repeats, int):
        return self.repeat(repeats, dim)
    counts = xp.broadcast_to(repeats, (self.shape[dim],))
    return self.take(_repeated_positions(xp, counts, output_size), dim)


@aten("flip")
def flip(xp: Any, self: Tensor, dims: list[int]) -> Tensor:
    flipped = axes(dims, self.ndim) if dims else ()
    steps = (slice(None, None, -1 if dim in flipped else 1) for dim in range(self.ndim))
    return self[(*steps, ...)].copy()


aten("fliplr")(lambda xp, self: flip(xp, self, [1]))
aten("flipud")(lambda xp, self: flip(xp, self, [0]))
aten("rot90")(lambda xp, self, k=1, dims=(0, 1): xp.rot90(self, k, tuple(dims)).copy())


@aten("roll")
def _roll(xp: Any, self: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    if not self.size or not self.ndim:
        return self.copy()
    shifts = (shifts,) if isinstance(shifts, int) else tuple(shifts)
    if dims in ((), []):
        return xp.roll(self.reshape(-1), shifts[0]).reshape(self.shape)
    return contiguous(xp.roll(self, shifts, axes(dims, self.ndim)))


def _kept_where(xp: Any, keep: Tensor, x: Tensor) -> Tensor:
    wide = widened(x)
    return xp.where(keep, wide, wide.dtype.type(0)).astype(x.dtype, order="C", copy=False)


def _offsets_from_diagonal(xp: Any, x: Tensor) -> Tensor:
    return xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]


aten("tril", in_place=True)(
    lambda xp, self, diagonal=0: _kept_where(xp, _offsets_from_diagonal(xp, self) <= diagonal, self)
)
aten("triu", in_place=True)(
    lambda xp, self, diagonal=0: _kept_where(xp, _offsets_from_diagonal(xp, self) >= diagonal, self)
)


@aten("diag_embed")
def _embed_diagonal(
    xp: Any, self: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    shape = list(self.shape[:-1])
    for dim in sorted(axis(dim, self.ndim + 1) for dim in (dim1, dim2)):
        shape.insert(dim, self.shape[-1] + abs(offset))
    result = xp.zeros(shape, self.dtype)
    diagonal(xp, result, offset, dim1, dim2)[...] = self
    return result


aten("diag")(
    lambda xp, self, diagonal=0: (
        _embed_diagonal(xp, self, diagonal) if self.ndim == 1 else self.diagonal(diagonal).copy()
    )
)


@aten("diff")
def _differences(
    xp: Any, self: Tensor, n: int = 1, dim: int = -1, prepend: Tensor = None, append: Tensor = None
) -> Tensor:
    dim = axis(dim, self.ndim)
    joined = cat(xp, [x for x in (prepend, self, append) if x is not None] if n else [self], dim)
    result = widened(joined)
    subtract = xp.not_equal if result.dtype == BOOL else xp.subtract
    for _ in range(n):
        result = subtract(result[along(dim, slice(1, None))], result[along(dim, slice(-1))])
    return as_dtype(result, joined.dtype)


@aten("pixel_shuffle")
def _pixel_shuffle(xp: Any, self: Tensor, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), by = self.shape, upscale_factor
    blocks = self.reshape(math.prod(batch), channels // by**2, by, by, height, width)
    shape = (*batch, channels // by**2, height * by, width * by)
    return blocks.transpose(0, 1, 4, 2, 5, 3).copy().reshape(shape)


@aten("pixel_unshuffle")
def _pixel_unshuffle(xp: Any, self: Tensor, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), by = self.shape, downscale_factor
    blocks = self.reshape(math.prod(batch), channels, height // by, by, width // by, by)
    shape = (*batch, channels * by**2, height // by, width // by)
    return blocks.transpose(0, 1, 3, 5, 2, 4).copy().reshape(shape)


@aten("channel_shuffle native_channel_shuffle")
def _channel_shuffle(xp: Any, self: Tensor, groups: int) -> Tensor:
    batch, channels, *spatial = self.shape
    grouped = self.reshape(batch, groups, channels // groups, *spatial)
    return grouped.swapaxes(1, 2).copy().reshape(self.shape)


aten("diagflat")(lambda xp, self, offset=0: _embed_diagonal(xp, self.reshape(-1), offset))


@aten("block_diag")
def _block_diagonal(xp: Any, tensors: list[Tensor]) -> Tensor:
    blocks = [xp.atleast_2d(tensor) for tensor in promoted(*tensors)]
    width, start, bands = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        bands.append(with_margins(xp, block, [(start, width - start - block.shape[1])]))
        start += block.shape[1]
    return cat(xp, bands)


@aten("cartesian_prod")
def _cartesian_product(xp: Any, tensors: list[Tensor]) -> Tensor:
    columns = [grid.reshape(-1, 1) for grid in meshgrid(xp, tensors)]
    return cat(xp, columns, 1) if len(tensors) > 1 else tensors[0].copy()


@aten("linalg_vander")
def _powers(xp: Any, x: Tensor, N: int | None = None) -> Tensor:
    x = xp.atleast_1d(x.astype(np.int64) if x.dtype.kind in "biu" else x)
    count = x.shape[-1] if N is None else N
    if count < 2:
        raise ValueError(f"a Vandermonde matrix needs at least two columns, got {count}")
    factors = xp.where(xp.arange(count) == 0, x.dtype.type(1), x[..., None])
    return factors.cumprod(axis=-1)
