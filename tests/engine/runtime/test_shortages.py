"""A call that raises for lack of threads, memory or files has had no effect."""

import asyncio
import contextlib
import errno
import threading

import pytest

import anabranch as ab
from anabranch.engine.threads import workers
from tests.engine.runtime.kinds import KINDS, Door, row, submitter, writer
from tests.rigs import TIMEOUT

ERRORS = [RuntimeError("can't start new thread"), MemoryError()]
for_each_error = pytest.mark.parametrize("error", ERRORS, ids=["threads", "memory"])


@contextlib.contextmanager
def raising(owner, name, error):
    def refuse(*args, **kwargs):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, refuse)
        yield


def noting(calls):
    return lambda x, *others: (calls.append(x[0]), x)[1]


def make_submit(kind, engine, calls):
    if kind.startswith("writing"):
        return writer(kind.split()[1], engine, noting(calls))
    limits = {"max_in_flight": 1, "max_queued": 0} if "run" in kind else {}
    return submitter(kind, engine, noting(calls), **limits)


@for_each_error
@pytest.mark.parametrize("kind", [*KINDS, "writing task", "writing run"])
def test_a_submit_that_gets_no_thread_never_runs_and_keeps_no_place(kind, error):
    calls, x = [], row(1)
    with ab.Engine(threads=2) as engine:
        submit = make_submit(kind, engine, calls)
        with raising(threading.Thread, "start", error), pytest.raises(type(error)):
            submit(x)
        assert not engine.work_scheduler.pending
        x[0] = 2
        submit(x).wait(TIMEOUT)
    assert calls == [2]


@pytest.mark.parametrize("kind", [*KINDS, "writing task", "writing run"])
def test_a_submit_that_runs_out_of_memory_halfway_never_runs_and_keeps_no_place(kind):
    class Full(dict):
        errors = [MemoryError()]  # noqa: RUF012

        def __setitem__(self, key, value):
            if self.errors:
                raise self.errors.pop()
            super().__setitem__(key, value)

    calls, x = [], row(1)
    with ab.Engine(threads=2) as engine:
        submit = make_submit(kind, engine, calls)
        engine.work_scheduler.pending = Full()
        with pytest.raises(MemoryError):
            submit(x)
        x[0] = 2
        submit(x).wait(TIMEOUT)
    assert calls == [2]


@for_each_error
@pytest.mark.parametrize("source", [list, iter])
def test_a_pipeline_that_gets_no_thread_reads_nothing(source, error):
    calls = []
    with ab.Engine(threads=2) as engine:
        pipeline = ab.Pipeline(engine, [calls.append])
        with raising(threading.Thread, "start", error), pytest.raises(type(error)):
            list(pipeline.map(source([1])))
        assert list(pipeline.map(source([2]))) == [None]
    assert calls == [2]


@for_each_error
@pytest.mark.parametrize("kind", ["task", "ordered task", "run", "batched request"])
def test_with_one_thread_left_a_submit_does_not_raise_and_runs_once(kind, error):
    calls, door = [], Door()
    with ab.Engine(threads=4) as engine:
        submit = make_submit(kind, engine, calls)
        engine.submit(door)
        door.await_caller()
        with raising(threading.Thread, "start", error):
            future = submit(row(1))
            door.open()
            future.wait(TIMEOUT)
    assert calls == [1]


def test_a_task_that_gets_no_stand_in_is_refused_its_wait_and_costs_no_worker():
    with ab.Engine(threads=1) as engine:
        engine.submit(int).wait(TIMEOUT)
        with raising(workers, "start_afresh", ERRORS[0]), pytest.raises(ab.Overloaded):
            engine.submit(ab.Future().wait).wait(TIMEOUT)
        assert engine.submit(lambda: engine.submit(abs, -1).wait()).wait(TIMEOUT) == 1


@pytest.mark.parametrize("cancel", [False, True])
def test_a_close_needs_no_new_thread(cancel):
    engine = ab.Engine(threads=1)
    future = engine.submit(abs, ab.Future())
    with raising(threading.Thread, "start", ERRORS[0]):
        engine.close(cancel)
    assert isinstance(future.exception(), ab.FutureCancelled if cancel else ab.EngineClosed)
    assert not engine.work_scheduler.workers.threads


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (asyncio, "new_event_loop", OSError(errno.EMFILE, "Too many open files")),
        (threading.Thread, "start", ERRORS[0]),
    ],
    ids=["files", "threads"],
)
def test_a_coroutine_that_gets_no_loop_never_starts_and_the_next_one_does(owner, name, error):
    calls = []

    async def note(x):
        calls.append(x)

    with ab.Engine(threads=1) as engine:
        engine.submit(int).wait(TIMEOUT)
        with raising(owner, name, error), pytest.raises(type(error)):
            engine.submit(note, 1).wait(TIMEOUT)
        engine.submit(note, 2).wait(TIMEOUT)
    assert calls == [2]
