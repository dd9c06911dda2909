"""Choosing among replicas, of a program or of a pipeline's task."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from anabranch.devices import Device, DeviceLike, device_of, faults
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence, device_arrays
from anabranch.devices.foreign import foreign_in


def replica_devices(devices: Iterable[DeviceLike]) -> tuple[Device, ...]:
    """A user's `devices=`, checked. A device that is named twice gets two replicas."""
    if isinstance(devices, str | int | Device) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list, such as [{devices!r}]")
    if not (parsed := tuple(map(Device, devices))):
        raise ValueError("devices is empty: name at least one, such as 'cpu'")
    for device in parsed:
        backend_of(device)
    return parsed


class Assignment:
    """Work that has been given to the replica `index`. It counts there until `end`, and after."""

    __slots__ = ("_load", "_work", "index")

    def __init__(self, index: int, load: OrderedDict[Assignment, None]) -> None:
        self.index = index
        self._load = load
        self._work: Fence | None = None

    def end(self, work: Fence | None) -> None:
        """Its host code has returned, and has queued `work`. This may be repeated.

        Call it before anybody hears of the result, so that their next call finds the replica free.
        """
        self._work = work = Fence(work.events if work else ())
        work.notify(self._leave)

    def _leave(self, error: BaseException | None = None) -> None:
        self._load.pop(self, None)


class Balancer:
    """It waits for nothing, and takes no lock: threads that race may choose the same replica."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = devices
        self._loads: list[OrderedDict[Assignment, None]] = [OrderedDict() for _ in devices]
        self._last_chosen = [0] * len(devices)
        self._clock = itertools.count(1)

    def working(self, among: Iterable[int] | None = None) -> list[int]:
        """The replicas whose devices have not failed."""
        indices = range(len(self.devices)) if among is None else among
        return [index for index in indices if self.devices[index] not in faults.failed]

    def has_idle(self, among: Iterable[int]) -> bool:
        return not all(map(self._loads.__getitem__, self.working(among)))

    def choose(self, inputs: object = None, among: Sequence[int] | None = None) -> Assignment:
        """The replica that holds most of `inputs`, or else that with the least unfinished work.

        Equals take turns. If all of `among` have failed, this raises the error of the first.
        """
        among = range(len(self.devices)) if among is None else among
        if not (working := self.working(among)):
            faults.raise_if_failed(self.devices[among[0]])
        for index in working:
            _drop_finished(self._loads[index])
        held = _bytes_by_device(inputs)

        def rank(index: int) -> tuple[int, int, int]:
            return -held[self.devices[index]], len(self._loads[index]), self._last_chosen[index]

        index = min(working or among, key=rank)
        self._last_chosen[index] = next(self._clock)
        assignment = Assignment(index, self._loads[index])
        self._loads[index][assignment] = None
        return assignment


def _drop_finished(load: OrderedDict[Assignment, None]) -> None:
    """A caller may see its result before the device has told us. Mostly the oldest ends first."""
    with contextlib.suppress(RuntimeError):  # Another thread has just changed it.
        while (oldest := next(iter(load), None)) and oldest._work and oldest._work.has_passed():
            oldest._leave()


def _bytes_by_device(inputs: object) -> Counter[Device | None]:
    """Host arrays count for no replica, or one on the CPU would get all the work."""
    foreign = foreign_in(inputs)
    held: Counter[Device | None] = Counter(foreign.devices if foreign else ())
    for array in device_arrays(inputs):
        held[device_of(array)] += array.nbytes or 1
    return held
