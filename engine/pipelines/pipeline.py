"""Stages that overlap, and the iterator over their results."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Final

from anabranch.devices import Device, DeviceLike
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import guarded
from anabranch.engine.engine import Engine
from anabranch.engine.pipelines.flow import Flow, Item
from anabranch.engine.pipelines.progress import ProgressBar
from anabranch.engine.pipelines.stages import Skip, Stage, WithOptions, prepare
from anabranch.engine.runtime.scheduler import GRACE_SECONDS
from anabranch.futures import Future
from anabranch.futures.lowlevel import Loop, block, is_asyncio, running_loop, wait_shielded


def _require_depth(depth: Any) -> None:
    if not hasattr(depth, "__index__") or depth < 1:
        raise ValueError(f"depth must be an integer of at least 1, got {depth!r}")


class Pipeline(Opaque):
    """Stages that work on different items at the same time. Each gets the last one's result.

    Args:
        stages: Graphs, programs, tasks, and plain or coroutine functions. For a graph or a
            program with several inputs, a tuple binds by position and a dict by name.
        depth: How many items a stage may hold. One counts until its device work has ended, and
            the next stage or the consumer has taken it.
        placement: Maps the devices that graphs and tasks name to real ones.
    """

    SKIP: Final = Skip.SKIP
    """A stage returns this to drop its item."""

    def __init__(
        self,
        engine: Engine,
        stages: Iterable[Any],
        depth: int = 2,
        placement: Mapping[DeviceLike, DeviceLike] | None = None,
    ) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"a pipeline takes an Engine first, then its stages; got {engine!r}")
        if not isinstance(stages, Iterable):
            raise TypeError(f"stages must be a list, got {stages!r}")
        _require_depth(depth)
        devices = {Device(old): Device(new) for old, new in (placement or {}).items()}
        self._engine = engine
        self._stages = list(prepare(engine, stages, depth, devices))
        if not self._stages:
            raise ValueError("a pipeline needs at least one stage")

    @staticmethod
    def stage(
        work: Any, *, depth: int | None = None, flush: Callable[[], Any] | None = None
    ) -> WithOptions:
        """Give one stage options of its own.

        Args:
            depth: In place of the pipeline's.
            flush: Called after the stage's last item, as the stage would be. Its result is one
                more item, unless it is `SKIP`. It makes a function or a task `ordered`.
        """
        if depth is not None:
            _require_depth(depth)
        if flush is not None and not callable(flush):
            raise TypeError(f"flush must be a function without arguments, got {flush!r}")
        return WithOptions(work, depth, flush)

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Results:
        """The results for `items`, in order, for `for` or `async for`.

        Work starts when the first is asked for, and `items` is read only as fast as there is
        room. An item that fails raises in its place, or with `return_exceptions` is yielded as
        its error. `progress` shows a bar on standard error.
        """
        if not isinstance(items, Iterable | AsyncIterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be an iterable or an async iterable, got {items!r}")
        self._engine.work_scheduler.require_open()
        return Results(self._engine, self._stages, items, return_exceptions, progress)

    def __repr__(self) -> str:
        return f"<Pipeline of {', '.join(stage.label for stage in self._stages)}>"


class Results(Opaque):
    """An iterator, sync and async. Closing it or dropping it stops the work.

    It is no generator, because an async one that is dropped is closed only later, or never.
    """

    def __init__(
        self,
        engine: Engine,
        stages: Sequence[Stage],
        items: Any,
        return_exceptions: bool,
        progress: bool,
    ) -> None:
        self._engine = engine  # Kept alive: a dropped engine stops its threads.
        self._stages = stages
        self._unstarted = [items]
        self._starting = guarded(threading.Lock())
        self._return_exceptions = return_exceptions
        self._shows_progress = progress
        self._flow: Flow | None = None
        self._blocked_thread: int | None = None

    def __iter__(self) -> Results:
        return self

    def __aiter__(self) -> Results:
        return self

    def __next__(self) -> Any:
        try:
            while isinstance(item := self._take(None), Future):
                block(item, None, "async for")
            if item is None:
                raise StopIteration
            return _outcome(item)
        except BaseException:
            self.close()
            raise
        finally:
            item = None
            del self  # An error that was yielded may keep this frame, and `break` must drop us.

    async def __anext__(self) -> Any:
        """Being cancelled loses no item: it leaves the next one for whoever asks again."""
        try:
            loop = running_loop()
            if self._flow is None or self._flow.has_results():
                await _checkpoint(loop)  # Or a loop that is slower than the stages never yields.
            while isinstance(item := self._take(loop), Future):
                await item
            try:
                if item is None:
                    raise StopAsyncIteration
                return _outcome(item)
            except BaseException:
                self.close()
                raise
        finally:
            item = None
            del self

    def _take(self, loop: Loop | None) -> Item | Future[None] | None:
        if self._flow is None:
            with self._starting:  # Or a second thread would take this for the end.
                if self._unstarted:
                    self._start(self._unstarted.pop(), loop)
        flow = self._flow
        return flow.take() if flow else None

    def _start(self, items: Any, loop: Loop | None) -> None:
        scheduler = self._engine.work_scheduler
        scheduler.require_open()
        bar = ProgressBar(_length(items)) if self._shows_progress else None
        self._flow = Flow(scheduler, self._stages, loop, self._return_exceptions, bar)
        self._blocked_thread = None if loop else threading.get_ident()
        self._flow.start(items)

    def close(self) -> None:
        """Cancel the work in flight, and close the source if it is a generator."""
        cleanup = self._stop()
        # As after any loop over a generator, its `finally` has run. But a finalizer can be called
        # on any thread, and only the one that was blocking on us anyway may wait.
        if cleanup and self._blocked_thread == threading.get_ident() and not running_loop():
            with contextlib.suppress(TimeoutError):
                block(cleanup, GRACE_SECONDS, None)

    async def aclose(self) -> None:
        """`close` for async code."""
        if cleanup := self._stop():
            await wait_shielded(cleanup)

    def _stop(self) -> Future[None] | None:
        """Returns the end of the source's cleanup, where that is worth waiting for."""
        self._unstarted.clear()
        flow, self._flow = self._flow, None
        if flow is None:
            return None
        flow.close()
        return flow.source.ended if flow.source and flow.source.will_end_soon() else None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


def _outcome(item: Item) -> Any:
    error = item.future.exception()
    if error is None:
        return item.future.result()
    if not item.is_fatal:
        return error
    if item.stage is not None:
        what = "its flush" if item.number is None else f"item {item.number}"
        note = f"in the pipeline's {item.stage.label}, at {what}"
        if note not in getattr(error, "__notes__", ()):
            with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
                error.add_note(note)
    if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the end.
        raise RuntimeError(f"a stage raised {type(error).__name__}") from error
    try:
        raise error
    finally:
        del item, error  # The traceback keeps this frame.


def _length(items: Any) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A loader may define `__len__` and still not know.
        return None


async def _checkpoint(loop: Loop) -> None:
    if is_asyncio(loop):
        await sys.modules["asyncio"].sleep(0)
    else:
        await sys.modules["trio"].lowlevel.checkpoint()
