"""Pipelines on the host: order, overlap, backpressure, errors, state and leaving early."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import queue
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anabranch as ab
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import RemoteResult, Runnable
from anabranch.futures.loops import running_loop
from tests.futures.test_event_loops import until
from tests.rigs import TIMEOUT, until_quiet

SKIP = ab.Pipeline.SKIP


class StageError(Exception):
    pass


def same(x):
    return x


def fail_at(*bad):
    def check(x):
        if x in bad:
            raise StageError(x)
        return x

    return check


async def async_items(items):
    for item in items:
        await anyio.lowlevel.checkpoint()
        yield item


@pytest.mark.parametrize("source", [list, iter, async_items])
def test_every_kind_of_stage_source_and_loop(engine, drain, source):
    async def add_one(x):
        await anyio.lowlevel.checkpoint()
        return x + 1

    x = np.zeros(3)
    stages = [
        lambda n: np.full(3, float(n)),
        ab.trace(lambda x: x * 2, x),
        engine.compile(ab.trace(np.negative, x)),
        add_one,
        ab.task(np.sum, blocking=True),
        lambda x: engine.submit(float, x),
    ]
    pipeline = ab.Pipeline(engine, stages)
    assert drain(pipeline.map(source(range(12)))) == [3.0 - 6 * n for n in range(12)]
    assert drain(pipeline.map(source([]))) == []


def test_stages_and_the_consumer_all_work_at_once(engine):
    together = threading.Barrier(4, timeout=TIMEOUT)

    def meet_at(item):
        return lambda x: together.wait() * 0 + x if x == item else x

    stages = [meet_at(3), meet_at(2), meet_at(1)]
    results = map(meet_at(0), ab.Pipeline(engine, stages, depth=1).map(range(6)))
    assert list(results) == list(range(6))


def test_order_is_kept_when_a_later_item_finishes_first(engine):
    second_is_done, seen = ab.Future(), []

    def overtake(x):
        if x == 1:
            second_is_done.set_result(0)
        return second_is_done if x == 0 else x

    stages = [overtake, ab.task(lambda x: seen.append(x) or x, ordered=True)]
    assert list(ab.Pipeline(engine, stages).map(range(4))) == seen == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_stage_holds_depth_items_and_the_source_waits(engine, depth):
    read, full = [], threading.Event()

    def source():
        for n in itertools.count():
            read.append(n)
            if len(read) == 1 + 2 * depth + 5:
                full.set()
            yield n

    stages = [same, ab.Pipeline.stage(same, depth=5), same]
    results = ab.Pipeline(engine, stages, depth).map(source())
    assert not read
    assert next(results) == 0
    assert full.wait(TIMEOUT)
    until_quiet(engine)
    results.close()
    assert len(read) == 1 + 2 * depth + 5


def test_memory_does_not_grow_with_the_number_of_items(engine):
    results = ab.Pipeline(engine, [same, lambda x: x if x % 2 else SKIP]).map(itertools.count())
    blocks = []
    for _ in range(2):
        assert sum(1 for _ in itertools.islice(results, 1000)) == 1000
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 900


def test_several_inputs_bind_by_position_or_name_and_one_takes_the_whole(engine):
    a, b = np.full(2, 5.0), np.ones(2)
    subtract = ab.trace(lambda a, b: a - b, a, b)
    items = [(a, b), {"b": b, "a": a}, (engine.submit(same, a), b), engine.submit(same, (a, b))]
    results = ab.Pipeline(engine, [subtract]).map([*items, a], return_exceptions=True)
    *good, bad = results
    np.testing.assert_array_equal(good, np.full((4, 2), 4.0))
    assert isinstance(bad, ab.InputError)
    assert "'b' is missing" in str(bad)

    whole = ab.trace(lambda pair: pair[0] - pair[1], (a, b))
    np.testing.assert_array_equal(list(ab.Pipeline(engine, [whole]).map([(a, b)])), [a - b])
    named = ab.Pipeline(engine, [ab.trace(lambda a: -a, a)]).map([{"a": a}])
    np.testing.assert_array_equal(list(named), [-a])
    assert list(ab.Pipeline(engine, [len]).map([(a, b), {"a": a}])) == [2, 1]


def test_another_kind_of_program_is_handed_futures(engine):
    class Remote:
        def __init__(self, fn):
            self.fn, self.given, self.made = fn, [], []

        def submit(self, *args, **kwargs):
            self.given.append([*args, *kwargs.values()])
            self.made.append(engine.submit(self.fn, *args, **kwargs))
            return self.made[-1]

    stages = [Remote(lambda x: x + 1), Remote(lambda x: (x, 1)), Remote(lambda a, b: a - b)]
    assert list(ab.Pipeline(engine, stages).map(range(4))) == list(range(4))
    assert stages[1].given == [[future] for future in stages[0].made]
    assert [[part.value() for part in call] for call in stages[2].given][-1] == [4, 1]
    assert list(ab.Pipeline(engine, stages[2:]).map([{"b": 1, "a": 3}])) == [2]


def test_a_batcher_is_a_stage(engine):
    row = np.ones((1, 2))
    graph = ab.trace(lambda a, b: a - b, row, row, dynamic={"a": [0], "b": [0]})
    batcher = ab.Batcher(engine.compile(graph), max_size=4, max_delay=0.001)
    stages = [lambda n: (row * n, row), ab.Pipeline.stage(batcher, depth=8)]
    results = list(ab.Pipeline(engine, stages).map(range(12)))
    np.testing.assert_array_equal(results, [row * (n - 1) for n in range(12)])


def test_a_value_may_stay_where_it_is_between_two_such_programs(engine):
    class Far(RemoteResult):
        """It completes only if nobody has said that its value may stay where it is."""

        stays = False

        def leave_in_place(self):
            self.stays = True
            return self.run

        def part(self, key):
            return far(lambda value: value[key], self)

    def far(fn, *inputs):
        future = Far()
        future.run = engine.submit(fn, *(getattr(x, "run", x) for x in inputs))
        return future

    class Remote(Runnable):
        def __init__(self, fn, *examples):
            self.fn, self.made = fn, []
            self.interface = lambda: Interface.of_graph(ab.trace(fn, *examples))

        def submit(self, *inputs):
            self.made.append(far(self.fn, *inputs))
            return self.made[-1]

    class Last(Remote):
        def submit(self, *inputs):
            return super().submit(*inputs).run

    x = np.ones(2)
    stages = [Remote(lambda x: -x, x), Remote(lambda x: (x, x * 3), x), Last(np.subtract, x, x)]
    results = list(ab.Pipeline(engine, stages).map([x * n for n in range(5)]))
    np.testing.assert_array_equal(results, [x * 2 * n for n in range(5)])
    assert [(f.stays, f.done()) for s in stages[:2] for f in s.made] == [(True, False)] * 10


def test_coroutines_run_on_the_consumers_loop_and_in_its_context(engine, run):
    request = contextvars.ContextVar("request")

    async def note(seen):
        return [*seen, (running_loop(), request.get())]

    graph = ab.Graph()
    graph.output(graph.call(note, graph.input("seen")))

    async def main():
        request.set("mine")
        pipeline = ab.Pipeline(engine, [same, note, lambda seen: note(seen), graph])
        results = [seen async for seen in pipeline.map([[]] * 5)]
        assert results == [[(running_loop(), "mine")] * 3] * 5

    run(main)


def test_a_sync_source_is_read_on_one_thread_off_the_loop(engine, run):
    inbox, threads = queue.Queue(), set()

    def source():
        while (item := inbox.get(timeout=TIMEOUT)) < 5:
            threads.add(threading.get_ident())
            yield item

    async def main():
        inbox.put(0)
        async for result in ab.Pipeline(engine, [same]).map(source()):
            inbox.put(result + 1)  # The source waits for this, so results must not wait for it.
        assert result == 4

    run(main)
    assert len(threads) == 1
    assert threading.get_ident() not in threads


def test_a_slow_consumer_still_lets_the_loop_turn(engine, run):
    async def main():
        results = ab.Pipeline(engine, [same], depth=8).map(range(8))
        await anext(results)
        await until(results._flow.has_results)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(results)
        assert scope.cancelled_caught
        assert [result async for result in results] == list(range(1, 8))

    run(main)


# Errors


def test_a_failing_item_raises_in_its_place(engine, drain, logged):
    later, got = [], []
    stages = [
        fail_at(3, 4),
        ab.Pipeline.stage(lambda x: later.append(x) or x, flush=lambda: later.append("flushed")),
    ]
    results = ab.Pipeline(engine, stages).map(itertools.count())
    with pytest.raises(StageError) as caught:
        drain(results, got)
    assert caught.value.args == (3,)
    assert caught.value.__notes__ == ["in the pipeline's stage 0 (check), at item 3"]
    assert caught.traceback[-1].name == "check"
    assert drain(results) == []
    engine.close()
    assert got == later == [0, 1, 2]
    del caught
    assert logged() == []


def test_errors_are_yielded_on_request(engine, drain):
    pipeline = ab.Pipeline(engine, [fail_at(0, 3), fail_at(4), lambda x: -x])
    results = drain(pipeline.map(range(6), return_exceptions=True))
    assert [r.args if isinstance(r, StageError) else r for r in results] == [
        *[(0,), -1, -2, (3,), (4,), -5]
    ]


@pytest.mark.parametrize("wrap", [iter, async_items])
def test_the_sources_error_comes_after_its_items_and_is_always_raised(engine, drain, wrap):
    got = []
    results = ab.Pipeline(engine, [same]).map(wrap(map(fail_at(3), range(5))), True)
    with pytest.raises(StageError):
        drain(results, got)
    assert got == [0, 1, 2]


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
def test_a_stage_cannot_end_the_loop_by_accident(engine, drain, error):
    def stop(x):
        raise error

    with pytest.raises(RuntimeError, match=error.__name__) as caught:
        drain(ab.Pipeline(engine, [stop]).map(range(3)))
    assert isinstance(caught.value.__cause__, error)


def test_an_exit_is_raised_even_where_errors_are_yielded(engine):
    def leave(x):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        list(ab.Pipeline(engine, [leave]).map(range(3), return_exceptions=True))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda e: ab.Pipeline([same], e), TypeError, "an Engine first"),
        (lambda e: ab.Pipeline(e, same), TypeError, "must be a list"),
        (lambda e: ab.Pipeline(e, []), ValueError, "at least one stage"),
        (lambda e: ab.Pipeline(e, [same, "decode"]), TypeError, "stage 1 must be a graph"),
        (lambda e: ab.Pipeline(e, [same], depth=0), ValueError, "depth must be"),
        (lambda e: ab.Pipeline.stage(same, depth=1.5), ValueError, "depth must be"),
        (lambda e: ab.Pipeline.stage(same, flush=True), TypeError, "flush must be a function"),
        (lambda e: ab.Pipeline(e, [same]).map(3), TypeError, "items must be an iterable"),
    ],
)
def test_mistakes_are_named(engine, make, error, message):
    with pytest.raises(error, match=message):
        make(engine)


# State


class Chunks:
    def __init__(self, size):
        self.size, self.held = size, []

    def add(self, x):
        self.held.append(x)
        return self.rest() if len(self.held) == self.size else SKIP

    def rest(self):
        held, self.held = self.held, []
        return held or SKIP


def test_a_stage_drops_items_and_emits_a_last_one(engine, drain):
    pairs, triples = Chunks(2), Chunks(3)
    stages = [ab.Pipeline.stage(chunks.add, flush=chunks.rest) for chunks in (pairs, triples)]
    pipeline = ab.Pipeline(engine, stages)
    assert drain(pipeline.map(range(9))) == [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8]]]
    assert drain(pipeline.map(range(6))) == [[[0, 1], [2, 3], [4, 5]]]
    assert drain(pipeline.map([])) == []


def test_a_failing_flush_is_an_item_that_fails(engine):
    pipeline = ab.Pipeline(engine, [ab.Pipeline.stage(same, flush=lambda: 1 / 0)])
    assert isinstance(list(pipeline.map([1], return_exceptions=True))[1], ZeroDivisionError)
    with pytest.raises(ZeroDivisionError, match="at its flush"):
        list(pipeline.map([1]))


def test_a_method_that_is_a_task_keeps_its_options(engine):
    class Total:
        total = 0

        @ab.task(ordered=True)
        async def add(self, x):
            before = self.total
            await asyncio.sleep(0)
            await engine.submit(same, None)
            self.total = before + x
            return self.total

    results = ab.Pipeline(engine, [Total().add], depth=4).map(range(20))
    assert list(results) == list(itertools.accumulate(range(20)))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "drop", "fail", "sum"]), st.integers(1, 3)),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 20),
)
def test_any_pipeline_gives_the_serial_answer(kinds, count):
    def make(kind):
        total = [0]

        def step(x):
            total[0] += x
            if kind == "fail" and x % 5 == 0:
                raise StageError(x)
            return {"drop": x if x % 3 else SKIP, "sum": total[0]}.get(kind, x + 1)

        return step, (lambda: total[0]) if kind == "sum" else None

    expected = list(range(count))
    for step, flush in (make(kind) for kind, _ in kinds):
        for position, x in enumerate(expected):
            try:
                expected[position] = x if isinstance(x, StageError) else step(x)
            except StageError as error:
                expected[position] = error
        expected = [x for x in expected if x is not SKIP] + ([flush()] if flush else [])

    made = [(*make(kind), depth) for kind, depth in kinds]
    stages = [ab.Pipeline.stage(step, depth=depth, flush=flush) for step, flush, depth in made]
    with ab.Engine(threads=3) as engine:
        results = list(ab.Pipeline(engine, stages).map(range(count), return_exceptions=True))
    assert list(map(repr, results)) == list(map(repr, expected))


# Leaving early


class Payload:
    def __init__(self, number):
        self.number = number


class Endless:
    """A source and a stage that never finishes any item but the first."""

    def __init__(self):
        self.alive = weakref.WeakSet()
        self.is_stuck, self.was_stopped, self.was_closed = (threading.Event() for _ in range(3))

    def items(self):
        try:
            for number in itertools.count():
                self.alive.add(payload := Payload(number))
                yield payload
        finally:
            self.was_closed.set()

    async def async_items(self):
        try:
            for number in itertools.count():
                yield Payload(number)
        finally:
            await anyio.lowlevel.checkpoint()
            self.was_closed.set()

    def stage(self, payload):
        if payload.number == 1:
            self.is_stuck.set()
            while not ab.stop_requested():
                self.was_stopped.wait(0.001)
            self.was_stopped.set()
        return payload.number


def test_break_stops_the_work_and_frees_everything_without_the_collector(engine, logged):
    endless = Endless()
    source = endless.items()
    gc.disable()
    try:
        for _ in ab.Pipeline(engine, [same, endless.stage]).map(source):
            assert endless.is_stuck.wait(TIMEOUT)
            break
        assert endless.was_closed.wait(TIMEOUT)
        assert endless.was_stopped.wait(TIMEOUT)
        until_quiet(engine)
        assert not endless.alive
        assert not engine.work_scheduler.pending
    finally:
        gc.enable()
    assert logged() == []


def test_break_works_while_a_yielded_error_is_kept(engine):
    endless, graph = Endless(), ab.trace(np.negative, np.ones(2))
    for error in ab.Pipeline(engine, [graph]).map(endless.items(), return_exceptions=True):
        assert isinstance(error, ab.InputError)
        break
    assert endless.was_closed.wait(TIMEOUT)


@pytest.mark.parametrize("source", ["items", "async_items"])
@pytest.mark.parametrize("way_out", ["break", "cancel", "aclose"])
def test_leaving_an_async_loop_stops_the_work(run, source, way_out, logged):
    endless = Endless()

    async def main():
        async with ab.Engine(threads=2) as engine:
            pipeline, items = ab.Pipeline(engine, [endless.stage]), getattr(endless, source)()
            if way_out == "aclose":
                async with contextlib.aclosing(pipeline.map(items)) as results:
                    await anext(results)
                    await until(endless.is_stuck.is_set)
            else:
                with anyio.CancelScope() as scope:
                    async for _ in pipeline.map(items):
                        await until(endless.is_stuck.is_set)
                        if way_out == "break":
                            break
                        scope.cancel()
            await until(endless.was_stopped.is_set)

    run(main)
    assert endless.was_closed.wait(TIMEOUT)
    assert logged() == []


def test_a_source_that_waits_for_ever_holds_nobody_up(run):
    inbox, was_cancelled = queue.Queue(), []

    async def silent():
        yield 0
        try:
            await anyio.sleep_forever()
        finally:
            was_cancelled.append(True)

    async def main():
        inbox.put(0)
        async with ab.Engine(threads=1) as engine:
            for source in (iter(inbox.get, None), silent()):
                async for _ in ab.Pipeline(engine, [same]).map(source):
                    break
        assert was_cancelled

    run(main)
    inbox.put(None)


def test_futures_that_the_source_gave_are_not_cancelled(engine):
    theirs = ab.Future()
    for _ in ab.Pipeline(engine, [same]).map([0, theirs]):
        break
    assert theirs.try_set_result(1)


@pytest.mark.parametrize("cancel", [False, True])
def test_closing_the_engine_ends_a_loop_that_is_under_way(engine, cancel):
    endless = Endless()
    pipeline = ab.Pipeline(engine, [same])
    results, unstarted = pipeline.map(endless.items(), return_exceptions=True), pipeline.map([1])
    next(results)
    engine.close(cancel)
    assert endless.was_closed.wait(TIMEOUT)
    with pytest.raises((ab.EngineClosed, ab.FutureCancelled), match="closed"):
        list(results)
    for late in (lambda: next(unstarted), lambda: pipeline.map([1])):
        with pytest.raises(ab.EngineClosed):
            late()


def test_a_task_finishes_its_pipeline_on_one_worker_while_the_engine_closes():
    with ab.Engine(threads=1) as engine:
        pipeline = ab.Pipeline(engine, [np.ones, ab.trace(np.sum, np.ones(2))])

        def total():
            while not engine.work_scheduler.closing:
                threading.Event().wait(0.001)
            return sum(pipeline.map([2] * 20))

        future = engine.submit(total)
    assert future.result() == 40


def test_the_progress_bar_counts_dropped_items_too(engine, capsys):
    stage = ab.Pipeline.stage(lambda x: x if x % 2 else SKIP, flush=lambda: -1)
    pipeline = ab.Pipeline(engine, [stage])
    for result in pipeline.map(range(4), progress=True):
        print(result)
    out, err = capsys.readouterr()
    assert out.split() == ["1", "3", "-1"]
    assert "4/4" in err
    assert len(list(pipeline.map(iter(range(4)), progress=True))) == 3
    assert "4/?" in capsys.readouterr().err
    assert len(list(pipeline.map(range(4)))) == 3
    assert capsys.readouterr().err == ""
