"""Pool streams made current for the length of one callback or task."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anabranch.devices.backend import Array, Lane
from anabranch.devices.device import Device
from anabranch.devices.fence import Fence
from anabranch.devices.lifetime import hold_until
from anabranch.devices.pool import pool_of
from anabranch.devices.stream import enter, leave, wait_for


class Lease:
    """Inside the block, each device has a pool stream current that already waits for `after`.

    Leaving it, also by an error, records on those streams, because the code may have written in
    place whatever it returned. `fence` then stands for its work, and `after`'s arrays and `keep`
    are held until that has finished.
    """

    def __init__(
        self,
        devices: Iterable[Device],
        after: Fence | None,
        current: Device | None,
        keep: Sequence[object] = (),
    ) -> None:
        self._after = after or Fence()
        wanted = dict.fromkeys([*devices, *self._after.devices()])
        self._current = current or self._after.device or next(iter(wanted))
        wanted.pop(self._current, None)
        self._devices = [*wanted, self._current]  # The last one entered is the current one.
        self._lanes: list[Lane] = []
        self._borrowed: list[Array] = list(keep)
        self.fence = self._after

    def __enter__(self) -> Lease:
        after = self._after
        after.accept_hand_offs()
        self._borrowed += after.live_arrays()
        try:
            for device in self._devices:
                (lane,) = pool_of(device).take(after=after.events)
                try:
                    enter(lane)
                except BaseException:
                    pool_of(device).give_back([lane])
                    raise
                self._lanes.append(lane)
                for event in after.events:
                    if event._source.device.kind == device.kind:
                        wait_for(lane, event)
        except BaseException:
            self._leave_streams()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            events = [lane.record() for lane in self._lanes]
            if self._borrowed:
                for event in events:
                    hold_until(event, self._borrowed)
            after = self._after
            self.fence = Fence(events, after.hand_offs, (), self._current, after.checks)
        finally:
            self._borrowed = []
            self._leave_streams()

    def _leave_streams(self) -> None:
        while self._lanes:
            lane = self._lanes.pop()
            leave()
            pool_of(lane.device).give_back([lane])
