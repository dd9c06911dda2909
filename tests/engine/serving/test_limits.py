"""`max_in_flight`, `max_queued` and `output_device`, as a server relies on them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT, until_quiet

ONES = np.ones(4)


def calling(fn):
    graph = ab.Graph()
    graph.output(graph.call(fn, graph.input("x")))
    return graph


def test_exactly_max_in_flight_runs_overlap_whoever_submits(engine):
    inside, peaks, pair = [], [], threading.Barrier(2, timeout=TIMEOUT)

    def meet(x):
        inside.append(x)
        pair.wait()
        peaks.append(len(inside))
        inside.pop()
        return x

    program = engine.compile(calling(meet), max_in_flight=2)
    with ThreadPoolExecutor(4) as threads:
        futures = list(threads.map(program.submit, range(100)))
    assert ab.wait_all(futures, TIMEOUT) == list(range(100))
    assert max(peaks) == 2


def test_max_queued_alone_admits_a_run_per_worker_and_every_way_of_calling_is_refused(engine):
    release = ab.Future()
    program = engine.compile(calling(lambda x: release), max_queued=1)
    accepted = [program.submit(n) for n in range(engine.threads + 1)]
    assert isinstance(program.submit(0).exception(), ab.Overloaded)
    with pytest.raises(ab.Overloaded):
        program(0)
    with pytest.raises(ab.Overloaded):
        asyncio.run(program.run(0))
    release.set_result(7)
    assert ab.wait_all(accepted, TIMEOUT) == [7] * len(accepted)
    assert program(0) == 7


def test_a_run_whose_input_arrives_during_overload_is_refused_then(engine):
    release, late = ab.Future(), ab.Future()
    program = engine.compile(calling(lambda x: release), max_in_flight=1, max_queued=0)
    waiting, running = program.submit(late), program.submit(0)
    late.set_result(0)
    with pytest.raises(ab.Overloaded):
        waiting.result(TIMEOUT)
    release.set_result(7)
    assert running.result(TIMEOUT) == 7


def test_no_outcome_keeps_a_place_taken(engine):
    program = engine.compile(calling(lambda x: 1 / x), max_in_flight=1, max_queued=0)
    for _ in range(300):
        with pytest.raises(ZeroDivisionError):
            program(0)
        assert program(2) == 0.5
        with pytest.raises(ab.InputError):
            program()


async def test_a_missed_deadline_frees_the_place_in_the_queue(engine):
    release = ab.Future()
    program = engine.compile(calling(lambda x: release), max_in_flight=1, max_queued=1)
    running = program.submit(0)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(program.run(0), 0.001)
        until_quiet(engine)
    release.set_result(7)
    assert await running == 7


@pytest.mark.parametrize("option", [{"max_in_flight": 0}, {"max_queued": -1}, {"max_queued": 1.5}])
def test_a_wrong_limit_is_named(engine, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        engine.compile(calling(abs), **option)


@pytest.mark.parametrize("output_device", ["cpu", "sim:1"])
def test_output_device_moves_every_kind_of_output(engine, output_device):
    def outputs(x):
        made = ab.task(lambda x: {"inner": [x * 3]})(x)
        return {"input": x, "constant": ONES * 2, "task": made, "sum": x.sum(), "flag": None}

    program = engine.compile(ab.trace(outputs, ONES), device="sim:0", output_device=output_device)
    answer = program(ab.to_device(ONES, "sim:0"))
    arrays = [answer["input"], answer["constant"], answer["task"]["inner"][0], answer["sum"]]
    assert all(isinstance(array, ab.Device(output_device).xp.ndarray) for array in arrays)
    assert [ab.to_host(array).max() for array in arrays] == [1, 2, 3, 4]
    assert answer["flag"] is None
