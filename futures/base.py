"""The state of a future, how it is settled, and the hooks. `lowlevel.py` gives the protocol."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial
from sys import modules
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from anabranch.devices import DeviceLike, faults
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease
from anabranch.devices.registry import (
    ARRAY_LIBRARY,
    TENSOR_LIBRARY,
    own_streams,
    unwatched,
    watch_tensor_library,
)
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import FREE_THREADED, INTERRUPTS, after_fork, spawn_or_call
from anabranch.futures.dispatch import Listener, ThreadState, Waiter, dispatch, heeds, local
from anabranch.futures.endings import late_failures
from anabranch.futures.failure import Failure, failure_of_device
from anabranch.futures.placement import Bound, fence_of, parse_bound

if TYPE_CHECKING:
    from anabranch.futures.future import Future

L = TypeVar("L", bound=Listener)

PENDING, SUCCEEDED, FAILED, CANCELLED = range(4)

# Those whose value a device is still writing, until their callbacks have run.
withheld: dict[FutureBase, None] = {}
after_fork(withheld.clear)


def claim_slot(name: str) -> tuple[str, ...]:
    """The slot for an attribute that racing threads claim by deleting it.

    In early releases of free-threaded 3.14 two threads can both delete one slot. Deleting from an
    object's dictionary is atomic everywhere, so there a future has one, for these attributes.
    """
    return () if FREE_THREADED else (name,)


class FutureBase(Opaque):
    """The members of `Future` that are not public. Subclass `Future`, and never this."""

    __slots__ = (
        *(claim_slot("unclaimed") or ["__dict__"]),
        "__weakref__",
        "device_bound",
        "fence",
        *claim_slot("_is_withheld"),  # Set while its value has come, but may not be seen yet.
        "done_listeners",
        "is_heeded",  # Set if its failure has gone to a reader, a waiter or a chain.
        "settle_state",
        "settled_value",
        "work_priority",
    )

    settled_value: Any  # The value, or a Failure.
    work_priority: int  # Unset unless its work queues, or it has been promoted.
    is_unchecked = False  # Whether it may succeed before its device's checks are known.
    is_foreign = False  # Whether another library is to complete it.
    is_in_line = False  # Whether it completes when earlier work has had its turn.
    # These two are slots in the subclasses that have a use for them.
    is_expedited = False
    runner_thread: ThreadState | None = None  # The thread that is running its function.

    def __init__(self, devices: Iterable[DeviceLike] | None = None) -> None:
        self.unclaimed = True
        self.settle_state = PENDING
        self.done_listeners: dict[Listener, Literal[True]] = {}
        self.fence: Fence | None = None
        self.device_bound: Bound = None
        if devices is not None:
            self.device_bound = parse_bound(devices)
            for device in self.device_bound:
                faults.watch(device, self)

    # Settling and announcing

    def has_failed(self) -> bool:
        """Whether it has an error, or was cancelled."""
        return self.settle_state > SUCCEEDED

    def abandon(self, reason: BaseException, state: int = FAILED) -> bool:
        """`preempt`, and announce. Returns False if it was complete already."""
        try:
            return self.announce(self.preempt(reason, state))
        except INTERRUPTS:
            if self.settle_state == state:
                self.on_abandon()
            self.announce(True)
            raise

    def preempt(self, reason: BaseException, state: int = FAILED) -> bool:
        """Settle the future from outside. That was asked for, so it is no error to go unread."""
        failure = Failure(reason)
        failure.silence()
        return self._cut_short(state, failure)

    def on_device_failed(self, error: BaseException) -> Callable[[], object] | None:
        """Hear of a fault that `depend_on` watches for. Returns what announces the failure."""
        if self.settle_state or not self._cut_short(FAILED, failure_of_device(error)):
            return None
        return partial(self.announce, True)

    def _cut_short(self, state: int, failure: Failure) -> bool:
        if not self.settle_with(state, failure, self.queued_so_far()):
            fence = self.fence
            if self.settle_state or not self.settle_withheld(
                state, failure, fence and fence.order_only()
            ):
                return False
        self.on_abandon()
        return True

    def cover(self, work: Fence | None) -> None:
        """Its code has ended. If a cancel or a fault came first, readers now follow `work` too."""
        if work and work.events and self.has_failed() and work is not self.fence:
            self.settled_value.later_work = merge_fences(
                [self.settled_value.later_work, work.order_only()]
            )

    def all_work(self) -> Fence | None:
        """Its fence, and what its code went on to queue after a cancel or a fault."""
        later_work = self.settled_value.later_work if self.has_failed() else None
        return merge_fences([self.fence, later_work]) if later_work else self.fence

    def depend_on(self, fence: Fence | None) -> None:
        """Fail with any device that has yet to do the work behind `fence`, or holds its result."""
        for device in fence.homes() if fence else ():
            faults.watch(device, self)
        for event in fence.events if fence else ():
            if not event.fired:
                faults.watch(event.source.device, self, until=event)

    def settle_with(self, state: int, value: Any, fence: Fence | None) -> bool:
        """Take the outcome, unless there is one. The caller then sees to the listeners."""
        try:
            del self.unclaimed
        except AttributeError:
            # Without a GIL the winner may still be between its claim and its last store.
            while not self.settle_state and not hasattr(self, "_is_withheld"):
                time.sleep(0)
            return False
        self.settled_value = value
        self.fence = fence
        self.settle_state = state
        return True

    def settle_value(self, value: Any, after: Fence | None, arrays: Any = None) -> bool:
        """Succeed, with a fence of the arrays in `value` that follows the work `after`."""
        if unwatched and TENSOR_LIBRARY in modules:
            watch_tensor_library()
        if not own_streams and ARRAY_LIBRARY not in modules:
            return self.settle_with(SUCCEEDED, value, None)
        try:
            fence, unfinished = fence_of(value, arrays, self.device_bound, after)
            if fence and fence.checks and not self.is_unchecked:
                unfinished = merge_fences([fence.verdict(), unfinished])
                fence = fence.but(checks=())
            has_passed = not unfinished or all(event.poll() for event in unfinished.events)
        except Exception as error:
            return self.settle_error(error, after and after.order_only())
        if unfinished is None:
            return self.settle_with(SUCCEEDED, value, fence)
        if not self.settle_with(PENDING, value, fence):
            return False
        self._is_withheld = True
        if has_passed:
            unfinished.notify(self._end_withholding)
        else:
            workers = local.thread.workers

            def release(error: BaseException | None) -> None:
                try:
                    self.announce(self._end_withholding(error))
                finally:
                    withheld.pop(self, None)

            withheld[self] = None
            counted = workers.counted(release) if workers else release
            unfinished.notify(lambda error: spawn_or_call(partial(counted, error)))
        return True

    def _end_withholding(self, error: BaseException | None) -> bool:
        """The host memory of a withheld value has been written, and its checks are known."""
        fence = self.fence
        if error is None:
            return self.settle_withheld(SUCCEEDED, self.settled_value, fence)
        failure = failure_of_device(error)  # After a cancel it logs itself.
        return self.settle_withheld(FAILED, failure, fence and fence.order_only())

    def settle_withheld(self, state: int, value: Any, fence: Fence | None) -> bool:
        """`settle_with` for one whose value has been withheld."""
        try:
            del self._is_withheld
        except AttributeError:
            return False
        self.settled_value = value
        self.fence = fence
        self.settle_state = state
        return True

    def settle_error(self, error: BaseException, queued: Fence | None = None) -> bool:
        """Fail. Readers follow `queued`, the device work that came before the error."""
        failure = Failure(error)
        settled = self.settle_with(FAILED, failure, queued)
        if not settled:
            failure.silence()
        return settled

    def settle_own_error(self, error: BaseException, queued: Fence | None = None) -> bool:
        """Fail with what its own code has raised. After a cancel that is logged instead."""
        if self.settle_error(error, queued):
            return True
        if self.has_failed() and not self.settled_value.holds(error):
            late_failures.get(self, []).append(Failure(error))  # type: ignore[call-overload]
        return False

    def settle_as(self, source: Future[Any], after: Fence | None = None) -> bool:
        """Take the outcome of `source`, which is done, with no new search for arrays."""
        source.is_heeded = True
        fence = merge_fences([source.fence, after.but(checks=())]) if after else source.fence
        return self.settle_with(min(source.settle_state, FAILED), source.settled_value, fence)

    def announce(self, settled: bool) -> bool:
        """Call the listeners on this thread, if `settled`. Returns `settled`."""
        if settled and self.done_listeners and self.settle_state:
            dispatch(self)  # type: ignore[arg-type]
        return settled

    def settle_as_signal(self) -> None:
        """Succeed, as a future that only tells of a moment does. It may be repeated."""
        self.settle_with(SUCCEEDED, None, None)
        self.announce(True)

    # Listening

    def add_listener(self, listener: L) -> L:
        """Have `listener` called once it is done: here and now, if it is done already."""
        self.done_listeners[listener] = True
        if not self.settle_state:
            return listener
        if self.settle_state != SUCCEEDED and heeds(listener):
            self.is_heeded = True
        try:
            dispatch(self, listener)  # type: ignore[arg-type]
            return listener
        finally:
            del listener  # Its callback's traceback may keep this frame.

    def listen_if_pending(self, listener: Listener) -> bool:
        """`add_listener`, but it starts and calls nothing. False if it is done, and no call is due.

        The completer may then still make one, so the listener must bear hearing twice.
        """
        if not self.settle_state:
            self.done_listeners[listener] = True
        return not self.settle_state

    # Hooks

    def blocking_result(self, timeout: float | None, async_form: str) -> Any:
        """`result`, which advises a caller on an event loop to write `async_form` instead."""
        raise NotImplementedError

    def device_completion(self) -> Future[None]:
        """A future for the end of this done future's device work. Only waiters may listen."""
        raise NotImplementedError

    def on_abandon(self) -> None:
        """Give up the work behind a future that has been ended from outside. It may be repeated."""

    def queued_so_far(self) -> Fence | None:
        """The work of its lease, if any, for whoever reads an early end and reuses the inputs."""
        lease: Lease | None = getattr(self, "stream_lease", None)
        return lease.so_far() if lease else None

    def source_futures(self) -> Iterable[Future[Any]]:
        """The futures that this one cannot succeed without."""
        return ()

    def candidate_futures(self) -> Iterable[Future[Any]]:
        """Futures of which any one would complete it."""
        return ()

    def awaited(self) -> Iterable[Future[Any]]:
        """Other futures that it waits for just now, and may yet do without."""
        return ()

    def running_threads(self) -> Iterable[ThreadState]:
        """Those that are running its code."""
        return filter(None, [self.runner_thread])

    def has_running_code(self) -> bool:
        """After an early end, whether its code has yet to return. It then calls `note_end`."""
        return self.runner_thread is not None

    def code_delegate(self) -> Future[Any] | None:
        """After an early end, the future whose code was running on its behalf."""
        return None

    def running_function(self) -> object:
        """What those threads were given to call, where that is known."""
        return None

    def current_waits(self) -> Iterable[Waiter]:
        """The waits that its running code is in."""
        return [waiter for thread in self.running_threads() for waiter in list(thread.waiters)]

    def for_device_run(self) -> Future[Any]:
        """What a run on a device may take in its place, so as to queue its kernels sooner."""
        return self  # type: ignore[return-value]

    def has_producer(self) -> bool:
        """Whether something is known to be working on it. A user's own may never complete."""
        kind = type(self)
        return kind.__base__ is not FutureBase and kind.__module__.startswith("anabranch.")

    def on_expedite(self) -> None:
        """Hear that a worker is about to block on it. With an `is_expedited` slot, that is set."""
        if type(self).is_expedited is not False:
            self.is_expedited = True

    def on_promote(self, level: int) -> bool:
        """Hear that work of this priority waits for it. Returns False if that is no news.

        Work that queues also moves up its queue. A link that is added later is promoted then.
        """
        if level <= getattr(self, "work_priority", level - 1):
            return False
        self.work_priority = level
        return True

    def break_if_orphaned(self) -> None:
        """Fail, now or later, if what was to complete it has been dropped."""
