"""The nodes of a segment as calls, and running them plainly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.devices.backend import Array
from anabranch.devices.checks import collector
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import blame
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ops.calls import Call, Writer


class Step:
    """A call, with the node that answers for it. That node may have left the graph."""

    __slots__ = ("call", "is_view", "node", "outputs", "position", "reads")

    def __init__(
        self,
        call: Call,
        outputs: Sequence[Value],
        node: Node | None = None,
        position: int = 0,
        is_view: bool = False,
    ) -> None:
        self.call = call
        self.reads = list(dict.fromkeys(call.values()))
        self.outputs = list(outputs)
        self.node = node
        self.position = position  # In program order.
        self.is_view = is_view  # Its results may share memory with what it reads.


def with_views(steps: Iterable[Step], views: Mapping[Value, Step]) -> list[Step]:
    """`steps`, and the views that they read, in program order.

    A replay copies what enters and leaves it, and a copy of a view is no view. So whoever reads a
    view makes it anew, and only arrays that own their memory cross.
    """
    found = dict.fromkeys(steps)
    pending = list(found)
    while pending:
        for value in pending.pop().reads:
            if (view := views.get(value)) and view not in found:
                found[view] = None
                pending.append(view)
    return sorted(found, key=lambda step: step.position)


def inputs_of(steps: Sequence[Step]) -> list[Value]:
    made = {value for step in steps for value in step.outputs}
    return list(dict.fromkeys(v for step in steps for v in step.reads if v not in made))


class StepList:
    """Steps that are called one by one, on the current stream."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        writer = Writer([step.call for step in steps], kept=outputs)
        parameters = list(map(writer.allocate, inputs))
        for step in steps:
            writer.emit(step.node, f"running[0] = {writer.bind(step.node)}")
            writer.write(step.node, step.call, step.outputs)
        writer.emit(None, f"return [{', '.join(writer.registers[value] for value in outputs)}]")
        self._function = writer.routine("<anabranch segment>", "running", *parameters)

    def __call__(self, *args: Any) -> Any:
        return as_result(self.results(args))

    def results(self, args: Sequence[Any]) -> Any:
        """An error names its step's node, also if the device finds it later."""
        running: list[Node | None] = [None]
        collect = collector.collect

        def defer(flags: Array, error: Exception) -> None:
            assert collect is not None
            blame(error, running[0])
            collect(flags, error)

        collector.collect = collect and defer
        try:
            return self._function(running, *args)
        except Exception as error:
            blame(error, running[0])
            raise
        finally:
            collector.collect = collect
