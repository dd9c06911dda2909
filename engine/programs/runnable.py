"""The one protocol behind programs, their replicas and sessions, batchers and cluster programs."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol, TypeGuard

from anabranch.devices.fence import Fence
from anabranch.devices.structure import Opaque
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.access import Access, follow_finished_writes
from anabranch.engine.ordering.reentry import Interrupted, interrupted
from anabranch.engine.programs.ending import AllEnded, AllEndedOrStalled
from anabranch.engine.programs.interface import Interface
from anabranch.engine.runtime.closing import Closable
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.engine.runtime.waits import await_or_cancel
from anabranch.engine.statistics import Statistics
from anabranch.futures import Future
from anabranch.futures.lowlevel import Loop, Misuse, block, running_loop


class NewRun(Protocol):
    """A run whose inputs have been checked, and that has had no effect yet."""

    access: Access

    @property
    def future(self) -> Future[Any]: ...
    def start(self) -> Future[Any]: ...


class RemoteResult(Future[Any]):
    """The future of a run elsewhere, whose value need not come here on its way to another."""

    def leave_in_place(self) -> Future[Any]:
        """Fetch the value only if somebody waits for it. Returns a future of the run's end."""
        raise NotImplementedError

    def part(self, key: Any) -> Future[Any]:
        """A future of `value[key]`, for a program with several inputs."""
        raise NotImplementedError


class Runnable(Opaque):
    """Batchers and pipelines know a program only by this class.

    A subclass gives `interface`, `statistics` and `new_run`, and gets the ways of calling.
    """

    belongs_to = "engine"

    def interface(self) -> Interface:
        raise NotImplementedError

    def statistics(self) -> Statistics:
        """How many runs are queued and running, and how the others have ended."""
        raise NotImplementedError

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NewRun:
        raise NotImplementedError

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start a run and return its future at once. Cancelling the future stops the run.

        A wrong input raises `InputError` here; one that arrives by a future fails the run.
        """
        return self.new_run(args, kwargs).start()

    def submit_bound(
        self, inputs: list[Any], loop: Loop | None, origin: Fence | None
    ) -> Future[Any]:
        """`submit`, of what `Signature.bind` gave, for a caller with that loop and device work."""
        args, kwargs = self.interface().signature.unbind(inputs)
        return self.submit(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and block until the outputs are ready. Ctrl-C stops the run."""
        return block_on(self.new_run(args, kwargs))

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and await the outputs. Cancelling the awaiting task stops the run.

        If the graph writes an input, this raises only once no node can write it any more.
        """
        run = self.new_run(args, kwargs)
        outcome = await_or_cancel(run.start(), run.access.ended)
        del run
        return await outcome

    def __reduce__(self) -> NoReturn:
        raise Misuse(
            f"a program cannot be pickled or copied, since it belongs to its {self.belongs_to}: "
            "send or copy its graph, and compile that"
        )


class Resettable(Runnable, Closable):
    """One whose runs may leave state to the next, and that can be closed."""

    def __init__(self, turnstiles: list[Turnstile], counts: RunCounts) -> None:
        self.turnstiles = turnstiles  # Each run takes a turn at all of them.
        self.run_numbers: Iterator[int] = itertools.count()  # They select the random draws.
        self.resets = 0
        self.counts = counts
        self._warm_ups: dict[weakref.ref[Future[None]], None] = {}

    def statistics(self) -> Statistics:
        """Counts of its runs. `bytes_held` is the memory of its weights and states."""
        return self.counts.statistics(self.bytes_held())

    def reset(self) -> None:
        """Let the runs submitted from now on start from the initial state. This never waits.

        It clears a `StateError`. What an `ordered` task keeps is for its owner to put back.
        """
        self.resets += 1

    def close(self, cancel: bool = False) -> None:
        """Refuse new runs, finish or `cancel` the others, and free what it holds.

        It waits for those runs, unless that could hang: on an event loop, where `async with`
        waits, or in one of them. If they need a future that perhaps only you can complete, it
        waits a few seconds. They then finish later, and the memory goes with them.
        """
        may_block = not (running_loop() or sys.is_finalizing())
        if may_block and interrupted() is Interrupted.NOTHING:
            block(self.begin_closing(cancel, will_wait=True), None, None)
        else:
            self.begin_closing(cancel, will_wait=False)
        self.after_closing()

    async def close_async(self, cancel: bool) -> None:
        try:
            if not (closed := self.begin_closing(cancel, will_wait=True)).settle_state:
                await closed
        except BaseException:
            self.begin_closing(True, will_wait=False)
            raise
        finally:
            self.after_closing()

    def begin_closing(self, cancel: bool, will_wait: bool) -> Future[None]:
        self.let_go()
        runs = [*self.counts.unfinished, *filter(None, [ref() for ref in list(self._warm_ups)])]
        for run in reversed(runs) if cancel else ():  # Or the end of one would start the next.
            run.cancel()
        return (AllEndedOrStalled if will_wait else AllEnded)(runs)

    def note_warm_up(self, warm_up: Future[None]) -> Future[None]:
        """A close treats it as a run. It is held weakly, so that an unread error is logged."""
        self._warm_ups[weakref.ref(warm_up, self._warm_ups.pop)] = None
        return warm_up

    def bytes_held(self) -> int:
        raise NotImplementedError

    def let_go(self) -> None:
        """Refuse new runs, and leave what it holds to the accepted ones. It may be repeated."""
        raise NotImplementedError

    def after_closing(self) -> None:
        """A close has waited for as long as it will."""


class _Wrapped(Runnable):
    """A user's wrapper, whose own `submit` is to see every run."""

    def __init__(self, wrapper: Runnable) -> None:
        self._wrapper = wrapper
        self._interface = wrapper.interface()

    def interface(self) -> Interface:
        return self._interface

    def statistics(self) -> Statistics:
        return self._wrapper.statistics()

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._wrapper.submit(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._wrapper)


def as_runnable(program: Any) -> Runnable | None:
    """None for what is no program. A user's wrapper that forwards its attributes to one is."""
    if isinstance(program, Runnable):
        return program
    return _Wrapped(program) if is_runnable(program) else None


def is_runnable(program: Any) -> TypeGuard[Runnable]:
    return isinstance(getattr(getattr(program, "new_run", None), "__self__", None), Runnable)


def block_on(run: NewRun) -> Any:
    """Start `run`, and return its result."""
    future, writes_ended = run.future, run.access.ended
    try:
        run.start()
        del run
        return future.blocking_result(None, "await program.run(...)")
    finally:
        future.cancel()
        del future  # An error's traceback keeps this frame.
        if writes_ended is not None:
            block(writes_ended, None, None)
            follow_finished_writes()
