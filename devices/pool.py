"""Each accelerator's long-lived streams, lent to callbacks, tasks and runs."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from anabranch.devices.backend import BackendStream, Event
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
        self._borrowers = {backend.new_stream(device): 0 for _ in range(POOL_STREAMS)}
        self._by_age = list(self._borrowers)

    def take(self, count: int = 1, after: Iterable[Event] = ()) -> list[BackendStream]:
        """Borrow `count` different streams, idle ones first. They are shared when all are busy.

        The first borrower to follow an event inherits that event's stream, so a chain stays on
        one stream and leaves the others free. If that stream has been lent since, it may be
        waiting for unrelated work, so an idle one is better.
        """
        with self._lock:
            borrowers = self._borrowers
            taken: list[BackendStream] = []
            inherited: list[BackendStream] = []
            for event in after:
                if event.source in borrowers and not event.inherited:
                    event.inherited = True
                    inherited = [event.source]
                    taken = [*inherited] if event._loan == event.source.loans else []
                    break
            for stream in self._by_age if self._prefers_warm else borrowers:
                if len(taken) == count:
                    break
                if not borrowers[stream] and stream not in taken and not stream.busy():
                    taken.append(stream)
            if len(taken) < count:
                others = dict.fromkeys([*inherited, *sorted(borrowers, key=borrowers.__getitem__)])
                taken += [stream for stream in others if stream not in taken][: count - len(taken)]
            for stream in taken:
                borrowers[stream] = borrowers.pop(stream) + 1
                stream.loans += 1
            return taken

    def give_back(self, streams: Iterable[BackendStream]) -> None:
        with self._lock:
            for stream in streams:
                self._borrowers[stream] -= 1


_pools: dict[Device, StreamPool] = {}
after_fork(_pools.clear)


def pool_of(device: Device) -> StreamPool:
    return _pools.get(device) or _pools.setdefault(device, StreamPool(device))
