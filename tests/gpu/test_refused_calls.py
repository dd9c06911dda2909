"""An error that leaves the GPU healthy fails its caller at most. A fault fails all."""

import contextlib

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import faults
from tests.rigs import TIMEOUT, recover_gpu, until_quiet

cuda_standin = pytest.importorskip("cuda_standin")
X = np.arange(4.0)
INVALID_VALUE, UNKNOWN = 1, 999
CALLS = [
    *("cudaEventCreateWithFlags", "cudaEventRecord", "cudaEventQuery", "cudaEventSynchronize"),
    *("cudaStreamWaitEvent", "cudaStreamQuery", "cudaStreamIsCapturing"),
    *("cudaMemcpyAsync", "cuLaunchKernel"),
]


@pytest.fixture
def bystander(rig):
    future = ab.Future(devices=[rig.device])
    yield future
    future.cancel()
    recover_gpu(rig.device)


def test_a_run_whose_event_finds_no_memory_fails_alone(rig, engine, bystander):
    program = engine.compile(ab.trace(np.negative, X), device=rig.device)
    start = ab.Future()
    run = program.submit(start)
    with cuda_standin.failing("cudaEventCreateWithFlags", times=100):
        start.set_result(X)
        with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
            run.result(TIMEOUT)
    assert ab.to_host(program(X)).tolist() == (-X).tolist()
    assert not bystander.done()


# CuPy's own `Stream.__del__` fails on a stream that could not be made.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(2, MemoryError, "out of memory"), (INVALID_VALUE, ab.DeviceError, "still usable")],
)
def test_a_stream_that_cannot_be_made_says_why(rig, bystander, status, error, message):
    failing = cuda_standin.failing("cudaStreamCreateWithPriority", status)
    with failing, pytest.raises(error, match=message):
        ab.Stream(rig.device)
    ab.Stream(rig.device).synchronize()
    assert not bystander.done()


def test_work_that_gets_no_event_has_finished_when_the_error_is_raised(rig):
    stream = ab.Stream(rig.device)
    cuda_standin.delay(0.05, stream)
    with cuda_standin.failing("cudaEventRecord"), pytest.raises(MemoryError):
        stream.record()
    assert stream.native.done


def test_a_refused_query_does_not_pass_for_finished_work(rig):
    stream = ab.Stream(rig.device)
    with cuda_standin.hold(stream):
        event = stream.record()
        with cuda_standin.failing("cudaEventQuery"):
            assert not event.query()
        with cuda_standin.failing("cudaStreamQuery"):
            assert stream.backend_stream.busy()


def across_two_gpus(x):
    with ab.on_device("cuda:0"):
        y = -x
    with ab.on_device("cuda:1"):
        return y * y


def slow(x):
    cuda_standin.delay(0.01)
    return x + 1


async def later(x):
    return slow(x)


@pytest.mark.parametrize("status", [2, INVALID_VALUE])
@pytest.mark.parametrize("call", CALLS)
def test_whichever_call_is_refused_work_ends_rightly_or_with_that_error(
    engine, bystander, logged, call, status
):
    program = engine.compile(ab.trace(across_two_gpus, X))

    def attempt():
        with ab.Stream("cuda:0"):
            first = engine.submit(ab.task(slow, "cuda:0"), ab.to_device(X, "cuda:0"))
            early = first.then(lambda parent: slow(parent.value()))
        last = engine.submit(later, program.submit(early)).then(lambda parent: parent.value() - 1)
        assert ab.to_host(last.result(TIMEOUT)).tolist() == ((X + 2) ** 2).tolist()

    def calls_in_an_attempt():
        before = cuda_standin.calls()[call]
        attempt()
        return cuda_standin.calls()[call] - before

    # An event that has fired is not waited for, so a host that lags makes fewer calls.
    count = next(filter(None, (calls_in_an_attempt() for _ in range(50))))
    for place in range(count):
        # `failing` complains if this attempt makes fewer calls than the first did.
        with contextlib.suppress(AssertionError), cuda_standin.failing(call, status, after=place):
            failure = None
            try:
                attempt()
            except Exception as error:
                failure = error
        until_quiet(engine)
        if failure and "cudaErrorMemoryAllocation" not in str(failure):
            assert "cudaErrorInvalidValue" in str(failure), (place, failure)
        assert not faults.failed
    attempt()
    assert not bystander.done()
    assert not logged()


def test_a_gpu_that_waits_for_a_failed_one_does_not_fail_with_it(rig, bystander):
    failing, healthy = ab.Stream(rig.device), ab.Stream(rig.other)
    with cuda_standin.hold(failing):
        cuda_standin.fault(failing)
        event = failing.record()
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        failing.native.synchronize()
    with pytest.raises(ab.DeviceError, match="cuda:0 has failed"):
        healthy.wait(event)
    with pytest.raises(ab.DeviceError, match="cuda:0 has failed"):
        bystander.result(TIMEOUT)
    healthy.synchronize(TIMEOUT)


@pytest.mark.parametrize("status", [700, 719, UNKNOWN])
def test_a_fault_of_any_status_fails_the_device(rig, bystander, status):
    stream = ab.Stream(rig.device)
    cuda_standin.fault(stream, status)
    for wait in (stream.synchronize, bystander.result):
        with pytest.raises(ab.DeviceError, match="cuda:0 has failed"):
            wait(TIMEOUT)
