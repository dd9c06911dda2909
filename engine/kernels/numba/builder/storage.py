"""Numbers that are stored in fewer bits than the float32 in which kernels compute."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from .target import converts_float16
from .vectors import primitive

_HALVES = ("bfloat16", "float16")
_SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
_INT16, _INT32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _like(x: Any, element: Any) -> Any:
    """The type with as many of these elements as `x` has."""
    return ir.VectorType(element, x.type.count) if isinstance(x.type, ir.VectorType) else element


def _filled(x: Any, number: float) -> Any:
    is_vector = isinstance(x.type, ir.VectorType)
    return ir.Constant(x.type, [number] * x.type.count if is_vector else number)


class Storage:
    """Writes the instructions that convert single numbers or vectors. Halves are held as bits."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, _SIZES[name]
        self.is_narrow = self.size < 4
        self.real: Any = np.float64 if self.size == 8 else np.float32
        self.computed = ir.DoubleType() if self.size == 8 else _FLOAT
        self.element = ir.IntType(8 * self.size) if self.is_narrow else self.computed

    def load(self, b: Any, address: Any, lanes: int = 0) -> Any:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return self.widen(b, b.load(b.inttoptr(address, kind.as_pointer()), align=1))

    def store(self, b: Any, address: Any, x: Any) -> None:
        x = self.narrow(b, x)
        b.store(x, b.inttoptr(address, x.type.as_pointer()), align=1)

    def widen(self, b: Any, x: Any) -> Any:
        floats = _like(x, _FLOAT)
        if self.name == "int8":
            return b.sitofp(x, floats)
        if self.name == "bfloat16":
            bits = b.zext(x, _like(x, _INT32))
            return b.bitcast(b.shl(bits, _filled(bits, 16)), floats)
        if self.name == "float16" and converts_float16():
            return b.fpext(b.bitcast(x, _like(x, ir.HalfType())), floats)
        return _from_float16(b, x) if self.is_narrow else x

    def narrow(self, b: Any, x: Any) -> Any:
        """To the nearest half, and in a tie to the even one."""
        if self.name == "float16" and converts_float16():
            return b.bitcast(b.fptrunc(x, _like(x, ir.HalfType())), _like(x, _INT16))
        if not self.is_narrow:
            return x
        bits = _to_bfloat16(b, x) if self.name == "bfloat16" else _to_float16(b, x)
        return b.trunc(bits, _like(x, _INT16))


def _without_last(b: Any, bits: Any, count: int) -> Any:
    """Rounded."""
    is_odd = b.and_(b.lshr(bits, _filled(bits, count)), _filled(bits, 1))
    raised = b.add(b.add(bits, _filled(bits, (1 << count - 1) - 1)), is_odd)
    return b.lshr(raised, _filled(bits, count))


def _to_bfloat16(b: Any, x: Any) -> Any:
    bits = b.bitcast(x, _like(x, _INT32))
    return b.select(
        b.fcmp_unordered("uno", x, x), _filled(bits, 0x7FC0), _without_last(b, bits, 16)
    )


def _from_float16(b: Any, x: Any) -> Any:
    bits = b.sext(x, _like(x, _INT32))
    moved = b.and_(b.shl(bits, _filled(bits, 13)), _filled(bits, 0x8FFFFFFF))
    tiny = b.bitcast(moved, _like(x, _FLOAT))
    top = _filled(bits, 0x7C00)
    special = b.bitcast(b.or_(moved, _filled(bits, 0x7F800000)), tiny.type)
    is_special = b.icmp_unsigned("==", b.and_(bits, top), top)
    return b.select(is_special, special, b.fmul(tiny, _filled(tiny, 2.0**112)))


def _to_float16(b: Any, x: Any) -> Any:
    bits = b.bitcast(x, _like(x, _INT32))
    size = b.and_(bits, _filled(bits, 0x7FFFFFFF))
    result = _without_last(b, b.sub(size, _filled(bits, 112 << 23)), 13)
    # Beside one half, the last bit of a float32 is worth as much as that of a subnormal float16.
    aligned = b.bitcast(b.fadd(b.bitcast(size, x.type), _filled(x, 0.5)), bits.type)
    for comparison, limit, instead in (
        ("<", 113 << 23, b.sub(aligned, _filled(bits, 126 << 23))),
        (">=", 143 << 23, _filled(bits, 0x7C00)),
        (">", 255 << 23, _filled(bits, 0x7E00)),
    ):
        result = b.select(b.icmp_unsigned(comparison, size, _filled(bits, limit)), instead, result)
    return b.or_(result, b.and_(b.lshr(bits, _filled(bits, 16)), _filled(bits, 0x8000)))


def conversions() -> dict[str, Any]:
    """What a generated kernel may name."""
    names = {}
    for storage in map(Storage, _HALVES):
        names[f"from_{storage.name}"] = primitive(numba.float32(numba.uint16), storage.widen)
        names[f"to_{storage.name}"] = primitive(numba.uint16(numba.float32), storage.narrow)
    return names
