"""Joining many futures into one."""

# The forms of `gather` for tuples overlap those for any iterable, on purpose.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.threads import spawn_or_call
from anabranch.futures.adapters import shared_adapter
from anabranch.futures.base import FAILED, SUCCEEDED
from anabranch.futures.blocking import Deadline, block
from anabranch.futures.dispatch import Countdown, ThreadState
from anabranch.futures.errors import FutureCancelled
from anabranch.futures.failure import Failure
from anabranch.futures.future import Future
from anabranch.futures.signals import ChangeSignal, completion_of, has_limit, ready, with_completion

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")


class AnyFuture(Protocol[T_co]):
    """Ours or another library's. It is only read, so a list may mix the types of the values.

    mypy finds no `T` for such a list, so each collector also has a form for `AnyFuture[Any]`.
    """

    def done(self) -> bool: ...
    def result(self) -> T_co: ...


def _members(futures: Iterable[Any]) -> list[Future[Any]]:
    return [future if isinstance(future, Future) else shared_adapter(future) for future in futures]


class _Collector(Future[Any]):
    """Listens to all of its members, and leaves them all as soon as it has an outcome."""

    __slots__ = ("_members",)
    is_waiter = False

    def __init__(self, members: list[Future[Any]]) -> None:
        super().__init__()
        self._members = members

    def _listen(self, members: Iterable[Future[Any]]) -> Future[Any]:
        for member in members:
            member.add_listener(self)
            if self.settle_state:
                member.done_listeners.pop(self, None)  # The others were left by whoever settled us.
                break
        return self

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if not self.settle_as(source):
            return None
        self.on_abandon()
        return self

    def on_abandon(self) -> None:
        members, self._members = self._members, []
        for member in members:
            member.done_listeners.pop(self, None)


class _Any(_Collector):
    __slots__ = ()

    def candidate_futures(self) -> Iterable[Future[Any]]:
        return self._members


class _FirstSuccess(_Collector):
    """A member that has succeeded is still in the race until its device work has finished."""

    __slots__ = ("_errors", "_on_device")

    def __init__(self, members: list[Future[Any]]) -> None:
        super().__init__(members)
        self._errors: dict[Future[Any], BaseException] = {}
        self._on_device: dict[Future[Any], Future[None]] = {}
        for member in members:
            member.is_heeded = True  # A loser's failure is no reason to cancel its group.
        # Those that have ended first, so that no Lazy is started for nothing.
        self._listen(sorted(members, key=lambda member: -member.settle_state))

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if source.has_failed():
            return self._note_error(source, source.settled_value.read())
        if not (completion := source.device_completion()).settle_state:
            self._on_device[source] = completion
            completion.add_listener(_DeviceWatch(self, source, thread))
            return None
        if error := _fault_of(source.fence):
            return self._note_error(source, error)
        return super().on_done(source, thread)

    def _note_error(self, member: Future[Any], error: BaseException) -> Future[Any] | None:
        members, errors = self._members, self._errors
        errors[member] = error
        if self.settle_state or len(errors) < len(members):  # A cancel sets the state first.
            return None
        work = merge_fences([member.all_work() for member in members if member.has_failed()])
        group = BaseExceptionGroup("every future failed", [errors[member] for member in members])
        failure = Failure(group)
        if [error for error in group.exceptions if isinstance(error, FutureCancelled)]:
            failure.silence()  # A cancel has decided it, and a cancel is never logged.
        if not (settled := self.settle_with(FAILED, failure, work and work.order_only())):
            failure.silence()
        self.on_abandon()
        return self if settled else None

    def on_abandon(self) -> None:
        super().on_abandon()
        self._errors, self._on_device = {}, {}

    def candidate_futures(self) -> Iterable[Future[Any]]:
        return self._members

    def awaited(self) -> Iterable[Future[Any]]:
        return list(self._on_device.values())


class _DeviceWatch:
    """Has `collector` hear of `member` again, once the device has got past it."""

    is_waiter = True

    def __init__(self, collector: _Collector, member: Future[Any], thread: ThreadState) -> None:
        again = partial(member.add_listener, collector)
        self._unmade_calls = [thread.workers.counted(again) if thread.workers else again]

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        # On a thread of its own, since this one must not block, and callbacks may.
        while self._unmade_calls:
            spawn_or_call(self._unmade_calls.pop())


class _All(_Collector, Countdown):
    """Whoever finds no member left finishes it. Several may, and the claim picks one of them."""

    __slots__ = ("_form", "_left")

    def __init__(self, members: list[Future[Any]], form: Literal["futures", "values", "outcomes"]):
        super().__init__(members)
        self._form = form
        self._left = {member: None for member in members if member.settle_state != SUCCEEDED}
        if pending := list(self._left):
            self._listen(pending)
            if form != "outcomes" and len(pending) < len(members):
                for member in members:
                    if member.fence is not None:
                        self.depend_on(member.fence)
        else:
            self._finish()

    def _count_down(self, source: Future[Any]) -> bool:
        if source.settle_state != SUCCEEDED or source.fence is not None:
            return False
        self._left.pop(source, None)
        if not self._left:
            return False
        source.done_listeners.pop(self, None)
        return True

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if source.settle_state != SUCCEEDED and self._form != "outcomes":
            return super().on_done(source, thread)
        source.is_heeded = True
        self._left.pop(source, None)
        if not self._left:
            return self if self._finish() else None
        if source.fence is not None and self._form != "outcomes":
            self.depend_on(source.fence)
        return None

    def _finish(self) -> bool:
        members = self._members
        if self.settle_state:  # Only then are they let go, so what was read above is whole.
            return False
        try:
            settled = self._succeed_with(members)
        except Exception as error:  # Its device has failed.
            settled = self.settle_error(error)
        self._members = []
        return settled

    def _succeed_with(self, members: list[Future[Any]]) -> bool:
        value: list[Any] = members
        if self._form != "futures":
            value = [
                m.settled_value if m.settle_state == SUCCEEDED else m.settled_value.read()
                for m in members
            ]
        fences = [m.all_work() or m.fence for m in members if m.fence is not None]
        fence = merge_fences(fences)
        if fence and self._form != "outcomes" and (limited := [*filter(has_limit, fences)]):
            fence = with_completion(fence, _All([*map(completion_of, [fence, *limited])], "values"))
        return self.settle_with(SUCCEEDED, value, fence)

    def on_abandon(self) -> None:
        super().on_abandon()
        self._left = {}

    def source_futures(self) -> Iterable[Future[Any]]:
        return self._members


class _Outcomes(_All):
    """A member whose device fails after the list was made has its entry replaced by that error."""

    __slots__ = ("_on_device", "_passed")

    def _succeed_with(self, members: list[Future[Any]]) -> bool:
        self._on_device = {n: m for n, m in enumerate(members) if m.fence is not None}
        fences = [member.fence for member in self._on_device.values()]
        self._passed = _All([*map(completion_of, fences)], "outcomes") if fences else ready([])
        settled = super()._succeed_with(members)
        if settled:
            self._note_faults()
            self.depend_on(self.fence)
        return settled

    def on_device_failed(self, error: BaseException) -> None:
        self._note_faults()

    def _note_faults(self) -> None:
        members = self._on_device
        faults = {n: error for n, m in members.items() if (error := _fault_of(m.fence))}
        for position, error in faults.items():
            if members[position].settle_state == SUCCEEDED:
                self.settled_value[position] = error
        if faults:
            self._on_device = members = {n: m for n, m in members.items() if n not in faults}
            self.fence = merge_fences([member.all_work() for member in members.values()])

    def _note_reader(self) -> None:
        self._note_faults()
        for member in self._on_device.values():
            if member.has_failed():  # Its code may have gone on since the list was made.
                member._follow_failed_work()

    def device_completion(self) -> Future[Any]:
        return self._passed if self.settle_state == SUCCEEDED else super().device_completion()

    def _order_current_streams(self, fence: Fence) -> None:
        if self.settle_state == SUCCEEDED:
            self._note_reader()
            fence = self.fence or Fence()
        super()._order_current_streams(fence)

    def _finished_value(self) -> Any:
        if self.settle_state == SUCCEEDED:
            self._note_reader()
        try:
            return super()._finished_value()
        finally:
            del self


def _fault_of(fence: Fence | None) -> BaseException | None:
    try:
        if fence is not None:
            fence.raise_if_faulted()
            return completion_of(fence).exception() if completion_of(fence).done() else None
    except Exception as error:
        return error
    return None


@overload
def collect_all(futures: Iterable[AnyFuture[T]]) -> Future[list[Future[T]]]: ...
@overload
def collect_all(futures: Iterable[AnyFuture[Any]]) -> Future[list[Future[Any]]]: ...
def collect_all(futures: Iterable[Any]) -> Future[list[Future[Any]]]:
    """A future of the list of `futures`, once all have succeeded. It fails as soon as one does."""
    return _All(_members(futures), "futures")


@overload
def collect_any(futures: Iterable[AnyFuture[T]]) -> Future[T]: ...
@overload
def collect_any(futures: Iterable[AnyFuture[Any]]) -> Future[Any]: ...
def collect_any(futures: Iterable[Any]) -> Future[Any]:
    """A future of the first outcome, value or error; None if there are no futures.

    It lets go of the others, which keep running.
    """
    members = _members(futures)
    if not members:
        return ready(None)
    finished = [member for member in members if member.settle_state]
    return _Any(members)._listen(finished[:1] or members)


@overload
def first_success(futures: Iterable[AnyFuture[T]]) -> Future[T]: ...
@overload
def first_success(futures: Iterable[AnyFuture[Any]]) -> Future[Any]: ...
def first_success(futures: Iterable[Any]) -> Future[Any]:
    """A future of the first value whose device work has finished well.

    If all fail, it fails with an `ExceptionGroup` of their errors, in order. It lets go of the
    others, which keep running.
    """
    if not (members := list(dict.fromkeys(_members(futures)))):
        raise ValueError("first_success needs at least one future")
    return _FirstSuccess(members)


# The value is always a list. But only a tuple gives each item its own type, as `asyncio` does too.
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B]], return_exceptions: Literal[False] = False
) -> Future[tuple[A, B]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B], AnyFuture[C]],
    return_exceptions: Literal[False] = False,
) -> Future[tuple[A, B, C]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B], AnyFuture[C], AnyFuture[D]],
    return_exceptions: Literal[False] = False,
) -> Future[tuple[A, B, C, D]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B], AnyFuture[C], AnyFuture[D], AnyFuture[E]],
    return_exceptions: Literal[False] = False,
) -> Future[tuple[A, B, C, D, E]]: ...
@overload
def gather(
    futures: tuple[
        AnyFuture[A], AnyFuture[B], AnyFuture[C], AnyFuture[D], AnyFuture[E], AnyFuture[F]
    ],
    return_exceptions: Literal[False] = False,
) -> Future[tuple[A, B, C, D, E, F]]: ...
@overload
def gather(
    futures: Iterable[AnyFuture[T]], return_exceptions: Literal[False] = False
) -> Future[list[T]]: ...
@overload
def gather(
    futures: Iterable[AnyFuture[Any]], return_exceptions: Literal[False] = False
) -> Future[list[Any]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B]], return_exceptions: bool
) -> Future[tuple[A | BaseException, B | BaseException]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B], AnyFuture[C]], return_exceptions: bool
) -> Future[tuple[A | BaseException, B | BaseException, C | BaseException]]: ...
@overload
def gather(
    futures: tuple[AnyFuture[A], AnyFuture[B], AnyFuture[C], AnyFuture[D]], return_exceptions: bool
) -> Future[tuple[A | BaseException, B | BaseException, C | BaseException, D | BaseException]]: ...
@overload
def gather(
    futures: Iterable[AnyFuture[T]], return_exceptions: bool
) -> Future[list[T | BaseException]]: ...
@overload
def gather(futures: Iterable[AnyFuture[Any]], return_exceptions: bool) -> Future[list[Any]]: ...
def gather(futures: Iterable[Any], return_exceptions: bool = False) -> Future[Any]:
    """A future of the values, in order. It fails as soon as one does, or else lists the errors."""
    members = _members(futures)
    return _Outcomes(members, "outcomes") if return_exceptions else _All(members, "values")


@overload
def wait_all(futures: Iterable[AnyFuture[T]], timeout: float | None = None) -> list[T]: ...
@overload
def wait_all(futures: Iterable[AnyFuture[Any]], timeout: float | None = None) -> list[Any]: ...
def wait_all(futures: Iterable[Any], timeout: float | None = None) -> list[Any]:
    """Block for the values, as `wait` does for one. Raises as soon as any future fails."""
    values = gather(futures)
    try:
        block(values, timeout, "await anabranch.gather(futures)")
        return values.wait()
    finally:
        values.cancel()
        del values


class _Remaining(Future[None]):
    """It never completes. It leads from a wait for the next member to all that are left."""

    __slots__ = ("is_expedited", "members")

    def __init__(self, members: list[Future[Any]]) -> None:
        super().__init__()
        self.is_expedited = False
        self.members = dict.fromkeys(members)

    def awaited(self) -> Iterable[Future[Any]]:
        return list(self.members)


class _Arrivals:
    """The reader renews `changed` and then looks at `done`. Members do the reverse."""

    is_waiter = False

    def __init__(self, members: list[Future[Any]]) -> None:
        self.unseen = _Remaining(members)
        self.done: deque[Future[Any]] = deque()
        self.changed = ChangeSignal(self.unseen)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        self.done.append(source)
        changed = self.changed
        if not changed.settle_state:
            changed.settle_with(SUCCEEDED, None, None)
        return changed


class AsCompleted(Generic[T]):
    def __init__(self, members: list[Future[T]], timeout: float | None) -> None:
        self._arrivals = _Arrivals(members)
        self._unseen = self._arrivals.unseen.members
        self._deadline = Deadline(timeout)
        for member in list(self._unseen):
            member.add_listener(self._arrivals)

    def _take(self) -> Future[T] | None:
        """A member that has finished. If there is none, `arrivals.changed` tells of the next."""
        arrivals = self._arrivals
        if arrivals.changed.settle_state:
            arrivals.changed = ChangeSignal(arrivals.unseen)
        while arrivals.done:
            member = arrivals.done.popleft()
            if member in self._unseen:
                del self._unseen[member]
                return member
        return None

    def __iter__(self) -> AsCompleted[T]:
        return self

    def __next__(self) -> Future[T]:
        while self._unseen:
            if (member := self._take()) is not None:
                return member
            block(self._arrivals.changed, self._deadline.remaining(), "async for")
        raise StopIteration

    def __aiter__(self) -> AsCompleted[T]:
        return self

    async def __anext__(self) -> Future[T]:
        while self._unseen:
            if (member := self._take()) is not None:
                return member
            if (remaining := self._deadline.remaining()) is None:
                await self._arrivals.changed
            else:
                import anyio

                with anyio.fail_after(remaining):
                    await self._arrivals.changed
        raise StopAsyncIteration

    def __del__(self) -> None:
        for member in getattr(self, "_unseen", ()):  # Ctrl-C may have cut the constructor short.
            member.done_listeners.pop(self._arrivals, None)


@overload
def as_completed(
    futures: Iterable[AnyFuture[T]], timeout: float | None = None
) -> AsCompleted[T]: ...
@overload
def as_completed(
    futures: Iterable[AnyFuture[Any]], timeout: float | None = None
) -> AsCompleted[Any]: ...
def as_completed(futures: Iterable[Any], timeout: float | None = None) -> AsCompleted[Any]:
    """Each distinct future as it finishes, for `for` or `async for`. `timeout` covers them all."""
    return AsCompleted(_members(futures), timeout)
