"""Taking turns in the order of submission, for ordered tasks and programs with state."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from anabranch.devices import CPU, device_of
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence, capture, combined, device_arrays, latest
from anabranch.devices.lifetime import lend
from anabranch.devices.stream import current_lane, enter, entered_device, leave, wait_for
from anabranch.devices.threads import after_fork, guarded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.runtime.waits import Steps, until
from anabranch.futures import Future
from anabranch.futures.dispatch import ThreadState
from anabranch.futures.future import SUCCEEDED


class _Queueing:
    """One lock for all turnstiles. Two runs could otherwise each be first at one of two."""

    lock = guarded(threading.RLock())
    generation = 0


def _forked() -> None:
    _Queueing.lock = guarded(threading.RLock())
    _Queueing.generation += 1


after_fork(_forked)


def queueing() -> threading.RLock:
    return _Queueing.lock


class Turn(Future[None]):
    """Completes when its holder has had its turn, or has given it up and the last one has."""

    __slots__ = ("_after", "_generation", "_holder", "_previous")
    _is_waiter = False

    def __init__(self, turnstile: Turnstile, holder: Future[Any] | None) -> None:
        super().__init__()
        last = turnstile.last_turn
        self._generation = _Queueing.generation
        # A turn that was taken before a fork would never end here.
        is_alive = isinstance(last, Turn) and last._generation == self._generation
        self._previous: Future[None] | None = last if is_alive else None
        self._after: Fence | None = None
        self._holder = weakref.ref(holder) if holder else None  # A call holds it to its own end.

    def _sources(self) -> Iterable[Future[Any]]:
        return filter(None, [self._holder() if self._holder else None])

    def come(self) -> Steps[Fence | None]:
        """Wait for the turn, and return the device work that the last holder left."""
        previous = self._previous
        if previous is None:
            return None
        yield from until(previous)
        return previous._fence

    def end(self, after: Fence | None) -> None:
        """Pass the turn on, once it has come. Only the first call counts."""
        previous, self._previous = self._previous, None
        if self._state or self._after is not None:
            return
        self._after = capture((), after) or Fence()
        if previous is None:
            self._announce(self._pass(None))
        else:
            previous._subscribe(self)

    def _fire(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        return self if self._pass(source._fence) else None

    def _pass(self, earlier: Fence | None) -> bool:
        # Only the order is passed on: the next holder is not to blame for this one's errors.
        fences = [fence for fence in (earlier, self._after) if fence]
        events = latest(event for fence in fences for event in fence.events)
        hand_offs = combined(event for fence in fences for event in fence.hand_offs)
        self._after = None
        return self._settle(
            SUCCEEDED, None, Fence(events, hand_offs) if events or hand_offs else None
        )


def take_turns(
    turnstiles: Iterable[Turnstile],
    turns: dict[Turnstile, Turn] | None = None,
    holder: Future[Any] | None = None,
) -> dict[Turnstile, Turn]:
    """Each turn is in `turns` before anyone can queue behind it, so Ctrl-C loses none."""
    turns = {} if turns is None else turns
    with queueing():
        for turnstile in turnstiles:
            turns[turnstile] = turnstile.last_turn = Turn(turnstile, holder)
    return turns


def call_ordered(turnstile: Turnstile, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an ordered task on the one stream that all its calls on the current device use.

    The task may keep any array as state and drop it in a later call. That is safe only if it is
    known in advance which stream that call will read it on.
    """
    device = entered_device()
    if device is CPU:
        return fn(*args, **kwargs)
    if device not in turnstile.lanes:
        turnstile.lanes[device] = backend_of(device).new_lane(device)
    own, outer = turnstile.lanes[device], current_lane(device)
    wait_for(own, outer.record())
    for array in device_arrays((args, kwargs)):
        lend(array, device_of(array) or device, own)
    enter(own)
    try:
        result = fn(*args, **kwargs)
    finally:
        leave()
        wait_for(outer, own.record())
    for array in device_arrays(result):
        lend(array, device_of(array) or device, outer)
    return result
