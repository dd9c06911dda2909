"""Arguments for every NumPy operator, at the edges: NaN, infinities, signed zeros, empty axes and
the ends of integer ranges.

A device compiles a kernel for each dtype and layout, so the edges of a dtype share one array.
"""

import functools
from collections import defaultdict

import numpy as np

from anabranch.engine.ir.operators import REGISTRY
from tests.oracle.aten_cases import INF, NAN, Case

NAMES = sorted(name.removeprefix("numpy.") for name in REGISTRY if name.startswith("numpy."))
UFUNCS = [name for name in NAMES if isinstance(getattr(np, name, None), np.ufunc)]


def edges(dtype):
    """Without subnormal numbers, or complex ones that are not finite: see docs/devices.md."""
    if dtype.kind == "b":
        return np.array([False, True, True, False])
    if dtype.kind == "c":
        values = [0, -0.0, 1, -1, 1j, -1j, -2, 0.5 + 2j, -3 + 0.1j, 1 + 1j, 2, 7]
        return np.array(values, dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = [-1, -2, -7] if low else [4, 5, high // 2 + 1]
        return np.array([0, 1, 2, 3, 8, 64, *small, low, low + 1, high - 1, high, 33, 7, 9], dtype)
    high = float(np.finfo(dtype).max) if dtype.kind == "f" else 3e38
    values = [0.0, -0.0, 1, -1, 0.1, 0.5, -0.5, 2, 2.5, -3, 100, high, -high, INF, -INF, NAN]
    return np.array(values, dtype)


def rows(dtype):
    """Each row has its own kind of edge, so that NaN does not hide the others in a reduction."""
    if dtype.kind == "f":
        listed = [[3, 1, 2, 4, NAN], [NAN] * 5, [1, INF, 2, 2, 0], [-INF, 1, INF, 0, 5]]
        return np.array([*listed, [-INF] * 5, [-0.0] * 5, [3, -1, 0.5, 2, -1]], dtype)
    values = edges(dtype)
    return np.concatenate([np.resize(values, (5, 5)), np.resize(values[[0, 1]], (5, 2)).T])


class Cases(defaultdict):
    def __call__(self, names, /, *args, **kwargs):
        for name in names.split():
            if name in NAMES:  # Some came with a later version of NumPy.
                self[name].append(Case(args, kwargs))


@functools.cache
def cases_for(dtype):
    case, x, m = Cases(list), edges(dtype), rows(dtype)
    tame = np.array([3, 1, 0, 2, 5, 1]).astype(dtype)
    for group in (_ufuncs, _elements, _reductions, _orders, _shapes, _indices, _algebra, _made):
        group(case, x, m, tame)
    return case


def _ufuncs(case, x, m, tame):
    left, right, at = np.repeat(x, x.size), np.tile(x, x.size), np.array([0, 1, 1, -1])
    for name in UFUNCS:
        ufunc = getattr(np, name)
        if ufunc.signature:
            continue
        if ufunc.nin == 1:
            # For an integer zero, `reciprocal` converts infinity.
            case(name, x[x != 0] if name == "reciprocal" and x.dtype.kind != "f" else x)
            case(name, x[:0])
            case(f"{name}.at", x, at)
            continue
        case(name, left, right)
        case(name, x[:0], x[:0])
        case(f"{name}.outer", x[:0], x)
        case(f"{name}.at", x, np.arange(x.size), x[::-1].copy())
        case(f"{name}.at", x, at + 99, x[:4])
        for source in (m, m[:, :0]):
            case(f"{name}.reduce {name}.accumulate", source, axis=1)
        case(f"{name}.accumulate", m)
        for starts in ([0, 2, 2, 1], [0, 99], [-1]):
            case(f"{name}.reduceat", x, np.array(starts))
        case(f"{name}.reduceat", x[::-1].copy(), np.array([0, 6]))
    case("subtract.outer floor_divide.outer remainder.outer power.outer", x, x)
    for number in (2, 0.5, -1, 300, 2**70):
        case("add power floor_divide remainder less equal", x, number)
    case("power divmod", 2, x)
    case("power left_shift right_shift", left, np.tile(np.resize(tame, x.size), x.size))
    case("ldexp", left, np.resize(np.array([0, -3, 9, 2**31 - 1, -(2**31)], "i4"), left.size))
    case("ldexp", tame, np.array([0, -3, 9, 2**32, -(2**63), 2**63 - 1]))
    case("floor_divide power", left, right, out=left)
    case("remainder", left, right, out=left, where=left != 1)


def _elements(case, x, m, tame):
    for source in (x, x[:0]):
        case("angle around round fix i0 iscomplex isreal isneginf isposinf nan_to_num sinc", source)
        case("real imag ndarray.conj ndarray.conjugate diff ediff1d unwrap gradient", source)
    case("angle", x, deg=True)
    case("nan_to_num", x, nan=1, posinf=2, neginf=3)
    case("around round", x, 1)
    case("around round", x // 2 if x.dtype.kind in "iu" else x, -1)
    case("unwrap", tame, period=4)
    case("ediff1d", x, to_begin=1)
    case("ediff1d", x, [1, 1], x[:2])
    case("diff", x, 2, prepend=1, append=x)
    case("gradient", m, 0.5, axis=1, edge_order=2)
    left, right = np.repeat(x, x.size), np.tile(x, x.size)
    case("isclose allclose array_equal array_equiv", left, right)
    case("isclose allclose array_equal", x, x, equal_nan=True)
    case("isclose allclose array_equal", x[:0], x[:0])
    case("clip", np.tile(left, x.size), np.tile(right, x.size), np.repeat(x, left.size))
    for bounds in [(2, 1), (-1, 300), (NAN, 2), (0, NAN), (None, 1), (0, None), (None, None)]:
        case("clip", x, *bounds)
    case("clip", x, 0, 2, out=x)
    for other in (x[::-1].copy(), -1, 300, NAN):
        case("where", x != 1, x, other)
        case("select", [x != 1], [x], other)
    case("where", x, 1, 0.5)
    case("astype ndarray.astype", x, np.dtype(bool))
    case("astype ndarray.astype", x, np.dtype("f4"))
    case("astype ndarray.astype", x if x.dtype.kind in "biu" else tame, np.dtype("u1"))
    case("interp", x, np.array([0, 1, 2], x.dtype), tame[:3])
    case("interp", tame, np.array([0, 1, 2, 4], x.dtype), x[-4:])
    case("interp", x, np.array([0, 1, 2], x.dtype), tame[:3], left=7)
    case("interp", x, x[:0], x[:0])
    case("polyval", tame[:3], x)
    case("polyval", x[:0], x)
    case("vander", x, 3)
    case("packbits", x)
    case("packbits", m, axis=1)
    case("unpackbits", x.view("u1"))
    case("unpackbits", m.view("u1"), axis=1)


def _reductions(case, x, m, tame):
    names = """all any amax amin max min argmax argmin average count_nonzero cumprod cumsum mean
        cumulative_prod cumulative_sum median nanargmax nanargmin nancumprod nancumsum nanmax
        nanmean nanmedian nanmin nanprod nanstd nansum nanvar prod ptp std sum trapezoid var"""
    for source in (m, m[2:], m[:, :0], m[:0]):
        case(names, source, axis=1)
        for q in (0, 0.5, 0.3, 1):
            case("quantile percentile nanquantile nanpercentile", source, q, axis=1)
    for source in (m[0], m[1], x[:0]):
        case(names, source)
    case("median nanmedian", m[:, 1:].copy(), axis=1, keepdims=True)
    case("percentile", m, np.array([50.0, 100.0]), axis=1, keepdims=True)
    for method in ("lower", "higher", "midpoint", "nearest", "hazen", "inverted_cdf"):
        case("quantile", m, 0.375, axis=1, method=method)
    for q in (1.5, NAN, np.array([-0.5]), np.array([NAN])):
        case("quantile", tame, q)
    for ddof in (1, 5, 9):
        case("std var nanstd nanvar", m, axis=1, ddof=ddof)
    case("cumulative_sum cumulative_prod", m, axis=1, include_initial=True)
    case("average", m, axis=1, weights=tame[:5])
    case("average", m, (1, 0), np.ones_like(m).T.copy(), returned=True)
    case("average", m, 0, returned=True, keepdims=True)
    case("argmax argmin", m)
    case("average", tame, weights=tame * False)
    for source in (m, m[:, :1], m[:, :0]):
        case("cov corrcoef trace", source)
    case("cov", m, ddof=9)


def _orders(case, x, m, tame):
    for source in (x, m, x[:0]):
        case("sort ndarray.sort sort_complex", source)
        case("argsort", source, kind="stable")
        case("unique unique_counts unique_values", source)
        case("nonzero flatnonzero argwhere where", source)
        case("isin intersect1d setdiff1d union1d", source, x[1::2].copy())
        case("isin intersect1d setdiff1d union1d", x, source)
        case("lexsort", [source, source[::-1].copy()])
    case("unique", m, return_index=True, return_inverse=True, return_counts=True)
    case("unique_all unique_inverse", x)
    case("unique", m, equal_nan=False)
    case("unique", m[2:], axis=0, return_index=True, return_inverse=True)
    case("unique", m[2::3], axis=1, return_counts=True)
    for source, kth in [(x[[-1, 1]], 0), (x[[-1, 1]], -1), (x, 99), (x[:0], 0)]:
        case("partition ndarray.partition argpartition", source, kth)
    for side in ("left", "right"):
        case("searchsorted", np.sort(x), x, side=side)
        case("searchsorted", x[:0], x, side=side)
        for bins in (np.sort(tame), np.sort(tame)[::-1].copy(), tame, x[:0]):
            case("digitize", x, bins, right=side == "right")
    for source in (x, tame, x[:0]):
        case("histogram", source, 4)
        case("histogram", source, 4, (0, 4))
        case("histogram", source, np.array([0.0, 1, 3]))
        case("histogram2d", source, source, 2)
        case("histogram2d", source, source, 2, [[0, 4], [0, 4]])
    case("histogram", tame, np.array([0.0, 3, 1]))
    case("bincount", np.arange(x.size) // 2, weights=x)
    for counted in ([1, 3, 1], [1, -1], []):
        case("bincount", np.array(counted, int), minlength=2)


def _shapes(case, x, m, tame):
    for source in (m, m[:, :0]):
        case("array asarray asanyarray ascontiguousarray asfortranarray copy ndarray.copy", source)
        case("atleast_1d atleast_2d atleast_3d diag diagflat diagonal flip fliplr flipud", source)
        case("matrix_transpose ravel rot90 squeeze transpose ndarray.transpose unstack", source)
        case("ndarray.flatten ndarray.tolist tril triu zeros_like ones_like empty_like", source)
        case("expand_dims roll tile repeat array_split", source, 2)
        case("rollaxis", source, 1)
        case("split hsplit vsplit", source, [1, 3])
        case("dsplit", source[None], [1])
        case("moveaxis swapaxes", source, 0, 1)
        case("reshape ndarray.reshape resize", source, (5, -1))
        case("resize", source, (3, 13))
        case("broadcast_to", source, (2, *source.shape))
        case("append broadcast_arrays meshgrid", source, source)
        case("block column_stack concatenate dstack hstack stack vstack", [source, source])
        case("lib.stride_tricks.sliding_window_view", source, 2, 1)
        case("ndarray.view", source, np.dtype("u1"))
        case("fft.fftshift fft.ifftshift", source)
        case("delete", source, 1, 0)
        case("insert", source, 1, 0, 0)
    for number in (1, -1, 300, NAN):
        case("full_like ndarray.fill fill_diagonal copyto", m, number)
        case("ndarray.__setitem__", m, 0, number)
        case("ndarray.__setitem__ put", x, np.array([1]), number)
        case("pad", x, 1, constant_values=number)
    modes = "constant edge linear_ramp maximum mean median minimum reflect symmetric wrap"
    for mode in modes.split():
        for source in (m[0], m[2], x[:0]):
            case("pad", source, 2, mode)


def _indices(case, x, m, tame):
    mask = np.arange(x.size) % 3 == 0
    for listed in ([0, -1, 2], [], [99], [-99], [2**63 - 1], [-(2**63)]):
        index = np.array(listed, int)
        case("ndarray.__getitem__ take delete", x, index)
        case("ndarray.__getitem__ take", x[:0], index)
        case("take_along_axis", x, index, 0)
        case("ndarray.__setitem__ put", x, index, x[-1:])
        case("put_along_axis", x, index, x[-1:], 0)
        case("ix_", index, index)
        case("unravel_index", abs(index), (3, 4))
        case("unravel_index", index % 12, (3, 4), order="F")
        for mode in ("raise", "clip", "wrap")[: 3 if abs(sum(listed)) < 100 else 2]:
            case("take", x, index, mode=mode)
            case("put", x, index, x[-1:], mode=mode)
            case("choose", index, [x[-1:], x[:1], x[1:2]], mode=mode)
            case("choose", abs(index), [x[-1:], x[:1], x[1:2]], mode=mode)
            case("ravel_multi_index", (index, abs(index)), (3, 4), mode=mode)
    case("put", x, np.array([0]), x[:0])
    for counts in ([1, 0, 2], [1, -1, 2]):
        case("repeat", x[-3:], np.array(counts))
    for chosen in (mask, mask[:2], np.tile(mask, 2), mask & False):
        case("compress extract", chosen, x)
        case("ndarray.__getitem__ delete", x, chosen)
        case("place putmask ndarray.__setitem__", x, chosen, x[-1:])
        case("place ndarray.__setitem__", x, chosen, x[:0])
    case("extract compress", x, x)
    case("copyto", x, x[::-1].copy(), where=mask)


def _algebra(case, x, m, tame):
    products = "dot inner vdot matmul linalg.matmul vecdot linalg.vecdot outer linalg.outer kron"
    for pair in [(m[0], m[2]), (m[2], m[-1]), (x[:0], x[:0])]:
        case(f"{products} convolve correlate", *pair)
    for mode in ("full", "same", "valid"):
        case("convolve correlate", m[2, :4], m[0], mode)
        case("convolve correlate", m[3], m[2, 1:3], mode)
    for left, right in [(m, m.T.copy()), (m[:, :0], m[:, :0].T)]:
        case("dot matmul linalg.matmul", left, right)
        case("tensordot", left, right, 1)
        case("einsum", "ij,jk->ik", left, right)
        case("einsum", "ij->i", left)
        case("linalg.multi_dot", [left, right])
        case("matvec", left, left[0])
        case("vecmat", left[0], right)
        case("linalg.norm linalg.vector_norm linalg.matrix_norm", left)
        for order in (0, 1, -1, INF, -INF):
            case("linalg.norm", left, order, 1)
    case("cross linalg.cross", m[:, :3].copy(), m[:, 2:].copy())
    regular, singular = np.array([[2, 1], [1, 3]], x.dtype), np.ones((2, 2), x.dtype)
    matrices = [regular, singular, regular[:0, :0], np.stack([regular, singular])]
    if x.dtype.kind == "f":
        matrices += [np.array([[2, 1], [1, edge]], x.dtype) for edge in (NAN, INF, -1)]
    for matrix in matrices:
        case("linalg.inv linalg.cholesky linalg.det linalg.slogdet", matrix)
        case("linalg.solve", matrix, matrix)
        for power in (0, 2, -1):
            case("linalg.matrix_power", matrix, power)
        if matrix.ndim == 3:
            continue
        case("linalg.solve linalg.tensorsolve linalg.lstsq", matrix, tame[: len(matrix)])
        case("linalg.tensorinv", matrix, 1)
        case("linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.qr", matrix)
        if np.isinf(matrix).any():  # What LAPACK makes of it is not specified.
            continue
        case("linalg.svd linalg.svdvals linalg.pinv linalg.matrix_rank", matrix)
        case("linalg.norm", matrix, 2)
        case("linalg.cond", matrix, 1)
    case("linalg.cond", regular)
    case("polyfit", tame, tame[::-1].copy(), 1)
    case("polyfit", tame[:5], m[0], 1)
    case("polyfit", x[:0], x[:0], 1)
    for name in NAMES:
        if name.startswith("fft.") and "shift" not in name:
            for source in (np.resize(tame, (2, 4)), m[1:2], m[:, :0], m[:0]):
                case(name, source)


def _made(case, x, m, tame):
    for size in (0, 1, 3):
        case("bartlett blackman hamming hanning", size)
        case("arange empty eye identity ones tri zeros", size, dtype=x.dtype)
        case("linspace logspace", 0, 2, size, dtype=x.dtype)
        case("random.random", (size,))
        case("random.normal random.uniform random.randint", 0, 2, (size,))
    for number in (1, -1, 300, NAN, -0.0):
        case("full", 2, number, dtype=x.dtype)
    for bounds in [(0, INF, 3), (NAN, 1, 3), (1, 1, 3), (3, 0, 1), (0, 1, 0)]:
        case("linspace arange", *bounds)
    case("linspace", x, x[::-1].copy(), 3)
