"""The bridge to event loops: finding the running one, and waking it from any thread.

asyncio and uvloop are driven directly, which spares their users the import of anyio's back end
on the loop. Trio goes through anyio.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from functools import partial
from sys import modules
from types import FrameType, coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from anabranch.devices.threads import INTERRUPTS
from anabranch.futures.dependencies import expedite
from anabranch.futures.dispatch import ThreadState, Waiter, coroutine_work, local, note_wait
from anabranch.futures.priorities import pass_priority_on, priorities_in_use

if TYPE_CHECKING:
    from anabranch.futures.future import Future

Loop: TypeAlias = Any  # An asyncio event loop or a trio token.


def running_loop() -> Loop | None:
    """The event loop running on this thread. Every submit asks, so this imports nothing."""
    loop = None
    try:
        if "asyncio.events" in modules:
            loop = modules["asyncio.events"]._get_running_loop()
        is_in_trio = "trio" in modules and modules["sniffio"].thread_local.name == "trio"
        if is_in_trio and (loop is None or _is_trio_innermost()):
            return modules["trio"].lowlevel.current_trio_token()
    except (RuntimeError, AttributeError, KeyError):  # Another thread is still importing it.
        pass
    return loop


def _is_trio_innermost() -> bool:
    """One loop may run inside the other, as with `trio.run` in a notebook's cell."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in ("trio._core._run", "asyncio.base_events", "asyncio.runners"):
            return bool(module == "trio._core._run")
        frame = frame.f_back
    return False


def is_asyncio(loop: Loop) -> bool:
    return hasattr(loop, "call_soon_threadsafe")


def call_soon(loop: Loop, callback: Callable[[], object]) -> bool:
    """Queue `callback` on `loop`, from any thread. False if the loop has closed."""
    try:
        if is_asyncio(loop):
            loop.call_soon_threadsafe(callback)
        else:
            loop.run_sync_soon(callback)
    except RuntimeError:
        return False
    return True


def is_running(loop: Loop) -> bool:
    return bool(loop.is_running()) if is_asyncio(loop) else call_soon(loop, int)


def keep_while_open(loop: Loop, *things: object) -> Any:
    """A timer that never comes, by which an asyncio loop keeps `things` until it closes."""
    return loop.call_later(1e9, lambda *kept: None, *things)


class WakeQueue:
    """Carries wake-ups to one loop, with one signal to the loop for a whole burst."""

    __slots__ = ("__weakref__", "_eventfd", "_is_reading", "_loop", "_signalled", "_wakes")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._wakes: deque[Callable[[], object]] = deque()
        self._signalled = self._is_reading = False
        self._eventfd: int | None = None
        # asyncio's own way to wake its loop is a quarter of a short round trip.
        selector_loop = getattr(modules.get("asyncio"), "SelectorEventLoop", None)
        if type(loop) is selector_loop and hasattr(os, "eventfd"):
            with suppress(OSError):  # No file is left.
                eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                weakref.finalize(self, os.close, eventfd).atexit = False
                Context().run(loop.add_reader, eventfd, self._read, eventfd)  # It keeps a context.
                self._eventfd = eventfd

    def post(self, wake: Callable[[], object]) -> None:
        self._wakes.append(wake)
        try:
            self._signal()
        except INTERRUPTS:  # Or the loop could seem signalled, and never be again.
            self._signalled = False
            self._signal()
            raise

    def _signal(self) -> None:
        if not self._signalled:
            self._signalled = True
            # A loop that a resumed task runs again, as in a notebook, cannot enter a reader twice.
            if self._eventfd is not None and not (self._is_reading or self._loop.is_closed()):
                os.eventfd_write(self._eventfd, 1)
            elif not call_soon(self._loop, self._run):
                self._signalled = False
                self._wakes.clear()

    def _read(self, eventfd: int) -> None:
        try:
            self._is_reading = True
            os.eventfd_read(eventfd)
            self._run()
        except BlockingIOError:  # A nested run of the loop has got there first.
            pass
        finally:
            self._is_reading = False

    def _run(self) -> None:
        # Cleared first: a wake-up posted from here on signals again, and is left for that turn,
        # so that a busy task cannot keep the loop here.
        self._signalled = False
        try:
            for _ in range(len(self._wakes)):
                if self._wakes:  # Or a nested run of the loop has taken them.
                    self._wakes.popleft()()
        except BaseException:  # A task that was resumed has raised SystemExit or the like.
            self._signal()
            raise


class _Latest(threading.local):
    queue: WakeQueue | None = None  # A thread runs one loop at a time.


_latest = _Latest()
_queues: weakref.WeakValueDictionary[int, WakeQueue] = weakref.WeakValueDictionary()


class LoopWaiter(Waiter):
    """Calls `wake` on `loop` when a future is done. Make it on that loop's thread."""

    __slots__ = ("_queue", "_wake")

    def __init__(self, loop: Loop, wake: Callable[[], object]) -> None:
        queue = _latest.queue
        if queue is None or queue._loop is not loop:
            queue = _latest.queue = _queues[id(loop)] = _queues.get(id(loop)) or WakeQueue(loop)
        queue._signalled = False  # Ctrl-C may have made the loop drop the last signal.
        self._queue = queue
        self._wake = wake
        self.refusal = None

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._queue.post(self._wake)


class _Suspension:
    """What an asyncio task waits on, by the protocol of `asyncio.isfuture`.

    A real future would resume the task only in the loop's next turn, which adds a tenth to the
    time of a short round trip.
    """

    __slots__ = ("_asyncio_future_blocking", "_cancel_args", "_loop", "_resume")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._asyncio_future_blocking = True
        self._cancel_args: tuple[Any, ...] | None = None
        self._resume: Callable[[], object] | None = None

    def __iter__(self) -> Generator[Any, Any, None]:
        yield self

    def get_loop(self) -> Loop:
        return self._loop

    def add_done_callback(self, callback: Callable[[Any], object], *, context: Context) -> None:
        self._resume = partial(context.run, callback, self)

    def wake(self) -> None:
        resume, self._resume = self._resume, None
        if resume is not None:  # Otherwise its task has been cancelled.
            resume()

    def cancel(self, msg: Any = None) -> bool:
        resume, self._resume = self._resume, None
        if resume is not None:
            self._cancel_args = () if msg is None else (msg,)
            self._loop.call_soon(resume)
        return resume is not None

    def done(self) -> bool:
        return self._resume is None

    def cancelled(self) -> bool:
        return self._cancel_args is not None

    def result(self) -> None:
        if self._cancel_args is not None:
            raise modules["asyncio"].CancelledError(*self._cancel_args)


def until_done(future: Future[Any]) -> Generator[Any, Any, None]:
    """Suspend the running task until `future` is done. Being cancelled only detaches it."""
    future.break_if_orphaned()
    own = coroutine_work.get()
    loop = running_loop()
    if is_asyncio(loop):
        pause = _Suspension(loop)
        waiter, suspension = LoopWaiter(loop, pause.wake), pause.__iter__
    else:
        import anyio
        from anyio.lowlevel import current_token

        event = anyio.Event()
        waiter = LoopWaiter(current_token().native_token, event.set)

        def suspension() -> Generator[Any, Any, None]:
            return event.wait().__await__()

    thread, lists = local.thread, []
    try:
        if own is not None or thread.work is not None:
            waiter.future, waiter.is_endless = future, bool(own and own.check_await(future))
            lists = note_wait(waiter, thread)
            if own is None or own.ended.is_expedited:
                expedite(future)
        if priorities_in_use:
            pass_priority_on(future, thread.work or (own and own.ended))
        if future.listen_if_pending(waiter):
            yield from suspension()
    finally:
        future.done_listeners.pop(waiter, None)
        for waiters in lists:
            waiters.pop(waiter, None)
    if waiter.refusal is not None:
        waiter.raise_if_refused()


async def wait_shielded(future: Future[Any]) -> None:
    """Wait until `future` is done, in a cancelled scope too. A cancel is raised afterwards."""
    if future.settle_state:
        return
    shield: AbstractContextManager[Any] = nullcontext()
    if "anyio" in modules or not is_asyncio(running_loop()):
        import anyio

        shield = anyio.CancelScope(shield=True)
    # asyncio's own cancels pass through any shield.
    cancellation = getattr(modules.get("asyncio"), "CancelledError", ())
    cancel = None
    with shield:
        while not future.settle_state:
            try:
                await _done(future)
            except cancellation as error:
                cancel = error
    if cancel is not None:
        try:
            raise cancel
        finally:
            del cancel  # The traceback keeps this frame.


@coroutine
def _done(future: Future[Any]) -> Generator[Any, Any, None]:
    yield from until_done(future)
