"""What the stand-in refuses, and its controls."""

import os
import subprocess
import sys

import numpy as np
import pytest

cuda_standin, cupy = pytest.importorskip("cuda_standin"), pytest.importorskip("cupy")
Device, Event, Stream, runtime = (
    cupy.cuda.Device,
    cupy.cuda.Event,
    cupy.cuda.Stream,
    cupy.cuda.runtime,
)

POKE = cupy.RawKernel('extern "C" __global__ void poke(int* p) { *p = 1; }', "poke")


def refused(name):
    return pytest.raises(RuntimeError, match=f"cudaError{name}")


@pytest.fixture(autouse=True)
def healthy():
    yield
    cuda_standin.recover(0)


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_event_gives_a_wrong_value(waits):
    producer, consumer, x = Stream(non_blocking=True), Stream(non_blocking=True), cupy.zeros(4)
    x += 0
    Device().synchronize()
    with cuda_standin.hold(producer):
        with producer:
            x += 1
        if waits:
            consumer.wait_event(producer.record())
        with consumer:
            y = x.copy()
        if not waits:
            consumer.synchronize()
    Device().synchronize()
    assert y.get()[0] == waits


def test_the_legacy_stream_waits_for_blocking_streams_only():
    blocking, non_blocking = Stream(), Stream(non_blocking=True)
    with cuda_standin.hold(non_blocking):
        cuda_standin.delay(0.3, blocking)
        delayed, held = blocking.record(), non_blocking.record()
        Stream.null.record().synchronize()
        assert (delayed.done, held.done) == (True, False)


def test_a_hold_that_gives_way_says_so():
    stream = Stream()
    with pytest.raises(AssertionError, match="gave way"), cuda_standin.hold(stream, limit=0.01):
        stream.synchronize()


def test_launches_are_counted_by_device():
    with Device(1), cuda_standin.counting(0) as first, cuda_standin.counting(1) as second:
        x = cupy.zeros((3, 3))
        (x + 1) @ x
    assert not first
    assert cuda_standin.count_of(second) == 3
    assert second["library gemm"] == 1


def test_an_event_and_a_kernel_need_a_stream_of_their_own_device():
    with Device(1):
        stream = Stream()
    with refused("InvalidResourceHandle"):
        Event().record(stream)
    with refused("InvalidResourceHandle"):
        POKE((1,), (1,), (cupy.zeros(1, "i4"),), stream=stream)


def test_a_kernel_faults_on_memory_that_its_device_cannot_reach():
    with Device(1):
        elsewhere = cupy.zeros(1, "i4")
    freed = runtime.malloc(4)
    runtime.free(freed)
    for address in (8, freed, elsewhere.data.ptr, np.zeros(1).ctypes.data):
        POKE((1,), (1,), (np.uint64(address),))
        with refused("IllegalAddress"):
            Device().synchronize()
        cuda_standin.recover(0)


def test_a_kernel_faults_on_a_misaligned_address():
    x = cupy.zeros(4, "i4")
    POKE((1,), (1,), (np.uint64(x.data.ptr + 1),))
    with refused("MisalignedAddress"):
        Device().synchronize()


def test_sizes_beyond_the_limits_are_refused():
    x, small = cupy.zeros(4, "i4"), runtime.malloc(4)
    for grid, block, shared in [((1, 65536), (1,), 0), ((1,), (1025,), 0), ((1,), (1,), 1 << 16)]:
        with refused("InvalidValue"):
            POKE(grid, block, (x,), shared_mem=shared)
    with refused("InvalidValue"):
        runtime.memcpy(small, x.data.ptr, x.nbytes, runtime.memcpyDefault)


def test_a_fault_sticks_to_its_own_device():
    cuda_standin.fault()
    for call in (Device().synchronize, Event, runtime.streamCreate):
        with refused("IllegalAddress"):
            call()
    with Device(1):
        assert cupy.ones(3).sum() == 3


def test_a_failed_call_leaves_the_device_healthy():
    with cuda_standin.failing("cudaEventCreateWithFlags"), refused("MemoryAllocation"):
        Event()
    Event().record()
    with cuda_standin.failing("cudaEventCreateWithFlags", after=1):
        Event()
        with refused("MemoryAllocation"):
            Event()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda stream: runtime.streamSynchronize(stream.ptr),
        lambda stream: Device().synchronize(),
        lambda stream: stream.record().synchronize(),
        lambda stream: Stream.null.record(),
        lambda stream: stream.wait_event(Stream(non_blocking=True).record()),
        lambda stream: runtime.malloc(8),
    ],
)
def test_misuse_spoils_a_capture(misuse):
    stream = Stream()
    stream.begin_capture(runtime.streamCaptureModeGlobal)
    with pytest.raises(RuntimeError, match="Capture"):
        misuse(stream)
    with refused("StreamCaptureInvalidated"):
        stream.end_capture()


@pytest.mark.parametrize("joins", [False, True])
def test_a_graph_runs_at_its_launch_and_its_branches_must_rejoin(joins):
    origin, branch, x = Stream(non_blocking=True), Stream(non_blocking=True), cupy.zeros(4)
    Device().synchronize()
    origin.begin_capture()
    branch.wait_event(origin.record())
    with branch:
        x += 1
    if not joins:
        with refused("StreamCaptureUnjoined"):
            origin.end_capture()
        return
    origin.wait_event(branch.record())
    graph = origin.end_capture()
    graph.launch(origin)
    graph.launch(origin)
    origin.synchronize()
    assert x.get()[0] == 2


def run_script(script, **environment):
    command = [sys.executable, "-c", f"import cupy, cuda_standin, os, pytest\n{script}"]
    subprocess.run(command, check=True, env=os.environ | environment, timeout=300)


def test_a_device_is_untouched_until_it_is_used():
    run_script("""
cupy.cuda.Device(1).use()
cupy.ones(3).sum().get()
cupy.cuda.driver.ctxSetCurrent(0)
assert not cupy.cuda.driver.ctxGetCurrent()
assert cuda_standin.context_made_by(0) is None
assert cuda_standin.context_made_by(1) == "cudaSetDevice"
""")


def test_a_forked_child_has_no_cuda():
    run_script("""
cupy.ones(3)
if not os.fork():
    pytest.raises(RuntimeError, cupy.cuda.Event).match("Initialization")
    os._exit(0)
assert os.wait()[1] == 0
""")


def test_the_variables_shape_the_machine():
    script = """
assert cupy.cuda.runtime.getDeviceCount() == 8
pytest.raises(MemoryError, cupy.empty, 1 << 20)
x = cupy.ones(3)
cupy.cuda.Device().synchronize()
with cupy.cuda.Device(7):
    pytest.raises(ValueError, cupy.negative, x).match("Peer access is unavailable")
    assert x.copy().sum() == 3
"""
    settings = {"DEVICES": "8", "MEMORY_MIB": "1", "PEER_ACCESS": "0"}
    run_script(script, **{f"CUDA_STANDIN_{name}": value for name, value in settings.items()})
