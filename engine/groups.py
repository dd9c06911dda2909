"""Futures that end together, with the block that started them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar, overload

from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import NO_THREAD
from anabranch.futures import Future, FutureCancelled, after
from anabranch.futures.lowlevel import (
    CANCELLED,
    PENDING,
    SUCCEEDED,
    Failure,
    Loop,
    Misuse,
    ThreadState,
    awaited_until_end,
    block,
    call_soon,
    cancel_together,
    expedite,
    is_ended,
    late_failures,
    local,
    promote,
    running_loop,
    wait_shielded,
)

T = TypeVar("T")
F = TypeVar("F", bound=Future[Any])

# A member may fail before the code that added it has got to its next line, which awaits it or
# chains on it. So the failure counts only once that code has paused, or has had this long.
PATIENCE_SECONDS = 0.25
_FIRST_LOOK_SECONDS = 0.001
_LOOP_TURNS = 3  # `asyncio.gather` and its kin await from a new task, in a later turn.
_FEW_FENCES = 16
_CANCELLED = "its group was cancelled"


class _Submitter(Protocol):
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]: ...


class Group(Opaque):
    """What `Engine.group` returns, for `with` or `async with`. Any thread may use it meanwhile.

    The block ends only when every member has, its running code too. An error or a cancel of the
    block cancels the members. So does a member's failure that nothing is waiting for or chained
    to, and such failures are raised together as an `ExceptionGroup`.
    """

    def __init__(self, engine: _Submitter) -> None:
        self._engine = engine
        self._members = _Members()
        self._is_open = False
        self._process: int | None = None  # Set on entry.
        self._owner: ThreadState | None = None  # The thread that is in a plain `with`.

    @overload
    def submit(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """`Engine.submit`, as a member. In a cancelled group the function is not called."""
        if not self._is_open:
            raise self._refusal()
        if self._members.is_cancelled:
            future: Future[Any] = Future()
            future.preempt(FutureCancelled(_CANCELLED), CANCELLED)
            return future
        future = self._engine.submit(fn, *args, **kwargs)
        try:
            self._enrol(future)
        except BaseException:  # Nobody will get the future, so nobody else can stop it.
            future.cancel()
            raise
        return future

    def add(self, future: F) -> F:
        """Make `future` a member, and return it. In a cancelled group it is cancelled at once."""
        if not isinstance(future, Future):
            raise Misuse(
                f"expected a future, got {type(future).__name__}: submit() takes a function, and "
                "as_future() adapts another library's future"
            )
        if not self._is_open:
            raise self._refusal()
        if future is self._members.enclosing:
            raise RuntimeError("a task cannot be a member of its own group: it would hang")
        self._enrol(future)
        return future

    def cancel(self) -> None:
        """Cancel the members, and those that are added later. The block itself goes on."""
        self._members.cancel()

    def _enrol(self, future: Future[Any]) -> None:
        members, thread = self._members, local.thread
        if thread is self._owner:
            members.live[future] = self._owners_place
        else:
            members.live[future] = running_loop() or (thread, thread.work, thread.depth)
        try:
            # The entry first and these second. Whoever changes one of them does the reverse.
            if not self._is_open:
                members.leave(future)
                raise self._refusal()
            if members.is_cancelled:
                future.cancel()
            if (end := members.end) is not None:
                end.pass_urgency_on(future)
            future.add_listener(members)
        except BaseException:
            if future in members.live and not future.listen_if_pending(members):
                members.on_done(future, thread)
            raise

    def _refusal(self) -> RuntimeError:
        if self._process is None:
            return RuntimeError("a group takes members only inside `with` or `async with`")
        return RuntimeError("the group's block has ended, so it takes no more members")

    def _begin(self) -> None:
        if self._process is not None:
            raise RuntimeError("a group serves one block: make another with engine.group()")
        self._process, self._is_open = os.getpid(), True
        self._members.follow(local.thread.work)

    def _next_wait(self) -> Future[None] | None:
        """Members may add more while they end, so it closes only once none is left."""
        if self._process != os.getpid():  # They stayed in the process that was forked.
            return None
        if (end := self._members.next_end()) is None:
            self._is_open = False
            end = self._members.next_end()  # Another thread may have added one meanwhile.
        return end

    def __enter__(self) -> Self:
        self._begin()
        thread = local.thread
        self._owners_place = thread, thread.work, thread.depth
        self._owner = thread
        thread.groups += 1
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            try:
                self._members.judge_those_of(self._owners_place)
                if error is not None:
                    self.cancel()
                self._block()
            except BaseException:  # Such as Ctrl-C. A second one does not wait.
                self.cancel()
                self._block()
                raise
        finally:
            self._close()
        self._members.raise_failures(error)

    def _block(self) -> None:
        while end := self._next_wait():
            block(end, None, "async with engine.group()")

    async def __aenter__(self) -> Self:
        self._begin()
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                while end := self._next_wait():
                    await end
            else:
                await self._stop(error)
        except BaseException as interruption:
            await self._stop(interruption)
            raise
        finally:
            self._close()
        self._members.raise_failures(error)

    async def _stop(self, reason: BaseException) -> None:
        self.cancel()
        cancel = None
        # A coroutine that is being thrown away may not await.
        while not isinstance(reason, GeneratorExit) and (end := self._next_wait()):
            try:
                await wait_shielded(end)
            except BaseException as error:
                if not end.done():
                    raise
                cancel = error
        if cancel is not None:
            try:
                raise cancel
            finally:
                del cancel  # The traceback keeps this frame.

    def _close(self) -> None:
        self._is_open = False
        if owner := self._owner:
            self._owner = None
            owner.groups -= 1
        self._members.close()


class _Members:
    """The listener of every member, and of the task that the block is a part of."""

    is_waiter = True

    def __init__(self) -> None:
        # Each with who added it: an event loop, or a thread and what that was running.
        self.live: dict[Future[Any], Any] = {}
        self.is_cancelled = False
        self.enclosing: Future[Any] | None = None
        self.end: _End | None = None
        self._unjudged: dict[Future[Any], Any] = {}  # Failed, but somebody may be about to ask.
        self._ended_place: object = None
        self._failures: list[Failure] = []
        self._work: dict[Fence, None] = {}  # What those that have ended have queued on devices.

    def follow(self, work: Future[Any] | None) -> None:
        """A thread's code is never interrupted, so this is how its block hears of a cancel."""
        self.enclosing = work
        if work is not None and not work.listen_if_pending(self):
            self.on_done(work, local.thread)

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if source is self.enclosing:
            if source.has_failed():
                self.cancel()
        elif source.settle_state == SUCCEEDED:
            self.leave(source)
        elif (adder := self.live.get(source)) is not None:
            if not (hasattr(source, "is_heeded") or source.settled_value.is_a_cancel()):
                self._unjudged[source] = adder
                if isinstance(adder, tuple):
                    self._look_at_thread(weakref.ref(source), _FIRST_LOOK_SECONDS)
                else:
                    self._look_from_loop(source, adder, _LOOP_TURNS)
            self._leave_once_ended(source)

    def _leave_once_ended(self, member: Future[Any]) -> None:
        if is_ended(member, partial(self._leave_once_ended, member)):
            self.leave(member)

    def leave(self, member: Future[Any]) -> None:
        if (member.fence or member.settle_state > SUCCEEDED) and (work := member.all_work()):
            earlier = list(self._work) if len(self._work) > _FEW_FENCES else []
            self._work[merge_fences([work.order_only(), *earlier]) or work] = None
            for part in earlier:
                self._work.pop(part, None)
        self.live.pop(member, None)
        if late_failures and late_failures.get(member) is self._failures:
            late_failures.pop(member, None)
        if not self.live and (end := self.end) is not None:
            end.settle_as_signal()

    def source_futures(self) -> Iterable[Future[Any]]:
        """As a collector does, it waits for all, so no member is wanted ahead of another."""
        return list(self.live)

    def next_end(self) -> _End | None:
        end = self.end = _End(self)  # Before they are looked at. A member does the reverse.
        return end if self.live else None

    def cancel(self) -> None:
        self.is_cancelled = True
        cancel_together(list(self.live), _CANCELLED)

    # Failures that nobody has asked for

    def _look_from_loop(self, member: Future[Any], loop: Loop, turns: int) -> None:
        if not (turns and call_soon(loop, partial(self._look_from_loop, member, loop, turns - 1))):
            self._judge(member)

    def _look_at_thread(
        self, failed: weakref.ref[Future[Any]], pause: float, timer: object = None
    ) -> None:
        if (member := failed()) is None or (adder := self._unjudged.get(member)) is None:
            return
        if pause < PATIENCE_SECONDS and adder is not self._ended_place and not _has_paused(*adder):
            with contextlib.suppress(*NO_THREAD):
                after(pause).add_done_callback(partial(self._look_at_thread, failed, 2 * pause))
                return
        self._judge(member)

    def judge_those_of(self, place: object) -> None:
        """The block's own code has ended, so from now on its members' failures count at once."""
        self._ended_place = place  # First. A member that fails does the reverse.
        for member, adder in self._unjudged.copy().items():
            if adder is place:
                self._judge(member)

    def _judge(self, member: Future[Any]) -> None:
        """It may be repeated, and leaves `_unjudged` last, so the block's end misses nothing."""
        is_unheeded = member in self._unjudged and not hasattr(member, "is_heeded")
        if is_unheeded:
            self._failures.append(member.settled_value)
        self._unjudged.pop(member, None)
        if is_unheeded and not self.is_cancelled:
            # Others may be failing at this very moment, and their errors belong with this one.
            for other in list(self.live):
                late_failures[other] = self._failures
                if other not in self.live:
                    late_failures.pop(other, None)
            self.cancel()

    # The end of the block

    def close(self) -> None:
        if (enclosing := self.enclosing) is not None:
            enclosing.done_listeners.pop(self, None)
        self.end = None
        for member in list(self._unjudged):
            self._judge(member)
        while self._work:
            with contextlib.suppress(Exception):  # A reader of the member hears of a failed device.
                self._work.popitem()[0].order_current_streams()

    def raise_failures(self, own: BaseException | None) -> None:
        """A cancel or Ctrl-C must go on as it is. The failures are then logged, as unread."""
        failures = self._failures.copy()
        self._failures.clear()
        if not failures or not isinstance(own, Exception | None):
            return
        errors = [failure.read() for failure in failures if not failure.is_a_cancel()]
        if own is not None and not isinstance(own, FutureCancelled):
            errors.append(own)
        distinct = list({id(error): error for error in errors}.values())
        raise BaseExceptionGroup("members of a group failed", distinct) from None


def _has_paused(thread: ThreadState, work: Future[Any] | None, depth: int) -> bool:
    """Whether a thread waits for a future, or has left the task or callback that it was in."""
    is_waiting = PENDING in [waiter.future.settle_state for waiter in list(thread.waiters)]
    return is_waiting or thread.work is not work or thread.depth < depth


class _End(Future[None]):
    """Completes when no member is left. It leads from the block's wait to their work."""

    __slots__ = ("_members", "is_expedited")

    def __init__(self, members: _Members) -> None:
        super().__init__()
        self.is_expedited = False
        self._members = weakref.ref(members)

    def pass_urgency_on(self, member: Future[Any]) -> None:
        if self.is_expedited:
            expedite(member)
        if (level := getattr(self, "work_priority", None)) is not None:
            promote(member, level)

    def source_futures(self) -> Iterable[Future[Any]]:
        return members.source_futures() if (members := self._members()) else ()

    def awaited(self) -> Iterable[Future[Any]]:
        stopped = [member for member in self.source_futures() if member.settle_state]
        parts = [*stopped, *filter(None, [member.code_delegate() for member in stopped])]
        return [future for part in parts for future in awaited_until_end(part)]
