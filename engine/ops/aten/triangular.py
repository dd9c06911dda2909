"""Triangular matrices, and the factorisations into them: LU, Cholesky and LDL.

As in LAPACK, pivots count from 1, and a status is 0 or the number of the first pivot that failed.
"""

from __future__ import annotations

import bisect
import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from anabranch.devices import to_host
from anabranch.devices.checks import fail_if
from anabranch.engine.ops import numpy_linalg
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.libraries import only_on_host, scipy
from anabranch.engine.ops.aten.rules import Tensor, as_dtype, contiguous
from anabranch.engine.ops.bounds import require_within

DENSE: dict[str, Any] = {"seconds_per_element": 5e-8}
_BLOCK = 64  # Rows. Up to here a general solver costs less than halving the triangle again.


def require_matrices(A: Tensor, square: bool = False) -> None:
    if A.dtype.char not in "fdFD":
        raise TypeError(f"expected matrices of float32, float64 or complex numbers, got {A.dtype}")
    if A.ndim < 2 or (square and A.shape[-1] != A.shape[-2]):
        raise ValueError(f"expected {'square ' * square}matrices, got the shape {A.shape}")


def adjoint(A: Tensor) -> Tensor:
    return (A.conj() if A.dtype.kind == "c" else A).swapaxes(-1, -2)


def identity(xp: Any, A: Tensor) -> Tensor:
    return xp.eye(*A.shape[-2:], dtype=A.dtype)


def unit_lower(xp: Any, A: Tensor) -> Tensor:
    return xp.tril(A, -1) + identity(xp, A)


def are_vectors(A: Tensor, B: Tensor) -> bool:
    return bool(B.ndim == 1 or B.shape == A.shape[:-1])


def require_rows(A: Tensor, B: Tensor) -> None:
    if B.ndim < 2 or B.shape[-2] != A.shape[-2]:
        raise ValueError(f"the matrices {A.shape} do not fit the right-hand sides {B.shape}")


def spread(xp: Any, x: Tensor, batch: tuple[int, ...], rank: int = 2) -> Tensor:
    return xp.broadcast_to(x, batch + x.shape[x.ndim - rank :])


def _status(xp: Any, failed: Tensor) -> Tensor:
    if not failed.size:
        return xp.zeros(failed.shape[:-1], np.int32)
    return xp.asarray((failed.argmax(axis=-1) + 1) * failed.any(axis=-1), np.int32)


def checked(results: tuple[Tensor, ...], checks: bool, problem: str) -> tuple[Tensor, ...]:
    """`results`, of which the last is a status."""
    if checks:
        fail_if((results[-1] != 0).any(), LinAlgError(problem))
    return results


def _substitute(xp: Any, upper: Tensor, B: Tensor) -> Tensor:
    half = upper.shape[-1] // 2
    if upper.shape[-1] > _BLOCK:
        last = _substitute(xp, upper[..., half:, half:], B[..., half:, :])
        rest = B[..., :half, :] - upper[..., :half, half:] @ last
        return xp.concatenate([_substitute(xp, upper[..., :half, :half], rest), last], -2)
    return numpy_linalg.solve(xp, upper, B, checks=False)


def _solve_upper(xp: Any, upper: Tensor, B: Tensor) -> Tensor:
    """A zero pivot, an infinity or NaN is no error, and spoils only its row and those above.
    A general solver would spread it to all, so it gets a harmless row instead."""
    is_sound = (xp.isfinite(upper).all(axis=-1) & (upper.diagonal(0, -2, -1) != 0))[..., None]
    is_usable = is_sound & xp.isfinite(B)
    if xp is np and is_sound.all() and is_usable.all():
        return _substitute(xp, upper, B)
    regular = xp.where(is_sound, upper, identity(xp, upper))
    solution = _substitute(xp, regular, xp.where(is_usable, B, B.dtype.type(0)))
    is_spoilt = (~is_usable)[..., ::-1, :].cumsum(axis=-2)[..., ::-1, :] > 0
    return xp.where(is_spoilt, B.dtype.type(math.nan), solution)


@aten("linalg_solve_triangular", **DENSE)
def solve_triangular(
    xp: Any, self: Tensor, B: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    require_matrices(self, square=True)
    if not left:
        mirrored = self.swapaxes(-1, -2), B.swapaxes(-1, -2), not upper, True, unitriangular
        return contiguous(solve_triangular(xp, *mirrored).swapaxes(-1, -2))
    require_rows(self, B)
    order = slice(None, None, 1 if upper else -1)  # Read backwards, a lower triangle is an upper.
    triangle = xp.triu(self[..., order, order], int(unitriangular))
    if unitriangular:
        triangle += identity(xp, self)
    solution = _solve_upper(xp, triangle, as_dtype(B, self.dtype)[..., order, :])
    return contiguous(solution[..., order, :])


@aten("triangular_solve", **DENSE)
def _solve_and_copy(
    xp: Any,
    self: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    given = A.swapaxes(-1, -2) if transpose else A
    solution = solve_triangular(xp, given, self, upper != transpose, True, unitriangular)
    return solution, spread(xp, A, solution.shape[:-2]).copy()


def _is_indefinite(matrix: Tensor) -> bool:
    try:
        return bool(np.isnan(np.linalg.cholesky(matrix).diagonal()).any())
    except LinAlgError:
        return True


def _cholesky_in_turn(A: Tensor) -> tuple[Tensor, Tensor]:
    """NumPy says neither which matrix failed nor where, so its leading minors are searched."""
    lower, status = np.tril(A), np.zeros(A.shape[:-2], np.int32)
    for at in np.ndindex(status.shape):
        matrix, size = A[at], A.shape[-1]
        if _is_indefinite(matrix):
            minors = [matrix[:n, :n] for n in range(1, size + 1)]
            size = bisect.bisect(minors, False, key=_is_indefinite)
            status[at] = size + 1
        lower[at][:size, :size] = np.linalg.cholesky(matrix[:size, :size])
    return lower, status


@aten("linalg_cholesky_ex", **DENSE)
def _cholesky_with_status(
    xp: Any, self: Tensor, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, ...]:
    require_matrices(self, square=True)
    A = adjoint(self) if upper else self
    try:
        lower = xp.linalg.cholesky(A)
    except LinAlgError:
        lower, status = map(xp.asarray, _cholesky_in_turn(to_host(A)))
    else:
        failed = xp.isnan(lower.diagonal(0, -2, -1))
        if xp is not np and A.size:  # By default, CuPy raises nothing.
            failed |= numpy_linalg.failed_pivots(xp, A, lower) | ~(A.diagonal(0, -2, -1).real > 0)
            failed |= ~xp.isfinite(xp.tril(A, -1)).all(axis=-1)
        status = _status(xp, failed)
    factor = contiguous(adjoint(lower) if upper else lower)
    return checked((factor, status), check_errors, "Matrix is not positive definite")


aten("linalg_cholesky cholesky", **DENSE)(
    lambda xp, self, upper=False: _cholesky_with_status(xp, self, upper, True)[0]
)


@aten("cholesky_solve", **DENSE)
def _cholesky_solve(xp: Any, self: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = adjoint(input2) if upper else input2
    return solve_triangular(xp, adjoint(lower), solve_triangular(xp, lower, self, False), True)


@aten("cholesky_inverse", **DENSE)
def _cholesky_inverse(xp: Any, self: Tensor, upper: bool = False) -> Tensor:
    require_matrices(self, square=True)
    fail_if((self.diagonal(0, -2, -1) == 0).any(), LinAlgError("Singular matrix"))
    return _cholesky_solve(xp, identity(xp, self), self, upper)


def _swap(xp: Any, stack: Tensor, row: int, others: Tensor) -> None:
    each = xp.arange(len(stack))
    stack[each, others], stack[:, row] = stack[:, row].copy(), stack[each, others]


def eliminate(xp: Any, A: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor]:
    """LU factors and pivots of a whole batch. CuPy's takes one matrix, and waits for each."""
    count, steps = math.prod(A.shape[:-2]), min(A.shape[-2:])
    LU, pivots = A.copy().reshape(count, *A.shape[-2:]), xp.empty((count, steps), np.int32)
    for step in range(steps if count else 0):
        column, rest = LU[:, step:, step], slice(step + 1, None)
        rows = step + (abs(column.real) + abs(column.imag)).argmax(axis=-1) * pivot
        pivots[:, step] = rows + 1
        _swap(xp, LU, step, rows)
        column[:, 1:] /= column[:, :1] + (column[:, :1] == 0)
        LU[:, rest, rest] -= column[:, 1:, None] * LU[:, step, None, rest]
    return LU.reshape(A.shape), pivots.reshape(*A.shape[:-2], steps)


def zero_pivot(xp: Any, LU: Tensor) -> Tensor:
    return _status(xp, LU.diagonal(0, -2, -1) == 0)


def _by_lapack(name: str, A: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Factors, pivots and status, a matrix at a time."""
    routine, batch = scipy("linalg").get_lapack_funcs(name, dtype=A.dtype), A.shape[:-2]
    factors, status = np.empty(A.shape, A.dtype), np.zeros(batch, np.int32)
    pivots = np.empty((*batch, min(A.shape[-2:])), np.int32)
    for at in np.ndindex(batch) if A.size else ():
        factors[at], pivots[at], status[at] = routine(A[at], **options)
    return factors, pivots, status


_LU: dict[str, Any] = {"needs": lambda xp: xp is np and scipy("linalg"), **DENSE}


@aten("linalg_lu_factor_ex", **_LU)
def _lu_factor(
    xp: Any, A: Tensor, pivot: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    require_matrices(A)
    if xp is np and pivot:
        LU, pivots, _ = _by_lapack("getrf", A)
        pivots += 1  # For this routine alone, SciPy counts from 0.
    else:
        LU, pivots = eliminate(xp, A, pivot)
    return checked((LU, pivots, zero_pivot(xp, LU)), check_errors, "Singular matrix")


aten("linalg_lu_factor", **_LU)(lambda xp, A, pivot=True: _lu_factor(xp, A, pivot, True)[:2])
aten("_lu_with_info", ignores={"check_errors": True}, **_LU)(
    lambda xp, self, pivot=True: _lu_factor(xp, self, pivot)
)


def _row_order(xp: Any, LU: Tensor, pivots: Tensor) -> Tensor:
    """For each row of the factors' product, the row of the matrix that it is."""
    *batch, size, width = LU.shape
    if pivots.shape != (*batch, min(size, width)) or pivots.dtype != np.int32:
        raise ValueError(f"{pivots.dtype} pivots {pivots.shape} do not fit the factors {LU.shape}")
    rows = pivots.reshape(math.prod(batch), min(size, width)).astype(np.int64) - 1
    require_within(rows, size, ValueError(f"pivots must lie between 1 and {size}"))
    order, rows = spread(xp, xp.arange(size), rows.shape[:1], 1).copy(), rows.clip(0, size - 1)
    for step in range(rows.shape[1]):
        _swap(xp, order, step, rows[:, step])
    return order.reshape(*batch, size)


@aten("lu_unpack", widen=True, **DENSE)
def _lu_unpack(
    xp: Any,
    LU_data: Tensor,
    LU_pivots: Tensor,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> tuple[Tensor, ...]:
    require_matrices(LU_data)
    P, L, U = (xp.empty(0, LU_data.dtype) for _ in range(3))
    if unpack_pivots:
        order = _row_order(xp, LU_data, LU_pivots)
        P = (xp.arange(order.shape[-1])[:, None] == order[..., None, :]).astype(LU_data.dtype)
    if unpack_data:
        steps = min(LU_data.shape[-2:])
        L, U = unit_lower(xp, LU_data[..., :steps]), xp.triu(LU_data[..., :steps, :])
    return P, L, U


@aten("linalg_lu", **_LU)
def _lu(xp: Any, A: Tensor, pivot: bool = True) -> tuple[Tensor, ...]:
    LU, pivots, _ = _lu_factor(xp, A, pivot)
    return _lu_unpack(xp, LU, pivots, True, pivot)


def _rows_in(xp: Any, order: Tensor, B: Tensor) -> Tensor:
    batch = np.broadcast_shapes(order.shape[:-1], B.shape[:-2])
    B = spread(xp, B, batch)
    return xp.take_along_axis(B, spread(xp, order[..., None], batch), -2) if B.size else B.copy()


@aten("linalg_lu_solve", schema("LU pivots B", left=True, adjoint=False), **DENSE)
def _lu_solve(
    xp: Any, LU: Tensor, pivots: Tensor, B: Tensor, left: bool = True, of_adjoint: bool = False
) -> Tensor:
    require_matrices(LU, square=True)
    if not left:
        return contiguous(adjoint(_lu_solve(xp, LU, pivots, adjoint(B), True, not of_adjoint)))
    require_rows(LU, B)
    order = _row_order(xp, LU, pivots)
    if not of_adjoint:
        halfway = solve_triangular(xp, LU, _rows_in(xp, order, B), False, True, True)
        return solve_triangular(xp, LU, halfway, True)
    halfway = solve_triangular(xp, adjoint(LU), B, False)
    solution = solve_triangular(xp, adjoint(LU), halfway, True, True, True)
    return _rows_in(xp, order.argsort(axis=-1), solution) if solution.size else solution


aten("lu_solve", **DENSE)(
    lambda xp, self, LU_data, LU_pivots: _lu_solve(xp, LU_data, LU_pivots, self)
)

_LDL: dict[str, Any] = {"needs": only_on_host("linalg"), **DENSE}


def _symmetry(A: Tensor, hermitian: bool) -> str:
    require_matrices(A, square=True)
    return "he" if hermitian and A.dtype.kind == "c" else "sy"


@aten("linalg_ldl_factor_ex", **_LDL)
def _ldl_factor(
    xp: Any, self: Tensor, hermitian: bool = False, check_errors: bool = False
) -> tuple[Tensor, ...]:
    name = f"{_symmetry(self, hermitian)}trf"
    room = max(_BLOCK * self.shape[-1], 1)  # With less, LAPACK works a column at a time.
    results = _by_lapack(name, np.tril(self), lower=True, lwork=room)
    return checked(results, check_errors, "Singular matrix")


aten("linalg_ldl_factor", **_LDL)(
    lambda xp, self, hermitian=False: _ldl_factor(xp, self, hermitian, True)[:2]
)


@aten("linalg_ldl_solve", **_LDL)
def _ldl_solve(xp: Any, LD: Tensor, pivots: Tensor, B: Tensor, hermitian: bool = False) -> Tensor:
    routine = scipy("linalg").get_lapack_funcs(f"{_symmetry(LD, hermitian)}trs", dtype=LD.dtype)
    require_rows(LD, B)
    if pivots.shape != LD.shape[:-1] or pivots.dtype.kind != "i":
        raise ValueError(f"{pivots.dtype} pivots {pivots.shape} do not fit the factors {LD.shape}")
    # LAPACK trusts them, and would write outside the arrays. Negative ones come in pairs.
    require_within(abs(pivots) - 1, LD.shape[-1], ValueError("a pivot is out of range"))
    is_unpaired = (pivots < 0).cumsum(axis=-1) % 2 == 1
    if is_unpaired[..., -1:].any() or (is_unpaired & (pivots > 0)).any():
        raise ValueError("negative pivots must come in pairs")
    batch = np.broadcast_shapes(LD.shape[:-2], B.shape[:-2])
    LD, pivots = spread(xp, LD, batch), spread(xp, pivots, batch, 1)
    solution = spread(xp, B, batch).astype(LD.dtype, order="C")
    for at in np.ndindex(batch) if solution.size else ():
        solution[at], _ = routine(LD[at], pivots[at], solution[at], lower=True)
    return solution
