"""NumPy's indexing with CuPy's bounds: an array of indices that is out of range wraps round.

A kernel cannot raise. A plain integer in a subscript, and any index into an empty axis, are
checked on the host, so they still raise at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def _wrapped(indices: Any, size: int) -> Any:
    array = np.asarray(indices)
    if array.dtype.kind not in "iu" or not size:
        return indices
    return np.asarray(array.astype(np.int64) % size)


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return np.ndim(part) if np.asarray(part).dtype == bool else 1


def _wrapped_subscript(shape: tuple[int, ...], index: Any) -> tuple[Any, ...]:
    parts = list(index) if isinstance(index, tuple) else [index]
    axis = 0
    for position, part in enumerate(parts):
        if part is ...:
            axis += len(shape) - sum(map(_axes_taken, parts))
        elif isinstance(part, np.ndarray | list | tuple) and 0 <= axis < len(shape):
            parts[position] = _wrapped(part, shape[axis])
        axis += _axes_taken(part)
    return tuple(parts)


def _wrapped_along(array: Any, indices: Any, axis: int | None) -> Any:
    if axis is None:
        return _wrapped(indices, array.size)
    is_valid = -array.ndim <= axis < array.ndim  # Or else NumPy says what is wrong.
    return _wrapped(indices, array.shape[axis]) if is_valid else indices


def get_item(array: Any, index: Any) -> Any:
    return array[_wrapped_subscript(array.shape, index)]


def set_item(array: Any, index: Any, value: Any) -> None:
    array[_wrapped_subscript(array.shape, index)] = value


def at(ufunc: np.ufunc, array: Any, index: Any, *operands: Any) -> None:
    ufunc.at(array, _wrapped_subscript(array.shape, index), *operands)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None) -> Any:
    return np.take(a, _wrapped_along(np.atleast_1d(a), indices, axis), axis, out)


def take_along_axis(arr: Any, indices: Any, axis: int | None) -> Any:
    return np.take_along_axis(arr, _wrapped_along(arr, indices, axis), axis)


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    np.put_along_axis(arr, _wrapped_along(arr, indices, axis), values, axis)


def put(a: Any, ind: Any, v: Any, mode: Any = "wrap") -> None:
    np.put(a, _wrapped(ind, a.size) if mode == "wrap" else ind, v, mode)


def _put_method(a: Any, indices: Any, values: Any, mode: Any = "wrap") -> None:
    put(a, indices, values, mode)


def argsort(a: Any, axis: int | None = -1, kind: Any = None) -> Any:
    return np.argsort(a, axis, "stable")  # CuPy has no other kind.


# What stands in for NumPy's function, and for its arrays' method, of the same name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argsort": argsort,
    "put": put,
    "put_along_axis": put_along_axis,
    "take": take,
    "take_along_axis": take_along_axis,
}
METHODS: dict[str, Callable[..., Any]] = {"argsort": argsort, "put": _put_method, "take": take}
