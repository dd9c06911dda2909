"""What an engine's work needs of it, and how that is wound down at a close and a fork."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from anabranch.devices.fence import Fence
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import INTERRUPTS, NO_THREAD, after_fork, guarded, log, spawn
from anabranch.engine.errors import EngineClosed
from anabranch.engine.ordering.reentry import put_off
from anabranch.engine.runtime.ledger import EngineStatistics, Ledger, accepted_by
from anabranch.engine.runtime.observer import Observer
from anabranch.engine.runtime.stalls import WAITED_FOR_INPUT, StallWatch, TimerWatch
from anabranch.engine.threads.workers import WorkCounter, Workers
from anabranch.futures import Future, FutureCancelled
from anabranch.futures.lowlevel import (
    CANCELLED,
    FAILED,
    CoroutineFuture,
    Failure,
    GuaranteedFuture,
    Loop,
    Process,
    ThreadState,
    call_soon,
    coroutine_work,
    end_without_callbacks,
    is_asyncio,
    local,
    note_end,
    running_loop,
    start_asyncio_loop,
    timer_setter,
    wait_graph,
    withheld,
)

MAX_BLOCKING_TASKS = 128
_COROUTINE_THREADS = 4  # More than one, since the callbacks of coroutines' futures run there.
GRACE_SECONDS = 2.0  # For running nodes to return, once their futures have been cancelled.
_LOOK_SECONDS = 0.05

_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


class Work(Future[Any]):
    """A future that an engine has given out."""

    __slots__ = ()

    def describe(self, thread: threading.Thread) -> str:
        """What `thread` is running for it."""
        raise NotImplementedError

    def on_closing(self) -> None:
        """For work that would otherwise go on only if somebody asked for more."""

    def on_exit(self) -> None:
        """The same, while other threads may still be asking."""

    def count_outcome(self) -> None:
        """Enter it in the ledger, if it is a task and has ended. It may be repeated."""

    def settle_own_error(self, error: BaseException, queued: Fence | None = None) -> bool:
        # Work that a close has cancelled is then refused its parts. That is nothing to report.
        fail = self.settle_error if isinstance(error, EngineClosed) else super().settle_own_error
        return fail(error, queued)


class _Forgetter:
    is_waiter = True

    def __init__(self, pending: dict[Work, None]) -> None:
        self._pending = pending

    def on_done(self, source: Any, thread: ThreadState) -> None:
        source.count_outcome()
        self._pending.pop(source, None)


def all_schedulers() -> list[Scheduler]:
    return list(_schedulers)


class Scheduler(Opaque):
    def __init__(self, threads: int, manage_blas: bool, max_queued: int | None = None) -> None:
        self._threads = threads
        self.max_queued = max_queued
        self._manage_blas = manage_blas
        self.closing = False
        self.pending: dict[Work, None] = {}  # Every future given out and not yet wound up.
        self._start_afresh()
        _schedulers.add(self)

    def _start_afresh(self) -> None:
        self.observer: Observer | None = None  # While a profile is open.
        self.counter = WorkCounter()
        self.workers = Workers(self._threads, "anabranch-worker", self.counter, self._manage_blas)
        self.blocking_workers = Workers(MAX_BLOCKING_TASKS, "anabranch-io", self.counter, False)
        self._cleaner = Workers(1, "anabranch-cleaner", self.counter, False)
        # They start coroutines and pass their results on, so that neither waits for a worker.
        self.coroutine_workers = Workers(
            max(self._threads, _COROUTINE_THREADS), "anabranch-coroutines", self.counter, False
        )
        self.pools = (self.workers, self.blocking_workers, self.coroutine_workers, self._cleaner)
        self.ledger = Ledger()
        self.coroutines: dict[CoroutineFuture, bool] = {}  # With whether its loop has been told.
        self.readers: dict[Future[None], None] = {}  # Sources that close when a read returns.
        self.sources: dict[Future[None], None] = {}  # Those of its own tasks' pipelines.
        self._lock = guarded(threading.Lock())
        self._own_loops: list[Loop] = []
        self._stop_loops: list[Callable[[], object]] = []
        self._closed: Future[None] = GuaranteedFuture([])
        self._not_wound_down = [None]
        self.give_up_at: float | None = None
        self._cancel_times: list[float] = []  # One for each close with a timeout.
        self.is_sweeping = self._swept = False
        self._closer: int | None = None  # The thread that is winding the engine down.
        self._blocked_loop: Loop | None = None

    def leave_to_owner(self) -> None:
        """Neither the interpreter's exit nor a fork will touch it."""
        _schedulers.discard(self)

    def require_open(self) -> None:
        # Work in flight may still submit its own parts, or a graceful close could not finish it.
        if self.closing and (self._swept or not self.may_submit()):
            raise EngineClosed("the engine is closed")

    def may_submit(self) -> bool:
        is_awaited = local.thread.workers or local.thread.depth  # A worker, or a callback.
        if Process.is_exiting and (is_awaited or not threading.current_thread().daemon):
            return True  # Exit waits for these threads, and they may need this engine.
        setter = timer_setter.get()  # As in a retry, which a timer's callback submits.
        return self.is_own_work() or (setter is not None and setter() in self.pending)

    def is_own_work(self) -> bool:
        is_worker = local.thread.workers in self.pools
        is_closer = self._closer == threading.get_ident()
        is_source = local.thread.work in self.sources
        return is_worker or is_closer or is_source or coroutine_work.get() in self.coroutines

    def is_accepted_work(self) -> bool:
        return accepted_by.get() is self.ledger or self.is_own_work()

    def post_clean_up(self, job: Callable[[], object]) -> None:
        """Have stopped work let go of what it holds, even while every worker is busy.

        `job` may be called twice, on two threads at once.
        """
        self.workers.post(job, urgent=True, priority=math.inf)
        if self.workers.idle() < 0:
            with contextlib.suppress(*NO_THREAD):
                self._cleaner.require_thread()
                self._cleaner.post(job)

    def register(self, future: Work) -> None:
        self.pending[future] = None
        if self._swept:  # Closed since `require_open`, and the sweep may have missed it.
            future.abandon(EngineClosed("the engine is closed"))

    def forget_once_done(self, work: Work) -> None:
        """For work that has ended, but whose value may be withheld. A close must still find it."""
        note_end(work)
        pending = self.pending
        if not work.settle_state:
            work.done_listeners[_Forgetter(pending)] = True
        if work.settle_state:
            work.count_outcome()
            pending.pop(work, None)

    def statistics(self) -> EngineStatistics:
        for pool in self.pools:
            for state in list(pool.threads.values()):
                if isinstance(work := state.work, Work):
                    work.count_outcome()
        return self.ledger.statistics(self.workers, len(self.pending))

    def attach(self, observer: Observer) -> None:
        with self._lock:
            if self.observer is not None:
                raise RuntimeError("the engine is being profiled already: end that profile first")
            self.observer = observer

    def own_loop(self) -> Loop:
        """An asyncio loop for the coroutines of submitters who have none."""
        if not self._own_loops:  # With no lock to wait for, racing threads may each start one.
            loop = start_asyncio_loop()
            # A finalizer acts once. A second stop would cut the loop's own cleanup short.
            stop = weakref.finalize(self, call_soon, loop, loop.stop)
            stop.atexit = False
            self._stop_loops.append(stop)
            self._own_loops.append(loop)
        return self._own_loops[0]

    def cancel_after(self, timeout: float | None) -> None:
        """Before `close`: cancel what is left by then. Until then work may wait for any future."""
        if timeout is not None:
            if math.isnan(timeout):
                raise ValueError("timeout must be None or a number of seconds, got nan")
            self._cancel_times.append(time.monotonic() + timeout)

    def close(
        self, cancel: bool, blocked_loop: Loop | None = None, *, may_block: bool = False
    ) -> Future[None]:
        """Start closing, or expedite it. The future completes when the threads have ended.

        Coroutines that have started on `blocked_loop` are given up, since the caller keeps that
        loop from running. With `may_block`, it does the closing itself if no thread can be had.
        """
        if blocked_loop is not None:
            self._blocked_loop = blocked_loop
        self.closing = True
        if cancel and self.give_up_at is None:
            self.give_up_at = time.monotonic() + GRACE_SECONDS
        unfinished, has_closer = list(self.pending), True
        try:
            ended = (
                self.sweep(FutureCancelled, "the engine was closed", CANCELLED) if cancel else []
            )
            self.refuse_new_work()
            self.counter.wake()
            try:
                if self._not_wound_down:  # Before the callbacks, one of which may wait for it.
                    spawn(self._wind_down)
            except NO_THREAD:
                has_closer = False
            self._announce(ended)
        except INTERRUPTS:  # A later close would pass over those that this one has ended.
            for work in filter(Work.cancelled, unfinished):
                work.on_abandon()
                work.announce(True)
            raise
        if may_block and not has_closer:
            self._blocked_loop = running_loop()
            self._wind_down()
        return self._closed

    def refuse_new_work(self) -> None:
        self.closing = True
        for coroutine in list(self.coroutines):
            self.abandon_if_blocked(coroutine)
        for work in list(self.pending):
            work.on_closing()

    def is_winding_down(self) -> bool:
        return not self._not_wound_down

    def sweep(self, error: type[Exception], reason: str, state: int) -> list[Future[Any]]:
        """End all that is pending before any callback runs, since one may wait for another."""

        def end_pending() -> list[Future[Any]]:
            unfinished = (work for work in list(self.pending) if not work.settle_state)
            return [work for work in unfinished if work.preempt(error(reason), state)]

        # New parts are refused only after one pass. Work that it had yet to reach would fail with
        # the refusal of its fork, in place of ending for this reason.
        self.is_sweeping = True
        ended = end_pending()
        self._swept = True
        return ended + end_pending()

    def _announce(self, ended: list[Future[Any]]) -> None:
        for work in ended:
            work.announce(True)

    def abandon_if_blocked(self, coroutine: CoroutineFuture) -> None:
        loop = coroutine.loop
        # One that is still being handed to its loop cannot be moved yet, and would seem started.
        if not (self.closing or Process.is_exiting) or not self.coroutines.get(coroutine):
            return
        if loop is self._blocked_loop:
            with contextlib.suppress(Exception):  # No thread or file can be had for another loop.
                coroutine.move_off(loop)
        has_stopped = is_asyncio(loop) and not loop.is_running()
        if coroutine.loop is self._blocked_loop or has_stopped:
            coroutine.give_up(
                EngineClosed("the engine was closed while this coroutine's loop could not run")
            )

    def cancel_coroutines(self) -> None:
        for coroutine in list(self.coroutines):
            self.abandon_if_blocked(coroutine)
            if coroutine.owner is not None:  # Otherwise it is a source, which is cleaning up.
                coroutine.cancel()

    def let_go(self) -> None:
        """For an engine that was dropped unclosed. Its work goes on, and then its threads end."""
        for pool in self.pools:
            pool.stop()

    def _wind_down(self) -> None:
        try:
            self._not_wound_down.pop()  # Claimed here, where Ctrl-C cannot come in between.
        except IndexError:
            return
        self._closer = threading.get_ident()
        try:
            self._use_time_given()
            timers = TimerWatch(self, GRACE_SECONDS)
            while self._wait_until_idle() and self.give_up_at is None:
                if not (self._awaits_download() or timers.is_awaited() or self.counter.tokens):
                    break
                time.sleep(self._time_to_look(_LOOK_SECONDS / 10))
            self._announce(self.sweep(EngineClosed, WAITED_FOR_INPUT, FAILED))
            is_idle = self._wait_until_idle()
            threads = [thread for pool in self.pools for thread in list(pool.threads)]
            self.let_go()
            for stop in self._stop_loops:
                stop()
            for thread in threads if is_idle else ():
                with contextlib.suppress(RuntimeError):  # It has yet to start.
                    thread.join(GRACE_SECONDS)
            if not is_idle:
                self.report_stuck_work()
        finally:
            self._closer = None
            self._closed.set_result(None)

    def _awaits_download(self) -> bool:
        """Nothing counts one that no worker began. Its callbacks may begin the next."""
        arriving = list(withheld)  # First, so that none falls between the two looks.
        graph = wait_graph(list(self.pending)) if arriving else {}
        return bool(graph) and any(future in graph or future.settle_state for future in arriving)

    def _use_time_given(self) -> None:
        """An idle engine may yet get the input that it waits for, as from a timer or a socket."""
        pause, watch = _LOOK_SECONDS / 100, StallWatch(self, math.inf)
        while self._cancel_times and self.pending and self.give_up_at is None:
            time.sleep(self._time_to_look(pause))
            pause = min(2 * pause, _LOOK_SECONDS / 5)
            self._look(watch)

    def _look(self, watch: StallWatch) -> None:
        for coroutine in list(self.coroutines):
            self.abandon_if_blocked(coroutine)
        watch.look()

    def _time_to_look(self, longest: float) -> float:
        """Seconds until the next look. If a close's timeout has passed, this cancels the work."""
        if not self._cancel_times or self.give_up_at is not None:
            return longest
        if (left := min(self._cancel_times) - time.monotonic()) <= 0:
            self.close(cancel=True)
        return min(max(left, 0), longest)

    def _wait_until_idle(self) -> bool:
        watch = StallWatch(self, GRACE_SECONDS)
        while put_off or not self.counter.wait(self._time_to_look(_LOOK_SECONDS)):
            if put_off:  # Its thread may be in a signal handler, which does not wait for us.
                time.sleep(_LOOK_SECONDS / 10)
            if (deadline := self.give_up_at) is not None and time.monotonic() >= deadline:
                return False
            self._look(watch)
        return True

    def report_stuck_work(self) -> None:
        for pool in self.pools:
            for thread, state in pool.threads.copy().items():
                if isinstance(work := state.work, Work):
                    what = work.describe(thread)
                    log.warning("gave up waiting after %g s for %s", GRACE_SECONDS, what)

    def cancel_at_exit(self, deadline: float) -> None:
        """Python 3.12 may start no thread by now, so this does the least that is needed, here."""
        self.closing, self.give_up_at = True, deadline
        ended = self.sweep(FutureCancelled, "the interpreter is exiting", CANCELLED)
        end_without_callbacks(ended, wake_waiters=True)
        for coroutine in list(self.coroutines):
            self.abandon_if_blocked(coroutine)

    def _forked(self) -> None:
        inherited, self.pending = self.pending, {}
        self._start_afresh()
        failure = Failure(EngineClosed("this work stayed in the process that was forked"))
        failure.silence()
        ended: list[Future[Any]] = [w for w in inherited if w.settle_with(FAILED, failure, None)]
        end_without_callbacks(ended, wake_waiters=False)


def _forked() -> None:
    local.thread.workers = local.thread.work = None
    for scheduler in list(_schedulers):
        scheduler._forked()


after_fork(_forked)
