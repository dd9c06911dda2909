"""The order in which queued tasks start, and what inherits a priority."""

import random
import threading

import anyio
import pytest

import anabranch as ab
from anabranch.futures.lowlevel import current_priority
from tests.engine.runtime.occupied import occupied, on_every_loop, run_on
from tests.rigs import TIMEOUT, until_quiet


@pytest.fixture
def engine():
    with ab.Engine(threads=1) as engine:
        yield engine


@pytest.fixture
def order():
    return []


@pytest.fixture
def start(engine, order):
    def submit(level, name, *inputs):
        with ab.priority(level):
            return engine.submit(lambda *_: order.append(name), *inputs)

    return submit


def test_higher_levels_go_first_and_equal_ones_keep_their_order(engine, start, order):
    levels = random.Random(0).choices([-(10**30), -2, -1, 0, 1, 7, 10**30], k=200)
    with occupied(engine):
        futures = [start(level, (-level, index)) for index, level in enumerate(levels)]
    ab.gather(futures).result(TIMEOUT)
    assert (len(order), order) == (200, sorted(order))


@pytest.mark.parametrize("level", [1.5, "1", None])
def test_a_priority_is_an_integer(level):
    with pytest.raises(TypeError, match="integer"), ab.priority(level):
        pass


def test_what_urgent_work_starts_is_urgent(engine, start, order):
    with occupied(engine):
        start(0, "plain")
        with ab.priority(1):
            engine.submit(engine.submit, order.append, "child")
    until_quiet(engine)
    assert (order, current_priority.get()) == (["child", "plain"], 0)


LINKS = {
    "itself": lambda engine, future: future,
    "then": lambda engine, future: future.then(id).then(id),
    "gather": lambda engine, future: ab.gather([future]),
    "any": lambda engine, future: ab.collect_any([future]),
    "task": lambda engine, future: engine.submit(id, future),
    "returned": lambda engine, future: engine.submit(lambda: future),
    "executor": lambda engine, future: future.then(id, executor=engine),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("wait", ["argument", "returned", "then"])
def test_what_urgent_work_waits_for_inherits_its_level(engine, start, order, link, wait):
    with occupied(engine):
        start(1, "between")
        with ab.priority(-1):
            needed = LINKS[link](engine, start(-1, "needed"))
        with ab.priority(2):
            urgent = {
                "argument": lambda: engine.submit(id, needed),
                "returned": lambda: engine.submit(lambda: needed),
                "then": lambda: needed.then(id, executor=engine),
            }[wait]()
        urgent.add_done_callback(lambda _: order.append("urgent"))
    until_quiet(engine)
    assert order == ["needed", "urgent", "between"]


def test_work_that_is_submitted_later_for_an_urgent_waiter_inherits_too(engine, start, order):
    given = ab.Future()
    later = given.then_async(lambda _: start(-1, "needed"))
    start(2, "urgent", later)
    until_quiet(engine)
    with occupied(engine):
        start(1, "between")
        given.set_result(None)
    until_quiet(engine)
    assert order == ["needed", "urgent", "between"]


def test_an_ordered_task_keeps_its_order_and_hurries_those_before_it(engine, start, order):
    note = ab.task(order.append, ordered=True)
    with occupied(engine):
        start(1, "between")
        engine.submit(note, "first")
        with ab.priority(2):
            engine.submit(note, "second")
    until_quiet(engine)
    assert order == ["first", "second", "between"]


@pytest.mark.parametrize(("level", "first"), [(2, "needed"), (None, "between")])
def test_a_thread_passes_on_only_a_level_that_it_asked_for(engine, start, order, level, first):
    with occupied(engine):
        start(-1, "between")
        needed = start(-2, "needed")
        wait = needed.result if level is None else ab.priority(level)(needed.result)
        with pytest.raises(TimeoutError):
            wait(1e-3)
    until_quiet(engine)
    assert order[0] == first


@on_every_loop
def test_an_await_passes_its_level_on(engine, start, order, loop):
    async def main():
        with occupied(engine):
            start(1, "between")
            needed = start(0, "needed")
            with ab.priority(2), anyio.move_on_after(1e-3):
                await needed

    run_on(loop, main)
    until_quiet(engine)
    assert order == ["needed", "between"]


@pytest.mark.parametrize(("level", "completer"), [(1, -1), (-1, 1)])
def test_a_callback_on_an_engine_has_its_registrants_level(engine, start, order, level, completer):
    given = ab.Future()
    with occupied(engine):
        start(0, "plain")
        with ab.priority(level):
            child = given.then(lambda _: order.append("callback"), executor=engine)
        with ab.priority(completer):
            given.set_result(None)
    child.result(TIMEOUT)
    until_quiet(engine)
    assert order == ["callback", "plain"][::level]


def test_urgent_work_passes_what_a_blocked_background_task_needs(engine, start, order):
    def background():
        part = engine.submit(order.append, "part")
        submitted.set()
        assert go.wait(TIMEOUT)
        part.result(TIMEOUT)

    submitted, go = threading.Event(), threading.Event()
    outer = engine.submit(background)
    assert submitted.wait(TIMEOUT)
    start(1, "urgent")
    go.set()
    outer.result(TIMEOUT)
    assert order == ["urgent", "part"]


def test_a_long_line_of_urgent_work_is_searched_once(engine, monkeypatch):
    visits, on_promote = [], ab.Future.on_promote
    monkeypatch.setattr(
        ab.Future, "on_promote", lambda *args: visits.append(None) or on_promote(*args)
    )
    head = tail = ab.Future()
    with ab.priority(1):
        for _ in range(500):
            tail = tail.then(id)
            engine.submit(id, tail)
    until_quiet(engine)
    head.set_result(None)
    assert 500 < len(visits) < 10 * 500


def test_urgent_work_gets_streams_of_its_own_and_stays_ordered(engine, rig):
    def double(x):
        return x * 2, ab.current_stream(rig.device)

    with rig.stall():
        made = engine.submit(ab.task(lambda: rig.full(1), device=rig.device))
        plain = engine.submit(double, made)
        with ab.priority(3):
            urgent = engine.submit(double, made)
        until_quiet(engine)
    (_, plain_stream), (doubled, urgent_stream) = plain.result(TIMEOUT), urgent.result(TIMEOUT)
    assert (rig.read(doubled), urgent_stream != plain_stream) == (2, True)
    if rig.device.kind == "cuda":
        assert urgent_stream.native.priority < plain_stream.native.priority
