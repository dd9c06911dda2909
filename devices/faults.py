"""Telling whoever depends on a device that it has failed."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from anabranch.devices.device import Device
from anabranch.devices.threads import after_fork, guarded


class Watcher(Protocol):
    def _device_failed(self, error: BaseException) -> Callable[[], object] | None:
        """Take the error, and return what tells others of it."""


_lock = guarded(threading.RLock())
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
    # All fail before any callback runs, since one may wait for another. And outside the lock,
    # since it may wait on other threads.
    for tell in [watcher._device_failed(error) for watcher in watchers]:
        if tell is not None:
            tell()


def _new_lock() -> None:
    global _lock
    _lock = guarded(threading.RLock())


after_fork(_new_lock)
