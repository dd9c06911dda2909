"""What a profile notes down while work runs: clock readings, and labels made of text.

Nothing here refers to a graph, an array or a future, so a profile keeps none of them alive. Each
track only grows, so it can be read at any moment.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns as now
from typing import Literal, NamedTuple, TypeVar, cast

from anabranch.devices import Device
from anabranch.devices.backend import BackendStream, Stamp
from anabranch.devices.device import backend_of
from anabranch.devices.stream import current_backend_stream
from anabranch.engine.runtime.meters import Meter
from anabranch.engine.threads.timing import current

T = TypeVar("T")

# Reasons for a pause that the timeline tells apart. Others are only shown.
WORKER = "a worker"
IO_THREAD = "an I/O thread"
TURN = "its turn"
NESTED_BLOCK = "a nested block"


class Label(NamedTuple):
    """One node of one program, or one submitted function."""

    name: str
    kind: Literal["node", "transfer", "job"]
    device: str = ""
    value: str = ""  # The name of its first output.
    scope: str = ""
    origin: str = ""
    turnstile: int = 0  # Tells the calls of one ordered task from those of others.


DOWNLOAD = Label("transfer to cpu", "transfer", "cpu")


class Thread(NamedTuple):
    id: int
    name: str


class _This(threading.local):
    def __init__(self) -> None:
        self.thread = Thread(threading.get_native_id(), threading.current_thread().name)


_this = _This()


@dataclass(slots=True)
class Interval:
    """A track's time on one thread, from `times[first]` to `times[last]`."""

    thread: Thread
    first: int
    outer: Track | None  # The track whose node contains it, by a blocking call.
    last: int | None = None
    paused_for: str = ""


class Pause(NamedTuple):
    reason: str
    start: int
    end: int


class ClockReading(NamedTuple):
    """A device's timestamp, and when the host asked for it."""

    stamp: Stamp
    asked_at: int
    device: Device
    stream: str


def read_clock(stream: BackendStream) -> ClockReading | None:
    asked_at = now()
    taken = backend_of(stream.device).stamp(stream)
    return None if taken is None else ClockReading(taken, asked_at, stream.device, str(stream))


class SpanLimit:
    """Whatever a recording grows by is reserved here first."""

    def __init__(self, max_spans: int) -> None:
        self.max_spans = max_spans
        self.is_reached = False
        self._spans = itertools.count(1)

    def reserve(self, spans: int) -> bool:
        # One call into C advances the count, so it needs no lock.
        if next(itertools.islice(self._spans, spans - 1, None)) > self.max_spans:
            self.is_reached = True
        return not self.is_reached


class Recording:
    def __init__(self, max_spans: int, threads: int) -> None:
        self.limit = SpanLimit(max_spans)
        self.threads = threads
        self.tracks: list[Track] = []
        self.pipelines: list[Sequence[Meter]] = []  # One for each loop.


@dataclass(slots=True, eq=False, repr=False)
class Track:
    """One execution of a strand or a job, or a run's own steps around its strands.

    Each reading in `times` begins an interval, ends one, or moves on to the next of `labels`.
    """

    _limit: SpanLimit
    name: str
    labels: Sequence[Label | None]
    run: Track | None  # For a strand, the track of its run.
    parent: tuple[Track, int] | None  # The track that made its run or opened its block, and when.
    _reason: str = WORKER
    after: Sequence[Track] = ()  # The strands that come before it in its block.
    # Those whose end it needed from a time on.
    follows: list[tuple[int, Track]] = field(default_factory=list)
    made_at: int = field(init=False)
    ended_at: int | None = None
    outcome: str = ""  # Empty unless it failed or was cancelled.
    times: list[int] = field(default_factory=list)
    intervals: list[Interval] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    stream: BackendStream | None = None  # While it queues device work.
    readings: dict[int, ClockReading | None] = field(
        default_factory=dict
    )  # By position in `times`.
    downloads: list[tuple[ClockReading | None, ClockReading | None]] = field(default_factory=list)
    # Of its nodes, done by other threads.
    parts: list[tuple[Thread, int, int]] = field(default_factory=list)
    woken_at: int | None = None
    _paused_at: int | None = None

    def __post_init__(self) -> None:
        self.made_at = self._paused_at = now()

    def enter(self, stream: BackendStream | None = None) -> None:
        """Begin an interval on this thread, which ends the pause before it."""
        self._end_pause()
        first = len(self.times)
        self.stream = stream if first else None  # The first node's own reading comes next anyway.
        self.mark(now())
        self.stream = stream
        self.intervals.append(Interval(_this.thread, first, current_track()))
        current.track = self

    def mark(self, time: int) -> None:
        if self.stream is not None:
            self.readings[len(self.times)] = read_clock(self.stream)
        self.times.append(time)

    def leave(self) -> None:
        interval = self.intervals[-1]
        current.track, interval.last = interval.outer, len(self.times)
        self.mark(now())
        self.stream = None

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """A pause in the middle of a node, which keeps its thread."""
        if not self._limit.reserve(2):
            yield
            return
        stream = self.stream
        self.leave()
        self.pause("a future")
        try:
            yield
        finally:
            self.wake()
            self.enter(stream)

    def time_part(self, task: Callable[[T], object], part: T) -> None:
        start = now()
        try:
            task(part)
        finally:
            if current.track is not self and self._limit.reserve(1):
                self.parts.append((_this.thread, start, now()))

    def time_download(self, start: Callable[[], T], devices: Iterable[Device | None]) -> T:
        streams = [current_backend_stream(device) for device in dict.fromkeys(devices) if device]
        before = list(map(read_clock, streams))
        value = start()
        self.downloads += zip(before, map(read_clock, streams), strict=True)
        return value

    def pause(self, reason: str) -> None:
        self.intervals[-1].paused_for = reason
        self._reason, self._paused_at, self.woken_at = reason, now(), None

    def wake(self) -> None:
        """What it paused for has come. From here on it waits for a worker."""
        self.woken_at = now()

    def end(self) -> None:
        self._end_pause()
        self.ended_at = now()

    def _end_pause(self) -> None:
        start, self._paused_at = self._paused_at, None
        if start is not None:
            woken_at = self.woken_at or start
            if self.woken_at:
                self.pauses.append(Pause(self._reason, start, woken_at))
            self.pauses.append(Pause(WORKER, woken_at, now()))


def current_track() -> Track | None:
    return cast(Track | None, current.track)
