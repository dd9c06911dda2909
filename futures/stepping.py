"""A device coroutine has its streams current in each step, and never across an await.

So have the tasks that it starts, as with `asyncio.gather` or a task group. They all run on one
thread, so each step simply follows the one before, whoever took that.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from anabranch.devices import Device
from anabranch.devices.backend import BackendStream
from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease
from anabranch.devices.pytorch import SteppedModes, inherited_modes, modes_here
from anabranch.devices.stream import note_streams_in
from anabranch.futures.loops import Loop, is_asyncio, until_done
from anabranch.futures.signals import completion_of

MAX_STEPS_AHEAD = 16

# Under trio: the lease of the coroutine that a task descends from, and that one's own task.
_ancestor: ContextVar[tuple[Lease | None, object] | None] = ContextVar("lineage", default=None)


def discard(awaitable: Awaitable[Any]) -> None:
    if inspect.iscoroutine(awaitable):
        awaitable.close()


class OnStreams:
    def __init__(
        self, awaitable: Awaitable[Any], lease: Lease | None, loop: Loop, *, is_helper: bool = False
    ) -> None:
        self._awaitable = awaitable
        self._lease = lease
        self._loop = loop
        self._is_helper = is_helper
        self._met: dict[Device, BackendStream] = {}
        self._reached: set[object] = set()
        self._ahead: deque[Fence] = deque()

    def __await__(self) -> Generator[Any, Any, Any]:
        steps, lease = self._awaitable.__await__(), self._lease
        if _ancestor.get() is not None:  # It was submitted by such a task, and is none of them.
            _ancestor.set(None)
        modes = inherited_modes.get()
        if lease is None and modes is None:
            return (yield from steps)
        if lease and (self._is_helper or lease.begin_steps(gc.get_referents(self._awaitable))):
            take_step: Callable[..., Any] = partial(self._step_on_streams, lease)
        else:
            take_step = self._adopting_step if modes else self._plain_step
        if modes:
            take_step = partial(_step_in_modes, SteppedModes(modes), take_step)
        resume: Callable[[], Any] = partial(steps.send, None)
        try:
            while True:
                try:
                    request = take_step(resume)
                except StopIteration as end:
                    return end.value
                try:
                    resume = partial(steps.send, (yield request))
                    if len(self._ahead) >= MAX_STEPS_AHEAD:
                        yield from until_done(completion_of(self._ahead.popleft()))
                except GeneratorExit:
                    steps.close()
                    raise
                except BaseException as thrown:
                    resume = partial(steps.throw, thrown)
        finally:
            if lease and self._met:
                with contextlib.suppress(Exception):
                    lease.cover(self._met)

    def _plain_step(self, resume: Callable[[], Any]) -> Any:
        outer = note_streams_in(self._met)
        try:
            return resume()
        finally:
            note_streams_in(outer)

    def _adopting_step(self, resume: Callable[[], Any]) -> Any:
        with self._adopting_tasks(None):
            return self._plain_step(resume)

    def _step_on_streams(self, lease: Lease, resume: Callable[[], Any]) -> Any:
        with _entered(lease, searches=not self._is_helper), self._adopting_tasks(lease):
            request = resume()
        # Each step holds what it could read. If that keeps changing, the device must keep up.
        if not self._is_helper and (reached := lease.reached_arrays()) != self._reached:
            self._reached = reached
            self._ahead.append(lease.fence.order_only())
        return request

    @contextlib.contextmanager
    def _adopting_tasks(self, lease: Lease | None) -> Iterator[None]:
        """The tasks that it starts meanwhile get its streams, and its PyTorch modes."""
        loop = self._loop
        if not is_asyncio(loop):
            if _ancestor.get() is None:
                lowlevel = sys.modules["trio"].lowlevel
                _ancestor.set((lease, lowlevel.current_task()))
                lowlevel.add_instrument(_instrument())
            yield
            return
        # Only for the length of this step, in which no other task runs.
        outer = loop.get_task_factory()
        loop.set_task_factory(ours := partial(_make_task, outer, lease))
        try:
            yield
        finally:
            if loop.get_task_factory() is ours:
                loop.set_task_factory(outer)


def _step_in_modes(modes: SteppedModes, take_step: Callable[..., Any], resume: object) -> Any:
    with modes.step():
        return take_step(resume)


@contextlib.contextmanager
def _entered(lease: Lease, searches: bool) -> Iterator[None]:
    """On a failed device there are no streams to be had, yet the clean-up must run."""
    has_streams, lease.searches = False, searches
    with contextlib.suppress(Exception):
        has_streams = bool(lease.__enter__())
    try:
        yield
    finally:
        if has_streams:
            with contextlib.suppress(Exception):  # The fault reaches its future in any case.
                lease.__exit__()


def _make_task(outer: Any, lease: Lease | None, loop: Loop, coroutine: Any, **options: Any) -> Any:
    modes = modes_here()

    async def stepped() -> Any:
        inherited_modes.set(modes)
        return await OnStreams(coroutine, lease, loop, is_helper=True)

    if not inspect.iscoroutine(coroutine) or getattr(outer, "func", None) is _make_task:
        wrapped = coroutine
    else:
        wrapped = stepped()
        wrapped.__qualname__ = coroutine.__qualname__  # type: ignore[attr-defined]
    if outer is None:
        task = sys.modules["asyncio"].Task(wrapped, loop=loop, **options)
    else:
        task = outer(loop, wrapped, **options)
    task.add_done_callback(lambda _: discard(coroutine))  # If it was cancelled before it began.
    return task


@cache
def _instrument() -> Any:
    import trio

    class Instrument(trio.abc.Instrument):
        def __init__(self) -> None:
            self._steps: dict[object, contextlib.ExitStack[Any]] = {}
            self._modes: dict[object, SteppedModes] = {}

        def task_spawned(self, task: Any) -> None:
            if _ancestor.get() and task.context.get(_ancestor) and (modes := modes_here()):
                self._modes[task] = SteppedModes(modes)

        def task_exited(self, task: Any) -> None:
            self._modes.pop(task, None)

        def before_task_step(self, task: Any) -> None:
            lease, ancestor = task.context.get(_ancestor) or (None, task)
            if task is not ancestor:
                self._steps[task] = step = contextlib.ExitStack()
                if modes := self._modes.get(task):
                    step.enter_context(modes.step())
                if lease:
                    step.enter_context(_entered(lease, searches=False))

        def after_task_step(self, task: Any) -> None:
            if step := self._steps.pop(task, None):
                step.close()

    return Instrument()
