"""Ending what keeps a closing engine waiting for futures that may never come."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from anabranch.engine.errors import EngineClosed
from anabranch.engine.ordering import deadlocks
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    CoroutineEnd,
    Waiter,
    seconds_to_timer,
    timers_rung,
    wait_graph,
)

if TYPE_CHECKING:
    from anabranch.engine.runtime.scheduler import Scheduler

WAITED_FOR_INPUT = "the engine closed while this waited for an input"


class StallWatch:
    """It has `patience`, since another thread may be about to complete those futures."""

    def __init__(self, scheduler: Scheduler, patience: float) -> None:
        self.scheduler = scheduler
        self._patience = patience
        self._awaited: set[Future[Any]] = set()
        self._since = 0.0

    def look(self) -> None:
        scheduler = self.scheduler
        if scheduler.counter.in_line and deadlocks.look(closing=scheduler.pending):
            return
        waiters, awaited = _stalled(scheduler)
        if awaited != self._awaited:
            self._awaited, self._since = awaited, time.monotonic()
        elif awaited and time.monotonic() - self._since >= self._patience:
            _end_stall(scheduler, waiters, awaited)


class TimerWatch:
    """An idle engine closes only after the timers that its work needs, unless they are far off."""

    def __init__(self, scheduler: Scheduler, patience: float) -> None:
        self._scheduler, self._patience = scheduler, patience
        self._since = math.inf  # When the work was first seen to need no timer.

    def is_awaited(self) -> bool:
        scheduler, rung = self._scheduler, timers_rung()
        if not (pending := list(scheduler.pending)):
            return False
        if scheduler.counter.tokens or seconds_to_timer(wait_graph(pending)) <= self._patience:
            self._since = math.inf
            return True
        # One that has just come is no longer in the graph. But it may be a stranger's.
        self._since = min(self._since, now := time.monotonic())
        return (rung is None or rung != timers_rung()) and now < self._since + self._patience


def _stalled(scheduler: Scheduler) -> tuple[list[Waiter], set[Future[Any]]]:
    """If all its work waits on futures: the waits of its running code, and all those futures."""
    threads = [state.waiters for pool in scheduler.pools for state in list(pool.threads.values())]
    coroutines = [coroutine.ended.waiters for coroutine in list(scheduler.coroutines)]
    blocked = list(filter(None, map(list, [*threads, *coroutines])))
    in_line = list(scheduler.counter.in_line.values())
    if len(blocked) + len(in_line) < len(scheduler.counter.tokens):
        return [], set()
    waiters = [waiter for waiters in blocked for waiter in waiters]
    return waiters, {*in_line, *(waiter.future for waiter in waiters)}


def _end_stall(scheduler: Scheduler, waiters: list[Waiter], futures: set[Future[Any]]) -> None:
    """Fail as little as may do: those who wait for what fails can then go on, or fail in turn."""
    graph = wait_graph(futures)
    needed_by = defaultdict(list)
    for link, awaited in graph.items():
        link.break_if_orphaned()
        if isinstance(link, CoroutineEnd) and (coroutine := link.coroutine):
            scheduler.abandon_if_blocked(coroutine)  # The engine lists none of `then_async`.
        for future in awaited:
            needed_by[future].append(link)
    ends = [link for link, awaited in graph.items() if not awaited]
    if any(link.settle_state for link in graph) or any(end.has_producer() for end in ends):
        return
    if any(future.is_foreign for future in futures):  # As with any call into another library.
        return
    parked: list[Future[Any]] = []
    unvisited = ends or list(graph)  # With no end, they all wait for each other.
    hopeless = set()
    while unvisited:
        if (link := unvisited.pop()) in hopeless or (ends and any(link.current_waits())):
            continue
        hopeless.add(link)
        if link in scheduler.pending and not any(link.current_waits()):
            parked.append(link)
        else:
            unvisited += needed_by[link]
    for work in [work for work in parked if work.preempt(EngineClosed(WAITED_FOR_INPUT))]:
        work.announce(True)
    for waiter in () if parked else waiters:
        if waiter.is_endless and waiter.future in hopeless and not any(e.is_foreign for e in ends):
            waiter.refuse(EngineClosed("the engine closed while its work waited for this future"))
