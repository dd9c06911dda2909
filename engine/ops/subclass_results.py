"""Refusing a task's result that the operators after it would take for a plain array.

A trace records `a * b` as `np.multiply(a, b)`, which is another thing for an `np.matrix`. Any run
may give such a result, whatever the example was.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from anabranch.devices import device_of
from anabranch.devices.subclasses import lost_meaning
from anabranch.engine.errors import InputError
from anabranch.engine.ir import Node, Value, nodes
from anabranch.engine.ir.types import TensorType
from anabranch.engine.ir.verify import where
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.ops.prim import GET_ATTR

# NumPy leaves these to the array's own methods, so both spellings mean the same.
_BY_ITS_METHODS = """all any argmax argmin cumprod cumsum max mean min prod std sum transpose var"""
_KEEPING = {GET_ITEM, *(f"numpy.{name}" for name in _BY_ITS_METHODS.split())}
_TAKING_APART = (nodes.GET_ITEM, nodes.UNPACK, GET_ATTR)


def is_task_result(value: Value) -> bool:
    """Whether it is an array that a task has returned, alone or in a container."""
    node = value.producer
    while node.target in _TAKING_APART and node.operands:
        node = node.operands[0].producer
    return node.task is not None and isinstance(value.type, TensorType)


def check_result(value: Value, result: Any) -> None:
    if type(result) is not np.ndarray and not device_of(result) and (loss := lost_meaning(result)):
        is_masked = isinstance(result, np.ma.MaskedArray)
        for reader in _readers(value):
            # A mask follows a ufunc, though not into the array that one writes.
            is_ufunc = reader.op.elementwise and reader.target.startswith("numpy.")
            if reader.written() or not (reader.target in _KEEPING or (is_masked and is_ufunc)):
                raise InputError(
                    f"{where(reader)} is given the result of a task, and {loss}. "
                    "Do that in the task, or do this step there too"
                )


def _readers(start: Value) -> Iterator[Node]:
    """The operators that this value, or arrays made from it, may reach."""
    pending, seen = [start], {start}
    while pending:
        for user in pending.pop().users:
            if user.task:
                continue
            holder = user.block.owner if user is user.block.output_node else user
            if holder is user and not (user.op.structural or user.target.startswith("prim.")):
                yield user
            following = (
                [*holder.outputs, *(v for b in holder.blocks for v in b.inputs)] if holder else []
            )
            for value in following:
                example = getattr(value.type, "example", None)
                is_number = example is not None and not example.shape
                if value not in seen and value.type.may_hold_arrays() and not is_number:
                    seen.add(value)
                    pending.append(value)
