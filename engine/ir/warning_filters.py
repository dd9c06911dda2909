"""Filters of warnings that hold for one call only.

`warnings.catch_warnings` acts on all threads, and is not safe in several at once. So these filters
stay in Python's list, each with a category that matches only within such a call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

# The action, the pattern of the message and the name of the category. The first that fits counts.
Filters = tuple[tuple[str, str, str], ...]
IGNORE_ALL: Filters = (("ignore", "", "Warning"),)

_in_force: ContextVar[Filters] = ContextVar("filters", default=())


class Conditional(type):
    filters: Filters

    def __subclasscheck__(cls, category: type) -> bool:
        is_in_force = cls.filters == _in_force.get()
        return is_in_force and any(base.__name__ == cls.__name__ for base in category.__mro__)


@functools.cache
def _categories(filters: Filters) -> list[Any]:
    return [Conditional(name, (Warning,), {"filters": filters}) for _, _, name in filters]


@contextlib.contextmanager
def filtered(filters: Filters) -> Iterator[None]:
    categories, present = _categories(filters), (entry[2] for entry in warnings.filters)
    leading = itertools.takewhile(lambda kind: type(kind) is Conditional, present)
    if not set(categories) <= set(leading):
        entry: Any
        for entry, category in reversed(list(zip(filters, categories, strict=True))):
            warnings.filterwarnings(entry[0], entry[1], category)
    token = _in_force.set(filters)
    try:
        yield
    finally:
        _in_force.reset(token)
