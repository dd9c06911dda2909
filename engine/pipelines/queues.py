"""What all the parts of a flow share: holding a bounded number of items, and handing them on.

Each queue takes from the one before it, when it has room. Only the thread that is moving the flow
changes a queue. Others read it by copying a dict, which is atomic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from anabranch.engine.errors import EngineClosed
from anabranch.engine.pipelines.items import NO_FUTURE, Item, Relay
from anabranch.engine.pipelines.stages import SKIP
from anabranch.engine.runtime.meters import Meter
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, completion_of

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow

Accepts: TypeAlias = Callable[[Item], bool] | None
Expect: TypeAlias = Callable[[Future[Any]], Future[Any] | None] | None

_NO_WORK = completion_of(None)


class ItemQueue:
    """The items at one place in a flow. By itself, it is the entrance of a branch."""

    is_reader = False  # Whether it must be told, by `want`, how many items there is room for.
    is_watchful = False  # Whether it has more to look after than its own items.
    counts_device_work = False  # Whether an item that has left counts until that has finished.

    def __init__(self, flow: Flow, in_order: bool) -> None:
        self.flow = flow
        self.in_order = in_order  # Whether items leave as they came, or as they are ready.
        self.before: ItemQueue | None = None
        self.expect: Expect = None  # The next stage's.
        self.items: dict[Item, None] = flow.dict_type()  # Oldest first.
        self.ready: dict[Item, None] = flow.dict_type()  # Those that have a result.
        self.on_device: dict[Item, None] = {}  # Those with unfinished device work, here or gone on.
        self.free = 0  # Places, where it has a limit.
        self.working = self.done = 0  # The items that it works on, and the results that it holds.
        self.is_stirred = True  # Whether it, or the next queue, may have something to do.
        self.meter: Meter | None = None
        self.has_all = False  # No further item will come.
        self.is_closed = False  # It takes no more, since the loop is to end early.
        self.error: BaseException | None = None  # The source's, which comes after all items.

    # For the next queue

    def want(self, room: int) -> None:
        raise NotImplementedError

    def head(self, accepts: Accepts = None) -> Item | None:
        """The item to move on next. Whoever is given one must `take` it."""
        ready = self.ready
        for item in self.items if self.in_order else ready:
            if item in ready and (accepts is None or accepts(item)):
                return item
            if self.in_order:
                break
        return None

    def candidates(self) -> Iterable[Item]:
        """Those whose turn it is, and that have a result."""
        if self.in_order:
            return filter(self.ready.__contains__, islice(self.items, 1))
        return self.ready

    def leave(self, item: Item) -> Item:
        """Returns the item, or one that goes on in its place while the device is working on it."""
        del self.items[item], self.ready[item]
        self.is_stirred = True
        if item.is_complete:
            self.free += 1
            self.done -= 1
            item.queue = item.ended = item.device_work = None
            item.is_complete = False
            return item
        self.free += not self.counts_device_work
        successor = item.successor = Item(
            item.future, item.number, item.label, item.sources, item.part_of, item.is_fatal
        )
        successor.is_input_pending = True
        item.future, item.ended = NO_FUTURE, None
        return successor

    def is_drained(self) -> bool:
        return self.has_all and not (self.items or self.is_closed)

    def is_lacking(self) -> bool:
        """Whether it has yet to get the next item that it will give."""
        return not (any(self.candidates()) or self.is_drained())

    def discount_queueing(self, seconds: float) -> None:
        """No item has moved for that long, and the workers are all taken."""

    # An item's stay

    def add(self, item: Item) -> None:
        item.queue = self
        self.items[item] = None
        self.free -= 1
        self.working += not item.is_input_pending

    def watch(self, item: Item) -> None:
        """It has been given its future."""
        if self.expect and (ended := self.expect(item.future)):
            item.ended = ended
            ended.add_listener(item)
        else:
            item.future.add_listener(item)

    def hear(self, item: Item) -> None:
        """Its future or its device work may have ended. This can be repeated."""
        self.is_stirred = True
        if item.is_complete:
            return
        if (work := item.device_work) is None:
            future = item.future
            if not future.settle_state:
                if not (item.ended and item.ended.settle_state):
                    return
                future = future.for_device_run()
                if future.settle_state == SUCCEEDED and future.settled_value is SKIP:
                    item.ended = None  # No later run will take over its checks.
                    item.future.add_listener(item)
                    return
            work = item.device_work = _NO_WORK if future.fence is None else _work_of(future)
            if not work.settle_state:
                self.on_device[item] = None
                work.listen_if_pending(Relay(self.flow, item))
            if future.settle_state != SUCCEEDED or future.settled_value is not SKIP:
                self.offer(item)
        if work.settle_state:
            self.complete(item, work)

    def offer(self, item: Item) -> None:
        self.ready[item] = None
        if item.future.settle_state > SUCCEEDED:
            self._judge(item)

    def complete(self, item: Item, work: Future[Any]) -> None:
        item.is_complete = True
        if item.is_input_pending:
            item.is_input_pending = False
        else:
            self.working -= 1
        if (meter := self.meter) and item.label is meter.name:  # Or it has only passed through.
            if item.future.settle_state > SUCCEEDED or work.settle_state > SUCCEEDED:
                meter.failed += 1
            else:
                meter.finished += 1
        if self.on_device:
            self.on_device.pop(item, None)
        if successor := item.successor:
            self.free += self.counts_device_work
            item.queue = item.successor = None
            if successor.is_input_pending:
                successor.is_input_pending = False
                if successor.queue:
                    successor.queue.working += 1
                    successor.queue.is_stirred = True
            return
        self.done += 1
        if work is not _NO_WORK and work.has_failed():
            if item.future.settle_state == SUCCEEDED and not item.reader:
                item.future = work  # The fault becomes the item's error.
                ItemQueue.offer(self, item)
        elif item not in self.ready:  # Only now, or nobody would hear of a fault in its work.
            self.drop(item)

    def drop(self, item: Item) -> None:
        self.ready[item] = None
        self.flow.let_go_of(self.leave(item))

    # Ending early

    def _judge(self, item: Item) -> None:
        """If a failed item will end the loop, stop what is behind it, and flush nothing."""
        error = item.future.settled_value.restore()
        is_items_own = isinstance(error, Exception) and not isinstance(error, EngineClosed)
        if self.flow.return_exceptions and is_items_own and not item.is_fatal:
            return
        item.is_fatal = True
        earlier, queue = [], self.before
        while queue:
            earlier.append(queue)
            queue = queue.before
        for queue in reversed(earlier):
            queue.stop()
        self.close()
        for other in reversed(list(self.items)):
            if self.in_order and other is item:
                break
            if self.in_order or other not in self.ready:
                self.discard(other)

    def close(self) -> None:
        self.is_closed = True

    def stop(self) -> None:
        """Close it, and cancel all that it holds."""
        self.close()
        for queue in self.inner():
            queue.stop()
        for item in reversed([*self.items]):  # Or cancelling one would let the next take its turn.
            self.discard(item)
        for item in list(self.on_device):
            self.discard(item)

    def discard(self, item: Item) -> None:
        self.is_stirred = True
        self.flow.counts.cancelled += item in self.items and not item.part_of
        if item.is_complete:
            self.done -= 1
        elif not item.is_input_pending:
            self.working -= 1
        for holder in (self.items, self.ready, self.on_device):
            holder.pop(item, None)
        item.discard()

    # For any thread

    def inner(self) -> Iterable[ItemQueue]:
        """The queues that are a part of it."""
        return ()

    def walk(self) -> Iterator[ItemQueue]:
        yield self
        for queue in self.inner():
            yield from queue.walk()

    def contents(self) -> list[Item]:
        return list(self.items)

    def awaited(self) -> Iterable[Future[Any]]:
        """Only the oldest item, so that expediting leaves the items in order."""
        unfinished = [item for item in list(self.items) if self.in_order or item not in self.ready]
        awaited = [item.ended or item.future for item in unfinished[:1]]
        awaited += [work for item in list(self.on_device) if (work := item.device_work)]
        return [future for future in awaited if future is not NO_FUTURE]


class StageQueue(ItemQueue):
    """A queue that takes items from `before`."""

    before: ItemQueue

    def __init__(
        self, flow: Flow, in_order: bool, before: ItemQueue, capacity: int, meter: Meter | None
    ) -> None:
        super().__init__(flow, in_order)
        self.before = before
        self.capacity = self.free = capacity
        self.meter = meter
        self.is_choosy = False  # Whether `accepts` has a say.
        # Behind replicas, items that wait for one slow device could otherwise take all its places.
        self.keeps_last_place = False

    def accepts(self, item: Item) -> bool:
        return not self.keeps_last_place or item.is_complete or self.free > 1

    def enter(self, item: Item) -> None:
        """Begin work on an item that has not failed."""
        raise NotImplementedError

    def finish(self) -> bool:
        """After its last item has come: make any further one. Returns False to be called again."""
        return True

    def move(self, now: float) -> None:
        before, has_changed, self.is_stirred = self.before, self.is_stirred, self.is_watchful
        if not (self.has_all or self.is_closed):
            if before.is_reader:
                before.want(self.free)
            while self.free > 0 and before.ready:
                if not (item := before.head(self.accepts if self.is_choosy else None)):
                    break
                item, has_changed = take(item), True
                if item.future.settle_state > SUCCEEDED:  # It only keeps its place in the line.
                    self.add(item)
                    self.watch(item)
                else:
                    self.enter(item)
            if before.has_all and before.is_drained():
                self.error = before.error
                if self.error is not None or self.finish():
                    self.has_all = self.is_stirred = self.flow.has_news = True
        if has_changed and self.meter:
            self.meter.note(now, self.working, self.done)


def take(item: Item) -> Item:
    """Out of its queue, which may lie inside the one whose `head` gave it."""
    assert item.queue is not None
    return item.queue.leave(item)


def _work_of(future: Future[Any]) -> Future[Any]:
    is_good = future.settle_state == SUCCEEDED
    return future.device_completion() if is_good else completion_of(future.fence)
