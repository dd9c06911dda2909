"""Concurrent requests, joined into batches: the public class, and how a request is admitted."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from anabranch.devices import faults
from anabranch.devices.cpu import host_work
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import origin_here, with_origin
from anabranch.devices.pytorch import in_modes
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams
from anabranch.engine.errors import GraphError, Overloaded
from anabranch.engine.ir import Graph
from anabranch.engine.ordering.access import has_writers
from anabranch.engine.ordering.places import await_inputs
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import NewRun, Runnable, as_runnable
from anabranch.engine.runtime.arguments import PLAIN, futures_in, with_values
from anabranch.engine.runtime.waits import device_done
from anabranch.engine.serving.batch_functions import as_program
from anabranch.engine.serving.batch_inputs import ROWS, Joiner, Rows
from anabranch.engine.serving.batch_parts import answer_in_parts
from anabranch.engine.serving.batch_requests import Request, streams_after
from anabranch.engine.serving.batch_runs import BatcherStatistics, Runner
from anabranch.engine.serving.drivers import Driver
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, Loop, priorities_in_use

if TYPE_CHECKING:
    from anabranch.engine.engine import Engine


class Batcher(Runnable):
    """Joins concurrent requests along axis 0, runs `program` once, and splits the answers.

    Each request gets the answer that it would get alone. Where the graph shows that other rows or
    padding could change it, or an early batch differs from single runs, requests run apart.
    It is called as its program is, from any threads and loops. A cancel withdraws the request.

    Args:
        program: One without state, or a function or task. Each output must have the batch axis.
        max_size: The most rows to join. A request with more is split, where that is safe.
        max_delay: The seconds that a request waits for company, and only while the program is
            busy: an idle one starts at once.
        pad: A fill value for each input whose other axes may be padded, to at most twice the work.
            Outputs are trimmed back. Without it, only requests of one shape are joined.
        max_queued: Requests past this many, behind the oldest running batch, fail at once with
            `Overloaded`.
        engine: Where a function or a task runs.
        pad_side: The end at which the fill goes. A decoder wants "left".
    """

    def __init__(
        self,
        program: Any,
        max_size: int,
        max_delay: float,
        pad: Mapping[str, Any] | None = None,
        max_queued: int | None = None,
        *,
        engine: Engine | None = None,
        pad_side: Literal["left", "right"] = "right",
    ) -> None:
        _check_options(max_size, max_delay, pad, max_queued, pad_side)
        self._served = program
        runnable, interface, joiner = _prepare(program, engine, pad or {}, pad_side == "left")
        self._runner = runner = Runner(
            runnable, interface, joiner, int(max_size), float(max_delay), max_queued
        )
        self._interface = replace(
            interface,
            scheduler=runner.scheduler,
            runs_at_once=None,
            uses_streams=False,
            is_remote=False,
            replicas=1,
        )

    def interface(self) -> Interface:
        return self._interface

    def statistics(self) -> BatcherStatistics:
        """The counts of requests, and of the `batches` and `rows` that have started."""
        return self._runner.statistics()

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NewRun:
        self._runner.scheduler.require_open()
        return _Admission(self._runner, self._interface.signature.bind(args, kwargs), None)

    def submit_bound(
        self, inputs: list[Any], loop: Loop | None, origin: Fence | None
    ) -> Future[Any]:
        self._runner.scheduler.require_open()
        return _Admission(self._runner, inputs, origin).start()

    def __repr__(self) -> str:
        return f"<Batcher of {self._served!r}>"


def _prepare(
    program: Any, engine: Engine | None, pad: Mapping[str, Any], pads_left: bool
) -> tuple[Runnable, Interface, Joiner]:
    if (runnable := as_runnable(program)) is None:
        if isinstance(program, Graph) or not callable(program) or engine is None:
            raise TypeError(
                "expected a program, as engine.compile(graph) returns, or a function together "
                f"with engine=, got {program!r}"
            )
        if not hasattr(engine, "work_scheduler"):
            raise TypeError(f"engine must be an Engine, got {engine!r}")
        return as_program(program, engine, pad, pads_left)
    interface = runnable.interface()
    if engine is not None and getattr(engine, "work_scheduler", 0) is not interface.scheduler:
        raise ValueError("a program runs on the engine that compiled it: leave engine= out")
    if interface.state:
        raise GraphError(f"cannot batch a program with state: it {interface.state[0]}")
    if interface.written_inputs:
        name = interface.written_inputs[0]
        raise GraphError(f"cannot batch a program that writes its input {name!r}")
    return runnable, interface, Joiner(interface, pad, pads_left)


class _Admission:
    """A request whose inputs have been checked, unless some are futures."""

    def __init__(self, runner: Runner, inputs: list[Any], origin: Fence | None) -> None:
        runner.scheduler.workers.require_thread()
        self.future = request = Request(runner, inputs)
        self.access = request.access
        may_be_written = has_writers() or bool(host_work())
        arguments = None if PLAIN.issuperset(map(type, inputs)) else futures_in(inputs)
        if arguments and arguments.found:
            request.arguments = arguments
        else:
            request.rows = _checked(runner, inputs)
            if may_be_written:  # Then a converted input is copied later.
                request.arguments = arguments or futures_in(inputs)
        if has_streams():
            request.after = arrays_of(request.rows.values if request.rows else inputs)
            request.origin = origin or origin_here()

    def start(self) -> Future[Any]:
        request = self.future
        try:
            request.runner.scheduler.register(request)
            exclusively(partial(_admit, request, all(map(Future.done, request.source_futures()))))
        except BaseException:  # Nobody will get the future, so nobody else can withdraw it.
            request.cancel()
            raise
        return request


def _checked(runner: Runner, inputs: list[Any]) -> Rows:
    checks = runner.checks
    return runner.joiner.accept(inputs, checks.pads, checks.joins and not runner.needs_whole)


def _admit(request: Request, has_inputs: bool) -> None:
    runner = request.runner
    if not request.settle_state:  # Or a close has ended it, and it would stay here.
        runner.uncounted[request] = None
    try:
        runner.queue.expect(request)
    except Overloaded as refusal:
        request.is_refused = True
        # Without its frames, which hold the inputs.
        afterwards(partial(request.abandon, refusal.with_traceback(None)))
        return
    rows, access = request.rows, request.access
    if (  # Most have nothing to wait for, and need no driver.
        rows
        and not (request.arguments or request.origin or request.settle_state)
        and rows.sizes[ROWS] <= runner.most_rows
        and access.enter_unlisted(True)
        and not access.after
    ):
        _enqueue(request, rows)
        return
    driver = request.driver = Driver(runner.scheduler, _arrive(request), request.work_priority)
    # One of the inputs may be a Lazy, which runs on the thread that first waits for it.
    begin = driver.step if has_inputs else driver.post
    afterwards(partial(request.place.take, has_inputs, lambda refusal: begin()))


def _arrive(request: Request) -> Steps[None]:
    """While it waits it keeps the inputs in no variable, so that a cancel lets go of them."""
    try:
        if request.source_futures():
            arrivals = yield from await_inputs(request.source_futures(), request.place)
            if arrivals.settle_state != SUCCEEDED:
                request.finish(request.settle_as(arrivals))
                return
            request.after = merge_fences([request.after, arrivals.fence])
            del arrivals
        after = merge_fences([request.after, (yield from request.place.come())])
        if origin := request.origin:
            yield from device_done(origin.on_host())
        after = request.after = _accept(request, with_origin(after, origin))
        for device in after.homes() if after else ():
            faults.watch(device, request)
        # Inputs that are late on their device, or fail there, must not hold up a batch.
        if after and after.events:
            yield from device_done(after)
        if rows := request.rows:
            is_split = rows.sizes[ROWS] > request.runner.most_rows and _may_join(request, rows)
            if not (is_split and (yield from answer_in_parts(request, rows))):
                exclusively(partial(_enqueue, request, rows))
    except Exception as error:
        request.finish(request.settle_error(error))
    finally:
        request.driver = None
        if request.done():  # It ended before it had a place to give up.
            request.on_abandon()


def _accept(request: Request, after: Fence | None) -> Fence | None:
    arguments, request.arguments = request.arguments, None
    if arguments is None:
        return after
    inputs = with_values(arguments)
    with streams_after(after, inputs) as streams, in_modes(request.modes):
        request.rows = _checked(request.runner, inputs)
    return streams.fence  # type: ignore[no-any-return]


def _may_join(request: Request, rows: Rows) -> bool:
    return request.runner.checks.joins and not rows.runs_alone


def _enqueue(request: Request, rows: Rows) -> None:
    """Call it `exclusively`. One that must run alone fills a batch, so it waits for no company."""
    runner = request.runner
    count = rows.sizes[ROWS] if _may_join(request, rows) else runner.most_rows + 1
    runner.queue.add(request, (rows.group, request.modes), count, rows.lengths)
    if priorities_in_use:
        afterwards(request.pass_priority_on)


def _check_options(max_size: Any, max_delay: Any, pad: Any, max_queued: Any, pad_side: Any) -> None:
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
    if pad_side not in ("left", "right"):
        raise ValueError(f"pad_side must be 'left' or 'right', got {pad_side!r}")
