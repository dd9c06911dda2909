"""Loads and stores that tell LLVM which of them cannot touch the same memory.

It would otherwise compare the pointers before each loop, and with many of them, or with a result
in the place of an operand, choose the loop that takes one element at a time.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .abi import AREAS

_intrinsic: Any = intrinsic


def _marked(builder: Any, access: Any, area: int | None) -> Any:
    """As apart from every area that is written, but its own."""
    add = builder.module.add_metadata
    domain = add(["areas"])
    scopes = [add([f"area {number}", domain]) for number in range(AREAS)]
    if area is not None:
        access.set_metadata("alias.scope", add([scopes.pop(area)]))
    access.set_metadata("noalias", add(scopes))
    return access


def _reader(area: int | None) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _marked(builder, builder.load(builder.gep(args[0], [args[1]]), align=1), area)

    return _intrinsic(lambda context, row, index: (row.dtype(row, numba.int64), emit))


def _writer(area: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _marked(builder, builder.store(args[2], builder.gep(args[0], [args[1]]), align=1), area)
        return context.get_dummy_value()

    return _intrinsic(
        lambda context, row, index, x: (numba.void(row, numba.int64, row.dtype), emit)
    )


@_intrinsic  # type: ignore[untyped-decorator]
def write_if(context: Any, condition: Any, row: Any, index: Any, x: Any) -> Any:
    """Without a branch, which a random mask would mislead: unwanted elements go to the stack."""

    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        unwanted = cgutils.alloca_once(builder, args[3].type)
        # LLVM would make a branch again if it could see that nothing reads the place.
        builder.asm(ir.FunctionType(ir.VoidType(), [unwanted.type]), "", "r", [unwanted], True)
        place = builder.select(args[0], builder.gep(args[1], [args[2]]), unwanted)
        builder.store(args[3], place, align=1)
        return target.get_dummy_value()

    return numba.void(numba.boolean, row, numba.int64, row.dtype), emit


@_intrinsic  # type: ignore[untyped-decorator]
def row_at(context: Any, table: Any, start: Any, strides: Any, indices: Any, kind: Any) -> Any:
    """A pointer to a row. `start` and `strides` are the places in the table that have those."""
    result = numba.types.CPointer(kind.dtype)

    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        def entry(place: Any) -> Any:
            return _marked(builder, builder.load(builder.gep(args[0], [place])), None)

        address = entry(args[1])
        for axis, index in enumerate(cgutils.unpack_tuple(builder, args[3])):
            stride = entry(builder.add(args[2], ir.IntType(64)(axis)))
            address = builder.add(address, builder.mul(index, stride))
        return builder.inttoptr(address, target.get_value_type(result))

    return result(table, numba.int64, numba.int64, indices, kind), emit


def accesses() -> dict[str, Any]:
    names = {"row_at": row_at, "read": _reader(None), "write_if": write_if}
    for area in range(AREAS):
        names |= {f"read{area}": _reader(area), f"write{area}": _writer(area)}
    return names
