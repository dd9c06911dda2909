"""Arguments for ATen operators. This module needs only NumPy.

Cases are listed by family. Each is tried on every overload, in-place form and copying form whose
schema it fits, and in several variants. The number 2 in a shape is the batch: a variant empties it.
"""

import importlib.util
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

F16, BF16, F32, F64 = map(np.dtype, (np.float16, bfloat16, np.float32, np.float64))
U8, I8, I32, I64, BOOL, C64 = map(np.dtype, ("u1", "i1", "i4", "i8", "?", "c8"))
INF, NAN = math.inf, math.nan

_rng = np.random.default_rng(0)


class Case(NamedTuple):
    args: tuple
    kwargs: dict

    def map(self, change):
        def visit(item):
            if isinstance(item, list):
                return [visit(part) for part in item]
            return item if isinstance(item, _PLAIN) else change(item)

        return Case(tuple(map(visit, self.args)), {k: visit(v) for k, v in self.kwargs.items()})

    def __str__(self):
        shown = self.map(lambda array: f"{array.dtype}{list(array.shape)}")
        return f"{shown.args} {shown.kwargs}"


_PLAIN = (bool, int, float, complex, str, type(None), np.dtype)
CASES = defaultdict(list)
REFUSED = []  # Overloads with arguments that PyTorch refuses, and the error due from us.


def case(families, /, *args, **kwargs):
    for family in families.split():
        CASES[family].append(Case(args, kwargs))


def refused(error, overload, /, *args, **kwargs):
    REFUSED.append((overload, Case(args, kwargs), error))


def family_of(overload):
    name = overload.partition(".")[0]
    if name.startswith("__"):
        return name.replace("__i", "__")
    name = name.removesuffix("_")
    return name if name in CASES else name.removesuffix("_copy")


def is_host_only(overload):
    """CuPy has no counterpart of the function of SciPy's that it needs."""
    return any(word in overload for word in ("linalg_ldl", "_polynomial_", "airy_ai"))


def needs_a_card(overload, case, device):
    """The stand-in has no general eigenvalues, and no batched singular values or eigenvalues."""
    if device != "cuda:0" or not importlib.util.find_spec("cuda_standin"):
        return False
    name = family_of(overload).lstrip("_").removeprefix("linalg_")
    by_spectrum = ("svd", "eig", "pinv", "matrix_rank", "lstsq", "cond")
    return name in ("eig", "eigvals") or (name.startswith(by_spectrum) and case.args[0].ndim > 2)


def f(*shape):
    return np.asarray(_rng.standard_normal(shape), F32)


def unit(*shape):
    return np.asarray(_rng.uniform(0.05, 0.95, shape), F32)


def ints(low, high, *shape, dtype=I64):
    return np.asarray(_rng.integers(low, high, shape), dtype)


def mask(*shape):
    return np.asarray(_rng.random(shape) < 0.6)


def distinct(*shape):
    """Values that stay distinct in every dtype, where PyTorch leaves ties open."""
    return (_rng.permutation(math.prod(shape)) - 7).reshape(shape).astype(F32)


def z(*shape):
    return np.asarray(f(*shape) + 1j * f(*shape), C64)


def a(values, dtype=None):
    array = np.asarray(values, dtype)
    return array.astype(F32) if dtype is None and array.dtype == F64 else array


def variants(original):
    """The case as it is, in the other floating-point types, in another layout, and empty."""

    def retyped(dtype):
        return original.map(lambda x: x.astype(dtype) if x.dtype == F32 else x)

    yield "plain", original
    if "float32[" in str(original):
        for dtype in (F64, F16, BF16):
            yield dtype.name, retyped(dtype)
    yield "transposed", original.map(lambda x: x.copy("F"))
    yield "empty", original.map(lambda x: x[(*(slice(0 if n == 2 else n) for n in x.shape), ...)])


def _elementwise():
    edges = a([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 30, -120, INF, -INF, NAN])
    unary = """abs absolute acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan
        atanh bitwise_not ceil celu cos cosh deg2rad elu erf erfc erfinv exp exp2 expm1 fix floor
        frac hardshrink hardsigmoid hardswish hardtanh isfinite isinf isnan isneginf isposinf
        leaky_relu log log10 log1p log2 log_sigmoid logical_not logit mish nan_to_num neg negative
        rad2deg reciprocal relu relu6 round rsqrt selu sgn sigmoid sign signbit silu sin sinc sinh
        softplus softshrink sqrt square tan tanh trunc rrelu angle zero lgamma
        special_erf special_erfc special_erfinv special_exp2 special_expm1 special_log1p
        special_logit special_sinc special_gammaln special_expit"""
    for x in (f(2, 5) * 2, unit(3), f(), ints(-4, 5, 7), ints(0, 9, 4, dtype=U8), mask(5)):
        case(unary + " gelu", x)
    case(unary, edges)
    case("abs angle conj _conj exp neg real imag sgn view_as_real", z(2, 3))
    for families, *settings in [
        ("elu", 0.5, 2, 1.5),
        ("celu hardshrink softshrink leaky_relu logit", 0.3),
        ("gelu", "tanh"),
        ("hardtanh threshold clamp clip", -0.25, 0.75),
        ("softplus", 2, 1),
        ("round", 1),
        ("clamp clip", None, 0.5),
        ("clamp clip", 1, -1),
        ("clamp clip", f(5), unit(2, 1)),
    ]:
        case(families, f(2, 5) * 2, *settings)
    case("clamp hardtanh threshold", ints(-5, 5, 9), -2, 3)
    case("clamp", ints(-5, 5, 9), 0.5)
    case("clamp threshold", edges, -1, 1)
    case("nan_to_num", edges, 1.0, 2.0, -3.0)
    case("prelu", f(2, 3, 4), f(3))
    case("rrelu_with_noise_functional", f(2, 3), f(2, 3))
    case("ldexp", f(2, 3), ints(-3, 4, 3))
    case("prelu _prelu_kernel", f(2, 3), f(1))
    case("glu", f(2, 6))
    case("glu", f(4, 3), 0)

    binary = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder
        fmod pow maximum minimum max min fmax fmin atan2 arctan2 copysign hypot logaddexp logaddexp2
        xlogy gcd lcm eq ne not_equal ge greater_equal gt greater le less_equal lt less isclose
        clamp_min clamp_max logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
        __and__ __or__ __xor__ heaviside float_power"""
    pairs = [
        (f(2, 5), f(5)),
        (f(2, 5), 0.75),
        (unit(4), 3),
        (2, unit(4)),
        (f(), f()),
        (f(4), a(1.5, F64)),
        (f(4), ints(1, 4, 4)),
        (f(4).astype(F16), f(4).astype(BF16)),
        (ints(-9, 9, 2, 4), a([-3, 2, 1, 4])),
        (ints(-9, 9, 6, dtype=I32), 2),
        (ints(-9, 9, 6, dtype=I32), a(3)),
        (ints(1, 9, 6), 2.5),
        (ints(1, 9, 6), a(0.5, F64)),
        (ints(0, 5, 6, dtype=U8), ints(1, 3, 6, dtype=I8)),
        (3, ints(1, 4, 4)),
        (mask(6), a([True] * 6)),
        (mask(6), True),
        (mask(6), 2),
    ]
    for pair in pairs:
        case(binary, *pair)
        for mode in ("floor", "trunc", None):
            case("div divide", *pair, rounding_mode=mode)
    with_edges = "add mul div maximum minimum fmax eq lt atan2 copysign logaddexp xlogy logical_or"
    case(with_edges, edges[:, None], edges)
    case("floor_divide remainder", a([1.0, -1, 7, 0]), a([0.1, 0.1, -2, 0]))
    case("add sub rsub", f(3), f(3), 2)
    case("add sub rsub", ints(0, 9, 3), 4, 3)
    case("add mul eq", a([1, 44, 255], U8), 300)
    case("mul", a([1000.0, 30000]), 1e-8)
    case("add mul div", z(3), z(3))
    case("mul add", f(3).astype(F64), 2j)
    case("mul add", ints(0, 9, 3), 2j)
    case("isclose", edges, edges + F32.type(0.01), 0.1, 0.001, True)
    for exponent in (2, 0.5, -0.5, -1, 0):
        case("pow", unit(4), exponent)
    shifts = "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
    case(shifts, ints(-9, 99, 5), 2)
    case(shifts, ints(-9, 99, 5), ints(0, 4, 5))
    case("addcmul addcdiv", f(2, 3), f(3), unit(2, 1), 0.5)
    case("addcmul addcdiv lerp", f(2, 3), f(3), unit(3))
    case("lerp", f(2, 3), f(3), 0.25)
    for one, other in [(f(3), f(2, 3)), (f(3), -INF), (1, ints(0, 9, 3)), (0.5, 2), (f(), mask(3))]:
        case("where", mask(2, 3), one, other)
    for x, value in [(f(2, 3), -INF), (f(2, 3), f()), (ints(0, 9, 2, 3), 7), (mask(2, 3), True)]:
        case("masked_fill", x, mask(3), value)
        case("fill full_like", x, value)
    case("complex polar", unit(2, 3), f(3))
    refused(OverflowError, "masked_fill.Scalar", f(3).astype(F16), mask(3), -1e9)
    half = f(3).astype(F16)
    case("where", mask(3), half, -1e9)
    case("fill full_like", half[:1], -1e9)
    case("scalar_tensor", -1e9, F16)
    refused(OverflowError, "full_like", half, -1e9)
    refused(OverflowError, "threshold", half, 0, -1e9)
    refused(OverflowError, "hardtanh", half, -1e9, 1)
    refused(OverflowError, "add.Tensor", half, half, 1e9)
    refused(OverflowError, "leaky_relu", f(3), 1e300)
    refused(OverflowError, "pow.Tensor_Scalar", a([1], U8), 300)
    refused(OverflowError, "fill_.Scalar", a([1], U8), 256)
    refused(OverflowError, "full", [3], 300, I8)
    refused(OverflowError, "clamp", f(3).astype(F16), None, 1e9)
    refused(OverflowError, "add.Tensor", a([1], I8), a([1], I8), 300)
    refused(ZeroDivisionError, "floor_divide", a([1, 2]), a([1, 0]))
    refused(ZeroDivisionError, "remainder.Scalar", a([1, 2]), 0)
    refused(ValueError, "add_.Tensor", a([1, 2]), 0.5)
    refused(ValueError, "add_.Tensor", f(3), f(2, 3))
    refused(ValueError, "pow.Tensor_Scalar", a([1, 2]), -1)


def _views():
    whole = """alias detach lift_fresh lift_fresh_copy positive resolve_conj resolve_neg ravel t mT
        numpy_T squeeze atleast_1d atleast_2d atleast_3d flatten clone contiguous conj _to_copy to
        sym_numel numel sym_storage_offset sym_is_contiguous unbind diagonal diag diag_embed tril
        triu trace fliplr flipud rot90 diff msort mH adjoint matrix_H linalg_diagonal diagflat
        _shape_as_tensor _is_all_true _is_any_true"""
    for x in (f(2, 3), f(3, 1, 4), f(5), ints(0, 9, 3, 3), mask(3, 4)):
        case(whole, x)
    case("alias squeeze flatten clone t atleast_2d ravel item _local_scalar_dense is_nonzero", f())
    case("item _local_scalar_dense _assert_async", a([3]))
    case("item", a(True))
    x = f(2, 3, 4)
    for families, *settings in [
        ("view _unsafe_view reshape", [-1, 4]),
        ("view to _to_copy", I32),
        ("view_as reshape_as", f(2, 12)),
        ("expand broadcast_to", [5, -1, 3, 4]),
        ("expand", [1, -1, 3, 4]),
        ("expand_as", f(5, 2, 3, 4)),
        ("transpose swapaxes swapdims movedim moveaxis", 0, -1),
        ("movedim moveaxis", [0, 1], [-1, 0]),
        ("permute", [-1, 0, 1]),
        ("flatten", 1),
        ("flatten", 0, -2),
        ("unflatten", -1, [-1, 1, 4]),
        ("unsqueeze squeeze unbind size sym_size tril triu diag_embed", -1),
        ("unsqueeze tril triu diagonal", 1),
        ("slice", -1, 1, 2**63 - 1, 2),
        ("slice", 1, -9, -1),
        ("slice", 1, 2, 1),
        ("select", -2, -1),
        ("narrow", 2, -3, 2),
        ("split unsafe_split chunk unsafe_chunk tensor_split", 3, -1),
        ("split chunk tensor_split", 1),
        ("split split_with_sizes unsafe_split_with_sizes tensor_split", [1, 0, 3], 2),
        ("diagonal diag_embed", -1, 2, 1),
        ("diagonal", 9, 1, 2),
        ("unfold", -1, 2, 2),
        ("flip", [0, -1]),
        ("roll", [5]),
        ("roll", [1, -2], [0, -1]),
        ("rot90", 3, [1, 2]),
        ("repeat tile", [2, 1, 0, 3]),
        ("repeat tile", [2, 1, 3]),
        ("tile", [2]),
        ("repeat_interleave", 3),
        ("repeat_interleave", 2, -2),
        ("repeat_interleave", a([2, 0, 3]), 1),
        ("repeat_interleave", a([2]), 1, 6),
        ("diff", 2, 1, f(2, 1, 4), f(2, 3, 4)),
        ("type_as to", ints(0, 3, 1)),
        ("type_as equal allclose dist", x),
        ("allclose dist", f(3, 4)),
        ("sum_to_size", [3, 1]),
        ("renorm", 2, 1, 2.5),
        ("hsplit vsplit dsplit", 1),
        ("hsplit vsplit dsplit", [1, 3]),
        ("to", F32, False, True),
        ("to", F32),
        ("to", None, F16),
        ("copy", ints(0, 9, 4)),
        ("resize", [5]),
        ("_assert_tensor_metadata", [2, 3, 4], None, F32),
    ]:
        case(families, x, *settings)
    for layout in ("contiguous_format", "channels_last", "preserve_format"):
        case("clone contiguous _to_copy sym_is_contiguous", f(2, 3, 4, 5), memory_format=layout)
    case("sym_stride", f(3, 4), 0)
    case("select", f(3), 1)
    case("unsqueeze squeeze", f(), 0)
    case("squeeze", f(1, 3, 1), [0, 1, -1])
    case("squeeze", f(1, 3, 1), [])
    case("_to_copy", z(3), F32)
    case("view_as_complex", f(3, 4, 2))
    case("as_strided", f(12), [3, 3], [1, 2], 4)
    case("as_strided", f(3, 4), [4, 3], [1, 4])
    case("repeat_interleave", a([1, 0, 3]))
    case("broadcast_tensors", [f(3, 1), f(4)])
    case("meshgrid", [f(3), f(4), f()])
    case("meshgrid", [f(3), f(4), f(5)], "xy")
    joins = "cat concat concatenate stack hstack vstack dstack column_stack"
    case(joins, [f(2, 3), ints(0, 5, 2, 3)])
    case(joins, [f(3)])
    case(joins, [f(2, 3), f(2, 3)], -1)
    case("cat", [f(0), f(2, 3, 4)], -2)
    case("stack", [f(), f()])
    case("pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle", f(2, 18, 3, 6), 3)
    case("_assert_scalar", True, "holds")
    case("_assert_async", a(True), "holds")
    case("sym_constrain_range sym_constrain_range_for_size", 4, 0, 9)
    refused(IndexError, "select.int", x, 1, 3)
    refused(IndexError, "unsqueeze", x, 4)
    refused(IndexError, "narrow", x, 1, 2, 2)
    refused(IndexError, "as_strided", f(6), [3, 3], [3, 1])
    refused(ValueError, "unfold", x, 1, 4, 1)
    refused(ValueError, "split_with_sizes", x, [1, 1], 1)
    refused(Exception, "_assert_async.msg", a(False), "fails")
    refused(Exception, "_assert_scalar", False, "fails")
    refused(Exception, "sym_constrain_range", 4, 5)


def _creation():
    for dtype in (None, I32, BF16, BOOL):
        case("zeros ones empty rand randn", [3, 0, 1], dtype)
        case("zeros ones empty rand randn", [3], dtype)
        case("zeros_like ones_like empty_like rand_like randn_like", f(2, 3), dtype)
        case("new_zeros new_ones new_empty", ints(0, 3, 1), [3, 4], dtype)
        case("eye", 3, dtype)
        case("eye tril_indices triu_indices", 3, 4, dtype=dtype)
        case("empty_strided empty_permuted", [3, 4], [1, 0], dtype)
        case("new_empty_strided", f(1), [3, 4], [1, 3], dtype)
        for value in (True, 3, -2.5):
            case("full", [3], value, dtype)
            case("scalar_tensor", value, dtype)
            case("new_full", f(1), [], value, dtype)
        for bounds in [(5,), (0,), (2.5,), (2, 7), (9, -3, -4), (0, 1, 0.1)]:
            case("arange", *bounds, dtype=dtype)
        case("linspace", -1, 9, 5, dtype)
    case("linspace logspace", 0.5, 2, 1)
    case("logspace", 0, 3, 4, 2.0)
    case("tril_indices triu_indices", 4, 3, -1)
    for settings in [(7,), (8, False), (1, True)]:
        case("hann_window hamming_window blackman_window", *settings)
    for families, *args in [
        ("randint", 5, [3]),
        ("randint", -2, 5, [3]),
        ("randint_like", f(2, 3), 5),
        ("randint_like", f(2, 3), 1, 5),
        ("randperm", 5),
        ("normal normal_functional uniform exponential bernoulli", unit(2, 3)),
        ("normal bernoulli", f(2, 3), unit(2, 3)),
        ("normal", 0.5, unit(2, 3)),
        ("normal", 0.5, 2.0, [3]),
        ("bernoulli", f(2, 3), 0.5),
        ("multinomial", unit(3, 5), 3),
        ("multinomial", unit(5), 9, True),
    ]:
        case(families, *args)
    dropouts = "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout"
    for settings in [(0.5, False), (0.0, True), (1.0, True)]:
        case(dropouts, f(2, 3, 4), *settings)


def _reductions():
    families = """sum nansum mean nanmean prod amax amin max min aminmax argmax argmin all any var
        std logsumexp count_nonzero cumsum cumprod cummax cummin logcumsumexp
        softmax log_softmax _safe_softmax special_softmax special_log_softmax special_logsumexp"""
    gaps = a([[1, NAN, 3, NAN], [-INF] * 4, [0, INF, 2, 2]])
    for x in (f(2, 3, 4), ints(-3, 4, 3, 5, dtype=I32), mask(3, 4), ints(0, 3, 4, dtype=U8), gaps):
        for settings in [(), (-1,), (0, True), ([0, -1],), ([-1], True), (None,), ([],)]:
            case(families, x, *settings)
    for settings in [(), (0,), ([-1],)]:
        case(families, f(), *settings)
        case("var_mean std_mean", f(2, 3, 4), *settings)
    case("var_mean std_mean", f(2, 3, 4), [0, -1], False, True)
    case("sum mean prod", ints(1, 4, 3, 4), dtype=F64)
    case("sum mean nansum", f(3, 4), [1], dtype=F64)
    case("cumsum cumprod softmax log_softmax prod", f(3, 4), 1, dtype=F64)
    case("_softmax _log_softmax", f(2, 3, 4) * 30, 1, False)
    case("var std var_mean std_mean", f(2, 3, 4), False)
    for correction in (0, 1.5, 9):
        case("var std var_mean std_mean", f(2, 3, 4), [1, 2], correction=correction, keepdim=True)
    for order in (2, 1, 0, 3, -1, INF, -INF):
        case("linalg_vector_norm norm linalg_norm", f(2, 3, 4), order, [-1], True)
        case("linalg_vector_norm norm linalg_norm", f(3, 4), order)
    case("linalg_vector_norm norm linalg_norm", f(3, 4), 2, [0], False, F64)
    case("linalg_vector_norm linalg_norm", z(3, 4))
    case("linalg_norm", f(3, 4), "fro")
    refused(IndexError, "sum.dim_IntList", f(3), [1])
    refused(TypeError, "mean", a([1, 2]))

    for x in (distinct(2, 3, 5), distinct(7).astype(I64), f(), a([3, NAN, -INF, 1, 2])):
        for settings in [(), (-1,), (0, True)]:
            case("sort argsort median", x, *settings)
            case("topk kthvalue", x, min(x.size, 2), *settings)
    for descending in (False, True):
        for x in (ints(0, 3, 3, 40), mask(9), a([NAN, 1, NAN, 1])):
            case("sort argsort", x, stable=True, descending=descending)
        case("topk", distinct(3, 70), 3, -1, descending)
    case("topk", f(3), 0)
    case("mode", a([[3.0, 1, 3, 1, 0], [4, 4, 4, 0, 1], [5, 4, 3, 1, 0]]))
    case("mode", a([[3, 1], [3, 0], [0, 0]]), 0, True)
    for method in ("linear", "lower", "higher", "midpoint", "nearest"):
        case("quantile", f(3, 4, 6), a([0.0, 0.3, 1]), 1, True, method)
        case("quantile", f(3, 4), 0.6, interpolation=method)
    case("quantile", a([[1, NAN, 3], [0, 4, 1]]), 0.25, -1)
    case("unique_dim", ints(0, 2, 3, 9), 1, True, True, True)
    refused(IndexError, "topk", f(3), 4)
    edges = a([0.0, 1, 1, 3])
    for values, right in itertools.product((a([[1.0, -1, 3], [0.5, 9, 0]]), 1), (False, True)):
        case("searchsorted", edges, values, right=right)
        case("bucketize", values, edges, True, right)
    case("searchsorted", np.sort(f(3, 5)), f(3, 4), side="right")
    case("searchsorted", a([3.0, 1, 5]), f(4) + 2, sorter=a([1, 0, 2]))
    for x in (ints(0, 3, 2, 5), a([1.0, 1, 0, 1])):
        case("unique_consecutive", x, True, True)
        case("_unique2", x, True, True, True)
    case("unique_consecutive", a([[1, 1, 3], [4, 4, 3], [0, 0, 0]]), True, True, 1)


def _indexing():
    x, rows = f(2, 5, 4), a([4, 0, 0, 3])
    case("embedding", f(5, 3), ints(0, 5, 2, 4))
    case("embedding", f(5, 3), a(1, I32), 1)
    for source in (x, ints(1, 5, 2, 5, 4), mask(2, 5, 4)):
        case("index_select", source, -2, rows)
        case("gather", source, 1, ints(0, 5, 2, 7, 3))
        case("take", source, a([[-1, 3, 7]]))
        case("nonzero argwhere nonzero_numpy where", source)
        case("masked_select", source, mask(5, 1))
        case("masked_scatter", source, mask(5, 4), source.ravel()[::-1].copy())
        repeated, other = ints(0, 5, 2, 4, 3), source[:, ::-1].copy()
        once = np.argsort(f(2, 5, 3), 1)[:, :3].copy()
        case("scatter", source, 1, once, other)
        case("scatter", source, -2, once, 1)
        case("scatter_add", source, 1, repeated, other)
        for reduce in ("add", "multiply"):
            case("scatter", source, 1, repeated, other, reduce)
            case("scatter", source, 1, repeated, 3, reduce)
        for reduce, own in itertools.product(
            ("sum", "prod", "mean", "amax", "amin"), (True, False)
        ):
            case("scatter_reduce", source, 1, repeated, other, reduce, own)
            case("index_reduce", source, 1, rows, other[:, :4], reduce, own)
        case("index_add", source, 1, rows, other[:, :4])
        case("index_copy", source, 1, a([3, 0, 1]), other[:, :3])
        case("index_fill", source, 1, a([-1, 0, 0]), 1)
    case("index_select gather", f(), 0, a(0))
    case("index_add", x, 1, rows, f(2, 4, 4), 0.5)
    case("index_fill", x, 2, a(1), f())
    case("take_along_dim", x, ints(0, 5, 1, 3, 4), 1)
    case("take_along_dim", x, a([3, 1, 1]))
    case("nonzero", f())
    case("nonzero_static", mask(3, 4), size=3)
    case("nonzero_static", mask(3), size=5, fill_value=9)
    for indices, values in [
        ([None, a([-1, 0, 3])], f(3, 4)),
        ([a([[0], [1]])[:1], None, a([3, 1, 0], I32)], f(5)),
        ([None, a(1)], f()),
        ([mask(2, 5)], f()),
        ([mask(2, 5)], f(4)),
        ([None, a([True, False, True, True, False]), a([0, 1, 3])], f(3)),
    ]:
        case("index _unsafe_index", x, indices)
        case("index_put _unsafe_index_put", x, indices, values)
        case("index_put", x, indices, values, True)
    case("index_put", ints(0, 9, 5), [rows], a([1, 5, 3, 4]), True)
    case("_unsafe_masked_index", f(5), a([True, False, True]), [a([1, 7, 0])], 0.5)
    case("select_scatter", x, f(2, 4), 1, -1)
    case("slice_scatter", x, f(2, 3, 4), 1, 0, None, 2)
    case("diagonal_scatter", f(3, 4), f(3), 1)
    case("as_strided_scatter", f(12), f(3), [3], [3], 1)
    for shape, wrap in [((3, 5), False), ((7, 3), False), ((7, 3), True), ((3, 3, 3), False)]:
        case("fill_diagonal", f(*shape), 5, wrap)
    case("one_hot bincount", ints(0, 4, 7))
    case("one_hot", ints(0, 4, 2, 3), 6)
    case("bincount", ints(0, 4, 7), f(7), 6)
    case("histc", a([0.0, 1, 1, 3, 4, 7]), 4, 0, 4)
    case("histc", a([0.0, 1, 1, 3, 8]), 4)
    for pair in [(ints(0, 6, 2, 4), a([1, 3, 5])), (ints(0, 3, 5), 1), (1, a([1.0, 3, 4]))]:
        case("isin", *pair)
        case("isin", *pair, invert=True)
    bags = f(6, 3), ints(0, 6, 7), a([0, 3, 3, 7])
    for mode, last in itertools.product(range(3), (False, True)):
        case("embedding_bag _embedding_bag _embedding_bag_forward_only", *bags, False, mode)
        case("embedding_bag _embedding_bag", *bags, False, mode, False, None, last, 1)
    case("embedding_bag", *bags, per_sample_weights=f(7))
    for mode, padding in itertools.product(range(3), (-1, -6, None)):
        ids = a([0, 5, 2, 5, 0, 1, 5])
        case("embedding_bag", bags[0], ids, a([0, 3, 4]), False, mode, False, None, False, padding)
    settings = False, 0, False, None, False, -7
    refused(IndexError, "embedding_bag.padding_idx", *bags, *settings)
    for bad in (a([5]), a([-1])):
        refused(IndexError, "embedding", f(5, 3), bad)
        refused(IndexError, "index_select", f(5), 0, bad)
        refused(IndexError, "gather", f(5), 0, bad)
        refused(IndexError, "scatter.value", f(5), 0, bad, 1)
        refused(IndexError, "scatter_add", f(5), 0, bad, f(1))
        refused(IndexError, "index_add", f(5), 0, bad, f(1))
        refused(IndexError, "index_copy_", f(5), 0, bad, f(1))
        refused(IndexError, "one_hot", bad, 5)
    for bad in (a([5]), a([-6])):
        refused(IndexError, "index.Tensor", f(3, 5), [None, bad])
        refused(IndexError, "index_put", f(5), [bad], f())
        refused(IndexError, "index_put", f(5), [bad], f(), True)
        refused(IndexError, "take", f(5), bad)
    refused(ValueError, "masked_scatter", f(3), a([True] * 3), f(1))


def _products():
    shapes = [(4,), (3, 4), (2, 3, 4), (5, 1, 3, 4)], [(4,), (4, 5), (2, 4, 5)]
    for left, right in itertools.product(*shapes):
        case("matmul linalg_matmul mm bmm mv dot", f(*left), f(*right))
    case("matmul mm", ints(-3, 4, 3, 4), ints(-3, 4, 4, 5))
    case("mm", f(3, 2), f(2, 5))
    for shape in [(4,), (2, 3, 4), (60, 4)]:
        case("linear", f(*shape), f(5, 4), f(5))
        case("linear inner", f(*shape), f(5, 4))
    for scales in [(), (0.5, 2), (0, 1)]:
        case("addmm", f(2, 5), f(2, 4), f(4, 5), *scales)
        case("addmm", f(5), f(3, 4), f(4, 5), *scales)
        case("addmv", f(3), f(3, 4), f(4), *scales)
        case("addr", f(3, 4), f(3), f(4), *scales)
        case("baddbmm", f(2, 3, 5), f(2, 3, 4), f(2, 4, 5), *scales)
        case("addbmm", f(3, 5), f(2, 3, 4), f(2, 4, 5), *scales)
    case("outer ger kron", f(3), ints(0, 4, 4))
    case("kron linalg_cross linalg_vecdot cosine_similarity pairwise_distance", f(4, 3), f(1, 3))
    case("bilinear", f(2, 3), f(2, 4), f(5, 3, 4), f(5))
    case("_trilinear", f(6, 3), f(5, 3, 4), f(6, 4), [1, 3], [0], [1, 2], [2, 3])
    case("tensordot", f(2, 3, 4), f(4, 3, 5), [1, -1], [1, 0])
    for equation, *operands in [
        ("bhqd, bhkd -> bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,jk", (2, 3, 4), (4, 5)),
        ("...i,...i->i", (2, 3, 4), (3, 4)),
        ("bi,bi->b", (3, 4), (1, 4)),
        ("i,j,jK->Ki", (3,), (4,), (4, 5)),
        ("ii", (3, 3)),
        ("ij->ji", (3, 4)),
        ("ii->i", (3, 3)),
    ]:
        case("einsum", equation, [f(*shape) for shape in operands])
    case("_grouped_mm", f(16, 8), f(3, 8, 8), a([5, 5, 16], I32))
    case("_grouped_mm", f(3, 8, 8), f(3, 8, 8))
    case("_grouped_mm", f(3, 8, 8), f(8, 16), a([8, 8, 16], I32))
    case("_grouped_mm", f(8, 16), f(16, 8), a([8, 16], I32))
    for p in (2.0, 1.0, 0.0, 1.5, INF):
        case("cdist _cdist_forward", f(2, 3, 4), f(5, 4), p, None)
        case("pdist _pdist_forward", f(5, 4), p)
    case("cdist _euclidean_dist", f(30, 4), f(5, 4))
    for reduction in range(3):
        losses = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div"
        case(losses, unit(2, 3), unit(2, 3), reduction=reduction)
        case("kl_div", f(3, 4), f(3, 4), reduction, True)
        case("smooth_l1_loss huber_loss", f(9), f(9), reduction, 0.5)
        case("binary_cross_entropy_with_logits", f(2, 3), unit(2, 3), unit(3), unit(3), reduction)
        for weight in (None, unit(4)):
            classes = "nll_loss nll_loss_nd cross_entropy_loss"
            case(classes, f(5, 4), a([0, 3, -100, 1, 1]), weight, reduction)
            case(classes, f(4), a(1), weight, reduction)
            case("cross_entropy_loss", f(3, 4, 5), ints(0, 4, 3, 5), weight, reduction, 1, 0.1)
            case("cross_entropy_loss", f(3, 4), unit(3, 4), weight, reduction, -100, 0.1)
    refused(TypeError, "mm", f(3, 3), f(3, 3).astype(F64))


def _matrices():
    for shape in [(4, 4), (3, 4, 4)]:
        noise = f(*shape) / 3
        matrix = noise + 2 * np.eye(4, dtype=F32)
        case("inverse linalg_inv linalg_inv_ex linalg_det _linalg_det linalg_slogdet", matrix)
        case("linalg_matrix_norm", matrix)
        case("linalg_matrix_norm", matrix, 1)
        for flag in (False, True):
            case("linalg_cholesky linalg_cholesky_ex", matrix @ matrix.mT, flag)
            case("linalg_solve _linalg_solve_ex", matrix, f(5, 1, 4, 4), flag)
            case("linalg_solve_triangular", matrix, f(4, 5), flag, True, flag)
            case("linalg_solve_triangular", matrix, f(5, 4), flag, False)
        case("linalg_solve", matrix, f(*shape[:-1]))
        for power in (0, 1, 3, -1):
            case("matrix_power linalg_matrix_power", matrix, power)
    case("linalg_multi_dot", [f(3, 4) / 3, f(4, 5) / 3, f(5)])
    case("_linalg_check_errors", a(0, I32), "linalg.inv", True)
    refused(ValueError, "_linalg_check_errors", a(1, I32), "linalg.inv", True)
    case("frobenius_norm", f(2, 3, 4), [1, 2])
    case("vdot", f(4), f(4))
    case("vdot", z(4), z(4))
    case("cross", f(3, 4), f(3, 4))
    case("block_diag", [f(3, 1), f(4), f()])
    case("cartesian_prod", [f(3), f(4)])
    case("embedding_renorm", f(5, 3), a([[0, 3, 3]]), 1.0, 2.0)


def _transforms():
    case("istft", z(3, 5, 9), 8)
    case("istft", z(5, 9), 8, 3, 6, unit(6), True, True, None, 20)
    for x in (f(3, 4, 6), z(3, 4, 5)):
        for settings in [(), (7, 1, "ortho"), (None, 0, "forward")]:
            case("fft_fft fft_ifft fft_rfft fft_irfft", x, *settings)
        for name, settings in itertools.product("2n", [(), ([3, 8],), ([-1, 5], [0, 2], "ortho")]):
            case(f"fft_fft{name} fft_ifft{name} fft_rfft{name} fft_irfft{name}", x, *settings)
        case("fft_fftshift fft_ifftshift", x)
        for scaling, flag in itertools.product(range(3), (False, True)):
            case("_fft_c2c" if x.dtype == C64 else "_fft_r2c", x, [1, 2], scaling, flag)
    case("_fft_c2r", z(3, 4, 5), [1, 2], 2, 9)
    case("stft", f(3, 40), 8, return_complex=True)
    case("stft", f(40), 8, 3, 5, unit(5), True, False, True)


def _windows():
    for rank in (1, 2, 3):
        sizes, kernel = (9, 8, 7)[:rank], (3, 1, 4)[:rank]
        x, ones = f(2, 6, *sizes), [1] * rank
        for stride, padding, dilation, groups in [(1, 0, 1, 1), (2, 1, 2, 3), (3, 2, 1, 6)]:
            weight, settings = f(12, 6 // groups, *kernel), ([stride] * rank, [padding] * rank)
            gaps, extra = [dilation] * rank, [stride - 1] * rank
            case(f"conv{rank}d", x, weight, f(12), *settings, gaps, groups)
            case(f"conv{rank}d", x, weight, None, ones, "same", gaps, groups)
            case("convolution", x, weight, None, *settings, gaps, False, [0] * rank, groups)
            weight = f(6, 3, *kernel)
            case(f"conv_transpose{rank}d", x, weight, f(3 * groups), *settings, extra, groups, gaps)
            general = (x, weight, None, *settings, gaps, True, extra, groups)
            case("convolution", *general)
            case("_convolution", *general, False, False, True, True)
        case(f"conv{rank}d conv_transpose{rank}d", x[0], f(6, 6, *ones))
        pools = f"max_pool{rank}d max_pool{rank}d_with_indices"
        for source in (x, x[0], ints(0, 3, 3, *sizes).astype(F32)):
            case(f"{pools} avg_pool{rank}d", source, [2] * rank)
        for flag in (False, True):
            case(pools, x, [3] * rank, [2] * rank, ones, [2] * rank, flag)
            case(pools, x, [2] * rank, [2] * rank, ones, ones, flag)
            for counts_padding in (False, True):
                case(f"avg_pool{rank}d", x, [3] * rank, [2] * rank, ones, flag, counts_padding)
        case(f"avg_pool{rank}d", x, [3] * rank, divisor_override=5)
        case(f"{pools} avg_pool{rank}d", np.where(x > 2, F32.type(NAN), x), [3] * rank)
        for output in (ones, [4, 3, 9][:rank], list(sizes)):
            adaptive = (
                f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d adaptive_max_pool{rank}d"
            )
            case(adaptive, x, output)
        for amounts in ([1, 2, 3, 0, 2, 2][: 2 * rank], [-1, 2] * rank):
            case(f"reflection_pad{rank}d replication_pad{rank}d constant_pad_nd", x, amounts)
            for mode in ("constant", "reflect", "replicate", "circular"):
                case("pad", x, amounts, mode)
        nearest = f"upsample_nearest{rank}d _upsample_nearest_exact{rank}d"
        smooth = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"][rank - 1]
        smooth += " upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa" * (rank == 2)
        targets = [[[14, 3, 7][:rank]], [ones], [[4, 13, 14][:rank], None]]
        for size, *scales in targets + [[None, [by] * rank] for by in (2.0, 1.7, 0.6, 1.05)]:
            case(nearest, x, size, *scales)
            for corners in (False, True):
                case(smooth, x, size, corners, *scales)
                if rank == 2:
                    case(smooth, ints(0, 256, 1, 3, *sizes, dtype=U8), size, corners, *scales)
        case(nearest, ints(0, 255, 1, 3, *sizes, dtype=U8), [5] * rank)
    case("conv2d", f(3, 8, 70, 70), f(4, 8, 7, 7) / 9)  # Large enough to go in blocks.
    case("conv1d", f(40, 8, 600), f(4, 8, 7))
    case("constant_pad_nd", ints(0, 9, 3, 4), [1, -2, 0, 1], 7)
    case("pad", f(3), [1, 1], "constant", -INF)
    case("fractional_max_pool2d", distinct(3, 1, 9, 8), [3, 2], [4, 5], unit(3, 1, 2))
    case("fractional_max_pool3d", distinct(1, 1, 5, 7, 6), [1, 3, 2], [3, 1, 4], unit(1, 1, 3))
    case("max_unpool2d", f(1, 1, 1, 3), a([[[[5, 0, 7]]]]), [3, 4])
    case("max_unpool3d", f(1, 1, 1, 3), a([[[[5, 0, 7]]]]), [1, 3, 4], [1, 1, 1], [0, 0, 0])
    for settings in [([3, 3], [1, 1], [0, 0], [1, 1]), ([3, 3], [2, 1], [1, 2], [2, 3])]:
        case("im2col", f(2, 3, 7, 6), *settings)
    case("im2col", f(3, 4, 5), [1, 1], [1, 1], [0, 0], [1, 1])
    case("col2im", f(3, 18, 9), [7, 6], [3, 3], [2, 1], [1, 2], [2, 3])
    case("col2im", f(9, 4), [4, 4], [3, 3], [1, 1], [0, 0], [1, 1])
    for settings in itertools.product(range(3), range(3), (False, True)):
        case("grid_sampler grid_sampler_2d", f(3, 4, 5, 6), f(3, 4, 3, 2), *settings)
        case("grid_sampler grid_sampler_3d", f(1, 3, 4, 5, 6), f(1, 3, 3, 4, 3), *settings)
    for corners in (False, True):
        case("affine_grid_generator", f(3, 2, 3), [3, 1, 4, 5], corners)
        case("affine_grid_generator", f(1, 3, 4), [1, 1, 3, 4, 5], corners)
    refused(ValueError, "conv1d", f(1, 3, 4), f(1, 3, 5))
    refused(ValueError, "conv1d", f(1, 3, 9), f(1, 4, 5))
    refused(ValueError, "reflection_pad1d", f(1, 3), [3, 0])


def _layers():
    x = f(2, 6, 3, 4) + 1
    for weight, bias in [(None, None), (f(3, 4), f(3, 4))]:
        case("layer_norm native_layer_norm", x, [3, 4], weight, bias, 1e-3)
        case("rms_norm", x, [3, 4], weight)
    case("layer_norm", x.astype(BF16), [4], f(4), f(4))
    for affine in [(None, None), (f(6), f(6))]:
        case("group_norm", x, 3, *affine)
        case("native_group_norm", x, *affine, 2, 6, 12, 3, 1e-5)
        running = f(6), unit(6)
        updating = "_native_batch_norm_legit _native_batch_norm_legit_functional"
        case("batch_norm instance_norm", x, *affine, *running, False, 0.1, 1e-3, True)
        case("batch_norm instance_norm", x, *affine, None, None, True, 0.1, 1e-3, True)
        case(f"native_batch_norm {updating}", x, *affine, *running, False, 0.1, 1e-3)
        case(updating, x, *affine, *running, True, 0.1, 1e-3)
        case("_native_batch_norm_legit", x, *affine, True, 0.1, 1e-3)
        case("_native_batch_norm_legit_no_training", x, *affine, *running, 0.1, 1e-3)
    case("_weight_norm _weight_norm_interface", f(3, 4, 5), f(3, 1, 1))
    case("_weight_norm _weight_norm_interface", f(3, 4, 5), f(1, 1, 5), 2)
    case("_weight_norm", f(3, 4), f(), -1)
    refused(ValueError, "layer_norm", x, [3])

    attention, (q, k, v) = "scaled_dot_product_attention", (f(2, 6, n, 4) for n in (3, 5, 5))
    for allowed in (None, mask(2, 1, 3, 5), f(3, 5), a([[True] * 5, [False] * 5, [True] * 5])):
        case(attention, q, k, v, allowed)
    case(attention, q, k, v, is_causal=True, scale=0.3)
    case(attention, q, k[:, :3], v[:, :3], enable_gqa=True)
    case(attention, q[0, 0], k[0, 0], f(5, 7))
    case(attention, f(1, 3, 310, 4), f(1, 3, 300, 4), f(1, 3, 300, 4), mask(310, 300))

    for name, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items():
        is_lstm, rows = name == "lstm", 5 * gates
        state = [f(2, 5), f(2, 5)] if is_lstm else f(2, 5)
        case(f"{name}_cell", f(2, 3), state, f(rows, 3), f(rows, 5))
        case(f"{name}_cell", f(2, 3), state, f(rows, 3), f(rows, 5), f(rows), f(rows))
        shapes = [(1, 1, True, 5), (2, 2, False, 5), *[(2, 2, True, 4)] * is_lstm]
        for layers, ways, biased, width in shapes:
            weights = []
            for layer, _ in itertools.product(range(layers), range(ways)):
                weights += [f(rows, width * ways if layer else 3) / 3, f(rows, width) / 3]
                weights += [f(rows), f(rows)] * biased + [f(width, 5) / 3] * (width != 5)
            hidden = f(layers * ways, 3, width)
            state = [hidden, f(layers * ways, 3, 5)] if is_lstm else hidden
            x = f(3, 6, 3) if ways == 2 else f(6, 3, 3)
            case(name, x, state, weights, biased, layers, 0.0, False, ways == 2, ways == 2)


def _mixed_operands():
    """Integers, differing dtypes and broadcasting, where an operator is mostly given none."""
    x, whole = f(2, 3), ints(-4, 5, 2, 3)
    losses = "l1_loss mse_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits"
    for other in (whole, unit(2, 3).astype(F16), unit(2, 3).astype(F64)):
        case(f"pairwise_distance cosine_similarity dist {losses}", x, other)
        case("pairwise_distance cosine_similarity dist l1_loss mse_loss", other, x)
        case("addr", other, f(2), f(3))
    for dtype in (I64, I32, U8):
        left, right, added = (ints(0, 9, 3, 3, dtype=dtype) for _ in range(3))
        case("pairwise_distance", left, right)
        for beta, alpha in [(2.0, 1.5), (0.5, 2)]:
            case("addmm", added, left, right, beta, alpha)
            case("addmv", added[0], left, right[0], beta, alpha)
            case("addbmm baddbmm", added, left[None], right[None], beta, alpha)
        for equation in ("ii", "ij", "ij->i", "ii->i", "...j->j"):
            case("einsum", equation, [left * 20])
    case("masked_scatter", f(3), mask(4, 3), f(12))
    case("masked_scatter", f(4, 1), mask(3), f(12))
    case("tensordot", f(2, 1, 4), f(3, 1, 5), [1, 2], [0, 1])
    case("einsum", "ij,jk->ik", [f(4, 1), f(3, 5)])


def _mixed_precision():
    half, wide = f(2, 4).astype(F16), (f(4), f(4), f(4), unit(4))
    case("diff", half, 1, 1, f(2, 1))
    case("cross_entropy_loss", half, unit(2, 4))
    case("block_diag", [f(3), f().astype(F64)])
    case("stft", f(40), 8, 3, 5, ints(1, 4, 5), True, False, True)
    for right in (f(4, 5).astype(F64), f(4, 5).astype(F16), ints(0, 9, 4, 5)):
        case("linalg_solve_triangular", f(4, 4) + 4 * np.eye(4, dtype=F32), right, False)
    for narrow in (half, half.astype(BF16)):
        case("native_layer_norm", narrow, [4], None, f(4), 1e-3)
        case("native_group_norm", narrow, f(4), f(4), 2, 4, 1, 2, 1e-3)
        case("_native_batch_norm_legit_no_training", narrow, *wide, 0.1, 1e-3)
        norms = "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
        case(norms, narrow, *wide, True, 0.1, 1e-3)
    case("float_power", z(2, 3), 0.75)
    case("logsumexp", z(2, 3) * 4, [1])
    case("rms_norm", z(2, 3), [3], None, 0.5)


def _fractions_for_integers():
    signed, unsigned = a([-2, -1, 0, 1, 2]), a([0, 1, 2, 200], U8)
    for x in (signed, unsigned):
        case("hardtanh", x, -0.25, 1.75)
        case("threshold", x, -100, 7)
        for equation in ("i,j->j", "i,i->", "...,j->j", "i,j", "i,i"):
            case("einsum", equation, [x, x])
    case("threshold", signed, -0.5, 7.9)
    refused(OverflowError, "hardtanh.default", unsigned, -1, 1)
    refused(OverflowError, "threshold.default", unsigned, 300, 1)
    case("arange", 0.5, 4.2, 1.5, dtype=I64)
    case("arange", 3.1, dtype=I64)
    for steps in (1, 12, 50):
        case("linspace", 4.3, -3, steps, dtype=I64)
        case("logspace", 0.5, 2.7, steps, 5.0, dtype=I64)
    for dtype, aligned in itertools.product((I64, U8), (False, True)):
        case("affine_grid_generator", ints(0, 9, 3, 2, 3, dtype=dtype), [3, 1, 4, 5], aligned)


def _integers_among_floats():
    x, small = ints(0, 2, 2, 3), a([3, 0, 1], U8)
    case("rnn_tanh_cell", x, x, ints(-1, 2, 3, 3), ints(-1, 2, 3, 3))
    weights = [ints(-1, 2, 3, 3), ints(-1, 2, 3, 3)]
    case("rnn_tanh.input", x[None], x[None], weights, False, 1, 0.0, False, False, False)
    refused(TypeError, "gru_cell.default", x, x, ints(0, 2, 9, 3), ints(0, 2, 9, 3))
    for shape, size in ((), []), ((1,), []), ((1, 3), [3]), ((1, 3), [1, 3]):
        case("sum_to_size", np.ones(shape, U8), size)
    case("instance_norm", f(2, 3, 4), None, None, small, small + 1, False, 0.1, 1e-3, False)
    case("binary_cross_entropy_with_logits", f(2, 3), unit(2, 3), None, small, 0)
    for dtype in (bool, U8, I64):
        case("istft", z(5, 6), 8, 2, 8, np.full(8, 3).astype(dtype))


def _complex_logarithms():
    case("logaddexp", z(2, 3) * 4, z(3) * 4)
    ends = np.array([-np.inf, np.inf, 1], np.complex64)
    case("logaddexp", ends, ends[:, None])
    for dim in (0, 1):
        case("logcumsumexp", z(3, 9) * 4, dim)


def _long_sums():
    """Across memory, where NumPy adds in turn."""
    x = np.full((4000, 3), 1234.567, F32)
    case("sum mean", x, [0])
    case("linalg_vecdot", x, x, dim=0)


def _regular(draw, *shape):
    """Far from singular, though its rows must be swapped."""
    return draw(*shape) / shape[-1] + 3 * np.eye(*shape[-2:], dtype=F32)[::-1]


def _triangular():
    for draw, batch in (f, ()), (f, (2,)), (z, (3, 1)):
        matrix, right = _regular(draw, *batch, 4, 4), draw(3, 2, 4, 5)
        triangles, pivots = matrix[..., ::-1, :].copy(), ints(1, 5, *batch, 4, dtype=I32)
        factoring = "linalg_lu linalg_lu_factor linalg_lu_factor_ex _lu_with_info"
        case(factoring, matrix)
        case(factoring, _regular(draw, *batch, 3, 5))
        case(factoring, _regular(draw, *batch, 5, 3))
        case("det slogdet logdet _linalg_slogdet matrix_exp linalg_matrix_exp", matrix)
        case("linalg_solve_ex", matrix, right)
        case("lu_solve", right, triangles, pivots)
        for one, other in itertools.product((False, True), repeat=2):
            case("lu_unpack", matrix, pivots, not one, not other)
            case("linalg_lu_solve", triangles, pivots, draw(*batch, 4, 4), one, other)
            case("triangular_solve", right, triangles, one, other, one != other)
        for flag in (False, True):
            case("cholesky linalg_cholesky", matrix @ matrix.conj().mT, flag)
            case("cholesky_solve", right, triangles.real.astype(right.dtype), flag)
            case("cholesky_inverse", triangles.real.astype(right.dtype), flag)
            case("linalg_ldl_factor linalg_ldl_factor_ex", matrix + matrix.conj().mT, flag)
        blocks = np.broadcast_to(a([3, -4, -4, 4], I32), (*batch, 4)).copy()
        case("linalg_ldl_solve", triangles, blocks, draw(*batch, 4, 5))
    case("cholesky linalg_cholesky", a([[4.0, 1, 0], [2, 5, 1], [1, 0, 6]]), True)  # One triangle.
    large = _regular(f, 2, 131, 131)[:, ::-1].copy()
    for upper in (False, True):
        case("linalg_solve_triangular", large, f(131, 3), upper)
    case("linalg_lu linalg_lu_factor_ex", a([[1.0, 2, 3], [2, 4, 6], [0, 0, 1]]))
    case("matrix_exp", a([[[-30.0, 1], [0, -31]], [[0, 9], [-9, 0]], [[0, 0], [0, 0]]]))
    case("logdet", a([[[0.0, 1], [1, 0]], [[1, 1], [1, 1]], [[2, 0], [0, 2]]]))
    case("linalg_tensorinv", _regular(f, 12, 12).reshape(3, 4, 12))
    case("linalg_tensorsolve", _regular(f, 12, 12).reshape(3, 4, 12), f(3, 4))
    case("linalg_tensorsolve", _regular(f, 12, 12).T.reshape(12, 3, 4), f(3, 4), [0])
    case("linalg_vander", f(2, 4))
    case("linalg_vander", ints(-3, 4, 5, dtype=I8), 3)
    singular = np.ones((3, 3), F32)
    for overload in ("linalg_lu_factor", "cholesky", "linalg_inv", "linalg_ldl_factor"):
        refused(np.linalg.LinAlgError, overload, singular)
    for spoiled in (NAN, -1):
        matrices = np.stack([np.diag(a([1.0, value, 4])) for value in (9, spoiled)])
        case("linalg_cholesky_ex", matrices)
        refused(np.linalg.LinAlgError, "linalg_cholesky", matrices)
    refused(np.linalg.LinAlgError, "linalg_inv_ex", singular, True)
    refused(np.linalg.LinAlgError, "cholesky_inverse", singular * 0)
    refused(ValueError, "linalg_lu_solve", singular, a([1, 4, 3], I32), singular)
    refused(ValueError, "matrix_exp", f(3, 4))
    refused(TypeError, "linalg_lu", ints(0, 9, 3, 3))


def _orthogonal():
    for draw, shape in (f, (5, 3)), (f, (3, 5)), (f, (2, 4, 4)), (z, (4, 4)), (z, (3, 6, 3)):
        matrix, (*batch, rows, columns) = _regular(draw, *shape), shape
        of_one = "linalg_svd _linalg_svd linalg_svdvals svd qr linalg_qr geqrf linalg_cond pinverse"
        case(f"{of_one} linalg_pinv linalg_matrix_rank", matrix)
        case("linalg_svd svd qr", matrix, False)
        case("_linalg_svd svd", matrix, True, False)
        case("linalg_qr", matrix, "complete")
        case("linalg_qr", matrix, "r")
        case("linalg_cond", matrix, -2)
        graded = matrix * np.logspace(0, -2, columns, dtype=F32)
        for tolerance in (0.2, np.full(batch, 0.2, F32)):
            case("linalg_pinv linalg_matrix_rank pinverse", graded, tolerance)
            case("linalg_pinv linalg_matrix_rank", graded, atol=tolerance)
            case("linalg_pinv linalg_matrix_rank", graded, rtol=tolerance)
        for driver in (None, "gels", "gelsd"):
            case("linalg_lstsq", matrix, draw(*batch, rows, 3), driver=driver)
            case("linalg_lstsq", matrix, draw(*batch, rows), driver=driver)
        case("linalg_lstsq", graded, draw(*batch, rows, 1), 0.2, driver="gelss")
        tau = draw(*batch, 3) / 3
        case("linalg_householder_product orgqr", matrix / 3, tau)
        for transpose in (False, True):
            case("ormqr", matrix / 3, tau, draw(*batch, rows, 4), True, transpose)
            case("ormqr", matrix / 3, tau, draw(*batch, 4, rows), False, transpose)
        if rows == columns:
            case("linalg_eig linalg_eigvals _linalg_eigvals", matrix)
            for side in "LU":
                case("linalg_eigh _linalg_eigh linalg_eigvalsh", matrix, side)
            case("_linalg_eigh", matrix, "L", False)
            case("linalg_pinv linalg_matrix_rank", matrix, hermitian=True)
            for order in (1, -INF, "fro", "nuc"):
                case("linalg_cond", matrix, order)
    case("linalg_pinv linalg_matrix_rank", np.ones((3, 4), F32))
    case("linalg_lstsq", np.ones((4, 3), F32), f(4, 1), driver="gelsd")
    case("linalg_cond", np.ones((3, 3), F32), 1)
    for overload in ("linalg_svd", "linalg_svdvals", "linalg_eig", "pinverse"):
        refused(np.linalg.LinAlgError, overload, np.full((3, 3), NAN, F32))
    refused(ValueError, "linalg_qr", f(3, 3), "raw")
    refused(ValueError, "linalg_eigh", f(3, 4))
    refused(ValueError, "linalg_lstsq", f(3, 4), f(4, 1))


def _special_functions():
    names = """entr erfcx i0 i0e i1 i1e log_ndtr ndtr ndtri psi digamma airy_ai spherical_bessel_j0
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1""".split()  # noqa: SIM905
    names += [f"bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")]
    unary = " ".join(["i0 digamma frexp", *(f"special_{name}" for name in names)])
    edges = a([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 30, NAN])
    for x in (f(2, 5) * 2, unit(), ints(-4, 5, 7), mask(5), edges):
        case(unary, x)
    scaled = "i0e i1e scaled_modified_bessel_k0 scaled_modified_bessel_k1"
    case(" ".join(f"special_{name}" for name in scaled.split()), a([79.0, 81, 800, -800, 6e4]))
    binary = "igamma igammac special_gammainc special_gammaincc special_xlog1py special_xlogy"
    for pair in [
        (unit(2, 3) * 5, unit(3) * 5),
        (unit(3) + 1, 2.5),
        (3, unit(4)),
        (edges[:-1, None], edges[:-1]),
    ]:
        case(f"{binary} special_zeta", *pair)
    for order in (0, 1, 2, 5):
        case("polygamma special_polygamma", order, unit(2, 3) * 9)
        case("polygamma special_polygamma", order, ints(0, 5, 6))
        case("polygamma", unit(2, 3) / 3 - 3, order)
    case("mvlgamma special_multigammaln", unit(2, 3) * 9 + 4, 4)
    kinds = [
        f"{prefix}chebyshev_polynomial_{kind}" for prefix in ("", "shifted_") for kind in "tuvw"
    ]
    kinds += ["hermite_polynomial_h", "hermite_polynomial_he"]
    kinds += ["laguerre_polynomial_l", "legendre_polynomial_p"]
    degrees = a([-2, -0.5, 0, 1, 2.7, 5, 9])
    for pair in [(f(2, 1), degrees), (a([-1.0, 0, 1]), 3), (0.25, degrees)]:
        case(" ".join(f"special_{kind}" for kind in kinds), *pair)
    for x in (f(2, 3), z(3), a([1, 1j], C64), ints(0, 9, 3)):
        case("isreal conj_physical _conj_physical", x)
    refused(ValueError, "polygamma", -1, f(3))
    refused(ValueError, "mvlgamma", unit(3), 0)


def _signals():
    for x in (f(3, 4, 6), z(3, 4, 5)):
        for settings in [(), (7, 1, "ortho"), (None, 0, "forward")]:
            case("fft_hfft fft_ihfft", x, *settings)
        for name, settings in itertools.product("2n", [(), ([3, 8],), ([-1, 5], [0, 2], "ortho")]):
            case(f"fft_hfft{name} fft_ihfft{name}", x, *settings)
    for length in (7, 8, 1, 0):
        case("fft_fftfreq fft_rfftfreq", length or 2, 0.25)
        for settings in [(), (False,), (True, 0.6), (False, 0.6, 0.3)]:
            case("bartlett_window hamming_window kaiser_window", length, *settings)
    case("bartlett_window kaiser_window fft_fftfreq fft_rfftfreq", 9, dtype=F64)


def _statistics():
    x, places = f(3, 4, 5), [unit(n).cumsum() + np.arange(n, dtype=F32) for n in (3, 4, 5)]
    for values, order in (x, 1), (x, 2), (ints(-9, 9, 3, 4, 5), 2):
        for settings in [
            {},
            {"dim": [2, 0]},
            {"spacing": 0.5, "dim": -1},
            {"spacing": 2, "dim": [1]},
            {"spacing": [1, 2.5, 3]},
            {"spacing": [2.5, 3], "dim": [1, 0]},
            {"spacing": places},
            {"spacing": places[1:], "dim": [1, -1]},
        ]:
            case("gradient", values, **settings, edge_order=order)
    case("gradient", f(3, 4).astype(F16), spacing=[np.array([0, 1, 3, 7])], dim=[1])
    refused(ValueError, "gradient.scalarint", f(1, 3))
    areas = "trapezoid trapz cumulative_trapezoid"
    for y in (f(2, 4, 5), ints(-9, 9, 4, 5)):
        case(areas, y, dx=0.5, dim=-2)
        case(areas, y, places[1], dim=-2)
        case(areas, y, f(4, 5))
    case(areas, f(3, 1))
    refused(ValueError, "trapezoid.x", x, places[0])

    points, weights, edges = f(40, 3), unit(40), a([-1, -0.25, 0, 2])
    for options in [{}, {"weight": weights}, {"weight": weights, "density": True}]:
        case("histogram", points[:, 0].copy(), 6, **options)
        case("histogram", points[:, 0].copy(), 5, range=[-1.0, 0.5], **options)
        case("histogram", points[:, 0].copy(), edges, **options)
        families = "histogramdd _histogramdd_bin_edges _histogramdd_from_bin_cts"
        case(families, points, [3, 1, 4], **options)
        case(families, points, 3, range=[-1.0, 1.0] * 3, **options)
        case("histogramdd _histogramdd_from_bin_tensors", points, [edges] * 3, **options)
    for count in (7, 10, 30):
        case("histogram", np.arange(31, dtype=F32) / 10, count)  # Values lie on edges.
    case("histogram", np.ones((2, 3), F32), 4)
    case("histogram", a([NAN, -INF, 2, -1, 0]), edges)
    refused(ValueError, "histogram.bin_ct", a([NAN, 1]), 3)
    refused(ValueError, "histogram.bin_ct", f(3), 3, [1.0, 0.0])

    for rows in (f(3, 7), f(7), z(3, 7)):
        case("cov corrcoef", rows)
        case("cov", rows, 0, ints(1, 4, 7))
        case("cov", rows, 2, ints(1, 4, 7), unit(7))
    refused(ValueError, "cov", f(3, 2), 1, a([1, -1]))

    gaps = np.where(mask(3, 4, 6), distinct(3, 4, 6), F32.type(NAN))
    gaps[1, 2] = NAN
    for values in (gaps, distinct(2, 5), f(), distinct(7).astype(I32)):
        case("nanmedian", values)
        case("nanmedian", values, -1, True)
        case("nanmedian", values, 0)
    for method in ("linear", "lower", "higher", "midpoint", "nearest"):
        case("nanquantile", gaps, a([0.0, 0.3, 1]), -1, True, method)
        case("nanquantile", gaps, 0.6, interpolation=method)
    refused(ValueError, "nanquantile.scalar", gaps, 1.5)
    refused(ValueError, "nanquantile.scalar", f(0), 0.5)


def _given_by_tensors():
    x = f(2, 7)
    case("atleast_1d atleast_2d atleast_3d", [f(), f(3), x])
    case("tensor_split", x, a([1, 5, 3, 9]), 1)
    case("tensor_split", x, a(3), -1)
    refused(ValueError, "tensor_split.sections", x, 0)
    case("narrow", x, 1, a(-3), 2)
    for start, end in (a(0.5), a(2)), (a(-1), 2), (0.5, a(1.5)):
        case("linspace logspace", start, end, 5)
    case("put", x, a([[0, -1, 5]]), f(3))
    case("put", x, a([3, 1, 3]), f(3), True)
    case("unique_dim", np.eye(9, dtype=F32)[:, :6].reshape(3, 3, 6)[..., ::-1].copy(), 2)
    refused(IndexError, "put", x, a([14]), f(1))


def _quantised():
    case("_int_mm", ints(-128, 128, 2, 1100, dtype=I8), ints(-128, 128, 1100, 7, dtype=I8))
    case("_weight_int8pack_mm", f(2, 32), ints(-128, 128, 8, 32, dtype=I8), f(8))


for _group in (
    _elementwise,
    _views,
    _creation,
    _reductions,
    _indexing,
    _products,
    _matrices,
    _transforms,
    _windows,
    _layers,
    _mixed_operands,
    _mixed_precision,
    _fractions_for_integers,
    _integers_among_floats,
    _complex_logarithms,
    _long_sums,
    _triangular,
    _orthogonal,
    _special_functions,
    _signals,
    _statistics,
    _given_by_tensors,
    _quantised,
):
    _group()
