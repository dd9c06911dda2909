"""Element-wise functions whose CuPy kernels differ from NumPy's at the edges.

Each is still one launch. The simulator computes with NumPy, and so needs none of the C.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.devices.device import is_cuda
from anabranch.engine.ops.cuda_indexing import integer_type

# CuPy floors the rounded quotient, which makes 1 // 0.1 ten, and 1 % inf NaN.
_FLOORED = """
T rest = fmod(x, y), whole = y == 0 ? x / y : (x - rest) / y;
if (y != 0) {
    if (rest == 0) rest = copysign(T(0), y);
    else if ((y < 0) != (rest < 0)) { rest += y; whole -= 1; }
    T below = floor(whole);
    whole = whole == 0 ? copysign(T(0), x / y) : below + (whole - below > T(0.5));
}
"""
_EUCLID = """
typedef unsigned long long U;
U a = x < 0 ? -U(x) : U(x), b = y < 0 ? -U(y) : U(y), common = a;
for (U rest = b, next; rest; common = rest, rest = next) next = common % rest;
"""
# In float16, CuPy makes NaN of a step from infinity.
_HALF_STEP = """
if (isinf(x) && y == y) r = x == y ? x : copysign(T(65504), x);
else r = nextafter(R(x), R(y));
"""
# CUDA's rounds up to infinity from the largest float64, however small the other side is.
_HYPOT = """
s = fmax(fabs(x), fabs(y));
r = fabs(x) < s * 1e-9 || fabs(y) < s * 1e-9 ? s : hypot(x, y);
"""
# For each ufunc, the kinds of dtype to which it applies, and C that sets `r` and `s`. The kind of
# bfloat16 is V, and e and d stand for float16 and float64 alone.
_UFUNCS = {
    "divmod": ("fV", f"{_FLOORED} r = whole; s = rest;"),
    "floor_divide": ("fV", f"{_FLOORED} r = whole;"),
    "remainder": ("fV", f"{_FLOORED} r = rest;"),
    # Of two zeros these give the second, as the fused forms do.
    "maximum": ("f", "r = x > y || x != x ? x : y;"),
    "minimum": ("f", "r = x < y || x != x ? x : y;"),
    "ldexp": ("f", "r = ldexp(x, int(y > 9999 ? 9999 : y < -9999 ? -9999 : y));"),
    "hypot": ("d", _HYPOT),
    "nextafter": ("e", _HALF_STEP),
    "sign": ("V", "r = x > 0 ? 1 : x < 0 ? -1 : x;"),
    "fmod": ("iu", "r = y == 0 || (y < 0 && y == T(-1)) ? T(0) : T(x % y);"),
    "lcm": ("i", f"{_EUCLID} r = common ? a / common * b : 0;"),
    # C leaves a shift by the width or more open, and takes a count modulo 2**32.
    "left_shift": ("iu", "r = (unsigned long long)y < 8 * sizeof(T) ? T(x << y) : T(0);"),
    "right_shift": ("iu", "r = (unsigned long long)y < 8 * sizeof(T) ? T(x >> y) : T(-(x < 0));"),
}
# Later versions of NumPy take a root for the single exponent 0.5, which differs at -inf and -0.
with np.errstate(invalid="ignore"):
    TAKES_ROOTS = bool(np.isnan(np.power(np.full(2, -np.inf), 0.5)[0]))


def dtype_of(operand: Any) -> Any:
    """As NumPy's promotion sees it: a Python number has only a kind."""
    return type(operand) if type(operand) in (int, float, complex) else np.result_type(operand)


def common_dtype(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))


@cache
def _kernel(
    xp: Any,
    name: str,
    body: str,
    dtype: np.dtype[Any],
    given: tuple[Any, ...],
    made: tuple[Any, ...],
) -> Any:
    real = "double" if dtype.itemsize == 8 else "float"
    computed = integer_type(dtype) if dtype.kind in "iu" else real
    inputs, outputs = dict(zip("xyz", given, strict=False)), dict(zip("rs", made, strict=False))
    # Rounding to `R` makes a step in float16 what it is in NumPy.
    types = f"typedef {computed} T; typedef {'float16' if dtype == np.float16 else 'T'} R;"
    return xp.ElementwiseKernel(
        ", ".join(f"{type_} {v}_given" for v, type_ in inputs.items()),
        ", ".join(f"{type_} {v}_out" for v, type_ in outputs.items()),
        f"{types} T r, s;"
        + "".join(f"T {v} = {v}_given;" for v in inputs)
        + body
        + "".join(f"{v}_out = {v};" for v in outputs),
        f"anabranch_{name}",
    )


def _launch(
    xp: Any, name: str, body: str, dtype: Any, operands: Sequence[Any], outs: Sequence[Any]
) -> Any:
    """Run the C `body` on the operands `x`, `y` and `z` as `T`, which is `dtype` or wider."""
    operands = [x if isinstance(x, xp.ndarray) else dtype.type(x) for x in operands]
    made = tuple(dtype if out is None else out.dtype for out in outs)
    if outs := [*outs] * any(out is not None for out in outs):
        shape = next(out.shape for out in outs if out is not None)
        outs = [xp.empty(shape, dtype) if out is None else out for out in outs]
        # Unlike a ufunc, such a kernel would read what it has already written.
        operands = [x.copy() if _overlaps(xp, x, outs) else x for x in operands]
    given = tuple(operand.dtype for operand in operands)
    return _kernel(xp, name, body, dtype, given, made)(*operands, *outs)


def _overlaps(xp: Any, x: Any, outs: Sequence[Any]) -> bool:
    return isinstance(x, xp.ndarray) and any(
        x is not out and xp.may_share_memory(x, out) for out in outs
    )


@cache
def ufunc(name: str, xp: Any) -> Callable[..., Any]:
    """The ufunc `name` of a namespace, with NumPy's values."""
    function: Any = getattr(xp, name)
    if name == "power" and xp is not np:
        function = partial(_power, xp)
    elif name in _UFUNCS and is_cuda(xp):
        function = partial(_call, name, xp)
    elif name == "float_power" and is_cuda(xp):
        function = partial(_float_power, xp)
    elif name.startswith("logical_") and is_cuda(xp):
        function = partial(_logical, function)
    return function  # type: ignore[no-any-return]


def _float_power(xp: Any, x: Any, y: Any, /, *args: Any, **options: Any) -> Any:
    """In complex64, CuPy's makes 0 ** 0 NaN."""
    if common_dtype(x, y).kind == "c":
        return xp.power(x, y, *args, **{"dtype": np.complex128} | options)
    loop = np.float_power.resolve_dtypes((dtype_of(x), dtype_of(y), None))
    function = xp.power if loop[-1].kind == "V" else xp.float_power
    return function(x, y, *args, **options)


def _logical(plain: Any, /, *args: Any, **options: Any) -> Any:
    """CuPy's take no complex numbers."""
    operands = (x != 0 if common_dtype(x).kind == "c" else x for x in args[: plain.nin])
    return plain(*operands, *args[plain.nin :], **options)


def _call(name: str, xp: Any, /, *args: Any, out: Any = None, **options: Any) -> Any:
    plain, (kinds, body) = getattr(np, name), _UFUNCS[name]
    operands = args[: plain.nin]
    given = args[plain.nin :] or (out if isinstance(out, tuple) else (out,))
    outs = [*given, None][: plain.nout]
    loop = plain.resolve_dtypes(
        (*map(dtype_of, operands), *(None if item is None else item.dtype for item in outs)),
        signature=(*[None] * plain.nin, *[options.get("dtype")] * plain.nout),
        casting=options.get("casting", "same_kind"),
    )
    if loop[-1].kind not in kinds and loop[-1].char not in kinds:
        return getattr(xp, name)(*args, out=out, **options)
    return _launch(xp, name, body, loop[-1], operands, outs)


def _power(xp: Any, x: Any, y: Any, /, *args: Any, **options: Any) -> Any:
    dtype = np.dtype(options.get("dtype") or common_dtype(x, y))
    if dtype.kind == "i" and np.dtype(dtype_of(y)).kind == "i" and getattr(x, "size", 1):
        error = ValueError("Integers to negative integer powers are not allowed.")
        fail_if((y < 0).any() if isinstance(y, xp.ndarray) else y < 0, error)
    may_be_half = y.size == 1 if isinstance(y, xp.ndarray) else y == 0.5
    if may_be_half and dtype.char in "fd" and TAKES_ROOTS and is_cuda(xp):
        body, outs = "r = y == T(0.5) ? sqrt(x) : pow(x, y);", args or [options.get("out")]
        return _launch(xp, "power", body, dtype, (x, y), outs)
    return xp.power(x, y, *args, **options)


def clip(xp: Any, a: Any, low: Any, high: Any, out: Any = None) -> Any:
    a = xp.asarray(a)
    if a.dtype.kind in "iu":  # A bound beyond the dtype's range is none.
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None:
        return xp.positive(a, out=out) if high is None else ufunc("minimum", xp)(a, high, out=out)
    if high is None:
        return ufunc("maximum", xp)(a, low, out=out)
    dtype = common_dtype(a, low, high)
    if not is_cuda(xp):
        return xp.clip(a, low, high, out=out)
    dtype = np.dtype(np.float32) if dtype.kind == "V" else dtype  # NumPy has no loop for it.
    if dtype.kind not in "iuf":
        return xp.minimum(xp.maximum(a, low), high, out=out)
    # Like the fused form, it keeps the sign of a zero only between two single numbers.
    are_single = all(getattr(x, "size", 1) == 1 for x in (low, high))
    below, above = ("<", ">") if are_single else ("<=", ">=")
    body = f"r = x {below} y || y != y ? y : x; r = r {above} z || z != z ? z : r;"
    return _launch(xp, "clip", body, dtype, (a, low, high), [out])


def where(xp: Any, condition: Any, *choices: Any) -> Any:
    """NumPy casts a number that does not fit, where CuPy refuses it. CuPy widens bfloat16."""
    condition = xp.asarray(condition)
    if not choices:
        return xp.where(condition)
    dtype = common_dtype(*choices)
    if int in map(type, choices):
        zero = np.zeros((), dtype)
        choices = tuple(np.where(True, x, zero)[()] if type(x) is int else x for x in choices)
    return xp.where(condition, *choices).astype(dtype, copy=False)


def select(xp: Any, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    """CuPy's takes no number as a choice, and no array as the default."""
    dtype = common_dtype(*choicelist, default)
    result = xp.asarray(default if hasattr(default, "dtype") else np.asarray(default)).astype(dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(xp, condition, choice, result)
    return result


def angle(xp: Any, z: Any, deg: bool = False) -> Any:
    if z.dtype.kind == "c" or not is_cuda(xp):
        return xp.angle(z, deg)
    body = f"r = x != x ? x : signbit(x) ? {180 if deg else np.pi} : 0;"
    return _launch(xp, "angle", body, np.angle(z.dtype.type(0)).dtype, [z], [None])


def sinc(xp: Any, x: Any) -> Any:
    if x.dtype.kind == "c" or not is_cuda(xp):
        return xp.sinc(x)
    dtype = common_dtype(x, np.pi)
    body = f"x = R(x * T(R({np.pi}))); r = x == 0 ? T(1) : sin(x) / x;"
    return _launch(xp, "sinc", body, dtype, [x], [None])


def i0(xp: Any, x: Any) -> Any:
    x = x.astype(common_dtype(x, 1.0), copy=False)
    return xp.where(xp.isinf(x), np.nan, xp.i0(x))


def rounded(xp: Any, a: Any, decimals: int = 0, out: Any = None) -> Any:
    """CuPy scales in float64, and NumPy in the array's dtype, so they differ at ties."""
    if a.dtype.kind == "V" and is_cuda(xp):
        if decimals:
            scale = 10.0 ** abs(decimals)
            up, down = (xp.multiply, xp.divide)[:: 1 if decimals > 0 else -1]
            return down(xp.rint(up(a, scale)), scale, out=xp.empty_like(a) if out is None else out)
        return xp.rint(a, out=out)
    if a.dtype.kind not in "iuf" or not is_cuda(xp) or decimals == 0:
        return xp.round(a, decimals, out)
    if a.dtype.kind == "f":
        body = "T(R(rint(T(R(x * y))))) / y" if decimals > 0 else "T(R(rint(T(R(x / y))))) * y"
        return _launch(xp, "round", f"r = {body};", a.dtype, (a, 10.0 ** abs(decimals)), [out])
    if decimals > 0:
        return xp.round(a, decimals, out)
    scale, out = 10.0**-decimals, xp.empty_like(a) if out is None else out
    return _launch(xp, "round", "r = rint(x / y) * y;", np.dtype(float), (a, scale), [out])


def arg_extreme(name: str, xp: Any, a: Any, axis: Any = None, **options: Any) -> Any:
    """`argmax` or `argmin`. Of several NaNs, CuPy's give any, and NumPy's the first."""
    if a.dtype.kind != "f" or not a.size or not is_cuda(xp):
        return getattr(a, name)(axis=axis, **options)
    peak = getattr(a, name.removeprefix("arg"))(axis=axis, keepdims=True)
    hits = xp.empty(a.shape, bool)
    _launch(xp, "is_extreme", "r = x == y || x != x;", a.dtype, (a, peak), [hits])
    return hits.argmax(axis=axis, **options)


def interp(xp: Any, x: Any, points: Any, values: Any, **options: Any) -> Any:
    """CuPy's takes only a contiguous `x`, and no booleans."""
    x, points = (item.astype(np.float64, order="C", copy=False) for item in (x, points))
    return xp.interp(x, points, values.astype(np.result_type(values.dtype, float)), **options)


def polyval(xp: Any, p: Any, x: Any) -> Any:
    """By Horner's rule, as NumPy. CuPy sums powers, which overflow sooner."""
    x = xp.asarray(x)
    result = xp.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def unwrap(xp: Any, p: Any, discont: Any = None, axis: int = -1, period: Any = 2 * np.pi) -> Any:
    """CuPy's rests on its own `remainder`."""
    result = xp.moveaxis(p, axis, -1)
    steps = xp.diff(result)
    dtype = common_dtype(steps, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    low = -half
    short = ufunc("remainder", xp)(steps - low, period) + low
    if half * 2 == period:
        short = where(xp, (short == low) & (steps > 0), half, short)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    result = result.astype(dtype)
    result[..., 1:] = result[..., 1:] + xp.where(is_small, 0, short - steps).cumsum(-1)
    return xp.moveaxis(result, -1, axis)


def convolve(name: str, xp: Any, a: Any, v: Any, mode: str | None = None) -> Any:
    """CuPy takes a Fourier transform, or pads with zeros, and so spreads NaN and infinities."""
    mode = mode or ("full" if name == "convolve" else "valid")
    result = getattr(xp, name)(a, v, mode)
    if result.dtype.kind not in "fc" or not is_cuda(xp):
        return result
    shorter = min(a.size, v.size)
    middle = (shorter - 1 + (name == "correlate" and a.size < v.size)) // 2
    start = {"full": 0, "same": middle, "valid": shorter - 1}[mode]
    v = v if name == "convolve" else v.conj()[::-1]
    a, v = (x.astype(result.dtype, copy=False).reshape(-1) for x in (a, v))
    return _direct_sum_kernel(xp)(a, v, start, result)


@cache
def _direct_sum_kernel(xp: Any) -> Any:
    return xp.ElementwiseKernel(
        "raw T a, raw T v, int64 start",
        "T total",
        """if (!isfinite(total)) {
            long long k = i + start, j = k < v.size() ? 0 : k - v.size() + 1;
            for (total = 0; j <= k && j < a.size(); j++) total += a[j] * v[k - j];
        }""",
        "anabranch_convolve",
    )
