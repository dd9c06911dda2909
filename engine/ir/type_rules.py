"""How types relate to each other, and to Python's annotations."""

from __future__ import annotations

import enum
import types
import typing
from typing import Any

import numpy as np

from anabranch.devices import Device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.types import (
    ANY,
    NUMBERS,
    SCALAR_KINDS,
    DeviceType,
    DictType,
    DTypeType,
    EnumType,
    FutureType,
    LazyType,
    ListType,
    LiteralType,
    MappingType,
    ObjectType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    type_of,
)
from anabranch.futures import Future, Lazy

NONE = LiteralType(None)

_PLAIN_ANNOTATIONS: dict[Any, Type] = {
    Any: ANY,
    object: ANY,
    None: NONE,
    type(None): NONE,
    np.ndarray: TensorType(),
    np.dtype: DTypeType(),
    Device: DeviceType(),
    **{kind: ScalarType(kind) for kind in SCALAR_KINDS},
}
_GENERIC_ANNOTATIONS = {list: ListType, dict: MappingType, Future: FutureType, Lazy: LazyType}


def as_type(annotation: Any) -> Type:
    """The type that a `Type`, a NumPy dtype or a Python annotation stands for."""
    if isinstance(annotation, Type):
        return annotation
    kind, parameters = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType) and len(parameters) == 2:
        others = [item for item in parameters if item is not type(None)]
        if len(others) == 1:
            return OptionalType(as_type(others[0]))
    elif isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic)):
        return TensorType(np.dtype(kind))
    elif kind is None or isinstance(kind, type):
        return _class_type(kind, parameters)
    raise GraphError(
        f"expected a type, such as TensorType(...), int or list[str], got {annotation!r}"
    )


def _class_type(kind: Any, parameters: tuple[Any, ...]) -> Type:
    if kind in _PLAIN_ANNOTATIONS:
        return _PLAIN_ANNOTATIONS[kind]
    if kind in _GENERIC_ANNOTATIONS:
        return _GENERIC_ANNOTATIONS[kind](*map(as_type, parameters))  # type: ignore[no-any-return]
    if kind is types.UnionType:
        raise GraphError("the only union that is a type is one of a type and None")
    if kind is tuple and parameters and ... not in parameters:
        return SequenceType(tuple, tuple(map(as_type, parameters)))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind)
        return SequenceType(kind, tuple(as_type(hints.get(name, Any)) for name in kind._fields))
    return EnumType(kind) if issubclass(kind, enum.Enum) else ObjectType(kind)


def common_type(one: Type, other: Type) -> Type:
    """A type for a value that may have either."""
    if type(one) is type(other) and type(one) is not LiteralType and one == other:
        return one
    if isinstance(one, TensorType) and isinstance(other, TensorType):
        same_dtype = one.dtype is not None and other.dtype is not None and one.dtype == other.dtype
        return TensorType(one.dtype if same_dtype else None)
    return ANY


def conflicts(expected: Type, found: Type) -> bool:
    """Whether a value of the type `found` surely cannot stand where `expected` is declared.

    What is unknown conflicts with nothing, and neither does a number with a 0-d array.
    """
    if expected is found or type(expected) is Type or type(found) is Type:
        return False
    if isinstance(found, OptionalType):
        return conflicts(expected, NONE) and conflicts(expected, found.item)
    if isinstance(expected, OptionalType):
        return conflicts(NONE, found) and conflicts(expected.item, found)
    match expected, found:
        case LiteralType(one), LiteralType(other) if one is None or other is None:
            return one is not other
        case LiteralType(value), _ if value is not None:
            return conflicts(type_of(value), found)
        case _, LiteralType(value) if value is not None:
            return conflicts(expected, type_of(value))
        case TensorType(), TensorType():
            return _tensors_conflict(expected, found)
        case (TensorType(shape=shape), ScalarType(kind)) | (
            ScalarType(kind),
            TensorType(shape=shape),
        ):
            return kind is str or bool(shape)
        case ScalarType(one), ScalarType(other):
            if one is str or other is str:
                return one is not other
            return NUMBERS.index(other) > NUMBERS.index(one)
        case SequenceType(_, ones), SequenceType(_, others):
            return len(ones) != len(others) or any(map(conflicts, ones, others))
        case DictType(ones), DictType(others):
            theirs = dict(others)
            return dict(ones).keys() != theirs.keys() or any(
                conflicts(item, theirs[key]) for key, item in ones
            )
        case ListType(item), SequenceType(_, items):
            return any(conflicts(item, part) for part in items)
        case MappingType(keys, values), DictType(pairs):
            return any(conflicts(keys, type_of(k)) or conflicts(values, item) for k, item in pairs)
        case MappingType(), MappingType():
            return conflicts(expected.key, found.key) or conflicts(expected.value, found.value)
        case (SequenceType(), ListType()) | (DictType(), MappingType()):
            return False
        case (
            (ListType(one), ListType(other))
            | (FutureType(one), FutureType(other) | LazyType(other))
            | (LazyType(one), LazyType(other))
        ):
            return conflicts(one, other)
        case EnumType(one), EnumType(other):
            return one is not other
        case (ObjectType(), _) | (_, ObjectType()):
            return False  # A subclass may be anything else too.
    return type(expected) is not type(found)


def _tensors_conflict(one: TensorType, other: TensorType) -> bool:
    if one.dtype is not None and other.dtype is not None and one.dtype != other.dtype:
        return True
    if one.shape is None or other.shape is None or one.shape == other.shape:
        return False
    return len(one.shape) != len(other.shape) or any(
        type(a) is int and type(b) is int and a != b
        for a, b in zip(one.shape, other.shape, strict=True)
    )
