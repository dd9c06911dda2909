"""A fused loop without a compiled kernel: its members' own, on blocks that fit the cache."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.geometry import Block, Geometry, cut, part_of
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.threads import parallel

BLOCK_BYTES = 1 << 18  # Smaller ones fit a nearer cache, but threads then queue for the GIL.
_SHARED_SECONDS = 4e-4  # By the estimate for NumPy. Less is not worth waking another worker.


def block_size(routine: Routine) -> int:
    return BLOCK_BYTES // max(routine.result.dtype.itemsize, 4)


class Blocks:
    """For operands of one layout. Those at the positions in `dropped` lack the last axis."""

    def __init__(
        self, routine: Routine, geometry: Geometry, has_rows: bool, dropped: Collection[int] = ()
    ) -> None:
        self._routine, self._merged, self._has_rows = routine, geometry.merged, has_rows
        self._rank = len(geometry.shape)
        # A vector along the rows stays as it is, since a layer norm expects its weight that way.
        self._shapes = [
            math.prod(own[:-1] if has_rows else own) > 1 and own[: len(own) - (n in dropped)]
            for n, own in enumerate(geometry.shapes)
        ]

    def run(
        self, operands: Sequence[Any], results: Sequence[Any], seconds: float, is_in_place: bool
    ) -> None:
        """Fill the results, which are C-contiguous, and make any store."""
        routine, merged, limit = self._routine, self._merged, block_size(self._routine)
        threads = parallel.available_threads() if seconds > _SHARED_SECONDS else 1
        if self._has_rows:
            blocks = cut(merged[:-1], max(limit // merged[-1], 1), threads)
        else:
            blocks = cut(merged, limit, threads)
        pairs = zip(operands, self._shapes, strict=True)
        given = [x.reshape(own) if own else x for x, own in pairs]
        wholes = list(map(self._merge, results))
        # Operands may lie in the target, and an error must leave that as it was.
        stage = pool.empty(operands[-1].shape, operands[-1].dtype) if routine.stores else None

        def run_block(block: Block) -> None:
            pairs = zip(given, self._shapes, strict=True)
            parts = [part_of(x, block) if own else x for x, own in pairs]
            if routine.is_simple:
                target = wholes[0][block]
                routine.fill(target, None if is_in_place else target, parts)
                return
            if stage is not None:
                old, parts[-1] = parts[-1], self._merge(stage)[block]
                if routine.reads_target:
                    parts[-1][...] = old
            made = routine.run(None, None, *parts)
            for whole, part in zip(wholes, [made] if len(wholes) == 1 else made or (), strict=True):
                whole[block] = part

        parallel.parallel_for(run_block, blocks, threads)
        if stage is not None:
            operands[-1][...] = stage

    def _merge(self, result: Any) -> Any:
        if not self._has_rows:
            return result.reshape(self._merged)
        return result.reshape(self._merged[:-1] + result.shape[self._rank - 1 :])
