"""One pass of some sources through a pipeline's stages.

There is no coordinator. Whichever thread brings news (a stage's result, a new item, a place that
the consumer has freed) moves all items on as far as they can go. If another thread is doing so,
it leaves that one a flag. So nobody waits for a lock, and a finalizer may end the flow.
"""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any
from weakref import ref

from anabranch.devices.lease import origin_here
from anabranch.devices.pytorch import with_modes
from anabranch.devices.registry import has_streams
from anabranch.devices.threads import INTERRUPTS, NO_THREAD, guarded
from anabranch.engine.errors import EngineClosed, InputError
from anabranch.engine.pipelines.branches import Branches
from anabranch.engine.pipelines.inboxes import Inbox
from anabranch.engine.pipelines.items import Item, Relay, SourceItem, failed
from anabranch.engine.pipelines.lines import build_queues
from anabranch.engine.pipelines.progress import ProgressBar
from anabranch.engine.pipelines.queues import ItemQueue, StageQueue, take
from anabranch.engine.pipelines.sources import Signal, Source
from anabranch.engine.pipelines.stages import BatchStage, Consumer, Stage, labelled
from anabranch.engine.runtime.meters import LEAST_QUEUEING_SECONDS, Meter
from anabranch.engine.runtime.scheduler import Scheduler, Work
from anabranch.futures import Future, after
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    ChangeSignal,
    Loop,
    current_priority,
    expedite,
    priorities_in_use,
    promote,
)

_DEEP = 256


@dataclass(slots=True)
class Counts:
    """How the items of a flow have ended. It outlives the flow, and holds nothing of it."""

    meters: Sequence[Meter]  # The source's, the stages' and the consumer's.
    finished: int = 0
    failed: int = 0
    dropped: int = 0
    cancelled: int = 0
    is_final: bool = False


class Flow(Work):
    """It is a pending future until it is closed, which is how a closing engine reaches it."""

    def __init__(
        self,
        scheduler: Scheduler,
        stages: Sequence[Stage],
        items: Any,
        counts: Counts,
        loop: Loop | None,
        *,
        ordered: bool,
        return_exceptions: bool,
        progress: ProgressBar | None,
        priority: int,
    ) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.consumer = Consumer(loop, origin_here() if has_streams() else None)
        self.return_exceptions = return_exceptions
        self.counts = counts
        self.progress = progress
        self.work_priority = priority
        self._context = with_modes(copy_context())
        self._is_engines_own = scheduler.may_submit()
        self._reader = threading.current_thread()  # The last to have asked for an item.

        self._ready: deque[Item] = deque()  # For the consumer.
        self._is_finished = self._is_closed = False
        self._error: BaseException | None = None  # The source's.
        self._changed = Signal(partial(_news_of, ref(self)))
        self.is_expedited = False
        self._moving = guarded(threading.Lock())
        self.has_news = False
        self.news: deque[Item] = deque()  # Those whose future or device work has ended.
        self.late_starts: deque[Callable[[], None]] = deque()  # For when all queues have moved.
        self._moved_at = perf_counter()
        self.sources: dict[Source, None] = {}
        self._lacks_items = False  # Whether the first stage is waiting for the source.
        self._unread = 0  # Of the results, when they were last counted.
        # A plain dict is quicker, but finds its first key by passing over all the deleted ones.
        sizes = [s.size if isinstance(s, BatchStage) else s.capacity for _, s in labelled(stages)]
        self.dict_type = OrderedDict if max(sizes) >= _DEEP else dict
        self._queues: list[StageQueue] = build_queues(self, stages, items, ordered)
        self._snapshots = [q.snapshots for q in self.queues() if isinstance(q, Inbox)]

    def start(self) -> None:
        self.scheduler.register(self)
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
                return self._last_item()
            return Item(self, None, is_fatal=True) if state else changed
        if item.is_fatal:
            return item
        if item.sources:
            try:
                for source in item.sources:
                    self._finish(source)
                    source.inbox.snapshots.settle()
            except InputError as error:
                return _fatal(error)
        self.advance()
        return item

    def _last_item(self) -> Item | None:
        error, self._error = self._error, None
        if error is not None:
            return _fatal(error)
        try:
            for snapshots in self._snapshots:
                snapshots.finish(None)
                snapshots.settle()
        except InputError as refusal:
            return _fatal(refusal)
        return None

    def has_results(self) -> bool:
        return bool(self._ready)

    def close(self) -> None:
        """Stop the work, and let go of the results that were not taken."""
        self._is_closed = True
        self.cancel()
        self.advance()

    # The queues' side

    def start_timer(self, seconds: float) -> Future[None]:
        """The items are moved on when it completes."""
        (timer := after(seconds)).add_listener(Relay(self))
        return timer

    def let_go_of(self, item: Item) -> None:
        """A stage has dropped it."""
        self.has_news = True
        if item.part_of is None:
            self.counts.dropped += 1
            self.release(item.sources)
        elif isinstance(branches := item.part_of[0].queue, Branches):
            branches.receive(item)

    def release(self, sources: Sequence[SourceItem]) -> None:
        for source in _unheld(sources):
            self._finish(source)
            if source.inbox.is_retired:  # Otherwise that is left to its reader, which may block.
                source.inbox.snapshots.settle()

    def _finish(self, source: SourceItem) -> None:
        source.inbox.snapshots.finish(source.number)
        if self.progress and source.inbox.is_counted:
            self.progress.advance()

    # For any thread

    def queues(self) -> Iterator[ItemQueue]:
        for queue in (*(first.before for first in self._queues[:1]), *self._queues):
            yield from queue.walk()

    def contents(self) -> list[Item]:
        return [*self._ready.copy(), *(i for queue in self.queues() for i in queue.contents())]

    def awaited(self) -> Iterable[Future[Any]]:
        return [future for queue in self.queues() for future in queue.awaited()]

    def on_abandon(self) -> None:
        if self.progress:
            self.progress.stop()
        self.advance()

    def on_closing(self) -> None:
        self.advance()

    def on_exit(self) -> None:
        if self._reader is threading.main_thread() or not self._reader.is_alive():
            self.abandon(EngineClosed("the interpreter exited before the pipeline had finished"))

    def on_expedite(self) -> None:
        self.is_expedited = True

    # Moving items on

    def advance_elsewhere(self) -> None:
        # Not on a worker of the core budget: all of those may be busy with long stages.
        workers = self.scheduler.blocking_workers
        try:
            workers.require_thread()
        except NO_THREAD:
            workers = self.scheduler.workers
        workers.post(self.advance, self.is_expedited, self.work_priority)

    def advance(self) -> None:
        scheduler = self.scheduler
        if scheduler.closing and not self.settle_state:
            if not self._is_engines_own:
                self.abandon(EngineClosed("the engine was closed before the pipeline had finished"))
            elif not scheduler.may_submit():  # Only its own threads may still submit.
                self.advance_elsewhere()
                return
        self.has_news = True
        try:
            while self.has_news:
                is_mine: list[bool] = []
                try:
                    # Taken and noted in one step. Ctrl-C between the two would leave it locked.
                    is_mine += map(self._moving.acquire, [False])
                    if not is_mine[0]:
                        return
                    self.has_news = False
                    if self.settle_state:
                        self._wind_up()
                    else:
                        self._context.run(self._move)
                except Exception as error:
                    self.abandon(error)
                finally:
                    if is_mine and is_mine[0]:
                        self._moving.release()
        except INTERRUPTS as interrupt:  # An item may have been left between two queues.
            if not self.abandon(interrupt):
                self.advance()
            raise

    def _move(self) -> None:
        """From the last stage back, so that each finds the room that the next one has made."""
        if priorities_in_use and self.work_priority != current_priority.get():
            self._pass_priority_on()
        news, queues, now = self.news, self._queues, perf_counter()
        still, self._moved_at = now - self._moved_at, now
        if still > LEAST_QUEUEING_SECONDS and self.scheduler.workers.idle() < 0:
            for part in self.queues():
                part.discount_queueing(still)
        while news:
            if holder := (item := news.popleft()).queue:
                holder.hear(item)
        if (last := queues[-1]).is_stirred or self._unread != len(self._ready):
            self._deliver(last, now)
        for queue in reversed(queues):
            before = queue.before
            if queue.is_stirred or (
                before.is_stirred and (queue.free or before.has_all or before.is_watchful)
            ):
                queue.move(now)
        while self.late_starts:
            self.late_starts.popleft()()
        lacks_items = queue.free > 0 and before.is_lacking()
        if lacks_items is not self._lacks_items:
            self._lacks_items = lacks_items
            self.counts.meters[0].note(now, lacks_items, 0)
        if self.is_expedited:
            for future in self.awaited():
                expedite(future)

    def _pass_priority_on(self) -> None:
        """To the calls that have been started, and through this context to all later ones."""
        current_priority.set(level := self.work_priority)
        for queue in self.queues():
            for item in queue.items:
                promote(item.future, level)

    def _deliver(self, last: StageQueue, now: float) -> None:
        ready, counts, has_changed = self._ready, self.counts, False
        if last.is_reader:
            last.want(last.capacity - len(ready))
        while last.ready and len(ready) < last.capacity and (item := last.head(_is_deliverable)):
            item = take(item)
            if item.sources:
                item.sources = _unheld(item.sources)
            if item.future.settle_state == SUCCEEDED:
                counts.finished += 1
            else:
                counts.failed += 1
            ready.append(item)
            has_changed = True
        if more := len(ready) - self._unread:  # They still count against the last stage.
            self._unread += more
            last.free -= more
            last.done += more
            last.is_stirred = True
            if self._unread in (0, more):
                counts.meters[-1].note(now, self._unread, 0)
        if last.has_all and last.is_drained() and not self._is_finished:
            self._error = last.error
            self._is_finished = has_changed = True
        if has_changed:
            self._changed.fire()

    def _wind_up(self) -> None:
        """It may be repeated."""
        for queue in (*(first.before for first in self._queues[:1]), *self._queues):
            queue.stop()
        self._queues = []  # They refer to us in turn.
        self.news.clear()
        self.late_starts.clear()
        with contextlib.suppress(IndexError):
            while self._is_closed:
                self._ready.pop().discard()
        if not self.counts.is_final:
            now = perf_counter()
            for meter in self.counts.meters:
                meter.stop(now)
            self.counts.is_final = True
        self.scheduler.pending.pop(self, None)
        self._changed.fire()


def _is_deliverable(item: Item) -> bool:
    return item.is_complete or item.future.has_failed()


def _unheld(sources: Sequence[SourceItem]) -> list[SourceItem]:
    """One holder of each has left the pipeline. Returns those that have no other."""
    unheld = []
    for source in sources:
        source.holders -= 1
        if not source.holders:
            unheld.append(source)
    return unheld


def _fatal(error: BaseException) -> Item:
    return Item(failed(error), None, is_fatal=True)


def _news_of(flow: Callable[[], Future[Any] | None]) -> Future[None]:
    """Weakly, or the flow and its signal would form a cycle."""
    return ChangeSignal(subject) if (subject := flow()) else Future()
