"""One BLAS library's number of threads: what the user wants, and what it is lowered to."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

NO_SHARE = 0


class Limit:
    """One that holds for the whole process."""

    def __init__(self, read: Callable[[], int], write: Callable[[int], object]) -> None:
        self._read, self._write = read, write
        self.share = NO_SHARE
        self.wanted = 0  # What it would be without any engine.
        self.is_pinned = False  # The user set it while workers were busy, so it is not lowered.
        # The latest value is last. During a write there are two, as a forked child may find either.
        self._known: tuple[int, ...] = (0,)

    def is_lowered(self) -> bool:
        return self._known != (self.wanted,)

    def look(self) -> None:
        """Notice a value that somebody else has set."""
        if (found := self._read()) not in self._known:
            self.is_pinned = self.is_lowered()
            self.wanted, self._known = found, (found,)

    def adopt(self, is_pinned: bool) -> None:
        """The user has just set it, perhaps to the very value that it had been lowered to."""
        self.wanted = self._read()
        self.is_pinned, self._known = is_pinned, (self.wanted,)

    def apply(self, share: int) -> None:
        self.share = share
        is_free = self.is_pinned or not NO_SHARE < share < self.wanted
        self.set(self.wanted if is_free else self._lowered(share))

    def _lowered(self, share: int) -> int:
        return share

    def set(self, count: int) -> None:
        if self._known != (count,):
            self._known += (count,)
            self._write(count)
            self._known = (count,)


class ThreadLimit(Limit, threading.local):
    """One that each thread has for itself."""


class _OverridingLimit(Limit):
    """That of a recent OpenBLAS on OpenMP, which once set holds for all threads.

    A product then hangs if its thread's OpenMP limit is lower. So it is lowered only to one, and
    the library is afterwards told to follow OpenMP again, if it did.
    """

    def __init__(self, library: Any, overrides: ctypes.c_int) -> None:
        super().__init__(library.get_num_threads, self._set_num_threads)
        self._library, self._overrides = library, overrides
        self._overrode: int | None = None

    def _lowered(self, share: int) -> int:
        return 1

    def _set_num_threads(self, count: int) -> None:
        if self._overrode is None and count != self.wanted:
            self._overrode = self._overrides.value
        self._library.set_num_threads(count)
        if self._overrode is not None and count == self.wanted > 1:
            self._overrides.value, self._overrode = self._overrode, None


@cache
def _openmp_limit(read: int, write: int) -> Limit:
    """By the addresses of the functions, since several libraries may use one OpenMP runtime."""
    reader, writer = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(None, ctypes.c_int)
    return ThreadLimit(reader(read), writer(write))


def limit_of(library: Any) -> Limit | None:
    """For one of threadpoolctl's controllers. None if it has no limit of its own."""
    kind, symbols = library.internal_api, library.dynlib
    if kind == "flexiblas" and "openmp" in (library.current_backend or "").lower():
        return None  # Its back end is found as a library too.
    if kind == "openblas" and library.threading_layer == "openmp":
        if hasattr(symbols, flag := "blas_is_num_threads_set_explicitly"):
            return _OverridingLimit(library, ctypes.c_int.in_dll(symbols, flag))
        # A library's symbols include those of its OpenMP runtime, though not on Windows.
        if hasattr(symbols, "omp_set_num_threads"):
            functions = symbols.omp_get_max_threads, symbols.omp_set_num_threads
            return _openmp_limit(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions))
        return None
    if library.get_num_threads() is None:
        return None
    is_per_thread = kind == "blis" and not (library.version or "0.").startswith("0.")
    return (ThreadLimit if is_per_thread else Limit)(
        library.get_num_threads, library.set_num_threads
    )
