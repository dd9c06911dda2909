"""Timestamps that an accelerator takes when a stream gets to them. They order nothing."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar, Self

from anabranch.devices.backend import BackendStream
from anabranch.devices.errors import DeviceError


class Stamp(ABC):
    """Each accelerator's back end has a subclass, `STAMP` in its `timing` module."""

    __slots__ = ()
    is_simulated: ClassVar[bool]

    @abstractmethod
    def __init__(self, stream: BackendStream) -> None: ...

    @abstractmethod
    def seconds_since(self, other: Self) -> float | None:
        """The time from `other`, of the same device, or None unless both have been taken.

        It neither blocks nor raises, and the simulator does not count it as a wait.
        """


@cache
def _stamp_class(kind: str) -> type[Stamp]:
    found: type[Stamp] = importlib.import_module(f"anabranch.devices.{kind}.timing").STAMP
    return found


def stamp(stream: BackendStream) -> Stamp | None:
    """Queue a timestamp on `stream`. None if the device refuses: its work will report a fault."""
    try:
        return _stamp_class(stream.device.kind)(stream)
    except (DeviceError, MemoryError):
        return None
