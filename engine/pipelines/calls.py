"""The stages that call something for each item: plainly, on a replica, or to expand it."""

from __future__ import annotations

import gc
from collections.abc import AsyncIterable, Iterable, Iterator
from functools import partial
from time import perf_counter
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices import Device, device_of
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.engine.pipelines.branches import require_unshared
from anabranch.engine.pipelines.inboxes import Inbox
from anabranch.engine.pipelines.items import NO_FUTURE, Item, failed
from anabranch.engine.pipelines.pacing import Pacing
from anabranch.engine.pipelines.queues import Accepts, ItemQueue, StageQueue
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.pipelines.sources import is_iterable
from anabranch.engine.pipelines.stages import SKIP, CallStage, Consumer, carrying
from anabranch.engine.programs.balancing import Assignment
from anabranch.engine.runtime.meters import LEAST_QUEUEING_SECONDS, Meter
from anabranch.engine.runtime.run_future import RunFuture
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, ready

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow


class Calls(StageQueue):
    counts_device_work = True
    is_direct = False  # Whether all there is to do for an item is to take it and make the call.
    starts_last = False  # Or its calls would go ahead of those that the replicas before it lack.
    meter: Meter

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, stage: CallStage, meter: Meter
    ) -> None:
        super().__init__(flow, in_order, before, stage.capacity, meter)
        self._stage = stage
        self._start = stage.starts[0]
        self._consumer = flow.consumer
        self._device: Device | None = None  # Where the last item's arrays lay.
        # The source reads on only when the first stage has finished with the source's state.
        self._holds_up_source = bool(stage.state_in) and before.before is None

    def enter(self, item: Item) -> None:
        if self._stage.flush:
            self._device = _home_of(item) or self._device
        self.add(item)
        if self.starts_last:
            self.flow.late_starts.append(partial(self._call, item))
        else:
            self._call(item)

    def _call(self, item: Item) -> None:
        item.label = self.meter.name
        try:
            if item.part_of and (state_in := self._stage.state_in):
                require_unshared(item, state_in(item.future.for_device_run().settled_value))
            item.future = self._start(item.future, self._consumer)
        except Exception as error:
            item.future = failed(error)
        self.watch(item)
        if self._holds_up_source:
            for source in item.sources:
                source.inbox.note_start(source.number, item.future)

    def discount_queueing(self, seconds: float) -> None:
        """A call that waits for a worker is busy only as far as its own stage has taken them."""
        if seconds < len(self.items) * LEAST_QUEUEING_SECONDS:
            return
        scheduler = self.flow.scheduler
        calls = [i.future for i in self.items if not (i.is_complete or i.is_input_pending)]
        del calls[self.meter.width :]
        queued = sum(_is_queued(call, scheduler) for call in calls)
        own_share = min((len(calls) - queued) / scheduler.workers.size, 1)
        self.meter.discount(seconds * queued * (1 - own_share))

    def end_call(self, item: Item, work: Fence | None = None) -> None:
        """Nothing more is done for it here, but for the device's `work`."""

    def finish(self) -> bool:
        if flush := self._stage.flush:
            if self.items or self.free <= 0:
                return False
            loop, origin = self._consumer
            if self._device is not None:  # It is one more call, and runs where the last did.
                origin = (origin or Fence()).but(device=self._device)
            self._start, self._consumer = flush, Consumer(loop, origin)
            self.enter(Item(ready(None), None))
        return True


class PlainCalls(Calls):
    """The usual case, a value on the host, is written out: that saves a fifth of a stage's cost."""

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, stage: CallStage, meter: Meter
    ) -> None:
        super().__init__(flow, in_order, before, stage, meter)
        follows_line = type(before) is PlainCalls or (type(before) is Inbox and before.is_alone)
        self.is_direct = follows_line and not (stage.flush or stage.state_in)

    def move(self, now: float) -> None:
        before = self.before
        if not self.is_direct or before.has_all or self.is_closed:
            super().move(now)
            return
        has_changed, self.is_stirred = self.is_stirred, False
        if before.before is None:
            before.want(self.free)
        items, ready = before.items, before.ready
        while self.free > 0 and ready:
            item = next(iter(items if before.in_order else ready))
            if not item.is_complete or item.future.settle_state != SUCCEEDED:
                self.is_stirred |= has_changed
                super().move(now)
                return
            del items[item], ready[item]
            before.free += 1
            before.done -= 1
            before.is_stirred = has_changed = True
            item.is_complete = False
            item.ended = item.device_work = None
            item.queue, item.label = self, self.meter.name
            self.items[item] = None
            self.free -= 1
            self.working += 1
            try:
                item.future = self._start(item.future, self._consumer)
            except Exception as error:
                item.future = failed(error)
            self.watch(item)
        if has_changed:
            self.meter.note(now, self.working, self.done)

    def hear(self, item: Item) -> None:
        future = item.future
        if (
            future.settle_state != SUCCEEDED
            or future.settled_value is SKIP
            or (future.fence or item.device_work or item.is_input_pending)
        ):
            super().hear(item)
        elif not item.is_complete:
            self.ready[item] = None
            item.is_complete = self.is_stirred = True
            self.working -= 1
            self.done += 1
            self.meter.finished += 1


class Replicas(Calls):
    """Each works on `depth` items at most. Results that wait count only against the whole stage."""

    is_watchful = True
    waits_for_home = False  # Whether an item waits for the replica that its arrays lie on.

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, stage: CallStage, meter: Meter
    ) -> None:
        super().__init__(flow, in_order, before, stage, meter)
        assert stage.balancer is not None
        self._balancer = stage.balancer
        self._loads = [0] * len(stage.starts)
        self._assignments: dict[Item, tuple[Assignment, float]] = {}  # Each with when it was made.
        self._pacing = Pacing(len(stage.starts), flow.start_timer)
        self.is_choosy = True

    def _with_room(self, device: Device | None = None) -> list[int]:
        """Of those that work, on `device` if it has any. If none works, all fail their items."""
        balancer = self._balancer
        working = balancer.working() or range(len(self._loads))
        at_home = [n for n in working if balancer.devices[n] is device]
        among = at_home or self._pacing.at_work(working)
        return [n for n in among if self._loads[n] < self._stage.depth]

    def accepts(self, item: Item) -> bool:
        if self.waits_for_home and (home := _home_of(item)) in self._balancer.devices:
            return bool(self._with_room(home))
        return bool(self._with_room()) and super().accepts(item)

    def enter(self, item: Item) -> None:
        known = item.future.for_device_run()
        try:
            # Any will do if the last one with room has only just failed.
            among = self._with_room(_home_of(item) if self.waits_for_home else None) or None
            chosen = self._balancer.choose(known.fence and known.settled_value, among)
        except Exception as error:
            self._start = partial(_refuse, failed(error))
        else:
            self._assignments[item] = chosen, perf_counter()
            self._start = self._stage.starts[chosen.index]
            self._loads[chosen.index] += 1
        super().enter(item)

    def complete(self, item: Item, work: Future[Any]) -> None:
        if not item.reader:
            if self.in_order and item in self._assignments and not item.future.has_failed():
                assignment, began = self._assignments[item]
                self._pacing.note(assignment.index, perf_counter() - began)
            self.end_call(item)
        super().complete(item, work)

    def end_call(self, item: Item, work: Fence | None = None) -> None:
        if item in self._assignments:
            assignment, _ = self._assignments.pop(item)
            self._loads[assignment.index] -= 1
            assignment.end(work)

    def discard(self, item: Item) -> None:
        future = item.future
        super().discard(item)
        self.end_call(item, future.all_work())

    def close(self) -> None:
        super().close()
        for timer in self._pacing.rests.values():
            timer.cancel()


class Expansion(Calls):
    """Each result is read as a source is. Its item stays here until the last element has left."""

    is_reader = is_watchful = True
    may_be_written = True  # Its elements, by a later stage.

    def accepts(self, item: Item) -> bool:
        # The next call might change the state that is still being iterated over.
        return not (self._stage.keeps_state and self.items) and super().accepts(item)

    def offer(self, item: Item) -> None:
        if item.future.settle_state == SUCCEEDED:
            elements, flow = item.future.settled_value, self.flow
            if is_iterable(elements):
                work = [item.future.fence, _arrays_in(elements), flow.consumer.origin]
                snapshots = Snapshots(None, self.may_be_written)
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
            self.end_call(item)
        if (work := item.device_work) and work.has_failed() and not reader.has_given_device_work:
            item.future = work
            ItemQueue.offer(self, item)
        elif reader.error is not None:
            item.future = failed(reader.error)
            ItemQueue.offer(self, item)
        elif item.is_complete or reader.has_given_device_work:
            self.flow.release(self.leave(item).sources)
        else:  # No element would tell of a fault in the call's work, so it waits as if dropped.
            item.future = carrying(SKIP, None)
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

    def move(self, now: float) -> None:
        super().move(now)
        reading = sum(i.is_complete for i in self.ready if i.reader and not i.reader.ready)
        self.meter.note(now, self.working + reading, self.done - reading)


class ExpandingReplicas(Expansion, Replicas):
    """A replica counts an item until its last element has left."""


def _is_queued(call: Future[Any], scheduler: Scheduler) -> bool:
    if isinstance(call, RunFuture) and (run := call.run):
        return not (run.threads or run.waits)
    return call in scheduler.ledger.queued


def _refuse(failure: Future[Any], item: Future[Any], consumer: Consumer) -> Future[Any]:
    return failure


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
