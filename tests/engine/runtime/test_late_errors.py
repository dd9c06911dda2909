"""An error that is raised after a cancel is logged, though nobody can read it."""

import anyio
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import KINDS, Door, in_thread, on_every_loop, row, submitter, until
from tests.futures.test_future import done
from tests.rigs import TIMEOUT


def cancel_midway(kind, then):
    door = Door()

    def work(x):
        door()
        return then(x)

    with ab.Engine(threads=2) as engine:
        if kind == "stage":
            results = ab.Pipeline(engine, [lambda x: x and work(x)]).map([0, 1])
            assert next(results) == 0
            cancel = results.close
        elif kind == "callback":
            cancel = done(0).then(work, executor=engine).cancel
        else:
            cancel = submitter(kind, engine, work)(row()).cancel
        door.await_caller()
        cancel()
        if kind == "batched request":  # Its batch's run is cancelled by a worker.
            until(lambda: all(work.done() for work in list(engine.work_scheduler.pending)))
        door.open()


@pytest.fixture
def error(caplog):
    class Late(Exception):
        @staticmethod
        def throw(*args):
            raise Late

        @staticmethod
        def times_logged():
            return sum(Late in (record.exc_info or ()) for record in caplog.records)

    return Late


@pytest.mark.parametrize("kind", [*KINDS, "stage", "callback"])
def test_an_error_after_a_cancel_is_logged_once(kind, error):
    cancel_midway(kind, error.throw)
    assert error.times_logged() == 1


def test_a_result_after_a_cancel_is_dropped_in_silence(logged):
    for kind in (*KINDS, "stage", "callback"):
        cancel_midway(kind, lambda x: row())
    assert logged() == []


def test_a_lazys_error_after_a_cancel_is_logged(error):
    door = Door()
    lazy = ab.Lazy(lambda: error.throw(door()))
    wait = in_thread(lazy.wait)
    door.await_caller()
    assert lazy.cancel()
    door.open()
    with pytest.raises(ab.FutureCancelled):
        wait.wait(TIMEOUT)
    assert error.times_logged() == 1


@on_every_loop
def test_an_error_in_a_cancelled_coroutines_cleanup_is_logged(run, error):
    started = ab.Future()

    async def work():
        try:
            started.set_result(None)
            await anyio.sleep_forever()
        finally:
            raise error

    async def main():
        async with ab.Engine(threads=1) as engine:
            future = engine.submit(work)
            await started
            assert future.cancel()

    run(main)
    assert error.times_logged() == 1
