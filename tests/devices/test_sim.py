"""The simulator catches each kind of race, is silent on correct code, and is as strict as CuPy."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.sim import memory
from anabranch.devices.sim.clocks import host
from anabranch.testing import hold, inject_fault, kernel

xp = ab.Device("sim:0").xp


@pytest.fixture
def streams():
    return ab.Stream("sim:0"), ab.Stream("sim:0")


@pytest.fixture
def x():
    array = xp.zeros(8)
    ab.current_stream("sim:0").synchronize()
    return array


def read(array):
    return array + 1


WRITES = {
    "assignment": lambda array: array.__setitem__(slice(2, 4), 1),
    "operator": lambda array: array.__iadd__(1),
    "out": lambda array: np.negative(xp.ones(8), out=array),
    "positional out": lambda array: xp.negative(xp.ones(8), array),
    "positional out of a function": lambda array: np.clip(xp.ones(8), 0, 1, array),
    "set": lambda array: array.set(np.ones(8)),
    "through a view": lambda array: array.reshape(2, 4).T[1].fill(2),
    "copyto": lambda array: np.copyto(array, 3),
    "by indices": lambda array: array.__setitem__(np.array([1, 2]), 1),
    "sort": lambda array: array.sort(),
    "scatter": lambda array: xp.add.at(array, xp.arange(2), 1),
    "kernel": kernel(lambda array: array.fill(1), writes=[0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("kind", ["read-after-write", "write-after-read", "write-after-write"])
@pytest.mark.parametrize("ordering", [None, "event", "synchronize", "query"])
def test_conflicting_accesses_need_an_ordering(streams, x, write, kind, ordering):
    second, first = (read if name == "read" else write for name in kind.split("-after-"))
    streams[0].submit(first, x)
    if ordering == "event":
        streams[1].wait(streams[0].record())
    elif ordering == "synchronize":
        streams[0].synchronize()
    elif ordering == "query":
        assert streams[0].record().query()
    if ordering:
        streams[1].submit(second, x)
    else:
        with pytest.raises(ab.RaceError, match=kind):
            streams[1].submit(second, x)


def test_the_error_names_both_accesses_with_their_lines_and_streams(streams, x):
    with streams[0]:
        x += 1
    with streams[1], pytest.raises(ab.RaceError) as caught:
        np.sum(x)
    message = str(caught.value)
    assert message.count("test_sim.py:") == 2
    for part in ("read by sum", "write by add", *(repr(stream)[1:-1] for stream in streams)):
        assert part in message


def test_a_kernel_that_returns_nothing_still_reads(streams, x):
    streams[0].submit(x.fill, 1)
    with pytest.raises(ab.RaceError, match="read-after-write"):
        streams[1].submit(kernel(lambda array: None), x)


def test_an_event_recorded_too_early_orders_nothing(streams, x):
    event = streams[0].record()
    streams[0].submit(x.fill, 1)
    streams[1].wait(event)
    with pytest.raises(ab.RaceError):
        streams[1].submit(read, x)


def test_reads_views_and_disjoint_writes_do_not_conflict(streams, x):
    for stream, half in zip(streams, (x[::2], x[1::2]), strict=True):
        stream.submit(half.fill, 1)
        stream.submit(lambda: (x.T, x.reshape(2, 4)[0], x.shape, xp.zeros_like(x), repr(x)))
    for stream in streams:
        stream.synchronize()
    for stream in streams:
        stream.submit(read, x)
    assert ab.to_host(x).tolist() == [1] * 8


@pytest.mark.parametrize("remedy", [None, "record_stream", "synchronize", "wait back"])
def test_freed_memory_that_another_stream_reads_is_not_safe_to_reuse(streams, remedy):
    producer, consumer = streams
    with producer:
        array = xp.ones(100)
    consumer.wait(producer.record())
    consumer.submit(read, array)
    if remedy == "record_stream":
        ab.record_stream(array, consumer)
    elif remedy == "synchronize":
        consumer.synchronize()
    elif remedy == "wait back":
        producer.wait(consumer.record())
    del array
    if remedy:
        producer.submit(xp.ones, 100)
    else:
        with pytest.raises(ab.RaceError, match="reuse of freed memory"):
            producer.submit(xp.ones, 100)


def test_a_fresh_buffer_may_still_be_in_use_by_its_own_stream(streams):
    with streams[0]:
        xp.ones(100)
        buffer = xp.empty(100)
    with pytest.raises(ab.RaceError, match="reuse of freed memory"):
        streams[1].submit(buffer.fill, 0)


def test_another_threads_wait_orders_nothing_here(streams, x):
    streams[0].submit(x.fill, 1)
    waiter = threading.Thread(target=streams[0].synchronize)
    waiter.start()
    waiter.join()
    with pytest.raises(ab.RaceError):
        streams[1].submit(read, x)


def test_futures_and_submits_hand_a_wait_over(engine, streams, x):
    engine.submit(read, x).result()  # The worker exists before the waits below.
    streams[0].submit(x.fill, 1)
    engine.submit(lambda: streams[0].synchronize()).wait()
    streams[1].submit(x.fill, 2)
    streams[1].synchronize()
    assert engine.submit(lambda: ab.to_host(x)[0]).result() == 2


def test_a_generator_cannot_be_shared_between_streams(streams):
    with streams[0]:
        generator = xp.random.default_rng(0)
        generator.random(3)
    with pytest.raises(ab.RaceError):
        streams[1].submit(generator.random, 3)


def test_holding_a_device_covers_its_later_streams_and_no_other_device():
    with hold("sim:2"):
        event = ab.Stream("sim:2").record()
        assert not event.query()
        assert ab.Stream("sim:3").record().query()
    assert event.query()


def test_a_fault_fails_launches_and_waits_for_as_long_as_it_lasts(streams):
    fault = OSError("the card fell out")
    with inject_fault("sim:0", fault):
        for attempt in (lambda: xp.ones(1), streams[0].synchronize):
            with pytest.raises(OSError, match="fell out"):
                attempt()
        assert ab.to_host(ab.Device("sim:1").xp.ones(1)) == 1
    assert ab.to_host(xp.ones(1)) == 1


def test_a_thread_that_has_taken_its_own_hand_off_leaves_no_cycle():
    def work():
        stream, handed = ab.Stream("sim:0"), ab.Future()
        stream.record().synchronize()
        handed.set_result(None)
        stream.record().synchronize()
        handed.wait()
        return weakref.ref(host.thread)

    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(work).result()
        assert thread() is None
    finally:
        gc.enable()


def test_out_of_memory_first_releases_what_is_held_back(monkeypatch):
    device = ab.Device("sim:7")
    monkeypatch.setitem(memory.capacity, device, memory.bytes_in_use(device) + 12_000)
    for _ in range(50):
        array = device.xp.ones(1000)
        ab.record_stream(array, ab.Stream(device))
        del array
    kept = device.xp.ones(1000)
    with pytest.raises(MemoryError, match="sim:7 is out of memory"):
        device.xp.ones_like(kept)


REFUSED = {
    "implicit conversion": (TypeError, np.asarray),
    "a host operand": (TypeError, lambda x: x + np.ones(8)),
    "a host left operand": (TypeError, lambda x: np.ones(8) + x),
    "a list operand": (TypeError, lambda x: x + [1] * 8),
    "another device": (ValueError, lambda x: x + ab.Device("sim:1").xp.ones(8)),
    "another current device": (ValueError, lambda x: ab.Stream("sim:1").submit(read, x)),
    "a function that CuPy lacks": (TypeError, lambda x: np.insert(x, 0, 1)),
    "a name that CuPy lacks": (AttributeError, lambda x: xp.errstate),
    "a keyword that CuPy lacks": (TypeError, lambda x: x.sum(initial=1)),
    "a ufunc keyword": (TypeError, lambda x: np.add(x, x, where=True)),
    "a mode for take": (TypeError, lambda x: np.take(x, 0, mode="clip")),
}


@pytest.mark.parametrize(("error", "misuse"), REFUSED.values(), ids=REFUSED)
def test_it_refuses_what_cupy_refuses(x, error, misuse):
    with pytest.raises(error):
        misuse(x)


def test_elements_and_reductions_stay_on_the_device(x):
    element, total = x[3], x.sum()
    x += 1
    assert isinstance(total, xp.ndarray)
    assert (float(element), float(total)) == (1, 0)


def test_the_controls_refuse_real_devices():
    with pytest.raises(ab.DeviceError, match="simulated devices only"):
        hold("cpu")


def test_what_many_threads_waited_for_is_handed_on_as_one():
    def write_and_wait(array, done):
        with ab.Stream("sim:0") as stream:
            array += 1
            stream.synchronize()
        done.set_result(None)

    arrays = [xp.zeros(8) for _ in range(20)]
    ab.current_stream("sim:0").synchronize()
    futures = [ab.Future() for _ in arrays]
    for job in zip(arrays, futures, strict=True):
        thread = threading.Thread(target=write_and_wait, args=job)
        thread.start()
        thread.join()
    joined = ab.gather(futures)
    assert len(joined.fence.hand_offs) == 1
    joined.wait()
    assert [float(read(array)[0]) for array in arrays] == [2] * 20
