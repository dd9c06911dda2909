"""Telling whoever depends on a device that it has failed."""

import threading
import weakref
from typing import Protocol

from anabranch.devices.device import Device
from anabranch.devices.threads import after_fork


class Watcher(Protocol):
    def _device_failed(self, error: BaseException) -> None: ...


_lock = threading.RLock()
_watchers: dict[Device, weakref.WeakSet[Watcher]] = {}


def watch(device: Device, watcher: Watcher) -> None:
    """Tell `watcher`, for as long as it lives, when `device` fails."""
    with _lock:
        if device not in _watchers:
            _watchers[device] = weakref.WeakSet()
        _watchers[device].add(watcher)


def report(device: Device, error: BaseException) -> None:
    with _lock:
        watchers = list(_watchers.pop(device, ()))
    # Outside the lock: a watcher runs users' callbacks, which may wait on other threads.
    for watcher in watchers:
        watcher._device_failed(error)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


after_fork(_new_lock)
