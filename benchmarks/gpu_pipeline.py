"""Pipelines on GPUs: a line, replicas and branches, each beside the rate that bare CuPy reaches."""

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


def many_devices(engine):
    """Long kernels on small items, so that the GPUs set the rate, and not the copies."""
    devices = [device for device in ab.available_devices() if device.kind == "cuda"]
    host, steps = np.random.default_rng(0).random(SIZE // 64, np.float32), sized(1 << 17, 4)
    expected = ITERATE(cupy.asarray(host), steps).get()
    streams = {}
    for device in devices:
        with cupy.cuda.Device(device.index):
            streams[device] = cupy.cuda.Stream(non_blocking=True), cupy.asarray(host)
            cupy.cuda.Device().synchronize()

    def compute(x):
        return ITERATE(x, steps)

    def by_hand(turns):
        """Only the kernels, queued back to back on each device."""
        for device in turns:
            stream, x = streams[device]
            with cupy.cuda.Device(device.index), stream:
                compute(x)
        for device, (stream, _) in streams.items():
            with cupy.cuda.Device(device.index):
                stream.synchronize()

    def compare(work, stage, turns, ordered):
        pipeline = ab.Pipeline(engine, [stage, ab.task(lambda x: x, "cpu")])
        assert all((np.array(y) == expected).all() for y in pipeline.map([host] * 8))
        ours, ideal = alternate(
            lambda: sum(1 for _ in pipeline.map([host] * ITEMS, ordered=ordered)),
            lambda: by_hand(turns),
            rounds=3,
        )
        detail = f"{duration(ours / ITEMS)} an item against {duration(ideal / ITEMS)}"
        report(
            f"{work} / bare kernels", f"{ideal / ours:.1%}", ideal / ours >= 0.9, ">= 90%", detail
        )

    turns = [devices[number % len(devices)] for number in range(ITEMS)]
    compare(
        f"Replicas on {len(devices)} GPU(s)",
        ab.Pipeline.stage(compute, devices=devices),
        turns,
        False,
    )
    branches = ab.Pipeline.branch(*(ab.task(compute, device) for device in devices))
    compare(f"A branch on each of {len(devices)} GPU(s)", branches, devices * ITEMS, True)


if __name__ == "__main__":
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}; CuPy {cupy.__version__}; CUDA {cupy.cuda.runtime.runtimeGetVersion()}")
    with ab.Engine(threads=4) as engine:
        three_stages(engine)
        many_devices(engine)
