"""Where NativeRT's graphs differ from ours: the names of enumerators, and three operators."""

from __future__ import annotations

import re
from typing import Any

from lark import Token

from anabranch.engine.frontends.text.syntax import Fault, brief
from anabranch.engine.ir import Graph, nodes
from anabranch.engine.ir.spelling import dtype_named

# By PyTorch's names in capitals, without underscores: its parser and its printer differ in those.
DTYPES = {
    "BYTE": "uint8",
    "CHAR": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "COMPLEXFLOAT": "complex64",
    "COMPLEXDOUBLE": "complex128",
    "BOOL": "bool",
    **{name.upper(): name for name in ("bfloat16", "uint16", "uint32", "uint64")},
    **{
        f"FLOAT8{name.upper()}": f"float8_{name}"
        for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
    },
}
_MEMORY_FORMATS = ("Contiguous", "Preserve", "ChannelsLast", "ChannelsLast3d")
_VARIADIC = {
    "prim.VarStack": "torch.ops.aten.stack.default",
    "prim.VarConcat": "torch.ops.aten.cat.default",
}
_ITEM_NAME = re.compile(r"l[0-9]+")


def dtype_for(name: str) -> Any:
    """The dtype that PyTorch calls `name`, or None."""
    known = DTYPES.get(name.upper().replace("_", ""))
    return known and dtype_named(known)


def enumerator(family: Token, name: Token) -> Any:
    if family == "ScalarType" and (dtype := dtype_for(name)) is not None:
        return dtype
    is_format = family == "MemoryFormat" and name.removesuffix("Format") in _MEMORY_FORMATS
    if is_format or (family, name) == ("Layout", "Strided"):
        return None  # No result depends on how a dense array is laid out.
    raise Fault(family, f"{brief(family)}::{brief(name)} is not supported")


def translate(
    graph: Graph, target: str, arguments: dict[str, Any], output_count: int
) -> tuple[str, dict[str, Any]]:
    """The target and arguments that mean here what these mean in NativeRT."""
    if target == nodes.LIST_PACK and all(map(_ITEM_NAME.fullmatch, arguments)):
        return target, nodes.by_position(arguments.values())
    if target == nodes.UNPACK and output_count == 1 and list(arguments) == ["input"]:
        # Our only output would be the list itself.
        return nodes.GET_ITEM, {"container": arguments["input"], "key": 0}
    if target in _VARIADIC:
        tensors = [item for name, item in arguments.items() if name != "dim"]
        return _VARIADIC[target], {"tensors": graph.pack(tensors), "dim": arguments.get("dim", 0)}
    return target, arguments
