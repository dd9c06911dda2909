"""`compile(devices=...)`: where each run goes, and what a slow or a failed device does to it."""

import threading
from collections import Counter

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import device_of
from tests.engine.programs.test_sessions import accumulator, add, error_of, noise, read
from tests.rigs import SIZE, TIMEOUT, failed_gpu, queued, rig_for, until_quiet

X = np.ones(SIZE, np.float32)
SIMS = ["sim:0", "sim:1"]


def double(x):
    return x + x


def doubler(engine, devices, **options):
    program = engine.compile(ab.trace(double, X), devices=devices, **options)
    for _ in devices:  # So that each GPU has loaded its kernel, which would make it wait.
        program(X)
    return program


def home(future):
    queued(future)
    return device_of(future.value())


@pytest.fixture
def pair(rig):
    return [rig.device, rig.other]


def test_runs_are_shared_and_the_host_runs_ahead(engine, rig, pair):
    program = doubler(engine, pair)
    assert isinstance(program, ab.Program)
    with rig.stall():
        runs = {home(run := program.submit(X * n)): run for n in range(2)}
        assert set(runs) == set(pair)
    assert [rig.read(run.result(TIMEOUT)) for run in runs.values()] == [0, 2]


def test_a_slow_replica_gets_less_work(engine, rig, pair):
    program, homes = doubler(engine, pair), Counter()
    with rig.stall():
        for _ in range(8):
            homes[device := home(run := program.submit(X))] += 1
            if device is not rig.device:
                assert rig.read(run.result(TIMEOUT)) == 2
    assert homes == {rig.device: 1, rig.other: 7}


def test_a_burst_goes_to_the_replica_that_keeps_up():
    with ab.Engine(threads=1) as engine:
        program = doubler(engine, SIMS)
        with ab.testing.hold("sim:0"):
            homes = Counter(str(home(run)) for run in [program.submit(X) for _ in range(10)])
    assert homes["sim:0"] <= 2


def test_runs_that_queue_choose_when_they_are_admitted(engine):
    program = doubler(engine, SIMS, max_in_flight=2)
    with ab.testing.hold("sim:0"):
        stuck = program.submit(ab.to_device(X, "sim:0"))
        queued(stuck)
        homes = set(map(home, [program.submit(X) for _ in range(8)]))
    assert homes == {ab.Device("sim:1")}


@pytest.mark.parametrize("by_future", [False, True])
def test_a_run_goes_where_its_input_lies_and_follows_its_producer(engine, rig, pair, by_future):
    program, stream, runs = doubler(engine, pair[::-1]), ab.Stream(rig.device), []
    with stream:
        array = rig.full(0)
    stream.synchronize()
    with rig.stall(stream):
        late = ab.Future()
        runs += [program.submit(late) for _ in range(3 * by_future)]
        with stream:
            array += 1
            late.set_result(array)
            runs += [program.submit(array) for _ in range(3 * (not by_future))]
        runs.append(program.submit(runs[0]))
        assert set(map(home, runs)) == {rig.device}
    assert [rig.read(run.result(TIMEOUT)) for run in runs] == [2, 2, 2, 4]


def test_an_input_from_a_device_with_no_replica_is_copied_behind_its_event(engine, rig):
    program, stream = doubler(engine, [rig.other] * 2), ab.Stream(rig.device)
    with stream:
        array = rig.full(0)
        program(array)
    with rig.stall(stream), stream:
        array += 1
        assert home(run := program.submit(array)) is rig.other
    assert rig.read(run.result(TIMEOUT)) == 2


def failed(device):
    if device.kind == "sim":
        return ab.testing.inject_fault(device, ab.DeviceError("it has failed"))
    return failed_gpu(device)


@pytest.fixture(params=["sim", "cuda"])
def fragile(request):
    if request.param == "cuda":
        pytest.importorskip("cuda_standin")
    return rig_for(request.param)


def test_a_failed_replica_fails_what_it_had_and_gets_no_more(engine, fragile):
    good, bad, gate = fragile.other, fragile.device, ab.Future()
    graph = ab.trace(double, X)
    graph.call(ab.task(lambda: gate, device="cpu"))
    program = engine.compile(graph, devices=[bad, good])
    accepted = []
    for _ in range(4):
        accepted.append(program.submit(X))
        until_quiet(engine)
    with failed(bad):
        for run in accepted[::2]:
            with pytest.raises(ab.DeviceError, match="has failed"):
                run.result(TIMEOUT)
        gate.set_result(None)
        rest = [*accepted[1::2], *(program.submit(X) for _ in range(4))]
        assert set(map(home, rest)) == {good}
        assert [fragile.read(run.result(TIMEOUT)) for run in rest] == [2] * 6
        until_quiet(engine)
    assert (program.statistics().failed, program.statistics().finished) == (2, 6)


def test_with_every_device_failed_a_run_fails_with_the_error(engine):
    program = doubler(engine, SIMS)
    with failed(ab.Device("sim:0")), failed(ab.Device("sim:1")):
        run = program.submit(X)
        with pytest.raises(ab.DeviceError, match="has failed"):
            run.result(TIMEOUT)


def test_a_written_input_picks_its_replica(engine):
    def bump(x):
        x += 1

    program = engine.compile(ab.trace(bump, X.copy()), devices=["sim:0", "cpu", "sim:1"])
    for device in ("sim:1", "cpu", "sim:0"):
        array = ab.to_device(X.copy(), device)
        program(array)
        program(engine.submit(lambda array: array, array))
        assert ab.to_host(array)[0] == 3
    with pytest.raises(ab.InputError, match=r"must be on .* but it is on sim:2"):
        program.submit(ab.to_device(X, "sim:2"))
    with pytest.raises(ab.InputError, match="read-only"):
        program.submit(np.broadcast_to(X, X.shape))
    session = program.session()
    session(array)
    with pytest.raises(ab.InputError, match="must be on sim:0"):
        session(X.copy())


def test_seeded_draws_do_not_depend_on_the_replica(engine):
    alone = engine.compile(noise(), device="sim:0", seed=1)
    shared = engine.compile(noise(), devices=SIMS, seed=1)
    expected = [ab.to_host(alone()) for _ in range(6)]
    np.testing.assert_array_equal(
        ab.to_host(ab.wait_all([shared.submit() for _ in expected])), expected
    )


def test_the_limits_count_all_replicas_together(engine):
    program = doubler(engine, SIMS, max_in_flight=2, max_queued=1)
    until_quiet(engine)
    with ab.testing.hold("sim:0"), ab.testing.hold("sim:1"):
        runs = [program.submit(X) for _ in range(4)]
        queued(*runs[:2])
        assert isinstance(runs[3].exception(), ab.Overloaded)
        assert not runs[2].done()
    assert ab.to_host(runs[2].result(TIMEOUT))[0] == 2


def test_replicas_on_the_cpu_overlap(engine):
    both = threading.Barrier(2, timeout=TIMEOUT)
    graph = ab.Graph()
    graph.output(graph.call(both.wait))
    program = engine.compile(graph, devices=["cpu", "cpu"])
    assert sorted(ab.wait_all([program.submit(), program.submit()])) == [0, 1]


def test_a_graph_with_state_runs_only_through_sessions(engine):
    ordered = ab.Graph()
    ordered.call(ab.task(print, ordered=True))
    for graph, args in ((accumulator(), [np.ones(1)]), (ordered, [])):
        program = engine.compile(graph, devices=SIMS)
        for call in (program, program.submit):
            with pytest.raises(ab.GraphError, match=r"program\.session\(\)"):
                call(*args)


def test_sessions_spread_out_and_each_stays_on_its_replica(engine, pair):
    program, one = engine.compile(accumulator(), devices=pair), np.ones(1)
    sessions = [program.session() for _ in range(4)]
    homes = [home(session.submit(one)) for session in sessions]
    assert homes == pair * 2
    elsewhere = ab.to_device(one, pair[1])
    for session in (sessions[0], sessions[0].fork()):
        assert home(run := session.submit(elsewhere)) is pair[0]
        assert read(run) == 2
    assert home(program.session().submit(elsewhere)) is pair[1]


def test_a_session_on_a_failed_device_moves_only_after_a_reset(engine):
    program = engine.compile(accumulator(), devices=SIMS)
    hurt, other = program.session(), program.session()
    assert [add(hurt, 1), add(other, 2)] == [1, 2]
    until_quiet(engine)
    with failed(ab.Device("sim:0")):
        with pytest.raises(ab.DeviceError, match="has failed"):
            add(hurt, 1)
        assert [add(other, 1), add(program.session(), 5)] == [3, 5]
        hurt.reset()
        assert add(hurt, 7) == 7


def test_a_sessions_backlog_on_a_slow_device_leaves_a_place_for_the_others(engine):
    program = engine.compile(accumulator(), devices=SIMS, max_in_flight=3)
    slow, quick = program.session(), program.session()
    assert [add(slow, 0), add(quick, 0)] == [0, 0]
    with ab.testing.hold("sim:0"):
        backlog = [slow.submit(np.ones(1)) for _ in range(6)]
        until_quiet(engine)
        assert [add(quick, 1), add(quick, 1)] == [1, 2]
    assert list(map(read, backlog)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("limit", [{"max_in_flight": 1}, {"memory_limit": 2 * X.nbytes}], ids=str)
def test_a_device_that_fails_at_work_harms_no_run_that_a_limit_kept_waiting(engine, limit):
    program = engine.compile(ab.trace(lambda x: -(x + x), X), devices=SIMS, **limit)
    with ab.testing.hold("sim:0"):
        queued(program.submit(ab.to_device(X, "sim:0")))
        waiting = [program.submit(X) for _ in range(4)]
        until_quiet(engine)
        assert program.statistics().queued == 4
        with failed(ab.Device("sim:0")):
            assert [read(run) for run in waiting] == [-1] * 4


def test_a_session_that_has_moved_does_not_follow_what_its_failed_device_had_queued(engine):
    session = engine.compile(accumulator(), devices=SIMS, output_device="cpu").session()
    with ab.testing.hold("sim:0"):
        lost = session.submit(np.ones(1))
        until_quiet(engine)
        with failed(ab.Device("sim:0")):
            assert isinstance(error_of(lost), ab.DeviceError)
            session.reset()
            assert [add(session, 7), add(session, 1)] == [7, 8]


def test_a_writer_that_loses_its_device_holds_up_no_other_replica(engine):
    program = engine.compile(ab.trace(lambda x: np.add(x, x, out=x), X.copy()), devices=SIMS)
    lost, other = (ab.to_device(X, device) for device in SIMS)
    with ab.testing.hold("sim:0"):
        queued(program.submit(lost))
        with failed(ab.Device("sim:0")):
            assert read(program.submit(other)) == 1


def test_a_fork_that_cannot_be_copied_says_why(engine):
    session = engine.compile(accumulator(), devices=SIMS).session()
    assert add(session, 1) == 1
    until_quiet(engine)
    with failed(ab.Device("sim:0")), pytest.raises(ab.StateError, match=r"forked.*has failed"):
        add(session.fork(), 1)


def test_a_batcher_and_a_pipeline_take_replicas(engine):
    graph = ab.trace(double, np.ones((2, 3)), dynamic={"x": [0]})
    program, rows = engine.compile(graph, devices=SIMS), [np.full((1, 3), n / 2) for n in range(6)]
    batcher = ab.Batcher(program, 2, 0)
    for results in (
        ab.wait_all(map(batcher.submit, rows)),
        ab.Pipeline(engine, [program]).map(rows),
    ):
        assert [ab.to_host(result)[0, 0] for result in results] == list(range(6))


def test_device_and_devices_exclude_each_other(engine):
    with pytest.raises(ValueError, match="not both"):
        engine.compile(accumulator(), device="cpu", devices=SIMS)
