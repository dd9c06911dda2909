"""Matrix products and linear layers."""

from __future__ import annotations

import string
from collections import Counter
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.ir.operators import define
from anabranch.engine.ops.aten.cuda.products import contract, multiply, multiply_add, suits_cublas
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.narrow import multiply_narrow, widened_quickly
from anabranch.engine.ops.aten.reductions import sum_
from anabranch.engine.ops.aten.rules import (
    FLOAT32,
    INT64,
    Tensor,
    as_dtype,
    as_rows,
    axis,
    contiguous,
    is_half,
    is_integral,
    literal,
    result_type,
    widened,
)
from anabranch.engine.ops.costs import ProductCost

# Up to this many rows BLAS is about twice as fast with the weights as the left operand.
_FEW_ROWS = 48


def _product(xp: Any, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in new memory. That of halves is in float32, for the caller to round once."""
    if left.dtype != right.dtype:
        raise TypeError(f"a matrix product needs one dtype, got {left.dtype} and {right.dtype}")
    if left.ndim > 2 and right.ndim == 2:  # One large product, and not one for each matrix.
        return _product(xp, as_rows(left), right).reshape(left.shape[:-1] + right.shape[1:])
    if suits_cublas(xp, left, right):
        return multiply(xp, left, right, FLOAT32 if is_half(left.dtype) else left.dtype)
    if xp is np and is_half(right.dtype) and left.ndim == right.ndim == 2:
        return multiply_narrow(widened_quickly(left), right)
    left, right = widened(left), widened(right)
    is_plain = left.ndim == right.ndim == 2
    if xp is np and is_plain and len(left) <= _FEW_ROWS and right.flags.f_contiguous:
        return np.ascontiguousarray((right.T @ left.T).T)
    return contiguous(left @ right)


@aten("mm bmm", schema("self mat2"), cost=ProductCost("self"))
@aten("mv", schema("self vec"), cost=ProductCost("self"))
@aten("dot", schema("self tensor"))
@aten("matmul linalg_matmul", cost=ProductCost("self"))
def matmul(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    if suits_cublas(xp, self, other):
        return multiply(xp, self, other, self.dtype)
    return _product(xp, self, other).astype(self.dtype, copy=False)


@aten("linear", cost=ProductCost("input"))
def linear(xp: Any, input: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    rows, shape = as_rows(input), input.shape[:-1] + weight.shape[:-1]
    if bias is None:
        return matmul(xp, rows, weight.T).reshape(shape)
    if bias.ndim < weight.ndim and (whole := multiply_add(xp, bias, rows, weight.T)) is not None:
        return whole.reshape(shape)
    result = _product(xp, rows, weight.T).reshape(shape)
    result += as_dtype(bias, result.dtype)
    return result.astype(input.dtype, copy=False)


def _scaled_sum(self: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = widened(product)
    if is_integral(product.dtype):  # PyTorch drops their fractions.
        beta, alpha = literal(beta, product.dtype), literal(alpha, product.dtype)
    if alpha != 1:
        product *= alpha
    if beta != 0:  # Otherwise not even a NaN in `self` counts.
        product += widened(self) if beta == 1 else widened(self) * beta
    return product.astype(self.dtype, copy=False)


def _declare_multiply_add(
    name: str, left: str, right: str, product: Any = _product, promote: int = 0
) -> None:
    def kernel(xp: Any, self: Tensor, one: Tensor, other: Tensor, beta: Any, alpha: Any) -> Tensor:
        whole = multiply_add(xp, self, one, other, beta, alpha) if product is _product else None
        return _scaled_sum(self, product(xp, one, other), beta, alpha) if whole is None else whole

    parameters = schema(f"self {left} {right}", beta=1, alpha=1)
    aten(name, parameters, promote=promote, in_place=True, cost=ProductCost(left))(kernel)


@aten("outer ger", promote=2)
def _outer(xp: Any, self: Tensor, vec2: Tensor) -> Tensor:
    return (widened(self)[:, None] * widened(vec2)).astype(self.dtype, copy=False)


_declare_multiply_add("addmm", "mat1", "mat2")
_declare_multiply_add("addmv", "mat", "vec")
_declare_multiply_add("addr", "vec1", "vec2", _outer, promote=3)
_declare_multiply_add("baddbmm", "batch1", "batch2")
_declare_multiply_add("addbmm", "batch1", "batch2", lambda xp, a, b: _product(xp, a, b).sum(axis=0))


@aten("bilinear", cost=ProductCost("input1"))
def _bilinear(xp: Any, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    outputs, left, right = weight.shape
    partial = _product(xp, as_rows(input2), weight.reshape(outputs * left, right).T)
    partial = partial.reshape((*input2.shape[:-1], outputs, left))
    result = _product(xp, partial, widened(input1)[..., None])[..., 0]
    return (result if bias is None else result + widened(bias)).astype(input1.dtype, copy=False)


@aten("_trilinear", ignores={"unroll_dim": 1}, widen=True, seconds_per_element=2e-8)
def _trilinear(
    xp: Any,
    i1: Tensor,
    i2: Tensor,
    i3: Tensor,
    expand1: list[int],
    expand2: list[int],
    expand3: list[int],
    sumdim: list[int],
) -> Tensor:
    letters = string.ascii_letters[: i1.ndim + len(expand1)]
    *terms, kept = (
        "".join(letter for dim, letter in enumerate(letters) if dim not in absent)
        for absent in (expand1, expand2, expand3, sumdim)
    )
    return _einsum(xp, f"{','.join(terms)}->{kept}", [i1, i2, i3])


def _named_axes(term: str, x: Tensor) -> list[str | int]:
    """Those under the ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - x.ndim if dots else 0, 0), *after]


@aten("einsum", ignores={"path": None}, seconds_per_element=2e-8)
def _einsum(xp: Any, equation: str, tensors: list[Tensor]) -> Tensor:
    dtype = result_type(*tensors)
    given, arrow, kept = equation.replace(" ", "").partition("->")
    if is_cuda(xp) and arrow and len(tensors) == 2 == len(terms := given.split(",")):
        (left, right), (lefts, rights) = tensors, map(_named_axes, terms, tensors)
        unnamed = sorted({name for name in lefts + rights if isinstance(name, int)})
        before, dots, after = kept.partition("...")
        names = [*before, *(unnamed if dots else ()), *after]
        if (result := contract(xp, left, lefts, right, rights, names, dtype)) is not None:
            return result
    operands = [widened(as_dtype(tensor, dtype)) for tensor in tensors]
    if is_integral(dtype) and _sums_one_operand(given, kept if arrow else None, tensors):
        dtype, operands = INT64, [as_dtype(tensor, INT64) for tensor in tensors]
    if arrow and "..." in given and "..." not in kept:  # PyTorch sums those axes. NumPy refuses.
        result = xp.einsum(f"{given}->...{kept}", *operands, optimize=True)
        result = result.sum(axis=tuple(range(result.ndim - len(kept))))
    else:
        result = xp.einsum(given + arrow + kept, *operands, optimize=True)
    # With one operand the result may be a view of it.
    return result.astype(dtype, order="C", copy=len(tensors) == 1)


def _sums_one_operand(given: str, kept: str | None, tensors: list[Tensor]) -> bool:
    """PyTorch calls `sum`, which widens integers, for an axis that no other operand shares."""
    if kept is None:
        kept = "." + "".join(letter for letter in given if given.count(letter) == 1)
    holders: Counter[str] = Counter()
    for term, tensor in zip(given.split(","), tensors, strict=True):
        labels = term.replace("...", "." * (tensor.ndim - len(term) + 3))
        sizes = zip(labels, tensor.shape, strict=True)
        holders.update({label for label, size in sizes if size != 1 or len(tensors) == 1})
    return any(count == 1 and label not in kept for label, count in holders.items())


@aten("tensordot", seconds_per_element=2e-8)
def _tensordot(xp: Any, self: Tensor, other: Tensor, dims_self: Any, dims_other: Any) -> Tensor:
    pairs = (  # Tuples, or CuPy refuses an operand without axes.
        tuple(axis(d, self.ndim) for d in dims_self),
        tuple(axis(d, other.ndim) for d in dims_other),
    )
    summed = dict(zip(pairs[1], pairs[0], strict=True))
    if is_cuda(xp) and len(summed) == len(pairs[1]):
        lefts = list(range(self.ndim))
        rights = [summed.get(dim, self.ndim + dim) for dim in range(other.ndim)]
        kept = [name for name in lefts + rights if name not in pairs[0]]
        if (result := contract(xp, self, lefts, other, rights, kept, self.dtype)) is not None:
            return result
    dtype, self, other = result_type(self, other), widened(self), widened(other)
    for left, right in zip(*pairs, strict=True):  # An axis of size 1 broadcasts.
        if self.shape[left] == 1 != other.shape[right]:
            other = other.sum(axis=right, keepdims=True, dtype=other.dtype)
        elif other.shape[right] == 1 != self.shape[left]:
            self = self.sum(axis=left, keepdims=True, dtype=self.dtype)
    result = xp.tensordot(self, other, pairs)
    return result.astype(dtype) if is_half(dtype) else result


@aten("inner")
def _inner(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    if not (self.ndim and other.ndim):
        return _tensordot(xp, self, other, [], [])
    if self.shape[-1] != other.shape[-1]:
        raise ValueError(f"the last axes of {self.shape} and {other.shape} differ")
    return _tensordot(xp, self, other, [-1], [-1])


@aten("_grouped_mm", seconds_per_element=2e-8)
def _grouped_product(
    xp: Any,
    self: Tensor,
    mat2: Tensor,
    offs: Tensor = None,
    bias: Tensor = None,
    out_dtype: Any = None,
) -> Tensor:
    """The products of a mixture of experts. `offs` says where each group ends: a host wait."""
    if bias is not None:
        raise ValueError("a grouped matrix product takes no bias")
    dtype = self.dtype if out_dtype is None else out_dtype
    if offs is None:
        return _product(xp, self, mat2).astype(dtype, copy=False)
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if self.ndim == mat2.ndim == 2:
        result = xp.empty((len(groups), len(self), mat2.shape[1]), dtype)
        for group, part in enumerate(groups):
            result[group] = _product(xp, self[:, part], mat2[part])
        return result
    result = xp.zeros((self.shape[-2], mat2.shape[-1]), dtype)
    for group, part in enumerate(groups):
        if self.ndim == 2:
            result[part] = _product(xp, self[part], mat2[group])
        else:
            result[:, part] = _product(xp, self[group], mat2[:, part])
    return result


@aten("kron", promote=2)
def _kronecker(xp: Any, self: Tensor, other: Tensor) -> Tensor:
    return xp.kron(widened(self), widened(other)).astype(self.dtype, order="C", copy=False)


# What the experts of a transformers model export as, where `_grouped_mm` has no kernel.
define("torch.ops.transformers.grouped_mm_fallback.default", seconds_per_element=2e-8)(
    lambda xp, input, weight, offs: _grouped_product(xp, input, weight, offs)
)
aten("linalg_cross", widen=True)(
    lambda xp, self, other, dim=-1: contiguous(xp.cross(self, other, axis=dim))
)
aten("linalg_vecdot", widen=True)(lambda xp, x, y, dim=-1: sum_(xp, x.conj() * y, dim))
aten("vdot", widen=True)(lambda xp, self, other: xp.vdot(self, other))
aten("cross", widen=True)(
    lambda xp, self, other, dim=None: contiguous(
        xp.cross(self, other, axis=self.shape.index(3) if dim is None else dim)
    )
)
