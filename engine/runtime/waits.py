"""How tasks and strands wait without holding a thread: they are generators, and yield a `Wait`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Generator
from contextvars import copy_context
from typing import Any, TypeAlias, TypeVar

from anabranch.devices import device_of
from anabranch.devices.fence import Fence, device_arrays
from anabranch.devices.lease import Lease
from anabranch.devices.structure import map_leaves
from anabranch.devices.threads import INTERRUPTS
from anabranch.devices.transfer import start_download
from anabranch.engine.ordering.access import Access
from anabranch.engine.profiling.records import COROUTINE, current
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import Future, as_future, coroutines
from anabranch.futures.adapters import is_foreign_future
from anabranch.futures.contexts import home_loop
from anabranch.futures.dependencies import needs
from anabranch.futures.dispatch import ThreadState, local
from anabranch.futures.future import completion_of
from anabranch.futures.placement import may_be_filling
from anabranch.futures.stepping import discard

T = TypeVar("T")

Steps: TypeAlias = Generator[Any, None, T]


class Wait:
    """A pause until `future` is done.

    `is_sure` says that it will complete by itself, so a closing engine waits for it, as it does
    for a place in line. If the
    waiter is stopped, the pause ends at once. With `cancels`, that future is cancelled instead,
    which must bring `future` to its end. `reason` is what a profile says was waited for.
    """

    __slots__ = ("_cancels", "_counter", "_is_sure", "_resume", "future", "reason")
    is_waiter = True

    def __init__(
        self,
        future: Future[Any],
        *,
        is_sure: bool = False,
        cancels: Future[Any] | None = None,
        reason: str = "a future",
    ) -> None:
        self.future = future
        self.reason = reason
        self._is_sure = is_sure or future.is_in_line
        self._cancels = cancels
        self._resume: Callable[[], object] | None = None

    def start(self, resume: Callable[[], object], counter: WorkCounter) -> None:
        """Call `resume`, from any thread, when done or interrupted. It must not block.

        If Ctrl-C cuts it short it is called again, and must then do only what is left.
        """
        self._counter = counter
        if self._is_sure:
            counter.begin()
            if self.future.is_in_line:
                counter.in_line[self] = self.future
        self._resume = resume
        self.future.subscribe(self)

    def interrupt(self) -> None:
        if self._cancels is not None:
            self._cancels.cancel()
        else:
            self.wake()

    def wake(self) -> None:
        """End the pause, whether or not `future` is done."""
        try:
            if self.future.listeners.pop(self, False):
                self._finish()
        except INTERRUPTS:
            self._finish()
            raise

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._finish()

    def _finish(self) -> None:
        if (resume := self._resume) is None:
            return
        self._counter.in_line.pop(self, None)
        resume()
        if self._is_sure:  # After the resumption is queued, so the engine never looks idle.
            self._is_sure = False
            del self._counter.tokens[-1]  # Not by a call, before which Ctrl-C could come.
        self._counter.tell_if_idle()
        self._resume = None


def until(
    future: Future[Any],
    *,
    is_sure: bool = False,
    cancels: Future[Any] | None = None,
    reason: str = "a future",
) -> Steps[None]:
    if not future.status:
        yield Wait(future, is_sure=is_sure, cancels=cancels, reason=reason)


def is_deferred(result: object) -> bool:
    """Whether a task has returned a future or a coroutine, and so has not finished."""
    return isinstance(result, Future) or inspect.iscoroutine(result) or is_foreign_future(result)


def finish(
    result: Any, scheduler: Scheduler, lease: Lease | None, writer: Access | None = None
) -> Steps[Future[Any]]:
    """Wait for a task's deferred result. A coroutine runs on its home loop, or the engine's own."""
    if not inspect.iscoroutine(result):
        future = as_future(result)
        if not future.status and needs(future, local.thread.work):
            raise RuntimeError(
                "a task returned its own future, or one that waits for it: it would hang"
            )
        if writer is not None:
            writer.last_until(future)
        yield from until(future)
        return future
    try:
        loop = home_loop.get() or scheduler.own_loop()
    except BaseException:
        discard(result)
        raise
    future = coroutines.CoroutineFuture(loop, local.thread.work)
    scheduler.coroutines[future] = False
    try:
        future.start(result, lease, copy_context())
        scheduler.coroutines[future] = True
        scheduler.abandon_if_blocked(future)
        yield from until(future.ended, is_sure=True, cancels=future, reason=COROUTINE)
        yield from until(future, is_sure=True)  # Its value may be host memory, still filling.
    finally:
        del scheduler.coroutines[future]
    return future


def device_done(fence: Fence | None) -> Steps[None]:
    """Wait for the device work behind `fence`, and raise its error."""
    completion = completion_of(fence)
    yield from until(completion, is_sure=True, reason="the device")
    completion.value()
    for event in fence.events if fence else ():
        event.acknowledge()


def download(value: T, after: Fence | None, except_kinds: Collection[str] = ()) -> Steps[T]:
    """`value` with its arrays in host memory. They are ready on their devices after `after`."""

    def is_wanted(item: Any) -> bool:
        device = device_of(item)
        return device is not None and device.kind not in except_kinds

    def start() -> Any:
        return map_leaves(value, lambda x: start_download(x) if is_wanted(x) else x)

    if devices := [device_of(array) for array in device_arrays(value) if is_wanted(array)]:
        homes = list(filter(None, devices))
        with Lease(after, device=homes[0], devices=homes) as lease:
            track = current.track
            value = start() if track is None else track.time_download(start, devices)
        yield from device_done(lease.fence)
    elif not except_kinds and after and after.events and may_be_filling(value):
        yield from device_done(after)
    return value


def unwrapped(error: BaseException) -> BaseException:
    """A task's own StopIteration, where one of our generators has turned it into RuntimeError."""
    cause = error.__cause__
    if type(error) is RuntimeError and isinstance(cause, StopIteration) and cause.__traceback__:
        module = cause.__traceback__.tb_frame.f_globals.get("__name__", "")
        if module.startswith("anabranch.engine."):
            return cause
    return error
