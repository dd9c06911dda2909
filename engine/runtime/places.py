"""A run's or a call's place in the order of submission, and when it has to give that up.

It takes its place at once, so that the order does not depend on how soon its inputs come. But those
may depend on later work, which would then wait for it for ever. So a thread looks for that, for as
long as any place is held by work that waits.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from anabranch.devices.fence import Fence, join
from anabranch.devices.threads import NO_THREAD, after_fork, log, spawn
from anabranch.engine.ir.errors import Overloaded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.runtime.access import Access, has_writers
from anabranch.engine.runtime.gate import Gate, Ticket
from anabranch.engine.runtime.reentry import afterwards, exclusively
from anabranch.engine.runtime.turns import Turn, take_turns
from anabranch.engine.runtime.waits import Steps, Wait, until
from anabranch.futures import Future
from anabranch.futures.dependencies import wait_graph

# How long later work is held up for a future of which nobody can tell what it depends on.
PATIENCE_SECONDS = 1.0
_FIRST_LOOK_SECONDS, _LATER_LOOK_SECONDS = 5e-4, 0.05
SHARED_MEMORY = "memory that an earlier run uses"


class Place:
    _wait: Wait | None = None  # While it waits, and holds its place.
    _must_step_aside = _has_stepped_aside = False
    _in_the_way_since: float | None = None
    _has_inputs = False
    ticket: Ticket | None = None

    def __init__(
        self,
        holder: Future[Any],
        turnstiles: Sequence[Turnstile],
        access: Access | None,
        gate: Gate | None = None,
    ) -> None:
        self._holder = ref(holder)
        self._turnstiles = turnstiles
        self._gate = gate
        self.access = access
        self.turns: dict[Turnstile, Turn] = {}

    def take(self, has_inputs: bool, begin: Callable[[Overloaded | None], object]) -> None:
        """Then call `begin`, with the refusal if there is one. That may be repeated."""
        self._has_inputs = has_inputs
        is_free = not (self._turnstiles or self._gate)
        if is_free and (self.access is None or self.access.enter_unlisted(has_inputs)):
            begin(None)
        else:
            exclusively(partial(self._take, begin))

    def _take(self, begin: Callable[[Overloaded | None], object]) -> None:
        if self._gate and (holder := self._holder()):
            self.ticket = Ticket(self._gate, holder)
            is_unhindered = self._has_inputs and not has_writers()
            try:
                self._gate.expect(self.ticket, enters_at_once=is_unhindered)
            except Overloaded as refusal:
                # Without its frames, which hold the inputs.
                afterwards(partial(begin, refusal.with_traceback(None)))
                return
        self._join()
        afterwards(partial(begin, None))

    def _join(self) -> None:
        self._has_stepped_aside = False
        take_turns(self._turnstiles, self.turns, self._holder())
        may_start = self.access.enter(self._has_inputs) if self.access else self._has_inputs
        # A run that waited inside the gate could keep out the one that it waits for. But where
        # runs take turns, the two orders must agree.
        if self.ticket and (may_start or self._turnstiles):
            self.ticket.gate.enter(self.ticket, 1)
        if self._turnstiles or not may_start:
            _Watch.places[self] = None

    def wait_for_inputs(self, inputs: Future[Any]) -> Steps[None]:
        """`inputs` is a collector of its own, which is cancelled if its holder is stopped."""
        yield from self._hold_until(inputs, inputs, "its inputs")

    def come(self) -> Steps[Fence | None]:
        """With its inputs there: wait for its memory and the gate. Returns the work to follow."""
        self._has_inputs, access = True, self.access
        if self._has_stepped_aside:
            exclusively(self._join)
        while access and not (access.is_active() or access.start()):
            assert access.blocker is not None
            _Watch.places[self] = None
            yield from self._hold_until(access.blocker, None, SHARED_MEMORY)
            if self._has_stepped_aside:
                exclusively(self._join)
        if ticket := self.ticket:
            if not ticket._state:
                exclusively(partial(ticket.gate.enter, ticket, 1))
            yield from until(ticket, reason="max_in_flight")
        after = access.after if access else None
        return join([after, ticket.gate.finished.fence()]) if ticket else after

    def _hold_until(
        self, future: Future[Any], cancels: Future[Any] | None, reason: str
    ) -> Steps[None]:
        try:
            while not future._state:
                wait, self._must_step_aside = Wait(future, cancels=cancels, reason=reason), False
                if not self._has_stepped_aside:
                    self._wait = wait
                    _watch(self, is_needed=bool(self._turnstiles) or cancels is None)
                yield wait
                self._wait = None
                if future._state or not self._must_step_aside:
                    return
                self._step_aside()
        finally:
            self._wait = self._in_the_way_since = None
            _Watch.waiting.pop(self, None)

    def _step_aside(self) -> None:
        def leave() -> None:
            if self.access:
                self.access.step_aside()
            if (ticket := self.ticket) and (holder := self._holder()):
                self.ticket = Ticket(ticket.gate, holder)
                ticket.gate.step_back(ticket, self.ticket)

        self._has_stepped_aside = True
        _Watch.waiting.pop(self, None)
        exclusively(leave)
        while self.turns:
            self.turns.popitem()[1].end(None)

    def earlier_turns(self) -> Iterable[Future[Any]]:
        return filter(None, [turn.previous for turn in list(self.turns.values())])

    def withdraw(self) -> None:
        """For work that will not start. Callable from any thread, and any number of times."""
        if self.access:
            self.access.end()
        if ticket := self.ticket:
            exclusively(partial(ticket.gate.leave, ticket))

    def give_up(self, work: Fence | None) -> None:
        """Its nodes have returned, and have queued `work`. The gate is left once that has ended."""
        _Watch.places.pop(self, None)
        for turn in self.turns.values():
            turn.end(work)
        if self.access:
            self.access.end(work)

    def _is_first_in_the_way(self) -> bool:
        is_first = any(turn.is_first_of_several() for turn in list(self.turns.values()))
        return is_first or bool(self.access and self.access.is_in_the_way())


class _Watch:
    places: dict[Place, None] = {}  # noqa: RUF012  # Those that may be held up.
    waiting: dict[Place, bool] = {}  # noqa: RUF012  # Each with whether it needs the thread.
    no_thread = [None]  # noqa: RUF012  # Whoever pops it starts the thread, or is that thread.


def _forked() -> None:
    _Watch.places, _Watch.waiting, _Watch.no_thread = {}, {}, [None]


after_fork(_forked)


def _watch(place: Place, is_needed: bool) -> None:
    _Watch.waiting[place] = is_needed
    if is_needed and _claim_thread():
        try:
            spawn(_keep_watch)
        except NO_THREAD:
            _Watch.no_thread.append(None)  # For the next that has to wait.


def _claim_thread() -> bool:
    with contextlib.suppress(IndexError):
        return _Watch.no_thread.pop() is None
    return False


def _keep_watch() -> None:
    pause = _FIRST_LOOK_SECONDS
    while True:
        time.sleep(pause)
        began = time.monotonic()
        if not any(list(_Watch.waiting.values())):
            _Watch.no_thread.append(None)  # First, so that one which waits from now on is seen.
            if not (any(list(_Watch.waiting.values())) and _claim_thread()):
                return
        pause = _FIRST_LOOK_SECONDS if _look() else min(2 * pause, _LATER_LOOK_SECONDS)
        pause = max(pause, 20 * (time.monotonic() - began))


def _look() -> bool:
    """Have those step aside that may be waiting for what they hold up. Returns whether any did."""
    waiting = {place._holder(): place for place in list(_Watch.waiting)}
    first = [place for place in waiting.values() if place._is_first_in_the_way()]
    held_up = wait_graph(_wanted(waiting) if first else ())
    now, found = time.monotonic(), []
    for holder, place in waiting.items():
        since = place._in_the_way_since
        place._in_the_way_since = (since or now) if holder in held_up else None
    for place in first:
        if (since := place._in_the_way_since) is None or (wait := place._wait) is None:
            continue
        graph = wait_graph([wait.future])
        is_unknown = any(not (awaited or link._has_producer()) for link, awaited in graph.items())
        if place._holder() in graph:
            found.append((place, wait))
        elif is_unknown and not place._has_inputs and now - since > PATIENCE_SECONDS:
            log.warning(
                "a run or call is giving up its place to later ones, which have waited %g s for "
                "its input. To keep the order, submit it once that input has arrived.",
                PATIENCE_SECONDS,
            )
            found.append((place, wait))
    for place, wait in found:
        place._must_step_aside = True
        wait.wake()
    return bool(found)


def _wanted(waiting: dict[Future[Any] | None, Place]) -> Iterable[Future[Any]]:
    """Work that has its inputs, and whose result something could be meant to go on from.

    A collector that also waits for earlier work is no such thing.
    """
    without_inputs = {holder for holder, place in waiting.items() if not place._has_inputs}
    verdicts: dict[object, bool] = {}
    for place in list(_Watch.places):
        if place._has_inputs and (holder := place._holder()):
            for listener in list(holder._listeners):
                if listener not in verdicts:
                    sources = listener._sources() if isinstance(listener, Future) else ()
                    verdicts[listener] = without_inputs.isdisjoint(sources)
                if verdicts[listener]:
                    yield holder
