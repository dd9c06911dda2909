"""For code that looks for patterns in a graph: ATen's targets, and tensors of a known type."""

from __future__ import annotations

from typing import Any

from anabranch.engine.ir.nodes import Value
from anabranch.engine.ir.types import TensorType


def aten(overload: str) -> str:
    return f"torch.ops.aten.{overload}" if "." in overload else f"torch.ops.aten.{overload}.default"


def atens(overloads: str) -> frozenset[str]:
    return frozenset(map(aten, overloads.split()))


TRANSPOSES = atens("t numpy_T mT permute transpose.int")


def tensor_of(item: object) -> Any:
    """The type of a value whose dtype, rank and example sizes are known, or else None."""
    type_ = item.type if isinstance(item, Value) else None
    if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
        return None
    return type_ if type_.example and len(type_.example.shape) == len(type_.shape) else None
