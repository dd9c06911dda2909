"""What an engine's work needs of it, and how that is wound down: at close, exit and fork."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from anabranch.devices.structure import Opaque
from anabranch.devices.threads import after_fork, guarded, log, spawn, start_afresh
from anabranch.engine.ir.errors import EngineClosed
from anabranch.engine.runtime.workers import Activity, Workers
from anabranch.futures import Future, FutureCancelled
from anabranch.futures.coroutines import CoroutineFuture
from anabranch.futures.dispatch import coroutine_work, local
from anabranch.futures.failure import Failure
from anabranch.futures.future import CANCELLED, FAILED
from anabranch.futures.loops import Loop, call_soon, is_asyncio

if TYPE_CHECKING:
    from anabranch.engine.runtime.recorder import Recorder

MAX_BLOCKING_TASKS = 128
GRACE_SECONDS = 2.0  # For running nodes to return, once their futures have been cancelled.

_cores: weakref.WeakSet[Core] = weakref.WeakSet()


class Work(Future[Any]):
    """A future that an engine has given out."""

    __slots__ = ()

    def _describe(self, thread: threading.Thread) -> str:
        """What `thread` is running for it."""
        raise NotImplementedError


def _end_without_callbacks(ended: list[Future[Any]], wake_waiters: bool) -> None:
    """Pass failures on to children and collectors, and run none of the user's code."""
    while ended:
        future = ended.pop()
        for listener in list(future._listeners):
            if not future._listeners.pop(listener, False):
                continue
            if isinstance(listener, Future) and listener._take_outcome(future):
                ended.append(listener)
            elif wake_waiters and listener._is_waiter:
                listener._fire(future, local.thread)


class Core(Opaque):
    def __init__(self, threads: int, manage_blas: bool) -> None:
        self._threads = threads
        self._manage_blas = manage_blas
        self.closing = False
        self.pending: dict[Work, None] = {}  # Every future given out and not yet wound up.
        self._start_afresh()
        _cores.add(self)

    def _start_afresh(self) -> None:
        self.recorder: Recorder | None = None  # While a profile is open.
        self.activity = Activity()
        self.workers = Workers(self._threads, "anabranch-worker", self.activity, self._manage_blas)
        self.blocking_workers = Workers(MAX_BLOCKING_TASKS, "anabranch-io", self.activity, False)
        self.coroutines: dict[CoroutineFuture, None] = {}
        self._lock = guarded(threading.Lock())
        self._loop: Loop | None = None
        self._stop_loop: Callable[[], object] = lambda: None
        self._closed: Future[None] = Future([])
        self._not_wound_down = [None]
        self._give_up_at: float | None = None
        self.is_sweeping = self._swept = False
        self._closer: int | None = None  # The thread that is winding the engine down.
        self._blocked_loop: Loop | None = None

    def require_open(self) -> None:
        # Work in flight may still submit its own parts, or a graceful close could not finish it.
        if self.closing and (self._swept or not self.is_own_work()):
            raise EngineClosed("the engine is closed")

    def is_own_work(self) -> bool:
        is_worker = local.thread.workers in (self.workers, self.blocking_workers)
        is_closer = self._closer == threading.get_ident()
        return is_worker or is_closer or coroutine_work.get() in self.coroutines

    def register(self, future: Work) -> None:
        self.pending[future] = None
        if self._swept:  # Closed since `require_open`, and the sweep may have missed it.
            future._abandon(EngineClosed("the engine is closed"))

    def start_recording(self, recorder: Recorder) -> None:
        with self._lock:
            if self.recorder is not None:
                raise RuntimeError("the engine is being profiled already: end that profile first")
            self.recorder = recorder

    def own_loop(self) -> Loop:
        """An asyncio loop for the coroutines of submitters who have none."""
        with self._lock:
            if self._loop is None:
                import asyncio

                self._loop = asyncio.new_event_loop()
                serve = partial(_serve_loop, self._loop)
                start_afresh(threading.Thread(target=serve, name="anabranch-loop", daemon=True))
                # A finalizer acts once. A second stop would cut the loop's own cleanup short.
                self._stop_loop = weakref.finalize(self, call_soon, self._loop, self._loop.stop)
                self._stop_loop.atexit = False
            return self._loop

    def close(self, cancel: bool, blocked_loop: Loop | None = None) -> Future[None]:
        """Start closing, or hurry it. The future completes when the threads have ended.

        Coroutines on `blocked_loop` are given up, since the caller keeps that loop from running.
        """
        if blocked_loop is not None and not self.is_own_work():
            self._blocked_loop = blocked_loop
        self.closing = True
        if cancel and self._give_up_at is None:
            self._give_up_at = time.monotonic() + GRACE_SECONDS
        unfinished = list(self.pending)
        try:
            ended = (
                self._sweep(FutureCancelled, "the engine was closed", CANCELLED) if cancel else []
            )
            for coroutine in list(self.coroutines):
                self.abandon_if_blocked(coroutine)
            self.activity.wake()
            if self._not_wound_down:  # Before the callbacks, one of which may wait for it.
                spawn(self._wind_down)
            self._announce(ended)
        except KeyboardInterrupt:  # A later close would pass over those that this one has ended.
            for work in filter(Work.cancelled, unfinished):
                work._stop()
                work._announce(True)
            raise
        return self._closed

    def _sweep(self, error: type[Exception], reason: str, state: int) -> list[Future[Any]]:
        """End all that is pending before any callback runs, since one may wait for another."""

        def end_pending() -> list[Future[Any]]:
            unfinished = (work for work in list(self.pending) if not work.done())
            return [work for work in unfinished if work._end(error(reason), state)]

        # New parts are refused only after one pass. Work that it had yet to reach would fail with
        # the refusal of its fork, in place of ending for this reason.
        self.is_sweeping = True
        ended = end_pending()
        self._swept = True
        return ended + end_pending()

    def _announce(self, ended: list[Future[Any]]) -> None:
        for work in ended:
            work._announce(True)

    def abandon_if_blocked(self, coroutine: CoroutineFuture) -> None:
        loop = coroutine.loop
        has_stopped = is_asyncio(loop) and loop is not self._loop and not loop.is_running()
        if self.closing and (loop is self._blocked_loop or has_stopped):
            coroutine.give_up(
                EngineClosed("the engine was closed while this coroutine's loop could not run")
            )

    def let_go(self) -> None:
        """For an engine that was dropped unclosed. Its work goes on, and then its threads end."""
        self.workers.stop()
        self.blocking_workers.stop()

    def _wind_down(self) -> None:
        try:
            self._not_wound_down.pop()  # Claimed here, where Ctrl-C cannot come in between.
        except IndexError:
            return
        self._closer = threading.get_ident()
        try:
            self._wait_until_idle()
            reason = "the engine closed while this waited for an input"
            self._announce(self._sweep(EngineClosed, reason, FAILED))
            is_idle = self._wait_until_idle()
            threads = [*self.workers.threads, *self.blocking_workers.threads]
            self.let_go()
            self._stop_loop()
            for thread in threads if is_idle else ():
                thread.join(GRACE_SECONDS)
            if not is_idle:
                self._report_stuck_work()
        finally:
            self._closer = None
            self._closed.set_result(None)

    def _wait_until_idle(self) -> bool:
        while True:
            deadline = self._give_up_at
            if self.activity.wait(None if deadline is None else deadline - time.monotonic()):
                return True
            if deadline is not None and time.monotonic() >= deadline:
                return False

    def _report_stuck_work(self) -> None:
        for workers in (self.workers, self.blocking_workers):
            for thread, state in workers.threads.copy().items():
                if isinstance(work := state.work, Work):
                    what = work._describe(thread)
                    log.warning("gave up waiting after %g s for %s", GRACE_SECONDS, what)

    def _exit(self) -> None:
        """Python 3.12 starts no thread at exit, so this does the least that is needed, here."""
        self.closing = True
        with contextlib.suppress(RuntimeError):
            ended = self._sweep(FutureCancelled, "the interpreter is exiting", CANCELLED)
            _end_without_callbacks(ended, wake_waiters=True)
            for coroutine in list(self.coroutines):
                self.abandon_if_blocked(coroutine)

    def _forked(self) -> None:
        inherited, self.pending = self.pending, {}
        self._start_afresh()
        failure = Failure(EngineClosed("this work stayed in the process that was forked"))
        failure.silence()
        ended: list[Future[Any]] = [w for w in inherited if w._settle(FAILED, failure, None)]
        _end_without_callbacks(ended, wake_waiters=False)


def _serve_loop(loop: Any) -> None:
    import asyncio

    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


@atexit.register
def _exit() -> None:
    """Cancel what is left, and give running nodes a moment. Workers are daemons, so that is all."""
    cores = [core for core in list(_cores) if core._give_up_at is None]
    deadline = time.monotonic() + GRACE_SECONDS
    for core in cores:
        core._give_up_at = deadline
        core._exit()
    for core in cores:
        if not core._wait_until_idle():
            core._report_stuck_work()


def _forked() -> None:
    local.thread.workers = local.thread.work = None
    for core in list(_cores):
        core._forked()


after_fork(_forked)
