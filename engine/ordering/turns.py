"""Taking turns in the order of submission, for ordered tasks and programs with state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from anabranch.devices import faults
from anabranch.devices.fence import Fence, merge_fences, record_fence
from anabranch.devices.threads import after_fork
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.wait import Steps, until
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, ThreadState, awaited_until_end


class _Process:
    generation = 0


def _forked() -> None:
    _Process.generation += 1


after_fork(_forked)


class Turn(Future[None]):
    """Completes when its holder has had its turn, or has given it up and the last one has."""

    __slots__ = ("_after", "_generation", "_holder", "_turnstile", "is_expedited", "previous")
    is_waiter = False
    is_in_line = True

    def __init__(self, turnstile: Turnstile, holder: Future[Any] | None) -> None:
        super().__init__()
        last = turnstile.last_turn
        self._generation = _Process.generation
        # A turn that was taken before a fork would never end here.
        is_alive = isinstance(last, Turn) and last._generation == self._generation
        self.previous: Future[None] | None = last if is_alive else None
        self._after: Fence | None = None
        self._holder = weakref.ref(holder) if holder else None
        self._turnstile = weakref.ref(turnstile)
        self.is_expedited = False

    def source_futures(self) -> Iterable[Future[Any]]:
        turnstile = self._turnstile()
        return filter(None, [turnstile.occupant() if turnstile and turnstile.occupant else None])

    def awaited(self) -> Iterable[Future[Any]]:
        holder = self._holder
        return [*awaited_until_end(holder() if holder else None), *filter(None, [self.previous])]

    def on_expedite(self) -> None:
        self.is_expedited = True

    def come(self, *, to_the_end: bool = False) -> Steps[Fence | None]:
        """Wait for the turn, and return the device work that the last holder left.

        `to_the_end` says that it is kept until its holder's future is done.
        """
        if (previous := self.previous) is not None:
            yield from until(previous)
        if turnstile := self._turnstile():
            turnstile.occupant = self._holder if to_the_end else None
        return _without_failed_devices(previous.fence) if previous else None

    def end(self, after: Fence | None) -> None:
        """Pass the turn on, once it has come. Only the first call counts."""
        if self.settle_state or self._after is not None:
            return
        self._after, self._holder = record_fence((), after) or Fence(), None
        if (previous := self.previous) is None:
            self.announce(self._pass(None))
        else:
            previous.add_listener(self)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        return self if self._pass(source.fence) else None

    def _pass(self, earlier: Fence | None) -> bool:
        work = merge_fences(fence.order_only() for fence in (earlier, self._after) if fence)
        self._after = self.previous = None
        return self.settle_with(
            SUCCEEDED, None, work if work and (work.events or work.hand_offs) else None
        )


def _without_failed_devices(work: Fence | None) -> Fence | None:
    """What such a device had queued will never end, and must not hold up work on the others."""
    if work is None or not faults.failed:
        return work
    return work.but(events=[e for e in work.events if e.source.device not in faults.failed])


def is_idle(turnstile: Turnstile) -> bool:
    """Whether all its turns are known to have ended, on the devices too."""
    last = turnstile.last_turn
    return bool(last.settle_state) and not [
        e for e in (last.fence or Fence()).events if not e.fired
    ]


def take_turns(
    turnstiles: Iterable[Turnstile], turns: dict[Turnstile, Turn], holder: Future[Any] | None
) -> None:
    """Call it `exclusively`, or two runs could each be first at one of two turnstiles.

    Each turn is in `turns` before anyone can queue behind it, so Ctrl-C loses none.
    """
    for turnstile in turnstiles:
        turns[turnstile] = turnstile.last_turn = Turn(turnstile, holder)
