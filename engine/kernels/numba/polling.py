"""Compiled code as the body of a parallel loop, and helpers that stay in it for the next node.

Waking a worker takes about as long as a small node. So one that has helped with a launch polls for
the next for a moment, without the GIL. It leaves at once when other work is posted.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Sequence
from functools import partial

from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.numba.call_lists import Launch
from anabranch.engine.kernels.numba.part_queue import PartQueue
from anabranch.engine.threads import parallel
from anabranch.engine.threads.timing import current
from anabranch.engine.threads.workers import Workers


def run_launch(launch: Launch, given: Sequence[int]) -> None:
    """Its call list is ready. This returns when all its parts have ended."""
    _memory, scratch = pool.scratch(launch.threads * launch.scratch_bytes)
    numbers = array("q", given)
    # A profile has to see each helper come and go.
    if launch.threads > 1 and current.track is None:
        workers = parallel.current_workers()
        pollers = parallel.polling.get(workers) or parallel.polling.setdefault(workers, Pollers())
        if pollers.leading.acquire(blocking=False):
            try:
                pollers.lead(workers, launch, numbers, scratch)
            finally:
                pollers.leading.release()
            return
    queue = PartQueue()
    queue.post(launch, numbers, scratch)
    # Ctrl-C would end the wait of `parallel_for` while a helper is still at work.
    if launch.threads == 1 or threading.current_thread() is threading.main_thread():
        queue.work(0)
    else:
        parallel.parallel_for(queue.work, range(launch.threads), launch.threads)


class Pollers:
    """The workers of one engine that poll its part queue. One node at a time can use them."""

    def __init__(self) -> None:
        self.leading = threading.Lock()  # Held by the worker whose launch is in the queue.
        self._slots: set[int] = set()  # Of the helpers that are here or on their way.
        self._queue = PartQueue()

    def idle(self) -> int:
        return 0 if self.leading.locked() else len(self._slots)

    def lead(self, workers: Workers, launch: Launch, given: array[int], scratch: int) -> None:
        """The caller holds `leading`."""
        self._queue.post(launch, given, scratch)
        _reset_wake_flag(workers)
        try:
            if absent := [slot for slot in range(1, launch.threads) if slot not in self._slots]:
                self._queue.open()  # Inviting sets the flag, and a helper with no part would leave.
                for slot in absent:
                    self._slots.add(slot)
                    if not parallel.invite(partial(self._help, workers, slot)):
                        self._slots.discard(slot)
                _reset_wake_flag(workers)
            self._queue.work(0, waits=True)
        except BaseException:
            self._queue.wind_up(0)
            raise
        parallel.note_help()

    def _help(self, workers: Workers, slot: int) -> None:
        try:
            with workers.outside_blas():
                self._queue.poll(slot, workers.wake_flag)
                # A leader who came while this one was leaving has counted on it.
                while self.leading.locked() and self._queue.poll(slot, workers.wake_flag):
                    pass
        finally:
            self._slots.discard(slot)


def _reset_wake_flag(workers: Workers) -> None:
    # Cleared first, or the flag of a job that is being posted just now could be lost.
    workers.wake_flag.value = 0
    if workers.idle() < 0:
        workers.wake_flag.value = 1
