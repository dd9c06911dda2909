"""NumPy code to trace, with example inputs. It needs only NumPy, so it can go to any machine."""

from collections import namedtuple
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Case(NamedTuple):
    fn: object
    inputs: tuple
    on_devices: bool  # False where CuPy lacks it, and compiling for a device must refuse.


CASES = {}
_random = np.random.default_rng(0)
V = _random.normal(size=8)
M = _random.normal(size=(4, 6)).astype(np.float32)
N = _random.normal(size=(6, 3)).astype(np.float32)
T = _random.normal(size=(2, 4, 6))
S = M.astype(float) @ M.T + np.eye(4)
K = np.array([3, 0, 2, 2, 1, 3])
U8 = _random.integers(0, 256, (4, 4, 3), dtype=np.uint8)
Pair = namedtuple("Pair", "low high")


def case(name, fn, *inputs, on_devices=True):
    assert name not in CASES
    CASES[name] = Case(fn, inputs, on_devices)


def with_inputs(*inputs):
    return lambda fn: case(fn.__name__, fn, *inputs)


case("arithmetic", lambda a, b: (a + b, a - 1, 2 * a, a / b, a // 2, a % 3, -a, a**2), M, M + 9)
case("comparisons", lambda a: ((a > 0) & (a < 1), ~(a == 0), (a >= 1) | (a != a), abs(a)), V)
case("bits", lambda k: (k << 1, k >> 1, k ^ 1, divmod(k, 2), np.gcd(k, 6)), K)
case("promotion", lambda a, u: (a * 2.0, a * np.float64(2), u + 1, u / 2, u * 0.5), M, U8)
case("functions", lambda a: (np.exp(a), np.tanh(a), np.log1p(a * a), np.hypot(a, 1)), V)
case("two outputs", lambda a: (np.modf(a), np.frexp(a)), V)
case("list operands", lambda a: (a + [1, 2, 3], np.maximum(a, (0, 0, 0))), N)  # noqa: RUF005
case("masked ufunc", lambda a: np.divide(1, a, out=np.zeros_like(a), where=a > 0), V)
case("ufunc dtype", lambda u: np.add(u, u, dtype=np.int32), U8)
case("reduce", lambda a: (np.add.reduce(a), np.maximum.reduce(a, axis=1, keepdims=True)), M)
case("reduce truth", lambda a: (np.logical_or.reduce(a > 0), np.multiply.reduce(a, None)), M)
case("accumulate", lambda a: (np.add.accumulate(a, axis=1), np.multiply.accumulate(a)), M)
case("running maximum", lambda a: np.maximum.accumulate(a), V, on_devices=False)
case("outer", lambda a: (np.subtract.outer(a, a), np.outer(a, [1, 2])), V)
case("reduceat", lambda a: np.add.reduceat(a, [0, 3, 5]), V)
case("sums", lambda a: (a.sum(), a.mean(0), a.prod(axis=-1), np.sum(a, (0, 2), keepdims=True)), T)
case("spread", lambda a: (a.std(ddof=1), np.var(a, axis=0, correction=1), np.ptp(a, 1)), T)
case("extremes", lambda a: (a.max(1), np.min(a), a.argmax(), np.argmin(a, axis=0)), M)
case("truth", lambda a: ((a > 0).any(0), np.all(a < 9), np.count_nonzero(a > 0, axis=1)), M)
case("closeness", lambda a: np.where(np.allclose(a, a + 1e-12) & np.array_equal(a, a), a, 0), V)
case("running", lambda a: (a.cumsum(), np.cumprod(a, 1), np.diff(a, axis=0), np.diff(a, 2)), M)
case("order statistics", lambda a: (np.median(a, 0), np.percentile(a, [10, 90], axis=1)), T)
case("nan", lambda a: (np.nanmean(b := np.where(a > 0, a, np.nan)), np.nan_to_num(b)), V)
case("weights", lambda a: np.average(a, axis=1, weights=[1.0, 2.0, 3.0]), N)
case("masked sum", lambda a: a.sum(where=a > 0), V, on_devices=False)
case("initial", lambda a: np.max(a, initial=0), V, on_devices=False)
case("covariance", lambda a: (np.cov(m=a), np.corrcoef(a)), T[0])
case("slices", lambda a: (a[0], a[-1, ::2], a[..., None], a[1, 2, 3], a[:, ::-1]), T)
case("fancy", lambda a, k: (a[k], a[k[:2], [1, 2]], a[:, [0, 2]], a[np.ix_([0], [1])]), M, K)
case("masks", lambda a: (a[a > 0], a[a[:, 0] > 0], np.nonzero(a > 0), np.argwhere(a > 0)), M)
case(
    "found index",
    lambda a: (a[a[:, 0].argmax()], a[: a[0].argmax() + 1], a.T[0, a[:, 0].argmax()]),
    M,
)
case("take", lambda a, k: (a.take(k, 0), np.take(a, k + 30, mode="clip"), a.take([-1])), M, K)
case("take wrapped", lambda a, k: np.take(a, k * 5, mode="wrap"), V, K)
case("along an axis", lambda a: np.take_along_axis(a, a.argsort(1), axis=1), M)
case("table", lambda k: np.asarray(M, like=k)[k], K)
case(
    "reshape", lambda a: (a.reshape(-1, 3), a.reshape((8, 6)), np.reshape(a, (6, -1)), a.ravel()), T
)
case(
    "axes", lambda a: (a.T, a.mT, a.transpose(1, 0, 2), np.moveaxis(a, 0, -1), a.swapaxes(0, 1)), T
)
case("ones", lambda a: (np.expand_dims(a, 1).squeeze(), np.atleast_3d(a), a.flatten()), M)
case("joins", lambda a: (np.concatenate([a, a], 1), np.stack(arrays=(a, a)), np.vstack([a, M])), M)
case("joins of lists", lambda a: (np.concatenate([[0.0], a]), np.append(a, 1.5)), V)
case("joins of scalars", lambda a: (np.stack([a.min(), a.max()]), np.hstack([a, 1.0])), V)
case("splits", lambda a: (np.split(a, 2, axis=1), np.array_split(a, np.array([1, 3]))), M)
case("repeats", lambda a: (np.tile(a, (2, 1)), a.repeat(2, 0), np.broadcast_to(a, (2, 4, 6))), M)
case("traced repeats", lambda a, k: np.repeat(a[:6], k), V, K)
case("turns", lambda a: (np.flip(m=a, axis=0), np.rot90(a), np.roll(a, 2, 1), np.fliplr(a)), M)
case("pad", lambda a: (np.pad(a, 1), np.pad(a, ((0, 1), (2, 2)), mode="reflect")), M)
case("triangles", lambda a: (np.tril(a), np.triu(a, 1), np.diag(a), a.trace(), a.diagonal()), S)
case("windows", lambda a: sliding_window_view(a, 3).mean(-1), V)
case("grid", lambda a: np.meshgrid(a, a[:3], indexing="ij"), V)
case("clip", lambda a: (a.clip(0), np.clip(a, -1, 1), np.clip(a, None, a.mean()), a.round(1)), V)
case("clip by name", lambda a: (np.clip(a, a_min=0, a_max=1), a.clip(max=0)), V)
case("select", lambda a: (np.where(a > 0, a, 0), np.select([a < 0, a > 1], [-a, a * 2], 0)), V)
case(
    "casts", lambda u: ((u / 255).astype(np.float32), u.astype("int16") - 300, u.view(np.int8)), U8
)
case("likes", lambda a: (np.zeros_like(a), np.ones_like(a, int), np.full_like(a, a.max())), M)
case("made alike", lambda a: (np.arange(a.shape[0], like=a), np.eye(2, like=a)), M)
case("array of scalars", lambda a: np.array([[a[0], 1.0], [0.0, a[1]]], like=a), V)
case("complex", lambda a: ((z := a + 1j * a[::-1]).real, z.imag, z.conj(), np.angle(z)), V)
case("products", lambda a, b: (a @ b, a.dot(b), np.tensordot(a, b, 1), np.inner(a, a), M @ b), M, N)
case("more products", lambda a: (np.kron(a, a), np.cross(a, a[::-1]), np.vdot(a, a)), N)
case("einsum", lambda t, b: (np.einsum("bij,jk->bik", t, b), np.einsum("bij->jb", t)), T, N)
case("fft", lambda a: (np.fft.irfft(np.fft.rfft(a * np.hanning(8)), n=8), np.fft.fft(a, 16)), V)
case("fft2", lambda a: np.abs(np.fft.fftshift(np.fft.fft2(a, norm="ortho"))), T)
case("solve", lambda s: (np.linalg.solve(s, s[0]), np.linalg.inv(s), np.linalg.det(s)), S)
case("factors", lambda s: (np.linalg.cholesky(s), np.linalg.eigh(s).eigenvalues), S)
case("singular", lambda s: (np.linalg.svd(s)[1], abs(np.linalg.qr(s).R), np.linalg.pinv(s)), S)
case("norms", lambda s: (np.linalg.norm(s), np.linalg.norm(s, 1, 1), np.linalg.slogdet(s)[1]), S)
case("least squares", lambda a: np.linalg.lstsq(a.T, a[0], rcond=None)[0], T[0])
case("vector norm", lambda a: np.linalg.vector_norm(a), V, on_devices=False)
case("sort", lambda a: (np.sort(a, axis=0), a.argsort(kind="stable"), np.sort(a, stable=True)), M)
case("top", lambda a: (np.sort(np.partition(a, 2)[:2]), np.sort(np.argpartition(a, -2)[-2:])), V)
case("search", lambda a: (np.searchsorted(s := np.sort(a), 0.0), np.digitize(a, s[2:5])), V)
case("unique", lambda k: (np.unique(k, return_counts=True), np.bincount(k), np.isin(k, [1, 2])), K)
case("histogram", lambda a: (np.histogram(a, 4, (-2, 2)), np.histogram(a, [-9, 0, 9])[0]), V)
case("several keys", lambda k: np.lexsort((-k, k % 2)), K)
case("choose", lambda a: np.choose((a > 0).astype(int), [a, 0.0]), V)
case("block", lambda a: np.block([[a, a], [-a, a]]), M, on_devices=False)
case("select numbers", lambda a: np.select([a < 0, a < 1], [-1, 0.5], a), M)
case("rounded sum", lambda a: round(a.sum(), 1), V)
case("filters", lambda a: (np.convolve(a, [0.25, 0.5, 0.25], "same"), np.correlate(a, a)), V)
case("curves", lambda a: (np.interp(a, [-1.0, 1.0], [0.0, 9.0]), np.polyval([1.0, 2.0], a)), V)
case("slopes", lambda a: (np.gradient(a), np.unwrap(a * 9), np.sinc(a)), T[0])
case("spaced", lambda a: np.linspace(a.min(), a.max(), 5), V)
case("queries", lambda a: a.astype(np.result_type(a, 1j)) * np.size(a, 0) * np.iscomplexobj(a), M)
case(
    "nested", lambda d: {"p": Pair(d["a"].min(), [d["b"][0] * d["k"]])}, {"a": V, "b": (M,), "k": 2}
)


@with_inputs(M, K)
def assignment(a, k):
    b = a.copy()
    b[0] = 1
    b[1:, ::2] *= 2
    b[b < 0] = 0
    b[k[:3], [0, 1, 2]] = a[0, :3]
    b[2, :2] = [a[0, 0], 5]
    return b


@with_inputs(M)
def writes_through_views(a):
    before = a + 0
    column, element = a[:, 0], a[0, 0]
    column += 1
    a.T[1] = 7
    a.reshape(-1)[-1] = element
    return before, a * 2, element


@with_inputs(M)
def writes_through_a_found_row(a):
    row = a[a[:, 0].argmax()]
    row *= 0


@with_inputs(M, 2)
def writes_through_a_traced_slice(a, count):
    before = a * 2
    a[:count][0] = 5
    a[:, count:][-1] = 6
    return before, a * 2


@with_inputs(M, K)
def writes_to_copies_only(a, k):
    copies = [a[k], a.astype(np.float32), np.diff(a), a.round(), np.einsum("ij,ij->ij", a, a)]
    for copy in copies:
        copy += 1
    return copies


@with_inputs(V)
def writing_functions(a):
    b, square = np.empty_like(a), np.outer(a, a)
    b.fill(2)
    np.copyto(b, a, where=a > 0)
    np.multiply(b, 2, out=b)
    np.put(b, [0, -1], 9.0)
    np.fill_diagonal(square, 0)
    a.sort()
    return b, square, np.cumsum(a, out=np.empty_like(a))


@with_inputs(K, V)
def scatter(k, a):
    totals = np.zeros(4, like=a)
    np.add.at(totals, k, a[:6])
    return totals


@with_inputs(M)
def scratch_total(a):
    total = np.zeros(a.shape[1], a.dtype)
    for row in a:
        total += row
    return total


@with_inputs(M, N)
def attention(x, w):
    q = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) @ w
    scores = q @ q.T / q.shape[-1] ** 0.5
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return scores / scores.sum(-1, keepdims=True) @ x
