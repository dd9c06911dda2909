"""A node as a call of its kernel, and calls as the source of one straight-line function.

Kernels, constants, literals and keyword names all reach the function as bound arguments with
generated names, so no text from a user or a file enters the source. The evaluator uses none of
this, since it is what compiled programs are checked against.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from anabranch.devices import CPU
from anabranch.devices.device import backend_of
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.types import TensorType
from anabranch.engine.ir.verify import where
from anabranch.engine.ops.numpy_devices import masked_call

# C code that imports, as NumPy does to warn, looks for `__import__` in its caller's built-ins.
GLOBALS = {"__name__": __name__, "__builtins__": builtins}


@dataclass(slots=True)
class Call:
    """Its operands are values or literals."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def values(self) -> list[Value]:
        return [item for item in (*self.args, *self.kwargs.values()) if isinstance(item, Value)]


def find_kernel(node: Node) -> Callable[..., Any]:
    try:
        return node.op.kernel_for((node.device or CPU).xp)
    except AttributeError as error:
        library = backend_of(node.device or CPU).library_name
        raise _unsupported(node, f"{library} lacks it") from error
    except GraphError as error:
        raise GraphError(f"{where(node)} cannot run, because {error}") from error.__cause__


def call_of(node: Node, kernel: Callable[..., Any]) -> Call:
    """On a device, a NumPy call is put in the words that CuPy takes."""
    args, kwargs = node.op.arrange(node.arguments)
    if node.op.cupy_arguments and (device := node.device or CPU) is not CPU:
        try:
            args, kwargs = node.op.cupy_arguments(args, kwargs)
        except GraphError as lack:
            raise _unsupported(node, lack) from None
        if "where" in kwargs and node.op.elementwise:
            kernel = partial(masked_call, node.target.removeprefix("numpy."), device.xp)
    return Call(node.in_errstate(kernel), args, kwargs)


def _unsupported(node: Node, reason: object) -> GraphError:
    cure = "trace it inside `with on_device('cpu'):`"
    if node.target.startswith("torch."):
        cure = "compile it for 'cpu', or give it a kernel with register_op(..., replace=True)"
    return GraphError(f"{where(node)} cannot run on {node.device}, because {reason}: {cure}")


def fits_result(value: Value, node: Node) -> bool:
    """Whether `value` has the dtype and shape of an elementwise node's result, at any sizes."""
    if len(node.outputs) != 1:
        return False
    given, wanted = value.type, node.output.type
    if not (isinstance(given, TensorType) and isinstance(wanted, TensorType)):
        return False
    if not (given.example and given.example.shape):
        return False
    if given.dtype is None or given.dtype != wanted.dtype:
        return False
    if given.shape is not None and None not in given.shape:
        return given.shape == wanted.shape
    others = (other for other in node.operands if other is not value)
    return all(_is_scalar(other) for other in others) and not any(
        isinstance(item, list | tuple) for item in node.attributes.values()
    )


def _is_scalar(value: Value) -> bool:
    return not value.type.may_hold_arrays() or getattr(value.type, "shape", None) == ()


def code_of(source: str, file: str) -> CodeType:
    module = compile(source, file, "exec")
    return next(item for item in module.co_consts if isinstance(item, CodeType))


cached_code_of = lru_cache(maxsize=256)(code_of)  # The parts of a graph are often much alike.


class Writer:
    """Writes `calls` in their order. A value has a register until its last use, unless `kept`."""

    def __init__(self, calls: Sequence[Call], kept: Iterable[Value] = ()) -> None:
        self.registers: dict[Value, str] = {}
        self.last_use = {value: call for call in calls for value in call.values()}
        self.bound: list[Any] = []
        self.line_nodes: list[Node | None] = [None, None]  # By line number, from 0.
        self._kept = set(kept)
        self._lines: list[str] = []
        self._bound_names: dict[int, str] = {}
        self._free: list[str] = []

    def emit(self, node: Node | None, line: str) -> None:
        self._lines.append(line)
        self.line_nodes.append(node)

    def bind(self, thing: Any) -> str:
        if id(thing) not in self._bound_names:
            self._bound_names[id(thing)] = f"b{len(self.bound)}"
            self.bound.append(thing)
        return self._bound_names[id(thing)]

    def allocate(self, value: Value) -> str:
        register = self._free.pop() if self._free else f"v{len(self.registers)}"
        self.registers[value] = register
        return register

    def operand(self, node: Node | None, item: Any) -> str:
        return self.registers[item] if isinstance(item, Value) else self.bind(item)

    def arguments(self, node: Node | None, call: Call) -> list[str]:
        parts = [self.operand(node, item) for item in call.args]
        if call.kwargs:
            pairs = (f"{self.bind(k)}: {self.operand(node, v)}" for k, v in call.kwargs.items())
            parts.append(f"**{{{', '.join(pairs)}}}")
        return parts

    def write(self, node: Node | None, call: Call, outputs: Sequence[Value], *extra: str) -> None:
        given = ", ".join([*self.arguments(node, call), *extra])
        self.assign(node, call, outputs, f"{self.bind(call.function)}({given})")
        self.unpack(node, outputs)
        self.drop_unread(node, outputs)

    def assign(
        self, node: Node | None, call: Call, outputs: Sequence[Value], expression: str
    ) -> str:
        """The name that holds the result. The operands that die here are let go."""
        dying = [
            self.registers.pop(value)
            for value in call.values()
            if self.last_use[value] is call and value in self.registers and value not in self._kept
        ]
        self._free += dying
        targets = list(map(self.allocate, outputs))
        result = targets[0] if len(targets) == 1 else "result"
        self.emit(node, f"{result} = {expression}")
        if stale := [register for register in dying if register not in targets]:
            self.emit(node, " = ".join([*stale, "None"]))
        return result

    def unpack(self, node: Node | None, outputs: Sequence[Value]) -> None:
        if len(outputs) != 1:
            targets = ", ".join(self.registers[value] for value in outputs)
            self.emit(node, f"{targets} = result; " * bool(targets) + "result = None")

    def drop_unread(self, node: Node | None, outputs: Sequence[Value]) -> None:
        for value in outputs:
            if value not in self.last_use and value not in self._kept:
                self.emit(node, f"{self.registers[value]} = None")
                self._free.append(self.registers.pop(value))

    def source(self, name: str, *parameters: str) -> str:
        listed = ", ".join([*parameters, *self._bound_names.values()])
        return "\n ".join([f"def {name}({listed}):", *self._lines])

    def routine(self, file: str, *parameters: str) -> Callable[..., Any]:
        """The function. Its global `lines` has the node of each line."""
        code = cached_code_of(self.source("routine", *parameters), file)
        return FunctionType(code, GLOBALS | {"lines": self.line_nodes}, None, tuple(self.bound))
