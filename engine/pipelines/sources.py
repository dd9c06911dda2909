"""Reading a pipeline's source, one item for each place that has come free."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, Protocol

from anabranch.devices import CPU
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease, with_origin
from anabranch.devices.reach import arrays_of
from anabranch.devices.stream import enter, leave
from anabranch.devices.threads import log
from anabranch.engine.errors import EngineClosed
from anabranch.engine.ordering.access import follow_finished_writes
from anabranch.engine.pipelines.snapshots import Snapshots
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import BrokenPromise, Future, FutureCancelled
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    CoroutineFuture,
    Loop,
    block,
    call_soon,
    completion_of,
    context_for_work,
    context_on,
    local,
    ready,
)

_ENDINGS = (FutureCancelled, EngineClosed, BrokenPromise)


def is_iterable(items: object) -> bool:
    return isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")


class Signal:
    """Take `next`, then look at the state, then wait for it: no change can slip in between."""

    __slots__ = ("_make", "next")

    def __init__(self, make: Callable[[], Future[None]] = Future) -> None:
        self._make = make
        self.next = make()

    def fire(self) -> None:
        """For one thread at a time."""
        fired, self.next = self.next, self._make()
        fired.settle_as_signal()


class Receiver(Protocol):
    snapshots: Snapshots

    @property
    def parent(self) -> object:
        """The item that a stage has expanded into this source, if any."""

    def receive(self, item: Any, after: Fence | None) -> None: ...

    def receive_end(self, error: BaseException | None) -> None: ...


class Source:
    """A source may wait for ever, so an engine that closes does not wait for a read."""

    ended: Future[None]  # The source has been let go of, and closed if it is a generator.

    def __init__(self, scheduler: Scheduler, receiver: Receiver, items: Any, origin: Fence | None):
        self._scheduler = scheduler
        self._receiver: Any = receiver
        self._items = items
        self._origin = origin
        self._allowed = self._read = 0
        self._is_reading = self._is_closed = False
        self._changed = Signal()
        # While the last item holds the source's own state: the end of the first stage's run.
        self._run_ended: Future[None] | None = None
        self._run: Future[Any] | None = None

    def start(self) -> None:
        raise NotImplementedError

    def allow(self, total: int) -> None:
        """Let it read on, until it has read `total` items in all."""
        if total > self._allowed:
            self._allowed = total
            self._changed.fire()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._changed.fire()
            if ended := self._run_ended:
                ended.settle_as_signal()
            self._wind_up()

    def note_start(self, number: int, result: Future[Any]) -> None:
        """The first stage has been started on an item."""
        if (ended := self._run_ended) and number == self._read - 1:
            run = getattr(result, "run", None)
            self._run, writes_ended = result, run.access.ended if run else None

            def end(result: Future[Any]) -> None:
                if result.has_failed() and writes_ended:  # Its nodes may still be writing.
                    writes_ended.add_done_callback(lambda _: ended.settle_as_signal())
                else:
                    ended.settle_as_signal()

            result.add_done_callback(end)

    def _take_back_state(self, snapshots: Snapshots) -> None:
        """On the reader, after each pause."""
        run, self._run, self._run_ended = self._run, None, None
        if run and run.settle_state == SUCCEEDED:
            if run.fence:
                run.fence.order_current_streams()
        elif run and not self._is_closed:
            follow_finished_writes()
        else:
            return
        snapshots.take_back_state()

    def _wind_up(self) -> None:
        raise NotImplementedError

    def _delay_the_engines_close(self) -> None:
        counter = self._scheduler.counter
        counter.begin()
        self.ended.add_done_callback(lambda _: counter.end())

    def _pause(self) -> Future[None] | None:
        """What to wait for before asking again, or None if there is room or no more need."""
        changed, ended = self._changed.next, self._run_ended
        if ended and not (ended.settle_state or self._is_closed):
            return ended
        return None if self._is_closed or self._read < self._allowed else changed

    def _pass_on(self, item: Any, after: Fence | None = None) -> None:
        self._is_reading = False
        self._read += 1
        if receiver := self._receiver:  # An engine that closes may have given the reader up.
            if receiver.snapshots.holds_state:
                self._run_ended = Future()
            receiver.receive(item, after)

    def awaited(self) -> Iterable[Future[Any]]:
        return [self.ended] if self._is_reading else []

    def _end(self, error: BaseException | None) -> None:
        self._is_reading = False
        if self._is_closed and isinstance(error, Exception) and not isinstance(error, _ENDINGS):
            log.error("a pipeline's source failed after it was left", exc_info=error)
        receiver, self._receiver = self._receiver, None  # It refers to us in turn.
        receiver.receive_end(error)

    def will_end_soon(self) -> bool:
        """After `close`: whether only its cleanup is left."""
        return True


class ListedSource(Source):
    """A list, a tuple or a range cannot keep its reader waiting, so it needs no thread."""

    ended = ready(None)

    def start(self) -> None:
        self._items = iter(self._items)

    def allow(self, total: int) -> None:
        while self._read < total and self._receiver:
            try:
                item = next(self._items)
            except StopIteration:
                self._end(None)
                continue
            # Any thread may be the reader, but the consumer's streams have made the items.
            given = arrays_of(item) if self._origin else None
            after = with_origin(given, self._origin)
            self._pass_on(item, after and after.but(arrays=(), recorded=after.homes()))

    def _wind_up(self) -> None:
        self._items, self._receiver = iter(()), None


class _ThreadEnd(Future[None]):
    """The end of a source's thread, which leads to whatever that is blocked on."""

    __slots__ = ("is_left", "runner_thread")

    def __init__(self) -> None:
        super().__init__([])
        self.runner_thread = None
        self.is_left = False

    def has_failed(self) -> bool:
        """For `stop_requested`. A cancel would pass for the thread's end."""
        return self.is_left and not self.settle_state


class SyncSource(Source):
    """One thread reads it from first to last, since it may hold what belongs to a thread."""

    ended: _ThreadEnd

    def __init__(self, scheduler: Scheduler, receiver: Receiver, items: Any, origin: Fence | None):
        super().__init__(scheduler, receiver, items, origin)
        self.ended = _ThreadEnd()
        # It is a part of the stage or the task that it is read for, whose waits are expedited.
        work = self.ended if local.thread.work or receiver.parent else None
        self._is_engines_own = scheduler.is_own_work()
        self._thread = threading.Thread(
            target=context_for_work(None).run,
            args=(self._serve, work),
            name="anabranch-source",
            daemon=True,
        )

    def start(self) -> None:
        try:
            self._thread.start()
        except Exception:
            self._receiver = None
            self.ended.set_result(None)
            raise

    def _serve(self, work: Future[Any] | None) -> None:
        thread = self.ended.runner_thread = local.thread
        thread.work = work
        if self._is_engines_own:
            self._scheduler.sources[self.ended] = None
            self.ended.add_done_callback(self._scheduler.sources.pop)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.ended.set_result, None)
            error = None
            try:
                # It works on the default streams, and may read whatever its consumer has made.
                if origin := self._origin:
                    completion_of(origin.on_host()).wait()
                    origin.order_current_streams()
                    if (device := origin.device) and device is not CPU:
                        enter(backend_of(device).default_stream(device))
                        cleanup.callback(leave)
                self._read_all(cleanup)
            except BaseException as raised:
                error = raised
            self._end(error)
            del error

    def _read_all(self, cleanup: contextlib.ExitStack[Any]) -> None:
        items, self._items = self._items, None
        iterator, snapshots = iter(items), self._receiver.snapshots
        snapshots.watch(iterator)
        if inspect.isgenerator(iterator):
            cleanup.callback(_close_quietly, iterator.close)
        while True:
            while pause := self._pause():
                block(pause, None, None)
            self._take_back_state(snapshots)
            self._is_reading = True  # Before the check, so `close` sees one or the other.
            if self._is_closed:
                return
            box: list[Any] = []
            snapshots.begin_read()
            try:
                box.append(next(iterator))
            except StopIteration:
                return
            finally:
                item = snapshots.end_read(box, iterator)
            self._pass_on(item)
            del item, box

    def _wind_up(self) -> None:
        self.ended.is_left = True
        if self.will_end_soon():
            self._delay_the_engines_close()
        else:
            self._scheduler.readers[self.ended] = None
            self.ended.add_done_callback(self._scheduler.readers.pop)

    def will_end_soon(self) -> bool:
        return not self._is_reading  # Nothing can interrupt a read on a thread.


def _close_quietly(close: Callable[[], object]) -> None:
    try:
        close()
    except Exception:
        log.exception("closing a pipeline's source failed")


class AsyncSource(Source):
    """One task reads it from first to last, since it may hold a timeout or a task group open."""

    def __init__(
        self,
        scheduler: Scheduler,
        receiver: Receiver,
        items: Any,
        origin: Fence | None,
        loop: Loop,
        lease: Lease | None,
    ):
        super().__init__(scheduler, receiver, items, origin)
        self._reader = CoroutineFuture(loop, None)
        self._lease = lease
        self.ended = self._reader.ended

    def start(self) -> None:
        reader, items, self._items = self._reader, self._items, None
        reader.add_done_callback(lambda reader: self._end(reader.exception()))
        reader.start(self._read_all(items), self._lease, context_on(reader.loop))

    def awaited(self) -> Iterable[Future[Any]]:
        return [self.ended] if self._read < self._allowed else []

    async def _read_all(self, items: AsyncIterable[Any]) -> None:
        iterator, snapshots = aiter(items), self._receiver.snapshots
        snapshots.watch(iterator)
        try:
            if origin := self._origin:
                await completion_of(origin.on_host())
                origin.order_current_streams()
            while True:
                while pause := self._pause():
                    await pause
                self._take_back_state(snapshots)
                if self._is_closed:
                    return
                self._is_reading = True
                box: list[Any] = []
                snapshots.begin_read()
                try:
                    box.append(await anext(iterator))
                except StopAsyncIteration:
                    return
                finally:
                    item = snapshots.end_read(box, iterator)
                self._pass_on(item)
                del item, box
        finally:
            self._is_reading = False
            if inspect.isasyncgen(iterator):
                try:
                    await iterator.aclose()
                except Exception:
                    log.exception("closing a pipeline's source failed")

    def _wind_up(self) -> None:
        scheduler, reader = self._scheduler, self._reader
        self._delay_the_engines_close()
        scheduler.coroutines[reader] = True  # So the engine gives it up if its loop cannot run.
        self.ended.add_done_callback(lambda _: scheduler.coroutines.pop(reader, None))
        scheduler.abandon_if_blocked(reader)
        call_soon(reader.loop, self._interrupt_a_read)

    def _interrupt_a_read(self) -> None:
        """On the loop, where the read cannot end meanwhile and leave the cleanup to be hit."""
        if self._is_reading and self._reader.interrupt:
            self._reader.interrupt()
