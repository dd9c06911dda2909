"""Planned departures of workers, which lose no run and no state, and repeat no effect.

The scheduler and the workers share this process, so that each test can have its own.
"""

import asyncio
import logging
import sys
import threading
import types

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from distributed.core import Status

import anabranch as ab
from tests.engine.cluster.sites import PATIENCE, graph_of, until, worker_name


class Local:
    def __init__(self, dask_cluster, client, cluster):
        self.dask, self.client, self.cluster = dask_cluster, client, cluster
        self.compile = cluster.compile

    def workers(self):
        return {worker.name: worker for worker in list(self.dask.scheduler.workers.values())}

    def scale_up(self, count):
        self.dask.scale(count)
        until(lambda: len(self.workers()) == count)

    def begin_leaving(self, way, name):
        """Returns, once the worker is draining or gone, a future of the end of the request."""
        state = self.workers()[name]

        async def leave():
            if way == "retire":
                await self.client.retire_workers([state.address])
            elif way == "gracefully":
                await self.dask.workers[name].close_gracefully()
            elif way == "adapt":
                await self.dask.adapt(interval="1h").scale_down([name])
            else:
                assert name == max(self.dask.workers)
                self.dask.scale(len(self.dask.workers) - 1)
                await self.dask

        left = asyncio.run_coroutine_threadsafe(leave(), self.dask.loop.asyncio_loop)
        until(lambda: state.status != Status.running or left.done())
        return left

    def leave(self, way, name):
        self.begin_leaving(way, name).result(PATIENCE)


@pytest.fixture
def local():
    settings = {
        "distributed.scheduler.default-task-retries": 2,
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.validate": True,
    }
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as dask_cluster,
        Client(dask_cluster, set_as_default=False, timeout=PATIENCE) as client,
    ):
        cluster = ab.Cluster(client)
        try:
            yield Local(dask_cluster, client, cluster)
        finally:
            cluster.close(cancel=True)


def tallying(door):
    """Gives the sum of its inputs, from a constant, and their list, from an ordered task."""
    seen = []

    def note(x):
        seen.append(door.pass_through(x) if x == 2 else x)
        return seen, worker_name()

    graph = ab.Graph()
    x, total = graph.input("x"), graph.constant(np.zeros(1))
    graph.output(
        graph.call(np.add, total, x, out=total), graph.call(ab.task(note, ordered=True), x)
    )
    return graph


def tally_of(future):
    total, (seen, name) = future.result(PATIENCE)
    assert total[0] == sum(seen)
    return seen, name


WAYS = ["retire", "scale", "gracefully", "adapt"]


@pytest.mark.parametrize("way", WAYS)
def test_a_worker_that_leaves_loses_no_run_and_repeats_no_effect(local, door, way):
    local.scale_up(2)
    effect = local.compile(graph_of(lambda x: door.sign(x) or x))
    held = local.compile(graph_of(door.pass_through))
    echo = local.compile(graph_of(lambda x: x, pure=True))
    there = local.compile(graph_of(lambda x: door.sign(x) or x), workers=1)
    unfetched = there.submit("unfetched")
    assert echo(unfetched) == "unfetched"
    running = [held.submit(n) for n in range(2)]
    assert sorted(door.wait_for(3)) == ["0", "1", "unfetched"]
    queued = [effect.submit(f"queued{n}") for n in range(4)]
    chained = [echo.submit(future) for future in running]

    left = local.begin_leaving(way, 1)
    door.open()
    left.result(PATIENCE)
    assert list(local.workers()) == [0]
    names = [f"queued{n}" for n in range(4)]
    assert ab.wait_all([*running, *chained, *queued], PATIENCE) == [0, 1, 0, 1, *names]
    assert unfetched.result(PATIENCE) == "unfetched"
    assert sorted(door.visits()) == ["0", "1", *names, "unfetched"]


@pytest.mark.parametrize("way", WAYS)
def test_state_moves_when_its_worker_leaves(local, door, way):
    local.scale_up(2)
    decoy = local.compile(graph_of(abs), workers=0)  # State goes where there are fewest programs.
    program = local.compile(tallying(door), device="sim:0" if way == "scale" else "cpu")
    futures = [program.submit(n) for n in (1, 2, 3, 4)]
    door.wait_for(1)
    left = local.begin_leaving(way, 1)
    door.open()
    left.result(PATIENCE)
    assert list(map(tally_of, futures)) == [
        ([1], 1),
        ([1, 2], 1),
        ([1, 2, 3], 0),
        ([1, 2, 3, 4], 0),
    ]
    assert (list(local.workers()), decoy(-1)) == ([0], 1)


@pytest.mark.parametrize("way", ["scale", "gracefully", "adapt"])
def test_results_and_state_outlast_the_last_worker(local, door, way):
    effect = local.compile(graph_of(lambda x: door.sign(x) or x))
    echo = local.compile(graph_of(lambda x: x, pure=True))
    program = local.compile(tallying(door))
    unfetched = echo.submit(effect.submit("once"))  # Nothing holds the result that it came from.
    assert echo(unfetched) == "once"
    first, running, queued = (program.submit(n) for n in (1, 2, 3))
    door.wait_for(2)
    followers = [echo.submit(running), echo.submit(unfetched)]

    left = local.begin_leaving(way, 0)
    door.open()
    left.result(PATIENCE)
    assert not local.workers()
    assert unfetched.result(PATIENCE) == "once"
    assert [tally_of(first), tally_of(running)] == [([1], 0), ([1, 2], 0)]

    local.dask.scale(2 if way == "gracefully" else 1)  # It still counts the worker that closed.
    assert tally_of(queued)[0] == [1, 2, 3]
    assert (tally_of(followers[0]), followers[1].result(PATIENCE)) == (([1, 2], 0), "once")
    assert door.visits() == ["once", "0"]


def test_state_waits_for_its_named_worker_to_be_started_again(local, door):
    # As a job queue does, the specification knows the worker only by the name of its group.
    spec = {**local.dask.new_spec, "options": {**local.dask.new_spec["options"], "name": "job-0"}}

    def specify(entries):
        local.dask.worker_spec = {0: local.dask.worker_spec[0], **entries}
        local.dask.sync(local.dask._correct_state)

    specify({"job": spec})
    program = local.compile(tallying(door), workers="job-0")
    assert tally_of(program.submit(1)) == ([1], "job-0")
    specify({})
    waiting = program.submit(3)
    until(lambda: local.dask.scheduler.unrunnable)
    specify({"job": spec})
    assert tally_of(waiting) == ([1, 3], "job-0")


def test_workers_that_leave_together_lose_nothing(local, door):
    local.scale_up(2)
    held = local.compile(graph_of(door.pass_through))
    echo = local.compile(graph_of(lambda x: x, pure=True))
    followers = [echo.submit(held.submit(n)) for n in range(2)]
    door.wait_for(2)
    leaving = [local.begin_leaving("gracefully", name) for name in (0, 1)]
    door.open()
    for left in leaving:
        left.result(PATIENCE)
    local.dask.scale(3)
    assert ab.wait_all(followers, PATIENCE) == [0, 1]
    assert sorted(door.visits()) == ["0", "1"]


def test_an_adaptive_cluster_keeps_only_the_worker_with_state(local, door):
    local.scale_up(3)
    program = local.compile(tallying(door))
    _, home = tally_of(program.submit(1))
    local.dask.adapt(minimum=0, maximum=3, interval="10ms", wait_count=1)
    until(lambda: list(local.workers()) == [home])
    assert tally_of(program.submit(3)) == ([1, 3], home)
    del program
    until(lambda: not local.workers())


def test_a_worker_stays_if_its_state_cannot_move_and_it_may(local, door, logged):
    held = []

    def lock_up(x):
        held.append(threading.Lock())
        return len(held)

    movable = local.compile(tallying(door))
    assert tally_of(movable.submit(1)) == ([1], 0)
    local.leave("retire", 0)  # There is nowhere to go.
    assert tally_of(movable.submit(3)) == ([1, 3], 0)

    fixed = local.compile(graph_of(lock_up, ordered=True))
    assert fixed(0) == 1
    local.scale_up(2)
    local.leave("retire", 0)
    assert fixed(0) == 2

    local.leave("gracefully", 0)
    assert tally_of(movable.submit(4)) == ([1, 3, 4], 1)
    with pytest.raises(ConnectionError, match="state"):
        fixed.submit(0).result(PATIENCE)
    assert ["'lock_up'" in message for message in logged()] == [False, True, True]


def test_state_in_the_globals_of_an_installed_module_moves(local, monkeypatch):
    module = types.ModuleType("installed")
    exec("seen = []\ndef note(x):\n    seen.append(x)\n    return seen", vars(module))
    monkeypatch.setitem(sys.modules, "installed", module)
    program = local.compile(graph_of(module.note, ordered=True))
    assert program(1) == [1]
    local.scale_up(2)
    local.leave("retire", 0)
    module.seen.clear()  # As in another process.
    assert program(2) == [1, 2]


def test_state_moves_only_once_a_cancelled_run_has_returned(local, door):
    seen = []

    def note(x):
        if x == "cancelled":
            door.sign(x)
            until(lambda: "resume" in door.visits())
        seen.append(x)
        return seen

    program = local.compile(graph_of(note, ordered=True))
    local.scale_up(2)
    future = program.submit("cancelled")
    door.wait_for(1)
    future.cancel()
    host = local.dask.workers[0].handlers
    save = host["anabranch_save"]

    async def resume_and_save(programs):
        asyncio.get_running_loop().call_soon(door.sign, "resume")
        return await save(programs)

    host["anabranch_save"] = resume_and_save
    local.leave("retire", 0)
    assert program("next") == ["cancelled", "next"]


def test_a_worker_logs_an_error_that_is_raised_after_a_cancel(local, door, logged):
    def roll_back(x):
        raise OSError(door.pass_through(x))

    future = local.compile(graph_of(roll_back)).submit("too late")
    door.wait_for(1)
    future.cancel()
    assert list(map(str, until(logged))) == ["too late"]


def test_dasks_retries_neither_repeat_an_effect_nor_hide_its_error(local, door):
    program = local.compile(graph_of(lambda x: door.sign(x) or 1 / 0))
    with pytest.raises(ZeroDivisionError):
        program("once")
    assert door.visits() == ["once"]


def test_a_reset_gives_the_initial_state_wherever_that_has_moved(local):
    def refuse_negatives(x, _):
        return 1 / max(x, 0) and x

    graph = ab.Graph()
    x, first, second = graph.input("x"), *(graph.constant(np.zeros(100_000)) for _ in range(2))
    x = graph.call(refuse_negatives, x, graph.call(np.add, first, x, out=first))
    graph.output(graph.call(np.max, graph.call(np.add, second, x, out=second)))
    program = local.compile(graph)

    runs = [program.submit(1), program.submit(1)]
    program.reset()
    assert ab.wait_all([*runs, program.submit(5)], PATIENCE) == [1, 2, 5]
    local.scale_up(2)
    local.leave("retire", 0)
    assert program(1) == 6
    with pytest.raises(ZeroDivisionError):
        program(-1)
    with pytest.raises(ab.StateError):
        program(1)
    program.reset()
    assert program(1) == 1
