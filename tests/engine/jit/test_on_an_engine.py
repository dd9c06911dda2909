"""`submit` and `run`, and calls beside an engine's other work."""

import asyncio
import dataclasses
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from tests.jit_checks import CALLS, assert_same
from tests.rigs import TIMEOUT, until_quiet

SIZE = 1 << 18


def advance(u, rate):
    u[1:] += rate * (u[:-1] - u[1:])
    return u.sum()


def test_arguments_may_be_futures(ran, engine):
    later = ab.Promise()
    future = ab.jit(lambda x, by: x * by + 1, engine).submit(later.future, by=engine.submit(abs, 2))
    later.set_result(np.ones(2))
    assert future.result(TIMEOUT).tolist() == [3, 3]


def test_submitted_calls_that_write_one_array_keep_their_order(ran, engine):
    ours, theirs, jitted = np.arange(50.0) ** 2, np.arange(50.0) ** 2, ab.jit(advance, engine)
    first = ab.Promise()
    futures = [jitted.submit(ours, rate) for rate in (engine.submit(abs, first.future), 0.2, 0.9)]
    first.set_result(0.5)
    expected = [advance(theirs, rate) for rate in (0.5, 0.2, 0.9)]
    assert_same([[future.result(TIMEOUT) for future in futures], ours], [expected, theirs])


def in_place(x, amount):
    x += amount


def through_a_view(x, amount):
    rows = x.reshape(-1)[::-1]
    print(end="")
    rows += amount


WRITERS = [in_place, through_a_view, lambda x, n: np.add(x, n, x), lambda x, n: in_place(x, n)]
WRITERS += [lambda x, n: x.clip(n, n, out=x), lambda x, n: x.fill(n), lambda *args: in_place(*args)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_submitted_call_reads_what_an_earlier_one_writes(ran, engine, write):
    x, amount = np.zeros(2), ab.Promise()
    ab.jit(write, engine).submit(x, engine.submit(abs, amount.future))
    total = ab.jit(lambda x: x.sum(), engine).submit(x)
    until_quiet(engine)
    amount.set_result(3)
    assert total.result(TIMEOUT) == 6


def test_submitted_methods_keep_their_order_on_the_object(ran, engine):
    class Counter:
        def __init__(self):
            self.u = np.ones(1)

        @ab.jit(engine=engine)
        def step(self, digit):
            self.u = self.u * 10 + digit

    counter, first = Counter(), ab.Promise()
    futures = [counter.step.submit(digit) for digit in (engine.submit(abs, first.future), 3, 4)]
    until_quiet(engine)
    first.set_result(2)
    ab.gather(futures).result(TIMEOUT)
    assert counter.u == 1234


def test_submitted_calls_that_only_read_one_array_overlap(ran, engine):
    square = np.square

    def total(x, meet):
        meet()
        return square(x * 2).sum() / 2

    x, both, jitted = np.ones(2), threading.Barrier(2, timeout=TIMEOUT), ab.jit(total, engine)
    assert ab.gather([jitted.submit(x, both.wait) for _ in range(2)]).result(TIMEOUT) == [4, 4]


async def test_cancelling_the_awaiter_keeps_a_queued_call_from_starting(ran):
    calls, is_free = [], threading.Event()
    async with ab.Engine(threads=1) as engine:
        jitted = ab.jit(lambda x: calls.append(x) or x * 2, engine)
        engine.submit(is_free.wait, TIMEOUT)
        waiting = asyncio.ensure_future(jitted.run(1))
        await asyncio.sleep(0)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        is_free.set()
        assert await jitted.run(2) == 4
    assert calls == [2]


def test_a_call_that_is_cancelled_as_it_runs_ends_as_the_plain_one_would(ran):
    has_begun, is_cancelled = threading.Event(), threading.Event()

    def simulate(u, pause):
        for _ in range(4):
            advance(u, 0.5)
            pause()

    ours, theirs = np.arange(float(SIZE)) ** 2, np.arange(float(SIZE)) ** 2
    with ab.Engine(threads=2) as engine:
        future = ab.jit(simulate, engine).submit(
            ours, lambda: (has_begun.set(), is_cancelled.wait(TIMEOUT))
        )
        assert has_begun.wait(TIMEOUT) and future.cancel()
        is_cancelled.set()
    simulate(theirs, list)
    assert_same(ours, theirs)
    assert len(ran) >= 3


def branches(a, b):
    return np.sort(a * 2) + np.sort(b + 1)


@pytest.mark.parametrize("state", ["busy", "closed"])
def test_a_call_needs_no_worker(ran, state):
    x, is_free = np.random.default_rng(0).random(SIZE), threading.Event()
    with ab.Engine(threads=2) as engine:
        if state == "closed":
            engine.close()
        for _ in range(2 * (state == "busy")):
            engine.submit(is_free.wait, 2 * TIMEOUT)
        jitted = ab.jit(branches, engine)
        for _ in range(CALLS):
            assert_same(jitted(x, x), branches(x, x))
        assert ran and not is_free.is_set()
        is_free.set()


def test_independent_branches_run_side_by_side(ran, engine, monkeypatch):
    both, sort = threading.Barrier(2, timeout=TIMEOUT), np.sort
    x, meetings = np.random.default_rng(0).random(SIZE), []

    def meeting(array):
        if len(array) == SIZE:
            meetings.append(both.wait())
        return sort(array)

    op = REGISTRY["numpy.sort"]
    monkeypatch.setitem(REGISTRY, op.name, dataclasses.replace(op, kernel_for=lambda xp: meeting))
    jitted = ab.jit(branches, engine)
    for _ in range(2):
        assert_same(jitted(x, x), branches(x, x))
    assert sorted(meetings) == [0, 1] and "side by side" in jitted.explain()


def test_it_serves_as_a_task_and_as_a_stage(ran, engine):
    jitted = ab.jit(lambda x: x * 2 + 1, engine)
    program = engine.compile(ab.trace(lambda x: ab.task(jitted)(x) + 1, np.ones(2)))
    assert program(np.ones(2)).tolist() == [4, 4]
    items = ab.Pipeline(engine, [jitted]).map(np.full(2, float(n)) for n in range(4))
    assert [item[0] for item in items] == [1, 3, 5, 7] and ran
