"""The parts of a graph and their types, for building and editing graphs by hand."""

from anabranch.engine.ir.graph import Graph
from anabranch.engine.ir.nodes import Block, Node, Use, Value
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import (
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
)

__all__ = [
    "Block",
    "DTypeType",
    "DeviceType",
    "DictType",
    "EnumType",
    "FutureType",
    "Graph",
    "LazyType",
    "ListType",
    "LiteralType",
    "MappingType",
    "Node",
    "ObjectType",
    "OptionalType",
    "ScalarType",
    "SequenceType",
    "SourceLine",
    "Symbol",
    "TensorType",
    "Type",
    "Use",
    "Value",
]
