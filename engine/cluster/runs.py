"""The future of one run on a cluster, and its way from submission to a fetched value.

A run waits on the client until it can be handed to Dask, and then for Dask to finish it. Its
value is fetched at once, unless it has been passed to another run: then only when somebody asks.
Once it has been submitted, only the client's loop moves it on.
"""

from __future__ import annotations

import asyncio
import contextlib
import types
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import dask
import distributed

from anabranch.devices import CPU, device_of, to_host
from anabranch.devices.cpu import host_work
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.devices.lease import origin_here, with_origin
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.devices.structure import map_leaves
from anabranch.engine.cluster import host
from anabranch.engine.cluster.connection import enrol
from anabranch.engine.cluster.demand import DependentListener, OnDemand, Part
from anabranch.engine.cluster.payloads import Payload
from anabranch.engine.errors import InputError, Overloaded
from anabranch.engine.ordering.access import Access, finished_reads, has_writers
from anabranch.engine.ordering.places import INPUTS, Place
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.pipelines.stages import Skip
from anabranch.engine.programs.runnable import RemoteResult
from anabranch.engine.runtime.arguments import futures_in, with_values
from anabranch.futures import Future, gather
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    ChangeSignal,
    completion_of,
    current_priority,
    priorities_in_use,
    promote,
    until_done,
)

if TYPE_CHECKING:
    from anabranch.engine.cluster.program import ClusterProgram

# Inputs go inside the task so that Dask can repeat it. Its warning advises against just that.
_LARGE_TASKS_ARE_MEANT = {"distributed.admin.large-graph-warning-threshold": 1 << 62}

T = TypeVar("T")


class RemoteRun(OnDemand, RemoteResult):
    def __init__(self, program: ClusterProgram, inputs: list[Any]) -> None:
        super().__init__()
        self._handle: Any = None  # Dask's future. While it lasts, the value stays on a worker.
        self._connection = program._connection
        self._program: Any = program
        self.resets, self._counts = program.resets, program.counts
        self.work_priority = current_priority.get()
        self._feeds: list[Any] = []  # The futures among its inputs, ours and Dask's.
        marked, may_be_written = self._mark(inputs), has_writers() or bool(host_work())
        self._inputs: Any = self._pack(marked, is_trial=may_be_written)
        # A payload may hold copies, made too soon if earlier work is still to write the arrays.
        self._unpacked = marked if may_be_written or has_writers() else None
        self._after = None if self._unpacked is None else _work_here(marked)
        self._sent = ChangeSignal(self)
        self._ended = ChangeSignal(self)  # Dask has finished it, or it has failed.
        self._followers: dict[RemoteRun, None] = {}
        self._listener: DependentListener | None = None
        self.access = Access(inputs).hold_for(self)
        self._place = Place(self, program.turnstiles, self.access, program._limiter)
        self._task: asyncio.Task[None] | None = None
        self._blocker: Future[Any] | None = None
        self._woken: Future[None] | None = None  # Ends the wait for `_blocker`, perhaps early.
        self._is_passed_on = self._is_wanted = self._is_posted = self._is_saved = False
        # Here, so that a Lazy runs on the caller's thread and not on Dask's.
        outside = [f for f in self._feeds if isinstance(f, Future) and not self._is_peer(f)]
        self._arrivals = gather(outside) if outside else None
        self._number = next(program.run_numbers)  # Last: a call that raises takes no draws.
        self._key = f"{program._name}-{self._number}"

    # On the caller's thread

    def _is_peer(self, feed: object) -> bool:
        return isinstance(feed, RemoteRun) and feed._connection.client is self._connection.client

    def _has_arrived(self, feed: Any) -> bool:
        if self._is_peer(feed):  # Asking it would fetch its value.
            return bool(feed._ended.settle_state or feed.settle_state)
        # Nor may this count as a poll, for which earlier work would give up its place.
        return bool(feed.settle_state if isinstance(feed, Future) else feed.done())

    def _mark(self, inputs: list[Any]) -> list[Any]:
        places: dict[Any, int] = {}

        def mark(item: Any) -> Any:
            if not isinstance(item, Future | distributed.Future):
                return item
            if isinstance(item, Part) and self._is_peer(item.whole):
                return host.Placeholder(places.setdefault(item.whole, len(places)), (item.key,))
            return host.Placeholder(places.setdefault(item, len(places)), ())

        marked = map_leaves(inputs, mark, in_dataclasses=False)
        self._feeds = list(places)
        return marked if self._feeds else inputs

    def _pack(self, marked: list[Any], is_trial: bool = False) -> Payload:
        if self._feeds:  # The worker checks them.
            return payload_of(marked, is_trial)
        accepted = self._program._described.signature.accept(marked).values
        return payload_of(with_values(futures_in(accepted)), is_trial)

    @property
    def future(self) -> RemoteRun:
        return self

    def start(self) -> RemoteRun:
        connection = self._connection
        try:
            self._counts.add(self)
            enrol(connection.runs, self._key, self)
            if connection.refusal:  # Closed or lost just now, and the sweep may have missed this.
                self.abandon(connection.refusal())
            else:
                self._place.take(all(map(self._has_arrived, self._feeds)), self._set_off)
        except BaseException:  # Or its place would stay taken, and it might still run.
            self.cancel()
            raise
        return self

    def _set_off(self, refusal: Overloaded | None) -> None:
        if refusal is not None:
            self._counts.end(self, None)
            self.abandon(refusal)
            return
        for feed in filter(self._is_peer, self._feeds):
            feed._is_passed_on = True
        self._connection.post(self._begin)
        self._is_posted = True

    def _want(self) -> None:
        if not (self._is_wanted or self.settle_state):
            self._is_wanted = True
            if self._is_passed_on:
                self._connection.post(self._fetch_if_due)

    def leave_in_place(self) -> Future[None]:
        self._is_passed_on = self._place.is_polled = True
        return self._ended

    def part(self, key: Any) -> Part:
        return Part(self, key)

    def done(self) -> bool:
        self._place.is_polled = True
        return super().done()

    def wait(self, timeout: float | None = None) -> Any:
        self._refuse_to_hang(timeout)
        return super().wait(timeout)

    def blocking_result(self, timeout: float | None, async_form: str) -> Any:
        self._refuse_to_hang(timeout)
        return super().blocking_result(timeout, async_form)

    def _refuse_to_hang(self, timeout: float | None) -> None:
        if timeout is None and not self.settle_state and self._connection.is_on_loop():
            raise RuntimeError("this wait would block the Dask client's own loop: use `await`")

    def source_futures(self) -> Iterable[Future[Any]]:
        return [feed for feed in self._feeds if isinstance(feed, Future)]

    def awaited(self) -> Iterable[Future[Any]]:
        return filter(None, [self._blocker, *self._place.earlier_turns()])

    def has_producer(self) -> bool:
        return not self._is_stalled()

    def on_promote(self, level: int) -> bool:
        """Once it has been sent, Dask keeps the priority that it was given."""
        if ticket := self._place.ticket:
            ticket.move_up(level)
        return super().on_promote(level)

    def on_abandon(self) -> None:
        self._counts.end(self, self.settle_state)
        self._connection.post(self._clean_up)
        # Now, so that the caller finds its place free and its arrays let go.
        self._inputs = self._unpacked = None
        self._place.withdraw()

    def __del__(self) -> None:
        if self._handle is not None:
            self._connection.release_soon(self._handle)

    # On the client's loop

    def _begin(self) -> None:
        if self.settle_state:  # Ended by somebody who may have found no place to give up.
            self._let_go()
        if (
            self.settle_state or self._task or self._ended.settle_state
        ):  # Ctrl-C may have it posted twice.
            return
        for feed in filter(self._is_peer, self._feeds):
            if feed.has_failed():
                self._follow(feed)
                return
            feed._followers[self] = None
            if not feed._ended.settle_state:
                self._listener = self._listener or DependentListener(self.source_futures())
                feed._listen_without_wanting(self._listener)
        self._task = self._connection.start(self._drive())

    async def _drive(self) -> None:
        try:
            await self._wait_for_turn()
            if not self.settle_state:
                await self._send_and_finish()
        except Exception as error:
            self._give_up(self._connection.explain(error))

    @types.coroutine
    def _go_through(self, steps: Steps[T]) -> Generator[Any, Any, T]:
        with contextlib.closing(steps):
            while True:
                try:
                    wait = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                self._blocker, woken = wait.future, Future[None]()
                self._woken = woken
                try:
                    wait.start(woken.settle_as_signal, self._connection.counter)
                    if priorities_in_use:
                        promote(wait.future, self.work_priority)
                    yield from until_done(woken)
                finally:
                    wait.wake()  # Or an input that never comes would keep it.
                    self._blocker = self._woken = None

    async def _wait_for_input(self, future: Future[Any]) -> None:
        await self._go_through(self._place.hold_until(future, future, INPUTS))

    def _is_stalled(self) -> bool:
        """Whether it waits for an input or a turn. If all runs do, none will ever move.

        So does one whose `submit` has been interrupted, perhaps by the handler that is closing.
        """
        awaited = (self._blocker, self._woken)
        return not self._is_posted or all(future and not future.settle_state for future in awaited)

    def _waits_for_memory(self) -> bool:
        access = self._place.access
        return bool(access and self._blocker and self._blocker is access.blocker)

    def _is_left_in_place(self) -> bool:
        """Whether it has ended, and nobody has asked for its value."""
        return bool(self._ended.settle_state) and self._task is None and not self._is_due()

    async def _wait_for_turn(self) -> None:
        place, ready = self._place, self._program._ready
        if not ready.settle_state:
            await gather([ready], return_exceptions=True)
        if (error := ready.exception()) is not None:
            self._give_up(error)
            return
        if arrivals := self._arrivals:
            await self._wait_for_input(arrivals)
            if arrivals.has_failed():
                self._follow(arrivals)
                return
            await arrivals  # For their device work.
        # Dask can wait for a peer, unless that would take a place in flight which others could use.
        is_early = place.ticket is None or bool(place.turns)
        for feed in self._feeds:
            if self._is_peer(feed):
                await self._wait_for_input(feed._sent if is_early else feed._ended)
            elif isinstance(feed, distributed.Future) and not feed.done():
                await self._until_dask_ends(feed)
        writes = merge_fences([self._after, (await self._go_through(place.come()))])
        if writes and (arrivals or self._unpacked is not None):
            await completion_of(writes)
            writes.accept_finished()
        for turn in list(place.turns.values()):
            await self._go_through(turn.come())
        await self._go_through(place.admission())

    async def _until_dask_ends(self, feed: Any) -> None:
        """Here and not in Dask, where a close could not tell it from a run that is under way."""
        ended: Future[None] = Future()

        async def watch() -> None:
            try:
                await feed.exception()
            finally:
                ended.set_result(None)

        # It may be another client's, with another loop.
        watching = asyncio.run_coroutine_threadsafe(watch(), feed.client.loop.asyncio_loop)
        try:
            await self._wait_for_input(ended)
        finally:
            watching.cancel()

    async def _send_and_finish(self) -> None:
        program, client = self._program, self._connection.client
        await program._require_state(self.resets)
        inputs, unpacked = self._inputs, self._unpacked
        if self.settle_state:  # Cancelled just now, so its inputs may have gone.
            return
        if unpacked is not None:
            inputs = self._pack(unpacked)
        request = host.RunRequest(
            self._key,
            self._number,
            self.resets,
            inputs,
            program._has_effects,
            self._connection.topic,
            self.work_priority,
        )
        sources = list(map(self._source, self._feeds))
        if reads := _work_here([unpacked, self._arrivals and self._arrivals.value()]):
            finished_reads.add(reads)  # The copies have ended. Later writers' streams must know.
        self._connection.release_spent()
        with dask.config.set(_LARGE_TASKS_ARE_MEANT):
            handle = self._handle = client.submit(
                host.run,
                request,
                *sources,
                key=self._key,
                priority=self.work_priority,
                **program._restrictions,
            )
        self._inputs = self._unpacked = self._arrivals = None
        del inputs, unpacked, request, sources, program
        self._counts.note_start(self)
        self._sent.set_result(None)
        await handle.exception()
        if handle.status in ("error", "cancelled"):
            await handle
        self._let_go()
        self._task = None
        # A pipeline must know this before it passes the future on.
        if handle.type is host.Skipped:
            self._connection.complete(self, Skip.SKIP)
        self._connection.complete(self._ended)
        self._fetch_if_due()

    def _source(self, feed: Any) -> Any:
        """What Dask is given for a future among the inputs."""
        if isinstance(feed, distributed.Future):
            return feed
        handle = feed._handle if self._is_peer(feed) else None
        if handle is not None and (feed.settle_state != SUCCEEDED or handle.status == "finished"):
            return handle
        return payload_of(feed.value())

    def _is_due(self) -> bool:
        # `_is_passed_on` is read first here and second in `_want`, so no request is missed.
        return not self._is_passed_on or self._is_wanted or self._connection.is_closing

    def _fetch_if_due(self) -> None:
        if (
            self._is_due()
            and self._ended.settle_state
            and not self.settle_state
            and self._task is None
        ):
            self._task = self._connection.start(self._fetch())

    def _hear_of_saving(self) -> None:
        """The scheduler has its value now. Dask's own fetch would wait for a worker to hold it."""
        self._is_saved = True
        if self._ended.settle_state and self._task is not None:
            self._task.cancel()
            self._task = None
        self._fetch_if_due()

    async def _fetch(self) -> None:
        connection, payload = self._connection, None
        try:
            if self._is_saved:
                reply = await connection.client.scheduler.anabranch_result(key=self._key)
                payload = reply["result"]
            value = (payload or await connection.fetch(self._handle)).open()
        except Exception as error:
            self._give_up(connection.explain(error))
            return
        self._task = None
        connection.complete(self, value)

    def _give_up(self, error: BaseException) -> None:
        self._release()
        if self.settle_error(error):
            self._clean_up()
            self._connection.announce(self)

    def _turn_away(self, reason: BaseException) -> None:
        """For a close or an exit. That was asked for, so it is no error to go unread."""
        if self.preempt(reason):
            self._connection.announce(self)

    def _follow(self, failed: Future[Any]) -> None:
        if self.settle_as(failed):
            self._clean_up()
            self._connection.announce(self)

    def _clean_up(self) -> None:
        """After a failure or a cancel. Its followers fail too, in a loop: chains may be long."""
        pending = [self]
        while pending:
            run = pending.pop()
            if run._task is not None:
                run._task.cancel()
            if run._arrivals is not None:
                run._arrivals.cancel()
            run._task = run._arrivals = run._inputs = run._unpacked = run._blocker = None
            if run._handle is not None and not run._ended.settle_state:
                run._connection.note_withdrawn(run._key)
            run._release()
            run._let_go()
            pending += [follower for follower in run._followers if follower.settle_as(run)]
            run._followers = {}
            if run._ended.settle_as(run):
                run._connection.announce(run._ended)
            if run is not self:
                run._connection.announce(run)

    def _release(self) -> None:
        """Dask then frees the value, or withdraws the task."""
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.release()

    def _let_go(self) -> None:
        """Of all that only an unfinished run needs."""
        self._counts.end(self, self.settle_state or SUCCEEDED)
        for feed in filter(self._is_peer, self._feeds):
            feed._followers.pop(self, None)
            if self._listener:
                feed.done_listeners.pop(self._listener, None)
        self._place.withdraw()
        self._place.give_up(None)
        self._feeds, self._listener, self._program = [], None, None


def _work_here(value: object) -> Fence | None:
    """The work on this thread's current streams that may touch the arrays of `value`."""
    return with_origin(arrays_of(value), origin_here(), [CPU]) if has_streams() else None


def payload_of(value: Any, is_trial: bool = False) -> Payload:
    """A trial only finds what cannot be sent. It reads no device, where a run may be writing."""

    def plain(item: Any) -> Any:
        if is_trial and device_of(item):
            return None
        # The workers need not have the library of a DLPack tensor.
        return as_array(item) if is_foreign(item) else item

    try:
        return Payload(to_host(map_leaves(value, plain, in_dataclasses=False)))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"an input cannot be sent to the workers: {error}") from None
