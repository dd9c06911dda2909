"""Runs keep the order of submission, and give up a place only as local runs do."""

import threading

import distributed
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import deadlocks
from tests.engine.cluster.sites import PATIENCE, graph_of, until


def listing():
    seen = []
    return graph_of(lambda x: seen.append(x) or list(seen), ordered=True)


def echoing():
    return graph_of(lambda x: x, pure=True)


@pytest.fixture(params=[None, 1], ids=["unlimited", "limited"])
def program(cluster, request):
    return cluster.compile(listing(), max_in_flight=request.param)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 2 * PATIENCE)


def test_inputs_that_come_late_keep_their_places(cluster, engine, program, impatient, logged):
    echo, loaded = cluster.compile(echoing()), threading.Event()
    # It polls, since a task that waits on an event might need anything, and would lose its place.
    late = engine.submit(lambda: until(loaded.is_set) and 0)
    inputs = [late, echo.submit(late.then(lambda _: 1)), engine.submit(abs, 2), echo.submit(3), 4]
    last = [program.submit(x) for x in inputs][-1]
    with pytest.raises(TimeoutError):
        last.result(0.1)
    loaded.set()
    assert (last.result(PATIENCE), logged()) == ([0, 1, 2, 3, 4], [])


@pytest.mark.parametrize("detour", ["none", "before", "after"])
def test_a_run_that_needs_a_later_one_lets_it_go_first(cluster, program, patient, detour):
    echo, start = cluster.compile(echoing()), ab.Future()

    def later(_):
        run = program.submit(0)
        return echo.submit(run) if detour == "before" else run

    given = start.then_async(later)
    needs_later = program.submit(echo.submit(given) if detour == "after" else given)
    start.set_result(None)
    assert needs_later.result(PATIENCE) == [0, [0]]


@pytest.mark.parametrize("kind", ["plain", "dask", "relayed"])
@pytest.mark.parametrize("reader", ["caller", "run", "pipeline"])
def test_a_foreign_input_holds_up_nobody_for_long(
    site, cluster, engine, impatient, logged, kind, reader
):
    program, echo = cluster.compile(listing()), cluster.compile(echoing())
    given, event = ab.Future(), distributed.Event(client=site.client)
    if kind == "plain":
        waiting = program.submit(given)
    else:
        given = site.client.submit(lambda event: event.wait() and 1, event)
        waiting = program.submit(given if kind == "dask" else echo.submit(given))
    if reader == "pipeline":
        assert list(ab.Pipeline(engine, [program, echo]).map([0])) == [[0]]
    else:
        later = program.submit(0)
        assert (later if reader == "caller" else echo.submit(later)).result(PATIENCE) == [0]
    given.set_result(1) if kind == "plain" else event.set()
    assert waiting.result(PATIENCE) == [0, 1]
    assert ["giving up its place" in message for message in logged()] == [True]


def test_a_poll_counts_as_a_wait(program, impatient, logged):
    given = ab.Future()
    waiting, later = program.submit(given), program.submit(0)
    until(later.done)
    given.set_result(1)
    assert (waiting.result(PATIENCE), len(logged())) == ([0, 1], 1)


def test_a_run_that_needs_both_moves_neither(cluster, program, impatient, logged):
    given = ab.Future()
    both = cluster.compile(echoing()).submit([program.submit(given), program.submit(1)])
    with pytest.raises(TimeoutError):
        both.result(0.2)
    given.set_result(0)
    assert (both.result(PATIENCE), logged()) == ([[0], [0, 1]], [])


def test_a_run_that_ends_while_it_waits_passes_its_turn_on(program, patient):
    failing, late = ab.Future(), ab.Future()
    _, cancelled, failed, last = map(program.submit, (late, ab.Future(), failing, 1))
    cancelled.cancel()
    failing.set_exception(KeyError())
    late.set_result(0)
    assert last.result(PATIENCE) == [0, 1]
    assert isinstance(failed.exception(), KeyError)
    until(lambda: not (deadlocks.Watched.places or deadlocks.Watched.waiting))


def test_the_limits_are_those_of_a_local_program(cluster, engine, patient):
    for owner in (engine, cluster):
        program, given = owner.compile(listing(), max_in_flight=1, max_queued=1), ab.Future()
        _, doomed = program.submit(given), program.submit(ab.Future())
        for x in (given, 0):
            assert isinstance(program.submit(x).exception(), ab.Overloaded)
        doomed.cancel()
        last = program.submit(1)
        given.set_result(0)
        assert last.result(PATIENCE) == [0, 1]


def test_a_close_finishes_the_runs_behind_one_whose_input_never_comes(cluster, program, patient):
    start = ab.Future()
    orphans = [program.submit(ab.Future())]
    first = program.submit(0)
    orphans.append(program.submit(ab.Future()))
    second = program.submit(first)
    needs_later = program.submit(start.then_async(lambda _: program.submit(1)))
    start.set_result(None)
    cluster.close()
    assert [type(orphan.exception()) for orphan in orphans] == [ab.EngineClosed] * 2
    assert second.value() == [0, [0]]
    assert needs_later.value() == [0, [0], 1, [0, [0], 1]]


def add(total, x):
    total += x


@pytest.mark.parametrize("size", [3, 100_000], ids=["copied", "borrowed"])
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_run_reads_an_array_between_the_local_runs_that_write_it(
    cluster, engine, patient, size, device
):
    ones, late = np.ones(size), ab.Future()
    adding = engine.compile(ab.trace(add, ones, ones), device=device)
    peak = cluster.compile(ab.trace(lambda x: x.max(), ones))
    total = ab.to_device(np.zeros(size), device)
    peaks = [peak.submit(total)]
    for x in (late, ones):
        adding.submit(total, x)
        peaks += [peak.submit(total), peak.submit(ab.Lazy.ready(total))]
    late.set_result(ones)
    assert ab.wait_all(peaks, PATIENCE) == [0, 1, 1, 2, 2]


def test_a_close_waits_for_the_writer_of_an_input(cluster, engine, patient):
    ones, total = np.ones(3), np.zeros(3)
    adding = engine.compile(ab.trace(add, ones, ones))
    peak = cluster.compile(ab.trace(lambda x, y: (x + y).max(), ones, ones))
    orphan = peak.submit(total, ab.Future())
    adding.submit(total, ones)
    last = peak.submit(total, ones)
    cluster.close()
    assert (type(orphan.exception()), last.value()) == (ab.EngineClosed, 2)
