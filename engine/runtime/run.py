"""One run of a program. Workers drive it themselves: there is no coordinator thread.

A run that has stopped still walks its remaining strands, and skips each. So it always reaches
its end exactly once, and only after every node that had started has returned.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from anabranch.devices import CPU, Device, faults
from anabranch.devices.backend import Array, Event, Lane
from anabranch.devices.checks import FlagCheck, collector
from anabranch.devices.errors import DeviceError
from anabranch.devices.fence import Fence, capture, device_arrays, join, latest
from anabranch.devices.lease import Lease
from anabranch.devices.lifetime import hold_until
from anabranch.devices.pool import pool_of
from anabranch.devices.stream import enter, leave
from anabranch.devices.threads import guarded
from anabranch.engine.compiler.memory import Demand, Footprint, Window
from anabranch.engine.compiler.strands import HAND_OFF_SECONDS, Strand
from anabranch.engine.ir.notes import blame, node_in_traceback, node_on_stack
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ops.evaluation import as_result
from anabranch.engine.ordering.limiter import Ticket
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.runtime.frames import Activation, Frame
from anabranch.engine.runtime.run_future import RunFuture, Unchecked
from anabranch.engine.runtime.scheduler import Core
from anabranch.engine.runtime.waits import Steps, Wait, unwrapped
from anabranch.engine.threads.workers import Activity
from anabranch.futures import Future
from anabranch.futures.dependencies import hurry
from anabranch.futures.dispatch import ThreadState, local
from anabranch.futures.failure import failure_of_device, forget_relays
from anabranch.futures.future import FAILED, landing_of

if TYPE_CHECKING:
    from anabranch.engine.compiler.planner import Plan
    from anabranch.engine.ir.task import Turnstile
    from anabranch.engine.ordering.access import Access
    from anabranch.engine.ordering.places import Place
    from anabranch.engine.ordering.turns import Turn
    from anabranch.engine.programs.program import Program

_OUTSIDE_ANY_FRAME = Strand(CPU, [])
_MAX_UNSENT_CHECKS = 256  # Each keeps its flags, and nested loops make them without bound.


class _Summons(weakref.ref["Run"]):
    """A job in the workers' queue. It may stay there long after its run has ended."""

    __slots__ = ()

    def __call__(self) -> None:
        if (run := super().__call__()) is not None:
            run._drive()


class Run:
    """Schedules the strands of a run. A subclass says how it begins."""

    access: Access | None = None  # Its use of memory, or that of the run that waits for it.

    def __init__(self, core: Core, origin: Fence | None, context: Context) -> None:
        self.core = core
        self.recorder = core.recorder
        self.future: Any = RunFuture(self)
        self.stopped = self.is_urgent = False
        self.origin = origin
        self.tracks_devices = origin is not None
        self.sizes: Mapping[Symbol, int] = {}
        self.scale = 1.0
        self.place: Place | None = None
        self.turns: dict[Turnstile, Turn] = {}
        self.input_futures: list[Future[Any]] = []
        self.lanes: dict[Device, list[Lane]] = {}
        self.leases: dict[Lease, None] = {}  # Of the tasks that are under way.
        self.trips_ahead: deque[Fence] = deque()  # Of its loops, for the device to catch up with.
        self.waits: dict[Wait, None] = {}
        self.threads: dict[ThreadState, None] = {}  # Those that are working on it.
        self._context = context
        self._cheap: deque[Activation] = deque()
        self._costly: deque[Activation] = deque()  # Worth waking another worker for.
        self._summons = _Summons(self)
        self._help_is_coming = False
        self._has_begun = False
        self._unannounced: list[Future[Any]] = []
        self._windows: dict[Window, None] = {}
        self._demands: dict[Footprint, Demand] = {}
        self._tickets: list[Ticket] = []
        self._kept: list[Any] = []  # What must outlive its device work.
        self._results: Sequence[Any] = ()
        self._events: tuple[Event, ...] = ()
        self._after: Fence | None = None  # The device work that it began behind.
        self._events_lock = guarded(threading.Lock())

    def seeds(self) -> Any:
        raise NotImplementedError

    def program(self) -> Program | None:
        """The program, unless this runs only a block of one."""
        return None

    def require_whole_state(self) -> None:
        """Called when its turn at an ordered task has come."""

    def note_call(self, turnstile: Turnstile) -> None:
        """A call of an ordered task has returned."""

    def pass_turn(self, turnstile: Turnstile, work: Fence | None) -> None:
        """Its last call of an ordered task has returned."""
        self.turns[turnstile].end(work)

    def _begin(
        self, steps_of: Callable[[Activation], Steps[None]], devices: Iterable[Device]
    ) -> None:
        """Hand the run to the workers. Its first steps end by calling `_run_plan`."""
        if self._has_begun:  # It is called again if Ctrl-C cuts it short.
            self._post()
            return
        if self.recorder is not None:
            self.recorder.watch_run(self)
        for device in devices:
            faults.watch(device, self.future)
            self.future.unchecked = self.future.unchecked or Unchecked(self.future)
        root = Activation(self, None, _OUTSIDE_ANY_FRAME)  # type: ignore[arg-type]
        root.context, root.steps = self._context.copy(), steps_of(root)
        self._has_begun = True
        self._costly.append(root)
        self._post()

    def _run_plan(
        self, plan: Plan, streams: Mapping[Device, int], inputs: list[Any], root: Activation
    ) -> Steps[None]:
        """Run `plan` after `root.fence`. This empties `inputs`, so that they can be freed early."""
        self._after = root.fence
        for device, count in streams.items():
            self.lanes[device] = pool_of(device).take(
                count, root.fence.events if root.fence else ()
            )
        if streams:
            self._kept += device_arrays(inputs)
        frame = Frame(plan, inputs, root)
        inputs.clear()
        yield frame
        root.send_checks()
        self._results = [as_result(frame.results())]

    def _wind_up(self, root: Activation) -> Fence | None:
        """Called once, when no node is running and none will. Returns all of the device work."""
        future, core = self.future, self.core
        work = self._all_work(root.fence)
        future._cover(work)
        for device, lanes in self.lanes.items():
            pool_of(device).give_back(lanes)
        for event in self._events:
            hold_until(event, self._kept)
        # Before the future completes, so that its reader finds the run's place free.
        if work is not None or self._tickets:
            core.activity.begin()
            (work or Fence()).notify(partial(_release, self._tickets, work, core.activity))
        if self._results and future._succeed(self._results[0], work):
            self._settled(future)
            unchecked = future.unchecked
            if unchecked and not future._state and unchecked.offer(self._results[0], work):
                self._settled(unchecked)
        # After it, so that a run which is to get this one's result is known to use that memory.
        self._pass_on(work)
        self.future = future.run = None
        self._kept, self._results, self.input_futures = [], (), []
        core.forget_once_done(future)
        return work

    def note_work(self, fence: Fence) -> None:
        """Hear of work that a task has queued on streams other than the run's."""
        with self._events_lock:
            self._events = latest([*self._events, *fence.events])
            self._after = (self._after or Fence()).with_scope(fence.scope)

    def _pass_on(self, work: Fence | None) -> None:
        if self.place:
            self.place.give_up(work)

    # Stopping

    def stop(self) -> None:
        self.stopped = True
        for wait in list(self.waits):
            wait.interrupt()
        if self._windows:  # On a worker, where Ctrl-C cannot lose what they held back.
            self.core.post_clean_up(self._open_windows)
        if self._cheap or self._costly:
            self._post()

    def _open_windows(self) -> None:
        for window in list(self._windows):
            for activation in window.open():
                self._resume(activation)

    def queued_so_far(self) -> Fence | None:
        """For the reader of a run that ends early, who may go on to change its inputs."""
        try:
            events = [
                lane.record_or_finish() for lanes in list(self.lanes.values()) for lane in lanes
            ]
        except Exception:  # The device has failed.
            return None
        # Tasks first: one that ends meanwhile has added its work to the run's own by then.
        in_tasks = [lease.so_far() for lease in list(self.leases)]
        own = (self._after or Fence()).with_scope(self.lanes).order_only([*events, *self._events])
        work = join([own, *in_tasks])
        return work if work and work.events else None

    def _settled(self, future: Future[Any]) -> None:
        """Callbacks run once this worker has done its part for the run: they may block."""
        self._unannounced.append(future)

    def _fail(self, error: BaseException, is_verdict: bool = False) -> None:
        node, error = node_in_traceback(error), unwrapped(error)
        blame(error, node or node_in_traceback(error))
        forget_relays(error)
        future, queued = self.future, self.queued_so_far()
        # That has asked the devices. To the launch that met it, a fault is CuPy's own error.
        if fault := next(filter(None, map(faults.failed.get, list(self.lanes))), None):
            settled = future._fail(error if isinstance(error, DeviceError) else fault, queued)
        elif is_verdict:  # Other runs may have inherited the check. Reading one of them is enough.
            settled = future._settle(FAILED, failure_of_device(error), queued)
        else:
            settled = future._fail_own(error, queued)
        if settled:
            self._settled(future)
        self.stop()

    # Driving

    def hurry(self) -> None:
        was_urgent, self.is_urgent = self.is_urgent, True
        if not was_urgent and (self._cheap or self._costly):
            self._post()

    def _post(self) -> None:
        if self.stopped:
            self.core.post_clean_up(self._summons)
        else:
            self.core.workers.post(self._summons, self.is_urgent)

    def _resume(self, activation: Activation) -> None:
        """Queue an activation from outside `_drive`."""
        if activation.wait is not None:
            del self.waits[activation.wait]
            activation.wait = None
        self._costly.append(activation)
        self._post()

    def _drive(self) -> None:
        """Run whatever is ready, keeping the most urgent strand and offering the others."""
        self._help_is_coming = False
        thread, cheap, costly = local.thread, self._cheap, self._costly
        thread.work, self.threads[thread] = self.future, None
        while cheap or costly:
            try:
                activation = cheap.pop() if cheap else costly.pop()
            except IndexError:
                continue  # Another worker took it.
            if costly and not cheap and not self._help_is_coming:
                self._help_is_coming = True
                self.core.workers.post(self._summons, self.is_urgent)
            self._advance(activation)
        thread.work = None
        del self.threads[thread]
        while self._unannounced:
            try:
                self._unannounced.pop()._announce(True)
            except IndexError:
                return

    def _drive_blocking(self, activation: Activation) -> None:
        thread = local.thread
        thread.work, self.threads[thread] = self.future, None
        self._advance(activation)
        thread.work = None
        del self.threads[thread]
        if self.stopped:
            self._drive()

    def _advance(self, activation: Activation) -> None:
        request = None
        try:
            if self.stopped:
                if activation.steps is not None:
                    activation.steps.close()
            elif activation.strand.device is CPU:
                request = self._step(activation)
            else:
                request = self._step_on_stream(activation)
            if request is not None and self.tracks_devices:  # It may resume on another thread.
                activation.fence = capture((), activation.fence)
        except BaseException as error:
            request = None
            # A value that has failed its check is wrong, and may well have caused this.
            verdict = self._failed_check(activation)
            self._fail(verdict or error, is_verdict=verdict is not None)
        if request is None:
            self._finish(activation)
        elif isinstance(request, Wait):
            self._park(activation, request)
        elif isinstance(request, Frame):
            self._open(request)
        elif request is self.core.workers:
            self._resume(activation)
        else:
            request.post(partial(self._drive_blocking, activation), self.is_urgent)

    def _failed_check(self, activation: Activation) -> BaseException | None:
        checks = activation.fence.checks if activation.fence else ()
        known = [check.verdict() for check in checks if Fence(check.events).has_passed()]
        with self._events_lock, contextlib.suppress(Exception):  # The device may have failed.
            known += [check.known_error() for check in activation.unsent]
        return next(filter(None, known), None)

    def _step(self, activation: Activation, function: Callable[..., Any] | None = None) -> Any:
        """Run a strand to its end and return None, or to a pause and return what it asks for.

        A profile passes a `function` that stands in for the strand's own.
        """
        context = activation.context
        if context is None:
            strand, frame = activation.strand, activation.frame
            context = activation.context = self._context.copy()
            if self.tracks_devices and activation.lane is None:
                frame.hand_on(strand.after, activation)
            if activation.fence is not None:
                activation.fence.accept_hand_offs()
            steps = context.run(function or strand.function, frame.slots, activation)
            if not strand.suspends:
                return None
            activation.steps = steps
        elif activation.fence is not None:
            activation.fence.accept_hand_offs()  # It may be on another thread now.
        return context.run(next, activation.steps, None)

    def _step_on_stream(self, activation: Activation) -> Any:
        strand, frame = activation.strand, activation.frame
        if activation.lane is None:
            activation.lane = self.lanes[strand.device][strand.stream]
            frame.hand_on(strand.after, activation)
            activation.borrowed = device_arrays([frame.slots[slot] for slot in strand.borrows])
            if activation.fence is not None:
                activation.wait_on_stream(activation.fence)
        enter(activation.lane)
        collector.collect = partial(_defer_check, activation)
        try:
            return self._step(activation)
        finally:
            collector.collect = None
            leave()

    def _park(self, activation: Activation, wait: Wait) -> None:
        def resume() -> None:
            if activation.wait is wait:
                self._resume(activation)
            else:  # Ctrl-C came between queuing it and telling a worker.
                self._post()

        activation.wait = wait
        self.waits[wait] = None
        wait.start(resume, self.core.activity)
        if self.stopped:  # It stopped before there was a wait to interrupt.
            wait.interrupt()
        elif self.is_urgent:
            hurry(wait.future)

    def demand(self, footprint: Footprint) -> Demand:
        if footprint not in self._demands:
            self._demands[footprint] = footprint.measure(self.sizes, self.scale)
        return self._demands[footprint]

    def _open(self, frame: Frame) -> None:
        if footprint := frame.plan.footprint:
            # A nested block was granted only what it needs with one branch running at a time.
            demand = self.demand(footprint)
            room = footprint.limit if footprint.is_outermost else demand.serial_peak
            frame.window = Window(demand, room)
            self._windows[frame.window] = None
            if self.stopped:
                frame.window.open()
        if not frame.plan.strands:
            self._cheap.append(frame.owner)
        for strand in frame.plan.roots:
            self._make_ready(frame, strand)

    def _make_ready(self, frame: Frame, strand: Strand) -> None:
        activation = Activation(self, frame, strand)
        if frame.window is None or frame.window.admits(activation):
            is_costly = strand.is_opaque or strand.seconds(self.scale) >= HAND_OFF_SECONDS
            (self._costly if is_costly else self._cheap).append(activation)

    # Finishing

    def _finish(self, activation: Activation) -> None:
        strand, frame = activation.strand, activation.frame
        activation.steps = None
        if strand is _OUTSIDE_ANY_FRAME:
            self._wind_up(activation)
            return
        event = None
        if self.tracks_devices:
            try:
                event = self._record(activation)
            except Exception as error:
                self._fail(error)
        counters = frame.counters
        for slot, counter in strand.releases:
            if not counters[counter].pop():
                frame.slots[slot] = None
        if frame.window:
            self._retire(frame, strand, event)
        for successor in strand.successors:
            if successor.join < 0 or not counters[successor.join].pop():
                self._make_ready(frame, successor)
        if not strand.successors and not frame.leaves.pop():
            self._close(frame)

    def _record(self, activation: Activation) -> Event | None:
        """Leave successors an event to wait for, and hold what was borrowed until it fires."""
        fence, lane, event = activation.fence, activation.lane, None
        if lane is not None:
            event = lane.record()
            event._inherited = activation.strand.has_heir
            if activation.borrowed:
                hold_until(event, activation.borrowed)
                activation.borrowed = []
            with self._events_lock:
                self._events = latest([*self._events, event])
            fence = fence or Fence()
            kind = lane.device.kind
            unimplied = [other for other in fence.events if other._source.device.kind != kind]
            fence = fence.without_arrays().but(events=[event, *unimplied])
        if activation.strand.is_opaque or activation.strand.suspends:  # Either may have waited.
            fence = capture((), fence)
        activation.frame.fences[activation.strand] = fence
        if activation.unsent:
            activation.frame.unsent[activation.strand] = activation.unsent
        return event

    def _retire(self, frame: Frame, strand: Strand, event: Event | None) -> None:
        """A strand's memory counts until its device work has finished."""
        window, activity = frame.window, self.core.activity
        assert window is not None

        def fired(error: BaseException | None) -> None:
            for activation in reversed(window.retire(strand)):
                self._resume(activation)
            activity.end()

        activity.begin()
        if event is None:
            fired(None)
        else:
            event._notify(fired)

    def _close(self, frame: Frame) -> None:
        owner = frame.owner
        if self.tracks_devices and not self.stopped:
            try:
                frame.hand_on(frame.plan.leaves, owner)
            except Exception as error:
                self._fail(error)
        if frame.window:
            self._windows.pop(frame.window, None)
            if owner.frame is not None and owner.fence is not None and not self.stopped:
                # Or a loop would run ahead of the device, holding every trip's values.
                self._park(owner, Wait(landing_of(owner.fence), is_sure=True))
                return
        self._cheap.append(owner)

    def _all_work(self, after: Fence | None) -> Fence | None:
        """`after`, with the last event of every stream that the run has used."""
        if not self._events:
            return after
        after, before = (after or Fence()).without_arrays(), self._after or Fence()
        # Its own events come later, but do not tell of a fault on another device.
        foreign = [e for e in before.events if e._source.device not in self.lanes]
        unfinished = [event for event in foreign if not event._has_passed()]
        events = latest([*after.events, *unfinished, *self._events])
        return after.but(events=events, scope=after.scope.union(before.scope, self.lanes))


def _release(
    tickets: list[Ticket], work: Fence | None, activity: Activity, error: BaseException | None
) -> None:
    for ticket in tickets:
        if work is not None:
            ticket.gate.finished.add(work)
        exclusively(partial(ticket.gate.leave, ticket))
    activity.end()


def _defer_check(activation: Activation, flags: Array, error: Exception) -> None:
    blame(error, node_on_stack(sys._getframe()))
    activation.unsent += (FlagCheck(flags, error),)
    if len(activation.unsent) >= _MAX_UNSENT_CHECKS:
        activation.send_checks()
