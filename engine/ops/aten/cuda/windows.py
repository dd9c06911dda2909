"""How the kernels of convolution and pooling are told where their windows lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MAX_RANK = 3


class Axis(NamedTuple):
    """So many `windows` along an axis of `size`. The first starts `before` its beginning.

    A stride of 0 stands for an adaptive pool, whose longest window has `taps`.
    """

    size: int
    windows: int
    taps: int = 1
    stride: int = 1
    before: int = 0
    dilation: int = 1


def image_settings(
    samples: int, channels: int, axes: Sequence[Axis], steps: Sequence[int]
) -> list[int]:
    """An `Image` of common.cu. `steps` are those of the samples, the channels and the axes."""
    settings = [samples, channels, *steps[:2], *(*Axis(1, 1), 0) * (MAX_RANK - len(axes))]
    for axis, step in zip(axes, steps[2:], strict=True):
        settings += (*axis, step)
    return settings
