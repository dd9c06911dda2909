"""Requests that use all of a service's parts, from threads and loops, as things go wrong."""

import contextlib
import gc
import random
from collections import Counter
from functools import partial

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine import groups
from anabranch.engine.runtime import scheduler
from anabranch.futures.lowlevel import end_callbacks, late_failures
from tests.engine.runtime.kinds import RUNNERS
from tests.stress.harness import PATIENCE, Injected, amount, in_threads, until
from tests.stress.troubles import CudaTroubles, SimTroubles

REQUESTS = amount(30, 200)  # For each client.
AT_ONCE = 10  # On each loop.
MISHAPS = [None] * 4 + ["near fails", "both fail", "stray failure", "own error", "cancel", "limit"]


class Request:
    """A hedged fetch that feeds a run, beside a nested group, with one mishap at most."""

    def __init__(self, service, rng):
        self.engine, self.program = service.engine, service.program
        self.number, self.mishap = rng.random(), rng.choice(MISHAPS)
        self.priority, self.delay = rng.randint(-1, 1), rng.choice([0, 1e-4, 1e-3])
        self.fetch = rng.choice([self.plain, ab.task(self.plain, blocking=True), self.coroutine])
        self.members, self.running, self.is_over, self.was_late = [], [], False, False

    @contextlib.contextmanager
    def at_work(self):
        self.running.append(None)
        try:
            yield
        finally:
            self.was_late |= self.is_over
            self.running.pop()

    def plain(self, place):
        with self.at_work():
            if self.mishap in (f"{place} fails", "both fail") or place == "stray":
                raise Injected
            return np.full(2, self.number)

    async def coroutine(self, place):
        with self.at_work():
            await anyio.sleep(0)
            return self.plain(place)

    def nested(self):
        with self.at_work(), self.engine.group() as inner:
            inner.submit(self.plain, "inner").add_done_callback(ab.Future.exception)

    def start(self, group):
        def add(future):
            self.members.append(group.add(future))
            return future

        near, delay = add(group.submit(self.fetch, "near")), add(ab.after(self.delay))
        far = add(delay.then_async(lambda _: add(group.submit(self.fetch, "far"))))
        add(group.submit(self.nested)).add_done_callback(ab.Future.exception)
        run = add(self.program.submit(add(ab.first_success([near, far]))))
        match self.mishap:
            case "stray failure":
                add(group.submit(self.fetch, "stray"))
            case "own error":
                raise Injected
            case "cancel":
                ab.after(self.delay).add_done_callback(lambda _: group.cancel())
            case "limit":
                return run.within(self.delay)
        return run

    @contextlib.contextmanager
    def judged(self, verdicts):
        try:
            with ab.priority(self.priority):
                yield
            assert (
                self.mishap not in ("both fail", "stray failure", "own error") or self.is_closed()
            )
            verdicts.append("answer")
        except (ab.Error, Injected, TimeoutError, ExceptionGroup) as error:
            verdicts += map(self.explain, leaves(error))
        self.is_over = True
        assert not self.running
        assert all(member.done() for member in self.members)

    def is_closed(self):
        return self.engine.work_scheduler.closing

    def explain(self, error):
        if isinstance(error, ab.Overloaded):
            return "refused"
        if isinstance(error, ab.FutureCancelled | ab.EngineClosed) and self.is_closed():
            return "shut down"
        expected = {"cancel": ab.FutureCancelled, "limit": TimeoutError}.get(self.mishap, Injected)
        assert self.mishap and isinstance(error, expected), (self.mishap, error)
        return self.mishap

    def check(self, answer):
        np.testing.assert_allclose(ab.to_host(answer), self.number * 2 + 1)


def leaves(error):
    return [leaf for part in getattr(error, "exceptions", ()) for leaf in leaves(part)] or [error]


class Service:
    def __init__(self, engine, device):
        self.engine, self.device, self.requests, self.verdicts = engine, device, [], []
        graph = ab.trace(lambda x: x * 2 + 1, np.ones(2))
        self.program = engine.compile(graph, device=device, max_in_flight=3)

    def new_request(self, rng):
        self.requests.append(request := Request(self, rng))
        return request

    def from_a_thread(self, rng):
        executor = self.engine.as_executor()
        for _ in range(REQUESTS):
            request = self.new_request(rng)
            with request.judged(self.verdicts), self.engine.group() as group:
                request.check(request.start(group).result(PATIENCE))
            with contextlib.suppress(ab.Error):
                call = executor.submit(abs, -1)
                assert (rng.random() < 0.5 and call.cancel()) or call.result(PATIENCE) == 1

    def from_a_loop(self, run, rng):
        async def client():
            for _ in range(REQUESTS // AT_ONCE):
                request = self.new_request(rng)
                with request.judged(self.verdicts):
                    async with self.engine.group() as group:
                        request.check(await request.start(group))
                with contextlib.suppress(ab.Overloaded), anyio.move_on_after(request.delay):
                    assert await self.engine.run(abs, -1) == 1

        async def main():
            async with anyio.create_task_group() as clients:
                for _ in range(AT_ONCE):
                    clients.start_soon(client)

        run(main)

    def weather(self, troubles, total):
        """Hold the device now and then, and see that the counts only grow."""
        earlier = self.engine.statistics()
        for mark in range(0, total, total // 8):
            until(lambda mark=mark: len(self.requests) >= mark)
            with troubles.hold(self.device):
                ab.after(0.005).result()
            counts = self.engine.statistics()
            for name in ("finished", "failed", "cancelled", "refused"):
                assert getattr(counts, name) >= getattr(earlier, name)
            earlier = counts

    def close_among_requests(self, rng):
        def client(request):
            with request.judged(self.verdicts), self.engine.group() as group:
                try:
                    request.start(group)
                    group.submit(abs, ab.Future())
                finally:
                    ready.append(None)

        def close():
            until(lambda: len(ready) == len(requests))
            self.engine.close(timeout=0.01)

        requests, ready = [self.new_request(rng) for _ in range(8)], []
        for request in requests:
            request.mishap = None
        in_threads(close, *[partial(client, request) for request in requests])


@pytest.mark.parametrize("max_queued", [None, 8])
@pytest.mark.parametrize("number", range(amount(1, 12)))
@pytest.mark.parametrize("kind", ["sim", "cuda"])
def test_no_work_outlives_its_request_and_each_gets_its_answer_or_its_own_error(
    kind, number, max_queued, rng, monkeypatch, request
):
    troubles = SimTroubles() if kind == "sim" else CudaTroubles()
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", PATIENCE)
    monkeypatch.setattr(groups, "PATIENCE_SECONDS", PATIENCE)
    if number % 3 == 2:
        request.getfixturevalue("fast_switching")
    watched = {*end_callbacks, *late_failures}
    with troubles.throughout(), ab.Engine(rng.randint(2, 4), max_queued=max_queued) as engine:
        service = Service(engine, troubles.devices[0])
        loops = [RUNNERS[name] for name in ("asyncio", "uvloop", "trio")]
        clients = [service.from_a_thread] * 2 + [partial(service.from_a_loop, run) for run in loops]
        in_threads(
            partial(service.weather, troubles, REQUESTS * len(clients)),
            *[partial(client, random.Random(rng.random())) for client in clients],
        )
        service.close_among_requests(rng)

    verdicts, counts = Counter(service.verdicts), engine.statistics()
    if max_queued is None:
        assert verdicts.keys() >= {"answer", "both fail", "stray failure", "own error"}
        assert (verdicts["near fails"], verdicts["refused"], counts.refused) == (0, 0, 0)
    assert not any(request.was_late for request in service.requests)
    assert (counts.queued, counts.running, counts.bytes_held, counts.pending) == (0, 0, 0, 0)
    assert watched >= {*end_callbacks, *late_failures}
    service.requests.clear()
    gc.collect()  # So that their unread errors are logged now, and not in some other test.
