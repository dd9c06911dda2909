"""How urgent work is, and how what it waits for comes to be as urgent."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from anabranch.futures.dependencies import awaited_by

if TYPE_CHECKING:
    from anabranch.futures.future import Future

current_priority: ContextVar[int] = ContextVar("current_priority", default=0)
# Empty until some code asks for a priority. Till then no queue sorts and no wait searches.
priorities_in_use: list[None] = []


@contextlib.contextmanager
def priority(level: int, /) -> Iterator[None]:
    """Let work submitted inside, and all that it starts, go ahead of queued work of a lower level.

    The default is 0, and it follows `contextvars`. What such work waits for inherits its level.
    Nothing that is running is stopped, and work that must keep its order keeps it.
    """
    try:
        level = operator.index(level)
    except TypeError:
        raise TypeError(f"a priority is an integer, got {level!r}") from None
    if level and not priorities_in_use:
        priorities_in_use.append(None)
    token = current_priority.set(level)
    try:
        yield
    finally:
        current_priority.reset(token)


def promote(future: Future[Any], level: int) -> None:
    """Raise what `future` waits for to `level`. Work that is as urgent has seen to its own waits."""
    unvisited, seen = [future], {future}
    while unvisited:
        link = unvisited.pop()
        # Before its links are read. It adds a link, and then reads its level.
        if not link.settle_state and link.on_promote(level):
            for source in awaited_by(link):
                if source not in seen:
                    seen.add(source)
                    unvisited.append(source)
