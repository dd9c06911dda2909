"""Where a launch is posted for threads to take its parts."""

from __future__ import annotations

import ctypes
import os
import struct
from array import array
from typing import Any

from anabranch.engine.kernels.numba.builder.abi import LAUNCH, PART_SIZE, POSTED, SKIPPING
from anabranch.engine.kernels.numba.call_lists import EVERY, Launch
from anabranch.engine.threads.parallel import raise_if_cancelled

_SLICE_SECONDS = 0.02  # So often, a thread comes back from a long launch to look for a cancel.
_POLL_NANOSECONDS = 2_000_000 if os.name == "posix" else 0
_LAUNCH = struct.Struct("7q")
_TABLE = struct.Struct("7q")


def _address(numbers: array[int]) -> int:
    return numbers.buffer_info()[0]


class PartQueue:
    """It holds one launch at a time. Each thread has a slot, which picks its scratch memory.

    A launch is its number of slots, the number of its first part, the addresses of its code, parts,
    given numbers and scratch memory, and the scratch bytes of a slot. The executor's table has the
    queue, the slot, the count of parts to post, the count to see ended, the most parts to take,
    how long to poll, and the address of a flag that ends the polling. It returns how many parts
    it took.
    """

    def __init__(self) -> None:
        self._cells = array("q", bytes(8 * LAUNCH + _LAUNCH.size))
        self._address = _address(self._cells)
        self._end = self._slice = 0
        self._stores = False
        self._execute: Any = None

    def post(self, launch: Launch, given: array[int], scratch: int) -> None:
        """Once the last launch has ended. The caller keeps all that it refers to until this has."""
        start, count = self._cells[POSTED], len(launch.parts) // PART_SIZE
        places = _address(launch.call_list.code), _address(launch.parts), _address(given), scratch
        _LAUNCH.pack_into(
            self._cells, 8 * LAUNCH, launch.threads, start, *places, launch.scratch_bytes
        )
        self._cells[SKIPPING] = 0
        self._end, self._execute = start + count, launch.call_list.executor.function
        self._stores = launch.stores
        parts = int(count * _SLICE_SECONDS / max(launch.seconds, 1e-9)) + 1
        self._slice = EVERY if launch.stores else parts

    def open(self) -> None:
        """Let others take parts already. `work` must follow."""
        self._execute(_TABLE.pack(self._address, 0, self._end, 0, 0, 0, 0))

    def work(self, slot: int, waits: bool = False) -> None:
        """Take parts until none is left, and with `waits` until all have ended.

        After a cancel, the parts that have not begun are skipped, unless they are a store's.
        """
        table = _TABLE.pack(self._address, slot, self._end, self._end * waits, self._slice, 0, 0)
        try:
            while self._execute(table) == self._slice:
                raise_if_cancelled()
        except BaseException:
            self.wind_up(slot)
            raise

    def wind_up(self, slot: int) -> None:
        """See the launch to its end. It may be repeated."""
        self._cells[SKIPPING] = not self._stores
        self._execute(_TABLE.pack(self._address, slot, self._end, self._end, EVERY, 0, 0))

    def poll(self, slot: int, flag: ctypes.c_int64) -> int:
        """Take parts of one launch after another, until they stop coming or `flag` is set."""
        address = ctypes.addressof(flag)
        table = _TABLE.pack(self._address, slot, 0, 0, EVERY, _POLL_NANOSECONDS, address)
        return self._execute(table)  # type: ignore[no-any-return]
