"""From a recording to spans on lanes, and the order that the graph imposes among them."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import NamedTuple

from anabranch.devices import Device
from anabranch.engine.profiling.records import (
    DOWNLOAD,
    IO_THREAD,
    NESTED_BLOCK,
    TURN,
    WORKER,
    ClockReading,
    Interval,
    Label,
    Recording,
    Thread,
    Track,
)
from anabranch.engine.profiling.wording import short_name
from anabranch.engine.runtime.meters import StageStatistics, added
from anabranch.engine.runtime.waits import COROUTINE

HOST = "host"
SIMULATED = " (simulated)"
_OUR_THREADS = {"anabranch-worker": "worker", "anabranch-io": "I/O thread"}


class Row(NamedTuple):
    """A lane of the timeline: a thread of the host, or a stream of a device."""

    group: str
    name: str


_COROUTINES = Row(HOST, "coroutines")


@dataclass(slots=True, eq=False)
class Span:
    """Times are nanoseconds on the host's clock."""

    label: Label
    row: Row
    start: int
    end: int
    track: Track
    is_resumed: bool = False  # An earlier span holds the beginning of this call.
    outcome: str = ""

    @property
    def duration(self) -> int:
        return self.end - self.start


@dataclass(slots=True, eq=False)
class TimedStep:
    """A node's time on one thread, with the device work that it queued, or a mere point."""

    start: int
    end: int
    label: Label | None = None
    spans: list[Span] = field(default_factory=list)
    after: list[TimedStep] = field(default_factory=list)
    is_nested: bool = False  # Its time is also that of a node further up the stack.
    helped: int = 0  # The time that other threads spent on parts of it.

    def cost(self) -> int:
        """Host and device work on a node at once, so it takes as long as the slower."""
        return max(span.duration for span in self.spans) if self.spans else 0

    def work(self) -> int:
        return self.cost() + self.helped


class Timeline:
    """A snapshot of a recording, which may still be growing."""

    def __init__(self, recording: Recording) -> None:
        self.threads = recording.threads
        self.limit_reached = recording.limit.max_spans if recording.limit.is_reached else None
        self.tracks = recording.tracks.copy()
        self.pipelines = _stage_times(recording)
        self.simulated: set[str] = set()
        self.untimed = 0  # Device work that has not finished, or was lost to a fault.
        self._now = perf_counter_ns()
        self._rows: dict[Thread, Row] = {}
        self._thread_counts: Counter[str] = Counter()
        self.steps_of: dict[Track, list[TimedStep]] = {track: [] for track in self.tracks}
        self._device_time = _align(r for track in self.tracks for r in _readings_of(track))
        for track in self.tracks:
            self.steps_of[track] = self._steps(track)
        for track in self.tracks:
            self._link(track)
        self.steps = [step for steps in self.steps_of.values() for step in steps]
        self.steps.sort(key=lambda step: step.start)
        self._link_ordered_calls()
        self.spans = [span for step in self.steps for span in step.spans]
        self.origin = self.steps[0].start if self.steps else 0
        _separate_overlaps(self.spans)

    def rows(self) -> list[Row]:
        """Workers first, devices last, and numbers in their natural order."""
        return sorted({span.row for span in self.spans}, key=_place_of)

    def runs(self) -> list[Track]:
        """Of programs, forks and lazies. A job's one track has labels, and a strand's a run."""
        return [track for track in self.tracks if not (track.labels or track.run)]

    def outcome(self, run: Track) -> str:
        return run.outcome or ("succeeded" if run.ended_at else "still running")

    def notes(self) -> list[str]:
        """What a reader must know so as not to be misled."""
        notes = []
        if self.simulated:
            devices = ", ".join(sorted(self.simulated))
            notes.append(f"Times on {devices} are simulated, and say nothing of a real GPU.")
        if self.untimed:
            notes.append(f"Left out: {self.untimed} device span(s) that have not finished.")
        if self.limit_reached:
            notes.append(f"Recording stopped at its limit, max_spans={self.limit_reached}.")
        return notes

    def end_of(self, track: Track) -> int:
        return self.steps_of[track][-1].start

    def waits(self, track: Track) -> Counter[str]:
        """What kept the track from running, in nanoseconds by reason."""
        waits: Counter[str] = Counter()
        if track.after:  # From when its first operands were there until the last one was.
            ends = [min(self.end_of(other), track.made_at) for other in track.after]
            ready_at = max(ends)
            waits[self.last_predecessor(track)] = ready_at - min(ends)
        elif track.run and track.parent:
            ready_at = track.parent[1]
        else:
            ready_at = track.made_at
        waits[WORKER] = track.made_at - ready_at
        for pause in track.pauses.copy():
            if track.run or pause.reason != NESTED_BLOCK:  # A run's block is its work.
                waits[pause.reason] += pause.end - pause.start
        for step in self.steps_of[track]:
            if on_device := [span for span in step.spans if span.row.group != HOST]:
                waits["its stream"] = on_device[0].start - step.start
                break
        return +waits

    def last_predecessor(self, track: Track) -> str:
        """The node whose end let the strand start, if it has any before it in its block."""
        last = max(track.after, key=self.end_of, default=None)
        return short_name(label) if last and (label := last.labels[-1]) else ""

    def _row_of(self, thread: Thread) -> Row:
        if thread not in self._rows:
            name = _OUR_THREADS.get(thread.name, thread.name)
            self._thread_counts[name] += 1
            count = self._thread_counts[name]
            is_numbered = count > 1 or thread.name in _OUR_THREADS
            self._rows[thread] = Row(HOST, f"{name} {count}" if is_numbered else name)
        return self._rows[thread]

    def _steps(self, track: Track) -> list[TimedStep]:
        """The track in order, between a point where it was made and one where it ended."""
        times = track.times.copy()  # First: what is read after it can only be newer.
        steps = [TimedStep(track.made_at, track.made_at)]
        position, shown = -1, -1
        for interval in track.intervals.copy():
            if interval.first >= len(times):
                break
            last = interval.last
            if last is not None and last >= len(times):  # It ended after `times` was copied.
                last = None
            for index in range(interval.first, len(times) if last is None else last):
                position += index > interval.first
                is_running = index + 1 == len(times) and last is None
                end = max(self._now, times[index]) if is_running else times[index + 1]
                step = TimedStep(times[index], end, is_nested=interval.outer in self.steps_of)
                steps.append(step)
                # All that an ordered or blocking task does before these pauses is ask for them.
                only_asks = index + 1 == last and interval.paused_for in (TURN, IO_THREAD)
                if 0 <= position < len(track.labels) and not only_asks:
                    step.label = track.labels[position]
                if step.label:
                    self._add_spans(step, track, interval, index, shown == position, is_running)
                    shown = position
        if spans := [span for step in steps[::-1] for span in step.spans][:1]:
            spans[0].outcome = spans[0].outcome or track.outcome
        self._add_parts(track, steps)
        self._add_downloads(track, steps)
        self._add_coroutines(track, steps)
        end = max(track.ended_at or 0, *(step.end for step in steps))
        return [*steps, TimedStep(end, end)]

    def _add_spans(
        self,
        step: TimedStep,
        track: Track,
        on: Interval,
        index: int,
        is_resumed: bool,
        is_running: bool,
    ) -> None:
        assert step.label is not None
        row, outcome = self._row_of(on.thread), "still running" * is_running
        step.spans.append(Span(step.label, row, step.start, step.end, track, is_resumed, outcome))
        if index in track.readings:
            readings = track.readings[index], track.readings.get(index + 1)
            self._add_device_span(step, track, *readings, is_resumed)

    def _add_device_span(
        self,
        step: TimedStep,
        track: Track,
        begun: ClockReading | None,
        ended: ClockReading | None,
        is_resumed: bool,
    ) -> None:
        start, end = self._device_time.get(begun), self._device_time.get(ended)
        if begun is None or start is None or end is None:
            self.untimed += 1
            return
        group = str(begun.device)
        if begun.stamp.is_simulated:
            self.simulated.add(group)
            group += SIMULATED
        step.label = step.label or DOWNLOAD
        row = Row(group, begun.stream)
        step.spans.append(Span(step.label, row, start, max(start, end), track, is_resumed))

    def _add_parts(self, track: Track, steps: list[TimedStep]) -> None:
        for thread, start, end in track.parts.copy():
            if (step := _step_at(steps, start)).label:
                step.spans.append(Span(step.label, self._row_of(thread), start, end, track, True))
                step.helped += end - start

    def _add_downloads(self, track: Track, steps: list[TimedStep]) -> None:
        for begun, ended in track.downloads.copy():
            step = _step_at(steps, begun.asked_at) if begun else steps[0]
            if step.label and step.label.kind != "transfer":  # A node fetched its own operand.
                step = TimedStep(step.end, step.end)
                bisect.insort_left(steps, step, key=lambda step: step.start)
            self._add_device_span(step, track, begun, ended, False)

    def _add_coroutines(self, track: Track, steps: list[TimedStep]) -> None:
        """A coroutine holds no thread, but a serial run would have to wait for it all the same."""
        for reason, start, end in track.pauses.copy():
            if reason != COROUTINE:
                continue
            index = bisect.bisect_right(steps, start, key=lambda step: step.start)
            if label := next(filter(None, (steps[i].label for i in range(index - 1, 0, -1))), None):
                span = Span(label, _COROUTINES, start, end, track, True)
                steps.insert(index, TimedStep(start, end, label, [span]))

    def _link(self, track: Track) -> None:
        steps = self.steps_of[track]
        for earlier, later in itertools.pairwise(steps):
            later.after.append(earlier)
        steps[0].after += [self.steps_of[other][-1] for other in track.after]
        if track.parent and (theirs := self.steps_of.get(track.parent[0])):
            steps[0].after.append(_last_finished(theirs, track.parent[1]))
        for time, other in track.follows.copy():
            index = bisect.bisect_left(steps, time, hi=len(steps) - 1, key=lambda step: step.start)
            if theirs := self.steps_of.get(other):
                # A job completes its future a moment before its track ends.
                steps[index].after.append(_last_finished(theirs, steps[index].start))

    def _link_ordered_calls(self) -> None:
        last_call: dict[int, TimedStep] = {}
        for step in self.steps:
            if step.label and step.label.turnstile and not step.spans[0].is_resumed:
                if earlier := last_call.get(step.label.turnstile):
                    step.after.append(earlier)
                last_call[step.label.turnstile] = step


def _step_at(steps: Sequence[TimedStep], time: int) -> TimedStep:
    return steps[max(bisect.bisect_right(steps, time, key=lambda step: step.start) - 1, 0)]


def _last_finished(steps: Sequence[TimedStep], time: int) -> TimedStep:
    return steps[max(bisect.bisect_right(steps, time, key=lambda step: step.end) - 1, 0)]


def _place_of(row: Row) -> tuple[bool, str, bool, str, int, str]:
    stem = row.name.split(" ")[0]
    return row.group != HOST, row.group, stem != "worker", stem, len(row.name), row.name


def _readings_of(track: Track) -> Iterable[ClockReading]:
    pairs = track.downloads.copy()
    return filter(None, [*track.readings.copy().values(), *itertools.chain(*pairs)])


def _align(readings: Iterable[ClockReading]) -> dict[ClockReading | None, int]:
    """The host's time of each timestamp that its device has taken.

    No timestamp is taken before the host asks for it, and one on an idle stream is taken at once.
    So the earliest shift that keeps to the first rule is right to within a launch's latency,
    and nothing has to wait for the device to find it.
    """
    by_device: dict[Device, list[ClockReading]] = defaultdict(list)
    for reading in sorted(readings, key=lambda reading: reading.asked_at):
        if reading.stamp.seconds_since(reading.stamp) is not None:
            by_device[reading.device].append(reading)
    times: dict[ClockReading | None, int] = {}
    for taken in by_device.values():
        # From neighbour to neighbour, since CUDA gives a long interval only in single precision.
        gaps = (b.stamp.seconds_since(a.stamp) or 0.0 for a, b in itertools.pairwise(taken))
        offsets = [round(seconds * 1e9) for seconds in itertools.accumulate(gaps, initial=0.0)]
        pairs = list(zip(taken, offsets, strict=True))
        shift = max(reading.asked_at - offset for reading, offset in pairs)
        times.update((reading, offset + shift) for reading, offset in pairs)
    return times


def _separate_overlaps(spans: Iterable[Span]) -> None:
    """Give further rows to coroutines that overlap, and to strands that share a stream.

    Spans on one thread need none: they follow or contain one another.
    """
    by_row: dict[Row, list[Span]] = defaultdict(list)
    for span in spans:
        if span.row.group != HOST or span.row == _COROUTINES:
            by_row[span.row].append(span)
    for row, sharers in by_row.items():
        busy: list[tuple[int, int]] = []  # A heap of each row's end and number.
        free: list[int] = []
        for span in sorted(sharers, key=lambda span: (span.start, span.end)):
            while busy and busy[0][0] <= span.start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            number = heapq.heappop(free) if free else len(busy) + 1
            heapq.heappush(busy, (span.end, number))
            if number > 1:
                span.row = Row(row.group, f"{row.name} ({number})")


def _stage_times(recording: Recording) -> list[list[StageStatistics]]:
    """For each pipeline, over all its loops. It is known by the names of its stages."""
    totals: dict[tuple[str, ...], list[StageStatistics]] = {}
    for meters in recording.pipelines.copy():
        names = tuple(meter.name for meter in meters)
        totals[names] = added(totals.get(names) or map(StageStatistics, names), meters)
    return list(totals.values())
