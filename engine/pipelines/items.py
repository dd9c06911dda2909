"""What moves through a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anabranch.devices.fence import merge_fences
from anabranch.engine.pipelines.stages import SKIP, carrying
from anabranch.futures import Future
from anabranch.futures.lowlevel import ThreadState

if TYPE_CHECKING:
    from anabranch.engine.pipelines.flow import Flow
    from anabranch.engine.pipelines.inboxes import Inbox
    from anabranch.engine.pipelines.queues import ItemQueue

NO_FUTURE: Future[Any] = Future()  # Of an item that has handed its own on, or has none yet.


@dataclass(slots=True, eq=False)
class SourceItem:
    """An item as it was read, where a progress bar or a copied buffer needs to know of its end."""

    inbox: Inbox
    number: int
    holders: int = 1  # The items that have come of it, and are still in the pipeline.


class Item:
    """It listens to its own future, and passes the news to whoever is moving the flow."""

    __slots__ = (
        "device_work",
        "ended",
        "future",
        "is_complete",
        "is_fatal",
        "is_input_pending",
        "label",
        "number",
        "part_of",
        "queue",
        "reader",
        "shared",
        "sources",
        "successor",
    )
    is_waiter = False

    def __init__(
        self,
        future: Future[Any],
        number: int | None,
        label: str | None = None,
        sources: Sequence[SourceItem] = (),
        part_of: tuple[Item, int] | None = None,
        is_fatal: bool = False,
    ) -> None:
        self.future = future
        self.number = number  # Its place in its source. None if a flush has made it.
        self.label = label  # Of the stage that `future` comes from.
        self.sources = sources
        self.part_of = part_of  # Inside a branch: the item that was sent through all, and which.
        self.is_fatal = is_fatal  # Its error ends the loop, whatever `return_exceptions` says.
        self.is_input_pending = False  # The stage before has device work for it yet to finish.

        # The rest is about its stay in one queue.
        self.queue: ItemQueue | None = None
        self.ended: Future[Any] | None = None  # An earlier sign that the next stage can start.
        self.device_work: Future[Any] | None = None  # Known once it has a result.
        self.is_complete = False  # That has finished too.
        self.successor: Item | None = None  # What went on in its place before then.
        self.reader: Inbox | None = None  # Of its elements.
        self.shared: Future[Any] | None = None  # What branches were given, if one may write to it.

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if queue := self.queue:
            flow = queue.flow
            flow.news.append(self)
            flow.advance()

    def discard(self) -> None:
        future, self.future, self.queue, self.shared = self.future, NO_FUTURE, None, None
        (self.ended or future).done_listeners.pop(self, None)
        if self.label is not None:  # A future that the source gave is not ours to cancel.
            future.cancel()
        if future.has_failed() and (self.label is not None or self.is_fatal):
            future.settled_value.silence()  # The consumer has left, so it is no error to go unread.


class Relay:
    """Hears of a device or a timer on a thread that must not block, so it passes the news on."""

    __slots__ = ("_flow", "_item")
    is_waiter = True

    def __init__(self, flow: Flow, item: Item | None = None) -> None:
        self._flow = flow
        self._item = item

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if not (self._flow.settle_state or source.cancelled()):
            if self._item:
                self._flow.news.append(self._item)
            self._flow.advance_elsewhere()


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.settle_error(error)
    return future


def join(whole: Item, parts: Sequence[Item], pack: Any) -> None:
    """Give `whole` the first error among `parts`, or else `pack(values)`, with all their events."""
    futures = [part.future.for_device_run() for part in parts]
    errors = [(p, f) for p, f in zip(parts, futures, strict=True) if f.has_failed()]
    if errors:
        first, whole.future = min(errors, key=lambda pair: not pair[0].is_fatal)
        whole.label, whole.is_fatal = first.label, first.is_fatal
        for _, other in errors:  # Serial code would not have got that far.
            if other.settled_value is not whole.future.settled_value:
                other.settled_value.silence()
        return
    values = [future.settled_value for future in futures]
    value = SKIP if any(value is SKIP for value in values) else pack(values)
    whole.future = carrying(value, merge_fences([future.fence for future in futures]))


def sources_of(items: Sequence[Item]) -> list[SourceItem]:
    return [source for item in items for source in item.sources]
