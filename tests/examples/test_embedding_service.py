"""The embedding service, over real HTTP on loopback. A held device keeps its model busy."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import anabranch as ab
from examples import embedding_service as service
from tests.engine.runtime.kinds import Door, in_thread
from tests.rigs import TIMEOUT

DEVICE = "sim:0"
IDS = [5, 6, 7]
WITHOUT_MODELS = {name: text for name, text in os.environ.items() if name != "ANABRANCH_MODELS"}


@pytest.fixture(scope="module")
def graph():
    return ab.load(service.STAND_IN)


def post(client, ids=IDS, **options):
    return asyncio.create_task(client.post("/embed", json={"input_ids": ids, **options}))


def post_stored(client, document, **options):
    return asyncio.create_task(client.post("/embed", json={"document": document, **options}))


async def until(condition):
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            await asyncio.sleep(0.001)


async def until_unanswered(app, count):
    def is_reached():
        counts = app.state.batcher.statistics()
        return counts.queued + counts.running == count

    await until(is_reached)


class Store:
    """A document store whose copies answer, fail or hang."""

    def __init__(self, **behaviour):
        self.behaviour, self.asked, self.stopped = behaviour, set(), set()

    async def fetch(self, place, document):
        self.asked.add(place)
        if self.behaviour[place] == "fails":
            raise ConnectionError
        try:
            while self.behaviour[place] == "hangs":
                await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            self.stopped.add(place)
            raise
        return IDS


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


@pytest.mark.parametrize("near", ["fails", "hangs"])
async def test_the_far_store_answers_for_the_near_one(graph, near):
    store = Store(near=near, far="answers")
    async with service.served(service.make_app(graph, DEVICE, fetch=store.fetch)) as (_, client):
        assert_answers(graph, IDS, await post_stored(client, 1))
        assert store.stopped == (store.asked - {"far"} if near == "hangs" else set())
        store.behaviour = {"near": "fails", "far": "fails"}
        assert (await post_stored(client, 1)).status_code == 502


async def test_no_work_outlives_a_missed_deadline(graph, logged):
    store = Store(near="hangs", far="hangs")
    app = service.make_app(graph, DEVICE, fetch=store.fetch)
    async with service.served(app) as (_, client):
        assert (await post_stored(client, 1, timeout=0.1)).status_code == 504
        assert store.stopped == store.asked
        counts = (await client.get("/metrics")).json()["engine"]
    assert (counts["queued"], counts["running"], counts["finished"]) == (0, 0, 0)
    assert (counts["cancelled"] > 0, logged()) == (True, [])


async def test_a_client_that_leaves_stops_its_work(graph, logged):
    store = Store(near="hangs", far="hangs")
    app = service.make_app(graph, DEVICE, fetch=store.fetch)
    async with service.served(app) as (_, client):
        fetching = post_stored(client, 1, timeout=300)
        await until(lambda: store.asked == {"near", "far"})
        fetching.cancel()  # It closes the connection.
        await until(lambda: store.stopped == store.asked)
        await post(client)
        with ab.testing.hold(DEVICE):
            stays, leaves = post(client), post(client, timeout=300)
            await until_unanswered(app, 2)
            leaves.cancel()
            await until_unanswered(app, 1)
        assert_answers(graph, IDS, await stays)
        counts = (await client.get("/metrics")).json()["batcher"]
    assert (counts["finished"], counts["cancelled"], logged()) == (2, 1, [])


async def test_an_interactive_request_goes_ahead_of_bulk_ones(graph, monkeypatch):
    monkeypatch.setattr(service, "HEDGE_SECONDS", 3600)
    order, doors = [], []
    app = service.make_app(graph, DEVICE, fetch=lambda _, number: order.append(number) or IDS)
    async with service.served(app) as (_, client):
        await client.get("/metrics")
        engine = app.state.engine
        for _ in range(engine.threads):
            doors.append(Door())
            engine.submit(doors[-1])
            await asyncio.to_thread(doors[-1].await_caller)
        replies = []
        for number, priority in enumerate(["bulk", "bulk", "interactive"]):
            replies.append(post_stored(client, number, priority=priority))
            await until(lambda: engine.statistics().queued == len(replies))
        doors[0].open()
        await until(lambda: order)
        for door in doors:
            door.open()
        for reply in replies:
            assert_answers(graph, IDS, await reply)
    assert order[0] == 2


async def test_a_drain_that_runs_out_of_time_stops_what_is_left(graph):
    store = Store(near="hangs", far="hangs")
    app = service.make_app(graph, DEVICE, fetch=store.fetch)
    async with service.served(app, drain=0.01) as (server, client):
        reply = post_stored(client, 1, timeout=300)
        await until(lambda: store.asked == {"near", "far"})
        server.should_exit = True
        assert (await reply).status_code == 500
    assert store.stopped == store.asked


async def test_bad_requests_get_422_and_harm_no_other(graph):
    bad = [[], [1] * 513, [-1], [1000], [2**70], ["one"], [1.5], None]
    async with service.served(service.make_app(graph, DEVICE)) as (_, client):
        *refusals, reply = await asyncio.gather(*(post(client, ids) for ids in [*bad, IDS]))
    assert [refusal.status_code for refusal in refusals] == [422] * len(bad)
    assert_answers(graph, IDS, reply)


async def test_a_shutdown_answers_the_open_requests_and_then_closes_the_engine(graph):
    app = service.make_app(graph, DEVICE)
    async with service.served(app, drain=None) as (server, client):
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


# The example, with a store that answers only once the server has stopped listening.
DRAINING = """
import asyncio, sys, uvicorn
from examples import embedding_service as service

class Server(uvicorn.Server):
    async def shutdown(self, sockets=None):
        asyncio.get_running_loop().call_later(0.2, is_draining.set)
        await super().shutdown(sockets)

async def fetch(place, document):
    print("fetching", file=sys.stderr, flush=True)
    await is_draining.wait()
    return [5, 6, 7]

is_draining, sys.modules["uvicorn.main"].Server = asyncio.Event(), Server
service.make_app.__defaults__, service.DRAIN_SECONDS = (256, fetch), 300
service.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_at_sigterm_it_answers_the_open_requests_and_then_exits(graph):
    command = [sys.executable, "-c", DRAINING, "--port", "0"]
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    root = Path(service.__file__).parents[1]
    with subprocess.Popen(command, env=WITHOUT_MODELS, cwd=root, **output) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            url, query = f"{next(filter(None, found))[0]}/embed", {"document": 1, "timeout": 300}
            reply = in_thread(lambda: httpx.post(url, json=query, timeout=300, trust_env=False))
            assert any("fetching" in line for line in process.stderr)
            process.send_signal(signal.SIGTERM)
            assert_answers(graph, IDS, reply.result())
            log = process.stderr.read()
            assert process.wait(TIMEOUT) in (0, -signal.SIGTERM)  # uvicorn raises it again.
        finally:
            process.kill()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log
