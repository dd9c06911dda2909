"""One pass of a source through a pipeline's stages.

There is no coordinator. Whichever thread brings news (a stage's result, a new item, a place that
the consumer has freed) moves all items on as far as they can go. If another thread is doing so,
it leaves that one a flag. So nobody waits for a lock, and a finalizer may end the flow.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import ref

from anabranch.devices import Device
from anabranch.devices.fence import Fence
from anabranch.devices.lease import origin_here
from anabranch.devices.pytorch import with_modes
from anabranch.devices.registry import has_streams
from anabranch.devices.threads import NO_THREAD, guarded
from anabranch.engine.errors import EngineClosed, InputError
from anabranch.engine.pipelines.progress import ProgressBar
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.pipelines.sources import AsyncSource, ListedSource, Signal, Source, SyncSource
from anabranch.engine.pipelines.stages import Consumer, Skip, Stage, Start
from anabranch.engine.runtime.scheduler import Scheduler, Work
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    ChangeSignal,
    Loop,
    ThreadState,
    completion_of,
    expedite,
    ready,
)

_SKIP = Skip.SKIP


class Item:
    __slots__ = ("ended", "future", "is_fatal", "number", "stage")

    def __init__(self, future: Future[Any], number: int | None, is_fatal: bool = False) -> None:
        self.future = future
        self.ended: Future[Any] | None = None  # Of a run whose value stays where it was made.
        self.number = number  # Its place in the source. None if a flush has made it.
        self.stage: Stage | None = None  # The one that `future` comes from.
        self.is_fatal = is_fatal  # Its error ends the loop, whatever `return_exceptions` says.

    def discard(self) -> None:
        future = self.future
        if self.stage is not None:  # A future that the source gave is not ours to cancel.
            future.cancel()
        if future.has_failed() and (self.stage is not None or self.is_fatal):
            future.settled_value.silence()  # The consumer has left, so it is no error to go unread.


class _StageQueue:
    """The items at one stage, oldest first."""

    __slots__ = ("completions", "device", "flush", "has_all", "items")

    def __init__(self, flush: Start | None = None) -> None:
        self.items: deque[Item] = deque()
        self.completions: list[Future[None]] = []  # Device work for items that have moved on.
        self.has_all = False  # No further item will come.
        self.flush = flush
        self.device: Device | None = None  # Where the last item's arrays lay.

    def load(self) -> int:
        if self.completions:
            self.completions = [work for work in self.completions if not work.settle_state]
        return len(self.items) + len(self.completions)

    def is_drained(self) -> bool:
        return self.has_all and not self.items  # In this order: the source's reader sets it last.


class _EventListener:
    """Hears of device events on a thread that must not block, so it passes the news on."""

    __slots__ = ("_flow",)
    is_waiter = True

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._flow.advance_elsewhere()


class Flow(Work):
    """It is a pending future until it is closed, which is how a closing engine reaches it."""

    is_waiter = False

    def __init__(
        self,
        scheduler: Scheduler,
        stages: Sequence[Stage],
        loop: Loop | None,
        return_exceptions: bool,
        progress: ProgressBar | None,
    ) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._stages = stages
        self._consumer = Consumer(loop, origin_here() if has_streams() else None)
        self._return_exceptions = return_exceptions
        self._progress = progress
        self._context = with_modes(copy_context())
        self._is_engines_own = scheduler.may_submit()
        self._reader = threading.current_thread()  # The last to have asked for an item.

        self._inbox = _StageQueue()
        self._queues = [self._inbox, *(_StageQueue(stage.flush) for stage in stages)]
        self._ready: deque[Item] = deque()  # These still count against the last stage.
        self._received = self._admitted = 0
        self._failed_at = -1  # The queue that an item which will end the loop has reached.
        self._is_finished = self._is_closed = False
        self._changed = Signal(partial(_news_of, ref(self)))
        self.is_expedited = False
        self._moving = guarded(threading.Lock())
        self._has_news = False
        self._event_listener: _EventListener | None = _EventListener(self)
        self.source: Source | None = None
        self.snapshots = Snapshots(stages)

    def start(self, items: Any) -> None:
        scheduler, (loop, origin) = self._scheduler, self._consumer
        scheduler.workers.require_thread()
        if type(items) in (list, tuple, range):
            self.source = ListedSource(scheduler, self, items, origin)
        elif hasattr(items, "__aiter__") and (loop is not None or not hasattr(items, "__iter__")):
            self.source = AsyncSource(scheduler, self, items, origin, loop or scheduler.own_loop())
        else:
            self.source = SyncSource(scheduler, self, items, origin)
        self.source.start()
        scheduler.register(self)
        self.advance()

    # The consumer's side

    def take(self) -> Item | Future[None] | None:
        """The next item, or what to wait for before asking again, or None at the end."""
        changed, is_finished, state = self._changed.next, self._is_finished, self.settle_state
        self._reader = threading.current_thread()
        if self._is_closed:
            return None
        try:
            item = self._ready.popleft()
        except IndexError:
            if is_finished:
                return self._finish_with(self._received)
            return Item(self, None, is_fatal=True) if state else changed
        if not item.is_fatal:
            if item.number is not None and (refusal := self._finish_with(item.number)):
                return refusal
            self._count(item)
            self.advance()
        return item

    def _finish_with(self, number: int) -> Item | None:
        """The stages are done with the items up to `number`. Returns a refusal, if there is one."""
        try:
            self.snapshots.finish(number)
        except InputError as error:
            return Item(_failed(error), None, is_fatal=True)
        return None

    def has_results(self) -> bool:
        return bool(self._ready)

    def close(self) -> None:
        """Stop the work, and let go of the results that were not taken."""
        self._is_closed = True
        self.cancel()
        self.advance()

    # The source's side

    def receive(self, item: Any, after: Fence | None) -> None:
        if isinstance(item, Future):
            future = item
        else:
            future = Future()
            future.settle_value(item, after)
        self._inbox.items.append(Item(future, self._received))
        self._received += 1
        if not future.settle_state:
            future.add_listener(self)
        self.advance()

    def receive_end(self, error: BaseException | None) -> None:
        if error is not None:
            self._inbox.items.append(Item(_failed(error), None, is_fatal=True))
        self._inbox.has_all = True
        self.advance()

    # Moving items on

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self.advance()

    def on_abandon(self) -> None:
        if self._progress:
            self._progress.stop()
        self.advance()

    def advance_elsewhere(self) -> None:
        # Not on a worker of the core budget: all of those may be busy with long stages.
        workers = self._scheduler.blocking_workers
        try:
            workers.require_thread()
        except NO_THREAD:
            workers = self._scheduler.workers
        workers.post(self.advance, self.is_expedited)

    def on_closing(self) -> None:
        self.advance()

    def on_exit(self) -> None:
        if self._reader is threading.main_thread() or not self._reader.is_alive():
            self.abandon(EngineClosed("the interpreter exited before the pipeline had finished"))

    def on_expedite(self) -> None:
        self.is_expedited = True

    def awaited(self) -> Iterable[Future[Any]]:
        """Of each stage the oldest item, so that expediting them leaves them in order."""
        awaited = list(self.source.awaited()) if self.source else []
        for queue in self._queues:
            with contextlib.suppress(IndexError):
                item = queue.items[0]
                if item.future.settle_state and item.future.fence:  # Its device work is queued.
                    awaited.append(item.future.device_completion())
                else:
                    awaited.append(item.ended or item.future)
            awaited += queue.completions
        return awaited

    def advance(self) -> None:
        scheduler = self._scheduler
        if scheduler.closing and not self.settle_state:
            if not self._is_engines_own:
                self.abandon(EngineClosed("the engine was closed before the pipeline had finished"))
            elif not scheduler.may_submit():  # Only its own threads may still submit.
                self.advance_elsewhere()
                return
        self._has_news = True
        while self._has_news:
            is_mine: list[bool] = []
            try:
                # Taken and noted in one step. Ctrl-C between the two would leave it locked.
                is_mine += map(self._moving.acquire, [False])
                if not is_mine[0]:
                    return
                self._has_news = False
                if self.settle_state:
                    self._wind_up()
                else:
                    self._context.run(self._move)
            except Exception as error:
                self.abandon(error)
            finally:
                if is_mine and is_mine[0]:
                    self._moving.release()

    def _move(self) -> None:
        """From the last stage back, so that each finds the room that the next one has made."""
        queues, last = self._queues, len(self._stages)
        self._deliver(queues[last])
        for position in range(last, 0, -1):
            if position <= self._failed_at:
                return
            stage, queue = self._stages[position - 1], queues[position]
            room = stage.depth - queue.load() - (len(self._ready) if position == last else 0)
            while (item := self._head(position - 1)) and room > 0:
                self._leave(queues[position - 1])
                self._enter(position, stage.start, item, self._consumer)
                room -= 1
            if not queue.has_all and queues[position - 1].is_drained():
                self._finish(position, room)
        assert self.source is not None
        self.source.allow(self._admitted + room)
        for future in self.awaited() if self.is_expedited else ():
            expedite(future)

    def _deliver(self, queue: _StageQueue) -> None:
        has_changed = False
        while (item := self._head(len(self._stages))) and self._has_completed(item):
            self._leave(queue)
            self._ready.append(item)
            has_changed = True
        if queue.is_drained() and not self._is_finished:
            self._is_finished = has_changed = True
        if has_changed:
            self._changed.fire()

    def _head(self, position: int) -> Item | None:
        """A queue's oldest item, if it may move on. Those that were dropped go here."""
        queue = self._queues[position]
        while queue.items:
            item = queue.items[0]
            if not item.future.settle_state:
                return item if item.ended and item.ended.settle_state else None
            if item.future.settle_state != SUCCEEDED:
                self._judge(item, position)
                return item
            if item.future.settled_value is not _SKIP:
                return item
            if not self._has_completed(item):  # Nobody after us would hear of a fault in its work.
                return None
            if item.future.settle_state == SUCCEEDED:
                self._count(item)
                self._leave(queue)
                self._has_news = True
        return None

    def _has_completed(self, item: Item) -> bool:
        """Whether its device work has ended. A fault in that work becomes the item's error."""
        if item.future.fence is None:
            return True
        completion = item.future.device_completion()
        if not self._has_fired(completion):
            return False
        if completion.has_failed():
            item.future = completion
            item.is_fatal = not self._return_exceptions
        return True

    def _has_fired(self, completion: Future[None]) -> bool:
        if listener := self._event_listener:
            completion.listen_if_pending(listener)
        return completion.done()

    def _leave(self, queue: _StageQueue) -> None:
        item = queue.items.popleft()
        if queue is self._inbox:
            self._admitted += 1
        elif not self._has_fired(completion := completion_of(item.future.for_device_run().fence)):
            queue.completions.append(completion)

    def _enter(self, position: int, start: Start, item: Item, consumer: Consumer) -> None:
        """An item that has failed is not worked on, but keeps its place in the line."""
        stages = self._stages
        self._queues[position].items.append(item)
        item.ended = None
        if not item.future.has_failed():
            item.stage = stages[position - 1]
            if len(homes := item.future.fence.homes() if item.future.fence else []) == 1:
                self._queues[position].device = homes[0]
            try:
                item.future = start(item.future, consumer)
            except Exception as error:
                item.future = _failed(error)
            if position == 1 and self.source and item.number is not None:
                self.source.note_start(item.number, item.future)
            if position < len(stages) and (expect := stages[position].expect):
                item.ended = expect(item.future)
        (item.ended or item.future).add_listener(self)

    def _finish(self, position: int, room: int) -> None:
        queue = self._queues[position]
        if queue.flush:
            if queue.items or room <= 0:
                return
            loop, origin = self._consumer
            if queue.device is not None:  # It is one more call, and runs where the last did.
                origin = (origin or Fence()).but(device=queue.device)
            self._enter(position, queue.flush, Item(ready(None), None), Consumer(loop, origin))
        queue.has_all = self._has_news = True

    def _judge(self, item: Item, position: int) -> None:
        """If a failed item will end the loop, stop what is behind it, and flush nothing."""
        error = item.future.settled_value.restore()
        is_items_own = isinstance(error, Exception) and not isinstance(error, EngineClosed)
        if self._return_exceptions and is_items_own and not item.is_fatal:
            return
        item.is_fatal, self._failed_at = True, position
        assert self.source is not None
        self.source.close()
        for queue in self._queues:
            queue.flush = None
        for earlier in self._queues[:position]:
            self._discard(earlier.items)
        self._discard(self._queues[position].items, keep=item)

    def _count(self, item: Item) -> None:
        if self._progress and item.number is not None:
            self._progress.advance()

    def _wind_up(self) -> None:
        """Called again for whatever arrives late."""
        if self.source:
            self.source.close()
        for queue in self._queues:
            self._discard(queue.items)
        if self._is_closed:
            self._discard(self._ready)
        self._event_listener = None
        self._scheduler.pending.pop(self, None)
        self._changed.fire()

    def _discard(self, items: deque[Item], keep: Item | None = None) -> None:
        """Newest first, or cancelling one would let the next take its turn."""
        with contextlib.suppress(IndexError):
            while items[-1] is not keep:
                item = items.pop()
                item.future.done_listeners.pop(self, None)
                item.discard()


def _news_of(flow: Callable[[], Future[Any] | None]) -> Future[None]:
    """Weakly, or the flow and its signal would form a cycle."""
    return ChangeSignal(subject) if (subject := flow()) else Future()


def _failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.settle_error(error)
    return future
