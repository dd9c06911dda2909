"""A timeline in a few tables of plain text."""

from __future__ import annotations

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import PurePath
from typing import Generic, TypeVar

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from anabranch.engine.ir.spelling import printable
from anabranch.engine.profiling.critical_path import Overlap, overlap_of, speed_up
from anabranch.engine.profiling.records import Label, Track
from anabranch.engine.profiling.timeline import TimedStep, Timeline
from anabranch.engine.profiling.wording import duration
from anabranch.engine.runtime.meters import StageStatistics, bottleneck_among

Key = TypeVar("Key", bound=Hashable)

_NUMBERS = ("time", "share", "calls", "times", "busy", "starved", "blocked", "items")
_NEVER_WRAP = 1 << 20


def summarize(timeline: Timeline, top: int | None) -> str:
    pipelines = list(map(_pipeline, timeline.pipelines))
    if not timeline.tracks:
        nothing = "Nothing was submitted to the engine inside the profile's block."
        return "\n\n".join(pipelines) or nothing
    overlap = overlap_of(timeline)
    nodes = _Costs(timeline.steps, lambda label: label)
    operators = _Costs(timeline.steps, lambda label: label.name)
    parts = ["\n".join([_counts(timeline), speed_up(overlap), *timeline.notes()]), *pipelines]
    if nodes.time:
        rows = [[*nodes.figures(label, overlap.work), *_describe(label)] for label in nodes.ranked]
        parts.append(_table("Costliest nodes", _NODE_COLUMNS, rows, top))
        if len(nodes.time) >= 2 * len(operators.time):  # Else it would say much the same.
            rows = [[*operators.figures(name, overlap.work), name] for name in operators.ranked]
            parts.append(_table("Costliest operators", [*_NUMBERS[:3], "operator"], rows, top))
        parts.append(_critical_path(overlap, top))
    parts.append(_waits(timeline, top))
    return "\n\n".join(parts)


class _Costs(Generic[Key]):
    """Time and calls by key, in the order of first appearance."""

    def __init__(
        self,
        steps: Iterable[TimedStep],
        key: Callable[[Label], Key],
        time: Callable[[TimedStep], int] = TimedStep.work,
    ) -> None:
        self.time: Counter[Key] = Counter()
        self._calls: Counter[Key] = Counter()
        for step in steps:
            if step.label:
                self.time[key(step.label)] += time(step)
                self._calls[key(step.label)] += not step.spans[0].is_resumed
        self.ranked = [found for found, _ in self.time.most_common()]

    def figures(self, key: Key, total: int) -> list[str]:
        time = self.time[key]
        return [duration(time), f"{time / (total or 1):.0%}", str(self._calls[key] or 1)]


_NODE_COLUMNS = [*_NUMBERS[:3], "node", "device", "from"]


def _describe(label: Label) -> list[str]:
    name = f"{label.name} %{label.value}" if label.value else label.name
    return [name, label.device or "-", label.scope or PurePath(label.origin).name]


def _counts(timeline: Timeline) -> str:
    runs = timeline.runs()
    jobs = [track for track in timeline.tracks if track.labels and not track.run]
    counts = [_plural(len(runs), "run")] * bool(runs)
    counts += [_plural(len(jobs), "submitted function")] * bool(jobs)
    outcomes = Counter(map(timeline.outcome, [*runs, *jobs]))
    mishaps = [f"; {count} {what}" for what, count in outcomes.items() if what != "succeeded"]
    return f"{' and '.join(counts)} on {_plural(timeline.threads, 'worker')}{''.join(mishaps)}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _pipeline(parts: Sequence[StageStatistics]) -> str:
    """The source and the consumer come first and last. They are busy while they are waited for."""
    rows = []
    for part in parts:
        times = part.busy_seconds, part.starved_seconds, part.blocked_seconds
        row = [*(duration(seconds * 1e9) for seconds in times), str(part.finished + part.failed)]
        is_stage = part is not parts[0] and part is not parts[-1]
        rows.append([*(row if is_stage else [row[0], "-", "-", "-"]), part.name])
    slowest = bottleneck_among(parts)
    title = f"Pipeline: {printable(slowest)} sets the rate" if slowest else "Pipeline"
    return _table(title, ["busy", "starved", "blocked", "items", "stage"], rows, None)


def _critical_path(overlap: Overlap, top: int | None) -> str:
    costs, total = _Costs(overlap.path, lambda label: label, TimedStep.cost), overlap.path_time
    shown = set(costs.ranked[:top])
    in_order = sorted(costs.time, key=lambda label: label not in shown)
    rows = [[*costs.figures(label, total), *_describe(label)] for label in in_order]
    return _table(f"Critical path, {duration(total)}, in order", _NODE_COLUMNS, rows, top)


def _waits(timeline: Timeline, top: int | None) -> str:
    def name_of(track: Track) -> str:
        return f"{track.run.name}: {track.name}" if track.run else track.name

    waits: dict[str, Counter[str]] = defaultdict(Counter)
    predecessors: dict[str, Counter[str]] = defaultdict(Counter)
    for track in timeline.tracks:
        predecessors[name_of(track)][timeline.last_predecessor(track)] += 1
        waits[name_of(track)].update(timeline.waits(track))
    rows = []
    for name, reasons in sorted(waits.items(), key=lambda item: -item[1].total()):
        named = [f"{reason} ({duration(time)})" for reason, time in reasons.most_common(top)]
        ((usual, _),) = predecessors[name].most_common(1)
        count = str(predecessors[name].total())
        rows.append([duration(reasons.total()), count, name, usual or "-", ", ".join(named)])
    columns = ["time", "times", "run, strand or function", "after", "waited for"]
    return _table("Waits", columns, rows, top)


def _table(title: str, columns: Sequence[str], rows: Sequence[list[str]], top: int | None) -> str:
    headers = [Column(name, justify="right" if name in _NUMBERS else "left") for name in columns]
    table = Table(*headers, box=None)
    for row in rows[:top]:
        table.add_row(*(Text(printable(cell)) for cell in row))  # Text, or names would be markup.
    text = io.StringIO()
    Console(file=text, width=_NEVER_WRAP, color_system=None, force_jupyter=False).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    if left_out := len(rows) - len(rows[:top]):
        lines.append(f" and {left_out} more")
    return "\n".join([title, *lines])
