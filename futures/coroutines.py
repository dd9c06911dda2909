"""Running a coroutine on some event loop, as a future."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease
from anabranch.devices.threads import after_fork, guarded
from anabranch.futures.base import CANCELLED, FAILED
from anabranch.futures.contexts import home_loop, is_handed_down
from anabranch.futures.dependencies import upstream, wait_graph, waiting_for_itself
from anabranch.futures.dispatch import Waiter, coroutine_work
from anabranch.futures.errors import BrokenPromise, FutureCancelled
from anabranch.futures.failure import is_ctrl_c
from anabranch.futures.future import Future
from anabranch.futures.loops import Loop, call_soon, is_asyncio, keep_while_open, running_loop
from anabranch.futures.spare_loops import spare_loop_for
from anabranch.futures.stepping import OnStreams, discard

_SHORT_WAIT_SECONDS = 0.1  # A wait with a shorter timeout is a poll, and simply times out.
_MOVE_AFTER_SECONDS = 1.0


_live: dict[CoroutineEnd, None] = {}
after_fork(_live.clear)


class CoroutineEnd(Future[None]):
    """Completes once a coroutine has really ended, which after a cancel is later."""

    __slots__ = ("coroutine", "is_expedited", "waiters")

    def __init__(self, coroutine: CoroutineFuture) -> None:
        super().__init__([])
        self.is_expedited = False
        self.coroutine: CoroutineFuture | None = coroutine
        self.waiters: dict[Waiter, None] = {}

    def settle_as_signal(self) -> None:
        self.coroutine = None
        _live.pop(self, None)
        self.try_set_result(None)  # Unlike the base's, with what this thread has waited for.

    def current_waits(self) -> Iterable[Waiter]:
        return list(self.waiters)

    def frames(self) -> list[FrameType]:
        """Those that the coroutine is suspended in, outermost first."""
        found, inner = [], (coroutine := self.coroutine) and coroutine._awaitable
        while frame := getattr(inner, "cr_frame", None):
            found.append(frame)
            inner = getattr(inner, "cr_await", None)
        return found


class _Start(NamedTuple):
    awaitable: Awaitable[Any]
    stream_lease: Lease | None
    context: Context


# Whoever pops an entry owns its coroutine: to start it, to move it, or to discard it.
_unstarted: dict[CoroutineFuture, _Start] = {}
after_fork(_unstarted.clear)


class _Moves:
    """A closer and the worker that starts a coroutine can both try to move it."""

    lock: ClassVar[threading.RLock]

    @classmethod
    def reset(cls) -> None:
        cls.lock = guarded(threading.RLock())


_Moves.reset()
after_fork(_Moves.reset)


class CoroutineFuture(Future[Any]):
    __slots__ = ("_awaitable", "_task", "ended", "interrupt", "loop", "owner", "stream_lease")

    def __init__(self, loop: Loop, owner: Future[Any] | None) -> None:
        super().__init__()
        self.loop = loop
        self.ended = CoroutineEnd(self)
        self.stream_lease: Lease | None = None
        self.owner = weakref.ref(owner) if owner else None  # The future that its user holds.
        # These three are set on the loop only.
        self._awaitable: object = None
        self.interrupt: Callable[[], object] | None = None
        self._task: object = None

    def start(self, awaitable: Awaitable[Any], lease: Lease | None, context: Context) -> None:
        """Run `awaitable`, with each step inside `stream_lease`, which has been entered once.

        Callable from any thread.
        """
        self.stream_lease, _live[self.ended] = lease, None
        loop, spawn = self.loop, _OnLoop(self).spawn  # From the next line on, it can be moved.
        _unstarted[self] = _Start(awaitable, lease, context.copy())
        call_soon(loop, spawn)
        if self.settle_state:
            self.on_abandon()

    def has_started(self) -> bool:
        return self not in _unstarted

    def move_off(self, blocked: Loop) -> None:
        """If it has yet to start on `blocked`, start it on a loop that stands in for that."""
        with _Moves.lock:
            if self.loop is blocked and not self.has_started():
                spare = spare_loop_for(blocked)
                if start := _unstarted.pop(self, None):
                    self.loop = spare
                    start.context.run(home_loop.set, spare)
                    self.start(*start)

    def on_abandon(self) -> None:
        if start := _unstarted.pop(self, None):  # Its loop may be a long time in getting to it.
            discard(start.awaitable)
        if self.interrupt is None and self._task is None:
            self.ended.settle_as_signal()
        else:
            call_soon(self.loop, lambda: self.interrupt and self.interrupt())

    def give_up(self, reason: BaseException, state: int = FAILED) -> None:
        """For when the coroutine has ended without an outcome, or never will end."""
        if not self.ended.settle_state:  # Otherwise it has an outcome, which may be withheld.
            self.abandon(reason, state)
            self.ended.settle_as_signal()

    def cover(self, work: Fence | None) -> None:
        super().cover(work)
        if self.owner and (owner := self.owner()):
            owner.cover(work)

    def source_futures(self) -> Iterable[Future[Any]]:
        return (self.ended,)

    def check_await(self, future: Future[Any]) -> bool:
        """Refuse a wait for itself. Returns whether it is the coroutine's own task that waits."""
        # A task that the coroutine has spawned shares its context, but may wait for it.
        is_own_task = running_loop() is self.loop and self._task is _current_task(self.loop)
        if is_own_task and self.owner:
            owner = self.owner()
            if any(link is owner and is_needed for link, is_needed in upstream(future)):
                raise waiting_for_itself()
        return is_own_task


class _Unblocking:
    not_before = 0.0


def unblock_coroutines(future: Future[Any], loop: Loop, seconds: float) -> None:
    """See to the coroutines on `loop`, whose thread has been blocked on `future` for `seconds`."""
    if not _live or time.monotonic() < _Unblocking.not_before:
        return
    began = time.thread_time()
    graph, stuck, has_other_way, is_unknown = wait_graph([future]), set(), False, False
    for link, awaited in graph.items():
        if isinstance(link, CoroutineEnd) and (coroutine := link.coroutine):
            coroutine.move_off(loop)
            if coroutine.loop is loop:
                stuck.add(link)
                continue
        has_other_way |= not awaited
        is_unknown |= not (awaited or link.has_producer())
    # A wait may need a coroutine in a way that cannot be seen. But one that is moved for nothing
    # loses the use of its loop's connections, so that is not done at once.
    for other, start in list(_unstarted.items()) if seconds > _MOVE_AFTER_SECONDS else ():
        if is_unknown or start.context.get(is_handed_down):
            other.move_off(loop)
    # Or a loop of waits, each for the next of many futures, would take quadratic time.
    _Unblocking.not_before = time.monotonic() + 10 * (time.thread_time() - began)
    if not stuck or seconds < _SHORT_WAIT_SECONDS:
        return
    if not has_other_way or any(link in stuck for link, needed in upstream(future) if needed):
        raise RuntimeError(
            "this wait would hang: it blocks the event loop on which a coroutine that it needs "
            "has already started. Await the future instead."
        )


def _current_task(loop: Loop) -> object:
    if is_asyncio(loop):
        return sys.modules["asyncio"].current_task()
    return sys.modules["trio"].lowlevel.current_task()


class _OnLoop:
    """The loop must be its only owner: a loop that closes drops it, and that fails the future."""

    def __init__(self, future: CoroutineFuture) -> None:
        self.future, self._loop = future, future.loop

    def spawn(self) -> None:
        future = self.future
        if future.loop is not self._loop or not (start := _unstarted.pop(future, None)):
            return
        awaitable, lease, context = start
        if not is_asyncio(future.loop):
            import trio

            try:
                trio.lowlevel.spawn_system_task(self._on_trio, awaitable, lease, context=context)
            except RuntimeError:  # The loop is shutting down.
                discard(awaitable)
            return
        import asyncio

        run = _run(future, awaitable, lease, asyncio.CancelledError)
        task = future.loop.create_task(run, context=context)
        # asyncio keeps tasks weakly.
        keeper = weakref.ref(keep_while_open(future.loop, self, task))
        future.interrupt = task.cancel

        def ended(task: Any) -> None:
            discard(awaitable)  # It has not begun if the task was cancelled before its first step.
            future.interrupt = None
            future.give_up(FutureCancelled("the coroutine was cancelled"), CANCELLED)
            if timer := keeper():
                timer.cancel()

        task.add_done_callback(ended)

    async def _on_trio(self, awaitable: Awaitable[Any], lease: Lease | None) -> None:
        import anyio

        try:
            with anyio.CancelScope() as scope:
                self.future.interrupt = scope.cancel
                await _run(self.future, awaitable, lease, anyio.get_cancelled_exc_class())
        finally:
            self.future.give_up(FutureCancelled("the coroutine was cancelled"), CANCELLED)

    def __del__(self) -> None:
        if self.future.loop is self._loop:
            reason = "the event loop closed before the coroutine finished"
            self.future.give_up(BrokenPromise(reason))


async def _run(
    future: CoroutineFuture,
    awaitable: Awaitable[Any],
    lease: Lease | None,
    cancellation: type[BaseException],
) -> None:
    if future.done():
        discard(awaitable)
        return
    coroutine_work.set(future)
    future._task, future._awaitable = _current_task(future.loop), awaitable
    try:
        value = await OnStreams(awaitable, lease, future.loop)
    except (cancellation, GeneratorExit):
        raise
    except BaseException as error:
        future.announce(future.settle_own_error(error, lease.fence if lease else None))
        if is_ctrl_c(error) and is_asyncio(future.loop):
            raise
    else:
        future.announce(future.settle_value(value, lease.fence if lease else None))
    finally:
        future._task = future.stream_lease = future._awaitable = None
        if lease:
            future.cover(lease.fence)
        if not hasattr(future, "unclaimed"):
            future.ended.settle_as_signal()
        del future, awaitable, lease
