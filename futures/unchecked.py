"""An outcome before the device's checks are known."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from anabranch.devices.checks import Check
from anabranch.devices.fence import Fence
from anabranch.futures.future import Future


class Unchecked(Future[Any]):
    """A run's outcome as soon as its kernels are queued, with the checks that it has yet to pass.

    Only runs and collectives take it, since they keep such a value from the host and inherit
    its checks.
    """

    __slots__ = ("_checked", "_not_cancelled")
    is_unchecked = True

    def __init__(self, checked: Future[Any]) -> None:
        super().__init__()
        self._checked = weakref.ref(checked)
        self._not_cancelled: Check | None = None

    def source_futures(self) -> Iterable[Future[Any]]:
        return filter(None, [self._checked()])

    def offer(self, value: Any, work: Fence | None) -> bool:
        if work and (verdict := work.verdict()):
            self._not_cancelled = Check((), verdict.events)
            work = work.but(checks=[*verdict.checks, self._not_cancelled])
        return self.settle_value(value, work)

    def follow(self, checked: Future[Any]) -> None:
        """Its takers fail too if the run is cancelled before its verdict."""
        if not self.settle_as(checked) and checked.has_failed() and self._not_cancelled:
            self._not_cancelled.error = checked.settled_value.restore()
            # While a taker has yet to fail with this error, it must not be logged as unread.
            for check in self.fence.checks if self.fence else ():
                if check.error and checked.settled_value.holds(check.error):
                    check.failure = checked.settled_value
        self.announce(True)
