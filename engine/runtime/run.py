"""One run of a program. Workers drive it themselves: there is no coordinator thread.

A run that has stopped still walks its remaining strands, and skips each. So it always reaches
its end exactly once, and only after every node that had started has returned.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context
from functools import partial
from types import MappingProxyType
from typing import Any

from anabranch.devices import CPU, Device, faults
from anabranch.devices.backend import Event
from anabranch.devices.checks import collector
from anabranch.devices.errors import DeviceError
from anabranch.devices.fence import Fence, device_arrays, record_fence
from anabranch.devices.stream import enter, leave
from anabranch.engine.ir.notes import blame, node_in_traceback
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.access import Access
from anabranch.engine.ordering.limiter import Ticket
from anabranch.engine.ordering.places import Place
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.turns import Turn
from anabranch.engine.ordering.wait import Steps, Wait
from anabranch.engine.runtime.device_work import DeviceWork, defer_check
from anabranch.engine.runtime.frames import Frame, StrandRun
from anabranch.engine.runtime.memory import Demand, MemoryBudget, MemoryNeeds
from anabranch.engine.runtime.observer import RunObserver
from anabranch.engine.runtime.plan import HAND_OFF_SECONDS, Plan, Strand
from anabranch.engine.runtime.run_future import RunFuture
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.runtime.waits import unwrapped
from anabranch.engine.threads.workers import WorkCounter
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    FAILED,
    ThreadState,
    completion_of,
    current_priority,
    drop_internal_frames,
    failure_of_device,
    local,
    priorities_in_use,
)

_OUTSIDE_ANY_FRAME = Strand(CPU, [])


class _DriveJob(weakref.ref["Run"]):
    """A job in the workers' queue. It may stay there long after its run has ended."""

    __slots__ = ()

    def __call__(self) -> None:
        if (run := super().__call__()) is not None:
            run._drive()


class Run(DeviceWork):
    """Schedules the strands of a run. A subclass gives `begin` the steps that lead up to them."""

    access: Access | None = None  # Its use of memory, or that of the run that waits for it.
    # Defaults, which a subclass may replace.
    sizes: Mapping[Symbol, int] = MappingProxyType({})
    scale = 1.0
    place: Place | None = None
    turns: Mapping[Turnstile, Turn] = MappingProxyType({})
    input_futures: Sequence[Future[Any]] = ()
    results: Sequence[Any] = ()

    def __init__(self, scheduler: Scheduler, origin: Fence | None, context: Context) -> None:
        DeviceWork.__init__(self, origin)
        self.scheduler = scheduler
        self.observer = scheduler.observer
        self._observed_by: RunObserver | None = None
        self.future: Any = RunFuture(self)
        self.work_priority = self.future.work_priority = current_priority.get()
        self.stopped = self.is_expedited = False
        self.waits: dict[Wait, None] = {}
        self.threads: dict[ThreadState, None] = {}  # Those that are working on it.
        self.context = context
        self._cheap: deque[StrandRun] = deque()
        self._costly: deque[StrandRun] = deque()  # Worth waking another worker for.
        self._blocking: list[StrandRun] = []  # Waiting for a thread for blocking tasks.
        self._drive_job = _DriveJob(self)
        self._help_is_coming = False
        self._has_begun = False
        self._unannounced: list[Future[Any]] = []
        self._budgets: dict[MemoryBudget[StrandRun], None] = {}
        self._demands: dict[MemoryNeeds, Demand] = {}
        self.tickets: list[Ticket] = []

    def seeds(self) -> Any:
        raise NotImplementedError

    def require_whole_state(self) -> None:
        """Called when its turn at an ordered task has come."""

    def note_call(self, turnstile: Turnstile) -> None:
        """A call of an ordered task has returned."""

    def pass_turn(self, turnstile: Turnstile, work: Fence | None) -> None:
        """Its last call of an ordered task has returned."""
        self.turns[turnstile].end(work)

    def begin(
        self,
        steps_of: Callable[[StrandRun], Steps[None]],
        devices: Iterable[Device],
        plan: Plan | None = None,
    ) -> None:
        """Hand the run to the workers. Its first steps end by calling `run_plan`.

        `plan` is that of a whole program, by which an observer tells the programs apart.
        """
        if self._has_begun:  # It is called again if Ctrl-C cuts it short.
            self._post()
            return
        if self.observer is not None and self._observed_by is None:
            self._observed_by = self.observer.run_submitted(self.future, plan, self.input_futures)
        for device in devices:
            faults.watch(device, self.future)
            self.future.offer_unchecked()
        root = StrandRun(self, None, _OUTSIDE_ANY_FRAME)  # type: ignore[arg-type]
        root.context, root.steps = self.context.copy(), steps_of(root)
        root.observer = self._observed_by
        self._has_begun = True
        self._costly.append(root)
        self._post()

    def run_plan(
        self, plan: Plan, streams: Mapping[Device, int], inputs: list[Any], root: StrandRun
    ) -> Steps[None]:
        """Run `plan` after `root.fence`. This empties `inputs`, so that they can be freed early."""
        self._after = root.fence
        if priorities_in_use:  # It picks the streams, and may have been raised since `begin`.
            current_priority.set(self.work_priority)
        if streams:
            for device, count in streams.items():
                self._take_streams(device, count)
            self.kept += device_arrays(inputs)
        frame = Frame(plan, inputs, root)
        inputs.clear()
        yield frame
        if root.unsent:
            root.send_checks()
        self.results = [as_result(frame.results())]

    def wind_up(self, root: StrandRun) -> Fence | None:
        """Called once, when no node is running and none will. Returns all of the device work."""
        future, scheduler = self.future, self.scheduler
        if self._observed_by is not None:
            self._observed_by.settles(future.settle_state)
        work = self._all_work(root.fence) if self._events else root.fence
        future.cover(work)
        if self.streams or self.kept:
            self._give_back()
        # Before the future completes, so that its reader finds the run's place free.
        self.let_go(work)
        if work is not None or self.tickets:
            scheduler.counter.begin()
            (work or Fence()).notify(partial(_release, self.tickets, work, scheduler.counter))
        if self.results and future.settle_value(self.results[0], work):
            self.announce_later(future)
            unchecked = future.unchecked
            if unchecked and not future.settle_state and unchecked.offer(self.results[0], work):
                self.announce_later(unchecked)
        # After it, so that a run which is to get this one's result is known to use that memory.
        if self.place:
            self.place.give_up(work)
        self.future = future.run = None
        self.results = self.input_futures = ()
        scheduler.forget_once_done(future)
        return work

    def let_go(self, work: Fence | None) -> None:
        """Called in `wind_up`, before anybody has its result."""

    # Stopping

    def stop(self) -> None:
        if self._observed_by is not None and (future := self.future) is not None:
            self._observed_by.settles(future.settle_state)
        self.stopped = True
        for wait in list(self.waits):
            wait.interrupt()
        if self._budgets:  # On a worker, where Ctrl-C cannot lose what they held back.
            self.scheduler.post_clean_up(self._open_budgets)
        if self._cheap or self._costly:
            self._post()

    def _open_budgets(self) -> None:
        for budget in list(self._budgets):
            for strand_run in budget.open():
                self._resume(strand_run)

    def announce_later(self, future: Future[Any]) -> None:
        """Callbacks run once this worker has done its part for the run: they may block."""
        self._unannounced.append(future)

    def _fail(self, error: BaseException, is_verdict: bool = False) -> None:
        if self._observed_by is not None:
            self._observed_by.failed(error)
        node, error = node_in_traceback(error), unwrapped(error)
        blame(error, node or node_in_traceback(error))
        drop_internal_frames(error)
        future, queued = self.future, self.queued_so_far()
        # That has asked the devices. To the launch that met it, a fault is CuPy's own error.
        if fault := next(filter(None, map(faults.failed.get, list(self.streams))), None):
            settled = future.settle_error(
                error if isinstance(error, DeviceError) else fault, queued
            )
        elif is_verdict:  # Other runs may have inherited the check. Reading one of them is enough.
            settled = future.settle_with(FAILED, failure_of_device(error), queued)
        else:
            settled = future.settle_own_error(error, queued)
        if settled:
            self.announce_later(future)
        self.stop()

    # Driving

    def expedite(self) -> None:
        if self._observed_by is not None:
            self._observed_by.expedited()
        was_expedited, self.is_expedited = self.is_expedited, True
        if not was_expedited and (self._cheap or self._costly):
            self._post()

    def promote(self, level: int) -> None:
        """Its strands that have yet to start, and all that they submit, take this priority."""
        context = self.context.copy()
        context.run(current_priority.set, level)
        self.context, self.work_priority = context, level
        if self._cheap or self._costly:
            self._post()
        for _ in range(len(self._blocking)):
            self._post_blocking()

    def _post_blocking(self) -> None:
        workers = self.scheduler.blocking_workers
        workers.post(self._drive_blocking, self.is_expedited, self.work_priority)

    def _post(self) -> None:
        if self.stopped:
            self.scheduler.post_clean_up(self._drive_job)
        else:
            self.scheduler.workers.post(self._drive_job, self.is_expedited, self.work_priority)

    def _resume(self, strand_run: StrandRun) -> None:
        """Queue a strand from outside `_drive`."""
        if strand_run.observer is not None:
            strand_run.observer.woken()
        if strand_run.wait is not None:
            del self.waits[strand_run.wait]
            strand_run.wait = None
        self._costly.append(strand_run)
        self._post()

    def _drive(self) -> None:
        """Run whatever is ready, keeping the most urgent strand and offering the others."""
        self._help_is_coming = False
        thread, cheap, costly = local.thread, self._cheap, self._costly
        thread.work, self.threads[thread] = self.future, None
        while cheap or costly:
            try:
                strand_run = cheap.pop() if cheap else costly.pop()
            except IndexError:
                continue  # Another worker took it.
            if costly and not cheap and not self._help_is_coming:
                self._help_is_coming = True
                self.scheduler.workers.post(self._drive_job, self.is_expedited, self.work_priority)
            self._advance(strand_run)
            if priorities_in_use and (cheap or costly) and self.must_give_way():
                self._post()
                break
        thread.work = None
        del self.threads[thread]
        while self._unannounced:
            try:
                self._unannounced.pop().announce(True)
            except IndexError:
                return

    def must_give_way(self) -> bool:
        """Between two strands: whether more urgent work is waiting for this worker."""
        return not self.stopped and self.scheduler.workers.has_more_urgent(self.work_priority)

    def _drive_blocking(self) -> None:
        try:
            strand_run = self._blocking.pop(0)
        except IndexError:  # A run that was promoted is in the queue twice.
            return
        thread = local.thread
        thread.work, self.threads[thread] = self.future, None
        self._advance(strand_run)
        thread.work = None
        del self.threads[thread]
        if self.stopped:
            self._drive()

    def _advance(self, strand_run: StrandRun) -> None:
        request = None
        try:
            if self.stopped:
                if strand_run.steps is not None:
                    strand_run.steps.close()
            elif strand_run.strand.device is not CPU:
                request = self._step_on_stream(strand_run)
            elif strand_run.observer is None:
                request = self._step(strand_run)
            else:
                request = strand_run.observer.step(partial(self._step, strand_run), None)
            if request is not None and self.tracks_devices:  # It may resume on another thread.
                strand_run.fence = record_fence((), strand_run.fence)
        except BaseException as error:
            request = None
            # A value that has failed its check is wrong, and may well have caused this.
            verdict = self._failed_check(strand_run)
            self._fail(verdict or error, is_verdict=verdict is not None)
        if request is None:
            self._finish(strand_run)
        elif isinstance(request, Wait):
            self._park(strand_run, request)
        elif isinstance(request, Frame):
            self._open(request)
        elif request is self.scheduler.workers:
            self._resume(strand_run)
        else:
            self._blocking.append(strand_run)
            self._post_blocking()

    def _step(self, strand_run: StrandRun, function: Callable[..., Any] | None = None) -> Any:
        """Run a strand to its end and return None, or to a pause and return what it asks for.

        An observer passes a `function` that stands in for the strand's own.
        """
        context = strand_run.context
        if context is None:
            strand, frame = strand_run.strand, strand_run.frame
            context = strand_run.context = self.context.copy()
            if self.tracks_devices and strand_run.stream is None:
                frame.hand_on(strand.after, strand_run)
            if strand_run.fence is not None:
                strand_run.fence.accept_hand_offs()
            steps = context.run(function or strand.function, frame.slots, strand_run)
            if not strand.suspends:
                return None
            strand_run.steps = steps
        elif strand_run.fence is not None:
            strand_run.fence.accept_hand_offs()  # It may be on another thread now.
        return context.run(next, strand_run.steps, None)

    def _step_on_stream(self, strand_run: StrandRun) -> Any:
        strand, frame = strand_run.strand, strand_run.frame
        if strand_run.stream is None:
            strand_run.stream = self.streams[strand.device][strand.stream]
            frame.hand_on(strand.after, strand_run)
            strand_run.borrowed = device_arrays([frame.slots[slot] for slot in strand.borrows])
            if strand_run.fence is not None:
                strand_run.wait_on_stream(strand_run.fence)
        enter(strand_run.stream)
        collector.collect = partial(defer_check, strand_run)
        try:
            if strand_run.observer is None:
                return self._step(strand_run)
            return strand_run.observer.step(partial(self._step, strand_run), strand_run.stream)
        finally:
            collector.collect = None
            leave()

    def _park(self, strand_run: StrandRun, wait: Wait) -> None:
        def resume() -> None:
            if strand_run.wait is wait:
                self._resume(strand_run)
            else:  # Ctrl-C came between queuing it and telling a worker.
                self._post()

        strand_run.wait = wait
        self.waits[wait] = None
        wait.start(resume, self.scheduler.counter, self)

    def demand(self, footprint: MemoryNeeds) -> Demand:
        if footprint not in self._demands:
            self._demands[footprint] = footprint.measure(self.sizes, self.scale)
        return self._demands[footprint]

    def _open(self, frame: Frame) -> None:
        if frame.owner.observer is not None:
            frame.observer = frame.owner.observer.frame_opened()
        if footprint := frame.plan.footprint:
            # A nested block was granted only what it needs with one branch running at a time.
            demand = self.demand(footprint)
            room = footprint.limit if footprint.is_outermost else demand.serial_peak
            frame.budget = MemoryBudget(demand, room)
            self._budgets[frame.budget] = None
            if self.stopped:
                frame.budget.open()
        if not frame.plan.strands:
            self._cheap.append(frame.owner)
        for strand in frame.plan.roots:
            self._make_ready(frame, strand)

    def _make_ready(self, frame: Frame, strand: Strand) -> None:
        strand_run = StrandRun(self, frame, strand)
        if frame.observer is not None and not self.stopped:
            strand_run.observer = frame.observer.strand_ready(strand)
        if frame.budget is None or frame.budget.admits(strand.index, strand_run):
            is_costly = strand.is_opaque or strand.seconds(self.scale) >= HAND_OFF_SECONDS
            (self._costly if is_costly else self._cheap).append(strand_run)

    # Finishing

    def _finish(self, strand_run: StrandRun) -> None:
        strand, frame = strand_run.strand, strand_run.frame
        if strand_run.observer is not None:
            strand_run.observer.finished()
        strand_run.steps = None
        if strand is _OUTSIDE_ANY_FRAME:
            self.wind_up(strand_run)
            return
        event = None
        if self.tracks_devices:
            try:
                event = self._record(strand_run)
            except Exception as error:
                self._fail(error)
        counters = frame.counters
        for slot, counter in strand.releases:
            if not counters[counter].pop():
                frame.slots[slot] = None
        if frame.budget:
            self._retire(frame, strand, event)
        for successor in strand.successors:
            if successor.join < 0 or not counters[successor.join].pop():
                self._make_ready(frame, successor)
        if not strand.successors and not frame.leaves.pop():
            self._close(frame)

    def _retire(self, frame: Frame, strand: Strand, event: Event | None) -> None:
        """A strand's memory counts until its device work has finished."""
        budget, counter = frame.budget, self.scheduler.counter
        assert budget is not None

        def fired(error: BaseException | None) -> None:
            for strand_run in reversed(budget.retire(strand.index)):
                self._resume(strand_run)
            counter.end()

        counter.begin()
        if event is None:
            fired(None)
        else:
            event.notify(fired)

    def _close(self, frame: Frame) -> None:
        owner = frame.owner
        if frame.observer is not None:
            frame.observer.closed(frame.plan.leaves)
        if self.tracks_devices and not self.stopped:
            try:
                frame.hand_on(frame.plan.leaves, owner)
            except Exception as error:
                self._fail(error)
        if frame.budget:
            self._budgets.pop(frame.budget, None)
            if owner.frame is not None and owner.fence is not None and not self.stopped:
                # Or a loop would run ahead of the device, holding every trip's values.
                self._park(owner, Wait(completion_of(owner.fence), is_sure=True))
                return
        self._cheap.append(owner)


def _release(
    tickets: list[Ticket], work: Fence | None, counter: WorkCounter, error: BaseException | None
) -> None:
    for ticket in tickets:
        if work is not None:
            ticket.limiter.finished.add(work)
        exclusively(partial(ticket.limiter.leave, ticket))
    counter.end()
