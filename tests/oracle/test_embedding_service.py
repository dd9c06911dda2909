"""The embedding service, on the real MiniLM, gives PyTorch's sentence embeddings over HTTP."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import anabranch as ab
from examples import embedding_service as service

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.timeout(600)
def test_it_checks_itself_on_minilm():
    printed = subprocess.check_output([sys.executable, service.__file__], text=True)
    assert "model: MiniLM" in printed
    assert "got the serial answers" in printed


async def test_its_embeddings_are_pytorchs(models):
    model = transformers.AutoModel.from_pretrained(REPOSITORY).eval()
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1000, 20000, length).tolist() for length in (1, 40, 7, 7, 19, 3)]
    app = service.make_app(ab.load(models / "minilm.pt2"), "sim:0")
    async with service.served(app) as (_, client):
        posts = [client.post("/embed", json={"input_ids": ids}) for ids in sentences]
        replies = await asyncio.gather(*posts)
    for ids, reply in zip(sentences, replies, strict=True):
        with torch.inference_mode():
            pooled = model(torch.tensor([ids])).last_hidden_state.mean(dim=1)
        expected = torch.nn.functional.normalize(pooled)[0].numpy()
        np.testing.assert_allclose(reply.json()["embedding"], expected, atol=1e-4)
