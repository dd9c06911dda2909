"""Conversions that an archive implies but does not contain.

Under autocast, or a default dtype other than float32, an operator's arguments do not settle the
dtype of its result. The archive records that dtype, so the conversions are worked out from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anabranch.engine.frontends.pt2.schema import ATEN
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import TensorType, Type

_Insert = Callable[[str, dict[str, Any], list[Type]], Node]

_FLOAT32 = np.dtype(np.float32)
_AUTOCAST_DTYPES = ("float32", "float16", "bfloat16")


def write_out(
    insert: _Insert, target: str, arguments: dict[str, Any], results: list[Type], autocasts: bool
) -> dict[str, Any]:
    """The arguments, converted so that the operator gives the recorded `results` by itself."""
    dtypes = {t.dtype for t in results if isinstance(t, TensorType) and _is_float(t.dtype)}
    if len(dtypes) != 1 or (_FLOAT32 in dtypes and not autocasts):
        return arguments
    (dtype,) = dtypes
    op = REGISTRY.get(target)
    if op is None or not target.startswith(ATEN) or op.writes or arguments.get("dtype") is not None:
        return arguments
    assert dtype is not None
    if not any(_is_inexact(type_.dtype) for type_ in _tensors(list(arguments.values()))):
        if "dtype" in (op.parameters or ()):
            return arguments | {"dtype": dtype}
        if any(_tensors(arguments.get("self"))):
            return arguments | {"self": _cast(insert, arguments["self"], dtype)}
    # A norm of narrow floats keeps its float32 weights.
    if (
        not autocasts
        or dtype.name not in _AUTOCAST_DTYPES
        or ("norm" in target and dtype != _FLOAT32)
    ):
        return arguments

    def convert(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(convert, item))
        for type_ in _tensors(item):
            # Beside a tensor with axes, one without counts as a number and keeps its precision.
            is_eligible = type_.shape or dtype == _FLOAT32
            if is_eligible and type_.dtype != dtype and str(type_.dtype) in _AUTOCAST_DTYPES:
                return _cast(insert, item, dtype)
        return item

    return {name: convert(item) for name, item in arguments.items()}


def _is_float(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind in "fV"  # NumPy takes bfloat16 for raw bytes.


def _is_inexact(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind not in "biu"


def _tensors(item: Any) -> Iterator[TensorType]:
    if isinstance(item, list):
        for part in item:
            yield from _tensors(part)
    elif isinstance(item, Value) and isinstance(item.type, TensorType):
        yield item.type


def _cast(insert: _Insert, value: Value, dtype: np.dtype[Any]) -> Value:
    (before,) = _tensors(value)
    example = before.example and before.example._replace(itemsize=dtype.itemsize)
    after = TensorType(dtype, before.shape, example)
    return insert(f"{ATEN}_to_copy.default", {"self": value, "dtype": dtype}, [after]).output
