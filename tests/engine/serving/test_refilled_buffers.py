"""A source that refills its buffers gives the plain loop's results."""

import dataclasses
import threading
import weakref

import numpy as np
import pytest

import anabranch as ab

COUNT, TIMEOUT = 8, 10


@dataclasses.dataclass
class Frame:
    pixels: object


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
