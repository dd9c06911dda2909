"""Running batches, checking them against single runs, and answering their requests.

A batch is a generator that yields what it waits for. The engine's workers drive it, so no event
loop copies arrays or has to stay alive for the others, and a closing engine finishes it like the
rest of its work.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeAlias

from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, origin_here
from anabranch.devices.pytorch import in_modes
from anabranch.devices.registry import has_streams
from anabranch.engine.compiler import task_paths
from anabranch.engine.ir.verify import where
from anabranch.engine.ordering.access import enclosing
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.local import LocalRunnable
from anabranch.engine.programs.runnable import Runnable
from anabranch.engine.programs.runs import ProgramRun
from anabranch.engine.runtime.run_future import RunFuture
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.runtime.waits import device_done, download
from anabranch.engine.serving.batch_axes import Axes
from anabranch.engine.serving.batch_checks import Checks
from anabranch.engine.serving.batch_extremes import Extremes, extremes_of
from anabranch.engine.serving.batch_hazards import (
    may_go_by_size,
    mixes_rows,
    proves_rows_apart,
    reads_padding,
)
from anabranch.engine.serving.batch_inputs import ROWS, Joiner, Rows
from anabranch.engine.serving.batch_outputs import Splitter, output_label
from anabranch.engine.serving.batch_probes import probe
from anabranch.engine.serving.batch_queue import Batch, BatchQueue
from anabranch.engine.serving.batch_requests import Part, Queued, Request, streams_after
from anabranch.engine.serving.batch_trees import foreign_to_host
from anabranch.engine.serving.drivers import Driver
from anabranch.engine.statistics import Statistics
from anabranch.engine.threads.blas import usable_cores
from anabranch.futures import Future, FutureCancelled
from anabranch.futures.lowlevel import SUCCEEDED, current_priority, priorities_in_use

# For each request that a batch has decided, the call that settles it. The rest run again, alone.
_Outcomes: TypeAlias = dict["Queued", Callable[[], bool]]
# By position in a batch: the first request with the same inputs, and its run alone.
_Singles: TypeAlias = dict[int, tuple[int, Future[Any]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class BatcherStatistics(Statistics):
    """The common counts are of requests, and `bytes_held` is that of their joined inputs."""

    batches: int  # That have started. Each part of a split request is one.
    rows: int  # In those batches.


class Runner:
    """All that a batcher's requests need, so they may outlive it."""

    def __init__(
        self,
        program: Runnable,
        interface: Interface,
        joiner: Joiner,
        max_size: int,
        max_delay: float,
        max_queued: int | None,
    ) -> None:
        self._program = program
        self.joiner = joiner
        graph = interface.outline
        axes = Axes(graph, joiner) if graph else None
        is_proven = bool(graph and axes and proves_rows_apart(graph, axes))
        self.checks = Checks(graph, is_proven)
        self._splitter = Splitter(interface.output, joiner, self.checks, axes)
        if graph and axes and (node := mixes_rows(graph, axes)):
            self.checks.stop_joining(f"{where(node)} works across rows")
        elif graph and axes and (node := reads_padding(graph, axes, joiner)):
            self.checks.stop_padding(f"the padding could change the result of {where(node)}")
        self.scheduler = interface.scheduler or Scheduler(usable_cores(), manage_blas=False)
        if interface.scheduler is None:
            weakref.finalize(self, self.scheduler.let_go).atexit = False
        self.most_rows = min([max_size, *(s.high for s in joiner.batch_symbols if s.high)])
        self.replicas = interface.replicas
        # Whether only a run of a whole request can show that its parts give the same answer.
        self.needs_whole = not is_proven and (
            not graph or self.most_rows == 1 or may_go_by_size(graph)
        )
        self.queue: BatchQueue[Queued] = BatchQueue(
            _start, self.most_rows, max_delay, max_queued, interface.runs_at_once, self.replicas
        )
        self.expedited: dict[Queued, None] = {}  # While workers wait, every batch is expedited.
        self.uncounted: dict[Request, None] = {}
        self._counts: Counter[str] = Counter()
        self._runs: dict[Batch[Queued], Driver] = {}

    def withdraw(self, request: Queued) -> None:
        if (unwanted := self.queue.withdraw(request)) and (serving := self._runs.get(unwanted)):
            afterwards(serving.stop)

    def forget(self, request: Request) -> None:
        exclusively(partial(self._count, request))
        self.scheduler.forget_once_done(request)

    def _count(self, request: Request) -> None:
        if request.settle_state and request in self.uncounted:
            del self.uncounted[request]
            self._counts[self._state_of(request)] += 1

    def _state_of(self, request: Request) -> str:
        if not request.settle_state:
            return "running" if request.parts or self.queue.is_running(request) else "queued"
        if request.settle_state == SUCCEEDED:
            return "finished"
        return "cancelled" if request.cancelled() else "refused" if request.is_refused else "failed"

    def statistics(self) -> BatcherStatistics:
        def snapshot() -> tuple[Counter[str], list[Request]]:
            return self._counts.copy(), list(self.uncounted)

        counts, requests = exclusively(snapshot) or snapshot()
        # A request is done a moment before it is counted, and its caller may ask in between.
        counts.update(map(self._state_of, requests))
        inputs = (rows.joined.values() for request in requests if (rows := request.rows))
        counts["bytes_held"] = sum(array.nbytes for arrays in inputs for array in arrays)
        return BatcherStatistics(**{f.name: counts[f.name] for f in fields(BatcherStatistics)})

    def drivers_ahead_of(self, request: Queued) -> list[Driver]:
        return list(filter(None, map(self._runs.get, self.queue.ahead_of(request))))

    def _start(self, batch: Batch[Queued], first: Queued) -> None:
        serving = Driver(self.scheduler, self._serve(batch), first.work_priority, goes_first=True)
        serving = self._runs.setdefault(batch, serving)
        serving.is_expedited = bool(self.expedited)
        if priorities_in_use:  # One that was promoted until now found no driver.
            for request in list(batch.requests):
                serving.promote(request.work_priority)
        serving.post()

    def _claim(self, batch: Batch[Queued]) -> bool:
        if not self.queue.claim(batch):
            return False
        sizes = [rows.sizes[ROWS] for request in batch.requests if (rows := request.rows)]
        self._counts["batches"] += bool(sizes)
        self._counts["rows"] += sum(sizes)
        return True

    def _serve(self, batch: Batch[Queued]) -> Steps[None]:
        if not exclusively(partial(self._claim, batch)):
            self._runs.pop(batch, None)
            return
        parts = {request: rows for request in list(batch.requests) if (rows := request.rows)}
        outcomes: _Outcomes = {}
        try:
            if parts:
                outcomes = yield from self._answer(batch, parts)
        except Exception as error:
            # A batch's error may be about any of its rows, so only a lone request is shown it.
            if len(parts) == 1:
                outcomes = {request: partial(request.settle_error, error) for request in parts}
        self._runs.pop(batch, None)
        if self.scheduler.is_sweeping:  # The close ends every request, with its own reason.
            parts, outcomes = {}, {}
        # Before anybody hears, so that a caller's next request finds the program idle.
        exclusively(partial(self.queue.end, batch, [r for r in parts if r not in outcomes]))
        settled = [request for request, settle in outcomes.items() if settle()]
        # One request's slow callback must not keep the others' waiters asleep.
        for request in sorted(settled, key=Queued.has_callbacks):
            request.finish(True)

    def _answer(self, batch: Batch[Queued], parts: dict[Queued, Rows]) -> Steps[_Outcomes]:
        requests, all_rows = list(parts), list(parts.values())
        if len(requests) > 1 and not self.checks.allow(all_rows):
            return {}
        noted: task_paths.Instructions = set()
        executed = requests[0].executed if isinstance(requests[0], Part) else None
        run, joined = yield from self._run(batch, parts, noted if len(requests) > 1 else executed)
        if len(requests) == 1:
            return {requests[0]: partial(requests[0].settle_as, run)}
        if run.exception() is not None:
            return {}
        chosen = self._splitter.in_doubt(run.settled_value, joined, all_rows)
        extremes = (
            {} if self.checks.trusts(all_rows) else (yield from extremes_in(joined, run.fence))
        )
        executed = noted.copy()  # Work that a task has submitted may still be adding to it.
        is_unusual = self.checks.is_unusual(extremes, executed)
        if is_on_trial := is_unusual or self.checks.are_due(all_rows):
            chosen = list(range(len(requests)))
        elif extremes:
            chosen = sorted({*chosen, *self.checks.sample(len(requests))})
        singles = yield from self._run_singly(batch, parts, chosen)
        with streams_after(run.fence, run.settled_value) as streams:
            answers = self._splitter.split(run.settled_value, joined, all_rows)
        recheck = self._probe(batch, requests, joined, run.fence)
        if singles and not (
            yield from self._compare(answers, streams.fence, singles, all_rows, recheck)
        ):
            answers = {}
        elif is_on_trial and len({source for source, _ in singles.values()}) > 1:
            self.checks.note_usual(extremes, executed)
        if not self.checks.allow(all_rows):
            answers = {}
        outcomes: _Outcomes = {
            requests[position]: partial(requests[position].settle_value, answer, streams.fence)
            for position, answer in answers.items()
            if position in singles or position not in chosen
        }
        for position, (source, single) in singles.items():
            if position == source:
                outcomes[requests[position]] = partial(requests[position].settle_as, single)
        return outcomes

    def _run(
        self,
        batch: Batch[Queued],
        parts: dict[Queued, Rows],
        executed: task_paths.Instructions | None = None,
    ) -> Steps[tuple[Future[Any], Rows]]:
        """Run these requests of `batch` together. Returns the finished run, and its inputs."""
        # The run's code may begin before there is a future of it, and a group must wait for that.
        starting: Future[None] = Future()
        try:
            for request in parts:
                request.add_reader(starting)
            if all(request.settle_state for request in parts):
                raise FutureCancelled("nobody wants this run any more")
            run, joined = self._submit(parts, executed)
            for request in parts:
                request.add_reader(run)
        finally:
            starting.settle_as_signal()
        if not batch.requests:  # They left before the batch had begun.
            run.cancel()
        yield from until(run, cancels=run)
        for request in parts:
            if request.settle_state:  # It may have ended just after the run had wound up.
                request.cover(run.all_work())
        if run.settle_state == SUCCEEDED:
            yield from device_done(run.fence)  # A bad index on a device is reported only now.
            self._splitter.check(run.settled_value, joined)
        return run, joined

    def _submit(
        self, parts: dict[Queued, Rows], executed: task_paths.Instructions | None
    ) -> tuple[Future[Any], Rows]:
        requests, all_rows = list(parts), list(parts.values())
        after = merge_fences(request.after for request in requests)
        values = [rows.values for rows in all_rows]
        with streams_after(after, values) as streams, in_modes(requests[0].modes):
            # A part is copied too: its request may run again, even if a function writes its input.
            is_copied = len(requests) > 1 or isinstance(requests[0], Part)
            joined = self.joiner.join(all_rows) if is_copied else all_rows[0]
            if isinstance(streams, Lease):  # A run that is cancelled early never follows this.
                joining = streams.so_far()
                for request in requests:
                    request.note_reading(joining)
            # The run stands in its requests' place, ahead of later runs that write their inputs.
            places = [request.access for request in requests if request.access.is_active()]
            context = Context()
            context.run(enclosing.set, next(iter(places), None))
            context.run(task_paths.executed.set, executed)
            if priorities_in_use:
                context.run(current_priority.set, max(r.work_priority for r in requests))
            origin = None
            if has_streams():  # Its tasks follow them all.
                origin = merge_fences([origin_here(), *(request.origin for request in requests)])
            inputs = self.joiner.inputs_of(joined)
            return context.run(self._launch, requests, inputs, origin), joined

    def _launch(
        self, requests: list[Queued], inputs: list[Any], origin: Fence | None
    ) -> Future[Any]:
        """The requests know their run before it can queue a kernel, which a cancel must cover."""
        if isinstance(self._program, LocalRunnable):
            new_run = ProgramRun(self._program, inputs, None, None, origin)
            _entrust(requests, new_run.future)
            return new_run.start()
        run = self._program.submit_bound(inputs, None, origin)  # A wrapper's, or a cluster's.
        _entrust(requests, run)
        return run

    def _run_singly(
        self, batch: Batch[Queued], parts: dict[Queued, Rows], positions: list[int]
    ) -> Steps[_Singles]:
        """One after another, so that the batch takes up no more of the program than it did."""
        requests, singles = list(parts), _Singles()
        by_content: dict[object, tuple[int, Future[Any]]] = {}
        for position in positions:
            request, rows = requests[position], parts[requests[position]]
            if request.done():
                continue
            arrays = yield from download(list(rows.joined.values()), request.after)
            content = tuple(
                (array.shape, array.tobytes()) for array in map(foreign_to_host, arrays)
            )
            if content not in by_content:
                try:
                    single, _ = yield from self._run(batch, {request: rows})
                except Exception:  # It meets this error again, in a batch of its own.
                    continue
                if request.done():  # Its caller may have changed the inputs since.
                    continue
                by_content[content] = position, single
            singles[position] = by_content[content]
        return singles

    def _probe(
        self, batch: Batch[Queued], requests: list[Queued], joined: Rows, after: Fence | None
    ) -> Steps[None]:
        request = min(requests, key=Queued.done)  # The runs are on its behalf.
        request.after = merge_fences([request.after, after and after.order_only()])

        def run(rows: Rows) -> Steps[Future[Any]]:
            return (yield from self._run(batch, {request: rows}))[0]

        yield from probe(request, joined, run)

    def _compare(
        self,
        answers: dict[int, Any],
        fence: Fence | None,
        singles: _Singles,
        all_rows: list[Rows],
        recheck: Steps[None],
    ) -> Steps[bool]:
        """Whether the batch has given these requests what they got alone."""
        if any(
            p not in answers or run.settle_state != SUCCEEDED for p, (_, run) in singles.items()
        ):
            return False
        fences = [fence, *(run.fence for _, run in singles.values())]
        both = [answers[p] for p in singles], [run.settled_value for _, run in singles.values()]
        ours, theirs = yield from download(both, merge_fences(fences))
        if (path := self.checks.difference(ours, theirs)) is None:
            if self.checks.difference(ours, theirs, is_strict=True) is not None:
                yield from recheck
            sources = {source for source, _ in singles.values()}
            self.checks.note_agreement([all_rows[position] for position in sources], all_rows)
        else:
            self.checks.note_difference(all_rows, output_label(path))
        return path is None


def _start(batch: Batch[Queued], request: Queued) -> None:
    """No method, so that the queue does not keep a dropped batcher's program alive."""
    request.runner._start(batch, request)


def _entrust(requests: list[Queued], run: Future[Any]) -> None:
    if isinstance(run, RunFuture):
        run.owners = requests
    for request in requests:
        request.run = run  # First: a cancel settles it, and then reads this.
        if request.settle_state:
            request.leave_run()


def extremes_in(rows: Rows, after: Fence | None, owner: Queued | None = None) -> Steps[Extremes]:
    with streams_after(after, rows.joined) as streams:
        extremes = {path: extremes_of(array) for path, array in rows.joined.items()}
    if owner:
        owner.note_reading(streams.fence)
    return (yield from download(extremes, streams.fence))
