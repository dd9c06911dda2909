"""From a call of one of NumPy's functions to the arguments of its operator."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from anabranch.devices.structure import find_arrays
from anabranch.engine.frontends.tracing.failures import words
from anabranch.engine.frontends.tracing.proxies import Traced, TracedArray, TracedNumber
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.ir.operators import REGISTRY, op_for_function
from anabranch.engine.ir.types import NUMBERS
from anabranch.engine.ops import scipy_ufuncs
from anabranch.engine.ops.numpy_devices import parameters_of
from anabranch.engine.ops.numpy_ops import GET_ITEM, SET_ITEM, TO_LIST

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])


# Parameters whose values have no bearing on the result's shape. A device takes no lists for them.
_ARRAYS = words("""A a a1 a2 a_max a_min append ar ar1 ar2 arr array ary b condition dst element
fill_value fp indices m mask max min out p prepend prototype q self src test_elements v val vals
values weights where x xi xp y""")
_LISTS_OF_ARRAYS = words(
    "args arrays arys choicelist choices condlist keys operands tup varargs xi"
)
# Parameters that a device takes only as Python's numbers.
_SIZES = words("""M N axes axis axis1 axis2 constant_values decimals destination
indices_or_sections k kth minlength n new_shape newshape num obj offset pad_width range repeats reps
s shape shift source start start_or_stop step stop window_shape""")
# NumPy makes arrays of the numbers given to these, and CuPy does not.
_WITHOUT_NUMBERS = words("""append array_equal array_equiv broadcast_arrays convolve correlate
digitize dot hstack inner interp isin kron outer searchsorted stack""")
_ASK_FOR_THE_DTYPE = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)
# The array API's names for these, which CuPy lacks.
_SPELLED_OTHERWISE: dict[Any, Callable[..., Any]] = {
    np.linalg.diagonal: lambda x, /, *, offset=0: np.diagonal(x, offset, -2, -1),
    np.linalg.matrix_transpose: np.matrix_transpose,
    np.linalg.tensordot: np.tensordot,
    np.linalg.trace: lambda x, /, *, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype),
}


def unwatched(record: Function) -> Function:
    """Watching is slow, so it stops as early as it can."""

    @wraps(record)
    def call(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        was_on = recorder.watcher.pause()
        try:
            return record(recorder, *args, **kwargs)
        finally:
            if was_on:
                recorder.watcher.resume()

    return cast(Function, call)


@unwatched
def call_ufunc(recorder: Recorder, ufunc: Any, method: str, args: Any, kwargs: Any) -> Any:
    op = op_for_function(ufunc)
    target = op and (op.name if method == "__call__" else f"{op.name}.{method}")
    if target is None or target not in REGISTRY:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        raise refusal(f"the ufunc {name} is not supported. {USE_A_TASK}")
    if len(kwargs.get("out", ())) == 1:
        (kwargs["out"],) = kwargs["out"]
    if target.startswith(scipy_ufuncs.MODULE) and scipy_ufuncs.reports_errors():
        raise refusal(f"no run would make the check that SciPy's errstate makes here. {USE_A_TASK}")
    if "where" in kwargs:
        kwargs["where"] = _as_array(recorder, kwargs["where"])
    operands = [
        item if method == "at" and position == 1 else _as_array(recorder, item)
        for position, item in enumerate(args)
    ]
    is_sized = method != "__call__" and _holds_traced(kwargs.get("axis"))
    return recorder.call(target, operands, kwargs, is_sized=is_sized)


@unwatched
def call_function(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.shape, np.ndim, np.size):
        return _measure(function.__name__, *args, **kwargs)
    if function in _ASK_FOR_THE_DTYPE:
        return function(*map(_of_same_dtype, args), **kwargs)
    if function in _SPELLED_OTHERWISE:
        return _SPELLED_OTHERWISE[function](*args, **kwargs)
    if function in (np.asarray, np.asanyarray) and _is_converted_already(*args, **kwargs):
        return args[0]
    op = op_for_function(function)
    if op is None:
        name = f"{function.__module__}.{function.__name__}"
        raise refusal(f"{name} is not supported. {USE_A_TASK}")
    names, rest = _parameter_names(function)
    is_sized = False

    def prepare(name: str, item: Any) -> Any:
        nonlocal is_sized
        if (name == "overwrite_input" and item) or (
            function is np.nan_to_num and name == "copy" and not item
        ):
            raise refusal(f"{function.__name__} cannot work in place here. {USE_A_TASK}")
        if name == "out":
            return item
        if isinstance(item, list) and (function in (np.einsum, np.block) or not item):
            return item  # Subscripts, a layout or nothing: as an array it would mean another thing.
        numbers_too = function.__name__ in _WITHOUT_NUMBERS
        if name in _LISTS_OF_ARRAYS and name != rest and isinstance(item, list | tuple):
            return [_as_array(recorder, part, numbers_too) for part in item]
        if name in _LISTS_OF_ARRAYS or (name in _ARRAYS and function not in (np.array, np.asarray)):
            return _as_array(recorder, item, numbers_too)
        is_sized = is_sized or (name not in _ARRAYS and name != "object" and _holds_traced(item))
        if name == "bins" and isinstance(item, list | tuple) and function is not np.histogram2d:
            return _as_array(recorder, item)
        is_size = name in _SIZES and not (function is np.linspace and name != "num")
        return _as_numbers(recorder, item) if is_size else item

    args = [prepare(names[i] if i < len(names) else rest, item) for i, item in enumerate(args)]
    kwargs = {name: prepare(name, item) for name, item in kwargs.items()}
    is_counted = op.data_dependent and not (function is np.where and len(args) == 3)
    # Traced counts have made a repeat sized already. A fit has residuals only at full rank.
    is_counted = (is_counted and function is not np.repeat) or function is np.linalg.lstsq
    return recorder.call(op.name, args, kwargs, is_sized=is_sized, is_counted=is_counted)


@unwatched
def call_method(recorder: Recorder, target: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_sized = _holds_traced((args, kwargs))
    if is_sized or target.endswith("reshape"):
        args = _as_numbers(recorder, args)
    return recorder.call(target, [array, *args], kwargs, is_sized=is_sized)


@unwatched
def get_item(recorder: Recorder, array: Any, index: Any) -> Any:
    parts = _index_parts(recorder, index)
    keeps_axes = any(type(part) is slice or part is None or part is ... for part in parts)
    if keeps_axes or len(parts) < array._example.ndim:
        # A NumPy scalar selects a view. A device has only arrays, which select a copy.
        parts = [_as_numbers(recorder, part) if _is_scalar(part) else part for part in parts]
    is_sized = any(type(part) is slice and _holds_traced(part) for part in parts)
    is_counted = any(_is_traced_mask(part) for part in parts)
    index = tuple(parts) if type(index) is tuple else parts[0]
    return recorder.call(GET_ITEM, [array, index], is_sized=is_sized, is_counted=is_counted)


@unwatched
def set_item(recorder: Recorder, array: Any, index: Any, value: Any) -> None:
    parts = _index_parts(recorder, index)
    if isinstance(value, list | tuple) and _holds_traced(value):
        value = _as_array(recorder, value)
    recorder.call(SET_ITEM, [array, tuple(parts) if type(index) is tuple else parts[0], value])


def _is_converted_already(
    item: Any = None, /, dtype: Any = None, *rest: Any, **others: Any
) -> bool:
    if type(item) is not TracedArray or not item._type.shape or rest or others:
        return False
    known = item._type.dtype
    return known is not None and (dtype is None or (known == dtype and item.dtype == dtype))


def _index_parts(recorder: Recorder, index: Any) -> list[Any]:
    parts = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            part = slice(*_as_numbers(recorder, (part.start, part.stop, part.step)))
        elif type(part) in (list, tuple, range) and part:
            part = _as_array(recorder, list(part))
        parts.append(part)
    return parts


def _is_scalar(item: Any) -> bool:
    return type(item) is TracedArray and isinstance(item._example, np.integer)


def _is_traced_mask(item: Any) -> bool:
    if not isinstance(item, Traced):
        return False
    return np.asarray(item._example).dtype == bool


def _holds_traced(item: Any) -> bool:
    return bool(find_arrays(item, (Traced,)))


def _as_array(recorder: Recorder, item: Any, numbers_too: bool = False) -> Any:
    is_number = numbers_too and type(getattr(item, "_example", item)) in NUMBERS
    if not (is_number or type(item) in (list, tuple, range)):
        return item
    return recorder.call("numpy.asarray", [item]) if _holds_traced(item) else np.asarray(item)


def _as_numbers(recorder: Recorder, item: Any) -> Any:
    if type(item) is TracedArray:
        return recorder.call(TO_LIST, [item])
    if type(item) in (list, tuple):
        return type(item)(_as_numbers(recorder, part) for part in item)
    return item.tolist() if type(item) is np.ndarray else item


def _measure(name: str, a: Any, axis: int | None = None) -> Any:
    if type(a) is not TracedArray:
        return getattr(np, name)(0) if type(a) is TracedNumber else a._refuse_to_read()
    return getattr(a, name) if axis is None else a.shape[axis]


def _of_same_dtype(item: Any) -> Any:
    if type(item) is TracedArray:
        return np.empty(0, item.dtype)
    return item._example if type(item) is TracedNumber else item


@cache
def _parameter_names(function: Callable[..., Any]) -> tuple[list[str], str]:
    """Those of its positional parameters, and the name for any further arguments."""
    parameters = parameters_of(function)
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names, next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
