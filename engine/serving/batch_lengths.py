"""Which requests are near enough in length to be padded to one another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

# For each input that may be padded, the shape of one of its rows.
Lengths: TypeAlias = tuple[tuple[int, ...], ...]

_MOST_GROWTH = 2
_CHEAP_PADDING = 64  # A run of its own would cost a short request more than this many positions.


def length_class(lengths: Lengths) -> tuple[int, ...]:
    """Within a class, no length is twice another."""
    return tuple([(length - 1).bit_length() for shape in lengths for length in shape])


def is_worth_padding(requests: Iterable[tuple[int, Lengths]]) -> bool:
    """Given each one's rows and lengths: whether padding would at most double each input."""
    rows: Counter[Lengths] = Counter()
    for count, lengths in requests:
        rows[lengths] += count
    for shapes in zip(*rows, strict=True):
        axes = list(zip(*shapes, strict=True))
        if any(max(axis) > _MOST_GROWTH * min(axis) + _CHEAP_PADDING for axis in axes):
            return False
        given = sum(n * math.prod(shape) for n, shape in zip(rows.values(), shapes, strict=True))
        if rows.total() * math.prod(map(max, axes)) > _MOST_GROWTH * given:
            return False
    return True
