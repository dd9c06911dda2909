"""Workers that stay at hand between compiled nodes.

Waking a worker takes about as long as a small node. So one that has helped with a job polls for
the next for a moment, without the GIL. It leaves at once when other work is posted.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable
from functools import partial

from anabranch.engine.kernels.numba.call_lists import Job
from anabranch.engine.kernels.numba.part_queue import Board
from anabranch.engine.threads.workers import Workers


class Crew:
    def __init__(self) -> None:
        self.leading = threading.Lock()  # Held by the worker whose job is on the board.
        self.seats: set[int] = set()  # Of the helpers that are here or on their way.
        self._board = Board()

    def lead(
        self,
        workers: Workers,
        job: Job,
        given: array[int],
        scratch: int,
        check: Callable[[], object],
    ) -> None:
        """The caller holds `leading`."""
        self._board.post(job, given, scratch)
        _renew_summons(workers)
        try:
            if absent := [seat for seat in range(1, job.hands) if seat not in self.seats]:
                self._board.open()  # Posting summons, and a helper who found no parts would leave.
                for seat in absent:
                    self._invite(workers, seat)
                _renew_summons(workers)
        finally:
            self._board.work(0, check, waits=True)

    def _invite(self, workers: Workers, seat: int) -> None:
        self.seats.add(seat)
        try:
            workers.post(partial(self._help, workers, seat))
        except (RuntimeError, MemoryError):  # No thread could start, so the leader takes more.
            self.seats.discard(seat)

    def _help(self, workers: Workers, seat: int) -> None:
        try:
            with workers.outside_blas():
                self._board.linger(seat, workers.summons)
                # A leader who came while this one was leaving has counted on it.
                while self.leading.locked() and self._board.linger(seat, workers.summons):
                    pass
        finally:
            self.seats.discard(seat)


def _renew_summons(workers: Workers) -> None:
    # Cleared first, or the summons of a job that is being posted just now could be lost.
    workers.summons.value = 0
    if workers.idle() < 0:
        workers.summons.value = 1
