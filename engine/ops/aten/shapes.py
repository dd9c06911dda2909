"""Views. Each shares memory with its argument wherever PyTorch's does, so writes pass through."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import Kernel
from anabranch.engine.ops.aten.declaring import VIEW, alias, aten, parameters_of, schema
from anabranch.engine.ops.aten.rules import Tensor, along, axes, axis


def _view(overloads: str, copies: str = "", **traits: Any) -> Callable[[Kernel], Kernel]:
    """Declare a view, and the overloads in `copies` that give the same in new memory."""

    def register(kernel: Kernel) -> Kernel:
        def copying(xp: Any, *args: Any) -> Any:
            result = kernel(xp, *args)
            return [part.copy() for part in result] if type(result) is list else result.copy()

        aten(copies, parameters_of(kernel))(copying)
        return aten(overloads, **(VIEW | traits))(kernel)

    return register


@_view("expand", "expand_copy")
def expand(xp: Any, self: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    added = len(size) - self.ndim
    shape = tuple(self.shape[i - added] if n == -1 else n for i, n in enumerate(size))
    if shape == (1,) * added + self.shape:
        return self.reshape(shape)  # Unlike a broadcast, this may be written to.
    return xp.broadcast_to(self, shape)


@_view("transpose.int swapdims", "transpose_copy.int")
def transpose(xp: Any, self: Tensor, dim0: int, dim1: int) -> Tensor:
    return self.swapaxes(dim0, dim1) if self.ndim else self


_view("alias detach lift_fresh positive resolve_conj resolve_neg", "alias_copy detach_copy")(
    lambda xp, self: self
)
_view("view _unsafe_view", "view_copy")(lambda xp, self, size: self.reshape(size))
_view("reshape")(lambda xp, self, shape: self.reshape(shape))
_view("view_as reshape_as")(lambda xp, self, other: self.reshape(other.shape))
_view("ravel")(lambda xp, self: self.ravel())
_view("view.dtype", "view_copy.dtype")(lambda xp, self, dtype: self.view(dtype))
_view("t numpy_T", "t_copy")(lambda xp, self: self.T)
_view("mT")(lambda xp, self: transpose(xp, self, -2, -1))
_view("swapaxes")(lambda xp, self, axis0, axis1: transpose(xp, self, axis0, axis1))
_view("permute", "permute_copy")(lambda xp, self, dims: self.transpose(dims))
_view("movedim.int movedim.intlist moveaxis.int moveaxis.intlist")(
    lambda xp, self, source, destination: xp.moveaxis(self, source, destination)
)
_view("squeeze", "squeeze_copy")(lambda xp, self: self.squeeze())
_view("expand_as")(lambda xp, self, other: expand(xp, self, other.shape))
_view("broadcast_to")(lambda xp, self, size: expand(xp, self, size))
_view("real")(lambda xp, self: self.real)
_view("imag")(lambda xp, self: self.imag)
_view("conj _conj")(lambda xp, self: xp.conj(self) if self.dtype.kind == "c" else self)
_view("mH adjoint matrix_H")(
    lambda xp, self: (xp.conj(self) if self.dtype.kind == "c" else self).swapaxes(-1, -2)
)


def _declare_at_least(name: str) -> None:
    _view(name)(lambda xp, self: getattr(xp, name)(self))
    _view(f"{name}.Sequence", views=("tensors",))(
        lambda xp, tensors: list(map(getattr(xp, name), tensors))
    )


for _rank in (1, 2, 3):
    _declare_at_least(f"atleast_{_rank}d")


@_view("view_as_real", "view_as_real_copy")
def _view_as_real(xp: Any, self: Tensor) -> Tensor:
    return self[..., None].view(self.real.dtype)


@_view("view_as_complex", "view_as_complex_copy")
def _view_as_complex(xp: Any, self: Tensor) -> Tensor:
    if self.shape[-1:] != (2,) or self.dtype not in (np.float32, np.float64):
        raise ValueError(f"expected pairs of float32 or float64, got {self.dtype} {self.shape}")
    pairs = self if self.strides[-1] == self.itemsize else self.copy()
    return pairs.view(np.result_type(self.dtype, np.complex64))[..., 0]


@_view("flatten.using_ints")
def _flatten(xp: Any, self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, start, stop = self.shape, axis(start_dim, self.ndim), axis(end_dim, self.ndim) + 1
    if start >= stop:
        raise ValueError(f"cannot flatten from dimension {start_dim} to the earlier {end_dim}")
    return self.reshape((*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@_view("unflatten.int")
def _unflatten(xp: Any, self: Tensor, dim: int, sizes: list[int]) -> Tensor:
    dim, known = axis(dim, self.ndim), math.prod(n for n in sizes if n != -1)
    sizes = [self.shape[dim] // known if n == -1 else n for n in sizes]
    return self.reshape((*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))


@_view("unsqueeze", "unsqueeze_copy")
def unsqueeze(xp: Any, self: Tensor, dim: int) -> Tensor:
    return self[along(axis(dim, self.ndim + 1), None)]


@_view("squeeze.dim squeeze.dims", "squeeze_copy.dim squeeze_copy.dims")
def _squeeze(xp: Any, self: Tensor, dim: int | list[int]) -> Tensor:
    chosen = () if dim == [] else axes(dim, self.ndim)
    return self.squeeze(tuple(i for i in chosen if self.shape[i] == 1))


@_view("slice.Tensor", "slice_copy.Tensor")
def slice_(
    xp: Any, self: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step <= 0:
        raise ValueError(f"a slice's step must be positive, got {step}")
    dim = axis(dim, self.ndim)
    return self[along(dim, slice(*slice(start, end, step).indices(self.shape[dim])))]


@_view("select.int", "select_copy.int")
def select(xp: Any, self: Tensor, dim: int, index: int) -> Tensor:
    return self[along(axis(dim, self.ndim), index)]


@_view("narrow", "narrow_copy")
def _narrow(xp: Any, self: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = self.shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"{length} elements from {start} do not fit an axis of size {size}")
    return slice_(xp, self, dim, first, first + length)


@_view("narrow.Tensor", data_dependent=True)
def _narrow_from(xp: Any, self: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    if start.ndim or start.dtype.kind not in "iu":
        raise TypeError(f"a start is one integer, not {start.dtype} {start.shape}")
    return _narrow(xp, self, dim, start.item(), length)


def _cut(self: Tensor, edges: Sequence[int], dim: int) -> list[Tensor]:
    dim = axis(dim, self.ndim)
    return [self[along(dim, slice(start, end))] for start, end in itertools.pairwise(edges)]


@_view("split_with_sizes unsafe_split_with_sizes split", "split_with_sizes_copy")
def _split_with_sizes(xp: Any, self: Tensor, split_sizes: list[int], dim: int = 0) -> list[Tensor]:
    if sum(split_sizes) != self.shape[dim] or min(split_sizes, default=0) < 0:
        raise ValueError(f"cannot split an axis of size {self.shape[dim]} into {split_sizes}")
    return _cut(self, [0, *itertools.accumulate(split_sizes)], dim)


@_view("split.Tensor split.sizes unsafe_split.Tensor", "split_copy.Tensor")
def _split(xp: Any, self: Tensor, split_size: int | list[int], dim: int = 0) -> Any:
    if not isinstance(split_size, int):
        return _split_with_sizes(xp, self, split_size, dim)
    size = self.shape[dim]
    return _cut(self, [*range(0, size, split_size), size], dim) if size else [self]


@_view("chunk unsafe_chunk")
def _chunk(xp: Any, self: Tensor, chunks: int, dim: int = 0) -> Any:
    size = self.shape[dim]
    return _split(xp, self, -(-size // chunks), dim) if size else [self] * chunks


@_view("tensor_split.sections")
def _split_evenly(xp: Any, self: Tensor, sections: int, dim: int = 0) -> list[Tensor]:
    if sections < 1:
        raise ValueError(f"cannot split an axis into {sections} sections")
    each, extra = divmod(self.shape[dim], sections)
    return _cut(self, [i * each + min(i, extra) for i in range(sections + 1)], dim)


@_view("tensor_split.indices")
def _split_at(xp: Any, self: Tensor, indices: list[int], dim: int = 0) -> list[Tensor]:
    return _cut(self, [0, *indices, self.shape[dim]], dim)


@_view("tensor_split.tensor_indices_or_sections", data_dependent=True)
def _split_by(xp: Any, self: Tensor, tensor_indices_or_sections: Tensor, dim: int = 0) -> Any:
    given = tensor_indices_or_sections
    if given.ndim > 1 or given.dtype != np.int64:
        raise TypeError(f"expected an int64 or a vector of them, got {given.dtype} {given.shape}")
    return (_split_at if given.ndim else _split_evenly)(xp, self, given.tolist(), dim)


def _declare_split_on(name: str, dim: int) -> None:
    _view(f"{name}.int")(
        lambda xp, self, sections: _split_evenly(xp, self, sections, min(dim, self.ndim - 1))
    )
    _view(f"{name}.array")(
        lambda xp, self, indices: _split_at(xp, self, indices, min(dim, self.ndim - 1))
    )


for _dim, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    _declare_split_on(_name, _dim)
_view("unbind.int", "unbind_copy.int")(
    lambda xp, self, dim=0: [select(xp, self, dim, i) for i in range(self.shape[dim])]
)


@_view("broadcast_tensors", views=("tensors",))
def _broadcast_tensors(xp: Any, tensors: list[Tensor]) -> list[Tensor]:
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [expand(xp, tensor, shape) for tensor in tensors]


@aten("meshgrid", schema("tensors"), views=("tensors",), seconds_per_element=0)
@aten("meshgrid.indexing", schema("tensors indexing"), views=("tensors",), seconds_per_element=0)
def meshgrid(xp: Any, tensors: list[Tensor], indexing: str = "ij") -> Any:
    order = list(range(len(tensors)))
    if indexing == "xy":
        order[:2] = order[1::-1]
    shapes = ([-1 if i == place else 1 for i in range(len(order))] for place in order)
    return _broadcast_tensors(xp, [t.reshape(s) for t, s in zip(tensors, shapes, strict=True)])


def restrided(xp: Any, x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A view with strides in bytes. The caller makes sure that it stays inside `x`."""
    if x.dtype.kind == "V":  # NumPy's array interface cannot describe bfloat16.
        return restrided(xp, x.view(f"u{x.itemsize}"), shape, strides).view(x.dtype)
    return xp.lib.stride_tricks.as_strided(x, tuple(shape), tuple(strides))


@_view("diagonal", "diagonal_copy")
def diagonal(xp: Any, self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    # NumPy's own diagonal is read-only.
    corner = xp.moveaxis(self, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = corner.shape, corner.strides
    return restrided(xp, corner, (*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])))


@_view("unfold", "unfold_copy")
def unfold(xp: Any, self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not self.ndim:
        return self.reshape(1)[:size]
    dim, shape, strides = axis(dimension, self.ndim), list(self.shape), list(self.strides)
    if not 0 <= size <= shape[dim] or step <= 0:
        raise ValueError(f"windows of {size}, {step} apart, do not fit an axis of {shape[dim]}")
    shape[dim] = (shape[dim] - size) // step + 1
    strides[dim] *= step
    return restrided(xp, self, (*shape, size), (*strides, self.strides[dim]))


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from the first element to the last."""
    return sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


@_view("as_strided", "as_strided_copy")
def as_strided(
    xp: Any, self: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> Tensor:
    if 0 in size:
        return xp.empty(size, self.dtype)
    # An offset counts from the start of the storage, and no offset means where `self` starts.
    owner = self.base
    has_owner = isinstance(owner, xp.ndarray) and owner.dtype == self.dtype
    storage = owner if has_owner and storage_offset is not None else self
    if min(storage.strides, default=0) < 0:
        storage = self.copy()
    offset, item = storage_offset or 0, self.itemsize
    length = _span(storage.shape, storage.strides) // item + 1 if storage.size else 0
    if min(offset, *size, *stride, 0) < 0 or offset + _span(size, stride) >= length:
        raise IndexError(
            f"the size {size} with strides {stride} at offset {offset} "
            f"leaves a tensor of {length} elements"
        )
    flat = restrided(xp, storage, (length,), (item,))
    return restrided(xp, flat[offset:], size, [step * item for step in stride])


aten(
    "linalg_diagonal", schema("A", offset=0, dim1=-2, dim2=-1), views=("A",), seconds_per_element=0
)(diagonal)
# These change a tensor's shape in place, and none of its elements. An export reads their result
# from there on, so a view serves.
for _overload in ("as_strided", "detach", "squeeze", "swapaxes", "t", "unsqueeze"):
    alias(f"{_overload}_", _overload)
alias("squeeze_.dim", "squeeze.dim")
alias("squeeze_.dims", "squeeze.dims")
alias("transpose_", "transpose.int")
