"""Look-ups by arrays of indices, and the positions that a condition picks."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.rules import (
    BOOL,
    INT64,
    Tensor,
    as_dtype,
    axis,
    contiguous,
    on_axis,
    result_type,
    widened,
)
from anabranch.engine.ops.bounds import check_indices, checked_index
from anabranch.engine.ops.costs import result_cost
from anabranch.engine.ops.cuda_lookups import gathered, indexed, taken


def _integers(index: Tensor) -> Tensor:
    if index.dtype.kind not in "iu" and index.size:
        raise TypeError(f"indices must be integers, not {index.dtype}")
    return as_dtype(index, INT64)


def _take_on(xp: Any, x: Tensor, index: Tensor, dim: int, allow_negative: bool = False) -> Tensor:
    if (found := taken(xp, x, index, dim, allow_negative)) is not None:
        return found
    check_indices(xp, index, x.shape[dim], allow_negative=allow_negative)
    return x.take(_integers(index), dim)


@aten("embedding", ignores={"scale_grad_by_freq": False, "sparse": False}, cost=result_cost)
def embedding(xp: Any, weight: Tensor, indices: Tensor, padding_idx: int = -1) -> Tensor:
    return _take_on(xp, weight, indices, 0)


@aten("index_select", cost=result_cost)
def _index_select(xp: Any, self: Tensor, dim: int, index: Tensor) -> Tensor:
    result = _take_on(xp, xp.atleast_1d(self), index.reshape(-1), axis(dim, self.ndim))
    return result if self.ndim else result.reshape(())


def _require_fit(shape: tuple[int, ...], dim: int, index: Tensor) -> None:
    others = zip(index.shape, shape, strict=False)
    if index.ndim != len(shape) or any(n > m for i, (n, m) in enumerate(others) if i != dim):
        raise ValueError(f"an index of shape {index.shape} does not fit a tensor of shape {shape}")


def positions_along(xp: Any, shape: tuple[int, ...], dim: int, index: Tensor) -> tuple[Any, ...]:
    """The index that pairs each element of `index` with its own place on the other axes."""
    _require_fit(shape, dim, index)
    check_indices(xp, index, shape[dim], allow_negative=False)
    return tuple(
        _integers(index) if i == dim else on_axis(xp.arange(n), i, index.ndim)
        for i, n in enumerate(index.shape)
    )


@aten("gather", ignores={"sparse_grad": False}, cost=result_cost)
def gather(xp: Any, self: Tensor, dim: int, index: Tensor) -> Tensor:
    if not index.size:
        return xp.empty(index.shape, self.dtype)
    x, picks, dim = xp.atleast_1d(self), xp.atleast_1d(index), axis(dim, self.ndim)
    _require_fit(x.shape, dim, picks)
    if (found := gathered(xp, x, picks, dim)) is None:
        found = contiguous(x[positions_along(xp, x.shape, dim, picks)])
    return found.reshape(index.shape)


@aten("take", cost=result_cost)
def _take(xp: Any, self: Tensor, index: Tensor) -> Tensor:
    return _take_on(xp, self.reshape(-1), index, 0, allow_negative=True)


@aten("take_along_dim", cost=result_cost)
def _take_along(xp: Any, self: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(xp, self.reshape(-1), 0, indices.reshape(-1))
    check_indices(xp, indices, self.shape[dim])
    return contiguous(xp.take_along_axis(self, _integers(indices), axis(dim, self.ndim)))


def is_mask(part: Any) -> bool:
    return not isinstance(part, slice) and part.dtype == BOOL


def numpy_index(xp: Any, shape: tuple[int, ...], indices: list[Tensor]) -> tuple[Any, ...]:
    """ATen's list of indices, where None skips an axis and bytes are a mask, in NumPy's terms."""

    def convert(part: Tensor) -> Any:
        if part is None:
            return slice(None)
        return as_dtype(part, BOOL) if part.dtype in (BOOL, np.uint8) else _integers(part)

    parts, at = tuple(map(convert, indices)), 0
    for part in parts:  # NumPy lets an empty mask of any shape pass.
        if is_mask(part) and part.shape != shape[at : at + part.ndim]:
            raise IndexError(f"a mask of shape {part.shape} does not fit the shape {shape}")
        at += part.ndim if is_mask(part) else 1
    return parts if xp is np else checked_index(xp, shape, parts)


@aten("index.Tensor _unsafe_index.Tensor", cost=result_cost)
def _index(xp: Any, self: Tensor, indices: list[Tensor]) -> Tensor:
    if not any(part is not None and part.dtype == np.uint8 for part in indices):
        parts = [slice(None) if part is None else part for part in indices]
        if (found := indexed(xp, self, parts)) is not None:
            return found
    result = self[numpy_index(xp, self.shape, indices)]
    # NumPy treats a 0-d index as a plain integer, which gives a view.
    is_plain = all(part is None or not part.ndim for part in indices)
    return result.copy() if is_plain else contiguous(result)


@aten("_unsafe_masked_index", widen=True)
def _masked_index(xp: Any, self: Tensor, mask: Tensor, indices: list[Tensor], fill: Any) -> Tensor:
    inside = [
        part if part is None else part.clip(-size, size - 1)
        for part, size in zip(indices, self.shape, strict=False)
    ]
    return xp.where(mask, _index(xp, self, inside), self.dtype.type(fill))


@aten("masked_select", data_dependent=True)
def _masked_select(xp: Any, self: Tensor, mask: Tensor) -> Tensor:
    values, chosen = xp.broadcast_arrays(self, mask)
    return values.reshape(-1)[chosen.reshape(-1)]


@aten("nonzero argwhere", data_dependent=True)
def _nonzero(xp: Any, self: Tensor) -> Tensor:
    found = xp.argwhere(xp.atleast_1d(as_dtype(self, BOOL)))
    return contiguous(found[:, : self.ndim].astype(INT64, copy=False))


@aten("where", schema("condition"), data_dependent=True)
@aten("nonzero_numpy", data_dependent=True)
def _nonzero_by_axis(xp: Any, self: Tensor) -> list[Tensor]:
    return [column.copy() for column in _nonzero(xp, xp.atleast_1d(self)).T]


@aten("nonzero_static")
def _nonzero_static(xp: Any, self: Tensor, size: int, fill_value: int = -1) -> Tensor:
    found, result = _nonzero(xp, self)[:size], xp.full((size, self.ndim), fill_value, INT64)
    result[: len(found)] = found
    return result


@aten("one_hot")
def _one_hot(xp: Any, self: Tensor, num_classes: int = -1) -> Tensor:
    count = int(self.max()) + 1 if num_classes == -1 else num_classes
    check_indices(xp, self, count, allow_negative=False)
    return (self[..., None] == xp.arange(count)).astype(INT64, order="C")


@aten("isin.Scalar_Tensor", schema("element test_elements", assume_unique=False, invert=False))
@aten("isin.Tensor_Scalar", schema("elements test_element", assume_unique=False, invert=False))
@aten("isin.Tensor_Tensor")
def _is_in(
    xp: Any, elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    dtype = result_type(elements, test_elements)
    one, other = (xp.asarray(widened(as_dtype(x, dtype))) for x in (elements, test_elements))
    return xp.isin(one, other, invert=invert)
