"""Four more models beside PyTorch, at the shapes that they were exported with."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers.modeling_outputs  # noqa: F401 - PyTorch cannot load the archives without it.

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_speedup, warm_up

MODELS = Path(os.environ["ANABRANCH_MODELS"])


def compare(engine, name, calls, at_least, **flags):
    with np.load(MODELS / f"{name}.npz") as saved:
        arrays = {key[3:]: saved[key] for key in saved if key.startswith("in_")}
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    peer = partial(torch.export.load(MODELS / f"{name}.pt2").module(), **tensors, **flags)
    graph = ab.load(MODELS / f"{name}.pt2")
    ours = [partial(engine.compile(graph, jit=jit), **arrays) for jit in (False, True)]
    warm_up(*ours)
    expected = peer()[0].numpy()
    for call in ours:
        answer = next(iter(call().values()))
        assert np.abs(answer - expected).max() <= 1e-3 * np.abs(expected).max()
    plain, jit, in_torch = alternate(
        *ours, peer, rounds=11, calls=calls, before=let_threads_go_idle
    )
    report_speedup(f"{name}, NumPy only, beside PyTorch", plain, in_torch, 0)
    report_speedup(f"{name}, jit, beside PyTorch", jit, in_torch, at_least)


if __name__ == "__main__":
    with ab.Engine() as engine, torch.inference_mode():
        compare(engine, "vit", 1, 1.2)
        compare(engine, "whisper", 1, 1.2)
        compare(engine, "distilgpt2", 5, 1.2, use_cache=False)
        compare(engine, "resnet50", 3, 1)
