"""The scheduler's hand-offs, with the engine's own threads under the test's control.

Each scenario ends by closing its engine, which hangs if any count of work or threads is wrong.
"""

import contextlib
from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import access
from anabranch.engine.threads.parallel import parallel_for
from tests.stress.explorer import controlled_engine, explore, hide_devices, sample
from tests.stress.harness import FORM, Injected, amount, single
from tests.stress.points import our_points

SCENARIOS, ON_DEVICES = [], set()


def scenario(threads, on_devices=False):
    def register(function):
        def play(race):
            engine = controlled_engine(threads)
            function(race, engine)
            race(engine.close)
            assert race.all_threads_have_ended()
            assert not engine.work_scheduler.pending
            assert not (access._Table.writers or access._Table.regions or access._Table.unlisted)

        if on_devices:
            ON_DEVICES.add(play)
        SCENARIOS.append(pytest.param(play, id=function.__name__))
        return function

    return register


def outcome(future):
    try:
        return future.wait()
    except (Injected, ab.Error) as error:
        return type(error)


def diamond(left, right, join):
    graph = ab.Graph()
    top = graph.call(abs, graph.input("x"))
    graph.output(graph.call(join, graph.call(left, top), graph.call(right, top)))
    return graph


@scenario(threads=2)
def jobs_from_two_threads_each_run_once(race, engine):
    calls = []
    race(*[lambda n=n: engine.submit(calls.append, n).wait() for n in range(2)])
    assert sorted(calls) == [0, 1]


@scenario(threads=1)
def a_job_is_parked_as_its_input_arrives(race, engine):
    source = ab.Future()
    assert race(lambda: engine.submit(abs, source).wait(), partial(source.set_result, -1))[0] == 1


@scenario(threads=1)
def a_job_is_cancelled_as_it_parks(race, engine):
    never, calls = ab.Future(), []
    job = engine.submit(calls.append, never)
    race(job.cancel)
    assert (calls, never.done_listeners, engine.work_scheduler.pending) == ([], {}, {})


@scenario(threads=1)
def a_worker_blocks_on_a_job_that_is_expedited(race, engine):
    calls = []
    race(engine.submit(lambda: engine.submit(calls.append, 1).wait()).wait)
    assert calls == [1]
    assert race(lambda: engine.submit(abs, -2).wait()) == [2]


@scenario(threads=2)
def ordered_calls_pass_over_a_cancelled_one(race, engine):
    calls = []
    step = ab.task(calls.append, ordered=True)
    _, second, third = [engine.submit(step, n) for n in range(3)]
    was_cancelled, _ = race(second.cancel, third.wait)
    assert calls == [0, 1, 2] or (was_cancelled and calls == [0, 2])


@scenario(threads=2)
def the_last_branch_starts_the_join_once(race, engine):
    calls = []
    program = engine.compile(diamond(int, float, lambda *both: calls.append(both)))
    race(lambda: program(-1))
    assert calls == [(1, 1.0)]


@scenario(threads=2)
def a_ready_branch_is_always_offered_to_an_idle_worker(race, engine):
    arrived = []

    def meet(x):
        arrived.append(x)
        race.wait_until(lambda: len(arrived) == 2)
        return x

    program = engine.compile(diamond(meet, meet, max))
    assert race(lambda: program(3)) == [3]


@scenario(threads=2)
def two_branches_fail(race, engine):
    calls, error = [], Injected()

    def throw(x):
        raise error

    run = engine.compile(diamond(throw, throw, lambda *both: calls.append(both))).submit(1)
    assert race(partial(outcome, run)) == [Injected]
    assert calls == []


@scenario(threads=2)
def a_run_is_cancelled_at_any_point(race, engine):
    calls = []
    run = engine.compile(diamond(int, ab.task(int, blocking=True), max)).submit(-1)
    run.add_done_callback(calls.append)
    was_cancelled, result = race(run.cancel, partial(outcome, run))
    assert (result, calls) == (ab.FutureCancelled if was_cancelled else 1, [run])


@scenario(threads=1)
def a_run_is_cancelled_as_a_node_parks(race, engine):
    never = ab.Future()
    run = engine.compile(single(lambda x: never)).submit(1)
    race(run.cancel)
    assert (never.done_listeners, engine.work_scheduler.pending) == ({}, {})


@scenario(threads=2)
def a_place_in_flight_passes_over_a_cancelled_run(race, engine):
    inside = []

    def alone(x):
        inside.append(x)
        race.let_others_go()
        assert inside == [x]
        return inside.pop()

    program = engine.compile(single(alone), max_in_flight=1)
    runs = [program.submit(n) for n in range(3)]
    assert race(runs[1].cancel, runs[0].wait, runs[2].wait)[1:] == [0, 2]


@scenario(threads=2)
def a_cancelled_run_gives_its_memory_back(race, engine):
    program = engine.compile(diamond(int, int, max), memory_limit=1000)
    first, second = program.submit(1), program.submit(2)
    assert race(first.cancel, second.wait)[1] == 2


@scenario(threads=2)
def a_fork_ends_with_its_cancelled_run(race, engine):
    def forking(x):
        ab.fork(ab.task(abs), x)
        return ab.join(ab.fork(ab.task(abs), x))

    run = engine.compile(ab.trace(forking, 1.0)).submit(-2.0)
    was_cancelled, result = race(run.cancel, partial(outcome, run))
    assert result == (ab.FutureCancelled if was_cancelled else 2.0)


def in_two_steps(race, engine, **limits):
    """A program that appends a digit to each of two numbers, and lets others go in between."""

    def append(numbers, digit):
        for position in range(2):
            numbers[position] = 10 * numbers[position] + digit
            race.let_others_go()

    graph = ab.Graph()
    graph.output(graph.call(ab.task(append, mutates=[0]), graph.input("x"), graph.input("digit")))
    return engine.compile(graph, **limits)


@scenario(threads=2)
def a_reader_that_takes_no_lock_meets_a_writer(race, engine):
    def read(numbers):
        first = numbers[0]
        race.let_others_go()
        return first, numbers[1]

    x, writing, reading = np.zeros(2), in_two_steps(race, engine), engine.compile(single(read))
    seen, _ = race(lambda: reading.submit(x).wait(), lambda: writing.submit(x, 1).wait())
    assert seen in [(0, 0), (1, 1)]


@scenario(threads=1)
def an_inline_reader_meets_a_writer(race, engine):
    x, writing = np.zeros(2), in_two_steps(race, engine)
    reading = engine.compile(ab.trace(np.copy, x), jit=False)
    seen, _ = race(lambda: reading(x).tolist(), lambda: writing.submit(x, 1).wait())
    assert seen in [[0, 0], [1, 1]]


@scenario(threads=2)
def two_writers_take_turns(race, engine):
    x, writing = np.zeros(2), in_two_steps(race, engine)
    race(partial(writing, x, 1), partial(writing, x[::-1], 2))
    assert x.tolist() in [[12, 12], [21, 21]]


@scenario(threads=2)
def a_cancel_withdraws_a_queued_writer(race, engine):
    x, writing = np.zeros(2), in_two_steps(race, engine, max_in_flight=1)
    _, second, third = [writing.submit(x, digit) for digit in (1, 2, 3)]
    was_cancelled, _ = race(second.cancel, third.wait)
    assert x.tolist() == [123, 123] or (was_cancelled and x.tolist() == [13, 13])


@scenario(threads=1)
def a_cancel_withdraws_a_queued_run_as_its_input_arrives(race, engine):
    program, late = engine.compile(single(abs), max_in_flight=1, max_queued=0), ab.Future()
    run = program.submit(late)
    was_cancelled, _ = race(run.cancel, partial(late.set_result, -1))
    assert outcome(run) == (ab.FutureCancelled if was_cancelled else 1)
    assert race(partial(program, -2)) == [2]


def submit_while_closing(race, engine, cancel):
    def submit():
        try:
            return outcome(engine.submit(abs, -1))
        except ab.EngineClosed:
            return ab.EngineClosed

    result, _ = race(submit, partial(engine.close, cancel=cancel))
    assert result in (1, ab.EngineClosed, *[ab.FutureCancelled] * cancel)


@scenario(threads=1)
def a_submit_meets_a_close(race, engine):
    submit_while_closing(race, engine, cancel=False)


@scenario(threads=1)
def a_submit_meets_a_close_that_cancels(race, engine):
    submit_while_closing(race, engine, cancel=True)


@scenario(threads=2)
def a_close_finishes_a_chain_of_work(race, engine):
    program = engine.compile(single(abs))
    last = engine.submit(str, program.submit(engine.submit(int, -1)).then(ab.Future.value))
    race(engine.close)
    assert last.value() == "1"


@scenario(threads=2)
def a_pipeline_keeps_its_order_and_loses_no_news(race, engine):
    results = ab.Pipeline(engine, [abs, str], depth=2).map(iter([-1, -2, -3]))
    assert race(partial(list, results)) == [["1", "2", "3"]]


@scenario(threads=1)
def a_pipeline_is_left_early(race, engine):
    results = ab.Pipeline(engine, [abs], depth=2).map([-1, -2, -3, -4])
    assert race(lambda: (next(results), results.close())) == [(1, None)]


@scenario(threads=1)
def a_pipeline_meets_a_close(race, engine):
    results, seen = ab.Pipeline(engine, [abs]).map([-1, -2]), []

    def consume():
        with contextlib.suppress(ab.EngineClosed):
            seen.extend(results)
            seen.append("the end")

    race(consume, engine.close)
    assert seen in ([], [1], [1, 2], [1, 2, "the end"])


@scenario(threads=2)
def batched_requests_pass_over_a_cancelled_one(race, engine):
    graph = ab.trace(np.negative, np.ones(2), dynamic={"x": [0]})
    batcher = ab.Batcher(engine.compile(graph), max_size=2, max_delay=1e6)

    def ask(value):
        return batcher.submit(np.full(1, value)).wait().tolist()

    answers = race(
        partial(ask, 1.0), lambda: batcher.submit(np.ones(1)).cancel(), partial(ask, 3.0)
    )
    assert answers[::2] == [[-1], [-3]]


@scenario(threads=2)
def a_parallel_loop_returns_when_each_part_has_run_once(race, engine):
    def loop():
        parallel_for((parts := []).append, range(3), threads=2)
        return sorted(parts)

    assert race(engine.submit(loop).wait) == [[0, 1, 2]]


@scenario(threads=1, on_devices=True)
def callbacks_borrow_streams_for_one_array(race, engine):
    source = ab.Future()
    array = ab.Device("sim:0").xp.ones(1)

    def doubled():
        return ab.to_host(source.then(lambda done: done.value() * 2).result()).tolist()

    assert race(doubled, doubled, partial(source.set_result, array)) == [[2], [2], None]


@scenario(threads=2, on_devices=True)
def a_run_on_a_device_is_cancelled_beside_another(race, engine):
    def doubled(x):
        with ab.on_device("sim:0"):
            return x + x

    program = engine.compile(ab.trace(doubled, np.ones(1)), output_device="cpu", jit=False)
    first, second = program.submit(np.ones(1)), program.submit(np.full(1, 2.0))
    assert race(first.cancel, second.result)[1].tolist() == [4]


@scenario(threads=1, on_devices=True)
def a_device_fails_as_its_result_is_awaited(race, engine):
    future, array = ab.Future(), ab.Device("sim:1").xp.ones(1)
    fault = ab.testing.inject_fault("sim:1", Injected())

    def read():
        with pytest.raises(Injected):
            future.then(ab.Future.value).result()

    with ab.testing.hold("sim:1"), contextlib.ExitStack() as faults:
        array += 1
        future.set_result(array)
        race(read, partial(faults.enter_context, fault))


@scenario(threads=1, on_devices=True)
def two_threads_start_a_cpu_stream(race, engine):
    stream, calls = ab.Stream("cpu"), []

    def use(number):
        stream.submit(calls.append, number)
        stream.synchronize()
        return number in calls

    assert race(partial(use, 1), partial(use, 2)) == [True, True]
    assert sorted(calls) == [1, 2]


@pytest.mark.parametrize("play", SCENARIOS)
def test_random_interleavings(play, rng, monkeypatch):
    sample(play, rng, amount(25, 500))
    if play not in ON_DEVICES:
        hide_devices(monkeypatch)
        sample(play, rng, amount(10, 100))


@pytest.mark.skipif(FORM != "long", reason="thousands of schedules each")
@pytest.mark.parametrize("play", SCENARIOS)
def test_a_preemption_at_every_step(play):
    points = our_points(without=() if play in ON_DEVICES else ("devices",))
    assert explore(play, preemptions=1, vary_forced=False, points=points) > 100
