"""Pipelines on accelerators: overlap, depth counted in events, state, and the caller's streams."""

import itertools
import queue
import threading

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import SIZE, TIMEOUT, until_quiet


def same(x):
    return x


def batches(count):
    return (np.full(SIZE, n, np.float32) for n in range(count))


def consume(engine, results):
    """The results as they come, from a consumer on another thread."""
    arrivals = queue.Queue()
    engine.submit(ab.task(lambda: [arrivals.put(ab.to_host(x)) for x in results], blocking=True))
    return arrivals


def test_transfers_overlap_with_compute(engine, rig):
    """While item 1's kernel is held, item 0 is downloaded and item 2 is uploaded."""
    busy, uploads, computed = ab.Stream(rig.device), queue.Queue(), itertools.count()
    first_may_leave = ab.Future([])

    @ab.task(device=rig.device)
    def upload(x):
        uploads.put(ab.current_stream().record())
        return x

    @ab.task(device=rig.device, ordered=True)
    def compute(x):
        if next(computed) == 1:
            ab.current_stream().wait(busy.record())
            first_may_leave.set_result(None)
        return x + 1

    def source():
        items = batches(3)
        yield from itertools.islice(items, 2)
        first_may_leave.wait(TIMEOUT)
        yield from items

    stages = [upload, compute, lambda x: (x, first_may_leave), ab.task(lambda x: x[0], "cpu")]
    with rig.stall(busy):
        arrivals = consume(engine, ab.Pipeline(engine, stages).map(source()))
        assert rig.read(arrivals.get(timeout=TIMEOUT)) == 1
        for _ in range(3):
            uploads.get(timeout=TIMEOUT).synchronize(TIMEOUT)
        assert arrivals.empty()
    assert [rig.read(arrivals.get(timeout=TIMEOUT)) for _ in range(2)] == [2, 3]


def test_depth_counts_work_until_its_events_fire(engine, rig):
    first, second = [], threading.Semaphore(0)
    stages = [
        ab.task(lambda x: first.append(1) or x + 1, rig.device),
        ab.Pipeline.stage(ab.task(lambda x: second.release() or x * 2, rig.device), depth=8),
    ]
    with rig.stall():
        arrivals = consume(engine, ab.Pipeline(engine, stages, depth=2).map(batches(6)))
        # The host runs ahead: the second stage is queued behind kernels that have not run.
        assert all(second.acquire(timeout=TIMEOUT) for _ in range(2))
        until_quiet(engine)
        assert len(first) == 2
        assert arrivals.empty()
    assert [rig.read(arrivals.get(timeout=TIMEOUT)) for _ in range(6)] == [2, 4, 6, 8, 10, 12]


def test_a_busy_device_does_not_hold_up_the_one_before_it(engine, rig):
    done_elsewhere = queue.Queue()

    @ab.task(device=rig.other)
    def first(x):
        y = x + 1
        done_elsewhere.put(ab.current_stream().record())
        return y

    pipeline = ab.Pipeline(engine, [first, ab.task(lambda x: x * 2, rig.device)])
    with rig.stall():
        arrivals = consume(engine, pipeline.map(batches(5)))
        for _ in range(4):
            done_elsewhere.get(timeout=TIMEOUT).synchronize(TIMEOUT)
        assert arrivals.empty()
    assert [rig.read(arrivals.get(timeout=TIMEOUT)) for _ in range(5)] == [2, 4, 6, 8, 10]


def test_parts_of_a_result_are_ordered_after_its_kernels(engine, rig):
    def pair(x):
        rig.lag()
        return {"b": x + 1, "a": x * 2}

    x = np.zeros(SIZE, np.float32)
    subtract = engine.compile(ab.trace(lambda a, b: a - b, x, x), device=rig.device)
    pipeline = ab.Pipeline(engine, [ab.task(pair, rig.device), subtract, lambda x: x + 1])
    with ab.Stream(rig.device):
        assert [rig.read(x) for x in pipeline.map(batches(6))] == list(range(6))


def test_state_on_a_device_is_flushed_there(engine, rig):
    held = []

    def delay(x):
        rig.lag()
        held.append(x + 1)
        return held.pop(0) if len(held) > 1 else ab.Pipeline.SKIP

    for stages in (
        [ab.Pipeline.stage(ab.task(delay, rig.device), flush=lambda: held.pop() * 2)],
        [ab.task(same, rig.device), ab.Pipeline.stage(delay, flush=lambda: held.pop() * 2)],
    ):
        results = ab.Pipeline(engine, stages, depth=3).map(batches(5))
        assert list(map(rig.read, results)) == [1, 2, 3, 4, 10]


def test_the_source_and_the_stages_follow_the_callers_stream(engine, rig):
    with ab.Stream(rig.device):
        rig.lag()
        weights, made = rig.full(10), [rig.full(n) for n in range(4)]
        pipeline = ab.Pipeline(engine, [same, lambda x: x + weights * rig.full(1)])
        for source in (made, (x * rig.full(1) for x in made)):
            assert list(map(rig.read, pipeline.map(source))) == [10, 11, 12, 13]
        where = ab.Pipeline(engine, [same, lambda _: ab.current_device()]).map(range(4))
        assert set(where) == {rig.device}


async def test_an_async_source_makes_its_items_on_a_stream_of_its_own(engine, rig):
    async def source():
        for n in range(4):
            future = ab.Future()
            with ab.Stream(rig.device):
                rig.lag()
                future.set_result(rig.full(n))
            yield future

    results = ab.Pipeline(engine, [lambda x: x + 1]).map(source())
    assert [rig.read(x) async for x in results] == [1, 2, 3, 4]


def test_placement_maps_graphs_and_tasks(engine, rig):
    def negate(x):
        with ab.on_device("cuda:5"):
            return -x

    where = ab.task(lambda x: (x, ab.current_device()), "cuda:6")
    stages = [ab.trace(negate, np.zeros(SIZE, np.float32)), where]
    placement = {"cuda:5": rig.device, "cuda:6": rig.device}
    results = ab.Pipeline(engine, stages, placement=placement).map(batches(2))
    assert [(rig.read(x), device) for x, device in results] == [(0, rig.device), (-1, rig.device)]
    assert where.device == ab.Device("cuda:6")


@pytest.mark.parametrize(("result", "expand"), [(1, False), (ab.Pipeline.SKIP, False), ([], True)])
def test_a_fault_in_queued_work_is_not_lost(engine, result, expand):
    called = threading.Event()
    stage = ab.Pipeline.stage(ab.task(lambda x: called.set() or result, "sim:3"), expand=expand)
    results = ab.Pipeline(engine, [stage]).map([0])
    with ab.testing.hold("sim:3"):
        assert isinstance(results._take(None), ab.Future)
        assert called.wait(TIMEOUT)
        until_quiet(engine)
        fault = ab.testing.inject_fault("sim:3", ab.DeviceError("fell off the bus"))
        with fault, pytest.raises(ab.DeviceError, match="off the bus"):
            next(results)
