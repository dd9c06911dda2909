"""Integer arithmetic by NumPy's rules. Numba's own widens its operands, and may assume that
nothing overflows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

_intrinsic: Any = intrinsic


class _Integers:
    """Emits the operations for one type."""

    def __init__(self, builder: Any, kind: Any, is_signed: bool) -> None:
        self._builder, self._kind, self._is_signed = builder, kind, is_signed

    def _compare(self, op: str, a: Any, b: Any) -> Any:
        compare = self._builder.icmp_signed if self._is_signed else self._builder.icmp_unsigned
        return compare(op, a, self._kind(b) if isinstance(b, int) else b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._compare(">", a, b), a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._compare("<", a, b), a, b)

    def absolute(self, a: Any) -> Any:
        return self.maximum(a, self._builder.neg(a))

    def _shift(self, shift: Any, a: Any, count: Any, beyond: Any) -> Any:
        fits = self._builder.icmp_unsigned("<", count, self._kind(self._kind.width))
        return self._builder.select(fits, shift(a, count), beyond)

    def left_shift(self, a: Any, count: Any) -> Any:
        return self._shift(self._builder.shl, a, count, self._kind(0))

    def right_shift(self, a: Any, count: Any) -> Any:
        if not self._is_signed:
            return self._shift(self._builder.lshr, a, count, self._kind(0))
        sign = self._builder.ashr(a, self._kind(self._kind.width - 1))
        return self._shift(self._builder.ashr, a, count, sign)

    def floor_divide(self, a: Any, b: Any) -> Any:
        """The processor traps on a divisor of 0, and of -1 if the quotient overflows."""
        builder, zero, one = self._builder, self._kind(0), self._kind(1)
        is_zero = self._compare("==", b, 0)
        if not self._is_signed:
            return builder.select(is_zero, zero, builder.udiv(a, builder.select(is_zero, one, b)))
        is_special = builder.or_(is_zero, self._compare("==", b, -1))
        divisor = builder.select(is_special, one, b)
        quotient = builder.sdiv(a, divisor)
        rest = builder.sub(a, builder.mul(quotient, divisor))
        is_negative = self._compare("<", builder.xor(rest, divisor), 0)
        is_rounded_up = builder.and_(self._compare("!=", rest, 0), is_negative)
        quotient = builder.sub(quotient, builder.zext(is_rounded_up, self._kind))
        return builder.select(is_special, builder.mul(a, b), quotient)

    def floor_divide_as_doubles(self, a: Any, b: Any) -> Any:
        """Exact for up to 32 bits, and unlike a division of integers it can be vectorised."""
        builder, double = self._builder, ir.DoubleType()
        is_zero = self._compare("==", b, 0)
        convert = builder.sitofp if self._is_signed else builder.uitofp
        divisor = builder.select(is_zero, self._kind(1), b)
        ratio = builder.fdiv(convert(a, double), convert(divisor, double))
        floor = builder.call(builder.module.declare_intrinsic("llvm.floor", [double]), [ratio])
        # The sum has the integer in its last bits.
        bits = builder.bitcast(builder.fadd(floor, double(1.5 * 2**52)), ir.IntType(64))
        return builder.select(is_zero, self._kind(0), builder.trunc(bits, self._kind))

    def _rest(self, a: Any, b: Any, quotient: Any) -> Any:
        rest = self._builder.sub(a, self._builder.mul(quotient, b))
        return self._builder.select(self._compare("==", b, 0), b, rest)

    def remainder(self, a: Any, b: Any) -> Any:
        return self._rest(a, b, self.floor_divide(a, b))

    def remainder_as_doubles(self, a: Any, b: Any) -> Any:
        return self._rest(a, b, self.floor_divide_as_doubles(a, b))


_INSTRUCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and_", "or": "or_"}
_INSTRUCTIONS |= {"xor": "xor", "negative": "neg", "invert": "not_"}
_UNARY = ("absolute", "invert", "negative")


def _function(name: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if name in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[name])(*args)
        return getattr(_Integers(builder, args[0].type, signature.return_type.signed), name)(*args)

    if name in _UNARY:
        return _intrinsic(lambda context, a: (a(a), emit))
    return _intrinsic(lambda context, a, b: (a(a, a), emit))


def integer_functions() -> dict[str, Callable[..., Any]]:
    names = [*_INSTRUCTIONS, *(name for name in vars(_Integers) if not name.startswith("_"))]
    return {f"integer_{name}": _function(name) for name in names}
