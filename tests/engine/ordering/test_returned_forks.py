"""A fork or a lazy that outlasts its run is ordered with the runs that write its memory."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.testing import hold
from tests.engine.runtime.kinds import Door, until, writer
from tests.rigs import TIMEOUT, queued


def add_one(x, before=None):
    if before:
        before()
    x += 1


def reader(door):
    return ab.task(lambda x: door(x).copy(), returns=np.zeros(2))


def read_in_a_fork(read):
    return lambda x: [ab.fork(read, x)]


def read_in_a_lazy_that_a_fork_waits_for(read):
    def function(x):
        lazy = ab.Lazy(read, x)
        return [ab.fork(lambda: ab.join(lazy))]

    return function


@pytest.mark.parametrize("kind", ["task", "run"])
@pytest.mark.parametrize("function", [read_in_a_fork, read_in_a_lazy_that_a_fork_waits_for])
def test_a_writer_waits_for_a_returned_fork(engine, function, kind):
    x, door = np.zeros(2), Door()
    (fork,) = engine.compile(ab.trace(function(reader(door)), x))(x)
    written = writer(kind, engine, add_one)(x)
    door.await_caller()
    queued(writer(kind, engine, add_one)(np.zeros(2)))  # One that shares nothing goes ahead.
    assert not written.done()
    door.open()
    assert fork.result(TIMEOUT).tolist() == [0, 0]
    written.result(TIMEOUT)
    assert x.tolist() == [1, 1]


def test_a_call_that_writes_one_input_does_not_wait_for_a_fork_that_reads_another(engine):
    x, y, door = np.zeros(2), np.zeros(2), Door()
    read = reader(door)

    def function(x, y):
        y += 1
        return [ab.fork(read, x)]

    (fork,) = engine.compile(ab.trace(function, x, y))(x, y)
    assert y.tolist() == [1, 1]
    assert not fork.done()
    door.open()
    assert fork.result(TIMEOUT).tolist() == [0, 0]


def test_a_returned_lazy_takes_its_place_when_it_starts(engine):
    x, door, writers_door = np.zeros(2), Door(), Door()
    read, write = reader(door), writer("run", engine, add_one)
    (lazy,) = engine.compile(ab.trace(lambda x: [ab.Lazy(read, x)], x))(x)
    write(x, writers_door)
    lazy.then(id)
    later = write(x)
    writers_door.open()
    door.await_caller()
    queued(write(np.zeros(2)))
    assert not later.done()
    door.open()
    assert lazy.result(TIMEOUT).tolist() == [1, 1]
    later.result(TIMEOUT)
    assert x.tolist() == [2, 2]


def test_a_writer_may_take_a_lazy_that_reads_what_it_writes(engine):
    x = np.ones(2)
    (lazy,) = engine.compile(ab.trace(lambda x: [ab.Lazy(np.negative, x)], x))(x)
    writer("run", engine, lambda x, y: np.copyto(x, y))(x, lazy).result(TIMEOUT)
    assert x.tolist() == [-1, -1]


@pytest.mark.parametrize("through_a_lazy", [False, True])
def test_a_writer_waits_for_a_fork_that_reads_another_forks_view(engine, through_a_lazy):
    x, early, door = np.zeros(2), Door(), Door()
    view, read = ab.task(early, returns=np.zeros(2)), reader(door)

    def function(x):
        if through_a_lazy:
            lazy = ab.Lazy(view, x)
            first = ab.fork(lambda: ab.join(lazy))
        else:
            first = ab.fork(view, x)
        return [ab.fork(lambda: read(ab.join(first)))]

    run = engine.compile(ab.trace(function, x)).submit(x)
    early.await_caller()
    until(
        lambda: len(engine.work_scheduler.pending) == 3 + through_a_lazy
    )  # Both forks have begun.
    early.open()
    (fork,) = run.result(TIMEOUT)
    door.await_caller()
    written = writer("run", engine, add_one)(x)
    queued(writer("run", engine, add_one)(np.zeros(2)))
    assert not written.done()
    door.open()
    assert fork.result(TIMEOUT).tolist() == [0, 0]


def test_a_returned_lazy_follows_the_stream_of_whoever_starts_it(engine):
    x = ab.to_device(np.zeros(2), "sim:0")
    program = engine.compile(ab.trace(lambda x: [ab.Lazy(np.negative, x)], x), device="sim:0")
    (lazy,) = program.submit(x).result(TIMEOUT)
    with ab.Stream("sim:0") as stream, hold(stream):
        x += 1
        lazy.wait(TIMEOUT)
    assert ab.to_host(lazy.result(TIMEOUT)).tolist() == [-1, -1]


def test_a_returned_lazy_follows_the_cpu_stream_of_whoever_starts_it(engine):
    x, door = np.zeros(2), Door()
    (lazy,) = engine.compile(ab.trace(lambda x: [ab.Lazy(np.negative, x)], x))(x)
    with ab.Stream("cpu") as stream:
        stream.submit(add_one, x, door)
        with pytest.raises(TimeoutError):
            lazy.wait(0.01)
    door.open()
    assert lazy.result(TIMEOUT).tolist() == [-1, -1]
