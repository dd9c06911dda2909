"""A Cluster's dealings with its Dask client. They happen on that client's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import distributed

from anabranch.devices.structure import Opaque
from anabranch.devices.threads import log, spawn
from anabranch.engine.cluster.errors import RemoteError, SchedulerLost, WorkerLost, cannot_repeat
from anabranch.engine.cluster.payloads import error_from_bytes, unwrap_error
from anabranch.engine.cluster.store import ProgramStore
from anabranch.engine.errors import EngineClosed
from anabranch.engine.ordering import deadlocks
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.threads.blas import usable_cores
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import Future, FutureCancelled, gather
from anabranch.futures.lowlevel import (
    CANCELLED,
    FAILED,
    SUCCEEDED,
    Failure,
    ThreadState,
    local,
    running_loop,
    wait_graph,
)

if TYPE_CHECKING:
    from anabranch.engine.cluster.program import ClusterProgram
    from anabranch.engine.cluster.runs import RemoteRun

_GONE = "the Dask client has lost its scheduler, or has been closed"
_NO_INPUT = "the cluster closed while this waited for an input"
_RESTARTED = "scheduler-restart"
POLL_SECONDS = 0.01
_WITHDRAWN_REMEMBERED = 4096  # An error can cross a cancel only within milliseconds.
# With more runs than this under way, a finished one waits so long for others to be fetched with.
_CROWD, _FETCH_SECONDS = 16, 0.02
_RELEASE_SECONDS = 0.05

T = TypeVar("T")


def enrol(register: dict[str, weakref.ref[T]], name: str, item: T) -> None:
    """Unlike Python's weak containers, a plain dict can be copied while other threads add to it."""
    register[name] = weakref.ref(item, lambda _: register.pop(name, None))


def _living(register: dict[str, weakref.ref[T]], names: Iterable[str] | None = None) -> list[T]:
    refs = list(register.values() if names is None else map(register.get, names))
    return [item for ref in refs if ref and (item := ref()) is not None]


def _is_disconnection(error: BaseException) -> bool:
    is_cancel = getattr(error, "reason", None) == "scheduler-connection-lost"
    return is_cancel or isinstance(error, distributed.comm.CommClosedError)


class _BatchScheduler(Scheduler):
    """Serves the batchers of a cluster's programs, whose requests end with the cluster's runs."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(usable_cores(), manage_blas=False)
        self._connection = weakref.ref(connection)
        weakref.finalize(connection, self.let_go).atexit = False

    def require_open(self) -> None:
        if connection := self._connection():
            connection.require_open()
        super().require_open()


class Connection(Opaque):
    def __init__(self, client: Any) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(f"expected a dask.distributed.Client, got {client!r}")
        self.client = client
        self.topic = f"anabranch-{uuid.uuid4().hex}"
        # Weakly: a future that is not being worked on lasts only as long as somebody holds it.
        self.runs: dict[str, weakref.ref[RemoteRun]] = {}
        self.programs: dict[str, weakref.ref[ClusterProgram]] = {}
        self.started: Future[None] = Future([])
        self.is_closing = False
        self.scheduler = _BatchScheduler(self)
        # For the waits of runs. An exit would wait for the engine's, and has no way to end these.
        self.counter = WorkCounter()
        self.refusal: Callable[[], BaseException] | None = None  # Once nothing more can run.
        self.closed: Future[None] = Future([])
        self._tasks: set[asyncio.Task[None]] = set()
        self._announcing: dict[object, ThreadState | None] = {}  # Who runs each batch of callbacks.
        self._closer: asyncio.Task[None] | None = None
        self._next_fetch: Any = None
        self._spent: deque[Any] = deque()
        self._will_release = False
        self._withdrawn: dict[str, None] = {}  # The latest runs that were taken back from Dask.
        if client.status in ("closing", "closed"):
            raise SchedulerLost(_GONE)
        self._loop = client.loop.asyncio_loop
        self.post(lambda: self.start(self._watch()))

    # From any thread

    def post(self, call: Callable[[], object]) -> None:
        """Queue `call` on the client's loop, outside the caller's context."""
        try:
            self._loop.call_soon_threadsafe(call, context=contextvars.Context())
        except RuntimeError:  # The loop has closed with its client, so nothing else runs there.
            if not self.closed.settle_state:
                self.complete(self.closed)
                self._lose()

    def is_on_loop(self) -> bool:
        return running_loop() is self._loop

    def is_own_work(self) -> bool:
        return local.thread in list(self._announcing.values()) or self.scheduler.is_own_work()

    def require_open(self) -> None:
        if self.refusal:
            raise self.refusal()
        # A callback may still submit its own parts, or a graceful close could not finish them.
        if self.is_closing and not self.is_own_work():
            raise EngineClosed("the cluster is closed")

    def pending(self) -> list[RemoteRun]:
        return [run for run in _living(self.runs) if not run.settle_state]

    def announce(self, future: Future[Any]) -> None:
        """Wake the waiters now. Callbacks get a thread, since one that blocked would stop Dask."""
        for listener in list(future.done_listeners):
            if listener.is_waiter and future.done_listeners.pop(listener, False):
                listener.on_done(future, local.thread)
        if future.done_listeners:
            self._announcing[future] = None
            self._spawn_callbacks(future)

    def _spawn_callbacks(self, future: Future[Any]) -> None:
        try:
            spawn(partial(self._call_back, future))
        except (RuntimeError, MemoryError):  # No thread is to be had.
            if self._loop.is_running() and threading.main_thread().is_alive():
                retry = partial(self._spawn_callbacks, future)
                self.post(partial(self._loop.call_later, POLL_SECONDS, retry))
            else:  # Nor will there be a later chance.
                self._call_back(future)

    def _call_back(self, future: Future[Any]) -> None:
        self._announcing[future] = local.thread
        try:
            future.announce(True)
        finally:
            self._announcing.pop(future, None)

    def release_soon(self, handle: Any) -> None:
        """Let go of a fetched result along with the next submission, if that comes soon.

        After any message Dask's client holds back the next for 10 ms. In a loop of calls, each
        would otherwise wait that long behind the release of the last.
        """
        self._spent.append(handle)
        if not self._will_release and not self.refusal:
            self._will_release = True
            self.post(partial(self._loop.call_later, _RELEASE_SECONDS, self._release_on_time))

    def close(self, cancel: bool) -> Future[None]:
        self.is_closing = True
        if cancel:
            self._end_requests(FutureCancelled, "the cluster was closed", CANCELLED)
            # Before the refusal too, with which a run would fail if its program is still loading.
            self._sweep(FutureCancelled("the cluster was closed"), CANCELLED)
            self.refuse(partial(EngineClosed, "the cluster is closed"))
            self._sweep(FutureCancelled("the cluster was closed"), CANCELLED)
        self.post(self._begin_closing)
        return self.closed

    def refuse(self, refusal: Callable[[], BaseException]) -> Callable[[], BaseException]:
        """Before a sweep. A run is entered in `runs` first and looks at this second."""
        self.refusal = self.refusal or refusal
        return self.refusal

    def _sweep(self, error: BaseException, state: int = FAILED) -> None:
        """End all that is pending before any callback runs, since one may wait for another."""
        failure = Failure(error)
        failure.silence()
        ended = [run for run in self.pending() if run.settle_with(state, failure, None)]
        if ended and not self.is_closing:
            failure.readers.clear()  # Nobody asked for this, so it is logged if nobody reads it.
        for run in ended:
            run.on_abandon()
            self.announce(run)

    def _end_requests(self, error: type[Exception], reason: str, state: int = FAILED) -> None:
        for request in self.scheduler.sweep(error, reason, state):
            self.announce(request)
        self.scheduler.let_go()

    def _lose(self) -> None:
        refusal = self.refuse(partial(SchedulerLost, _GONE))
        self._end_requests(SchedulerLost, _GONE)
        self._sweep(refusal())
        for program in _living(self.programs):
            program._ready.abandon(refusal())
        self.complete(self.started)
        self.complete(self.closed)  # The scheduler frees what a client leaves behind.

    def complete(self, future: Future[Any], value: Any = None) -> None:
        if future.settle_with(SUCCEEDED, value, None):
            self.announce(future)

    # On the loop

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task  # type: ignore[no-any-return]

    def note_withdrawn(self, key: str) -> None:
        self._withdrawn[key] = None
        if len(self._withdrawn) > _WITHDRAWN_REMEMBERED:
            del self._withdrawn[next(iter(self._withdrawn))]

    def is_at_rest(self) -> bool:
        """Whether no run and no callback can move until somebody else completes a future."""
        # Callbacks and batches first: one that ends meanwhile has submitted its runs by then.
        scheduler = self.scheduler
        batching = [t for pool in scheduler.pools for t in list(pool.threads.values()) if t.waiters]
        in_line = list(scheduler.counter.in_line.values())
        if len(batching) + len(in_line) < len(scheduler.counter.tokens):
            return False
        for thread in [*list(self._announcing.values()), *batching]:
            links = wait_graph([waiter.future for waiter in list(thread.waiters)] if thread else [])
            if not any(
                getattr(x, "_connection", None) is self or x in scheduler.pending for x in links
            ):
                return False
        runs = self.pending()
        in_line += filter(None, [run._blocker for run in runs if run._waits_for_memory()])
        writers = wait_graph(in_line)
        if any(not awaited and link.has_producer() for link, awaited in writers.items()):
            return False
        return all(run._is_stalled() or run._is_left_in_place() for run in runs)

    def clear_the_way(self, reason: str) -> bool:
        """At rest: let runs go on that only wait for a turn. Returns whether any may now.

        Those that hold them up fail. Stepping aside, they might still run, and out of order.
        """
        stalled = {run: run._blocker for run in self.pending() if run._blocker is not None}
        held_up: list[Future[Any]] = [run for run in stalled if run._place.has_inputs]
        if not held_up:
            return False
        in_the_way, needed_by = wait_graph(held_up), defaultdict(list)
        for link, awaited in in_the_way.items():
            for future in awaited:
                needed_by[future].append(link)
        may_come = set(held_up)
        while held_up:
            found = set(needed_by[held_up.pop()]) - may_come
            may_come |= found
            held_up += found
        holders = [run for run in stalled if run in in_the_way and not run._place.has_inputs]
        hopeless = [run for run in holders if stalled[run] not in may_come]
        for run in hopeless:
            run._turn_away(EngineClosed(reason))
        return bool(hopeless) or deadlocks.look(closing=stalled)

    def release_spent(self) -> None:
        while self._spent:
            self._spent.popleft().release()

    def _release_on_time(self) -> None:
        self._will_release = False  # First, so that a result that comes meanwhile is not missed.
        self.release_spent()

    async def fetch(self, handle: Any) -> Any:
        """Dask makes one request of the fetches that begin in one turn of the loop."""
        if len(self._tasks) > _CROWD:
            if self._next_fetch is None:
                self._next_fetch = self._loop.create_future()
                self._loop.call_later(_FETCH_SECONDS, self._begin_fetching)
            await asyncio.shield(self._next_fetch)
        # A cancel would reach that request, and so everybody who shares it.
        fetching = asyncio.ensure_future(handle.result())
        fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(fetching)

    def _begin_fetching(self) -> None:
        turn, self._next_fetch = self._next_fetch, None
        turn.set_result(None)

    async def _watch(self) -> None:
        """Set up, then wait on a key that no task has. Dask cancels it with all the others."""
        client = self.client
        try:
            if client.status != "running":
                await client
            await client.register_plugin(ProgramStore())
            client.subscribe_topic(self.topic, self._hear)
            self.complete(self.started)
            while True:
                sentinel = distributed.Future(f"anabranch-{uuid.uuid4().hex}", client)
                try:
                    await sentinel
                except distributed.CancelledError as error:
                    if error.reason != _RESTARTED:
                        break
                    self._sweep(self.explain(error))
                finally:
                    sentinel.release()
        except Exception as error:
            error.add_note("while setting up Dask's scheduler, which needs anabranch installed")
            cause = self.explain(error)
            self.refuse(lambda: cause.with_traceback(None))
        finally:
            self._lose()

    def _hear(self, event: tuple[float, dict[str, Any]]) -> None:
        _, news = event
        for program in _living(self.programs, [news.get("program", "")]):
            program._lose_state(news["worker"])
        for run in _living(self.runs, news.get("runs", ())):
            run._give_up(cannot_repeat())
        for run in _living(self.runs, news.get("saved", ())):
            run._hear_of_saving()
        if key := news.get("failed"):
            # A run that has just been cancelled may not have been taken back yet.
            is_unheard = key in self._withdrawn or any(
                run.settle_state and run._handle is not None for run in _living(self.runs, [key])
            )
            if is_unheard:
                error = error_from_bytes(news["error"])
                log.error("a run failed after it had been cancelled", exc_info=error)

    def explain(self, error: BaseException) -> BaseException:
        """What an error that came out of Dask means to the reader of a run."""
        if isinstance(error, RemoteError):
            return unwrap_error(error)
        meaning: Exception
        if isinstance(error, distributed.KilledWorker):
            meaning = WorkerLost("this run was under way on too many workers that died")
        elif getattr(error, "reason", None) == _RESTARTED:
            meaning = WorkerLost("the Dask cluster was restarted")
        elif self.client.status != "running" or _is_disconnection(error):
            meaning = SchedulerLost(_GONE)
        elif isinstance(error, distributed.CancelledError):
            meaning = FutureCancelled("Dask cancelled this run, or one of its inputs")
        else:
            return error
        meaning.__cause__ = error
        return meaning

    def drop(self, program: str) -> None:
        async def tell() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # The client is closing.
                await self.client.scheduler.anabranch_drop(program=program)

        if not self.refusal and self.client.status == "running":
            self.start(tell())

    def _begin_closing(self) -> None:
        if self._closer is None and not self.closed.settle_state:
            self._closer = self.start(self._wind_down())

    async def _wind_down(self) -> None:
        try:
            for run in self.pending():
                run._fetch_if_due()  # Its value is about to leave the workers.
            while not self.refusal and (not self.is_at_rest() or self.clear_the_way(_NO_INPUT)):
                await asyncio.sleep(POLL_SECONDS)
            self.refuse(partial(EngineClosed, "the cluster is closed"))
            self._end_requests(EngineClosed, _NO_INPUT)
            self._sweep(EngineClosed(_NO_INPUT))
            for run in _living(self.runs):
                run._release()
            self.release_spent()
            # A package that is still on its way would be left behind.
            sending = [program._ready for program in _living(self.programs) if program._is_posted]
            await gather([self.started, *sending], return_exceptions=True)
            if not self.closed.settle_state and self.client.status == "running":
                with contextlib.suppress(OSError):
                    self.client.unsubscribe_topic(self.topic)
                    await self.client.scheduler.anabranch_close(topic=self.topic)
        finally:
            for task in self._tasks - {self._closer}:
                task.cancel()
            self.complete(self.closed)
