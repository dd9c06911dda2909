"""Weights of int8 with a scale and a zero point for each group along a product's sums."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.buffers import aligned_empty
from anabranch.engine.kernels.numba.builder.abi import GROUP_TRAILER

_LEAST_GROUP = 16  # Smaller ones take more time and memory for their scales than for their weights.
_BLOCK = 1 << 16  # Elements that are dequantised at a time, and are still in cache for BLAS.


class Groups(NamedTuple):
    """Matrices with an element for each block of weights, which stand for `(x - zero) * scale`."""

    scales: Any
    zeros: Any

    def transposed(self) -> Groups:
        return Groups(self.scales.T, self.zeros.T)

    def are_small(self, weights: Any) -> bool:
        return bool(weights.shape[1] < _LEAST_GROUP * self.scales.shape[1])


class GroupedMatrix:
    """It is the transpose of `weights`, which have a row for each output."""

    uses_blas, has_threads = True, False
    granule = 16

    def __init__(self, weights: Any, groups: Groups) -> None:
        (width, depth), (down, across) = weights.shape, groups.scales.shape
        # Each size needs a kernel of its own, so long groups are cut to one of a few.
        size = math.gcd(depth // across, 128)
        self.group: int = size if size >= 2 * _LEAST_GROUP else depth // across
        self._weights = weights.reshape(width, -1, self.group)
        self._scales, self._zeros = (
            x.repeat(width // down, 0).repeat(depth // across // self.group, 1)[..., None]
            for x in groups
        )

    def _dequantized(self, outputs: slice) -> Any:
        block = self._weights[outputs].astype(np.float32, order="C")
        if (zeros := self._zeros[outputs]).any():
            block -= zeros.astype(np.float32)
        block *= self._scales[outputs]
        return block.reshape(len(block), -1).T

    def multiply(self, rows: Any, out: Any, band: slice) -> None:
        step = max(_BLOCK // rows.shape[1], min(4 * len(rows), 512), 16)
        stop = min(band.stop, len(self._weights))
        for first in range(band.start, stop, step):
            outputs = slice(first, min(first + step, stop))
            np.matmul(rows, self._dequantized(outputs), out[:, outputs])

    def dense(self) -> Any:
        return self._dequantized(slice(None))

    def panels(self, width: int) -> Any:
        """Runs of `width` columns. Each group's weights come before its zero points and scales."""
        total, count, group = self._weights.shape
        shape = -(-total // width), count, group + GROUP_TRAILER, width
        result = aligned_empty(shape, self._weights.dtype)
        result[-1] = 0
        sources = self._weights, self._zeros, self._scales
        for target, source in zip(_fields(result), sources, strict=True):
            for index, panel in enumerate(target):
                strip = source[index * width : (index + 1) * width]
                panel[..., : len(strip)] = strip.transpose(1, 2, 0)
        return result


def _fields(panels: Any) -> tuple[Any, Any, Any]:
    """Views of the weights, the zero points and the scales."""
    scales = panels[:, :, 1 - GROUP_TRAILER :].reshape(*panels.shape[:2], 1, -1).view(np.float32)
    return panels[:, :, :-GROUP_TRAILER], panels[:, :, -GROUP_TRAILER, None], scales


def dequantized_panels(panels: Any) -> Any:
    weights, zeros, scales = _fields(panels)
    return ((weights.astype(np.float32) - zeros) * scales).reshape(len(panels), -1, panels.shape[3])
