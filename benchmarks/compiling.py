"""How the time and memory of compiling grow from 10,000 nodes to 100,000."""

import gc
import tracemalloc
from functools import partial

import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, report_cost


def layered_graph(nodes):
    """Diamonds in a row, with a task in every tenth, so that there are many strands too."""
    graph = ab.Graph()
    x = graph.input("x")
    for index in range(nodes // 4):
        left = graph.call(np.sin, x)
        right = graph.call(abs, x) if index % 10 == 0 else graph.call(np.multiply, x, 0.5)
        x = graph.call(np.add, graph.call(np.subtract, left, right), index)
    graph.output(x)
    return graph


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def megabytes(size):
    return f"{size / 1e6:.0f} MB"


if __name__ == "__main__":
    with ab.Engine() as engine:
        large, small = (partial(engine.compile, layered_graph(n)) for n in (100_000, 10_000))
        times = alternate(large, small, rounds=3, before=gc.collect)
        report_cost("compiling 100,000 nodes / 10,000, time", *times, 13)
        sizes = peak_bytes(large), peak_bytes(small)
        report_cost("compiling 100,000 nodes / 10,000, memory", *sizes, 13, megabytes)
