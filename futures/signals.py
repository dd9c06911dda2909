"""Futures that no function completes: they tell of a moment, or hold a value from the start."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar
from weakref import ref

from anabranch.devices.fence import Fence
from anabranch.futures.base import SUCCEEDED
from anabranch.futures.dependencies import awaited_until_end
from anabranch.futures.future import Future

T = TypeVar("T")


def ready(value: T) -> Future[T]:
    """A future that has succeeded, with no search for arrays."""
    future: Future[T] = Future()
    future.settle_with(SUCCEEDED, value, None)
    return future


class GuaranteedFuture(Future[T]):
    """A future that is sure to complete, though not by any work that can be followed."""

    __slots__ = ()


class ChangeSignal(Future[None]):
    """Completes at the next change in `subject`, so that a wait for it leads to that one's work."""

    __slots__ = ("_subject",)

    def __init__(self, subject: Future[Any]) -> None:
        super().__init__()
        self._subject = ref(subject)

    def awaited(self) -> Iterable[Future[Any]]:
        return awaited_until_end(self._subject())


_COMPLETED = ready(None)


def completion_of(fence: Fence | None) -> Future[None]:
    """A future that completes, on a thread that must not block, once `fence` has passed."""
    if fence is None or not fence.events:
        return _COMPLETED
    if not fence.completions:
        completion: Future[None] = GuaranteedFuture()

        def device_done(error: BaseException | None) -> None:
            if error is None:
                completion.announce(completion.settle_with(SUCCEEDED, None, None))
            else:
                completion.abandon(error)

        fence.notify(device_done)
        fence.completions.append(completion)
    # Threads that race to make one all get the first, or one that has waited could find it pending.
    return fence.completions[0]  # type: ignore[no-any-return]


def with_completion(fence: Fence, completion: Future[Any]) -> Fence:
    """The same work, for which the host waits by `completion`. That may fail before it ends."""
    fence = fence.but()
    fence.completions.append(completion)
    return fence


def has_limit(fence: Fence) -> bool:
    """Whether it comes from `with_completion`."""
    return bool(fence.completions) and type(fence.completions[0]) is not GuaranteedFuture
