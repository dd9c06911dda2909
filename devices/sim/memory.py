"""Simulated allocations, the log of accesses to each, and the per-stream pools."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices.device import Device
from anabranch.devices.errors import RaceError
from anabranch.devices.faults import raise_if_failed
from anabranch.devices.lifetime import release_held_memory
from anabranch.devices.sim.clocks import (
    Clock,
    SimStream,
    StreamId,
    describe,
    has_passed,
    is_dropped_and_idle,
    machine,
)

_GRANULE = 512  # CuPy rounds sizes up to this.
_OVERLAP_EFFORT = 100_000


class Access(NamedTuple):
    stream: StreamId
    tick: int
    writes: bool
    region: Any  # The NumPy view that was touched, or None for the whole allocation.
    what: str

    def __str__(self) -> str:
        return f"the {'write' if self.writes else 'read'} by {self.what} on {describe(self.stream)}"


def _overlap(one: Any, other: Any) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Block:
    """One allocation. Freed, it goes to the next allocation of its size on its own stream."""

    def __init__(self, stream: SimStream, size: int, earlier_use: list[Access]) -> None:
        self.device = stream.device
        self.size = size
        self.finished: Clock = {}  # Events that the owner saw fire before letting go.
        self.backend_stream = stream
        self._earlier_use = earlier_use
        # Per stream and kind of access, the last access to each region, oldest first.
        self._log: dict[tuple[StreamId, bool], dict[object, Access]] = {}

    def access(
        self, backend_stream: SimStream, tick: int, region: Any, writes: bool, what: str
    ) -> None:
        """Log an access, or raise `RaceError` if nothing orders it after a conflicting one."""
        if not region.size:
            return
        access = Access(backend_stream.id, tick, writes, region, what)
        if writes:
            for earlier in self._earlier_use:
                if not has_passed(backend_stream.clock, earlier.stream, earlier.tick):
                    self._earlier_use = []  # Reported once, and not to the next owner too.
                    raise RaceError(
                        f"reuse of freed memory: {access} goes to memory that was freed before "
                        f"{earlier} had finished. Call record_stream(array, stream) before "
                        "dropping an array that another stream uses."
                    )
        for (stream, wrote), regions in self._log.items():
            if wrote or writes:
                for earlier in reversed(regions.values()):
                    if has_passed(backend_stream.clock, stream, earlier.tick):
                        break
                    if _overlap(earlier.region, region):
                        self._log = {}
                        raise RaceError(_explain(earlier, access))
        if len(self._log) > 2 * len(machine.last_access):  # Many of its streams have retired.
            self._log = {key: r for key, r in self._log.items() if key[0] in machine.last_access}
        regions = self._log.setdefault((backend_stream.id, writes), {})
        key = (region.__array_interface__["data"][0], region.shape, region.strides)
        regions.pop(key, None)
        regions[key] = access

    def __del__(self) -> None:
        # This can run inside any of the simulator's own steps, so it only leaves a note.
        finished = (self.finished, machine.waited_for, machine.let_go)
        _freed.append((self.backend_stream, self.size, self._log, self._earlier_use, finished))


def _explain(earlier: Access, later: Access) -> str:
    kind = "-after-".join("write" if access.writes else "read" for access in (later, earlier))
    return (
        f"{kind}: nothing orders {later} after {earlier}. Record an event after the first and "
        "make the second stream wait for it."
    )


_freed: deque[tuple[Any, ...]] = deque()
# For each stream and size, the unfinished accesses of each freed block.
_pools: weakref.WeakKeyDictionary[SimStream, dict[int, list[list[Access]]]]
_pools = weakref.WeakKeyDictionary()
_in_use: Counter[Device] = Counter()
capacity: dict[Device, int] = {}  # Devices listed here can run out of memory.


def _collect_freed() -> None:
    while _freed:
        stream, size, log, earlier_use, finished = _freed.popleft()
        _in_use[stream.device] -= size
        last = [*earlier_use, *(next(reversed(regions.values())) for regions in log.values())]
        unfinished = {
            access.stream: access._replace(region=None)
            for access in sorted(last, key=lambda access: access.tick)
            if not any(has_passed(clock, access.stream, access.tick) for clock in finished)
        }
        if unfinished:
            _pools.setdefault(stream, {}).setdefault(size, []).append(list(unfinished.values()))


def bytes_in_use(device: Device) -> int:
    with machine.lock:
        _collect_freed()
        return _in_use[device]


def allocate(stream: SimStream, nbytes: int) -> Block:
    size = -(-nbytes // _GRANULE) * _GRANULE
    limit = capacity.get(stream.device)
    if limit is not None and bytes_in_use(stream.device) + size > limit:
        release_held_memory()
        if (used := bytes_in_use(stream.device)) + size > limit:
            raise MemoryError(
                f"{stream.device} is out of memory: {size} bytes wanted, {used} in use"
            )
    with machine.lock:
        raise_if_failed(stream.device)
        _collect_freed()
        _in_use[stream.device] += size
        free = _pools.get(stream, {})
        earlier_use = free[size].pop() if size in free else []
        if size in free and not free[size]:
            del free[size]
        # Otherwise one careless test would fail the next one to allocate on the default stream.
        return Block(
            stream, size, [a for a in earlier_use if not is_dropped_and_idle(a.stream, a.tick)]
        )
