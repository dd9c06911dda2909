"""all-MiniLM-L6-v2 beside PyTorch and ONNX Runtime: a call, a first answer, and peak memory."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers.modeling_outputs  # noqa: F401 - PyTorch cannot load the archive without it.
from huggingface_hub import hf_hub_download

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_cost, report_speedup, warm_up
from tools.export_models import token_batch

ARCHIVE = Path(os.environ["ANABRANCH_MODELS"]) / "minilm.pt2"

# Each answers so many times for a batch of some shape, and prints its peak resident memory.
OURS = """
import sys, numpy as np, anabranch as ab
batch, length, calls = map(int, sys.argv[2:])
ids = np.arange(1000, 1000 + batch * length).reshape(batch, length)
with ab.Engine() as engine:
    program = engine.compile(ab.load(sys.argv[1]))
    for _ in range(calls):
        program(input_ids=ids, attention_mask=np.ones_like(ids))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
TORCH = """
import os, sys, torch, transformers.modeling_outputs
batch, length, calls = map(int, sys.argv[2:])
ids = torch.arange(1000, 1000 + batch * length).reshape(batch, length)
with torch.inference_mode():
    module = torch.export.load(sys.argv[1]).module()
    for _ in range(calls):
        module(input_ids=ids, attention_mask=torch.ones_like(ids))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
os._exit(0)  # Its slow exit is no part of the time to an answer.
"""


def per_call():
    module, graph = torch.export.load(ARCHIVE).module(), ab.load(ARCHIVE)
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    with ab.Engine() as engine, torch.inference_mode():
        programs = engine.compile(graph, jit=False), engine.compile(graph)
        for batch, length, calls in [(1, 16, 30), (1, 128, 10), (8, 128, 2), (32, 128, 1)]:
            arrays = token_batch(np.random.default_rng(1), batch, length)
            ours = [partial(program, **arrays) for program in programs]
            peer = partial(module, **{name: torch.from_numpy(a) for name, a in arrays.items()})
            types = {"token_type_ids": np.zeros_like(arrays["input_ids"])}
            onnx = partial(session.run, None, arrays | types)
            warm_up(*ours)
            for answer in (*(call()["last_hidden_state"] for call in ours), onnx()[0]):
                assert np.abs(answer - peer().last_hidden_state.numpy()).max() < 2e-4
            plain, jit, in_torch, in_onnx = alternate(
                *ours, peer, onnx, rounds=11, calls=calls, before=let_threads_go_idle
            )
            work = f"MiniLM at {batch}x{length}"
            report_speedup(f"{work}, NumPy only, beside PyTorch", plain, in_torch, 1.4)
            report_speedup(f"{work}, jit, beside PyTorch", jit, in_torch, 1.7)
            report_speedup(f"{work}, jit, beside ONNX Runtime", jit, in_onnx, 0.95 * (batch > 1))


def mixed_lengths():
    """Real texts differ in length, so nothing that was planned for one shape serves the next."""
    rng = np.random.default_rng(1)
    texts = [token_batch(rng, 1, int(length)) for length in rng.permutation(range(8, 129))]
    tensors = [{name: torch.from_numpy(a) for name, a in text.items()} for text in texts]
    module, graph = torch.export.load(ARCHIVE).module(), ab.load(ARCHIVE)

    def answer_all(model, inputs):
        return [model(**each)["last_hidden_state"] for each in inputs]

    with ab.Engine() as engine, torch.inference_mode():
        ours = [partial(answer_all, engine.compile(graph, jit=jit), texts) for jit in (False, True)]
        peer = partial(answer_all, module, tensors)
        warm_up(*ours)
        for call in ours:
            for answer, expected in zip(call(), peer(), strict=True):
                assert np.abs(answer - expected.numpy()).max() < 2e-4
        *times, in_torch = alternate(*ours, peer, rounds=5, before=let_threads_go_idle)
        for name, seconds in zip(("NumPy only", "jit"), times, strict=True):
            report_speedup(f"MiniLM at 1x8 to 1x128, {name}, beside PyTorch", seconds, in_torch, 0)


def in_a_process(script, *sizes):
    command = [sys.executable, "-c", script, ARCHIVE, *map(str, sizes)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def first_answer():
    rivals = (partial(in_a_process, script, 1, 16, 1) for script in (OURS, TORCH))
    times = alternate(*rivals, rounds=3)
    report_speedup("process start to a first MiniLM answer, beside PyTorch", *times, 8)


def peak_memory():
    peaks = [in_a_process(script, 32, 128, 6) for script in (OURS, TORCH)]
    work = "peak memory of a process at 32x128, beside PyTorch"
    report_cost(work, *peaks, 1, unit=lambda kilobytes: f"{kilobytes >> 10} MiB")


if __name__ == "__main__":
    per_call()
    mixed_lengths()
    first_answer()
    peak_memory()
