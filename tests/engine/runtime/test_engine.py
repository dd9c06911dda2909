"""Submitting, nesting, cancelling and closing."""

import asyncio
import contextvars
import dataclasses
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import threadpoolctl

import anabranch as ab
from anabranch.engine.threads.workers import MAX_BLOCKED_WORKERS
from tests.futures.test_future import MyError, Payload, done, failed, throw
from tests.rigs import TIMEOUT, free_for_idle_threads, until_quiet


def meet(engine, parties, fn=None):
    barrier = threading.Barrier(parties, timeout=TIMEOUT)
    wait = barrier.wait if fn is None else fn(barrier.wait)
    return sorted(ab.wait_all([engine.submit(wait) for _ in range(parties)]))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_exactly_that_many_tasks_run_at_once(threads):
    release = threading.Event()
    with ab.Engine(threads=threads) as engine:
        assert meet(engine, threads) == list(range(threads))
        holders = [engine.submit(release.wait, TIMEOUT) for _ in range(threads)]
        with pytest.raises(TimeoutError):
            engine.submit(int).wait(0.02)
        release.set()
    assert all(ab.wait_all(holders))


def test_bad_arguments_are_named(engine):
    with pytest.raises(ValueError, match="threads must be"):
        ab.Engine(threads=0)
    with pytest.raises(TypeError, match="needs a function"):
        engine.submit(3)
    with pytest.raises(TypeError, match="expected a Graph, got function"):
        engine.compile(lambda: None)


def test_futures_among_the_arguments_arrive_as_values(engine):
    late, untouched = ab.Future(), [1]
    future = engine.submit(lambda *a, **k: (a, k), [late, (done(2),)], untouched, fn={"k": late})
    late.set_result(1)
    args, kwargs = future.wait(TIMEOUT)
    assert (args, kwargs) == (([1, (2,)], [1]), {"fn": {"k": 1}})
    assert args[1] is untouched


def test_a_failed_dependency_fails_its_dependants_without_a_call_and_no_others(engine):
    error, calls = MyError(), []
    dependant = engine.submit(calls.append, [ab.Future(), failed(error)])
    with pytest.raises(MyError) as caught:
        engine.submit(calls.append, dependant).wait(TIMEOUT)
    assert (caught.value, calls, engine.submit(abs, -1).wait(TIMEOUT)) == (error, [], 1)


def test_a_long_line_of_dependent_submits(engine):
    future = head = ab.Future()
    for _ in range(5000):
        future = engine.submit(lambda n: n + 1, future)
    head.set_result(0)
    assert future.wait(TIMEOUT) == 5000


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration])
@pytest.mark.parametrize("argument", [None, "future"])
def test_any_base_exception_completes_its_future_and_costs_no_worker(engine, kind, argument):
    graph = ab.Graph()
    graph.output(graph.call(lambda x: throw(kind()), graph.input("x")))
    given = argument and done(None)
    for future in (engine.submit(lambda x: throw(kind()), given), engine.compile(graph).submit(1)):
        next(ab.as_completed([future], TIMEOUT))
        assert type(future.exception()) is kind
    assert meet(engine, 4) == [0, 1, 2, 3]


def test_work_runs_in_its_submitters_context(engine):
    variable = contextvars.ContextVar("variable", default="unset")
    graph = ab.Graph()
    graph.output(graph.call(variable.get), graph.call(variable.set, "leaked"))
    program = engine.compile(graph)

    async def get():
        return variable.get()

    def submit():
        variable.set("submitter")
        return [engine.submit(variable.get), engine.submit(get), program.submit()]

    plain, coroutine, (in_graph, _) = ab.wait_all(contextvars.copy_context().run(submit))
    assert [plain, coroutine, in_graph] == ["submitter"] * 3
    assert engine.submit(variable.get).wait() == "unset"


def test_a_returned_future_and_a_coroutine_hold_no_thread():
    with ab.Engine(threads=1) as engine:
        gate = ab.Future()

        async def wait():
            return await gate + 1

        waiting = [engine.submit(lambda: gate), engine.submit(wait)]
        engine.submit(gate.set_result, 1)
        assert ab.wait_all(waiting, TIMEOUT) == [1, 2]


async def test_a_coroutine_runs_on_its_submitters_loop(engine):
    async def loop():
        return asyncio.get_running_loop()

    assert await engine.submit(loop) is asyncio.get_running_loop()
    assert await engine.submit(lambda: engine.submit(loop)) is asyncio.get_running_loop()


def test_blocking_tasks_run_outside_the_budget_of_cores():
    with ab.Engine(threads=1) as engine:
        assert meet(engine, 20, lambda wait: ab.task(wait, blocking=True)) == list(range(20))


def test_an_ordered_task_takes_calls_in_submission_order(engine):
    seen, late = [], ab.Future()
    record = ab.task(seen.append, ordered=True)
    futures = [engine.submit(record, late), *(engine.submit(record, n) for n in range(1, 50))]
    futures.pop(10).cancel()
    engine.submit(record, failed(MyError())).then(ab.Future.exception)
    futures.append(engine.submit(record, 50))
    until_quiet(engine)
    assert seen == []
    late.set_result(0)
    ab.wait_all(futures, TIMEOUT)
    assert seen == [n for n in range(51) if n != 10]


# Nested waits


@pytest.mark.parametrize("threads", [1, 2])
def test_tasks_that_wait_for_tasks_never_starve_the_pool(threads):
    with ab.Engine(threads=threads) as engine:

        def fibonacci(n):
            return n if n < 2 else sum(ab.wait_all(engine.submit(fibonacci, n - k) for k in (1, 2)))

        assert engine.submit(fibonacci, 14).wait(60) == 377
        many = [engine.submit(lambda n: engine.submit(abs, -n).wait(), n) for n in range(1000)]
        assert ab.wait_all(many, 60) == list(range(1000))


def test_a_waiting_worker_runs_nothing_inline_and_its_stand_in_retires():
    with ab.Engine(threads=1) as engine:
        inner = engine.submit(
            lambda: (engine.submit(threading.current_thread).wait(), threading.current_thread())
        )
        stand_in, waiter = inner.wait(TIMEOUT)
        assert stand_in is not waiter
        until_quiet(engine)
        assert engine.submit(lambda: engine.work_scheduler.workers._available).wait(TIMEOUT) <= 2


def test_past_the_limit_of_blocked_workers_a_wait_raises():
    with ab.Engine(threads=2) as engine:

        def nest(depth):
            return depth and engine.submit(nest, depth - 1).wait()

        assert engine.submit(nest, MAX_BLOCKED_WORKERS).wait(60) == 0
        with pytest.raises(ab.Overloaded, match=f"{MAX_BLOCKED_WORKERS} workers"):
            engine.submit(nest, MAX_BLOCKED_WORKERS + 5).wait(60)
        assert meet(engine, 2) == [0, 1]


@pytest.mark.parametrize("wait", ["directly", "through a task", "by returning it", "in a graph"])
def test_waiting_on_oneself_raises(engine, wait):
    own = ab.Future()
    fn = {
        "through a task": lambda: engine.submit(int, own.wait()[0]).wait(TIMEOUT),
        "by returning it": lambda: own.wait()[0],
    }.get(wait, lambda: own.wait()[0].wait(TIMEOUT))
    graph = ab.Graph()
    graph.output(graph.call(fn))
    future = engine.compile(graph).submit() if wait == "in a graph" else engine.submit(fn)
    own.set_result([future])
    with pytest.raises(RuntimeError, match="its own future"):
        future.wait(TIMEOUT)


# Cancelling


async def test_everyone_sees_at_once_that_a_queued_task_was_cancelled():
    release, calls = threading.Event(), []
    async with ab.Engine(threads=1) as engine:
        engine.submit(release.wait, TIMEOUT)
        queued = engine.submit(calls.append, 1)
        watchers = [queued, ab.collect_all([queued]), ab.collect_any([queued])]
        assert queued.cancel()
        for watcher in watchers:
            assert isinstance(watcher.exception(), ab.FutureCancelled)
        with pytest.raises(ab.FutureCancelled):
            await queued
        release.set()
    assert calls == []


def test_a_cancelled_task_can_notice_and_keeps_its_worker_until_it_returns():
    started, release, seen = threading.Event(), threading.Event(), []

    def work():
        seen.append(ab.stop_requested())
        started.set()
        release.wait(TIMEOUT)
        seen.append(ab.stop_requested())

    with ab.Engine(threads=1) as engine:
        running = engine.submit(work)
        dependant, later = engine.submit(seen.append, running), engine.submit(ab.stop_requested)
        assert started.wait(TIMEOUT)
        assert running.cancel()
        assert not later.done()
        release.set()
    assert (seen, later.value(), ab.stop_requested()) == ([False, True], False, False)
    assert isinstance(dependant.exception(), ab.FutureCancelled)


def test_cancelling_leaves_inputs_running_and_lets_go_of_them(engine):
    source = ab.Future()
    futures = [engine.submit(int, source), engine.submit(lambda: source)]
    until_quiet(engine)
    for future in futures:
        future.cancel()
    until_quiet(engine)
    assert (source.done(), source.done_listeners, engine.work_scheduler.pending) == (False, {}, {})


@pytest.mark.parametrize("fails", [False, True])
def test_finished_work_retains_nothing_even_without_the_collector(engine, fails):
    def work(payload):
        if fails:
            raise MyError
        return payload

    graph = ab.Graph()
    graph.output(graph.call(work, graph.input("x")))
    starts = [engine.compile(graph).submit, lambda x: engine.submit(work, x)]
    starts.append(lambda x: engine.submit(work, done(x)))
    gc.disable()
    try:
        for start in starts:
            payload = Payload()
            future, alive = start(payload), weakref.ref(payload)
            until_quiet(engine)
            assert (future.exception() is not None) == fails
            del future, payload
            free_for_idle_threads()
            assert alive() is None
    finally:
        gc.enable()


# Closing


def test_close_finishes_what_it_can_and_ends_every_future():
    never, threads = ab.Future(), set(threading.enumerate())
    with ab.Engine(threads=2) as engine:
        program = engine.compile(ab.trace(np.negative, np.ones(1)))
        finishing = [engine.submit(lambda: engine.submit(abs, -1).wait()) for _ in range(50)]
        finishing += [engine.submit(asyncio.sleep, 0.01, 1), engine.submit(int, finishing[-1])]
        stranded = [engine.submit(int, never), engine.submit(lambda: never), program.submit(never)]
    assert [future.value() for future in finishing] == [1] * 52
    assert all(isinstance(future.exception(), ab.EngineClosed) for future in stranded)
    assert not never.done()
    assert not [t for t in set(threading.enumerate()) - threads if t.name == "anabranch-worker"]
    for late in (lambda: engine.submit(int), lambda: program(np.ones(1))):
        with pytest.raises(ab.EngineClosed):
            late()
    engine.close()


def test_leaving_the_block_by_an_error_cancels_the_work():
    started = threading.Event()

    def until_stopped():
        started.set()
        while not ab.stop_requested():
            started.wait()

    with pytest.raises(MyError), ab.Engine(threads=1) as engine:
        futures = [engine.submit(until_stopped), engine.submit(int)]
        started.wait(TIMEOUT)
        raise MyError
    assert all(future.cancelled() for future in futures)


def test_a_task_may_close_its_own_engine(engine):
    assert engine.submit(engine.close).wait(TIMEOUT) is None


async def test_async_with_lets_coroutines_finish_and_plain_with_does_not_deadlock():
    async def start_and_stay():
        started.set_result(None)
        await asyncio.Event().wait()

    async with ab.Engine() as engine:
        finished = engine.submit(asyncio.sleep, 0.01, "slept")
    with ab.Engine() as engine:
        started = ab.Future()
        blocked = engine.submit(start_and_stay)
        await started
        moved = engine.submit(asyncio.sleep, 0.01, "slept")
    assert finished.value() == moved.value() == "slept"
    assert isinstance(blocked.exception(), ab.EngineClosed)
    await asyncio.sleep(0)


def test_a_dropped_engine_finishes_its_work_and_ends_its_threads():
    engine, gate = ab.Engine(threads=2), ab.Future()
    future = engine.submit(lambda _: threading.current_thread(), gate)
    del engine
    gate.set_result(None)
    worker = future.wait(TIMEOUT)
    worker.join(TIMEOUT)
    assert not worker.is_alive()


@pytest.mark.parametrize("manage_blas", [True, False])
def test_workers_and_blas_share_the_cores_and_the_limit_is_restored(manage_blas):
    def blas_threads():
        return [
            i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"
        ]

    before, barrier = blas_threads(), threading.Barrier(64, timeout=TIMEOUT)

    def observe():
        barrier.wait()
        seen = blas_threads()
        barrier.wait()
        return seen

    with ab.Engine(32, manage_blas) as one, ab.Engine(32, manage_blas) as other:
        futures = [engine.submit(observe) for engine in (one, other) for _ in range(32)]
        assert ab.wait_all(futures) == [[1] * len(before) if manage_blas else before] * 64
    assert blas_threads() == before


def test_a_job_that_resumes_at_once_can_enter_its_context(engine):
    assert ab.wait_all([engine.submit(ab.Lazy, time.sleep, 0) for _ in range(300)]) == [None] * 300


def test_an_error_that_refuses_attributes_still_arrives(engine):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        pass

    graph = ab.Graph()
    graph.output(graph.call(lambda: throw(FrozenError())))
    for future in (engine.submit(lambda: throw(FrozenError())), engine.compile(graph).submit()):
        assert isinstance(ab.gather([future], True).wait(TIMEOUT)[0], FrozenError)


@pytest.mark.parametrize("first", [ab.collect_any, lambda futures: next(ab.as_completed(futures))])
def test_many_tasks_may_each_wait_for_the_first_of_their_subtasks(first):
    with ab.Engine(threads=1) as engine:
        start = threading.Event()
        engine.submit(start.wait, TIMEOUT)
        outer = [engine.submit(lambda: first([engine.submit(int)]).wait()) for _ in range(400)]
        start.set()
        assert ab.wait_all(outer, 60) == [0] * 400


async def test_a_coroutine_or_an_ordered_task_cannot_wait_for_itself(engine):
    async def selfish():
        return await ab.gather([own])

    again = ab.task(lambda nested: nested or engine.submit(again, True).wait(TIMEOUT), ordered=True)
    own = engine.submit(selfish)
    for future in (own, engine.submit(again, False)):
        with pytest.raises(RuntimeError, match="its own future"):
            await future


async def test_a_cancelled_coroutine_keeps_its_turn_until_it_has_cleaned_up():
    steps, started = [], ab.Future()

    @ab.task(ordered=True)
    async def call(n):
        steps.append(("in", n))
        try:
            if started.try_set_result(None):
                await ab.Future()
        finally:
            for _ in range(100):
                await asyncio.sleep(0)
            steps.append(("out", n))

    async with ab.Engine() as engine:
        first, _ = engine.submit(call, 0), engine.submit(call, 1)
        await started
        first.cancel()
    assert steps == [("in", 0), ("out", 0), ("in", 1), ("out", 1)]


@pytest.mark.parametrize("cancel", [False, True])
def test_closing_ends_all_futures_before_it_runs_a_callback(cancel):
    engine, never = ab.Engine(), ab.Future()
    one, other = engine.submit(int, never), engine.submit(int, never)
    child = one.then(lambda _: engine.close() or other.done())
    engine.close(cancel)
    assert child.value()


def test_close_gives_up_a_coroutine_whose_loop_has_stopped():
    async def submit():
        return [engine.submit(asyncio.sleep, 1000)]

    with asyncio.Runner() as runner, ab.Engine() as engine:
        (future,) = runner.run(submit())
    assert isinstance(future.exception(), ab.EngineClosed)


class Meter:
    @ab.task(device="sim:1", ordered=True)
    def where(self, x):
        return str(ab.current_device()), threading.current_thread().name

    @ab.task(blocking=True, mutates=[1])
    def clear(self, x):
        x[:] = 0
        return threading.current_thread().name


def test_the_bound_method_of_a_task_keeps_its_options(engine):
    meter = Meter()
    assert engine.submit(meter.where, 1).result(TIMEOUT)[0] == "sim:1"
    assert engine.submit(meter.clear, np.ones(1)).result(TIMEOUT).startswith("anabranch-io")

    graph = ab.Graph()
    x = graph.input("x")
    graph.output(graph.call(meter.where, 1), graph.call(meter.clear, x))
    program = engine.compile(graph)
    assert program(np.ones(2))[0][0] == "sim:1"
    with pytest.raises(ab.InputError, match="writ"):
        program(np.broadcast_to(1.0, 2))
