"""The stages that call something for each item: once, on one of several replicas, or to expand it."""

from __future__ import annotations

import gc
from collections.abc import AsyncIterable, Iterable, Iterator
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices import Device, device_of
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.engine.pipelines.inboxes import Inbox
from anabranch.engine.pipelines.items import NO_FUTURE, Item, Skip, carrying, failed
from anabranch.engine.pipelines.queues import Accepts, ItemQueue, StageQueue
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.pipelines.sources import is_iterable
from anabranch.engine.pipelines.stages import CallStage, Consumer, Start
from anabranch.engine.runtime.meters import Meter
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, ready

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow


class Calls(StageQueue):
    counts_device_work = True
    meter: Meter

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, stage: CallStage, meter: Meter
    ) -> None:
        super().__init__(flow, in_order, before, stage.capacity, meter)
        self._stage = stage
        self._started: set[Item] = set()  # Those that it works on, and that did not come failed.
        self._loads = [0] * len(stage.starts)  # Each replica's unfinished items.
        self._device: Device | None = None  # Where the last item's arrays lay.
        self.waits_for_home = False  # An item waits for the replica that its arrays lie on.

    def room(self) -> int:
        room = self.capacity - self.held - self.unread
        if self._stage.balancer and room > 0:
            return min(room, sum(self._stage.depth - self._loads[n] for n in self._replicas()))
        return room

    def _replicas(self) -> list[int]:
        """Those that work. If none does, all: they then fail their items with their errors."""
        assert self._stage.balancer is not None
        return self._stage.balancer.working() or list(range(len(self._loads)))

    def accepts(self, item: Item) -> bool:
        if self.waits_for_home and (balancer := self._stage.balancer):
            home = _home_of(item)
            if loads := [self._loads[n] for n in self._replicas() if balancer.devices[n] is home]:
                return min(loads) < self._stage.depth
        return super().accepts(item)

    def enter(self, item: Item) -> None:
        stage = self._stage
        if stage.flush:
            self._device = _home_of(item) or self._device
        self._start(item, self._on_replica(item) if stage.balancer else stage.starts[0])
        if stage.state_in and self.before.before is None:
            for source in item.sources:  # It is the first stage, whose run the source waits for.
                source.inbox.note_start(source.number, item.future)

    def _on_replica(self, item: Item) -> Start:
        def start(future: Future[Any], consumer: Consumer) -> Future[Any]:
            assert stage.balancer is not None
            free = [n for n in self._replicas() if self._loads[n] < stage.depth]
            known = future.for_device_run()
            item.assignment = stage.balancer.choose(known.fence and known.settled_value, free)
            self._loads[item.assignment.index] += 1
            return stage.starts[item.assignment.index](future, consumer)

        stage = self._stage
        return start

    def _start(self, item: Item, start: Start, consumer: Consumer | None = None) -> None:
        self.add(item)
        self._started.add(item)
        item.label = self.meter.name
        try:
            item.future = start(item.future, consumer or self.flow.consumer)
        except Exception as error:
            item.future = failed(error)
        self.watch(item)

    def complete(self, item: Item, work: Future[Any]) -> None:
        if item in self._started:
            self._started.remove(item)
            if item.future.settle_state > SUCCEEDED or work.settle_state > SUCCEEDED:
                self.meter.failed += 1
            else:
                self.meter.finished += 1
        if item.assignment and not item.reader:
            self._free_replica(item)
        ItemQueue.complete(self, item, work)

    def _free_replica(self, item: Item, work: Fence | None = None) -> None:
        if assignment := item.assignment:
            item.assignment = None
            self._loads[assignment.index] -= 1
            assignment.end(work)

    def discard(self, item: Item) -> None:
        future = item.future
        self._started.discard(item)
        super().discard(item)
        self._free_replica(item, future.all_work())

    def finish(self) -> bool:
        if flush := self._stage.flush:
            if self.items or self.room() <= 0:
                return False
            loop, origin = self.flow.consumer
            if self._device is not None:  # It is one more call, and runs where the last did.
                origin = (origin or Fence()).but(device=self._device)
            self._start(Item(ready(None), None), flush, Consumer(loop, origin))
        return True


class Expansion(Calls):
    """Each result is read as a source is. Its item stays here until the last element has left."""

    is_reader = True

    def room(self) -> int:
        # The next call might change the state that is still being iterated over.
        return min(super().room(), not self.items) if self._stage.keeps_state else super().room()

    def offer(self, item: Item) -> None:
        if item.future.settle_state == SUCCEEDED:
            elements, flow = item.future.settled_value, self.flow
            if is_iterable(elements):
                work = [item.future.fence, _arrays_in(elements), flow.consumer.origin]
                snapshots = Snapshots(None, flow.may_write)
                item.reader = Inbox(flow, self.in_order, elements, snapshots, merge_fences(work))
                item.reader.is_listed |= type(elements) is np.ndarray or bool(device_of(elements))
                item.reader.parent = Item(NO_FUTURE, item.number, sources=item.sources)
            else:
                kind = type(elements).__name__
                problem = f"with expand=True a stage must return an iterable, got {kind}"
                item.future = failed(TypeError(problem))
        super().offer(item)

    def want(self, room: int) -> None:
        """The oldest may fill the room. Each of the others has one element at hand."""
        oldest = next(iter(self.items), None)
        for item in list(self.ready):
            if reader := item.reader:
                reader.want(max(room, 1) if item is oldest else 1)
                if reader.is_drained():
                    self._end(item, reader)

    def _end(self, item: Item, reader: Inbox) -> None:
        item.reader = None
        reader.retire()
        self.flow.has_news = True
        if item.is_complete:
            self._free_replica(item)
        if (work := item.device_work) and work.has_failed() and not reader.has_given_device_work:
            item.future = work
            ItemQueue.offer(self, item)
        elif reader.error is not None:
            item.future = failed(reader.error)
            ItemQueue.offer(self, item)
        elif item.is_complete or reader.has_given_device_work:
            self.flow.release(self.leave(item).sources)
        else:  # No element would tell of a fault in the call's work, so it waits as if dropped.
            item.future = carrying(Skip.SKIP, None)
            del self.ready[item]

    def head(self, accepts: Accepts = None) -> Item | None:
        for item in self.candidates():
            if item.reader is None:
                return item
            if element := item.reader.head(accepts):
                return element
        return None

    def discard(self, item: Item) -> None:
        if reader := item.reader:
            item.reader = None
            reader.stop()
        super().discard(item)

    def inner(self) -> list[Inbox]:
        return [reader for item in list(self.items) if (reader := item.reader)]

    def load(self) -> tuple[int, int]:
        reading = sum(i.is_complete for i in self.ready if i.reader and not i.reader.ready)
        return self.working + reading, self.done + self.unread - reading


def _home_of(item: Item) -> Device | None:
    fence = item.future.for_device_run().fence
    return homes[0] if fence and len(homes := fence.homes()) == 1 else None


def _arrays_in(elements: Iterable[Any] | AsyncIterable[Any]) -> Fence | None:
    """A generator reads its arrays after the call has returned, and on other streams."""

    def variables(holder: object) -> Iterator[object]:
        if isinstance(holder, GeneratorType | AsyncGeneratorType) and id(holder) not in seen:
            seen.add(id(holder))
            for part in gc.get_referents(holder):
                yield part
                yield from variables(part)

    seen: set[int] = set()
    return arrays_of(list(variables(elements))) if has_streams() else None
