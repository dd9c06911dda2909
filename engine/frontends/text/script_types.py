"""The types that TorchScript's text leaves out, as far as choosing an overload needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.engine.frontends.text.script_calls import built_in
from anabranch.engine.frontends.text.script_syntax import Hidden, TensorLiteral
from anabranch.engine.ir.type_rules import NONE
from anabranch.engine.ir.types import (
    ANY,
    DeviceType,
    ListType,
    MappingType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)
from anabranch.engine.ops.torchscript import FLOAT_FUNCTIONS

BOOL, INT, FLOAT = map(ScalarType, (bool, int, float))


def _by_name(names: dict[Type, str]) -> dict[str, Type]:
    return {name: type_ for type_, listed in names.items() for name in listed.split()}


# Each table is by the name after `aten::` or `prim::`.
_OF_ANYTHING = _by_name(
    {
        BOOL: """Bool __is__ __isnot__ __not__ __contains__ isinstance equal allclose is_nonzero
            is_cuda is_floating_point""",
        INT: "Int IntImplicit len dim numel dtype __range_length __derive_index",
        FLOAT: "Float FloatImplicit",
        ScalarType(str): "str format",
        DeviceType(): "device",
        ANY: "item ScalarImplicit Uninitialized CallFunction CallMethod GetAttr tolist wait",
        ListType(INT): "shape",
        ListType(TensorType()): """chunk unsafe_chunk split unsafe_split split_with_sizes hsplit
            vsplit dsplit tensor_split unbind meshgrid broadcast_tensors nonzero_numpy""",
    }
)
_OF_PYTHON_VALUES = dict.fromkeys(FLOAT_FUNCTIONS, FLOAT) | _by_name(
    {
        BOOL: "eq ne lt le gt ge any all isnan isinf isfinite",
        INT: "ceil floor gcd factorial index count find ord",
    }
)
_KEEP_THEIR_CONTAINER = ("add", "add_", "append", "copy", "list", "slice", "sorted")


def literal_type(item: Any) -> Type:
    if isinstance(item, TensorLiteral | Hidden):
        return TensorType()
    if isinstance(item, dict):
        return MappingType(*map(literal_type, next(iter(item.items()), ("", Hidden()))))
    if isinstance(item, list):
        return ListType(literal_type(item[0]) if item else INT)
    if isinstance(item, tuple):
        return SequenceType(tuple, tuple(map(literal_type, item)))
    return NONE if item is None else ScalarType(type(item))


def output_type(name: str, types: Sequence[Type], position: int) -> Type:
    """Of an operator whose inputs have `types`. As in PyTorch, an unknown one gives tensors."""
    first = types[0] if types else TensorType()
    match name:
        case "size":
            return INT if len(types) == 2 else ListType(INT)
        case "where" if len(types) == 1:
            return ListType(first)
        case "ListConstruct":
            return ListType(first)
        case "TupleConstruct":
            return SequenceType(tuple, tuple(types))
        case "DictConstruct":
            return MappingType(*types[:2])
        case "TupleUnpack" if isinstance(first, SequenceType) and position < len(first.items):
            return first.items[position]
        case "TupleIndex" if isinstance(first, SequenceType) and len(set(first.items)) == 1:
            return first.items[0]
        case "ListUnpack" | "__getitem__" | "pop" if isinstance(first, ListType | MappingType):
            return first.item if isinstance(first, ListType) else first.value
        case "Loop" if position + 2 < len(types):
            return types[position + 2]
    if name in _OF_ANYTHING:
        return _OF_ANYTHING[name]
    if not built_in(name, types, ()):
        return TensorType()
    if name in _OF_PYTHON_VALUES:
        return _OF_PYTHON_VALUES[name]
    if all(type_ in (BOOL, INT, FLOAT) for type_ in types):
        return FLOAT if FLOAT in types else first
    return first if name in _KEEP_THEIR_CONTAINER else ANY
