"""How an operator is declared, and the registry of those declarations."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from anabranch.engine.errors import GraphError
from anabranch.engine.late_imports import importing

if TYPE_CHECKING:
    from anabranch.engine.ir.nodes import Node, Value

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

REQUIRED = inspect.Parameter.empty
_BUILT_INS = "anabranch.engine.ops"


class _EveryArgument(Collection[str]):
    def __contains__(self, name: object) -> bool:
        return True

    def __iter__(self) -> Any:
        return iter(())

    def __len__(self) -> int:
        return 1


EVERY_ARGUMENT = _EveryArgument()


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """Everything that the passes and the runtime know about a target.

    Arguments go by name. Where there are no declared `parameters`, positional ones are named
    "0", "1" and so on.
    """

    name: str
    # Given a device's array namespace, the function to call. AttributeError means unsupported.
    kernel_for: Callable[[Any], Callable[..., Any]]
    parameters: Mapping[str, Any] | None = None  # In order, each with its default or REQUIRED.
    views: Collection[str] = ()  # Arguments whose memory the results may share.
    writes: Collection[str] = ()  # Arguments that it changes.
    random: bool = False  # The kernel gets a generator of its own, as the keyword `rng`.
    check: bool = False  # It exists to raise, so it stays even though nothing uses it.
    structural: bool = False  # It touches no array's data, so it needs no transfer.
    on_host: bool = False  # It reads values, so its arrays are brought to the host.
    waits: bool = False  # It may pause its strand, and its results may be on any device.
    data_dependent: bool = False  # The result's shape depends on the data.
    elementwise: bool = False  # It takes the keyword `out`, which may be one of its arguments.
    seconds_per_element: float = 1e-9
    cost: Callable[[Node], float | None] | None = None  # Seconds on one core, at example sizes.
    passes_on: Callable[[Node], Value | None] | None = None  # The input that it just returns.
    is_copy: Callable[[Node], bool] | None = None  # Whether this node shares none of `views`.
    # Its arguments as CuPy takes them. GraphError says what CuPy lacks.
    cupy_arguments: (
        Callable[[list[Any], dict[str, Any]], tuple[list[Any], dict[str, Any]]] | None
    ) = None

    def name_arguments(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        args = list(args)
        names = list(map(str, range(len(args))) if self.parameters is None else self.parameters)
        if len(args) > len(names):
            raise GraphError(f"{self.name} takes {len(names)} arguments, got {len(args)}")
        named = dict(zip(names, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise GraphError(f"{self.name} got the argument {twice.pop()!r} twice")
        return named | dict(kwargs)

    def arrange(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Named arguments as the kernel takes them, with defaults filled in."""
        if self.parameters is None:
            keywords = {name: item for name, item in arguments.items() if not name.isdecimal()}
            try:
                return [arguments[str(i)] for i in range(len(arguments) - len(keywords))], keywords
            except KeyError as gap:
                raise GraphError(f"{self.name} lacks its positional argument {gap}") from None
        for name in arguments:
            if name not in self.parameters:
                raise GraphError(f"{self.name} has no argument {name!r}")
        args = [arguments.get(name, default) for name, default in self.parameters.items()]
        for name, item in zip(self.parameters, args, strict=True):
            if item is REQUIRED:
                raise GraphError(f"{self.name} needs the argument {name!r}")
        return args, {}


def _declare_built_ins() -> None:
    """Importing them declares them. It is by name, since they lie above the IR.

    If their import has begun, Python waits for it, or returns at once on its own thread. The lock
    must not be taken then: its holder may be waiting for that import.
    """
    with contextlib.nullcontext() if _BUILT_INS in sys.modules else importing():
        __import__(_BUILT_INS)


# Each is given a name or a function that has no operator, and may declare one for it.
declared_on_demand: list[Callable[[object], None]] = []


def _look_for(wanted: object) -> None:
    _declare_built_ins()
    for declare_wanted in declared_on_demand:
        declare_wanted(wanted)


def _with_built_ins(method: Callable[..., Any]) -> Any:
    def call(*args: Any) -> Any:
        _declare_built_ins()
        return method(*args)

    return call


class _Registry(dict[str, Op]):
    """The built-in operators arrive at the first look-up that needs them. None is declared twice,
    so what is found is final even while they arrive."""

    def __missing__(self, name: str) -> Op:
        if name not in self:
            raise KeyError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        if dict.__contains__(self, name):
            return True
        _look_for(name)
        return dict.__contains__(self, name)

    def get(self, name: str, default: Any = None) -> Op | Any:
        return self[name] if name in self else default  # noqa: SIM401

    __iter__, __len__ = _with_built_ins(dict.__iter__), _with_built_ins(dict.__len__)
    keys, values, items = map(_with_built_ins, (dict.keys, dict.values, dict.items))


REGISTRY: dict[str, Op] = _Registry()
_by_function: dict[int, tuple[object, Op]] = {}


def declare(op: Op, stands_for: object = None) -> Op:
    """Register `op`. `Graph.call(stands_for, ...)` then uses it, in place of an opaque task."""
    REGISTRY[op.name] = op
    if stands_for is not None:
        _by_function.setdefault(id(stands_for), (stands_for, op))
    return op


def op_for_function(function: object) -> Op | None:
    if id(function) not in _by_function:
        _look_for(function)
    entry = _by_function.get(id(function))
    return entry[1] if entry else None


def define(*names: str, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Declare `kernel(xp, ...)` under each name. Its signature gives the arguments and defaults.

    Keyword-only parameters are not arguments: the runtime supplies them (`out`, `rng`).
    """

    def register(kernel: Kernel) -> Kernel:
        _, *declared = inspect.signature(kernel).parameters.values()
        parameters: dict[str, Any] | None = {
            p.name: p.default for p in declared if p.kind is not p.KEYWORD_ONLY
        }
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared):
            parameters = None
        for name in names:
            declare(Op(name, partial(partial, kernel), parameters, **traits))
        return kernel

    return register


def as_result(outputs: Sequence[Any]) -> Any:
    """What a graph or a node gives for its outputs: None, the only one, or a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
