"""How each run of a program or a session is admitted, given a replica, fed and wound up."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices import CPU, faults
from anabranch.devices.cpu import host_work
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease, origin_here, with_origin
from anabranch.devices.reach import arrays_of
from anabranch.devices.registry import has_streams, own_streams
from anabranch.devices.structure import Leaves
from anabranch.engine.compiler.signature import Accepted
from anabranch.engine.compiler.state import WriteLog, write_log
from anabranch.engine.errors import GraphError, Overloaded
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.access import Access, enclosing, has_writers
from anabranch.engine.ordering.limiter import Limiter, Ticket
from anabranch.engine.ordering.places import Place, await_inputs
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.programs.balancing import Assignment
from anabranch.engine.programs.state import ended_before
from anabranch.engine.runtime.arguments import PLAIN, futures_in, with_values
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.waits import device_done, download
from anabranch.futures import Future
from anabranch.futures.lowlevel import (
    SUCCEEDED,
    GuaranteedFuture,
    Loop,
    context_for_work,
    context_on,
)

if TYPE_CHECKING:
    from anabranch.engine.programs.local import LocalRunnable


class ProgramRun(Run):
    """It keeps what it needs of its owner, which may be closed or dropped meanwhile."""

    access: Access
    place: Place
    _is_trial = False  # Whether it writes only to copies of its inputs, which `_arrive` makes.
    # Defaults, since most runs have one replica and no state.
    _random: np.random.Generator | None = None
    _assignment: Assignment | None = None
    _log: WriteLog | None = None
    _has_started = _holds_state = _has_called = False
    _arguments: Leaves | None = None  # While the inputs have yet to be checked for good.
    _accepted: Accepted | None = None
    _given: Fence | None = None

    def __init__(
        self,
        owner: LocalRunnable,
        inputs: list[Any],
        loop: Loop | None,
        accepted: Accepted | None = None,
        origin: Fence | None = None,
        blocks: bool = False,
    ) -> None:
        """This checks the inputs, unless some are futures, and has no effect."""
        replicas, state = owner.contents()
        if owner.refusal:
            raise GraphError(owner.refusal)
        self._replicas, self._state = replicas, state
        self._run_numbers, self._seed_words = owner.run_numbers, owner.seed_words
        compiled = self._compiled = replicas.first  # Until it has a replica.
        scheduler, signature = replicas.scheduler, compiled.signature
        scheduler.workers.require_thread()
        self._resets, self._seed = owner.resets, replicas.seed
        self._among: Sequence[int] = replicas.indices  # The replicas that can take its inputs.
        self._passed: list[Turnstile] = []  # Of the ordered tasks that it has finished with.
        futures = None if PLAIN.issuperset(map(type, inputs)) else futures_in(inputs)
        if futures and futures.found:
            if replicas.uses_streams:
                inputs = futures.replaced([future.for_device_run() for future in futures.found])
                futures = futures_in(inputs)
            self._arguments, self.input_futures = futures, futures.found
        else:
            may_be_written = has_writers() or bool(own_streams and host_work())
            if replicas.runs:
                accepted, self._among = replicas.accept(inputs, self._among)
            accepted = self._accepted = accepted or signature.accept(inputs)
            # A converted input is a copy, made too soon if earlier work is still to write it.
            values, widened = accepted.values, accepted.widened
            if may_be_written and (widened or any(map(operator.is_not, inputs, values))):
                self._arguments = futures or futures_in(inputs)
        if replicas.uses_streams or has_streams():  # Only now: DLPack may have loaded CuPy.
            self._given = arrays_of(self._accepted.with_widened() if self._accepted else inputs)
            origin = origin or origin_here()
        self.access = Access(inputs, () if self._is_trial else signature.written_in(inputs))

        # Entering PyTorch's modes costs each strand, and only tasks and late inputs can tell.
        needs_modes = compiled.task_devices or self._arguments
        super().__init__(scheduler, origin, (context_for_work if needs_modes else context_on)(loop))
        self.future.counts = owner.counts
        # A blocking call that writes returns only once its inputs are free, however it ends.
        is_kept = blocks and signature.writes and self._accepted is not None
        self.access.hold_for(self.future, is_kept=is_kept)
        if compiled.task_devices:
            self.context.run(enclosing.set, self.access)
        if replicas.has_state:
            self._log = WriteLog()
            self.context.run(write_log.set, self._log)
        if replicas.uses_streams:
            self.future.offer_unchecked()
        self.place = Place(self.future, owner.turnstiles, self.access, replicas.run_limiter)
        self.turns = self.place.turns

    def start(self) -> Future[Any]:
        future, balancer = self.future, self._replicas.runs
        self._number = next(self._run_numbers)
        try:
            future.counts.add(future)
            self.scheduler.register(future)
            # Otherwise it chooses as late as it can, when more is known of who is slow.
            if balancer and self._can_start() and balancer.has_idle(self._among):
                self._choose_replica()
            has_inputs = not self.input_futures or all(map(Future.done, self.input_futures))
            self.place.take(has_inputs, self._go)
        except BaseException:  # A worker must still wind it up, or its place would stay taken.
            future.cancel()
            self._go(None)
            raise
        return future  # type: ignore[no-any-return]

    def _can_start(self) -> bool:
        return not (self._arguments or self.place.may_have_to_wait or self._replicas.memory_limiter)

    def _go(self, refusal: Overloaded | None) -> None:
        if (future := self.future) is None:  # Ctrl-C has it called again, perhaps after its end.
            return
        if refusal is not None:
            future.counts.end(future, None)
            future.abandon(refusal)
            # It holds nothing now. Queued for the overloaded workers, refusals would pile up.
            if self.observer is None:
                future.run = None
                self.scheduler.pending.pop(future, None)
                return
        if (replicas := self._replicas) is not None:
            self.begin(
                self._steps, () if replicas.runs else replicas.first.streams, replicas.first.plan
            )

    def stop(self) -> None:
        self.stopped = True  # First, and `_has_started` is read second. `_steps` does the reverse.
        if not self._has_started:
            self._arguments = self._accepted = self._given = None
            self.input_futures = []
            self.place.withdraw()
            for ticket in list(self.tickets):
                exclusively(partial(ticket.limiter.leave, ticket))
        super().stop()

    def promote(self, level: int) -> None:
        super().promote(level)
        if ticket := self.place.ticket:  # It is in the queue before any worker waits for it.
            ticket.move_up(level)

    def let_go(self, work: Fence | None) -> None:
        if ticket := self.place.ticket:
            self.tickets.append(ticket)
        if self._assignment is not None:
            self._assignment.end(work)
        if self.place.may_have_to_wait:
            self._leave_state(work)
        # So that a close which has waited for the result frees them.
        nothing: Any = None
        self._replicas = self._state = self._compiled = nothing
        self._arguments = self._accepted = None

    def _leave_state(self, work: Fence | None) -> None:
        """Before the turns are passed on, so that the next run finds the outcome."""
        state, compiled = self._state, self._compiled
        ending = "was cancelled" if self.future.cancelled() else "failed"
        missed, has_advanced = None, self._has_called or bool(self._passed)
        if self._holds_state:
            missed = state.take_back(None if self.results else ending)
            has_advanced |= missed is None
            state.follow(compiled.state, work)
        if self.results or not has_advanced:
            return
        if left := set(compiled.turnstiles).difference(self._passed):
            tasks = (node for node in compiled.graph.block.walk() if node.task)
            *_, missed = (node for node in tasks if node.task and node.task.turnstile in left)
        if missed and not state.missed_call(self._resets):
            state.out_of_step = self._resets, ended_before(ending, missed)

    def require_whole_state(self) -> None:
        self._state.require_whole(self._state.missed_call(self._resets))

    def note_call(self, turnstile: Turnstile) -> None:
        self._has_called = True

    def pass_turn(self, turnstile: Turnstile, work: Fence | None) -> None:
        self._passed.append(turnstile)
        super().pass_turn(turnstile, work)

    def seeds(self) -> np.random.Generator:
        if self._random is None:
            seed, rest = self._seed, (self._number, *self._seed_words)
            self._random = np.random.default_rng(None if seed is None else [seed, *rest])
        return self._random

    def _steps(self, root: StrandRun) -> Steps[None]:
        future, access = self.future, self.access
        try:
            if self._arguments or self.origin or self._is_trial or not access.is_active():
                after = yield from self._arrive()
            else:
                after = access.after
            if accepted := self._accepted:
                self.sizes, self.scale = accepted.sizes, accepted.scale
            del accepted
            if (self.place.may_have_to_wait or self._replicas.needs_admission) and not self.stopped:
                after = yield from self._get_admitted(after)
        finally:  # Also if it is about to fail, since only those that run are looked at.
            future.counts.note_start(future)
        self._has_started = True
        accepted, self._accepted = self._accepted, None
        if self.stopped or accepted is None:
            return
        compiled, inputs = self._compiled, accepted.with_widened()
        del accepted
        if self.tracks_devices:
            inputs = yield from download(inputs, after, {d.kind for d in compiled.streams})
            if compiled.task_devices:
                after = with_origin(after, self.origin, compiled.task_devices - {CPU})
            after = merge_fences([after, compiled.weights.fence])
            root.fence = after and after.without_arrays()
            self.kept.append(compiled)  # It holds the weights, and whatever its tasks captured.
        if self._log:
            inputs += self._log.arrays
        yield from self.run_plan(compiled.plan, compiled.streams, inputs, root)

    def _arrive(self) -> Steps[Fence | None]:
        """While it waits it keeps the inputs in no variable, so that `stop` can let go of them."""
        after = None
        if self.input_futures:
            arrivals = yield from await_inputs(self.input_futures, self.place)
            if arrivals.settle_state != SUCCEEDED:
                self.future.counts.note_start(self.future)
                if self.future.settle_as(arrivals):
                    self.announce_later(self.future)
                self.stopped = True
                return None
            after, self.input_futures = arrivals.fence, []
            del arrivals
        if self.place.may_have_to_wait or not self.access.is_active():
            after = merge_fences([after, (yield from self.place.come())])
        elif self.access.after:
            after = merge_fences([after, self.access.after])
        if origin := self.origin:
            yield from device_done(origin.on_host())
            after, self._given = merge_fences([self._given, after]), None
            after = with_origin(after, origin)
            for device in after.homes() if after else ():
                faults.watch(device, self.future)
        return self._accept_arguments(after)

    def _get_admitted(self, after: Fence | None) -> Steps[Fence | None]:
        """It takes no place under a limit while it waits for a turn, so others can have that."""
        replicas, state = self._replicas, self._state
        if state.turnstile:
            earlier = yield from self.turns[state.turnstile].come(to_the_end=True)
            after = merge_fences([after, earlier]) if earlier else after
            if earlier and self._would_take_last_place():
                yield from until(_end_of(earlier), is_sure=True, reason="max_in_flight")
        if replicas.admission_order:
            yield from self.turns[replicas.admission_order].come()
        if self.place.ticket:
            try:
                after = merge_fences([after, (yield from self.place.admission())])
            except Overloaded:  # The queue has filled while it waited for its inputs.
                self.future.counts.end(self.future, None)
                raise
        if replicas.memory_limiter and not self.stopped:
            yield from self._reserve(replicas.memory_limiter)
        if self.stopped:  # A wait may have been cut short, and the turn still be another's.
            return after
        if state.turnstile:
            state.catch_up(self._resets)
            state.require_whole(state.damage)
            self.require_whole_state()
        if replicas.runs and self._assignment is None:
            self._choose_replica()
        if self._log and (uploads := self._take_state(self._log)):
            after = merge_fences([after, uploads])
        if replicas.admission_order:
            self.turns[replicas.admission_order].end(None)
        return after

    def _would_take_last_place(self) -> bool:
        """A session's backlog on a slow device must leave one for the other replicas."""
        ticket = self.place.ticket
        if ticket is None or len(self._replicas.compiled) == 1:
            return False
        return ticket.limiter.free <= 1 and not ticket.settle_state

    def _choose_replica(self) -> None:
        replicas, state = self._replicas, self._state
        assert replicas.runs and replicas.sessions
        # Even if it has just been stopped, since the state must not be made on another replica.
        inputs, among = (accepted.values if (accepted := self._accepted) else None), self._among
        if state.turnstile:
            if state.replica is None:
                state.settle_on(replicas.sessions.choose(inputs, among))
            assert state.replica is not None
            if inputs and state.replica not in among:  # This says where the inputs have to be.
                replicas.accept(inputs, [state.replica])
            among = [state.replica]
        self._assignment = replicas.runs.choose(inputs, among)
        self._compiled = replicas.compiled[self._assignment.index]
        for device in self._compiled.streams:
            faults.watch(device, self.future)

    def _take_state(self, log: WriteLog) -> Fence | None:
        state, uploads = self._state, None
        if state.arrays is None and (uploads := state.fill(self._compiled.state)):
            self.note_work(uploads)  # Even if it stops now, the next run must follow them.
        state.lend(log, self._compiled.state)
        self._holds_state = True
        return uploads

    def _accept_arguments(self, after: Fence | None) -> Fence | None:
        arguments, self._arguments = self._arguments, None
        if arguments is not None:
            accept = partial(self._replicas.accept, with_values(arguments), self._among)
            if after is None or not after.arrays:
                self._accepted, self._among = accept()
            else:
                with Lease(after) as lease:  # Converting a dtype launches a kernel.
                    self._accepted, self._among = accept()
                after = lease.fence
        return after

    def _reserve(self, limiter: Limiter) -> Steps[None]:
        """Enough for any replica that it may yet choose."""
        footprints = filter(None, [self._replicas.compiled[i].footprint for i in self._among])
        weight = min(limiter.capacity, max(sum(self.demand(each).extra) for each in footprints))

        def enter() -> None:
            limiter.expect(ticket)
            limiter.enter(ticket, weight)

        self.tickets.append(ticket := Ticket(limiter, self.future))
        exclusively(enter)
        yield from until(ticket, reason="memory_limit")


def _end_of(work: Fence) -> Future[None]:
    """It succeeds even if the device fails."""
    ended: Future[None] = GuaranteedFuture()
    work.notify(lambda error: ended.settle_as_signal())
    return ended
