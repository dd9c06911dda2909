"""Tests that Python answers without asking a stand-in: `is`, `type(x)` and some of `isinstance`."""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from anabranch.engine.frontends.tracing.bytecode import UNKNOWN, instructions, operand
from anabranch.engine.frontends.tracing.inference import Basis
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.frontends.tracing.tracers import Traced, TracedArray, TracedObject
from anabranch.engine.ir.types import ANY, ScalarType
from anabranch.engine.ops.prim import IS

TYPE_DIFFERS = (
    "this reads the type or the text of a traced value, which is not that of the real one. For an "
    f"array or a number, use isinstance(...). Or: {USE_A_TASK}"
)


def check_test(frame: FrameType, index: int, results: Mapping[int, Any]) -> bool:
    """Guard or refuse the test that `frame` is about to make. True if it reads a wrong type."""
    name = instructions(frame.f_code)[index].opname
    last, before = operand(frame, index - 1, results)
    if name.endswith("_NONE"):
        _check_is(last, None)
        return False
    previous, before = operand(frame, before, results)
    if name == "IS_OP":
        _check_is(previous, last)
        _check_is(last, previous)
    elif previous is type and _is_traced(last):
        return not _compares_alike(frame, index, type(last._example))
    elif _is_traced(previous) and operand(frame, before, results)[0] is isinstance:
        if type(previous) is not TracedObject and _may_be_anything(previous):
            previous._guarded("kind")
        elif type(previous) is TracedObject:
            return True
    return False


def _is_traced(item: Any) -> bool:
    return issubclass(type(item), Traced)


def _may_be_anything(item: Traced) -> bool:
    if type(item) is TracedArray:
        return item._type.dtype is None and item._type.shape is None
    return item._type is ANY


def _check_is(item: Any, other: Any) -> None:
    if not _is_traced(item) or other is UNKNOWN:
        return
    if _is_traced(other):
        is_array = type(item._example) is np.ndarray
        if is_array and item is not other and item._example is other._example:
            raise refusal(f"`is` cannot tell that these two are one object. {USE_A_TASK}")
        return
    if item._example is other:
        raise refusal(
            f"`is {other!r}` tests a value that is known only at run time. Test it in a task, and "
            "branch with ab.cond(...)"
        )
    if _may_be_anything(item) or type(item._example) is type(other) is bool:
        recorder = item._recorder
        arguments = {"value": recorder.lower(item), "other": other}
        value = recorder.insert(IS, arguments, [ScalarType(bool)]).output
        found = Traced(recorder, value, False, value.type, Basis.VALUES)
        recorder.guard(found, f"`is {other!r}`, which needs ab.task(...) and ab.cond(...) to vary,")


def _compares_alike(frame: FrameType, call: int, real: type) -> bool:
    """Whether `type(x)` is just compared with classes that the real value is not of either."""
    following = instructions(frame.f_code)[call + 1 : call + 12]
    for index, item in enumerate(following, call + 1):
        if item.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            kinds, before = operand(frame, index - 1, {})
            kinds = kinds if type(kinds) in (tuple, list, set, frozenset, dict) else [kinds]
            return before == call and UNKNOWN not in kinds and real not in kinds
    return False
