"""Running a coroutine on some event loop, as a future."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from functools import partial
from typing import Any

from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease
from anabranch.devices.structure import captured_by
from anabranch.futures.blocking import upstream, waiting_for_itself
from anabranch.futures.dispatch import coroutine_work
from anabranch.futures.errors import BrokenPromise, FutureCancelled
from anabranch.futures.failure import is_ctrl_c
from anabranch.futures.future import CANCELLED, FAILED, Future
from anabranch.futures.loops import Loop, call_soon, is_asyncio, running_loop

_NEVER = 1e9  # Seconds.


def discard(awaitable: Awaitable[Any]) -> None:
    if inspect.iscoroutine(awaitable):
        awaitable.close()


class CoroutineFuture(Future[Any]):
    """`ended` completes once the coroutine has really ended, which after a cancel is later."""

    __slots__ = ("_interrupt", "_owner", "_task", "ended", "loop")

    def __init__(self, loop: Loop, owner: Future[Any] | None) -> None:
        super().__init__()
        self.loop = loop
        self.ended: Future[None] = Future([])
        self._owner = weakref.ref(owner) if owner else None  # The future that its user holds.
        # These two are set on the loop only.
        self._interrupt: Callable[[], object] | None = None
        self._task: object = None

    def _stop(self) -> None:
        call_soon(self.loop, lambda: self._interrupt and self._interrupt())

    def give_up(self, reason: BaseException, state: int = FAILED) -> None:
        """For when the coroutine has ended without an outcome, or never will end."""
        self._abandon(reason, state)
        self.ended.try_set_result(None)

    def _refuse_to_await(self, future: Future[Any]) -> None:
        # A task that the coroutine has spawned shares its context, but may wait for it.
        if running_loop() is self.loop and self._task is _current_task(self.loop) and self._owner:
            owner = self._owner()
            if any(link is owner and is_needed for link, is_needed in upstream(future)):
                raise waiting_for_itself()


def _current_task(loop: Loop) -> object:
    if is_asyncio(loop):
        return sys.modules["asyncio"].current_task()
    return sys.modules["trio"].lowlevel.current_task()


class Job:
    """Runs `awaitable` on `loop`: on pool streams that follow `after`, if that names a device.

    Once started it must be owned by the loop alone: a loop that closes drops it, and that fails
    the future.
    """

    def __init__(
        self, awaitable: Awaitable[Any], loop: Loop, after: Fence | None, owner: Future[Any] | None
    ) -> None:
        self.future = CoroutineFuture(loop, owner)
        self._awaitable: Awaitable[Any] | None = awaitable
        self._after = after

    def start(self, context: Context) -> Future[Any]:
        """Callable from any thread."""
        call_soon(self.future.loop, partial(self._spawn, context.copy()))
        return self.future

    def _spawn(self, context: Context) -> None:
        future, awaitable, self._awaitable = self.future, self._awaitable, None
        assert awaitable is not None
        if not is_asyncio(future.loop):
            import trio

            try:
                trio.lowlevel.spawn_system_task(self._on_trio, awaitable, context=context)
            except RuntimeError:  # The loop is shutting down.
                discard(awaitable)
            return
        import asyncio

        run = _run(future, awaitable, self._after, asyncio.CancelledError)
        task = future.loop.create_task(run, context=context)
        # asyncio keeps tasks weakly. A timer that never comes keeps this one, and us, exactly as
        # long as the loop is open.
        keeper = weakref.ref(future.loop.call_later(_NEVER, lambda *kept: None, self, task))
        future._interrupt = task.cancel

        def ended(task: Any) -> None:
            discard(awaitable)  # It has not begun if the task was cancelled before its first step.
            future._interrupt = None
            future.give_up(FutureCancelled("the coroutine was cancelled"), CANCELLED)
            if timer := keeper():
                timer.cancel()

        task.add_done_callback(ended)

    async def _on_trio(self, awaitable: Awaitable[Any]) -> None:
        import anyio

        try:
            with anyio.CancelScope() as scope:
                self.future._interrupt = scope.cancel
                await _run(self.future, awaitable, self._after, anyio.get_cancelled_exc_class())
        finally:
            self.future.give_up(FutureCancelled("the coroutine was cancelled"), CANCELLED)

    def __del__(self) -> None:
        if self._awaitable is not None:
            discard(self._awaitable)
        self.future.give_up(BrokenPromise("the event loop closed before the coroutine finished"))


async def _run(
    future: CoroutineFuture,
    awaitable: Awaitable[Any],
    after: Fence | None,
    cancellation: type[BaseException],
) -> None:
    if future.done():
        discard(awaitable)
        return
    coroutine_work.set(future)
    future._task = _current_task(future.loop)
    streams = _OnStreams(awaitable, after)
    try:
        value = await streams
    except (cancellation, GeneratorExit):
        raise
    except BaseException as error:
        future._announce(future._fail(error, streams.fence))
        if is_ctrl_c(error) and is_asyncio(future.loop):
            raise
    else:
        future._announce(future._succeed(value, streams.fence))
    finally:
        future._task = None
        if future.done() or future._fence is not None:  # With a fence, it is as good as done.
            future.ended.try_set_result(None)
        del future, awaitable


class _OnStreams:
    """Makes pool streams current during each step of a coroutine, and never across an await."""

    def __init__(self, awaitable: Awaitable[Any], after: Fence | None) -> None:
        self._awaitable = awaitable
        if after is not None:
            after.accept_hand_offs()
        self.fence = after if after is not None and after.device is not None else None

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._awaitable.__await__()
        if self.fence is None:
            return (yield from steps)
        arguments = captured_by(self._awaitable)
        resume: Callable[[], Any] = partial(steps.send, None)
        while True:
            lease = Lease((), self.fence, None, arguments)
            try:
                with lease:
                    try:
                        request = resume()
                    except StopIteration as end:
                        return end.value
            finally:
                self.fence = lease.fence
            try:
                resume = partial(steps.send, (yield request))
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                resume = partial(steps.throw, thrown)
