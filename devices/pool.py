"""Each accelerator's long-lived streams, lent to callbacks, tasks and runs."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import cycle, islice

from anabranch.devices.backend import BackendStream, Event
from anabranch.devices.device import Device, backend_of
from anabranch.devices.threads import after_fork, guarded

# CUDA multiplexes streams onto eight hardware queues by default, and each stream caches memory.
POOL_STREAMS = 8
# Work that must wait for the device anyway leaves these to work that need not.
_KEPT_IDLE = 2
_MOST_URGENT = 5  # CUDA has at most this many priorities above its default, and none below.

current_priority: ContextVar[int] = ContextVar("current_priority", default=0)
# Empty until some code asks for a priority. Till then no queue sorts and no wait searches.
priorities_in_use: list[None] = []


class StreamPool:
    """Work of a priority above 0 is lent streams of that priority, from a pool of their own."""

    def __init__(self, device: Device, urgency: int = 0) -> None:
        backend = backend_of(device)
        self._device, self._urgency = device, urgency
        self._more_urgent: dict[int, StreamPool] = {}
        self._prefers_warm = backend.prefers_warm_streams
        self._lock = guarded(threading.RLock())
        # Least recently taken first, each with the number of borrowers now queuing work on it.
        self._borrowers = {backend.new_pool_stream(device, urgency): 0 for _ in range(POOL_STREAMS)}
        self._by_age = list(self._borrowers)
        # For each stream: its loan at its last join, and the last events of the streams it joined.
        self._joins: dict[BackendStream, tuple[int, list[Event]]] = {}

    def take(self, count: int = 1, after: Iterable[Event] = ()) -> list[BackendStream]:
        """Borrow `count` streams, for work that follows `after`. They differ if enough are idle.

        The first borrower to follow an event inherits that event's stream, so a chain stays on
        one stream and leaves the others free. If that stream has been lent since, it may be
        waiting for unrelated work, so an idle one is better. A later borrower gets a stream that
        the event's has joined, so a loop that forks and joins never runs out of them.
        """
        if (
            priorities_in_use
            and (level := min(current_priority.get(), _MOST_URGENT)) > self._urgency
        ):
            pools = self._more_urgent
            pool = pools.get(level) or pools.setdefault(level, StreamPool(self._device, level))
            return pool.take(count, after)
        with self._lock:
            borrowers = self._borrowers
            events = [event for event in after if event.source in borrowers]
            unfinished = [event for event in events if not event.has_passed()]
            taken: list[BackendStream] = []
            joined: list[Event] = []
            for event in [*unfinished, *self._joined_before(unfinished)] or events:
                stream = event.source
                is_free = not (event.inherited or borrowers[stream] or stream in taken)
                is_last = event._loan == stream.loans and (unfinished or not stream.busy())
                if is_free and is_last and len(taken) < count:
                    event.inherited = True
                    taken.append(stream)
                elif is_free and is_last and event in unfinished:
                    joined.append(event)
            if joined and taken:
                self._joins[taken[0]] = (taken[0].loans + 1, joined)
            if lacking := count - len(taken):
                ordered = self._by_age if self._prefers_warm else borrowers
                idle = (s for s in ordered if not (borrowers[s] or s in taken or s.busy()))
                kept = _KEPT_IDLE if unfinished else 0
                found = list(islice(idle, lacking + kept))
                taken += found[: max(len(found) - kept, 0)]
            if lacking := count - len(taken):
                shared = [*taken, *(event.source for event in unfinished)]
                shared = shared or sorted(borrowers, key=lambda s: (s.busy(), borrowers[s]))
                taken += islice(cycle(shared), lacking)
            for stream in taken:
                borrowers[stream] = borrowers.pop(stream) + 1
                stream.loans += 1
            return taken

    def _joined_before(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            loan, joined = self._joins.get(event.source, (0, []))
            if loan <= event._loan:
                yield from joined

    def give_back(self, streams: Iterable[BackendStream]) -> None:
        with self._lock:
            for stream in streams:
                if stream in self._borrowers:
                    self._borrowers[stream] -= 1
                else:
                    for pool in list(self._more_urgent.values()):
                        pool.give_back([stream] if stream in pool._borrowers else [])


_pools: dict[Device, StreamPool] = {}
after_fork(_pools.clear)


def pool_of(device: Device) -> StreamPool:
    return _pools.get(device) or _pools.setdefault(device, StreamPool(device))
