"""A device coroutine has its streams current in each step, and never across an await.

So have the tasks that it starts, as with `asyncio.gather` or a task group. They all run on one
thread, so each step simply follows the one before, whoever took that.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from anabranch.devices.lease import Lease
from anabranch.futures.loops import Loop, is_asyncio

# Under trio: the lease of the coroutine that a task descends from, and that one's own task.
_lineage: ContextVar[tuple[Lease, object] | None] = ContextVar("lineage", default=None)


def discard(awaitable: Awaitable[Any]) -> None:
    if inspect.iscoroutine(awaitable):
        awaitable.close()


class OnStreams:
    def __init__(self, awaitable: Awaitable[Any], lease: Lease | None, loop: Loop) -> None:
        self._awaitable = awaitable
        self._lease = lease
        self._loop = loop

    def __await__(self) -> Generator[Any, Any, Any]:
        steps, lease = self._awaitable.__await__(), self._lease
        if _lineage.get() is not None:  # It was submitted by such a task, and is none of them.
            _lineage.set(None)
        if lease is None:
            return (yield from steps)
        resume: Callable[[], Any] = partial(steps.send, None)
        while True:
            with _entered(lease), self._adopting_tasks(lease):
                try:
                    request = resume()
                except StopIteration as end:
                    return end.value
            try:
                resume = partial(steps.send, (yield request))
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                resume = partial(steps.throw, thrown)

    @contextlib.contextmanager
    def _adopting_tasks(self, lease: Lease) -> Iterator[None]:
        loop = self._loop
        if not is_asyncio(loop):
            if _lineage.get() is None:
                lowlevel = sys.modules["trio"].lowlevel
                _lineage.set((lease, lowlevel.current_task()))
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


@contextlib.contextmanager
def _entered(lease: Lease) -> Iterator[None]:
    """On a failed device there are no streams to be had, yet the clean-up must run."""
    has_streams = False
    with contextlib.suppress(Exception):
        has_streams = bool(lease.__enter__())
    try:
        yield
    finally:
        if has_streams:
            with contextlib.suppress(Exception):  # The fault reaches its future in any case.
                lease.__exit__()


def _make_task(outer: Any, lease: Lease, loop: Loop, coroutine: Any, **options: Any) -> Any:
    async def stepped() -> Any:
        return await OnStreams(coroutine, lease, loop)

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

        def before_task_step(self, task: Any) -> None:
            lease, ancestor = task.context.get(_lineage) or (None, task)
            if lease and task is not ancestor:
                self._steps[task] = step = contextlib.ExitStack()
                step.enter_context(_entered(lease))

        def after_task_step(self, task: Any) -> None:
            if step := self._steps.pop(task, None):
                step.close()

    return Instrument()
