"""Range checks on arrays of indices. CuPy would wrap a bad index round and say nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.devices.device import is_cuda
from anabranch.engine.ops.cuda_lookups import check_range, out_of_range


def check_indices(xp: Any, indices: Any, size: int, *, allow_negative: bool = True) -> None:
    """Raise IndexError, on a device without a host wait, unless all indices fit an axis."""
    if not indices.size or (xp is np and allow_negative):  # NumPy checks that case itself.
        return
    if is_cuda(xp) and indices.dtype.kind in "iu":
        check_range(xp, indices, size, allow_negative)
        return
    low = -size if allow_negative else 0
    if xp is np:
        is_outside = indices.min() < low or indices.max() >= size
    elif indices.dtype.kind == "u":
        is_outside = indices.max() >= size
    else:
        wide = indices.astype(np.int64, copy=False)
        is_outside = ((wide < low) | (wide >= size)).any()
    fail_if(is_outside, out_of_range(size))


def require_within(indices: Any, size: int, error: Exception) -> None:
    """Fail unless all lie in `range(size)`. CuPy's own checks wait for the device."""
    wide = indices.astype(np.int64, copy=False)
    fail_if(((wide < 0) | (wide >= size)).any(), error)


def checked_index(xp: Any, shape: tuple[int, ...], index: Any) -> Any:
    """Check each integer array or list in a NumPy-style index against the axis that it indexes."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(xp.asarray(part) if isinstance(part, list) and part else part for part in parts)

    def axes_taken(part: Any) -> int:
        if isinstance(part, xp.ndarray) and part.dtype == bool:
            return int(part.ndim)
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    axis = 0
    for part in parts:
        if part is ...:
            axis += len(shape) - sum(map(axes_taken, parts))
        elif isinstance(part, xp.ndarray) and part.dtype.kind in "iu" and axis < len(shape):
            check_indices(xp, part, shape[axis])
        axis += axes_taken(part)
    return parts
