"""A run's or a call's place in the order of submission.

It takes its place at once, so that the order does not depend on how soon its inputs come. But those
may depend on later work, and it then has to give that place up.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import ref

from anabranch.devices.fence import Fence
from anabranch.engine.errors import Overloaded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.access import Access
from anabranch.engine.ordering.deadlocks import Watched, keep_watch
from anabranch.engine.ordering.limiter import Limiter, Ticket
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.ordering.turns import Turn, is_idle, take_turns
from anabranch.engine.ordering.wait import Steps, Wait, until
from anabranch.futures import Future, gather

_numbers = itertools.count()
INPUTS = "its inputs"
SHARED_MEMORY = "memory that an earlier run uses"


class Place:
    wait: Wait | None = None  # While it waits, and holds its place.
    _next_move: Callable[[], object] | None = None
    _has_stepped_aside = False
    in_the_way_since: float | None = None
    has_inputs = is_polled = is_from_a_pool = is_giving_way = False
    may_be_refused = True
    number = 0
    ticket: Ticket | None = None

    def __init__(
        self,
        holder: Future[Any],
        turnstiles: Sequence[Turnstile],
        access: Access | None,
        limiter: Limiter | None = None,
    ) -> None:
        self.holder = ref(holder)
        self._turnstiles = turnstiles
        self._limiter = limiter
        self.may_have_to_wait = bool(turnstiles or limiter)  # For more than inputs and memory.
        self.access = access
        self.turns: dict[Turnstile, Turn] = {}

    def take(self, has_inputs: bool, begin: Callable[[Overloaded | None], object]) -> None:
        """Then call `begin`, with the refusal if there is one. That may be repeated."""
        self.has_inputs = has_inputs
        is_free = not self.may_have_to_wait
        if is_free and (self.access is None or self.access.enter_unlisted(has_inputs)):
            begin(None)
        else:
            exclusively(partial(self._take, begin))

    def _take(self, begin: Callable[[Overloaded | None], object]) -> None:
        self.is_from_a_pool = _is_in_a_pool()
        may_start = self._join_memory()
        enters_at_once = False
        if self._limiter and (holder := self.holder()):
            enters_at_once = may_start and all(map(is_idle, self._turnstiles))
            ticket = self.ticket = Ticket(self._limiter, holder, self.may_be_refused)
            try:
                self._limiter.expect(ticket, enters_at_once=enters_at_once)
            except Overloaded as refusal:
                # Without its frames, which hold the inputs.
                afterwards(partial(begin, refusal.with_traceback(None)))
                return
            if may_start:  # It has been accepted, and waits only for its turn.
                ticket.may_be_refused = False
        self._join_queues(may_start, enters_at_once)
        afterwards(partial(begin, None))

    def _join_memory(self) -> bool:
        self._has_stepped_aside, self.number = False, next(_numbers)
        return self.access.enter(self.has_inputs) if self.access else self.has_inputs

    def _join_queues(self, may_start: bool, enters_at_once: bool) -> None:
        take_turns(self._turnstiles, self.turns, self.holder())
        # A run that waited inside the limiter could keep out the one that it waits for.
        if self.ticket and enters_at_once:
            self.ticket.limiter.enter(self.ticket, 1)
        if self._turnstiles or not may_start:
            Watched.places[self] = None
            if Watched.waiting and Watched.no_thread:
                afterwards(keep_watch)

    def _join(self) -> None:
        may_start = self._join_memory()
        self._join_queues(may_start, may_start and not self._turnstiles)

    def come(self) -> Steps[Fence | None]:
        """With its inputs there: wait for memory. Returns the work to follow."""
        self.has_inputs, access = True, self.access
        if self._has_stepped_aside:
            exclusively(self._join)
        while access and not (access.is_active() or access.start()):
            assert access.blocker is not None
            Watched.places[self] = None
            yield from self.hold_until(access.blocker, None, SHARED_MEMORY)
            if self._has_stepped_aside:
                exclusively(self._join)
        return access.after if access else None

    def admission(self) -> Steps[Fence | None]:
        """With nothing else to wait for: wait for the limiter. Returns the work to follow."""
        if (ticket := self.ticket) is None:
            return None
        if not ticket.settle_state:
            exclusively(partial(ticket.limiter.enter, ticket, 1))
        yield from until(ticket, reason="max_in_flight")
        return ticket.limiter.finished.fence()

    def hold_until(
        self, future: Future[Any], cancels: Future[Any] | None, reason: str
    ) -> Steps[None]:
        try:
            while not future.settle_state:
                wait, self._next_move = Wait(future, cancels=cancels, reason=reason), None
                if not self._has_stepped_aside:
                    self.wait = wait
                    Watched.waiting[self] = bool(self._turnstiles) or cancels is None
                    if Watched.waiting[self]:
                        keep_watch()
                yield wait
                self.wait, move, self._next_move = None, self._next_move, None
                if future.settle_state or move is None:
                    return
                move()
                if cancels is None:
                    return
        finally:
            self.wait = self.in_the_way_since = self._next_move = None
            Watched.waiting.pop(self, None)

    def step_aside(self) -> bool:
        """From any thread: have it let later work pass, and take a new place when it can start."""
        return self._make(self._step_aside)

    def go_ahead(self, whole: Access | None = None) -> bool:
        """From any thread: have it pass the work that it waits for, which is waiting for it."""
        assert self.access is not None
        return self._make(partial(exclusively, partial(self.access.go_ahead, whole)))

    def _make(self, move: Callable[[], object]) -> bool:
        """Its own steps do that, so that nothing else changes its place meanwhile."""
        if wait := self.wait:
            self._next_move = move
            wait.wake()
        return wait is not None

    def _step_aside(self) -> None:
        def leave() -> None:
            if self.access:
                self.access.step_aside()
            if (ticket := self.ticket) and (holder := self.holder()):
                self.ticket = Ticket(ticket.limiter, holder, self.may_be_refused)
                ticket.limiter.step_back(ticket, self.ticket)

        self._has_stepped_aside = True
        Watched.waiting.pop(self, None)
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
            exclusively(partial(ticket.limiter.leave, ticket))

    def give_up(self, work: Fence | None) -> None:
        """Its nodes have returned, and have queued `work`. It leaves the limiter after that."""
        Watched.places.pop(self, None)
        for turn in self.turns.values():
            turn.end(work)
        if self.access:
            self.access.end(work)


def await_inputs(futures: Sequence[Future[Any]], place: Place | None) -> Steps[Future[Any]]:
    """Wait for `futures`, holding `place`. Returns their collector, which is done.

    If the waiter is stopped, the collector is cancelled, and nothing here keeps their values.
    """
    inputs = gather(futures)
    del futures
    if place:
        yield from place.hold_until(inputs, inputs, INPUTS)
    elif not inputs.settle_state:
        yield Wait(inputs, cancels=inputs, reason=INPUTS)
    return inputs


def _is_in_a_pool() -> bool:
    target = getattr(threading.current_thread(), "_target", None)
    return getattr(target, "__module__", None) == "concurrent.futures.thread"
