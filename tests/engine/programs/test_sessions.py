"""Sessions share a program's weights and plan, and nothing that its runs write."""

import asyncio
import gc
import pickle
import random
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.programs import ending
from tests.engine.frontends.pt2.samples import assert_answers, path_of
from tests.engine.programs.test_state import LARGE, SMALL, counters, totals
from tests.rigs import TIMEOUT, queued, until_quiet

PLACES = [
    {},
    {"device": "sim:0"},
    {"device": "sim:0", "capture": True},
    {"devices": ["sim:0", "sim:1"]},
    {"devices": ["cpu", "sim:1"], "max_in_flight": 1, "memory_limit": 1 << 30},
]


def accumulator(size=SMALL, weights=None):
    """It adds its input to a buffer, and returns twice the total by way of several kernels."""
    graph = ab.Graph()
    x = graph.input("x", ab.ir.TensorType("float64", (1,)))
    total = graph.value_of(np.zeros(size))
    if weights is not None:
        x = graph.call(np.multiply, x, graph.call(np.max, graph.value_of(weights)))
    graph.call(np.add, total, x, out=total)
    result = graph.call(np.add, total, total)
    for _ in range(6):
        result = graph.call(np.negative, result)
    graph.output(result)
    return graph


def add(runnable, number):
    return read(runnable.submit(np.full(1, float(number))))


def error_of(future):
    return ab.gather([future], return_exceptions=True).result(6 * TIMEOUT)[0]


def read(future):
    return ab.to_host(future.result(TIMEOUT))[0] / 2


@pytest.mark.parametrize("options", PLACES, ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_runs_forks_resets_and_closes_gives_the_serial_answers(engine, options, seed):
    program, rng = engine.compile(accumulator(), **options), random.Random(seed)
    model, expected = {program.session(): 0}, {}
    for _ in range(120):
        session, move = rng.choice(list(model)), rng.random()
        if move < 0.7:
            model[session] += (number := rng.randrange(100))
            with ab.priority(rng.randrange(3) * seed):
                expected[session.submit(np.full(1, float(number)))] = model[session]
        elif move < 0.8:
            model[session.fork()] = model[session]
        elif move < 0.85:
            model[program.session()] = 0
        elif move < 0.92:
            session.reset()
            model[session] = 0
        elif len(model) > 1:
            session.close()
            del model[session]
    assert list(map(read, expected)) == list(expected.values())
    assert program.statistics().finished == len(expected)


def test_a_session_starts_from_the_initial_state_and_leaves_the_programs_alone(engine):
    program = engine.compile(accumulator())
    assert add(program, 5) == 5
    with program.session() as session:
        assert isinstance(session, ab.Session)
        assert session(np.ones(1))[0] == 2
        assert asyncio.run(session.run(x=np.ones(1)))[0] == 4
        assert add(program, 1) == 6
        program.reset()
        assert [add(program, 1), add(session, 1)] == [1, 3]


@pytest.mark.parametrize("capture", [False, True])
def test_sessions_and_forks_never_wait_for_a_device(engine, rig, capture):
    program = engine.compile(accumulator(), device=rig.device, capture=capture)
    first, one = program.session(), ab.to_device(np.ones(1), rig.device)
    program.warm_up(one).result(6 * TIMEOUT)
    add(program.session().fork(), 1), add(first, 0), add(first.fork(), 1)  # Kernels are loaded.
    with rig.stall():
        runs = [first.submit(one), first.submit(one)]
        second = first.fork()
        runs += [first.submit(one), second.submit(one), second.submit(one)]
        first.reset()
        runs.append(first.submit(one))
        first.close()
        queued(*runs)
    assert list(map(read, runs)) == [1, 2, 3, 3, 4, 1]


def test_a_closed_sessions_state_lasts_until_the_device_has_copied_it(engine):
    parent = engine.compile(accumulator(), device="sim:0").session()
    assert add(parent, 1) == 1
    until_quiet(engine)
    array = weakref.ref(parent.contents()[1].arrays[0])
    with ab.testing.hold("sim:0"):
        child = parent.fork()
        parent.close()
        until_quiet(engine)
        gc.collect()
        assert array() is not None
    assert add(child, 1) == 2


def test_a_replay_reads_the_state_of_its_own_session(engine, rig):
    program = engine.compile(accumulator(), device=rig.device, capture=True)
    sessions = [program.session() for _ in range(3)]
    for step in range(1, 6):
        assert [add(s, n) for n, s in enumerate(sessions)] == [0, step, 2 * step]
    (node,) = program.compiled.graph.find_nodes("prim.Replay")
    assert node.attributes["segment"].cache.ready


def test_state_reaches_branches_and_forks(engine):
    def step(x, total):
        def bump(y):
            np.add(total, y, out=total)
            return total * 1

        ab.join(ab.fork(bump, x))
        return ab.cond(x.sum() > 0, lambda: total, lambda: -total)

    graph = ab.trace(step, np.ones(2), np.zeros(2))
    with graph.inserting_before(next(iter(graph.block))):
        graph.inputs[1].replace_all_uses_with(graph.constant(np.zeros(2)))
    graph.block.remove_input(1)
    program = engine.compile(graph)
    first, second = program.session(), program.session()
    results = [first(np.ones(2)), first(np.ones(2)), second(-np.ones(2)), first(np.ones(2))]
    assert [result[0] for result in results] == [1, 2, 1, 3]


def array_bytes():
    only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(
        trace.size for trace in tracemalloc.take_snapshot().filter_traces([only_arrays]).traces
    )


def test_twenty_sessions_cost_twenty_states_and_no_weights(engine):
    state, weights = 8 * LARGE, np.ones(10 * LARGE)
    program = engine.compile(accumulator(LARGE, weights), optimize=False)
    assert program.statistics().bytes_held == weights.nbytes
    tracemalloc.start()
    try:
        sessions = [program.session() for _ in range(20)]
        assert [add(session, 1) for session in sessions] == [1] * 20
        until_quiet(engine)
        assert 20 * state <= array_bytes() < 22 * state
        assert program.statistics().bytes_held == weights.nbytes + 20 * state
        assert sessions[0].statistics().bytes_held == state
        for session in sessions:
            session.close()
        assert array_bytes() < 2 * state
    finally:
        tracemalloc.stop()
    assert program.statistics().bytes_held == weights.nbytes


def test_sessions_overlap_and_one_backlog_takes_one_place(engine):
    both = threading.Barrier(2, timeout=TIMEOUT)
    graph = accumulator()
    graph.call(lambda x: both.wait() if x[0] else None, graph.inputs[0])
    program = engine.compile(graph, max_in_flight=2)
    first, second = program.session(), program.session()
    runs = [first.submit(np.full(1, n)) for n in (1.0, 0.0, 0.0)] + [second.submit(np.ones(1))]
    assert list(map(read, runs)) == [1, 1, 1, 1]


def test_a_session_without_state_still_keeps_its_order(engine):
    seen, late = [], ab.Future()
    graph = ab.Graph()
    graph.call(seen.append, graph.input("x"))
    session = engine.compile(graph).session()
    runs = [session.submit(late), session.submit(2)]
    until_quiet(engine)
    late.set_result(1)
    ab.wait_all(runs)
    assert seen == [1, 2]


@pytest.mark.parametrize("how", ["failed", "was cancelled"])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_an_early_end_in_one_session_harms_no_other(engine, device, how):
    graph, pause = counters(LARGE)
    program = engine.compile(graph, device=device)
    hurt, other = program.session(), program.session()
    assert totals(hurt) == totals(other) == [1, 1]
    before = hurt.fork()
    pause.end_early(hurt, how)
    for session in (hurt, hurt.fork()):
        with pytest.raises(ab.StateError, match=rf"{how} .*session.reset\(\)"):
            session(1.0)
        session.reset()
        assert totals(session.fork()) == totals(session) == [1, 1]
    assert [totals(other), totals(before), totals(program)] == [[2, 2], [2, 2], [1, 1]]


def test_small_writes_are_undone_in_the_right_session(engine):
    graph, pause = counters(SMALL)
    program = engine.compile(graph)
    hurt, other = program.session(), program.session()
    run = hurt.submit(2.0)
    assert pause.reached.wait(TIMEOUT)
    assert totals(other) == [1, 1]
    run.cancel()
    pause.released.set()
    assert [totals(hurt), totals(other)] == [[1, 1], [2, 2]]


def running_total(seen):
    graph = ab.Graph()
    task = ab.task(lambda x: seen.append(x) or sum(seen), ordered=True)
    graph.output(graph.call(task, graph.input("x")))
    return graph


def test_the_state_of_an_ordered_task_has_one_user_unless_it_is_shared(engine):
    used, fresh = (engine.compile(running_total([])) for _ in range(2))
    session = fresh.session()
    assert [used(1), session(1), session(1)] == [1, 1, 2]
    for second_user in (used.session, fresh.session, session.fork, lambda: fresh(1)):
        with pytest.raises(ab.GraphError, match=r"test_sessions.py.*ordered task.*share_tasks"):
            second_user()
    sharing = used.session(share_tasks=True)
    assert [sharing(1), sharing.fork()(1), used(1)] == [2, 3, 4]


def test_an_ordered_task_that_only_takes_values_in_serves_all_sessions(engine):
    seen = []
    log = ab.task(lambda x: seen.append(x[0]), ordered=True)
    program = engine.compile(ab.trace(lambda x: (log(x), -x)[1], np.zeros(1)))
    for number, caller in enumerate([program, program.session(), program.session().fork()]):
        assert caller(np.full(1, float(number))) == -number
    assert seen == [0, 1, 2]


def test_a_backlog_that_fills_the_queue_keeps_no_session_from_a_free_place(engine):
    graph, gate = accumulator(), ab.Future()
    graph.call(lambda x: gate if x[0] == 1 else None, graph.inputs[0])
    program = engine.compile(graph, max_in_flight=2, max_queued=0)
    busy, other = program.session(), program.session()
    *backlog, refused = (busy.submit(np.ones(1)) for _ in range(3))
    assert isinstance(refused.exception(), ab.Overloaded)
    assert add(other, 5) == 5
    gate.set_result(None)
    assert list(map(read, backlog)) == [1, 2]


def noise():
    graph = ab.Graph()
    graph.output(graph.call("torch.ops.aten.rand.default", [3]))
    return graph


def test_seeded_draws_depend_on_the_session_and_not_on_the_others(engine):
    def draws(order):
        program = engine.compile(noise(), seed=3)
        callers = [program, session := program.session(), session.fork()]
        return {index: [tuple(callers[index]()) for _ in range(2)] for index in order}

    assert (drawn := draws([0, 1, 2])) == draws([2, 1, 0])
    assert len({draw for pair in drawn.values() for draw in pair}) == 6


# Closing


@pytest.mark.parametrize("closes", ["session", "program"])
def test_a_close_finishes_accepted_runs_and_refuses_the_rest(engine, closes):
    program = engine.compile(accumulator(LARGE))
    session = program.session()
    runs = [session.submit(np.ones(1)) for _ in range(20)]
    for _ in range(2):
        (session if closes == "session" else program).close()
    assert all(run.done() for run in runs)
    assert read(runs[-1]) == 20
    refused = [session.fork, lambda: add(session, 1)]
    if closes == "program":
        refused += [program.session, lambda: program(np.ones(1)), program.warm_up]
    for call in refused:
        with pytest.raises(ab.EngineClosed, match=r"the (session|program) is closed"):
            call()
    assert session.statistics().finished == 20
    assert "Session" in repr(session)


async def close_by_async_with(session):
    async with session:
        pass


CLOSERS = [ab.Session.close, lambda session: asyncio.run(close_by_async_with(session))]


@pytest.mark.parametrize("close", CLOSERS, ids=["close", "async with"])
@pytest.mark.parametrize("is_input", [True, False])
def test_a_close_gives_up_on_what_only_its_caller_can_give(engine, monkeypatch, close, is_input):
    monkeypatch.setattr(ending, "GRACE_SECONDS", 0.01)
    graph, late = accumulator(), ab.Future()
    graph.call(lambda x: late, graph.inputs[0])
    session = engine.compile(graph).session()
    run = session.submit(late if is_input else ab.after(0.05, np.ones(1)))
    close(session)
    late.set_result(np.ones(1))
    assert read(run) == 1


@pytest.mark.parametrize("close", CLOSERS, ids=["close", "async with"])
def test_a_close_waits_for_an_input_from_another_thread(engine, monkeypatch, close):
    session, late = engine.compile(accumulator()).session(), ab.Future()
    run, giver = session.submit(late), threading.Thread(target=late.set_result, args=[np.ones(1)])
    monkeypatch.setattr(ending, "after", lambda seconds: giver.start() or ab.Future())
    close(session)
    assert run.done()
    giver.join()


@pytest.mark.parametrize("close", [ab.Session.close, close_by_async_with])
def test_a_run_may_close_its_own_session(engine, close):
    graph = accumulator()
    graph.call(lambda: close(session))
    session = engine.compile(graph).session()
    assert add(session, 1) == 1


def test_on_a_loop_only_async_with_waits(engine):
    async def main():
        gate = asyncio.Event()

        async def pause():
            await gate.wait()

        graph = accumulator()
        graph.call(pause)
        program = engine.compile(graph)
        with program.session() as session:
            first = session.submit(np.ones(1))
        assert not first.done()
        async with program.session() as session:
            second = session.submit(np.ones(1))
            gate.set()
        assert second.done()
        assert (await first)[0] == 2

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))


def test_leaving_the_block_by_an_error_cancels_the_runs(engine):
    session = engine.compile(accumulator()).session()
    runs = [session.submit(ab.Future()), session.submit(np.ones(1))]
    with pytest.raises(KeyError), session:
        raise KeyError
    assert [run.cancelled() for run in runs] == [True, True]
    assert session.statistics().cancelled == 2


@pytest.mark.parametrize("options", PLACES[:4], ids=str)
def test_a_closed_program_holds_nothing(engine, options):
    weights = np.ones(LARGE)
    weights.flags.writeable = False  # So it is not copied.
    program = engine.compile(accumulator(weights=weights), **options)
    session, held = program.session(), weakref.ref(weights)
    assert add(session, 1) == 1
    until_quiet(engine)
    gc.disable()
    try:
        del weights
        program.close()
        assert held() is None
    finally:
        gc.enable()
    assert program.statistics().bytes_held == 0


def test_a_session_is_a_stage_of_a_pipeline(engine):
    program = engine.compile(accumulator(), devices=["sim:0", "sim:1"])
    for _ in range(2):
        results = ab.Pipeline(engine, [program.session()]).map([np.ones(1)] * 4)
        assert [ab.to_host(result)[0] for result in results] == [2, 4, 6, 8]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("name", ["counter", "shared_buffers", "swapped_buffers"])
def test_each_session_of_an_exported_model_gives_pytorchs_answers(engine, name, device):
    program = engine.compile(ab.load(path_of(name)), device=device)
    for session in (program.session(), program.session()):
        assert_answers(session, name)


def test_a_session_cannot_be_pickled_or_batched(engine):
    session = engine.compile(accumulator()).session()
    with pytest.raises(ab.Error, match="cannot be pickled"):
        pickle.dumps(session)
    with pytest.raises(ab.GraphError, match="state"):
        ab.Batcher(session, 4, 0)
