"""Limits count live work: what has been cancelled keeps neither a place nor its inputs."""

import weakref

import anyio
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import (
    KINDS,
    Door,
    all_workers_busy,
    is_freed,
    on_every_loop,
    row,
    same,
    submitter,
    until,
)
from tests.futures.test_future import MyError, done
from tests.rigs import TIMEOUT
from tests.stress.harness import single

LIMITED = {
    "run": {"max_in_flight": 1, "max_queued": 2},
    "ordered run": {"max_in_flight": 1, "max_queued": 2},
    "batched request": {"max_queued": 2},
}
ARRIVALS = {"value": same, "finished future": done, "pending future": lambda x: ab.Future()}


def is_refused(future):
    return future.done() and isinstance(future.exception(), ab.Overloaded)


@pytest.mark.parametrize("arrival", ARRIVALS)
@pytest.mark.parametrize("kind", LIMITED)
def test_max_queued_holds_however_the_inputs_arrive(engine, kind, arrival):
    door = Door()
    submit = submitter(kind, engine, door, **LIMITED[kind])
    submit(row())
    door.await_caller()
    futures = [submit(ARRIVALS[arrival](row())) for _ in range(5)]
    assert [*map(is_refused, futures)] == [False, False, True, True, True]
    door.open()


@pytest.mark.parametrize("arrival", ARRIVALS)
@pytest.mark.parametrize("kind", LIMITED)
def test_a_cancel_frees_the_place_at_once_while_every_worker_is_busy(engine, kind, arrival):
    submit = submitter(kind, engine, same, **LIMITED[kind])
    with all_workers_busy(engine):
        for _ in range(20):
            assert submit(ARRIVALS[arrival](row())).cancel()
        live = [submit(row(n)) for n in range(2)]
    assert ab.wait_all(live, TIMEOUT) == [0, 1]


@on_every_loop
def test_a_run_that_times_out_frees_its_place_while_every_worker_is_busy(engine, run):
    program = engine.compile(single(same), max_in_flight=1, max_queued=0)

    async def main():
        for _ in range(5):
            with anyio.move_on_after(0.001) as scope:
                await program.run(1)
            assert scope.cancelled_caught

    with all_workers_busy(engine):
        run(main)
        live = program.submit(2)
    assert live.wait(TIMEOUT) == 2


@pytest.mark.parametrize("arrival", ["value", "finished future"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "blocking task"])
def test_a_cancel_frees_the_inputs_while_every_worker_is_busy(engine, kind, arrival):
    submit, x = submitter(kind, engine, same), row()
    reference = weakref.ref(x)
    with all_workers_busy(engine):
        future = submit(ARRIVALS[arrival](x))
        del x
        assert not is_freed(reference)
        assert future.cancel()
        until(lambda: is_freed(reference))


@pytest.mark.parametrize("kind", LIMITED)
def test_a_run_whose_input_fails_frees_its_place(engine, kind):
    submit = submitter(kind, engine, same, **LIMITED[kind])
    for _ in range(10):
        future = submit(x := ab.Future())
        x.set_exception(MyError())
        with pytest.raises(MyError):
            future.wait(TIMEOUT)
        until(lambda: not engine.work_scheduler.pending)


def test_a_run_that_waits_for_its_input_does_not_keep_out_the_run_that_makes_it(engine):
    program, x = engine.compile(single(abs), max_in_flight=1), ab.Future()
    waiting = program.submit(x)
    x.set_result(-program.submit(-1).wait(TIMEOUT))
    assert waiting.wait(TIMEOUT) == 1
