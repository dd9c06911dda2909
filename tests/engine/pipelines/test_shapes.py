"""Pipelines that are not a line, on the host: what each part gives, holds and cancels."""

import gc
import itertools
import queue
import threading
import weakref

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.pipelines import flow, inboxes, pacing
from tests.engine.pipelines.test_pipeline import (
    Endless,
    Payload,
    StageError,
    async_items,
    fail_at,
    same,
)
from tests.rigs import TIMEOUT
from tests.stress.harness import until

P, SKIP = ab.Pipeline, ab.Pipeline.SKIP


def negative(x):
    return -x


def shown(results):
    return [result.args if isinstance(result, Exception) else result for result in results]


@pytest.fixture
def timers(monkeypatch):
    """The timers that have been asked for, each with its seconds. The test completes them."""
    made = queue.Queue()

    def after(seconds):
        made.put((seconds, timer := ab.Future()))
        return timer

    monkeypatch.setattr(flow, "after", after)
    return made


# Branches


def test_branches_give_a_tuple_or_a_dict_and_one_can_drop_the_item(engine, drain):
    odd = [lambda x: x if x % 2 else SKIP, str]
    assert drain(P(engine, [P.branch(negative, odd)]).map(range(4))) == [(-1, "1"), (-3, "3")]
    nested = P.branch(a=same, b=[negative, P.branch(same, P(engine, [abs, str]))])
    assert drain(P(engine, [nested]).map([2])) == [{"a": 2, "b": (-2, "2")}]


def test_all_the_stages_of_unequal_branches_work_at_once(engine):
    together = threading.Barrier(4, timeout=TIMEOUT)

    def meet_at(item):
        return lambda x: together.wait() * 0 + x if x == item else x

    stage = P.branch(meet_at(2), [meet_at(2), meet_at(1), meet_at(0)])
    assert list(P(engine, [stage], depth=1).map(range(5))) == [(n, n) for n in range(5)]


def test_the_first_branchs_error_is_raised_though_another_comes_sooner(engine, logged):
    has_failed = threading.Event()

    def late(x):
        assert x != 1 or has_failed.wait(TIMEOUT)
        return fail_at(1)(x)

    def early(x):
        if x == 1:
            has_failed.set()
            raise KeyError
        return x

    results = P(engine, [P.branch(a=[same, late], b=early)]).map(range(9))
    assert next(results) == {"a": 0, "b": 0}
    with pytest.raises(StageError, match=r"stage 0\[a\]\.1 \(late\), at item 1"):
        next(results)
    engine.close()
    assert not [error for error in logged() if isinstance(error, StageError)]


def test_an_error_in_one_branch_cancels_the_items_work_in_a_later_one(engine):
    endless = Endless()

    def fail(payload):
        assert payload.number != 1 or endless.is_stuck.wait(TIMEOUT)
        return fail_at(1)(payload.number)

    with pytest.raises(StageError):
        list(P(engine, [P.branch(fail, endless.stage)]).map(endless.items()))
    assert endless.was_stopped.wait(TIMEOUT)


def test_a_stuck_branch_stops_the_source_and_leaving_frees_everything(engine):
    endless = Endless()
    stages = [P.branch([same] * 3, endless.stage), P.batch(1), P.stage(same, expand=True)]
    pipeline = P(engine, stages)
    gc.disable()
    try:
        with pipeline.map(endless.items()) as results:
            next(results)
            until(lambda: len(endless.alive) >= 6)
            assert pipeline.statistics().stages[0].finished <= 7
        assert endless.was_closed.wait(TIMEOUT)
        until(lambda: not (endless.alive or engine.work_scheduler.pending))
    finally:
        gc.enable()


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("kind", ["task", "graph"])
def test_a_later_stage_of_a_branch_may_write_only_to_memory_of_its_own(engine, kind, device):
    def add(x):
        x += 1
        return x

    write = ab.task(add, device, mutates=[0])
    if kind == "graph":
        write = engine.compile(ab.trace(add, np.zeros(2)), device=device)

    def results(pick):
        inner = P.branch([pick, write])
        stages = [ab.task(dict, device), P.branch(same, inner), ab.task(same, "cpu")]
        return list(P(engine, stages).map([{"x": np.zeros(3)}]))

    ((item, (written,)),) = results(lambda item: item["x"][1:].copy())
    assert (item["x"].tolist(), written.tolist()) == ([0, 0, 0], [1, 1])
    with pytest.raises(ab.InputError, match="the other branches are reading"):
        results(lambda item: item["x"][1:])


# Expanding


@pytest.mark.parametrize("kind", [list, iter, np.array, async_items])
def test_each_element_goes_on_as_an_item(engine, drain, kind):
    stages = [P.stage(lambda n: SKIP if n == 4 else kind(range(n)), expand=True), negative]
    assert drain(P(engine, stages).map([2, 0, 4, 3])) == [0, -1, 0, -1, -2]


def test_an_endless_expansion_is_read_only_as_there_is_room_and_is_closed(engine):
    made, closed = [], []

    def count(start):
        try:
            for n in itertools.count(start):
                made.append(n)
                yield n
        finally:
            closed.append(start)

    with P(engine, [P.stage(count, expand=True), same]).map(range(0, 9000, 1000)) as results:
        assert list(itertools.islice(results, 5)) == list(range(5))
        until(lambda: 1000 in made and 6 in made)
    until(lambda: len(closed) == 2)
    assert set(made) <= {*range(5 + 2 + 1), 1000}


def test_an_expansion_that_is_left_is_asked_to_stop(engine):
    asked = queue.Queue()

    def elements(_):
        yield 0
        asked.put(ab.stop_requested())
        until(ab.stop_requested)
        asked.put(True)

    with P(engine, [P.stage(elements, expand=True)]).map([0]) as results:
        assert (next(results), asked.get(timeout=TIMEOUT)) == (0, False)
    assert asked.get(timeout=TIMEOUT)


def test_an_error_among_the_elements_is_the_items_own(engine):
    def elements(n):
        yield n
        yield fail_at(1)(n)

    pipeline = P(engine, [P.stage(elements, expand=True)])
    assert shown(pipeline.map(range(3), return_exceptions=True)) == [0, 0, 1, (1,), 2, 2]
    with pytest.raises(StageError, match=r"stage 0 \(elements\), at item 1"):
        list(pipeline.map(range(3)))
    with pytest.raises(TypeError, match="must return an iterable, got int"):
        list(P(engine, [P.stage(same, expand=True)]).map([1]))


def test_an_ordered_expansion_is_not_called_while_its_state_is_being_read(engine):
    held = []

    def refill(n):
        held[:] = [n] * 3
        return (held[position] for position in range(3))

    stage = P.stage(refill, expand=True, depth=4, flush=lambda: "z")
    assert list(P(engine, [stage]).map(range(3))) == [0, 0, 0, 1, 1, 1, 2, 2, 2, "z"]


def test_refilled_buffers_give_the_plain_answer_through_every_kind_of_stage(engine):
    def refilled(values):
        buffer = np.zeros(1)
        for buffer[0] in values:
            yield buffer

    stages = [
        P.stage(lambda pair: refilled([pair[0][0], pair[1][0]]), expand=True),
        P.branch(same, same),
        P.batch(4),
        lambda batch: [left[0] + right[0] for left, right in batch],
    ]
    results = P(engine, stages).map(P.zip(refilled(range(4)), refilled(range(10, 20))))
    assert list(results) == [[0, 20, 2, 22], [4, 24, 6, 26]]


def test_copies_of_a_buffer_do_not_pile_up_behind_a_stuck_item(engine):
    stuck, copies = ab.Future(), []

    def refilled():
        buffer = np.zeros(1)
        for buffer[0] in itertools.count():
            yield buffer

    def stage(x):
        copies.append(weakref.ref(x))
        return int(x[0]) or stuck

    with P(engine, [stage]).map(refilled(), ordered=False) as results:
        assert list(itertools.islice(results, 200)) == list(range(1, 201))
        assert sum(copy() is not None for copy in copies) < 10


# Batches


def test_batches_leave_errors_out_and_end_with_a_shorter_one(engine, drain):
    pipeline = P(engine, [fail_at(4), P.batch(3)], depth=1)
    results = drain(pipeline.map(range(8), return_exceptions=True))
    assert shown(results) == [[0, 1, 2], (4,), [3, 5, 6], [7]]
    assert drain(pipeline.map([])) == []
    assert list(P(engine, [P.batch(2), P.batch(2)]).map(range(5))) == [[[0, 1], [2, 3]], [[4]]]


def test_a_batch_leaves_when_its_first_item_has_waited(engine, timers):
    inbox = queue.Queue()
    pipeline = P(engine, [P.batch(3, max_delay=0.25)])
    with pipeline.map(iter(inbox.get, None)) as results:
        first = engine.submit(next, results)
        for n in range(2):
            inbox.put(n)
        seconds, timer = timers.get(timeout=TIMEOUT)
        until(lambda: pipeline.statistics().queued == 2 and not results._flow._moving.locked())
        assert (seconds, first.done()) == (0.25, False)
        timer.set_result(None)
        assert first.result(TIMEOUT) == [0, 1]
        for n in [2, 3, 4, None]:
            inbox.put(n)
        assert list(results) == [[2, 3, 4]]
    assert timers.get(timeout=TIMEOUT)[1].cancelled()


@pytest.mark.parametrize("max_delay", [0, 0.001])
def test_a_real_timer_sends_off_what_a_silent_source_has_given(engine, max_delay):
    inbox = queue.Queue()
    with P(engine, [P.batch(9, max_delay)]).map(iter(inbox.get, None)) as results:
        for n in range(3):
            inbox.put(n)
            assert next(results) == [n]
    inbox.put(None)


# Sources


def test_a_source_that_blocks_holds_up_no_other(engine, run):
    inbox = queue.Queue()

    async def silent():
        await anyio.sleep_forever()
        yield

    async def main():
        sources = iter(inbox.get, None), silent(), async_items("abc"), iter([0, 1, 2])
        async with P(engine, [same], depth=1).map(P.merge(*sources)) as results:
            found = [await anext(results) for _ in range(6)]
            inbox.put("late")
            assert await anext(results) == "late"
        assert [x for x in found if isinstance(x, str)] == [*"abc"]
        assert [x for x in found if isinstance(x, int)] == [0, 1, 2]

    run(main)
    inbox.put(None)


def test_merged_sources_take_turns_and_an_error_of_one_ends_the_loop(engine):
    pipeline = P(engine, [same], depth=1)
    assert list(pipeline.map(P.merge([0] * 3, [1] * 5))) == [0, 1, 0, 1, 0, 1, 1, 1]
    endless, found = Endless(), []
    next(payloads := endless.items())
    with pytest.raises(StageError):
        found += pipeline.map(P.merge(payloads, map(fail_at(2), range(9))), True)
    assert [x for x in found if not isinstance(x, Payload)] == [0, 1]
    assert endless.was_closed.wait(TIMEOUT)


def test_an_item_costs_no_more_for_the_number_of_merged_sources(engine, monkeypatch):
    looks, want = [], inboxes.Inbox.want
    monkeypatch.setattr(inboxes.Inbox, "want", lambda *arguments: looks.append(want(*arguments)))
    results = P(engine, [same]).map(P.merge(*([n, n] for n in range(300))))
    assert list(results) == [*range(300)] * 2
    assert len(looks) < 5 * 600


def test_a_zip_ends_with_its_shortest_source_and_closes_the_others(engine, drain):
    endless = Endless()
    sources = P.zip(async_items("ab"), endless.items(), P.zip([engine.submit(abs, -1), 2, 3]))
    results = drain(P(engine, [lambda row: (row[0], row[1].number, *row[2])]).map(sources))
    assert results == [("a", 0, 1), ("b", 1, 2)]
    assert endless.was_closed.wait(TIMEOUT)


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_a_zip_takes_no_more_from_a_later_source_than_a_list_has_partners_for(engine, depth):
    inbox = queue.Queue()
    for n in range(20):
        inbox.put(n)
    sources = P.zip(range(7), iter(inbox.get, None))
    assert list(P(engine, [sum], depth).map(sources)) == list(range(0, 14, 2))
    engine.close()
    assert inbox.get_nowait() == 7


@pytest.mark.parametrize("raises", [False, True])
def test_the_last_read_of_an_earlier_source_may_raise_or_never_return(engine, timers, raises):
    go_on = threading.Event()

    def first():
        yield 0
        go_on.wait()
        if raises:
            raise StageError

    results = P(engine, [same]).map(P.zip(first(), "a"))
    assert next(results) == (0, "a")
    _, timer = timers.get(timeout=TIMEOUT)
    if raises:
        go_on.set()
        with pytest.raises(StageError):
            next(results)
    else:
        timer.set_result(None)
        assert list(results) == []
        go_on.set()


def test_combined_sources_are_iterables_in_their_own_right(drain):
    assert drain(P.zip(range(3), async_items("abc"))) == [(0, "a"), (1, "b"), (2, "c")]


def test_the_progress_bar_counts_the_sources_items(engine, capsys):
    pipeline = P(engine, [P.stage(lambda x: [x] * 3, expand=True), P.batch(2)])
    for items, shows in [(P.merge(range(2), "abc"), "5/5"), (P.zip(range(9), "abcd"), "4/4")]:
        list(pipeline.map(items, progress=True, ordered=False))
        assert shows in capsys.readouterr().err


# Order


def test_results_can_come_as_they_finish(engine):
    stuck, item = ab.Future(), ab.Future()
    stages = [P.branch(lambda x: x or stuck, same), P.stage(lambda x: x[:1], expand=True)]
    results = P(engine, stages, depth=3).map([0, item, *range(1, 20)], ordered=False)
    assert sorted(itertools.islice(results, 19)) == list(range(1, 20))
    item.set_result(20)
    assert next(results) == 20
    stuck.set_result(0)
    assert list(results) == [0]


@pytest.mark.parametrize("kind", ["ordered", "batch"])
def test_a_stage_that_depends_on_the_order_still_gets_it(engine, kind):
    second_is_done, seen = ab.Future(), []

    def overtake(x):
        if x == 1:
            second_is_done.set_result(0)
        return second_is_done if x == 0 else x

    def pair(x):
        return [seen.pop(), x] if seen else seen.append(x) or SKIP

    stage = P.batch(2) if kind == "batch" else P.branch(ab.task(pair, ordered=True))
    results = P(engine, [overtake, same, stage, np.ravel]).map(range(4), ordered=False)
    assert sorted(map(list, results)) == [[0, 1], [2, 3]]


def test_an_error_does_not_wait_its_turn_but_the_sources_does(engine):
    stuck = ab.Future()
    pipeline = P(engine, [lambda x: fail_at(1)(x) or stuck])
    with pytest.raises(StageError):
        next(pipeline.map(range(2), ordered=False))
    has_raised, found = threading.Event(), []

    def source():
        yield 0
        has_raised.set()
        raise KeyError

    with pytest.raises(KeyError):
        found += P(engine, [lambda x: has_raised.wait(TIMEOUT)]).map(source(), ordered=False)
    assert found == [True]


def test_only_a_replica_that_is_slow_time_after_time_rests(timers):
    replicas = pacing.Pacing(3, flow.after)
    for seconds in [(9, 1, 1), (1, 5, 3), (1, 1, 4)]:
        for replica in range(3):
            replicas.note(replica, seconds[replica])
    assert replicas.at_work(range(3)) == [0, 1, 2]
    replicas.note(0, 1)
    replicas.note(2, 5)
    assert (replicas.at_work(range(3)), replicas.at_work([2])) == ([0, 1], [2])
    seconds, timer = timers.get_nowait()
    assert seconds > 5
    timer.set_result(None)
    replicas.note(2, 1)
    assert replicas.at_work(range(3)) == [0, 1, 2]


def test_rests_grow_while_a_replica_stays_slow(timers):
    replicas, rests = pacing.Pacing(2, flow.after), []
    for seconds in [9] * 6 + [1] + [9] * 3:
        replicas.note(0, 1)
        replicas.note(1, seconds)
        if not timers.empty():
            rest, timer = timers.get()
            rests.append(rest / seconds)
            timer.set_result(None)
    assert rests == [4, 16, 64, 64, 4]


def test_a_replica_gets_its_next_item_before_its_last_result_goes_on():
    calls = []

    def noting(name):
        return lambda x: calls.append((name, x)) or x

    with ab.Engine(threads=1) as engine:
        replicas = P.stage(noting("replica"), devices=["cpu", "cpu"])
        go_on = threading.Event()
        engine.submit(go_on.wait, TIMEOUT)
        results = P(engine, [replicas, noting("next")], depth=1).map(range(3))
        results._take(None)
        go_on.set()
        assert list(results) == [0, 1, 2]
    assert calls.index(("replica", 2)) < calls.index(("next", 0))


def test_items_in_order_pass_over_a_resting_replica_until_its_rest_ends(
    engine, timers, monkeypatch
):
    def rest_the_first(self, replica, seconds):
        if not self.rests:
            self.rests[0] = self._start_timer(1)

    def where(number):
        if number == 20:  # It needs the next item to be started, and so the other replica.
            timers.get_nowait()[1].set_result(None)
            assert next_has_begun.wait(TIMEOUT)
        elif number == 21:
            next_has_begun.set()
        return ab.current_device().index

    next_has_begun = threading.Event()
    monkeypatch.setattr(pacing.Pacing, "note", rest_the_first)
    stage = P.stage(where, devices=["sim:0", "sim:1"], depth=1)
    assert list(P(engine, [stage]).map(range(22))) == [0, *[1] * 20, 0]


# The rest


def test_a_batched_function_binds_its_item_as_a_program_does(engine):
    a, b = np.full((1, 2), 5.0), np.ones((1, 2))
    for fn, items in [
        (lambda a, b: a - b, [(a, b), {"b": b, "a": a}]),
        (lambda pair: pair[0] - pair[1], [(a, b)] * 2),
    ]:
        batcher = ab.Batcher(fn, max_size=2, max_delay=0, engine=engine)
        np.testing.assert_array_equal(list(P(engine, [batcher]).map(items)), [a - b] * 2)


def test_a_pipeline_as_a_stage_is_its_stages_with_their_own_options(engine):
    where = ab.task(lambda x: (x, str(ab.current_device())), "cuda:1")
    inner = P(engine, [P.batch(2), where], depth=5, placement={"cuda:1": "sim:0"})
    assert list(P(engine, [negative, inner]).map([1, 2])) == [([-1, -2], "sim:0")]
    with ab.Engine(threads=1) as other:
        outer = P(other, [negative, inner], placement={"sim:0": "sim:1"})
        assert list(outer.map([1])) == [([-1], "sim:1")]
    assert repr(outer) == "<Pipeline of stage 0 (negative), stage 1 (batch), stage 2 (<lambda>)>"
    assert outer._stages[2].depth == 5


def test_leaving_a_with_block_closes_the_iterator(engine, run):
    plain, awaited = Endless(), Endless()
    pipeline = P(engine, [lambda payload: payload.number])
    with pipeline.map(plain.items()) as results:
        assert next(results) == 0
    assert list(results) == []
    assert plain.was_closed.wait(TIMEOUT)

    async def main():
        async with pipeline.map(awaited.async_items()) as results:
            assert await anext(results) == 0
        assert awaited.was_closed.is_set()

    run(main)


@pytest.mark.parametrize("by", ["its own", "inheritance"])
def test_an_urgent_pipeline_passes_queued_work(by):
    order, go_on = [], threading.Event()
    with ab.Engine(threads=1) as engine:
        is_blocked = threading.Event()
        engine.submit(lambda: is_blocked.set() or go_on.wait(TIMEOUT))
        assert is_blocked.wait(TIMEOUT)
        engine.submit(order.append, "background")
        pipeline = P(engine, [lambda x: order.append(x) or x, P.branch(order.append)])
        with ab.priority(5 if by == "its own" else 0):
            results = pipeline.map([1, 2])
        news = results._take(None)
        with ab.priority(0 if by == "its own" else 5), pytest.raises(TimeoutError):
            news.wait(0.001)
        go_on.set()
        assert len(list(results)) == 2
    assert order[-1] == "background"
    assert sorted(order[:-1]) == [1, 1, 2, 2]


def writes(x):
    x += 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: P.branch(), TypeError, "one or more branches"),
        (lambda: P.branch(same, b=same), TypeError, "all by position or all by name"),
        (lambda: P.branch(same, []), ValueError, "at least one stage"),
        (lambda: P.branch(a=[same, 3]), TypeError, r"stage 0\[a\]\.1 must be a graph"),
        (lambda: P.branch(same, P.batch(2)), ValueError, r"0\[1\] must give one result"),
        (lambda: P.branch(P.stage(same, expand=True)), ValueError, "must give one result"),
        (lambda: P.branch(P.stage(same, flush=int)), ValueError, "must give one result"),
        (lambda: P.branch(same, ab.task(writes, mutates=[0])), ValueError, "writes to its item"),
        (lambda: P.batch(0), ValueError, "size must be"),
        (lambda: P.batch(2, -1), ValueError, "max_delay must be"),
        (lambda: P.batch(2, float("nan")), ValueError, "max_delay must be"),
        (lambda: P.merge(), ValueError, "at least one source"),
        (lambda: P.zip([], 3), TypeError, "zip takes iterables"),
        (lambda: P.zip(*[iter([])] * 2), ValueError, "one iterator twice"),
        (lambda: P.stage(P.batch(2), depth=3), TypeError, "give the options to the stages"),
        (lambda: P.stage(same, devices="sim:0"), TypeError, "must be a list"),
        (lambda: P.stage(same, devices=[]), ValueError, "devices is empty"),
        (lambda: P.stage(same, devices=["cpu"] * 2, flush=int), ValueError, "cannot have replicas"),
    ],
)
def test_mistakes_are_named(engine, make, error, message):
    with pytest.raises(error, match=message):
        P(engine, [make()])


def test_a_program_or_a_graph_with_state_gets_no_replicas(engine):
    graph = ab.Graph()
    graph.output(graph.call(ab.task(same, ordered=True), graph.input("x")))
    with pytest.raises(ab.GraphError, match="has the ordered task 'same'"):
        P(engine, [P.stage(graph, devices=["cpu", "cpu"])])
    with pytest.raises(TypeError, match="compiled for its devices already"):
        P(engine, [P.stage(engine.compile(graph), devices=["cpu"])])
