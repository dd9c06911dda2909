"""A sentence-embedding service: batching, deadlines, refusal under overload, a clean shutdown.

    python examples/embedding_service.py               checks itself over HTTP, and exits
    python examples/embedding_service.py --port 8000   serves until Ctrl-C
    curl localhost:8000/embed --json '{"input_ids": [101, 999, 102], "timeout": 0.5}'

It needs fastapi, uvicorn and httpx. The model is $ANABRANCH_MODELS/minilm.pt2, which `make models`
exports, or else a tiny stand-in. Clients send token ids.
"""

import argparse
import asyncio
import contextlib
import os
import socket
from pathlib import Path

import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

import anabranch as ab

STAND_IN = Path(__file__).parent / "data" / "tiny_encoder.pt2"


class Query(BaseModel):
    input_ids: list[int] = Field(min_length=1, max_length=512)
    timeout: float = Field(default=30, gt=0, le=300)


def model_inputs(ids):
    return {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}


def embedding(outputs):
    vector = outputs["last_hidden_state"][0].mean(axis=0)  # The batcher has trimmed the padding.
    return vector / np.linalg.norm(vector)


def make_app(graph, device, max_queued=256):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        # At shutdown uvicorn lets open requests finish. Then this block ends, and the engine.
        async with ab.Engine() as engine:
            program = engine.compile(graph, device=device, output_device="cpu")
            pad = {"input_ids": 0, "attention_mask": 0}
            app.state.batcher = ab.Batcher(program, 32, 0.005, pad=pad, max_queued=max_queued)
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(query: Query):
        try:
            async with asyncio.timeout(query.timeout):  # Running out withdraws the request.
                outputs = await app.state.batcher.run(**model_inputs(query.input_ids))
        except ab.Overloaded:
            raise HTTPException(503, "too many requests are queued", {"Retry-After": "1"}) from None
        except TimeoutError:
            raise HTTPException(504, "the deadline has passed") from None
        except (IndexError, ab.InputError):
            raise HTTPException(422, "a token id is not in the vocabulary") from None
        return {"embedding": embedding(outputs).tolist()}

    return app


@contextlib.asynccontextmanager
async def served(app):
    """Serve `app` on loopback, at a port that the system picks. Gives the server and a client."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
                yield server, client
        finally:
            server.should_exit = True
            await serving


async def check(graph, device):
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1, 1000, length).tolist() for length in rng.integers(3, 24, 32)]
    async with served(make_app(graph, device)) as (_, client):
        # The simulator is slow, and the batcher checks its first batches against single runs.
        queries = [{"input_ids": ids, "timeout": 300} for ids in [*sentences, [10**6]]]
        posts = [client.post("/embed", json=query) for query in queries]
        *replies, refusal = await asyncio.gather(*posts)
    for ids, reply in zip(sentences, replies, strict=True):
        serial = embedding(ab.interpret(graph, **model_inputs(ids)))
        np.testing.assert_allclose(reply.raise_for_status().json()["embedding"], serial, atol=1e-4)
    assert refusal.status_code == 422
    print(f"{len(replies)} concurrent requests got the serial answers, and a bad one got 422")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, help="serve on this port of localhost")
    port = parser.parse_args().port

    minilm = Path(os.environ.get("ANABRANCH_MODELS", ""), "minilm.pt2")
    archive = minilm if "ANABRANCH_MODELS" in os.environ and minilm.exists() else STAND_IN
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    device = gpus[0] if gpus else "sim:0"
    print("model:", "MiniLM" if archive is minilm else "a tiny stand-in for MiniLM")
    print("device:", device, "(a GPU)" if gpus else "(a simulated GPU)", flush=True)
    if port is None:
        asyncio.run(check(ab.load(archive), device))
    else:
        uvicorn.run(make_app(ab.load(archive), device), port=port)


if __name__ == "__main__":
    main()
