"""A sentence-embedding service, with what a service needs around its model.

    python examples/embedding_service.py               checks itself over HTTP, and exits
    python examples/embedding_service.py --port 8000   serves until Ctrl-C or SIGTERM
    curl localhost:8000/embed --json '{"input_ids": [101, 999, 102], "timeout": 0.5}'
    curl localhost:8000/embed --json '{"document": 7, "priority": "bulk"}'
    curl localhost:8000/metrics

Requests are batched, and each has a deadline and one of two priorities. A stored document is
fetched by a hedged call. A client that leaves stops its work, overload is refused, and a shutdown
gives open requests some time to finish.

It needs fastapi, uvicorn and httpx. The model is $ANABRANCH_MODELS/minilm.pt2, which `make models`
exports, or else a tiny stand-in. Clients send token ids.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import socket
from pathlib import Path
from typing import Literal

import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field

import anabranch as ab

STAND_IN = Path(__file__).parent / "data" / "tiny_encoder.pt2"
PRIORITIES = {"interactive": 1, "bulk": 0}
HEDGE_SECONDS = 0.02
DRAIN_SECONDS = 20
REFUSALS = {
    ab.Overloaded: (503, "too many requests are queued", {"Retry-After": "1"}),
    TimeoutError: (504, "the deadline has passed"),
    ConnectionError: (502, "no copy of the document store answers"),
    ab.FutureCancelled: (499, "the client has left"),
    (IndexError, ab.InputError): (422, "a token id is not in the vocabulary"),
}


class Query(BaseModel):
    priority: Literal["interactive", "bulk"] = "interactive"
    timeout: float = Field(default=30, gt=0, le=300)


class Text(Query):
    input_ids: list[int] = Field(min_length=1, max_length=512)


class Stored(Query):
    document: int = Field(ge=0)


def tokens_of(document):
    return np.random.default_rng(document).integers(1, 1000, 3 + document % 20).tolist()


async def fetch_document(store, document):
    """Stands in for a call to another service, whose near copy is sometimes down or slow."""
    if store == "near" and document % 3 == 1:
        raise ConnectionError("the near store is down")
    await asyncio.sleep(60 if store == "near" and document % 3 == 2 else 0.001)
    return tokens_of(document)


def model_inputs(ids):
    return {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}


def embedding(outputs):
    vector = outputs["last_hidden_state"][0].mean(axis=0)  # The batcher has trimmed the padding.
    return vector / np.linalg.norm(vector)


def hedged(group, fetch, document):
    """Ask the far store too, if the near one has not answered in a moment."""
    near = group.submit(fetch, "near", document)
    delay = group.add(ab.after(HEDGE_SECONDS))
    far = group.add(delay.then_async(lambda _: group.submit(fetch, "far", document)))
    return group.add(ab.first_success([near, far]))


@contextlib.contextmanager
def cancelled_on_disconnect(group, request):
    # The body has been read, so the next message says that the client has gone.
    departure = asyncio.create_task(request.receive())
    departure.add_done_callback(lambda _: group.cancel())
    try:
        yield
    finally:
        departure.cancel()


def make_app(graph, device, max_queued=256, fetch=fetch_document):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with ab.Engine(max_queued=max_queued) as engine:
            program = engine.compile(graph, device=device, output_device="cpu")
            pad = {"input_ids": 0, "attention_mask": 0}
            batcher = ab.Batcher(program, 32, 0.005, pad=pad, max_queued=max_queued)
            app.state.engine, app.state.program, app.state.batcher = engine, program, batcher
            yield
            # By now uvicorn has let the open requests finish, or has cancelled them.
            await engine.aclose(timeout=1)

    app = FastAPI(lifespan=lifespan)

    async def answer(query, request):
        async with asyncio.timeout(query.timeout), app.state.engine.group() as group:
            with ab.priority(PRIORITIES[query.priority]), cancelled_on_disconnect(group, request):
                if isinstance(query, Stored):
                    ids = await hedged(group, fetch, query.document)
                else:
                    ids = query.input_ids
                outputs = await group.add(app.state.batcher.submit(**model_inputs(ids)))
                group.cancel()  # The slower fetch.
        return {"embedding": embedding(outputs).tolist()}

    @app.post("/embed")
    async def embed(query: Text | Stored, request: Request):
        try:
            return await answer(query, request)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            for kind, refusal in REFUSALS.items():
                if isinstance(cause, kind):
                    raise HTTPException(*refusal) from None
            raise

    @app.get("/metrics")
    async def metrics():
        parts = {name: getattr(app.state, name) for name in ("engine", "program", "batcher")}
        return {name: dataclasses.asdict(part.statistics()) for name, part in parts.items()}

    return app


@contextlib.asynccontextmanager
async def served(app, drain=DRAIN_SECONDS):
    """Serve `app` on loopback, at a port that the system picks. Gives the server and a client."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain)
    server = uvicorn.Server(config)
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
    sentences = [tokens_of(number) for number in range(32)]
    stored = [{"document": number, "priority": "bulk"} for number in range(16)]
    queries = [*stored, *({"input_ids": ids} for ids in [*sentences[16:], [10**6]])]
    async with served(make_app(graph, device)) as (_, client):
        # The simulator is slow, and the batcher checks its first batches against single runs.
        posts = [client.post("/embed", json=query | {"timeout": 300}) for query in queries]
        *replies, refusal = await asyncio.gather(*posts)
        print("the batcher:", (await client.get("/metrics")).json()["batcher"])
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
        app = make_app(ab.load(archive), device)
        uvicorn.run(app, port=port, timeout_graceful_shutdown=DRAIN_SECONDS)


if __name__ == "__main__":
    main()
