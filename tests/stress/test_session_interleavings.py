"""Sessions, replicas and their counts, with the engine's own threads under the test's control."""

from functools import partial

import numpy as np
import pytest

import anabranch as ab
from tests.engine.programs.test_sessions import accumulator
from tests.stress.explorer import controlled_engine, sample
from tests.stress.harness import amount

ONE = np.ones(1)


def total(future):
    return ab.to_host(future.result())[0] / 2


def a_fork_is_taken_beside_a_run_and_a_cancel(race, engine):
    session = engine.compile(accumulator(), jit=False).session()
    first, second = session.submit(ONE), session.submit(ONE)
    fork, was_cancelled = race(session.fork, second.cancel)
    copied, own = race(*(partial(total, each.submit(ONE)) for each in (fork, session)))
    assert total(first) == 1
    assert copied == own
    assert own == 3 or (was_cancelled and own == 2)


def a_program_is_closed_as_a_session_opens_and_runs(race, engine):
    program, opened = engine.compile(accumulator(), jit=False), []

    def converse():
        try:
            opened.append(program.session())
            return total(opened[0].submit(ONE))
        except ab.EngineClosed:
            return None

    assert race(converse, program.close)[0] in (None, 1)
    for session in opened:
        with pytest.raises(ab.EngineClosed):
            session.submit(ONE)


def an_urgent_session_passes_a_limit_and_all_are_counted(race, engine):
    program = engine.compile(accumulator(), devices=["sim:0", "sim:1"], max_in_flight=1, jit=False)

    def converse(level):
        session = program.session()
        session.submit(ONE)
        with ab.priority(level):
            last = session.submit(ONE)
        answer = total(last)
        assert session.statistics().finished == 2
        return answer

    assert race(partial(converse, 0), partial(converse, 1)) == [2, 2]
    counted = program.statistics()
    assert (counted.finished, counted.queued, counted.running) == (4, 0, 0)


@pytest.mark.parametrize(
    "scenario",
    [
        a_fork_is_taken_beside_a_run_and_a_cancel,
        a_program_is_closed_as_a_session_opens_and_runs,
        an_urgent_session_passes_a_limit_and_all_are_counted,
    ],
)
def test_random_interleavings(scenario, rng):
    def play(race):
        engine = controlled_engine(2)
        scenario(race, engine)
        race(engine.close)
        assert race.all_threads_have_ended()
        assert not engine.work_scheduler.pending

    sample(play, rng, amount(15, 300))
