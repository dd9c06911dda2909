"""One way to stall streams on the simulator and on a GPU, so that one suite serves both."""

import contextlib
import functools
import gc
import itertools
import os
import time

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import faults
from anabranch.devices.pool import pool_of
from anabranch.devices.threads import FREE_THREADED

TIMEOUT = 10  # Seconds. Only a failing test waits this long.
LONGEST_STALL = 60  # Seconds, after which a GPU goes on, so that a host wait cannot hang a test.
SIZE = 1 << 14

# Streams that share a hardware queue wait for each other, so a stalled one would hold up others.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@functools.cache
def gpus():
    return [device for device in ab.available_devices() if device.kind == "cuda"]


def require_gpu():
    if not gpus():
        pytest.skip("needs CuPy and an NVIDIA GPU")


def queued(*futures):
    """Wait until their work is queued, without ordering any stream or waiting for a device."""
    assert len(list(ab.as_completed(futures, TIMEOUT))) == len(futures)


def until_quiet(engine):
    """Wait until no worker has anything left to do: all work is queued on a device, or waits."""
    scheduler = engine.work_scheduler
    deadline = time.monotonic() + TIMEOUT
    while scheduler.workers._unfinished or scheduler.coroutine_workers._unfinished:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def free_for_idle_threads():
    """Without a GIL, an object that an idle thread made is freed only by a collection.

    Each collection gets one step further along a chain of them.
    """
    for _ in range(8 if FREE_THREADED else 0):
        gc.collect()


class Rig:
    """`stall` keeps a stream from advancing inside the block; `lag` slows the current one."""

    def full(self, value, size=SIZE):
        """An array on the rig's device, made on the current stream."""
        return self.device.xp.full(size, value, np.float32)

    def read(self, array):
        """The one number that fills `array`, read on the current stream."""
        (number,) = np.unique(ab.to_host(array))
        return number


class SimRig(Rig):
    device = ab.Device("sim:0")
    other = ab.Device("sim:1")

    def stall(self, stream=None):
        return ab.testing.hold(stream or self.device)

    def lag(self):
        """The simulator needs no bad timing to see a missing event."""


SPIN = r"""
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
extern "C" __global__ void spin(
    volatile int* go, unsigned long long limit, unsigned long long linger
) {
    unsigned long long start = now();
    while (go && !*go && now() - start < limit) {}
    start = now();
    while (now() - start < linger) {}
}
"""


class CudaRig(Rig):
    device = ab.Device("cuda:0")

    def __init__(self):
        import cupy
        import cupyx

        self._spin = cupy.RawKernel(SPIN, "spin")
        self._flags = cupyx.zeros_pinned(4096, np.int32)
        self._numbers = itertools.count()
        self._side = ab.Stream(self.device)
        # Loading a kernel waits for the whole GPU, so those that tests use are loaded now.
        self.spin(0)
        x = self.full(1)
        x += x
        x += 1
        x *= 2
        x[...] = x
        for result in (x + x, x + 1, x * 2, x * x, x - x, -x, x.copy(), x[::2].copy(), x.sum()):
            ab.to_host(result)
        staging = [cupyx.empty_pinned(SIZE, np.float32) for _ in range(64)]
        del staging

    @property
    def other(self):
        if len(gpus()) < 2:
            pytest.skip("needs two GPUs")
        return gpus()[1]

    def spin(self, seconds, flag_address=0):
        arguments = tuple(map(np.uint64, (flag_address, LONGEST_STALL * 1e9, seconds * 1e9)))
        self._spin((1,), (1,), arguments)

    def lag(self):
        self.spin(0.02)

    @contextlib.contextmanager
    def stall(self, stream=None):
        flag, began = self._flags[next(self._numbers) :][:1], time.monotonic()
        with stream or self._side:
            # It lingers after its release, so that unordered work has every chance to overtake.
            self.spin(0.02, flag.ctypes.data)
        if stream is None:
            event = self._side.record()
            for backend_stream in pool_of(self.device)._by_age:
                backend_stream.wait(event)
        try:
            yield
        finally:
            flag[0] = 1
        assert time.monotonic() - began < LONGEST_STALL, "the stall gave way before its block ended"


@functools.cache
def rig_for(kind):
    if kind == "sim":
        return SimRig()
    require_gpu()
    return CudaRig()


# These three need the stand-in. No real GPU recovers from a fault.


@contextlib.contextmanager
def hold_gpu(device, *streams):
    """Keep the pool's streams, and these, from advancing inside the block."""
    import cuda_standin

    with contextlib.ExitStack() as holds:
        for stream in (*pool_of(ab.Device(device))._by_age, *streams):
            holds.enter_context(cuda_standin.hold(stream))
        yield


def fault_gpu(device):
    """Return once Anabranch has noticed."""
    import cuda_standin

    stream, witness = ab.Stream(device), ab.Future(devices=[device])
    cuda_standin.fault(stream)
    for wait in (stream.synchronize, witness.result):
        with pytest.raises(ab.DeviceError, match="has failed"):
            wait(TIMEOUT)


def recover_gpu(device):
    import cuda_standin

    cuda_standin.recover(ab.Device(device).index)
    faults.failed.pop(ab.Device(device), None)


@contextlib.contextmanager
def failed_gpu(device):
    fault_gpu(device)
    try:
        yield
    finally:
        recover_gpu(device)
