"""The members of a fused node as one straight-line function, with their ordinary kernels.

As in a strand's function, everything but the generated names arrives as a bound argument.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from anabranch.devices import CPU
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import ROUTINE_FILE
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.ops.costs import host_seconds


def fits_result(value: Value, node: Node) -> bool:
    """Whether `value` has the dtype and shape of an elementwise node's result, at any sizes."""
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


def _is_in_place(node: Node) -> bool:
    return node.op.elementwise and not node.op.arrange(node.arguments)[1]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    module = compile(source, ROUTINE_FILE, "exec")
    return next(item for item in module.co_consts if isinstance(item, CodeType))


class Routine:
    """`run(out, scratch, *operands)` gives the last member's result, in `out` if that one can.

    `scratch` is `out` again if no operand is in it, and then takes the steps that lead up to it.
    """

    run: Callable[..., Any]

    def __init__(self, members: Sequence[Node], inputs: Sequence[Value]) -> None:
        self.members = members
        self.inputs = inputs
        self.result: Any = members[-1].outputs[0].type
        self.seconds = sum(host_seconds(node) for node in members)
        self.expected = [value.type for value in inputs]
        self._bound: list[Any] = []
        self._names = {value: f"v{position}" for position, value in enumerate(inputs)}
        self._last_reader = {value: node for node in members for value in node.operands}
        self._spares = {node: self._spare_of(node) for node in members}
        self._first_in_place = members[-1]
        while spare := self._spares[self._first_in_place]:
            self._first_in_place = spare.producer
        parameters = ["out", "scratch", *self._names.values()]
        lines = [self._line(node) for node in members]
        parameters += [f"b{position}" for position in range(len(self._bound))]
        code = _compiled("\n ".join([f"def routine({', '.join(parameters)}):", *lines]))
        # C code that imports, as CuPy does for a new kernel, looks in its caller's built-ins.
        names = {"__name__": __name__, "__builtins__": builtins, "lines": [None, None, *members]}
        self.run = FunctionType(code, names, None, tuple(self._bound))

    def _name(self, item: Any) -> str:
        if isinstance(item, Value):
            return self._names[item]
        self._bound.append(item)
        return f"b{len(self._bound) - 1}"

    def dying(self, node: Node) -> list[Value]:
        """The results of other members that `node` is the last to read."""
        read = dict.fromkeys(node.operands)
        return [v for v in read if self._last_reader[v] is node and v not in self.inputs]

    def _spare_of(self, node: Node) -> Value | None:
        dying = self.dying(node) if _is_in_place(node) else ()
        return next((value for value in dying if fits_result(value, node)), None)

    def _line(self, node: Node) -> str:
        device = node.device or CPU
        args, kwargs = node.op.arrange(node.arguments)
        if node.op.cupy_arguments and device is not CPU:
            args, kwargs = node.op.cupy_arguments(args, kwargs)
        parts = list(map(self._name, args))
        if kwargs:
            pairs = (f"{self._name(key)}: {self._name(item)}" for key, item in kwargs.items())
            parts.append(f"**{{{', '.join(pairs)}}}")
        spare, is_last = self._spares[node], node is self.members[-1]
        buffer = self._names[spare] if spare else "scratch" if node is self._first_in_place else ""
        if is_last:
            buffer = f"{buffer} if out is None else out"
        if buffer and (_is_in_place(node) or node.target == ROW_MAP):
            parts.append(f"out={buffer}")
        kernel = node.in_errstate(node.op.kernel_for(device.xp))
        call = f"{self._name(kernel)}({', '.join(parts)})"
        call += "[0]" * (len(node.outputs) > 1)
        if is_last:
            return f"return {call}"
        name = self._names[node.outputs[0]] = f"v{len(self._names)}"
        return f"{name} = {call}" + "".join(
            f"; del {self._names[value]}" for value in self.dying(node)
        )
