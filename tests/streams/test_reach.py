"""What code can read is found and held, and nothing else ties it to a device."""

import asyncio
import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.testing import hold, inject_fault
from tests.rigs import TIMEOUT, queued, until_quiet

X = np.ones(2)
WEIGHTS = None


def on(device):
    return ab.to_device(X, device)


def values(array):
    return ab.to_host(array).tolist()


@contextlib.contextmanager
def timed():
    yield


def plain(x):
    return x + WEIGHTS


@timed()
def decorated(x):
    return x + WEIGHTS


class Layer:
    def __call__(self, x):
        return x + WEIGHTS


@pytest.mark.parametrize("fn", [plain, decorated, Layer()], ids=["plain", "decorated", "object"])
def test_a_global_is_held_under_its_readers_kernel(engine, fn):
    globals()["WEIGHTS"] = on("sim:0")
    alive = weakref.ref(WEIGHTS)
    with hold("sim:0"):
        queued(future := engine.submit(ab.task(fn, device="sim:0"), X))
        globals()["WEIGHTS"] = None
        assert alive() is not None
    assert values(future.result(TIMEOUT)) == [2, 2]


@pytest.mark.parametrize("is_refilled", [True, False])
def test_a_large_list_counts_for_the_device_that_its_arrays_are_on_now(engine, is_refilled):
    devices, seen, batch = ["sim:0", "sim:1"] * 3, [], []
    with hold("sim:0"), hold("sim:1"):
        for device in devices:
            batch = batch if is_refilled else []
            batch[:] = [on(device) for _ in range(40)]
            seen.append(engine.submit(lambda _: str(ab.current_device()), batch).wait(TIMEOUT))
    assert seen == devices


def test_a_large_list_that_was_read_is_not_kept(engine):
    shards = [on("sim:0") for _ in range(40)]
    alive = weakref.ref(shards[0])
    for i in range(3):
        assert values(engine.submit(lambda i: shards[i] * 2, i).result(TIMEOUT)) == [2, 2]
    shards.clear()
    until_quiet(engine)
    gc.collect()
    assert alive() is None


def test_a_method_that_names_no_array_is_not_tied_to_the_device_of_its_object(engine):
    class Server:
        def health(self):
            return "ok"

    server = Server()
    server.weights = on("sim:0")
    with hold("sim:0"):
        ab.Device("sim:0").xp.ones(2)
        future = engine.submit(server.health)
        assert future.result(TIMEOUT) == "ok"
        with inject_fault("sim:0", ab.DeviceError("fault")):
            assert future.result(TIMEOUT) == "ok"


def test_an_upload_into_an_empty_object_is_covered(engine):
    class Model:
        def load(self):
            self.weights = on("sim:0") * 2

    model = Model()
    on("sim:0")
    engine.submit(model.load).result(TIMEOUT)
    with ab.Stream("sim:0"):
        assert values(model.weights) == [2, 2]


def test_a_write_to_an_awaited_array_is_covered(engine):
    made = engine.submit(ab.task(lambda x: x * 2, device="sim:0"), X)

    async def bump():
        x = await made
        x += 1

    engine.submit(bump).result(TIMEOUT)
    with ab.Stream("sim:0"):
        assert values(made.result()) == [3, 3]


def test_a_batchers_task_follows_the_submitters_stream(engine):
    state, graph = {}, ab.Graph()
    graph.output(graph.call(ab.task(lambda x: x + state["bias"]), graph.input("x")))
    batcher = ab.Batcher(engine.compile(graph, device="sim:0"), 4, 0.001)
    with ab.Stream("sim:0"):
        state["bias"] = on("sim:0")
        assert values(batcher.submit(X[None]).result(TIMEOUT)) == [[2, 2]]


def test_a_lazy_follows_what_its_reader_queued():
    x = on("sim:0")
    lazy = ab.Lazy(lambda x: x * 2, x)
    x += 1
    assert values(lazy.result(TIMEOUT)) == [4, 4]


def test_a_fault_reaches_a_coroutine_through_its_closure(engine):
    started, weights = threading.Event(), on("sim:0")

    async def serve():
        weights * 2
        await asyncio.sleep(0)
        started.set()
        await ab.Future()

    with hold("sim:0"):
        future = engine.submit(serve)
        assert started.wait(TIMEOUT)
        with inject_fault("sim:0", ab.DeviceError("fault")), pytest.raises(ab.DeviceError):
            future.wait(TIMEOUT)


def test_a_fault_of_the_submitters_device_spares_a_task_that_runs_on_another(engine):
    x, y = ab.Future(), on("sim:1")
    with ab.Stream("sim:0"):
        future = engine.submit(lambda x: x + 1, x)
    with inject_fault("sim:0", ab.DeviceError("fault")):
        x.set_result(y)
        assert values(future.result(TIMEOUT)) == [2, 2]


def test_a_task_whose_input_failed_lets_go_of_its_other_arguments(engine):
    x, bad = on("sim:0"), ab.Future()
    alive = weakref.ref(x)
    future = engine.submit(lambda a, b: a, x, bad)
    del x
    bad.set_exception(ValueError("input"))
    with pytest.raises(ValueError, match="input"):
        future.result(TIMEOUT)
    until_quiet(engine)
    gc.collect()
    assert alive() is None
