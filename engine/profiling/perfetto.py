"""A timeline in the Trace Event Format, the JSON that Perfetto and Chrome open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anabranch.engine.profiling.critical_path import overlap_of
from anabranch.engine.profiling.records import Track
from anabranch.engine.profiling.timeline import HOST, Row, Span, Timeline

Event = dict[str, Any]


def write_trace(timeline: Timeline, path: Path) -> None:
    """One event a line, so that no copy of the whole text is ever held."""
    notes = json.dumps({"notes": timeline.notes()})
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit": "ns", "otherData": {notes}, "traceEvents": [')
        for index, event in enumerate(_Trace(timeline).events()):
            file.write(f"{',' * bool(index)}\n{_encode(event)}")
        file.write("\n]}\n")


def _encode(event: Event) -> str:
    # Perfetto takes a string that ends in an escaped backslash to go on, and refuses the trace.
    return json.dumps(event).replace("\\\\", "\\u005c")


class _Trace:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        rows = timeline.rows()
        groups = dict.fromkeys([HOST, *(row.group for row in rows)])
        self._pids = {group: pid for pid, group in enumerate(groups, 1)}
        # Above the pids, since Perfetto takes a thread with its process's number as the main one.
        self._tids = {row: tid for tid, row in enumerate(rows, len(groups) + 1)}
        self._run_numbers = {run: number for number, run in enumerate(timeline.runs(), 1)}
        self._critical = {span for step in overlap_of(timeline).path for span in step.spans}

    def events(self) -> Iterator[Event]:
        for group, pid in self._pids.items():
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": group}}
        for row in self._tids:
            yield {"ph": "M", "name": "thread_name", **self._place(row), "args": {"name": row.name}}
        for run in self._run_numbers:
            yield from self._run(run)
        for track, steps in self._timeline.steps_of.items():
            for index, span in enumerate(span for step in steps for span in step.spans):
                yield self._slice(span, {} if index else self._waited(track))

    def _place(self, row: Row) -> Event:
        return {"pid": self._pids[row.group], "tid": self._tids[row]}

    def _microseconds(self, time: int) -> float:
        return (time - self._timeline.origin) / 1e3

    def _waited(self, track: Track) -> Event:
        waits = self._timeline.waits(track)
        found: Event = {"waited_us": {reason: time / 1e3 for reason, time in waits.most_common()}}
        if track.after:
            found["after"] = self._timeline.last_predecessor(track)
        return found

    def _run(self, run: Track) -> Iterator[Event]:
        """An asynchronous slice, since runs overlap and belong to no thread."""
        number = self._run_numbers[run]
        common = {"name": run.name, "cat": "run", "id": number, "pid": self._pids[HOST]}
        args = {"run": number, "outcome": self._timeline.outcome(run), **self._waited(run)}
        yield {"ph": "b", **common, "ts": self._microseconds(run.made_at), "args": args}
        yield {"ph": "e", **common, "ts": self._microseconds(self._timeline.end_of(run))}

    def _slice(self, span: Span, more: Event) -> Event:
        label, track = span.label, span.track
        args = {
            "value": label.value,
            "device": label.device,
            "layer": label.scope,
            "source": label.origin,
            "run": track.run and self._run_numbers[track.run],
            "outcome": span.outcome,
            "resumed": span.is_resumed,
            "critical": span in self._critical,
        }
        return {
            "ph": "X",
            "name": label.name,
            "cat": label.kind,
            **self._place(span.row),
            "ts": self._microseconds(span.start),
            "dur": span.duration / 1e3,
            "args": {key: item for key, item in args.items() if item} | more,
        }
