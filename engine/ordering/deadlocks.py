"""Finding the places that hold up what they wait for, and having them give way.

A thread looks for that, for as long as any place is held by work that waits.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from anabranch.devices.threads import NO_THREAD, after_fork, log, spawn
from anabranch.engine.ordering.blockage import awaits_pool, blocked_at, has_busy_thread
from anabranch.futures import Future
from anabranch.futures.lowlevel import Graph, cycles_in, wait_graph

if TYPE_CHECKING:
    from anabranch.engine.ordering.places import Place

# How long later work is held up for something of which nobody can tell what it depends on.
PATIENCE_SECONDS = 1.0
_MORE_PATIENCE = 30  # Times that, for code on a lock that another thread may be about to release.
_FIRST_LOOK_SECONDS, _LATER_LOOK_SECONDS = 5e-4, 0.05


class Watched:
    places: dict[Place, None]  # Those that may be held up.
    waiting: dict[Place, bool]  # Each with whether it needs the thread.
    blocked: dict[Future[Any], tuple[Any, float]]  # Where its code is blocked, and since when.
    last_busy = 0.0  # When a thread that might release such code was last seen at work.
    no_thread: list[None]  # The thread that pops its item is the one that looks.


def _start_afresh() -> None:
    Watched.places, Watched.waiting, Watched.blocked, Watched.no_thread = {}, {}, {}, [None]


_start_afresh()
after_fork(_start_afresh)


def keep_watch() -> None:
    """Where no thread can be had, the next work that has to wait tries again."""
    if Watched.waiting and Watched.no_thread:
        with contextlib.suppress(*NO_THREAD):
            spawn(_watch)


def _claim_thread() -> bool:
    with contextlib.suppress(IndexError):
        return Watched.no_thread.pop() is None
    return False


def _watch() -> None:
    pause, has_failed = _FIRST_LOOK_SECONDS, False
    is_watcher = _claim_thread()  # Here, where Ctrl-C cannot come between the claim and its use.
    while is_watcher:
        time.sleep(pause)
        began, pause = time.thread_time(), min(2 * pause, _LATER_LOOK_SECONDS)
        try:
            if look():
                pause = _FIRST_LOOK_SECONDS
        except Exception:  # It reads the user's objects as they change, and none would replace it.
            if not has_failed:
                log.exception("a search for deadlocks failed, and will be repeated")
            has_failed = True
        pause = max(pause, 10 * (time.thread_time() - began))
        if not any(list(Watched.waiting.values())):
            Watched.blocked = {}
            Watched.no_thread.append(None)  # First, so that one which waits from now on is seen.
            is_watcher = any(list(Watched.waiting.values())) and _claim_thread()


def look(closing: Collection[Future[Any]] = ()) -> bool:
    """Returns whether any place gives way. `closing` is the work of an engine that is closing."""
    waiting = {place: wait.future for place in list(Watched.waiting) if (wait := place.wait)}
    lacking = {place.holder() for place in waiting if not place.has_inputs}
    held_up = wait_graph(_wanted(lacking, closing) if waiting else ())
    for place in waiting:
        if place.holder() not in held_up:
            place.in_the_way_since = None
    suspects = {place: future for place, future in waiting.items() if place.holder() in held_up}
    if not suspects:
        Watched.blocked = {}
        return False
    return _break_cycles(suspects, held_up) or _end_patience(suspects, held_up, closing)


def _wanted(lacking: set[Future[Any] | None], closing: Collection[Future[Any]]) -> Iterable[Any]:
    """Work that has its inputs, and whose result something could be meant to go on from.

    A collector that also waits for earlier work is no such thing.
    """
    verdicts: dict[object, bool] = {}
    for place in list(Watched.places):
        if place.has_inputs and (holder := place.holder()):
            if place.is_polled or holder in closing:
                yield holder
            for listener in list(holder.done_listeners):
                if listener not in verdicts:
                    sources: Iterable[Any] = getattr(listener, "source_futures", tuple)()
                    verdicts[listener] = lacking.isdisjoint(sources)
                if verdicts[listener]:
                    yield holder


def _break_cycles(suspects: dict[Place, Future[Any]], graph: Graph) -> bool:
    cycle_of, members = cycles_in(graph), defaultdict(list)
    for place, future in suspects.items():
        if future in cycle_of and cycle_of[future] is cycle_of.get(place.holder()):  # type: ignore[arg-type]
            members[cycle_of[future]].append(place)
    for places in members.values():
        lacking = [place for place in places if not place.has_inputs]
        parts = [place for place in places if place.access and place.access.is_part()]
        # Letting a part of some running work go first disturbs the order of the rest least.
        if parts and not lacking:
            parts[0].go_ahead()
        else:
            for place in lacking or [min(places, key=lambda place: place.number)]:
                place.step_aside()
    return bool(members)


def _end_patience(
    suspects: dict[Place, Future[Any]], graph: Graph, closing: Collection[Future[Any]]
) -> bool:
    now, frames = time.monotonic(), sys._current_frames()
    needed_by, unknown = defaultdict(list), list(_long_blocked(graph, frames, now))
    is_pool_held_up = any(p.is_from_a_pool and p.holder() in graph for p in list(Watched.places))
    for link, awaited in graph.items():
        for future in () if link.is_in_line else awaited:
            needed_by[future].append(link)
        if not (awaited or link.has_producer()) or (is_pool_held_up and awaits_pool(link, frames)):
            unknown.append(link)
    may_need_anything = set()
    while unknown:
        if (link := unknown.pop()) not in may_need_anything:
            may_need_anything.add(link)
            unknown += needed_by[link]
    # Work that only makes the input of such a place is in nobody's way, and keeps its own.
    in_the_way = {ahead for link, awaited in graph.items() if link.is_in_line for ahead in awaited}
    found, giving_way = False, []
    for place, future in suspects.items():
        is_overdue = now - (since := place.in_the_way_since or now) > PATIENCE_SECONDS
        place.in_the_way_since = since
        if not place.has_inputs and future in may_need_anything:
            if place.holder() in in_the_way and (is_overdue or place.holder() in closing):
                giving_way.append(place)
        elif place.access and (outer := place.access.blocked_by) and place.is_from_a_pool:
            # The graph lacks a wait that its holder has yet to begin, or that has just ended.
            is_waiting = any(awaits_pool(link, frames) for link in graph.get(future, ()))
            if is_waiting and outer.is_active() and (is_overdue or outer.uses_a_pool):
                outer.uses_a_pool = found = True
                place.go_ahead(outer)
    # Before they do, since the process may end as soon as the later work has.
    if any(place.holder() not in closing and not place.is_giving_way for place in giving_way):
        log.warning(
            "work is giving up its place to later work, which has waited %g s for its input. To "
            "keep the order, submit it once that input has arrived.",
            PATIENCE_SECONDS,
        )
    for place in giving_way:
        place.is_giving_way = True  # It may be found again before a worker has moved it.
        found |= place.step_aside()
    return found


def _long_blocked(graph: Graph, frames: dict[int, FrameType], now: float) -> set[Future[Any]]:
    """Those whose code has not got past a lock, an event or a queue for too long."""
    before = Watched.blocked
    blocked: dict[Future[Any], tuple[Any, float]] = {}
    for link, awaited in graph.items():
        if not awaited and (spot := blocked_at(link, frames)):
            earlier, since = before.get(link, (None, now))
            blocked[link] = spot, since if spot == earlier else now
    Watched.blocked = blocked
    spots = {spot[0] for spot, _ in blocked.values()}
    others = [frame for frame in frames.values() if frame not in spots]
    if blocked and has_busy_thread(others):
        Watched.last_busy = now
    # One look is not enough: a busy thread seems idle whenever it passes a lock or changes tasks.
    is_quiet = now - Watched.last_busy > PATIENCE_SECONDS
    patience = PATIENCE_SECONDS * (1 if is_quiet else _MORE_PATIENCE)
    return {link for link, (_, since) in blocked.items() if now - since > patience}
