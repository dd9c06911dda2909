"""How code deep inside a node or a job finds the profile that is timing it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, TypeVar

from anabranch.devices import Device

T = TypeVar("T")


class Timer(Protocol):
    def blocked(self) -> AbstractContextManager[None]:
        """Inside the block the thread waits for a future, which is no work."""

    def time_part(self, task: Callable[[T], object], part: T) -> None:
        """Call `task(part)`, on any thread."""

    def time_download(self, start: Callable[[], T], devices: Iterable[Device | None]) -> T:
        """Call `start`, which queues copies on the current streams of `devices`."""


class _Current(threading.local):
    track: Timer | None = None  # Of the strand or job that this thread runs, if that is profiled.


current = _Current()
# The observers of all engines, for work that belongs to none, such as a collective.
open_profiles: dict[Any, None] = {}


def as_parts_of_this_node(task: Callable[[T], object]) -> Callable[[T], object]:
    """For a node that lets other threads call `task`, so that a profile shows them at work."""
    return task if current.track is None else partial(current.track.time_part, task)
