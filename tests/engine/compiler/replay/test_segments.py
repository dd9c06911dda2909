"""Segments replayed as device graphs give what they give plainly."""

import logging
import math
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.capture import Capture
from anabranch.devices.device import backend_of
from anabranch.engine.compiler.replay import device_graphs
from tests.engine.compiler.replay.helpers import (
    WARM,
    WEIGHT,
    X,
    around,
    branchy,
    chain,
    check,
    segments,
)
from tests.engine.frontends.tracing.test_numpy_cases import assert_same
from tests.rigs import TIMEOUT


def test_a_branchy_graph_is_one_node_whose_kernels_stop_being_called(compiled, register, replays):
    calls = []
    graph = around(register(lambda xp, x: calls.append(0) or x * 2))
    program = compiled(graph)
    check(program, lambda x: chain(chain(x) * 2), X)
    calls.clear()
    replays.clear()
    check(program, lambda x: chain(chain(x) * 2), X, calls=3)
    assert (len(calls), len(replays), len(segments(program))) == (0, 3, 1)


def test_a_users_own_kernel_with_several_results_is_replayed(engine, register, replays):
    def wave(x, scratch):
        scratch[...] = x * 2
        return np.sin(scratch), np.cos(scratch)

    launch = ab.testing.kernel(wave, writes=[1])
    graph, target = ab.Graph(), register(lambda xp, x: launch(x, xp.empty_like(x)))
    (before,) = graph.inline(ab.trace(chain, X), [graph.input("x")])
    graph.output(*graph.insert(target, {"x": before}, [before.type] * 2).outputs)
    program = engine.compile(graph, device="sim:0", capture=True, optimize=False)
    check(program, lambda x: wave(chain(x), np.empty_like(x)), X)
    assert replays


def test_on_the_cpu_nothing_changes(engine):
    graph = ab.trace(branchy, X)
    plain, captured = (engine.compile(graph, capture=on).compiled.graph for on in (False, True))
    assert str(plain) == str(captured)


def test_only_inputs_are_copied_in_and_weights_are_read_where_they_are(compiled, replays):
    def function(x):
        return chain(np.concatenate([WEIGHT, WEIGHT * 2])[::2].T * x)

    check(compiled(function, X), function, X)
    assert {len(graph._buffers) for graph in replays} == {1}


def test_outputs_are_the_callers_to_keep_and_to_change(rig, compiled, replays):
    program = compiled(branchy, X)
    kept = [program(X + n) for n in range(2 * WARM)]
    for n, result in enumerate(kept):
        assert_same(ab.to_host(result), branchy(X + n))
        result[...] = np.nan
    ab.current_stream(rig.device).synchronize()
    check(program, branchy, X)
    assert replays


def test_views_among_the_outputs_stay_views(rig, compiled, replays):
    def function(x):
        y = chain(x.T)
        return y, y[1:].T, x[0], chain(y[1:].T)

    program, x = compiled(function, X), ab.to_device(X, rig.device)
    check(program, function, X)
    y, view, row, _ = program(x)
    memory_of = backend_of(rig.device).memory_of
    assert replays
    assert (memory_of(y), memory_of(x)) == (memory_of(view), memory_of(row))


def test_writes_between_segments_are_seen_in_order(compiled, replays):
    def function(x):
        y = chain(x)
        row = y[0]
        before = chain(y + row)
        y += 1
        after = chain(y + row)
        row *= 2
        return before, after, y

    program = compiled(function, X)
    check(program, function, X)
    assert len(segments(program)) > 1
    assert replays


def test_shapes_layouts_and_dtypes_each_get_their_own_device_graph(rig, compiled, replays):
    graph = ab.Graph()
    value = graph.input("x")
    for _ in range(6):
        value = graph.call(np.add, graph.call(np.multiply, value, 2), 1)
    graph.output(value)
    program, xp = compiled(graph), rig.device.xp
    forms = [
        lambda xp, x: x,
        lambda xp, x: x.T,
        lambda xp, x: x[::-1, 1::2],
        lambda xp, x: xp.broadcast_to(x[0], (4, 4)),
        lambda xp, x: x.astype(np.int32),
        lambda xp, x: x[:0],
        lambda xp, x: x[0, 0, ...],
    ]
    for form in forms:
        replays.clear()
        for n in range(WARM):
            found = program(form(xp, ab.to_device(X + n, rig.device)))
            assert_same(ab.to_host(found), np.asarray(form(np, X + n) * 64 + 63))
        assert replays


def test_host_numbers_are_part_of_the_key(compiled, replays):
    graph = ab.Graph()
    value, number = graph.input("x"), graph.input("number")
    for _ in range(6):
        value = graph.call(np.copysign, graph.call(np.multiply, value, number), number)
    graph.output(value)
    program, x = compiled(graph), np.arange(4)
    for number in (1, True, 2, 0.0, -0.0, math.nan, np.float32(2), np.float32(3)):
        replays.clear()
        for _ in range(WARM):
            found, expected = ab.to_host(program(x, number)), ab.interpret(graph, x, number)
            assert_same([found, np.signbit(found)], [expected, np.signbit(expected)])
        assert replays


def test_dynamic_sizes_and_loop_bodies_are_replayed(compiled, replays):
    def function(x):
        def body(n, y):
            return n + 1, chain(y.reshape(y.shape[0] * 2, -1)).reshape(y.shape) / y.shape[0]

        return ab.while_loop(lambda n, y: n < 3, body, 0, x)[1]

    program = compiled(function, X, dynamic={"x": [0]})
    for x in (X, X[:3]):
        replays.clear()
        check(program, function, x)
        assert replays


CANNOT_BE_CAPTURED = {
    "waits": lambda xp, x: x * float(x.sum()),
    "uploads": lambda xp, x: x + xp.asarray(WEIGHT),
    "calls cuBLAS": lambda xp, x: x @ x,
    "needs an FFT plan": lambda xp, x: xp.fft.fft(x).real.astype(np.float32),
}


@pytest.mark.parametrize("name", CANNOT_BE_CAPTURED)
def test_a_kernel_that_refuses_runs_plainly_between_replays(
    compiled, register, replays, caplog, name
):
    kernel = CANNOT_BE_CAPTURED[name]
    program = compiled(around(register(kernel)))
    with caplog.at_level(logging.DEBUG, "anabranch"):
        check(program, lambda x: chain(kernel(np, chain(x))), X, calls=WARM + 2)
    (message,) = caplog.messages
    assert "(test.op)" in message
    replays.clear()
    program(X)
    assert len(replays) == 2


def test_an_object_does_not_cross_a_replay(compiled, register, replays):
    class Box:
        def __init__(self, array):
            self.array = array

    graph = ab.Graph()
    (value,) = graph.inline(ab.trace(chain, X), [graph.input("x")])
    graph.output(graph.call(register(lambda xp, x: Box(x * 2)), value))
    program = compiled(graph)
    boxes = [program(X + n) for n in range(WARM + 2)]
    assert_same([ab.to_host(b.array) for b in boxes], [chain(X + n) * 2 for n in range(WARM + 2)])
    assert replays


def test_random_draws_and_effects_happen_in_every_run(compiled, register, replays):
    draws = []

    def noise(xp, x, *, rng):
        draws.append(0)
        return x + rng.random(x.shape, dtype=np.float32)

    program = compiled(around(register(noise, random=True)))
    results = {ab.to_host(program(X)).tobytes() for _ in range(WARM)}
    assert len(results) == len(draws) == WARM
    assert replays


def test_an_index_is_checked_in_every_run_and_names_its_node(compiled, replays):
    def function(x, index):
        return chain(np.take(chain(x), index, axis=0))

    index = np.array([1, 0])
    program = compiled(function, X, index)
    for calls in (0, WARM + 2):
        for _ in range(calls):
            assert_same(ab.to_host(program(X, index)), function(X, index))
        with pytest.raises(IndexError) as caught:
            program(X, index + 3)
        assert "(numpy.take), from " + __file__ in caught.value.__notes__[0]
    assert replays


def test_an_error_names_its_node_in_every_run(rig, compiled):
    graph = ab.Graph()
    graph.output(graph.call(np.add, graph.call(np.sin, graph.input("x")), graph.input("y")))
    program = compiled(graph)
    assert segments(program)
    for _ in range(3):
        with pytest.raises(ValueError, match="broadcast") as caught:
            program(X, X[:3])
        assert "(numpy.add), from " + __file__ in caught.value.__notes__[0]
        assert caught.value.__notes__[0].endswith(f"on {rig.device}")


def test_one_branchs_task_does_not_hold_up_anothers(compiled):
    meeting = threading.Barrier(2, timeout=TIMEOUT)
    meet = ab.task(lambda x: meeting.wait() * 0 + x, returns=X)
    step = ab.task(lambda x: x + 1, returns=X)

    def function(x):
        early, late = step(x), meet(x)
        late, early = chain(late), chain(early)
        return meet(early), late

    assert_same(ab.to_host(compiled(function, X)(X)), (chain(X + 1), chain(X)))


def test_large_arrays_run_plainly(compiled, replays, monkeypatch):
    large = np.ones(device_graphs.MAX_ARRAY_BYTES // 4 + 1, np.float32)
    assert not segments(compiled(chain, large))

    def spreads(x):
        return chain(x[:, None] * x).sum(axis=0)

    monkeypatch.setattr(device_graphs, "MAX_ARRAY_BYTES", X.nbytes)
    for function in (chain, spreads):
        check(compiled(function, X, dynamic={"x": [0]}), function, np.tile(X, (2, 1)))
    check(compiled(spreads, X, dynamic={"x": [0]}), spreads, X)
    assert not replays


@pytest.mark.parametrize("limit", [("MAX_GRAPHS", 3), ("MAX_CACHE_BYTES", 2500)])
def test_the_cache_is_bounded_and_idle_device_graphs_give_way(compiled, monkeypatch, limit):
    now = [0.0]
    monkeypatch.setattr(device_graphs, *limit)
    monkeypatch.setattr(device_graphs, "monotonic", lambda: now[0])
    program = compiled(chain, X, dynamic={"x": [0]})
    (segment,) = segments(program)

    def rows_kept():
        kept = segment.cache.ready.values()
        assert len(kept) <= device_graphs.MAX_GRAPHS
        assert sum(graph.nbytes for graph in kept) <= device_graphs.MAX_CACHE_BYTES
        return {len(graph._buffers[0]) for graph in kept}

    for rows in range(4, 12):
        check(program, chain, np.ones((rows, 4), np.float32), calls=4)
    assert 4 in rows_kept()
    assert 11 not in rows_kept()
    now[0] += device_graphs.IDLE_SECONDS + 1
    check(program, chain, np.ones((11, 4), np.float32), calls=2)
    assert rows_kept() == {11}


def test_a_capture_that_fails_by_chance_costs_the_run_nothing(compiled, replays, monkeypatch):
    def out_of_memory(*args):
        raise MemoryError

    program = compiled(branchy, X)
    monkeypatch.setattr(device_graphs, "IDLE_SECONDS", 0.0)
    with monkeypatch.context() as patch:
        patch.setattr(Capture, "_retain", out_of_memory)
        check(program, branchy, X, calls=3)
    assert not replays
    monkeypatch.setattr(device_graphs, "IDLE_SECONDS", 60.0)
    check(program, branchy, X)
    assert replays


@pytest.mark.parametrize("capture", [False, True])
def test_a_recorded_errstate_holds_on_a_device(engine, register, capture):
    modes = []
    graph = around(register(lambda xp, x: modes.append(np.geterr()["divide"]) or x * 2))
    graph.find_nodes("test.op")[0].errstate = {"divide": "ignore"}

    def masked(x):
        with np.errstate(divide="ignore"):
            return np.divide(1, x, out=np.zeros_like(x), where=x != 0)

    engine.compile(graph, device="sim:0", capture=capture)(X)
    assert set(modes) == {"ignore"}
    check(engine.compile(ab.trace(masked, X), device="sim:0", capture=capture), masked, X, calls=1)
