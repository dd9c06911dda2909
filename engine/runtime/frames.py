"""A run's state: a table of slots and counters per block, and a record per running strand."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anabranch.devices import device_of
from anabranch.devices.backend import BackendStream
from anabranch.devices.checks import FlagCheck, send
from anabranch.devices.fence import Fence, latest, merge_fences
from anabranch.devices.lifetime import lend
from anabranch.devices.stream import wait_for
from anabranch.engine.ordering.wait import Wait
from anabranch.engine.runtime.memory import MemoryBudget
from anabranch.engine.runtime.observer import FrameObserver, StrandObserver
from anabranch.engine.runtime.plan import Plan, Strand

if TYPE_CHECKING:
    from anabranch.engine.runtime.run import Run


class Frame:
    """One execution of a block. Its counters are lists: whoever pops the zero was the last."""

    __slots__ = (
        "budget",
        "counters",
        "fences",
        "leaves",
        "observer",
        "owner",
        "plan",
        "slots",
        "unsent",
    )

    def __init__(self, plan: Plan, inputs: Sequence[Any], owner: StrandRun) -> None:
        self.plan = plan
        self.owner = owner  # It resumes when the last strand has finished.
        self.slots = plan.initial_slots.copy()
        self.slots[: len(inputs)] = inputs
        self.counters = [*map(list.copy, plan.counters)]
        self.leaves = list(range(len(plan.leaves)))
        self.fences: dict[Strand, Fence | None] = {}
        self.unsent: dict[Strand, tuple[FlagCheck, ...]] = {}
        self.budget: MemoryBudget[StrandRun] | None = None
        self.observer: FrameObserver | None = None

    def results(self) -> list[Any]:
        return [*map(self.slots.__getitem__, self.plan.result_slots)]

    def hand_on(self, strands: Sequence[Strand], heir: StrandRun) -> None:
        """Give `heir` the device work and the unsent checks that `strands` have left behind."""
        if not strands:
            heir.fence, heir.unsent = self.owner.fence, self.owner.unsent
            return
        heir.fence, heir.unsent = merge_fences(map(self.fences.get, strands)), ()
        if self.unsent:
            heir.unsent = tuple({check: None for s in strands for check in self.unsent.get(s, ())})


@dataclass(slots=True, eq=False, repr=False)
class StrandRun:
    """A strand of one frame, from ready to finished. `fence` is the device work that it follows."""

    run: Run
    frame: Frame
    strand: Strand
    context: Context | None = None
    steps: Any = None
    fence: Fence | None = None
    # Checks behind this point that `fence` lacks. They wait to share one download.
    unsent: tuple[FlagCheck, ...] = ()
    stream: BackendStream | None = None
    # Other streams' arrays, held until this strand's device work has ended.
    borrowed: list[Any] = field(init=False)
    wait: Wait | None = None  # While it is parked.
    observer: StrandObserver | None = None

    def follow(self, fence: Fence | None) -> None:
        """Order the rest of this strand, and all after it, behind more device work."""
        if fence is None:
            return
        self.fence = merge_fences([self.fence, fence.without_arrays()])
        if self.stream is None:
            fence.order_current_streams()
            return
        fence.accept_hand_offs()
        self.wait_on_stream(fence)
        for array in fence.live_arrays():
            if (device := device_of(array)) and device.kind == self.stream.device.kind:
                lend(array, device, self.stream)

    def send_checks(self) -> None:
        """Put the unsent checks into `fence`, before that is waited for or leaves the run."""
        if not (checks := self.unsent):
            return
        with self.run._events_lock:  # Another branch may be sending some of them.
            send(checks)
        sent = Fence(latest(check.events[0] for check in checks), checks=checks)
        self.fence, self.unsent = merge_fences([self.fence, sent]), ()
        if self.stream is not None:  # Its next event stands for all of `fence`.
            self.wait_on_stream(sent)

    def wait_on_stream(self, fence: Fence) -> None:
        assert self.stream is not None
        for event in fence.events:
            if event.source.device.kind == self.stream.device.kind:
                wait_for(self.stream, event)

    def work_so_far(self) -> Fence | None:
        """`fence`, with what this strand has itself queued until now."""
        self.send_checks()
        if self.stream is None:
            return self.fence and self.fence.without_arrays()
        return merge_fences(
            [Fence([self.stream.record_or_finish()], device=self.stream.device), self.fence]
        )
