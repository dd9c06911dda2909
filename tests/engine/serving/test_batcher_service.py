"""A batcher in a service: priorities, statistics, groups, replicas and pipelines."""

import dataclasses
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import device_of
from tests.engine.serving.batching import NEVER, assert_same, numbered, results, spied, until
from tests.rigs import TIMEOUT, until_quiet

pytestmark = pytest.mark.usefixtures("past_the_checks")

ROW = np.ones((1, 3))
EXAMPLE = np.ones((2, 3))


def double(x):
    return x * 2


def submit_at(level, submit, *args):
    with ab.priority(level):
        return submit(*args)


def test_urgent_requests_go_first_and_equal_ones_keep_their_order(engine):
    spy, program = spied(engine, double, EXAMPLE, dynamic=(0, 1), max_in_flight=1)
    batcher = ab.Batcher(program, 2, 0)
    with spy.busy(batcher, ROW):
        futures = [
            submit_at(level, batcher.submit, np.ones((1, length)))
            for length, level in enumerate([0, -1, 1, 0, 2, 1], 1)
        ]
    results(futures)
    assert [length for _, length in spy.shapes] == [5, 3, 6, 1, 4, 2]


def test_a_request_that_urgent_work_waits_for_moves_up(engine):
    spy, program = spied(engine, double, EXAMPLE, dynamic=(0, 1), max_in_flight=1)
    batcher = ab.Batcher(program, 2, NEVER)
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(np.ones((1, length))) for length in (1, 2, 3)]
        futures.append(submit_at(1, engine.submit, double, futures[-1]))
        until(lambda: batcher._runner.queue._order[0].request is futures[2])
    results(futures)
    assert [length for _, length in spy.shapes] == [3, 1, 2]


@pytest.mark.parametrize("way", ["its own", "one that waits behind it", "in parts", "its input"])
def test_a_batch_passes_the_queued_tasks_for_an_urgent_request(way):
    order, started, release = [], threading.Event(), threading.Event()
    with ab.Engine(threads=1) as engine:
        batcher = ab.Batcher(lambda x: order.append("batch") or x, 2, NEVER, engine=engine)
        engine.submit(lambda: started.set() or release.wait(TIMEOUT))
        assert started.wait(TIMEOUT)
        for _ in range(3):
            submit_at(1, engine.submit, order.append, "task")
        x = np.ones((5, 3)) if way == "in parts" else ROW
        if way == "one that waits behind it":
            batcher.submit(ROW)
        urgent = submit_at(2, batcher.submit, engine.submit(x.copy) if way == "its input" else x)
        release.set()
        urgent.result(TIMEOUT)
    assert order[-3:] == ["task"] * 3


def test_statistics(engine, logged):
    spy, program = spied(engine, ab.task(np.linalg.inv), np.eye(2)[None], max_in_flight=1)
    batcher, x = ab.Batcher(program, 8, NEVER, max_queued=4), np.eye(2)[None]
    with spy.busy(batcher, x) as first:
        good, bad, dropped, late, refused = map(batcher.submit, [x, 0 * x, x, ab.Future(), x])
        dropped.cancel()
        assert dataclasses.asdict(batcher.statistics()) == {
            "queued": 3,
            "running": 1,
            "finished": 0,
            "failed": 0,
            "cancelled": 1,
            "refused": 1,
            "bytes_held": 3 * x.nbytes,
            "batches": 1,
            "rows": 1,
        }
    late.cancel()
    ab.gather([first, good, bad, refused], return_exceptions=True).result(TIMEOUT)
    found = batcher.statistics()
    assert isinstance(found, ab.Statistics)
    assert (found.queued, found.running, found.bytes_held) == (0, 0, 0)
    assert (found.finished, found.failed, found.cancelled, found.refused) == (2, 1, 2, 1)
    assert (found.batches, found.rows) == (4, 5)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_group_waits_for_the_code_of_a_cancelled_request(engine, rows):
    started, returned = threading.Event(), []

    def run_until_stopped(x):
        started.set()
        until(ab.stop_requested)
        returned.append(x)

    batcher = ab.Batcher(run_until_stopped, 4, NEVER, engine=engine)
    with engine.group() as group:
        group.add(batcher.submit(np.ones((rows, 3))))
        assert started.wait(TIMEOUT)
        group.cancel()
    assert returned


def test_batches_keep_every_replica_busy(engine):
    devices, requests = ["sim:0", "sim:1"], numbered(*[(1, 3)] * 10)
    graph = ab.trace(double, EXAMPLE, dynamic={"x": [0]})
    batcher = ab.Batcher(engine.compile(graph, devices=devices), 16, NEVER)
    with ab.testing.hold("sim:0"), ab.testing.hold("sim:1"):
        futures = [batcher.submit(x) for x in requests]
        until_quiet(engine)
        assert batcher.statistics().running == 2
    answers = results(futures)
    assert {str(device_of(answer)) for answer in answers[:2]} == set(devices)
    assert_same(ab.to_host(answers), [x * 2 for x in requests])
    assert batcher.statistics().batches >= 4


def test_the_parts_of_a_request_are_shared_among_replicas(engine):
    graph, (x,) = ab.trace(double, EXAMPLE, dynamic={"x": [0]}), numbered((8, 3))
    batcher = ab.Batcher(engine.compile(graph, devices=["sim:0", "sim:1"]), 4, NEVER)
    with ab.testing.hold("sim:0"), ab.testing.hold("sim:1"):
        future = batcher.submit(x)
        until_quiet(engine)
        assert {str(device_of(part.run.value())) for part in future.parts} == {"sim:0", "sim:1"}
    assert_same(ab.to_host(future.result(TIMEOUT)), x * 2)


def test_a_batcher_serves_wherever_a_program_does(engine):
    requests = numbered(*[(1, 3)] * 6)
    for inner in (spied(engine, double, EXAMPLE)[1], double):
        batcher = ab.Batcher(inner, 4, 0.001, engine=engine)
        assert_same(batcher(ROW), ROW * 2)
        answers = ab.Pipeline(engine, [batcher]).map(requests)
        assert_same(list(answers), [x * 2 for x in requests])


def test_the_requests_of_a_closed_program_fail(engine):
    program = spied(engine, double, EXAMPLE)[1]
    batcher = ab.Batcher(program, 4, NEVER)
    program.close()
    for future in [batcher.submit(ROW) for _ in range(3)]:
        with pytest.raises(ab.EngineClosed):
            future.result(TIMEOUT)
