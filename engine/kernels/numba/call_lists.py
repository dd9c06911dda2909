"""Calls of compiled kernels, written down so that threads can make them without the GIL.

Each entry of a call's table is a linear function of variables, so one *call list* serves every size
and address. A *part* is a range of its calls, with values for the variables that say which piece of
the work is meant. A *launch* is the parts that make up one node.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from anabranch.engine.kernels.numba.builder.abi import CACHE_LINE, MAX_TABLE, PART_VARIABLES
from anabranch.engine.kernels.numba.handwritten import Executor
from anabranch.engine.kernels.numba.kernel_cache import KernelHandle, kernel_cache

EVERY = 1 << 40  # As a number of columns: all that there are.
LEAST_PART_SECONDS = 2e-5  # Less would not pay for moving the data to another core.
MOST_PART_SECONDS = 5e-3  # A cancel is seen only between parts.


class Linear:
    """A sum of multiples of variables, which are numbered. Variable 0 is always one."""

    __slots__ = ("multiples",)

    def __init__(self, multiples: dict[int, int]) -> None:
        self.multiples = multiples

    def __add__(self, other: Linear | int) -> Linear:
        result = self.multiples.copy()
        for variable, multiple in _multiples(other).items():
            result[variable] = result.get(variable, 0) + multiple
        return Linear(result)

    def __mul__(self, factor: int) -> Linear:
        return Linear({variable: n * factor for variable, n in self.multiples.items()})


def _multiples(entry: Linear | int) -> dict[int, int]:
    return entry.multiples if isinstance(entry, Linear) else {0: entry}


# The address of the thread's own scratch memory, and a part's rows and columns.
SCRATCH, FIRST_ROW, ROWS, FIRST_COLUMN, COLUMNS = (Linear({n: 1}) for n in range(1, PART_VARIABLES))


def whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE


def given(position: int) -> Linear:
    """One of the numbers that come with a launch."""
    return Linear({PART_VARIABLES + position: 1})


class Rows(NamedTuple):
    """A matrix. `start` is the address of a part's first row. Steps are bytes."""

    start: Linear
    width: int
    itemsize: int
    row_step: int
    column_step: int


class KernelCall(NamedTuple):
    handle: KernelHandle
    table: Sequence[Linear | int]


class Piece(NamedTuple):
    first_row: int
    rows: int
    first_column: int = 0
    columns: int = EVERY


Phase: TypeAlias = tuple[range, Sequence[Piece]]  # These calls are made for each piece.


class CallList:
    """Its code has, for each call: the kernel's address, the table's length, the number of terms,
    and the terms. A term is a place in the table, a variable and a multiple."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.executor = kernel_cache.handle_for(Executor())
        self.handles = [call.handle for call in calls]
        self.code = array("q")
        self._starts = [0]
        self._is_linked = False
        for _, table in calls:
            assert len(table) <= MAX_TABLE
            terms = [
                (place, variable, multiple)
                for place, entry in enumerate(table)
                for variable, multiple in _multiples(entry).items()
                if multiple
            ]
            self.code.extend([0, len(table), len(terms), *itertools.chain(*terms)])
            self._starts.append(len(self.code))

    def request(self) -> None:
        for handle in (*self.handles, self.executor):
            kernel_cache.request(handle)

    def is_ready(self, elements: int) -> bool:
        """Whether its kernels have come. If not, NumPy's `elements` count towards a request."""
        if not self._is_linked:
            missing = [
                handle for handle in (self.executor, *self.handles) if handle.function is None
            ]
            for handle in missing:
                kernel_cache.note_use(handle, elements)
            if missing:
                return False
            for start, handle in zip(self._starts, self.handles, strict=False):
                self.code[start] = handle.address
            self._is_linked = True
        return True

    def launch(
        self, phases: Iterable[Phase], threads: int, scratch_bytes: int, seconds: float
    ) -> Launch:
        """For up to `threads` threads. A phase begins once those before it have ended.

        A part is its range of the code, the number of parts to wait for, and its piece.
        """
        parts: list[tuple[int, ...]] = []
        widest = 1
        for calls, pieces in phases:
            head = self._starts[calls.start], self._starts[calls.stop], len(parts)
            parts += [(*head, *piece) for piece in pieces]
            widest = max(widest, len(pieces))
        numbers = array("q", itertools.chain(*parts))
        return Launch(self, numbers, min(threads, widest), whole_lines(scratch_bytes), seconds)


class Launch(NamedTuple):
    call_list: CallList
    parts: array[int]
    threads: int
    scratch_bytes: int  # For each thread, in whole cache lines.
    seconds: float  # An estimate, for one thread.
    stores: bool = False  # It writes an array that others see, so once begun it must be finished.


def tapered(
    total: int, threads: int, least: int, most: int, unit: int
) -> Iterator[tuple[int, int]]:
    """Starts and lengths that cover `total`, in multiples of `unit` but for the last.

    They shrink towards the end, so that the threads finish together even if one is slow or late.
    """
    start = 0
    while rest := total - start:
        share = rest if threads == 1 else max(rest // (threads + 1), least, 1)
        length = -(-min(share, most) // unit) * unit
        length = rest if rest - length < least // 2 + 1 else length
        yield start, length
        start += length
