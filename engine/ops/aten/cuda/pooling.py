"""Pooling in one launch, which works out its windows itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.ops.aten.cuda.launching import THREADS, blocks_for, is_storable, launch, steps
from anabranch.engine.ops.aten.cuda.windows import Axis, image_settings
from anabranch.engine.ops.aten.rules import FLOAT32, INT64, Tensor, is_integral

_WARP = 32


def suits_kernels(xp: Any, x: Tensor, rank: int) -> bool:
    return bool(is_cuda(xp) and is_storable(x.dtype) and x.size and rank <= x.ndim <= rank + 2)


def largest(xp: Any, x: Tensor, axes: Sequence[Axis], with_indices: bool) -> Any:
    out = _result(xp, x, axes)
    indices = xp.empty(out.shape, INT64) if with_indices else None
    _pool(xp, "largest", axes, (0, 0), x, out, indices)
    return (out, indices) if with_indices else out


def average(
    xp: Any, x: Tensor, axes: Sequence[Axis], count_padding: bool, divisor: int | None
) -> Tensor:
    out = _result(xp, x, axes)
    _pool(xp, "average", axes, (count_padding, divisor or 0), x, out)
    return out


def _result(xp: Any, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    return xp.empty((*x.shape[: -len(axes)], *(axis.windows for axis in axes)), x.dtype)


def _pool(
    xp: Any, name: str, axes: Sequence[Axis], options: Sequence[int], x: Tensor, *outs: Tensor
) -> None:
    images = x[(None,) * (len(axes) + 2 - x.ndim)]
    samples, channels = images.shape[:2]
    settings = [*image_settings(samples, channels, axes, steps(images)), *options]
    taps = math.prod(axis.taps for axis in axes)
    lanes = 1 if taps < _WARP else _WARP if taps < _WARP * THREADS else THREADS
    # A long sum, term after term, would lose more in float32 than NumPy's does.
    is_long = lanes > 1 or x.itemsize == 8
    total = INT64 if is_integral(x.dtype) else np.dtype(np.float64) if is_long else FLOAT32
    blocks = blocks_for(outs[0].size * lanes)
    launch(xp, f"pooling.{name}", blocks, settings, x, *outs, LANES=lanes, Sum=total)
