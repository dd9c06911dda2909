"""Futures of device arrays. The producer's stream is stalled, so a missing event shows."""

import asyncio
import dataclasses
import gc
import threading
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.transfer import start_download
from tests.rigs import TIMEOUT


class Slotted:
    __slots__ = ("event", "lock", "payload", "thread")

    def __init__(self, payload):
        self.payload, self.lock = payload, threading.Lock()
        self.event, self.thread = threading.Event(), threading.Thread()


@dataclasses.dataclass
class Record:
    payload: object


def cyclic(array):
    ring = [array]
    ring.append(ring)
    return ring


def deep(array):
    for _ in range(5000):
        array = [array]
    return array


WRAPPERS = {
    "bare": lambda array: array,
    "list": lambda array: [1, array],
    "dict": lambda array: {"key": (array,)},
    "dataclass": Record,
    "slotted": Slotted,
    "cyclic": cyclic,
    "deep": deep,
    "view": lambda array: array[1:],
}


@pytest.fixture
def producer(rig):
    return ab.Stream(rig.device)


@pytest.fixture
def array(rig):
    array = rig.full(0)
    ab.current_stream(rig.device).synchronize()
    return array


def complete(future, producer, array, value=None, **options):
    with producer:
        array += 1
        future.set_result(array if value is None else value, **options)
    return future


def copy_on_new_stream(rig, array, first):
    """Call `first` on a new stream, then copy `array` there. Returns a reader of the copy."""
    with ab.Stream(rig.device) as stream:
        first()
        copy = array.copy()

    def read():
        with stream:
            return rig.read(copy)

    return read


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("declared", [False, True])
def test_wait_orders_the_callers_stream_without_blocking(rig, producer, array, wrap, declared):
    with rig.stall(producer):
        future = complete(
            ab.Future([rig.device] if declared else None), producer, array, wrap(array)
        )
        assert future.done()
        read = copy_on_new_stream(rig, array, future.wait)
        assert not producer.record().query()
    assert read() == 1


def test_result_waits_for_the_device(rig, producer, array):
    with rig.stall(producer):
        future = complete(ab.Future(), producer, array)
        with pytest.raises(TimeoutError):
            future.result(timeout=0.01)
    future.result(TIMEOUT)
    assert copy_on_new_stream(rig, array, lambda: None)() == 1


def test_value_and_done_order_nothing(rig, producer, array):
    with rig.stall(producer):
        future = complete(ab.Future(), producer, array)
        with ab.Stream(rig.device) as stream:
            assert future.done()
            assert future.value() is array
        stream.synchronize(TIMEOUT)


@pytest.mark.parametrize("switch", ["devices", "arrays"])
def test_the_search_can_be_turned_off(rig, producer, array, switch):
    with rig.stall(producer):
        if switch == "devices":
            future = complete(ab.Future(devices=[]), producer, array).then(ab.Future.value)
        else:
            future = complete(ab.Future(), producer, array, arrays=[])
        assert future.result(timeout=0) is array


def test_arrays_names_what_the_search_cannot_find(rig, producer, array):
    with rig.stall(producer):
        future = complete(ab.Future(), producer, array, lambda: array, arrays=[array])
        read = copy_on_new_stream(rig, array, future.wait)
    assert read() == 1


def test_the_search_skips_functions_classes_and_futures(rig, producer, array):
    inner = complete(ab.Future(), producer, array)
    with rig.stall(producer):
        hidden = [inner, lambda: array, type("Holder", (), {"array": array}), np]
        assert complete(ab.Future(), producer, array, hidden).result(timeout=0) is hidden


def test_spellings_of_the_device_set(rig):
    names = [rig.device, str(rig.device), *([0] if rig.device.kind == "cuda" else [])]
    assert ab.Future(devices=names).device_bound == (rig.device,)
    assert ab.Future(devices=["sim:2", "sim:1"]).device_bound == ("sim:1", "sim:2")
    assert ab.Future(devices=["cpu:0"]).device_bound == ()
    for refused in (["cpu"], ["sim:0", "cuda:0"]):
        with pytest.raises(ValueError, match="devices"):
            ab.Future(devices=refused)


def test_a_value_on_a_device_outside_the_set_fails_the_future(rig, producer, array):
    future = ab.Future(devices=["sim:4"])
    child = future.then(lambda parent: "ignored the parent")
    complete(future, producer, array)
    with pytest.raises(ValueError, match=f"on {rig.device}, but this future allows only sim:4"):
        future.wait()
    assert child.wait() == "ignored the parent"


def test_children_inherit_the_set(rig):
    future = ab.Future(devices=[rig.device])
    child = future.then(lambda parent: ab.Device("sim:4").xp.ones(1))
    future.set_result(None)
    with pytest.raises(ValueError, match="allows only"):
        child.wait()


@pytest.mark.parametrize("late", [False, True])
def test_a_chain_queues_kernels_on_pool_streams_without_a_host_wait(rig, producer, array, late):
    seen = []

    def double(parent):
        seen.append((ab.current_device(), ab.current_stream()))
        return parent.value() * 2

    with rig.stall(producer):
        tail = head = ab.Future()
        if late:
            complete(head, producer, array)
        with ab.Stream("sim:3"):
            for _ in range(20):
                tail = tail.then(double)
        if not late:
            complete(head, producer, array)
        assert tail.done()
    assert rig.read(tail.result()) == 2**20
    assert {device for device, _ in seen} == {rig.device}
    assert not {producer, ab.current_stream(rig.device)} & {stream for _, stream in seen}


def test_a_callback_gets_a_pool_stream_for_every_device_in_the_set(rig):
    devices = [rig.device, rig.other]
    future = ab.Future(devices=devices)
    streams = future.then(lambda parent: [ab.current_stream(device) for device in devices])
    with ab.Stream(rig.other):
        future.set_result(None)
    assert not set(streams.wait()) & {ab.current_stream(device) for device in devices}
    assert future.then(lambda parent: ab.current_device()).wait() is rig.other


def test_a_callback_may_change_device(rig, producer, array):
    other = rig.other
    with rig.stall(producer):
        future = complete(ab.Future([rig.device, other]), producer, array)
        child = future.then(lambda parent: ab.to_device(parent.value()[::2], other))
    with ab.Stream(other):
        assert rig.read(child.wait()) == 1


def test_a_callback_that_writes_in_place_is_recorded_whatever_it_returns(rig, producer, array):
    def add_one(parent):
        rig.lag()
        np.add(array, 1, out=array)

    with rig.stall(producer):
        child = complete(ab.Future(), producer, array).then(add_one)
        read = copy_on_new_stream(rig, array, child.wait)
    assert read() == 2


def through_then_async(future):
    outer = ab.Future()
    child = outer.then_async(lambda parent: future)
    outer.set_result(None)
    return child


FORWARDERS = {
    "collect_all": lambda future: ab.collect_all([future]),
    "collect_any": lambda future: ab.collect_any([ab.Future(), future]),
    "gather": lambda future: ab.gather([future, future]),
    "then_async": through_then_async,
    "nested": lambda future: ab.gather([ab.collect_any([through_then_async(future)])]),
}


@pytest.mark.parametrize("forward", FORWARDERS.values(), ids=FORWARDERS)
@pytest.mark.parametrize("late", [False, True])
def test_combinators_carry_the_ordering_on(rig, producer, array, forward, late):
    with rig.stall(producer):
        future = ab.Future()
        joined = None if late else forward(future)
        complete(future, producer, array)
        joined = joined or forward(future)
        read = copy_on_new_stream(rig, array, joined.wait)
        doubled = joined.then(lambda parent: array * 2)
    assert (read(), rig.read(doubled.result())) == (1, 2)


def test_the_value_may_be_changed_or_replaced_after_completion(rig, producer):
    with producer:
        holder = [rig.full(1)]
        future = ab.Future()
        future.set_result(holder)
        holder[0] += 1
        original = weakref.ref(holder[0])
        holder[0] = None
    gc.collect()
    assert original() is None
    assert future.wait() == future.then(ab.Future.value).result() == [None]


def test_host_memory_completes_only_once_it_is_written(rig, producer, array):
    with rig.stall(producer):
        future = complete(ab.Future(), producer, array)
        downloaded = future.then(lambda parent: start_download(parent.value()))
        unrelated = future.then(lambda parent: np.ones(3))
        first = downloaded.then(lambda parent: parent.value()[0])
        assert not downloaded.done()
        assert unrelated.done()
        assert not downloaded.try_set_result("a second completion")
    assert first.wait(TIMEOUT) == 1


async def test_await_keeps_the_loop_running_and_leaves_no_stream_current(rig, producer, array):
    default = ab.current_stream(rig.device)
    with rig.stall(producer):
        future = complete(ab.Future(), producer, array)
        waiters = [asyncio.ensure_future(future), future.to_asyncio()]
        waiters.append(asyncio.wrap_future(future.to_concurrent()))
        for _ in range(20):
            await asyncio.sleep(0)
            assert ab.current_stream(rig.device) == default
        assert not any(waiter.done() for waiter in waiters)
    for waiter in waiters:
        assert await waiter is array
    assert copy_on_new_stream(rig, array, lambda: None)() == 1


async def test_a_coroutine_callback_is_ordered_after_its_parent(rig, producer, array):
    async def double(parent):
        return parent.value() * 2

    producer.submit(rig.lag)
    assert rig.read(await complete(ab.Future(), producer, array).then_async(double)) == 2


def test_a_fault_fails_every_pending_future_of_its_device_and_no_other(engine):
    fault, never = ab.DeviceError("fault"), ab.Future()
    on_device = ab.task(np.negative, device="sim:0")
    program = engine.compile(ab.trace(np.negative, np.ones(2)), device="sim:0")
    with ab.testing.hold("sim:0"):
        queued = engine.submit(on_device, np.ones(2))
        queued.wait()
        pending = [
            declared := ab.Future(devices=["sim:0"]),
            declared.then(ab.Future.value),
            engine.submit(on_device, never),
            engine.submit(ab.task(len, device="cpu"), queued),
            program.submit(never),
            ab.as_future(queued.to_concurrent()),
        ]
        elsewhere = ab.Future(devices=["sim:1"])
        with ab.testing.inject_fault("sim:0", fault):
            for future in [queued, *pending]:
                with pytest.raises(ab.DeviceError) as caught:
                    future.result(TIMEOUT)
                assert caught.value is fault
    assert not elsewhere.done()
    assert ab.to_host(program(np.ones(2))).tolist() == [-1, -1]


def test_a_fault_fails_what_still_waits_but_already_depends_on_the_device(logged):
    fault, never, late = ab.DeviceError("fault"), ab.Future(), ab.Future()
    queued, declared = ab.Future(), ab.Future(devices=["sim:0"])
    with ab.testing.hold("sim:0"):
        queued.set_result(ab.to_device(np.ones(2), "sim:0"))
        declared.set_result(1)
        derived = [
            ab.gather([queued, never]),
            ab.collect_all([late, never]),
            ab.gather([ab.Future(devices=["sim:0"]), queued]),
            queued.then_async(lambda parent: never),
            declared.then_async(lambda parent: never),
        ]
        late.set_result(queued.value())
        patient, unrelated = ab.gather([queued, never], return_exceptions=True), ab.gather([never])
        with ab.testing.inject_fault("sim:0", fault):
            assert [future.exception() for future in derived] == [fault] * 5
    assert set(never.done_listeners) == {patient, unrelated}
    del derived
    assert logged() == []


def test_a_fault_ends_all_its_futures_before_it_runs_a_callback():
    futures = [ab.Future(devices=["sim:0"]) for _ in range(2)]
    children = [future.then(lambda _: [f.done() for f in futures]) for future in futures]
    with ab.testing.inject_fault("sim:0", ab.DeviceError("fault")):
        assert [child.value() for child in children] == [[True, True]] * 2
    assert futures[0].exception() is futures[1].exception()
