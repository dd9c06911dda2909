"""Each accelerator's long-lived streams, lent to callbacks, tasks and runs."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from anabranch.devices.backend import Event, Lane
from anabranch.devices.device import Device, backend_of
from anabranch.devices.threads import after_fork, guarded

# CUDA multiplexes streams onto eight hardware queues by default, and each stream caches memory.
POOL_STREAMS = 8


class StreamPool:
    def __init__(self, device: Device) -> None:
        backend = backend_of(device)
        self._prefers_warm = backend.prefers_warm_streams
        self._lock = guarded(threading.RLock())
        # Least recently taken first, each with the number of borrowers now queuing work on it.
        self._borrowers = {backend.new_lane(device): 0 for _ in range(POOL_STREAMS)}
        self._by_age = list(self._borrowers)

    def take(self, count: int = 1, after: Iterable[Event] = ()) -> list[Lane]:
        """Borrow `count` different streams, idle ones first. They are shared when all are busy.

        The first borrower to follow an event inherits that event's stream, so a chain stays on
        one stream and leaves the others free. If that stream has been lent since, it may be
        waiting for unrelated work, so an idle one is better.
        """
        with self._lock:
            borrowers = self._borrowers
            taken: list[Lane] = []
            inherited: list[Lane] = []
            for event in after:
                if event._source in borrowers and not event._inherited:
                    event._inherited = True
                    inherited = [event._source]
                    taken = [*inherited] if event._loan == event._source.loans else []
                    break
            for lane in self._by_age if self._prefers_warm else borrowers:
                if len(taken) == count:
                    break
                if not borrowers[lane] and lane not in taken and not lane.busy():
                    taken.append(lane)
            if len(taken) < count:
                others = dict.fromkeys([*inherited, *sorted(borrowers, key=borrowers.__getitem__)])
                taken += [lane for lane in others if lane not in taken][: count - len(taken)]
            for lane in taken:
                borrowers[lane] = borrowers.pop(lane) + 1
                lane.loans += 1
            return taken

    def give_back(self, lanes: Iterable[Lane]) -> None:
        with self._lock:
            for lane in lanes:
                self._borrowers[lane] -= 1


_pools: dict[Device, StreamPool] = {}
after_fork(_pools.clear)


def pool_of(device: Device) -> StreamPool:
    return _pools.get(device) or _pools.setdefault(device, StreamPool(device))
