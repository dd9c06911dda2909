"""A program's calls over a state of their own."""

from __future__ import annotations

import weakref
from functools import partial

from anabranch.engine.errors import GraphError
from anabranch.engine.ir.verify import where
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.programs.errands import start_errand
from anabranch.engine.programs.local import LocalRunnable
from anabranch.engine.programs.replicas import Replicas
from anabranch.engine.programs.state import State
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.run_counts import RunCounts

_NOT_COPIED = "it could not be copied from the session that it was forked from"


class Session(LocalRunnable):
    """What `Program.session` returns: the program's calls over a private copy of its state.

    Its runs keep their order, and overlap with those of other sessions. Weights, kernels and
    limits are shared. Use it in `with` or `async with`, or call `close`.
    """

    def __init__(
        self, program: LocalRunnable, siblings: dict[weakref.ref[Session], None], share_tasks: bool
    ) -> None:
        replicas, _ = program.contents()
        number = next(replicas.session_numbers)
        if replicas.first.turnstiles and not share_tasks:
            _reserve_tasks(program, replicas, is_first=number == 1)
        super().__init__(replicas, State("session", True), RunCounts(program.counts), (number,))
        self._program, self._siblings, self._share_tasks = program, siblings, share_tasks
        siblings[weakref.ref(self, siblings.pop)] = None
        program.contents()  # A close on another thread may have missed the entry.

    def fork(self) -> Session:
        """A new session, whose state is a copy of this one's after the runs submitted so far.

        This never waits. The two stay on one replica, and draw different random numbers.
        """
        replicas, state = self.contents()
        child = Session(self._program, self._siblings, self._share_tasks)
        _, copy = child.contents()
        copy.damage = _NOT_COPIED  # Until it has been.
        steps = partial(_copy_state, replicas, state, self.resets, copy)
        turnstiles = [*filter(None, [state.turnstile, copy.turnstile])]
        start_errand(replicas.scheduler, steps, turnstiles)
        return child

    def __repr__(self) -> str:
        return f"<Session {self.seed_words[0]} of {self._program!r}>"


def _reserve_tasks(program: LocalRunnable, replicas: Replicas, is_first: bool) -> None:
    """One that only takes values in, as a log does, can pass nothing from session to session."""
    for node in replicas.first.graph.block.walk():
        task = node.task
        if task and task.turnstile and (task.op.writes or any(v.use_set for v in node.outputs)):
            refusal = (
                f"{where(node)} is an ordered task, whose state cannot be copied, so a session "
                "would share it with the program's other callers: compile a graph with a task of "
                "its own for each, or make every session by program.session(share_tasks=True)"
            )
            if not is_first or program.counts.has_any():
                raise GraphError(refusal)
            program.refusal = program.refusal or refusal
            return


def _copy_state(
    replicas: Replicas, state: State, resets: int, copy: State, run: Run
) -> Steps[None]:
    assert state.turnstile is not None
    after = yield from run.turns[state.turnstile].come(to_the_end=True)
    state.catch_up(resets)
    if damage := state.damage or state.missed_call(resets):
        copy.damage = damage
        return
    try:
        if replicas.sessions and state.replica is not None:
            copy.settle_on(replicas.sessions.choose(among=[state.replica]))
        layout = replicas.compiled[state.replica or 0].state
        if state.arrays is not None and (work := copy.copy_from(state, layout, after)):
            run.note_work(work)  # The next run of either follows it.
            copy.follow(layout, work)
    except Exception as error:  # Nobody has this run's future, so the copy's own runs tell.
        copy.damage = f"{_NOT_COPIED}, because of {error!r}"
    else:
        copy.damage = None
