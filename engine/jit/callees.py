"""The calls in a function's code, and which of them can be part of a region."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from anabranch.engine.frontends.tracing.failures import words
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.rewriting import NULL_IS_BELOW_THE_CALLEE
from anabranch.engine.frontends.tracing.state import is_installed
from anabranch.engine.ir.operators import op_for_function
from anabranch.engine.jit.guards import is_stored_attribute
from anabranch.engine.jit.instructions import Kind, Operation

VIEW_METHODS = words("ravel reshape squeeze swapaxes transpose")
ARRAY_METHODS = VIEW_METHODS | words("""all any argmax argmin argsort astype clip conj conjugate
copy cumprod cumsum dot flatten max mean min prod round std sum var""")
UFUNC_METHODS = words("accumulate outer reduce")
# These have no array to work on, or write one, or what they make depends on more than its type.
_LEFT_OUT = words("""arange array bartlett blackman copyto empty empty_like eye fill_diagonal full
hamming hanning identity linspace logspace meshgrid ones place put put_along_axis putmask tri
zeros bincount unravel_index concatenate hstack vstack pad tile repeat""")
_ON_NUMBERS = {
    id(function)
    for function in (
        *(abs, complex, float, int, len, max, min, round),
        *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number)),
        *(getattr(math, name) for name in words("ceil cos exp floor hypot log pow sin sqrt tan")),
    )
}
# Code that names one of these may read variables by way of a frame.
READ_FRAMES = words(
    "breakpoint eval evaluate exec f_locals getargvalues locals query set_trace vars"
)
_READ_NO_FRAMES = words("numba scipy skimage sklearn")
_UNKNOWN: Any = object()


@dataclass(frozen=True, slots=True)
class Call:
    """The operations that push its NULL and its function, and that call it. For a method, the
    first two are one."""

    null: int
    callee: int
    index: int
    name: str
    # As far as can be told before it runs: whether it is NumPy's, or else which of the user's.
    may_join: bool
    may_read_frame: bool
    function: Any = field(compare=False)


def works_on_numbers(function: Any) -> bool:
    return id(function) in _ON_NUMBERS or (type(function) is np.ufunc and works_on_arrays(function))


def works_on_arrays(function: Any) -> bool:
    op = op_for_function(function)
    if op is None or not op.name.startswith(("numpy.", "scipy.")):
        return function is abs
    return not (op.random or op.on_host or op.name.rpartition(".")[2] in _LEFT_OUT)


def find_calls(
    operations: Sequence[Operation], function: FunctionType, receiver: Any
) -> Iterator[Call]:
    """Those whose function is a name or an attribute, inner ones first. `receiver` is `self`."""
    depths = list(itertools.accumulate(operation.growth for operation in operations))
    for index, operation in enumerate(operations):
        if name := _comprehension_made_at(operations, index):
            yield Call(index, index, index, name, False, False, None)
        if operation.kind is not Kind.CALL and operation.name != "CALL_FUNCTION_EX":
            continue
        # The arguments lie above the function's two slots, of which the result takes the first.
        end = index - 1
        while depths[end] > depths[index] + 1 and not operations[end].ends_block:
            end -= 1
        if depths[end] == depths[index] + 1 and (span := _callee_span(operations, end)):
            path = _path_to(operations, span[1])
            name = ".".join(op.arg[1] if op.kind is Kind.LOAD else op.arg for op in path)
            is_nested = any(op.kind is Kind.CALL for op in operations[end:index])
            value = _foresee(path, function, receiver)
            may_join = operation.kind is Kind.CALL and _may_join(value, name, is_nested)
            yield Call(*span, index, name, may_join, _may_read_frame(value), _users_function(value))


def _comprehension_made_at(operations: Sequence[Operation], index: int) -> str | None:
    """Its function is called at once, and never has a name."""
    last, following = index, operations[index + 1 : index + 2]
    if any(operation.name == "SET_FUNCTION_ATTRIBUTE" for operation in following):
        return None
    while operations[last].name == "SET_FUNCTION_ATTRIBUTE":
        last -= 1
    code = operations[last - 1].arg if operations[last].name == "MAKE_FUNCTION" else None
    return code.co_name if code and code.co_name.endswith(("comp>", "<genexpr>")) else None


def _callee_span(operations: Sequence[Operation], end: int) -> tuple[int, int] | None:
    """A decorator's call has no NULL, and what is in the function's place is its argument."""
    if operations[end].kind is Kind.METHOD:
        return end, end
    callee = end if NULL_IS_BELOW_THE_CALLEE else end - 1
    path = _path_to(operations, callee)
    null = callee - len(path) if NULL_IS_BELOW_THE_CALLEE else end
    if path and path[0].kind is Kind.LOAD and operations[null].kind is Kind.NULL:
        return null, callee
    return None


def _path_to(operations: Sequence[Operation], index: int) -> list[Operation]:
    start = index - (operations[index].kind is Kind.METHOD)
    while operations[start].kind is Kind.ATTRIBUTE:
        start -= 1
    return list(operations[start + (operations[start].kind is not Kind.LOAD) : index + 1])


def _foresee(path: Sequence[Operation], function: FunctionType, receiver: Any) -> Any:
    """The value that the path has now, if that can be found without running any code."""
    root, *names = path
    value = _value_of(root.arg, function) if root.kind is Kind.LOAD else _UNKNOWN
    if receiver is not None and root.arg == ("local", *function.__code__.co_varnames[:1]):
        value = receiver
    for operation in names:
        if type(value) is ModuleType:
            value = vars(value).get(operation.arg)
        elif value is receiver is not None and is_stored_attribute(value, operation.arg):
            value = object.__getattribute__(value, operation.arg)
        else:
            return _UNKNOWN
    return value


def _may_join(value: Any, name: str, is_nested: bool) -> bool:
    if value is not _UNKNOWN:
        # What another call gives to `float` is likely to be array work, which cannot wait.
        return works_on_arrays(value) or (works_on_numbers(value) and not is_nested)
    *owners, last = name.split(".")
    if owners and owners[-1] in ("np", "numpy", "xp"):
        return works_on_arrays(vars(np).get(last))
    return last in ARRAY_METHODS | UFUNC_METHODS


def _may_read_frame(value: Any) -> bool:
    """A library may look up its caller's variables, as those do that take formulas."""
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType:
        return False
    if not is_installed(function.__code__):
        return not READ_FRAMES.isdisjoint(function.__code__.co_names)
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return is_users(package) and package not in _READ_NO_FRAMES


def _users_function(value: Any) -> Any:
    function = value.__func__ if type(value) is MethodType else value
    is_own = type(function) is FunctionType and is_users(str(function.__globals__.get("__name__")))
    return value if is_own and not is_installed(function.__code__) else None


def _value_of(variable: tuple[str, str], function: FunctionType) -> Any:
    scope, name = variable
    if scope == "global":
        return function.__globals__.get(name, vars(builtins).get(name))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        return cells[name].cell_contents if scope == "cell" else _UNKNOWN
    except (KeyError, ValueError):
        return _UNKNOWN
