"""The kernels of this process. They come in the background, from disk or from the builder."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, TypeVar

from anabranch.devices.threads import NO_THREAD, after_fork, log, spawn
from anabranch.engine.kernels.numba import building
from anabranch.engine.kernels.numba.disk_cache import DiskCache

T = TypeVar("T")

# A kernel is requested once NumPy has done about as much for it as a few milliseconds' work.
_REQUEST_AFTER_ELEMENTS = 1 << 20
_ELEMENTS_PER_CALL = 1 << 14


@cache
def has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


class KernelSource(Protocol):
    def text(self) -> str:
        """Python that defines `kernel`, for the compiling process."""


@dataclass(slots=True, eq=False)
class KernelHandle:
    source: KernelSource
    function: Callable[[bytes], int] | None = None
    address: int = 0  # Of the function, for other compiled code to call.
    elements: int = 0
    is_requested: bool = False


_Callback = Callable[[KernelHandle | None], object]


class KernelCache:
    """Callers take no lock, which a signal handler that waits for the workers could be holding.

    Requests and callbacks stay queued until done, so a forked child can go on with them.
    """

    def __init__(self) -> None:
        self._handles: dict[KernelSource, KernelHandle] = {}
        self._queue: list[KernelHandle] = []
        self._callbacks: deque[tuple[_Callback, KernelHandle | None]] = deque()
        self.arrivals = 0  # Goes up whenever a kernel has come, or something that needed one.
        self.start_afresh()

    def start_afresh(self) -> None:
        self._working = threading.Lock()
        for handle in self._handles.values():
            handle.is_requested = handle.function is not None

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def handle_for(self, source: KernelSource) -> KernelHandle:
        return self._handles.setdefault(source, KernelHandle(source))

    def note_use(self, handle: KernelHandle, elements: int) -> None:
        handle.elements += elements + _ELEMENTS_PER_CALL
        if handle.elements >= _REQUEST_AFTER_ELEMENTS:
            self.request(handle)

    def request(self, handle: KernelHandle) -> None:
        self._request(handle)
        self.resume()

    def later(self, callback: _Callback, source: KernelSource | None) -> None:
        """Call it in the background, once the kernel for `source` has come or has failed."""
        handle = None if source is None else self.handle_for(source)
        if handle:
            self._request(handle)
        self._callbacks.append((callback, handle))
        self.resume()

    def resume(self) -> None:
        """See that queued work has a thread. It has none after a fork, or if none could start."""
        if (self._queue or self._callbacks) and not self._working.locked():
            with contextlib.suppress(*NO_THREAD):  # NumPy goes on meanwhile.
                spawn(self._work)

    def uses(self) -> dict[KernelHandle, int]:
        """How much NumPy has done so far in place of each kernel."""
        return {handle: handle.elements for handle in list(self._handles.values())}

    def finish(self) -> None:
        """Get every kernel that has been wanted at all, and wait for them. For measurements."""
        for handle in list(self._handles.values()):
            if handle.elements:
                self._request(handle)
        finished = threading.Event()
        self._callbacks.append((lambda _: finished.set(), None))
        spawn(self._work)
        finished.wait()

    def _request(self, handle: KernelHandle) -> None:
        if not handle.is_requested:
            self._queue.append(handle)
            handle.is_requested = True

    def _work(self) -> None:
        # Tested again after the release, for what came while its caller saw this thread at work.
        while (self._queue or self._callbacks) and self._working.acquire(blocking=False):
            try:
                while self._do_next():
                    pass
            finally:
                self._working.release()

    def _do_next(self) -> bool:
        # Looked at first: the kernel for a callback is requested before it is queued.
        has_callback = bool(self._callbacks)
        if handles := self._queue[:]:
            _attempt(_fill, handles)
            self.arrivals += 1
            del self._queue[: len(handles)]
        elif has_callback:
            _attempt(*self._callbacks[0])
            self.arrivals += self._callbacks[0][1] is not None
            self._callbacks.popleft()
        return bool(handles) or has_callback


def _attempt(job: Callable[[T], object], argument: T) -> None:
    try:
        job(argument)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        log.warning("a faster kernel could not be made, so NumPy goes on: %s", reason)


def _fill(handles: list[KernelHandle]) -> None:
    disk = DiskCache()
    missing = [handle for handle in dict.fromkeys(handles) if not _load(handle, disk)]
    try:
        if missing:
            _build(missing, disk)
    finally:
        disk.trim()


def _load(handle: KernelHandle, disk: DiskCache) -> bool:
    if handle.function is None and (code := disk.read(_text_and_name(handle)[1])):
        _install(handle, code)
    return handle.function is not None


def _text_and_name(handle: KernelHandle) -> tuple[str, str]:
    with building.fork_held_off():  # Imports have locks, and so has LLVM.
        from anabranch.engine.kernels.numba import objects  # It loads LLVM.

        text = handle.source.text()
        return text, objects.file_name(text)


def _install(handle: KernelHandle, code: bytes) -> None:
    from anabranch.engine.kernels.numba import objects

    with building.fork_held_off():
        handle.address = objects.load(code)
        handle.function = objects.PROTOTYPE(handle.address)


def _build(handles: list[KernelHandle], disk: DiskCache) -> None:
    from anabranch.engine.kernels.numba.builder.target import processor

    if (python := building.find_python()) is None:
        log.info("there is no Python to compile kernels with, so NumPy goes on")
        return
    with building.fork_held_off():
        settings = {"NUMBA_CPU_FEATURES": processor()["features"]}
    sources, names = zip(*map(_text_and_name, handles), strict=True)
    with contextlib.closing(building.build(python, sources, settings)) as codes:
        for handle, name, code in zip(handles, names, codes, strict=False):
            disk.write(name, code)
            _install(handle, code)


kernel_cache = KernelCache()
after_fork(kernel_cache.start_afresh)
