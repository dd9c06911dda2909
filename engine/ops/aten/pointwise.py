"""Declaring element-wise operators: a formula sees operands that are already promoted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from anabranch.engine.ir.operators import Kernel
from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops.aten.declaring import aten, parameters_of, schema
from anabranch.engine.ops.aten.rules import (
    BOOL,
    FLOAT32,
    NUMBERS,
    DType,
    Tensor,
    as_dtype,
    is_half,
    is_integral,
    literal,
    result_type,
)


def both(names: str) -> str:
    """The overloads whose second operand is a tensor and a number."""
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


def pointwise(
    overloads: str,
    operands: int = 1,
    parameters: Mapping[str, Any] | None = None,
    *,
    to_float: bool = False,
    predicate: bool = False,
    checked: str = "",
    check: Callable[[Any, DType], Any] = literal,
    in_place: bool | str = True,
    seconds_per_element: float = 2e-9,
    **traits: Any,
) -> Callable[[Kernel], Kernel]:
    """Declare `formula(xp, *arguments)`, whose first `operands` arguments are promoted together.

    `to_float` computes integers as float32, a `predicate` gives bool, and `checked` names the
    arguments whose numbers `check` refuses if they do not fit. A formula with the keyword `out` is
    offered a buffer, or None. It must never return an operand itself.
    """

    def register(formula: Kernel) -> Kernel:
        takes_out = bool(formula.__code__.co_kwonlyargcount)
        declared = parameters or parameters_of(formula)
        guarded = [list(declared).index(name) for name in checked.split()]

        def kernel(xp: Any, *args: Any, out: Tensor = None) -> Tensor:
            given = args[:operands]
            dtype = getattr(given[0], "dtype", None)
            if dtype is None or dtype != FLOAT32 or not _all_alike(given):
                dtype = result_type(*(item for item in given if item is not None))
                if to_float and is_integral(dtype):
                    dtype = FLOAT32
                for position in guarded:
                    if type(args[position]) in NUMBERS and args[position] != 1:
                        check(args[position], dtype)
                args = (*_prepared(given, dtype, predicate), *args[operands:])
            wanted, is_narrow = BOOL if predicate else dtype, is_half(dtype)
            if takes_out:
                fits = out is not None and out.dtype == wanted and not is_narrow
                result = formula(xp, *args, out=out if fits else None)
            else:
                result = formula(xp, *args)
            return result if result.dtype == wanted else result.astype(wanted)

        aten(
            overloads,
            declared,
            in_place=in_place,
            elementwise=True,
            seconds_per_element=seconds_per_element,
            **traits,
        )(kernel)
        return formula

    return register


def _all_alike(operands: tuple[Any, ...]) -> bool:
    return len(operands) == 1 or (
        len(operands) == 2 and hasattr(operands[1], "dtype") and operands[1].dtype == FLOAT32
    )


def _prepared(operands: tuple[Any, ...], dtype: DType, exact: bool) -> list[Any]:
    computed = FLOAT32 if is_half(dtype) else dtype
    prepared = []
    for operand in operands:
        if operand is not None:
            if exact or (type(operand) not in NUMBERS and operand.ndim):
                # Arithmetic keeps a scalar's full precision, so that `half * 1e-8` is not zero.
                operand = as_dtype(operand, dtype)
            operand = as_dtype(operand, computed)
        prepared.append(operand)
    return prepared


def ufunc(overloads: str, name: str, arguments: str = "self", **options: Any) -> None:
    """Declare operators that are one ufunc of the array namespace."""

    def formula(xp: Any, *operands: Any, out: Tensor) -> Tensor:
        return elements.ufunc(name, xp)(*operands, out=out)

    parameters = schema(arguments)
    pointwise(overloads, len(parameters), parameters, **options)(formula)
