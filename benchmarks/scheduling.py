"""The scheduler's overhead and its overlap, beside hand-written NumPy and Dask's threads."""

import dask.threaded
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, report_cost, report_speedup

STEPS = [np.add, np.multiply, np.subtract, np.maximum] * 250


def dependent_nodes(engine):
    x, y = np.linspace(0, 1, 16), np.linspace(0.5, 1, 16)
    # Written out with no loop, which is the fastest that a person could write it.
    lines = "".join(f"    x = {step.__name__}(x, y)\n" for step in STEPS)
    names = {step.__name__: step for step in STEPS}
    exec(f"def by_hand(x, y):\n{lines}    return x", names)
    by_hand = names["by_hand"]
    program = engine.compile(ab.trace(by_hand, x, y))
    tasks = {"x0": x, "y": y} | {f"x{i + 1}": (s, f"x{i}", "y") for i, s in enumerate(STEPS)}

    def with_dask():
        return dask.threaded.get(tasks, f"x{len(STEPS)}", num_workers=2)

    assert np.array_equal(program(x, y), by_hand(x, y))
    assert np.array_equal(with_dask(), by_hand(x, y))
    called, submitted, hand = alternate(
        lambda: program(x, y),
        lambda: program.submit(x, y).result(),
        lambda: by_hand(x, y),
        calls=100,
    )
    report_cost("1,000 dependent nodes, called / by hand", called, hand, 1.5)
    report_cost("1,000 dependent nodes, submitted / by hand", submitted, hand, 1.5)
    ours, peer = alternate(lambda: program(x, y), with_dask, rounds=5, calls=5)
    report_speedup("1,000 dependent nodes, beside dask.threaded.get", ours, peer, 100)


def independent_tasks(engine, count=5000):
    def nothing(index):
        return index

    graph = ab.Graph()
    graph.output(*(graph.call(nothing, index) for index in range(count)))
    program = engine.compile(graph)
    tasks = {f"t{index}": (nothing, index) for index in range(count)}

    def with_dask():
        return dask.threaded.get(tasks, list(tasks), num_workers=2)

    assert program() == with_dask() == tuple(range(count))
    ours, peer = alternate(program, with_dask, rounds=7)
    report_speedup("5,000 independent tasks, beside dask.threaded.get", ours, peer, 15)


def heavy_branches(engine):
    def branches(*arrays):
        return [np.sort(np.sin(array)) for array in arrays]

    arrays = list(np.random.default_rng(0).standard_normal((8, 1_000_000)))
    # With NumPy's own kernels, so that the gain is the scheduler's alone.
    program = engine.compile(ab.trace(branches, *arrays), jit=False)
    assert np.array_equal(program(*arrays), branches(*arrays))
    ours, serial = alternate(lambda: program(*arrays), lambda: branches(*arrays))
    report_speedup("8 branches that sort a sine, beside serial NumPy", ours, serial, 1.6)


if __name__ == "__main__":
    with ab.Engine(threads=2) as engine:
        dependent_nodes(engine)
        independent_tasks(engine)
        heavy_branches(engine)
