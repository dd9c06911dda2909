"""Programs and tasks on accelerators."""

import asyncio
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.device import backend_of
from tests.rigs import SIZE, TIMEOUT, queued

ONES = np.ones(SIZE, np.float32)


def task(fn, **options):
    return ab.task(fn, returns=ONES, **options)


@pytest.fixture
def calls(monkeypatch, rig):
    """The names of the transfers that the rig's back end is asked for, in order."""
    backend, seen = backend_of(rig.device), []
    for name in ("upload", "download", "copy_across"):
        method = getattr(backend, name)
        monkeypatch.setattr(
            backend, name, lambda *a, _n=name, _m=method, **k: seen.append(_n) or _m(*a, **k)
        )
    return seen


def test_branches_get_streams_of_their_own_and_a_chain_keeps_one(rig, engine):
    streams = {}

    def step(branch, x):
        streams.setdefault(branch, set()).add(ab.current_stream())
        return x + 1

    def branches(x):
        return sum(task(step)(branch, task(step)(branch, x)) for branch in range(8))

    program = engine.compile(ab.trace(branches, ONES), device=rig.device)
    assert rig.read(program(ONES)) == 24
    assert [len(used) for used in streams.values()] == [1] * 8
    assert len(set.union(*streams.values()) - {ab.current_stream(rig.device)}) == 8


def test_costly_traced_branches_get_streams_of_their_own(rig, engine):
    graph = ab.trace(lambda x: [np.sin(x + n) for n in range(4)], np.ones(1 << 18, np.float32))
    assert engine.compile(graph, device=rig.device).compiled.streams == {rig.device: 4}


def test_the_host_runs_ahead_of_a_stalled_device(rig, engine):
    def diamond(x):
        return task(lambda y: y * 2)(x) + task(lambda y: y + 1)(x)

    program = engine.compile(ab.trace(diamond, ONES), device=rig.device)
    with rig.stall():
        future = ONES
        for _ in range(5):
            future = program.submit(future)
        queued(future)
        with pytest.raises(TimeoutError):
            future.result(timeout=0)
    assert rig.read(future.result()) == 364


def test_each_value_and_weight_is_transferred_once(rig, engine, calls):
    weight = np.full(SIZE, 2, np.float32)

    def model(x):
        with ab.on_device(rig.device):
            y = task(lambda pair: pair[0] * pair[1])([x, weight]) + x * weight + weight
        return y + 1, y * 2

    program = engine.compile(ab.trace(model, ONES))
    assert calls == ["upload"]
    for _ in range(2):
        calls.clear()
        plus, times = program(ONES)
        assert (plus[0], times[0]) == (7, 12)
        assert calls == ["upload", "download"]


def test_a_value_is_transferred_again_after_a_write(rig, engine):
    def model(x):
        y = x + 1
        with ab.on_device(rig.device):
            before = y * 2
        y += 1
        with ab.on_device(rig.device):
            return before, y * 2

    assert [rig.read(z) for z in engine.compile(ab.trace(model, ONES))(ONES)] == [4, 6]


def test_a_task_that_writes_away_from_home_is_copied_back(rig, engine):
    def model(x):
        y = x + 1
        view = y[:2]
        y *= 2
        ab.task(lambda z: z.__iadd__(1), device=rig.device, mutates=[0])(y)
        return view + 0

    assert engine.compile(ab.trace(model, ONES))(ONES).tolist() == [5, 5]


def test_a_four_gpu_graph_runs_on_one_device_or_none(rig, engine):
    graph = ab.Graph()
    value = graph.input("x")
    for index in range(3):
        with graph.on_device(index):
            value = graph.call(np.add, value, 1)
    loop = graph.insert("prim.Loop", {"0": 3, "1": True, "2": value})
    body = loop.add_block()
    _, carried = body.add_input(), body.add_input()
    with graph.inserting_before(body), graph.on_device("cuda:3"):
        body.add_output(graph.value_of(True))
        body.add_output(graph.call(np.multiply, carried, 2))
    graph.output(loop.output)

    for target in (rig.device, ab.Device("cpu")):
        result = engine.compile(graph, placement=dict.fromkeys(range(4), target))(ONES)
        assert isinstance(result, target.xp.ndarray)
        assert rig.read(result) == 32
    with pytest.raises(ab.DeviceError, match=r"CuPy|there is no cuda"):
        engine.compile(graph, placement={0: "cuda:99"})


def test_inputs_and_outputs_may_be_anywhere(rig, engine):
    graph = ab.trace(lambda x: {"y": x * 2}, ONES)
    places = [ab.Device("cpu"), rig.device, ab.Device("sim:2")]
    for device in places:
        for output_device in [None, *places]:
            program = engine.compile(graph, device=device, output_device=output_device)
            for source in places:
                y = program(ab.to_device(ONES, source))["y"]
                assert isinstance(y, (output_device or device).xp.ndarray)
                assert rig.read(y) == 2


def test_a_host_output_completes_only_once_it_is_written(rig, engine):
    launched = threading.Event()
    graph = ab.trace(task(lambda x: launched.set() or x * 2), ONES)
    program = engine.compile(graph, device=rig.device, output_device="cpu")
    with rig.stall():
        future = program.submit(ONES)
        assert launched.wait(TIMEOUT)
        # No worker is held meanwhile: all four can meet at a barrier.
        barrier = threading.Barrier(4, timeout=TIMEOUT)
        ab.wait_all([engine.submit(barrier.wait) for _ in range(4)])
        assert not future.done()
    assert future.wait(TIMEOUT)[0] == 2


def test_a_written_input_is_written_in_place_or_refused(rig, engine):
    def increment(x):
        x += 1

    program = engine.compile(ab.trace(increment, ONES), device=rig.device)
    array = rig.full(1)
    with rig.stall():
        future = program.submit(array)
        future.wait(TIMEOUT)
    assert rig.read(array) == 2
    with pytest.raises(ab.InputError, match=f"must be on {rig.device}, but it is on cpu"):
        program(ONES.copy())
    with pytest.raises(ab.InputError, match="would write to a copy"):
        engine.submit(ab.task(increment, device=rig.device, mutates=["x"]), ONES.copy())


def test_device_inputs_are_converted_on_the_right_stream(rig, engine):
    program = engine.compile(ab.trace(lambda ids: ids + 1, np.arange(3)), device=rig.device)
    narrow = ab.task(lambda: rig.lag() or rig.device.xp.arange(3, dtype="int32"), device=rig.device)
    for given in (engine.submit(narrow), engine.submit(narrow).wait()):
        result = ab.to_host(program(given))
        assert (result.dtype, result.tolist()) == (np.int64, [1, 2, 3])


def test_inputs_on_two_devices_are_each_converted_on_their_own(engine):
    program = engine.compile(ab.trace(np.add, np.arange(3), np.arange(3)), device="sim:2")
    ids = np.arange(3, dtype=np.int32)
    futures = [engine.submit(ab.task(np.abs, device=f"sim:{n}"), ids) for n in range(2)]
    assert ab.to_host(program(*futures)).tolist() == [0, 2, 4]


@pytest.mark.parametrize("output_device", [None, "cpu"])
def test_an_index_out_of_range_fails_the_run_and_what_follows_it(rig, engine, output_device):
    graph = ab.Graph()
    graph.output(graph.call("torch.ops.aten.embedding.default", np.eye(3), graph.input("ids")))
    program = engine.compile(graph, device=rig.device, output_device=output_device)
    assert ab.to_host(program(np.array([2]))).tolist() == [[0, 0, 1]]
    for bad in (3, -1):
        future = program.submit(np.array([0, bad]))
        for reader in (future, future.then(lambda parent: parent.value() + 1)):
            with pytest.raises(IndexError, match=r"aten\.embedding"):
                reader.result(TIMEOUT)


def test_a_task_gets_its_arrays_on_its_device_and_runs_on_the_submitters_otherwise(rig, engine):
    def where(*arrays):
        return ab.current_device(), [isinstance(a, rig.device.xp.ndarray) for a in arrays]

    array = rig.full(1)
    assert engine.submit(ab.task(where, device=rig.device), ONES, array).result() == (
        rig.device,
        [True, True],
    )
    assert engine.submit(ab.task(where, device="cpu"), ONES, array).result() == ("cpu", [False] * 2)
    assert engine.submit(where, ONES, array).result() == (rig.device, [False, True])
    with ab.Stream(rig.device):
        assert engine.submit(where).result() == (rig.device, [])
    assert engine.submit(where).result() == ("cpu", [])


def test_an_ordered_task_keeps_state_on_the_device_across_runs(rig, engine):
    state = {"total": rig.full(0)}

    @ab.task(device=rig.device, ordered=True, returns=ONES)
    def accumulate(x):
        state["total"] = state["total"] * 2 + x
        return state["total"]

    program = engine.compile(ab.trace(lambda x: accumulate(x + 1) * 2, ONES), device=rig.device)
    with rig.stall():
        futures = [program.submit(ONES * n) for n in range(10)]
        queued(*futures)
    expected = [2 * (2 ** (n + 2) - n - 3) for n in range(10)]
    assert [rig.read(future.result()) for future in futures] == expected


def test_a_run_is_in_flight_until_its_device_work_ends(rig, engine):
    graph = ab.trace(lambda x: x + 1, ONES)
    program = engine.compile(graph, device=rig.device, max_in_flight=1, max_queued=1)
    with rig.stall():
        first = program.submit(ONES)
        queued(first)
        second, third = program.submit(ONES), program.submit(ONES)
        assert isinstance(third.exception(), ab.Overloaded)
        assert not second.done()
    assert rig.read(second.result(TIMEOUT)) == 2


def test_random_draws_have_generators_of_their_own_and_follow_the_seed(rig, engine):
    graph = ab.Graph()
    draws = [graph.call("torch.ops.aten.rand.default", [100]) for _ in range(4)]
    graph.output(*(graph.call(lambda x: x + 0, draw) for draw in draws))

    def sequence(seed):
        program = engine.compile(graph, device=rig.device, seed=seed)
        return np.array(ab.to_host(ab.gather([program.submit() for _ in range(4)]).result()))

    first = sequence(1)
    assert np.array_equal(first, sequence(1))
    assert not np.array_equal(first, sequence(2))
    assert len({row.tobytes() for row in first.reshape(16, 100)}) == 16


def test_a_failed_run_leaves_the_worker_as_it_was(rig):
    with ab.Engine(threads=1) as engine:
        graph = ab.trace(task(lambda x: 1 / 0), ONES)
        with pytest.raises(ZeroDivisionError, match=f"on {rig.device}"):
            engine.compile(graph, device=rig.device)(ONES)
        state = engine.submit(lambda: (ab.current_device(), ab.current_stream(rig.device)))
        assert state.result() == ("cpu", ab.current_stream(rig.device))


def test_a_function_that_cupy_lacks_is_refused_at_compile(rig, engine):
    with pytest.raises(ab.GraphError, match=r"numpy.spacing.*cannot run on"):
        engine.compile(ab.trace(np.spacing, ONES), device=rig.device)


@pytest.mark.parametrize("through", ["submit", "graph"])
async def test_a_coroutine_task_has_its_stream_current_in_every_step(rig, engine, through):
    seen, array = [], rig.full(1)

    @ab.task(device=rig.device, mutates=[0], returns=ONES)
    async def double_twice(x):
        for _ in range(2):
            seen.append((ab.current_device(), ab.current_stream()))
            rig.lag()
            x *= 2
            await asyncio.sleep(0)

    if through == "submit":
        await engine.submit(double_twice, array)
    else:
        await engine.compile(ab.trace(lambda x: double_twice(x), ONES)).run(array)
    assert (rig.read(array), ab.current_device()) == (4, "cpu")
    assert seen[0] == seen[1] != (rig.device, ab.current_stream(rig.device))
    assert seen[0][0] is rig.device


@pytest.mark.parametrize("through", ["submit", "graph", "then"])
def test_after_a_failure_the_inputs_can_be_changed(rig, engine, through):
    array, ready = rig.full(1), ab.Future()
    ready.set_result(array)

    def write_then_fail(x):
        rig.lag()
        x += 1
        raise KeyError

    failing = task(write_then_fail, device=rig.device, mutates=[0])
    start = {
        "submit": lambda: engine.submit(failing, array),
        "graph": lambda: engine.compile(ab.trace(lambda x: failing(x), ONES)).submit(array),
        "then": lambda: ready.then(lambda parent: write_then_fail(parent.value())),
    }
    with pytest.raises(KeyError):
        start[through]().result(TIMEOUT)
    array *= 2
    assert rig.read(array) == 4
