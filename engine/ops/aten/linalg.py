"""Solving and inverting square matrices, and functions of them.

The forms that PyTorch decomposes to also return LU factors and pivots. Those serve only a
backward pass, and are empty here.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from anabranch.devices.checks import fail_if
from anabranch.engine.ops import numpy_linalg
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.orthogonal import singular_values
from anabranch.engine.ops.aten.products import matmul
from anabranch.engine.ops.aten.reductions import norm
from anabranch.engine.ops.aten.rules import Tensor, contiguous
from anabranch.engine.ops.aten.triangular import (
    DENSE,
    are_vectors,
    checked,
    eliminate,
    identity,
    require_matrices,
    zero_pivot,
)

# Up to this norm, that many terms of the exponential's series are exact in float64.
_SMALL_NORM, _TERMS = 0.25, 12


def _no_factors(xp: Any, matrices: Tensor) -> tuple[Tensor, Tensor]:
    return xp.empty(0, matrices.dtype), xp.empty(0, np.int32)


@aten("linalg_solve_ex", **DENSE)
def _solve(
    xp: Any, A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    require_matrices(A, square=True)
    is_vector = are_vectors(A, B)
    B = B[..., None] if is_vector else B
    if left:
        solution, status = _solve_matrices(xp, A, B)
    else:
        solution, status = _solve_matrices(xp, A.swapaxes(-1, -2), B.swapaxes(-1, -2))
        solution = solution.swapaxes(-1, -2)
    solution = contiguous(solution[..., 0] if is_vector else solution)
    return checked((solution, status), check_errors, "Singular matrix")


def _solve_matrices(xp: Any, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """A singular matrix gives NaN, and the others of its batch their solutions."""
    if xp is np:
        with contextlib.suppress(LinAlgError):
            return np.linalg.solve(A, B), np.zeros(A.shape[:-2], np.int32)
    is_singular = numpy_linalg.is_singular(xp, A.swapaxes(-1, -2) if xp is np else A)
    pivot = A.shape[-1]  # CuPy does not say which was zero.
    if xp is np:
        first = zero_pivot(xp, eliminate(xp, A)[0])
        pivot = np.where(first, first, pivot)
    skipped = is_singular[..., None, None]
    solution = numpy_linalg.solve(xp, xp.where(skipped, identity(xp, A), A), B, checks=False)
    return xp.where(skipped, math.nan, solution), xp.asarray(is_singular * pivot, np.int32)


@aten("linalg_inv_ex", **DENSE)
def _invert(xp: Any, A: Tensor, check_errors: bool = False) -> tuple[Tensor, ...]:
    require_matrices(A, square=True)
    return checked(_solve_matrices(xp, A, identity(xp, A)), check_errors, "Singular matrix")


@aten("_linalg_solve_ex", **DENSE)
def _solve_with_factors(
    xp: Any, A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    solution, status = _solve(xp, A, B, left, check_errors)
    return solution, *_no_factors(xp, A), status


@aten("_linalg_check_errors", ignores=schema("is_matrix"), check=True)
def _check_status(xp: Any, info: Tensor, api_name: str) -> None:
    problem = "not positive definite" if "cholesky" in api_name else "singular"
    fail_if((info != 0).any(), LinAlgError(f"{api_name} failed: a matrix is {problem}"))


@aten("logdet", **DENSE)
def _log_determinant(xp: Any, self: Tensor) -> Tensor:
    sign, size = xp.linalg.slogdet(self)
    return xp.log(sign) + size


@aten("linalg_cond.p_str", schema("self p"), **DENSE)
@aten("linalg_cond", **DENSE)
def _condition(xp: Any, self: Tensor, p: Any = None) -> Tensor:
    require_matrices(self)
    if not self.size:
        return xp.zeros(self.shape[:-2], self.real.dtype)
    if p in (None, 2, -2):
        values = singular_values(xp, self)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, status = _invert(xp, self)
    inverse = xp.where((status == 0)[..., None, None], inverse, self)
    one, other = (norm(xp, matrix, p, [-2, -1], False, None) for matrix in (self, inverse))
    product = one * other
    return xp.where((status == 0) & ~xp.isnan(product), product, one.dtype.type(math.inf))


@aten("matrix_exp linalg_matrix_exp", widen=True, data_dependent=True, seconds_per_element=5e-7)
def _exponential(xp: Any, self: Tensor) -> Tensor:
    """Scaling and squaring, for a whole batch. SciPy's and CuPy's take a matrix at a time."""
    require_matrices(self, square=True)
    if self.shape[-1] < 2 or not self.size:
        return xp.exp(self)
    A = self.astype(np.result_type(self.dtype, np.float64))
    sizes = abs(A).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True)
    is_finite = xp.isfinite(sizes)
    halvings = xp.where(is_finite & (sizes > _SMALL_NORM), xp.ceil(xp.log2(sizes / _SMALL_NORM)), 0)
    A *= xp.where(is_finite, xp.exp2(-halvings), math.nan)
    result = identity(xp, A) + A / _TERMS
    for term in range(_TERMS - 1, 0, -1):
        result = identity(xp, A) + A @ result / term
    for step in range(int(halvings.max())):
        result = xp.where(step < halvings, result @ result, result)
    return result.astype(self.dtype, order="C")


@aten("linalg_tensorinv", **DENSE)
def _invert_tensor(xp: Any, self: Tensor, ind: int = 2) -> Tensor:
    if ind <= 0 or math.prod(self.shape[:ind]) != math.prod(self.shape[ind:]):
        raise ValueError(f"the shape {self.shape} has no halves of one size at axis {ind}")
    size = math.prod(self.shape[ind:])
    inverse, _ = _invert(xp, self.reshape(size, size), True)
    return inverse.reshape(self.shape[ind:] + self.shape[:ind])


aten("linalg_tensorsolve", **DENSE)(
    lambda xp, self, other, dims=None: numpy_linalg.tensorsolve(xp, self, other, dims)
)
aten("inverse", schema("self"), **DENSE)(numpy_linalg.inv)
aten("linalg_inv", schema("A"), **DENSE)(numpy_linalg.inv)
aten("linalg_solve", **DENSE)(lambda xp, A, B, left=True: _solve(xp, A, B, left, True)[0])
for _name, _argument in (("linalg_", "A"), ("", "self")):
    aten(f"{_name}det", schema(_argument), **DENSE)(lambda xp, A: xp.linalg.det(A))
    aten(f"{_name}slogdet", schema(_argument), **DENSE)(lambda xp, A: tuple(xp.linalg.slogdet(A)))
aten("_linalg_det", **DENSE)(lambda xp, A: (xp.linalg.det(A), *_no_factors(xp, A)))
aten("_linalg_slogdet", **DENSE)(lambda xp, A: (*xp.linalg.slogdet(A), *_no_factors(xp, A)))
aten("matrix_power linalg_matrix_power", widen=True, **DENSE)(
    lambda xp, self, n: numpy_linalg.matrix_power(xp, self, n).copy()
)
aten("linalg_multi_dot", **DENSE)(
    lambda xp, tensors: functools.reduce(functools.partial(matmul, xp), tensors)
)
