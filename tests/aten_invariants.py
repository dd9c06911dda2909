"""What a decomposition's results must have in common, where they are not unique themselves."""

import numpy as np


def _adjoint(x):
    return x.conj().swapaxes(-1, -2)


def _of_svd(U, S, Vh):
    count = S.shape[-1]
    product = U[..., :count] * S[..., None, :] @ Vh[..., :count, :]
    return [S, product, _adjoint(U) @ U, Vh @ _adjoint(Vh)]


def _of_qr(Q, R):
    of_r = [np.tril(R, -1) != 0, _adjoint(R) @ R]
    return [*of_r, Q @ R, _adjoint(Q) @ Q] if Q.ndim > 1 else of_r


def _of_eigh(values, vectors):
    return [values, vectors * values[..., None, :] @ _adjoint(vectors), _adjoint(vectors) @ vectors]


def _in_order(values):
    """Along a slanted line, since a conjugate pair has one real part, up to rounding."""
    return np.take_along_axis(values, (values.real + 0.618 * values.imag).argsort(-1), -1)


def _of_eig(values, vectors):
    matrix = vectors * values[..., None, :] @ np.linalg.inv(vectors)
    return [_in_order(values), matrix, np.linalg.norm(vectors, axis=-2)]


_INVARIANTS = {
    "linalg_svd": lambda U, S, Vh: _of_svd(U, S, Vh) if U.ndim > 1 else [S],
    "svd": lambda U, S, V: _of_svd(U, S, _adjoint(V)),
    "linalg_qr": _of_qr,
    "qr": _of_qr,
    "linalg_eigh": lambda w, v: _of_eigh(w, v) if v.ndim > 1 else [w],
    "linalg_eig": _of_eig,
    "linalg_eigvals": lambda values: [_in_order(values)],
    "linalg_cholesky_ex": lambda L, info: [np.where(info[..., None, None], 0, L), info],
    # Of a row that is all NaN, any place is the median's.
    "nanmedian": lambda values, at=0: [values, np.where(values != values, 0, at)],
}


def invariants(overload, results):
    """For an operator's results on the host, the arrays to compare instead, or None."""
    function = _INVARIANTS.get(overload.partition(".")[0].lstrip("_"))
    return function and function(*results)
