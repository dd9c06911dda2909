"""Look-ups by arrays of indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.declaring import aten
from anabranch.engine.ops.aten.rules import axis
from anabranch.engine.ops.bounds import check_indices, checked_index
from anabranch.engine.ops.costs import result_cost


@aten("embedding", cost=result_cost)
def _embedding(
    xp: Any,
    weight: Any,
    indices: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    check_indices(xp, indices, len(weight), allow_negative=False)
    return weight.take(indices, 0)


@aten("gather", cost=result_cost)
def _gather(xp: Any, self: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    shape, dim = index.shape, axis(dim, self.ndim)
    self, index = xp.atleast_1d(self), xp.atleast_1d(index)
    check_indices(xp, index, self.shape[dim], allow_negative=False)
    # PyTorch reads a corner of `self` where NumPy would broadcast.
    corner = tuple(slice(None) if i == dim else slice(n) for i, n in enumerate(index.shape))
    return xp.take_along_axis(self[corner], index, dim).reshape(shape)


@aten("index.Tensor", cost=result_cost)
def _index(xp: Any, self: Any, indices: list[Any]) -> Any:
    parts = tuple(slice(None) if part is None else part for part in indices)
    return self[parts if xp is np else checked_index(xp, self.shape, parts)]
