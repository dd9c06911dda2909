"""How tasks and strands wait without holding a thread: they are generators, and yield a `Wait`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from contextvars import copy_context
from typing import Any, TypeAlias, TypeVar

from anabranch.devices import device_of
from anabranch.devices.fence import Fence, device_arrays
from anabranch.devices.lease import Lease
from anabranch.devices.structure import map_leaves
from anabranch.devices.transfer import start_download
from anabranch.engine.runtime.core import Core
from anabranch.engine.runtime.workers import Activity
from anabranch.futures import Future, as_future, coroutines
from anabranch.futures.adapters import is_foreign_future
from anabranch.futures.dispatch import ThreadState
from anabranch.futures.future import landing_of
from anabranch.futures.loops import Loop
from anabranch.futures.placement import may_be_filling

T = TypeVar("T")

Steps: TypeAlias = Generator[Any, None, T]


class Wait:
    """A pause until `future` is done.

    `is_sure` says that it will complete by itself, so a closing engine waits for it. `is_own`
    says that it exists only for this waiter, so it is cancelled if the waiter is.
    """

    __slots__ = ("_activity", "_is_own", "_is_sure", "_resume", "future")
    _is_waiter = True

    def __init__(self, future: Future[Any], *, is_sure: bool = False, is_own: bool = False) -> None:
        self.future = future
        self._is_sure = is_sure
        self._is_own = is_own

    def start(self, resume: Callable[[], object], activity: Activity) -> None:
        """Call `resume` once, from any thread, when done or interrupted. It must not block."""
        self._resume: Any = resume
        self._activity = activity
        if self._is_sure:
            activity.begin()
        self.future._subscribe(self)

    def interrupt(self) -> None:
        if self.future._listeners.pop(self, False):
            if self._is_own:
                self.future.cancel()
            self._end()

    def _fire(self, source: Future[Any], thread: ThreadState) -> None:
        self._end()

    def _end(self) -> None:
        resume, self._resume = self._resume, None
        resume()
        if self._is_sure:  # After the resumption is queued, so the engine never looks idle.
            self._activity.end()


def until(future: Future[Any], *, is_sure: bool = False, is_own: bool = False) -> Steps[None]:
    if not future._state:
        yield Wait(future, is_sure=is_sure, is_own=is_own)


def is_deferred(result: object) -> bool:
    """Whether a task has returned a future or a coroutine, and so has not finished."""
    return isinstance(result, Future) or inspect.iscoroutine(result) or is_foreign_future(result)


def finish(result: Any, core: Core, loop: Loop | None, after: Fence | None) -> Steps[Future[Any]]:
    """Wait for a task's deferred result. A coroutine runs on `loop`, or on the engine's own."""
    if not inspect.iscoroutine(result):
        future = as_future(result)
        yield from until(future)
        return future
    loop = loop or core.own_loop()
    job = coroutines.Job(result, loop, after)
    future = job.future
    core.coroutines[future] = loop
    try:
        job.start(copy_context())
        del job  # The loop must be its only owner.
        core.abandon_if_blocked(future)
        yield from until(future, is_sure=True, is_own=True)
    finally:
        del core.coroutines[future]
    return future


def landed(fence: Fence | None) -> Steps[None]:
    """Wait for the device work behind `fence`, and raise its error."""
    landing = landing_of(fence)
    yield from until(landing, is_sure=True)
    landing.value()
    for event in fence.events if fence else ():
        event._acknowledge()


def download(value: T, after: Fence | None) -> Steps[T]:
    """`value` with its arrays in host memory. They are ready on their devices after `after`."""
    if arrays := device_arrays(value):
        with Lease(filter(None, map(device_of, arrays)), after, None) as lease:
            value = map_leaves(value, start_download)
        del arrays
        yield from landed(lease.fence)
    elif after and after.events and may_be_filling(value):
        yield from landed(after)
    return value


def unwrapped(error: BaseException) -> BaseException:
    """A task's own StopIteration, where one of our generators has turned it into RuntimeError."""
    cause = error.__cause__
    if type(error) is RuntimeError and isinstance(cause, StopIteration) and cause.__traceback__:
        module = cause.__traceback__.tb_frame.f_globals.get("__name__", "")
        if module.startswith("anabranch.engine."):
            return cause
    return error
