"""From a pipeline's stages and sources to the queues of one flow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anabranch.devices import Device
from anabranch.engine.pipelines.batches import Batches
from anabranch.engine.pipelines.branches import Branches
from anabranch.engine.pipelines.calls import (
    Calls,
    ExpandingReplicas,
    Expansion,
    PlainCalls,
    Replicas,
)
from anabranch.engine.pipelines.combined import Combined
from anabranch.engine.pipelines.inboxes import Inbox, Merge, Zip
from anabranch.engine.pipelines.queues import Expect, ItemQueue, StageQueue
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.pipelines.stages import (
    BatchStage,
    BranchStage,
    CallStage,
    Stage,
    labelled,
    once_queued,
)
from anabranch.engine.runtime.meters import CONSUMER, SOURCE, Meter

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow


def meters_for(stages: Sequence[Stage]) -> list[Meter]:
    def width(stage: CallStage | BatchStage) -> int:
        return 1 if isinstance(stage, BatchStage) or stage.keeps_state else stage.capacity

    meters = [Meter(label, width(stage)) for label, stage in labelled(stages)]
    return [Meter(SOURCE), *meters, Meter(CONSUMER)]


def build_queues(
    flow: Flow, stages: Sequence[Stage], items: Any, ordered: bool
) -> list[StageQueue]:
    """One for each stage. The first has that of `items` before it."""
    first = stages[0] if isinstance(stages[0], CallStage) else None
    in_order = ordered or any(map(_needs_order, stages))
    source = _source(flow, items, in_order, first, _may_write(stages), flow.progress is not None)
    if isinstance(source, Inbox):
        source.is_alone = True
    return _Builder(flow).line(stages, source, ordered, None, _Upstream())[0]


def _source(
    flow: Flow,
    items: Any,
    in_order: bool,
    first: CallStage | None,
    may_write: bool,
    is_counted: bool,
) -> ItemQueue:
    if not isinstance(items, Combined):
        inbox = Inbox(flow, in_order, items, Snapshots(first, may_write), flow.consumer.origin)
        inbox.is_counted = is_counted
        return inbox
    if not items.is_zip:
        parts = [
            _source(flow, part, in_order, first, may_write, is_counted) for part in items.sources
        ]
        return Merge(flow, in_order, parts)
    parts = [
        _source(flow, part, True, None, may_write, is_counted and not position)
        for position, part in enumerate(items.sources)
    ]
    return Zip(flow, in_order, parts)


def _may_write(stages: Sequence[Stage]) -> bool:
    return any(isinstance(stage, CallStage) and stage.may_write for _, stage in labelled(stages))


def _needs_order(stage: Stage) -> bool:
    """Whether its results would differ if the items came in another order."""
    if isinstance(stage, BranchStage):
        return any(_needs_order(inner) for branch in stage.branches for inner in branch)
    return stage.keeps_state if isinstance(stage, CallStage) else stage.max_delay is None


def _expect_of(stage: Stage) -> Expect:
    """Branches only copy an item's future, so each can start on it as early as it could alone."""
    if isinstance(stage, BranchStage):
        is_early = any(_expect_of(branch[0]) is once_queued for branch in stage.branches)
        return once_queued if is_early else None
    return stage.expect if isinstance(stage, CallStage) else None


@dataclass(frozen=True, slots=True)
class _Upstream:
    """What the stages so far have done to the items."""

    has_replicas: bool = False
    # Those that replicas have spread the items over, and where they still lie. If an item waits
    # for its own device, the replica that made it there gets less work, and no other goes short.
    devices: frozenset[Device] = frozenset()


class _Builder:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._meters = iter(flow.counts.meters[1:])

    def line(
        self,
        stages: Sequence[Stage],
        before: ItemQueue,
        ends_in_order: bool,
        last_expect: Expect,
        upstream: _Upstream,
    ) -> tuple[list[StageQueue], _Upstream]:
        queues: list[StageQueue] = []
        needing = [position for position, stage in enumerate(stages) if _needs_order(stage)]
        for position, stage in enumerate(stages):
            in_order = ends_in_order or (bool(needing) and position < needing[-1])
            following = stages[position + 1] if position + 1 < len(stages) else None
            expect = _expect_of(following) if following else last_expect
            keeps_last_place = upstream.has_replicas and not before.in_order
            queue: StageQueue
            if isinstance(stage, BatchStage):
                queue = Batches(self._flow, in_order, before, stage, next(self._meters))
                keeps_last_place = False
            elif isinstance(stage, BranchStage):
                # A joined result has no future that says when its checks have passed.
                is_early = expect is once_queued and not isinstance(following, BranchStage)
                expect = expect if is_early else None
                queue, upstream = self._branches(stage, before, in_order, expect, upstream)
            else:
                queue, upstream = self._calls(stage, before, in_order, upstream)
                if isinstance(queue, Expansion):
                    queue.may_be_written = _may_write(stages[position + 1 :])
                else:
                    queue.expect = expect
            queue.keeps_last_place = keeps_last_place
            queue.is_choosy |= keeps_last_place
            queues.append(before := queue)
        return queues, upstream

    def _calls(
        self, stage: CallStage, before: ItemQueue, in_order: bool, upstream: _Upstream
    ) -> tuple[Calls, _Upstream]:
        kinds = (Replicas, ExpandingReplicas) if stage.balancer else (PlainCalls, Expansion)
        queue = kinds[stage.expands](self._flow, in_order, before, stage, next(self._meters))
        queue.is_choosy |= stage.expands
        devices = frozenset(stage.balancer.devices if stage.balancer else ())
        if isinstance(queue, Replicas):
            queue.waits_for_home = devices <= upstream.devices
        elif upstream.has_replicas:
            queue.starts_last, queue.is_direct = True, False
        if stage.expands:  # One item's elements may be all that there is to share out.
            devices = frozenset()
        elif not stage.is_placed:
            devices = upstream.devices
        return queue, _Upstream(upstream.has_replicas or stage.replicas > 1, devices)

    def _branches(
        self,
        stage: BranchStage,
        before: ItemQueue,
        in_order: bool,
        expect: Expect,
        upstream: _Upstream,
    ) -> tuple[Branches, _Upstream]:
        queue, ends = Branches(self._flow, in_order, before, stage), []
        for branch in stage.branches:
            entrance = ItemQueue(self._flow, in_order or any(map(_needs_order, branch)))
            entrance.expect = once_queued if _expect_of(branch[0]) is once_queued else None
            line, end = self.line(branch, entrance, in_order, expect, upstream)
            queue.lines.append(line)
            ends.append(end)
        devices = frozenset.intersection(*(end.devices for end in ends))
        return queue, _Upstream(any(end.has_replicas for end in ends), devices)
