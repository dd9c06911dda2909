"""The stage that sends each item through several lines of stages, and joins their results."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from anabranch.devices.fence import all_arrays
from anabranch.engine.errors import InputError
from anabranch.engine.pipelines.items import NO_FUTURE, Item, join
from anabranch.engine.pipelines.queues import ItemQueue, StageQueue, take
from anabranch.engine.pipelines.snapshots import overlap
from anabranch.engine.pipelines.source_writes import owner
from anabranch.engine.pipelines.stages import BranchStage, CallStage, labelled

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow


class Branches(StageQueue):
    """An item stays here while its parts are in the branches.

    It holds as many as the deepest branch, and a branch's result is always taken from it at once.
    So no branch waits for another, whatever their depths, and nothing can deadlock.
    """

    is_watchful = True

    def __init__(self, flow: Flow, in_order: bool, before: ItemQueue, stage: BranchStage) -> None:
        super().__init__(flow, in_order, before, stage.capacity, None)
        self._names = stage.names
        self._has_writer = len(stage.branches) > 1 and any(
            isinstance(inner, CallStage) and inner.state_in for _, inner in labelled([stage])
        )
        self.lines: list[list[StageQueue]] = []
        self._results: dict[Item, list[Item | None]] = {}

    def enter(self, item: Item) -> None:
        future, item.future = item.future, NO_FUTURE
        if self._has_writer:
            item.shared = future
        self.add(item)
        self._results[item] = [None] * len(self.lines)
        for index, line in enumerate(self.lines):
            if not (entrance := line[0].before).is_closed:
                entrance.add(part := Item(future, item.number, item.label, (), (item, index)))
                entrance.watch(part)

    def move(self, now: float) -> None:
        for line in self.lines:
            while part := line[-1].head():
                self.receive(take(part))
            for queue in reversed(line):
                queue.move(now)
        super().move(now)

    def receive(self, part: Item) -> None:
        """A branch has finished with an item, or has dropped it."""
        assert part.part_of is not None
        whole, index = part.part_of
        if (results := self._results.get(whole)) is None:
            part.discard()
            return
        results[index], part.part_of = part, None
        parts = []
        for result in results:  # As in serial code, it is the first branch's error that is raised.
            if result is None:
                return
            parts.append(result)
            if result.is_fatal:
                break
        join(whole, parts, self._pack)
        whole.shared = None
        for unused in filter(None, self._results.pop(whole)[len(parts) :]):
            unused.discard()
        self.watch(whole)

    def _pack(self, values: list[Any]) -> Any:
        return dict(zip(self._names, values, strict=True)) if self._names else tuple(values)

    def discard(self, item: Item) -> None:
        for part in filter(None, self._results.pop(item, ())):
            part.discard()
        super().discard(item)

    def inner(self) -> list[ItemQueue]:
        return [queue for line in self.lines for queue in (line[0].before, *line)]

    def contents(self) -> list[Item]:
        results = [part for parts in list(self._results.values()) for part in parts if part]
        return [item for item in list(self.items) if item.future is not NO_FUTURE] + results


def require_unshared(part: Item, written: list[Any]) -> None:
    """A stage inside a branch may have been handed a piece of the item, or a view of it."""
    by_owner = defaultdict(list)
    while part.part_of:
        part = part.part_of[0]
        if part.shared:
            value = part.shared.for_device_run().settled_value
            for memory in (value, *all_arrays(value)):
                by_owner[id(owner(memory))].append(memory)
    for memory in (*written, *all_arrays(written)):
        if any(overlap(memory, shared) for shared in by_owner[id(owner(memory))]):
            raise InputError(
                "this stage writes to memory of the item that the other branches are reading: put "
                "a stage that makes a copy before it"
            )
