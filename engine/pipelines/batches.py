"""The stage that gathers items into lists."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.engine.pipelines.items import NO_FUTURE, Item, join, sources_of
from anabranch.engine.pipelines.queues import ItemQueue, StageQueue
from anabranch.engine.pipelines.stages import BatchStage
from anabranch.engine.runtime.meters import Meter
from anabranch.futures import Future

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow


class Batches(StageQueue):
    """Each member takes a place, and then their list takes one: so no second list can be filled."""

    is_watchful = True
    meter: Meter

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, stage: BatchStage, meter: Meter
    ) -> None:
        super().__init__(flow, in_order, before, stage.size, meter)
        self._stage = stage
        self._members: list[Item] = []
        self._timer: Future[Any] | None = None

    def enter(self, item: Item) -> None:
        self._members.append(item)
        self.free -= 1
        if len(self._members) == self._stage.size:
            self.finish()
        elif self._timer is None and self._stage.max_delay is not None:
            self._timer = self.flow.start_timer(self._stage.max_delay)

    def move(self, now: float) -> None:
        super().move(now)
        # Behind a list that has yet to be taken, it could not leave anyway, and may still grow.
        if self._timer and self._timer.settle_state and not (self.done or self.has_all):
            self.finish()

    def finish(self) -> bool:
        if members := self._take_members():
            self.add(batch := Item(NO_FUTURE, members[0].number, sources=sources_of(members)))
            join(batch, members, list)
            self.meter.finished += 1
            self.watch(batch)
        return True

    def _take_members(self) -> list[Item]:
        members, self._members = self._members, []
        self.free += len(members)
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        return members

    def close(self) -> None:
        super().close()
        self.flow.counts.cancelled += len(self._take_members())

    def contents(self) -> list[Item]:
        return [*self.items, *self._members]

    def awaited(self) -> Iterable[Future[Any]]:
        return filter(None, [self._timer])
