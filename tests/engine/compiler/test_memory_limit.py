import itertools
import threading
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.sim import memory
from tests.rigs import TIMEOUT, until_quiet

BLOCK = np.ones(1 << 17)
MB = BLOCK.nbytes


def branches(make, count=8):
    def function(x):
        return sum(ab.task(make, returns=BLOCK)(x).sum() for _ in range(count))

    return ab.trace(function, np.ones(1))


@pytest.mark.parametrize("room", [1, 2, 3])
def test_as_many_branches_run_at_once_as_fit_and_no_more(engine, room):
    alive, peaks = weakref.WeakValueDictionary(), []
    calls = itertools.count()
    together = threading.Barrier(room, timeout=TIMEOUT)

    def make(x):
        block = np.ones_like(BLOCK)
        alive[id(block)] = block
        if next(calls) < room:
            together.wait()
        peaks.append(len(alive))
        return block

    program = engine.compile(branches(make), memory_limit=room * MB + 1000)
    assert ab.wait_all([program.submit(np.ones(1)) for _ in range(5)]) == [8 * BLOCK.size] * 5
    assert max(peaks) == room


def test_device_memory_counts_until_its_events_fire(engine):
    device, started = ab.Device("sim:6"), []
    graph = branches(lambda x: started.append(1) or device.xp.ones(BLOCK.size))
    program = engine.compile(graph, device=device, memory_limit=2 * MB + 1000)
    before = memory.bytes_in_use(device)
    with ab.testing.hold(device):
        futures = [program.submit(np.ones(1)) for _ in range(3)]
        until_quiet(engine)
        assert len(started) <= 2
        assert memory.bytes_in_use(device) - before < 3 * MB
    assert [float(future.result(TIMEOUT)) for future in futures] == [8 * BLOCK.size] * 3


def test_a_node_that_cannot_fit_is_named_with_its_size(engine):
    def outer(x):
        return np.outer(x, x).sum()

    with pytest.raises(MemoryError, match=r"numpy\.outer.* needs 8,000,000 bytes.*limit=1,000,000"):
        engine.compile(ab.trace(outer, np.ones(1000)), memory_limit=10**6)
    program = engine.compile(ab.trace(outer, np.ones(10), dynamic={"x": [0]}), memory_limit=10**6)
    assert program(np.ones(100)) == 10_000
    with pytest.raises(ab.Error, match=r"numpy\.outer.* needs 8,000,000 bytes"):
        program(np.ones(1000))
    assert program(np.ones(3)) == 9


def test_results_of_unknown_size_are_made_one_at_a_time(engine):
    one_at_a_time, graph = threading.Lock(), ab.Graph()

    def make():
        assert one_at_a_time.acquire(blocking=False)
        return BLOCK

    for _ in range(6):
        graph.output(graph.call(lambda block: one_at_a_time.release(), graph.call(make)))
    assert engine.compile(graph, memory_limit=100 * MB)() == (None,) * 6


def test_a_cancelled_run_gives_its_memory_back_and_ordered_runs_do_not_deadlock(engine):
    late, gate = ab.Future(), ab.Future()
    step = ab.task(lambda x: gate.then(lambda _: BLOCK), ordered=True, returns=BLOCK)
    graph = ab.trace(lambda x: step(x).sum() + step(x).sum(), np.ones(1))
    program = engine.compile(graph, memory_limit=MB + 1000)
    first, cancelled, last = program.submit(late), program.submit([1.0]), program.submit([1.0])
    late.set_result([1.0])
    until_quiet(engine)
    cancelled.cancel()
    gate.set_result(None)
    assert ab.wait_all([first, last], TIMEOUT) == [2 * BLOCK.size] * 2


def chain(x):
    for _ in range(10):
        x = np.sort(x)
    return x


def test_a_block_needs_only_its_own_serial_peak(engine):
    def choose(x):
        return ab.cond(x.sum() > 0, lambda y: sum(chain(y + n) for n in range(6)), chain, x).sum()

    program = engine.compile(ab.trace(choose, BLOCK), memory_limit=5 * MB)
    assert program(BLOCK) == choose(BLOCK)


@pytest.mark.parametrize("shape", ["loop", "ordered tasks"])
def test_the_host_does_not_run_ahead_of_the_limit(engine, shape):
    def loop(x):
        return ab.while_loop(lambda n, y: n < 20, lambda n, y: (n + 1, y + 1), 0, x + 0)[1].sum()

    def ordered_tasks(x):
        for _ in range(20):
            x = ab.task(lambda y: y + 1, ordered=True, returns=BLOCK)(x)
        return x.sum()

    device = ab.Device("sim:5")
    graph = ab.trace(loop if shape == "loop" else ordered_tasks, BLOCK)
    program = engine.compile(graph, device=device, memory_limit=5 * MB)
    before = memory.bytes_in_use(device)
    with ab.testing.hold(device):
        future = program.submit(BLOCK)
        until_quiet(engine)
        assert memory.bytes_in_use(device) - before <= 5 * MB
    assert float(future.result(TIMEOUT)) == 21 * BLOCK.size
