"""Following a future to the end of its code, which after a cancel or a fault comes later."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from anabranch.devices.threads import INTERRUPTS
from anabranch.futures.errors import FutureCancelled

if TYPE_CHECKING:
    from anabranch.futures.dispatch import ThreadState
    from anabranch.futures.failure import Failure
    from anabranch.futures.future import Future

end_callbacks: dict[Future[Any], list[Callable[[], object]]] = {}
# What the code of these futures raises after their cancel goes to the list, and is not logged.
late_failures: dict[Future[Any], list[Failure]] = {}


class Alert:
    """A listener that calls `callback`, which must not block, and must bear a second call."""

    is_waiter = True

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._callback()


def is_ended(future: Future[Any], ask_again: Callable[[], object]) -> bool:
    """Whether it is done and its code has returned. If not, `ask_again` is called at a change.

    That must not block, and must bear a needless call.
    """
    if not future.settle_state and future.listen_if_pending(Alert(ask_again)):
        return False
    if not future.has_failed():
        return True
    if future.has_running_code():
        end_callbacks.setdefault(future, []).append(ask_again)
        if future.has_running_code():  # Its runner stops first, and looks for callbacks second.
            return False
        note_end(future)
    ended = None
    while (part := future.code_delegate()) and part is not ended:  # It may have several in turn.
        if not is_ended(ended := part, ask_again):
            return False
    return True


def note_end(future: Future[Any]) -> None:
    """Call it once `has_running_code` has turned false, unless the future has succeeded."""
    for callback in end_callbacks.pop(future, ()):
        callback()


def cancel_together(futures: Iterable[Future[Any]], reason: str) -> None:
    """Cancel all before any callback runs, since one may start another of them, or wait for it."""
    from anabranch.futures.base import CANCELLED  # It builds on this.

    pending = [future for future in futures if not future.settle_state]
    try:
        for future in [f for f in pending if f.preempt(FutureCancelled(reason), CANCELLED)]:
            future.announce(True)
    except INTERRUPTS:
        for future in pending:
            if future.cancelled():
                future.on_abandon()
            future.cancel()
            future.announce(True)
        raise
