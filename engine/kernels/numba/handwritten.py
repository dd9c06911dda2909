"""The sources of the kernels that are written by hand, in `builder`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import computed_as


@dataclass(frozen=True, slots=True)
class Executor:
    def text(self) -> str:
        return "kernel = executor"


class Tiled(NamedTuple):
    """A kernel that multiplies in tiles which suit the processor's vector registers."""

    name: Literal["attention", "product"]
    dtype: np.dtype[Any]  # As the weights, or the operands of attention, are stored.
    group: int = 0  # How many weights of a sum share a scale and a zero point, if they have those.

    def _tile(self) -> tuple[int, int]:
        from anabranch.engine.kernels.numba.objects import tile_shape  # It loads LLVM.

        register, vectors = tile_shape()
        lanes = register // computed_as(self.dtype).itemsize
        # A head has too few columns for a wider tile.
        return lanes, 2 if self.name == "attention" else vectors

    def tile_width(self) -> int:
        return math.prod(self._tile())

    def text(self) -> str:
        sizes = (*self._tile(), self.group) if self.group else self._tile()
        return f"kernel = {self.name}({self.dtype.name!r}, *{sizes})"
