"""How much of the work overlapped, and how much could have."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from anabranch.engine.profiling.timeline import TimedStep, Timeline
from anabranch.engine.profiling.wording import duration


@dataclass(frozen=True, slots=True)
class Overlap:
    """Times are in nanoseconds."""

    work: int  # What the nodes take one after another.
    elapsed: int  # For how long anything was in flight.
    path: list[TimedStep]  # The critical path, in order.

    @property
    def path_time(self) -> int:
        return sum(step.cost() for step in self.path)

    @property
    def reached(self) -> float:
        return self.work / (self.elapsed or 1)

    @property
    def possible(self) -> float:
        # A host that runs ahead of its device overlaps nodes that depend on each other.
        return max(self.work / (self.path_time or 1), self.reached)


def overlap_of(timeline: Timeline) -> Overlap:
    """Work that was never in flight together is taken to be in order, as calls in a loop are.

    So each busy period has a longest path of its own, and the critical path is all of those.
    """
    periods = _busy_periods(timeline)
    starts = [start for start, _ in periods]
    # The length of the path up to each step, and the step before it.
    longest: dict[TimedStep, tuple[int, TimedStep | None]] = {}
    ends: dict[int, TimedStep] = {}
    for step in timeline.steps:  # By their starts, so each comes after all that it follows.
        period = bisect.bisect_right(starts, step.start) - 1
        rivals = [other for other in step.after if other in longest and other.end >= starts[period]]
        before = max(rivals, key=lambda other: longest[other][0], default=None)
        length = step.cost() + (longest[before][0] if before else 0)
        longest[step] = length, before
        if period not in ends or length > longest[ends[period]][0]:
            ends[period] = step
    path: list[TimedStep] = []
    for end in reversed(ends.values()):
        link: TimedStep | None = end
        while link is not None:
            if link.spans:
                path.append(link)
            link = longest[link][1]
    if timeline.limit_reached:  # Runs went on past it, but their work is not known.
        last = max((span.end for span in timeline.spans), default=0)
        periods = [(start, min(end, last)) for start, end in periods if start < last]
    work = sum(step.work() for step in timeline.steps if not step.is_nested)
    return Overlap(work, sum(end - start for start, end in periods), path[::-1])


def _busy_periods(timeline: Timeline) -> list[tuple[int, int]]:
    intervals = [
        (track.made_at, max([steps[-1].end, *(s.end for step in steps for s in step.spans)]))
        for track, steps in timeline.steps_of.items()
    ]
    periods: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if periods and start <= periods[-1][1]:
            periods[-1] = periods[-1][0], max(periods[-1][1], end)
        else:
            periods.append((start, end))
    return periods


def speed_up(overlap: Overlap) -> str:
    return (
        f"{duration(overlap.work)} of work in {duration(overlap.elapsed)}: "
        f"speed-up {overlap.reached:.2f}x reached, {overlap.possible:.2f}x possible"
    )
