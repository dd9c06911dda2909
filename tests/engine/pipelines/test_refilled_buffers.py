"""A source that refills its buffers gives the plain loop's results."""

import array
import collections
import dataclasses
import itertools
import threading
import types
import weakref

import numpy as np
import pytest

import anabranch as ab

COUNT, TIMEOUT = 8, 10


@dataclasses.dataclass
class Frame:
    pixels: object


class Packet:
    __slots__ = ("body", "lock")

    def __init__(self, body):
        self.body, self.lock = body, threading.Lock()


def read_ahead(engine, buffer_for, read):
    """Each item is looked at only once the source has filled in the next."""
    filled = [threading.Event() for _ in range(COUNT + 1)]
    numbers = iter(range(COUNT))

    def source():
        try:
            for number in range(COUNT):
                item = buffer_for(number)
                filled[number].set()
                yield item
        finally:
            for event in filled:
                event.set()

    def stage(item):
        assert filled[next(numbers) + 1].wait(TIMEOUT)
        return read(item)

    return list(ab.Pipeline(engine, [ab.task(stage, ordered=True)]).map(source()))


@pytest.mark.parametrize(
    ("make", "wrap", "unwrap"),
    [
        (lambda: np.zeros(2), lambda b: b, lambda item: item),
        (lambda: np.zeros(2), lambda b: b[:1], lambda item: item),
        (lambda: np.zeros(2), lambda b: ("name", {"x": b}), lambda item: item[1]["x"]),
        (lambda: np.zeros(2), Frame, lambda item: item.pixels),
        (lambda: bytearray(2), lambda b: b, lambda item: item),
        (lambda: bytearray(2), memoryview, lambda item: item),
        (lambda: bytearray(2), lambda b: np.frombuffer(b, np.uint8), lambda item: item),
        (lambda: np.zeros(2), Packet, lambda item: item.body),
        (lambda: np.zeros(2), lambda b: Packet([Packet(b)]), lambda item: item.body[0].body),
        (lambda: np.zeros(2), lambda b: collections.OrderedDict(x=b), lambda item: item["x"]),
        (lambda: array.array("i", [0]), lambda b: b, lambda item: item),
        (lambda: collections.deque([0]), lambda b: b, lambda item: item),
        (lambda: [0], lambda b: b, lambda item: item),
        (lambda: {0: 0}, lambda b: b, lambda item: item),
    ],
)
def test_each_item_is_what_the_buffer_held(engine, make, wrap, unwrap):
    buffer = make()

    def refill(number):
        buffer[0] = number
        return wrap(buffer)

    assert read_ahead(engine, refill, lambda item: unwrap(item)[0]) == list(range(COUNT))


def test_a_stage_may_write_to_a_refilled_buffer(engine):
    buffer = np.zeros(1)

    def refill(number):
        buffer[0] = number + 1
        return buffer

    results = read_ahead(engine, refill, lambda item: np.negative(item, out=item)[0])
    assert results == [-1 - number for number in range(COUNT)]


@pytest.mark.parametrize("declares", [False, True])
def test_a_buffer_on_a_device(engine, declares):
    def source():
        with ab.current_stream("sim:0"):
            buffer = ab.to_device(np.zeros(1), "sim:0")
        for number in range(COUNT):
            with ab.current_stream("sim:0"):
                buffer[0] = number
            yield buffer

    stage = ab.task(lambda x: x * 2, "sim:0") if declares else lambda x: ab.to_host(x) * 2
    results = ab.Pipeline(engine, [stage]).map(source())
    assert [ab.to_host(y)[0] for y in results] == list(range(0, 2 * COUNT, 2))


async def test_an_async_source(engine):
    async def source():
        buffer = np.zeros(1)
        for buffer[0] in range(COUNT):
            yield buffer

    results = [y async for y in ab.Pipeline(engine, [lambda x: x]).map(source())]
    assert np.concatenate(results).tolist() == list(range(COUNT))


def test_writes_reach_what_the_source_keeps(engine):
    def mark(record):
        record["x"] += 1
        record["seen"] = True

    rows = np.zeros((COUNT, 2))
    records = [{"x": row} for row in rows]
    list(ab.Pipeline(engine, [mark]).map(iter(records)))
    assert (rows == 1).all()
    assert all(record["seen"] and record["x"].base is rows for record in records)


def test_a_write_that_a_later_item_might_have_to_see_is_refused(engine):
    total = np.zeros(1)
    assert read_ahead(engine, lambda _: total, len) == [1] * COUNT
    with pytest.raises(ab.InputError, match="yield a copy"):
        read_ahead(engine, lambda _: total, lambda item: np.add(item, 1, out=item))


def test_an_array_that_the_source_has_let_go_of_is_not_copied(engine):
    made = []

    def fresh():
        made.append(weakref.ref(array := np.zeros(1)))
        return array

    results = list(ab.Pipeline(engine, [lambda item: item[1]]).map((n, fresh()) for n in range(3)))
    assert [id(array) for array in results] == [id(reference()) for reference in made]


def test_items_may_share_a_list_that_stages_add_to(engine):
    log = []
    read_ahead(engine, lambda number: (number, log), lambda item: item[1].append(item[0]))
    assert log == list(range(COUNT))


@pytest.mark.parametrize("pack", [lambda x, total: (x, total), dict])
def test_state_that_comes_with_every_item_is_shared(engine, pack):
    def step(x, total):
        total += x
        return total * 1

    x, total = np.zeros(1), np.zeros(1)

    def source():
        for number in range(20):
            x[:] = number
            yield pack(x=x, total=total)

    sums = ab.Pipeline(engine, [ab.trace(step, np.zeros(1), np.zeros(1))]).map(source())
    assert [float(y[0]) for y in sums] == np.cumsum(range(20)).tolist()
    assert total == 190


@pytest.mark.parametrize("make", [Packet, lambda body: types.SimpleNamespace(body=body)])
def test_one_object_that_is_refilled(engine, make):
    packet = make(np.zeros(1))

    def refill(number):
        packet.body[0], packet.lock = number, -number
        return packet

    results = read_ahead(engine, refill, lambda item: (item.body[0], item.lock))
    assert results == [(number, -number) for number in range(COUNT)]


def test_objects_without_buffers_are_passed_as_they_are(engine):
    packets = [Packet([number]) for number in range(COUNT)]
    assert read_ahead(engine, packets.__getitem__, lambda item: item) == packets


def doubled(x):
    x *= 2
    return x


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("first", [doubled, lambda x: doubled(x) + 0])
@pytest.mark.parametrize("values", [range(20), [3] * 20])
def test_a_refilled_buffer_that_the_first_graph_writes(engine, device, first, values):
    def source():
        buffer = ab.to_device(np.zeros(1), device)
        for value in values:
            with ab.current_stream(device):
                buffer[:] = value
            yield buffer

    program = engine.compile(ab.trace(first, np.zeros(1)), device=device)
    results = list(ab.Pipeline(engine, [program, ab.to_host]).map(source()))
    assert np.concatenate(results).tolist() == [2 * value for value in values]


@pytest.mark.parametrize("first", [doubled, lambda x: doubled(x) + 0])
async def test_a_source_sees_its_state_as_in_a_plain_loop(engine, first):
    state, seen = np.ones(1), []

    async def source():
        for _ in range(4):
            seen.append(state[0])
            yield state

    pipeline = ab.Pipeline(engine, [ab.trace(first, state)])
    assert [y[0] async for y in pipeline.map(source())] == [2, 4, 8, 16]
    assert (seen, state[0]) == ([1, 2, 4, 8], 16)


def test_a_source_that_waits_for_a_run_goes_on_after_an_error_and_can_be_closed(engine):
    def step(total, at):
        total[at] += 1
        return total.sum()

    total, closed = np.zeros(1), threading.Event()

    def source():
        try:
            yield from ((total, at) for at in (0, 5, 0, ab.Future()))
        finally:
            closed.set()

    results = ab.Pipeline(engine, [ab.trace(step, total, 0)]).map(source(), True)
    assert [type(next(results)) for _ in range(3)] == [np.float64, IndexError, np.float64]
    results.close()
    assert closed.wait(TIMEOUT)
    assert total == 2


def named(make):
    for _ in range(3):
        x = make()
        yield x


def relayed(make):
    yield from named(make)


def read_again(make):
    for _ in range(3):
        x = make()
        yield x
        x[:] = 1


def read_in_a_handler(make):
    for _ in range(3):
        try:
            x = make()
            yield x
        except KeyError:
            x[:] = 1


@pytest.mark.parametrize(
    ("source", "is_copied"),
    [
        (named, False),
        (relayed, False),
        (lambda make: iter([make(), make(), make()]), False),
        (lambda make: (x for x in [make(), make(), make()]), True),
        (read_again, True),
        (read_in_a_handler, True),
    ],
)
def test_only_an_array_that_the_source_may_use_again_is_copied(engine, source, is_copied):
    made = []

    def fresh():
        made.append(weakref.ref(x := np.zeros(1)))
        return x

    def is_original(x):
        return any(reference() is x for reference in made)

    assert list(ab.Pipeline(engine, [is_original]).map(source(fresh))) == [not is_copied] * 3


def test_the_rows_of_an_array_are_not_copied(engine):
    rows = np.zeros((COUNT, 2))
    pipeline = ab.Pipeline(engine, [lambda item: item[1][0].base is rows])
    assert all(pipeline.map(enumerate(zip(rows, range(COUNT), strict=True))))


def test_state_that_the_first_task_declares_to_write_is_shared(engine):
    def add(item):
        item[0][...] += item[1]
        return item[0][0]

    total = np.zeros(1)
    sums = ab.Pipeline(engine, [ab.task(add, mutates=[0])]).map((total, n) for n in range(COUNT))
    assert list(sums) == np.cumsum(range(COUNT)).tolist()
    assert total == 28


Pair = collections.namedtuple("Pair", "number total")


def drawn(number):
    return number + 0 * np.random.default_rng(number).random()


def through_a_variable(total):
    for number in range(COUNT):
        item = {"number": drawn(number), "total": total}
        yield item


def on_an_object(total):
    owner = types.SimpleNamespace(total=total, count=COUNT)
    return ((number, owner.total) for number in range(owner.count))


def add_in_place(item):
    number, total = item.values() if isinstance(item, dict) else item
    total += number
    return total * 1


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        lambda total: ((number, total) for number in range(COUNT)),
        lambda total: (Pair(number, total=total) for number in range(COUNT)),
        lambda total: (dict(number=int(n), total=total) for n in np.arange(COUNT)),  # noqa: C408
        lambda total: zip(range(COUNT), itertools.repeat(total)),
        through_a_variable,
        on_an_object,
    ],
)
def test_any_stage_may_write_an_array_that_the_source_only_hands_on(engine, source, is_later):
    total = np.zeros(1)
    stages = [lambda item: item] * is_later + [ab.Pipeline.stage(add_in_place, depth=1)]
    sums = list(ab.Pipeline(engine, stages).map(source(total)))
    assert np.concatenate(sums).tolist() == np.cumsum(range(COUNT)).tolist()
    assert total == 28


async def test_a_later_graph_may_write_what_an_async_source_hands_on(engine):
    total = np.zeros(1)

    async def source():
        for number in range(COUNT):
            yield number, total

    graph = ab.trace(lambda number, total: add_in_place((number, total)), 0, total)
    results = ab.Pipeline(engine, [ab.task(lambda item: item), graph]).map(source())
    assert [y[0] async for y in results] == np.cumsum(range(COUNT)).tolist()


SHARED = np.zeros(1)


def refill_shared():
    SHARED[:] = 3


def refilled(buffer):
    buffer.fill(3)
    return buffer


def through_an_alias(buffer):
    for _ in range(COUNT):
        item = [buffer]
        item[0][:] = 3
        yield item


def through_a_view(buffer):
    view = buffer[:]
    return ((buffer, view.fill(3)) for _ in range(COUNT))


def through_a_method(buffer):
    fill = buffer.fill
    return ((buffer, fill(3)) for _ in range(COUNT))


def by_another_thread(buffer):
    lock = threading.Lock()
    return ((buffer, lock.locked()) for _ in range(COUNT))


@pytest.mark.parametrize(
    "source",
    [
        lambda buffer: ((buffer, refill_shared()) for _ in range(COUNT)),
        lambda buffer: ((buffer, [refill_shared() for _ in "a"]) for _ in range(COUNT)),
        lambda buffer: ([refilled(buffer)] for _ in range(COUNT)),
        lambda buffer: ([np.abs(3.0, out=buffer)] for _ in range(COUNT)),
        lambda buffer: zip(itertools.repeat(buffer), (refill_shared() for _ in range(COUNT))),
        through_an_alias,
        through_a_view,
        through_a_method,
        by_another_thread,
    ],
)
def test_an_array_that_the_source_could_write_is_copied(engine, source):
    assert not any(ab.Pipeline(engine, [lambda item: item[0] is SHARED]).map(source(SHARED)))


def counting_up():
    buffer = np.zeros(1)
    for buffer[0] in range(COUNT):
        yield buffer


class Camera:
    def __init__(self):
        self.frames = counting_up()

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.frames)


def looping_over(make):
    for buffer in make():  # noqa: UP028
        yield buffer


def delegating_to(make):
    yield from make()


@pytest.mark.parametrize("make", [counting_up, Camera])
@pytest.mark.parametrize("source", [looping_over, delegating_to])
def test_a_buffer_of_an_iterator_that_no_variable_holds_is_copied(engine, source, make):
    results = list(ab.Pipeline(engine, [lambda x: x]).map(source(make)))
    assert np.concatenate(results).tolist() == list(range(COUNT))
