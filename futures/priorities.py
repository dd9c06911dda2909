"""How urgent work is, and how what it waits for comes to be as urgent."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anabranch.devices.pool import current_priority, priorities_in_use
from anabranch.futures.dependencies import awaited_by

if TYPE_CHECKING:
    from anabranch.futures.future import Future

__all__ = ["current_priority", "pass_priority_on", "priorities_in_use", "priority", "promote"]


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
    """Raise what `future` waits for to `level`. A link that has it has passed it on already."""
    unvisited, seen = [future], {future}
    while unvisited:
        link = unvisited.pop()
        # Before its links are read. It adds a link, and then reads its level.
        if not link.settle_state and link.on_promote(level):
            for source in awaited_by(link):
                if source not in seen:
                    seen.add(source)
                    unvisited.append(source)


def pass_priority_on(future: Future[Any], work: object = None) -> None:
    """For running code, a part of `work` if of any, that comes to wait for `future`.

    Code that is no work and has asked for no priority passes none on. Otherwise a batch job would
    raise its own background tasks to 0 just by collecting them.
    """
    levels = current_priority.get(None), getattr(work, "work_priority", None)
    if known := [level for level in levels if level is not None]:
        promote(future, max(known))
