"""Transfers and pipelines between two GPUs, and between a GPU and the simulator."""

import numpy as np
import pytest

import anabranch as ab
from tests.gpu.processes import ROOT, run_script
from tests.rigs import TIMEOUT, queued
from tests.stress.harness import until

X = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::-1, ::2],
    "empty": lambda x: x[:0],
    "one number": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_copy_follows_the_sources_writer_and_precedes_its_next_one(rig, view):
    writer, reader = ab.Stream(rig.device), ab.Stream(rig.other)
    with writer:
        x = ab.to_device(X, rig.device)
        rig.lag()
        x += 1
        with reader:
            rig.lag()
            moved = ab.to_device(view(x), rig.other)
        x += 1
    with reader:
        assert moved.device.id == rig.other.index
        np.testing.assert_array_equal(ab.to_host(moved), view(X + 1), strict=True)


def test_a_run_crosses_both_ways_with_no_wait_on_the_host(rig, engine):
    def there_and_back(x):
        with ab.on_device(rig.device):
            y = x + 1
        with ab.on_device(rig.other):
            z = y.T * 2
        with ab.on_device(rig.device):
            return z.T + y

    program = engine.compile(ab.trace(there_and_back, X))
    program(X)
    with rig.stall():
        runs = [program.submit(X + step) for step in range(8)]
        queued(*runs)
    for step, run in enumerate(runs):
        np.testing.assert_array_equal(ab.to_host(run.result(TIMEOUT)), (X + step + 1) * 3)


def test_a_pipeline_keeps_its_items_whole_and_in_order(rig, engine):
    def slowly(x):
        rig.spin(0.002)
        return x + 1

    stages = [
        ab.task(slowly, rig.device),
        ab.task(lambda x: x.T * 2, rig.other),
        ab.task(slowly, rig.other),
        ab.task(lambda x: x.T, rig.device),
        ab.task(lambda x: x, "cpu"),
    ]
    items = [X + step for step in range(32)]
    results = list(ab.Pipeline(engine, stages).map(items))
    np.testing.assert_array_equal(results, (np.array(items) + 1) * 2 + 1)


def test_a_split_model_gives_the_whole_ones_answer(rig, engine):
    model = ab.load(ROOT / "examples/data/digits.pt2")
    stages = [*ab.split(model, [rig.device, rig.other]), ab.task(lambda x: x, "cpu")]
    example = model.inputs[0].type.example
    items = list(np.random.default_rng(0).random((6, *example.shape), np.float32))
    for item, result in zip(items, ab.Pipeline(engine, stages).map(items), strict=True):
        np.testing.assert_allclose(result, ab.interpret(model, item), atol=1e-4)


WITHOUT_PEERS = """
import numpy as np, anabranch as ab
with ab.Engine() as engine:
    x = engine.submit(ab.task(lambda x: x.T, "cuda:0"), np.arange(6.0).reshape(2, 3))
    y = engine.submit(ab.task(lambda x: x * 2, "cuda:1"), x)
    print(*ab.to_host(y.result()).ravel().astype(int))
"""


def test_gpus_need_not_reach_each_others_memory():
    pytest.importorskip("cuda_standin")
    printed = run_script(WITHOUT_PEERS, CUDA_STANDIN_PEER_ACCESS="0")
    assert printed == ["0", "6", "2", "8", "4", "10"]


def test_a_write_on_the_simulator_is_ordered_after_a_transfer_from_it_to_a_gpu(rig, engine):
    cuda_standin = pytest.importorskip("cuda_standin")

    def afterwards():
        """This holds a worker, so that another makes the transfer and this one the write."""
        until(lambda: cuda_standin.launch_count() > launched)
        return np.ones(2)

    graph = ab.Graph()
    with graph.on_device("sim:1"):
        a = graph.call(np.copy, graph.input("x"))
    with graph.on_device(rig.device):
        b = graph.call(np.sin, a)
    with graph.on_device("cpu"):
        c = graph.call(ab.task(afterwards))
    with graph.on_device("sim:1"):
        graph.call(np.add, a, c, out=a)
    graph.output(a, b)
    program = engine.compile(graph)
    for _ in range(20):
        launched = cuda_standin.launch_count()
        assert ab.to_host(program(np.ones(2))[0]).tolist() == [2, 2]
