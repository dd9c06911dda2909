"""When batches start, and what failing, cancelling, overload and closing do to requests."""

import asyncio
import contextvars
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import Runnable
from tests.engine.serving.batching import NEVER, Spy, assert_same, numbered, results, spied
from tests.rigs import TIMEOUT, until_quiet

pytestmark = pytest.mark.usefixtures("past_the_checks")

ROW = np.ones((1, 3))
EXAMPLE = np.ones((2, 3))


def double(x):
    return x * 2


@ab.task
def refuse_negatives(x):
    if (x < 0).any():
        raise KeyError(f"found {x.min()}")
    return x * 2


def test_an_idle_program_starts_a_lone_request_at_once(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher = ab.Batcher(program, max_size=8, max_delay=NEVER, max_queued=0)
    for x in numbered(*[(1, 3)] * 50):
        assert_same(batcher.submit(x=x).result(TIMEOUT), x * 2)
    assert spy.shapes[1:] == [(1, 3)] * 50


def test_requests_that_met_a_busy_program_run_together_once_it_is_idle(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, requests = ab.Batcher(program, 8, NEVER), numbered((1, 3), (3, 3), (0, 3), (2, 3))
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(x) for x in requests]
    assert_same(results(futures), [x * 2 for x in requests])
    assert spy.shapes == [(6, 3)]


def test_a_full_batch_starts_while_the_program_is_busy_and_never_exceeds_max_size(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, requests = ab.Batcher(program, 4, NEVER), numbered((2, 3), (1, 3), (2, 3), (2, 3))
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(x) for x in requests]
        assert {spy.next_batch(), spy.next_batch()} == {(3, 3), (4, 3)}
    assert_same(results(futures), [x * 2 for x in requests])


def test_max_delay_ends_the_wait_for_a_busy_program(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher = ab.Batcher(program, 8, max_delay=0.01)
    with spy.busy(batcher, ROW):
        for rows in (2, 3):
            batcher.submit(np.ones((rows, 3)))
            assert spy.next_batch() == (rows, 3)


def test_a_batch_that_could_only_queue_keeps_growing(engine):
    spy, program = spied(engine, double, EXAMPLE, max_in_flight=1, max_queued=0)
    batcher, requests = ab.Batcher(program, 4, max_delay=0), numbered(*[(1, 3)] * 7)
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(x) for x in requests]
    assert_same(results(futures), [x * 2 for x in requests])
    assert spy.shapes == [(4, 3), (3, 3)]


@pytest.mark.parametrize("max_size", [1, 8])
def test_requests_past_max_queued_fail_at_once_and_a_cancel_makes_room(engine, max_size):
    spy, program = spied(engine, double, EXAMPLE)
    batcher = ab.Batcher(program, max_size, NEVER, max_queued=2)
    with spy.busy(batcher, ROW):
        kept, dropped, refused = (batcher.submit(ROW) for _ in range(3))
        assert isinstance(refused.exception(), ab.Overloaded)
        dropped.cancel()
        late = batcher.submit(ROW)
    assert_same(results([kept, late]), [ROW * 2] * 2)


def test_a_failed_batch_is_retried_singly(engine, logged):
    spy, program = spied(engine, refuse_negatives, EXAMPLE)
    batcher = ab.Batcher(program, 8, NEVER)
    with spy.busy(batcher, ROW):
        good, bad, worse, other = (batcher.submit(ROW * n) for n in (1, -1, -2, 2))
    assert_same(results([good, other]), [ROW * 2, ROW * 4])
    for future, own_row in [(bad, "-1.0"), (worse, "-2.0")]:
        with pytest.raises(KeyError, match=own_row) as caught:
            future.result(TIMEOUT)
        assert caught.value.__context__ is None
    assert spy.shapes == [(4, 3), *[(1, 3)] * 4]
    assert not logged()


@pytest.mark.parametrize("error", [SystemExit, StopIteration])
def test_any_error_of_a_run_reaches_its_request(engine, error):
    def fail(x):
        raise error

    graph = ab.Graph()
    graph.output(graph.call(fail, graph.input("x")))
    batcher = ab.Batcher(engine.compile(graph), 4, NEVER)
    for future in [batcher.submit(ROW) for _ in range(3)]:
        with pytest.raises(error):
            future.result(TIMEOUT)


def test_a_wrong_input_is_refused_before_it_joins_a_batch(engine):
    spy, program = spied(engine, np.add, EXAMPLE, EXAMPLE)
    batcher = ab.Batcher(program, 8, NEVER)
    with spy.busy(batcher, ROW, ROW):
        futures = [batcher.submit(ROW, y=[[1, 2, 3]])]
        with pytest.raises(ab.InputError, match="axis 1 must have the size 3"):
            batcher.submit(ROW, np.ones((1, 4)))
        with pytest.raises(ab.InputError, match="input 'x' has 1, input 'y' has 2"):
            batcher.submit(ROW, EXAMPLE)
        with pytest.raises(ab.InputError, match="'y' is missing"):
            batcher.submit(ROW)
        futures.append(batcher.submit(ROW, ROW))
    assert_same(results(futures), [np.array([[2.0, 3, 4]]), ROW * 2])
    assert spy.shapes == [(2, 3)]


async def test_a_cancelled_request_leaves_the_queue_or_its_batch_and_harms_no_other(engine, logged):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, requests = ab.Batcher(program, 3, NEVER), numbered(*[(1, 3)] * 4)
    with spy.busy(batcher, ROW):
        tasks = [asyncio.create_task(batcher.run(requests[0]))]
        await asyncio.sleep(0)
        tasks[0].cancel()
        tasks += [asyncio.create_task(batcher.run(x)) for x in requests[1:]]
        await asyncio.sleep(0)
        assert spy.next_batch() == (3, 3)
        tasks[2].cancel()
        await asyncio.wait([tasks[0], tasks[2]])
    assert_same([await tasks[1], await tasks[3]], [requests[1] * 2, requests[3] * 2])
    assert spy.shapes == [(3, 3)]
    assert not logged()


def test_a_batch_that_nobody_wants_is_stopped(engine):
    started, stopped = threading.Event(), threading.Event()

    def run_until_stopped(x):
        started.set()
        while not ab.stop_requested():
            time.sleep(0.001)
        stopped.set()

    graph = ab.Graph()
    graph.output(graph.call(run_until_stopped, graph.input("x")))
    future = ab.Batcher(engine.compile(graph), 2, NEVER).submit(ROW)
    assert started.wait(TIMEOUT)
    future.cancel()
    assert stopped.wait(TIMEOUT)


def test_a_slow_callback_of_one_request_delays_no_other(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, other_has_heard = ab.Batcher(program, 8, NEVER), threading.Event()

    async def main():
        with spy.busy(batcher, ROW):
            slow = batcher.submit(ROW).then(lambda _: other_has_heard.wait(TIMEOUT))
            other = asyncio.create_task(batcher.run(ROW))
            await asyncio.sleep(0)
        await other
        other_has_heard.set()
        return await slow

    assert asyncio.run(main())


def test_futures_as_inputs_hold_up_only_their_own_request(engine):
    _, program = spied(engine, double, EXAMPLE)
    batcher = ab.Batcher(program, 8, NEVER)
    late, failing, wrong, never = (ab.Future() for _ in range(4))
    futures = [batcher.submit(source) for source in (late, failing, wrong, never)]
    assert_same(batcher.submit(ab.Lazy(np.ones, (1, 3))).result(TIMEOUT), ROW * 2)
    late.set_result(ROW * 5)
    failing.set_exception(KeyError("upstream"))
    wrong.set_result("text")
    assert_same(futures[0].result(TIMEOUT), ROW * 10)
    with pytest.raises(KeyError, match="upstream"):
        futures[1].result(TIMEOUT)
    with pytest.raises(ab.InputError, match="input 'x'"):
        futures[2].result(TIMEOUT)
    assert futures[3].cancel()
    until_quiet(engine)
    assert not never.done()
    assert not never.done_listeners
    assert not engine.work_scheduler.pending


def test_loops_and_threads_share_one_batch(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, requests = ab.Batcher(program, 4, NEVER), numbered(*[(1, 3)] * 4)
    uvloop = pytest.importorskip("uvloop")
    callers = [
        lambda x: asyncio.run(batcher.run(x)),
        lambda x: uvloop.run(batcher.run(x)),
        lambda x: anyio.run(batcher.run, x, backend="trio"),
        lambda x: batcher.submit(x).result(TIMEOUT),
    ]
    with ThreadPoolExecutor(4) as threads, spy.busy(batcher, ROW):
        futures = [threads.submit(call, x) for call, x in zip(callers, requests, strict=True)]
        assert spy.next_batch() == (4, 3)
    assert_same(results(futures), [x * 2 for x in requests])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_loop_that_gives_up_and_ends_strands_nobody(engine, backend):
    spy, program = spied(engine, double, EXAMPLE)
    batcher, others = ab.Batcher(program, 8, NEVER), []

    async def impatient():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batcher.run, EXAMPLE)
            await anyio.wait_all_tasks_blocked()
            others.append(batcher.submit(ROW))
            tasks.cancel_scope.cancel()

    with spy.busy(batcher, ROW):
        anyio.run(impatient, backend=backend)
    assert_same(results(others), [ROW * 2])
    assert spy.shapes == [(1, 3)]


def test_a_batch_runs_in_no_requests_context(engine):
    user, seen = contextvars.ContextVar("user", default=None), []
    graph = ab.Graph()
    graph.output(graph.call(lambda x: seen.append(user.get()) or x, graph.input("x")))
    batcher = ab.Batcher(engine.compile(graph), 8, NEVER)
    user.set("somebody")
    results([batcher.submit(ROW) for _ in range(5)])
    assert set(seen) == {None}


def test_closing_the_engine_finishes_the_requests_that_wait():
    engine = ab.Engine(threads=2)
    spy, program = spied(engine, refuse_negatives, EXAMPLE, max_in_flight=1)
    batcher = ab.Batcher(program, 2, NEVER)
    with spy.busy(batcher, ROW):
        bad, stranded = batcher.submit(-ROW), batcher.submit(ab.Future())
        futures = [batcher.submit(ROW) for _ in range(5)]
        closed = engine.work_scheduler.close(cancel=False)
        with pytest.raises(ab.EngineClosed):
            batcher.submit(ROW)
    closed.result(TIMEOUT)
    assert_same([future.value() for future in futures], [ROW * 2] * 5)
    assert isinstance(bad.exception(), KeyError)
    assert isinstance(stranded.exception(), ab.EngineClosed)


def test_closing_with_cancel_ends_every_request(engine):
    spy, program = spied(engine, double, EXAMPLE)
    batcher = ab.Batcher(program, 2, NEVER)
    with spy.busy(batcher, ROW) as first:
        futures = [first, *(batcher.submit(ROW) for _ in range(3))]
        closed = engine.work_scheduler.close(cancel=True)
        assert all(future.cancelled() for future in futures)
    closed.result(TIMEOUT)


def test_an_answered_request_keeps_no_inputs_and_a_dropped_batcher_is_freed(engine):
    batcher = ab.Batcher(spied(engine, double, EXAMPLE)[1], 4, NEVER)
    requests = numbered(*[(1, 3)] * 6)
    futures = [batcher.submit(x) for x in requests]
    results(futures)
    inputs = [weakref.ref(x) for x in requests]
    del requests
    until_quiet(engine)
    gc.collect()
    assert not any(reference() is not None for reference in inputs)
    dropped = weakref.ref(batcher)
    del batcher, futures
    assert dropped() is None


def test_a_device_fault_fails_the_requests_and_the_batcher_outlives_it(engine):
    batcher = ab.Batcher(spied(engine, double, EXAMPLE, device="sim:0")[1], 2, NEVER)
    with ab.testing.hold("sim:0"):
        futures = [batcher.submit(ROW) for _ in range(4)]
        until_quiet(engine)
        with ab.testing.inject_fault("sim:0", OSError("fell off the bus")):
            errors = ab.gather(futures, return_exceptions=True).result(TIMEOUT)
    assert all("fell off the bus" in str(error) for error in errors)
    assert_same(ab.to_host(batcher.submit(ROW).result(TIMEOUT)), ROW * 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_batch():
    script = """
import os, numpy as np, anabranch as ab
held, graph = ab.Future(), ab.Graph()
graph.output(graph.call(lambda x: x if x.any() else held, graph.input("x")))
batcher = ab.Batcher(ab.Engine().compile(graph), 8, float("inf"))
batcher.submit(np.zeros(1))
if not (pid := os.fork()):
    print(batcher.submit(np.ones(1)).result(10), flush=True)
    os._exit(0)
os.waitpid(pid, 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.]\n"


def test_a_program_that_runs_elsewhere():
    spy = Spy()
    graph = ab.trace(lambda x: spy(x) * 2, EXAMPLE, dynamic={"x": [0, 1]})

    class Remote(Runnable):
        def interface(self):
            return Interface.of_graph(graph)

        def submit(self, *inputs):
            return ab.as_future(threads.submit(ab.interpret, graph, *inputs))

    with ThreadPoolExecutor(2) as threads:
        batcher, requests = ab.Batcher(Remote(), 8, NEVER, {"x": 0}), numbered((1, 2), (2, 5))
        batcher.submit(requests[0]).result(TIMEOUT)  # It shows how long that one's answer is.
        with spy.busy(batcher, ROW):
            futures = [batcher.submit(x) for x in requests]
        assert_same(results(futures), [x * 2 for x in requests])
    assert spy.shapes == [(3, 5)]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_many_threads_with_bad_and_cancelled_requests(engine, device, logged):
    _, program = spied(engine, refuse_negatives, EXAMPLE, dynamic=(0, 1), device=device)
    batcher = ab.Batcher(program, 6, 0.001, pad={"x": 0})

    def client(seed):
        rng = np.random.default_rng(seed)
        for _ in range(8):
            requests = [rng.random(rng.integers(1, 5, 2)) - (rng.random() < 0.1) for _ in range(5)]
            futures = [batcher.submit(ab.to_device(x, device)) for x in requests]
            futures.pop().cancel()
            for x, future in zip(requests, futures, strict=False):
                if x.min() < 0:
                    with pytest.raises(KeyError):
                        future.result(TIMEOUT)
                else:
                    assert_same(ab.to_host(future.result(TIMEOUT)), x * 2)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client, range(4)))
    engine.close()
    queue = batcher._runner.queue
    assert not (
        queue._waiting or queue._order or queue._buckets or queue._running or queue._batch_of
    )
    assert not (batcher._runner._runs or batcher._runner.uncounted or engine.work_scheduler.pending)
    assert all(isinstance(error, KeyError) for error in logged())  # Failed, then cancelled unread.


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": 2.0},
        {"max_delay": -1},
        {"max_delay": np.nan},
        {"max_delay": None},
        {"max_queued": -1},
        {"pad": 0},
        {"pad_side": "top"},
    ],
)
def test_a_wrong_option_is_named(engine, options):
    program = spied(engine, double, EXAMPLE)[1]
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ab.Batcher(program, **{"max_size": 4, "max_delay": 0} | options)
