"""A program's calls over a state of their own."""

from __future__ import annotations

import weakref
from functools import partial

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

    Its runs keep their order, and overlap with those of other sessions. Weights, kernels, limits
    and tasks are shared. Use it in `with` or `async with`, or call `close`.
    """

    def __init__(self, program: LocalRunnable, siblings: dict[weakref.ref[Session], None]) -> None:
        replicas, _ = program.contents()
        number = next(replicas.session_numbers)
        super().__init__(replicas, State("session", True), RunCounts(program.counts), (number,))
        self._program, self._siblings = program, siblings
        siblings[weakref.ref(self, siblings.pop)] = None
        program.contents()  # A close on another thread may have missed the entry.

    def fork(self) -> Session:
        """A new session, whose state is a copy of this one's after the runs submitted so far.

        This never waits. The two stay on one replica, and draw different random numbers.
        """
        replicas, state = self.contents()
        child = Session(self._program, self._siblings)
        _, copy = child.contents()
        copy.damage = _NOT_COPIED  # Until it has been.
        steps = partial(_copy_state, replicas, state, self.resets, copy)
        turnstiles = [*filter(None, [state.turnstile, copy.turnstile])]
        start_errand(replicas.scheduler, steps, turnstiles)
        return child

    def __repr__(self) -> str:
        return f"<Session {self.seed_words[0]} of {self._program!r}>"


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
