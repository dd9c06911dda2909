"""Joining many futures into one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeVar, overload

from anabranch.devices.fence import join
from anabranch.futures.adapters import shared_adapter
from anabranch.futures.blocking import Deadline, block, upstream
from anabranch.futures.dispatch import ThreadState, local
from anabranch.futures.future import SUCCEEDED, Future, ready

T = TypeVar("T")


def _members(futures: Iterable[Future[T]]) -> list[Future[T]]:
    return [future if isinstance(future, Future) else shared_adapter(future) for future in futures]


class _Collector(Future[Any]):
    """Listens to all of its members, and leaves them all as soon as it has an outcome."""

    __slots__ = ("_members",)
    _is_waiter = False

    def __init__(self, members: list[Future[Any]]) -> None:
        super().__init__()
        self._members = members

    def _listen(self, members: Iterable[Future[Any]]) -> Future[Any]:
        for member in members:
            member._subscribe(self)
            if self._state:
                member._listeners.pop(self, None)  # The others were left by whoever settled us.
                break
        return self

    def _fire(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if not self._take_outcome(source):
            return None
        self._stop()
        return self

    def _stop(self) -> None:
        members, self._members = self._members, []
        for member in members:
            member._listeners.pop(self, None)


class _Any(_Collector):
    __slots__ = ()

    def _candidates(self) -> Iterable[Future[Any]]:
        return self._members


class _All(_Collector):
    __slots__ = ("_countdown", "_form")

    def __init__(self, members: list[Future[Any]], form: Literal["futures", "values", "outcomes"]):
        super().__init__(members)
        self._form = form
        pending = {member: None for member in members if member._state != SUCCEEDED}
        # Popping is atomic, so exactly one thread gets the zero.
        self._countdown = list(range(len(pending)))
        if pending:
            self._listen(pending)
            if form != "outcomes" and len(pending) < len(members):
                for member in members:
                    if member._fence is not None:
                        self._depend_on(member._fence)
        else:
            self._finish()

    def _fire(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if source._state != SUCCEEDED and self._form != "outcomes":
            return super()._fire(source, thread)
        if not self._countdown.pop():
            return self if self._finish() else None
        if source._fence is not None and self._form != "outcomes":
            self._depend_on(source._fence)
        return None

    def _finish(self) -> bool:
        members, self._members = self._members, []
        value: list[Any] = members
        if self._form != "futures":
            value = [m._value if m._state == SUCCEEDED else m._value.read() for m in members]
        try:
            fence = join([member._fence for member in members if member._fence is not None])
        except Exception as error:  # Its device has failed.
            return self._fail(error)
        return self._settle(SUCCEEDED, value, fence)

    def _sources(self) -> Iterable[Future[Any]]:
        return self._members


def collect_all(futures: Iterable[Future[T]]) -> Future[list[Future[T]]]:
    """A future of the list of `futures`, once all have succeeded. It fails as soon as one does."""
    return _All(_members(futures), "futures")


def collect_any(futures: Iterable[Future[T]]) -> Future[T]:
    """A future of the first outcome, value or error; None if there are no futures.

    It lets go of the others, which keep running.
    """
    members = _members(futures)
    if not members:
        return ready(None)  # type: ignore[arg-type]
    finished = [member for member in members if member._state]
    return _Any(members)._listen(finished[:1] or members)


@overload
def gather(
    futures: Iterable[Future[T]], return_exceptions: Literal[False] = False
) -> Future[list[T]]: ...
@overload
def gather(
    futures: Iterable[Future[T]], return_exceptions: bool
) -> Future[list[T | BaseException]]: ...
def gather(futures: Iterable[Future[Any]], return_exceptions: bool = False) -> Future[Any]:
    """A future of the values, in order. It fails as soon as one does, or else lists the errors."""
    return _All(_members(futures), "outcomes" if return_exceptions else "values")


def wait_all(futures: Iterable[Future[T]], timeout: float | None = None) -> list[T]:
    """Block for the values, as `wait` does for one. Raises as soon as any future fails."""
    values = gather(futures)
    try:
        block(values, timeout, "await anabranch.gather(futures)")
        return values.wait()
    finally:
        values.cancel()
        del values


class _Arrivals:
    _is_waiter = False

    def __init__(self, places: Iterable[Future[Any]]) -> None:
        self._places = deque(places)

    def _fire(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        place = self._places.popleft()
        place._settle(SUCCEEDED, source, None)
        return place


class AsCompleted(Generic[T]):
    def __init__(self, members: list[Future[T]], timeout: float | None) -> None:
        self._unseen = dict.fromkeys(members)
        self._deadline = Deadline(timeout)
        self._has_hurried = False
        self._places: deque[Future[Future[T]]] = deque(Future() for _ in self._unseen)
        self._arrivals = _Arrivals(self._places)
        for member in list(self._unseen):
            member._subscribe(self._arrivals)

    def _take(self) -> Future[T]:
        member = self._places.popleft().value()
        del self._unseen[member]
        return member

    def __iter__(self) -> AsCompleted[T]:
        return self

    def __next__(self) -> Future[T]:
        if not self._places:
            raise StopIteration
        if local.thread.work is not None and not self._has_hurried:
            self._has_hurried = True
            for member in self._unseen:
                for link, _ in upstream(member):
                    link._hurry()
        block(self._places[0], self._deadline.remaining(), "async for")
        return self._take()

    def __aiter__(self) -> AsCompleted[T]:
        return self

    async def __anext__(self) -> Future[T]:
        if not self._places:
            raise StopAsyncIteration
        if (remaining := self._deadline.remaining()) is None or self._places[0].done():
            await self._places[0]
        else:
            import anyio

            with anyio.fail_after(remaining):
                await self._places[0]
        return self._take()

    def __del__(self) -> None:
        for member in self._unseen:
            member._listeners.pop(self._arrivals, None)


def as_completed(futures: Iterable[Future[T]], timeout: float | None = None) -> AsCompleted[T]:
    """Each distinct future as it finishes, for `for` or `async for`. `timeout` covers them all."""
    return AsCompleted(_members(futures), timeout)
