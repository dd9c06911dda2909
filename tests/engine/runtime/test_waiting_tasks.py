"""Tasks that wait bring that work forward, and do not fail because they are many."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.threads import workers
from tests.engine.runtime.kinds import all_workers_busy, row, same, submitter
from tests.rigs import TIMEOUT, until_quiet

WAYS = ["task", "run", "batcher", "pipeline", "chain", "executor", "returned", "coroutine"]


@pytest.fixture(autouse=True)
def few_may_block(monkeypatch):
    monkeypatch.setattr(workers, "MAX_BLOCKED_WORKERS", 8)


def waiter(way, engine, function):
    """A function of `x` that blocks until other work of the engine has given `function(x)`."""

    async def awaiting(x):
        return await engine.submit(function, x)

    if way == "pipeline":
        pipeline = ab.Pipeline(engine, [same, function])
        return lambda x: next(pipeline.map([x]))
    submit = {
        "task": submitter("task", engine, function),
        "run": submitter("run", engine, function, max_in_flight=1),
        "batcher": submitter("batched request", engine, function),
        "chain": lambda x: engine.submit(same, x).then_async(lambda f: engine.submit(function, f)),
        "executor": lambda x: engine.submit(same, x).then(
            lambda f: function(f.value()), executor=engine
        ),
        "returned": lambda x: engine.submit(engine.submit, function, x),
        "coroutine": lambda x: engine.submit(awaiting, x),
    }[way]
    return lambda x: submit(x).wait(TIMEOUT)


@pytest.mark.parametrize("way", WAYS)
def test_more_tasks_than_may_block_all_get_what_they_wait_for(way, monkeypatch):
    monkeypatch.setattr(workers, "_HOLD_BACK_SECONDS", 1000)  # Only what is expedited can start.
    with ab.Engine(threads=2) as engine:
        wait = waiter(way, engine, abs)
        with all_workers_busy(engine):
            futures = [engine.submit(wait, row(-n)) for n in range(50)]
        assert ab.wait_all(futures, TIMEOUT) == list(range(50))


def test_tasks_that_wait_for_a_plain_future_let_the_task_that_completes_it_start():
    go = ab.Future()
    with ab.Engine(threads=2) as engine:
        futures = [engine.submit(go.wait, TIMEOUT) for _ in range(20)]
        engine.submit(go.set_result, 1)
        assert ab.wait_all(futures, TIMEOUT) == [1] * 20


def test_only_a_chain_of_blocked_workers_is_refused():
    def nest(depth):
        return depth and engine.submit(nest, depth - 1).wait(TIMEOUT)

    with ab.Engine(threads=1) as engine:
        assert engine.submit(nest, 8).wait(TIMEOUT) == 0
        with pytest.raises(ab.Overloaded, match="each on the next"):
            engine.submit(nest, 20).wait(TIMEOUT)


def test_a_callback_may_wait_for_a_writer_of_what_a_later_run_takes(engine):
    def add(x):
        x += 1

    write, future = ab.task(add, mutates=["x"]), ab.Future()
    child = future.then(lambda parent: engine.submit(write, parent.value()).result(TIMEOUT))
    run = engine.compile(ab.trace(np.copy, np.ones(2))).submit(future)
    until_quiet(engine)
    future.set_result(np.ones(2))
    child.result(TIMEOUT)
    assert (run.result(TIMEOUT).tolist(), future.value().tolist()) == ([1, 1], [2, 2])
