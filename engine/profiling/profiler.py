"""Recording for `Engine.profile`, by subclasses of the runs and jobs that it covers.

Work that is not profiled runs none of this. A profiled strand runs a twin of its function, made
at first need, that reads the clock before each node.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from time import perf_counter_ns as now
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU, Device, device_of
from anabranch.devices.fence import Fence, device_arrays
from anabranch.devices.stream import current_backend_stream, entered_device
from anabranch.devices.structure import find_arrays
from anabranch.engine.compiler.codegen import with_marks
from anabranch.engine.ordering.turns import Turn
from anabranch.engine.ordering.wait import Steps, Wait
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
from anabranch.engine.programs.program import Program
from anabranch.engine.runtime import forks
from anabranch.engine.runtime.frames import Frame, StrandRun
from anabranch.engine.runtime.jobs import Job
from anabranch.engine.runtime.plan import Strand
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.waits import unwrapped
from anabranch.futures import Future
from anabranch.futures.future import CANCELLED, FAILED

_OUTCOMES = {FAILED: "failed", CANCELLED: "cancelled"}
# How many callbacks and collectors back a future's producer is looked for. Without a bound, work
# that hangs on each link of one long chain would take quadratic time.
_MAX_LINKS = 8


class _Twin(NamedTuple):
    function: Callable[..., Any]
    name: str
    labels: Sequence[Label]


def _twin_of(strand: Strand) -> _Twin:
    # On the function, so that it goes when the program does.
    twin: _Twin | None = vars(strand.function).get("twin")
    if twin is None:
        labels = [node_label(node) for node in strand.nodes]
        function = with_marks(strand, forks.wait, _wait_noted)
        twin = vars(strand.function)["twin"] = _Twin(function, strand_name(labels), labels)
    return twin


def _wait_noted(strand_run: StrandRun, value: Any) -> Steps[Any]:
    """`forks.wait`. A fork that has ended already causes no pause, yet is depended on."""
    run = strand_run.run
    if isinstance(value, Future) and (track := current_track()) and run.profiler:
        run.profiler.note_need(track, [value])
    return forks.wait(strand_run, value)


def _moment_of(track: Track | None) -> tuple[Track, int] | None:
    return None if track is None else (track, now())


def _failed(error: BaseException) -> str:
    return f"failed with {type(unwrapped(error)).__name__}"


class Profiler(Recording):
    def __init__(self, max_spans: int, threads: int) -> None:
        super().__init__(max_spans, threads)
        self._producers: weakref.WeakKeyDictionary[Future[Any], Track]
        self._producers = weakref.WeakKeyDictionary()
        self._programs: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()
        self._program_numbers = itertools.count(1)

    def watch_run(self, run: Any) -> None:
        """Record `run`, which no worker has seen yet."""
        if isinstance(run, _RecordedRun):  # Ctrl-C cut its start short, and this is the retry.
            return
        if track := self._run_track(run.program()):
            self._producers[run.future] = track
            self.note_need(track, run.input_futures)
            run.track = track
            run.__class__ = _mixed(_RecordedRun, run.__class__)

    def watch_job(self, job: Any, fn: Callable[..., Any]) -> None:
        """Record `job`, which no worker has seen yet. It must then run as steps."""
        label = job_label(fn)
        if track := self._root_track(label.name, [label, None], 3):  # With its device work.
            self._producers[job] = track
            self.note_need(track, job.inputs())
            job._recorder, job._track = self, track
            job.__class__ = _mixed(_RecordedJob, job.__class__)

    def run_inline(self, program: Program, slots: list[Any], strand_run: Any) -> None:
        """The loop of `Program._run_inline`."""
        run = self._run_track(program)
        tracks: dict[Strand, Track] = {}
        try:
            for strand in program.compiled.plan.strands:
                strand_run.strand = strand
                track = run and self.strand_track(strand, run, (run, run.made_at), tracks)
                if track is None:
                    strand.function(slots, strand_run)
                    continue
                track.enter()
                try:
                    _twin_of(strand).function(slots, strand_run, mark=track.times.append)
                except BaseException as error:
                    track.outcome = _failed(error)
                    raise
                finally:
                    track.leave()
                    track.end()
        except BaseException as error:
            if run:
                run.outcome = _failed(error)
            raise
        finally:
            if run:
                run.follows += [(now(), track) for track in tracks.values()]
                run.ended_at = now()

    def _run_track(self, program: Program | None) -> Track | None:
        if self.limit.is_reached:
            return None
        if program is None:
            return self._root_track("a fork or lazy", (), 1)
        if program not in self._programs:
            for strand in program.compiled.plan.strands:  # Before the run's clock starts.
                _twin_of(strand)
            self._programs.setdefault(program, f"program {next(self._program_numbers)}")
        return self._root_track(self._programs[program], (), 1)

    def _root_track(self, name: str, labels: Sequence[Label | None], spans: int) -> Track | None:
        if not self.limit.reserve(spans):
            return None
        track = Track(self.limit, name, labels, None, _moment_of(current_track()))
        self.tracks.append(track)
        return track

    def strand_track(
        self,
        strand: Strand,
        run: Track,
        parent: tuple[Track, int] | None,
        siblings: dict[Strand, Track],
    ) -> Track | None:
        if not self.limit.reserve(len(strand.nodes) * (1 if strand.device is CPU else 2)):
            return None
        twin = _twin_of(strand)
        # Only a memory limit wakes a strand that has not begun.
        track = siblings[strand] = Track(
            self.limit, twin.name, twin.labels, run, parent, "memory_limit"
        )
        track.after = [siblings[earlier] for earlier in strand.after if earlier in siblings]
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
                    unknown.update(dict.fromkeys(future.sources()))

    def note_awaited(self, track: Track) -> None:
        """Note that this thread is about to block until `track` has ended."""
        if (blocked := current_track()) and self.limit.reserve(1):
            blocked.follows.append((now(), track))

    def note_pause(self, track: Track, wait: Wait) -> None:
        track.pause(TURN if isinstance(wait.future, Turn) else wait.reason)
        self.note_need(track, [wait.future])


class _RecordedRun(Run):
    profiler: Profiler
    track: Track

    def _track_of(self, strand_run: StrandRun) -> Track | None:
        frame = strand_run.frame
        return self.track if frame is None else frame.tracks.get(strand_run.strand)

    def expedite(self) -> None:
        self.profiler.note_awaited(self.track)
        super().expedite()

    def _open(self, frame: Frame) -> None:
        frame.tracks, frame.opened_by = {}, _moment_of(self._track_of(frame.owner))
        super()._open(frame)

    def _make_ready(self, frame: Frame, strand: Strand) -> None:
        if not self.stopped:
            self.profiler.strand_track(strand, self.track, frame.opened_by, frame.tracks)
        super()._make_ready(frame, strand)

    def _resume(self, strand_run: StrandRun) -> None:
        if track := self._track_of(strand_run):
            track.wake()
        super()._resume(strand_run)

    def _step(self, strand_run: StrandRun, function: Callable[..., Any] | None = None) -> Any:
        track = self._track_of(strand_run)
        # A loop's node resumes after each trip, so its stretches count against the limit.
        if track is None or (track.stretches and not self.profiler.limit.reserve(1)):
            return super()._step(strand_run, function)
        if track is not self.track and strand_run.context is None:
            mark = track.times.append if strand_run.stream is None else track.mark
            function = partial(_twin_of(strand_run.strand).function, mark=mark)
        track.enter(strand_run.stream)
        try:
            request = super()._step(strand_run, function)
        except BaseException as error:
            track.outcome = _failed(error)
            raise
        finally:
            track.leave()
        if isinstance(request, Wait):
            self.profiler.note_pause(track, request)
        elif isinstance(request, Frame):
            track.pause(NESTED_BLOCK)
        elif request is not None:
            track.pause(WORKER if request is self.scheduler.workers else IO_THREAD)
        return request

    def _close(self, frame: Frame) -> None:
        if owner := self._track_of(frame.owner):
            leaves = filter(None, map(frame.tracks.get, frame.plan.leaves))
            if not self.profiler.limit.is_reached:
                owner.follows += [(now(), leaf) for leaf in leaves]
            owner.wake()
        super()._close(frame)

    def _finish(self, strand_run: StrandRun) -> None:
        if track := self._track_of(strand_run):
            track.end()
        super()._finish(strand_run)

    def _fail(self, error: BaseException, is_verdict: bool = False) -> None:
        self.track.outcome = self.track.outcome or _failed(error)
        super()._fail(error, is_verdict)

    def stop(self) -> None:
        self._note_outcome()
        super().stop()

    def _wind_up(self, root: StrandRun) -> Fence | None:
        self._note_outcome()
        return super()._wind_up(root)

    def _note_outcome(self) -> None:
        if (future := self.future) is not None and not self.track.outcome:
            self.track.outcome = _OUTCOMES.get(future.status, "")


class _RecordedJob(Job):
    """Its span and outcome are noted before its future completes, for a reader who is quick."""

    __slots__ = ()
    _recorder: Profiler
    _track: Track

    def _plan_steps(self, fn: Callable[..., Any], arguments: Any, origin: Fence | None) -> None:
        try:
            super()._plan_steps(fn, arguments, origin)
        except Exception as refusal:  # `submit` raises it, and no worker will see the job.
            self._track.outcome = _failed(refusal)
            raise

    def _placed(self, device: Device | None, fn: Callable[..., Any]) -> Callable[..., Any]:
        placed = super()._placed(device, partial(_marked, self._track, fn))
        return partial(_call_on_current_stream, self._track, device, placed)

    def on_expedite(self) -> None:
        self._recorder.note_awaited(self._track)
        super().on_expedite()

    def _enqueue(self) -> None:
        self._track.wake()
        super()._enqueue()

    def _step(self, steps: Steps[bool]) -> Any:
        track = self._track
        track.enter()
        try:
            outcome = super()._step(steps)
            if isinstance(outcome, Wait):
                self._recorder.note_pause(track, outcome)
            return outcome
        except BaseException as error:
            track.outcome = _failed(error)
            raise
        finally:
            track.leave()
            del self  # An error's traceback keeps this frame.

    def settle(self, state: int, value: Any, fence: Fence | None) -> bool:
        track = self._track
        if track.ended_at is None:
            track.outcome, track.ended_at = track.outcome or _OUTCOMES.get(state, ""), now()
        return super().settle(state, value, fence)

    def _wind_up(self) -> None:
        self._track.end()
        super()._wind_up()


@cache
def _mixed(recorded: type, kind: type) -> type:
    """The class that a run or a job is changed to, which spares all others any further check."""
    return type(kind.__name__, (recorded, kind), {"__slots__": ()})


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
    strays = [array for array in device_arrays(arguments) if device_of(array) is not home]
    return bool(strays or find_arrays(arguments, (np.ndarray,)))
