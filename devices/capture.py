"""Recording device work as a graph, which one launch then repeats."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from anabranch.devices.backend import Array, BackendStream, Event
from anabranch.devices.checks import collector
from anabranch.devices.device import backend_of
from anabranch.devices.pool import POOL_STREAMS
from anabranch.devices.stream import enter, leave


class Capture(ABC):
    """Inside the block, work given to `add` is recorded and does not run. `launch` then runs it.

    A graph repeats addresses and owns no memory, so this keeps all that the work allocated. No
    block is used twice, which is also what lets branches run side by side. The memory comes from
    the pool of `home`, the one stream that launches the graph, so dropping it needs no event.
    """

    def __init__(self, home: BackendStream) -> None:
        self.home = home
        self.allocations = self.nbytes = self.largest = 0
        # Each launch sets these flags anew, and whoever launches it must check them.
        self.checks: list[tuple[Array, Exception]] = []
        self._memory: list[object] = []
        # Streams that no other thread knows of: a query or a wait would spoil the capture.
        # Each has its last event, and the least recently used comes first.
        self._last_events: dict[BackendStream, Event] = {}

    def __enter__(self) -> Capture:
        self._origin = self._new_branch()
        self._begin(self._origin)
        try:
            self._start = self._origin.record()
        except BaseException:
            self._end(self._origin)
            raise
        return self

    def add(self, work: Callable[[], object], after: Sequence[Event] = ()) -> Event:
        """Record what `work` queues, to follow only the work behind `after`."""
        stream = self._branch_after(after)
        for event in after:
            if event.source is not stream:
                stream.wait(event)
        collect, collector.collect = collector.collect, lambda *check: self.checks.append(check)
        enter(stream)
        try:
            self._record(work)
        finally:
            leave()
            collector.collect = collect
        event = stream.record()
        del self._last_events[stream]
        self._last_events[stream] = event
        return event

    def _branch_after(self, after: Sequence[Event]) -> BackendStream:
        for event in after:
            if self._last_events[event.source] is event:
                return event.source  # type: ignore[no-any-return]
        if len(self._last_events) == POOL_STREAMS:
            return next(iter(self._last_events))
        stream = self._new_branch() if self._last_events else self._origin
        if stream is not self._origin:
            stream.wait(self._start)
        self._last_events[stream] = self._start
        return stream

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            try:
                self._rejoin()
            finally:
                self._end(self._origin)  # Whatever went wrong, or the streams would stay in use.
        except Exception:
            if kind is None:
                raise
        finally:
            self._last_events.clear()
            del self._origin, self._start

    def _rejoin(self) -> None:
        for stream in self._last_events:
            if stream is not self._origin:
                self._origin.wait(stream.record())

    def _retain(self, memory: object, nbytes: int) -> None:
        self._memory.append(memory)
        self.allocations += 1
        self.nbytes += nbytes
        self.largest = max(self.largest, nbytes)

    @abstractmethod
    def launch(self) -> None:
        """Queue all of the recorded work on `home`."""

    @abstractmethod
    def _new_branch(self) -> BackendStream: ...

    @abstractmethod
    def _begin(self, origin: BackendStream) -> None: ...

    @abstractmethod
    def _record(self, work: Callable[[], object]) -> None:
        """Call `work`, passing what it allocates to `_retain`. Its branch is current."""

    @abstractmethod
    def _end(self, origin: BackendStream) -> None: ...


def capture_for(home: BackendStream) -> Capture:
    """A capture to be launched on `home`, which is an accelerator's stream and is current."""
    capture: Capture = backend_of(home.device).new_capture(home)
    return capture
