"""Traced chains of ten elementwise operations on 10 million floats, beside NumPy and numexpr."""

from functools import partial

import numexpr
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_speedup, warm_up


def arithmetic(x, y):
    return ((x * y + x) * 3 - y) * (x - 2) / (y * y + 1) + x


def transcendental(x, y):
    return np.tanh(x * y + 1) * np.exp(-y) + np.sqrt(np.abs(x)) * 2


CHAINS = {
    arithmetic: "((x * y + x) * 3 - y) * (x - 2) / (y * y + 1) + x",
    transcendental: "tanh(x * y + 1) * exp(-y) + sqrt(abs(x)) * 2",
}


def compare(engine, function, dtype):
    x, y = np.random.default_rng(0).standard_normal((2, 10_000_000), dtype)
    graph = ab.trace(function, x, y)
    assert len(graph.nodes) == 10
    ours = [partial(engine.compile(graph, jit=jit), x, y) for jit in (False, True)]
    eager, peer = (
        partial(function, x, y),
        partial(numexpr.evaluate, CHAINS[function], {"x": x, "y": y}),
    )
    warm_up(*ours)
    for call in (*ours, peer):
        np.testing.assert_allclose(call(), eager(), rtol=1e-5, atol=1e-4)
    plain, jit, in_numpy, in_numexpr = alternate(
        *ours, eager, peer, calls=3, before=let_threads_go_idle
    )
    work = f"{function.__name__}, {np.dtype(dtype)}"
    report_speedup(f"{work}, NumPy only, beside eager NumPy", plain, in_numpy, 2)
    report_speedup(f"{work}, jit, beside eager NumPy", jit, in_numpy, 3.5)
    report_speedup(f"{work}, jit, beside numexpr", jit, in_numexpr, 2)


if __name__ == "__main__":
    with ab.Engine() as engine:
        for function in CHAINS:
            for dtype in (np.float32, np.float64):
                compare(engine, function, dtype)
