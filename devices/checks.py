"""Conditions on device data, such as index ranges, that are checked without a host wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence

from anabranch.devices.backend import Array, Event
from anabranch.devices.device import Device, backend_of, device_of
from anabranch.devices.lifetime import hold_until
from anabranch.devices.stream import current_lane


class Check:
    """Other checks, as one. A long chain of runs hands this on in place of them all."""

    __slots__ = ("_parts", "error", "events", "failure")

    def __init__(self, parts: Sequence[Check], events: Sequence[Event]) -> None:
        self._parts = parts
        self.events = events
        self.error: BaseException | None = None
        self.failure: object = None  # The futures layer keeps its record of the error here.

    def has_passed(self) -> bool:
        """Whether its events have. Raises if their device has failed."""
        return all(event._poll() for event in self.events)

    def verdict(self) -> BaseException | None:
        """The error that is due. Meaningful only once its events have fired."""
        unjudged = [self]
        while unjudged:  # Deepest first, and with no recursion: groups nest without bound.
            check = unjudged[-1]
            parts = check._parts
            if inner := [part for part in parts if part._parts]:
                unjudged += inner
                continue
            if failed := next((part for part in parts if part._judge()), None):
                check.error, check.failure = failed._judge(), failed
            check._parts = ()
            unjudged.pop()
        return self._judge()

    def _judge(self) -> BaseException | None:
        return self.error


class FlagCheck(Check):
    """A flag on its way to the host, and the error that is due if it arrives set."""

    __slots__ = ("_flag",)

    def __init__(self, flag: Array, device: Device, error: Exception) -> None:
        self._flag = backend_of(device).download(flag, blocking=False)
        super().__init__((), [current_lane(device).record()])
        self.error = error
        hold_until(self.events[0], (flag, self._flag))

    def _judge(self) -> BaseException | None:
        return self.error if self._flag else None


class _Collector(threading.local):
    collect: Callable[[Check], None] | None = None


collector = _Collector()


def fail_if(flag: Array, error: Exception) -> None:
    """Raise `error` if the 0-d `flag` is true: now, or when a run's device work has finished."""
    collect = collector.collect
    if collect is not None and (device := device_of(flag)):
        collect(FlagCheck(flag, device, error))
    elif flag:
        raise error


def outstanding(checks: Iterable[Check]) -> tuple[Check, ...]:
    """Drop repeats and the checks that have passed, so that a long chain does not pile them up."""
    kept: list[Check] = []
    for check in dict.fromkeys(checks):
        if not check.has_passed():
            kept.append(check)
        elif check.verdict():
            return (*kept, check)
    return tuple(kept)
