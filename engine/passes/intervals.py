"""The least and the greatest integer that an operator can give, had nothing wrapped round."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anabranch.devices import CPU, current_stream, device_of


class Bounds(NamedTuple):
    dtype: np.dtype[Any] | None  # None for a Python int, which takes the other operand's.
    low: int
    high: int

    @classmethod
    def of_dtype(cls, dtype: np.dtype[Any]) -> Bounds:
        if dtype.kind == "b":
            return cls(dtype, 0, 1)
        return cls(dtype, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    def fits(self) -> bool:
        assert self.dtype is not None
        limits = Bounds.of_dtype(self.dtype)
        return limits.low <= self.low and self.high <= limits.high


# Gives numbers among which the result's extremes are, or None if it cannot tell.
_Rule: TypeAlias = Callable[..., Sequence[int] | None]


def _corners(function: Callable[..., int]) -> _Rule:
    def rule(*terms: Bounds) -> list[int]:
        ends = ((term.low, term.high) for term in terms)
        return list(itertools.starmap(function, itertools.product(*ends)))

    return rule


def _ends(*terms: Bounds) -> list[int]:
    return [end for term in terms for end in (term.low, term.high)]


def _magnitudes(x: Bounds) -> list[int]:
    return [abs(x.low), abs(x.high), *([0] if x.low < 0 < x.high else [])]


def _quotients(x: Bounds, y: Bounds) -> list[int]:
    divisors = [n for n in (y.low, y.high, -1, 1) if n and y.low <= n <= y.high]
    return [end // n for end in _ends(x) for n in divisors] + [0] * (y.low <= 0 <= y.high)


def _by_small_counts(function: Callable[[int, int], int]) -> _Rule:
    """A power's sign may alternate, and a negative or a huge count has rules of its own."""

    def rule(x: Bounds, count: Bounds) -> list[int] | None:
        if count.low < 0 or count.high > 64:
            return None
        bases = [*_ends(x), *([0] if x.low < 0 < x.high else [])]
        return [function(base, n) for base in bases for n in range(count.low, count.high + 1)]

    return rule


def _bits(x: Bounds, y: Bounds) -> list[int]:
    top = 1 << max((~end if end < 0 else end).bit_length() for end in _ends(x, y))
    return [-top if min(x.low, y.low) < 0 else 0, top - 1]


def _common_bits(x: Bounds, y: Bounds) -> list[int]:
    tops = [term.high for term in (x, y) if term.low >= 0]
    return [0, min(tops)] if tops else _bits(x, y)


def _clipped(x: Bounds, low: Bounds, high: Bounds) -> Sequence[int] | None:
    return _corners(lambda n, least, most: min(max(n, least), most))(x, low, high)


def _inverted(x: Bounds) -> list[int]:
    return [~x.low, ~x.high]  # Negative, so it never fits a mask or an unsigned dtype.


_GROWING: dict[str, _Rule] = {
    "add": _corners(operator.add),
    "sub subtract": _corners(operator.sub),
    "rsub": _corners(lambda a, b: b - a),
    "mul multiply": _corners(operator.mul),
    "pow power": _by_small_counts(operator.pow),
    "left_shift": _by_small_counts(operator.lshift),
}
# These stay within the dtype, or NumPy refuses the number, so an unknown term does no harm.
_WITHIN: dict[str, _Rule] = {
    "append full_like masked_fill ones_like pad tril triu where zeros_like": _ends,
    "bitwise_and": _common_bits,
    "bitwise_or bitwise_xor": _bits,
    "clamp clip": _clipped,
    "floor_divide": _quotients,
    "maximum": _corners(max),
    "minimum": _corners(min),
    "remainder": lambda x, y: [min(y.low + 1, 0), max(y.high - 1, 0)],
    "right_shift": _by_small_counts(operator.rshift),
}
_OTHERS: dict[str, _Rule] = {
    "abs absolute": _magnitudes,
    "diff": lambda x: [x.low - x.high, x.high - x.low],
    "dot matmul": lambda x, y, n: [end * n.high for end in _corners(operator.mul)(x, y) or ()],
    "invert": _inverted,
    "neg negative": _corners(operator.neg),
    "outer": _corners(operator.mul),
    "sign": _corners(lambda n: (n > 0) - (n < 0)),
    "square": lambda x: [n * n for n in _magnitudes(x)],
}
RULES = {
    name: rule for names, rule in (_GROWING | _WITHIN | _OTHERS).items() for name in names.split()
}
GROWING = frozenset(" ".join(_GROWING).split())
_STAYS_WITHIN = frozenset(" ".join(_WITHIN).split())
_UNARY = ("abs", "absolute", "invert", "neg", "negative", "sign", "square")
_IN_THE_FIRSTS_DTYPE = "full_like masked_fill ones_like pad tril triu zeros_like"
_HUGE = 1 << 64
_MOST_TERMS = 1 << 40  # More than memory holds.


def terms_of(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_aten: bool
) -> Sequence[Any] | None:
    """The arguments that its rule takes. None if the call has options that the rule lacks."""
    match name, list(args):
        case "where", [_, chosen, other]:
            return chosen, other
        case "masked_fill", [array, _, fill]:
            return array, fill
        case (("ones_like" | "zeros_like" | "tril" | "triu"), [array, *_]):
            return array, 0, 1
        case (("append" | "full_like"), [array, more, *_]):
            return array, more
        case "pad", [array, _, _, fill] if is_aten:
            return array, fill or 0
        case "pad", [array, *_] if kwargs.keys() <= {"mode", "constant_values", "pad_width"}:
            return array, kwargs.get("constant_values", 0)
        case (("clamp" | "clip"), [array, low, high]) if not kwargs:
            return array, -_HUGE if low is None else low, _HUGE if high is None else high
        case "diff", [array] if kwargs.keys() <= {"axis"}:
            return (array,)
        case (("dot" | "matmul"), [left, right]) if not kwargs:
            shape = getattr(getattr(left, "type", None), "shape", None)
            return left, right, shape[-1] if shape and type(shape[-1]) is int else None
    count = 1 if name in _UNARY else 2
    is_plain = RULES[name] is not _ends and name not in ("clamp", "clip", "diff", "dot", "matmul")
    has_options = kwargs or any(type(scale) is not int or scale != 1 for scale in args[count:])
    return args[:count] if is_plain and len(args) >= count and not has_options else None


def computed(name: str, terms: Sequence[Bounds | None]) -> Bounds | None:
    """None if nothing can be said. A term is None if it is unknown."""
    known = list(filter(None, terms))
    typed = known[:1] if name in _IN_THE_FIRSTS_DTYPE.split() else known
    if name in ("dot", "matmul"):
        typed = list(filter(None, terms[:2]))
    dtype = np.result_type(*(0 if term.dtype is None else term.dtype for term in typed))
    if dtype.kind not in "biu":
        return Bounds(dtype, 0, 0)
    if len(known) == len(terms) and (extremes := RULES[name](*known)):
        return Bounds(dtype, min(extremes), max(extremes))
    is_safe = name in _STAYS_WITHIN or dtype == np.int64
    return Bounds.of_dtype(dtype) if is_safe else None


def count_and_axis(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[int | None]:
    """Of a sum or a product: its most terms if known, and its axis. Empty if it has options."""
    axis = args[1] if len(args) > 1 else kwargs.get("axis")
    is_plain = len(args) in (1, 2) and kwargs.keys() <= {"axis", "keepdims"}
    if not is_plain or not isinstance(axis, int | None):
        return ()
    shape = getattr(getattr(args[0], "type", None), "shape", None)
    sizes: Any = [None] if shape is None else shape if axis is None or not shape else [shape[axis]]
    return math.prod(sizes) if all(type(size) is int for size in sizes) else None, axis


def total(name: str, x: Bounds, count: int | None, dtype: np.dtype[Any]) -> Bounds:
    """For terms that are not negative."""
    if "sum" in name:
        low = x.low if name == "cumsum" else x.low * (count or 0)
        high = x.high * (_MOST_TERMS if count is None else count)
    else:
        low, high = min(x.low, 1), max(x.high, 1) ** (64 if count is None else min(count, 64))
    return Bounds(dtype, low, high) if x.low >= 0 else Bounds.of_dtype(dtype)


def measured_total(name: str, array: Any, axis: int | None, dtype: np.dtype[Any]) -> Bounds:
    with current_stream(device_of(array) or CPU), np.errstate(all="ignore"):
        totals = getattr(array, name)(axis=axis, dtype=np.float64)  # Which does not wrap round.
        low, high = float(totals.min()), float(totals.max())
    return Bounds(dtype, int(low), int(high)) if high < 2**53 else Bounds.of_dtype(dtype)


def any_of(found: Sequence[Bounds]) -> Bounds:
    """The narrowest dtype is the first to wrap round."""
    dtypes = [bounds.dtype for bounds in found if bounds.dtype is not None]
    narrowest = min(dtypes, key=lambda dtype: (dtype.itemsize, dtype.kind))
    return Bounds(narrowest, min(_ends(*found)), max(_ends(*found)))
