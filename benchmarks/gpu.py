"""Programs on a GPU beside hand-written CuPy, and what events and waits cost."""

import cupy
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, duration, report_cost, report_speedup, sized

# One block that iterates a map: long, and far too narrow to fill the GPU.
NARROW = cupy.RawKernel(
    """extern "C" __global__ void iterate(const float* x, float* y, int steps) {
        float value = x[threadIdx.x];
        for (int step = 0; step < steps; step++) value = 3.5f * value * (1.0f - value);
        y[threadIdx.x] = value;
    }""",
    "iterate",
)


def on_one_stream(function, *arrays):
    stream = cupy.cuda.Stream(non_blocking=True)

    def call():
        with stream:
            result = function(*arrays)
        stream.synchronize()
        return result

    cupy.cuda.Device().synchronize()
    return call


def large_chain(engine):
    def chain(x, y):
        for _ in range(20):
            x = np.tanh(x * y + y)
        return x

    x, y = cupy.random.default_rng(0).random((2, sized(1 << 26, 256)), dtype=np.float32)
    program = engine.compile(ab.trace(chain, x, y), device="cuda:0")
    by_hand = on_one_stream(chain, x, y)
    assert cupy.array_equal(program(x, y), by_hand())
    times = alternate(lambda: program(x, y), by_hand, calls=5)
    report_cost("60 kernels on 256 MB arrays / CuPy on one stream", *times, 1.05)


def narrow_branches(engine):
    @ab.task(returns=np.zeros(256, np.float32))
    def iterate(x):
        y = cupy.empty_like(x)
        NARROW((1,), (x.size,), (x, y, np.int32(sized(200_000, 20))))
        return y

    def branches(*arrays):
        return [iterate(iterate(array)) for array in arrays]

    arrays = list(cupy.random.default_rng(0).random((8, 256), dtype=np.float32))
    program = engine.compile(ab.trace(branches, *arrays), device="cuda:0")
    by_hand = on_one_stream(branches, *arrays)
    assert all(map(cupy.array_equal, program(*arrays), by_hand()))
    times = alternate(lambda: program(*arrays), by_hand, calls=5)
    report_speedup("8 branches of narrow kernels, beside one stream", *times, 3)


def costs(engine):
    """No targets: these show what the sleeping waiter and a run add to a short kernel."""
    stream, x = ab.Stream("cuda:0"), cupy.full(256, 0.5, np.float32)

    def after_a_kernel(wait):
        def call():
            with stream.native:
                NARROW((1,), (x.size,), (x, x, np.int32(sized(50_000, 20))))
            wait(stream.record())

        return call

    def poll(event):
        while not event.query():
            pass

    (record,) = alternate(stream.record, calls=1000)
    asleep, polling = alternate(
        after_a_kernel(ab.Event.synchronize), after_a_kernel(poll), calls=50
    )
    program = engine.compile(ab.trace(np.negative, x), device="cuda:0")
    ours, bare = alternate(lambda: program(x), on_one_stream(np.negative, x), calls=200)
    print(f"recording an event: {duration(record)}")
    print(f"a kernel and a wait: {duration(asleep)} asleep, {duration(polling)} polling")
    print(f"a run of one small kernel: {duration(ours)}, and {duration(bare)} in bare CuPy")


if __name__ == "__main__":
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}; CuPy {cupy.__version__}; CUDA {cupy.cuda.runtime.runtimeGetVersion()}")
    with ab.Engine(threads=2) as engine:
        large_chain(engine)
        narrow_branches(engine)
        costs(engine)
