"""What the tuned kernels of one program share: workers, buffers and the choice to compile."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

from anabranch.devices.threads import guarded
from anabranch.engine.tuning.native.host import address_of
from anabranch.engine.tuning.native.recipes import CACHE_LINE
from anabranch.engine.tuning.native.scripts import Job

T = TypeVar("T")

_POOLED_BYTES = 1 << 17  # The C library gives smaller blocks out again without help.
_MAX_KEPT_BYTES = 1 << 28
_MAX_KEPT_BLOCKS = 64
_MAX_COPIED_BYTES = 1 << 30
_BYTE = np.dtype(np.uint8)


class Team(Protocol):
    """The workers that can help the calling one with a node."""

    def hands(self) -> int:
        """How many threads would share work now, the caller included."""

    def share(self, task: Callable[[T], object], parts: Sequence[T], hands: int) -> None:
        """Call `task` on each part, on up to `hands` threads, and return when all have ended."""

    def perform(self, job: Job, given: Sequence[int], buffers: Buffers) -> None:
        """Run a job whose script is ready, and return when all its parts have ended."""

    def blas_kernels(self) -> set[str | None]:
        """The processors that the loaded BLAS libraries have chosen their code for."""

    def is_warm(self) -> bool:
        """Whether work has been shared so lately that BLAS had better not wake its own threads."""

    def alone(self) -> AbstractContextManager[None]:
        """For calls of BLAS that are not shared. They get its threads unless the team is warm."""


class Buffers:
    """Large arrays on memory that is used again, which spares the system its page faults.

    A block is free only once its array and every view of that have been collected, so a caller
    may keep a result for as long as it likes.
    """

    def __init__(self) -> None:
        self._lock = guarded(threading.RLock())
        self._loans: list[tuple[memoryview, Callable[[], Any]]] = []  # The latest is last.
        self._kept_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if not _is_pooled(size) or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        with self._lock:
            block = self._take(size)
            # A view's base is the first array up the chain that is not itself a view of an array.
            array = np.frombuffer(block, dtype, count)
            self._loans.append((block, weakref.ref(array)))
            while self._kept_bytes > _MAX_KEPT_BYTES or len(self._loans) > _MAX_KEPT_BLOCKS:
                self._kept_bytes -= len(self._loans.pop(0)[0])
        return array.reshape(shape)

    def aligned(self, size: int) -> Any:
        """Bytes that begin on a cache line, however few."""
        return self.empty((size,), _BYTE) if _is_pooled(size) else aligned_empty((size,), _BYTE)

    def _take(self, size: int) -> memoryview:
        loans = self._loans
        for position in range(len(loans) - 1, -1, -1):  # The latest is likeliest to be in cache.
            block, borrower = loans[position]
            if size <= len(block) <= size + size // 2 and borrower() is None:
                del loans[position]
                return block
        self._kept_bytes += size
        return aligned_empty((size,), _BYTE).data  # type: ignore[no-any-return]


def _is_pooled(size: int) -> bool:
    return _POOLED_BYTES <= size <= _MAX_KEPT_BYTES


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An array that begins on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % CACHE_LINE)


class Resources:
    def __init__(self, team: Team, jit: bool) -> None:
        self.team = team
        self.jit = jit
        self.buffers = Buffers()
        self._copies: list[int] = []

    def may_copy(self, size: int) -> bool:
        """Weights that are laid out anew are private memory, where the originals were mapped."""
        if sum(self._copies) + size > _MAX_COPIED_BYTES:
            return False
        self._copies.append(size)
        return True
