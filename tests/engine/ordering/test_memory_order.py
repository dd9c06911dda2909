"""Runs that write memory, and runs that use the same memory, keep the order of submission."""

import array
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import access, deadlocks
from tests.engine.runtime.kinds import Door, in_thread, submitter, until, writer
from tests.futures.test_future import MyError, done
from tests.rigs import TIMEOUT, queued, until_quiet
from tests.stress.harness import forget_other_accesses

WRITERS = ["run", "task"]
READERS = ["run", "ordered run", "batched request"]
VIEWS = [
    *(np.s_[start : start + 4] for start in (0, 2, 4, 7, 12)),
    *(np.s_[column::4] for column in range(4)),
    np.s_[::5],
    np.s_[9:5:-1],
]


@pytest.fixture(autouse=True)
def alone_and_patient(monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", float("inf"))
    forget_other_accesses(monkeypatch)


def update(x, y):
    """The result depends on the order of the calls."""
    x *= 2
    x += y


def look(x, y):
    return x + y


def move(x, y, source):
    x[...] = source + y


def assert_nothing_is_left():
    table = access._Table
    until(lambda: not (table.writers or table.regions or table.awaited))


@pytest.mark.parametrize("reading", READERS)
@pytest.mark.parametrize("writing", WRITERS)
def test_a_reader_sees_the_writes_before_it_and_none_after_it(engine, writing, reading):
    x, late = np.zeros(4), ab.Future()
    write, read = writer(writing, engine, update), submitter(reading, engine, np.copy)
    futures = [read(x), write(x, late), read(x[::-1]), write(x[:2], 5), read(x)]
    late.set_result(1)
    seen = [values.tolist() for values in ab.wait_all(futures, TIMEOUT)[::2]]
    assert seen == [[0, 0, 0, 0], [1, 1, 1, 1], [7, 7, 1, 1]]
    assert_nothing_is_left()


@pytest.mark.parametrize("reading", READERS)
@pytest.mark.parametrize("writing", WRITERS)
def test_a_writer_waits_for_a_reader_that_began_when_there_was_no_writer(engine, writing, reading):
    x, door = np.zeros(4), Door()
    read = submitter(reading, engine, lambda x: door(x).copy())(x)
    door.await_caller()
    with ab.Engine(threads=1) as other:
        write = writer(writing, other, update)(x, 1)
        until_quiet(other)
        door.open()
        ab.wait_all([read, write], TIMEOUT)
    assert (read.value().sum(), x.sum()) == (0, 4)


def test_a_short_blocking_call_waits_for_an_earlier_writer(engine):
    x, door = np.zeros(4), Door()
    writer("run", engine, update)(x, engine.submit(door, 1))
    program = engine.compile(ab.trace(np.sum, x))
    total = engine.submit(lambda: program(x))
    until(lambda: len(engine.work_scheduler.pending) == 4 or total.done())
    door.open()
    assert total.wait(TIMEOUT) == 4


def test_an_input_that_is_converted_is_copied_after_the_earlier_write(engine):
    x, late = np.zeros(4, np.int32), ab.Future()
    writer("run", engine, update)(x, late)
    total = engine.compile(ab.trace(np.sum, np.zeros(4, np.int64))).submit(x)
    late.set_result(1)
    assert total.wait(TIMEOUT) == 4


@pytest.mark.parametrize("writing", WRITERS)
def test_a_written_list_is_memory_too(engine, writing):
    log, late = [], ab.Future()
    append = writer(writing, engine, lambda log, item: log.append(item))
    futures = [append(log, late), append(log, 2), submitter("run", engine, str)(log)]
    until_quiet(engine)
    late.set_result(1)
    assert ab.wait_all(futures, TIMEOUT)[2] == "[1, 2]"


@pytest.mark.parametrize("writing", WRITERS)
def test_memory_that_arrives_by_a_future_waits_for_a_later_run_that_has_begun(engine, writing):
    x, late, door = np.zeros(4), ab.Future(), Door()
    first = writer(writing, engine, update)(late, 1)
    second = writer(writing, engine, lambda x, y: update(door(x), y))(x, 5)
    door.await_caller()
    late.set_result(x)
    until(lambda: len(engine.work_scheduler.workers._unfinished) == 1)
    door.open()
    ab.wait_all([first, second], TIMEOUT)
    assert x[0] == 11


@pytest.mark.parametrize("writing", WRITERS)
@pytest.mark.parametrize(
    "split",
    [
        lambda m: [m, m.copy()],
        lambda m: list(m),
        lambda m: list(m.T),
        lambda m: [m.ravel()[::2], m.ravel()[1::2]],
    ],
    ids=["arrays", "rows", "columns", "interleaved"],
)
def test_writers_that_share_nothing_overlap(engine, writing, split):
    parts = split(np.zeros((3, 3)))
    everyone = threading.Barrier(len(parts), timeout=TIMEOUT)
    write = writer(writing, engine, lambda x, y: everyone.wait())
    assert sorted(ab.wait_all([*map(write, parts)], TIMEOUT)) == list(range(len(parts)))


def test_readers_behind_one_writer_overlap(engine):
    x, late, everyone = np.zeros(4), ab.Future(), threading.Barrier(3, timeout=TIMEOUT)
    writer("run", engine, update)(x, late)
    read = submitter("run", engine, lambda x: (everyone.wait(), x.sum())[1])
    futures = [read(x) for _ in range(3)]
    late.set_result(1)
    assert ab.wait_all(futures, TIMEOUT) == [4] * 3


def test_with_no_writer_about_a_run_looks_up_no_memory(engine, monkeypatch):
    looked_up, x = [], np.ones(4)
    monkeypatch.setattr(access, "_list_all", looked_up.append)
    program = engine.compile(ab.trace(look, x, x))
    ab.wait_all([program.submit(x, done(program(x, x))) for _ in range(10)], TIMEOUT)
    assert looked_up == []


@pytest.mark.parametrize("inner", WRITERS)
@pytest.mark.parametrize("outer", WRITERS)
def test_a_run_that_a_writer_starts_goes_before_the_writers_behind_it(engine, outer, inner):
    x, late = np.zeros(4), ab.Future()
    write, read = writer(inner, engine, update), submitter("run", engine, np.sum)

    def nest(x, y):
        write(x, y)
        write(x, 2)
        return read(x).wait(TIMEOUT)

    futures = [writer(outer, engine, nest)(x, late), write(x, 3)]
    late.set_result(1)
    assert (ab.wait_all(futures, TIMEOUT)[0], x[0]) == (16, 11)


@pytest.mark.parametrize("writing", WRITERS)
@pytest.mark.parametrize("ending", ["cancel", "failed input"])
def test_a_writer_that_never_starts_lets_nobody_pass_the_one_before_it(engine, writing, ending):
    x, late, never = np.zeros(4), ab.Future(), ab.Future()
    write = writer(writing, engine, update)
    first, dropped, last = write(x, late), write(x, never), write(x, 5)
    dropped.cancel() if ending == "cancel" else never.set_exception(MyError())
    with pytest.raises((ab.FutureCancelled, MyError)):
        dropped.wait(TIMEOUT)
    until_quiet(engine)
    late.set_result(1)
    ab.wait_all([first, last], TIMEOUT)
    assert x[0] == 7


@pytest.mark.parametrize("writing", WRITERS)
def test_a_cancelled_writer_keeps_its_memory_until_it_returns(engine, writing):
    x, door = np.zeros(4), Door()
    running = writer(writing, engine, lambda x, y: update(door(x), y))(x, 1)
    door.await_caller()
    assert running.cancel()
    total = submitter("run", engine, np.sum)(x)
    until(lambda: len(engine.work_scheduler.workers._unfinished) == 1)
    door.open()
    assert total.wait(TIMEOUT) == 4


def submitters(engines, device):
    """Each function, with the ways to submit it."""
    x, ways = np.zeros(4), {}
    for function, count in ((update, 2), (look, 2), (move, 3)):
        graph = ab.trace(function, *[x.copy() for _ in range(count)])
        programs = [
            engine.compile(graph, device=device, max_in_flight=limit, jit=False)
            for engine, limit in zip(engines, (None, 2), strict=True)
        ]
        ways[function] = [program.submit for program in programs]
    task = ab.task(update, device=device, mutates=[0])
    ways[update].append(lambda *args: engines[0].submit(task, *args))
    if device == "cpu":
        graph = ab.trace(look, x, x.copy(), dynamic={"x": [0], "y": [0]})
        ways[look].append(ab.Batcher(engines[0].compile(graph, jit=False), 8, 0).submit)
    return ways


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("where", ["cpu", "sim:0", "sim:0, held"])
def test_random_readers_and_writers_give_the_serial_answer(engine, where, seed):
    rng, device = random.Random(seed), where.partition(",")[0]
    memory, serial = ab.Device(device).xp.zeros(16), np.zeros(16)
    answers, chores = {}, []
    with ab.Engine(threads=2) as other:
        ways = submitters([engine, other], device)
        with ab.testing.hold(device) if "held" in where else contextlib.nullcontext():
            for number in range(40):
                function = rng.choice([update, update, look, look, move])
                view, source = rng.sample(VIEWS, 2)
                if function is move and np.shares_memory(serial[view], serial[source]):
                    continue
                sources = [source] if function is move else []
                y, late = np.full(4, float(number)), ab.Future()
                fate = rng.choice(["ready", "ready", "late", "cancelled"])
                future = rng.choice(ways[function])(
                    done(memory[view]) if rng.random() < 0.2 else memory[view],
                    y if fate == "ready" else late,
                    *[memory[source] for source in sources],
                )
                if fate == "cancelled":
                    chores.append(future.cancel)
                    continue
                if fate == "late":
                    chores.append(lambda late=late, y=y: late.set_result(y))
                answers[future] = function(serial[view], y, *[serial[s] for s in sources])
                while chores and rng.random() < 0.3:
                    chores.pop(rng.randrange(len(chores)))()
            rng.shuffle(chores)
            for chore in chores:
                chore()
            until_quiet(engine)
            until_quiet(other)
        for future, answer in answers.items():
            np.testing.assert_array_equal(ab.to_host(future.result(TIMEOUT)), answer)
    np.testing.assert_array_equal(ab.to_host(memory), serial)
    assert_nothing_is_left()


def test_on_a_held_device_later_runs_queue_behind_an_event(engine):
    x, example = ab.Device("sim:0").xp.zeros(4), np.zeros(4)
    write, read = (
        engine.compile(ab.trace(function, example, 1.0), device="sim:0")
        for function in (update, look)
    )
    with ab.testing.hold("sim:0"):
        futures = [program.submit(x, 1.0) for program in (write, read, write, read)]
        queued(*futures)
    assert [ab.to_host(future.result(TIMEOUT))[0] for future in futures[1::2]] == [2, 4]


def add_one(x, y=None):
    x += 1
    return x


def test_a_close_waits_for_a_run_that_another_engines_writer_holds_up(engine):
    x, door = np.zeros(1), Door()
    writer("task", engine, lambda x, _: add_one(door(x)))(x)
    other = ab.Engine(1)
    total = submitter("run", other, np.sum)(x)
    closed = in_thread(other.close)
    until(lambda: other.work_scheduler.closing)
    door.open()
    closed.wait(TIMEOUT)
    assert total.value() == 1


def test_a_nested_run_keeps_its_own_place_for_memory_that_its_parent_does_not_use(engine):
    x, door, late = np.zeros(1), Door(), ab.Future()
    total, inner = submitter("run", engine, np.sum), ab.Future()
    outer = submitter("run", engine, lambda y: inner.set_result([total(door(x))]))(np.ones(1))
    door.await_caller()
    writer("run", engine, add_one)(x, late)
    door.open()
    outer.wait(TIMEOUT)
    until_quiet(engine)
    late.set_result(None)
    assert inner.value()[0].wait(TIMEOUT) == 1


def test_two_writers_may_each_run_a_program_on_the_others_array(engine):
    arrays, both = [np.ones(1), np.ones(1)], threading.Barrier(2, timeout=TIMEOUT)
    size = submitter("run", engine, len)

    def relax(mine, other):
        both.wait()
        mine += size(arrays[other]).wait(TIMEOUT)

    ab.wait_all([writer("task", engine, relax)(arrays[n], 1 - n) for n in range(2)], TIMEOUT)
    assert arrays == [2, 2]


def test_a_writer_may_run_programs_on_its_array_from_a_pool(engine, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", 0.001)
    double = engine.compile(ab.trace(lambda row: row * 2, np.ones(2)))

    def fill(matrix, _):
        with ThreadPoolExecutor(2) as pool:
            matrix[:] = list(pool.map(double, matrix))

    writer("task", engine, fill)(matrix := np.ones((5, 2))).wait(TIMEOUT)
    assert matrix.sum() == 20


def test_a_writers_result_is_read_before_a_later_writer_however_many_others_wait(engine):
    x, late, never = np.zeros(1), ab.Future(), [ab.Future() for _ in range(300)]
    total, add = submitter("run", engine, np.sum), writer("run", engine, add_one)
    for future in never:
        total(future)
    between = total(add(x, late))
    last = add(x)
    until_quiet(engine)
    late.set_result(None)
    assert (between.wait(TIMEOUT), last.wait(TIMEOUT)[0]) == (1, 2)


@pytest.mark.parametrize("memory", ["buffer", "inner list"])
def test_memory_that_is_no_array_is_ordered_too(engine, memory):
    items, late = array.array("d", [0]) if memory == "buffer" else [0.0], ab.Future()
    written = np.frombuffer(items) if memory == "buffer" else items
    writer("task", engine, lambda x, y: x.__setitem__(0, y))(written, late)
    first = submitter("run", engine, lambda given: given["items"][0])({"items": items})
    until_quiet(engine)
    late.set_result(1.0)
    assert first.wait(TIMEOUT) == 1


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cancelled_writer_lasts_as_long_as_the_work_that_it_returned(engine, kind):
    x, door = np.zeros(1), Door()
    run = writer(kind, engine, lambda x, _: engine.submit(lambda: add_one(door(x))))(x)
    door.await_caller()
    until(lambda: len(engine.work_scheduler.workers._unfinished) == 1)
    run.cancel()
    total = submitter("run", engine, np.sum)(x)
    until(lambda: len(engine.work_scheduler.workers._unfinished) == 1)
    door.open()
    assert total.wait(TIMEOUT) == 1


def test_an_unrelated_writer_keeps_no_run_from_a_free_place(engine):
    read = submitter("run", engine, np.sum, max_in_flight=1, max_queued=0)
    read(ab.Future())
    writer("run", engine, add_one)(np.zeros(1), ab.Future())
    assert read(np.ones(1)).wait(TIMEOUT) == 1
