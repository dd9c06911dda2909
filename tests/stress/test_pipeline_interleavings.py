"""The hand-offs of pipelines that are not a line, with the threads under the test's control."""

from functools import partial

import pytest

import anabranch as ab
from tests.stress.explorer import controlled_engine, hide_devices, sample
from tests.stress.harness import amount

P = ab.Pipeline


def branches_join_expanded_items_into_batches(race, engine):
    odd = [abs, lambda x: x if x % 2 else P.SKIP]
    pipeline = P(engine, [P.stage(range, expand=True), P.branch(str, odd), P.batch(2)], depth=1)
    results, _ = race(partial(list, pipeline.map([2, 4])), pipeline.statistics)
    assert results == [[("1", 1), ("1", 1)], [("3", 3)]]


def replicas_take_items_from_combined_sources(race, engine):
    pipeline = P(engine, [P.stage(sum, devices=["cpu", "cpu"])], depth=1)
    items = P.merge(P.zip(iter([1, 2]), [10, 20]), iter([(3, 30)]))
    assert race(partial(sorted, pipeline.map(items, ordered=False))) == [[11, 22, 33]]


def an_expansion_is_left_early(race, engine):
    results = P(engine, [P.stage(iter, expand=True), P.branch(abs, abs)]).map([[-1, -2], [-3]])
    assert race(lambda: (next(results), results.close())) == [((1, 1), None)]


@pytest.mark.parametrize(
    "scenario",
    [
        branches_join_expanded_items_into_batches,
        replicas_take_items_from_combined_sources,
        an_expansion_is_left_early,
    ],
)
def test_random_interleavings(scenario, rng, monkeypatch):
    def play(race):
        engine = controlled_engine(2)
        scenario(race, engine)
        race(engine.close)
        assert not engine.work_scheduler.pending

    hide_devices(monkeypatch)
    sample(play, rng, amount(10, 300))
