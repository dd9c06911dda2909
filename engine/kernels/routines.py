"""The members of a fused node as one straight-line function, with their ordinary kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.notes import ROUTINE_FILE
from anabranch.engine.kernels.numpy_rules import REDUCERS
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.kernels.rolls import ROLL
from anabranch.engine.kernels.sites import rank_of, subject_of, target_of
from anabranch.engine.ops.calls import Writer, call_of, find_kernel, fits_result
from anabranch.engine.ops.costs import example_shape, host_seconds
from anabranch.engine.ops.numpy_ops import SET_ITEM


def _is_in_place(node: Node) -> bool:
    return node.op.elementwise and not node.op.arrange(node.arguments)[1]


def _is_plain_assignment(node: Node) -> bool:
    """Whether it casts no array."""
    if node.target != SET_ITEM:
        return False
    value = node.arguments["2"]
    return not rank_of(value) or tensor_of(value).dtype == tensor_of(target_of(node)).dtype


class Routine:
    """`run(out, scratch, *operands)` gives the results, as a node does.

    It is *simple* if it has one result, of the full shape, and no store or roll. That goes into
    `out` if the last member can. `scratch` is `out` again if no operand is in it, and then takes
    the steps that lead up to it.
    """

    def __init__(
        self,
        members: Sequence[Node],
        inputs: Sequence[Value],
        results: Sequence[Value] | None = None,
    ) -> None:
        """`results` are by default the last member's. The target of a store is the last input."""
        last = members[-1]
        self.members = members
        self.inputs = inputs
        self.results = last.outputs[:1] if results is None else results
        self.result: Any = subject_of(last).type
        self.stores = target_of(last) is not None
        reads = [value for node in members for value in node.operands]
        self.reads_target = self.stores and reads.count(inputs[-1]) > 1
        self.may_raise_after_writing = self.stores and not _is_plain_assignment(last)
        reduced = [node.operands[0] for node in members if node.target in REDUCERS]
        shapes = [example_shape(value) or () for value in (subject_of(last), *reduced)]
        self.largest = max(map(math.prod, shapes))
        self.is_simple = len(self.results) == len(set(shapes)) == 1 and not self.stores
        self.is_simple &= last.target not in REDUCERS and all(n.target != ROLL for n in members)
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
        kept = {*self.inputs, *self.results}
        return [v for v in read if self._last_reader[v] is node and v not in kept]

    def _spare_of(self, node: Node) -> Value | None:
        dying = self.dying(node) if _is_in_place(node) else ()
        return next((value for value in dying if fits_result(value, node)), None)

    def _generate(self) -> Callable[..., Any]:
        members, last = self.members, self.members[-1]
        spares, first_in_place = {node: self._spare_of(node) for node in members}, last
        while spare := spares[first_in_place]:
            first_in_place = spare.producer
        calls = [call_of(node, find_kernel(node)) for node in members]
        writer = Writer(calls, kept=self.results)
        parameters = list(map(writer.allocate, self.inputs))
        for node, call in zip(members, calls, strict=True):
            spare = spares[node]
            buffer = writer.registers[spare] if spare else "scratch" * (node is first_in_place)
            buffer += " if out is None else out" * (node is last)
            takes_buffer = buffer and (_is_in_place(node) or node.target == ROW_MAP)
            writer.write(node, call, node.outputs, *[f"out={buffer}"] if takes_buffer else ())
        writer.emit(last, f"return {', '.join(map(writer.registers.__getitem__, self.results))}")
        return writer.routine(ROUTINE_FILE, "out", "scratch", *parameters)
