"""Programs on a cluster whose processes all stay alive."""

import asyncio
import collections
import gc
import itertools
import os
import shutil
import sys
import threading
import traceback
import types
import weakref
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import trio

import anabranch as ab
from anabranch.devices.threads import spawn
from anabranch.engine.ir.operators import REGISTRY
from tests.engine.cluster.sites import PATIENCE, Door, Stamped, graph_of, until, worker_name
from tests.engine.frontends.pt2.samples import assert_answers, assert_same, calls_of, path_of

X = np.arange(6.0).reshape(2, 3)


def doubling():
    return ab.trace(lambda x: x * 2, X, dynamic={"x": [0]})


def test_the_test_cluster_listens_on_loopback_only(site):
    for process in site.processes.values():
        sockets = psutil.Process(process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


# Calling


def test_inputs_that_go_by_name_reach_the_worker_and_a_batch(cluster):
    program = cluster.compile(
        ab.parse(
            "graph(%x: float64[n, 3] @keyword, %y: float64[n, 3] @keyword):"
            "%z: float64[n, 3] = torch.ops.aten.sub.Tensor(%x, %y) return(%z)"
        )
    )
    for target in (program, ab.Batcher(program, max_size=2, max_delay=0)):
        assert_same(target.submit(y=X, x=X * 3).result(PATIENCE), X * 2)
        with pytest.raises(ab.InputError, match="exported by keyword"):
            target.submit(X, X)


def test_a_program_is_called_as_a_local_one_is(cluster):
    program = cluster.compile(ab.trace(lambda x, y: {"sum": x + y, "both": [x, (y,)]}, X, X))
    expected = {"sum": X + 1, "both": [X, (np.ones_like(X),)]}
    future = program.submit(X, y=np.ones((2, 3)).tolist())
    assert isinstance(future, ab.Future)
    assert_same(future.result(PATIENCE), expected)
    assert_same(program(y=np.ones_like(X), x=X), expected)
    assert_same(asyncio.run(program.run(X, np.ones_like(X))), expected)
    assert_same(trio.run(program.run, X, np.ones_like(X)), expected)
    future.value()["sum"][:] = 0  # Outputs are the caller's to change.


def test_odd_arrays_arrive_as_they_are(cluster):
    import ml_dtypes

    echo = cluster.compile(graph_of(lambda x: x, pure=True))
    frozen = np.broadcast_to(X, (4, 2, 3))
    large = np.arange(3_000_000.0)  # Past the size at which Dask warns.
    arrays = [X.T, X[:, ::2], X[:0], np.array(1), frozen, X.astype(ml_dtypes.bfloat16), large]
    arrays += [X.astype(">f4"), np.array(["a", None]), np.zeros(2, "M8[s]"), np.zeros((0, 0))]
    for sent, received in zip(arrays, echo(arrays), strict=True):
        assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
        assert np.array_equal(received, sent)
    point = collections.namedtuple("Point", "x y")(1, [2])
    assert (type(echo(point)), echo(point), echo(None)) == (type(point), point, None)


def test_device_arrays_and_dlpack_tensors_are_inputs(cluster, engine):
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    program = cluster.compile(doubling(), device="sim:1")
    on_device = engine.compile(doubling(), device="sim:0").submit(X / 2)
    for given in (ab.to_device(X, "sim:0"), Foreign(), on_device, ab.Lazy(Foreign)):
        assert_same(program(given), X * 2)


def test_wrong_inputs_are_named(cluster):
    program = cluster.compile(doubling())
    with pytest.raises(ab.InputError, match="'x' is missing"):
        program.submit()
    with pytest.raises(ab.InputError, match="input 'x'"):
        program.submit(np.zeros(3))
    with pytest.raises(ab.InputError, match="input 'x'"):
        program.submit(ab.Lazy.ready(np.zeros(3))).result(PATIENCE)
    with pytest.raises(ab.InputError, match=r"cannot be sent.*lock"):
        cluster.compile(graph_of(id)).submit(threading.Lock())


async def test_an_async_client(site, door):
    async with site.connect(asynchronous=True) as client, ab.Cluster(client) as cluster:
        program = cluster.compile(doubling())
        assert_same(await program.run(program.submit(X)), X * 4)
        assert_same(await asyncio.to_thread(program, X), X * 2)
        with pytest.raises(RuntimeError, match="await"):
            program(X)
        with pytest.raises(ab.DeviceError):
            await cluster.compile(doubling(), device="cuda:99").run(X)
        held = asyncio.create_task(cluster.compile(graph_of(door.pass_through)).run(1))
        await asyncio.to_thread(door.wait_for, 1)
        held.cancel()
        assert (await asyncio.to_thread(door.wait_for, 2))[1] == "stopped"
        last = program.submit(X)
    assert_same(last.value(), X * 2)


def test_a_callback_may_block_on_the_cluster(cluster):
    program = cluster.compile(doubling())
    assert_same(program.submit(X).then(lambda f: program(f.value())).result(PATIENCE), X * 4)


# What travels


@pytest.mark.parametrize("name", ["layers", "dtypes", "layouts", "loop", "nested", "counter"])
def test_workers_need_no_archive(cluster, tmp_path, name):
    path = Path(shutil.copy(path_of(name), tmp_path))
    graph = ab.load(path)
    path.unlink()
    assert_answers(cluster.compile(graph), name)


def test_a_long_graph_travels(cluster):
    graph = ab.Graph()
    value = graph.input("x")
    for _ in range(3000):  # Far deeper than any recursion.
        value = graph.call(np.add, value, 1)
    graph.output(value)
    assert cluster.compile(graph, workers="a")(0) == 3000


def test_constants_are_those_of_the_moment_of_compiling(cluster):
    weights = np.ones(3)
    graph = ab.Graph()
    graph.output(graph.call(np.add, graph.input("x"), weights))
    program = cluster.compile(graph)
    weights[:] = 5
    assert_same(program(X), X + 1)


def test_each_program_keeps_the_operator_it_was_compiled_with(cluster):
    graph = ab.Graph()
    x = graph.input("x")
    graph.output(graph.loop(lambda trip, y: (True, graph.call("tests.shift", y)), x, trips=2))
    programs = []
    try:
        for step in (1, 2):
            ab.register_op("tests.shift", lambda xp, x, by=step: xp.add(x, by), replace=True)
            programs.append(cluster.compile(graph, memory_limit=1 << 20))
    finally:
        del REGISTRY["tests.shift"]
    assert [program(0) for program in programs] == [2, 4]


def test_tasks_may_be_coroutines_and_reach_other_tasks(cluster):
    inner = ab.task(lambda x: x + 1, ordered=True)

    async def outer(x):
        await asyncio.sleep(0)
        return inner(x)

    assert cluster.compile(graph_of(outer))(1) == 2


def test_each_worker_gets_a_graph_once_and_only_if_it_may_run_it(site, cluster, tmp_path):
    for names in (["a", "b"], ["b"]):
        door = Door(tmp_path / "".join(names))
        stamp = Stamped(door)
        program = cluster.compile(graph_of(lambda x, _=stamp: x, pure=True), workers=names)
        assert ab.wait_all([program.submit(n) for n in range(20)]) == list(range(20))
        assert sorted(door.visits()) == sorted(str(site.processes[name].pid) for name in names)


def test_a_worker_has_one_engine(site, cluster):
    programs = [cluster.compile(doubling()) for _ in range(2)]

    def engines():
        return [item.threads for item in gc.get_objects() if isinstance(item, ab.Engine)]

    assert list(site.client.run(engines).values()) == [[2], [2]]
    del programs


def test_what_cannot_be_compiled_is_refused(cluster):
    lock = threading.Lock()

    def locked(x):
        return lock

    def writes(x):
        x += 1

    for graph, options, error, words in [
        (graph_of(locked), {}, ab.GraphError, "'locked' cannot be sent.*lock"),
        (ab.trace(writes, X), {}, ab.GraphError, "writes its input 'x'"),
        (doubling(), {"device": "cuda:99"}, ab.DeviceError, "on the worker"),
        (doubling(), {"output_device": "sim:0"}, ValueError, "host arrays"),
        (doubling(), {"max_queued": 1}, ValueError, "needs max_in_flight"),
        (doubling(), {"max_in_flight": 0}, ValueError, "max_in_flight"),
        (doubling(), {"workers": []}, ValueError, "workers"),
        (doubling(), {"resources": "GPU"}, ValueError, "resources"),
        (ab.trace(lambda x: np.sort(x * 2).sum(), X), {"memory_limit": 1}, MemoryError, "node"),
        (np.sin, {}, TypeError, "expected a Graph"),
    ]:
        with pytest.raises(error, match=words):
            cluster.compile(graph, **options)
    with pytest.raises(TypeError, match="Client"):
        ab.Cluster("127.0.0.1")


# Where runs go


def test_runs_spread_over_all_threads_of_all_workers(cluster, door):
    program = cluster.compile(graph_of(door.pass_through, pure=True))
    futures = [program.submit(n) for n in range(4)]
    assert sorted(door.wait_for(4)) == ["a", "a", "b", "b"]
    door.open()
    assert ab.wait_all(futures, PATIENCE) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "name"), [({"workers": "a"}, "a"), ({"resources": {"GPU": 1}}, "b")]
)
def test_a_program_is_held_to_its_workers(cluster, options, name):
    program = cluster.compile(graph_of(lambda x: worker_name()), **options)
    assert set(ab.wait_all([program.submit(n) for n in range(8)], PATIENCE)) == {name}


def test_a_future_goes_from_worker_to_worker(site, cluster, door, tmp_path):
    stamps = Door(tmp_path / "stamps")
    make = cluster.compile(graph_of(lambda x: Stamped(door.pass_through(stamps))), workers="a")
    read = cluster.compile(graph_of(lambda x: type(x["in"][0]).__name__), workers="b")
    made = make.submit(0)
    answer = read.submit({"in": [made]})
    door.open()
    assert answer.result(PATIENCE) == "Stamped"
    reader, client = str(site.processes["b"].pid), str(os.getpid())
    assert stamps.visits() == [reader]
    until(made.done)  # Asking is what fetches it.
    assert read({"in": [made]}) == "Stamped"
    assert stamps.visits() == [reader, client, reader]


def test_other_futures_are_inputs_too(site, cluster, engine):
    add = cluster.compile(ab.trace(lambda x, y: x + y, X, X))
    later = ab.Future()
    total = add.submit(add.submit(later, engine.submit(np.copy, X)), site.client.scatter(X))
    later.set_result(X)
    assert_same(total.result(PATIENCE), X * 3)
    assert_same(engine.compile(doubling())(add.submit(X, X)), X * 4)


def test_a_seed_gives_the_local_draws_on_any_worker(cluster, engine):
    graph = ab.Graph()
    graph.output(graph.call("numpy.random.random", 3))
    local, remote = engine.compile(graph, seed=7), cluster.compile(graph, seed=7)
    assert_same(ab.wait_all([remote.submit() for _ in range(8)]), [local() for _ in range(8)])
    assert not np.array_equal(cluster.compile(graph)(), cluster.compile(graph)())


def test_state_stays_on_one_worker_and_sees_runs_in_order(cluster, door):
    seen = []
    program = cluster.compile(graph_of(lambda x: seen.append(x) or seen, ordered=True))
    first = cluster.compile(graph_of(door.pass_through)).submit(0)
    futures = [program.submit(first), *(program.submit(n) for n in range(1, 8))]
    futures.pop(3).cancel()
    door.open()
    expected = [0, 1, 2, 4, 5, 6, 7]
    assert ab.wait_all(futures, PATIENCE) == [expected[: n + 1] for n in range(7)]


def test_the_limits_count_the_runs_on_all_workers(cluster, door):
    program = cluster.compile(graph_of(door.pass_through), max_in_flight=1, max_queued=1)
    first, second, third = (program.submit(n) for n in range(3))
    assert isinstance(third.exception(), ab.Overloaded)
    door.wait_for(1)
    cluster.compile(doubling())(X)  # By now a second run would have begun.
    assert len(door.visits()) == 1
    second.cancel()
    chained = program.submit(first)
    assert isinstance(program.submit(4).exception(), ab.Overloaded)
    door.open()
    assert ab.wait_all([first, chained], PATIENCE) == [0, 0]


def test_a_run_whose_input_is_pending_counts_as_queued(site, cluster):
    program = cluster.compile(graph_of(abs), max_in_flight=1, max_queued=1)
    given, dasks = ab.Future(), distributed.Future("never-made", site.client)
    waiting = [program.submit(given), program.submit(dasks)]
    for pending in (given, dasks, waiting[0]):
        assert isinstance(program.submit(pending).exception(), ab.Overloaded)
    assert program(-1) == 1  # They keep out no run that can begin.
    waiting.pop().cancel()
    waiting.append(program.submit(given))
    given.set_result(-2)
    assert ab.wait_all(waiting, PATIENCE) == [2, 2]


async def test_a_cancelled_run_gives_up_its_place_and_its_inputs_at_once(site):
    async with site.connect(asynchronous=True) as client, ab.Cluster(client) as cluster:
        program = cluster.compile(graph_of(len), max_in_flight=1, max_queued=1)
        large = np.zeros(100_000)
        first, second, held = program.submit([]), program.submit(large), weakref.ref(large)
        del large
        # Nothing is awaited, so the client's loop gets no turn.
        assert held() is not None
        second.cancel()
        assert held() is None
        assert await ab.gather([first, program.submit([1])]) == [0, 1]


def test_a_submit_that_raises_has_had_no_effect(cluster, door, monkeypatch):
    graph = graph_of(door.sign, ordered=True)
    program = cluster.compile(graph, max_in_flight=1, max_queued=0)
    post = cluster._connection.post

    def fail_once(call):
        monkeypatch.setattr(cluster._connection, "post", post)
        raise MemoryError

    monkeypatch.setattr(cluster._connection, "post", fail_once)
    with pytest.raises(MemoryError):
        program.submit("refused")
    program.submit("accepted").result(PATIENCE)
    assert door.visits() == ["accepted"]


def test_a_callback_waits_for_a_thread_when_there_is_none(cluster, monkeypatch):
    refusals = [RuntimeError("can't start new thread")] * 2

    def scarce(job):
        if refusals:
            raise refusals.pop()
        spawn(job)

    monkeypatch.setattr("anabranch.engine.cluster.connection.spawn", scarce)
    given = ab.Future()
    child = cluster.compile(graph_of(abs)).submit(given).then(lambda done: done.value() + 1)
    given.set_result(-1)
    assert (child.result(PATIENCE), refusals) == (2, [])


# Serving


def test_a_pipeline_keeps_its_values_on_the_workers(site, cluster, engine, door):
    first = ab.Graph()
    x = first.input("x")
    first.output(first.call(lambda x: Stamped(door), x), first.call(np.negative, x))
    second = graph_of(lambda stamp, x: (int(x), worker_name()), "stamp x")
    stages = [cluster.compile(first, workers="a"), cluster.compile(second, workers="b")]
    results = ab.Pipeline(engine, [abs, *stages, list]).map(range(6))
    assert list(results) == [[-n, "b"] for n in range(6)]
    assert door.visits() == [str(site.processes["b"].pid)] * 6


def test_a_pipeline_skips_and_fails_items_between_workers(cluster, engine):
    def sift(x):
        return ab.Pipeline.SKIP if x % 2 else 12 // x

    stages = [cluster.compile(graph_of(fn)) for fn in (sift, lambda x: x + 1)]
    error, *rest = ab.Pipeline(engine, stages).map(range(6), return_exceptions=True)
    assert (type(error), rest) == (ZeroDivisionError, [7, 4])


def test_a_split_model_spans_the_workers(cluster, engine):
    graph = ab.load(path_of("layers"))
    call = calls_of("layers")[0]
    halves = zip(ab.split(graph, ["sim:0", "sim:1"]), "ab", strict=True)
    stages = [cluster.compile(half, workers=name) for half, name in halves]
    results = ab.Pipeline(engine, stages).map([call["args"][0]] * 3)
    assert_same(list(results), [call["result"]] * 3)


async def test_a_batcher_works_on_top_and_as_a_stage(cluster, engine):
    add = cluster.compile(ab.trace(lambda x, y: x + y, X, X, dynamic={"x": [0], "y": [0]}))
    batcher = ab.Batcher(add, max_size=8, max_delay=PATIENCE)
    requests = [np.full((1 + n % 2, 3), float(n)) for n in range(20)]
    answers = await asyncio.gather(*(batcher.run(x, x) for x in requests))
    assert_same(answers, [x * 2 for x in requests])
    assert next(add.run_numbers) < 20
    pair = cluster.compile(ab.trace(lambda x: (x, x * 2), X, dynamic={"x": [0]}))
    results = ab.Pipeline(engine, [pair, batcher]).map(requests[:4])
    assert_same([y async for y in results], [x * 3 for x in requests[:4]])


# Errors and cancelling


def test_an_error_keeps_its_type_its_note_and_its_frames(cluster, logged):
    class Odd(Exception):
        def __init__(self, code, *, held):
            super().__init__(f"code {code}")
            self.code, self.held = code, held

    def make(kind):
        return [
            KeyError("k"),
            ValueError("x" * 50_000),
            Odd(7, held=None),
            Odd(7, held=threading.Lock()),
            FileNotFoundError(2, "not there", "a.txt"),
            UnicodeDecodeError("ascii", b"\xff", 0, 1, "too high"),
            ExceptionGroup("both", [KeyError(1), Odd(7, held=None)]),
            SystemExit(3),
            asyncio.CancelledError(),
        ][kind]

    def explode(kind):
        raise make(kind) from ZeroDivisionError("the cause")

    program, after = cluster.compile(graph_of(explode)), cluster.compile(graph_of(id))
    for kind in range(9):
        expected = make(kind)
        with pytest.raises(type(expected), match="task explode") as caught:
            after(after.submit(program.submit(kind)))
        assert str(caught.value) == str(expected)
        assert getattr(caught.value, "code", None) == getattr(expected, "code", None)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
        assert traceback.extract_tb(caught.tb)[-1].name == "explode"
    assert not logged()


def test_an_error_of_a_class_that_only_the_workers_have_keeps_its_text(cluster):
    def explode(x):
        module = sys.modules["only_there"] = types.ModuleType("only_there")
        module.Unknown = type("Unknown", (Exception,), {"__module__": "only_there"})
        raise module.Unknown("its text")

    with pytest.raises(ab.Error, match=r"(?s)Unknown: its text.*task explode"):
        cluster.compile(graph_of(explode))(0)


def test_an_output_that_cannot_travel_fails_only_its_own_run(cluster):
    program = cluster.compile(graph_of(lambda x: x or threading.Lock()))
    bad, good = program.submit(0), program.submit(1)
    with pytest.raises(TypeError, match=r"(?s)lock.*outputs"):
        bad.result(PATIENCE)
    assert good.result(PATIENCE) == 1


def test_cancelling_stops_the_run_and_fails_its_followers(cluster, door):
    held, after = cluster.compile(graph_of(door.pass_through)), cluster.compile(graph_of(id))
    first = last = held.submit(0)
    for _ in range(30):
        last = after.submit(last)
    door.wait_for(1)
    assert first.cancel()
    assert door.wait_for(2)[1] == "stopped"
    with pytest.raises(ab.FutureCancelled):
        last.result(PATIENCE)
    assert not last.cancelled()


async def test_an_error_that_crosses_a_cancel_is_logged(site, door, logged):
    def roll_back(x):
        raise OSError(door.pass_through(x))

    def has_failed(dask_scheduler):
        return any(task.state == "erred" for task in dask_scheduler.tasks.values())

    async with site.connect(asynchronous=True) as client, ab.Cluster(client) as cluster:
        program = cluster.compile(graph_of(roll_back))
        future = program.submit("unheard")
        await asyncio.to_thread(door.wait_for, 1)
        future.cancel()  # The client's loop is held up, so the worker cannot hear of it yet.
        door.open()
        until(lambda: site.client.run_on_scheduler(has_failed))
        with pytest.raises(OSError, match="heard"):
            await program.run("heard")
        await asyncio.to_thread(until, logged)
    assert [(type(error), str(error)) for error in logged()] == [(OSError, "unheard")]


def test_cancelling_a_follower_leaves_its_input_running(cluster, door):
    first = cluster.compile(graph_of(door.pass_through)).submit(5)
    follower = cluster.compile(graph_of(id)).submit(first)
    door.wait_for(1)
    follower.cancel()
    door.open()
    assert first.result(PATIENCE) == 5


def test_a_failure_passes_down_a_long_chain(cluster):
    program, start = cluster.compile(doubling()), ab.Future()
    last = start
    for _ in range(2000):
        last = program.submit(last)
    start.set_exception(KeyError("at the start"))
    with pytest.raises(KeyError, match="at the start"):
        last.result(PATIENCE)


def test_cancels_at_any_moment_harm_no_other_run(cluster):
    program = cluster.compile(graph_of(lambda x: x))
    futures = [program.submit(n) for n in range(100)]
    for n in range(0, 100, 2):
        assert futures[n].result(PATIENCE) == n
        futures[n + 1].cancel()


# Closing


def held_by(site):
    """The weights, results and engine threads on the workers, and the scheduler's packages."""

    def on_worker(dask_worker):
        # No bytecode runs while the objects are listed, so no other thread does. The list would
        # keep them all alive through the collection that follows an unload.
        everything = itertools.chain.from_iterable(map(gc.get_objects, [None]))
        stamps = sum(kind.__name__ == "Stamped" for kind in list(map(type, everything)))
        threads = sum(t.name.startswith("anabranch-worker") for t in threading.enumerate())
        return stamps + threads + len(dask_worker.data)

    def on_scheduler(dask_scheduler):
        return len(dask_scheduler.plugins["anabranch"]._entries) + len(dask_scheduler.tasks)

    return sum(site.client.run(on_worker).values()) + site.client.run_on_scheduler(on_scheduler)


def test_closing_finishes_the_work_and_frees_the_workers(site, door):
    stamp = Stamped(door)
    with ab.Cluster(site.client) as cluster:
        program = cluster.compile(graph_of(lambda x, _=stamp: x + 1), max_in_flight=1)
        first = program.submit(0)
        second = program.submit(first)
        third = second.then_async(program.submit)
        orphan = program.submit(program.submit(ab.Future()))
        assert held_by(site)
    assert [future.value() for future in (first, second, third)] == [1, 2, 3]
    assert isinstance(orphan.exception(), ab.EngineClosed)
    for call in (lambda: program.submit(0), lambda: cluster.compile(doubling())):
        with pytest.raises(ab.EngineClosed):
            call()
    until(lambda: not held_by(site))
    cluster.close()


def test_an_exception_in_the_block_cancels_the_work(site, door):
    with pytest.raises(KeyError), ab.Cluster(site.client) as cluster:
        future = cluster.compile(graph_of(door.pass_through)).submit(0)
        door.wait_for(1)
        raise KeyError
    assert future.cancelled()
    assert door.wait_for(2)[1] == "stopped"


def test_a_close_cancels_its_runs_before_a_refusal_could_fail_them(site, monkeypatch):
    cluster = ab.Cluster(site.client)
    future = cluster.compile(doubling()).submit(ab.Future())
    seen, refuse = [], cluster._connection.refuse
    monkeypatch.setattr(
        cluster._connection, "refuse", lambda why: seen.append(future.cancelled()) or refuse(why)
    )
    cluster.close(cancel=True)
    assert seen and all(seen)


def test_a_dropped_program_finishes_its_runs_and_is_freed(site, cluster, door):
    stamp = Stamped(door)
    assert cluster.compile(graph_of(lambda x, _=stamp: x + 1)).submit(1).result(PATIENCE) == 2
    until(lambda: not held_by(site))


def test_a_client_that_leaves_fails_its_futures_and_leaves_nothing(site, door):
    with site.connect() as client:
        cluster = ab.Cluster(client)
        program = cluster.compile(graph_of(door.pass_through))
        futures = [program.submit(0), program.submit(ab.Future())]
        door.wait_for(1)
    for future in futures:
        with pytest.raises(ConnectionError, match="closed"):
            future.result(PATIENCE)
    with pytest.raises(ConnectionError):
        program.submit(0)
    cluster.close()
    until(lambda: not held_by(site))
