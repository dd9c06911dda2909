"""Urgent runs pass others in every queue, and lend their priority to what they wait for."""

import contextlib
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.pool import current_priority, pool_of
from anabranch.engine.runtime import scheduler
from tests.rigs import TIMEOUT, until_quiet


@pytest.fixture
def serial():
    engine = ab.Engine(threads=1)
    yield engine
    engine.close(cancel=True)


@contextlib.contextmanager
def occupied(engine, **options):
    started, go = threading.Event(), threading.Event()
    engine.submit(ab.task(lambda: (started.set(), go.wait(TIMEOUT)), **options))
    assert started.wait(TIMEOUT)
    try:
        yield
    finally:
        go.set()


def noting(seen, gate=None, **options):
    """A graph that notes its input. With the input "first", it then waits for `gate`."""

    def note(x):
        seen.append(x)
        return gate if x == "first" else x

    graph = ab.Graph()
    graph.output(graph.call(ab.task(note, **options), graph.input("x")))
    return graph


def submit(target, level, *args):
    with ab.priority(level):
        return target.submit(*args)


def test_runs_start_by_priority_and_then_in_order(serial):
    seen, levels = [], [0, -1, 2, 0, 2, 1]
    program = serial.compile(noting(seen))
    with occupied(serial):
        runs = [submit(program, level, n) for n, level in enumerate(levels)]
    ab.wait_all(runs)
    assert seen == [2, 4, 5, 0, 3, 1]


def test_a_run_gives_its_worker_back_between_strands(serial):
    seen, graph = [], ab.Graph()

    def branch(n):
        seen.append("branch")
        if len(seen) == 1:
            submit(serial, 1, seen.append, "urgent")

    graph.output(*(graph.call(branch, n) for n in range(3)))
    serial.compile(graph).submit().result(TIMEOUT)
    assert seen == ["branch", "urgent", "branch", "branch"]


def test_a_run_that_urgent_work_waits_for_is_promoted_with_all_that_it_starts(serial):
    seen, graph = [], ab.Graph()
    graph.output(graph.call(lambda: seen.append(current_priority.get())))

    def forking():
        return ab.join(ab.fork(ab.task(lambda: seen.append(current_priority.get()), returns=0)))

    programs = [serial.compile(graph), serial.compile(ab.trace(forking))]
    with occupied(serial):
        other = submit(serial, 1, seen.append, "other")
        needed = [program.submit() for program in programs]
        urgent = submit(serial.compile(noting([])), 2, needed)
    ab.wait_all([other, urgent])
    assert seen == [2, 2, "other"]


def test_blocking_tasks_of_runs_queue_by_priority(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_BLOCKING_TASKS", 1)
    with ab.Engine(threads=1) as engine:
        program = engine.compile(noting(seen := [], blocking=True))
        with occupied(engine, blocking=True):
            runs = [submit(program, level, n) for n, level in enumerate([0, 0, 1])]
            until_quiet(engine)
            submit(engine, 2, abs, runs[1])
            until_quiet(engine)
    assert seen == [1, 2, 0]


def admitted(engine, submit_rest, task_options=None, **options):
    """The order in which the runs start that `submit_rest` queues behind a first one."""
    seen, gate = [], ab.Future()
    graph = noting(seen, gate, **task_options or {})
    graph.call(id, graph.call(str, graph.outputs[0]))  # A result of unknown size takes all memory.
    program = engine.compile(graph, **options)
    program.submit("first")
    until_quiet(engine)
    runs = submit_rest(program)
    until_quiet(engine)
    gate.set_result(None)
    ab.wait_all(runs, TIMEOUT)
    return seen[1:]


@pytest.mark.parametrize("limit", [{"max_in_flight": 1}, {"memory_limit": 1}], ids=str)
def test_a_limit_admits_by_priority(serial, limit):
    def rest(program):
        return [submit(program, level, n) for n, level in enumerate([0, -1, 2, 0, 2])]

    assert admitted(serial, rest, **limit) == [2, 4, 0, 3, 1]


def test_a_queued_run_that_urgent_work_needs_moves_up(serial):
    def rest(program):
        runs = [submit(program, level, n) for n, level in enumerate([1, 0, 0])]
        return [*runs, submit(serial, 2, abs, runs[2])]

    assert admitted(serial, rest, max_in_flight=1) == [2, 0, 1]


def test_runs_that_take_turns_keep_their_order_under_a_limit(serial):
    def rest(program):
        return [submit(program, level, n) for n, level in enumerate([0, -1, 2, 1])]

    assert admitted(serial, rest, {"ordered": True}, max_in_flight=1) == [0, 1, 2, 3]


def test_an_urgent_run_takes_the_earlier_runs_of_its_session_along(serial):
    def rest(program):
        plain, hurried = program.session(), program.session()
        return [plain.submit("plain"), hurried.submit("earlier"), submit(hurried, 1, "urgent")]

    assert admitted(serial, rest, max_in_flight=1)[0] == "earlier"


def test_the_run_that_keeps_an_urgent_one_out_is_promoted(serial):
    program = serial.compile(noting(seen := []), max_in_flight=1)
    with occupied(serial):
        runs = [submit(serial, 1, seen.append, "other"), program.submit("inside")]
        runs.append(submit(program, 2, "urgent"))
    ab.wait_all(runs)
    assert seen == ["inside", "urgent", "other"]


def test_cancelled_runs_do_not_pile_up_in_the_queue(serial):
    def rest(program):
        waiting = submit(program, 1, "waiting")
        for _ in range(200):
            program.submit(0).cancel()
        assert len(program.contents()[0].run_limiter._line) < 25
        return [waiting]

    assert admitted(serial, rest, max_in_flight=1) == ["waiting"]


@pytest.mark.parametrize("is_inherited", [False, True])
def test_an_urgent_run_gets_urgent_streams(engine, rig, is_inherited):
    graph, late = ab.Graph(), ab.Future()
    graph.output(
        graph.call(lambda x: ab.current_stream(rig.device).backend_stream, graph.input("x"))
    )
    program = engine.compile(graph, device=rig.device)
    run = submit(program, 0 if is_inherited else 3, late)
    submit(engine, 3, id, run)
    until_quiet(engine)
    late.set_result(np.ones(1))
    assert run.result(TIMEOUT) in pool_of(rig.device)._more_urgent[3]._by_age
    assert program(np.ones(1)) in pool_of(rig.device)._by_age
