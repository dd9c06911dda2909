"""The iterator over a pipeline's results."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from anabranch.devices.structure import Opaque
from anabranch.devices.threads import guarded
from anabranch.engine.pipelines.flow import Flow
from anabranch.engine.pipelines.items import Item
from anabranch.engine.runtime.scheduler import GRACE_SECONDS
from anabranch.futures import Future, collect_all
from anabranch.futures.lowlevel import Loop, block, is_asyncio, running_loop, wait_shielded


class Results(Opaque):
    """An iterator and a context manager, sync and async. Closing or dropping it stops the work.

    It is no generator, because an async one that is dropped is closed only later, or never.
    """

    def __init__(self, engine: object, make_flow: Callable[[Loop | None], Flow]) -> None:
        self._engine = engine  # Kept alive: a dropped engine stops its threads.
        self._unstarted = [make_flow]
        self._starting = guarded(threading.Lock())
        self._flow: Flow | None = None
        self._blocked_thread: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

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

    def _start(self, make_flow: Callable[[Loop | None], Flow], loop: Loop | None) -> None:
        flow = self._flow = make_flow(loop)
        self._blocked_thread = None if loop else threading.get_ident()
        flow.start()

    def close(self) -> None:
        """Cancel the work in flight, and close the sources that are generators."""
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

    def _stop(self) -> Future[Any] | None:
        """Returns the end of the sources' cleanup, where that is worth waiting for."""
        self._unstarted.clear()
        flow, self._flow = self._flow, None
        if flow is None:
            return None
        flow.close()
        ends = [source.ended for source in list(flow.sources) if source.will_end_soon()]
        return collect_all(ends) if len(ends) > 1 else next(iter(ends), None)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


def _outcome(item: Item) -> Any:
    error = item.future.exception()
    if error is None:
        return item.future.result()
    if not item.is_fatal:
        return error
    if item.label is not None:
        what = "its flush" if item.number is None else f"item {item.number}"
        note = f"in the pipeline's {item.label}, at {what}"
        if note not in getattr(error, "__notes__", ()):
            with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
                error.add_note(note)
    if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the end.
        raise RuntimeError(f"a stage raised {type(error).__name__}") from error
    try:
        raise error
    finally:
        del item, error  # The traceback keeps this frame.


async def _checkpoint(loop: Loop) -> None:
    if is_asyncio(loop):
        await sys.modules["asyncio"].sleep(0)
    else:
        await sys.modules["trio"].lowlevel.checkpoint()
