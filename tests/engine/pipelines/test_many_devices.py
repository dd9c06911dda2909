"""Replicas and branches on two devices: sharing work, faults, and a host that runs ahead."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import device_of
from anabranch.devices.fence import Fence
from anabranch.engine.pipelines import calls, items, stages
from tests.rigs import SIZE, TIMEOUT, failed_gpu, hold_gpu, rig_for
from tests.stress.harness import until

P = ab.Pipeline
X = np.zeros(SIZE, np.float32)
UNUSED_VALUES = itertools.count(
    1000.25, 1000
)  # Memory that is read too soon may hold an earlier answer.
download = ab.task(lambda x: x, "cpu")


@pytest.fixture(params=["sim", "cuda"])
def two(request):
    """Two devices, and the means to hold or to fail one."""
    if request.param == "sim":
        hold, error = ab.testing.hold, ab.DeviceError("the device has failed")
        fail = lambda device: ab.testing.inject_fault(device, error)  # noqa: E731
    else:
        pytest.importorskip("cuda_standin")
        hold, fail = hold_gpu, failed_gpu
    rig = rig_for(request.param)
    return SimpleNamespace(devices=[rig.device, rig.other], hold=hold, fail=fail)


def numbered(count):
    return [X + n for n in range(count)]


def number(x):
    return float(np.unique(ab.to_host(x))[0])


def results_of(engine, results):
    """A function that gives so many more, from another thread. An error that is raised is last."""
    arrivals = queue.Queue()

    def consume():
        try:
            for result in results:
                arrivals.put(ab.to_host(result))
        except Exception as error:
            arrivals.put(error)

    engine.submit(ab.task(consume, blocking=True))
    return lambda count: [arrivals.get(timeout=TIMEOUT) for _ in range(count)]


@pytest.mark.parametrize("kind", ["function", "graph"])
def test_replicas_share_the_items_and_give_them_back_in_order(engine, two, kind):
    work = ab.trace(lambda x: x + 1, X) if kind == "graph" else lambda x: x + 1
    results = list(P(engine, [P.stage(work, devices=two.devices)]).map(numbered(12)))
    assert list(map(number, results)) == list(range(1, 13))
    assert set(map(device_of, results)) == set(two.devices)


def test_a_replicated_program_has_depth_items_for_each_replica(engine, two):
    program = engine.compile(ab.trace(lambda x: x + 1, X), devices=two.devices)
    pipeline = P(engine, [program, download])
    with two.hold(two.devices[0]), two.hold(two.devices[1]):
        more = results_of(engine, pipeline.map(numbered(8)))
        until(lambda: pipeline.statistics().stages[0].running == 4)
    assert list(map(number, more(8))) == list(range(1, 9))


def rows(x):
    for row in x:
        yield row + ab.current_device().xp.ones_like(row)


async def rows_later(x):
    for row in rows(x):
        await asyncio.sleep(0)
        yield row


@pytest.mark.parametrize("work", [rows, rows_later, lambda x: x + 1])
def test_replicas_expand_their_items_on_their_own_devices(engine, two, work):
    tables = [np.stack(numbered(3)) + 3 * n for n in range(4)]
    results = list(P(engine, [P.stage(work, devices=two.devices, expand=True)]).map(tables))
    assert list(map(number, results)) == list(range(1, 13))
    assert list(map(device_of, results[::3])) == two.devices * 2


def test_each_replica_works_on_depth_items_at_once(engine):
    together = threading.Barrier(4, timeout=TIMEOUT)

    def where(_):
        together.wait()
        return str(ab.current_device())

    stage = P.stage(where, devices=["cuda:7", "sim:1"])
    results = P(engine, [stage], placement={"cuda:7": "sim:0"}).map(range(8))
    assert Counter(results) == {"sim:0": 4, "sim:1": 4}


def test_an_item_stays_on_its_device_from_stage_to_stage(engine, two):
    def note(item):
        return item[0] + 1, {*item[1], ab.current_device()}

    replicas = [P.stage(note, devices=two.devices, depth=depth) for depth in (3, 1, 2)]
    pipeline = P(engine, [replicas[0], replicas[1], note, P.branch(replicas[2], replicas[1])])
    for ordered in (True, False):
        results = pipeline.map([(x, ()) for x in numbered(16)], ordered=ordered)
        visited = {frozenset(left[1] | right[1]) for left, right in results}
        assert visited == {frozenset([device]) for device in two.devices}


def test_items_that_all_lie_on_one_device_are_shared_out(engine, two):
    together = threading.Barrier(2, timeout=TIMEOUT)
    stage = P.stage(lambda x: together.wait() * 0 or x, devices=two.devices, depth=1)
    results = P(engine, [ab.task(lambda x: x, two.devices[0]), stage]).map(numbered(4))
    assert Counter(map(device_of, results)) == dict.fromkeys(two.devices, 2)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_slow_replica_gets_less_work_and_holds_up_no_other(engine, two, depth):
    slow, given = two.devices[0], []

    def add(x):
        given.append(ab.current_device())
        return x + 1

    pipeline = P(engine, [P.stage(add, devices=two.devices), lambda x: x * 2, download], depth)
    with two.hold(slow):
        more = results_of(engine, pipeline.map(numbered(20), ordered=False))
        results = more(20 - depth)
    assert sorted(map(number, results + more(depth))) == list(range(2, 42, 2))
    assert given.count(slow) == depth


def test_a_failed_replica_fails_what_it_had_and_gets_no_more(engine, two):
    bad, given = two.devices[0], []

    def add(x):
        given.append(ab.current_device())
        return x + 1

    pipeline = P(engine, [P.stage(add, devices=two.devices), download])
    with contextlib.ExitStack() as afterwards:
        with two.hold(bad):
            more = results_of(engine, pipeline.map(numbered(16), return_exceptions=True))
            until(lambda: given.count(bad) == 2)
            afterwards.enter_context(two.fail(bad))
        results = more(16)
    lost = [n for n, result in enumerate(results) if isinstance(result, ab.DeviceError)]
    assert (lost, given.count(bad)) == ([0, 2], 2)
    assert all(number(result) == n + 1 for n, result in enumerate(results) if n not in lost)


def test_with_no_replica_left_each_item_fails(engine, two):
    pipeline = P(engine, [P.stage(lambda x: x + 1, devices=two.devices[:1] * 2)])
    with two.fail(two.devices[0]):
        results = list(pipeline.map(numbered(6), return_exceptions=True))
    assert [type(result) for result in results] == [ab.DeviceError] * 6


def unordered(fence):
    """All that a fence says of a value, but none of its events."""
    return fence and Fence(arrays=fence.arrays, device=fence.device)


def shapes(first, second):
    """Stages that begin on `first`, of which the next on `second` gets twice the item."""
    double, same = ab.task(lambda x: x * 2, first), ab.task(lambda x: x * 1, first)

    def doubled(x):
        yield x * 2

    def views(x):
        yield from [x[:]]
        assert x is not None  # It could still write to what it has given, so that is copied.

    return {
        "replicas": [P.stage(double, devices=[first] * 2), P.stage(lambda x: x, devices=[second])],
        "a fork": [double, P.branch(ab.task(lambda x: x * 1, second))],
        "a join": [P.branch(same, [same, same])],
        "a batch": [same, P.batch(2)],
        "a list's elements": [P.stage(ab.task(lambda x: [x * 2], first), expand=True)],
        "a generator": [same, P.stage(doubled, expand=True)],
        "a generator's views": [double, P.stage(views, expand=True)],
    }


@pytest.mark.parametrize("has_event", [True, False], ids=["whole", "without its event"])
@pytest.mark.parametrize("shape", shapes("cpu", "cpu"))
def test_the_host_runs_ahead_of_a_held_device(engine, two, shape, has_event, monkeypatch):
    """The last stage is called while the first one's kernel is held, and yet reads its result."""
    (first, second), reads = two.devices, queue.Queue()

    @ab.task(device=second)
    def last(parts):
        try:
            return sum(parts) if isinstance(parts, list | tuple) else parts * 1
        finally:
            reads.put(ab.current_stream().record())

    pipeline = P(engine, [*shapes(first, second)[shape], last])
    value = next(UNUSED_VALUES)
    inputs = [X + value] * (2 if shape == "a batch" else 1)
    assert [number(y) for y in pipeline.map([x * 0 for x in inputs])] == [0]  # Kernels are loaded.
    reads.get()
    if not has_event:
        if shape in ("replicas", "a fork"):
            carrying = stages.carrying
            monkeypatch.setattr(stages, "carrying", lambda x, fence: carrying(x, unordered(fence)))
        else:
            module = items if shape in ("a join", "a batch") else calls
            merge = module.merge_fences
            monkeypatch.setattr(module, "merge_fences", lambda fs: unordered(merge(fs)))
    with two.hold(first):
        more = results_of(engine, pipeline.map(inputs))
        until(lambda: not reads.empty() or pipeline.statistics().failed)
        if has_event:
            assert not reads.get().query()
        elif first.kind == "cuda":
            reads.get().synchronize(TIMEOUT)
    (result,) = more(1)
    assert (not isinstance(result, ab.RaceError) and number(result) == 2 * value) == has_event


def test_runs_on_either_side_of_a_branch_do_not_wait_for_each_others_checks(engine, two):
    first, second = two.devices
    table, ids = np.arange(8, dtype=np.float32), np.array([1, 2])

    def program(fn, device, *examples):
        return engine.compile(ab.trace(fn, *examples), device=device)

    look_ups = [program(lambda ids: table[ids], device, ids) for device in two.devices]
    last = program(np.add, second, table[ids], table[ids])
    submitted, submit = threading.Semaphore(0), last.submit_bound
    last.submit_bound = lambda *arguments: submitted.release() or submit(*arguments)
    pipeline = P(engine, [program(lambda i: i[i - 1], first, ids), P.branch(*look_ups), last])
    list(pipeline.map([ids]))
    with two.hold(first):
        more = results_of(engine, pipeline.map([ids, ids + 5], return_exceptions=True))
        assert all(submitted.acquire(timeout=TIMEOUT) for _ in range(3))
    good, bad = more(2)
    assert ab.to_host(good).tolist() == [2, 4]
    assert isinstance(bad, IndexError)
