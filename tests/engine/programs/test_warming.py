import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.numba.kernel_cache import has_numba, kernel_cache
from tests.engine.programs.test_sessions import PLACES, accumulator, add, error_of, noise
from tests.rigs import until_quiet

BUILD_TIMEOUT = 240  # The builder may be busy with the kernels of earlier tests.
pytestmark = pytest.mark.timeout(BUILD_TIMEOUT + 10)


@pytest.mark.skipif(not has_numba(), reason="needs Numba")
def test_later_runs_want_no_kernel(engine, monkeypatch):
    x = np.ones(1 << 16, np.float32)
    program = engine.compile(ab.trace(lambda x: (x * 2 + 1) * x - np.abs(x), x))
    wanted, note_use = [], kernel_cache.note_use
    monkeypatch.setattr(kernel_cache, "note_use", lambda *use: wanted.append(note_use(*use)))
    assert program.compiled.graph.find_nodes("fused.Loop")
    assert program.warm_up(x).result(BUILD_TIMEOUT) is None
    wanted.clear()
    assert program(x)[0] == 2
    assert wanted == []


@pytest.mark.parametrize("options", PLACES, ids=str)
def test_state_and_counts_stay_as_they_were(engine, options):
    program = engine.compile(accumulator(), **options)
    caller = program.session() if "devices" in options else program
    assert add(caller, 1) == 1
    before = program.statistics()
    program.warm_up(x=engine.submit(np.ones, 1)).result(BUILD_TIMEOUT)
    assert program.statistics() == before
    assert [add(caller, 1), add(program.session(), 1)] == [2, 1]


def test_each_replica_has_recorded_its_device_graph(engine):
    program = engine.compile(accumulator(), devices=["sim:0", "sim:1"], capture=True)
    program.warm_up(np.ones(1)).result(BUILD_TIMEOUT)
    for replica in program.contents()[0].compiled:
        (node,) = replica.graph.find_nodes("prim.Replay")
        assert node.attributes["segment"].cache.ready


def test_seeds_stay_as_they_were(engine):
    cold, warm = (engine.compile(noise(), seed=1) for _ in range(2))
    warm.warm_up().result(BUILD_TIMEOUT)
    np.testing.assert_array_equal([warm(), warm.session()()], [cold(), cold.session()()])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_arguments_stay_as_they_were(engine, device):
    def bump(cache, x):
        cache["keys"][0] += x

    example = {"keys": [np.zeros(2)]}
    graph = ab.trace(bump, example, np.ones(2))
    program, cache = engine.compile(graph, devices=["sim:0", "cpu"]), ab.to_device(example, device)
    before = ab.to_host(cache)["keys"][0].copy()
    program.warm_up(cache, np.ones(2)).result(BUILD_TIMEOUT)
    np.testing.assert_array_equal(ab.to_host(cache)["keys"][0], before)


def test_errors_and_cancels(engine):
    program = engine.compile(ab.trace(lambda x, i: x[i], np.ones(2), np.zeros(1, int)))
    with pytest.raises(ab.InputError):
        program.warm_up(np.ones(3), [0])
    assert isinstance(error_of(program.warm_up(np.ones(2), [5])), IndexError)
    assert program.warm_up(ab.Future(), [0]).cancel()
    engine.close()


def test_a_full_queue_does_not_refuse_it(engine):
    graph, gate = accumulator(), ab.Future()
    graph.call(lambda: gate)
    program = engine.compile(graph, device="sim:0", max_in_flight=1, max_queued=0)
    futures = [program.submit(np.ones(1)), *(program.warm_up(np.ones(1)) for _ in range(2))]
    until_quiet(engine)
    gate.set_result(None)
    assert ab.wait_all(futures, BUILD_TIMEOUT)[1:] == [None, None]


@pytest.mark.parametrize("cancel", [False, True])
def test_a_close_finishes_or_cancels_it(engine, cancel):
    program = engine.compile(accumulator(), device="sim:0")
    warm = program.warm_up(ab.Future() if cancel else ab.after(0.01, np.ones(1)))
    program.close(cancel)
    assert (warm.done(), warm.cancelled()) == (True, cancel)


def test_an_ordered_task_is_not_called(engine):
    graph, calls = ab.Graph(), []
    graph.call(ab.task(calls.append, ordered=True), graph.input("x"))
    with pytest.raises(ab.GraphError, match="ordered task 'append'"):
        engine.compile(graph).warm_up(1)
    assert calls == []
