"""The future itself.

It takes no lock, so it can be completed from a finalizer or a signal handler, and busy threads
never queue up on it. Two atomic steps do the work instead. Whoever deletes the `unclaimed` slot is
the one completer. Whoever pops an entry from `listeners` is the one to call it; a registrant
adds its entry first and looks at the state second, and the completer does the reverse, so at
least one of them sees the other.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextvars import copy_context
from functools import partial
from sys import modules
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Protocol, TypeVar, overload
from weakref import ref

from anabranch.devices import DeviceLike, faults
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import origin_here
from anabranch.devices.registry import (
    ARRAY_LIBRARY,
    TENSOR_LIBRARY,
    own_streams,
    unwatched,
    watch_tensor_library,
)
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import FREE_THREADED, INTERRUPTS, spawn_or_call
from anabranch.futures.blocking import Deadline, block
from anabranch.futures.contexts import callers_loop, inherited_context
from anabranch.futures.dependencies import until_wound_up
from anabranch.futures.dispatch import Listener, ThreadState, Waiter, dispatch, local
from anabranch.futures.errors import FutureCancelled, InvalidStateError, Misuse
from anabranch.futures.failure import Failure, failure_of_device
from anabranch.futures.loops import until_done
from anabranch.futures.placement import Bound, fence_of, parse_bound

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")
U = TypeVar("U")
L = TypeVar("L", bound=Listener)

PENDING, SUCCEEDED, FAILED, CANCELLED = range(4)
_new = object.__new__


def claim_slot(name: str) -> tuple[str, ...]:
    """The slot for an attribute that racing threads claim by deleting it.

    In early releases of free-threaded 3.14 two threads can both delete one slot. Deleting from an
    object's dictionary is atomic everywhere, so there a future has one, for these attributes.
    """
    return () if FREE_THREADED else (name,)


class Executor(Protocol):
    """An `Engine` or a `concurrent.futures.Executor`."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any: ...


class Future(Opaque, Generic[T]):
    """A value or an error that arrives once. Thread-safe, awaitable, and tied to no event loop.

    By default it finds the devices that its value is on. `devices` bounds them: a value
    elsewhere fails the future with `ValueError`, and `[]` turns the search off.
    """

    __slots__ = (
        *(claim_slot("unclaimed") or ["__dict__"]),
        "__weakref__",
        "device_bound",
        "fence",
        *claim_slot("_is_withheld"),  # Set while its value has come, but may not be seen yet.
        "listeners",
        "status",
        "outcome",
    )

    outcome: Any  # The value, or a Failure.
    is_unchecked = False  # Whether it may succeed before its device's checks are known.
    is_foreign = False  # Whether another library is to complete it.
    is_in_line = False  # Whether it completes when earlier work has had its turn.
    # These two are slots in the subclasses that have a use for them.
    is_expedited = False
    runner: ThreadState | None = None  # The thread that is running its function.

    def __init__(self, devices: Iterable[DeviceLike] | None = None) -> None:
        self.unclaimed = True
        self.status = PENDING
        self.listeners: dict[Listener, Literal[True]] = {}
        self.fence: Fence | None = None
        self.device_bound: Bound = None
        if devices is not None:
            self.device_bound = parse_bound(devices)
            for device in self.device_bound:
                faults.watch(device, self)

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
                settled = self.settle(SUCCEEDED, result, None)
            if not settled:
                self._refuse()
            elif self.listeners and self.status:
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
        if self.status:
            return False
        return self.abandon(FutureCancelled("the future was cancelled"), CANCELLED)

    def abandon(self, reason: BaseException, state: int = FAILED) -> bool:
        try:
            return self.announce(self.preempt(reason, state))
        except INTERRUPTS:
            if self.status == state:
                self.on_abandon()
            self.announce(True)
            raise

    def preempt(self, reason: BaseException, state: int = FAILED) -> bool:
        """Settle the future from outside. That was asked for, so it is no error to go unread."""
        failure = Failure(reason)
        failure.silence()
        return self._cut_short(state, failure)

    def on_device_failed(self, error: BaseException) -> Callable[[], object] | None:
        if self.status or not self._cut_short(FAILED, failure_of_device(error)):
            return None
        return partial(self.announce, True)

    def _cut_short(self, state: int, failure: Failure) -> bool:
        if not self.settle(state, failure, self.queued_so_far()):
            fence = self.fence
            if self.status or not self.settle_withheld(
                state, failure, fence and fence.order_only()
            ):
                return False
        self.on_abandon()
        return True

    def queued_so_far(self) -> Fence | None:
        """For the reader of work that ends early, who may go on to change its inputs."""
        return None

    def cover(self, work: Fence | None) -> None:
        """Its code has ended. If a cancel or a fault came first, readers now follow `work` too."""
        if work and work.events and self.has_failed() and work is not self.fence:
            self.outcome.later_work = merge_fences([self.outcome.later_work, work.order_only()])

    def all_work(self) -> Fence | None:
        """Its fence, and what its code went on to queue after a cancel or a fault."""
        return (
            merge_fences([self.fence, self.outcome.later_work]) if self.has_failed() else self.fence
        )

    def depend_on(self, fence: Fence | None) -> None:
        """Fail with any device that has yet to do the work behind `fence`, or holds its result."""
        for device in fence.homes() if fence else ():
            faults.watch(device, self)
        for event in fence.events if fence else ():
            if not event.fired:
                faults.watch(event.source.device, self, until=event)

    def on_abandon(self) -> None:
        """Give up the work behind a future that has been ended from outside. It may be repeated."""

    def settle(self, state: int, value: Any, fence: Fence | None) -> bool:
        """Take the outcome, unless there is one. The caller then sees to the listeners."""
        try:
            del self.unclaimed
        except AttributeError:
            # Without a GIL the winner may still be between its claim and its last store.
            while not self.status and not hasattr(self, "_is_withheld"):
                time.sleep(0)
            return False
        self.outcome = value
        self.fence = fence
        self.status = state
        return True

    def settle_value(self, value: Any, after: Fence | None, arrays: Any = None) -> bool:
        if unwatched and TENSOR_LIBRARY in modules:
            watch_tensor_library()
        if not own_streams and ARRAY_LIBRARY not in modules:
            return self.settle(SUCCEEDED, value, None)
        try:
            fence, unfinished = fence_of(value, arrays, self.device_bound, after)
            if fence and fence.checks and not self.is_unchecked:
                unfinished, fence = (
                    merge_fences([fence.verdict(), unfinished]),
                    fence.but(checks=()),
                )
            has_passed = not unfinished or all(event.poll() for event in unfinished.events)
        except Exception as error:
            return self.settle_error(error, after and after.order_only())
        if unfinished is None:
            return self.settle(SUCCEEDED, value, fence)
        if not self.settle(PENDING, value, fence):
            return False
        self._is_withheld = True
        if has_passed:
            unfinished.notify(self._end_withholding)
        else:
            workers = local.thread.workers

            def release(error: BaseException | None) -> None:
                self.announce(self._end_withholding(error))

            counted = workers.counted(release) if workers else release
            unfinished.notify(lambda error: spawn_or_call(partial(counted, error)))
        return True

    def _end_withholding(self, error: BaseException | None) -> bool:
        """The host memory of a withheld value has been written, and its checks are known."""
        fence = self.fence
        if error is None:
            return self.settle_withheld(SUCCEEDED, self.outcome, fence)
        failure = failure_of_device(error)  # After a cancel it logs itself.
        return self.settle_withheld(FAILED, failure, fence and fence.order_only())

    def settle_withheld(self, state: int, value: Any, fence: Fence | None) -> bool:
        """`settle` for one whose value has been withheld."""
        try:
            del self._is_withheld
        except AttributeError:
            return False
        self.outcome = value
        self.fence = fence
        self.status = state
        return True

    def settle_error(self, error: BaseException, queued: Fence | None = None) -> bool:
        failure = Failure(error)
        settled = self.settle(FAILED, failure, queued)
        if not settled:
            failure.silence()
        return settled

    def settle_own_error(self, error: BaseException, queued: Fence | None = None) -> bool:
        """Fail with what its own code has raised. After a cancel that is logged instead."""
        if self.settle_error(error, queued):
            return True
        if self.has_failed() and not self.outcome.holds(error):
            Failure(error)  # Nobody can read it, so it logs itself.
        return False

    def settle_as(self, source: Future[Any], after: Fence | None = None) -> bool:
        fence = (
            source.fence if after is None else merge_fences([source.fence, after.but(checks=())])
        )
        return self.settle(min(source.status, FAILED), source.outcome, fence)

    def announce(self, settled: bool) -> bool:
        if settled and self.listeners and self.status:
            dispatch(self)
        return settled

    def signal(self) -> None:
        """Succeed, as a future that only tells of a moment does. It may be repeated."""
        self.settle(SUCCEEDED, None, None)
        self.announce(True)

    def _refuse(self) -> None:
        if self.status != CANCELLED:
            raise InvalidStateError("a future can only be marked completed once")

    # Reading

    def done(self) -> bool:
        """Whether it has a value or an error. On a device, done means that the work is queued."""
        return self.status != PENDING

    def cancelled(self) -> bool:
        """Whether it was cancelled itself. The child of a cancelled future has merely failed."""
        return self.status == CANCELLED

    def has_failed(self) -> bool:
        return self.status > SUCCEEDED

    def exception(self) -> BaseException | None:
        """The error, or None after success. Raises `InvalidStateError` while pending.

        Your current streams are ordered after the kernels that the failed work had queued.
        """
        if not self.status:
            raise InvalidStateError("the future is still pending, so it has no exception yet")
        if self.status == SUCCEEDED:
            return None
        self._follow_failed_work()
        return self.outcome.read()  # type: ignore[no-any-return]

    def value(self) -> T:
        """Return the value or raise the error, without blocking. A value orders no stream."""
        if self.status == SUCCEEDED:
            return self.outcome  # type: ignore[no-any-return]
        if not self.status:
            raise InvalidStateError("the future is still pending: wait() for it, or await it")
        self._follow_failed_work()
        try:
            self.outcome.throw()
        finally:
            del self  # Otherwise future, error, traceback and this frame would form a cycle.
        raise AssertionError("unreachable")

    def wait(self, timeout: float | None = None) -> T:
        """Block until done, and order this thread's current streams after the value.

        The host does not wait for the device. On `TimeoutError` the future is unharmed.
        """
        if not self.status:
            block(self, timeout, "await future")
        if self.status == SUCCEEDED:
            if self.fence is not None:
                self._order_current_streams(self.fence)
            return self.outcome  # type: ignore[no-any-return]
        try:
            return self.value()
        finally:
            del self

    def result(self, timeout: float | None = None) -> T:
        """Block until the device work has finished too, so the value is safe on any stream."""
        if self.status == SUCCEEDED and self.fence is None:
            return self.outcome  # type: ignore[no-any-return]
        try:
            return self.blocking_result(timeout, "await future")
        finally:
            del self

    def blocking_result(self, timeout: float | None, async_form: str) -> T:
        try:
            deadline = Deadline(timeout)
            if not self.status:
                block(self, timeout, async_form)
            if self.fence is not None and not (completion := self.device_completion()).status:
                block(completion, deadline.remaining(), async_form)
            return self._finished_value()
        finally:
            del self

    def __await__(self) -> Generator[Any, Any, T]:
        """`result()` for asyncio, uvloop and trio. Cancelling the waiter leaves the future be."""
        try:
            if not self.status:
                yield from until_done(self)
            if self.fence is not None and not (completion := self.device_completion()).status:
                yield from until_done(completion)
            return self._finished_value()
        finally:
            del self

    def device_completion(self) -> Future[None]:
        """A future for the end of this done future's device work. Only waiters may listen."""
        return completion_of(self.fence if self.status == SUCCEEDED else None)

    def _follow_failed_work(self) -> None:
        if fence := self.all_work():
            self._order_current_streams(fence)

    def _order_current_streams(self, fence: Fence) -> None:
        """After a failure too: kernels that were queued before it may still use the inputs."""
        try:
            fence.order_current_streams()
            fence.raise_if_faulted()
        except Exception:
            if self.status == SUCCEEDED:  # Otherwise the device has failed, which is no news.
                raise

    def _finished_value(self) -> T:
        try:
            if self.fence is not None and self.status == SUCCEEDED:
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
            return self.subscribe(links.ThenOn(self, callback, executor))
        # Its constructor, written out because calls would be a fifth of the cost of a link.
        child: links.Then[U] = _new(links.Then)
        child.unclaimed = True
        child.status = PENDING
        child.listeners = {}
        child.fence = child.runner = child._origin = None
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
        self.listeners[child] = True  # From here on it is `subscribe`, less a call.
        if not self.status:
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
        return self.subscribe(links.ThenAsync(self, callback, callers_loop()))

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call `callback(self)` when and where `then` would. An error in it is only logged."""
        listener = links.done_callback(callback, inherited_context())
        if isinstance(listener, links.LoopCallback):
            self.subscribe(listener)  # It is a waiter, so it starts a Lazy.
        else:
            Future.subscribe(self, listener)

    def remove_done_callback(self, callback: Callable[[Future[T]], object]) -> int:
        """Withdraw a callback that has not started. Returns how many times it had been added."""
        return sum(
            self.listeners.pop(listener, False)
            for listener in list(self.listeners)
            if isinstance(listener, links.DoneCallback) and listener.callback == callback
        )

    def subscribe(self, listener: L) -> L:
        self.listeners[listener] = True
        if not self.status:
            return listener
        try:
            dispatch(self, listener)
            return listener
        finally:
            del listener  # Its callback's traceback may keep this frame.

    def sources(self) -> Iterable[Future[Any]]:
        """The futures that this one cannot succeed without."""
        return ()

    def candidates(self) -> Iterable[Future[Any]]:
        """Futures of which any one would complete it."""
        return ()

    def awaited(self) -> Iterable[Future[Any]]:
        """Other futures that it waits for just now, and may yet do without."""
        return ()

    def running_threads(self) -> Iterable[ThreadState]:
        """Those that are running its code."""
        return filter(None, [self.runner])

    def running_function(self) -> object:
        """What those threads were given to call, where that is known."""
        return None

    def current_waits(self) -> Iterable[Waiter]:
        """The waits that its running code is in."""
        return [waiter for thread in self.running_threads() for waiter in list(thread.waiters)]

    def for_device_run(self) -> Future[Any]:
        """What a run on a device may take in its place, so as to queue its kernels sooner."""
        return self

    def has_producer(self) -> bool:
        """Whether something is known to be working on it. A user's own may never complete."""
        return type(self) is not Future and type(self).__module__.startswith("anabranch.")

    def on_expedite(self) -> None:
        """Hear that a worker is about to block on this future."""

    def break_if_orphaned(self) -> None:
        """Fail, now or later, if what was to complete it has been dropped."""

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
        return f"<Future {('pending', 'done', 'failed', 'cancelled')[self.status]}>"


def ready(value: T) -> Future[T]:
    """A future that has succeeded, with no search for arrays."""
    future: Future[T] = Future()
    future.settle(SUCCEEDED, value, None)
    return future


class Underway(Future[T]):
    """A future that is sure to complete, though not by any work that can be followed."""

    __slots__ = ()


class News(Future[None]):
    """Completes at the next change in `subject`, so that a wait for it leads to that one's work."""

    __slots__ = ("_subject",)

    def __init__(self, subject: Future[Any]) -> None:
        super().__init__()
        self._subject = ref(subject)

    def awaited(self) -> Iterable[Future[Any]]:
        return until_wound_up(self._subject())


_COMPLETED = ready(None)


def completion_of(fence: Fence | None) -> Future[None]:
    """A future that completes, on a thread that must not block, once `fence` has passed."""
    if fence is None or not fence.events:
        return _COMPLETED
    if not fence.completions:
        completion: Future[None] = Underway()

        def device_done(error: BaseException | None) -> None:
            if error is None:
                completion.announce(completion.settle(SUCCEEDED, None, None))
            else:
                completion.abandon(error)

        fence.notify(device_done)
        fence.completions.append(completion)
    # Threads that race to make one all get the first, or one that has waited could find it pending.
    return fence.completions[0]  # type: ignore[no-any-return]


# Last, because these build on Future and its methods hand out theirs.
from anabranch.futures import adapters, links  # noqa: E402
