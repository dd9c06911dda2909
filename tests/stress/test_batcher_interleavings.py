"""A batcher's parts, priorities and counts, under random interleavings."""

from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.futures.lowlevel import promote
from tests.stress.explorer import controlled_engine, hide_devices, sample
from tests.stress.harness import amount

NEGATING = ab.trace(np.negative, np.ones(2), dynamic={"x": [0]})


def ask(batcher, rows):
    x = np.arange(rows, dtype=float)
    assert batcher.submit(x).wait().tolist() == (-x).tolist()


def a_split_request_is_cancelled_beside_another(race, batcher):
    race(partial(ask, batcher, 5), batcher.submit(np.ones(5)).cancel)


def a_request_is_promoted_as_its_batch_forms(race, batcher):
    with ab.priority(-1):
        request = batcher.submit(np.ones(1))
    race(partial(promote, request, 1), partial(ask, batcher, 1), request.wait)


@pytest.mark.parametrize(
    "scenario",
    [a_split_request_is_cancelled_beside_another, a_request_is_promoted_as_its_batch_forms],
)
def test_random_interleavings(scenario, rng, monkeypatch):
    def play(race):
        engine = controlled_engine(2)
        batcher = ab.Batcher(engine.compile(NEGATING), max_size=2, max_delay=1e6)
        scenario(race, batcher)
        race(engine.close)
        assert race.all_threads_have_ended()
        found, queue = batcher.statistics(), batcher._runner.queue
        assert (found.finished + found.cancelled, found.queued, found.running) == (2, 0, 0)
        assert not (queue._expected or queue._parts or queue._order or queue._running)
        assert not (queue._timers or batcher._runner.uncounted or engine.work_scheduler.pending)

    hide_devices(monkeypatch)
    sample(play, rng, amount(15, 500))
