"""Kernels that make each row of their result from one row of their operand, on the host.

A row is the last `depth` axes. For a convolution or a pool it is a window, with channels last.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.matrices import Matrix
from anabranch.engine.ops.aten.convolution import window_counts
from anabranch.engine.ops.aten.rules import as_rows
from anabranch.engine.ops.costs import GAIN_BESIDE_BLAS, SECONDS_PER_MULTIPLY_ADD
from anabranch.engine.threads import parallel

_SHARED_SECONDS = 3e-4


class Product:
    name = "product"

    def __init__(self, matrix: Matrix, depth: int, example_rows: int) -> None:
        self.matrix = matrix
        self.depth = depth
        self.widest = max(matrix.depth, matrix.width)
        multiply_adds = example_rows * matrix.depth * matrix.width
        self.seconds = multiply_adds * SECONDS_PER_MULTIPLY_ADD * GAIN_BESIDE_BLAS

    def __call__(self, x: Any, out: Any = None) -> Any:
        matrix = self.matrix
        if type(x) is not np.ndarray or x.ndim < self.depth:
            return x @ matrix.form.dense()
        head = x.shape[: x.ndim - self.depth]
        shape = (*head, matrix.width)
        if x.dtype != matrix.dtype or math.prod(x.shape[len(head) :]) != matrix.depth or not x.size:
            return (as_rows(x, self.depth) @ matrix.form.dense()).reshape(shape)
        if out is None or out.shape != shape or not out.flags.c_contiguous:
            out = pool.empty(shape, matrix.dtype)
        if self.depth > 1 or x.strides[-1] != x.itemsize:
            scattered, x = x, pool.empty(x.shape, x.dtype)
            x[...] = scattered
        rows = x.reshape(-1, matrix.depth)
        with np.errstate(all="ignore") if matrix.form.uses_blas else nullcontext():
            self._multiply(rows, out.reshape(-1, matrix.width))
        return out

    def _multiply(self, rows: Any, out: Any) -> None:
        """Both are matrices with dense rows."""
        matrix = self.matrix
        matrix.note_use(len(rows))
        width, form = matrix.width, matrix.form
        is_long = matrix.seconds_for(len(rows)) > _SHARED_SECONDS
        if (form.has_threads and not parallel.expects_helpers()) or not (
            form.has_threads or is_long
        ):
            form.multiply(rows, out, slice(0, width))
        elif is_long and (threads := parallel.available_threads()) > 1:
            step = -(-width // (threads * form.granule)) * form.granule
            bands = [slice(start, start + step) for start in range(0, width, step)]
            parallel.parallel_for(partial(form.multiply, rows, out), bands, threads)
        else:
            with parallel.alone() if form.has_threads else nullcontext():
                form.multiply(rows, out, slice(0, width))


class WindowSum:
    """A depthwise convolution. `taps` has a window's shape."""

    name = "depthwise"

    def __init__(self, taps: Any, example_rows: int) -> None:
        self._taps = taps
        self.depth = taps.ndim
        self.widest = taps.shape[-1]
        self.seconds = example_rows * taps.size * 5e-10
        axes = "xyz"[: taps.ndim - 1]
        self._equation = f"...{axes}c,{axes}c->...c"

    @np.errstate(all="ignore")
    def __call__(self, windows: Any, out: Any = None) -> Any:
        return np.einsum(self._equation, windows, self._taps, out=out, order="C")


class WindowMaximum:
    name = "max_pool"

    def __init__(self, window: tuple[int, ...], example_rows: int) -> None:
        self._taps = [(..., *tap, slice(None)) for tap in np.ndindex(window[:-1])]
        self.depth = len(window)
        self.widest = window[-1]
        self.seconds = example_rows * math.prod(window) * 5e-10

    def __call__(self, windows: Any, out: Any = None) -> Any:
        result = np.positive(windows[self._taps[0]], out=out, order="C")
        for tap in self._taps[1:]:
            np.maximum(result, windows[tap], out=result)
        return result


@dataclass(frozen=True, slots=True)
class Windows:
    """A view with the axes (batch, *position, *tap, channel) of a padded, channels-last batch."""

    name = "windows"

    fill: float
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def __call__(self, x: Any) -> Any:
        x = self._padded(x) if any(self.padding) else x
        counts = window_counts(x.shape[1:-1], self.kernel, self.stride, self.dilation)
        first, *spatial, last = x.strides
        pairs = itertools.chain(
            *(zip(spatial, by, strict=True) for by in (self.stride, self.dilation))
        )
        shape = (len(x), *counts, *self.kernel, x.shape[-1])
        strides = (first, *map(math.prod, pairs), last)
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def _padded(self, x: Any) -> Any:
        pairs = list(zip(x.shape[1:-1], self.padding, strict=True))
        shape = (len(x), *(n + 2 * margin for n, margin in pairs), x.shape[-1])
        inside = padded = pool.empty(shape, x.dtype)
        for axis, (n, margin) in enumerate(pairs, 1):
            outer = (slice(None),) * axis
            inside[(*outer, slice(margin))] = inside[(*outer, slice(margin + n, None))] = self.fill
            inside = inside[(*outer, slice(margin, margin + n))]
        inside[...] = x
        return padded
