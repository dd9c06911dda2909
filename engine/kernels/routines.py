"""The members of a fused node as one straight-line function, with their ordinary kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import ROUTINE_FILE
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.ops.calls import Writer, call_of, find_kernel, fits_result
from anabranch.engine.ops.costs import host_seconds


def _is_in_place(node: Node) -> bool:
    return node.op.elementwise and not node.op.arrange(node.arguments)[1]


class Routine:
    """`run(out, scratch, *operands)` gives the last member's result, in `out` if that one can.

    `scratch` is `out` again if no operand is in it, and then takes the steps that lead up to it.
    """

    def __init__(self, members: Sequence[Node], inputs: Sequence[Value]) -> None:
        self.members = members
        self.inputs = inputs
        self.result: Any = members[-1].outputs[0].type
        self.seconds = sum(host_seconds(node) for node in members)
        self.expected = [value.type for value in inputs]
        self._last_reader = {value: node for node in members for value in node.operands}
        self.run = self._generate()

    def fill(self, out: Any, scratch: Any, operands: Sequence[Any]) -> None:
        if (result := self.run(out, scratch, *operands)) is not out:
            out[...] = result

    def dying(self, node: Node) -> list[Value]:
        """The results of other members that `node` is the last to read."""
        read = dict.fromkeys(node.operands)
        return [v for v in read if self._last_reader[v] is node and v not in self.inputs]

    def _spare_of(self, node: Node) -> Value | None:
        dying = self.dying(node) if _is_in_place(node) else ()
        return next((value for value in dying if fits_result(value, node)), None)

    def _generate(self) -> Callable[..., Any]:
        members, last = self.members, self.members[-1]
        spares, first_in_place = {node: self._spare_of(node) for node in members}, last
        while spare := spares[first_in_place]:
            first_in_place = spare.producer
        calls = [call_of(node, find_kernel(node)) for node in members]
        writer = Writer(calls, kept=last.outputs[:1])
        parameters = list(map(writer.allocate, self.inputs))
        for node, call in zip(members, calls, strict=True):
            spare = spares[node]
            buffer = writer.registers[spare] if spare else "scratch" * (node is first_in_place)
            buffer += " if out is None else out" * (node is last)
            takes_buffer = buffer and (_is_in_place(node) or node.target == ROW_MAP)
            writer.write(node, call, node.outputs, *[f"out={buffer}"] if takes_buffer else ())
        writer.emit(last, f"return {writer.registers[last.outputs[0]]}")
        return writer.routine(ROUTINE_FILE, "out", "scratch", *parameters)
