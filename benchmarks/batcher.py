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


def concurrent_requests():
    rng = np.random.default_rng(1)
    requests = [token_batch(rng, 1, LENGTH) for _ in range(REQUESTS)]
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
        batcher = ab.Batcher(engine.compile(ab.load(ARCHIVE)), max_size=32, max_delay=0.005)
        ours, peer = (lambda h=h: loop.run(all_at_once(h)) for h in (batched, threaded))
        assert np.abs(np.stack(ours()) - np.stack(peer())).max() < 2e-4
        times = alternate(ours, peer, before=let_threads_go_idle)
    work = f"{REQUESTS} concurrent 1x{LENGTH} MiniLM requests, beside PyTorch"
    report_speedup(work, *times, 3)


if __name__ == "__main__":
    concurrent_requests()
