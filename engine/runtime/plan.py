"""What the scheduler is given to run. The compiler fills these records in."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.devices import CPU, Device
from anabranch.engine.ir import Node
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.runtime.memory import MemoryNeeds

HAND_OFF_SECONDS = 5e-5  # About what it takes to wake another thread.


@dataclass(slots=True, eq=False, repr=False)
class Strand:
    """The unit of scheduling. It starts when all in `after` have finished."""

    device: Device
    after: list[Strand]
    nodes: list[Node] = field(default_factory=list)
    successors: list[Strand] = field(default_factory=list)  # Most urgent last.
    fixed_seconds: float = 0.0
    varying_seconds: float = 0.0
    is_opaque: bool = False  # It may take any time, or block its thread.
    index: int = 0
    stream: int = 0
    has_heir: bool = False  # A successor goes on with its stream.
    join: int = -1  # Its counter, if it has several predecessors.
    borrows: tuple[int, ...] = ()  # Slots that may hold another stream's memory.
    releases: tuple[tuple[int, int], ...] = ()  # Shared slots, with their counters.
    function: Callable[..., Any] = field(init=False)  # Of its frame's slots and its `StrandRun`.
    source: str = field(init=False)
    lines: list[Node | None] = field(init=False)  # The node on each line of the function.
    suspends: bool = field(init=False)  # Whether the function is a generator.
    observed: Any = None  # What observers keep for it, so that it goes with the plan.

    def seconds(self, scale: float) -> float:
        """The host's time for it. Queuing kernels takes next to none."""
        if self.is_opaque:
            return math.inf
        return self.fixed_seconds + self.varying_seconds * scale if self.device is CPU else 0.0


@dataclass(slots=True, eq=False, weakref_slot=True)
class Plan:
    """How a block runs. Immutable, and shared by all runs."""

    strands: list[Strand]  # In a valid serial order.
    roots: list[Strand]  # The first to run is last.
    leaves: list[Strand]
    initial_slots: list[Any]  # The inputs go into the first ones.
    result_slots: list[int]
    counters: list[list[int]]
    footprint: MemoryNeeds | None


@dataclass(frozen=True, slots=True)
class ForkPlan:
    """What all runs of a fork's or a lazy's block share."""

    plan: Plan
    streams: Mapping[Device, int]
    turnstiles: Sequence[Turnstile]
    is_random: bool
    # It shares written memory, an ordered task or a memory limit with other nodes, so its own node
    # lasts until it has ended.
    conflicts: bool
    may_be_returned: bool
    writes: bool
    notes_reads: bool  # Some fork or lazy of its graph may outlast the run, and may wait for it.
