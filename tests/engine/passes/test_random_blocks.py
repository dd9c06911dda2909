"""Random programs with blocks, writes and containers, run optimised and concurrently."""

import operator
import random

import numpy as np
import pytest

import anabranch as ab
from tests.engine.control.builders import branch, call, fork, lazy, loop
from tests.rigs import until_quiet

PLACES = {"cpu": ["cpu"], "sim": ["cpu", "sim:0", "sim:0", "sim:1"]}


def blend(a, b):
    return a * 0.5 + b


def halve(a):
    a *= 0.5


class Builder:
    """Every array is 2 x 2. Those in `writable` are not the inputs or constants."""

    def __init__(self, seed, devices):
        self.random, self.devices = random.Random(seed), devices
        self.graph = g = ab.Graph()
        x = g.input("x")
        writable, self.store = [g.call(np.copy, x)], g.value_of([])
        g.call("prim.Append", self.store, g.call(np.negative, x))
        arrays = [x, g.constant(np.eye(2)), *writable]
        self.fill(arrays, writable, [], self.random.randint(8, 24), 2)
        g.output(*arrays[-3:], *writable[:2], self.store)

    def fill(self, arrays, writable, futures, count, depth):
        for _ in range(count):
            with self.graph.on_device(self.random.choice(self.devices)):
                self.add(arrays, writable, futures, depth)

    def add(self, arrays, writable, futures, depth):
        g, choose = self.graph, self.random.choice
        a, b, target = choose(arrays), choose(arrays), choose(writable)

        def body(*given):
            inner, own = [*arrays, *given], [*writable, *given]
            self.fill(inner, own, list(futures), self.random.randint(1, 4), depth - 1)
            return choose(own[-2:])

        made = None
        match self.random.randrange(16 if depth else 11):
            case 0 | 1:
                made = g.call(choose([np.add, np.subtract]), g.call(np.sin, a), b)
            case 2:
                made = g.call(np.ones, (2, 2))
            case 3:
                made = g.call(np.transpose, target)
            case 4:
                g.call(np.add, target, g.call(np.cos, a), out=target)
            case 5:
                g.call(ab.task(halve, mutates=[0]), target)
            case 6:
                arrays.append(g.call(ab.task(blend, pure=choose([True, False])), a, b))
            case 7:
                g.call("prim.Append", self.store, target)
            case 8:
                made = g.call("prim.GetItem", self.store, choose([0, -1]))
            case 9 | 10 if futures:
                made = g.call("prim.Wait", choose(futures))
            case 11:
                holds = g.call(operator.gt, g.call(np.sum, a), 0.123)
                (made,) = branch(g, holds, lambda: [body()], lambda: [body()])
            case 12:
                (made,) = loop(g, choose([0, 1, 3]), lambda trip, last: [body(last)], target)
            case 13:
                (made,) = call(g, lambda given: [body(given)], target)
            case 14 | 15:
                futures.append(choose([fork, lazy])(g, body))
        if made is not None:
            arrays.append(made)
            writable.append(made)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", range(50))
def test_a_run_gives_what_the_interpreter_gives(engine, seed, place):
    graph = Builder(seed, PLACES[place]).graph
    program = engine.compile(graph, optimize=seed % 4 > 0)
    inputs = np.random.default_rng(seed).normal(size=(2, 2, 2))
    with ab.testing.hold("sim:0"), ab.testing.hold("sim:1"):
        futures = [program.submit(x) for x in inputs]
        until_quiet(engine)
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_equal(ab.to_host(future.result(20)), ab.interpret(graph, x))


def random_function(seed):
    """NumPy code whose paths and trip counts depend on its input."""

    def block(rng, values, depth):
        for _ in range(rng.randint(2, 6)):
            a, b, branch_seed = rng.choice(values), rng.choice(values), rng.random()

            def inner(*given, side=0, branch_seed=branch_seed):
                return block(random.Random(branch_seed + side), [*values, *given], depth - 1)

            match rng.randrange(9 if depth else 6):
                case 0:
                    values.append(np.tanh(a) + b)
                case 1:
                    values.append(a[::-1])
                case 2:
                    a[0] = b[-1] * 0.5
                case 3:
                    a -= np.sin(b.mean(0))
                case 4:
                    values.append(np.sort(a, axis=0) / a.shape[0])
                case 5:
                    a[a > 1] = 0.25
                case 6:
                    values.append(ab.cond(a.sum() > 0.1, inner, lambda f=inner: f(side=1)))
                case 7:
                    trips = (b > 0).sum() % 3
                    test, step = lambda i, _, n=trips: i < n, lambda i, y, f=inner: (i + 1, f(y))
                    values.append(ab.while_loop(test, step, 0, a)[1])
                case 8:
                    values.append(ab.join(rng.choice([ab.fork, ab.Lazy])(inner, a)))
        return values[-1]

    return lambda x: block(random.Random(seed), [x, x * 2], 2)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("seed", range(20))
def test_a_traced_function_gives_what_it_gives_untraced(engine, seed, device):
    fn = random_function(seed)
    program = engine.compile(ab.trace(fn, np.ones((2, 3)), dynamic={"x": 0}), device=device)
    for rows in (1, 4):
        x = np.random.default_rng(seed).normal(size=(rows, 3))
        given = ab.to_device(x.copy(), device)
        np.testing.assert_allclose(ab.to_host(program(given)), fn(x), atol=1e-12)
        np.testing.assert_allclose(ab.to_host(given), x, atol=1e-12)
