"""How an ATen operator is declared, and the forms that follow from one declaration.

A kernel is `kernel(xp, *arguments)`. Its signature gives the names and defaults of PyTorch's
schema. What every kernel would otherwise repeat is added here, when it is bound to a device.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import REGISTRY, REQUIRED, Kernel, Op, declare
from anabranch.engine.ops.aten.rules import FLOAT32, Tensor, category, is_half, promoted, widened

Function = Callable[..., Any]

VIEW: dict[str, Any] = {"views": ("self",), "seconds_per_element": 0}
# These say where the model was exported. Placement decides where it runs.
PLACEMENT = dict.fromkeys(("layout", "device", "pin_memory"))
_MUTATION = {"writes": ("self",), "views": ("self",), "elementwise": False, "cost": None}


def schema(required: str, /, **defaults: Any) -> dict[str, Any]:
    return dict.fromkeys(required.split(), REQUIRED) | defaults


def parameters_of(kernel: Function) -> dict[str, Any]:
    # Not `inspect.signature`, which for all the operators would take as long as the whole import.
    code, defaults = kernel.__code__, kernel.__defaults__ or ()
    names = code.co_varnames[1 : code.co_argcount]
    return dict(zip(names, (REQUIRED,) * (len(names) - len(defaults)) + defaults, strict=True))


def aten(
    overloads: str,
    parameters: Mapping[str, Any] | None = None,
    *,
    ignores: Mapping[str, Any] | None = None,
    promote: int = 0,
    widen: bool = False,
    in_place: bool | str = False,
    **traits: Any,
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel for each `torch.ops.aten.<overload>`. A bare name means `.default`.

    `parameters` replaces the kernel's own names and defaults. `ignores` are further arguments,
    which it does not get. Its first `promote` arguments get one dtype. With `widen` it sees
    half-precision tensors as float32, as PyTorch's kernels do. `in_place` adds the form with a
    trailing underscore, or the overloads named. The trait `needs` is called with the namespace
    when the operator is compiled, and raises if a library is missing.
    """

    def register(kernel: Kernel) -> Kernel:
        taken = parameters_of(kernel) if parameters is None else parameters
        declared = {**taken, **ignores} if ignores else taken
        function: Function = _in_float32(kernel) if widen else kernel
        if promote:
            function = _promoting(promote, function)
        if ignores:
            function = _given_only(len(taken), function)
        _declare(overloads.split(), function, declared, traits)
        if in_place:
            names = _underscored(overloads) if in_place is True else in_place
            writer = _written_back(function, traits.get("elementwise", False))
            _declare(names.split(), writer, declared, traits | _MUTATION)
        return kernel

    return register


def mutation(
    overloads: str, parameters: Mapping[str, Any] | None = None, **traits: Any
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel that changes `self`: as the in-place form, and on a copy as the pure one."""

    def register(kernel: Kernel) -> Kernel:
        def in_place(xp: Any, self: Tensor, *args: Any) -> Tensor:
            kernel(xp, self, *args)
            return self

        def pure(xp: Any, self: Tensor, *args: Any) -> Tensor:
            return in_place(xp, self.copy(), *args)

        declared = parameters or parameters_of(kernel)
        _declare(overloads.split(), pure, declared, traits)
        _declare(_underscored(overloads).split(), in_place, declared, traits | _MUTATION)
        return kernel

    return register


def alias(overload: str, original: str, library: str = "aten") -> None:
    declare(replace(REGISTRY[_target(original)], name=_target(overload, library)))


def _target(overload: str, library: str = "aten") -> str:
    return f"torch.ops.{library}.{overload}" + ".default" * ("." not in overload)


def _underscored(overloads: str) -> str:
    names = (overload.partition(".") for overload in overloads.split())
    return " ".join(
        (f"__i{name[2:]}" if name.startswith("__") else f"{name}_") + dot + variant
        for name, dot, variant in names
    )


def _declare(
    overloads: list[str], kernel: Function, parameters: Mapping[str, Any], traits: dict[str, Any]
) -> None:
    computes = traits.get("seconds_per_element") != 0 and not traits.get("structural")
    kernel_for = partial(_bind if computes else partial, kernel)
    traits = dict(traits)
    if needs := traits.pop("needs", None):
        kernel_for = partial(_bind_after, needs, kernel)
    for name in overloads:
        declare(Op(_target(name), kernel_for, parameters, **traits))


def _bind_after(needs: Callable[[Any], object], kernel: Function, xp: Any) -> Function:
    needs(xp)
    return _bind(kernel, xp)


def _bind(kernel: Function, xp: Any) -> Function:
    if xp is not np:
        return partial(kernel, xp)

    @np.errstate(all="ignore")  # PyTorch gives infinities and NaN without a word.
    def on_host(*args: Any, **kwargs: Any) -> Any:
        result = kernel(np, *args, **kwargs)
        if type(result) is np.ndarray:
            return result
        return tuple(map(_as_tensor, result)) if type(result) is tuple else _as_tensor(result)

    return on_host


def _as_tensor(result: Any) -> Any:
    """NumPy gives a scalar where PyTorch gives a 0-d tensor."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def _given_only(count: int, kernel: Function) -> Function:
    return lambda xp, *args, **kwargs: kernel(xp, *args[:count], **kwargs)


def _promoting(count: int, kernel: Function) -> Function:
    return lambda xp, *args: kernel(xp, *promoted(*args[:count]), *args[count:])


def _in_float32(kernel: Function) -> Function:
    def widen(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(widen, argument))
        return widened(argument) if hasattr(argument, "astype") else argument

    def run(xp: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_half(first.dtype):
            return kernel(xp, first, *args, **kwargs)

        def narrow(result: Tensor) -> Tensor:
            return result.astype(first.dtype) if result.dtype == FLOAT32 else result

        results = kernel(xp, widened(first), *map(widen, args), **kwargs)
        if not isinstance(results, tuple):
            return narrow(results)
        # In mixed precision, a norm keeps its statistics as precise as its weights.
        is_mixed = any(hasattr(arg, "astype") and arg.dtype == FLOAT32 for arg in args)
        return (narrow(results[0]), *results[1:]) if is_mixed else tuple(map(narrow, results))

    return run


def _written_back(kernel: Function, takes_out: bool) -> Function:
    def run(xp: Any, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if takes_out:
            kwargs["out"] = self
        result = kernel(xp, self, *args, **kwargs)
        if result is not self:
            if category(result.dtype) > category(self.dtype) or result.shape != self.shape:
                raise ValueError(
                    f"a {result.dtype} result of shape {result.shape} cannot be written in place "
                    f"to a {self.dtype} tensor of shape {self.shape}"
                )
            self[...] = result
        return self

    return run
