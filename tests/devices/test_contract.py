"""What every back end promises."""

import dataclasses
import itertools
import subprocess
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.pool import POOL_STREAMS, StreamPool
from tests.rigs import TIMEOUT, gpus, rig_for


@pytest.fixture(params=["cpu", "sim", "cuda"])
def device(request):
    return ab.Device("cpu") if request.param == "cpu" else rig_for(request.param).device


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "int64", "uint8", "bool", "complex64", ">i4"]
)
@pytest.mark.parametrize(
    "view",
    [np.s_[...], np.s_[::-1, ::2], np.s_[:0], np.s_[1, 2, ...]],
    ids=["all", "strided", "empty", "0d"],
)
def test_a_round_trip_keeps_values_shape_and_dtype(device, dtype, view):
    host = np.arange(12).reshape(3, 4).astype(dtype)
    for back in (
        ab.to_host(ab.to_device(host[view], device)),
        ab.to_host(ab.to_device(host, device)[view]),
    ):
        assert type(back) is np.ndarray
        assert back.dtype.name == host.dtype.name
        assert back.shape == host[view].shape
        assert np.array_equal(back, host[view])


def test_transfers_keep_the_structure_around_arrays(device):
    Pair = namedtuple("Pair", "left right")

    @dataclasses.dataclass(frozen=True)
    class Box:
        content: object

    moved = ab.to_device({"pair": Pair(np.ones(2), "text"), "box": [Box(np.zeros(1))]}, device)
    assert isinstance(moved["pair"].left, device.xp.ndarray)
    back = ab.to_host(moved)
    assert back["pair"].left.tolist() == [1, 1]
    assert back["pair"].right == "text"
    assert back["box"][0].content.tolist() == [0]
    assert ab.to_host(ab.to_device([1, 2], device)).tolist() == [1, 2]


def test_an_array_that_is_already_there_is_not_copied(device):
    array = ab.to_device(np.ones(3), device)
    assert ab.to_device(array, str(device)) is array


def test_with_makes_stream_and_device_current_and_restores_them(device):
    default, outer, inner = ab.current_stream(device), ab.Stream(device), ab.Stream(str(device))
    with outer:
        with inner:
            assert ab.current_stream(device) is inner
            assert ab.current_device() is device
        assert ab.current_stream() is outer
    assert ab.current_stream(device) == default
    assert ab.current_device() == "cpu"


def test_the_current_stream_belongs_to_the_thread(device):
    seen = []
    with ab.Stream(device) as stream:
        thread = threading.Thread(target=lambda: seen.append(ab.current_stream(device)))
        thread.start()
        thread.join()
    assert seen[0] != stream


def test_submitted_work_runs_in_order_with_the_stream_current(device):
    stream, seen = ab.Stream(device), []
    for index in range(50):
        assert stream.submit(lambda i: seen.append((i, ab.current_stream(device))), index) is None
    stream.synchronize()
    assert seen == [(index, stream) for index in range(50)]


def test_an_event_orders_one_stream_after_another(device):
    first, second, values = ab.Stream(device), ab.Stream(device), {}
    first.submit(lambda: values.update(x=device.xp.arange(4) * 2))
    second.wait(first.record())
    second.submit(lambda: values.update(y=values["x"] + 1))
    event = second.record()
    event.synchronize()
    assert isinstance(event, ab.Event)
    assert event.query()
    assert ab.to_host(values["y"]).tolist() == [1, 3, 5, 7]


def test_an_event_is_pending_until_its_stream_gets_there(rig):
    stream, follower = ab.Stream(rig.device), ab.Stream(rig.device)
    earlier = stream.record()
    with rig.stall(stream):
        event = stream.record()
        follower.wait(event)
        followed = follower.record()
        with pytest.raises(TimeoutError):
            event.synchronize(timeout=0.01)
        earlier.synchronize(TIMEOUT)
        assert not event.query()
        assert not followed.query()
    followed.synchronize(TIMEOUT)
    assert event.query()


def test_an_upload_does_not_wait_and_owns_its_source(rig):
    stream, host = ab.Stream(rig.device), np.ones(1 << 14, np.float32)
    with rig.stall(stream), stream:
        array = ab.to_device(host, rig.device)
        host[:] = 5
        assert not stream.record().query()
    with stream:
        assert rig.read(array) == 1


def test_a_cpu_stream_can_follow_an_accelerator(rig):
    stream, cpu, seen = ab.Stream(rig.device), ab.Stream("cpu"), []
    with rig.stall(stream):
        with stream:
            array = rig.full(3)
        cpu.wait(stream.record())
        cpu.submit(lambda: seen.append(rig.read(array)))
        assert not cpu.record().query()
    cpu.synchronize(TIMEOUT)
    assert seen == [3]


def test_arrays_move_between_kinds_of_device(rig):
    moved = ab.to_device(ab.to_device(np.arange(3), "sim:5"), rig.device)
    assert ab.to_host(ab.to_device(moved, "sim:6")).tolist() == [0, 1, 2]


def test_text_cannot_go_to_an_accelerator(rig):
    with pytest.raises(TypeError, match="dtype <U1 cannot be moved"):
        ab.to_device(np.array(["a"]), rig.device)


def test_cpu_streams_run_concurrently():
    both = threading.Barrier(2, timeout=TIMEOUT)
    streams = [ab.Stream("cpu"), ab.Stream("cpu")]
    for stream in streams:
        stream.submit(both.wait)
    for stream in streams:
        stream.synchronize()
    assert not both.broken


def test_a_cpu_streams_error_is_raised_once_by_the_next_synchronize():
    stream, seen = ab.Stream("cpu"), []
    stream.submit(lambda: 1 / 0)
    stream.submit(seen.append, "later")
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    stream.synchronize()
    assert seen == ["later"]


def test_a_cpu_job_cannot_wait_for_its_own_stream():
    stream = ab.Stream("cpu")
    stream.submit(stream.synchronize)
    with pytest.raises(RuntimeError, match="its own stream"):
        stream.synchronize()


def test_device_names():
    assert ab.Device("sim:3") is ab.Device(ab.Device("sim:3"))
    assert ab.Device(2) is ab.Device("cuda:2")
    assert ab.Device("cuda") == "cuda:0"
    assert {"sim:1": 1}[ab.Device("sim:1")] == 1
    assert ab.Device("cpu:0").xp is np
    assert ab.available_devices() == ["cpu", *gpus()]
    for name in ("gpu", "cuda:-1", "sim:8", "", None, 1.5):
        with pytest.raises(ab.DeviceError, match="sim:"):
            ab.Device(name)


def test_cuda_without_cupy_says_what_to_install():
    script = "import sys; sys.modules['cupy'] = None; import anabranch; anabranch.Stream('cuda:0')"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "DeviceError: CUDA needs CuPy" in stderr
    assert "'cuda13' extra" in stderr


def test_a_chain_does_not_follow_its_stream_into_another_borrowers_wait(rig):
    pool, stalled = StreamPool(rig.device), ab.Stream(rig.device)
    (first,) = pool.take()
    event = first.record()
    event.synchronize(TIMEOUT)
    pool.give_back([first])
    with rig.stall(stalled):
        everything = pool.take(POOL_STREAMS)
        first.wait(stalled.record())
        pool.give_back(everything)
        (second,) = pool.take(after=[event])
        assert second is not first


def borrow(pool, after, count=1):
    """Borrow streams, queue a wait for `after` on each, and return an event for each."""
    streams = pool.take(count, after)
    for stream, event in itertools.product(streams, after):
        stream.wait(event)
    events = [stream.record() for stream in streams]
    pool.give_back(streams)
    return events


def test_a_chain_keeps_to_its_stream_whatever_else_it_reads(rig):
    pool, stalled = StreamPool(rig.device), ab.Stream(rig.device)
    with rig.stall(stalled):
        first = last = borrow(pool, [stalled.record()])
        for _ in range(POOL_STREAMS):
            (finished,) = borrow(pool, [])
            finished.synchronize(TIMEOUT)
            last = borrow(pool, [finished, *last])
            assert last[0].source is first[0].source


@pytest.mark.parametrize(("readers", "branches"), [(2, 1), (1, 2), (3, POOL_STREAMS)])
def test_work_behind_a_stall_leaves_streams_for_other_work(rig, readers, branches):
    pool, stalled = StreamPool(rig.device), ab.Stream(rig.device)
    with rig.stall(stalled):
        last = borrow(pool, [stalled.record()])
        for _ in range(2 * POOL_STREAMS):
            last = [borrow(pool, last, branches) for _ in range(readers)][-1][-1:]
        pool.take()  # Somebody waits for the host with this one.
        for event in borrow(pool, [], POOL_STREAMS):
            event.synchronize(TIMEOUT)
        pool.take()
        borrow(pool, [])[0].synchronize(TIMEOUT)


def test_a_finished_result_does_not_wait_for_what_its_stream_was_given_next(rig):
    pool, stalled = StreamPool(rig.device), ab.Stream(rig.device)
    (early,) = borrow(pool, [])
    early.synchronize(TIMEOUT)
    with rig.stall(stalled):
        early.source.wait(stalled.record())
        borrow(pool, [early])[0].synchronize(TIMEOUT)
