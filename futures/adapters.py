"""Converting from and to the futures of `concurrent.futures`, asyncio and PyTorch."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from anabranch.devices.threads import spawn_or_call
from anabranch.futures.blocking import block
from anabranch.futures.dispatch import ThreadState, local
from anabranch.futures.endings import Alert
from anabranch.futures.errors import BrokenPromise, Misuse
from anabranch.futures.failure import is_ctrl_c
from anabranch.futures.future import Future
from anabranch.futures.loops import LoopWaiter, call_soon, is_asyncio, keep_while_open, running_loop

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")


def _is_instance(value: object, module: str) -> bool:
    # If its module has not been imported, no such future can exist.
    return isinstance(value, getattr(sys.modules.get(module), "Future", ()))


def _is_asyncio_future(value: object) -> bool:
    return hasattr(type(value), "_asyncio_future_blocking")


def is_foreign_future(value: object) -> bool:
    return (
        _is_asyncio_future(value)
        or _is_instance(value, "concurrent.futures")
        or _is_instance(value, "torch._C")
    )


@overload
def as_future(
    future: Future[T] | concurrent.futures.Future[T] | asyncio.Future[T],
) -> Future[T]: ...
@overload
def as_future(future: Any) -> Future[Any]: ...
def as_future(future: Any) -> Future[Any]:
    """Adapt a `concurrent.futures`, asyncio or torch future. One of ours is returned as it is.

    Cancelling the adapter leaves the original running.
    """
    if isinstance(future, Future):
        return future
    if not is_foreign_future(future):
        raise Misuse(f"expected a future, got {type(future).__name__}")
    adapter = _Adapter(future)
    if future.done():
        copy_outcome(adapter, future)
    elif not _is_asyncio_future(future):
        future.add_done_callback(_ForeignCallback(adapter))
    elif future.get_loop() is running_loop():
        _listen_on_loop(_ForeignCallback(adapter), future)
    else:
        call_soon(future.get_loop(), partial(_listen_on_loop, _ForeignCallback(adapter), future))
    return adapter


class _Adapter(Future[Any]):
    __slots__ = ("foreign",)
    is_foreign = True

    def __init__(self, foreign: Any) -> None:
        super().__init__()
        self.foreign = weakref.ref(foreign)

    def has_producer(self) -> bool:
        return False


class _ForeignCallback:
    """A foreign future's callback. Dropped uncalled, it fails the adapter, as a promise would."""

    __slots__ = ("_adapter",)

    def __init__(self, adapter: _Adapter) -> None:
        self._adapter = adapter

    def __call__(self, foreign: Any) -> None:
        copy_outcome(self._adapter, foreign)

    def __del__(self) -> None:
        adapter = getattr(self, "_adapter", None)  # Ctrl-C may have cut the constructor short.
        if adapter is None or adapter.settle_state:
            return
        if (foreign := adapter.foreign()) is not None and foreign.done():
            self(foreign)  # Its loop closed before it got to the callbacks.
        else:
            adapter.abandon(BrokenPromise("the future was dropped, or its event loop has closed"))


def _listen_on_loop(callback: _ForeignCallback, foreign: Any) -> None:
    """Somebody may hold on to the future after its loop has closed, so the loop has one too."""
    loop, adapter = foreign.get_loop(), callback._adapter
    foreign.add_done_callback(callback)
    keeper = weakref.ref(keep_while_open(loop, _ForeignCallback(adapter)))
    adapter.add_done_callback(lambda _: (timer := keeper()) and call_soon(loop, timer.cancel))


_shared: weakref.WeakKeyDictionary[Any, Future[Any]] = weakref.WeakKeyDictionary()


def shared_adapter(foreign: Any) -> Future[Any]:
    """One adapter for all collectors, since a callback cannot be taken off a foreign future."""
    adapter = _shared.get(foreign) if is_foreign_future(foreign) else None
    if adapter is None:
        adapter = _shared[foreign] = as_future(foreign)
        key = weakref.ref(foreign)
        adapter.add_done_callback(lambda _: key() is not None and _shared.pop(key(), None))
    return adapter


def copy_outcome(target: Future[Any], foreign: Any) -> None:
    if _is_instance(foreign, "torch._C"):
        try:
            value = foreign.wait()
        except Exception as error:
            target.try_set_exception(error)
        else:
            target.try_set_result(value)
    elif foreign.cancelled():
        target.cancel()
    elif (failure := foreign.exception()) is not None:
        target.try_set_exception(failure)
    else:
        target.try_set_result(foreign.result())


def _nothing() -> None:
    pass


class _Relay:
    """Calls `deliver` when a future is done and its device work has finished."""

    is_waiter = False

    def __init__(self, deliver: Callable[[], object]) -> None:
        self._deliver = deliver

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if source.fence is None or source.device_completion().done():
            self._deliver()
        else:
            # On a thread of its own, because the target runs its user's callbacks.
            alert = Alert(partial(spawn_or_call, lambda: self._deliver()))
            source.device_completion().add_listener(alert)


@cache
def _concurrent_future_class() -> Any:
    import concurrent.futures

    class ConcurrentFuture(concurrent.futures.Future[Any]):
        source: Future[Any]

        def result(self, timeout: float | None = None) -> Any:
            if not self.done() and (local.thread.work or running_loop()):
                block(self.source, timeout, None)  # So that what it needs can go on.
            try:
                super().exception(timeout)
                return self.source._finished_value()  # It is the reader's streams that matter.
            finally:
                del self  # An error's traceback keeps this frame.

        def exception(self, timeout: float | None = None) -> BaseException | None:
            if (error := super().exception(timeout)) is not None:
                self.source.exception()
            return error

    return ConcurrentFuture


def to_concurrent(future: Future[T]) -> concurrent.futures.Future[T]:
    import concurrent.futures

    target = _concurrent_future_class()()
    target.source = future

    def deliver() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled.
            try:
                value = future._finished_value()
            except BaseException as error:
                is_outcome = future.has_failed() and future.settled_value.holds(error)
                if is_ctrl_c(error) and not is_outcome:
                    raise
                target.set_exception(error)
            else:
                target.set_result(value)

    def detach(_: object) -> None:
        future.done_listeners.pop(relay, None)
        relay._deliver = _nothing  # Breaks a cycle that would keep the value.
        if target.cancelled():
            target.set_running_or_notify_cancel()  # Or concurrent.futures.wait would not see it.

    relay = _Relay(deliver)
    target.add_done_callback(detach)
    future.add_listener(relay)
    return target  # type: ignore[no-any-return]


def to_asyncio(future: Future[T]) -> asyncio.Future[T]:
    loop = running_loop()
    if loop is None or not is_asyncio(loop):
        raise RuntimeError("to_asyncio() must be called on a running asyncio event loop")
    target: asyncio.Future[T] = loop.create_future()

    def advance() -> None:
        if target.done():
            return
        if not (completion := future.device_completion()).done():
            completion.add_listener(waiter)
            return
        try:
            value = future._finished_value()
        except StopIteration as error:  # asyncio refuses to carry one.
            wrapper = RuntimeError("the future failed with StopIteration")
            wrapper.__cause__ = error
            target.set_exception(wrapper)
        except BaseException as error:
            target.set_exception(error)
        else:
            target.set_result(value)

    def detach(_: object) -> None:
        future.done_listeners.pop(waiter, None)
        waiter._wake = _nothing  # Breaks a cycle that would keep the value.

    waiter = LoopWaiter(loop, advance)
    target.add_done_callback(detach)
    if future.done():
        advance()
    else:
        future.add_listener(waiter)
    return target
