"""Making NumPy's calls mean the same in CuPy, which spells some differently and lacks others."""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np

from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ops.aten.cuda.products import numpy_matmul
from anabranch.engine.ops.bounds import check_indices, checked_index
from anabranch.engine.ops.cuda_lookups import indexed, taken

Arguments = tuple[list[Any], dict[str, Any]]

_RENAMED = {"correction": "ddof", "min": "a_min", "max": "a_max"}
# These choose an algorithm or a host class, and CuPy has one of each. Its sorts are stable.
_WITHOUT_MEANING = {"kind", "stable", "subok", "sorted", "device", "like"}
_UFUNC_KEYWORDS = {"casting", "dtype", "out", "where"}
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}


@cache
def parameters_of(function: Any) -> tuple[inspect.Parameter, ...]:
    try:
        return tuple(inspect.signature(function).parameters.values())
    except ValueError:  # Older versions of NumPy give no signature for functions written in C.
        return ()


@cache
def _surface() -> dict[str, dict[str, list[str]]]:
    # Read as a file, since importing the simulator would make every future search for its arrays.
    path = files("anabranch.devices") / "sim" / "cupy_surface.json"
    surface: dict[str, dict[str, list[str]]] = json.loads(path.read_text(encoding="utf-8"))
    return surface


def _lacking(keyword: str) -> GraphError:
    return GraphError(f"CuPy lacks its argument {keyword!r}")


def respell_function(path: str, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    """Required arguments by position and the others by name, which is where the two agree."""
    parameters = parameters_of(operator.attrgetter(path)(np))
    args, kwargs = list(args), dict(kwargs)
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        required = [p for p in parameters if p.default is p.empty or p.kind is p.POSITIONAL_ONLY]
        required = [p for p in required if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if path == "reshape":  # Before NumPy 2.4 its shape has a default, for an older spelling.
            required = list(parameters[:2])
        if parameters and path != "arange":  # Its first argument is the start or the stop.
            optional = (p.name for p in parameters[len(required) :])
            kwargs |= dict(zip(optional, args[len(required) :], strict=False))
            del args[len(required) :]
        args += [kwargs.pop(p.name) for p in required[len(args) :] if p.name in kwargs]
    space, _, name = path.rpartition(".")
    space = space if space == "ndarray" else f"cupy.{space}".rstrip(".")
    lacking = _surface().get(space, {}).get(name, [])
    lacking = [*lacking, "casting"] if path == "ndarray.astype" else lacking
    defaults = {p.name: p.default for p in parameters}
    for keyword, item in list(kwargs.items()):
        if keyword in _WITHOUT_MEANING or (keyword in lacking and item is defaults.get(keyword)):
            del kwargs[keyword]
        elif keyword in _RENAMED and space != "ndarray":
            kwargs[_RENAMED[keyword]] = kwargs.pop(keyword)
        elif keyword in lacking and (name, keyword) != ("take", "mode"):
            raise _lacking(keyword)
    if path == "clip":
        args += [kwargs.pop("a_min", None), kwargs.pop("a_max", None)][len(args) - 1 :]
    return args, kwargs


def respell_ufunc(args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    for keyword in kwargs.keys() - _UFUNC_KEYWORDS - {"subok"}:
        raise _lacking(keyword)
    return args, {keyword: item for keyword, item in kwargs.items() if keyword != "subok"}


def respell_reduction(args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    kwargs = (
        dict(zip(("axis", "dtype", "out", "keepdims", "initial"), args[1:], strict=False)) | kwargs
    )
    for keyword in kwargs.keys() & {"initial", "where"}:
        raise _lacking(keyword)
    return args[:1], {"axis": 0} | kwargs


def masked_call(ufunc: Any, xp: Any, /, *args: Any, where: Any, **kwargs: Any) -> Any:
    """A ufunc with `where`. A device computes every element, and warns of none."""
    out = kwargs.pop("out", args[ufunc.nin] if len(args) > ufunc.nin else None)
    result = ufunc(*args[: ufunc.nin], **kwargs)
    if out is None:
        return result
    xp.copyto(out, result, where=where)
    return out


def ufunc_method(name: str, method: str, xp: Any) -> Callable[..., Any]:
    if xp is not np and method == "reduce" and name in _REDUCTIONS:
        return getattr(xp, _REDUCTIONS[name])  # type: ignore[no-any-return]
    # CuPy's ufuncs have every method, and refuse most of them only when called.
    supported = {
        "outer": name,
        "accumulate": "add multiply",
        "reduceat": "add",
        "at": "add subtract maximum minimum bitwise_and bitwise_or bitwise_xor",
    }
    if xp is not np and name not in supported.get(method, "").split():
        raise AttributeError(f"CuPy has no {name}.{method}")
    kernel: Callable[..., Any] = getattr(getattr(xp, name), method)
    return partial(_at, kernel, xp) if xp is not np and method == "at" else kernel


def _at(kernel: Callable[..., Any], xp: Any, array: Any, index: Any, *operands: Any) -> None:
    kernel(array, checked_index(xp, array.shape, index), *operands)


def get_item(xp: Any, array: Any, index: Any) -> Any:
    if (found := indexed(xp, array, index if isinstance(index, tuple) else (index,))) is not None:
        return found
    parts = checked_index(xp, array.shape, index)
    result = array[parts]
    # NumPy gives a single element as a scalar, which a later write does not change.
    return result if result.ndim or any(part is ... for part in parts) else result.copy()


def set_item(xp: Any, array: Any, index: Any, value: Any) -> None:
    value = xp.asarray(value) if isinstance(value, list | tuple) else value
    array[checked_index(xp, array.shape, index)] = value


def take(
    xp: Any, a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    indices, size = xp.asarray(indices), a.size if axis is None else a.shape[axis]
    if mode == "raise":
        source, along = (a.reshape(-1), 0) if axis is None else (a, axis % a.ndim)
        if out is None and (found := taken(xp, source, indices, along)) is not None:
            return found
        check_indices(xp, indices, size)
    else:
        indices = xp.clip(indices, 0, size - 1) if mode == "clip" else indices % size
    return xp.take(a, indices, axis, out=out)


def take_along_axis(xp: Any, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    return xp.take_along_axis(arr, indices, axis)


def put_along_axis(xp: Any, arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    xp.put_along_axis(arr, indices, values, axis)


def put(xp: Any, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    indices = xp.asarray(ind)
    if mode == "raise":
        check_indices(xp, indices, a.size)
    elif mode == "clip":
        indices = xp.clip(indices, 0, a.size - 1)
    xp.put(a, indices, v, mode="wrap")


def as_array(name: str, xp: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy converts a list of its own arrays only if they are alike, and never beside numbers."""

    def stacked(item: Any) -> Any:
        if isinstance(item, list | tuple) and item:
            return xp.stack([stacked(part) for part in item])
        return xp.asarray(item)

    return getattr(xp, name)(stacked(a) if isinstance(a, list | tuple) else a, *args, **kwargs)


def lexsort(xp: Any, keys: Any) -> Any:
    return xp.lexsort(xp.stack(keys) if isinstance(keys, list | tuple) else keys)


def choose(xp: Any, a: Any, choices: Any, **options: Any) -> Any:
    if isinstance(choices, list | tuple):
        choices = xp.stack(xp.broadcast_arrays(a, *map(xp.asarray, choices))[1:])
    return xp.choose(a, choices, **options)


def select(xp: Any, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    """CuPy's takes no number as a choice, and no array as the default."""
    options = [*choicelist, default]
    dtype = np.result_type(*(getattr(option, "dtype", option) for option in options))
    result = xp.asarray(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = xp.where(condition, choice, result)
    return result


# What stands in for CuPy's function of the same name.
KERNELS: dict[str, Callable[..., Any]] = {
    "choose": choose,
    "lexsort": lexsort,
    "matmul": numpy_matmul,
    "select": select,
    "take": take,
    "take_along_axis": take_along_axis,
    "put": put,
    "put_along_axis": put_along_axis,
    "array": partial(as_array, "array"),
    "asarray": partial(as_array, "asarray"),
}
