"""A compiled graph, and how each of its runs is admitted, fed and wound up."""

from __future__ import annotations

import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from anabranch.devices.device import accelerators
from anabranch.devices.fence import Fence, join
from anabranch.devices.lease import Lease
from anabranch.devices.structure import Opaque
from anabranch.engine.ir.errors import Overloaded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ops.evaluation import as_result
from anabranch.engine.runtime.arguments import PLAIN, callers_work, futures_in, with_values
from anabranch.engine.runtime.compiler import Compiled
from anabranch.engine.runtime.core import Core
from anabranch.engine.runtime.frames import Activation
from anabranch.engine.runtime.gate import Gate
from anabranch.engine.runtime.inputs import Accepted
from anabranch.engine.runtime.notes import blame, node_in_traceback
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.turns import queueing, take_turns
from anabranch.engine.runtime.waits import Steps, download, until
from anabranch.futures import Future, gather
from anabranch.futures.future import SUCCEEDED
from anabranch.futures.loops import running_loop

# A blocking call that is this short runs on its caller's thread, and saves two hand-offs.
_INLINE_SECONDS = 2e-3
_NEVER_STOPPED = SimpleNamespace(stopped=False)


class Program(Opaque):
    """A graph that `Engine.compile` has made ready. Safe to call from many threads and loops.

    Inputs go by position or by name. They may be futures, host arrays, device arrays or DLPack
    tensors, and are borrowed until the run has ended.
    """

    def __init__(
        self,
        engine: object,
        core: Core,
        compiled: Compiled,
        seed: int | None,
        max_in_flight: int | None,
        max_queued: int | None,
    ) -> None:
        self._engine = engine  # Kept alive: a dropped engine stops its threads.
        self._core = core
        self._compiled = compiled
        self._seed = seed
        self._run_numbers = itertools.count()
        self._run_gate = None if max_in_flight is None else Gate(max_in_flight, max_queued)
        self._memory_gate = compiled.footprint and Gate(compiled.footprint.limit)
        self._turnstiles = [*compiled.turnstiles, *filter(None, [compiled.state])]
        # Runs that take turns must also get their memory in that order, or a later one could
        # hold it while waiting for an earlier one.
        self._memory_order = Turnstile() if self._memory_gate and self._turnstiles else None
        self._turnstiles += filter(None, [self._memory_order])

        strands = compiled.plan.strands
        self._may_run_inline = (
            not (compiled.streams or self._run_gate or self._memory_gate or self._turnstiles)
            and not any(strand.suspends for strand in strands)
            and not any(node._op.random for strand in strands for node in strand.nodes)
        )
        self._fixed_seconds = sum(strand.fixed_seconds for strand in strands)
        self._varying_seconds = sum(strand.varying_seconds for strand in strands)

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start a run and return its future at once. Cancelling the future stops the run.

        A wrong input raises `InputError` here; one that arrives by a future fails the run.
        """
        self._core.require_open()
        return _ProgramRun(self, self._compiled.signature.bind(args, kwargs)).start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and block until the outputs are ready. Ctrl-C stops the run."""
        self._core.require_open()
        inputs = self._compiled.signature.bind(args, kwargs)
        accepted = None
        if self._may_run_inline and PLAIN.issuperset(map(type, inputs)) and running_loop() is None:
            accepted = self._compiled.signature.accept(inputs)
            if self._fixed_seconds + self._varying_seconds * accepted.scale < _INLINE_SECONDS:
                return self._run_inline(accepted.values)
        future = _ProgramRun(self, inputs, accepted).start()
        try:
            return future._result(None, "await program.run(...)")
        finally:
            future.cancel()
            del future  # An error's traceback keeps this frame.

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and await the outputs. Cancelling the awaiting task stops the run."""
        future = self.submit(*args, **kwargs)
        try:
            return await future
        finally:
            future.cancel()
            del future

    def _run_inline(self, inputs: list[Any]) -> Any:
        plan = self._compiled.plan
        slots = plan.initial_slots.copy()
        slots[: len(inputs)] = inputs
        try:
            if (recorder := self._core.recorder) is not None:
                recorder.run_inline(self, slots, SimpleNamespace(run=_NEVER_STOPPED))
            else:
                for strand in plan.strands:
                    strand.function(slots, SimpleNamespace(run=_NEVER_STOPPED, strand=strand))
        except Exception as error:
            blame(error, node_in_traceback(error))
            raise
        return as_result([slots[slot] for slot in plan.result_slots])

    def __repr__(self) -> str:
        return (
            f"<Program of {self._compiled.graph!r} in {len(self._compiled.plan.strands)} strands>"
        )


class _ProgramRun(Run):
    def __init__(
        self, program: Program, inputs: list[Any], accepted: Accepted | None = None
    ) -> None:
        compiled = program._compiled
        super().__init__(program._core, bool(compiled.streams) or bool(accelerators()))
        self._program = program
        self._inputs: Any = inputs
        self._accepted = accepted
        self._random: np.random.Generator | None = None

    def program(self) -> Program:
        return self._program

    def start(self) -> Future[Any]:
        program, future = self._program, self.future
        try:
            steps = partial(self._steps, self._accept_inputs())
        except BaseException:
            future.run = None
            raise
        self._number = next(program._run_numbers)
        try:
            try:
                self._take_place_in_line()
            except Overloaded as refusal:
                future._abandon(refusal.with_traceback(None))  # Its frames hold the inputs.
                # It has taken nothing. Queued for the overloaded workers, refusals would pile up.
                if self.recorder is None:
                    future.run = None
                    return future  # type: ignore[no-any-return]
            self._begin(steps, program._compiled.streams)
        except KeyboardInterrupt:  # A worker must still wind it up, or its place would stay taken.
            future.cancel()
            self._begin(steps, program._compiled.streams)
            raise
        return future  # type: ignore[no-any-return]

    def _accept_inputs(self) -> Fence | None:
        """Check the inputs, unless some are futures. Returns the caller's work to follow."""
        compiled = self._program._compiled
        if not PLAIN.issuperset(map(type, self._inputs)):
            self.input_futures = futures_in(self._inputs)
        if not self.input_futures:
            self._accepted = self._accepted or compiled.signature.accept(self._inputs)
            self._inputs = self._accepted.values
        if not (self.tracks_devices or accelerators()):  # A DLPack input may have loaded CuPy.
            return None
        self.tracks_devices = True
        return callers_work(self._inputs, compiled.task_devices)

    def _take_place_in_line(self) -> None:
        gate, turnstiles = self._program._run_gate, self._program._turnstiles
        # A run that waited for its inputs inside the gate could keep out the run that makes
        # them. Where runs take turns that hangs anyway, and the two orders must agree.
        if turnstiles or (gate and all(source.done() for source in self.input_futures)):
            with queueing():
                if gate:
                    self._enter(gate, 1)
                take_turns(turnstiles, self.turns)

    def _enter(self, gate: Gate, weight: int) -> Future[None]:
        ticket: Future[None] = Future()
        self._tickets.append((gate, ticket))
        gate.enter(ticket, weight)
        return ticket

    def seeds(self) -> np.random.Generator:
        if self._random is None:
            seed = self._program._seed
            self._random = np.random.default_rng(None if seed is None else [seed, self._number])
        return self._random

    def _steps(self, after: Fence | None, root: Activation) -> Steps[None]:
        program, compiled = self._program, self._program._compiled
        for _, ticket in self._tickets:
            yield from until(ticket, reason="max_in_flight")
        if self.input_futures:
            arrivals = gather(self.input_futures)
            yield from until(arrivals, cancels=arrivals, reason="its inputs")
            if arrivals._state != SUCCEEDED:
                if self.future._take_outcome(arrivals):
                    self._settled(self.future)
                return
            after = self._accept_arrivals(join([after, arrivals._fence]))
        if program._run_gate and not self._tickets:
            yield from until(self._enter(program._run_gate, 1), reason="max_in_flight")
        assert self._accepted is not None
        inputs, self.sizes, self.scale = self._accepted
        self._inputs = self._accepted = None

        if compiled.state:
            after = join([after, (yield from self.turns[compiled.state].come())])
        if compiled.footprint and program._memory_gate:
            most = min(compiled.footprint.limit, sum(self.demand(compiled.footprint).extra))
            yield from self._reserve(program._memory_gate, most)
        if self.tracks_devices:
            inputs = yield from download(inputs, after, {d.kind for d in compiled.streams})
            after = join([after, compiled.weights.fence])
            root.fence = after and after.without_arrays()
        self._kept.append(compiled)  # It holds the weights, and whatever its tasks captured.
        yield from self._run_plan(compiled.plan, compiled.streams, inputs, root)

    def _accept_arrivals(self, after: Fence | None) -> Fence | None:
        accept, inputs = self._program._compiled.signature.accept, with_values(self._inputs)
        self.input_futures = []
        if after is None or not after.events:
            self._accepted = accept(inputs)
            return after
        with Lease((), after, None) as lease:  # Converting a dtype launches a kernel.
            self._accepted = accept(inputs)
        return lease.fence

    def _reserve(self, gate: Gate, weight: int) -> Steps[None]:
        order = self._program._memory_order
        if order:
            yield from self.turns[order].come()
        ticket = self._enter(gate, weight)
        if order:
            self.turns[order].end(None)
        yield from until(ticket, reason="memory_limit")
