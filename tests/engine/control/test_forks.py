import operator
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import anabranch as ab
from tests.engine.control.builders import branch, call, fork, lazy, loop

PATIENCE = 20


@pytest.fixture(params=["interpreter", "cpu", "sim:0"])
def run(request, engine):
    if request.param == "interpreter":
        return ab.interpret
    return lambda graph, *args: ab.to_host(engine.compile(graph, device=request.param)(*args))


def fail():
    raise KeyError("inside")


def test_a_wait_gives_the_value_of_a_fork_a_lazy_or_a_ready_lazy(run):
    g = ab.Graph()
    x = g.input("x")
    doubled = g.call(np.add, x, x)
    futures = [
        fork(g, lambda: g.call(np.negative, doubled)),
        lazy(g, lambda: g.call(np.square, doubled)),
        g.call("prim.Ready", doubled),
    ]
    g.output(*(g.call(np.add, g.call("prim.Wait", future), 1) for future in futures))
    assert [y.tolist() for y in run(g, np.array([1, 2]))] == [[-1, -3], [5, 17], [3, 5]]


def test_a_call_passes_arguments_and_results(run):
    g = ab.Graph()
    x = g.input("x")
    g.output(*call(g, lambda a, n: [g.call(np.multiply, a, n), a], x, 3, outputs=2))
    assert [y.tolist() for y in run(g, np.array([1, 2]))] == [[3, 6], [1, 2]]


@pytest.mark.parametrize("start", [fork, lazy])
def test_an_error_surfaces_at_the_wait_and_only_there(run, start, logged):
    g = ab.Graph()
    wanted = g.input("wanted")
    future = start(g, lambda: g.call(fail))
    g.output(*branch(g, wanted, lambda: [g.call("prim.Wait", future)], lambda: [7]))
    with pytest.raises(KeyError, match="inside"):
        run(g, True)
    assert run(g, False) == 7
    assert all(isinstance(error, KeyError) for error in logged())


def test_a_returned_fork_does_not_hold_up_its_run(engine):
    release = threading.Event()
    g = ab.Graph()
    g.output(fork(g, lambda: g.call(release.wait, PATIENCE)))
    future = engine.compile(g)()
    assert not future.done()
    release.set()
    assert future.result(PATIENCE) is True


def test_under_a_memory_limit_a_run_outlasts_its_forks(engine):
    started, release = threading.Event(), threading.Event()
    g = ab.Graph()
    g.output(fork(g, lambda: g.call(lambda: started.set() or release.wait(PATIENCE))))
    run = engine.compile(g, memory_limit=1 << 20).submit()
    was_done = run.then(lambda parent: parent.value().done())
    assert started.wait(PATIENCE)
    engine.submit(release.set)
    assert was_done.result(PATIENCE)


def test_a_run_finishes_the_forks_that_nobody_can_wait_for(run):
    calls = []
    g = ab.Graph()
    fork(g, lambda: g.call(calls.append, 1))
    run(g)
    assert calls == [1]


def test_a_lazy_runs_once_and_only_if_waited_for(run):
    calls = []
    g = ab.Graph()
    waited, returned, _ = (lazy(g, lambda n=n: g.call(calls.append, n)) for n in range(3))
    g.output(g.call("prim.Wait", waited), g.call("prim.Wait", waited), returned)
    *_, later = run(g)
    assert calls == [0]
    assert isinstance(later, ab.Lazy)
    later.result(PATIENCE)
    later.result(PATIENCE)
    assert calls == [0, 1]


def test_a_lazy_sees_the_writes_made_before_its_wait(run):
    g = ab.Graph()
    buffer = g.call(np.copy, g.input("x"))
    later = lazy(g, lambda: g.call(np.multiply, buffer, 10))
    g.call(np.add, buffer, 1, out=buffer)
    value = g.call("prim.Wait", later)
    g.call(np.add, buffer, 1, out=buffer)
    g.output(value, buffer)
    assert [y.tolist() for y in run(g, np.array([1]))] == [[20], [3]]


def test_a_fork_keeps_its_place_among_writes(run):
    g = ab.Graph()
    buffer = g.call(np.copy, g.input("x"))
    fork(g, lambda: g.call(np.multiply, buffer, 10, out=buffer))
    read = fork(g, lambda: g.call(np.negative, buffer))
    g.call(np.add, buffer, 1, out=buffer)
    g.output(g.call("prim.Wait", read), buffer)
    assert [y.tolist() for y in run(g, np.array([1]))] == [[-10], [11]]


def test_forks_made_in_a_loop_overlap(engine):
    everyone = threading.Barrier(3, timeout=PATIENCE)
    g = ab.Graph()
    futures = g.value_of([])

    def start(trip):
        g.call("prim.Append", futures, fork(g, lambda: g.call(everyone.wait)))
        return []

    def collect(trip, total):
        place = g.call("prim.Wait", g.call("prim.GetItem", futures, trip))
        return [g.call(operator.add, total, place)]

    loop(g, 3, start)
    g.output(*loop(g, g.call("prim.Len", futures), collect, 0))
    assert engine.compile(g)() == 0 + 1 + 2


def test_branches_inside_blocks_overlap(engine):
    both = threading.Barrier(2, timeout=PATIENCE)
    g = ab.Graph()

    def meet(*_):
        return [g.call(operator.add, g.call(both.wait), g.call(both.wait))]

    g.output(*loop(g, 2, lambda trip, _: branch(g, True, meet, lambda: [0]), 0))
    assert engine.compile(g, optimize=False)() == 1


def test_waits_hold_no_thread():
    gate = ab.Future()
    g = ab.Graph()
    g.output(g.call("prim.Wait", fork(g, lambda: g.call(lambda: gate))))
    with ab.Engine(threads=1) as engine:
        program = engine.compile(g)
        runs = [program.submit() for _ in range(20)]
        engine.submit(gate.set_result, 5)
        assert ab.gather(runs).result(PATIENCE) == [5] * 20


@pytest.mark.parametrize("how", ["cancel", "fail"])
def test_stopping_a_run_stops_its_forks(how):
    started, trigger = threading.Event(), ab.Future()
    g = ab.Graph()
    endless = fork(g, lambda: loop(g, 1 << 60, lambda trip, _: [g.call(started.set)], 0)[0])
    g.output(endless, g.call(lambda: trigger))
    with ab.Engine(threads=2) as engine:  # Closing waits for all work, so it proves the stop.
        future = engine.compile(g).submit()
        assert started.wait(PATIENCE)
        future.cancel() if how == "cancel" else trigger.set_exception(KeyError())
        with pytest.raises((ab.FutureCancelled, KeyError)):
            future.result(PATIENCE)


def test_a_long_loop_takes_constant_memory(engine):
    g = ab.Graph()
    g.output(*loop(g, g.input("trips"), lambda trip, total: [g.call(operator.add, total, trip)], 0))
    program = engine.compile(g)
    program(10)
    tracemalloc.start()
    try:
        assert program(10_000) == sum(range(10_000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 80_000  # Less than a pointer per trip.


def test_control_flow_only_queues_work_on_a_held_device(engine):
    g = ab.Graph()
    x = g.call(np.add, g.input("x"), 1)

    def trip(_, total):
        left, right = fork(g, lambda: g.call(np.add, total, x)), lazy(g, lambda: g.call(np.abs, x))
        return [g.call(np.add, g.call("prim.Wait", left), g.call("prim.Wait", right))]

    g.output(*loop(g, 3, trip, x))
    program = engine.compile(g, device="sim:0")
    with ab.testing.hold("sim:0"):
        future = program.submit(np.array([1, 2]))
        future.wait(PATIENCE)
    assert ab.to_host(future.result(PATIENCE)).tolist() == [14, 21]


def test_a_raise_comes_after_earlier_effects_and_before_later_ones(run):
    calls = []
    g = ab.Graph()
    refuse = g.input("refuse")
    g.call(calls.append, "before")
    branch(g, refuse, lambda: g.call("prim.Raise", "no", "ValueError").users, list, outputs=0)
    g.call(calls.append, "after")
    with pytest.raises(ValueError, match="no"):
        run(g, True)
    assert calls == ["before"]
    run(g, False)
    assert calls == ["before", "before", "after"]


@pytest.mark.parametrize("kind", ["SystemExit", "exec", "my.Problem"])
def test_a_raise_names_only_built_in_errors(kind):
    g = ab.Graph()
    g.call("prim.Raise", "no", kind)
    with pytest.raises(RuntimeError, match=f"{kind}: no"):
        ab.interpret(g)


def test_lists_dicts_and_attributes_are_updated_in_order(run):
    g = ab.Graph()
    state, table = g.input("state"), g.value_of({})
    first = g.call("prim.GetAttr", state, "count")
    g.call("prim.SetAttr", state, "count", g.call(operator.add, first, 1))
    g.call("prim.SetItem", table, "old", first)
    size = g.call("prim.Len", table)
    g.call("prim.SetItem", table, "new", g.call("prim.GetAttr", state, "count"))
    g.output(table, size)
    given = SimpleNamespace(count=4)
    assert run(g, given) == ({"old": 4, "new": 5}, 1)
    assert given.count == 5
