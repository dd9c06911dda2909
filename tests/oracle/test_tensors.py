"""PyTorch's tensors and modes at the boundary."""

import asyncio
import contextlib
import subprocess
import sys

import anyio
import ml_dtypes
import numpy as np
import pytest
import torch

import anabranch as ab
from tests.engine.runtime.kinds import on_every_loop
from tests.rigs import TIMEOUT
from tests.stress.harness import single

COMPLEX = torch.tensor([1 + 2j, 3 - 4j])
VIEWS = {
    "negated": (COMPLEX.conj().imag, np.array([-2, 4], "f4")),
    "conjugated": (COMPLEX.conj(), np.array([1 - 2j, 3 + 4j], "c8")),
    "no memory": (torch._efficientzerotensor(2), np.zeros(2, "f4")),
    "bfloat16": (torch.arange(4.0).bfloat16()[::2], np.array([0, 2], ml_dtypes.bfloat16)),
}


@pytest.mark.parametrize(("tensor", "expected"), VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("way", ["input", "future", "example", "transfer", "in a dict", "constant"])
def test_a_tensor_keeps_its_meaning(engine, way, tensor, expected):
    program = engine.compile(ab.trace(np.copy, tensor if way == "example" else expected))
    if way == "transfer":
        found = ab.to_host(ab.to_device(tensor, "sim:0"))
    elif way == "in a dict":
        found = ab.to_host(ab.to_device({"x": [tensor]}, "sim:0"))["x"][0]
    elif way == "constant":
        graph = ab.Graph()
        graph.output(graph.constant(tensor))
        found = engine.compile(graph)()
    else:
        found = program(engine.submit(lambda: tensor) if way == "future" else tensor)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_negated_view_cannot_be_written_in_place(engine):
    program = engine.compile(ab.trace(lambda x: np.add(x, 1, out=x), np.ones(2, "f4")))
    with pytest.raises(ab.InputError):
        program(COMPLEX.conj().imag)


def test_an_empty_tensor_may_be_written(engine):
    graph = ab.trace(lambda x: np.add(x, 1, out=x), np.ones(2, "f4"), dynamic={"x": [0]})
    assert engine.compile(graph)(torch.ones(3)[:0]).shape == (0,)


def test_a_parameter_is_taken_only_where_no_gradient_is_lost(engine):
    program = engine.compile(ab.trace(np.negative, np.ones(2, "f4")))
    parameter = torch.ones(2, requires_grad=True)
    with pytest.raises(ab.InputError, match="no_grad"):
        program(parameter)
    with torch.no_grad():
        assert program(engine.submit(lambda: parameter)).tolist() == [-1, -1]


def modes(_=None):
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), str(product.dtype)


async def modes_after_an_await():
    await asyncio.sleep(0)
    return modes()


async def modes_of_a_child():
    return await asyncio.create_task(modes_after_an_await())


WAYS = {
    "task": lambda engine: engine.submit(modes),
    "blocking task": lambda engine: engine.submit(ab.task(modes, blocking=True)),
    "task with an input": lambda engine: engine.submit(modes, engine.submit(int)),
    "nested task": lambda engine: engine.submit(lambda: engine.submit(modes)),
    "coroutine": lambda engine: engine.submit(modes_after_an_await),
    "coroutine's child": lambda engine: engine.submit(modes_of_a_child),
    "run": lambda engine: engine.compile(single(ab.task(modes))).submit(0),
    "stage": lambda engine: ab.Lazy.ready(list(ab.Pipeline(engine, [modes]).map([0])).pop()),
}
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]


@pytest.mark.parametrize("start", WAYS.values(), ids=WAYS)
def test_work_has_its_submitters_modes_and_leaves_none_behind(start):
    with ab.Engine(1) as engine:
        for mode in (*MODES, contextlib.nullcontext):
            with mode():
                expected, future = modes(), start(engine)
            assert future.result(TIMEOUT) == expected


@on_every_loop
def test_a_coroutine_and_its_children_keep_the_modes_that_they_set(engine, run):
    found = []

    async def child():
        with torch.autocast("cpu", torch.float16):
            await anyio.lowlevel.checkpoint()
            found.append(modes())
        await anyio.lowlevel.checkpoint()
        found.append(modes())

    async def parent():
        async with anyio.create_task_group() as group:
            group.start_soon(child)
        with torch.enable_grad():
            await anyio.lowlevel.checkpoint()
            found.append(modes())
        await anyio.lowlevel.checkpoint()
        found.append(modes())

    async def main():
        with torch.no_grad():
            future = engine.submit(parent)
        await future
        found.append(modes())

    run(main)
    assert [has_grad for has_grad, _, _ in found] == [False, False, True, False, True]
    assert [dtype for _, _, dtype in found] == ["torch.float16", *["torch.float32"] * 4]
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_requests_in_different_modes_share_no_batch(engine):
    task = ab.task(lambda x: x + torch.is_grad_enabled())
    graph = ab.trace(lambda x: task(x), np.zeros(2), dynamic={"x": [0]})
    batcher, futures = ab.Batcher(engine.compile(graph), 2, TIMEOUT), []
    for has_grad in (True, False, True, False):
        with torch.set_grad_enabled(has_grad):
            futures.append(batcher.submit(np.zeros(1)))
    assert np.concatenate(ab.wait_all(futures, TIMEOUT)).tolist() == [1, 0, 1, 0]


def test_each_request_of_a_batch_gets_its_own_tensor(engine):
    linear = torch.nn.Linear(4, 2)
    task = ab.task(lambda x: linear(torch.from_numpy(x)).detach())
    graph = ab.trace(lambda x: task(x), np.ones((2, 4), "f4"), dynamic={"x": [0]})
    batcher = ab.Batcher(engine.compile(graph), 4, TIMEOUT)
    for _ in range(4):
        rows = np.random.default_rng(0).random((4, 1, 4), "f4")
        for row, answer in zip(rows, ab.wait_all(map(batcher.submit, rows), TIMEOUT), strict=True):
            torch.testing.assert_close(answer, task.fn(row))
            assert answer.untyped_storage().nbytes() == 8


def test_without_cupy_a_future_waits_for_pytorchs_stream():
    script = """
import sys, types
sys.modules["cupy"] = None
import anabranch as ab, torch
del sys.modules["cupy"]
ab.Future().set_result(0)
sys.modules["cupy"] = None

class OnGpu(torch.Tensor):
    is_cuda = True

waits = []
torch.cuda.current_stream = lambda _: types.SimpleNamespace(synchronize=lambda: waits.append(1))
for call, _ in torch.cuda._queued_calls:  # As PyTorch does when it first uses a GPU.
    if call.__module__.startswith("anabranch"):
        call()
ab.Future().set_result({"x": torch.ones(1).as_subclass(OnGpu)})
assert waits == [1]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIMEOUT * 4)
