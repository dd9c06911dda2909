"""Elementary functions that LLVM can vectorise.

The C library's take one element a call, which is several times slower than NumPy. These have no
branch that survives compilation, and are within a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")

inlined: Any = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
_intrinsic: Any = intrinsic


@_intrinsic  # type: ignore[untyped-decorator]
def pointer(context: Any, address: Any, kind: Any) -> Any:
    result = numba.types.CPointer(kind.dtype)
    return result(address, kind), lambda target, builder, _, args: builder.inttoptr(
        args[0], target.get_value_type(result)
    )


@_intrinsic  # type: ignore[untyped-decorator]
def _reinterpret(context: Any, x: Any, kind: Any) -> Any:
    return kind.dtype(x, kind), lambda target, builder, _, args: builder.bitcast(
        args[0], target.get_value_type(kind.dtype)
    )


@_intrinsic  # type: ignore[untyped-decorator]
def accumulate(context: Any, total: Any, x: Any) -> Any:
    """An addition that may be regrouped, so that a sum keeps a vector of partial sums."""
    return x(x, x), lambda target, builder, _, args: builder.fadd(*args, flags=("reassoc",))


@_intrinsic  # type: ignore[untyped-decorator]
def select(context: Any, condition: Any, a: Any, b: Any) -> Any:
    """Numba takes far longer to compile a conditional expression."""
    return a(condition, a, a), lambda target, builder, _, args: builder.select(*args)


def _emit_multiply_add(name: str, builder: Any, args: Any) -> Any:
    kind = args[0].type
    function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind] * 3))
    return builder.call(function, args)


def _ternary(name: str) -> Any:
    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_multiply_add(name, builder, args)

    return _intrinsic(lambda context, a, b, c: (a(a, a, a), emit))


_multiply_add = _ternary("llvm.fmuladd")  # Fused where the processor can.
_exact_multiply_add = _ternary("llvm.fma")


def _polynomial(real: Any, coefficients: list[Any]) -> Any:
    """Horner's rule. The coefficients begin with the lowest power's."""

    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        (x,) = args
        result, *others = (ir.Constant(x.type, float(real(c))) for c in reversed(coefficients))
        for coefficient in others:
            result = _emit_multiply_add("llvm.fmuladd", builder, [result, x, coefficient])
        return result

    return _intrinsic(lambda context, x: (x(x), emit))


def _parts(number: Fraction, count: int) -> list[float]:
    """Doubles that add up to `number`, each taking what the earlier ones left."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(number - sum(map(Fraction, parts))))
    return parts


def ln2_in_parts(real: Any) -> tuple[Any, Any]:
    """The first is so short that its product with any exponent is exact."""
    high = Fraction(round(_LN2 * 512), 512)
    return real(float(high)), real(float(_LN2 - high))


def library(
    real: Any, gelu_polynomial: list[float], largest_square: float
) -> dict[str, Callable[..., Any]]:
    """The functions for `numpy.float32` or `numpy.float64`."""
    limits, is_single = np.finfo(real), real is np.float32
    bits: Any = np.int32 if is_single else np.int64
    mantissa, bias = int(limits.nmant), int(limits.maxexp) - 1
    zero, half, one, two, infinity, nan = map(real, (0, 0.5, 1, 2, math.inf, math.nan))
    # Adding this leaves a rounded number in the last bits of the sum.
    rounder = real(1.5 * 2**mantissa)
    biased_rounder = real(rounder + bias)
    (ln2_high, ln2_low), log2_e = ln2_in_parts(real), real(float(1 / _LN2))
    lowest, highest = real(-(bias + mantissa + 1) * float(_LN2)), real((bias + 2) * float(_LN2))
    saturation = real((mantissa + 5) * float(_LN2))  # tanh is exactly 1 from half of this on.

    def series(term: Callable[[int], float], single: int, double: int) -> Any:
        return _polynomial(real, [term(k) for k in range(single if is_single else double)])

    exp_series = series(lambda k: 1 / math.factorial(k + 2), 6, 12)
    log_series = series(lambda k: 2 / (2 * k + 3), 4, 10)
    sin_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 4, 8)
    cos_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 2), 5, 8)

    def define(function: Any) -> Any:
        functions[function.__name__] = inlined(function)
        return functions[function.__name__]

    functions: dict[str, Any] = {}

    @define
    def maximum(a: Any, b: Any) -> Any:
        return a if (a > b) | (a != a) else b

    @define
    def minimum(a: Any, b: Any) -> Any:
        return a if (a < b) | (a != a) else b

    @define
    def add_exactly(total: Any, lost: Any, x: Any) -> Any:
        """The new total, and all that rounding has lost so far: NaN once the total is infinite."""
        result = total + x
        taken = result - total
        return result, lost + ((total - (result - taken)) + (x - taken))

    @define
    def power_of_two(n: Any) -> Any:
        return _reinterpret(bits(_reinterpret(n + biased_rounder, bits) << mantissa), real)

    @define
    def split_exp(x: Any) -> Any:
        """n and q such that exp(x) = 2**n * (1 + q)."""
        n = _multiply_add(x, log2_e, rounder) - rounder
        r = _multiply_add(n, -ln2_low, _multiply_add(n, -ln2_high, x))
        return n, _multiply_add(exp_series(r) * r, r, r)

    @define
    def exp(x: Any) -> Any:
        # Masked scores are common, and a result that underflows is slow on many processors.
        vanishes = x < lowest
        n, q = split_exp(zero if vanishes else highest if x > highest else x)
        first = _multiply_add(n, half, rounder) - rounder  # In two steps, to reach both extremes.
        result = (q + one) * power_of_two(first) * power_of_two(n - first)
        return zero if vanishes else result

    @define
    def small_expm1(x: Any) -> Any:
        n, q = split_exp(x)
        scale = power_of_two(n)
        return _multiply_add(scale, q, scale - one)

    @define
    def expm1(x: Any) -> Any:
        near, far = small_expm1(x), exp(x) - one
        return x if x == zero else near if abs(x) < saturation else far

    @define
    def tanh(x: Any) -> Any:
        doubled = abs(x) * two
        t = small_expm1(saturation if doubled > saturation else doubled)
        return np.copysign(t / (t + two), x)

    tiny, boost, boost_exponent = real(limits.tiny), real(2.0**mantissa), real(mantissa)
    offset = bits(real(1).view(bits) - real(math.sqrt(0.5)).view(bits))
    fraction, root_half = bits(2**mantissa - 1), real(math.sqrt(0.5)).view(bits)
    rounder_bits = rounder.view(bits)

    @define
    def split_log(x: Any) -> Any:
        """n and f such that x = 2**n * (1 + f), where 1 + f is within a factor of √2 of 1."""
        is_subnormal = x < tiny
        shifted = bits(_reinterpret(x * boost if is_subnormal else x, bits) + offset)
        n = _reinterpret(bits((shifted >> mantissa) + rounder_bits), real) - biased_rounder
        n = n - boost_exponent if is_subnormal else n
        return n, _reinterpret(bits((shifted & fraction) + root_half), real) - one

    @define
    def log_or_limit(x: Any, result: Any) -> Any:
        special = select(x == zero, -infinity, select(x < zero, nan, x))
        return select((x > zero) & (x < infinity), result, special)

    @define
    def log(x: Any) -> Any:
        n, f = split_log(x)
        s = f / (f + two)
        near = _multiply_add(s, _multiply_add(log_series(s * s) * s, s, -f), f)
        return log_or_limit(x, _multiply_add(n, ln2_high, _multiply_add(n, ln2_low, near)))

    # These four are for doubles. They keep a second double of digits, so that a result that is
    # a whole number, such as 10 ** 3 or its logarithm, comes out exactly.
    ln2_first, ln2_rest = _parts(_LN2, 2)
    (binary_first, binary_rest), (decimal_first, decimal_rest) = (
        _parts(1 / base, 2) for base in (_LN2, _LN10)
    )
    long_log_series = series(lambda k: 2 / (2 * k + 3), 4, 12)
    long_exp_series = series(lambda k: 1 / math.factorial(k + 2), 6, 13)

    @define
    def long_log(x: Any) -> Any:
        """The logarithm, and what rounding has left of it."""
        n, f = split_log(x)
        inverse = one / (f + two)
        s = f * inverse
        s_rest = _exact_multiply_add(-s, f, f - two * s) * inverse
        tail = _multiply_add(long_log_series(s * s) * s, s * s, two * s_rest * (one + s * s))
        whole = n * ln2_first
        rest = _multiply_add(n, ln2_rest, _exact_multiply_add(n, ln2_first, -whole))
        total, rest = add_exactly(whole, rest + tail, two * s)
        result = total + rest
        return result, rest - (result - total)

    @define
    def log2(x: Any) -> Any:
        first, rest = long_log(x)
        rest = _multiply_add(first, binary_rest, rest * binary_first)
        return log_or_limit(x, _exact_multiply_add(first, binary_first, rest))

    @define
    def log10(x: Any) -> Any:
        first, rest = long_log(x)
        rest = _multiply_add(first, decimal_rest, rest * decimal_first)
        return log_or_limit(x, _exact_multiply_add(first, decimal_first, rest))

    @define
    def power(x: Any, y: Any) -> Any:
        first, rest = long_log(abs(x))
        t = y * log_or_limit(abs(x), first)
        rest = _multiply_add(y, rest, _exact_multiply_add(y, first, -t))
        is_within = (t > lowest) & (t < highest)
        safe = select(is_within, t, zero)
        n = _multiply_add(safe, log2_e, rounder) - rounder
        r, rest = add_exactly(
            _exact_multiply_add(n, -ln2_first, safe), zero, _multiply_add(n, -ln2_rest, rest)
        )
        head = one + r
        tail = _multiply_add(long_exp_series(r) * r, r, _multiply_add(rest, head, (one - head) + r))
        step = _multiply_add(n, half, rounder) - rounder
        result = (head + tail) * power_of_two(step) * power_of_two(n - step)
        result = select(is_within, result, select(t < zero, zero, t * infinity))
        result = select((y == zero) | ((abs(x) == one) & ((y == y) | (x == one))), one, result)
        is_whole = np.floor(y) == y
        result = select(is_whole & (np.floor(y * half) != y * half), np.copysign(result, x), result)
        return select((x < zero) & (x > -infinity) & (not is_whole), nan, result)

    largest_quotient = real(2.0 ** (mantissa - 2))

    @define
    def divides_exactly(x: Any, y: Any) -> Any:
        """Whether `fmod` is right, or NaN as it should be."""
        return ((abs(x / y) < largest_quotient) & (abs(y) < infinity)) | (x != x)

    @define
    def fmod(x: Any, y: Any) -> Any:
        rest = _exact_multiply_add(-np.floor(abs(x / y)), abs(y), abs(x))
        return np.copysign(select(rest < zero, rest + abs(y), rest), x)  # It was rounded up.

    huge = real(2.0 ** (bias // 2 - 2))
    shrunk, grown = real(2.0 ** -(3 * bias // 4)), real(2.0 ** (3 * bias // 4))
    little = real(2.0 ** (mantissa - bias // 2))

    @define
    def hypot(x: Any, y: Any) -> Any:
        larger = maximum(abs(x), abs(y))
        scale = select(larger > huge, shrunk, select(larger < little, grown, one))
        back = select(larger > huge, grown, select(larger < little, shrunk, one))
        a, b = x * scale, y * scale
        result = np.sqrt(_multiply_add(a, a, b * b)) * back
        return select((abs(x) == infinity) | (abs(y) == infinity), infinity, result)

    arctan_series = series(lambda k: (-1) ** (k + 1) / (2 * k + 3), 8, 20)
    tan_eighth, eighth = real(math.sqrt(2) - 1), real(math.pi / 4)
    eighth_rest = real(float(_HALF_PI / 2 - Fraction(float(eighth))))

    @define
    def arctan2(y: Any, x: Any) -> Any:
        """So many eighths of a turn, and an angle of at most half of one."""
        is_steep = abs(y) > abs(x)
        low, high = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
        is_far = (low > high * tan_eighth) | (low == infinity)
        scale = select(is_far & (high > huge), half, one)
        low, high = low * scale, high * scale
        t = select(is_far, low - high, low) / select(is_far, low + high, high)
        t = select(low == high, zero, t)
        angle = _multiply_add(arctan_series(t * t) * t, t * t, t)
        eighths = select(is_far, one, zero)
        eighths, angle = select(is_steep, two - eighths, eighths), select(is_steep, -angle, angle)
        is_behind = np.copysign(one, x) < zero
        eighths = select(is_behind, two + two - eighths, eighths)
        angle = _multiply_add(eighths, eighth_rest, select(is_behind, -angle, angle))
        return np.copysign(_multiply_add(eighths, eighth, angle), y)

    @define
    def log1p(x: Any) -> Any:
        u = x + one
        result = log(u) * (x / (u - one))  # The quotient makes up for the rounding of u.
        return x if (u == one) | (u == infinity) else result

    pi_high, pi_middle, pi_low = _parts(_HALF_PI, 3)
    quarter_turns = float(1 / _HALF_PI)

    @define
    def sine(x: Any, quarters: Any) -> Any:
        """sin(x + quarters * pi / 2), for angles up to `LARGEST_ANGLE`."""
        wide = np.float64(x)
        rounded = _multiply_add(wide, quarter_turns, 1.5 * 2**52)
        n = rounded - 1.5 * 2**52
        rest = _exact_multiply_add(n, -pi_middle, _exact_multiply_add(n, -pi_high, wide))
        r = real(_exact_multiply_add(n, -pi_low, rest))
        quadrant = bits(_reinterpret(rounded, np.int64) + quarters)
        odd = _multiply_add(cos_series(r * r), r * r, one)
        even = _multiply_add(sin_series(r * r) * r, r * r, r)
        result = odd if quadrant & 1 else even
        return -result if quadrant & 2 else result

    @define
    def sin(x: Any) -> Any:
        result = sine(x, 0)
        return x if x == zero else result

    @define
    def cos(x: Any) -> Any:
        return sine(x, 1)

    fit = _polynomial(real, gelu_polynomial[::-1])
    root_two, top_square, root_of_half = map(real, (2**0.5, largest_square, 0.5**0.5))

    @define
    def erf(x: Any) -> Any:
        if not is_single:
            return real(math.erf(x))
        scaled = x * root_two
        return tanh(scaled * fit(minimum(scaled * scaled, top_square)))

    binary_fit = _polynomial(real, [-2 / math.log(2) * c for c in gelu_polynomial[::-1]])
    binary = np.polynomial.Chebyshev.interpolate(np.exp2, 6, (-0.5, 0.5))
    binary_series = _polynomial(real, list(binary.convert(kind=np.polynomial.Polynomial).coef))
    top_power = real(bias + 1)

    @define
    def gelu(x: Any) -> Any:
        if not is_single:
            return (erf(x * root_of_half) + one) * half * x
        # x / (1 + 2**t). At the upper limit the power is infinite, as the true one is far beyond.
        t = x * binary_fit(x * x)
        t = t if t < top_power else top_power
        t = t if t > -top_power + two else -top_power + two
        n = (t + rounder) - rounder
        return x / _multiply_add(binary_series(t - n), power_of_two(n), one)

    # A maximum over floats does not vectorise unless NaN is ruled out. One over integers does.
    largest_key, sign_shift = bits(np.iinfo(bits).max), limits.bits - 1

    @define
    def order_key(x: Any) -> Any:
        """An integer that handles as `x` does, with NaN last."""
        raw = _reinterpret(x, bits)
        key = bits(raw ^ ((raw >> sign_shift) & largest_key))
        return largest_key if x != x else key

    @define
    def from_key(key: Any) -> Any:
        return _reinterpret(bits(key ^ ((key >> sign_shift) & largest_key)), real)

    return functions


def namespace(**constants: Any) -> dict[str, Any]:
    """What a generated kernel may name. A function's name ends in its type's size."""
    names = {"np": np, "pointer": pointer, "accumulate": accumulate, "select": select}
    names |= {"exact_multiply_add": _exact_multiply_add, "inf": math.inf, "nan": math.nan}
    for real in (np.float32, np.float64):
        size = np.dtype(real).itemsize
        names |= {
            f"{name}{size}": function for name, function in library(real, **constants).items()
        }
    return names
