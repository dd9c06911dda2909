"""Stages that overlap."""

from __future__ import annotations

import math
import numbers
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import Any, Final

from anabranch.devices import Device, DeviceLike
from anabranch.devices.structure import Opaque
from anabranch.engine.engine import Engine
from anabranch.engine.pipelines.combined import Combined, length_of
from anabranch.engine.pipelines.flow import Counts, Flow
from anabranch.engine.pipelines.lines import meters_for
from anabranch.engine.pipelines.progress import ProgressBar
from anabranch.engine.pipelines.results import Results
from anabranch.engine.pipelines.sources import is_iterable
from anabranch.engine.pipelines.stages import (
    BatchStage,
    Branching,
    BranchStage,
    CallStage,
    Skip,
    Stage,
    WithOptions,
    call_stage,
    labelled,
)
from anabranch.engine.pipelines.statistics import PipelineStatistics, Totals
from anabranch.futures.lowlevel import Loop, current_priority


def _require_count(name: str, count: Any) -> None:
    if not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")


class Pipeline(Opaque):
    """Stages that work on different items at the same time. Each gets the last one's result.

    Args:
        stages: Graphs, programs, tasks, plain or coroutine functions, other pipelines, and what
            `stage`, `branch` and `batch` return. For a graph or a program with several inputs, a
            tuple binds by position and a dict by name.
        depth: How many items a stage may hold. One counts until its device work has ended, and
            the next stage or the consumer has taken it.
        placement: Maps the devices that graphs, tasks and `devices=` name to real ones.
    """

    SKIP: Final = Skip.SKIP
    """A stage returns this to drop its item."""

    def __init__(
        self,
        engine: Engine,
        stages: Iterable[Any],
        depth: int = 2,
        placement: Mapping[DeviceLike, DeviceLike] | None = None,
    ) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"a pipeline takes an Engine first, then its stages; got {engine!r}")
        if not isinstance(stages, Iterable):
            raise TypeError(f"stages must be a list, got {stages!r}")
        _require_count("depth", depth)
        self._engine = engine
        self._depth = depth
        self._placement = {Device(old): Device(new) for old, new in (placement or {}).items()}
        self._given = list(stages)
        self._stages = self._prepare(self._given, "stage ")
        if not self._stages:
            raise ValueError("a pipeline needs at least one stage")
        self._totals = Totals(meters_for(self._stages))

    @staticmethod
    def stage(
        work: Any,
        *,
        depth: int | None = None,
        flush: Callable[[], Any] | None = None,
        devices: Iterable[DeviceLike] | None = None,
        expand: bool = False,
    ) -> WithOptions:
        """Give one stage options of its own.

        Args:
            depth: In place of the pipeline's.
            flush: Called after the stage's last item, as the stage would be. Its result is one
                more item, unless it is `SKIP`. It makes a function or a task `ordered`.
            devices: One replica of a graph, a task or a function on each, with `depth` items.
            expand: `work` returns an iterable or an async iterable, and each element goes on as an
                item. It is read only as fast as there is room.
        """
        if isinstance(work, Pipeline | WithOptions | Branching | BatchStage):
            raise TypeError(
                "stage() takes a graph, a program, a task or a function: give the options to the "
                "stages inside a pipeline or a branch, each in one call"
            )
        if depth is not None:
            _require_count("depth", depth)
        if flush is not None and not callable(flush):
            raise TypeError(f"flush must be a function without arguments, got {flush!r}")
        if isinstance(devices, str | int | Device):
            raise TypeError(f"devices must be a list, such as [{devices!r}]")
        named = None if devices is None else [Device(device) for device in devices]
        return WithOptions(work, depth, flush, named, bool(expand))

    @staticmethod
    def branch(*stages: Any, **named: Any) -> Branching:
        """A stage that sends each item through all of these at once. Each may be a list of stages.

        The results go on as a tuple, or as a dict if the branches have names. If one of them drops
        the item, it is dropped.
        """
        if bool(stages) == bool(named):
            raise TypeError("branch() takes one or more branches, all by position or all by name")
        given = stages or named.values()
        branches = [list(one) if isinstance(one, list | tuple) else [one] for one in given]
        if not all(branches):
            raise ValueError("a branch needs at least one stage: `lambda x: x` passes items on")
        return Branching(branches, list(named))

    @staticmethod
    def batch(size: int, max_delay: float | None = None) -> BatchStage:
        """A stage that makes lists of `size` items, the last one shorter.

        With `max_delay`, a list also leaves once its first item has waited that many seconds.
        """
        _require_count("size", size)
        if max_delay is not None and not (
            isinstance(max_delay, numbers.Real) and 0 <= float(max_delay) <= math.inf
        ):
            raise ValueError(f"max_delay must be None or at least 0 seconds, got {max_delay!r}")
        return BatchStage(size, None if max_delay in (None, math.inf) else max_delay)

    @staticmethod
    def merge(*sources: Iterable[Any] | AsyncIterable[Any]) -> Combined:
        """A source of the items of all these, as they come. One that blocks holds up no other."""
        return Combined(sources, False, _read)

    @staticmethod
    def zip(*sources: Iterable[Any] | AsyncIterable[Any]) -> Combined:
        """A source of tuples, with an item of each of these. It ends with the shortest."""
        return Combined(sources, True, _read)

    def map(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        return_exceptions: bool = False,
        progress: bool = False,
        *,
        ordered: bool = True,
    ) -> Results:
        """The results for `items`, for `for` or `async for`: in order, or else as they finish.

        Work starts when the first is asked for, and `items` is read only as fast as there is
        room. An item that fails raises in its place, or with `return_exceptions` is yielded as
        its error. `progress` shows a bar on standard error.
        """
        if not is_iterable(items):
            raise TypeError(f"items must be an iterable or an async iterable, got {items!r}")
        scheduler, priority = self._engine.work_scheduler, current_priority.get(None)
        scheduler.require_open()

        def make_flow(loop: Loop | None) -> Flow:
            scheduler.require_open()
            scheduler.workers.require_thread()
            flow = Flow(
                scheduler,
                self._stages,
                items,
                Counts(meters_for(self._stages)),
                loop,
                ordered=ordered,
                return_exceptions=return_exceptions,
                progress=ProgressBar(length_of(items)) if progress else None,
                priority=current_priority.get() if priority is None else priority,
            )
            self._totals.add(flow)
            if observer := scheduler.observer:
                observer.pipeline_began(flow.counts.meters)
            return flow

        return Results(self._engine, make_flow)

    def statistics(self) -> PipelineStatistics:
        """Counts over all its loops, each stage's busy, starved and blocked time, and `bottleneck`,
        the name of the one that sets the rate."""
        return self._totals.read()

    def _prepare(self, given: Iterable[Any], prefix: str) -> list[Stage]:
        stages: list[Stage] = []
        for work in given:
            label = f"{prefix}{len(stages)}"
            if isinstance(work, Pipeline):
                stages += self._stages_of(work)
            elif isinstance(work, BatchStage):
                stages.append(work)
            elif isinstance(work, Branching):
                branches = []
                for index, branch in enumerate(work.branches):
                    name = f"{label}[{work.names[index] if work.names else index}]"
                    prepared = self._prepare(branch, f"{name}.")
                    branches.append(_checked_branch(prepared, name, len(work.branches) == 1))
                stages.append(BranchStage(branches, work.names))
            else:
                options = work if isinstance(work, WithOptions) else WithOptions(work)
                previous = stages[-1] if stages else None
                stages.append(
                    call_stage(self._engine, options, label, self._depth, self._placement, previous)
                )
        return stages

    def _stages_of(self, inner: Pipeline) -> list[Stage]:
        """With their own depths, and the state of their programs unless those must be made anew."""
        outer = self._placement
        if inner._engine is self._engine and not outer:
            return inner._stages
        placement: dict[Any, Any] = {old: outer.get(d, d) for old, d in inner._placement.items()}
        return Pipeline(self._engine, inner._given, inner._depth, outer | placement)._stages

    def __repr__(self) -> str:
        return f"<Pipeline of {', '.join(label for label, _ in labelled(self._stages))}>"


def _checked_branch(
    stages: Sequence[Stage], name: str, is_alone: bool
) -> list[CallStage | BranchStage]:
    checked = []
    for stage in stages:
        adds_items = isinstance(stage, CallStage) and (stage.expands or stage.flush)
        if isinstance(stage, BatchStage) or adds_items:
            raise ValueError(
                f"{name} must give one result for each item, to be joined with those of the other "
                "branches: put a batch, an expand or a flush before the branches or after them"
            )
        checked.append(stage)
    first = checked[0]
    while isinstance(first, BranchStage):
        first = first.branches[0][0]
    if first.state_in and not is_alone:
        raise ValueError(
            f"{name} writes to its item, which the other branches are reading: begin it with a "
            "stage that makes a copy"
        )
    return checked


def _read(sources: Combined) -> Results:
    return Pipeline(Engine(threads=1, manage_blas=False), [lambda item: item]).map(sources)
