"""Parts that arrive, fail and are cancelled at once, under many interleavings."""

import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.collectives import collective, order, steps
from anabranch.engine.ordering.access import has_writers
from tests.stress.explorer import explore, sample
from tests.stress.harness import PATIENCE, Injected, amount, forget_other_accesses, until
from tests.stress.points import Points, our_points
from tests.stress.test_interrupt_points import Interrupter

ONE = np.ones(1)


def outcomes(results):
    assert all(result.done() for result in results)
    return [
        type(error) if (error := result.exception()) else ab.to_host(result.wait()).tolist()
        for result in results
    ]


def parts_arrive_together(race):
    parts = [ab.Future(), ab.Future()]
    results = ab.exchange_halos(parts, 1)
    race(*[partial(part.set_result, n * ONE) for n, part in enumerate(parts)])
    assert outcomes(results) == [[0, 1]] * 2


def a_part_arrives_during_the_call(race):
    part = ab.Future()
    results, _ = race(lambda: ab.all_reduce([part, ONE]), partial(part.set_result, ONE))
    assert outcomes(results) == [[2]] * 2


def a_part_arrives_on_a_device_while_another_fails(race):
    parts = [ab.Future(), ab.Future()]
    results, array = ab.all_gather(parts), ab.to_device(ONE, "sim:0")
    race(partial(parts[0].set_result, array), partial(parts[1].set_exception, Injected()))
    assert outcomes(results) == [Injected] * 2


def a_result_is_cancelled_while_its_halo_reaches_further(race):
    near, far = ab.Future(), ab.Future()
    results = ab.exchange_halos([ONE, near, far], 2)
    for result in results[1:]:
        result.cancel()
    race(results[0].cancel, partial(near.set_result, ONE))
    assert outcomes(results) == [ab.FutureCancelled] * 3
    assert not far.done_listeners


def a_result_is_cancelled_as_the_last_part_arrives(race):
    part = ab.Future()
    (result,) = ab.all_reduce([part])
    early = result.for_device_run()
    was_cancelled, _ = race(result.cancel, partial(part.set_result, ONE))
    assert outcomes([result, early]) == [ab.FutureCancelled if was_cancelled else [1]] * 2


@pytest.mark.parametrize(
    "play",
    [
        parts_arrive_together,
        a_part_arrives_during_the_call,
        a_part_arrives_on_a_device_while_another_fails,
        a_result_is_cancelled_while_its_halo_reaches_further,
        a_result_is_cancelled_as_the_last_part_arrives,
    ],
)
def test_interleavings(play, rng, monkeypatch):
    forget_other_accesses(monkeypatch)
    own = Points([steps.__file__, collective.__file__, order.__file__])
    assert explore(play, 1, points=amount(own, our_points(without=("devices",)))) > 10
    sample(play, rng, amount(10, 500))


def test_ctrl_c_at_any_point_holds_up_no_later_writer():
    """In a new process, since what earlier tests have used changes the points."""
    script = (
        "from tests.stress.test_collective_interleavings import interrupt\n"
        "interrupt('the call'), interrupt('the arrival')"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def interrupt(during):
    def add_one(x):
        x += 1

    adding = ab.task(add_one, mutates=["x"])
    with ab.Engine(1) as engine:
        for point in itertools.count():
            interrupted, x, part = Interrupter(point), np.ones(1), ab.Future()
            if during == "the call":
                interrupted(partial(ab.all_reduce, [x, part]))
                results = []
            else:
                results = ab.all_reduce([x, part])
                interrupted(partial(part.set_result, x))
            part.try_set_result(x)
            place = getattr(interrupted, "place", None)
            assert all(result.done() for result in results), place
            ab.gather(results, return_exceptions=True).result()
            assert ab.gather([engine.submit(adding, x)]).result(PATIENCE), place
            until(lambda: not has_writers())
            if not interrupted.has_struck:
                break
    assert point > 100
