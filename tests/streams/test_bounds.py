"""What is held while a device is behind is bounded, and the host runs ahead within that bound."""

import asyncio
import gc
import itertools
import multiprocessing
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.testing import hold
from tests.rigs import TIMEOUT, queued, until_quiet

X = np.ones(4)
TRIPS_AHEAD = 16
xp = ab.Device("sim:0").xp


def add_one(x):
    return x + 1


def bytes_kept_by(action):
    gc.collect()
    tracemalloc.start()
    try:
        kept = action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


def test_a_loop_runs_only_so_far_ahead_of_its_device():
    made, alive, began = [], [], threading.Event()

    def trip(x):
        y = x + 1
        made.append(weakref.ref(y))
        alive.append(sum(array() is not None for array in made))
        if len(made) == 2:
            began.set()
        return y

    step = ab.task(trip, returns=X)

    def loop(x):
        return ab.while_loop(lambda i, x: i < 100, lambda i, x: (i + 1, step(x)), 0, x)[1]

    with ab.Engine(1) as engine:
        program = engine.compile(ab.trace(loop, X), device="sim:0")
        with hold("sim:0"):
            run = program.submit(X)
            assert began.wait(TIMEOUT)
            for _ in range(200):  # The only worker gets every chance to go on.
                queued(engine.submit(int))
            assert len(made) <= TRIPS_AHEAD + 1
        assert ab.to_host(run.result(TIMEOUT)).tolist() == [101] * 4
    assert max(alive) <= 2 * TRIPS_AHEAD


FANS = {
    "callbacks": lambda engine, shards, i: shards.then(lambda done: done.value()[i] + 1),
    "tasks": lambda engine, shards, i: engine.submit(lambda all_: all_[i] + 1, shards),
}


@pytest.mark.parametrize("take", FANS.values(), ids=FANS)
def test_fan_out_holds_memory_in_proportion_to_the_shards(engine, take):
    def cost(count):
        def fan_out():
            parts = [take(engine, shards, i) for i in range(count)]
            queued(*parts)
            return parts

        with hold("sim:0"):
            shards = engine.submit(ab.task(lambda: [xp.ones(1) for _ in range(count)], "sim:0"))
            queued(shards)
            size, parts = bytes_kept_by(fan_out)
        assert ab.to_host(ab.gather(parts).result(TIMEOUT)[-1]).tolist() == [2]
        return size / count

    assert cost(400) < 1.25 * cost(40)


@pytest.mark.parametrize("way", ["a closure", "a future"])
def test_fan_out_takes_steps_in_proportion_to_the_shards(way):
    def lines_for_each(count):
        lines, shards = itertools.count(), [xp.ones(1) for _ in range(count)]
        whole = ab.Future()
        whole.set_result(shards)

        def note(frame, event, arg):
            next(lines)
            return note

        with ab.Engine(1) as engine:
            queued(engine.submit(sys.settrace, note))
            for i in range(count):
                if way == "a closure":
                    queued(engine.submit(lambda i: shards[i] + 1, i))
                else:
                    queued(engine.submit(lambda all_, i: all_[i] + 1, whole, i))
            queued(engine.submit(sys.settrace, None))
        return next(lines) / count

    assert lines_for_each(400) < 1.25 * lines_for_each(40)


@pytest.mark.parametrize("change", ["nothing", "replace", "append"])
def test_a_shard_that_is_dropped_is_not_reused_under_its_reader(engine, change):
    shards = [xp.ones(1) for _ in range(40)]
    engine.submit(ab.task(lambda: shards[0] + 1, "sim:0")).result(TIMEOUT)
    if change == "replace":
        shards[-1] = None
        shards[-1] = xp.ones(1)
    elif change == "append":
        shards.append(xp.ones(1))
    with hold("sim:0"):
        total = engine.submit(ab.task(lambda: shards.pop() + 1, "sim:0"))
        queued(total)
        others = [xp.zeros(1) for _ in range(4)]
    assert ab.to_host(total.result(TIMEOUT)).tolist() == [2]
    assert not any(ab.to_host(others))


def growth_by_readers(read):
    with ab.Engine() as engine:
        future = engine.submit(ab.task(add_one, "sim:0"), X)

    def read_on_new_streams(count):
        for _ in range(count):
            with ab.Stream("sim:0") as stream:
                read(future, TIMEOUT)
            stream.synchronize(TIMEOUT)

    def growth():
        read_on_new_streams(100)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        read_on_new_streams(300)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before

    return bytes_kept_by(growth)[1]


@pytest.mark.parametrize("read", [ab.Future.wait, ab.Future.result])
def test_a_future_keeps_nothing_for_each_stream_that_once_read_it(read):
    # In a new process, since the simulator's clocks grow with the streams that other tests left.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(growth_by_readers, read).result() < 300 * 200


LINKS = {
    "then": lambda engine, tail: tail.then(lambda parent: parent.value() + 1),
    "then on the engine": lambda engine, tail: tail.then(
        lambda parent: parent.value() + 1, executor=engine
    ),
    "then_async": lambda engine, tail: tail.then_async(lambda done: engine.submit(add_one, done)),
    "a function": lambda engine, tail: engine.submit(add_one, tail),
    "a task on another device": lambda engine, tail: engine.submit(ab.task(add_one, "sim:1"), tail),
    "a run": lambda engine, tail: engine.compile(ab.trace(add_one, X), device="sim:0").submit(tail),
    "a lazy": lambda engine, tail: ab.Lazy(lambda: tail.wait() + 1),
    "gather": lambda engine, tail: ab.gather([tail]).then(lambda done: done.value()[0] + 1),
}


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_a_chain_on_a_held_device_is_queued_without_a_host_wait(engine, link):
    with hold("sim:0"):
        tail = engine.submit(ab.task(add_one, "sim:0"), X)
        for _ in range(40):
            tail = link(engine, tail)
        queued(tail)
    assert ab.to_host(tail.result(TIMEOUT)).tolist() == [42] * 4


def test_nested_loops_share_one_bound(engine):
    made = []

    def trip(x):
        made.append(weakref.ref(y := x + 1))
        return y

    def loop(body):
        return lambda x: ab.while_loop(lambda i, x: i < 6, lambda i, x: (i + 1, body(x)), 0, x)[1]

    graph = ab.trace(loop(loop(loop(ab.task(trip, returns=X)))), X)
    program = engine.compile(graph, device="sim:0")
    with hold("sim:0"):
        run = program.submit(X)
        until_quiet(engine)
        assert len(made) <= 2 * TRIPS_AHEAD
    assert ab.to_host(run.result(TIMEOUT)).tolist() == [217] * 4


def test_a_coroutine_that_replaces_its_state_runs_only_so_far_ahead(engine):
    made, is_ahead, most = [], threading.Event(), []

    class Solver:
        async def run(self, x):
            self.x = x
            for trip in range(200):
                self.x = self.x + 1
                made.append(weakref.ref(self.x))
                most.append(sum(array() is not None for array in made))
                if trip == TRIPS_AHEAD // 2:
                    is_ahead.set()
                await asyncio.sleep(0)
            return self.x

    with hold("sim:0"):
        future = engine.submit(Solver().run, ab.to_device(X, "sim:0"))
        assert is_ahead.wait(TIMEOUT)
        with pytest.raises(TimeoutError):
            future.wait(0.1)
    assert ab.to_host(future.result(TIMEOUT)).tolist() == [201] * 4
    assert max(most) < 3 * TRIPS_AHEAD
