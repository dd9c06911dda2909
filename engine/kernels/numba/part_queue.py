"""Where a job is posted for threads to take its parts."""

from __future__ import annotations

import ctypes
import os
import struct
from array import array
from collections.abc import Callable
from typing import Any

from anabranch.engine.kernels.numba.call_lists import EVERY, Job
from anabranch.engine.kernels.numba.handwritten import JOB, PART_SIZE, POSTED, SKIPPING

_SLICE_SECONDS = 0.02  # So often, a thread comes back from a long job to look for a cancel.
_LINGER_NANOSECONDS = 2_000_000 if os.name == "posix" else 0
_JOB = struct.Struct("7q")
_TABLE = struct.Struct("7q")


def _address(numbers: array[int]) -> int:
    return numbers.buffer_info()[0]


class Board:
    """It holds one job at a time. Each thread has a seat, which picks its scratch memory.

    A job is its number of seats, the number of its first part, the addresses of its code, parts,
    given numbers and scratch memory, and the scratch bytes of a seat. The executor's table has the
    board, the seat, the count of parts to post, the count to see ended, the most parts to take,
    how long to linger, and the address of a flag that ends the lingering. It returns how many parts
    it took.
    """

    def __init__(self) -> None:
        self._cells = array("q", bytes(8 * JOB + _JOB.size))
        self._address = _address(self._cells)
        self._end = self._slice = 0
        self._execute: Any = None

    def post(self, job: Job, given: array[int], scratch: int) -> None:
        """Once the last job has ended. The caller keeps all that it refers to until this has."""
        start, count = self._cells[POSTED], len(job.parts) // PART_SIZE
        places = _address(job.script.code), _address(job.parts), _address(given), scratch
        _JOB.pack_into(self._cells, 8 * JOB, job.hands, start, *places, job.scratch_bytes)
        self._cells[SKIPPING] = 0
        self._end, self._execute = start + count, job.script.executor.function
        self._slice = int(count * _SLICE_SECONDS / max(job.seconds, 1e-9)) + 1

    def open(self) -> None:
        """Let others take parts already. `work` must follow."""
        self._execute(_TABLE.pack(self._address, 0, self._end, 0, 0, 0, 0))

    def work(self, seat: int, check: Callable[[], object], waits: bool) -> None:
        """Take parts until none is left, and with `waits` until all have ended.

        If `check` raises, the parts that have not begun are skipped.
        """
        table = _TABLE.pack(self._address, seat, self._end, self._end * waits, self._slice, 0, 0)
        try:
            while self._execute(table) == self._slice:
                check()
        except BaseException:
            self._cells[SKIPPING] = 1
            self._execute(_TABLE.pack(self._address, seat, self._end, self._end, EVERY, 0, 0))
            raise

    def linger(self, seat: int, summons: ctypes.c_int64) -> int:
        """Take parts of one job after another, until they stop coming or `summons` is set."""
        flag = ctypes.addressof(summons)
        table = _TABLE.pack(self._address, seat, 0, 0, EVERY, _LINGER_NANOSECONDS, flag)
        return self._execute(table)  # type: ignore[no-any-return]
