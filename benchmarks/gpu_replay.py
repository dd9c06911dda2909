"""Replay as CUDA graphs, beside eager CuPy and eager PyTorch. Each call waits for the GPU."""

import os
from functools import partial
from pathlib import Path

import cupy
import numpy as np

import anabranch as ab
from benchmarks.gpu import on_one_stream
from benchmarks.harness import IS_TINY, alternate, duration, report_speedup, sized
from tools.export_models import token_batch

DEVICE = "cuda:0"
WARM_UP = sized(40, 4)  # Calls in which a program finds what it can capture, and records it.


def compare(work, engine, graph, inputs, peer, is_right, at_least, calls):
    plain, replayed = (
        partial(engine.compile(graph, device=DEVICE, capture=capture), **inputs)
        for capture in (False, True)
    )
    for _ in range(WARM_UP):
        assert is_right(plain())
        assert is_right(replayed())
    ours, without, theirs = alternate(replayed, plain, peer, rounds=21, calls=calls)
    report_speedup(work, ours, theirs, at_least)
    print(f"    without capture: {duration(without)}", flush=True)


def branchy(x):
    """200 kernels: eight branches of 24, and eight that sum them."""
    total = x
    for branch in range(8):
        y = x
        for _ in range(4):
            y = np.sin(np.tanh(y * (0.5 + branch / 8) + 0.25))
            y = y - y.max(axis=1, keepdims=True)
        total = total + y
    return total


def small_kernels(engine):
    x = ab.to_device(np.random.default_rng(0).random(sized((32, 128), (4, 8)), np.float32), DEVICE)
    graph, eager = ab.trace(branchy, x), on_one_stream(branchy, x)
    is_right = partial(cupy.allclose, eager(), atol=1e-4)
    work = f"a branchy graph of {len(graph.nodes)} small kernels, beside eager CuPy"
    compare(work, engine, graph, {"x": x}, eager, is_right, 3, calls=20)


def minilm(engine):
    archive = Path(os.environ.get("ANABRANCH_MODELS", "")) / "minilm.pt2"
    if not archive.is_file():
        print("MiniLM skipped: no minilm.pt2 in $ANABRANCH_MODELS (see tools/export_models.py)")
        return
    try:
        import torch
        from transformers import BertConfig, BertModel
    except ImportError as error:
        print(f"MiniLM skipped: it needs PyTorch and transformers ({error})")
        return
    peers_device = DEVICE if torch.cuda.is_available() else "cpu"
    if peers_device == "cpu" and not IS_TINY:
        print("MiniLM skipped: this PyTorch cannot use the GPU")
        return
    # The model's own Python, with the archive's weights, so that nothing is downloaded.
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = BertModel(BertConfig(num_attention_heads=12, **sizes))
    model.load_state_dict(torch.export.load(archive).state_dict)
    model, graph = model.eval().to(peers_device), ab.load(archive)

    @torch.inference_mode()
    def eager(tensors):
        result = model(**tensors).last_hidden_state
        torch.get_device_module(peers_device).synchronize()
        return result

    def is_close(expected, result):
        return np.abs(ab.to_host(result["last_hidden_state"]) - expected).max() < 2e-4

    for batch, length in sized([(1, 16), (32, 128)], [(1, 4)]):
        arrays = token_batch(np.random.default_rng(1), batch, length)
        tensors = {name: torch.from_numpy(array).to(peers_device) for name, array in arrays.items()}
        peer = partial(eager, tensors)
        is_right = partial(is_close, peer().cpu().numpy())
        work = f"MiniLM at {batch}x{length}, float32, beside eager PyTorch"
        compare(work, engine, graph, ab.to_device(arrays, DEVICE), peer, is_right, 1, calls=10)


if __name__ == "__main__":
    with ab.Engine(threads=2) as engine:
        small_kernels(engine)
        minilm(engine)
