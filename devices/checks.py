"""Conditions on device data, such as index ranges, that are checked without a host wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

from anabranch.devices.backend import Array
from anabranch.devices.device import Device, backend_of, device_of
from anabranch.devices.lifetime import hold_until
from anabranch.devices.stream import current_lane


class Check:
    """A flag on its way to the host, and the error that is due if it arrives set."""

    __slots__ = ("_flag", "error", "event")

    def __init__(self, flag: Array, device: Device, error: Exception) -> None:
        self._flag = backend_of(device).download(flag, blocking=False)
        self.event = current_lane(device).record()
        self.error = error
        hold_until(self.event, (flag, self._flag))

    @property
    def failed(self) -> bool:
        """The verdict. Meaningful only once `event` has fired."""
        return bool(self._flag)


class _Collector(threading.local):
    collect: Callable[[Check], None] | None = None


collector = _Collector()


def fail_if(flag: Array, error: Exception) -> None:
    """Raise `error` if the 0-d `flag` is true: now, or when a run's device work has finished."""
    collect = collector.collect
    if collect is not None and (device := device_of(flag)):
        collect(Check(flag, device, error))
    elif flag:
        raise error


def outstanding(checks: Iterable[Check]) -> tuple[Check, ...]:
    """Drop repeats and the checks that have passed, so that a long chain does not pile them up."""
    kept: list[Check] = []
    for check in dict.fromkeys(checks):
        if not check.event._poll():
            kept.append(check)
        elif check.failed:
            return (*kept, check)
    return tuple(kept)
