"""Counts, and where the time goes. The clock moves only when a test moves it."""

import contextlib
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.pipelines import flow
from anabranch.engine.runtime import meters
from tests.engine.pipelines.test_pipeline import fail_at, same
from tests.rigs import TIMEOUT
from tests.stress.harness import until

P = ab.Pipeline


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    for module in (flow, meters):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return now


def times(pipeline):
    stages = pipeline.statistics().stages
    return [(s.busy_seconds, s.starved_seconds, s.blocked_seconds) for s in stages]


def settle(results, pipeline, finished, running):
    """Until the stages have come to rest, with these counts."""

    def is_at_rest():
        stages = pipeline.statistics().stages
        found = [s.finished for s in stages], [s.running for s in stages]
        is_moving = results._flow.has_news or results._flow._moving.locked()
        return found == (finished, running) and not is_moving

    results._take(None)
    until(is_at_rest)


def test_counts_add_up_over_loops(engine):
    pipeline = P(engine, [fail_at(1), P.branch(odd=lambda x: x if x % 2 else P.SKIP), P.batch(2)])
    assert pipeline.statistics().bottleneck is None
    for _ in range(20):
        assert len(list(pipeline.map(range(8), return_exceptions=True))) == 3
    until(lambda: not engine.work_scheduler.pending)
    found = pipeline.statistics()
    assert isinstance(found, ab.Statistics)
    assert (found.finished, found.failed, found.dropped, found.cancelled) == (40, 20, 80, 0)
    assert (found.queued, found.running, found.bytes_held) == (0, 0, 0)
    assert [(s.name, s.finished, s.failed) for s in found.stages] == [
        ("stage 0 (check)", 140, 20),
        ("stage 1[odd].0 (<lambda>)", 140, 0),
        ("stage 2 (batch)", 40, 0),
    ]
    assert not pipeline._totals._flows


@pytest.mark.parametrize("ordered", [False, True])
def test_the_stage_that_sets_the_rate_is_named(engine, clock, ordered):
    go_on = threading.Event()

    @ab.task(ordered=ordered)
    def slow(x):
        return go_on.wait(TIMEOUT)

    pipeline = P(engine, [np.zeros, slow, same])
    with engine.profile() as profile, pipeline.map([100] * 9) as results:
        settle(results, pipeline, [4, 0, 0], [0, 1 if ordered else 2, 0])
        clock[0] += 3
        found = pipeline.statistics()
        assert times(pipeline) == [(0, 0, 3), (3, 0, 0), (0, 3, 0)]
        assert (found.running, found.queued, found.bytes_held) == (2, 2, 1600)
        assert found.bottleneck == "stage 1 (slow)"
    go_on.set()
    until(lambda: not engine.work_scheduler.pending)
    clock[0] += 3
    assert pipeline.statistics().cancelled == 4
    lines = [" ".join(line.split()) for line in profile.summary().splitlines()]
    assert "Pipeline: stage 1 (slow) sets the rate" in lines
    assert "0.00 us 0.00 us 3.00 s 4 stage 0 (zeros)" in lines


@pytest.mark.parametrize("kind", ["function", "ordered", "graph"])
def test_a_stage_that_waits_for_a_worker_is_starved(clock, kind):
    def slow(x):
        clock[0] += 1
        return x

    x = np.ones(1)
    quick = ab.task(same, ordered=kind == "ordered")
    if kind == "graph":
        quick = ab.trace(lambda x: x + 1, x)
    with ab.Engine(threads=1) as engine:
        pipeline, go_on = P(engine, [quick, slow, quick]), threading.Event()
        engine.submit(go_on.wait, TIMEOUT)
        # All fit in, and nobody reads them, so that only the one worker moves the items.
        with pipeline.map([x] * 6) as results:
            results._take(None)
            go_on.set()
            until(lambda: pipeline.statistics().stages[1].finished == 4)
            until(lambda: not engine.work_scheduler.counter.tokens)
            assert [busy for busy, _, _ in times(pipeline)] == [0, pytest.approx(3.5, abs=0.5), 0]


def test_a_stage_that_is_queued_behind_a_busy_device_is_starved(engine, clock):
    pipeline = P(engine, [ab.task(same, "sim:0"), ab.task(lambda x: x + 1, "sim:1")])
    with ab.testing.hold("sim:0"), pipeline.map([np.ones(1)] * 9) as results:
        settle(results, pipeline, [0, 0], [2, 0])
        clock[0] += 2
        assert times(pipeline) == [(2, 0, 0), (0, 2, 0)]
        assert pipeline.statistics().bottleneck == "stage 0 (same)"


@pytest.mark.parametrize("slow", ["the source", "the consumer"])
def test_the_source_or_the_consumer_may_set_it(engine, clock, slow):
    go_on, pipeline = threading.Event(), P(engine, [same])
    first = ab.Future()
    items = iter(go_on.wait, True) if slow == "the source" else [first, 1, 2]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(go_on.set)
        results = cleanup.enter_context(pipeline.map(items))
        results._take(None)
        first.set_result(0)
        until(lambda: slow == "the source" or results._flow._unread == 2)
        until(lambda: not results._flow._moving.locked() and not pipeline.statistics().running)
        clock[0] += 1
        assert pipeline.statistics().bottleneck == slow
