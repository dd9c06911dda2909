"""The observer behind `Engine.profile`, which notes the scheduler's events on tracks.

A profiled strand runs a copy of its function, made at first need, that reads the clock before each
node.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import perf_counter_ns as now
from typing import Any, NamedTuple, TypeVar

from anabranch.devices import CPU, Device, device_of
from anabranch.devices.backend import BackendStream
from anabranch.devices.fence import all_arrays
from anabranch.devices.stream import current_backend_stream, entered_device
from anabranch.engine.compiler.codegen import with_marks
from anabranch.engine.ordering.turns import Turn
from anabranch.engine.ordering.wait import Wait
from anabranch.engine.profiling.labels import job_label, node_label, strand_name
from anabranch.engine.profiling.records import (
    IO_THREAD,
    NESTED_BLOCK,
    TURN,
    WORKER,
    Label,
    Recording,
    Track,
    current_track,
)
from anabranch.engine.runtime.frames import Frame
from anabranch.engine.runtime.meters import Meter
from anabranch.engine.runtime.observer import Function
from anabranch.engine.runtime.plan import Plan, Strand
from anabranch.engine.runtime.waits import unwrapped
from anabranch.engine.threads.workers import Workers
from anabranch.futures import Future
from anabranch.futures.lowlevel import CANCELLED, FAILED

T = TypeVar("T")

_OUTCOMES = {FAILED: "failed", CANCELLED: "cancelled"}
# How many callbacks and collectors back a future's producer is looked for. Without a bound, work
# that hangs on each link of one long chain would take quadratic time.
_MAX_LINKS = 8


class _Timed(NamedTuple):
    function: Function
    name: str
    labels: Sequence[Label]


def _timed(strand: Strand) -> _Timed:
    timed: _Timed | None = strand.observed
    if timed is None:
        labels = [node_label(node) for node in strand.nodes]
        timed = strand.observed = _Timed(with_marks(strand), strand_name(labels), labels)
    return timed


def _failed(error: BaseException) -> str:
    return f"failed with {type(unwrapped(error)).__name__}"


class Profiler(Recording):
    def __init__(self, max_spans: int, workers: Workers) -> None:
        super().__init__(max_spans, workers.size)
        self.workers = workers
        self._producers: weakref.WeakKeyDictionary[Future[Any], Track]
        self._producers = weakref.WeakKeyDictionary()
        self._programs: weakref.WeakKeyDictionary[Plan, str] = weakref.WeakKeyDictionary()
        self._program_numbers = itertools.count(1)

    def job_submitted(
        self, job: Future[Any], fn: Function, inputs: Sequence[Future[Any]]
    ) -> _JobRecorder | None:
        label = job_label(fn)
        track = self._root_track(label.name, [label, None], 3)  # With its device work.
        return _JobRecorder(self, self._producing(track, job, inputs)) if track else None

    def run_submitted(
        self, run: Future[Any], plan: Plan | None, inputs: Sequence[Future[Any]]
    ) -> _StrandRecorder | None:
        track = self._run_track(plan)
        return _StrandRecorder(self, self._producing(track, run, inputs), None) if track else None

    def inline_run_began(self, plan: Plan) -> _FrameRecorder | None:
        track = self._run_track(plan)
        return _InlineFrameRecorder(self, track, track.made_at) if track else None

    def pipeline_began(self, meters: Sequence[Meter]) -> None:
        if self.limit.reserve(len(meters)):
            self.pipelines.append(meters)

    def _producing(self, track: Track, future: Future[Any], inputs: Sequence[Future[Any]]) -> Track:
        self._producers[future] = track
        self.note_need(track, inputs)
        return track

    def _run_track(self, plan: Plan | None) -> Track | None:
        if self.limit.is_reached:
            return None
        if plan is None:
            return self._root_track("a fork or lazy", (), 1)
        if plan not in self._programs:
            for strand in plan.strands:  # Before the run's clock starts.
                _timed(strand)
            self._programs.setdefault(plan, f"program {next(self._program_numbers)}")
        return self._root_track(self._programs[plan], (), 1)

    def _root_track(self, name: str, labels: Sequence[Label | None], spans: int) -> Track | None:
        if not self.limit.reserve(spans):
            return None
        maker = current_track()
        track = Track(self.limit, name, labels, None, (maker, now()) if maker else None)
        self.tracks.append(track)
        return track

    def note_need(self, track: Track, futures: Iterable[Future[Any]]) -> None:
        """Note that the rest of `track` depends on the recorded work behind `futures`."""
        unknown = dict.fromkeys(futures)
        for _ in range(_MAX_LINKS):
            links, unknown = unknown, {}
            for future in links:
                if producer := self._producers.get(future):
                    track.follows.append((now(), producer))
                else:
                    unknown.update(dict.fromkeys(future.source_futures()))


class _Recorder:
    def __init__(self, profiler: Profiler, track: Track) -> None:
        self._profiler = profiler
        self._track = track

    def woken(self) -> None:
        self._track.wake()

    def expedited(self) -> None:
        if (blocked := current_track()) and self._profiler.limit.reserve(1):
            blocked.follows.append((now(), self._track))

    def failed(self, error: BaseException) -> None:
        self._track.outcome = self._track.outcome or _failed(error)

    def settles(self, status: int) -> None:
        self._track.outcome = self._track.outcome or _OUTCOMES.get(status, "")

    def finished(self) -> None:
        self._track.end()

    def _time(self, take: Callable[[], T], stream: BackendStream | None) -> T:
        track = self._track
        track.enter(stream)
        try:
            request = take()
        except BaseException as error:
            track.outcome = _failed(error)
            raise
        finally:
            track.leave()
            del take  # An error's traceback keeps this frame.
        if isinstance(request, Wait):
            track.pause(TURN if isinstance(request.future, Turn) else request.reason)
            self._profiler.note_need(track, [request.future])
        elif isinstance(request, Frame):
            track.pause(NESTED_BLOCK)
        elif isinstance(request, Workers):
            track.pause(WORKER if request is self._profiler.workers else IO_THREAD)
        return request


class _JobRecorder(_Recorder):
    def step(self, take: Callable[[], T]) -> T:
        try:
            return self._time(take, None)
        except BaseException:
            self.settles(FAILED)
            raise
        finally:
            del take

    def settles(self, status: int) -> None:
        if self._track.ended_at is None:
            super().settles(status)
            self._track.ended_at = now()

    def timed(
        self, fn: Function, home: Device | None, placed: Callable[[Function], Function]
    ) -> Function:
        marked = partial(_marked, self._track, fn)
        return partial(_call_on_current_stream, self._track, home, placed(marked))


class _StrandRecorder(_Recorder):
    """Without a `strand`, it is a run's own steps."""

    def __init__(self, profiler: Profiler, track: Track, strand: Strand | None) -> None:
        super().__init__(profiler, track)
        self._strand = strand

    def step(self, take: Callable[[Function | None], T], stream: BackendStream | None) -> T:
        track, function = self._track, None
        # A loop's node resumes after each trip, so its intervals count against the limit.
        if track.intervals and not self._profiler.limit.reserve(1):
            return take(None)
        if self._strand and not track.intervals:
            mark = track.times.append if stream is None else track.mark
            function = partial(_timed(self._strand).function, mark=mark)
        return self._time(partial(take, function), stream)

    def needs(self, future: Future[Any]) -> None:
        if current_track() is self._track:
            self._profiler.note_need(self._track, [future])

    def frame_opened(self) -> _FrameRecorder:
        return _FrameRecorder(self._profiler, self._track, now())


class _FrameRecorder:
    def __init__(self, profiler: Profiler, owner: Track, opened_at: int) -> None:
        self._profiler = profiler
        self._owner = owner
        self._opened_by = owner, opened_at
        self._tracks: dict[Strand, Track] = {}

    def strand_ready(self, strand: Strand) -> _StrandRecorder | None:
        limit, tracks = self._profiler.limit, self._tracks
        if not limit.reserve(len(strand.nodes) * (1 if strand.device is CPU else 2)):
            return None
        timed, run = _timed(strand), self._owner.run or self._owner
        # Only a memory limit wakes a strand that has not begun.
        track = Track(limit, timed.name, timed.labels, run, self._opened_by, "memory_limit")
        track.after = [tracks[earlier] for earlier in strand.after if earlier in tracks]
        tracks[strand] = track
        self._profiler.tracks.append(track)
        return _StrandRecorder(self._profiler, track, strand)

    def closed(self, leaves: Sequence[Strand]) -> None:
        if not self._profiler.limit.is_reached:
            self._owner.follows += [(now(), t) for t in map(self._tracks.get, leaves) if t]
        self._owner.wake()


class _InlineFrameRecorder(_FrameRecorder):
    """The run has no steps of its own, so it ends with its frame, and as its last strand did."""

    def closed(self, leaves: Sequence[Strand]) -> None:
        run = self._owner
        for track in self._tracks.values():
            run.outcome = track.outcome
            run.follows.append((now(), track))
        run.ended_at = now()


def _marked(track: Track, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    track.mark(now())
    return fn(*args, **kwargs)


def _call_on_current_stream(
    track: Track, home: Device | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a job's function. `fn` first brings the arguments to `home`, and then marks."""
    device = entered_device()
    track.stream = None if device is CPU else current_backend_stream(device)
    if home is not None and home is not CPU and _any_array_away(home, (args, kwargs)):
        track.labels = [Label(f"transfer to {home}", "transfer", str(home)), *track.labels]
        track.mark(now())
    try:
        return fn(*args, **kwargs)
    finally:
        track.mark(now())
        track.stream = None


def _any_array_away(home: Device, arguments: Any) -> bool:
    return any(device_of(array) is not home for array in all_arrays(arguments))
