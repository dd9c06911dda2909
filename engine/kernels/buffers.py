"""Large arrays on memory that is used again, which spares the system its page faults."""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from anabranch.devices.threads import after_fork, spawn
from anabranch.engine.kernels.formulas import is_narrow
from anabranch.engine.kernels.numba.builder.abi import CACHE_LINE

_POOLED_BYTES = 1 << 17  # The C library gives smaller blocks out again without help.
_MAX_KEPT_BYTES = 1 << 28
_MAX_KEPT_BLOCKS = 128
_QUIET_SECONDS = 2.0
_BYTE = np.dtype(np.uint8)
# glibc keeps freed blocks of up to 32 MiB in its heaps unless it is asked for them.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

_WORD = ctypes.sizeof(ctypes.c_size_t)
_AFTER_HEADERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))


def address_of(array: Any) -> int:
    """What NumPy's C macro `PyArray_DATA` reads. `array.ctypes.data` takes ten times as long."""
    return _AFTER_HEADERS[id(array) // _WORD]  # type: ignore[no-any-return]


def addresses_of(arrays: Iterable[Any]) -> list[int]:
    return [_AFTER_HEADERS[id(array) // _WORD] for array in arrays]


class Buffers:
    """A block is free only once its array and every view of that have been collected, so a caller
    may keep a result for as long as it likes.

    Whoever pops a loan owns its block. There is no lock, which a signal handler that waits for
    the workers could be holding, or a forked child could inherit.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        # By their numbers, which they repeat. The latest is last.
        self._loans: dict[int, tuple[int, memoryview, Callable[[], Any]]] = {}
        self._is_swept = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if not _is_pooled(size) or not (dtype.kind in "biufc" or is_narrow(dtype)):
            return np.empty(shape, dtype)
        block = (kept := self._take(size)) or self._allocate(size)
        # A view's base is the first array up the chain that is not itself a view of an array.
        array = np.frombuffer(block, dtype, count)
        number = next(self._numbers)
        self._loans[number] = number, block, weakref.ref(array)
        if not kept:
            self._keep_to_bounds()
        if not self._is_swept:
            self._start_sweeping()
        return array.reshape(shape)

    def scratch(self, size: int) -> tuple[Any, int]:
        """The address of so many bytes on a cache line, after what has to be held to keep them."""
        if not size:
            return None, 0
        memory = (
            self.empty((size,), _BYTE) if _is_pooled(size) else np.empty(size + CACHE_LINE, _BYTE)
        )
        return memory, (address_of(memory) + CACHE_LINE - 1) & -CACHE_LINE

    def _take(self, size: int) -> memoryview | None:
        loans, most = self._loans, size + size // 2
        # The latest is likeliest to be in cache.
        for number, block, borrower in reversed(list(loans.values())):
            is_free = size <= len(block) <= most and borrower() is None
            if is_free and (loan := loans.pop(number, None)):
                return loan[1]
        return None

    def _allocate(self, size: int) -> Any:
        try:
            return aligned_empty((size,), _BYTE).data
        except MemoryError:
            self._loans.clear()
            return aligned_empty((size,), _BYTE).data

    def _keep_to_bounds(self) -> None:
        room = _MAX_KEPT_BYTES
        for position, (number, block, _) in enumerate(reversed(list(self._loans.values()))):
            if (room := room - len(block)) < 0 or position >= _MAX_KEPT_BLOCKS:
                self._loans.pop(number, None)

    def _start_sweeping(self) -> None:
        try:
            self._is_swept = True
            spawn(self._sweep)
        except BaseException as error:
            self.forget()  # Nobody would give it back.
            if not isinstance(error, RuntimeError | MemoryError):
                raise

    def _sweep(self) -> None:
        """Let go of each block that has not been lent for a while, until none is left."""
        while True:
            first_recent = next(self._numbers)
            time.sleep(_QUIET_SECONDS)
            old = [number for number in list(self._loans) if number < first_recent]
            for number in old:
                self._loans.pop(number, None)
            if old:
                trim_heap()
            if not self._loans:
                self._is_swept = False
                if not self._loans:  # A later loan starts a sweep of its own.
                    return
                self._is_swept = True

    def forget(self) -> None:
        """Arrays that are in use keep their blocks."""
        self._loans.clear()
        self._is_swept = False


def trim_heap() -> None:
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))


def _is_pooled(size: int) -> bool:
    return _POOLED_BYTES <= size <= _MAX_KEPT_BYTES


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An array that begins on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % CACHE_LINE)


pool = Buffers()  # One for the process, so that its bounds hold for all programs together.
after_fork(pool.forget)
