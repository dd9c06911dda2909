"""Linear algebra that fails as NumPy's does. CuPy reads no status, since that would be a wait."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from anabranch.devices.checks import fail_if


def solve(xp: Any, a: Any, b: Any, *, checks: bool = True) -> Any:
    if xp is np:
        return np.linalg.solve(a, b)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    if b.ndim == 1:
        return solve(xp, a, b[:, None], checks=checks)[..., 0]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # CuPy does not broadcast them.
    result = xp.linalg.solve(*(xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))
    if checks and a.size:
        fail_if(is_singular(xp, a).any(), LinAlgError("Singular matrix"))
    return xp.ascontiguousarray(result)


def is_singular(xp: Any, a: Any) -> Any:
    """Only the determinant shows a zero pivot. CuPy factors the transpose for it."""
    return xp.linalg.slogdet(a.swapaxes(-1, -2))[0] == 0


def inv(xp: Any, a: Any) -> Any:
    return solve(xp, a, xp.eye(a.shape[-1], dtype=a.dtype)) if xp is not np else np.linalg.inv(a)


def matrix_power(xp: Any, a: Any, n: int) -> Any:
    return xp.linalg.matrix_power(inv(xp, a) if n < 0 else a, abs(n))


def tensorinv(xp: Any, a: Any, ind: int = 2) -> Any:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    matrix = a.reshape(math.prod(a.shape[ind:]), -1)
    return inv(xp, matrix).reshape(a.shape[ind:] + a.shape[:ind])


def tensorsolve(xp: Any, a: Any, b: Any, axes: Any = None) -> Any:
    if axes is not None:
        a = xp.moveaxis(a, axes, tuple(range(-len(axes), 0)))
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise LinAlgError("prod(a.shape[b.ndim:]) must equal prod(a.shape[:b.ndim])")
    return solve(xp, a.reshape((math.prod(shape),) * 2), b.ravel()).reshape(shape)


def cholesky(xp: Any, a: Any) -> Any:
    lower = xp.linalg.cholesky(a)
    if xp is not np and a.size:
        fail_if(failed_pivots(xp, a, lower).any(), LinAlgError("Matrix is not positive definite"))
    return lower


def failed_pivots(xp: Any, a: Any, lower: Any) -> Any:
    """What a failed Cholesky factorisation leaves behind is not specified. So the factor must give
    the diagonal back, by way of positive pivots."""
    wanted, found = (x.diagonal(0, -2, -1).real for x in (a, lower))
    pivots = wanted - xp.square(abs(xp.tril(lower, -1))).sum(axis=-1)
    slack = 8 * a.shape[-1] * float(np.finfo(found.dtype).eps)
    holds = (found > 0) & (pivots > 0) & (abs(pivots - found * found) <= slack * wanted)
    # NaN and infinities pass through a factorisation without an error.
    is_checked = xp.isfinite(xp.tril(a)).all(axis=-1).cumprod(axis=-1) != 0
    return is_checked & ~holds


def by_svd(name: str, xp: Any, a: Any, *args: Any, **options: Any) -> Any:
    if a.ndim > 1:
        is_invalid = ~xp.isfinite(a) if name == "lstsq" else xp.isnan(a)
        fail_if(is_invalid.any(), LinAlgError("SVD did not converge"))
    return getattr(xp.linalg, name)(a, *args, **options)


def cond(xp: Any, x: Any, p: Any = None) -> Any:
    return by_svd("cond", xp, x, p) if p in (None, 2, -2) else xp.linalg.cond(x, p).real


def norm(xp: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if xp is np or not x.size:
        given = x if xp is np else np.empty(x.shape, x.dtype)
        return xp.asarray(np.linalg.norm(given, ord, axis, keepdims))
    rank = x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1
    if rank == 2 and ord in (2, -2, "nuc"):
        return by_svd("norm", xp, x, ord, axis, keepdims)
    return xp.linalg.norm(x, ord, axis, keepdims)


def eigen(name: str, xp: Any, a: Any) -> Any:
    """NumPy's results are real if all eigenvalues are. That takes a wait, as CuPy's solver does."""
    if not xp.isfinite(a).all():
        raise LinAlgError("Array must not contain infs or NaNs")
    result = getattr(xp.linalg, name)(a)
    if a.dtype.kind == "c" or (result[0] if name == "eig" else result).imag.any():
        return result
    return tuple(part.real for part in result) if name == "eig" else result.real
