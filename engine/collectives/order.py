"""A collective reads each part in its place in the order of submission, as a run would."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from anabranch.devices.fence import Fence, merge_fences
from anabranch.engine.collectives.steps import Body
from anabranch.engine.ordering.access import Access
from anabranch.engine.ordering.deadlocks import Watched
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Wait
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import Future
from anabranch.futures.lowlevel import awaited_until_end


def pass_ended_writers(access: Access) -> Fence | None:
    """Start `access`, unless a writer is still to end. Returns the work of those that it passed.

    A writer's future is done a moment before its place is free. Whoever has seen it done counts
    on the part being copied within the call.
    """
    passed: list[Fence] = []
    while not (access.is_active() or access.start()):
        writer = _holder_of(access.blocker)
        if not writer or not writer.settle_state or writer.cancelled() or awaited_until_end(writer):
            break
        passed += [work.order_only()] if (work := writer.all_work()) else []
        exclusively(partial(access.go_ahead, access.blocked_by))
    return merge_fences(passed)


def _holder_of(blocker: Any) -> Future[Any] | None:
    return blocker.holder() if blocker and blocker.holder else None


def after_writers(access: Access, takers: Callable[[], list[object]]) -> Body[None]:
    """Wait until `access` has started. The search for deadlocks sees this wait."""
    # It needs the graphs' modules, which only a program that has a writer has loaded.
    from anabranch.engine.ordering.places import Place

    reader = _Reader(takers)
    place = Place(reader, (), access)
    try:
        with contextlib.closing(place.come()) as waits:
            for wait in waits:
                reader.source = wait.future
                yield from pause(wait, reader)
    finally:
        Watched.places.pop(place, None)


def pause(wait: Wait, source: Future[Any]) -> Body[None]:
    """Go on at the end of `wait`, ahead of the callbacks of its future. `source` leads to that."""
    end = _Link()
    end.source = source
    try:
        wait.start(end.settle_as_signal, WorkCounter())  # No engine's close waits for it.
        yield [end]
    finally:
        wait.future.done_listeners.pop(wait, None)


class _Link(Future[None]):
    source: Future[Any] | None = None

    def source_futures(self) -> Iterable[Future[Any]]:
        return filter(None, [self.source])


class _Reader(_Link):
    """Holds a part's place. A writer whose input is late gives way to it only if it has listeners.

    So those are the takers of the results, and not the collective's own steps.
    """

    def __init__(self, takers: Callable[[], list[object]]) -> None:
        super().__init__()
        self._takers = takers

    done_listeners: Any = property(lambda self: self._takers(), lambda self, initial: None)
