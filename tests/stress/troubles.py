"""What the chaos test does to a pair of devices. The first faults, and the second runs short."""

import contextlib

import pytest

import anabranch as ab
from anabranch.devices.sim import memory
from tests.rigs import fault_gpu, hold_gpu, recover_gpu


class SimTroubles:
    devices = ("sim:0", "sim:1")
    runs = 10_000
    hold = staticmethod(ab.testing.hold)
    throughout = contextlib.nullcontext

    def __init__(self):
        self._fault = ab.DeviceError("an injected fault")

    @contextlib.contextmanager
    def short_of_memory(self, rng):
        device = ab.Device("sim:1")
        memory.capacity[device] = memory.bytes_in_use(device) + rng.randrange(2048)
        try:
            yield
        finally:
            del memory.capacity[device]

    def fault(self):
        return ab.testing.inject_fault("sim:0", self._fault)

    def explains_by_fault(self, error, devices):
        return error is self._fault and "sim:0" in devices

    def explains_by_memory(self, error, devices):
        return isinstance(error, MemoryError) and "sim:1 is out of memory" in str(error)


class CudaTroubles:
    devices = ("cuda:0", "cuda:1")
    runs = 2_000
    hold = staticmethod(hold_gpu)

    def __init__(self):
        self._standin = pytest.importorskip("cuda_standin")

    @contextlib.contextmanager
    def throughout(self):
        """A missing event shows only if the streams run at uneven speeds."""
        try:
            with self._standin.jitter(300):
                yield
        finally:
            recover_gpu("cuda:0")

    @contextlib.contextmanager
    def short_of_memory(self, rng):
        import cupy

        pool = cupy.get_default_memory_pool()

        # Not the pool's own limit, at which CuPy collects garbage for each allocation.
        def allocate(size):
            if cupy.cuda.runtime.getDevice() == 1 and rng.random() < 0.2:
                raise cupy.cuda.memory.OutOfMemoryError(size, pool.total_bytes())
            return pool.malloc(size)

        cupy.cuda.set_allocator(allocate)
        try:
            with self._standin.failing(
                "cudaEventCreateWithFlags", times=3, after=rng.randrange(40)
            ):
                yield
        finally:
            cupy.cuda.set_allocator(pool.malloc)

    @contextlib.contextmanager
    def fault(self):
        """It outlasts the block, as on a GPU."""
        fault_gpu("cuda:0")
        yield

    def explains_by_fault(self, error, devices):
        return "cudaErrorIllegalAddress" in str(error) and "cuda:0" in devices

    def explains_by_memory(self, error, devices):
        return isinstance(error, MemoryError) and devices != {"cpu"}
