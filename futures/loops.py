"""The bridge to event loops: finding the running one, and waking it from any thread.

asyncio and uvloop are driven directly, which spares their users the import of anyio's back end
on the loop. Trio goes through anyio.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from anabranch.futures.dispatch import ThreadState, coroutine_work

if TYPE_CHECKING:
    from anabranch.futures.future import Future

Loop: TypeAlias = Any  # An asyncio event loop or a trio token.


def running_loop() -> Loop | None:
    """The event loop running on this thread. Every submit asks, so this imports nothing."""
    events = sys.modules.get("asyncio.events")
    if events is not None and (loop := events._get_running_loop()) is not None:
        return loop
    lowlevel = sys.modules.get("trio.lowlevel")
    if lowlevel is not None:
        try:
            return lowlevel.current_trio_token()
        except (RuntimeError, AttributeError):  # Not in trio, or trio is still being imported.
            pass
    return None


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


class Portal:
    """Carries wake-ups to one loop, with one signal to the loop for a whole burst."""

    __slots__ = ("__weakref__", "_loop", "_signalled", "_wakes")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._wakes: deque[Callable[[], object]] = deque()
        self._signalled = False

    def post(self, wake: Callable[[], object]) -> None:
        self._wakes.append(wake)
        if not self._signalled:
            self._signalled = True
            if not call_soon(self._loop, self._run):
                self._signalled = False
                self._wakes.clear()

    def _run(self) -> None:
        # Cleared first: a wake-up posted from here on is either drained below or signals again.
        self._signalled = False
        while self._wakes:
            self._wakes.popleft()()


# A portal keeps its loop, and so its key, for as long as any waiter keeps the portal.
_portals: weakref.WeakValueDictionary[int, Portal] = weakref.WeakValueDictionary()


class LoopWaiter:
    """Calls `wake` on `loop` when a future is done. Make it on that loop's thread."""

    __slots__ = ("_portal", "_wake")
    _is_waiter = True

    def __init__(self, loop: Loop, wake: Callable[[], object]) -> None:
        portal = _portals.get(id(loop))
        if portal is None:
            portal = _portals[id(loop)] = Portal(loop)
        self._portal = portal
        self._wake = wake

    def _fire(self, source: Future[Any], thread: ThreadState) -> None:
        self._portal.post(self._wake)


def _resolve(signal: Any) -> None:
    if not signal.done():  # Its task may have been cancelled meanwhile.
        signal.set_result(None)


def until_done(future: Future[Any]) -> Generator[Any, Any, None]:
    """Suspend the running task until `future` is done. Being cancelled only detaches it."""
    if (own := coroutine_work.get()) is not None:
        own._refuse_to_await(future)
    loop = running_loop()
    if is_asyncio(loop):
        signal = loop.create_future()  # type: ignore[union-attr]
        waiter, suspension = LoopWaiter(loop, partial(_resolve, signal)), signal.__await__
    else:
        import anyio
        from anyio.lowlevel import current_token

        event = anyio.Event()
        waiter = LoopWaiter(current_token().native_token, event.set)

        def suspension() -> Generator[Any, Any, None]:
            return event.wait().__await__()

    try:
        future._listeners[waiter] = True
        if not future._state:
            yield from suspension()
    finally:
        future._listeners.pop(waiter, None)
