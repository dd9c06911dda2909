"""The CPU back end: NumPy, and streams that are ordered queues on a thread."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from anabranch.devices.backend import Array, Backend, BackendStream, Event, OnFired
from anabranch.devices.device import CPU, Device
from anabranch.devices.registry import own_streams
from anabranch.devices.threads import log, start_afresh


class CpuEvent(Event):
    __slots__ = ("_listeners",)

    def __init__(self, stream: BackendStream, order: int) -> None:
        super().__init__(stream, order)
        self._listeners: list[OnFired] = []

    def poll(self) -> bool:
        return self.fired

    def notify(self, callback: OnFired) -> None:
        self._listeners.append(callback)
        if self.fired:
            self.fire()

    def fire(self) -> None:
        self.fired = True
        # A late listener drains the list too. Popping gives each callback to one thread only.
        while True:
            try:
                callback = self._listeners.pop()
            except IndexError:
                return
            callback(None)


def _serve(jobs: SimpleQueue[Callable[[], object] | None], serving: threading.Lock) -> None:
    if serving.acquire(blocking=False):  # Racing submitters may each have started a thread.
        _current.served = jobs
        while job := jobs.get():
            job()
            del job


def _retire(jobs: SimpleQueue[Callable[[], object] | None], errors: list[BaseException]) -> None:
    jobs.put(None)
    for error in _taken(errors):
        log.error("a job failed on a CPU stream that nobody synchronized", exc_info=error)


def _taken(errors: list[BaseException]) -> list[BaseException]:
    """Empty `errors`. Popping gives each to one thread only."""
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(errors.pop(0))
    return taken


class CpuStream(BackendStream):
    """It takes no lock, so a signal handler or a finalizer may submit to it at any moment."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self._orders = itertools.count()
        self._errors: list[BaseException] = []
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._serving = threading.Lock()
        self._has_thread = False
        self._unfinished: list[None] = []
        self._process = os.getpid()

    def _enqueue(self, job: Callable[[], object]) -> None:
        if self._process != os.getpid():  # Forked: the thread and its queue stayed behind.
            self._start_afresh()
        if not self._has_thread:
            serve = partial(_serve, self._jobs, self._serving)
            start_afresh(threading.Thread(target=serve, name="anabranch-stream", daemon=True))
            weakref.finalize(self, _retire, self._jobs, self._errors)
            self._has_thread = True  # Only now, so that a refused start is tried again.
        self._jobs.put(job)

    def _attempt(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:
            self._errors.append(error)
        self._unfinished.pop()

    def submit(self, job: Callable[[], object]) -> None:
        own_streams[:] = [None]
        self._enqueue(int)  # First, since it raises if there is no thread to be had.
        self._unfinished.append(None)
        self._enqueue(partial(contextvars.copy_context().run, self._attempt, job))
        if self is _current.stream and _current.served is not self._jobs:
            _current.jobs, _current.last_job = _current.jobs + 1, self.record()

    def record(self) -> Event:
        event = CpuEvent(self, next(self._orders))
        if not self._has_thread:
            event.fire()
        else:
            self._enqueue(event.fire)
        return event

    def wait(self, event: Event) -> None:
        self.submit(event.synchronize)

    def busy(self) -> bool:
        return bool(self._unfinished) and self._process == os.getpid()

    def synchronize(self, timeout: float | None) -> None:
        if _current.served is self._jobs:
            raise RuntimeError("a job cannot synchronize its own stream: it would wait for itself")
        super().synchronize(timeout)
        errors = _taken(self._errors)
        for later in errors[1:]:
            log.error("a further job failed on the same CPU stream", exc_info=later)
        if errors:
            raise errors[0]

    def enter(self) -> Any:
        previous, _current.stream = _current.stream, self
        return previous

    def leave(self, token: Any) -> None:
        _current.stream = token


class _Current(threading.local):
    stream = CpuStream()
    jobs = 0  # That this thread has given to its current stream, with an event after the last.
    last_job: Event | None = None
    served: object = None  # The queue of the stream whose thread this is.


_current = _Current()


def host_work() -> Event | None:
    """An event after the jobs of the current CPU stream, unless it is idle or this is one.

    All threads share the default stream, so of that one only this thread's own jobs count.
    """
    stream, last = _current.stream, _current.last_job
    if stream is not _Current.stream:
        return None if _current.served is stream._jobs else stream.unfinished_work()
    return last if last and last.source is stream and stream.busy() and not last.fired else None


def host_jobs() -> int:
    """How many jobs this thread has given to its current CPU stream."""
    return _current.jobs


class CpuBackend(Backend):
    array_type = np.ndarray
    is_accelerator = False

    def count(self) -> int:
        return 1

    def namespace(self, device: Device) -> Any:
        return np

    def new_stream(self, device: Device) -> BackendStream:
        return CpuStream()

    def current_backend_stream(self, device: Device) -> BackendStream:
        return _current.stream

    def default_stream(self, device: Device) -> BackendStream:
        return _Current.stream

    def device_of(self, array: Array) -> Device:
        return CPU

    def memory_of(self, array: Array) -> object:
        while (base := getattr(array, "base", None)) is not None:
            array = base
        return array

    def address_of(self, array: Array) -> int:
        return array.__array_interface__["data"][0]  # type: ignore[no-any-return]

    def upload(self, host: Array, device: Device, blocking: bool) -> tuple[Array, object]:
        return host, None

    def download(self, array: Array, blocking: bool) -> Array:
        return array

    def copy_across(self, array: Array, device: Device) -> Array:
        return array


BACKEND = CpuBackend()
