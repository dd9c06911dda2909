"""Operators that users add."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, overload

from anabranch.devices.structure import find_arrays, map_leaves
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.operators import REGISTRY, Kernel, Op, declare
from anabranch.engine.late_imports import importing


@overload
def register_op(
    name: str,
    kernel: Kernel,
    *,
    views: Iterable[str] = (),
    writes: Iterable[str] = (),
    random: bool = False,
    effects: bool = False,
    cost: float | None = None,
    replace: bool = False,
) -> Kernel: ...
@overload
def register_op(
    name: str,
    *,
    views: Iterable[str] = (),
    writes: Iterable[str] = (),
    random: bool = False,
    effects: bool = False,
    cost: float | None = None,
    replace: bool = False,
) -> Callable[[Kernel], Kernel]: ...
def register_op(
    name: str,
    kernel: Kernel | None = None,
    *,
    views: Iterable[str] = (),
    writes: Iterable[str] = (),
    random: bool = False,
    effects: bool = False,
    cost: float | None = None,
    replace: bool = False,
) -> Kernel | Callable[[Kernel], Kernel]:
    """Make `kernel(xp, ...)` the operator `name`, and return the kernel. Also a decorator.

    `xp` is the array namespace of the node's device, such as NumPy or CuPy. The other parameters
    give the operator's argument names and defaults, which for a PyTorch operator are its schema's.

    `writes` names the arguments that it changes, and `views` those that its results are views of.
    A result that shares memory with any other argument is copied. A `random` kernel takes a
    generator as the keyword-only `rng`. One with other `effects` keeps its order, and is never
    folded, merged or dropped. `cost` is its time in seconds per element of its largest array.
    It takes the place of a built-in PyTorch operator. Any other name that is taken needs `replace`.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected the operator's name first, got {name!r}")
    if name.startswith("prim."):
        raise GraphError(f"cannot register {name}: the prim operators are the graph's own")
    if cost is not None and not 0 < cost < math.inf:
        raise ValueError(f"cost is a positive number of seconds per element, got {cost!r}")
    written = _names(writes)
    shared = (*_names(views), *written)

    def register(kernel: Kernel) -> Kernel:
        arguments = _arguments_of(name, kernel, random)
        for mentioned in shared:
            if mentioned not in arguments:
                raise TypeError(f"the kernel of {name} has no argument {mentioned!r}")
        is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in arguments.values())
        if is_open and shared:
            raise TypeError(f"the kernel of {name} has views or writes, so it cannot take * or **")
        keywords = [] if is_open else [n for n, p in arguments.items() if p.kind is p.KEYWORD_ONLY]
        may_share = {position for position, n in enumerate(arguments) if n in shared}

        def call(xp: Any, /, *args: Any, **supplied: Any) -> Any:
            if effects and not random:
                del supplied["rng"]
            count = len(args) - len(keywords)
            named = dict(zip(keywords, args[count:], strict=True))
            result = kernel(xp, *args[:count], **named, **supplied)
            others = [item for position, item in enumerate(args) if position not in may_share]
            return _without_aliases([*others, *supplied.values()], result, xp)

        op = Op(
            name,
            partial(partial, call),
            None if is_open else {n: p.default for n, p in arguments.items()},
            views=shared,
            writes=written,
            random=random or effects,  # Draws are kept, and kept in order, just as effects must be.
        )
        with importing():  # As the built-in ones are declared, so a fork never splits it.
            if name in REGISTRY and not replace and not _gives_way(REGISTRY[name]):
                raise GraphError(
                    f"there is already an operator {name}: pass replace=True to take its place"
                )
            declare(op if cost is None else dataclasses.replace(op, seconds_per_element=cost))
        return kernel

    return register if kernel is None else register(kernel)


def users_kernel(op: Op) -> Callable[..., Any] | None:
    """What `register_op` made of a user's kernel, if `op` came from there."""
    call = next(iter(getattr(op.kernel_for, "args", ())), None)
    return call if getattr(call, "__module__", None) == __name__ else None


def _gives_way(op: Op) -> bool:
    """Releases add operators of PyTorch's, which must not break a program that brings its own."""
    return op.name.startswith("torch.ops.") and not users_kernel(op)


def _without_aliases(arguments: list[Any], result: Any, xp: Any) -> Any:
    """`result`, with copies of what shares memory with `arguments`, as the scheduler assumes."""
    arrays = find_arrays(arguments, (xp.ndarray,))

    def own(item: Any) -> Any:
        is_view = isinstance(item, xp.ndarray) and any(xp.may_share_memory(item, a) for a in arrays)
        return item.copy() if is_view else item

    return map_leaves(result, own)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _arguments_of(name: str, kernel: object, random: bool) -> dict[str, inspect.Parameter]:
    if not callable(kernel):
        raise TypeError(f"the kernel of {name} must be a function, got {type(kernel).__name__}")
    parameters = list(inspect.signature(kernel).parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"the kernel of {name} must take the array namespace first: (xp, ...)")
    arguments = {parameter.name: parameter for parameter in parameters[1:]}
    if random:
        generator = arguments.pop("rng", None)
        if generator is None or generator.kind is not generator.KEYWORD_ONLY:
            raise TypeError(f"the kernel of {name} is random, so it must end with (..., *, rng)")
    return arguments
