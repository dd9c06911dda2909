import dataclasses

import numpy as np
import pytest

import anabranch as ab
from tests.engine.programs.test_sessions import error_of
from tests.rigs import TIMEOUT, until_quiet


def counts(target):
    found = target.statistics()
    assert isinstance(found, ab.Statistics)
    return {name: count for name, count in dataclasses.asdict(found).items() if count}


@pytest.mark.parametrize("options", [{}, {"devices": ["sim:0", "sim:1"]}], ids=str)
def test_each_run_is_counted_once_and_before_its_result_is_read(engine, options):
    graph, gate = ab.Graph(), ab.Future()
    graph.output(graph.call(lambda x: gate if 1 / x > 0 else x, graph.input("x")))
    program = engine.compile(graph, max_in_flight=1, max_queued=3, **options)
    assert counts(program) == {}
    first, zero, doomed, last, refused = map(program.submit, [1, 0, 1, -1, 1])
    assert isinstance(refused.exception(), ab.Overloaded)
    until_quiet(engine)
    assert counts(program) == {"running": 1, "queued": 3, "refused": 1}
    doomed.cancel()
    assert counts(program) == {"running": 1, "queued": 2, "refused": 1, "cancelled": 1}
    gate.set_result(None)
    assert (first.result(TIMEOUT), last.result(TIMEOUT)) == (None, -1)
    assert isinstance(error_of(zero), ZeroDivisionError)
    assert counts(program) == {"finished": 2, "failed": 1, "refused": 1, "cancelled": 1}


def test_a_run_that_finds_the_queue_full_when_its_input_comes_counts_as_refused(engine):
    graph, gate, late = ab.Graph(), ab.Future(), ab.Future()
    graph.output(graph.call(lambda x: gate, graph.input("x")))
    program = engine.compile(graph, max_in_flight=1, max_queued=0)
    refused, _ = program.submit(late), program.submit(1)
    late.set_result(1)
    assert isinstance(error_of(refused), ab.Overloaded)
    until_quiet(engine)
    assert counts(program) == {"running": 1, "refused": 1}


def test_calls_on_the_callers_thread_and_bad_late_inputs_count(engine):
    program = engine.compile(ab.trace(lambda x, i: x[i], np.ones(2), np.zeros(1, int)))
    program(np.ones(2), [0]), program(np.ones(2), np.zeros(1, int))
    with pytest.raises(IndexError):
        program(np.ones(2), np.full(1, 5))
    with pytest.raises(ab.InputError):  # It was never a run.
        program(np.ones(3), [0])
    for late in (engine.submit(np.ones, 3), engine.submit(np.ones, -1)):
        assert isinstance(error_of(program.submit(late, [0])), ValueError)
    assert counts(program) == {"finished": 2, "failed": 3}


def test_a_program_counts_its_sessions_runs_and_each_session_its_own(engine):
    program = engine.compile(ab.trace(np.negative, np.ones(2)))
    first, second = program.session(), program.session()
    for target in (program, first, first, second):
        target(np.ones(2))
    second.submit(ab.Future())
    assert counts(first) == {"finished": 2}
    assert counts(second) == {"finished": 1, "queued": 1}
    assert counts(program) == {"finished": 4, "queued": 1}


def test_a_run_counts_as_running_until_the_device_has_checked_it(engine):
    graph = ab.trace(lambda x, i: x[i], np.ones(2), np.zeros(1, int))
    program = engine.compile(graph, device="sim:0")
    with ab.testing.hold("sim:0"):
        run = program.submit(np.ones(2), np.full(1, 5))
        until_quiet(engine)
        assert counts(program) == {"running": 1}
    assert isinstance(error_of(run), IndexError)
    assert counts(program) == {"failed": 1}
