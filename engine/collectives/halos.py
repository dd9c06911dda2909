"""`exchange_halos`: each part, extended by the rows that lie next to it in the whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU, device_of
from anabranch.devices.backend import Array
from anabranch.devices.fence import Fence
from anabranch.engine.collectives.collective import Collective, along, fill, integer, joined, listed
from anabranch.engine.collectives.steps import Body, Piece, Step
from anabranch.futures import Future


class _Part(NamedTuple):
    """Copies. Neighbours read only the edges, so they never hold up a write to the result."""

    whole: Array
    head: Array
    tail: Array
    padded: Array | None = None  # `whole` lies in it, with room for full halos.


def exchange_halos(
    parts: Iterable[Any], width: int, axis: int = 0, periodic: bool = False
) -> list[Future[Any]]:
    """Return a future of each part with `width` more rows on each side, on that part's device.

    The rows are those next to it in `np.concatenate(parts, axis)`, from as many neighbours as that
    takes. They stop at the ends of the whole, or wrap round if `periodic`. A result waits only for
    the parts that it has rows of. Parts are taken as by `all_gather`.
    """
    parts = listed(parts, "parts", "exchange_halos")
    width, axis = integer(width, "width"), integer(axis, "axis")
    if width < 0:
        raise ValueError(f"width must not be negative, got {width}")
    collective = Collective("exchange_halos")

    def full_halos(index: int) -> list[int]:
        return [width if periodic or index != end else 0 for end in (0, len(parts) - 1)]

    def copy(index: int, array: Array, is_in_call: bool) -> _Part:
        cut_axis = collective.axis_of(array, axis)
        length = array.shape[cut_axis]
        head = array[along(cut_axis, 0, width)].copy(order="C")
        if length <= width:
            return _Part(head, head, head)
        tail = array[along(cut_axis, length - width, length)].copy(order="C")
        (before, after), shape = full_halos(index), list(array.shape)
        shape[cut_axis] += before + after
        padded = (device_of(array) or CPU).xp.empty(shape, array.dtype.newbyteorder("="))
        whole = padded[along(cut_axis, before, before + length)]
        whole[...] = array
        return _Part(whole, head, tail, padded)

    def neighbours(index: int, direction: int) -> Iterator[int]:
        if periodic:
            return map(len(parts).__rmod__, itertools.count(index + direction, direction))
        return iter(range(index + direction, len(parts) if direction > 0 else -1, direction))

    def extend(index: int, step: Step) -> Body[Array]:
        needed = {index: taken[index]}
        sides = [_Side(neighbours(index, direction), width) for direction in (-1, 1)]
        # How far a halo reaches is known only from the lengths of the nearer parts.
        while True:
            reached = [(side, n) for side in sides if (n := side.next(len(parts))) is not None]
            needed |= {n: taken[n] for _, n in reached}
            yield list(needed.values())
            for side, n in reached:
                side.add(n, taken[n].value().head.shape[axis])
            if not (sides[0].lacking or sides[1].lacking):
                break
        collective.require_alike({n: part.value().whole for n, part in needed.items()}, axis)
        own = Piece(taken[index].value().whole, taken[index].fence)
        cut_axis = collective.axis_of(own.array, axis)

        def edge(n: int, rows: int, is_tail: bool) -> Piece:
            array = taken[n].value().tail if is_tail else taken[n].value().head
            start = array.shape[cut_axis] - rows if is_tail else 0
            return Piece(array[along(cut_axis, start, start + rows)], taken[n].fence)

        before = [edge(n, rows, is_tail=True) for n, rows in reversed(sides[0].found)]
        after = [edge(n, rows, is_tail=False) for n, rows in sides[1].found]
        padded = taken[index].value().padded
        halos = [sum(rows for _, rows in side.found) for side in sides]

        def join(arrays: list[Array]) -> Array:
            dtype = np.result_type(*{array.dtype for array in arrays})
            if padded is None or padded.dtype != dtype or halos != full_halos(index):
                return joined(own.device, cut_axis, arrays)
            fill(padded, cut_axis, arrays[: len(before)])
            fill(padded, cut_axis, arrays[len(before) + 1 :], padded.shape[cut_axis] - halos[1])
            return padded

        return (yield from step.combine([*before, own, *after], own.device, join))

    reads: list[list[Fence]] = [[] for _ in parts]
    taken = [
        collective.take(part, f"part {n}", partial(copy, n), reads[n])
        for n, part in enumerate(parts)
    ]
    return collective.results(extend, reads)


class _Side:
    """The search for one halo's rows, from the nearest part outwards."""

    def __init__(self, neighbours: Iterator[int], width: int) -> None:
        self._neighbours = neighbours
        self._passed = 0
        self.lacking = width
        self.found: list[tuple[int, int]] = []  # Each part's position, and how many of its rows.

    def next(self, count: int) -> int | None:
        is_all_empty = self._passed == count and not self.found  # It would go round for ever.
        position = next(self._neighbours, None) if self.lacking and not is_all_empty else None
        self._passed += 1
        if position is None:
            self.lacking = 0
        return position

    def add(self, position: int, length: int) -> None:
        if rows := min(length, self.lacking):
            self.found.append((position, rows))
            self.lacking -= rows
