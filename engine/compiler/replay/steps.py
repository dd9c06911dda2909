"""The nodes of a segment as calls, and running them plainly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.devices.backend import Array
from anabranch.devices.checks import collector
from anabranch.engine.compiler.codegen import Call
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.notes import blame
from anabranch.engine.ir.operators import as_result


class Step:
    """A call, with the node that answers for it. That node may have left the graph."""

    __slots__ = ("_call", "is_view", "node", "outputs", "position", "reads")

    def __init__(
        self,
        call: Call,
        outputs: Sequence[Value],
        node: Node | None = None,
        position: int = 0,
        is_view: bool = False,
    ) -> None:
        self._call = call
        self.reads = list(dict.fromkeys(call.values()))
        self.outputs = list(outputs)
        self.node = node
        self.position = position  # In program order.
        self.is_view = is_view  # Its results may share memory with what it reads.

    def run(self, values: dict[Value, Any]) -> None:
        call = self._call
        args = [values[item] if type(item) is Value else item for item in call.args]
        kwargs = {
            k: values[item] if type(item) is Value else item for k, item in call.kwargs.items()
        }
        result = call.function(*args, **kwargs)
        if len(self.outputs) == 1:
            values[self.outputs[0]] = result
        elif self.outputs:
            values.update(zip(self.outputs, result, strict=True))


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


class Routine:
    """Steps that are called one by one, on the current stream."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        last_use = {value: step for step in steps for value in (*step.reads, *step.outputs)}
        for value in outputs:
            del last_use[value]
        self._dead_after: dict[Step, list[Value]] = {step: [] for step in steps}
        for value, step in last_use.items():
            self._dead_after[step].append(value)

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self.inputs, args, strict=True))
        collect = collector.collect

        def defer(flags: Array, error: Exception) -> None:
            assert collect is not None
            blame(error, step.node)
            collect(flags, error)

        collector.collect = collect and defer
        try:
            for step, dead in self._dead_after.items():
                step.run(values)
                for value in dead:
                    del values[value]
        except Exception as error:
            blame(error, step.node)
            raise
        finally:
            collector.collect = collect
        return as_result([values[value] for value in self.outputs])
