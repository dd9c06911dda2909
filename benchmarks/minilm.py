"""all-MiniLM-L6-v2 beside PyTorch: the time per call, and from process start to a first answer."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers.modeling_outputs  # noqa: F401 - PyTorch cannot load the archive without it.

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_speedup
from tools.export_models import token_batch

ARCHIVE = Path(os.environ["ANABRANCH_MODELS"]) / "minilm.pt2"

FIRST_ANSWER_OURS = """
import sys, numpy as np, anabranch as ab
ids = np.arange(1000, 1016)[None]
with ab.Engine() as engine:
    engine.compile(ab.load(sys.argv[1]))(input_ids=ids, attention_mask=np.ones_like(ids))
"""
FIRST_ANSWER_TORCH = """
import os, sys, torch, transformers.modeling_outputs
ids = torch.arange(1000, 1016)[None]
with torch.inference_mode():
    torch.export.load(sys.argv[1]).module()(input_ids=ids, attention_mask=torch.ones_like(ids))
os._exit(0)  # Its slow exit is no part of the time to an answer.
"""


def per_call():
    module = torch.export.load(ARCHIVE).module()
    with ab.Engine() as engine, torch.inference_mode():
        program = engine.compile(ab.load(ARCHIVE))
        for batch, length, calls in [(1, 16, 30), (8, 128, 2)]:
            arrays = token_batch(np.random.default_rng(1), batch, length)
            ours = partial(program, **arrays)
            peer = partial(module, **{name: torch.from_numpy(a) for name, a in arrays.items()})
            difference = ours()["last_hidden_state"] - peer().last_hidden_state.numpy()
            assert np.abs(difference).max() < 2e-4
            times = alternate(ours, peer, rounds=21, calls=calls, before=let_threads_go_idle)
            report_speedup(f"MiniLM at {batch}x{length}, beside PyTorch", *times, 1)


def first_answer():
    def process(script):
        return partial(subprocess.run, [sys.executable, "-c", script, ARCHIVE], check=True)

    times = alternate(process(FIRST_ANSWER_OURS), process(FIRST_ANSWER_TORCH), rounds=3)
    report_speedup("process start to a first MiniLM answer, beside PyTorch", *times, 6)


if __name__ == "__main__":
    per_call()
    first_answer()
