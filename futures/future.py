"""The future as users see it: completing, reading and chaining. `base.py` has its state."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Iterable
from contextvars import copy_context
from sys import modules
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar, overload
from weakref import ref

from anabranch.devices.fence import Fence
from anabranch.devices.lease import origin_here
from anabranch.devices.registry import ARRAY_LIBRARY, TENSOR_LIBRARY, own_streams, unwatched
from anabranch.devices.threads import INTERRUPTS
from anabranch.futures.base import CANCELLED, PENDING, SUCCEEDED, FutureBase
from anabranch.futures.blocking import Deadline, block
from anabranch.futures.contexts import callers_loop, inherited_context
from anabranch.futures.dispatch import dispatch
from anabranch.futures.errors import FutureCancelled, InvalidStateError, Misuse
from anabranch.futures.loops import until_done
from anabranch.futures.priorities import pass_priority_on, priorities_in_use

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")
U = TypeVar("U")

_new = object.__new__


class Executor(Protocol):
    """An `Engine` or a `concurrent.futures.Executor`."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any: ...


class Future(FutureBase, Generic[T]):
    """A value or an error that arrives once. Thread-safe, awaitable, and tied to no event loop.

    By default it finds the devices that its value is on. `devices` bounds them: a value
    elsewhere fails the future with `ValueError`, and `[]` turns the search off.
    """

    __slots__ = ()

    # Completing

    def set_result(self, result: T, arrays: Iterable[object] | None = None) -> None:
        """Complete with a value, and run the callbacks on this thread.

        Device arrays in it count as produced by this thread's current streams. `arrays` names
        them, in place of a search. A second completion raises `InvalidStateError`, except that
        after a cancel it does nothing.
        """
        try:
            if own_streams or ARRAY_LIBRARY in modules or (unwatched and TENSOR_LIBRARY in modules):
                settled = self.settle_value(result, None, arrays)
            else:  # What `settle_value` comes to without devices, less a call.
                settled = self.settle_with(SUCCEEDED, result, None)
            if not settled:
                self._refuse()
            elif self.done_listeners and self.settle_state:
                dispatch(self)
        except INTERRUPTS:  # It may have come between settling and telling.
            self.announce(True)
            raise

    def try_set_result(self, result: T, arrays: Iterable[object] | None = None) -> bool:
        """Like `set_result`, but return False if the future is complete already."""
        try:
            return self.announce(self.settle_value(result, None, arrays))
        except INTERRUPTS:
            self.announce(True)
            raise

    def set_exception(self, result: BaseException) -> None:
        """Complete with an error. A second completion is treated as in `set_result`."""
        if not self.try_set_exception(result):
            self._refuse()

    def try_set_exception(self, result: BaseException) -> bool:
        """Like `set_exception`, but return False if the future is complete already."""
        if not isinstance(result, BaseException):
            raise TypeError(f"expected an exception instance, got {result!r}")
        try:
            return self.announce(self.settle_error(result))
        except INTERRUPTS:
            self.announce(True)
            raise

    def cancel(self) -> bool:
        """Fail a pending future with `FutureCancelled`, and stop the work that is its own.

        Its parents and inputs keep running. Returns False if it was complete already.
        """
        if self.settle_state:
            return False
        return self.abandon(FutureCancelled("the future was cancelled"), CANCELLED)

    def _refuse(self) -> None:
        if self.settle_state != CANCELLED:
            raise InvalidStateError("a future can only be marked completed once")

    # Reading

    def done(self) -> bool:
        """Whether it has a value or an error. On a device, done means that the work is queued."""
        return self.settle_state != PENDING

    def cancelled(self) -> bool:
        """Whether it was cancelled itself. The child of a cancelled future has merely failed."""
        return self.settle_state == CANCELLED

    def exception(self) -> BaseException | None:
        """The error, or None after success. Raises `InvalidStateError` while pending.

        Your current streams are ordered after the kernels that the failed work had queued.
        """
        if not self.settle_state:
            raise InvalidStateError("the future is still pending, so it has no exception yet")
        if self.settle_state == SUCCEEDED:
            return None
        self._follow_failed_work()
        return self.settled_value.read()  # type: ignore[no-any-return]

    def value(self) -> T:
        """Return the value or raise the error, without blocking. A value orders no stream."""
        if self.settle_state == SUCCEEDED:
            return self.settled_value  # type: ignore[no-any-return]
        if not self.settle_state:
            raise InvalidStateError("the future is still pending: wait() for it, or await it")
        self._follow_failed_work()
        try:
            self.settled_value.throw()
        finally:
            del self  # Otherwise future, error, traceback and this frame would form a cycle.
        raise AssertionError("unreachable")

    def wait(self, timeout: float | None = None) -> T:
        """Block until done, and order this thread's current streams after the value.

        The host does not wait for the device. On `TimeoutError` the future is unharmed.
        """
        if not self.settle_state:
            block(self, timeout, "await future")
        if self.settle_state == SUCCEEDED:
            if self.fence is not None:
                self._order_current_streams(self.fence)
            return self.settled_value  # type: ignore[no-any-return]
        try:
            return self.value()
        finally:
            del self

    def result(self, timeout: float | None = None) -> T:
        """Block until the device work has finished too, so the value is safe on any stream."""
        if self.settle_state == SUCCEEDED and self.fence is None:
            return self.settled_value  # type: ignore[no-any-return]
        try:
            return self.blocking_result(timeout, "await future")
        finally:
            del self

    def blocking_result(self, timeout: float | None, async_form: str) -> T:
        try:
            deadline = Deadline(timeout)
            if not self.settle_state:
                block(self, timeout, async_form)
            if self.fence is not None and not (completion := self.device_completion()).settle_state:
                block(completion, deadline.remaining(), async_form)
            return self._finished_value()
        finally:
            del self

    def __await__(self) -> Generator[Any, Any, T]:
        """`result()` for asyncio, uvloop and trio. Cancelling the waiter leaves the future be."""
        try:
            if not self.settle_state:
                yield from until_done(self)
            if self.fence is not None and not (completion := self.device_completion()).settle_state:
                yield from until_done(completion)
            return self._finished_value()
        finally:
            del self

    def device_completion(self) -> Future[None]:
        return signals.completion_of(self.fence if self.settle_state == SUCCEEDED else None)

    def _follow_failed_work(self) -> None:
        self.is_heeded = True
        if fence := self.all_work():
            self._order_current_streams(fence)

    def _order_current_streams(self, fence: Fence) -> None:
        """After a failure too: kernels that were queued before it may still use the inputs."""
        try:
            fence.order_current_streams()
            fence.raise_if_faulted()
        except Exception:
            if self.settle_state == SUCCEEDED:  # Otherwise the device has failed, which is no news.
                raise

    def _finished_value(self) -> T:
        try:
            if self.fence is not None and self.settle_state == SUCCEEDED:
                self.device_completion().value()
                self.fence.accept_finished()
            elif self.fence is not None and self.fence.has_passed():
                self.fence.accept_finished()  # Otherwise only the current streams are ordered.
            return self.value()
        finally:
            del self

    # Chaining

    def then(
        self, callback: Callable[[Future[T]], U], *, executor: Executor | None = None
    ) -> Future[U]:
        """Return a future of `callback(self)`, called once this one succeeds or fails.

        It runs on `executor`. By default it runs on the thread that completes this future, or on
        yours if that has happened. Kernels that produce the value may still be running: the
        callback's current streams are ordered after them.
        """
        if executor is not None:
            return self.add_listener(links.ThenOn(self, callback, executor))
        # Its constructor, written out because calls would be a fifth of the cost of a link.
        child: links.Then[U] = _new(links.Then)
        child.unclaimed = True
        child.settle_state = PENDING
        child.done_listeners = {}
        child.fence = child.runner_thread = child._origin = None
        child.device_bound = self.device_bound
        child._callback = callback
        child._parent = ref(self)
        try:
            is_on_loop = ("asyncio" in modules and modules["asyncio"]._get_running_loop()) or (
                "trio" in modules and modules["sniffio"].thread_local.name
            )
        except (AttributeError, KeyError):  # Another thread is still importing it.
            is_on_loop = False
        child._context = inherited_context() if is_on_loop else copy_context()
        if (own_streams or ARRAY_LIBRARY in modules) and self.device_bound != ():
            child._origin = origin_here(callback)
        if priorities_in_use:
            pass_priority_on(child)
        self.done_listeners[child] = True  # From here on it is `add_listener`, less a call.
        if not self.settle_state:
            return child
        try:
            dispatch(self, child)
            return child
        finally:
            del child

    @overload
    def then_async(self, callback: Callable[[Future[T]], Awaitable[U]]) -> Future[U]: ...
    @overload
    def then_async(
        self, callback: Callable[[Future[T]], concurrent.futures.Future[U]]
    ) -> Future[U]: ...
    def then_async(self, callback: Callable[[Future[T]], Any]) -> Future[Any]:
        """Like `then`, for a callback that returns a future, whose outcome the child takes.

        A coroutine function runs on the event loop that is calling `then_async`. A task or a
        callback has the loop of whoever submitted or registered it.
        """
        return self.add_listener(links.ThenAsync(self, callback, callers_loop()))

    def within(self, seconds: float) -> Future[T]:
        """A future of the same outcome, or of `TimeoutError`, which also cancels this one.

        On a device it is done once the work is queued, as this one is. The limit still holds for
        `result` and `await`, which raise `TimeoutError` if the device has not finished in time.
        """
        return timers.Within(self, seconds)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call `callback(self)` when and where `then` would. An error in it is only logged."""
        listener = links.done_callback(callback, inherited_context())
        if isinstance(listener, links.LoopCallback):
            self.add_listener(listener)  # It is a waiter, so it starts a Lazy.
        else:
            Future.add_listener(self, listener)

    def remove_done_callback(self, callback: Callable[[Future[T]], object]) -> int:
        """Withdraw a callback that has not started. Returns how many times it had been added."""
        return sum(
            self.done_listeners.pop(listener, False)
            for listener in list(self.done_listeners)
            if isinstance(listener, links.DoneCallback) and listener.callback == callback
        )

    # Other kinds of future

    def to_concurrent(self) -> concurrent.futures.Future[T]:
        """A `concurrent.futures.Future` of `result()`. Cancelling it leaves this future be."""
        return adapters.to_concurrent(self)

    def to_asyncio(self) -> asyncio.Future[T]:
        """A future of `result()` on the running loop. Cancelling it leaves this future be."""
        return adapters.to_asyncio(self)

    def __reduce__(self) -> NoReturn:
        raise Misuse("Can not pickle or copy a future: pass its value instead")

    def __repr__(self) -> str:
        return f"<Future {('pending', 'done', 'failed', 'cancelled')[self.settle_state]}>"


# Last, because these build on Future and its methods hand out theirs.
from anabranch.futures import adapters, links, signals, timers  # noqa: E402
