"""The host runs ahead of a collective, and each device waits for what it needs and no more."""

import contextlib
import itertools
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import fence, lease
from anabranch.devices.pool import POOL_STREAMS
from anabranch.engine.collectives import collective, reducing
from anabranch.futures.lowlevel import expedite, promote
from tests.engine.collectives.helpers import (
    CALLS,
    EXPECTED,
    SIMS,
    assert_results,
    complete,
    halos,
    hold,
    holding,
    is_finished,
    numbered,
    placed,
    produced,
)
from tests.rigs import TIMEOUT, queued

_OFFSETS = itertools.count(5000, 100)
every_collective = pytest.mark.parametrize("name", CALLS)


@pytest.fixture
def devices(rig):
    """Two, whose streams can be held."""
    if rig.device.kind == "cuda":
        pytest.importorskip("cuda_standin")
    return [rig.device, rig.other]


@pytest.fixture(autouse=True)
def in_chunks(monkeypatch):
    monkeypatch.setattr(reducing, "LARGE_BYTES", 0)


def finish(devices):
    """Let all streams become idle, so that the pool has some that no earlier test has blocked."""
    for device in devices:
        if device.kind == "cuda":
            device.xp.cuda.Device(device.index).synchronize()


@contextlib.contextmanager
def written_late(arrays, devices):
    """Futures of the arrays. Inside the block they are zeros still, or on `sim` unordered."""
    streams, parts = [ab.Stream(device) for device in devices], []
    zeros, values = placed([0 * x for x in arrays], devices), placed(arrays, devices)
    finish(devices)
    with holding(streams):
        for stream, zero, value in zip(streams, zeros, values, strict=True):
            stream.wait(ab.current_stream(stream.device).record())
            with stream:
                zero += value
                parts.append(ab.Future())
                parts[-1].set_result(zero)
        yield parts
    for stream in streams:
        stream.synchronize()


@every_collective
def test_a_chain_is_queued_behind_held_writers_and_reads_what_they_write(devices, name):
    arrays = numbered(2)
    with written_late(arrays, devices) as parts:
        first = CALLS[name](parts, devices)
        second = ab.all_gather(first)
        assert all(result.done() and not is_finished(result) for result in first + second)
    expected = EXPECTED[name](arrays)
    assert_results(first, expected, devices)
    assert_results(second, [np.concatenate(expected)] * 2, devices)


@every_collective
@pytest.mark.parametrize("left_out", ["from its own device", "from another device"])
def test_each_event_is_needed(devices, name, left_out, monkeypatch):
    """The test above without it: `sim` reports a race, and the stand-in gives a wrong answer."""
    # No memory that an earlier test has freed holds these numbers.
    wait_for, arrays = lease.wait_for, [x + next(_OFFSETS) for x in numbered(2)]

    def wait_for_others(stream, event):
        if (event.source.device is stream.device) != (left_out == "from its own device"):
            wait_for(stream, event)

    with written_late(arrays[:1], devices[:1]) as (late,), monkeypatch.context() as patch:
        for module in (lease, fence):
            patch.setattr(module, "wait_for", wait_for_others)
        results = CALLS[name]([late, *produced(arrays[1:], devices[1:])], devices)
        errors = [result.exception() for result in results]
        if devices[0].kind == "sim":
            assert isinstance(errors[1], ab.RaceError)
            return
        for event in results[1].fence.events:
            if event.source.device is devices[1]:
                event.synchronize(TIMEOUT)
        assert not np.array_equal(ab.to_host(results[1].value()), EXPECTED[name](arrays)[1])


@every_collective
def test_parts_on_the_cpu_wait_for_no_device_on_the_host(devices, name):
    places, arrays = [devices[0], "cpu", devices[1]], numbered(3)
    with written_late(arrays[::2], devices) as (first, last):
        results = CALLS[name]([first, arrays[1], last], places)
        assert [result.done() for result in results] == [True, False, True]
    assert_results(results, EXPECTED[name](arrays), places)


def test_a_loop_of_runs_and_collectives_is_queued_whole(devices, engine):
    x = np.ones(4, np.float32)
    programs = [engine.compile(ab.trace(lambda x: x + 1, x), device=device) for device in devices]
    parts = ab.broadcast(x, devices)
    with holding(devices):
        for _ in range(10):
            parts = ab.all_reduce([p.submit(part) for p, part in zip(programs, parts, strict=True)])
        queued(*parts)
        assert not any(map(is_finished, parts))
    assert_results(parts, [x * (3 * 2**10 - 2)] * 2, devices)


@pytest.mark.parametrize("index", [1, 7])
def test_runs_go_ahead_of_a_check_that_a_part_has_yet_to_pass(engine, index):
    table = np.arange(4.0)

    def look_up(index):
        return np.take(np.asarray(table, like=index), index)

    first = engine.compile(ab.trace(look_up, np.array([0])), device="sim:0")
    second = engine.compile(ab.trace(lambda x: x * 2, table[:1]), device="sim:1")
    with ab.testing.hold("sim:0"):
        sums = ab.all_reduce([first.submit(np.array([index])), ab.to_device(np.ones(1), "sim:1")])
        doubled = second.submit(sums[1])
        queued(doubled.for_device_run())
        assert not any(future.done() for future in (*sums, doubled))
    if index < len(table):
        assert_results([*sums, doubled], [[2.0], [2.0], [4.0]], ["sim:0", "sim:1", "sim:1"])
    for future in (*sums, doubled) if index >= len(table) else ():
        with pytest.raises(IndexError):
            future.result(TIMEOUT)


# No wait for what is not needed


def test_a_halo_does_not_wait_for_a_far_parts_kernels(devices):
    places, arrays = devices * 3, numbered(6)
    with written_late(arrays[:1], places[:1]) as (late,):
        results = ab.exchange_halos([late, *produced(arrays[1:], places[1:])], 1)
        assert_results(results[2:], halos(arrays, 1)[2:], places[2:])
        assert not any(map(is_finished, results[:2]))
    assert_results(results, halos(arrays, 1), places)


@pytest.mark.parametrize(("width", "needing"), [(0, [2]), (6, [1, 2, 3]), (7, [0, 1, 2, 3, 4])])
def test_a_halo_does_not_wait_for_a_far_parts_future(width, needing):
    arrays, late = numbered(6), ab.Future()
    parts = placed(arrays, SIMS[:6])
    results = ab.exchange_halos([*parts[:2], late, *parts[3:]], width)
    assert [n for n, result in enumerate(results) if not result.done()] == needing
    late.set_result(parts[2])
    assert_results(results, halos(arrays, width), SIMS[:6])


@pytest.mark.parametrize("name", ["scatter", "broadcast"])
def test_a_held_target_holds_up_neither_the_others_nor_the_source(devices, name):
    arrays, targets = numbered(2), devices[::-1]
    x = ab.to_device(arrays[0], devices[0])
    finish(devices)
    with hold(devices[1]):
        results = CALLS[name]([x], targets)
        x += 1
        assert_results(results[1:], EXPECTED[name](arrays)[1:], targets[1:])
        assert not is_finished(results[0])
    assert_results(results, EXPECTED[name](arrays), targets)


def test_the_callers_stream_does_not_wait_for_a_future_that_it_has_not_read(devices):
    with written_late(numbered(2), devices) as parts:
        ab.all_reduce(parts)
        for device in devices:
            ab.current_stream(device).synchronize(TIMEOUT)


def test_work_on_the_interior_overlaps_the_exchange(devices, engine):
    arrays = numbered(2)
    (own,) = produced(arrays[:1], devices[:1])
    with written_late(arrays[1:], devices[1:]) as (neighbour,):
        extended, _ = ab.exchange_halos([own, neighbour], 1)
        assert_results([engine.submit(lambda x: x + x, own)], [2 * arrays[0]], devices[:1])
        assert not is_finished(extended)


def test_the_two_keep_streams_of_their_own_however_far_the_host_is_ahead(devices, engine):
    """Otherwise the interior could come behind the wait for a neighbour."""
    slabs, branches = produced(numbered(2), devices), []
    finish(devices)
    with holding(devices):
        for _ in range(3 * POOL_STREAMS):
            inner = [engine.submit(lambda slab: slab + 1, slab) for slab in slabs]
            queued(*inner)
            pairs = list(zip(ab.exchange_halos(slabs, 1, periodic=True), inner, strict=True))
            queued(*(slabs := [engine.submit(lambda x, y: x[1:-1] + y, *pair) for pair in pairs]))
            branches += pairs
    for extended, inner in branches:
        assert extended.fence.events[0].source is not inner.fence.events[0].source


# Writes after the call


@every_collective
@pytest.mark.parametrize("form", ["array", "waited for", "finished"])
def test_what_the_caller_holds_may_be_changed_at_once(devices, name, form):
    places, arrays, late = [*devices, "cpu", devices[0]], numbered(4), ab.Future()
    parts = held = placed(arrays[:3], places[:3])
    if form != "array":
        parts = produced(arrays[:3], places[:3])
        held = [part.wait() if form == "waited for" else part.result() for part in parts]
    with holding(devices):
        results = CALLS[name]([*parts, late], places)
        for array, device in zip(held, places, strict=False):
            with ab.current_stream(device):
                array += 1000
    complete(late, arrays[3], places[3])
    assert_results(results, EXPECTED[name](arrays), places)


@every_collective
def test_that_needs_the_copy_to_be_on_the_callers_stream(name, monkeypatch):
    monkeypatch.setattr(collective, "stream_for_arrays", lambda device: None)
    parts = placed(numbered(2), SIMS[:2])
    with holding(SIMS[:2]), pytest.raises(ab.RaceError, match="write-after-read"):
        CALLS[name](parts, SIMS[:2])
        parts[0] += 1


@every_collective
def test_a_host_array_may_be_changed_at_once_whatever_owns_its_memory(name):
    arrays, devices = numbered(2), SIMS[:2] if name in ("scatter", "broadcast") else ["cpu"] * 2
    parts = [np.ndarray(x.shape, x.dtype, bytearray(x.tobytes())) for x in arrays]
    with ab.testing.hold("sim:0"), ab.Stream("sim:0"):
        results = CALLS[name](parts, devices)
        parts[0] += 1
    assert_results(results, EXPECTED[name](arrays), devices)


@every_collective
def test_a_callback_may_change_its_parents_value_after_the_call(name):
    def pass_on(parent):
        results = CALLS[name]([parent], SIMS[:1])
        parent.value()[...] = 0
        return results

    arrays, part = numbered(1), ab.Future()
    child = part.then(pass_on)
    with ab.testing.hold("sim:0"):
        complete(part, arrays[0], "sim:0")
    assert_results(child.result(TIMEOUT), EXPECTED[name](arrays), SIMS[:1])


@every_collective
def test_work_that_takes_a_result_may_overwrite_the_part_in_its_position(engine, name):
    def overwrite(part, result):
        part[...] = 0

    arrays, devices = numbered(3), SIMS[:3]
    with holding(devices):
        parts = [
            engine.submit(ab.task(np.copy, d), x) for x, d in zip(arrays, devices, strict=True)
        ]
        results = CALLS[name](parts, devices)
        writes = [engine.submit(overwrite, *pair) for pair in zip(parts, results, strict=True)]
        queued(*writes)
    ab.wait_all(writes)
    assert_results(results, EXPECTED[name](arrays), devices)


@every_collective
def test_parts_may_be_dropped_while_they_are_yet_to_be_read(devices, name):
    arrays, streams = numbered(2), [ab.Stream(device) for device in devices]
    parts = [ab.Future(), ab.Future()]
    with holding(devices):
        results = CALLS[name](parts, devices)
        for array, stream in zip(arrays, streams, strict=True):
            complete(parts.pop(0), array, stream.device, stream)
        for array, stream in zip(arrays, streams, strict=True):
            with stream:
                ab.to_device([0 * array] * 4, stream.device)  # These would get the same memory.
    assert_results(results, EXPECTED[name](arrays), devices)


def test_a_part_is_read_after_the_jobs_of_the_current_cpu_stream():
    x, release = np.zeros(2), threading.Event()
    with ab.Stream("cpu") as stream:
        stream.submit(release.wait, TIMEOUT)
        stream.submit(x.fill, 1)
        threading.Timer(0.01, release.set).start()
        assert_results(ab.broadcast(x, SIMS[:1]), [np.ones(2)], SIMS[:1])


def test_what_a_result_waits_for_inherits_its_priority_and_urgency():
    class Queued(ab.Future):
        level = 0

        def on_promote(self, level):
            self.level = max(self.level, level)
            return True

        def on_expedite(self):
            self.is_expedited = True

    near, far = ab.Future(), Queued()
    first, _, _ = ab.exchange_halos([np.ones(1), near, far], 2)
    with ab.priority(3):
        promote(first, 3)
    expedite(first)
    assert (far.level, far.is_expedited) == (0, False)
    near.set_result(np.ones(1))
    assert (far.level, far.is_expedited) == (3, True)
