"""Where code that keeps arrays on a device must first bring them back to the host.

That is before each instruction which could run foreign code or touch an array's elements. The
common ones are shown their operands, so that a loop over a range or a call of the user's own
function leaves the arrays where they are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from anabranch.devices.structure import ATOMS
from anabranch.engine.frontends.tracing.failures import words
from anabranch.engine.frontends.tracing.rewriting import NULL_IS_BELOW_THE_CALLEE
from anabranch.engine.jit import guards
from anabranch.engine.jit.callees import works_on_numbers
from anabranch.engine.jit.instructions import BUILDERS, Emitter, Kind, Operation, store_item
from anabranch.engine.jit.mirrors import current

_QUIET_KINDS = {Kind.LOAD, Kind.CONSTANT, Kind.STORE, Kind.NULL, Kind.COPY, Kind.SWAP, Kind.NOP}
_QUIET = words("""BUILD_LIST BUILD_TUPLE COPY_FREE_VARS DELETE_FAST END_FOR IS_OP JUMP_BACKWARD
JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND LOAD_CLOSURE LOAD_FAST LOAD_FAST_AND_CLEAR
MAKE_CELL MAKE_FUNCTION POP_ITER POP_TOP RESUME RETURN_CONST RETURN_VALUE SET_FUNCTION_ATTRIBUTE
STORE_FAST""")
_LOOK_AT_TOP = ("FOR_ITER", "GET_ITER", "TO_BOOL", "UNARY_NOT", "UNPACK_SEQUENCE")
_CONTAINERS = (tuple, list, dict, range)
_NUMBERS = ATOMS | guards.NUMBERS
_PLAIN = {*_NUMBERS, *_CONTAINERS, *(type(iter(kind(range(0)))) for kind in (tuple, list, iter))}
_MAKE_ARRAYS = {id(f) for f in (np.empty, np.empty_like, np.ones, np.zeros, np.zeros_like, range)}
_IS_WATCHED: Any = object()


def marked(code: CodeType) -> CodeType:
    """Code that brings arrays back by itself, so that its callers need not."""
    return code.replace(co_consts=(*code.co_consts, _IS_WATCHED))


def _is_marked(function: Any) -> bool:
    inner = function.__func__ if type(function) is MethodType else function
    return type(inner) is FunctionType and _IS_WATCHED in inner.__code__.co_consts[-1:]


def _unless(is_harmless: Callable[..., bool] | None, *operands: Any) -> None:
    mirrors = current.get()
    if mirrors.by_owner and not (is_harmless and is_harmless(*operands)):
        mirrors.drop()


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN


def _are_numbers(*values: Any) -> bool:
    return _NUMBERS.issuperset(map(type, values))


def _is_item(container: Any, index: Any) -> bool:
    return type(container) in _CONTAINERS and type(index) in _NUMBERS


def _is_attribute(name: str, owner: Any) -> bool:
    if type(owner) is np.ndarray:
        return name in guards.ARRAY_ATTRIBUTES
    return guards.is_stored_attribute(owner, name)


def _is_kept(value: Any) -> bool:
    current.get().publish(value)
    return True


def _sets_item(value: Any, container: Any, index: Any) -> bool:
    return _is_item(container, index) and _is_kept(value)


def _sets_field(name: str, value: Any, owner: Any) -> bool:
    is_plain = guards.class_attribute(type(owner), "__setattr__") is object.__setattr__
    return is_plain and guards.is_stored_attribute(owner, name) and _is_kept(value)


def _is_harmless_call(function: Any, *args: Any) -> bool:
    if _is_marked(function):
        return True
    if type(function) is BuiltinMethodType and type(function.__self__) is list:
        return function.__name__ == "append" and all(map(_is_kept, args))
    if id(function) in _MAKE_ARRAYS or function is len:  # They read no elements of an array.
        is_like = function in (len, np.empty_like, np.zeros_like)
        arrays = args[:is_like] if args and type(args[0]) in (np.ndarray, *_CONTAINERS) else ()
        return all(map(guards.is_setting, args[len(arrays) :]))
    return works_on_numbers(function) and _are_numbers(*args)


def before(operation: Operation, is_known_call: bool) -> list[Any]:
    """The instructions that go in front of it. A known call has its NULL and its function apart."""
    kind, name = operation.kind, operation.name
    is_builder = kind is Kind.APPLY and operation.arg[0] in BUILDERS
    if kind in _QUIET_KINDS or kind is Kind.MARK or name in _QUIET or is_builder or "NONE" in name:
        return []
    test: Callable[..., bool] | None = None
    depths: list[int] = []
    if name in _LOOK_AT_TOP or name.startswith(("POP_JUMP", "JUMP_IF")):
        test, depths = _is_plain, [1]
    elif kind in (Kind.ATTRIBUTE, Kind.METHOD):
        test, depths = partial(_is_attribute, operation.arg), [1]
    elif name == "STORE_ATTR":
        test, depths = partial(_sets_field, operation.arg), [2, 1]
    elif name in ("STORE_DEREF", "STORE_GLOBAL"):
        test, depths = _is_kept, [1]
    elif kind is Kind.APPLY and operation.arg[0] is store_item:
        test, depths = _sets_item, [3, 2, 1]
    elif kind is Kind.APPLY and operation.arg[0] is operator.getitem:
        test, depths = _is_item, [2, 1]
    elif kind is Kind.APPLY or name == "COMPARE_OP":
        test, depths = _are_numbers, [2, 1] if name == "COMPARE_OP" or operation.arg[1] > 1 else [1]
    elif kind is Kind.CALL and is_known_call:
        count = operation.arg[0]
        test, depths = (
            _is_harmless_call,
            [count + 2 - NULL_IS_BELOW_THE_CALLEE, *range(count, 0, -1)],
        )
    emit = Emitter(operation.last)
    return [*emit.call(partial(_unless, test), depths), emit("POP_TOP")]
