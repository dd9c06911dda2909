"""QR, singular values and eigenvalues, and the ranks and least squares that follow from them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from anabranch.devices.checks import fail_if
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.rules import INT64, Tensor, contiguous
from anabranch.engine.ops.aten.triangular import (
    adjoint,
    are_vectors,
    identity,
    require_matrices,
    require_rows,
    solve_triangular,
    unit_lower,
)

_ITERATIVE: dict[str, Any] = {"seconds_per_element": 3e-7}
_ANY_DRIVER: dict[str, Any] = {"ignores": {"driver": None}, **_ITERATIVE}
Results = tuple[Tensor, ...]


def _finite(xp: Any, A: Tensor) -> Tensor:
    """A device learns of the error late, so its solver gets zeros, on which it is sure to end."""
    is_finite = xp.isfinite(A)
    fail_if(~is_finite.all(), LinAlgError("the matrix must not contain infinities or NaN"))
    return A if xp is np else xp.where(is_finite, A, A.dtype.type(0))


@aten("linalg_qr", **_ITERATIVE)
def _qr(xp: Any, A: Tensor, mode: str = "reduced") -> Results:
    require_matrices(A)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"the mode is 'reduced', 'complete' or 'r', not {mode!r}")
    factors = xp.linalg.qr(A, mode)
    return tuple(map(contiguous, (xp.empty(0, A.dtype), factors) if mode == "r" else factors))


aten("qr", **_ITERATIVE)(
    lambda xp, self, some=True: _qr(xp, self, "reduced" if some else "complete")
)


@aten("geqrf", **_ITERATIVE)
def _reflectors(xp: Any, self: Tensor) -> Results:
    require_matrices(self)
    transposed, tau = xp.linalg.qr(self, "raw")
    return contiguous(transposed.swapaxes(-1, -2)), tau


@aten("ormqr", schema("self input2 input3", left=True, transpose=False), **_ITERATIVE)
def _reflect(
    xp: Any, packed: Tensor, tau: Tensor, B: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """All the reflections at once: Q = I - V T V', where T's inverse is a triangle of V' V."""
    require_matrices(packed)
    if not left:
        return contiguous(adjoint(_reflect(xp, packed, tau, adjoint(B), True, not transpose)))
    require_rows(packed, B)
    if tau.ndim != packed.ndim - 1 or tau.shape[:-1] != packed.shape[:-2]:
        raise ValueError(f"the factors {tau.shape} do not fit the reflectors {packed.shape}")
    if tau.shape[-1] > min(packed.shape[-2:]):
        raise ValueError(f"matrices {packed.shape} cannot hold {tau.shape[-1]} reflectors")
    V = unit_lower(xp, packed[..., : tau.shape[-1]])
    scaled = (tau.conj() if transpose else tau)[..., None] * adjoint(V)
    return contiguous(
        B - V @ solve_triangular(xp, scaled @ V, scaled @ B, not transpose, True, True)
    )


@aten("orgqr", schema("self input2"), **_ITERATIVE)
@aten("linalg_householder_product", **_ITERATIVE)
def _householder_product(xp: Any, input: Tensor, tau: Tensor) -> Tensor:
    require_matrices(input)
    if input.shape[-2] < input.shape[-1]:
        raise ValueError(f"expected no more columns than rows, got the shape {input.shape}")
    return _reflect(xp, input, tau, identity(xp, input))


@aten("linalg_svdvals", **_ANY_DRIVER)
def singular_values(xp: Any, A: Tensor) -> Tensor:
    require_matrices(A)
    return xp.linalg.svd(_finite(xp, A), compute_uv=False)


@aten("linalg_svd", schema("A", full_matrices=True), **_ANY_DRIVER)
@aten("_linalg_svd", **_ANY_DRIVER)
def _svd(xp: Any, A: Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Results:
    if not compute_uv:
        return xp.empty(0, A.dtype), singular_values(xp, A), xp.empty(0, A.dtype)
    require_matrices(A)
    return tuple(map(contiguous, xp.linalg.svd(_finite(xp, A), full_matrices)))


@aten("svd", **_ITERATIVE)
def _svd_with_v(xp: Any, self: Tensor, some: bool = True, compute_uv: bool = True) -> Results:
    U, S, Vh = _svd(xp, self, not some, compute_uv)
    if compute_uv:
        return U, S, contiguous(adjoint(Vh))
    U, V = (xp.zeros((*self.shape[:-2], n, n), self.dtype) for n in self.shape[-2:])
    return U, S, V


@aten("linalg_eigh", schema("self", UPLO="L"), **_ITERATIVE)
@aten("_linalg_eigh", **_ITERATIVE)
def _eigh(xp: Any, A: Tensor, UPLO: str = "L", compute_v: bool = True) -> Results:
    require_matrices(A, square=True)
    if (side := UPLO.upper()) not in ("L", "U"):
        raise ValueError(f"UPLO is 'L' or 'U', not {UPLO!r}")
    triangle = _finite(xp, xp.tril(A) if side == "L" else xp.triu(A))
    if not compute_v:
        return xp.linalg.eigvalsh(triangle, side), xp.empty(0, A.dtype)
    return tuple(map(contiguous, xp.linalg.eigh(triangle, side)))


aten("linalg_eigvalsh", **_ITERATIVE)(lambda xp, self, UPLO="L": _eigh(xp, self, UPLO, False)[0])


def _complex(x: Tensor) -> Tensor:
    """NumPy's eigenvalues are real where they can be, and PyTorch's never."""
    return x.astype(np.result_type(x.dtype, np.complex64), order="C", copy=False)


@aten("linalg_eig", **_ITERATIVE)
def _eig(xp: Any, self: Tensor) -> Results:
    require_matrices(self, square=True)
    return tuple(map(_complex, xp.linalg.eig(_finite(xp, self))))


@aten("linalg_eigvals _linalg_eigvals", **_ITERATIVE)
def _eigenvalues(xp: Any, self: Tensor) -> Tensor:
    require_matrices(self, square=True)
    return _complex(xp.linalg.eigvals(_finite(xp, self)))


def _significant(xp: Any, A: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which singular values or eigenvalues count as other than zero."""

    def per_matrix(tolerance: Any) -> Any:
        return tolerance[..., None] if hasattr(tolerance, "dtype") else tolerance

    sizes, atol = abs(values), 0.0 if atol is None else per_matrix(atol)
    usual = float(np.finfo(values.dtype).eps) * max(A.shape[-2:])
    rtol = (atol <= 0) * usual if rtol is None else per_matrix(rtol)
    largest = sizes.max(axis=-1, keepdims=True) if sizes.size else sizes
    return (sizes > atol) & (sizes > rtol * largest)


def _rank(xp: Any, A: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    values = _eigh(xp, A, "L", False)[0] if hermitian else singular_values(xp, A)
    return _significant(xp, A, values, atol, rtol).sum(axis=-1, dtype=INT64)


def _reciprocals(xp: Any, values: Tensor, kept: Tensor) -> Tensor:
    return xp.where(kept, 1 / values, values.dtype.type(0))[..., None]


def _pseudoinverse(xp: Any, A: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    if hermitian:
        values, U = _eigh(xp, A)
        Vh = adjoint(U)
    else:
        U, values, Vh = _svd(xp, A)
    kept = _significant(xp, A, values, atol, rtol)
    return contiguous(adjoint(Vh) @ (_reciprocals(xp, values, kept) * adjoint(U)))


_TOLERANCES = {"atol": None, "rtol": None, "hermitian": False}
for _overloads, _first, _kernel in (
    ("linalg_matrix_rank.atol_rtol_float", "self", _rank),
    ("linalg_matrix_rank.atol_rtol_tensor", "input", _rank),
    ("linalg_pinv.atol_rtol_float linalg_pinv.atol_rtol_tensor", "self", _pseudoinverse),
):
    aten(_overloads, schema(_first, **_TOLERANCES), **_ITERATIVE)(_kernel)


@aten("linalg_matrix_rank.tol_tensor", schema("input tol", hermitian=False), **_ITERATIVE)
@aten("linalg_matrix_rank", **_ITERATIVE)
def _rank_above(xp: Any, self: Tensor, tol: Any, hermitian: bool = False) -> Tensor:
    return _rank(xp, self, tol, 0.0, hermitian)


@aten("pinverse", schema("self", rcond=1e-15), **_ITERATIVE)
@aten("linalg_pinv linalg_pinv.rcond_tensor", **_ITERATIVE)
def _pseudoinverse_above(xp: Any, self: Tensor, rcond: Any, hermitian: bool = False) -> Tensor:
    return _pseudoinverse(xp, self, None, rcond, hermitian)


@aten("linalg_lstsq", data_dependent=True, **_ITERATIVE)
def _least_squares(
    xp: Any, self: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None
) -> Results:
    """The solution of least norm. The driver decides only which other results are left empty."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"the driver is 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}")
    require_matrices(self)
    B = b[..., None] if are_vectors(self, b) else b
    require_rows(self, B)
    if B.ndim > self.ndim or B.dtype != self.dtype:
        raise ValueError(f"{b.dtype} {b.shape} does not fit the matrices {self.dtype} {self.shape}")
    U, values, Vh = _svd(xp, self)
    if rcond is not None and rcond < 0:
        rcond = float(np.finfo(values.dtype).eps)
    kept = _significant(xp, self, values, None, 0.0 if driver == "gels" else rcond)
    solution = adjoint(Vh) @ (_reciprocals(xp, values, kept) * (adjoint(U) @ B))
    batch, (rows, columns) = solution.shape[:-2], self.shape[-2:]
    residuals, rank, sizes = (xp.empty(0, dtype) for dtype in (values.dtype, INT64, values.dtype))
    if rows > columns and driver != "gelsy" and (driver == "gels" or kept.all()):
        residuals = xp.square(abs(self @ solution - B)).sum(axis=-2)
    if driver != "gels":
        rank = xp.broadcast_to(kept.sum(axis=-1, dtype=INT64), batch).copy()
    if driver in ("gelsd", "gelss"):
        sizes = xp.broadcast_to(values, batch + values.shape[-1:]).copy()
    return contiguous(solution if B is b else solution[..., 0]), residuals, rank, sizes
