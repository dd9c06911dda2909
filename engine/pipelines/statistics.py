"""A pipeline's counts and times, over all the loops that it has served."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

from anabranch.devices.fence import all_arrays
from anabranch.devices.threads import guarded
from anabranch.engine.pipelines.flow import Counts, Flow
from anabranch.engine.runtime.meters import Meter, StageStatistics, added, bottleneck_among
from anabranch.engine.statistics import Statistics
from anabranch.futures.lowlevel import SUCCEEDED


@dataclass(frozen=True, slots=True, kw_only=True)
class PipelineStatistics(Statistics):
    """`finished` and `failed` count results, and the gauges the items that are at a stage."""

    dropped: int
    stages: tuple[StageStatistics, ...]
    source_seconds: float  # For which the first stage had room, and no item had come.
    consumer_seconds: float  # For which a result was waiting to be taken.
    bottleneck: str | None  # The busiest stage's name, "the source" or "the consumer".


class Totals:
    """A loop that has ended is added up here, so that memory does not grow with their number."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        self._lock = guarded(threading.RLock())
        self._flows: dict[int, tuple[Counts, ref[Flow]]] = {}
        self._counts: Counter[str] = Counter()
        self._parts = [StageStatistics(meter.name) for meter in meters]
        self._sweep_at = 0

    def add(self, flow: Flow) -> None:
        with self._lock:
            if len(self._flows) >= self._sweep_at:
                self._sweep()
            self._flows[id(flow.counts)] = flow.counts, ref(flow)

    def _sweep(self) -> None:
        for key, (counts, flow) in list(self._flows.items()):
            if counts.is_final or flow() is None:
                del self._flows[key]
                self._counts.update(_ends(counts))
                self._parts = added(self._parts, counts.meters)
        self._sweep_at = 2 * len(self._flows) + 8

    def read(self) -> PipelineStatistics:
        with self._lock:
            self._sweep()
            totals, parts, flows = self._counts.copy(), self._parts, list(self._flows.values())
        arrays: dict[int, Any] = {}
        for counts, weak_flow in flows:
            totals.update(_ends(counts))
            parts = added(parts, counts.meters)
            for item in flow.contents() if (flow := weak_flow()) else ():
                future, is_at_work = item.future, item.queue and not item.is_complete
                totals["running" if is_at_work else "queued"] += 1
                if future.settle_state == SUCCEEDED:
                    arrays |= {id(array): array for array in all_arrays(future.settled_value)}
        source, *stages, consumer = parts
        return PipelineStatistics(
            queued=totals["queued"],
            running=totals["running"],
            finished=totals["finished"],
            failed=totals["failed"],
            cancelled=totals["cancelled"],
            refused=0,
            bytes_held=sum(array.nbytes for array in arrays.values()),
            dropped=totals["dropped"],
            stages=tuple(stages),
            source_seconds=source.busy_seconds,
            consumer_seconds=consumer.busy_seconds,
            bottleneck=bottleneck_among(parts),
        )


def _ends(counts: Counts) -> dict[str, int]:
    return {name: getattr(counts, name) for name in ("finished", "failed", "dropped", "cancelled")}
