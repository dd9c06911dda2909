"""Ending what keeps a closing engine waiting for futures that may never come."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from anabranch.engine.ir.errors import EngineClosed
from anabranch.futures import Future
from anabranch.futures.coroutines import Ending
from anabranch.futures.dependencies import wait_graph
from anabranch.futures.dispatch import Waiter

if TYPE_CHECKING:
    from anabranch.engine.runtime.core import Core

WAITED_FOR_INPUT = "the engine closed while this waited for an input"


class StallWatch:
    """It has `patience`, since another thread may be about to complete those futures."""

    def __init__(self, core: Core, patience: float) -> None:
        self.core = core
        self._patience = patience
        self._awaited: set[Future[Any]] = set()
        self._since = 0.0

    def look(self) -> None:
        waiters = _stalled_waiters(self.core)
        awaited, now = {waiter.future for waiter in waiters}, time.monotonic()
        if awaited != self._awaited:
            self._awaited, self._since = awaited, now
        elif waiters and now - self._since >= self._patience:
            _end_stall(self.core, waiters)


def _stalled_waiters(core: Core) -> list[Waiter]:
    """The waits of its running code, if all of that waits on futures and nothing else goes on."""
    threads = [state for pool in core.pools for state in list(pool.threads.values())]
    sleepers = list(filter(None, [state.sleeper for state in threads]))
    awaiting = list(filter(None, [list(c.ended.waiters) for c in list(core.coroutines)]))
    if len(sleepers) + len(awaiting) < len(core.activity.tokens):
        return []
    return [*sleepers, *(waiter for waiters in awaiting for waiter in waiters)]


def _end_stall(core: Core, waiters: list[Waiter]) -> None:
    """Fail as little as may do: those who wait for what fails can then go on, or fail in turn."""
    graph = wait_graph(waiter.future for waiter in waiters)
    needed_by = defaultdict(list)
    for link, awaited in graph.items():
        link._break_if_orphaned()
        if isinstance(link, Ending) and (coroutine := link.coroutine):
            core.abandon_if_blocked(coroutine)  # One of `then_async` is not listed with the engine.
        for future in awaited:
            needed_by[future].append(link)
    ends = [link for link, awaited in graph.items() if not awaited]
    if any(link._state for link in graph) or any(end._has_producer() for end in ends):
        return
    parked: list[Future[Any]] = []
    unvisited = ends or list(graph)  # With no end, they all wait for each other.
    hopeless = set()
    while unvisited:
        if (link := unvisited.pop()) in hopeless or (ends and any(link._waiters())):
            continue
        hopeless.add(link)
        if link in core.pending and not any(link._waiters()):
            parked.append(link)
        else:
            unvisited += needed_by[link]
    for work in [work for work in parked if work._end(EngineClosed(WAITED_FOR_INPUT))]:
        work._announce(True)
    for waiter in () if parked else waiters:
        if waiter.is_endless and waiter.future in hopeless:
            waiter.refuse(EngineClosed("the engine closed while its work waited for this future"))
