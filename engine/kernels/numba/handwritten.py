"""The kernels that are written by hand, and what their callers must know of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

CACHE_LINE = 64
TILE_ROWS = 6
MAX_TILE_BYTES = 256  # Of one row of a tile, on any processor.
QUERY_BLOCK = 8 * TILE_ROWS
NO_MASK, TRUTH_MASK, NUMBER_MASK = range(3)

MAX_TABLE = 128  # Entries for one call in a script.
PART_VARIABLES = 6
PART_SIZE = 7
# The cells of a board: three counts of parts, a flag and the job. Each count has a cache line.
TAKEN, ENDED, POSTED, SKIPPING, JOB = 8, 16, 24, 25, 26


@dataclass(frozen=True, slots=True)
class Executor:
    def source(self) -> str:
        return "kernel = executor"


class Tiled(NamedTuple):
    """A kernel that multiplies in tiles which suit the processor's vector registers."""

    name: Literal["attention", "product"]
    dtype: np.dtype[Any]

    def _tile(self) -> tuple[int, int]:
        from anabranch.engine.kernels.numba.objects import tile_shape  # It loads LLVM.

        register, vectors = tile_shape()
        # A head has too few columns for a wider tile.
        return register // self.dtype.itemsize, 2 if self.name == "attention" else vectors

    def tile_width(self) -> int:
        return math.prod(self._tile())

    def source(self) -> str:
        return f"kernel = {self.name}(np.{self.dtype.name}, *{self._tile()})"
