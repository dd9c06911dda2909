"""Tests that Python answers without asking a proxy: `is`, `type(x)`, `hasattr` and the like."""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

from anabranch.engine.frontends.tracing.bytecode import UNKNOWN, code_of, instructions, operand
from anabranch.engine.frontends.tracing.proxies import Traced, TracedArray, TracedObject
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.ops.prim import IS

TYPE_DIFFERS = (
    "this reads the type, the attributes or the text of a traced value, which are not those of the "
    f"real one. For an array or a number, use isinstance(...). Or: {USE_A_TASK}"
)


def check_test(frame: FrameType, index: int, results: Mapping[int, Any]) -> bool:
    """Guard or refuse the test that `frame` is about to make. True if it reads a wrong type."""
    test = instructions(code_of(frame))[index]
    count = test.argval + 1 if test.opname == "CALL" else 2
    operands: list[Any] = []
    before = index - 1
    for _ in range(count):
        found, before = operand(frame, before, results)
        operands.insert(0, found)
    if test.opname.endswith("_NONE"):
        _check_is(operands[1], None)
    elif test.opname == "IS_OP":
        _check_is(*operands)
        _check_is(*reversed(operands))
    elif count > 1 and _is_traced(item := operands[1]):
        function = operands[0]
        if function is type:
            return not _compares_alike(frame, index, type(item._example))
        if function is isinstance:
            if type(item) is not TracedObject and item._may_be_anything():
                item._guarded("kind")
            return type(item) is TracedObject
        if function is callable:
            return bool(item._may_be_anything() and item._guarded("callable"))
        if (function is hasattr and count == 3) or (function is getattr and count == 4):
            return _check_attribute(item, operands[2])
    return False


def _is_traced(item: Any) -> bool:
    return issubclass(type(item), Traced) and not item._is_plain_value()


def _check_attribute(item: Traced, name: Any) -> bool:
    """True if the proxy may answer otherwise than the real value whether it has this."""
    if type(name) is not str:
        return item._may_be_anything()
    has_it = (
        item._guarded(f"has {name}") if item._may_be_anything() else hasattr(item._example, name)
    )
    if name.startswith(("__array", "__dlpack")):  # Ways of handing over an array, which all agree.
        return False
    source = {TracedArray: np.ndarray, TracedObject: item._example}.get(type(item))
    is_passed_on = not name.startswith("_") and hasattr(source, name)
    return bool(has_it != (is_passed_on or any(name in vars(k) for k in type(item).__mro__)))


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
    if item._may_be_anything() or type(item._example) is type(other) is bool:
        recorder = item._recorder
        arguments = {"value": recorder.lower(item), "other": other}
        value = recorder.insert(IS, arguments, [ScalarType(bool)]).output
        what = f"`is {other!r}`, which needs ab.task(...) and ab.cond(...) to vary,"
        recorder.require(value, False, what)


def _compares_alike(frame: FrameType, call: int, real: type) -> bool:
    """Whether `type(x)` is just compared with classes that the real value is not of either."""
    following = instructions(code_of(frame))[call + 1 : call + 12]
    for index, item in enumerate(following, call + 1):
        if item.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            kinds, before = operand(frame, index - 1, {})
            kinds = kinds if type(kinds) in (tuple, list, set, frozenset, dict) else [kinds]
            return before == call and UNKNOWN not in kinds and real not in kinds
    return False
