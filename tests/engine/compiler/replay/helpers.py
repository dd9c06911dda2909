"""Functions to replay, and the means to check them."""

import copy

import numpy as np

import anabranch as ab
from anabranch.devices.pool import POOL_STREAMS
from tests.engine.frontends.tracing.test_numpy_cases import assert_same

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
WEIGHT = np.arange(16, dtype=np.float32).reshape(4, 4) / 16
WARM = 2 * POOL_STREAMS + 2  # Calls after which every stream has recorded, and one has replayed.


def chain(x, length=3):
    for _ in range(length):
        x = np.tanh(x * 0.5 + 1)
    return x


def branchy(x):
    shared = x * WEIGHT
    return sum(chain(shared + n) for n in range(4)) + chain(x)


def segments(program):
    return [node.attributes["segment"] for node in program.compiled.graph.find_nodes("prim.Replay")]


def check(program, function, *inputs, calls=WARM):
    """Call it with different values each time, as a replay of stale inputs would otherwise pass."""
    for n in range(calls):
        given = [x + x.dtype.type(n % 3) if isinstance(x, np.ndarray) else x for x in inputs]
        assert_same(ab.to_host(program(*copy.deepcopy(given))), function(*given))


def around(target):
    """A graph of one segment, with `target` in the middle of it."""
    graph = ab.Graph()
    (before,) = graph.inline(
        ab.trace(chain, X), [graph.input("x", ab.trace(abs, X).inputs[0].type)]
    )
    graph.output(*graph.inline(ab.trace(chain, X), [graph.call(target, before)]))
    return graph
