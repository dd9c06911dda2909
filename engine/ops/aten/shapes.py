"""Views, sizes and conversions.

A `device` argument names where the model was exported. Placement decides where it runs, so the
kernels ignore it.
"""

from __future__ import annotations

from typing import Any

from anabranch.engine.ir.errors import InputError
from anabranch.engine.ops.aten.rules import aten, axis

VIEW: dict[str, Any] = {"views": ("self",), "seconds_per_element": 0}


@aten("sym_size.int", structural=True)
def _size(xp: Any, self: Any, dim: int) -> Any:
    return self.shape[dim]


@aten("view", **VIEW)
def _view(xp: Any, self: Any, size: list[int]) -> Any:
    return self.reshape(size)


@aten("reshape", **VIEW)
def _reshape(xp: Any, self: Any, shape: list[int]) -> Any:
    return self.reshape(shape)


@aten("expand", **VIEW)
def _expand(xp: Any, self: Any, size: list[int], implicit: bool = False) -> Any:
    added = len(size) - self.ndim
    shape = tuple(self.shape[i - added] if n == -1 else n for i, n in enumerate(size))
    return self if shape == self.shape else xp.broadcast_to(self, shape)


@aten("transpose.int", **VIEW)
def _transpose(xp: Any, self: Any, dim0: int, dim1: int) -> Any:
    return self.swapaxes(dim0, dim1) if self.ndim else self


@aten("unsqueeze", **VIEW)
def _unsqueeze(xp: Any, self: Any, dim: int) -> Any:
    return self[(slice(None),) * axis(dim, self.ndim + 1) + (None, ...)]


@aten("slice.Tensor", **VIEW)
def _slice(
    xp: Any, self: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    bounds = slice(start, end, step).indices(self.shape[dim])
    return self[(slice(None),) * axis(dim, self.ndim) + (slice(*bounds),)]


@aten("select.int", **VIEW)
def _select(xp: Any, self: Any, dim: int, index: int) -> Any:
    return self[(slice(None),) * axis(dim, self.ndim) + (index, ...)]


def _converted(self: Any, dtype: Any, copy: bool) -> Any:
    return self.astype(self.dtype if dtype is None else dtype, copy=copy)


@aten("to.dtype", views=("self",))
def _to_dtype(
    xp: Any,
    self: Any,
    dtype: Any,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Any:
    return _converted(self, dtype, copy)


@aten("to.device", views=("self",))
def _to_device(
    xp: Any,
    self: Any,
    device: Any,
    dtype: Any,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Any:
    return _converted(self, dtype, copy)


@aten("to.dtype_layout", views=("self",))
def _to_dtype_layout(
    xp: Any,
    self: Any,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Any:
    return _converted(self, dtype, copy)


@aten("_assert_tensor_metadata", structural=True, check=True)
def _assert_metadata(
    xp: Any,
    a: Any,
    size: Any = None,
    stride: Any = None,
    dtype: Any = None,
    device: Any = None,
    layout: Any = None,
) -> None:
    if dtype is not None and a.dtype != dtype:
        raise InputError(f"the model expects a tensor of dtype {dtype} here, got {a.dtype}")
    if size is not None and tuple(size) != a.shape:
        raise InputError(f"the model expects a tensor of shape {tuple(size)} here, got {a.shape}")
