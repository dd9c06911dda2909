"""Concurrent requests, joined into batches.

A request that waits for its inputs, and a batch, are each a generator that yields what it waits
for. The engine's workers drive them, so no event loop copies arrays or has to stay alive for the
others, and a closing engine finishes them like the rest of its work.
"""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

from anabranch.devices import faults
from anabranch.devices.cpu import host_work
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, origin_here, with_origin
from anabranch.devices.pytorch import in_modes, modes_here
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.devices.structure import Leaves, Opaque
from anabranch.engine.compiler import task_paths
from anabranch.engine.errors import GraphError, Overloaded
from anabranch.engine.ir.verify import where
from anabranch.engine.ordering.access import Access, enclosing, has_writers
from anabranch.engine.ordering.places import Place, await_inputs
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.programs.program import Program
from anabranch.engine.programs.runnable import is_runnable
from anabranch.engine.runtime.arguments import futures_in, with_values
from anabranch.engine.runtime.run_future import RunFuture
from anabranch.engine.runtime.scheduler import Scheduler, Work
from anabranch.engine.runtime.waits import device_done, download
from anabranch.engine.serving.batch_axes import Axes
from anabranch.engine.serving.batch_checks import Checks
from anabranch.engine.serving.batch_extremes import extremes_of
from anabranch.engine.serving.batch_hazards import mixes_rows, proves_rows_apart, reads_padding
from anabranch.engine.serving.batch_inputs import ROWS, Joiner, Rows
from anabranch.engine.serving.batch_outputs import Splitter, output_label
from anabranch.engine.serving.batch_queue import Batch, BatchQueue
from anabranch.engine.serving.drivers import Driver
from anabranch.engine.threads.blas import usable_cores
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED

# For each request that a batch has decided, the call that settles it. The rest run again, alone.
_Outcomes: TypeAlias = dict["_Request", Callable[[], bool]]
# By position in a batch: the first request with the same inputs, and its run alone.
_Singles: TypeAlias = dict[int, tuple[int, Future[Any]]]


class Batcher(Opaque):
    """Joins concurrent requests along axis 0, runs `program` once, and splits the answers.

    Each request gets the answer that it would get alone. Where the graph shows that other rows or
    padding could change it, or an early batch differs from single runs, requests run apart.
    Safe to call from many threads and loops.

    Args:
        program: One without state, each of whose outputs has the batch axis.
        max_size: The most rows to join. A request with more runs alone.
        max_delay: The seconds that a request waits for company, and only while the program is
            busy: an idle one starts at once.
        pad: A fill value for each input whose other axes may be padded to the batch's longest.
            Outputs are trimmed back. Without it, only requests of one shape are joined.
        max_queued: Requests past this many, behind the oldest running batch, fail at once with
            `Overloaded`.
    """

    def __init__(
        self,
        program: Any,
        max_size: int,
        max_delay: float,
        pad: Mapping[str, Any] | None = None,
        max_queued: int | None = None,
    ) -> None:
        _check_options(max_size, max_delay, pad, max_queued)
        if not is_runnable(program):
            raise TypeError(
                f"expected a program, as engine.compile(graph) returns, got {program!r}"
            )
        interface = program.interface()
        if interface.state:
            raise GraphError(f"cannot batch a program with state: it {interface.state[0]}")
        if interface.written_inputs:
            name = interface.written_inputs[0]
            raise GraphError(f"cannot batch a program that writes its input {name!r}")
        self._program = program
        self._signature = interface.signature
        self._joiner = Joiner(interface, pad or {})
        graph = interface.outline
        axes = Axes(graph, self._joiner) if graph else None
        self._checks = Checks(graph, bool(graph and axes and proves_rows_apart(graph, axes)))
        self._splitter = Splitter(interface.output, self._joiner, self._checks, axes)
        if graph and axes and (node := mixes_rows(graph, axes)):
            self._checks.stop_joining(f"{where(node)} works across rows")
        elif graph and axes and (node := reads_padding(graph, axes, self._joiner)):
            self._checks.stop_padding(f"the padding could change the result of {where(node)}")
        self._scheduler = interface.scheduler or Scheduler(usable_cores(), manage_blas=False)
        if interface.scheduler is None:
            weakref.finalize(self, self._scheduler.let_go).atexit = False
        most_rows = min([max_size, *(s.high for s in self._joiner.batch_symbols if s.high)])
        self._most_rows = most_rows
        self._queue: BatchQueue[_Request] = BatchQueue(
            _start, most_rows, float(max_delay), max_queued, interface.runs_at_once
        )
        self._runs: dict[Batch[_Request], Driver] = {}
        self._expedited: dict[_Request, None] = {}  # While workers wait, every batch is expedited.

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Return a future of one request's answer, at once. Cancelling it withdraws the request.

        It takes the program's own arguments. A wrong one raises `InputError` here; one that
        arrives by a future fails the request.
        """
        self._scheduler.require_open()
        inputs = self._signature.bind(args, kwargs)
        self._scheduler.workers.require_thread()
        request = _Request(self, inputs)
        arguments, may_be_written = futures_in(inputs), has_writers() or bool(host_work())
        if not arguments.found:
            request._rows = self._joiner.accept(inputs, self._checks.pads)
        if arguments.found or may_be_written:  # Then a converted input is copied later.
            request._arguments = arguments
        if has_streams():
            request._after = arrays_of(request._rows.values if request._rows else inputs)
            request._origin = origin_here()
        try:
            self._scheduler.register(request)
            exclusively(partial(self._admit, request, all(map(Future.done, arguments.found))))
        except BaseException:  # Nobody will get the future, so nobody else can withdraw it.
            request.cancel()
            raise
        return request

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Await one request's answer. Cancelling the awaiting task withdraws the request."""
        request = self.submit(*args, **kwargs)
        try:
            return await request
        finally:
            request.cancel()
            del request  # An error's traceback keeps this frame.

    def _admit(self, request: _Request, has_inputs: bool) -> None:
        try:
            self._queue.expect(request)
        except Overloaded as refusal:
            # Without its frames, which hold the inputs.
            afterwards(partial(request.abandon, refusal.with_traceback(None)))
            return
        driver = request._driver = Driver(self._scheduler, self._arrive(request))
        # One of the inputs may be a Lazy, which runs on the thread that first waits for it.
        begin = driver.step if has_inputs else driver.post
        afterwards(partial(request._place.take, has_inputs, lambda refusal: begin()))

    def _arrive(self, request: _Request) -> Steps[None]:
        """While it waits it keeps the inputs in no variable, so that a cancel lets go of them."""
        try:
            if request._futures():
                arrivals = yield from await_inputs(request._futures(), request._place)
                if arrivals.settle_state != SUCCEEDED:
                    request._finish(request.settle_as(arrivals))
                    return
                request._after = merge_fences([request._after, arrivals.fence])
                del arrivals
            after = merge_fences([request._after, (yield from request._place.come())])
            if origin := request._origin:
                yield from device_done(origin.on_host())
            after = request._after = self._accept(request, with_origin(after, origin))
            for device in after.homes() if after else ():
                faults.watch(device, request)
            # Inputs that are late on their device, or fail there, must not hold up a batch.
            if after and after.events:
                yield from device_done(after)
            if rows := request._rows:
                group, room = (rows.group, request._modes), rows.sizes[ROWS]
                if not self._checks.joins:  # It fills a batch, so it waits for no company.
                    room = self._most_rows + 1
                exclusively(partial(self._queue.add, request, group, room))
        except Exception as error:
            request._finish(request.settle_error(error))
        finally:
            request._driver = None
            if request.done():  # It ended before it had a place to give up.
                request.on_abandon()

    def _accept(self, request: _Request, after: Fence | None) -> Fence | None:
        arguments, request._arguments = request._arguments, None
        if arguments is None:
            return after
        inputs = with_values(arguments)
        with _streams_after(after, inputs) as streams, in_modes(request._modes):
            request._rows = self._joiner.accept(inputs, self._checks.pads)
        return streams.fence  # type: ignore[no-any-return]

    def _withdraw(self, request: _Request) -> None:
        if (unwanted := self._queue.withdraw(request)) and (serving := self._runs.get(unwanted)):
            afterwards(serving.stop)

    def _forget(self, request: _Request) -> None:
        self._expedited.pop(request, None)
        self._scheduler.forget_once_done(request)

    def _start(self, batch: Batch[_Request]) -> None:
        serving = Driver(self._scheduler, self._serve(batch), goes_first=True)
        serving = self._runs.setdefault(batch, serving)
        serving.is_expedited = bool(self._expedited)
        serving.post()

    def _serve(self, batch: Batch[_Request]) -> Steps[None]:
        if not exclusively(partial(self._queue.claim, batch)):
            self._runs.pop(batch, None)
            return
        parts = {request: rows for request in list(batch.requests) if (rows := request._rows)}
        outcomes: _Outcomes = {}
        try:
            if parts:
                outcomes = yield from self._answer(batch, parts)
        except Exception as error:
            # A batch's error may be about any of its rows, so only a lone request is shown it.
            if len(parts) == 1:
                outcomes = {request: partial(request.settle_error, error) for request in parts}
        self._runs.pop(batch, None)
        if self._scheduler.is_sweeping:  # The close ends every request, with its own reason.
            parts, outcomes = {}, {}
        # Before anybody hears, so that a caller's next request finds the program idle.
        exclusively(partial(self._queue.end, batch, [r for r in parts if r not in outcomes]))
        settled = [request for request, settle in outcomes.items() if settle()]
        # One request's slow callback must not keep the others' waiters asleep.
        for request in sorted(settled, key=_Request._has_callbacks):
            request._finish(True)

    def _answer(self, batch: Batch[_Request], parts: dict[_Request, Rows]) -> Steps[_Outcomes]:
        requests, all_rows = list(parts), list(parts.values())
        if len(requests) > 1 and not self._checks.allow(all_rows):
            return {}
        noted: task_paths.Instructions = set()
        run, joined = yield from self._run(batch, parts, noted if len(requests) > 1 else None)
        if len(requests) == 1:
            return {requests[0]: partial(requests[0].settle_as, run)}
        if run.exception() is not None:
            return {}
        chosen, extremes = self._splitter.in_doubt(run.settled_value, joined, all_rows), {}
        if not self._checks.trusts(all_rows):
            with _streams_after(run.fence, joined.joined) as streams:
                extremes = {path: extremes_of(array) for path, array in joined.joined.items()}
            extremes = yield from download(extremes, streams.fence)
        executed = noted.copy()  # Work that a task has submitted may still be adding to it.
        is_unusual = self._checks.is_unusual(extremes, executed)
        if is_on_trial := is_unusual or self._checks.are_due(all_rows):
            chosen = list(range(len(requests)))
        elif extremes:
            chosen = sorted({*chosen, *self._checks.sample(len(requests))})
        singles = yield from self._run_singly(batch, parts, chosen)
        with _streams_after(run.fence, run.settled_value) as streams:
            answers = self._splitter.split(run.settled_value, joined, all_rows)
        if singles and not (yield from self._compare(answers, streams.fence, singles, all_rows)):
            answers = {}
        elif is_on_trial and len({source for source, _ in singles.values()}) > 1:
            self._checks.note_usual(extremes, executed)
        if not self._checks.allow(all_rows):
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
        batch: Batch[_Request],
        parts: dict[_Request, Rows],
        executed: task_paths.Instructions | None = None,
    ) -> Steps[tuple[Future[Any], Rows]]:
        """Run these requests of `batch` together. Returns the finished run, and its inputs."""
        requests, all_rows = list(parts), list(parts.values())
        after = merge_fences(request._after for request in requests)
        with _streams_after(after, [rows.values for rows in all_rows]):
            joined = self._joiner.join(all_rows)
            # The run stands in its requests' place, ahead of later runs that write their inputs.
            places = [request._access for request in requests if request._access.is_active()]
            context = Context()
            context.run(enclosing.set, next(iter(places), None))
            context.run(task_paths.executed.set, executed)
            inputs = list(joined.values.values())
            if isinstance(self._program, Program) and has_streams():  # Its tasks follow them all.
                origin = merge_fences([origin_here(), *(request._origin for request in requests)])
                submit = partial(self._program.submit_bound, inputs, None, origin)
            else:
                args, kwargs = self._signature.unbind(inputs)
                submit = partial(self._program.submit, *args, **kwargs)
            with in_modes(requests[0]._modes):
                run = context.run(submit)
        if isinstance(run, RunFuture):
            run.owners = requests
        for request in list(batch.requests):
            if request in parts:
                request._run = run
        if not batch.requests:  # They left before the batch had begun.
            run.cancel()
        yield from until(run, cancels=run)
        if run.settle_state == SUCCEEDED:
            yield from device_done(run.fence)  # A bad index on a device is reported only now.
            self._splitter.check(run.settled_value, joined)
        return run, joined

    def _run_singly(
        self, batch: Batch[_Request], parts: dict[_Request, Rows], positions: list[int]
    ) -> Steps[_Singles]:
        """One after another, so that the batch takes up no more of the program than it did."""
        requests, singles = list(parts), _Singles()
        by_content: dict[object, tuple[int, Future[Any]]] = {}
        for position in positions:
            request, rows = requests[position], parts[requests[position]]
            if request.done():
                continue
            arrays = yield from download(list(rows.joined.values()), request._after)
            content = tuple((array.shape, array.tobytes()) for array in arrays)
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

    def _compare(
        self, answers: dict[int, Any], fence: Fence | None, singles: _Singles, all_rows: list[Rows]
    ) -> Steps[bool]:
        """Whether the batch has given these requests what they got alone."""
        if any(
            p not in answers or run.settle_state != SUCCEEDED for p, (_, run) in singles.items()
        ):
            return False
        fences = [fence, *(run.fence for _, run in singles.values())]
        both = [answers[p] for p in singles], [run.settled_value for _, run in singles.values()]
        path = self._checks.difference(*(yield from download(both, merge_fences(fences))))
        if path is None:
            sources = {source for source, _ in singles.values()}
            self._checks.note_agreement([all_rows[position] for position in sources], all_rows)
        else:
            self._checks.note_difference(all_rows, output_label(path))
        return path is None

    def __repr__(self) -> str:
        return f"<Batcher of {self._program!r}>"


class _Request(Work):
    __slots__ = (
        "_access",
        "_after",
        "_arguments",
        "_batcher",
        "_driver",
        "_modes",
        "_origin",
        "_place",
        "_rows",
        "_run",
        "is_expedited",
    )

    def __init__(self, batcher: Batcher, inputs: list[Any]) -> None:
        super().__init__()
        self._batcher = batcher
        self.is_expedited = False
        self._modes = modes_here()
        self._access = Access(inputs).hold_for(self)
        self._place = Place(self, (), self._access)
        self._driver: Driver | None = None  # Until it waits for nothing but its batch.
        self._arguments: Leaves | None = None  # While the inputs have yet to be checked for good.
        self._rows: Rows | None = None
        self._after: Fence | None = None
        self._origin: Fence | None = None
        self._run: Future[Any] | None = None

    def _futures(self) -> list[Future[Any]]:
        return arguments.found if (arguments := self._arguments) else []

    def _has_callbacks(self) -> bool:
        return not all(listener.is_waiter for listener in list(self.done_listeners))

    def _finish(self, settled: bool) -> None:
        if settled:
            self._let_go()
            self.announce(True)

    def _let_go(self) -> None:
        self._arguments = self._rows = self._after = self._origin = self._run = None
        self._place.give_up(None)
        self._batcher._forget(self)

    def on_abandon(self) -> None:
        if driver := self._driver:
            driver.stop()
        exclusively(partial(self._batcher._withdraw, self))
        self._let_go()

    def on_expedite(self) -> None:
        self.is_expedited = True
        self._batcher._expedited[self] = None
        if self.settle_state:
            self._batcher._expedited.pop(self, None)
        for driver in self._drivers():
            driver.expedite()

    def queued_so_far(self) -> Fence | None:
        """That of its batch, whose run may be reading its inputs."""
        run = self._run
        work = run and (run.fence or run.queued_so_far())
        return work.order_only() if work else None

    def _drivers(self) -> list[Driver]:
        batcher = self._batcher
        serving = map(batcher._runs.get, batcher._queue.ahead_of(self))
        return list(filter(None, [self._driver, *serving]))

    def source_futures(self) -> Iterable[Future[Any]]:
        return self._futures()

    def awaited(self) -> Iterable[Future[Any]]:
        return [future for driver in self._drivers() for future in driver.awaited()]

    def describe(self, thread: threading.Thread) -> str:
        return "a batched request"


def _start(batch: Batch[_Request], request: _Request) -> None:
    """No method, so that the queue does not keep a dropped batcher and its program alive."""
    request._batcher._start(batch)


def _streams_after(after: Fence | None, value: object) -> AbstractContextManager[Any]:
    """Streams on which to read `value`, if it is on a device. `.fence` is then the work done."""
    if after and (arrays := arrays_of(value)).arrays:
        return Lease(merge_fences([after.without_arrays(), arrays]))
    if after:
        after.accept_hand_offs()
    return nullcontext(SimpleNamespace(fence=after))


def _check_options(max_size: Any, max_delay: Any, pad: Any, max_queued: Any) -> None:
    if not isinstance(max_size, numbers.Integral) or int(max_size) < 1:
        raise ValueError(f"max_size must be an integer of at least 1, got {max_size!r}")
    if not (isinstance(max_delay, numbers.Real) and float(max_delay) >= 0):
        raise ValueError(f"max_delay must be a number of seconds, at least 0, got {max_delay!r}")
    if not isinstance(pad, Mapping | None):
        raise TypeError(f"pad must map the names of inputs to fill values, got {pad!r}")
    if max_queued is not None and not (
        isinstance(max_queued, numbers.Integral) and int(max_queued) >= 0
    ):
        raise ValueError(f"max_queued must be None or an integer of at least 0, got {max_queued!r}")
