"""The embedding service, over real HTTP on loopback. A held device keeps its model busy."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import httpx
import numpy as np
import pytest

import anabranch as ab
from examples import embedding_service as service
from tests.rigs import TIMEOUT

DEVICE = "sim:0"
IDS = [5, 6, 7]
WITHOUT_MODELS = {name: text for name, text in os.environ.items() if name != "ANABRANCH_MODELS"}


@pytest.fixture(scope="module")
def graph():
    return ab.load(service.STAND_IN)


def post(client, ids=IDS, **options):
    return asyncio.create_task(client.post("/embed", json={"input_ids": ids, **options}))


async def until_unanswered(app, count):
    async with asyncio.timeout(TIMEOUT):
        while True:
            queue = app.state.batcher._queue if hasattr(app.state, "batcher") else None
            if queue and len(queue._waiting) + len(queue._batch_of) == count:
                return
            await asyncio.sleep(0.001)


def assert_answers(graph, ids, reply):
    serial = service.embedding(ab.interpret(graph, **service.model_inputs(ids)))
    np.testing.assert_allclose(reply.raise_for_status().json()["embedding"], serial, atol=1e-5)


async def test_overload_is_refused_and_a_missed_deadline_gives_up_its_place(graph, logged):
    app = service.make_app(graph, DEVICE, max_queued=2)
    async with service.served(app) as (_, client):
        await post(client)
        with ab.testing.hold(DEVICE):
            accepted = [post(client)]
            await until_unanswered(app, 1)
            assert (await post(client, timeout=0.01)).status_code == 504
            accepted += [post(client, [1]), post(client, [9] * 20)]
            await until_unanswered(app, 3)
            refusal = await post(client)
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        for ids, reply in zip([IDS, [1], [9] * 20], accepted, strict=True):
            assert_answers(graph, ids, await reply)
    assert not logged()


async def test_bad_requests_get_422_and_harm_no_other(graph):
    bad = [[], [1] * 513, [-1], [1000], [2**70], ["one"], [1.5], None]
    async with service.served(service.make_app(graph, DEVICE)) as (_, client):
        *refusals, reply = await asyncio.gather(*(post(client, ids) for ids in [*bad, IDS]))
    assert [refusal.status_code for refusal in refusals] == [422] * len(bad)
    assert_answers(graph, IDS, reply)


async def test_a_shutdown_answers_the_open_requests_and_then_closes_the_engine(graph):
    app = service.make_app(graph, DEVICE)
    async with service.served(app) as (server, client):
        await post(client)
        with ab.testing.hold(DEVICE):
            replies = [post(client) for _ in range(3)]
            await until_unanswered(app, 3)
            server.should_exit = True
            while server.servers[0].is_serving():
                await asyncio.sleep(0.001)
        for reply in replies:
            assert_answers(graph, IDS, await reply)
    with pytest.raises(ab.EngineClosed):
        await app.state.batcher.run(**service.model_inputs(IDS))


def test_without_arguments_or_models_it_checks_itself():
    command = [sys.executable, "-W", "error", service.__file__]
    printed = subprocess.check_output(command, env=WITHOUT_MODELS, text=True)
    assert "model: a tiny stand-in" in printed
    assert "got the serial answers" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_it_serves_until_ctrl_c(graph):
    command = [sys.executable, service.__file__, "--port", "0"]
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=WITHOUT_MODELS, **output) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            url = f"{next(filter(None, found))[0]}/embed"
            reply = httpx.post(url, json={"input_ids": IDS}, timeout=60, trust_env=False)
            assert_answers(graph, IDS, reply)
            process.send_signal(signal.SIGINT)
            log = process.stderr.read()
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log
