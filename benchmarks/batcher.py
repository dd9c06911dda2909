"""Concurrent MiniLM requests through a Batcher, beside PyTorch behind asyncio.to_thread."""

import asyncio
import os
from pathlib import Path

import numpy as np
import torch
import transformers.modeling_outputs  # noqa: F401 - PyTorch cannot load the archive without it.

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_speedup
from tools.export_models import token_batch

ARCHIVE = Path(os.environ["ANABRANCH_MODELS"]) / "minilm.pt2"
REQUESTS, LENGTH = 64, 16


def concurrent_requests(lengths, described, at_least):
    rng = np.random.default_rng(1)
    requests = [token_batch(rng, 1, length) for length in lengths]
    module = torch.export.load(ARCHIVE).module()

    def pytorch(request):
        with torch.inference_mode():
            tensors = {name: torch.from_numpy(array) for name, array in request.items()}
            return module(**tensors).last_hidden_state.numpy()

    async def batched(request):
        return (await batcher.run(**request))["last_hidden_state"]

    async def threaded(request):
        return await asyncio.to_thread(pytorch, request)

    async def all_at_once(handle):
        return await asyncio.gather(*map(handle, requests))

    with ab.Engine() as engine, asyncio.Runner() as loop:
        program, pad = engine.compile(ab.load(ARCHIVE)), dict.fromkeys(requests[0], 0)
        batcher = ab.Batcher(program, max_size=32, max_delay=0.005, pad=pad)
        ours, peer = (lambda h=h: loop.run(all_at_once(h)) for h in (batched, threaded))
        assert max(np.abs(a - b).max() for a, b in zip(ours(), peer(), strict=True)) < 2e-4
        times = alternate(ours, peer, before=let_threads_go_idle)
    report_speedup(
        f"{REQUESTS} concurrent {described} MiniLM requests, beside PyTorch", *times, at_least
    )


if __name__ == "__main__":
    concurrent_requests([LENGTH] * REQUESTS, f"1x{LENGTH}", 3)
    # As texts are: most are short, and a few are many times as long.
    mixed = np.random.default_rng(0).lognormal(np.log(LENGTH), 1, REQUESTS).clip(2, 256)
    concurrent_requests(mixed.astype(int).tolist(), "mixed-length", 1)
