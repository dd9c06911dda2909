"""Where items come into a flow: from one source, or from several that are merged or zipped."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from anabranch.devices import CPU
from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease
from anabranch.engine.pipelines.items import NO_FUTURE, Item, SourceItem, join, sources_of
from anabranch.engine.pipelines.queues import Accepts, ItemQueue, take
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.pipelines.sources import AsyncSource, ListedSource, Source, SyncSource
from anabranch.engine.pipelines.stages import SKIP
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, priorities_in_use, promote

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow

# Once one of a zip's sources has ended: how long those before it have to raise, as they would in a
# plain `zip`. They may also be blocked for ever.
LAST_READ_SECONDS = 1.0


class Inbox(ItemQueue):
    """The items that have been read from one iterable. Its reader calls the `receive` methods."""

    is_reader = True

    def __init__(
        self, flow: Flow, in_order: bool, items: Any, snapshots: Snapshots, origin: Fence | None
    ) -> None:
        super().__init__(flow, in_order)
        self.snapshots = snapshots
        self.is_listed = type(items) in (list, tuple, range)
        self.is_counted = False  # By the progress bar.
        self.is_alone = False  # Whether it is the flow's only source.
        self.merged_news: deque[ItemQueue] | None = None  # Where it tells a merge of a change.
        self.parent: Item | None = None  # The item that these are the elements of.
        self.has_given_device_work = self.is_retired = False
        self._unopened = (items, origin)
        self._source: Source | None = None
        self._arrivals: deque[Future[Any]] = deque()
        self._admitted = 0

    def _open(self) -> Source:
        (items, origin), self._unopened = self._unopened, (None, None)
        scheduler, loop = self.flow.scheduler, self.flow.consumer.loop
        if self.is_listed:
            return ListedSource(scheduler, self, items, origin)
        if hasattr(items, "__aiter__") and (loop is not None or not hasattr(items, "__iter__")):
            lease = None
            if self.parent and origin and origin.device not in (None, CPU):
                # It is the rest of a call on that device, and so needs its streams.
                with Lease(origin, device=origin.device) as lease:
                    origin = None
            return AsyncSource(scheduler, self, items, origin, loop or scheduler.own_loop(), lease)
        return SyncSource(scheduler, self, items, origin)

    def receive(self, item: Any, after: Fence | None) -> None:
        if isinstance(item, Future):
            future = item
        else:
            future = Future()
            future.settle_value(item, after)
        self._arrivals.append(future)
        if not self.is_listed:  # Otherwise this is inside `want`.
            self._tell_merge()
            self.flow.advance()

    def receive_end(self, error: BaseException | None) -> None:
        self.error = error
        self.has_all = True
        self._tell_merge()
        self.flow.advance()

    def _tell_merge(self) -> None:
        if (news := self.merged_news) is not None:
            news.append(self)

    def hear(self, item: Item) -> None:
        super().hear(item)
        self._tell_merge()

    def want(self, room: int) -> None:
        if self.is_closed:
            return
        if not self.has_all:
            try:
                if self._source is None:
                    source = self._source = self._open()
                    self.flow.sources[source] = None
                    source.start()
                self._source.allow(self._admitted - len(self.items) + room)
            except Exception as error:
                self.receive_end(error)
        while self._arrivals and not self.is_closed:
            self._admit(self._arrivals.popleft())

    def _admit(self, future: Future[Any]) -> None:
        item = Item(future, self._admitted)
        if self.is_counted or self.snapshots.needs_end_of(self._admitted):
            item.sources = [SourceItem(self, self._admitted)]
        self._admitted += 1
        if parent := self.parent:
            item.number, item.sources = parent.number, [*item.sources, *parent.sources]
            for source in parent.sources:
                source.holders += 1
            self.has_given_device_work |= bool(future.fence and future.fence.events)
        self.add(item)
        if future.settle_state == SUCCEEDED and not (future.fence or future.settled_value is SKIP):
            self.ready[item], item.is_complete = None, True  # What `hear` would come to.
        elif future.settle_state:
            self.hear(item)
        else:
            self.watch(item)
            if priorities_in_use:
                promote(future, self.flow.work_priority)

    def leave(self, item: Item) -> Item:
        if not self.is_alone:  # It was allowed less than all the room, or its end is waited for.
            self.flow.has_news = True
        return super().leave(item)

    def is_drained(self) -> bool:
        return super().is_drained() and not self._arrivals  # Its reader sets `has_all` last.

    def note_start(self, number: int, result: Future[Any]) -> None:
        assert self._source is not None
        self._source.note_start(number, result)

    def retire(self) -> None:
        """It has been drained, and from here on its reader passes back no writes."""
        self.is_retired, self.parent = True, None
        if self._source:
            del self.flow.sources[self._source]
        self.snapshots.settle()

    def close(self) -> None:
        super().close()
        self._unopened, self.parent, self.merged_news = (None, None), None, None
        self._arrivals.clear()
        if self._source:
            self._source.close()

    def awaited(self) -> Iterable[Future[Any]]:
        return [*(self._source.awaited() if self._source else ()), *super().awaited()]


class _Combination(ItemQueue):
    is_reader = is_watchful = True

    def __init__(self, flow: Flow, in_order: bool, parts: Iterable[ItemQueue]) -> None:
        super().__init__(flow, in_order)
        self._parts = dict.fromkeys(parts)

    def _end(self, error: BaseException | None) -> None:
        self.error = error
        self.has_all = self.flow.has_news = True
        for part in self._parts:
            part.stop()

    def close(self) -> None:
        super().close()
        self._end(None)

    def inner(self) -> list[ItemQueue]:
        return list(self._parts)


class Merge(_Combination):
    """It holds nothing itself. Its sources take turns, so that a quick one starves no other.

    It looks only at those that have news, since there may be thousands.
    """

    def __init__(self, flow: Flow, in_order: bool, parts: Iterable[ItemQueue]) -> None:
        super().__init__(flow, in_order, parts)
        self._news = deque(self._parts)
        self._nested = [part for part in self._parts if not isinstance(part, Inbox)]
        self._offering: dict[ItemQueue, None] = {}  # Those with an item, in the order of turns.
        for part in self._parts:
            if isinstance(part, Inbox):
                part.merged_news = self._news

    def want(self, room: int) -> None:
        self._news += self._nested
        while self._news and not self.has_all:
            if (part := self._news.popleft()) not in self._parts:
                continue
            part.want(max(room // len(self._parts), 1))
            if part.ready:
                self._offering[part] = None
            elif part.is_drained():
                del self._parts[part]
                if part.error is not None or not self._parts:
                    self._end(part.error)
        self._show_next()

    def _show_next(self) -> None:
        self.ready = next((part.ready for part in self._offering if part.ready), {})

    def head(self, accepts: Accepts = None) -> Item | None:
        for part in self._offering:
            if item := part.head(accepts):
                del self._offering[part]
                self._news.append(part)
                self._show_next()
                self.flow.has_news = True
                return item
        return None

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        self._news.clear()

    def is_lacking(self) -> bool:
        return not self.has_all and all(part.is_lacking() for part in self._offering)


class Zip(_Combination):
    """It takes an item from each source as soon as that has one, and so begins one tuple early."""

    def __init__(self, flow: Flow, in_order: bool, parts: Iterable[ItemQueue]) -> None:
        super().__init__(flow, in_order, parts)
        self._next: list[Item | None] = [None] * len(self._parts)
        self._number = 0
        self._timer: Future[Any] | None = None

    def want(self, room: int) -> None:
        while not self.has_all:
            needed = room - len(self.items)
            for position, part in enumerate(self._parts):
                part.want(needed - bool(self._next[position]))
                if needed > 0 and not self._next[position] and (item := part.head()):
                    self._next[position] = take(item)
                if isinstance(part, Inbox) and part.is_listed and part.has_all:
                    # As in a plain `zip`, the later sources keep what would find no partner.
                    needed = min(needed, len(part.items) + bool(self._next[position]))
            if not all(self._next):
                if room > len(self.items):  # Otherwise no source has been asked for its next item.
                    self._end_if_exhausted()
                return
            members = list(filter(None, self._next))
            self._next = [None] * len(members)
            self.add(whole := Item(NO_FUTURE, self._number, sources=sources_of(members)))
            self._number += 1
            join(whole, members, tuple)
            self.hear(whole)

    def _end_if_exhausted(self) -> None:
        lacking = [part for part, item in zip(self._parts, self._next, strict=True) if not item]
        if not (ended := next((part for part in lacking if part.is_drained()), None)):
            return
        if ended is lacking[0] or (self._timer and self._timer.settle_state):
            self._end(ended.error)
        elif self._timer is None:
            self._timer = self.flow.start_timer(LAST_READ_SECONDS)

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        self._next = []
        if self._timer:
            self._timer.cancel()

    def awaited(self) -> Iterable[Future[Any]]:
        return [*super().awaited(), *filter(None, [self._timer])]
