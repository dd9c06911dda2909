"""Sharing the cores between workers and BLAS threads.

The BLAS limit is process-wide, and overlapping threadpoolctl contexts would leave it wrong, so
one counted controller serves all engines.
"""

from __future__ import annotations

import os
import threading
from typing import Any

from threadpoolctl import ThreadpoolController

from anabranch.devices.threads import after_fork, guarded


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class BlasBudget:
    def __init__(self) -> None:
        self._cores = usable_cores()
        self._lock = guarded(threading.RLock())
        self._busy: dict[int, int] = {}  # Busy workers, by the size of their engine.
        self._libraries: list[Any] | None = None
        self._originals: list[tuple[Any, int]] = []
        self._share = self._cores

    def rescan(self) -> None:
        """Look again, when next needed, for BLAS libraries that have been loaded since."""
        self._libraries = None

    def _loaded(self) -> list[Any]:
        if (libraries := self._libraries) is None:
            libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            self._libraries = libraries
        return libraries

    def kernels(self) -> set[str | None]:
        """OpenBLAS's names for the processor that it has chosen code for. Others give None."""
        with self._lock:
            return {getattr(library, "architecture", None) for library in self._loaded()}

    def adjust(self, engine_threads: int, busy_workers: int) -> None:
        with self._lock:
            busy = self._busy
            if count := busy.get(engine_threads, 0) + busy_workers:
                busy[engine_threads] = count
            else:
                busy.pop(engine_threads, None)
            share = self._cores
            if busy:
                share = min(max(busy), share) // max(sum(busy.values()), 1) or 1
            if share != self._share:
                self._apply(share)

    def _apply(self, share: int) -> None:
        if self._share == self._cores:
            self._originals = [(library, library.num_threads) for library in self._loaded()]
        self._share = share
        for library, original in self._originals:
            library.set_num_threads(original if share == self._cores else min(share, original))

    def forget_workers(self) -> None:
        self._lock = guarded(threading.RLock())
        self._busy.clear()
        if self._share != self._cores:
            self._apply(self._cores)


budget = BlasBudget()
after_fork(budget.forget_workers)
