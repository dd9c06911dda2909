"""Every kind of event wait and memory hold has a scenario that fails without it."""

import contextlib
import gc
import importlib
import itertools
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import lifetime
from anabranch.devices.fence import Fence
from anabranch.devices.lease import Lease
from anabranch.devices.pool import pool_of
from anabranch.devices.stream import enter, leave
from anabranch.devices.transfer import bring
from tests.rigs import SIZE, free_for_idle_threads, queued, until_quiet

SCENARIOS = {}
UNUSED_VALUES = itertools.count(1000)


def guards(module, name, stand_in=lambda *args, **kwargs: None):
    def register(scenario):
        SCENARIOS[scenario.__name__] = (scenario, f"anabranch.{module}", name, stand_in)
        return scenario

    return register


def zeros(rig):
    array = rig.full(0)
    ab.current_stream(rig.device).synchronize()
    return array


def late_one(rig, stream):
    """An array that becomes 1 only after a while on `stream`, and a future of it."""
    array, future = zeros(rig), ab.Future()
    with stream:
        rig.lag()
        array += 1
        future.set_result(array)
    return array, future


def fresh_one(rig, stream):
    """A future that alone holds an array of `stream`'s pool."""
    future = ab.Future()
    with stream:
        future.set_result(rig.full(1))
    return future


def overwrite_freed_memory(rig, *streams):
    """Fill whatever blocks the pools of these streams, and of the pool streams, have free."""
    gc.collect()
    free_for_idle_threads()
    lifetime._loans.collect()
    free_for_idle_threads()  # What the loans have just let go.
    fills = []
    for backend_stream in [
        *(stream.backend_stream for stream in streams),
        *pool_of(rig.device)._by_age,
    ]:
        enter(backend_stream)
        try:
            fills += [rig.full(9) for _ in range(8)]
        finally:
            leave()


def slow_copy(rig):
    def copy(array):
        rig.lag()
        return array.copy()

    return copy


def traced(rig, engine, fn, count=1):
    examples = [np.zeros(SIZE, np.float32)] * count
    return engine.compile(ab.trace(fn, *examples), device=rig.device)


def task(fn, **options):
    return ab.task(fn, returns=np.zeros(SIZE, np.float32), **options)


@guards("devices.fence", "wait_for")
def wait_orders_the_caller(rig, engine):
    _, future = late_one(rig, ab.Stream(rig.device))
    with ab.Stream(rig.device):
        return rig.read(future.wait())


@guards("devices.lease", "wait_for")
def a_callback_follows_its_parent(rig, engine):
    _, future = late_one(rig, ab.Stream(rig.device))
    return rig.read(future.then(lambda parent: parent.value().copy()).result())


@guards("engine.runtime.jobs", "origin_here", lambda code: Fence())
def a_task_follows_the_callers_stream(rig, engine):
    with ab.Stream(rig.device) as stream:
        array, _ = late_one(rig, stream)
        future = engine.submit(ab.task(lambda: array.copy(), device=rig.device))
    return rig.read(future.result())


@guards("engine.programs.runs", "origin_here", Fence)
def a_run_follows_the_callers_stream(rig, engine):
    program = traced(rig, engine, lambda x: x * x)
    with ab.Stream(rig.device) as stream:
        future = program.submit(late_one(rig, stream)[0])
    return rig.read(future.result())


@guards("engine.runtime.frames", "wait_for")
def a_strand_follows_its_predecessors(rig, engine):
    def branches(x):
        return task(lambda x: x * x)(x) * task(slow_copy(rig))(x)

    program = traced(rig, engine, branches)
    overwrite_freed_memory(rig)
    return rig.read(program(np.ones(SIZE, np.float32)))


@guards("engine.runtime.waits", "device_done", lambda fence: iter(()))
def a_host_node_follows_its_download(rig, engine):
    def there_and_back(x):
        return task(lambda y: y.copy(), device="cpu")(task(slow_copy(rig))(x))

    program = traced(rig, engine, there_and_back)
    program(np.zeros(SIZE, np.float32))
    value = next(UNUSED_VALUES)  # Pinned memory may still hold an earlier call's answer.
    with rig.stall():
        future = program.submit(np.full(SIZE, value, np.float32))
        until_quiet(engine)
    return future.result()[0] - value + 1


@guards("devices.lease", "wait_for")
def an_ordered_task_follows_its_inputs(rig, engine):
    _, future = late_one(rig, ab.Stream(rig.device))
    return rig.read(engine.submit(ab.task(lambda x: x.copy(), ordered=True), future).result())


@guards("devices.transfer", "wait_for")
def a_copy_between_devices_follows_its_source(rig, engine):
    other = rig.other
    with ab.Stream(rig.device) as stream:
        return rig.read(ab.to_device(late_one(rig, stream)[0], other))


def read_late_then_free(rig, borrow):
    producer, consumer = ab.Stream(rig.device), ab.Stream(rig.device)
    future = fresh_one(rig, producer)
    with rig.stall(consumer):
        array = borrow(future, producer, consumer)
        with consumer:
            copy = array.copy()
        del future, array
        overwrite_freed_memory(rig, producer)
    with consumer:
        return rig.read(copy)


@guards("devices.holdings", "lend")
def wait_keeps_the_memory(rig, engine):
    def borrow(future, producer, consumer):
        with consumer:
            return future.wait()

    return read_late_then_free(rig, borrow)


@guards("devices.stream", "note_user_stream")
def a_result_is_safe_on_any_stream(rig, engine):
    return read_late_then_free(rig, lambda future, producer, consumer: future.result())


@guards("devices.transfer", "lend")
def record_stream_keeps_the_memory_under_any_alias(rig, engine):
    def borrow(future, producer, consumer):
        consumer.wait(producer.record())
        ab.record_stream(future.value(), consumer)
        return rig.device.xp.lib.stride_tricks.as_strided(future.value(), (SIZE,), (4,))

    return read_late_then_free(rig, borrow)


@guards("devices.lease", "hold_until")
def a_callback_keeps_its_input(rig, engine):
    producer = ab.Stream(rig.device)
    futures = [fresh_one(rig, producer)]
    with rig.stall():
        child = futures.pop().then(lambda parent: parent.value().copy())
        overwrite_freed_memory(rig, producer)
    return rig.read(child.result())


@guards("devices.lease", "Reach", lambda *args: SimpleNamespace(groups=[], named=set()))
def a_task_keeps_what_it_has_captured(rig, engine):
    with ab.Stream(rig.device) as producer:
        array = rig.full(1)
    producer.synchronize()
    with rig.stall():
        future = engine.submit(ab.task(lambda: array.copy(), device=rig.device))
        until_quiet(engine)
        array = None
        overwrite_freed_memory(rig, producer)
    return rig.read(future.result())


@guards("devices.lease", "hold_until")
def a_coroutine_keeps_its_arguments(rig, engine):
    producer, go = ab.Stream(rig.device), ab.Future()

    async def copy_later(array):
        await go
        return array.copy()

    future = engine.submit(copy_later, fresh_one(rig, producer))
    until_quiet(engine)
    for stream in pool_of(rig.device)._by_age:
        stream.synchronize(None)
    with rig.stall():
        go.set_result(None)
        queued(future)
        until_quiet(engine)
        overwrite_freed_memory(rig, producer)
    return rig.read(future.result())


@guards("engine.runtime.device_work", "hold_until")
def a_strand_keeps_what_another_stream_made(rig, engine):
    gate = ab.Future()  # Puts off the join, which would order the two streams.

    def branches(x):
        shared = x * x
        return task(lambda y: y * y)(shared), task(slow_copy(rig))(shared), task(lambda: gate)()

    program = traced(rig, engine, branches)
    with rig.stall():
        future = program.submit(np.ones(SIZE, np.float32))
        until_quiet(engine)
        overwrite_freed_memory(rig)
    gate.set_result(None)
    return rig.read(future.result()[1])


@guards("engine.runtime.device_work", "hold_until")
def a_run_keeps_the_weights_of_a_dropped_program(rig, engine):
    weight = np.ones(SIZE, np.float32)
    program = traced(rig, engine, lambda x: [task(slow_copy(rig))(weight) for _ in range(2)])
    with rig.stall():
        future = program.submit(weight)
        until_quiet(engine)
        del program
        overwrite_freed_memory(rig)
    return np.prod([rig.read(output) for output in future.result()])


@guards("devices.holdings", "lend")
def an_ordered_task_may_keep_its_input_until_a_later_call(rig, engine):
    producer = ab.Stream(rig.device)

    class Hidden:  # The search for what a task can read enters no class.
        kept: ClassVar = []

    @ab.task(device=rig.device, ordered=True)
    def delay(array):
        previous, Hidden.kept[:] = Hidden.kept[:], [array]
        return slow_copy(rig)(previous[0]) if previous else ab.current_stream()

    own_stream = engine.submit(delay, fresh_one(rig, producer)).result()
    with rig.stall(own_stream):
        future = engine.submit(delay, np.zeros(1))
        until_quiet(engine)
        overwrite_freed_memory(rig, producer)
    return rig.read(future.result())


@guards("engine.runtime.frames", "lend")
def a_strand_keeps_the_value_of_a_returned_future(rig, engine):
    producer = ab.Stream(rig.device)
    futures = [fresh_one(rig, producer)]
    program = traced(rig, engine, lambda x: task(lambda _: futures.pop())(x) * 2)
    with rig.stall():
        future = program.submit(np.ones(SIZE, np.float32))
        until_quiet(engine)
        overwrite_freed_memory(rig, producer)
    return rig.read(future.result()) / 2


@guards("futures.placement", "lend")
def completing_keeps_what_the_producer_has_yet_to_write(rig, engine):
    owner, writer = ab.Stream(rig.device), ab.Stream(rig.device)
    with owner:
        array = rig.full(0)
    owner.synchronize()
    with rig.stall(writer):
        with writer:
            array += 1
            ab.Future().set_result(array)
        del array
        lifetime._loans.collect()
        with owner:
            others = [rig.full(1) for _ in range(8)]
    writer.synchronize()
    with owner:
        return max(map(rig.read, others))


@guards("devices.transfer", "hold_until")
def a_transfer_keeps_its_source(rig, engine):
    producer, consumer = ab.Stream(rig.device), ab.Stream(rig.device)
    if rig.device.kind == "cuda":  # The source at risk is the pinned staging buffer.
        with rig.stall(consumer), consumer:
            copy, _ = (ab.to_device(np.full(SIZE, n, np.float32), rig.device) for n in (1, 9))
        with consumer:
            return rig.read(copy)
    with rig.stall(consumer), ab.Stream(rig.other) as target:
        with producer:
            array = rig.full(1)
        target.wait(producer.record())
        copy = bring(array, target.backend_stream)
        del array
        overwrite_freed_memory(rig, producer)
        return rig.read(copy)


def behind_a_stall(rig, submit):
    """What the run gives that `submit(one)` queues, while the future `one` is held up."""
    stream, array, one = ab.Stream(rig.device), zeros(rig), ab.Future()
    with rig.stall(stream):
        with stream:
            array += 1
            one.set_result(array)
        queued(run := submit(one))
    return rig.read(run.result())


@guards("engine.runtime.frames", "wait_for")
def a_replica_follows_an_input_from_another_device(rig, engine):
    graph = ab.trace(lambda x: x * x, np.zeros(SIZE, np.float32))
    program = engine.compile(graph, devices=[rig.other, rig.other])
    program(zeros(rig))
    return behind_a_stall(rig, program.submit)


def state_after_a_held_write(rig, engine, reader_of):
    graph = ab.Graph()
    x, total = graph.input("x"), graph.value_of(np.zeros(SIZE, np.float32))
    graph.output(graph.call(np.copy, total))
    graph.call(np.add, total, x, out=total)
    session, zero = engine.compile(graph, devices=[rig.device]).session(), zeros(rig)
    session(zero), reader_of(session)(zero)

    def submit(one):
        session.submit(one)
        return reader_of(session).submit(zero)

    return behind_a_stall(rig, submit)


@guards("engine.ordering.turns", "merge_fences")
def a_sessions_run_follows_the_last(rig, engine):
    return state_after_a_held_write(rig, engine, lambda session: session)


@guards("engine.programs.state", "Lease", lambda after, device: Lease(None, device=device))
def a_fork_follows_the_runs_before_it(rig, engine):
    with contextlib.suppress(ab.StateError):  # As which the simulator's race would be reported.
        return state_after_a_held_write(rig, engine, ab.Session.fork)


@pytest.mark.parametrize("safeguard", SCENARIOS)
def test_the_scenario_gives_the_right_answer(rig, engine, safeguard):
    assert SCENARIOS[safeguard][0](rig, engine) == 1


@pytest.mark.parametrize("safeguard", SCENARIOS)
def test_the_scenario_fails_without_its_safeguard(rig, engine, safeguard, monkeypatch):
    scenario, module, name, stand_in = SCENARIOS[safeguard]
    scenario(rig, engine)  # So that the GPU has loaded its kernels, which would make it wait.
    monkeypatch.setattr(importlib.import_module(module), name, stand_in)
    with contextlib.suppress(ab.RaceError):
        # The simulator finds a race every time. On a GPU the racing work may happen to win.
        tries = 5 if rig.device.kind == "cuda" else 1
        assert any(scenario(rig, engine) != 1 for _ in range(tries))
