"""New tensors: fills, ranges and windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import Kernel
from anabranch.engine.ops.aten.declaring import PLACEMENT, alias, aten, parameters_of, schema
from anabranch.engine.ops.aten.rules import (
    FLOAT32,
    INT64,
    Tensor,
    default_dtype,
    filling,
    is_integral,
    literal,
)
from anabranch.engine.ops.aten.shapes import as_strided

LIKE = PLACEMENT | {"memory_format": None}


def factory(overloads: str, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Declare a kernel whose last argument is `dtype`."""
    return aten(overloads, **{"ignores": PLACEMENT, **traits})


def chosen(dtype: Any, default: Any = FLOAT32) -> Any:
    return default if dtype is None else np.dtype(dtype)


@factory("full")
def full(xp: Any, size: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    result = xp.empty(tuple(size), chosen(dtype, default_dtype(fill_value)))
    result[...] = filling(fill_value, result.dtype, result.size)
    return result


@factory("full_like", ignores=LIKE)
def _full_like(xp: Any, self: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    order = "C" if 0 in self.strides else "K"
    result = xp.empty_like(self, chosen(dtype, self.dtype), order)
    result[...] = filling(fill_value, result.dtype, result.size)
    return result


@factory("new_full")
def _new_full(xp: Any, self: Tensor, size: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return full(xp, size, fill_value, chosen(dtype, self.dtype))


def _declare_filled(name: str, value: int, overload: str = "") -> None:
    factory(overload or name, ignores=LIKE if overload else PLACEMENT)(
        lambda xp, size, dtype=None: full(xp, size, value, chosen(dtype))
    )
    factory(f"{name}_like", ignores=LIKE)(
        lambda xp, self, dtype=None: _full_like(xp, self, value, dtype)
    )
    factory(f"new_{name}")(
        lambda xp, self, size, dtype=None: _new_full(xp, self, size, value, dtype)
    )


_declare_filled("zeros", 0)
_declare_filled("ones", 1)
_declare_filled("empty", 0, "empty.memory_format")  # Zeros, so that a run can be repeated.
aten("_shape_as_tensor")(lambda xp, self: xp.asarray(self.shape, INT64))
factory("scalar_tensor")(lambda xp, s, dtype=None: full(xp, (), s, chosen(dtype)))
alias("scalar_tensor", "scalar_tensor", "prims")  # Decomposing `xlogy` of a number leaves it.


@factory("empty_strided")
def _empty_strided(xp: Any, size: list[int], stride: list[int], dtype: Any = None) -> Tensor:
    length = 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride, strict=True))
    return as_strided(xp, xp.zeros(length, chosen(dtype)), size, stride)


factory("new_empty_strided")(
    lambda xp, self, size, stride, dtype=None: _empty_strided(
        xp, size, stride, chosen(dtype, self.dtype)
    )
)


@factory("empty_permuted")
def _empty_permuted(xp: Any, size: Any, physical_layout: list[int], dtype: Any = None) -> Tensor:
    stored = xp.zeros([size[dim] for dim in physical_layout], chosen(dtype))
    return stored.transpose(np.argsort(physical_layout).tolist())


@factory("arange.start_step")
def _arange(xp: Any, start: Any, end: Any, step: Any = 1, dtype: Any = None) -> Tensor:
    are_integers = all(isinstance(number, int) for number in (start, end, step))
    dtype = chosen(dtype, INT64 if are_integers else FLOAT32)
    if not step or (end - start) * step < 0:
        raise ValueError(f"a range cannot go from {start} to {end} in steps of {step}")
    if dtype == INT64 and not are_integers:  # PyTorch then counts without the fractions too.
        return _arange(xp, int(start), int(end), int(step), dtype)
    if are_integers:
        return xp.arange(start, end, step, dtype=INT64).astype(dtype, copy=False)
    count = math.ceil((end - start) / step)
    if is_integral(dtype):
        start, step = int(start), int(step)
    return (xp.arange(count, dtype=np.float64) * step + start).astype(dtype, copy=False)


factory("arange")(lambda xp, end, dtype=None: _arange(xp, 0, end, 1, dtype))
factory("arange.start")(lambda xp, start, end, dtype=None: _arange(xp, start, end, 1, dtype))


@factory("linspace")
def linspace(xp: Any, start: Any, end: Any, steps: int, dtype: Any = None) -> Tensor:
    return _spaced(xp, start, end, steps, chosen(dtype)).astype(chosen(dtype), copy=False)


def _spaced(xp: Any, start: Any, end: Any, steps: int, dtype: Any) -> Tensor:
    """In float64. For integers, PyTorch drops the ends' fractions and steps inwards from both."""
    if not is_integral(dtype) or steps < 2:
        return xp.linspace(start, end, steps, dtype=np.float64)
    start, end = (float(literal(number, dtype)) for number in (start, end))
    step, places = (end - start) / (steps - 1), xp.arange(steps, dtype=np.float64)
    return xp.where(places < steps // 2, start + step * places, end - step * (steps - 1 - places))


@factory("logspace")
def _logspace(
    xp: Any, start: Any, end: Any, steps: int, base: float = 10.0, dtype: Any = None
) -> Tensor:
    return (base ** _spaced(xp, start, end, steps, chosen(dtype))).astype(chosen(dtype), copy=False)


def _declare_between_tensors(name: str, kernel: Callable[..., Tensor]) -> None:
    overloads = f"{name}.Tensor_Tensor {name}.Tensor_Scalar {name}.Scalar_Tensor"
    factory(overloads, parameters=parameters_of(kernel), on_host=True)(
        lambda xp, start, end, *rest: kernel(
            xp, np.asarray(start).item(), np.asarray(end).item(), *rest
        )
    )


_declare_between_tensors("linspace", linspace)
_declare_between_tensors("logspace", _logspace)


@factory("eye.m")
def _eye(xp: Any, n: int, m: int, dtype: Any = None) -> Tensor:
    return (xp.arange(n)[:, None] == xp.arange(m)).astype(chosen(dtype))


factory("eye")(lambda xp, n, dtype=None: _eye(xp, n, n, dtype))


def _declare_triangle(name: str) -> None:
    @factory(name)
    def kernel(xp: Any, row: int, col: int, offset: int = 0, dtype: Any = INT64) -> Tensor:
        return xp.asarray(np.stack(getattr(np, name)(row, offset, col)), chosen(dtype, INT64))


_declare_triangle("tril_indices")
_declare_triangle("triu_indices")


def _declare_window(name: str, shape: Callable[..., Tensor], **settings: float) -> None:
    """`shape` takes positions from -1 to 1. Each overload has one more of its settings."""

    def kernel(xp: Any, window_length: int, *rest: Any) -> Tensor:
        *given, dtype = rest
        periodic, *values = given + [True, *settings.values()][len(given) :]
        if window_length <= 1:
            return full(xp, (window_length,), 1, chosen(dtype))
        positions = xp.arange(window_length) * 2 / (window_length - (not periodic)) - 1
        return shape(xp, positions, *values).astype(chosen(dtype))

    names = ["periodic", *settings]
    for count in range(len(names) + 1):
        overload = "beta" if names[:count] == ["periodic", "beta"] else "_".join(names[:count])
        parameters = schema(" ".join(["window_length", *names[:count]]), dtype=None)
        factory(f"{name}_window.{overload or 'default'}", parameters=parameters)(kernel)


def _cosines(xp: Any, positions: Tensor, *weights: float) -> Tensor:
    return sum(weight * xp.cos(order * math.pi * positions) for order, weight in enumerate(weights))


def _kaiser(xp: Any, positions: Tensor, beta: float) -> Tensor:
    return xp.i0(beta * xp.sqrt(1 - positions * positions)) / float(np.i0(beta))


_declare_window("bartlett", lambda xp, positions: 1 - abs(positions))
_declare_window("blackman", lambda xp, positions: _cosines(xp, positions, 0.42, 0.5, 0.08))
_declare_window("hamming", _cosines, alpha=0.54, beta=0.46)
_declare_window("hann", lambda xp, positions: _cosines(xp, positions, 0.5, 0.5))
_declare_window("kaiser", _kaiser, beta=12.0)
