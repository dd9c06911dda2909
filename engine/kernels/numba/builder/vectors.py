"""Vector registers as a Numba type.

LLVM's own vectorising suits long rows. On short ones, most of the time goes to its preparations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_intrinsic: Any = intrinsic


class _VectorType(numba.types.Type):  # type: ignore[misc]
    def __init__(self, lowered: Any) -> None:
        self.lowered = lowered
        super().__init__(f"vector {lowered}")


register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, kind.lowered)
)


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def splat(builder: Any, x: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(x.type, lanes), None), x, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, lanes), None))


def primitive(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for Numba code, whose instructions `emit(builder, *arguments)` writes."""
    packed = numba.types.StarArgTuple.from_types(signature.args)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
        return context.get_dummy_value() if signature.return_type is numba.void else result

    return _intrinsic(lambda context, *args: (signature.return_type(packed), generate))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Into the second cache. The address need not be valid."""
    at = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at, _INT32(0), _INT32(2), _INT32(1))


prefetch = primitive(numba.void(numba.int64), emit_prefetch)


class Vectors:
    """Operations on `lanes` numbers at once. Addresses are integers.

    Loads, stores and the source of `transpose` are in the `Storage` that is given.
    """

    def __init__(self, storage: Any, lanes: int) -> None:
        limits = np.finfo(storage.real)
        number, address = numba.from_dtype(limits.dtype), numba.int64
        reals = ir.VectorType(storage.computed, lanes)
        integers, truths = (ir.VectorType(ir.IntType(bits), lanes) for bits in (limits.bits, 8))
        v, suffix = _VectorType(reals), f"v{lanes}f{limits.bits}"
        order = ir.VectorType(_INT32, lanes)
        distances = [1 << power for power in range(lanes.bit_length() - 1)]

        def load(b: Any, at: Any) -> Any:
            return storage.load(b, at, lanes)

        def choose_by_bytes(b: Any, at: Any, x: Any, y: Any) -> Any:
            choices = b.load(b.inttoptr(at, truths.as_pointer()), align=1)
            return b.select(b.icmp_unsigned("!=", choices, truths(None)), x, y)

        def choose_if_less(b: Any, left: Any, right: Any, x: Any, y: Any) -> Any:
            return b.select(b.fcmp_ordered("<", left, right), x, y)

        def larger(b: Any, x: Any, y: Any) -> Any:
            return choose_if_less(b, x, y, y, x)

        def as_exponent(b: Any, x: Any) -> Any:
            return b.bitcast(b.shl(b.bitcast(x, integers), integers([limits.nmant] * lanes)), reals)

        def transpose(b: Any, source: Any, source_step: Any, to: Any, to_step: Any) -> None:
            """A square, by swapping ever larger blocks across the diagonal."""
            rows = [load(b, b.add(source, b.mul(source_step, _INT64(i)))) for i in range(lanes)]
            for d in distances:
                upper = order([i + (lanes - d) * bool(i & d) for i in range(lanes)])
                lower = order([i + (lanes if i & d else d) for i in range(lanes)])
                for i in (i for i in range(lanes) if not i & d):
                    pair = rows[i], rows[i + d]
                    rows[i], rows[i + d] = (b.shuffle_vector(*pair, o) for o in (upper, lower))
            for i, row in enumerate(rows):
                at = b.add(to, b.mul(to_step, _INT64(i)))
                b.store(row, b.inttoptr(at, reals.as_pointer()), align=1)

        def across(combine: Callable[..., Any]) -> Any:
            def emit(b: Any, x: Any) -> Any:
                for distance in distances:
                    partners = order([i ^ distance for i in range(lanes)])
                    x = combine(b, x, b.shuffle_vector(x, x, partners))
                return b.extract_element(x, _INT32(0))

            return primitive(number(v), emit)

        self.load = primitive(v(address), load)
        self.store = primitive(numba.void(address, v), storage.store)
        self.load_one = primitive(number(address), storage.load)
        self.store_one = primitive(numba.void(address, number), storage.store)
        self.transpose = primitive(numba.void(*[address] * 4), transpose)
        self.splat = primitive(v(number), lambda b, x: splat(b, x, lanes))
        self.add = primitive(v(v, v), ir.IRBuilder.fadd)
        self.multiply = primitive(v(v, v), ir.IRBuilder.fmul)
        self.multiply_add = primitive(
            v(v, v, v), lambda b, *terms: call(b, f"llvm.fmuladd.{suffix}", reals, *terms)
        )
        self.larger = primitive(v(v, v), larger)  # It passes over a NaN in its second argument.
        self.choose_by_bytes = primitive(v(address, v, v), choose_by_bytes)
        self.choose_if_less = primitive(v(v, v, v, v), choose_if_less)
        self.as_exponent = primitive(v(v), as_exponent)  # The last bits become the exponent.
        self.largest, self.total = across(larger), across(ir.IRBuilder.fadd)
