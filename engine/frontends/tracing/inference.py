"""What an example proves about every run. Anything else is read at run time, or guarded."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.types import (
    ANY,
    NUMBERS,
    DictType,
    Example,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    is_named_tuple,
)
from anabranch.engine.ops.prim import OBJECT_PACK

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.proxies import Traced

_RANK_VARIES = {"numpy.squeeze", "numpy.cov", "numpy.corrcoef", "numpy.cross"}
_DTYPE_VARIES = {"numpy.linalg.eig", "numpy.linalg.eigvals"}


class DependsOn(IntEnum):
    """What a number, or an array's shape, may depend on."""

    INPUTS = 0  # The inputs' sizes and numbers.
    COUNTS = 1  # How many elements passed a test, such as a mask.
    VALUES = 2  # The contents of arrays, or what a task returned.


class Known(NamedTuple):
    """Which traits of a result are those of its example in every run."""

    dtype: bool
    rank: bool
    shape: bool
    depends_on: DependsOn = DependsOn.INPUTS


NOTHING_KNOWN = Known(False, False, False)
ALL_KNOWN = Known(True, True, True)


def fields_of(item: Any) -> dict[str, Any] | None:
    """What an instance of a dataclass holds. None for anything else."""
    if not dataclasses.is_dataclass(type(item)):
        return None
    names = [*(field.name for field in dataclasses.fields(item)), *getattr(item, "__dict__", ())]
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def with_fields(kind: type, fields: Mapping[str, Any]) -> Any:
    pack = REGISTRY[OBJECT_PACK].kernel_for(np)
    return pack(*fields.values(), kind=kind, keys=tuple(fields))


def known_of(op: Op, operands: Sequence[Traced], *, is_sized: bool, is_counted: bool) -> Known:
    """`is_sized` says that an operand serves as a size, an axis or the bound of a slice."""
    dtype = rank = shape = True
    depends_on = DependsOn.COUNTS if is_counted else DependsOn.INPUTS
    for operand in operands:
        type_ = operand._type
        if type(type_) is TensorType:
            dtype = dtype and type_.dtype is not None
            rank = rank and type_.shape is not None
            shape = shape and type_.shape == operand._example.shape
            depends_on = max(depends_on, operand._depends)
        else:
            is_number = type(operand._example) in NUMBERS
            dtype = dtype and (type_ is not ANY or (is_sized and op.seconds_per_element == 0))
            rank = rank and is_number and type_ is not ANY
            shape = shape and rank
            if is_sized:
                depends_on = max(depends_on, min(operand._depends, DependsOn.COUNTS))
    shape = shape and not (is_sized or is_counted)
    rank = rank and (shape or op.name not in _RANK_VARIES)
    return Known(dtype and op.name not in _DTYPE_VARIES, rank, shape, depends_on)


def type_for(example: Any, known: Known) -> Type:
    if isinstance(example, np.ndarray | np.generic):
        shape = example.shape if known.shape else (None,) * example.ndim if known.rank else None
        dtype = example.dtype if known.dtype else None
        return TensorType(dtype, shape, Example(example.shape, example.itemsize))
    if type(example) in NUMBERS:
        return ScalarType(type(example))
    if known is NOTHING_KNOWN and not isinstance(example, tuple):
        return ANY  # The next list or dict may be of another size.
    if type(example) is dict:
        return DictType(tuple((key, type_for(item, known)) for key, item in example.items()))
    if type(example) in (list, tuple) or is_named_tuple(type(example)):
        return SequenceType(type(example), tuple(type_for(item, known) for item in example))
    return ANY
