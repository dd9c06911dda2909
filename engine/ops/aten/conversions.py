"""Copies, and changes of dtype or of memory format."""

from __future__ import annotations

from typing import Any

from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops.aten.declaring import PLACEMENT, aten, mutation, schema
from anabranch.engine.ops.aten.rules import BOOL, Tensor, filling, floating

_MAY_ALIAS: dict[str, Any] = {"views": ("self",)}
_OPTIONS = {"non_blocking": False, "copy": False, "memory_format": None}


def convert(self: Tensor, dtype: Any, copy: bool, memory_format: str | None = None) -> Tensor:
    dtype = self.dtype if dtype is None else dtype
    if self.dtype.kind == "c" and dtype.kind != "c" and dtype != BOOL:
        self, copy = self.real, True
    if memory_format in ("channels_last", "channels_last_3d"):
        moved = self.transpose(0, *range(2, self.ndim), 1).astype(dtype, order="C", copy=copy)
        return moved.transpose(0, -1, *range(1, self.ndim - 1))
    # NumPy would make the repeated axis of a broadcast the innermost one.
    keeps_layout = memory_format != "contiguous_format" and (0 not in self.strides or not copy)
    return self.astype(dtype, order="K" if keeps_layout else "C", copy=copy)


@aten("to.dtype", schema("self dtype", **_OPTIONS), **_MAY_ALIAS)
def _to(xp: Any, self: Tensor, dtype: Any, non_blocking: bool, copy: bool, layout: Any) -> Tensor:
    return convert(self, dtype, copy, layout)


aten("to.device", schema("self device dtype", **_OPTIONS), **_MAY_ALIAS)(
    lambda xp, self, device, *options: _to(xp, self, *options)
)
aten("to.other", schema("self other", **_OPTIONS), **_MAY_ALIAS)(
    lambda xp, self, other, *options: _to(xp, self, other.dtype, *options)
)
aten("to.dtype_layout", schema("self", dtype=None, **PLACEMENT, **_OPTIONS), **_MAY_ALIAS)(
    lambda xp, self, dtype, *options: _to(xp, self, dtype, *options[len(PLACEMENT) :])
)
aten("_to_copy", schema("self", dtype=None, **PLACEMENT, non_blocking=False, memory_format=None))(
    lambda xp, self, dtype, *options: convert(self, dtype, True, options[-1])
)
aten("type_as", **_MAY_ALIAS)(lambda xp, self, other: convert(self, other.dtype, False))
aten("clone")(lambda xp, self, memory_format=None: convert(self, None, True, memory_format))
aten("lift_fresh_copy")(lambda xp, self: self.copy())
aten("contiguous", **_MAY_ALIAS)(
    lambda xp, self, memory_format="contiguous_format": convert(
        self, None, False, memory_format or "contiguous_format"
    )
)


@mutation("copy")
def copy_into(xp: Any, self: Tensor, src: Any, non_blocking: bool = False) -> None:
    is_tensor = hasattr(src, "dtype")
    self[...] = (
        convert(src, self.dtype, False) if is_tensor else filling(src, self.dtype, self.size)
    )


mutation("fill.Scalar fill.Tensor")(lambda xp, self, value: copy_into(xp, self, value))
mutation("zero")(lambda xp, self: copy_into(xp, self, 0))


@aten("resize_", ignores={"memory_format": None}, views=("self",))
def _resize(xp: Any, self: Tensor, size: list[int]) -> Tensor:
    """An export reads the result from here on, so `self` may keep its shape."""
    result = xp.zeros(size, self.dtype)
    flat = self.T.ravel() if self.flags.f_contiguous else self.ravel()
    if result.size <= self.size:
        return flat[: result.size].reshape(size)
    result.reshape(-1)[: self.size] = flat
    return result


@aten("complex")
def _complex(xp: Any, real: Tensor, imag: Tensor) -> Tensor:
    real, imag = xp.broadcast_arrays(real, imag)
    result = xp.empty(real.shape, xp.result_type(real.dtype, xp.complex64))
    result.real[...], result.imag[...] = real, imag
    return result


aten("polar")(lambda xp, abs, angle: _complex(xp, abs * xp.cos(angle), abs * xp.sin(angle)))
# Adding zero turns -0.0, whose angle would be pi, into 0.0.
aten("angle", widen=True)(lambda xp, self: elements.angle(xp, floating(self) + 0))
