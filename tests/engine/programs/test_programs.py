"""Compiling graphs and running them on the CPU."""

import asyncio
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY, Op
from tests.futures.test_future import MyError, done, failed, throw
from tests.rigs import TIMEOUT, until_quiet

LARGE = np.linspace(0, 1, 1 << 17)


def fan_out(*functions):
    graph = ab.Graph()
    graph.output(*map(graph.call, functions))
    return graph


def strands_of(program):
    return len(program.compiled.plan.strands)


def test_the_three_ways_to_call_agree_and_keep_the_structure(engine):
    def model(x, scale):
        return {"scaled": x * scale, "parts": [x.sum(), (x[:1], None)]}

    x = np.arange(3.0)
    program = engine.compile(ab.trace(model, x, 2.0))

    async def run():
        return await program.run(scale=done(3.0), x=x)

    for result in (program(x, 3.0), program.submit(x, scale=3).result(), asyncio.run(run())):
        np.testing.assert_equal(result, model(x, 3.0))
    assert engine.compile(ab.Graph())() is None


@pytest.mark.parametrize("width", [2, 3, 8])
def test_independent_nodes_overlap(width):
    everyone = threading.Barrier(width, timeout=TIMEOUT)
    with ab.Engine(threads=width) as engine:
        assert sorted(engine.compile(fan_out(*[everyone.wait] * width))()) == list(range(width))


def test_only_a_branch_that_is_worth_it_gets_a_strand(engine):
    def branches(x):
        return sum(np.sort(np.sin(x + n)) for n in range(8))

    def residual(x):
        for _ in range(50):
            x = x + np.sin(x)
        return x

    assert strands_of(engine.compile(ab.trace(branches, np.ones(16)))) == 1
    assert strands_of(engine.compile(ab.trace(branches, LARGE))) > 8
    assert strands_of(engine.compile(ab.trace(branches, np.ones(16), dynamic={"x": [0]}))) > 8
    assert strands_of(engine.compile(ab.trace(residual, LARGE))) == 1


def test_a_long_line_needs_no_recursion(engine):
    graph = ab.Graph()
    value = graph.input("x")
    for _ in range(5000):
        value = graph.call(np.add, value, 1)
    graph.output(value)
    assert engine.compile(graph)(0) == ab.interpret(graph, 0) == 5000


def test_one_program_serves_many_threads(engine):
    graph = ab.trace(lambda x: np.sort(x * 2) + np.sin(x).sum(), LARGE)
    program = engine.compile(graph, jit=False)  # A compiled sum has other last bits.
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(lambda n: program(LARGE + n), range(24))):
            np.testing.assert_array_equal(result, (LARGE + n) * 2 + np.sin(LARGE + n).sum())


def test_no_text_of_the_users_enters_generated_source(engine, monkeypatch):
    sources, hostile = [], "x); raise SystemExit #\n"
    monkeypatch.setattr(
        "anabranch.engine.ops.calls.compile",
        lambda s, *a: sources.append(s) or compile(s, *a),
        raising=False,
    )
    graph = ab.Graph()
    graph.output(graph.call(dict, **{hostile: graph.input(hostile), "text": hostile}))
    assert engine.compile(graph)(1) == {hostile: 1, "text": hostile}
    assert sources
    assert not any("SystemExit" in source or "text" in source for source in sources)


def test_compile_works_on_a_copy_and_outputs_never_alias_constants(engine):
    weight, graph = np.ones(3), ab.Graph()
    graph.output(weight, graph.call(np.transpose, weight), graph.call(np.add, weight, 1))
    program, nodes = engine.compile(graph), graph.nodes
    weight[0] = 5
    for _ in range(2):
        outputs = program()
        assert [output.tolist() for output in outputs] == [[1] * 3, [1] * 3, [2] * 3]
        for output in outputs:
            output += 1
    assert graph.nodes == nodes


def test_a_value_is_freed_at_its_last_use(engine):
    references = []

    def make():
        array = np.ones(1)
        references.append(weakref.ref(array))
        return array

    graph = ab.Graph()
    local, shared = graph.call(make), graph.call(make)
    readers = [graph.call(len, value) for value in (local, shared, shared)]
    graph.output(graph.call(lambda *_: [reference() for reference in references], *readers))
    assert engine.compile(graph)() == [None, None]


def test_dead_buffers_are_reused_but_never_an_input_or_one_that_is_still_held(engine):
    kept = []

    def chain(x):
        for _ in range(10):
            x = np.sqrt(x + 1)
        return x

    def sharing(x):
        y, z = x + 1, x + 2
        size = ab.task(lambda a: kept.append(a) or 0.0, returns=np.float64(0))(y)
        return y * 2, z[:], z * 2, size

    program, x = engine.compile(ab.trace(chain, LARGE)), LARGE.copy()
    engine.compile(ab.trace(chain, LARGE))(x)  # Starts the threads, whose memory would count.
    tracemalloc.start()
    result = program(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes
    np.testing.assert_array_equal([x, result], [LARGE, chain(LARGE)])
    _, view, _, _ = engine.compile(ab.trace(sharing, LARGE))(x)
    np.testing.assert_array_equal([kept[0], view], [x + 1, x + 2])


def test_tasks_in_a_graph_may_wait_without_a_thread():
    gate, all_blocking = ab.Future(), threading.Barrier(3, timeout=TIMEOUT)

    async def awaits():
        return await gate + 1

    blocking = [ab.task(all_blocking.wait, blocking=True)] * 3
    graph = fan_out(lambda: gate, awaits, *blocking, lambda: gate.set_result(1))
    with ab.Engine(threads=1) as engine:
        returned, awaited, *parties, _ = engine.compile(graph).submit().wait(TIMEOUT)
    assert (returned, awaited, sorted(parties)) == (1, 2, [0, 1, 2])


def test_ordered_tasks_keep_program_order_and_submission_order(engine):
    seen, late = [], ab.Future()
    first, second = (
        ab.task(lambda n, name=name: seen.append((name, n)), ordered=True) for name in "ab"
    )
    graph = ab.Graph()
    n = graph.input("n")
    for task in (first, second, first):
        graph.call(task, n)
    program = engine.compile(graph)
    futures = [program.submit(late), *(program.submit(n) for n in range(1, 30))]
    futures.pop(5).cancel()
    late.set_result(0)
    ab.wait_all(futures, TIMEOUT)
    assert seen == [(name, n) for n in range(30) if n != 5 for name in "aba"]


# Inputs


@pytest.fixture
def lookup(engine):
    def model(ids, weights):
        return weights[ids] * 2

    graph = ab.trace(model, np.zeros((2, 3), np.int64), np.ones(4, "f4"), dynamic={"ids": [0]})
    return engine.compile(graph)


IDS, WEIGHTS = np.array([[0, 1, 3]]), np.arange(4, dtype="f4")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "vary",
    [
        np.ndarray.tolist,
        lambda a: a.astype(np.int32) if a.dtype == np.int64 else a,
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.astype(a.dtype.newbyteorder()),
        OnlyDLPack,
        done,
    ],
    ids=["list", "int32", "strided", "read-only", "byte order", "DLPack", "future"],
)
def test_harmless_differences_are_accepted(lookup, vary):
    result = lookup(vary(IDS), weights=vary(WEIGHTS))
    assert (result.dtype, result.tolist()) == (np.float32, [[0, 2, 6]])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS,), {}, r"'weights' is missing; expected \(ids: int64\[.*weights: float32\[4\]\)"),
        ((IDS, WEIGHTS, 1), {}, "got 3 inputs"),
        ((IDS, WEIGHTS), {"mask": 1}, "unexpected input 'mask'"),
        ((IDS, WEIGHTS), {"ids": IDS}, "'ids' twice"),
        ((IDS[0], WEIGHTS), {}, r"'ids': expected int64\[.*, 3\], got int64\[3\]"),
        ((IDS * 1.0, WEIGHTS), {}, r"'ids': expected int64.*got float64\[1, 3\]"),
        (([[0.5, 1, 2]], WEIGHTS), {}, "'ids': expected int64.*float64"),
        (([[1], [2, 3]], WEIGHTS), {}, "'ids': expected int64"),
        ((IDS, WEIGHTS.astype("f8")), {}, "'weights': expected float32.*got float64"),
        ((IDS, WEIGHTS[:3]), {}, r"'weights': expected float32\[4\], got float32\[3\]"),
        ((IDS, None), {}, "'weights': expected float32.*got None"),
        ((IDS, done("text")), {}, "'weights': expected float32.*got str"),
    ],
)
def test_a_wrong_input_is_named_with_what_came_and_what_was_expected(lookup, args, kwargs, message):
    with pytest.raises(ab.InputError, match=message):
        lookup(*args, **kwargs)


def test_a_written_input_is_never_silently_converted(engine):
    def accumulate(total, x):
        total += x

    program = engine.compile(ab.trace(accumulate, np.arange(2), np.arange(2)))
    total = np.arange(4)
    program(total[::2], [1, 1])
    assert total.tolist() == [1, 1, 3, 3]
    for refused, reason in [
        ([0, 0], "cannot be converted"),
        (np.zeros(2, np.int32), "cannot be converted"),
        (np.broadcast_to(total[:2], 2), "read-only"),
        (total[1:3], "overlap input 'x'"),
    ]:
        with pytest.raises(ab.InputError, match=f"'total' is written.*{reason}"):
            program(refused, total[2:])


def test_a_failed_input_fails_the_run(lookup):
    error = MyError()
    with pytest.raises(MyError) as caught:
        lookup(ab.Future(), failed(error))
    assert caught.value is error


# Failing and cancelling


@pytest.mark.parametrize("call", ["__call__", "submit"])
def test_an_error_keeps_its_type_and_names_the_node_device_and_line(lookup, call):
    with pytest.raises(IndexError) as caught:
        result = getattr(lookup, call)([[9, 9, 9]], WEIGHTS)
        result.result()
    (note,) = caught.value.__notes__
    assert all(part in note for part in ("__getitem__", "test_programs.py:", "on cpu"))


def test_a_failing_node_fails_its_run_promptly_and_no_other(engine, logged):
    all_started, release, seen = threading.Barrier(2, timeout=TIMEOUT), threading.Event(), []

    def slow(fails):
        if fails:
            all_started.wait()
            release.wait(TIMEOUT)
            seen.append(ab.stop_requested())
            raise KeyError("second")

    def quick(fails):
        return throw(MyError(all_started.wait())) if fails else "fine"

    graph = ab.Graph()
    fails = graph.input("fails")
    graph.call(seen.append, graph.call(slow, fails))
    graph.output(graph.call(quick, fails))
    program = engine.compile(graph)
    with pytest.raises(MyError):
        program.submit(True).wait(TIMEOUT)
    assert program(False) == "fine"
    release.set()
    until_quiet(engine)
    assert seen == [None, True]
    assert [type(error) for error in logged()] == [KeyError]


@pytest.mark.parametrize("how", ["cancel", "failure"])
def test_no_new_node_starts_even_among_a_strands_costly_nodes(engine, monkeypatch, how):
    inside, release, calls = threading.Event(), threading.Event(), []

    def kernel(x):
        calls.append(x)
        inside.set()
        release.wait(TIMEOUT)
        return x

    monkeypatch.setitem(REGISTRY, "test.costly", Op("test.costly", lambda xp: kernel))
    graph, trigger = ab.Graph(), ab.Future()
    value = graph.input("x")
    for _ in range(5):
        value = graph.call("test.costly", value)
    graph.output(value, graph.call(lambda: trigger))
    future = engine.compile(graph).submit(1)
    assert inside.wait(TIMEOUT)
    future.cancel() if how == "cancel" else trigger.set_exception(MyError())
    with pytest.raises((ab.FutureCancelled, MyError)):
        future.wait(TIMEOUT)
    release.set()
    until_quiet(engine)
    assert (calls, engine.work_scheduler.pending) == ([1], {})


async def test_cancelling_the_awaiting_task_cancels_the_run(engine):
    stopped = ab.Future()

    def until_stopped():
        while not ab.stop_requested():
            pass
        stopped.set_result(True)

    started = ab.Future()
    graph = fan_out(lambda: started.set_result(None) or until_stopped())
    task = asyncio.create_task(engine.compile(graph).run())
    await started
    task.cancel()
    assert await asyncio.wait_for(stopped, TIMEOUT)


def test_runs_queue_past_max_in_flight_and_are_refused_past_max_queued(engine):
    graph, gates = ab.Graph(), [ab.Future() for _ in range(4)]
    started = []
    graph.output(graph.call(lambda n: started.append(n) or gates[n], graph.input("n")))
    program = engine.compile(graph, max_in_flight=1, max_queued=2)
    futures = [program.submit(n) for n in range(4)]
    assert isinstance(futures[3].exception(), ab.Overloaded)
    futures[1].cancel()
    until_quiet(engine)
    assert started == [0]
    for n, gate in enumerate(gates):
        gate.set_result(n)
    assert (futures[2].wait(TIMEOUT), started) == (2, [0, 2])


def test_a_run_that_waits_for_its_inputs_keeps_no_other_out(engine):
    program, start = engine.compile(ab.trace(np.negative, WEIGHTS), max_in_flight=1), ab.Future()
    future = program.submit(start.then_async(lambda parent: program.submit(parent.value())))
    start.set_result(WEIGHTS)
    assert future.wait(TIMEOUT).tolist() == WEIGHTS.tolist()
