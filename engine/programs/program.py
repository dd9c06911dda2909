"""A compiled graph, and how each of its runs is admitted, fed and wound up."""

from __future__ import annotations

import inspect
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices import CPU, faults
from anabranch.devices.cpu import host_work
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, origin_here, with_origin
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams, own_streams
from anabranch.devices.structure import Leaves
from anabranch.devices.threads import INTERRUPTS
from anabranch.engine.compiler.compiling import Compiled
from anabranch.engine.compiler.signature import Accepted
from anabranch.engine.compiler.state import ended_before, half_written
from anabranch.engine.errors import Overloaded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.access import Access, enclosing, has_writers
from anabranch.engine.ordering.limiter import Limiter, Ticket
from anabranch.engine.ordering.places import Place, await_inputs
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import Resettable, block_on
from anabranch.engine.runtime.arguments import PLAIN, futures_in, with_values
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.inline import run_inline
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.runtime.waits import device_done, download
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    Loop,
    callers_loop,
    context_for_work,
    context_on,
    running_loop,
)

# A blocking call that is this short runs on its caller's thread, and saves two hand-offs.
_INLINE_SECONDS = 2e-3


class Program(Resettable):
    """A graph that `Engine.compile` has made ready. Safe to call from many threads and loops.

    Inputs go by position or by name. They may be futures, host arrays, device arrays or DLPack
    tensors, and are borrowed until the run has ended.
    """

    def __init__(
        self,
        engine: object,
        scheduler: Scheduler,
        compiled: Compiled,
        seed: int | None,
        max_in_flight: int | None,
        max_queued: int | None,
    ) -> None:
        super().__init__([*compiled.turnstiles, *filter(None, [compiled.state])])
        self._engine = engine  # Kept alive: a dropped engine stops its threads.
        self._scheduler = scheduler
        self.compiled = compiled
        self._seed = seed
        # Of a run that left an ordered task out of step: the resets before it, and how it ended.
        self.out_of_step: tuple[int, str] | None = None
        self._run_limiter = None if max_in_flight is None else Limiter(max_in_flight, max_queued)
        self._memory_limiter = compiled.footprint and Limiter(compiled.footprint.limit)
        # Runs that take turns must also get their memory in that order, or a later one could
        # hold it while waiting for an earlier one.
        self._memory_order = Turnstile() if self._memory_limiter and self.turnstiles else None
        self.turnstiles += filter(None, [self._memory_order])

        strands = compiled.plan.strands
        self._may_run_inline = (
            not (compiled.streams or self._run_limiter or self._memory_limiter or self.turnstiles)
            and not any(strand.suspends for strand in strands)
            and not any(node.op.random for strand in strands for node in strand.nodes)
        )
        self._fixed_seconds = sum(strand.fixed_seconds for strand in strands)
        self._varying_seconds = sum(strand.varying_seconds for strand in strands)

    def interface(self) -> Interface:
        compiled, scheduler = self.compiled, self._scheduler
        tasks = [node.task for node in compiled.graph.block.walk() if node.task]
        runs_at_once = None
        if self._run_limiter:
            runs_at_once = self._run_limiter.capacity
        elif not any(task.blocking or inspect.iscoroutinefunction(task.fn) for task in tasks):
            runs_at_once = max(2, scheduler.workers.size)  # One can still feed a device ahead.
        interface = Interface.of_graph(compiled.graph, compiled.signature)
        return replace(
            interface,
            outline=compiled.outline,
            scheduler=scheduler,
            runs_at_once=runs_at_once,
            uses_streams=bool(compiled.streams),
        )

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ProgramRun:
        if self._scheduler.closing:
            self._scheduler.require_open()
        return _ProgramRun(self, self.compiled.signature.bind(args, kwargs), callers_loop())

    def submit_bound(
        self, inputs: list[Any], loop: Loop | None, origin: Fence | None
    ) -> Future[Any]:
        """`submit` on behalf of a caller elsewhere, who has that loop and device work."""
        self._scheduler.require_open()
        return _ProgramRun(self, inputs, loop, None, origin).start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and block until the outputs are ready. Ctrl-C stops the run.

        If the graph writes an input, this raises only once no node can write it any more.
        """
        if self._scheduler.closing:
            self._scheduler.require_open()
        signature = self.compiled.signature
        inputs = signature.bind(args, kwargs)
        accepted = None
        is_plain = self._may_run_inline and PLAIN.issuperset(map(type, inputs))
        if is_plain and running_loop() is None and not (own_streams and host_work()):
            access = Access(inputs, signature.written_in(inputs))
            try:
                if access.start():
                    accepted = signature.accept(inputs)
                    seconds = self._fixed_seconds + self._varying_seconds * accepted.scale
                    if seconds < _INLINE_SECONDS:
                        plan, observer = self.compiled.plan, self._scheduler.observer
                        return run_inline(plan, accepted.with_widened(), observer)
            finally:
                try:
                    access.end()
                except INTERRUPTS:  # Or later runs would wait for it for ever.
                    access.end()
                    raise
        # This frame keeps nothing of it, so that the inputs that were converted can go early.
        held = [_ProgramRun(self, inputs, callers_loop(), accepted, blocks=True)]
        del inputs, accepted
        return block_on(held.pop())

    def __repr__(self) -> str:
        return f"<Program of {self.compiled.graph!r} in {len(self.compiled.plan.strands)} strands>"


class _ProgramRun(Run):
    access: Access
    place: Place

    def __init__(
        self,
        program: Program,
        inputs: list[Any],
        loop: Loop | None,
        accepted: Accepted | None = None,
        origin: Fence | None = None,
        blocks: bool = False,
    ) -> None:
        """This checks the inputs, unless some are futures, and has no effect."""
        compiled, scheduler = program.compiled, program._scheduler
        scheduler.workers.require_thread()
        self._program = program
        self._random: np.random.Generator | None = None
        self._resets = program.resets
        self._passed: list[Turnstile] = []  # Of the ordered tasks that it has finished with.
        self._has_started = self._holds_state = self._has_called = False
        self._arguments: Leaves | None = None  # While the inputs have yet to be checked for good.
        self._accepted: Accepted | None = None
        futures = None if PLAIN.issuperset(map(type, inputs)) else futures_in(inputs)
        if futures and futures.found:
            if compiled.streams:
                inputs = futures.replaced([future.for_device_run() for future in futures.found])
                futures = futures_in(inputs)
            self._arguments = futures
        else:
            may_be_written = has_writers() or bool(own_streams and host_work())
            self._accepted = accepted or compiled.signature.accept(inputs)
            # A converted input is a copy, made too soon if earlier work is still to write it.
            values, widened = self._accepted.values, self._accepted.widened
            if may_be_written and (widened or any(map(operator.is_not, inputs, values))):
                self._arguments = futures or futures_in(inputs)
        self._given = None
        if compiled.streams or has_streams():  # Only now: a DLPack input may have loaded CuPy.
            self._given = arrays_of(self._accepted.with_widened() if self._accepted else inputs)
            origin = origin or origin_here()
        self.access = Access(inputs, compiled.signature.written_in(inputs))

        # Entering PyTorch's modes costs each strand, and only tasks and late inputs can tell.
        needs_modes = compiled.task_devices or self._arguments
        super().__init__(scheduler, origin, (context_for_work if needs_modes else context_on)(loop))
        # A blocking call that writes returns only once its inputs are free, however it ends.
        is_kept = blocks and compiled.signature.writes and self._accepted is not None
        self.access.hold_for(self.future, is_kept=is_kept)
        if compiled.task_devices:
            self.context.run(enclosing.set, self.access)
        self.input_futures = futures.found if futures else []
        self.place = Place(self.future, program.turnstiles, self.access, program._run_limiter)
        self.turns = self.place.turns

    def start(self) -> Future[Any]:
        future: Future[Any] = self.future
        self._number = next(self._program.run_numbers)
        try:
            self.scheduler.register(self.future)
            has_inputs = not self.input_futures or all(map(Future.done, self.input_futures))
            self.place.take(has_inputs, self._go)
        except BaseException:  # A worker must still wind it up, or its place would stay taken.
            future.cancel()
            self._go(None)
            raise
        return future

    def _go(self, refusal: Overloaded | None) -> None:
        if refusal is not None and (future := self.future):
            future.abandon(refusal)
            # It holds nothing now. Queued for the overloaded workers, refusals would pile up.
            if self.observer is None:
                future.run = None
                self.scheduler.pending.pop(future, None)
                return
        self.begin(self._steps, self._program.compiled.streams, self._program.compiled.plan)

    def stop(self) -> None:
        self.stopped = True  # First, and `_has_started` is read second. `_steps` does the reverse.
        if not self._has_started:
            self._arguments = self._accepted = self._given = None
            self.input_futures = []
            self.place.withdraw()
            for ticket in list(self.tickets):
                exclusively(partial(ticket.limiter.leave, ticket))
        super().stop()

    def wind_up(self, root: StrandRun) -> Fence | None:
        if ticket := self.place.ticket:
            self.tickets.append(ticket)
        self._arguments = self._accepted = None
        if self._program.turnstiles:
            self._leave_state()
        return super().wind_up(root)

    def _leave_state(self) -> None:
        """Before the turns are passed on, so that the next run finds the outcome."""
        program, compiled = self._program, self._program.compiled
        ending = "was cancelled" if self.future.cancelled() else "failed"
        missed, has_advanced = None, self._has_called or bool(self._passed)
        if self._holds_state:
            missed = compiled.buffers.end_run(None if self.results else ending)
            has_advanced |= missed is None
        if self.results or not has_advanced:
            return
        if left := set(compiled.turnstiles).difference(self._passed):
            tasks = (node for node in compiled.graph.block.walk() if node.task)
            *_, missed = (node for node in tasks if node.task and node.task.turnstile in left)
        if missed and not (program.out_of_step and program.out_of_step[0] >= self._resets):
            program.out_of_step = self._resets, ended_before(ending, missed)

    def require_whole_state(self) -> None:
        if (damage := self._program.out_of_step) and damage[0] >= self._resets:
            raise half_written(damage[1])

    def note_call(self, turnstile: Turnstile) -> None:
        self._has_called = True

    def pass_turn(self, turnstile: Turnstile, work: Fence | None) -> None:
        self._passed.append(turnstile)
        super().pass_turn(turnstile, work)

    def pass_on(self, work: Fence | None) -> None:
        if self._holds_state:
            self._program.compiled.buffers.follow(work)
        super().pass_on(work)

    def seeds(self) -> np.random.Generator:
        if self._random is None:
            seed = self._program._seed
            self._random = np.random.default_rng(None if seed is None else [seed, self._number])
        return self._random

    def _steps(self, root: StrandRun) -> Steps[None]:
        """While it waits it keeps the inputs in no variable, so that `stop` can let go of them."""
        program, compiled = self._program, self._program.compiled
        after = None
        if self.input_futures:
            arrivals = yield from await_inputs(self.input_futures, self.place)
            if arrivals.settle_state != SUCCEEDED:
                if self.future.settle_as(arrivals):
                    self.announce_later(self.future)
                return
            after, self.input_futures = arrivals.fence, []
            del arrivals
        if self.place.ticket or not self.access.is_active():
            after = merge_fences([after, (yield from self.place.come())])
        elif self.access.after:
            after = merge_fences([after, self.access.after])
        if origin := self.origin:
            yield from device_done(origin.on_host())
            after, self._given = merge_fences([self._given, after]), None
            after = with_origin(after, origin, compiled.task_devices - {CPU})
            for device in after.homes() if after else ():
                faults.watch(device, self.future)
        if self._arguments:
            after = self._accept_arguments(after)
        if accepted := self._accepted:
            self.sizes, self.scale = accepted.sizes, accepted.scale
        del accepted

        if compiled.state:
            after = merge_fences(
                [after, (yield from self.turns[compiled.state].come(to_the_end=True))]
            )
            if not self.stopped:  # Or its wait was cut short, and the turn is still another's.
                after = self._take_state(after)
        if compiled.footprint and program._memory_limiter and not self.stopped:
            most = min(compiled.footprint.limit, sum(self.demand(compiled.footprint).extra))
            yield from self._reserve(program._memory_limiter, most)
        self._has_started = True
        accepted, self._accepted = self._accepted, None
        if self.stopped or accepted is None:
            return
        inputs = accepted.with_widened()
        del accepted
        if self.tracks_devices:
            inputs = yield from download(inputs, after, {d.kind for d in compiled.streams})
            after = merge_fences([after, compiled.weights.fence])
            root.fence = after and after.without_arrays()
        self.kept.append(compiled)  # It holds the weights, and whatever its tasks captured.
        yield from self.run_plan(compiled.plan, compiled.streams, inputs, root)

    def _take_state(self, after: Fence | None) -> Fence | None:
        compiled = self._program.compiled
        if self._resets > compiled.buffers.resets:
            after = compiled.weights.restore(merge_fences([after, compiled.weights.fence]))
            if after:  # Even if it stops now, the next run must follow the copies.
                self.note_work(after)
            compiled.buffers.note_reset(self._resets)
        compiled.buffers.require_whole()
        self.require_whole_state()
        self._holds_state = True
        return after

    def _accept_arguments(self, after: Fence | None) -> Fence | None:
        arguments, self._arguments = self._arguments, None
        if arguments is None:
            return after
        accept, inputs = self._program.compiled.signature.accept, with_values(arguments)
        if after is None or not after.arrays:
            self._accepted = accept(inputs)
            return after
        with Lease(after) as lease:  # Converting a dtype launches a kernel.
            self._accepted = accept(inputs)
        return lease.fence

    def _reserve(self, limiter: Limiter, weight: int) -> Steps[None]:
        def enter() -> None:
            limiter.expect(ticket)
            limiter.enter(ticket, weight)

        order = self._program._memory_order
        if order:
            yield from self.turns[order].come()
        self.tickets.append(ticket := Ticket(limiter, self.future))
        exclusively(enter)
        if order:
            self.turns[order].end(None)
        yield from until(ticket, reason="memory_limit")
