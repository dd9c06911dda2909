"""A future whose work starts only when somebody needs its value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from anabranch.devices import faults
from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease, origin_here
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.devices.threads import spawn_or_call
from anabranch.futures.contexts import inherited_context
from anabranch.futures.dispatch import ThreadState, local
from anabranch.futures.endings import note_end
from anabranch.futures.failure import is_ctrl_c
from anabranch.futures.future import Executor, Future

T = TypeVar("T")
U = TypeVar("U")


class Lazy(Future[T]):
    """Runs `fn(*args)` once, on the first thread that waits for it, awaits it or chains on it.

    The outcome is kept, an error too.
    """

    __slots__ = ("runner_thread", "stream_lease", "unstarted")

    def __init__(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"Lazy needs a function, got {fn!r}: Lazy.ready() wraps a value")
        super().__init__()
        self.unstarted = [partial(inherited_context().run, fn, *args, **kwargs)]
        self.runner_thread: ThreadState | None = None
        self.stream_lease: Lease | None = None
        if has_streams():
            inputs = arrays_of((args, kwargs))
            origin = origin_here(fn)
            self.stream_lease = Lease(inputs, origin=origin, code=[fn], default=origin.device)
            for device in self.stream_lease.devices:
                faults.watch(device, self)

    @staticmethod
    def ready(value: T) -> Lazy[T]:
        """A Lazy that has its value already."""
        lazy: Lazy[T] = Lazy.__new__(Lazy)
        Future.__init__(lazy)
        lazy.unstarted, lazy.stream_lease, lazy.runner_thread = [], None, None
        lazy.set_result(value)
        return lazy

    def run_once(self) -> None:
        lease = call = None
        try:
            if self._is_put_off():
                return
            try:
                call = self.unstarted.pop()  # Atomic: of racing threads, one gets it.
            except IndexError:
                return
            thread = self.runner_thread = local.thread  # First, for whoever cancels and then looks.
            if self.settle_state:
                return
            thread.lazies += 1
            try:
                if lease := self.stream_lease:
                    # Plain code would run after all that its reader did.
                    lease.follow(origin_here())
                with lease or contextlib.nullcontext():
                    value = call()
            finally:
                thread.lazies -= 1
            self.announce(self.settle_value(value, self._work_done()))
        except BaseException as error:
            if not is_ctrl_c(error):
                self.announce(self.settle_own_error(error, self._work_done()))
            else:
                self.announce(self.settle_error(error, self._work_done()))
                if self.settle_state:
                    self.exception()
                raise
        finally:
            if lease:
                self.cover(lease.fence)
            if call is not None:
                self.runner_thread = None
                note_end(self)
            del self  # An error's traceback keeps this frame, and those that called it.

    def _is_put_off(self) -> bool:
        """Behind a CPU stream it starts once that has got there, and blocks no event loop."""
        origin = lease.origin if (lease := self.stream_lease) else None
        if unfinished := origin and origin.on_host():
            unfinished.notify(lambda error: spawn_or_call(self.run_once))
        return bool(unfinished)

    def _work_done(self) -> Fence | None:
        lease, self.stream_lease = self.stream_lease, None
        return lease.fence if lease else None

    def _start_to_wait(self) -> None:
        if self.runner_thread is local.thread and not self.settle_state:
            raise RuntimeError("a Lazy cannot wait for its own value: it would hang")
        try:
            self.run_once()
        finally:
            del self

    def wait(self, timeout: float | None = None) -> T:
        try:
            self._start_to_wait()
            return super().wait(timeout)
        finally:
            del self

    def result(self, timeout: float | None = None) -> T:
        try:
            self._start_to_wait()
            return super().result(timeout)
        finally:
            del self

    def __await__(self) -> Generator[Any, Any, T]:
        try:
            self._start_to_wait()
            return super().__await__()
        finally:
            del self

    def then(
        self, callback: Callable[[Future[T]], U], *, executor: Executor | None = None
    ) -> Future[U]:
        try:
            self.run_once()
            return super().then(callback, executor=executor)
        finally:
            del self

    def add_listener(self, listener: Any) -> Any:
        try:
            self.run_once()
            return super().add_listener(listener)
        finally:
            del self

    def on_abandon(self) -> None:
        self.unstarted.clear()
        self.stream_lease = None
