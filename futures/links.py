"""Futures that a function completes: the children of `then` and `then_async`, and callbacks."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from functools import partial
from sys import modules
from threading import get_ident
from typing import Any, TypeVar
from weakref import ref

from anabranch.devices import CPU, current_stream, faults
from anabranch.devices.cpu import host_jobs
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, host_work_since, is_on_host, origin_here
from anabranch.devices.registry import ARRAY_LIBRARY, has_streams, own_streams
from anabranch.devices.threads import log, spawn_or_call
from anabranch.futures import adapters, coroutines
from anabranch.futures.base import FAILED, SUCCEEDED
from anabranch.futures.contexts import inherited_context
from anabranch.futures.dependencies import expedite, needs
from anabranch.futures.dispatch import ThreadState, dispatch, local
from anabranch.futures.endings import note_end
from anabranch.futures.errors import BrokenPromise, FutureCancelled, Misuse
from anabranch.futures.failure import is_ctrl_c
from anabranch.futures.future import Executor, Future
from anabranch.futures.loops import Loop, call_soon, is_asyncio, running_loop
from anabranch.futures.priorities import (
    current_priority,
    pass_priority_on,
    priorities_in_use,
    promote,
)
from anabranch.futures.signals import completion_of
from anabranch.futures.stepping import discard

T = TypeVar("T")


def _is_put_off(listener: Any, source: Future[Any], origin: Fence | None) -> bool:
    """Behind a CPU stream, a callback is called again once that has got there."""
    if unfinished := origin and origin.on_host():
        source.done_listeners[listener] = True  # It can still be withdrawn.
        workers, again = local.thread.workers, partial(dispatch, source, listener)
        resume = workers.counted(again) if workers else again
        unfinished.notify(lambda error: spawn_or_call(resume))
    return bool(unfinished)


def _needs_lease(parent: Future[Any], callback: object, origin: Fence | None) -> bool:
    if parent.device_bound is not None:
        return bool(parent.device_bound)
    return bool(origin or parent.fence) and not is_on_host(parent.all_work(), origin, callback)


def _lease_for(parent: Future[Any], callback: object, origin: Fence | None) -> Lease:
    return Lease(
        parent.all_work(), origin=origin, code=[callback], devices=parent.device_bound or ()
    )


def _pass_urgency_on(link: Future[Any], awaited: Future[Any]) -> None:
    if link.is_expedited:
        expedite(awaited)
    if priorities_in_use and hasattr(link, "work_priority"):
        promote(awaited, link.work_priority)


def _failed_with(fault: BaseException) -> Future[Any]:
    """In place of a parent that had succeeded, but whose device has failed since."""
    stand_in: Future[Any] = Future()
    stand_in.on_device_failed(fault)
    return stand_in


class Then(Future[T]):
    """The child is its own entry in the parent's queue, so a link costs one object.

    It refers to the parent weakly, so a chain that is dropped unfinished is freed at once.
    """

    __slots__ = (
        "_callback",
        "_context",
        "_origin",
        "_parent",
        "_watch",
        "runner_thread",
        "stream_lease",
    )
    is_waiter = False
    _flattens = False
    stream_lease: Lease | None  # Unset until its callback has needed one.

    def __init__(self, parent: Future[Any], callback: Callable[[Any], Any]) -> None:
        super().__init__()
        self.device_bound = parent.device_bound
        self._callback: Any = callback
        self._context: Any = inherited_context()
        self._parent: Any = ref(parent)
        self.runner_thread: ThreadState | None = None
        self._origin = origin_here(callback) if has_streams() and self.device_bound != () else None
        if priorities_in_use:
            pass_priority_on(self)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        origin = self._origin
        if origin is not None and _is_put_off(self, source, origin):
            return None
        callback, context = self._callback, self._context
        self._callback = self._context = self._parent = None
        self.runner_thread, lease = thread, None  # First, for whoever cancels it and then looks.
        if self.settle_state:  # Only a cancel clears them, and it sets the state first.
            self.runner_thread = None
            note_end(self)
            return None
        jobs, was_read = host_jobs() if own_streams else 0, False
        if source.settle_state != SUCCEEDED:
            source.is_heeded, was_read = True, get_ident() in source.settled_value.readers
        try:
            if origin is None and source.fence is None and not source.device_bound:
                value = context.run(callback, source)
            else:
                source, lease = self._enter_streams(source, callback)
                if lease is None:
                    value = context.run(callback, source)
                else:
                    with contextlib.ExitStack() as streams:
                        streams.push(lease)
                        value = context.run(callback, source)
            if self._flattens:
                settled = self._flatten(value, lease, context)
            elif own_streams or ARRAY_LIBRARY in modules:
                settled = self.settle_value(value, lease.fence if lease else host_work_since(jobs))
                self.stream_lease = None
            else:  # What `settle_value` comes to without devices, less two calls.
                self.runner_thread = None
                try:
                    del self.unclaimed
                except AttributeError:
                    note_end(self)
                    return None
                self.settled_value = value
                self.settle_state = SUCCEEDED
                return self
        except BaseException as error:
            queued, self.stream_lease = lease.fence if lease else source.fence, None
            if source.settle_state != SUCCEEDED and source.settled_value.holds(error):
                # Passing an error on is not reading it, and must not lengthen its traceback.
                if not was_read:
                    source.settled_value.readers.discard(get_ident())
                source.settled_value.restore()
                settled = self.settle_with(FAILED, source.settled_value, queued)
            else:
                settled = self.settle_own_error(error, queued)
            self.cover(queued)
            if is_ctrl_c(error):
                thread.interrupt = error
                if settled:
                    self.settled_value.silence()
            self.runner_thread = None
            note_end(self)
            try:
                return self if settled else None
            finally:
                del self  # The error's traceback keeps this frame.
        if lease and not settled:
            self.cover(lease.fence)
        self.runner_thread = None
        note_end(self)
        return self if settled and self.settle_state else None

    def _enter_streams(
        self, parent: Future[Any], callback: object
    ) -> tuple[Future[Any], Lease | None]:
        """On a failed device there are none to be had. The callback is then given that error."""
        origin, self._origin = self._origin, None
        try:
            if not _needs_lease(parent, callback, origin):
                return parent, None
            lease = _lease_for(parent, callback, origin).__enter__()
        except Exception as fault:
            return parent if parent.has_failed() else _failed_with(fault), None
        self.stream_lease = lease
        lease.watch_for(self)
        return parent, lease

    def _flatten(self, value: Any, lease: Lease | None, context: Context) -> bool:
        raise NotImplementedError

    def on_abandon(self) -> None:
        for source in self.source_futures():
            source.done_listeners.pop(self, None)
        self._callback = self._context = self._parent = self._origin = self.stream_lease = None

    def source_futures(self) -> Iterable[Future[Any]]:
        reference = self._parent
        parent = reference and reference()
        return () if parent is None else (parent,)

    def add_listener(self, listener: Any) -> Any:
        self.break_if_orphaned()
        try:
            return super().add_listener(listener)
        finally:
            del listener  # Its callback's traceback may keep this frame.

    def break_if_orphaned(self) -> None:
        if (reference := self._parent) is None:
            return
        if (parent := reference()) is None:
            self.abandon(BrokenPromise("the future that this one follows was dropped unfinished"))
        else:
            self._watch = ref(parent, partial(_parent_died, ref(self)))


def _parent_died(child: Callable[[], Future[Any] | None], parent: object) -> None:
    if (orphan := child()) and not orphan.settle_state:
        orphan.break_if_orphaned()


class ThenOn(Then[T]):
    __slots__ = ("_executor", "_job", "is_expedited")

    def __init__(self, parent: Future[Any], callback: Callable[[Any], Any], executor: Executor):
        if not callable(getattr(executor, "submit", None)):
            raise TypeError(f"executor must be an Engine or an Executor, got {executor!r}")
        self._executor = executor
        self.is_expedited = False
        self._job: Future[Any] | None = None
        super().__init__(parent, callback)

    def awaited(self) -> Iterable[Future[Any]]:
        return filter(None, [self._job])

    def running_function(self) -> object:
        return self._callback

    def on_abandon(self) -> None:
        super().on_abandon()
        job, self._job = self._job, None
        if job is not None and self.runner_thread is None:  # Or it would keep the parent's value.
            job.cancel()

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        self._parent = None
        try:
            if _runs_in_other_processes(self._executor):
                job = self._executor.submit(
                    _call_on_copy, self._callback, source.exception(), _value_or_none(source)
                )
                job.add_done_callback(partial(adapters.copy_outcome, self))
            else:
                # A partial, since an Engine would replace a future among the arguments. From
                # the CPU, or a fault of this thread's device would drop the call.
                with current_stream(CPU) if has_streams() else contextlib.nullcontext():
                    job = copy_context().run(self._submit, partial(self._run, source))
                if isinstance(job, Future):
                    self._job = job
                    _pass_urgency_on(self, job)
                job.add_done_callback(self._job_ended)
        except Exception as error:
            return self if self.settle_error(error) else None
        return None

    def _submit(self, call: Callable[[], None]) -> Any:
        """On behalf of whoever registered the callback, and not of whoever completed its parent."""
        if priorities_in_use:
            current_priority.set(getattr(self, "work_priority", 0))
        return self._executor.submit(call)

    def _run(self, source: Future[Any]) -> None:
        thread = local.thread
        if origin := self._origin:
            completion_of(origin.on_host()).wait()
        outer, thread.work = thread.work, self
        try:
            settled = Then.on_done(self, source, thread)
        finally:
            thread.work = outer
        self.announce(settled is not None)
        del self, settled  # An error's traceback keeps this frame.

    def _job_ended(self, job: Any) -> None:
        self._job = None
        if job.cancelled():
            self.try_set_exception(FutureCancelled("the executor dropped the callback"))
        elif (error := job.exception()) is not None:
            self.try_set_exception(error)


def _runs_in_other_processes(executor: Executor) -> bool:
    module = modules.get("concurrent.futures.process")
    return module is not None and isinstance(executor, module.ProcessPoolExecutor)


def _value_or_none(future: Future[Any]) -> Any:
    return future.wait() if future.settle_state == SUCCEEDED else None


def _call_on_copy(callback: Callable[[Any], Any], error: BaseException | None, value: Any) -> Any:
    copy: Future[Any] = Future()
    if error is None:
        copy.set_result(value)
    else:
        copy.set_exception(error)
        copy.exception()  # Reporting it unread is the original's business.
    return callback(copy)


class ThenAsync(Then[T]):
    """Listens twice: to its parent, and then to the future that the callback returned."""

    __slots__ = ("_after", "_coroutine", "_coroutine_end", "_following", "_loop", "is_expedited")
    _flattens = True

    def __init__(self, parent: Future[Any], callback: Callable[[Any], Any], loop: Loop | None):
        super().__init__(parent, callback)
        self._loop = loop
        self._following = self.is_expedited = False
        self._after: Fence | None = None
        self._coroutine: Future[Any] | None = None

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if not self._following:
            try:
                return Then.on_done(self, source, thread)
            finally:
                del self
        self._parent = self._coroutine = self.stream_lease = None
        return self if follow(self, source, self._after) and self.settle_state else None

    def code_delegate(self) -> Future[Any] | None:
        return getattr(self, "_coroutine_end", None)

    def _flatten(self, value: Any, lease: Lease | None, context: Context) -> bool:
        loop, self._loop = self._loop, None
        after = lease.fence if lease else None
        if isinstance(value, Future):
            inner = value
        elif adapters.is_foreign_future(value):
            inner = adapters.as_future(value)
        elif not inspect.isawaitable(value):
            raise Misuse(
                f"a then_async callback must return a future, got {type(value).__name__}: "
                "use then() for a plain value"
            )
        elif loop is None:
            discard(value)
            raise RuntimeError(
                "then_async got a coroutine, but was not called on an event loop. Call it from "
                "async code, or return engine.submit(coroutine_function) instead."
            )
        else:
            inner = self._coroutine = coroutines.CoroutineFuture(loop, self)
            self._coroutine_end = inner.ended
            inner.start(value, lease, context)
        if inner.settle_state:
            self.stream_lease = None
            return follow(self, inner, after)
        if needs(inner, self):
            raise RuntimeError(
                "a then_async callback returned its own future, or one that waits for it: "
                "it would hang"
            )
        if lease and inner is not self._coroutine:
            faults.forget(self)
            self.depend_on(after)
        for device in self.device_bound or ():
            faults.watch(device, self)
        self._following, self._after, self._parent = True, after, ref(inner)
        inner.add_listener(self)
        if hasattr(self, "_watch"):
            self.break_if_orphaned()
        if (
            self.settle_state
        ):  # Cancelled while the callback ran, when there was nothing to stop yet.
            inner.done_listeners.pop(self, None)
            self.on_abandon()
        else:
            _pass_urgency_on(self, inner)
        return False

    def on_abandon(self) -> None:
        super().on_abandon()
        coroutine, self._coroutine = self._coroutine, None
        if coroutine is not None:
            coroutine.cancel()


def follow(future: Future[Any], inner: Future[Any], after: Fence | None) -> bool:
    """Settle `future` as `inner` has, adding the device work `after` that led to it."""
    if after is not None and not after.events:
        after = after.but(device=None) if after.hand_offs else None
    if inner.settle_state != SUCCEEDED or (after is None and not future.device_bound):
        return future.settle_as(inner, after)
    work = merge_fences([inner.fence, after and after.without_arrays()])
    return future.settle_value(inner.settled_value, work and work.but(recorded=None))


class DoneCallback:
    __slots__ = ("_context", "_origin", "callback")
    is_waiter = False

    def __init__(self, callback: Callable[[Any], object], context: Context) -> None:
        self.callback = callback
        self._context: Context | None = context  # Until it has been called.
        self._origin = origin_here(callback) if has_streams() else None

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        if _is_put_off(self, source, self._origin):
            return
        context, self._context = self._context, None
        if context is None:
            return
        try:
            if not _needs_lease(source, self.callback, self._origin):
                context.run(self.callback, source)
                return
            with contextlib.ExitStack() as streams:
                # On a failed device there are no streams to be had, yet the callback must run.
                with contextlib.suppress(Exception):
                    streams.enter_context(_lease_for(source, self.callback, self._origin))
                context.run(self.callback, source)
        except BaseException as error:
            if is_ctrl_c(error):
                thread.interrupt = error
            else:
                log.error("a future's done-callback failed", exc_info=error)


class LoopCallback(DoneCallback):
    """A callback from `asyncio.wait`, which assumes that it is called on its own loop."""

    __slots__ = ("_loop",)

    def __init__(self, callback: Callable[[Any], object], context: Context, loop: Loop) -> None:
        super().__init__(callback, context)
        self._loop = loop

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        call_soon(self._loop, partial(self._call, source))

    def _call(self, source: Future[Any]) -> None:
        context, self._context = self._context, None
        if context is not None:
            context.run(self.callback, source)


def done_callback(callback: Callable[[Any], object], context: Context) -> DoneCallback:
    if getattr(callback, "__module__", None) == "asyncio.tasks" and is_asyncio(running_loop()):
        return LoopCallback(callback, context, running_loop())
    return DoneCallback(callback, context)
