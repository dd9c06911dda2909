"""How the time of tracing and of each pass grows from 10,000 nodes to 100,000."""

import gc
import time
from functools import partial

import numpy as np

import anabranch as ab
from benchmarks.harness import report_cost

NODES_PER_ROUND = 10


def work_for_every_pass(nodes):
    """Each round has a duplicate, a dead node, a constant part, a write and a branch."""

    def function(x):
        total = np.zeros_like(x)
        for _ in range(nodes // NODES_PER_ROUND):
            np.cos(x)
            x = np.sin(x) + np.sin(x) * np.ones(4, like=x)
            total += ab.cond(x[0], np.negative, lambda same: same, x)
        return total

    return function


def with_calls(graph):
    """Wrap each sine in a call, for inlining to undo."""
    for node in graph.find_nodes(np.sin):
        with graph.inserting_before(node):
            call = graph.insert("prim.Call", {})
        node.output.replace_all_uses_with(call.output)
        block = call.add_block()
        with graph.inserting_before(block):
            block.add_output(graph.call(np.sin, *node.inputs))
        node.erase()
    return graph


def timed(work, *args):
    gc.collect()
    start = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - start, result


def seconds_by_step(nodes):
    seconds = {}
    seconds["trace"], graph = timed(ab.trace, work_for_every_pass(nodes), np.ones(4))
    with_calls(graph)
    for rewrite in ab.passes.OPTIMISATIONS:
        seconds[rewrite.__name__], _ = timed(rewrite, graph)
    seconds["place"], _ = timed(partial(ab.passes.place, device="sim:0"), graph)
    return seconds


if __name__ == "__main__":
    rounds = [(seconds_by_step(100_000), seconds_by_step(10_000)) for _ in range(3)]
    for step in rounds[0][0]:
        large, small = (min(pair[size][step] for pair in rounds) for size in (0, 1))
        report_cost(f"{step}, 100,000 nodes / 10,000", large, small, 13)
