"""What a program or a session keeps from run to run, and what becomes of it when one ends early."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device, faults
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease
from anabranch.devices.lifetime import hold_until
from anabranch.devices.stream import current_backend_stream
from anabranch.devices.transfer import bring
from anabranch.engine.compiler.state import StateLayout, WriteLog
from anabranch.engine.errors import StateError
from anabranch.engine.ir import Node
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ir.verify import where
from anabranch.engine.programs.balancing import Assignment


class State:
    """Only the work whose turn it is at `turnstile` may change it.

    Its arrays are made at the first run, and made anew after a reset. The old ones need no wait,
    since each run keeps those that its kernels use.
    """

    def __init__(self, owner: str, takes_turns: bool) -> None:
        self.owner = owner  # "program" or "session", for errors.
        self.turnstile = Turnstile() if takes_turns else None
        self.arrays: list[Any] | None = None
        self.nbytes = 0
        self.replica: int | None = None
        self.resets = 0  # How many of its owner's have been carried out.
        self.damage: str | None = None
        # Of a run that left an ordered task out of step: the resets before it, and how it ended.
        self.out_of_step: tuple[int, str] | None = None
        self._queued: _QueuedWrites | None = None  # The last run's, which follow all earlier ones.
        self._writer: tuple[WriteLog, StateLayout] | None = None  # Of the run that has it.
        self._leave_replica: Callable[[], object] | None = None

    def settle_on(self, assignment: Assignment) -> None:
        """It counts at that replica for as long as it lives."""
        if self._leave_replica:
            self._leave_replica()
        self.replica = assignment.index
        leave = self._leave_replica = weakref.finalize(self, assignment.end, None)
        leave.atexit = False

    def catch_up(self, resets: int) -> None:
        """Carry out the resets that came before the work whose turn it is."""
        if self._writer:  # Its thread is in the parent process.
            self.take_back("was cut off by os.fork")
        if resets > self.resets:
            self.arrays = self.damage = self._queued = self.replica = None
            self.resets, self.nbytes = resets, 0

    def lend(self, log: WriteLog, layout: StateLayout) -> None:
        log.arrays, self._writer = self.arrays or (), (log, layout)

    def take_back(self, ending: str | None) -> Node | None:
        """`ending` says how its run ended, if early. Returns the first writer left unfinished."""
        assert self._writer is not None
        log, layout = self._writer
        missed = log.close(layout.writers if ending else ())
        if ending and missed and log.lasting:
            self.damage = ended_before(ending, missed)
        self._writer = None
        return missed

    def fill(self, layout: StateLayout, values: Sequence[Any] | None = None) -> Fence | None:
        """Take copies of these host arrays, or of the initial ones. Returns the uploads."""
        values = [array for array, _ in layout.initial] if values is None else values
        return self._take_copies(layout, values, None, _upload)

    def copy_from(self, other: State, layout: StateLayout, after: Fence | None) -> Fence | None:
        assert other.arrays is not None
        return self._take_copies(layout, other.arrays, after, _duplicate)

    def _take_copies(
        self,
        layout: StateLayout,
        values: Sequence[Any],
        after: Fence | None,
        copy_to: Callable[[Device, Any], Any],
    ) -> Fence | None:
        copies, work = list(values), None
        by_device: dict[Device, list[int]] = defaultdict(list)
        for index, (_, device) in enumerate(layout.initial):
            by_device[device].append(index)
        for index in by_device.pop(CPU, ()):
            copies[index] = np.array(values[index])
        for device, indices in by_device.items():
            with Lease(after and after.order_only(), device=device) as lease:
                made = [copy_to(device, values[index]) for index in indices]
            for index, array in zip(indices, made, strict=True):
                copies[index] = array
            for event in lease.fence.events:  # Either state may be dropped before that.
                hold_until(event, (values, made))
            work = merge_fences([work, Fence(lease.fence.events)])
        self.arrays, self.nbytes = copies, layout.nbytes
        return work

    def follow(self, layout: StateLayout, work: Fence | None) -> None:
        """Its writes have only been queued, and the device may yet fail among them."""
        if work and layout.device_writers:
            self._queued = _QueuedWrites(self, layout.device_writers[-1])
            for event in work.events:
                faults.watch(event.source.device, self._queued, event)

    def missed_call(self, resets: int) -> str | None:
        """How a run since that many resets has left the ordered tasks out of step."""
        noted = self.out_of_step
        return noted[1] if noted and noted[0] >= resets else None

    def require_whole(self, damage: str | None) -> None:
        if damage:
            raise StateError(
                f"the {self.owner}'s state is half written: {damage}. "
                f"Call {self.owner}.reset() to start from the initial state"
            )


def _upload(device: Device, array: Any) -> Any:
    return bring(array, current_backend_stream(device))


def _duplicate(device: Device, array: Any) -> Any:
    return array.copy(order="K")


class _QueuedWrites:
    def __init__(self, state: State, last: Node) -> None:
        self._state, self._last = weakref.ref(state), last

    def on_device_failed(self, error: BaseException) -> None:
        if state := self._state():
            state.damage = ended_before("lost its device", self._last)


def ended_before(ending: str, node: Node) -> str:
    return f"an earlier run {ending} before it had finished {where(node)}"
