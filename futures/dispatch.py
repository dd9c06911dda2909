"""Running a completed future's callbacks in a loop, so that no chain overflows the stack."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

from anabranch.devices.threads import INTERRUPTS

if TYPE_CHECKING:
    from anabranch.futures.coroutines import CoroutineFuture
    from anabranch.futures.future import Future

# A callback that completes another future sees that one's callbacks run at once, as it would in
# PyTorch, down to this depth. Deeper ones run when it returns or waits.
MAX_NESTING = 16


class Listener(Protocol):
    """An entry in a future's queue of callbacks.

    If Ctrl-C may have cut its call short, one that is a future fails. Any other is fired again.
    """

    # A waiter only wakes somebody, and goes ahead of callbacks, which may be slow.
    is_waiter: bool

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        """Hear that `source` is done. Return a future settled as a result, for the loop to run."""


class Waiter:
    """The listener of running code that has blocked on `future`, or awaits it."""

    __slots__ = ("future", "is_endless", "refusal")
    is_waiter = takes_outcome = True

    future: Future[Any]
    is_endless: bool  # As far as can be seen, its work goes on only once the future is done.
    refusal: Exception | None

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        raise NotImplementedError

    def refuse(self, error: Exception) -> None:
        """Have the wait raise `error`. The future is left as it is."""
        self.refusal = error
        if self.future.done_listeners.pop(self, False):
            self.on_done(self.future, local.thread)

    def raise_if_refused(self) -> None:
        if self.refusal is not None and not self.future.settle_state:
            try:
                raise self.refusal
            finally:
                self.refusal = None  # The traceback keeps this frame.


def heeds(listener: Listener) -> bool:
    """Whether a failure goes on through `listener`. One that only keeps count is a waiter."""
    return getattr(listener, "takes_outcome", not listener.is_waiter)


def note_wait(waiter: Waiter, thread: ThreadState) -> list[dict[Waiter, None]]:
    """List a wait with the work that it is a part of. Take it out of the lists when it ends."""
    is_watched = thread.work or thread.depth or thread.lazies or thread.groups
    lists = [thread.waiters] if is_watched else []
    if (coroutine := coroutine_work.get()) is not None and thread.work is None:
        lists.append(coroutine.ended.waiters)
    for waiters in lists:
        waiters[waiter] = None
    return lists


class Countdown:
    """A listener that waits for many futures, and for most of them only counts down."""

    __slots__ = ()

    def _count_down(self, source: Future[Any]) -> bool:
        """Hear that `source` is done, and leave it. Return False to be fired in the usual way.

        Nobody has claimed the call, so it may be made twice, and on two threads at once.
        """
        raise NotImplementedError


class Workers(Protocol):
    def standing_in(self) -> AbstractContextManager[None]:
        """Let another thread take the calling worker's place inside the block."""

    def counted(self, work: Callable[..., object]) -> Callable[..., None]:
        """`work`, to be called once on some other thread. A closing engine waits for that."""


class ThreadState:
    __slots__ = (
        "depth",
        "floor",
        "groups",
        "ident",
        "interrupt",
        "lazies",
        "stack",
        "waiters",
        "work",
        "workers",
    )

    def __init__(self) -> None:
        self.stack: list[tuple[Listener, Future[Any]]] = []
        self.depth = 0
        self.floor = 0  # Entries above this were put off by the callback now running.
        self.groups = 0  # Whose `with` blocks it is in.
        self.interrupt: BaseException | None = None
        self.lazies = 0  # Whose functions it is running.
        self.ident = threading.get_ident()
        # Its own wait, or those on a loop that its work runs.
        self.waiters: dict[Waiter, None] = {}
        self.work: Future[Any] | None = None  # The future of the task or run being executed.
        self.workers: Workers | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = ThreadState()


local = _Local()
coroutine_work: ContextVar[CoroutineFuture | None] = ContextVar("coroutine_work", default=None)


class Process:
    is_exiting = False


def stop_requested() -> bool:
    """Whether the task that calls this should stop early.

    That is so once it has been cancelled, its run has failed, or the interpreter is exiting.
    """
    work = local.thread.work or coroutine_work.get()
    return work is not None and (work.has_failed() or Process.is_exiting)


def _schedule(future: Future[Any], thread: ThreadState) -> None:
    listeners = future.done_listeners
    callbacks: list[tuple[Listener, Future[Any]]] = []
    collectors: list[tuple[Listener, Future[Any]]] = []
    if future.settle_state > 1 and any(map(heeds, list(listeners))):  # It has failed.
        future.is_heeded = True
    for listener in list(listeners):
        if not listener.is_waiter:
            is_quick = isinstance(listener, Countdown) and _only_wakes(listener)
            (collectors if is_quick else callbacks).append((listener, future))
            continue
        try:
            if listeners.pop(listener, False):
                listener.on_done(future, thread)
        except INTERRUPTS:
            listener.on_done(future, thread)
            raise
    thread.stack += reversed(collectors + callbacks)


def _only_wakes(collector: Any) -> bool:
    """Then it goes ahead too, since a callback may wait for the work that it is to wake."""
    # No generator: Python drops a Ctrl-C that comes while it closes an unfinished one.
    listeners = collector.done_listeners
    return len(listeners) < 2 and all(map(attrgetter("is_waiter"), list(listeners)))


def wake_waiters(future: Future[Any]) -> None:
    """The part of announcing `future` that runs none of the user's code."""
    for listener in list(future.done_listeners):
        if listener.is_waiter and future.done_listeners.pop(listener, False):
            listener.on_done(future, local.thread)


def end_without_callbacks(ended: list[Future[Any]], wake_waiters: bool) -> None:
    """Pass failures on to children and collectors, and run none of the user's code."""
    while ended:
        future = ended.pop()
        for listener in list(future.done_listeners):
            if not future.done_listeners.pop(listener, False):
                continue
            if hasattr(listener, "settle_as") and listener.settle_as(future):
                ended.append(listener)  # type: ignore[arg-type]
            elif wake_waiters and listener.is_waiter:
                listener.on_done(future, local.thread)


def dispatch(future: Future[Any], only: Listener | None = None) -> None:
    """Run the listeners of `future`, which is done, or `only` one that has just been added."""
    listeners = [*future.done_listeners] if only is None else [only]
    is_alone = len(listeners) == 1
    if is_alone and isinstance(listeners[0], Countdown) and listeners[0]._count_down(future):
        return
    thread = local.thread
    stack = thread.stack
    base = len(stack) if thread.depth else 0
    if is_alone and (only is not None or not listeners[0].is_waiter):
        stack.append((listeners[0], future))
    else:
        _schedule(future, thread)
    # A callback's traceback keeps this frame, and must not keep its own future.
    del future, only, listeners
    if thread.depth >= MAX_NESTING:  # Put off, behind whatever this callback has put off before.
        stack[thread.floor :] = stack[base:] + stack[thread.floor : base]
    elif len(stack) > base:
        drain(thread, base)


def drain(thread: ThreadState, base: int) -> None:
    stack, outer_floor = thread.stack, thread.floor
    listener: Any = None
    source: Any = None
    # Not in `thread.interrupt`, or a nested drain would raise it out of a recovery.
    pending: BaseException | None = None
    thread.depth += 1
    try:
        # Python 3.13 leaves the jump back of `while condition` outside every `try`, and Ctrl-C can
        # come there. That of `while True` is inside.
        while True:
            try:
                while True:
                    if len(stack) <= base:
                        break
                    listener, source = stack[-1]
                    del stack[-1]  # Not pop(): Ctrl-C can come as a call returns, and lose it.
                    # Whoever removes the entry owns the call: the completer, a late registrant,
                    # or nobody, if it was detached.
                    while True:
                        if not source.done_listeners.pop(listener, False):
                            break
                        thread.floor = len(stack)
                        source = listener.on_done(source, thread)
                        if source is None:
                            break
                        if not source.done_listeners:
                            break
                        try:
                            (listener,) = source.done_listeners  # A plain chain needs no stack.
                        except (ValueError, RuntimeError):  # Several, or they have just changed.
                            _schedule(source, thread)
                            break
                    source = None
                break
            except INTERRUPTS as interrupt:
                pending = interrupt
                if source is not None:
                    _recover(listener, source, interrupt, thread)
    finally:
        thread.depth -= 1
        thread.floor = outer_floor
        listener = source = None
    if thread.interrupt is not None:
        pending, thread.interrupt = thread.interrupt, None
    if pending is not None:
        raise pending


def _recover(listener: Any, source: Future[Any], error: BaseException, thread: ThreadState) -> None:
    """After Ctrl-C between two steps of `drain`, see that all other listeners still hear."""
    if listener not in source.done_listeners:  # Its call was claimed, and may have been cut short.
        if hasattr(listener, "preempt"):
            listener.preempt(error)
            _schedule(listener, thread)
        elif (settled := listener.on_done(source, thread)) is not None:
            _schedule(settled, thread)
    _schedule(source, thread)
