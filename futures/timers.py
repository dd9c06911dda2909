"""Futures that the passing of time completes.

One thread keeps the time and wakes waiters. Callbacks may be slow, so they go to another, which
gets company only when it falls behind. Adding or cancelling a timer takes no lock.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import numbers
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar, overload
from weakref import ref

from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.structure import ATOMS
from anabranch.devices.threads import INTERRUPTS, NO_THREAD, after_fork, spawn
from anabranch.futures.base import CANCELLED, FAILED, SUCCEEDED
from anabranch.futures.dispatch import ThreadState, end_without_callbacks, local, wake_waiters
from anabranch.futures.errors import BrokenPromise, FutureCancelled
from anabranch.futures.failure import Failure
from anabranch.futures.future import Future
from anabranch.futures.signals import GuaranteedFuture, completion_of, with_completion

T = TypeVar("T")

_LONGEST_SLEEP_SECONDS = 1.0  # So its thread is soon free again, once all timers are cancelled.
_LOOK_SECONDS = 0.01  # While callbacks wait their turn.
_FEW_CALLS = 4  # A thread that gets through no more between two looks has met slow callbacks.
_FEW_CANCELLED = 256

# The task or run that has set a timer. The callbacks that it registers inherit this.
timer_setter: ContextVar[ref[Future[Any]] | None] = ContextVar("timer_setter", default=None)


class Clock:
    """An entry is `[deadline, number, timer]`. A cancel only takes the timer out of it."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._new: deque[list[Any]] = deque()
        self._heap: list[list[Any]] = []  # Only the clock's thread changes it.
        self._cancelled = 0  # Since the last sweep. Racing threads may lose a count, which is fine.
        self._wake_at = math.inf
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._has_thread = False
        self._unclaimed = [None]  # Racing adders may each start a thread. One pops this.
        self._due: deque[Future[Any]] = deque()  # Done, with callbacks yet to be called.
        self._callers: list[None] = []  # A token for each thread that is calling those.
        self._calls, self._looked_at = 0, 0.0
        self._rung, self._is_ringing = 0, False

    def add(self, timer: _Timer, seconds: float) -> None:
        entry = timer.entry = [monotonic() + seconds, next(self._numbers), timer]
        try:
            self._new.append(entry)
            self._alert(entry[0])
        except BaseException as error:  # Nobody will get this timer, but others need the thread.
            entry[2], self._has_thread = None, False
            if isinstance(error, INTERRUPTS):
                self._alert(-math.inf)
            raise

    def _alert(self, deadline: float) -> None:
        if not self._has_thread:
            self._has_thread = True
            spawn(self._keep_time)
        if deadline < self._wake_at:  # The clock sets that first, and looks for new ones second.
            self._wakes.put(None)

    def remove(self, entry: list[Any]) -> None:
        entry[2] = None
        self._cancelled += 1
        if self._needs_sweep() and self._wake_at > -math.inf:
            self._wakes.put(None)
            self._wake_at = -math.inf

    def _needs_sweep(self) -> bool:
        return self._cancelled > max(_FEW_CANCELLED, (len(self._heap) + len(self._new)) // 2)

    def _keep_time(self) -> None:
        while True:
            try:
                self._unclaimed.pop()
            except IndexError:
                return
            while (wake_at := self._tick()) is not None:
                self._wake_at = wake_at
                if not (self._new or self._needs_sweep()):
                    self._sleep(max(wake_at - monotonic(), 0))
            self._unclaimed.append(None)
            self._has_thread = False  # First, so that a timer added from now on starts a thread.
            if not self._new:
                return
            self._has_thread = True

    def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(Empty):
            self._wakes.get(timeout=seconds)

    def _tick(self) -> float | None:
        """Complete those that are due. Returns when to do so again, or None if none is left."""
        self._wake_at, heap = -math.inf, self._heap
        for _ in range(len(self._new)):
            heapq.heappush(heap, self._new[0])
            self._new.popleft()  # Second, so that a fork finds it in one place or the other.
        if self._needs_sweep():
            self._cancelled = 0
            heap = self._heap = [entry for entry in heap if entry[2] is not None]
            heapq.heapify(heap)
        now = monotonic()
        while heap and (heap[0][0] <= now or heap[0][2] is None):
            if (timer := heap[0][2]) is not None:
                self._ring(timer)
            heapq.heappop(heap)
        if self._due:
            self._see_to_callbacks(now)
        elif not heap:
            return None
        longest = _LOOK_SECONDS if self._due else _LONGEST_SLEEP_SECONDS
        return min(heap[0][0] if heap else math.inf, now + longest)

    def _ring(self, timer: _Timer) -> None:
        self._is_ringing = True
        self._rung += 1
        if timer.ring():
            wake_waiters(timer)
            if timer.done_listeners:
                self._due.append(timer)
        self._is_ringing = False

    def rung(self) -> int | None:
        rung = self._rung  # All are read in the order in which a timer passes through them.
        return None if self._is_ringing or self._due or self._callers else rung

    def _see_to_callbacks(self, now: float) -> None:
        callers = len(self._callers)
        if callers and now < self._looked_at + _LOOK_SECONDS:
            return
        calls, self._calls, self._looked_at = self._calls, 0, now
        if calls <= _FEW_CALLS * callers or not callers:
            for _ in range(min(callers or 1, len(self._due))):
                self._callers.append(None)
                try:
                    spawn(self._call_back)
                except NO_THREAD:
                    self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                timer = self._due.popleft()
            except IndexError:
                self._callers.pop()  # The clock looks again for as long as any is due.
                return
            self._calls += 1
            timer.announce(True)
            del timer

    def leave_behind(self) -> None:
        """In a forked child. If its timers went on, their callbacks would run in both processes."""
        failure = Failure(BrokenPromise("this timer stayed in the process that was forked"))
        failure.silence()
        timers = filter(None, [entry[2] for entry in (*self._heap, *self._new)])
        ended = [timer for timer in timers if timer.settle_with(FAILED, failure, None)]
        end_without_callbacks(ended, wake_waiters=False)


clock = Clock()


def _forked() -> None:
    global clock
    inherited, clock = clock, Clock()
    inherited.leave_behind()


after_fork(_forked)


class _Timer(Future[Any]):
    __slots__ = ("_value", "entry")
    is_waiter = False
    entry: list[Any]

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value = value
        if type(value) not in ATOMS:  # Its arrays are the work of this thread's streams, as of now.
            self._value = Future()
            self._value.set_result(value)

    def ring(self) -> bool:
        """Returns whether that has settled it."""
        value, self._value, self.entry[2] = self._value, None, None
        if not isinstance(value, Future):
            return self.settle_with(SUCCEEDED, value, None)
        return not value.listen_if_pending(self) and self.settle_as(value)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        """A device has finished writing its value to the host."""
        return self if self.settle_as(source) else None

    def on_abandon(self) -> None:
        clock.remove(self.entry)
        self._value = None

    def has_producer(self) -> bool:
        return bool(self.entry[0] < math.inf)


def timers_rung() -> int | None:
    """How many timers have come so far, or None if the callbacks of one have yet to return."""
    return clock.rung()


def seconds_to_timer(futures: Iterable[Future[Any]]) -> float:
    """Until the first of those that are timers is due."""
    deadlines = [future.entry[0] for future in futures if type(future) is _Timer]
    return min(deadlines, default=math.inf) - monotonic()


def _duration(seconds: float) -> float:
    if type(seconds) is not float and not isinstance(seconds, numbers.Real):
        raise TypeError(f"expected a number of seconds, got {seconds!r}")
    if math.isnan(seconds):
        raise ValueError("expected a number of seconds, got nan")
    return max(float(seconds), 0.0)


@overload
def after(seconds: float) -> Future[None]: ...
@overload
def after(seconds: float, value: T) -> Future[T]: ...
def after(seconds: float, value: Any = None) -> Future[Any]:
    """A future that succeeds with `value` once `seconds` have passed.

    All timers share one thread, and a cancelled one is freed at once. Callbacks run on another
    thread, so a slow one holds up no timer.
    """
    seconds, timer = _duration(seconds), _Timer(value)
    if (work := local.thread.work) is not None:
        timer_setter.set(ref(work))
    clock.add(timer, seconds)
    return timer


class _DeviceLimit(GuaranteedFuture[None]):
    """The end of device work, or `TimeoutError` if a timer comes first. Only waiters may listen."""

    __slots__ = ("_reason", "_timer", "_work")
    is_waiter = True

    def __init__(self, work: Fence, timer: Future[None], reason: str) -> None:
        super().__init__()
        self._work, self._timer, self._reason = work.order_only(), timer, reason
        for source in (timer, completion_of(work)):
            source.add_listener(self)

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if source is not self._timer:
            self._timer.cancel()
            self.settle_as(source)
        elif source.settle_state == SUCCEEDED and not self._work.has_passed():
            self.preempt(TimeoutError(self._reason))
        self.announce(True)


def _device_work(future: Future[Any]) -> Fence | None:
    """What a future that has succeeded has yet to get done."""
    fence = future.fence if future.settle_state == SUCCEEDED else None
    return None if fence is None or fence.has_passed() else fence


class Within(Future[T]):
    """Listens to the original and to a timer.

    It is done when the original is, so what follows can queue its kernels. The timer then goes on
    for those who wait for the device, and they get its error as they would a fault's.
    """

    __slots__ = ("_is_expiring", "_keeps_timer", "_original", "_seconds", "_stopped", "_timer")
    is_waiter = False

    def __init__(self, original: Future[T], seconds: float) -> None:
        super().__init__()
        self.device_bound = original.device_bound
        self._seconds = _duration(seconds)
        self._original: Future[T] | None = original
        self._stopped: Future[T] | None = None  # The original, if its code may be running on.
        self._is_expiring = self._keeps_timer = False
        # Before the original is listened to, which runs a Lazy.
        is_over = original.settle_state and not _device_work(original)
        timer = self._timer = None if is_over else after(self._seconds)
        for source in filter(None, [timer, original]):
            source.add_listener(self)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        original = self._original
        if original is None or (source is original and self._is_expiring):
            return None
        if source is not original:
            self._is_expiring = True
            reason = f"the future did not complete within {self._seconds:g} s"
            # First, so that whoever sees the timeout finds the original cancelled.
            if original.preempt(FutureCancelled(reason), CANCELLED):
                self._stopped = original
                settled = self.settle_error(TimeoutError(reason), original.fence)
                self.on_abandon()
                wake_waiters(original)  # The callbacks of either may be slow.
                self.announce(settled)
                return original
        if original.has_failed():
            self._stopped = original._stopped if type(original) is Within else original
        if self._timer and (work := _device_work(original)):
            self._keeps_timer = True
            reason = f"the future's device work did not finish within {self._seconds:g} s"
            work = with_completion(work, _DeviceLimit(work, self._timer, reason))
            settled = self.settle_with(SUCCEEDED, original.settled_value, work)
        else:
            settled = self.settle_as(original)
        self.on_abandon()
        return self if settled else None

    def on_abandon(self) -> None:
        original, timer, self._original = self._original, self._timer, None
        for source in filter(None, [original, timer]):
            source.done_listeners.pop(self, None)
        if timer is not None and (self.has_failed() or not self._keeps_timer):
            timer.cancel()

    def _finished_value(self) -> T:
        try:
            if self.fence is not None and self.device_completion().has_failed():
                self._follow_failed_work()
            return super()._finished_value()
        finally:
            del self  # An error's traceback keeps this frame.

    def all_work(self) -> Fence | None:
        stopped = self._stopped
        return merge_fences([self.fence, stopped.all_work()]) if stopped else super().all_work()

    def code_delegate(self) -> Future[Any] | None:
        return self._stopped

    def source_futures(self) -> Iterable[Future[Any]]:
        return filter(None, [self._original])

    def awaited(self) -> Iterable[Future[Any]]:
        return filter(None, [self._timer])
