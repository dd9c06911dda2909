"""The constants that a graph writes. They become inputs of its plan, which sessions then share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any

from anabranch.devices import CPU, Device
from anabranch.engine.ir import Graph, Node, Value
from anabranch.engine.ir.nodes import CONSTANT
from anabranch.engine.ordering.wait import Steps

# A run copies host state up to this size before its first write, which takes microseconds.
_UNDO_BYTES = 1 << 18


class StateLayout:
    """Replaces the constants `names` of a placed graph with inputs, which come after the others."""

    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self.names = sorted(names)
        self.initial: list[tuple[Any, Device]] = []  # Host arrays, each with where it is used.
        self.inputs: list[Value] = []
        self.writers: list[Node] = []  # At the top level, in program order.
        self.device_writers: list[Node] = []
        self._small: set[int] = set()  # The arrays whose writes can be undone.
        written = {id(graph.constants[name]) for name in names}  # Tied names share one array.
        inputs: dict[tuple[int, Device], Value] = {}
        for node in list(graph.block.walk()) if names else ():
            array = graph.constants[node.attributes["name"]] if node.target == CONSTANT else None
            if id(array) in written:
                key = (id(array), node.device or CPU)
                if key not in inputs:
                    inputs[key] = graph.block.add_input(node.output.type, node.output.name)
                    self.inputs.append(inputs[key])
                    self.initial.append((array, key[1]))
                node.output.replace_all_uses_with(inputs[key])
                node.erase()
        self.nbytes = sum(array.nbytes for array, _ in self.initial)

    def watch(
        self, node: Node, indices: Sequence[int], function: Callable[..., Any]
    ) -> Callable[..., Any]:
        """`function`, which may write these arrays, made to leave a record or a copy first."""
        if (node.device or CPU) is CPU:
            added = self._small.union(indices)
            if sum(self.initial[index][0].nbytes for index in added) <= _UNDO_BYTES:
                self._small = added
        else:
            self.device_writers.append(node)
        can_undo = self._small.issuperset(indices)
        is_built_in = node.target.startswith(("torch.ops.aten.", "numpy.", "fused."))
        checks_first = is_built_in and node.target != "numpy.put"  # That checks as it writes.

        def write(*args: Any, **kwargs: Any) -> Any:
            log = write_log.get()
            if can_undo:
                log.save(indices)
                return function(*args, **kwargs)
            mark = object()
            log.lasting[mark] = None
            try:
                return function(*args, **kwargs)
            except (IndexError, TypeError, ValueError):
                if checks_first:  # It has refused its arguments, and written nothing.
                    del log.lasting[mark]
                raise

        return write

    def count(self, node: Node, function: Callable[..., Any], in_steps: bool) -> Callable[..., Any]:
        """`function`, made to note that the writer `node` has finished."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            write_log.get().finished.add(node)
            return result

        def steps(*args: Any, **kwargs: Any) -> Steps[Any]:
            result = yield from function(*args, **kwargs)
            write_log.get().finished.add(node)
            return result

        return steps if in_steps else call


class WriteLog:
    """What one run has done to its state, in case it ends early."""

    def __init__(self) -> None:
        self.arrays: Sequence[Any] = ()  # While the run has them. Its context may last far longer.
        self.lasting: dict[object, None] = {}  # The writes that cannot be undone.
        self.finished: set[Node] = set()
        self._saved: dict[int, Any] = {}

    def save(self, indices: Sequence[int]) -> None:
        arrays = self.arrays
        for index in indices if arrays else ():  # A lazy may write after its run has ended.
            if index not in self._saved:
                self._saved[index] = arrays[index].copy()

    def close(self, unless_finished: Sequence[Node]) -> Node | None:
        """No node is running. Returns the first of these that has not finished.

        If there is one, the writes are undone, unless some are `lasting`.
        """
        missed = next((node for node in unless_finished if node not in self.finished), None)
        if missed and not self.lasting:
            for index, saved in self._saved.items():
                self.arrays[index][...] = saved
        self.arrays, self._saved, self.finished = (), {}, set()
        return missed


# In a run's context, which its strands, forks and lazies all inherit.
write_log: ContextVar[WriteLog] = ContextVar("write_log")
