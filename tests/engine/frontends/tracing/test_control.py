"""Traced control flow gives what the same function gives when it just runs."""

import threading

import numpy as np
import pytest

import anabranch as ab

X = np.array([1.0, 2.0, 3.0])


def branch(x):
    return ab.cond(x.sum() > 0, lambda y: {"a": y * 2, "n": 1}, lambda y: {"n": 2, "a": -y}, x)["a"]


def branch_of_two_shapes(x):
    y = ab.cond(x[0] > 0, lambda: x[:2].astype(np.float32), lambda: np.zeros(3))
    y += 1
    return y / y.shape[0]


def branch_of_number_or_array(x):
    return ab.cond(x[0] > 0, lambda: 0.5, x.max) * x.astype(np.float32).sum()


def branch_that_writes(x):
    y = x * 1
    ab.cond(x[0] > 0, lambda: y.fill(7), lambda: None)
    return y + 1


def newton(x):
    def step(root, error, trips):
        better = (root + abs(x) / root) / 2
        return better, abs(better - root).max(), trips + 1

    return ab.while_loop(lambda root, error, n: (error > 1e-9) & (n < 50), step, abs(x), 1.0, 0)


def growing(x):
    return ab.while_loop(lambda y: y.size < abs(x[2]) * 3, lambda y: np.append(y, y.shape[0]), x)


def accumulating(x):
    def step(i, total):
        total += x[i]
        return i + 1, total

    return ab.while_loop(lambda i, _: i < 3, step, 0, np.zeros(2))


def number_becomes_array(x):
    return ab.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t * 2 + x[i]), 0, 0.0)


def no_trips(x):
    return ab.while_loop(lambda y: y[0] > 0, lambda y: y - 1, x)


def forks(x):
    futures = [ab.fork(lambda y, k: (y * k, {"k": k}), x, k) for k in (2, 3)]
    (a, _), (b, extra) = map(ab.join, futures)
    return a + b + extra["k"], ab.join(ab.fork(lambda: ab.fork(np.abs, x).wait()))


def lazies(x):
    shared = ab.Lazy(np.exp, x)
    first = ab.cond(x[0] > 0, lambda: ab.join(shared), lambda: x)
    return first + ab.join(shared) + shared.wait() + ab.join(ab.Lazy.ready(x))


def nested(x):
    def step(y):
        return ab.join(ab.fork(ab.cond, y[0] > 4, lambda: y + 3, lambda: y * 2))

    return ab.while_loop(lambda y: y[0] < 20, step, abs(x))


FUNCTIONS = [branch, branch_of_two_shapes, branch_of_number_or_array, branch_that_writes, newton]
FUNCTIONS += [growing, accumulating, number_becomes_array, no_trips, forks, lazies, nested]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_each_input_takes_its_own_path(engine, fn, device):
    graph = ab.trace(fn, X)
    program = engine.compile(graph, device=device)
    for x in (X, -X * 2, X * 3):
        np.testing.assert_equal(ab.interpret(graph, x), fn(x))
        np.testing.assert_equal(ab.to_host(program(x)), fn(x))


def test_outside_a_trace_a_forks_error_waits_for_its_join():
    future = ab.fork(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ab.join(future)
    with pytest.raises(TypeError, match="expected a fork"):
        ab.join(3)


def test_traced_forks_overlap(engine):
    both = threading.Barrier(2, timeout=20)
    meet = ab.task(both.wait, returns=0)
    graph = ab.trace(lambda: sum(map(ab.join, [ab.fork(meet), ab.fork(meet)])))
    assert engine.compile(graph)() == 1


def test_a_lazy_joined_in_a_loop_runs_at_most_once(engine):
    calls = []
    note = ab.task(lambda: calls.append(1) or 2, returns=2)

    def fn(trips):
        step = ab.Lazy(note)
        return ab.while_loop(lambda i: i < trips * 2, lambda i: i + ab.join(step), 0)

    program = engine.compile(ab.trace(fn, 1))
    assert (program(0), calls) == (0, [])
    assert (program(5), calls) == (10, [1])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_futures_can_be_returned_and_hold_no_constant(engine, device):
    def fn(x):
        return ab.fork(np.negative, x), ab.Lazy(np.square, x), ab.Lazy.ready(x), ab.fork(lambda: X)

    program = engine.compile(ab.trace(fn, X), device=device)
    for _ in range(2):
        values = [future.result(20) for future in program(X)]
        np.testing.assert_equal(ab.to_host(values), [-X, X * X, X, X])
        values[-1][0] = 9


@pytest.mark.parametrize(
    ("fn", "problem"),
    [
        (lambda x: ab.cond(x > 0, lambda: x, lambda: x), "must be one value"),
        (lambda x: ab.cond(x[0] > 0, lambda: x, lambda: (x, x)), "different structures"),
        (lambda x: ab.while_loop(lambda y: y[0], lambda y: [y], x), "changes what is carried"),
    ],
)
def test_ill_formed_control_flow_is_refused(fn, problem):
    with pytest.raises(ab.GraphError, match=problem):
        ab.trace(fn, X)


def test_a_value_cannot_leave_its_branch_by_a_side_door():
    def fn(x):
        leaked = []
        ab.cond(x[0] > 0, lambda: leaked.append(x * 2), lambda: None)
        return leaked

    with pytest.raises(ab.GraphError, match="used outside it"):
        ab.trace(fn, X)
