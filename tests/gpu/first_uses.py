"""Work that is a process's first on a GPU: `python -m tests.gpu.first_uses DEVICE NAME...`.

CuPy loads NVRTC, cuBLAS and the rest when each is first needed, and here that is in a worker,
while others are busy.
"""

import asyncio
import sys

import numpy as np

import anabranch as ab

X = np.eye(4) * 4 + np.arange(16).reshape(4, 4) / 16


def check(results, expected):
    assert results
    for result in results:
        np.testing.assert_allclose(ab.to_host(result), expected, rtol=1e-6, atol=1e-9)


def tasks_of(function):
    def use(engine, device):
        task = ab.task(function, device=device)
        check(ab.wait_all([engine.submit(task, X) for _ in range(4)]), function(X))

    return use


def runs_of(function, rounds=1, **options):
    def use(engine, device):
        program = engine.compile(ab.trace(function, X), device=device, **options)
        for _ in range(rounds):
            check(ab.wait_all([program.submit(X) for _ in range(4)]), function(X))

    return use


def chain(x):
    return np.sin(np.tanh(np.sin(np.tanh(x * 2) + 1) * 2) + 1)


def beside_cpu_products(engine, device):
    on_the_host = [engine.submit(np.matmul, X, X) for _ in range(3)]
    tasks_of(lambda x: x @ x)(engine, device)
    check(ab.wait_all(on_the_host), X @ X)


def draws(engine, device):
    graph = ab.Graph()
    graph.output(graph.call("torch.ops.aten.rand_like.default", graph.input("x")))
    program = engine.compile(graph, device=device)
    drawn = ab.to_host(ab.wait_all([program.submit(X) for _ in range(4)]))
    assert np.unique(drawn).size == 4 * X.size


def bad_index(engine, device):
    program = engine.compile(ab.trace(np.take, X, np.array([0])), device=device)
    runs = [program.submit(X, np.array([index])) for index in (99, 1)]
    error, value = ab.gather(runs, return_exceptions=True).result()
    assert isinstance(error, IndexError)
    check([value], X.take([1]))


def by_hand(engine, device):
    with ab.Stream(device) as stream:
        moved = ab.to_device(X, device)
        future = ab.Future()
        future.set_result(moved + 1)
    stream.record().synchronize()
    ab.record_stream(moved, ab.Stream(device))
    check([future.then(lambda parent: parent.value() * 2).wait().T], (X.T + 1) * 2)
    check([ab.to_device(X, device)], X)


def coroutines(engine, device):
    @ab.task(device=device)
    async def double(x):
        await asyncio.sleep(0)
        return x * 2

    async def main():
        check(await asyncio.gather(*(engine.submit(double, X) for _ in range(4))), X * 2)

    asyncio.run(main())


def pipeline(engine, device):
    stages = [ab.task(lambda x: x * 2, device), ab.task(lambda x: x, "cpu")]
    check(list(ab.Pipeline(engine, stages).map([X] * 8)), X * 2)


def batcher(engine, device):
    graph = ab.trace(lambda x: x * 2, X, dynamic={"x": [0]})
    batcher = ab.Batcher(engine.compile(graph, device=device), 8, 0.001)
    check(ab.wait_all([batcher.submit(X) for _ in range(4)]), X * 2)


def profile(engine, device):
    with engine.profile():
        runs_of(np.negative)(engine, device)


USES = {
    "tasks": tasks_of(lambda x: x * 2),
    "products": beside_cpu_products,
    "transforms": tasks_of(np.fft.fft),
    "solvers": runs_of(np.linalg.inv),
    "reductions": runs_of(lambda x: np.sort(x).cumsum() / x.sum()),
    "weights": runs_of(lambda x: x @ X, output_device="cpu"),
    "fused": runs_of(chain),
    "transposed": runs_of(lambda x: np.tanh(x + x.T) * 2),
    "replays": runs_of(chain, rounds=8, capture=True, optimize=False),
    **{use.__name__: use for use in (draws, bad_index, by_hand, coroutines)},
    **{use.__name__: use for use in (pipeline, batcher, profile)},
}


def run(device, *names):
    with ab.Engine(threads=4) as engine:
        for name in names:
            USES[name](engine, device)


if __name__ == "__main__":
    run(*sys.argv[1:])
