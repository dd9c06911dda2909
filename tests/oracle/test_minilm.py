"""all-MiniLM-L6-v2 gives PyTorch's answer: under load, without PyTorch, and on simulated GPUs."""

import asyncio
import mmap
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

import anabranch as ab
from anabranch.devices.device import backend_of
from tools.export_models import token_batch

TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def pytorch():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()

    def answer(request):
        with torch.inference_mode():
            outputs = model(**{name: torch.from_numpy(array) for name, array in request.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return answer


@pytest.fixture
def graph(models):
    return ab.load(models / "minilm.pt2")


def assert_close(actual, expected):
    assert list(actual) == list(expected) == ["last_hidden_state", "pooler_output"]
    for name, array in ab.to_host(actual).items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=TOLERANCE, strict=True)


async def test_a_hundred_concurrent_requests_while_the_loop_ticks(engine, graph, pytorch):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 512), (64, 2), *rng.integers(1, [5, 60], (97, 2))]
    requests = [token_batch(rng, batch, length) for batch, length in shapes]
    program = engine.compile(graph)
    tasks = [asyncio.create_task(program.run(**request)) for request in requests]
    progress = set()
    while not all(task.done() for task in tasks):
        progress.add(sum(task.done() for task in tasks))
        await asyncio.sleep(0.001)
    assert len(progress) > 20
    for request, task in zip(requests, tasks, strict=True):
        assert_close(task.result(), pytorch(request))


def test_it_runs_where_pytorch_cannot_be_imported(models):
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import numpy as np, anabranch as ab
saved = np.load("minilm.npz")
with ab.Engine() as engine:
    program = engine.compile(ab.load("minilm.pt2"))
    outputs = program(saved["in_input_ids"], attention_mask=saved["in_attention_mask"])
print(np.abs(outputs["last_hidden_state"] - saved["out_0"]).max())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=models, env=environment)
    assert float(printed) < TOLERANCE


def test_mapped_weights_are_not_copied(engine, models):
    tracemalloc.start()
    graph = ab.load(models / "minilm.pt2", mmap=True)
    engine.compile(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(array.nbytes for array in graph.constants.values()) / 10
    for array in graph.constants.values():
        assert isinstance(backend_of(ab.Device("cpu")).memory_of(array).obj, mmap.mmap)


@pytest.mark.parametrize("split", [False, True])
def test_on_one_simulated_device_and_split_over_two(engine, graph, pytorch, split):
    for node in graph.nodes:
        if split and node.scope.startswith(
            ("encoder.layer.3", "encoder.layer.4", "encoder.layer.5")
        ):
            node.device = ab.Device("sim:1")
    program = engine.compile(graph, device="sim:0")
    assert len(program.compiled.streams) == 1 + split
    requests = [token_batch(np.random.default_rng(n), 1 + n % 3, 5 + n) for n in range(6)]
    with ab.testing.hold("sim:0"), ab.testing.hold("sim:1"):
        futures = [program.submit(**request) for request in requests]
        # All their kernels are queued, though each run stays pending for its index checks.
        queued = [future.for_device_run() for future in futures]
        assert len(list(ab.as_completed(queued, 60))) == len(futures)
    for request, future in zip(requests, futures, strict=True):
        assert_close(future.result(), pytorch(request))


def test_wrong_inputs_are_named(engine, graph):
    program, ids = engine.compile(graph), np.ones((1, 4), np.int64)
    too_long = np.ones((1, 513), np.int64)
    with pytest.raises(
        ab.InputError, match=r"'input_ids': axis 1 is 513, but expected from 1 to 512"
    ):
        program(too_long, attention_mask=too_long)
    with pytest.raises(ab.InputError, match=r"'attention_mask': axis 1 is 3, but expected 4"):
        program(ids, attention_mask=ids[:, :3])
    with pytest.raises(IndexError, match=r"embeddings\.word_embeddings"):
        program(-ids, attention_mask=ids)
