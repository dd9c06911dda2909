"""What a program keeps from run to run, and what becomes of it when a run ends early."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.devices import CPU, faults
from anabranch.devices.fence import Fence
from anabranch.engine.errors import StateError
from anabranch.engine.ir import Node
from anabranch.engine.ir.verify import where
from anabranch.engine.ordering.wait import Steps

# A run copies host state up to this size before its first write, which takes microseconds.
_UNDO_BYTES = 1 << 18


class State:
    """The constants that a graph writes. Only the run whose turn it is calls this."""

    def __init__(self) -> None:
        self.writers: list[Node] = []  # At the top level, in program order.
        self.resets = 0  # How many of the program's have been carried out.
        self._small: dict[int, Any] = {}  # The arrays whose writes can be undone.
        self.damage: str | None = None
        self._device_writers: list[Node] = []
        self._queued: _QueuedWrites | None = None  # The last run's, which follow all earlier ones.
        self._saved: dict[int, Any] = {}
        self._lasting: dict[object, None] = {}  # This run's writes that cannot be undone.
        self._finished: set[Node] = set()

    def watch(
        self, node: Node, arrays: Sequence[Any], function: Callable[..., Any]
    ) -> Callable[..., Any]:
        """`function`, which may write `arrays`, made to leave a record or a copy first."""
        if (node.device or CPU) is CPU:
            added = {id(array): array for array in arrays} | self._small
            if sum(array.nbytes for array in added.values()) <= _UNDO_BYTES:
                self._small = added
        else:
            self._device_writers.append(node)
        can_undo = all(id(array) in self._small for array in arrays)
        is_built_in = node.target.startswith(("torch.ops.aten.", "numpy.", "fused."))
        checks_first = is_built_in and node.target != "numpy.put"  # That checks as it writes.

        def write(*args: Any, **kwargs: Any) -> Any:
            if can_undo:
                for array in arrays:
                    if id(array) not in self._saved:
                        self._saved[id(array)] = array.copy()
                return function(*args, **kwargs)
            mark = object()
            self._lasting[mark] = None
            try:
                return function(*args, **kwargs)
            except (IndexError, TypeError, ValueError):
                if checks_first:  # It has refused its arguments, and written nothing.
                    del self._lasting[mark]
                raise

        return write

    def count(self, node: Node, function: Callable[..., Any], in_steps: bool) -> Callable[..., Any]:
        """`function`, made to note that the writer `node` has finished."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self._finished.add(node)
            return result

        def steps(*args: Any, **kwargs: Any) -> Steps[Any]:
            result = yield from function(*args, **kwargs)
            self._finished.add(node)
            return result

        return steps if in_steps else call

    def end_run(self, ending: str | None) -> Node | None:
        """No node is running. `ending` says how the run ended, if that was early.

        Returns the first writer that it has not finished.
        """
        unfinished = (node for node in self.writers if node not in self._finished)
        missed = next(unfinished, None) if ending else None
        if missed and self._lasting:
            self.damage = ended_before(str(ending), missed)
        elif missed:
            for key, saved in self._saved.items():
                self._small[key][...] = saved
        self._saved, self._lasting, self._finished = {}, {}, set()
        return missed

    def follow(self, work: Fence | None) -> None:
        """A run has only queued its writes, and the device may yet fail among them."""
        if work and self._device_writers:
            self._queued = _QueuedWrites(self)
            for event in work.events:
                faults.watch(event.source.device, self._queued, event)

    def require_whole(self) -> None:
        if self.damage:
            raise half_written(self.damage)

    def note_reset(self, resets: int) -> None:
        self.resets, self.damage, self._queued = resets, None, None


class _QueuedWrites:
    def __init__(self, state: State) -> None:
        self._state = weakref.ref(state)

    def on_device_failed(self, error: BaseException) -> None:
        if state := self._state():
            state.damage = ended_before("lost its device", state._device_writers[-1])


def ended_before(ending: str, node: Node) -> str:
    return f"{ending} before it had finished {where(node)}"


def half_written(damage: str) -> StateError:
    return StateError(
        f"the program's state is half written: an earlier run {damage}. "
        "Call program.reset(), or compile the graph again, to start from the initial state"
    )
