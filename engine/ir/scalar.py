"""A number that converts to a dtype only where it fits, by PyTorch's rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ir.sizes import Expression, Symbol, evaluate, symbols_in

_INT64_MIN, _INT64_MAX, _UINT64_MAX = -(2**63), 2**63 - 1, 2**64 - 1
_NATURAL_DTYPES: dict[type, np.dtype[Any]] = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}


class Scalar:
    """An immutable bool, 64-bit int, float or complex, or a symbolic size.

    A symbolic size counts as an int, unless `kind` makes it a float or a bool. It has a value
    once `bind` has given its symbols theirs.
    """

    __slots__ = ("_kind", "_value")

    _kind: type
    _value: Any

    def __init__(self, value: object = 0, *, kind: type | None = None) -> None:
        if isinstance(value, Scalar):
            value, kind = value._value, kind or (value._kind if value.is_symbolic else None)
        if isinstance(value, Symbol | Expression):
            if kind not in (None, bool, int, float):
                raise TypeError(f"a symbolic scalar is an int, a float or a bool, not {kind!r}")
            self._value, self._kind = value, kind or int
            return
        if kind is not None:
            raise TypeError("only a symbolic scalar takes a kind: convert a number with to()")
        self._value = number = value if type(value) in _NATURAL_DTYPES else _plain_number(value)
        self._kind = type(number)
        if type(number) is int and not _INT64_MIN <= number <= _UINT64_MAX:
            raise OverflowError(f"an int of {number.bit_length()} bits fits no int64 or uint64")

    @property
    def value(self) -> Any:
        """The Python number, or the symbolic size."""
        return self._value

    @property
    def kind(self) -> type:
        """One of `bool`, `int`, `float` and `complex`."""
        return self._kind

    @property
    def dtype(self) -> np.dtype[Any]:
        """The widest dtype of its kind. An int is a uint64 only if it is too large for int64."""
        if type(self._value) is int and self._value > _INT64_MAX:
            return np.dtype(np.uint64)
        return _NATURAL_DTYPES[self._kind]

    @property
    def is_boolean(self) -> bool:
        """Whether it is a bool."""
        return self._kind is bool

    @property
    def is_integral(self) -> bool:
        """Whether it is an int. A bool is not."""
        return self._kind is int

    @property
    def is_floating_point(self) -> bool:
        """Whether it is a float."""
        return self._kind is float

    @property
    def is_complex(self) -> bool:
        """Whether it is a complex number."""
        return self._kind is complex

    @property
    def is_symbolic(self) -> bool:
        """Whether its value waits for `bind`."""
        return type(self._value) is not self._kind

    def bind(self, sizes: Mapping[str, int]) -> Scalar:
        """The number that it stands for, given a value for each of its symbols by name."""
        if not self.is_symbolic:
            return self
        bindings = {s: sizes[s.name] for s in symbols_in(self._value) if s.name in sizes}
        for symbol, size in bindings.items():
            if not symbol.allows(size):
                raise ValueError(f"{size} is outside the bounds of {symbol}")
        number = evaluate(self._value, bindings)
        if number is None:
            raise ValueError(f"{self._value} has no value for the sizes {dict(sizes)}")
        return Scalar(self._kind(number))

    def to(self, dtype: np.dtype[Any] | type | str) -> Any:
        """The value as a NumPy scalar of `dtype`, or `OverflowError` if it does not fit.

        Precision may be lost, but not magnitude or an imaginary part. A float is truncated to an
        integer, and a negative int wraps to an unsigned one whose maximum covers its magnitude.
        """
        number, target = self._number(), _target(dtype)
        if target.kind is bool or self._kind is bool:
            return target.make(bool(number))
        if target.kind is complex:
            if target.holds(number.real) and target.holds(number.imag):
                return target.make(number)
        elif not number.imag:
            real = number.real
            if target.kind is float:
                if target.holds(real):
                    # By way of int64 or uint64, since a double would round a large int twice.
                    exact = self.dtype.type(real) if self._kind is int else real
                    # PyTorch reaches the narrow floats through float32.
                    return target.make(np.float32(exact) if target.dtype.itemsize < 4 else exact)
            elif target.low <= real <= target.high:  # Python compares floats and ints exactly.
                return target.make(int(real))
            elif self._kind is int and target.low == 0 and -target.high <= real < 0:
                return target.make(real + target.high + 1)
        raise OverflowError(f"{number!r} cannot be converted to {target.dtype} without overflow")

    def conj(self) -> Scalar:
        """Its complex conjugate. Any other kind is its own."""
        return Scalar(self._value.conjugate()) if self._kind is complex else self

    def log(self) -> Scalar:
        """The natural logarithm: -inf at zero, and NaN for a negative real."""
        if self._kind is bool:
            raise TypeError("a boolean scalar has no logarithm")
        number = self._number()
        with np.errstate(divide="ignore", invalid="ignore"):
            return Scalar(np.log(number if self._kind is complex else float(number)))

    def __neg__(self) -> Scalar:
        if self._kind is bool:
            raise TypeError("a boolean scalar cannot be negated")
        if self.is_symbolic:
            return Scalar(Expression("mul", (-1, self._value)), kind=self._kind)
        return Scalar(-self._value)

    def __eq__(self, other: object) -> bool:
        """Numbers of different kinds compare by value, but a bool equals only a bool."""
        if not isinstance(other, Scalar):
            try:
                other = Scalar(other)
            except (TypeError, OverflowError):
                return NotImplemented
        return self.is_boolean == other.is_boolean and bool(self._value == other._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __int__(self) -> int:
        return int(self.to(self.dtype if self._kind is int else np.int64))

    def __float__(self) -> float:
        return float(self.to(np.float64))

    def __complex__(self) -> complex:
        return complex(self._number())

    def __repr__(self) -> str:
        if self.is_symbolic:
            return f"Scalar({self._value}, kind={self._kind.__name__})"
        return f"Scalar({self._value!r})"

    def _number(self) -> Any:
        if type(self._value) is not self._kind:
            raise ValueError(f"{self!r} is symbolic: give its symbols values with bind()")
        return self._value


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return _target(value.dtype).kind(value)
    for kind in _NATURAL_DTYPES:  # Subclasses, such as the members of an IntEnum.
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"expected a bool, int, float or complex, got {type(value).__name__}")


class _Target(NamedTuple):
    dtype: np.dtype[Any]
    make: Any
    kind: type
    low: Any = 0
    high: Any = 1
    has_infinity: bool = False

    def holds(self, real: float) -> bool:
        if math.isinf(real):
            return self.has_infinity
        return not (real < self.low or real > self.high)  # NaN passes.


@functools.lru_cache(maxsize=256)
def _target(wanted: Any) -> _Target:
    if isinstance(wanted, str) and wanted.startswith(("bfloat", "float8")):
        import ml_dtypes  # It teaches NumPy these names.
    dtype = np.dtype(wanted)
    if dtype.kind == "b":
        return _Target(dtype, dtype.type, bool)
    if dtype.kind in "iu":
        return _Target(dtype, dtype.type, int, np.iinfo(dtype).min, np.iinfo(dtype).max)
    if issubclass(dtype.type, np.inexact):
        high = float(np.finfo(dtype).max)
        kind = complex if dtype.kind == "c" else float
        return _Target(dtype, dtype.type, kind, -high, high, has_infinity=True)
    if not dtype.name.startswith(("bfloat", "float8")):
        raise TypeError(f"expected a numeric dtype, got {dtype}")
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    has_infinity = math.isinf(float(dtype.type(math.inf)))
    return _Target(dtype, dtype.type, float, float(limits.min), float(limits.max), has_infinity)
