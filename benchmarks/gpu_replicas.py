"""One program on every GPU, beside the same program on one."""

import cupy
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, duration, report, sized

RUNS = sized(256, 8)
WIDTH = sized(2048, 16)
LAYERS = sized(16, 2)


def replicas(engine, gpus):
    rng = np.random.default_rng(0)
    weights = [
        (rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5).astype("f4") for _ in range(LAYERS)
    ]
    x = rng.standard_normal((sized(256, 2), WIDTH)).astype("f4")

    def layers(x):
        for weight in weights:
            x = np.tanh(x @ weight)
        return x.sum(axis=1)

    graph, expected = ab.trace(layers, x), layers(x)

    def serving(devices):
        program = engine.compile(graph, devices=devices, max_in_flight=3 * len(devices))
        program.warm_up(x).result()
        for answer in ab.wait_all([program.submit(x) for _ in range(2 * len(devices))]):
            assert np.allclose(ab.to_host(answer), expected, atol=1e-2)
        return lambda: ab.wait_all([program.submit(x) for _ in range(RUNS)])

    one, every = alternate(serving(gpus[:1]), serving(gpus), rounds=5)
    share = one / every / len(gpus)
    detail = f"{duration(every / RUNS)} a run, and {duration(one / RUNS)} on one"
    report(
        f"Replicas on {len(gpus)} GPUs / the ideal rate",
        f"{share:.1%}",
        share >= 0.9,
        ">= 90%",
        detail,
    )


if __name__ == "__main__":
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}; CuPy {cupy.__version__}; CUDA {cupy.cuda.runtime.runtimeGetVersion()}")
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    with ab.Engine(threads=2 * len(gpus)) as engine:
        replicas(engine, gpus)
