"""Upload, compute and download in a pipeline, beside the slowest of the three on its own."""

import cupy
import cupyx
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, duration, report, sized

ITEMS = sized(128, 8)
SIZE = sized(1 << 24, 256)  # 64 MB of float32.

ITERATE = cupy.ElementwiseKernel(
    "float32 x, int32 steps",
    "float32 y",
    "float value = x; for (int step = 0; step < steps; step++) value = 3.5f * value * (1 - value);"
    "y = value;",
    "iterate",
)


def seconds_each(*stages):
    """For each stage, the time per item when it runs alone in bare CuPy, back to back."""
    stream = cupy.cuda.Stream(non_blocking=True)

    def alone(stage):
        def call():
            with stream:
                for _ in range(16):
                    stage()
            stream.synchronize()

        return call

    cupy.cuda.Device().synchronize()
    return [seconds / 16 for seconds in alternate(*map(alone, stages), rounds=5)]


def three_stages(engine):
    host = np.random.default_rng(0).random(SIZE, np.float32)
    on_device, pinned = cupy.asarray(host), cupyx.empty_pinned(SIZE, np.float32)

    def upload():
        # From ordinary memory, as the pipeline's items are. A copy is asynchronous only if staged.
        np.copyto(pinned, host)
        on_device.set(pinned)

    landing = cupyx.empty_pinned(SIZE, np.float32)
    up, down, probe = seconds_each(
        upload, lambda: on_device.get(out=landing, blocking=False), lambda: ITERATE(on_device, 4096)
    )
    # Compute as long as the slower copy, which leaves the most to gain and the most to lose.
    steps = max(1, round(4096 * max(up, down) / probe))
    (compute,) = seconds_each(lambda: ITERATE(on_device, steps))
    expected = ITERATE(on_device, steps).get()

    stages = [
        ab.task(lambda x: x, "cuda:0"),
        ab.task(lambda x: ITERATE(x, steps), "cuda:0"),
        ab.task(lambda x: x, "cpu"),
    ]
    pipeline = ab.Pipeline(engine, stages)
    assert all(np.array_equal(y, expected) for y in pipeline.map([host] * 8))
    (total,) = alternate(lambda: sum(1 for _ in pipeline.map([host] * ITEMS)), rounds=5)
    share = max(up, compute, down) / (total / ITEMS)
    detail = (
        f"{duration(total / ITEMS)} an item; alone {duration(up)} up, "
        f"{duration(compute)} compute, {duration(down)} down"
    )
    work = "Upload, compute and download / the slowest stage's rate"
    report(work, f"{share:.1%}", share >= 0.9, ">= 90%", detail)


if __name__ == "__main__":
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}; CuPy {cupy.__version__}; CUDA {cupy.cuda.runtime.runtimeGetVersion()}")
    with ab.Engine(threads=4) as engine:
        three_stages(engine)
