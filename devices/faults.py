"""Telling whoever depends on a device that it has failed."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from anabranch.devices.backend import Event
from anabranch.devices.device import Device
from anabranch.devices.threads import after_fork, guarded


class Watcher(Protocol):
    def on_device_failed(self, error: BaseException) -> Callable[[], object] | None:
        """Take the error, and return what tells others of it."""


failed: dict[Device, BaseException] = {}

_lock = guarded(threading.RLock())
# Each watcher with the events that it needs of the device, or None if it needs the device itself.
_watchers: dict[Device, weakref.WeakKeyDictionary[Watcher, list[Event] | None]] = {}


def raise_if_failed(device: Device) -> None:
    if failed and (error := failed.get(device)):
        raise error.with_traceback(None)


def watch(device: Device, watcher: Watcher, until: Event | None = None) -> None:
    """Tell `watcher`, for as long as it lives, if `device` fails before it has passed `until`."""
    with _lock:
        watchers = _watchers.get(device)
        if watchers is None:
            watchers = _watchers[device] = weakref.WeakKeyDictionary()
        if until is None:
            watchers[watcher] = None
        elif (events := watchers.setdefault(watcher, [])) is not None:
            events.append(until)
    if until is not None:
        until.notify(lambda error: None)  # After a fault, nobody could ask whether it had fired.


def forget(watcher: Watcher) -> None:
    with _lock:
        for watchers in list(_watchers.values()):
            watchers.pop(watcher, None)


def report(device: Device, error: BaseException) -> None:
    with _lock:
        watchers = list(_watchers.pop(device, {}).items())
    reached = [w for w, events in watchers if events is None or not all(e.fired for e in events)]
    # All fail before any callback runs, since one may wait for another. And outside the lock,
    # since it may wait on other threads.
    for tell in [watcher.on_device_failed(error) for watcher in reached]:
        if tell is not None:
            tell()


def _new_lock() -> None:
    global _lock
    _lock = guarded(threading.RLock())


after_fork(_new_lock)
