import operator

import numpy as np
import pytest

import anabranch as ab
from anabranch import passes
from tests.engine.control.builders import branch, call, fork, lazy, loop

X = np.array([1.0, 2.0])


def targets(graph):
    return [node.target.rpartition(".")[2] for node in graph.block.walk()]


def optimised(graph):
    for rewrite in passes.OPTIMISATIONS:
        assert rewrite(graph) is graph
        graph.verify()
    return graph


def test_calls_are_inlined_at_any_depth():
    g = ab.Graph()
    x = g.input("x")
    g.output(*call(g, lambda a: call(g, lambda b, k: [g.call(np.multiply, b, k)], a, 3), x))
    assert "Call" not in targets(passes.inline_calls(g))
    assert ab.interpret(g, X).tolist() == [3, 6]


def test_constants_are_folded_and_dead_nodes_dropped():
    g = ab.Graph()
    x = g.input("x")
    g.call(np.sin, x)
    g.output(g.call(np.add, x, g.call(np.multiply, g.call(np.negative, X), 2)))
    assert targets(optimised(g)) == ["Constant", "add"]
    assert [array.tolist() for array in g.constants.values()] == [[-2, -4]]


def test_a_constant_condition_chooses_its_branch():
    g = ab.Graph()
    x = g.input("x")
    no = g.call(operator.lt, 2, 1)
    g.output(*branch(g, no, lambda: [g.call(np.sin, x)], lambda: [g.call(np.cos, x)]))
    assert targets(optimised(g)) == ["cos"]


def test_folding_leaves_errors_and_large_results_to_the_run():
    g = ab.Graph()
    g.output(g.call(operator.truediv, 1, 0), g.call(np.zeros, 1 << 20))
    assert targets(optimised(g)) == ["truediv", "zeros"]


def test_duplicates_are_merged_but_not_literals_that_only_compare_equal():
    def fn(x):
        return np.stack([np.sin(x), np.sin(x), x * 1, x * 1.0, x * True, x + 0.0, x + -0.0])

    found = targets(optimised(ab.trace(fn, X)))
    assert [found.count(name) for name in ("sin", "multiply", "add")] == [1, 3, 2]


def test_only_pure_tasks_are_merged_or_dropped():
    pure, impure = ab.task(np.sin, pure=True), ab.task(np.cos)
    graph = ab.trace(lambda x: (pure(x + 1), impure(x), impure(x), pure(x) + pure(x))[-1], X)
    assert [n.task.name for n in optimised(graph).nodes if n.task] == ["cos", "cos", "sin"]


def test_two_outputs_stay_two_arrays(engine):
    one, other = engine.compile(ab.trace(lambda x: (x * 2, x * 2), X))(X)
    assert not np.shares_memory(one, other)


def test_reads_on_either_side_of_a_write_through_a_view_are_not_merged(engine):
    def fn(x):
        y = np.ones(2, like=x)
        before = y.sum()
        y[::-1][0] += 5
        return before + y.sum()

    program = engine.compile(ab.trace(fn, X))
    assert program(X) == program(X) == 9


def test_each_trip_stores_an_array_of_its_own(engine):
    g = ab.Graph()
    outside, kept = g.call(np.zeros, 2), g.value_of([])
    loop(g, 2, lambda trip: g.call("prim.Append", kept, g.call(np.zeros, 2)).users)
    g.output(kept, g.call(np.sum, outside))
    (one, other), _ = engine.compile(g)()
    one += 1
    assert other.tolist() == [0, 0]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_stored_array_is_an_alias(engine, device):
    g = ab.Graph()
    array, inner, outer = g.call(np.copy, g.input("x")), g.value_of([]), g.value_of({})
    g.call("prim.SetItem", outer, "inner", inner)
    g.call("prim.Append", g.call("prim.GetItem", outer, "inner"), array)
    before, fetched = g.call(np.sum, array), g.call("prim.GetItem", inner, 0)
    g.call(np.multiply, fetched, 10, out=fetched)
    g.output(before, g.call(np.sum, array))
    assert ab.to_host(engine.compile(g, device=device)(X)) == (3, 30)


def test_storing_an_input_does_not_write_it(engine):
    g = ab.Graph()
    kept = g.value_of([g.constant(X)])
    with g.on_device("cpu"):
        g.call("prim.Append", kept, g.call(np.ravel, g.input("x")))
    g.output(g.call(np.add, g.call("prim.GetItem", kept, 0), g.call("prim.GetItem", kept, 1)))
    read_only = np.broadcast_to(X, 2)
    assert ab.to_host(engine.compile(g, device="sim:0")(read_only)).tolist() == [2, 4]


def test_updating_a_literal_is_refused():
    g = ab.Graph()
    g.call("prim.Append", [], g.input("x"))
    with pytest.raises(ab.GraphError, match="changes a literal"):
        ab.interpret(g, 1)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_draws_stay_apart_and_a_seed_repeats_the_sequence_of_runs(engine, device):
    g = ab.Graph()

    def draw():
        return g.call("numpy.random.normal", size=2)

    later = lazy(g, draw)
    draws = [draw(), draw(), g.call("prim.Wait", fork(g, draw)), g.call("prim.Wait", later)]
    draws += loop(g, 2, lambda trip, total: [g.call(np.add, total, draw())], 0.0)
    draws += [g.call("numpy.random.uniform", 1, 2, 2), g.call("numpy.random.random", 2)]
    g.output(g.call(np.stack, [*draws, g.call("numpy.random.randint", 0, 1 << 40, 2)]))

    def sequence(seed):
        program = engine.compile(g, device=device, seed=seed)
        return np.stack(ab.to_host(ab.gather([program.submit() for _ in range(4)]).result(20)))

    assert (sequence(1) == sequence(1)).all()
    assert np.unique([sequence(1), sequence(2)]).size == 2 * sequence(1).size


def test_ordered_tasks_keep_their_order_in_blocks_and_across_runs(engine):
    seen = []
    note = ab.task(lambda *entry: seen.append(entry), ordered=True)
    g = ab.Graph()
    run = g.input("run")
    later = lazy(g, lambda: g.call(note, run, 4))
    fork(g, lambda: g.call(note, run, 0))
    loop(g, 2, lambda trip: g.call(note, run, g.call(operator.add, trip, 1)).users)
    g.call(note, run, 3)
    g.call("prim.Wait", later)
    program = engine.compile(g)
    ab.wait_all([program.submit(number) for number in range(8)])
    assert seen == [(number, step) for number in range(8) for step in range(5)]


def test_placing_transfers_a_value_once_to_each_device():
    def fn(x):
        y = x + 1
        with ab.on_device("sim:1"):
            return np.sin(y) + np.cos(y)

    graph = passes.place(ab.trace(fn, X), "sim:0")
    assert [node.device for node in graph.find_nodes("prim.Transfer")] == ["sim:0", "sim:1"]


def test_what_a_loop_only_reads_is_transferred_before_it():
    g = ab.Graph()
    x = g.input("x")
    loop(g, 2, lambda trip: loop(g, 2, lambda trip: g.call(np.sin, x).users))
    (transfer,) = passes.place(g, "sim:0").find_nodes("prim.Transfer")
    assert transfer.block is g.block
    g.verify()


def test_no_pass_recurses_over_a_graphs_length():
    def chain(x):
        y = x.copy()
        for _ in range(1500):
            y = y[::-1]
        y += 1
        return y

    graph = passes.place(optimised(ab.trace(chain, X)), "sim:0")
    assert ab.interpret(graph, X).tolist() == [2, 3]
