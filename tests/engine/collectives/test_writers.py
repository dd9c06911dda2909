"""Collectives keep their place among the runs and tasks that write their parts."""

import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import access, deadlocks, places
from tests.engine.collectives.helpers import (
    CALLS,
    EXPECTED,
    SIMS,
    assert_results,
    complete,
    holding,
    numbered,
    placed,
    produced,
)
from tests.rigs import TIMEOUT, queued
from tests.stress.harness import until

every_collective = pytest.mark.parametrize("name", CALLS)
anywhere = pytest.mark.parametrize("devices", [["cpu", "cpu"], SIMS[:2]], ids=["cpu", "sim"])


def add(x, amount):
    x += amount


adding = ab.task(add, mutates=["x"])


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Otherwise a stall of the machine would have a writer give up its place."""
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 1e6)


@pytest.fixture(params=["task", "run"])
def write(request, engine, devices):
    if request.param == "task":
        return lambda *args: engine.submit(adding, *args)
    graph = ab.trace(add, numbered(1)[0], np.float32(1))
    return engine.compile(graph, device=devices[0]).submit


@every_collective
@anywhere
@pytest.mark.parametrize("form", [placed, produced])
def test_it_reads_after_an_earlier_writer_and_before_a_later_one(write, devices, name, form):
    arrays, amount = numbered(2), ab.Future()
    parts = form(arrays, devices)
    with holding(set(devices) - {"cpu"}):
        earlier = write(parts[0], amount)
        results = CALLS[name](parts, devices)
        later = write(parts[0], np.float32(1000))
        amount.set_result(np.float32(100))
        queued(earlier, later, *results)
    assert_results(results, EXPECTED[name]([arrays[0] + 100, arrays[1]]), devices)
    later.result(TIMEOUT)
    written = parts[0] if form is placed else parts[0].value()
    np.testing.assert_array_equal(ab.to_host(written), arrays[0] + 1100)


@every_collective
@anywhere
def test_a_later_writer_of_a_pending_part_waits_for_no_other_part(write, devices, name):
    arrays, parts = numbered(2), [ab.Future(), ab.Future()]
    with holding(set(devices) - {"cpu"}):
        results = CALLS[name](parts, devices)
        later = write(parts[0], np.float32(1000))
        complete(parts[0], arrays[0], devices[0])
        queued(later)
        complete(parts[1], arrays[1], devices[1])
    assert_results(results, EXPECTED[name](arrays), devices)


@every_collective
@anywhere
def test_a_part_may_be_changed_at_once_if_its_writer_has_only_its_place_to_give_up(
    engine, devices, name, monkeypatch
):
    give_up, has_ended, release = places.Place.give_up, threading.Event(), threading.Event()

    def give_up_late(place, work):
        has_ended.set()
        release.wait(TIMEOUT)
        give_up(place, work)

    monkeypatch.setattr(places.Place, "give_up", give_up_late)
    parts = placed(arrays := numbered(2), devices)
    writer = engine.submit(adding, parts[0], 100)
    assert has_ended.wait(TIMEOUT)
    writer.wait()
    results = CALLS[name](parts, devices)
    parts[0] += 1000
    release.set()
    assert_results(results, EXPECTED[name]([arrays[0] + 100, arrays[1]]), devices)


def test_a_writer_may_pass_its_own_argument(engine):
    def add_the_sum(x):
        x += ab.all_reduce([x, x])[0].result(TIMEOUT)

    engine.submit(ab.task(add_the_sum, mutates=["x"]), x := np.ones(2)).result(TIMEOUT)
    assert x.tolist() == [3, 3]


def test_an_earlier_writer_that_needs_the_result_goes_second(engine):
    x, amount = np.ones(2), ab.Future()
    writer = engine.submit(adding, x, amount.then_async(lambda given: given.value()[0]))
    amount.set_result(results := ab.all_reduce([x, x]))
    writer.result(TIMEOUT)
    assert (x.tolist(), results[1].result(TIMEOUT).tolist()) == ([3, 3], [2, 2])


@pytest.mark.parametrize("how", ["cancel", "failure"])
def test_one_that_ends_behind_a_writer_gives_up_its_place(engine, how):
    x, amount, other = np.ones(2), ab.Future(), ab.Future()
    watched = set(deadlocks.Watched.places)
    engine.submit(adding, x, amount)
    results = ab.all_gather([x, other])
    (place,) = (p for p in set(deadlocks.Watched.places) - watched if p.has_inputs)
    later = engine.submit(adding, x, 10)
    for result in results:
        result.cancel() if how == "cancel" else other.try_set_exception(KeyError())
        assert result.exception() is not None
    assert place not in deadlocks.Watched.places and place not in deadlocks.Watched.waiting
    assert not place.access._is_listed and place.access not in access._Table.unlisted
    amount.set_result(1)
    later.result(TIMEOUT)
    assert x.tolist() == [12, 12]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_write_after_a_cancel_of_one_result_leaves_the_others_right(device):
    arrays, parts = numbered(2), [ab.Future(), ab.Future()]
    results = ab.all_reduce(parts)
    complete(parts[0], arrays[0], device)
    assert results[0].cancel() and results[0].exception()
    parts[0].value()[...] = 0
    complete(parts[1], arrays[1], device)
    assert_results(results[1:], [sum(arrays)], [device])


@every_collective
def test_an_earlier_callback_of_the_part_may_wait_for_a_writer_of_it(engine, name):
    arrays, part = numbered(1), ab.Future()
    written = part.then(lambda _: engine.submit(adding, part.value(), 1).result(TIMEOUT))
    results = CALLS[name]([part], ["cpu"])
    part.set_result(arrays[0].copy())
    written.result(TIMEOUT)
    assert_results(results, EXPECTED[name](arrays), ["cpu"])


@pytest.mark.parametrize("value", [np.ones(1), None])
def test_the_results_callbacks_come_after_the_parts_earlier_ones(value):
    part, called = ab.Future(), []
    part.add_done_callback(called.append)
    (result,) = ab.all_reduce([part])
    result.add_done_callback(called.append)
    part.set_result(value)
    assert called == [part, result]
    assert (result.exception() is None) == (value is not None)


@pytest.mark.parametrize("use", ["none", "polled", "waited for"])
def test_a_writer_with_a_late_input_gives_way_only_to_a_result_that_is_wanted(
    engine, use, monkeypatch, caplog
):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", -1)
    x, amount = np.ones(2), ab.Future()
    writer = engine.submit(adding, x, amount)
    (result,) = ab.all_reduce([x])
    if use == "none":
        until(lambda: amount.done_listeners and writer._place in deadlocks.Watched.waiting)
        deadlocks.look()
        assert not writer._place.is_giving_way
    else:
        until(result.done) if use == "polled" else result.wait(TIMEOUT)
        assert "giving up its place" in caplog.text
    amount.set_result(1)
    assert result.result(TIMEOUT).tolist() == [2 if use == "none" else 1] * 2


def test_a_loop_that_updates_its_parts_in_place_is_queued_whole(rig, engine):
    if rig.device.kind == "cuda":
        pytest.importorskip("cuda_standin")
    devices, arrays = [rig.device, rig.other], numbered(2)
    graph = ab.trace(add, *arrays)
    programs, parts = [engine.compile(graph, device=d) for d in devices], placed(arrays, devices)
    with holding(devices):
        for _ in range(4):
            triples = zip(programs, parts, ab.all_reduce(parts), strict=True)
            runs = [program.submit(part, total) for program, part, total in triples]
            arrays = [x + sum(arrays) for x in arrays]
        results = ab.all_gather(parts)
        queued(*runs, *results)
    assert_results(results, [np.concatenate(arrays)] * 2, devices)
