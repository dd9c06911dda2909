"""Work keeps its place while it waits for an input, but never waits for later work."""

import asyncio
import concurrent.futures
import queue
import socket
import sys
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import deadlocks
from anabranch.testing import hold
from tests.engine.runtime.kinds import Door, in_thread, submitter, until, writer
from tests.rigs import TIMEOUT, until_quiet


@pytest.fixture(params=["ordered task", "ordered run", "limited run", "state", "written input"])
def line(request, engine):
    """`line(x)` submits work that takes turns. Each gives the digits of all `x` so far."""
    number = np.zeros(1)

    def append(number, digit):
        number[0] = 10 * number[0] + digit
        return int(number[0])

    if request.param == "written input":
        write = writer("run", engine, append)
        return lambda x: write(number, x)
    if request.param == "state":
        graph = ab.Graph()
        step = ab.task(append, mutates=[0])
        graph.output(graph.call(step, graph.constant(number), graph.input("x")))
        return engine.compile(graph).submit
    if request.param == "limited run":
        return submitter("ordered run", engine, lambda x: append(number, x), max_in_flight=1)
    return submitter(request.param, engine, lambda x: append(number, x))


@pytest.fixture
def looks(monkeypatch):
    """`looks()` returns once the places have been looked over a few more times."""
    counted, look = [], deadlocks.look
    monkeypatch.setattr(
        deadlocks, "look", lambda **options: (look(**options), counted.append(None))[0]
    )
    monkeypatch.setattr(deadlocks, "_LATER_LOOK_SECONDS", 1e-3)

    def wait():
        counted.clear()
        until(lambda: len(counted) > 3)

    return wait


@pytest.mark.parametrize("maker", ["task", "run", "callback"])
def test_a_place_is_kept_for_an_input_that_is_being_made(engine, line, looks, monkeypatch, maker):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)
    theirs, ours = socket.socketpair()
    late = submitter("run" if maker == "run" else "task", engine, lambda x: theirs.recv(1)[0])(1)
    first, second = line(late.then(ab.Future.value) if maker == "callback" else late), line(2)
    second.then(id)
    with theirs, ours:
        looks()
        ours.send(bytes([1]))
        assert ab.wait_all([first, second], TIMEOUT) == [1, 12]


def test_a_place_is_kept_for_an_input_that_a_library_waits_for(engine, line, looks, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)
    with hold("sim:0"):
        late = engine.submit(lambda: ab.to_host(ab.Device("sim:0").xp.ones(1) + 0)[0])
        first, second = line(late), line(2)
        second.then(id)
        looks()
    assert ab.wait_all([first, second], TIMEOUT) == [1, 12]


def test_a_place_is_kept_for_a_blocked_input_while_a_thread_is_busy(
    engine, line, looks, monkeypatch
):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 1e-9)
    monkeypatch.setattr(deadlocks, "_MORE_PATIENCE", float("inf"))
    door = Door()
    timer = threading.Timer(TIMEOUT, door.open)
    timer.start()
    first, second = line(engine.submit(door, 1)), line(2)
    second.then(id)
    looks()
    timer.cancel()
    door.open()
    assert ab.wait_all([first, second], TIMEOUT) == [1, 12]


def taken_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def enter(lock):
    with lock:
        pass


BLOCKERS = {
    "event": (threading.Event, lambda event: event.wait(TIMEOUT), lambda event: event.set()),
    "lock": (taken_lock, lambda lock: lock.acquire(timeout=TIMEOUT), lambda lock: lock.release()),
    "with": (taken_lock, enter, lambda lock: lock.release()),
    "queue": (queue.Queue, lambda items: items.get(), lambda items: items.put(0)),
    "simple queue": (queue.SimpleQueue, lambda items: items.get(), lambda items: items.put(0)),
}


@pytest.mark.parametrize(("make", "wait", "release"), BLOCKERS.values(), ids=BLOCKERS)
def test_an_input_that_is_blocked_until_later_work_ends_lets_that_go_first(
    engine, line, monkeypatch, make, wait, release
):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    blocker = make()
    first = line(engine.submit(lambda: (wait(blocker), 2)[1]))
    try:
        assert line(1).wait(TIMEOUT) == 1
    finally:
        release(blocker)
    assert first.wait(TIMEOUT) == 12


@pytest.mark.parametrize(
    ("kind", "method"), [("event", "wait"), ("lock", "acquire"), ("simple queue", "get")]
)
def test_the_blocking_method_may_be_the_task_itself(engine, line, monkeypatch, kind, method):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr(deadlocks, "_MORE_PATIENCE", float("inf"))
    make, _, release = BLOCKERS[kind]
    blocker = make()
    first = line(engine.submit(getattr(blocker, method)).then(lambda _: 2))
    try:
        assert line(1).wait(TIMEOUT) == 1
    finally:
        release(blocker)
    assert first.wait(TIMEOUT) == 12


def test_only_a_queues_get_counts_as_blocked(engine, line, looks, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)
    theirs, ours = socket.socketpair()
    holder = SimpleNamespace(array=SimpleNamespace(get=theirs.recv), items=queue.SimpleQueue())
    first, second = line(engine.submit(lambda: holder.array.get(1)[0])), line(2)
    second.then(id)
    with theirs, ours:
        looks()
        ours.send(bytes([1]))
        assert ab.wait_all([first, second], TIMEOUT) == [1, 12]


@pytest.mark.parametrize("runner", ["engine", "pool"])
def test_a_thread_in_a_function_of_c_is_busy(engine, line, looks, monkeypatch, runner):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 1e-9)
    monkeypatch.setattr(deadlocks, "_MORE_PATIENCE", float("inf"))
    door, (theirs, ours) = Door(), socket.socketpair()
    make = ab.Engine if runner == "engine" else concurrent.futures.ThreadPoolExecutor
    with theirs, make(1) as executor, ours:
        reading = executor.submit(theirs.recv, 1)
        reading.add_done_callback(lambda _: door.open())
        until(reading.running if runner == "pool" else lambda: reading.runner_thread)
        first, second = line(engine.submit(door, 1)), line(2)
        second.then(id)
        looks()
        monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", TIMEOUT)
    assert ab.wait_all([first, second], TIMEOUT) == [1, 12]


def test_a_thread_that_seems_idle_for_a_moment_is_still_busy(monkeypatch):
    link, frames = ab.Future(), sys._current_frames()
    spot, answers = (sys._getframe(), 0), iter([True, True, False, False])
    until(lambda: deadlocks.Watched.no_thread)  # The thread that looks has ended.
    monkeypatch.setattr(deadlocks.Watched, "blocked", {})
    monkeypatch.setattr(deadlocks.Watched, "last_busy", 0.0)
    monkeypatch.setattr(deadlocks, "blocked_at", lambda *_: spot)
    monkeypatch.setattr(deadlocks, "has_busy_thread", lambda _: next(answers))
    found = [deadlocks._long_blocked({link: []}, frames, now) for now in (10, 15, 15.1, 16.1)]
    assert found == [set(), set(), set(), {link}]


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_an_input_that_awaits_an_event_lets_later_work_go_first(
    engine, line, monkeypatch, is_wrapped
):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    event = asyncio.Event()

    async def late():
        await event.wait()
        return 2

    first = line(engine.submit(late) if is_wrapped else engine.submit(event.wait).then(lambda _: 2))
    assert await line(1) == 1
    event.set()
    assert await first == 12


@pytest.mark.parametrize("way", ["blocks", "returns", "chains", "awaits"])
def test_work_whose_input_needs_later_work_lets_that_go_first(engine, line, monkeypatch, way):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", float("inf"))
    go = ab.Future()

    async def awaiting(_):
        return await line(1)

    late = {
        "blocks": lambda: engine.submit(lambda _: line(1).wait(TIMEOUT), go),
        "returns": lambda: engine.submit(lambda _: line(1), go),
        "chains": lambda: go.then_async(lambda _: line(1)),
        "awaits": lambda: engine.submit(awaiting, go),
    }[way]()
    first = line(late)
    go.set_result(None)
    assert first.wait(TIMEOUT) == 11
    assert line(3).wait(TIMEOUT) == 113


@pytest.mark.parametrize("make", [ab.Future, concurrent.futures.Future])
def test_an_input_of_unknown_origin_holds_up_a_waiter_only_so_long(line, monkeypatch, caplog, make):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    late = make()
    first = line(ab.as_future(late))
    assert line(1).wait(TIMEOUT) == 1
    late.set_result(2)
    assert first.wait(TIMEOUT) == 12
    assert "giving up its place" in caplog.text


def test_a_place_is_kept_while_nobody_waits_for_the_later_work_alone(line, looks, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)
    late = ab.Future()
    both = ab.gather([line(late), line(2)])
    looks()
    late.set_result(1)
    assert both.wait(TIMEOUT) == [1, 12]


def test_work_that_has_stepped_aside_can_be_cancelled(line, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    first = line(ab.Future())
    assert line(1).wait(TIMEOUT) == 1
    assert first.cancel()
    assert line(2).wait(TIMEOUT) == 12


def through_a_pool(call):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


async def awaited(start):
    return await start()


async def through_a_thread(start):
    return await asyncio.to_thread(lambda: start().result())


@pytest.mark.parametrize("way", ["own loop", "to_thread", "pool", "concurrent"])
def test_a_place_is_given_up_however_its_input_waits_for_a_later_one(
    engine, line, monkeypatch, way
):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001 if way == "pool" else float("inf"))
    go, later = ab.Future(), partial(line, 1)
    make = {
        "own loop": lambda _: asyncio.run(awaited(later)),
        "to_thread": lambda _: through_a_thread(later),
        "pool": lambda _: through_a_pool(lambda: later().result()),
        "concurrent": lambda _: later().to_concurrent().result(),
    }[way]
    second = line(engine.submit(make, go))
    go.set_result(None)
    assert second.wait(TIMEOUT) == 11


def test_work_that_is_only_polled_is_not_held_up_for_ever(line, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    promise = ab.Promise()
    second, first = line(promise.future), line(1)
    until(first.done)
    promise.set_result(2)
    assert second.wait(TIMEOUT) == 12


def test_many_places_give_way_in_a_few_looks(engine, monkeypatch):
    moves, look = [], deadlocks.look
    monkeypatch.setattr(deadlocks, "look", lambda **options: moves.append(look(**options)))
    step, go = submitter("ordered run", engine, lambda x: x + 1), ab.Future()
    seconds = [step(go.then_async(lambda _: step(0))) for _ in range(200)]
    go.set_result(None)
    assert ab.wait_all(seconds, TIMEOUT) == [2] * 200
    assert sum(moves) < 50


def test_a_close_finishes_the_work_behind_one_whose_input_never_comes(engine, line):
    stranded, ready = line(ab.Future()), [line(1), line(2)]
    engine.close()
    assert [future.value() for future in ready] == [1, 12]
    assert isinstance(stranded.exception(), ab.EngineClosed)


def test_a_close_lets_a_place_give_way(engine, line):
    door = Door()
    second = line(engine.submit(door).then_async(lambda _: line(1)))
    closed = in_thread(engine.close)
    until(lambda: engine.work_scheduler.closing)
    door.open()
    closed.wait(TIMEOUT)
    assert second.value() == 11


def test_only_the_work_that_is_in_the_way_gives_up_its_place(engine, monkeypatch, logged):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0)
    note = ab.task(lambda value: value, ordered=True)
    fill = ab.task(lambda x, value: x.fill(value), mutates=["x"])
    given, x = ab.Future(), np.zeros(1)
    noted = engine.submit(note, engine.submit(fill, x, given))
    assert engine.submit(note, 0).result(TIMEOUT) == 0
    last = engine.submit(fill, x, 2)
    until_quiet(engine)
    given.set_result(1)
    ab.wait_all([noted, last], TIMEOUT)
    assert (x.tolist(), len(logged())) == ([2], 1)
