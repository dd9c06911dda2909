"""Sizes and values read as Python numbers, and the checks that an export makes on them."""

from __future__ import annotations

from typing import Any

from anabranch.devices.checks import fail_if
from anabranch.engine.errors import InputError
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.rules import Tensor, axis, widened

_CHECK: dict[str, Any] = {"structural": True, "check": True}

aten("sym_size.int size.int", structural=True)(lambda xp, self, dim: self.shape[dim])
aten("sym_numel numel", structural=True)(lambda xp, self: self.size)
aten("sym_stride.int", structural=True)(
    lambda xp, self, dim: self.strides[axis(dim, self.ndim)] // self.itemsize
)
aten("item _local_scalar_dense", on_host=True)(lambda xp, self: widened(self).item())
aten("is_nonzero", on_host=True)(lambda xp, self: bool(self.item()))
aten("equal", on_host=True)(
    lambda xp, self, other: self.shape == other.shape and bool((self == other).all())
)
aten("allclose", on_host=True)(
    lambda xp, self, other, rtol=1e-5, atol=1e-8, equal_nan=False: bool(
        xp.allclose(widened(self), widened(other), rtol, atol, equal_nan)
    )
)


@aten("sym_storage_offset", on_host=True)
def _storage_offset(xp: Any, self: Tensor) -> int:
    if not isinstance(self.base, xp.ndarray) or self.base.dtype != self.dtype:
        return 0
    return int((self.ctypes.data - self.base.ctypes.data) // self.itemsize)


@aten("sym_is_contiguous", structural=True)
def _is_contiguous(xp: Any, self: Tensor, memory_format: Any = "contiguous_format") -> bool:
    if memory_format in ("channels_last", "channels_last_3d"):
        self = self.transpose(0, *range(2, self.ndim), 1)
    return bool(self.flags.c_contiguous)


@aten("_assert_tensor_metadata", ignores={"device": None, "layout": None}, **_CHECK)
def _assert_metadata(
    xp: Any, a: Tensor, size: Any = None, stride: Any = None, dtype: Any = None
) -> None:
    if dtype is not None and a.dtype != dtype:
        raise InputError(f"the model expects a tensor of dtype {dtype} here, got {a.dtype}")
    if size is not None and tuple(size) != a.shape:
        raise InputError(f"the model expects a tensor of shape {tuple(size)} here, got {a.shape}")


@aten("_assert_scalar", **_CHECK)
def _assert_scalar(xp: Any, self: Any, assert_msg: str) -> None:
    if not self:
        raise InputError(assert_msg)


@aten("sym_constrain_range", **_CHECK)
def _constrain(xp: Any, size: int, min: int | None = None, max: int | None = None) -> None:
    if min is not None and size < min:
        raise InputError(f"the model expects a number of at least {min} here, got {size}")
    if max is not None and size > max:
        raise InputError(f"the model expects a number of at most {max} here, got {size}")


aten("sym_constrain_range_for_size", **_CHECK)(
    lambda xp, size, min=None, max=None: _constrain(xp, size, min or 0, max)
)


@aten("_assert_async.msg", schema("self assert_msg"), check=True)
@aten("_assert_async", schema("self"), check=True)
def _assert_tensor(xp: Any, self: Tensor, message: str = "the model's assertion failed") -> None:
    fail_if(widened(self).reshape(()) == 0, InputError(message))
