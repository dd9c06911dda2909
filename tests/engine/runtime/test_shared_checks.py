"""The checks of a run share one download, and each still fails its own run alone."""

import gc

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.device import backend_of
from anabranch.devices.pool import POOL_STREAMS, pool_of
from anabranch.devices.stream import enter, leave
from tests.engine.compiler.replay.helpers import WARM, X, chain, segments
from tests.engine.control.builders import loop
from tests.rigs import TIMEOUT, until_quiet

GOOD = np.array([1, 0])


@pytest.fixture
def downloads(rig, monkeypatch):
    backend, seen = backend_of(rig.device), []
    download = backend.download
    monkeypatch.setattr(backend, "download", lambda *a, **k: seen.append(a) or download(*a, **k))
    return seen


def branches(x, i, j):
    return chain(chain(x)[i]) + chain(x[:3][j]) + x[:2][GOOD]


@pytest.mark.parametrize("capture", [False, True])
def test_the_checks_of_all_branches_share_a_download(rig, engine, downloads, capture):
    graph = ab.trace(branches, X, GOOD, GOOD)
    program = engine.compile(graph, device=rig.device, capture=capture, optimize=False)
    for _ in range(WARM):
        program(X, GOOD, GOOD)
    assert len(downloads) == WARM
    with pytest.raises(IndexError, match="size 4"):
        program(X, GOOD + 3, GOOD)
    with pytest.raises(IndexError, match="size 3"):
        program(X, GOOD, GOOD + 2)


def test_a_replayed_check_fails_its_own_run_only(rig, engine):
    graph = ab.trace(branches, X, GOOD, GOOD)
    program = engine.compile(graph, device=rig.device, capture=True, optimize=False)
    for _ in range(WARM):
        program(X, GOOD, GOOD)
    (segment,) = segments(program)
    assert not segment._refused and segment.cache.ready
    # More runs than streams, so that replays of one device_graph follow each other unread.
    runs = [program.submit(X, GOOD + 3 * (n % 3 == 0), GOOD) for n in range(60)]
    errors = [next(ab.as_completed([run])).exception() for run in runs]
    assert [isinstance(error, IndexError) for error in errors] == [n % 3 == 0 for n in range(60)]
    assert len(set(map(id, errors[::3]))) == 20
    assert all(len(error.__notes__) == 2 for error in errors[::3])
    np.testing.assert_allclose(ab.to_host(runs[-1].result()), branches(X, GOOD, GOOD), rtol=1e-5)


def test_a_long_loop_ends_with_the_error_of_a_check_before_it(rig, engine):
    graph = ab.Graph()
    rows = graph.call(np.take, graph.input("x"), graph.input("index"))
    graph.output(*loop(graph, 1 << 60, lambda trip, x: [graph.call(np.negative, x)], rows))
    with pytest.raises(IndexError):
        engine.compile(graph, device=rig.device).submit(X, GOOD + 99).result(TIMEOUT)


def test_an_error_that_a_wrong_value_causes_gives_way_to_the_checks(rig, engine):
    graph = ab.Graph()
    picked = graph.call(np.take, graph.input("x"), graph.input("index"))
    graph.output(graph.call(np.reshape, graph.call(np.flatnonzero, picked), 2))
    program, x = engine.compile(graph, device=rig.device), np.arange(4)
    with pytest.raises(IndexError):
        program(x, np.array([1, 4]))
    with pytest.raises(ValueError, match="reshape"):
        program(x, np.array([1, 0]))


def test_the_weights_of_a_replay_that_nobody_waited_for_may_be_reused():
    """The simulator must know that a replay's branches end with the stream that launched it."""
    with ab.Engine(threads=1) as engine:
        graph = ab.trace(branches, X, GOOD, GOOD)
        program = engine.compile(graph, device="sim:0", capture=True, optimize=False)
        for _ in range(WARM):
            next(ab.as_completed([program.submit(X, GOOD + 3, GOOD)])).exception()
    del program
    gc.collect()
    pool = pool_of(ab.Device("sim:0"))
    streams = pool.take(POOL_STREAMS)
    for stream in streams:
        enter(stream)
        try:
            assert len([stream.device.xp.ones(2) for _ in range(200)]) == 200
        finally:
            leave()
    pool.give_back(streams)


@pytest.mark.parametrize("trips", [1, 3])
@pytest.mark.parametrize("output_device", [None, "cpu"])
def test_a_forks_late_error_is_read_with_its_runs(rig, logged, trips, output_device):
    graph = ab.Graph()
    x, index = graph.input("x"), graph.input("index")

    def body(trip, carried):
        return [graph.call("prim.Wait", graph.fork(lambda: graph.call(np.take, x, index)))]

    graph.output(*loop(graph, trips, body, x))
    with ab.Engine() as engine:
        program = engine.compile(graph, device=rig.device, output_device=output_device)
        program(X, GOOD)
        inputs = ab.to_device((X, GOOD + 99), rig.device)
        with rig.stall():
            run = program.submit(*inputs)
            until_quiet(engine)
        with pytest.raises(IndexError):
            run.result(TIMEOUT)
    del run
    gc.collect()
    assert not logged()
