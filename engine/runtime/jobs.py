"""One call of `Engine.submit`."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from sys import modules
from types import FunctionType, MethodType
from typing import Any

from numpy import ndarray

from anabranch.devices import CPU, Device, device_of, faults
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, host_work_since, origin_here, with_origin
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import ARRAY_LIBRARY, has_streams, own_streams
from anabranch.devices.stream import current_backend_stream
from anabranch.devices.structure import ATOMS, Leaves, map_leaves
from anabranch.devices.transfer import bring
from anabranch.engine.errors import InputError
from anabranch.engine.ir.task import Task, bound
from anabranch.engine.ordering.access import Access, enclosing
from anabranch.engine.ordering.places import Place, await_inputs
from anabranch.engine.ordering.wait import Steps, Wait
from anabranch.engine.runtime.arguments import PLAIN, futures_in, with_values
from anabranch.engine.runtime.ledger import accepted_by
from anabranch.engine.runtime.observer import JobObserver
from anabranch.engine.runtime.scheduler import Scheduler, Work
from anabranch.engine.runtime.waits import (
    device_done,
    download,
    finish,
    is_coroutine_function,
    is_deferred,
    unwrapped,
)
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    FAILED,
    PENDING,
    SUCCEEDED,
    CoroutineEnd,
    claim_slot,
    current_priority,
    discard,
    end_callbacks,
    follow,
    local,
    note_end,
    priorities_in_use,
)

# Now, since a child that is forked during another thread's import can never import that module.
backend_of(CPU)


class Job(Work):
    """A plain function of plain arguments is just called. Anything else runs as `_steps`."""

    __slots__ = (
        *claim_slot("_queued"),
        *claim_slot("_uncounted"),
        "_call",
        "_context",
        "_coroutine_end",
        "_scheduler",
        "_given",
        "_has_begun",
        "_inputs",
        "is_expedited",
        "_lease",
        "_ledger",
        "_observer",
        "_place",
        "runner_thread",
        "_steps",
        "_wait",
        "_was_called",
        "_workers",
        "writes_ended",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        origin: Fence | None = None,
        may_refuse: bool = False,
    ) -> None:
        # Future.__init__, written out because this is on the path of every submit.
        self.unclaimed = True
        self.settle_state = PENDING
        self.done_listeners = {}
        self.fence = self.device_bound = None

        self._scheduler = scheduler
        ledger = self._ledger = scheduler.ledger
        self.work_priority = context.run(current_priority.get) if priorities_in_use else 0
        self._context: Any = context
        if type(fn) is MethodType:
            fn = bound(fn)
        is_async = (
            fn.__code__.co_flags & inspect.CO_COROUTINE
            if type(fn) is FunctionType
            else is_coroutine_function(fn)
        )
        workers = self._workers = scheduler.coroutine_workers if is_async else scheduler.workers
        self._call: Any = (fn, args, kwargs)
        self.is_expedited = False
        self.runner_thread = None
        self._steps: Steps[bool] | None = None
        self._wait: Wait | None = None
        self._place: Place | None = None
        self._lease: Lease | None = None
        self.writes_ended: Future[None] | None = None  # If it writes an argument.
        self._inputs: Leaves | None = None
        self._observer: JobObserver | None = None
        size = 0
        if kwargs or (args and not ATOMS.issuperset(map(type, args))):
            for value in (*args, *kwargs.values()):
                if type(value) is ndarray or (own_streams and device_of(value)):
                    size += getattr(value, "nbytes", 0)
            if kwargs or not PLAIN.issuperset(map(type, args)):
                inputs = futures_in((args, kwargs))
                self._inputs = inputs if inputs.found else None
        if not workers.threads:
            workers.require_thread()
        if (observer := scheduler.observer) is not None:
            self._observer = observer.job_submitted(self, fn, self.inputs())
        if self._inputs or type(fn) is Task or observer or own_streams or ARRAY_LIBRARY in modules:
            try:
                self._plan_steps(fn, (args, kwargs), origin)
            except Exception as refusal:  # No worker will see the job.
                if self._observer is not None:
                    self._observer.failed(refusal)
                raise
        is_queued = False
        try:
            ledger.queued[self] = size
            if scheduler.max_queued is not None and self._is_refused(may_refuse):
                return
            self._uncounted = True
            next(ledger.accepted)
            scheduler.pending[self] = None
            if scheduler.closing:  # Until then that is all that `register` comes to.
                scheduler.register(self)
            if self._place is None:
                is_queued = self._queued = True
                self._workers.post(self._advance, False, self.work_priority)
            else:
                self._place.take(all(map(Future.done, self.inputs())), self._begin)
        except BaseException:  # A worker must still wind it up, or its turn would never end.
            self.cancel()
            if not is_queued:
                self._begin(None)
            self._workers.post(self._advance)
            raise

    def _is_refused(self, may_refuse: bool) -> bool:
        """If so, it has failed and is wound up."""
        scheduler, ledger = self._scheduler, self._ledger
        self._context.run(accepted_by.set, ledger)
        if not may_refuse or scheduler.is_accepted_work():
            return False
        assert scheduler.max_queued is not None
        # Even a coroutine is refused by the workers' queue, since nothing that it submits will be.
        is_blocking = self._workers is scheduler.blocking_workers
        workers = self._workers if is_blocking else scheduler.workers
        if (refusal := ledger.refusal(scheduler.max_queued, workers)) is None:
            return False
        del ledger.queued[self]
        next(ledger.refused)
        self.settle_error(refusal)
        self._wind_up(True)
        return True

    def count_outcome(self) -> None:
        """Whoever first sees that it has ended counts it, so no reader of its result is ahead."""
        if state := self.settle_state:
            try:
                del self._uncounted
            except AttributeError:
                return
            next(self._ledger.ended[state])
            if state != SUCCEEDED:  # It may never have been called.
                self._ledger.queued.pop(self, None)

    def _plan_steps(self, fn: Callable[..., Any], arguments: Any, origin: Fence | None) -> None:
        self._given: Fence | None = None
        task = fn if isinstance(fn, Task) else None
        home = task.device if task else None
        backend_of(home or CPU)
        if task and home and task.op.writes:
            _require_written_at_home(task, home, *arguments)
        if task and task.blocking:
            self._workers = self._scheduler.blocking_workers
            self._workers.require_thread()
        if has_streams():
            given = self._given = arrays_of(arguments)
            origin = origin or origin_here(task.fn if task else fn)
            is_decided = not (self._inputs or given.arrays)  # Otherwise they may lie elsewhere.
            device = home or (origin.device if is_decided else None) or CPU
            for used in {*given.homes(), device} - {CPU}:
                faults.watch(used, self)
        if task and (task.turnstile or task.op.writes):
            access = _access_of(task, *arguments).hold_for(self) if task.op.writes else None
            if access:
                self.writes_ended = access.ended
                self._context.run(enclosing.set, access)
            self._place = Place(self, [task.turnstile] if task.turnstile else [], access)
        self._steps = self._run_in_steps(task, origin)

    def done(self) -> bool:
        if place := self._place:
            place.is_polled = True
        return self.settle_state != PENDING

    @property
    def stopped(self) -> bool:
        return self.settle_state != PENDING

    def inputs(self) -> list[Future[Any]]:
        return inputs.found if (inputs := self._inputs) else []

    def _begin(self, refusal: object) -> None:
        """If Ctrl-C cuts it short, it is called again."""
        if not hasattr(self, "_has_begun"):
            self._has_begun = self._queued = True
        self._post()

    def _post(self) -> None:
        if hasattr(self, "_queued"):
            self._workers.post(self._advance, self.is_expedited, self.work_priority)

    def _end_of(self, wait: Wait) -> None:
        if self._wait is wait:  # Or Ctrl-C came between marking it as queued and telling a worker.
            if self._observer is not None:
                self._observer.woken()
            self._wait, self._queued = None, True
        self._post()

    def on_expedite(self) -> None:
        if self._observer is not None:
            self._observer.expedited()
        if not self.is_expedited:
            self.is_expedited = True
            self._post()

    def on_promote(self, level: int) -> bool:
        if is_news := super().on_promote(level):
            self._post()
        return is_news

    def _advance(self) -> None:
        try:
            del self._queued  # An expedited or promoted job is in the queue twice.
        except AttributeError:
            return
        thread = self.runner_thread = local.thread
        thread.work, settled = self, False
        try:
            if not self.settle_state and self._steps is None:
                fn, args, kwargs = self._call
                self._ledger.queued.pop(self, None)
                result = self._context.run(fn, *args, **kwargs)
                if type(result) in PLAIN or not is_deferred(result):
                    settled = self.settle_value(result, host_work_since(0) if own_streams else None)
                else:
                    self._steps = self._finish(result)
                    if self.settle_state:  # Cancelled during the call, so no step will be taken.
                        discard(result)
            if self._steps is not None:
                if self._observer is None:
                    outcome = self._context.run(self._step)
                else:
                    outcome = self._context.run(self._observer.step, self._step)
                if isinstance(outcome, Wait):
                    # Outside the context, which the worker that resumes the job must enter.
                    if isinstance(outcome.future, CoroutineEnd):
                        self._coroutine_end = outcome.future
                    self._wait, self.runner_thread = outcome, None
                    if end_callbacks:
                        note_end(self)
                    outcome.start(partial(self._end_of, outcome), self._scheduler.counter, self)
                    return
                settled = outcome
        except BaseException as error:
            settled = self.settle_own_error(unwrapped(error), self._work_done())
        finally:
            if has_ended := self.settle_state != PENDING:
                self.count_outcome()  # While `statistics` can still find it by its thread.
            thread.work = None
        self._wind_up(has_ended)
        if settled and self.done_listeners:
            self.announce(True)
        del self  # An error's traceback keeps this frame.

    def _step(self) -> Any:
        """Run to the next wait and return it, or to the end and return whether it settled."""
        steps: Any = self._steps
        try:
            if self.settle_state:
                steps.close()
                return False
            return next(steps)
        except StopIteration as end:
            return end.value
        finally:
            del self

    def _wind_up(self, has_ended: bool) -> None:
        if self._observer is not None:
            self._observer.settles(self.settle_state)
            self._observer.finished()
        self._call = self._context = self._steps = self._inputs = self._given = None
        work_done = None
        if self._lease is not None:  # A future that it has returned may have added to it.
            work_done = merge_fences(f.order_only() for f in (self._lease.fence, self.fence) if f)
            self._lease = None
            self.cover(work_done)
        self.runner_thread = None  # After `cover`, since a group then reads all its work.
        if end_callbacks:
            note_end(self)
        if (place := self._place) is not None:
            self._place = None
            place.give_up(work_done)
        if work_done is not None and work_done.events:
            counter = self._scheduler.counter
            counter.begin()
            work_done.notify(lambda error: counter.end())
        if has_ended:
            self._scheduler.pending.pop(self, None)
        else:
            self._scheduler.forget_once_done(self)

    def _work_done(self) -> Fence | None:
        return lease.fence if (lease := self._lease) else None

    def queued_so_far(self) -> Fence | None:
        return lease.so_far() if (lease := self._lease) else None

    def on_abandon(self) -> None:
        self._ledger.queued.pop(self, None)  # Ctrl-C may have come before it could be counted.
        self.count_outcome()
        if self._observer is not None:
            self._observer.settles(self.settle_state)
        # A worker that takes it from here on sees the state, and reads neither of these.
        if self.runner_thread is None:
            self._call = self._inputs = self._given = None
            place = self._place
            if place and not hasattr(self, "_was_called"):
                place.withdraw()
        if (wait := self._wait) is not None:
            wait.interrupt()

    def source_futures(self) -> Iterable[Future[Any]]:
        wait, place = self._wait, self._place
        awaited = [wait.future] if wait else []
        return [*self.inputs(), *awaited, *(place.earlier_turns() if place else ())]

    def code_delegate(self) -> Future[Any] | None:
        return getattr(self, "_coroutine_end", None)

    def running_function(self) -> object:
        fn = call[0] if (call := self._call) else None
        return fn.fn if isinstance(fn, Task) else fn

    def describe(self, thread: threading.Thread) -> str:
        fn = self._call[0] if self._call else None
        return f"the task {getattr(fn, '__name__', fn)}"

    def _run_in_steps(self, task: Task | None, origin: Fence | None) -> Steps[bool]:
        try:
            place, after = self._place, None
            if self._inputs:
                inputs = yield from await_inputs(self.inputs(), place)
                if inputs.settle_state != SUCCEEDED:
                    if self._observer is not None:
                        self._observer.settles(inputs.settle_state)
                    return self.settle_as(inputs)
                after = inputs.fence
                del inputs  # A cancel must be able to let go of the values.
            if place:
                after = merge_fences([after, (yield from place.come())])
                for turn in place.turns.values():
                    after = merge_fences([after, (yield from turn.come(to_the_end=True))])
            if origin and (on_host := origin.on_host()):
                yield from device_done(on_host)
            after, self._given = merge_fences([self._given, after]), None
            fn, args, kwargs = self._call
            self._was_called = True
            self._ledger.queued.pop(self, None)
            if self._inputs:
                args, kwargs = with_values(self._inputs)
                if task and task.device and task.op.writes:
                    _require_written_at_home(task, task.device, args, kwargs)
            fn, home = (task.fn, task.device) if task else (fn, None)
            if self._observer is None:
                call = _placed(home, fn)
            else:
                call = self._observer.timed(fn, home, partial(_placed, home))
            if not has_streams():
                result = call(*args, **kwargs)
            else:
                code = [fn]
                if home is not None:
                    # Arrays of another kind of device go by way of the host.
                    after = with_origin(after, origin)
                    args, kwargs = yield from download((args, kwargs), after, [home.kind])
                    if home is CPU and after and after.events:
                        yield from device_done(after)
                        after = Fence((), after.hand_offs)
                    if after and after.arrays:  # Those that objects hold are not moved.
                        leaves = Leaves((args, kwargs), object, in_dataclasses=True).found
                        code += [leaf for leaf in leaves if not device_of(leaf)]
                lease = self._lease = Lease(
                    after,
                    origin=origin,
                    code=code,
                    device=home,
                    default=origin.device if origin else None,
                    state_streams=task.turnstile.streams if task and task.turnstile else None,
                )
                del code, after
                with lease:
                    lease.watch_for(self)
                    result = call(*args, **kwargs)
            del fn, call, args, kwargs
            if is_deferred(result):
                return (yield from self._finish(result))
            if self._observer is not None:
                self._observer.settles(self.settle_state or SUCCEEDED)
            return self.settle_value(result, self._work_done())
        finally:
            del self

    def _finish(self, result: Any) -> Steps[bool]:
        try:
            lease, place = self._lease, self._place
            if inspect.iscoroutine(result):
                self._scheduler.coroutine_workers.require_thread()
                self._workers = self._scheduler.coroutine_workers
            elif lease:
                faults.forget(self)
                self.depend_on(lease.fence)
            inner = yield from finish(
                result, self._scheduler, lease, place.access if place else None
            )
            if self._observer is not None:
                self._observer.settles(
                    min(inner.settle_state, FAILED)
                )  # The cancel was not its own.
            return follow(self, inner, self._work_done())
        finally:
            del self


def _access_of(task: Task, args: Any, kwargs: Any) -> Access:
    named = task.op.name_arguments(args, kwargs)
    written = [(value, ()) for name, value in named.items() if name in task.op.writes]
    return Access(list(named.values()), written)


def _placed(device: Device | None, fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn if device is None else partial(_with_arrays_on, device, fn)


def _with_arrays_on(device: Device, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if device is not CPU:
        args, kwargs = map_leaves(
            (args, kwargs), partial(bring, stream=current_backend_stream(device))
        )
    return fn(*args, **kwargs)


def _require_written_at_home(task: Task, device: Device, args: Any, kwargs: Any) -> None:
    def check(item: Any) -> Any:
        if hasattr(item, "flags") and (found := device_of(item) or CPU) is not device:
            raise InputError(
                f"the task {task.name} writes an array that is on {found}, but runs on {device}: "
                "it would write to a copy"
            )
        return item

    for name, item in task.op.name_arguments(args, kwargs).items():
        if name in task.op.writes:
            map_leaves(item, check)
