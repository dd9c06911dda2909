"""An engine behind the interface of `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import copy
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from anabranch.engine.ir.task import Task, bound
from anabranch.futures import Future
from anabranch.futures.lowlevel import block, is_foreign_future, local, running_loop

P = ParamSpec("P")
T = TypeVar("T")


class _Engine(Protocol):
    @property
    def threads(self) -> int: ...
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]: ...


class _AsIs:
    """Hides futures from the engine, which would wait for them. Arrays are still found."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class _Call(concurrent.futures.Future[Any]):
    """Unlike our own futures, it can be cancelled only until its function starts."""

    job: Future[Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._unbegun = [None]  # `set_running_or_notify_cancel` may be called only once.

    def _claim(self) -> bool:
        try:
            return self._unbegun.pop() is None
        except IndexError:
            return False

    def around(self, fn: Callable[..., Any], has_options: bool) -> Callable[..., Any]:
        @functools.wraps(fn, assigned=("__name__", "__qualname__"), updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self._claim() and self.set_running_or_notify_cancel()):
                return None
            if not has_options:
                args, kwargs = args[0].value
            result = fn(*args, **kwargs)
            is_future = isinstance(result, Future) or is_foreign_future(result)
            return _AsIs(result) if is_future else result

        return call

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and (job := self.job) is not None:
            job.cancel()
        return is_cancelled

    def deliver(self, outcome: concurrent.futures.Future[Any]) -> None:
        """The job has ended, and so has its device work."""
        is_unbegun = self._claim()
        if not is_unbegun or (self.job and self.job.cancelled()):
            super().cancel()  # It does nothing to one that has begun.
        if is_unbegun:
            self.set_running_or_notify_cancel()
        if not self.running():
            return
        if (error := outcome.exception()) is not None:
            self.set_exception(error)
        else:
            value = outcome.result()
            self.set_result(value.value if type(value) is _AsIs else value)

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self.job and not self.done() and (local.thread.work or running_loop()):
                block(self.job, timeout, None)  # So that what it needs can go on.
            value = super().result(timeout)
            if self.job and self.job.fence:
                self.job.result()  # It is the reader's streams that matter.
            return value
        finally:
            del self  # An error's traceback keeps this frame.


class EngineExecutor(concurrent.futures.Executor):
    """Arguments and results pass as they are, futures too, as in any executor."""

    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._max_workers = engine.threads  # Dask reads this, to know how much to submit.
        self._calls: dict[_Call, _Delivery] = {}
        self._is_shut_down = False

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        if not callable(fn):
            raise TypeError(f"submit needs a function, got {fn!r}")
        call = _Call()
        delivery = self._calls[call] = _Delivery(call)
        try:
            if self._is_shut_down:  # After the entry is made. A shutdown does the reverse.
                raise RuntimeError("cannot schedule new futures after shutdown")
            if isinstance(task := bound(fn), Task):  # Its options are about its arguments.
                task = copy.copy(task)
                task.fn = call.around(task.fn, True)
                job = self._engine.submit(task, *args, **kwargs)
            else:
                job = self._engine.submit(call.around(fn, False), _AsIs((args, kwargs)))
            call.job = job
            job.to_concurrent().add_done_callback(functools.partial(self._deliver, call))
        except BaseException:
            call.cancel()
            self._calls.pop(call, None)
            delivery.settle_as_signal()
            raise
        return call

    def _deliver(self, call: _Call, outcome: concurrent.futures.Future[Any]) -> None:
        if (delivery := self._calls.get(call)) is None:  # Ctrl-C has cut its submit short.
            return
        try:
            delivery.runner_thread = local.thread
            call.deliver(outcome)
        finally:
            self._calls.pop(call, None)
            delivery.settle_as_signal()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        calls = self._calls.copy()
        for call in calls if cancel_futures else ():
            call.cancel()
        for delivery in calls.values() if wait else ():
            if delivery.runner_thread is not local.thread:  # One of its callbacks may be calling.
                block(delivery, None, None)


class _Delivery(Future[None]):
    """Completes once a call has its outcome, and its callbacks have run."""

    __slots__ = ("_call", "runner_thread")

    def __init__(self, call: _Call) -> None:
        super().__init__()
        self._call, self.runner_thread = call, None

    def source_futures(self) -> list[Future[Any]]:
        return [job] if (job := self._call.job) else []
