"""`run`, coroutines beside busy workers, `max_queued`, `statistics` and a close with a timeout."""

import dataclasses
import threading
from functools import partial

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.runtime import scheduler
from tests.engine.runtime.occupied import occupied, on_every_loop, run_on
from tests.rigs import TIMEOUT, until_quiet


def counts(engine):
    names = "queued", "running", "finished", "failed", "cancelled", "refused"
    statistics = dataclasses.asdict(engine.statistics())
    return {name: statistics[name] for name in names if statistics[name]}


async def add(a, b=1):
    await anyio.lowlevel.checkpoint()
    return a + b


class Adder:
    async def __call__(self, a):
        return await add(a)

    async def method(self, a):
        return await add(a)


@on_every_loop
def test_run_gives_the_outcome(engine, loop):
    async def main():
        with pytest.raises(ZeroDivisionError):
            await engine.run(divmod, 1, 0)
        return await engine.run(add, engine.submit(abs, -1), b=await engine.run(abs, -2))

    assert run_on(loop, main) == 3


@on_every_loop
def test_cancelling_the_awaiter_of_run_cancels_the_task(engine, loop):
    async def main():
        with occupied(engine), anyio.move_on_after(1e-3):
            await engine.run(calls.append, 1)

    calls = []
    run_on(loop, main)
    until_quiet(engine)
    assert (calls, engine.statistics().cancelled) == ([], 1)


@on_every_loop
def test_a_cancelled_run_of_a_writer_raises_only_once_it_has_written(engine, loop):
    @ab.task(mutates=["x"])
    def write(x):
        anyio.from_thread.run_sync(scope.cancel, token=token)
        while not ab.stop_requested():
            pass
        x += 1

    async def main():
        nonlocal scope, token
        token = anyio.lowlevel.current_token()
        with anyio.CancelScope() as scope:
            await engine.run(write, x)
        return scope.cancelled_caught, x.tolist()

    x, scope, token = np.zeros(1), None, None
    assert run_on(loop, main) == (True, [1])


COROUTINES = [add, partial(add, b=1), Adder(), Adder().method, ab.task(add)]


@on_every_loop
def test_a_coroutine_needs_no_worker(engine, loop):
    async def main():
        with occupied(engine), anyio.fail_after(TIMEOUT / 2):
            first = [engine.submit(fn, 1) for fn in COROUTINES]
            return await ab.gather([engine.submit(add, future) for future in first])

    assert run_on(loop, main) == [3] * len(COROUTINES)


def test_a_returned_coroutine_delivers_with_no_worker(engine):
    async def wait():
        started.set()
        return await given

    started, given = threading.Event(), ab.Future()
    future = engine.submit(lambda: wait())
    assert started.wait(TIMEOUT)
    with occupied(engine):
        given.set_result(1)
        assert future.result(TIMEOUT / 2) == 1


@pytest.mark.parametrize("limit", [0, 3])
def test_past_max_queued_a_submit_has_failed(limit):
    with ab.Engine(threads=2, max_queued=limit) as engine:
        with occupied(engine):
            accepted = [engine.submit(abs, -1) for _ in range(limit)]
            for fn in (abs, add, ab.task(abs, ordered=True)):
                assert isinstance(engine.submit(fn, 1).exception(), ab.Overloaded)
            assert engine.submit(ab.task(abs, blocking=True), -1).result(TIMEOUT) == 1
            assert counts(engine) == {"running": 2, "finished": 1, "refused": 3} | (
                {"queued": limit} if limit else {}
            )
        assert ab.gather(accepted).result(TIMEOUT) == [1] * limit
        until_quiet(engine)
        assert engine.submit(abs, -1).result(TIMEOUT) == 1


def test_a_refused_writer_holds_up_no_later_one():
    write, x = ab.task(lambda x: x.fill(1), mutates=["x"], ordered=True), np.zeros(1)
    with ab.Engine(threads=1, max_queued=0) as engine:
        with occupied(engine):
            assert isinstance(engine.submit(write, x).exception(), ab.Overloaded)
        until_quiet(engine)
        assert x == 0
        engine.submit(write, x).result(TIMEOUT)
        assert x == 1


def test_a_cancel_makes_room_at_once():
    with ab.Engine(threads=1, max_queued=1) as engine, occupied(engine):
        for _ in range(3):
            assert engine.submit(abs, 1).cancel()


def test_a_burst_fills_the_free_workers_first():
    gate = threading.Event()
    with ab.Engine(threads=3, max_queued=2) as engine:
        futures = [engine.submit(gate.wait, TIMEOUT) for _ in range(8)]
        refused = [future.done() and bool(future.exception()) for future in futures]
        gate.set()
    assert refused == [False] * 5 + [True] * 3


def test_what_accepted_work_starts_is_never_refused():
    def parts(_=None):
        return ab.gather([engine.submit(abs, -1) for _ in range(20)])

    async def in_a_coroutine():
        return await parts()

    def in_a_callback():
        later.append(given.then_async(parts))

    given, later = ab.Future(), []
    with ab.Engine(threads=1, max_queued=1) as engine:
        for fn in (parts, in_a_coroutine):
            assert engine.submit(fn).result(TIMEOUT) == [1] * 20
        engine.submit(in_a_callback).result(TIMEOUT)
        with occupied(engine):
            given.set_result(None)
        assert later[0].result(TIMEOUT) == [1] * 20


def test_statistics_count_each_task_once(engine):
    x = np.zeros(100)
    with occupied(engine):
        good, bad = engine.submit(np.sum, x), engine.submit(np.sum, a=x, axis=3)
        after_bad = engine.submit(abs, bad)
        engine.submit(np.sum, x).cancel()
        statistics = engine.statistics()
        assert counts(engine) == {"queued": 3, "running": 4, "cancelled": 1}
        assert (statistics.bytes_held, statistics.busy_workers) == (2 * x.nbytes, 4)
    ab.gather([good, after_bad], return_exceptions=True).result(TIMEOUT)
    assert after_bad.exception() is not None
    until_quiet(engine)
    assert counts(engine) == {"finished": 5, "failed": 2, "cancelled": 1}
    assert (engine.statistics().bytes_held, engine.statistics().pending) == (0, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        statistics.queued = 0


def test_a_task_is_counted_and_its_worker_free_by_the_time_that_its_result_is_read():
    with ab.Engine(threads=1, max_queued=0) as engine:
        for count in range(1, 300):
            engine.submit(abs, 1).result(TIMEOUT)
            assert counts(engine) == {"finished": count}


def close(how, engine, timeout):
    if how == "thread":
        engine.close(timeout=timeout)
    else:
        run_on(how, partial(engine.aclose, timeout=timeout))


closers = pytest.mark.parametrize("how", ["thread", "asyncio", "uvloop", "trio"])


@closers
def test_a_close_cancels_what_outlasts_its_timeout(how):
    def until_stopped():
        started.set()
        while not ab.stop_requested():
            pass

    engine, started = ab.Engine(threads=1), threading.Event()
    left = [engine.submit(until_stopped), engine.submit(abs, ab.Future())]
    left.append(engine.submit(anyio.sleep_forever))
    assert started.wait(TIMEOUT)
    close(how, engine, 0.01)
    assert [future.cancelled() for future in left] == [True] * 3


@closers
def test_until_its_timeout_a_close_lets_work_wait_for_anything(how, monkeypatch):
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", 0.01)
    engine, given = ab.Engine(threads=1), ab.Future()
    futures = [engine.submit(abs, given), engine.submit(lambda: -given.result())]
    (timer := threading.Timer(0.15, given.set_result, [-1])).start()
    close(how, engine, 100 * TIMEOUT)
    timer.join()
    assert [future.value() for future in futures] == [1, 1]


@closers
@pytest.mark.parametrize("seconds", [0, 0.02])
def test_a_plain_close_waits_for_timers_that_are_near(how, seconds, monkeypatch):
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", TIMEOUT)
    engine = ab.Engine(threads=1)
    inputs = [ab.after(seconds, -1), ab.after(seconds).then_async(lambda _: ab.after(seconds, -1))]
    futures = [engine.submit(abs, given) for given in inputs]
    futures.append(engine.submit(ab.after, seconds, 1))
    close(how, engine, None)
    assert [future.value() for future in futures] == [1, 1, 1]


def test_a_plain_close_waits_neither_for_a_distant_timer_nor_for_its_own_caller(monkeypatch):
    monkeypatch.setattr(scheduler, "GRACE_SECONDS", 0.01)
    engine, timer = ab.Engine(threads=1), ab.after(3600)
    future = engine.submit(abs, timer)
    ab.after(0.005).then(lambda _: engine.close()).result(TIMEOUT)
    assert (type(future.exception()), timer.cancel()) == (ab.EngineClosed, True)


def test_a_timers_callback_may_submit_during_a_close_only_while_its_task_is_unfinished():
    def retry(left):
        assert is_closing.wait(TIMEOUT)
        return ab.after(0.002).then_async(lambda _: engine.submit(retry, left - 1)) if left else 1

    def stray():
        return [ab.after(0).then_async(lambda _: gate).then(lambda _: engine.submit(int))]

    engine, is_closing, gate = ab.Engine(threads=2), threading.Event(), ab.Future()
    (late,) = engine.submit(stray).result(TIMEOUT)
    until_quiet(engine)
    retried = engine.submit(retry, 3)
    engine.submit(engine.close, timeout=100 * TIMEOUT).result(TIMEOUT)
    gate.set_result(None)
    with pytest.raises(ab.EngineClosed):
        late.result(TIMEOUT)
    is_closing.set()
    assert retried.result(TIMEOUT) == 1
    engine.close()


def test_a_timeout_hurries_a_close_that_has_begun():
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.aclose)
            await anyio.wait_all_tasks_blocked()
            await engine.aclose(timeout=0)

    engine = ab.Engine(threads=1)
    endless = engine.submit(anyio.sleep_forever)
    anyio.run(main)
    assert endless.cancelled()


def test_bad_options_are_refused(engine):
    with pytest.raises(ValueError, match="max_queued"):
        ab.Engine(max_queued=-1)
    with pytest.raises(ValueError, match="timeout"):
        engine.close(timeout=float("nan"))
    assert engine.submit(abs, -1).result(TIMEOUT) == 1
