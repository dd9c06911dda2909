"""Solving, inverting and factoring matrices.

The forms that PyTorch decomposes to also return LU factors and pivots. Those serve only a
backward pass, and are empty here.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ops import numpy_linalg
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.products import matmul
from anabranch.engine.ops.aten.rules import Tensor, as_dtype

_DENSE: dict[str, Any] = {"seconds_per_element": 5e-8}
_UNCHECKED: dict[str, Any] = {"ignores": {"check_errors": False}, **_DENSE}


def _status(xp: Any, matrices: Tensor) -> Tensor:
    return xp.zeros(matrices.shape[:-2], np.int32)


def _no_factors(xp: Any, matrices: Tensor) -> tuple[Tensor, Tensor]:
    return xp.empty(0, matrices.dtype), xp.empty(0, np.int32)


@aten("linalg_cholesky", **_DENSE)
def _cholesky(xp: Any, self: Tensor, upper: bool = False) -> Tensor:
    lower = numpy_linalg.cholesky(xp, self)
    return lower.conj().swapaxes(-1, -2) if upper else lower


@aten("linalg_solve", **_DENSE)
def _solve(xp: Any, A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return _solve_matrices(xp, A, B[..., None], left)[..., 0]
    return _solve_matrices(xp, A, B, left)


def _solve_matrices(xp: Any, A: Tensor, B: Tensor, left: bool) -> Tensor:
    if not left:
        transposed = _solve_matrices(xp, A.swapaxes(-1, -2), B.swapaxes(-1, -2), True)
        return transposed.swapaxes(-1, -2).copy()
    return numpy_linalg.solve(xp, A, B)


@aten("linalg_solve_triangular", **_DENSE)
def _solve_triangular(
    xp: Any, self: Tensor, B: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    triangle = xp.triu(self) if upper else xp.tril(self)
    if unitriangular:
        triangle = xp.where(xp.eye(self.shape[-1], dtype=bool), self.dtype.type(1), triangle)
    return _solve_matrices(xp, triangle, as_dtype(B, self.dtype), left)


@aten("_linalg_check_errors", ignores=schema("is_matrix"), check=True)
def _check_status(xp: Any, info: Tensor, api_name: str) -> None:
    fail_if((info != 0).any(), np.linalg.LinAlgError(f"{api_name} failed"))


aten("inverse", schema("self"), **_DENSE)(numpy_linalg.inv)
aten("linalg_inv", schema("A"), **_DENSE)(numpy_linalg.inv)
aten("linalg_inv_ex", **_UNCHECKED)(lambda xp, A: (numpy_linalg.inv(xp, A), _status(xp, A)))
aten("linalg_det", **_DENSE)(lambda xp, A: xp.linalg.det(A))
aten("_linalg_det", **_DENSE)(lambda xp, A: (xp.linalg.det(A), *_no_factors(xp, A)))
aten("linalg_slogdet", **_DENSE)(lambda xp, A: tuple(xp.linalg.slogdet(A)))
aten("linalg_cholesky_ex", **_UNCHECKED)(
    lambda xp, self, upper=False: (_cholesky(xp, self, upper), _status(xp, self))
)
aten("_linalg_solve_ex", **_UNCHECKED)(
    lambda xp, A, B, left=True: (_solve(xp, A, B, left), *_no_factors(xp, A), _status(xp, A))
)
aten("matrix_power linalg_matrix_power", widen=True, **_DENSE)(
    lambda xp, self, n: numpy_linalg.matrix_power(xp, self, n).copy()
)
aten("linalg_multi_dot", **_DENSE)(
    lambda xp, tensors: functools.reduce(functools.partial(matmul, xp), tensors)
)
