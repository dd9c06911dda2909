"""Forks and lazies. Each runs its block as a run of its own, so that it can fail alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices.fence import Fence, latest, merge_fences, record_fence
from anabranch.devices.lease import origin_here, with_origin
from anabranch.devices.pytorch import with_modes
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.engine.ordering.access import Access, enclosing
from anabranch.engine.ordering.places import Place
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.runtime.arguments import futures_in
from anabranch.engine.runtime.frames import Frame, StrandRun
from anabranch.engine.runtime.plan import ForkPlan
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.run_future import RunFuture
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.runtime.waits import device_done
from anabranch.futures import Future, Lazy
from anabranch.futures.lowlevel import ChangeSignal, ThreadState


class _Tie:
    """Stands among a run's waits for a branch of it, so that stopping the run stops the branch."""

    def __init__(self, parent: Run, future: Future[Any], held: Frame | None) -> None:
        self.parent = parent
        self.future = future
        self._held = held
        if held is not None:  # As one more leaf, it keeps the parent from ending.
            held.leaves.append(1)
        parent.waits[self] = None  # type: ignore[index]

    def interrupt(self) -> None:
        self.future.cancel()

    def undo(self, branch: Run) -> None:
        parent = self.parent
        del parent.waits[self]  # type: ignore[arg-type]
        if self._held is not None:
            with parent._events_lock:
                parent._events = latest([*parent._events, *branch._events])
            if not self._held.leaves.pop():
                parent._close(self._held)
                parent._post()


def _outermost(frame: Frame) -> Frame:
    while frame.owner.frame is not None:
        frame = frame.owner.frame
    return frame


class _Origin(NamedTuple):
    """What a branch needs of the run that made it. A lazy must not keep that run alive."""

    scheduler: Scheduler
    streams: Fence | None
    scale: float
    context: Context


class _BranchRun(Run):
    def __init__(
        self,
        branch: ForkPlan,
        origin: _Origin,
        captured: Sequence[Any],
        reads: Sequence[Any],
        after: Fence | None,
        random: np.random.Generator | None,
    ) -> None:
        super().__init__(origin.scheduler, origin.streams, origin.context)
        self.scale = origin.scale
        # A failed future does not tell that the other nodes have returned. This does.
        self.ended: Future[Any] = ChangeSignal(self.future)
        self._branch = branch
        self._captured = list(captured)
        self.reads = reads
        self._begins_after = after
        self._random = random
        self.kept.append(branch)
        self._tie: _Tie | None = None
        self._on_host: Fence | None = None

    def seeds(self) -> np.random.Generator:
        assert self._random is not None
        return self._random

    def start(self, by: StrandRun | None, *, holds_parent: bool = True) -> None:
        future = self.future
        self.scheduler.register(future)
        begin = partial(self.begin, self._steps, self._branch.streams)
        if by is None:  # A lazy that its run has returned is a run like any other.
            if has_streams():
                self._follow(origin_here())
            self.place = Place(future, self._branch.turnstiles, self._claim_memory())
            self.turns = self.place.turns
            self.place.take(True, lambda refusal: begin())
            return
        self.access = by.run.access
        future.on_promote(by.run.work_priority)  # That may have been raised since its strand began.
        if not holds_parent and (whole := self.access):
            self.place = Place(future, (), access := self._claim_memory())
            exclusively(partial(access.start_within, whole))
        self.observer = by.run.observer  # A profile covers a run whole, or not at all.
        self._begins_after = merge_fences([self._begins_after, by.fence])
        self._tie = _Tie(by.run, future, _outermost(by.frame) if holds_parent else None)
        if by.run.stopped:  # It stopped before there was a tie to interrupt.
            future.cancel()
        begin()

    def _follow(self, starter: Fence) -> None:
        """Plain code would run after all that its reader did."""
        self.origin, self.tracks_devices = merge_fences([self.origin, starter]), True
        self._on_host = starter.on_host()
        after = with_origin(merge_fences([self._begins_after, arrays_of(self.reads)]), starter)
        self._begins_after = after and after.without_arrays()

    def _claim_memory(self) -> Access:
        written = [(value, ()) for value in self.reads] if self._branch.writes else []
        access = self.access = Access(self.reads, written).hold_for(self.future)
        self.context = self.context.copy()
        self.context.run(enclosing.set, access)
        return access

    def _steps(self, root: StrandRun) -> Steps[None]:
        root.fence = self._begins_after
        if self._on_host:
            yield from device_done(self._on_host)
        if self.place:
            root.fence = merge_fences([root.fence, (yield from self.place.come())])
        for turn in self.turns.values():
            root.fence = merge_fences([root.fence, (yield from turn.come())])
        yield from self.run_plan(self._branch.plan, self._branch.streams, self._captured, root)

    def wind_up(self, root: StrandRun) -> Fence | None:
        work = super().wind_up(root)
        tie, self._tie, self._captured, self.reads = self._tie, None, [], ()
        if tie is not None:
            tie.undo(self)
        self.ended.set_result(work and work.order_only(), ())
        return work


class _BlockLazy(Lazy[Any]):
    """A lazy whose block runs on the engine, whoever asks for it."""

    __slots__ = ("_work", "reads")
    is_waiter = False

    def __init__(self, make_run: Callable[[], _BranchRun], reads: Sequence[Any]) -> None:
        Future.__init__(self)  # Its run orders its own streams.
        self.unstarted = [partial(make_run)]
        self.stream_lease = self.runner_thread = None
        self._work: Future[Any] | None = None
        self.reads = reads  # Until it is done.

    def start(self, by: StrandRun | None) -> None:
        try:
            run: Any = self.unstarted.pop()()  # Atomic: of racing threads, one gets it.
        except IndexError:
            return
        work = self._work = run.future
        work.owners = [self]
        work.add_listener(self)
        if self.settle_state:  # Cancelled before there was work to stop.
            work.cancel()
        run.start(by)

    def run_once(self) -> None:
        self.start(None)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        settled = self.settle_as(source)
        self._work, self.reads = None, ()
        return self if settled else None

    def queued_so_far(self) -> Fence | None:
        return work.queued_so_far() if (work := self._work) else None

    def on_abandon(self) -> None:
        super().on_abandon()
        self.reads = ()
        for work in self.source_futures():
            work.cancel()

    def source_futures(self) -> Iterable[Future[Any]]:
        return filter(None, [self._work])


def note_host_waits(strand_run: StrandRun) -> None:
    """What this thread has waited for, as in a download, must hold on whichever goes on."""
    if strand_run.run.tracks_devices:
        strand_run.fence = record_fence((), strand_run.fence)


def _reads_of(captured: Sequence[Any]) -> list[Any]:
    """With what its pending forks and lazies read in their place, since they may return a view."""
    found = {id(value): value for value in captured}
    for future in futures_in(captured).found:
        maker = future.run if isinstance(future, RunFuture) else future
        # First, since they are let go once the future is done.
        reads = maker.reads if isinstance(maker, _BranchRun | _BlockLazy) else ()
        if reads and not future.settle_state:
            found.pop(id(future), None)
            found.update(zip(map(id, reads), reads, strict=True))
    return list(found.values())


def _prepare(
    branch: ForkPlan, creator: StrandRun, captured: Any, reads: Sequence[Any]
) -> Callable[[], _BranchRun]:
    run = creator.run
    creator.send_checks()
    note_host_waits(creator)
    # Drawn now, in program order, so that it does not matter when the block runs.
    random = run.seeds().spawn(1)[0] if branch.is_random else None
    origin = _Origin(run.scheduler, run.origin, run.scale, with_modes(copy_context()))
    return partial(_BranchRun, branch, origin, captured, reads, creator.fence, random)


def fork(branch: ForkPlan, strand_run: StrandRun, *captured: Any) -> Steps[Future[Any]]:
    reads = _reads_of(captured) if branch.notes_reads else ()
    run = _prepare(branch, strand_run, captured, reads)()
    future: Future[Any] = run.future
    run.start(strand_run, holds_parent=branch.conflicts or not branch.may_be_returned)
    if branch.conflicts:
        yield from until(run.ended, reason="a fork")
        strand_run.follow(run.ended.value())
    return future


def defer(branch: ForkPlan, strand_run: StrandRun, *captured: Any) -> Steps[Lazy[Any]]:
    reads = _reads_of(captured)  # A task may keep it, and start it at any time.
    return _BlockLazy(_prepare(branch, strand_run, captured, reads), reads)
    yield  # Only a generator is given the `StrandRun`.


def wait(strand_run: StrandRun, value: Any) -> Steps[Any]:
    if not isinstance(value, Future):  # A future given to a program arrives as its value.
        return value
    if strand_run.observer is not None:
        strand_run.observer.needs(value)
    note_host_waits(strand_run)
    if isinstance(value, _BlockLazy):
        strand_run.send_checks()
        value.start(strand_run)
    if strand_run.run.streams:
        value = value.for_device_run()
    yield from until(value, reason="a fork or lazy")
    strand_run.follow(value.fence)
    return value.value()
