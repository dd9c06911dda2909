import itertools
import random

import numpy as np
import pytest

import anabranch as ab
from anabranch import ir

X = np.array([0.5, -1.0, 2.0])


def chain(*functions):
    graph = ab.Graph()
    value = graph.input("x")
    for function in functions:
        value = graph.call(function, value)
    graph.output(value)
    return graph


def targets(block):
    return [node.target.removeprefix("numpy.") for node in block]


def test_inputs_and_outputs_are_nodes_at_the_ends():
    graph = ab.Graph()
    x = graph.input("x")
    y = graph.call("foo", input=x, alpha=2)
    graph.output(y, x)
    node = y.producer
    assert (node.inputs, node.attributes) == ((x,), {"alpha": 2})
    assert node.arguments == {"input": x, "alpha": 2}
    assert x.producer.target == "prim.Input"
    assert [user.target for user in x.users] == ["foo", "prim.Output"]
    assert graph.nodes == [node]


def test_uses_have_positions_and_users_are_distinct():
    graph = ab.Graph()
    x, y = graph.input("x"), graph.input("y")
    node = graph.call(np.add, x, x).producer
    graph.output(x)
    assert x.uses[:2] == [ir.Use(node, 0), ir.Use(node, 1)]
    assert len(x.users) == 2
    x.replace_all_uses_with(y)
    assert (x.uses, node.inputs, graph.outputs) == ([], (y, y), (y,))
    graph.verify()


def test_insertion_points_keep_order_and_revert():
    graph = chain(np.sin, np.cos)
    (x,), (sin, cos) = graph.inputs, graph.nodes
    with graph.inserting_after(sin):
        graph.call(np.exp, x)
        with graph.inserting_after(graph.block):
            graph.call(np.negative, x)
        graph.call(np.log, x)
    with graph.inserting_before(cos):
        graph.call(np.tan, x)
    graph.call(np.sqrt, x)
    assert targets(graph.block) == ["negative", "sin", "exp", "log", "tan", "cos", "sqrt"]


def test_an_insertion_point_outlives_its_node():
    graph = chain(np.sin)
    (x,), (sin,) = graph.inputs, graph.nodes
    with graph.inserting_before(sin):
        graph.block.set_output(0, x)
        sin.erase()
        graph.block.set_output(0, graph.call(np.add, x, np.ones(3)))
    np.testing.assert_array_equal(ab.interpret(graph, X), X + 1)


def test_neighbours():
    first, second = chain(np.sin, np.cos).nodes
    assert (first.previous, first.next, second.previous, second.next) == (None, second, first, None)


@pytest.mark.parametrize("pattern", ["before", "after", "middle", "anywhere"])
def test_order_holds_wherever_nodes_crowd(pattern):
    graph = chain(np.sin, np.cos)
    known, draw = graph.nodes, random.Random(0)
    for count in range(1500):
        place = {
            "before": lambda: graph.inserting_before(known[1]),
            "after": lambda: graph.inserting_after(known[0]),
            "middle": lambda: (graph.inserting_before, graph.inserting_after)[count % 2](known[-1]),  # noqa: B023
            "anywhere": lambda: graph.inserting_after(draw.choice(known[-3:])),
        }[pattern]
        with place():
            known.append(graph.insert("foo", {}))
    for one, other in itertools.pairwise(graph.nodes):
        assert one.is_before(other)
        assert not other.is_before(one)
        assert not one.is_before(one)


def branching():
    """x is read before an If, in both of its branches, and after it."""
    graph = ab.Graph()
    x, y, flag = graph.input("x"), graph.input("y"), graph.input("flag", bool)
    graph.call(np.sin, x)
    graph.cond(
        flag,
        lambda: [graph.call(np.cos, x), graph.call(np.tan, x)][1],
        lambda: graph.call(np.exp, x),
    )
    graph.call(np.log, x)
    return graph, x, y, {node.target.split(".")[1]: node for node in graph.block.walk()}


def test_order_and_dominance_across_blocks():
    *_, n = branching()
    order = ["sin", "cos", "tan", "exp", "log"]
    for one, other in itertools.product(order, repeat=2):
        assert n[one].is_before(n[other]) == (order.index(one) < order.index(other))
    assert not n["If"].is_before(n["cos"])
    assert not n["cos"].is_before(n["If"])
    assert [name for name in n if n["sin"].dominates(n[name])] == ["If", *order[1:]]
    assert [name for name in n if n["cos"].dominates(n[name])] == ["tan"]
    assert [name for name in n if n["If"].dominates(n[name])] == ["log"]


@pytest.mark.parametrize(
    ("option", "replaced"), [("after", ["tan", "exp", "log"]), ("dominated_by", ["tan"])]
)
def test_replacing_some_uses(option, replaced):
    graph, x, y, n = branching()
    x.replace_all_uses_with(y, **{option: n["cos"]})
    assert targets(y.users) == replaced
    graph.verify()


def test_moving_into_and_out_of_blocks():
    graph, _, _, n = branching()
    n["exp"].move_before(n["If"])
    n["log"].move_after(n["cos"])
    n["sin"].move_after(n["sin"])
    assert targets(graph.block) == ["sin", "exp", "prim.If"]
    assert targets(n["If"].blocks[0]) == ["cos", "log", "tan"]
    assert n["log"].block.owner is n["If"]
    graph.verify()
    with pytest.raises(ab.GraphError, match="into its own block"):
        n["If"].move_before(n["cos"])


def test_what_is_used_cannot_be_removed():
    graph = chain(np.sin, np.cos)
    sin, cos = graph.nodes
    for remove in (sin.erase, lambda: sin.remove_output(0), lambda: graph.block.remove_input(0)):
        with pytest.raises(ab.GraphError, match="is used by"):
            remove()
    graph.block.remove_output(0)
    cos.erase()
    sin.erase()
    graph.block.remove_input(0)
    assert (graph.inputs, graph.nodes, graph.outputs) == ((), [], ())
    with pytest.raises(ab.GraphError, match="has been erased"):
        sin.erase()


def test_erasing_a_node_releases_what_its_blocks_read():
    graph, x, _, n = branching()
    n["If"].erase()
    assert targets(x.users) == ["sin", "log"]
    graph.verify()


def test_iteration_skips_what_is_erased_meanwhile():
    graph = ab.Graph()
    for name in "abcd":
        graph.insert(name, {})
    seen = []
    for node in graph.block:
        seen.append(node.target)
        node.next.erase()
    assert seen == ["a", "c"]


def test_the_ends_of_a_block_stay():
    graph = chain(np.sin)
    first, last = graph.inputs[0].producer, graph.outputs[0].users[0]
    for edit in (
        first.erase,
        last.erase,
        lambda: first.move_before(last),
        lambda: graph.nodes[0].move_before(first),
        lambda: graph.nodes[0].move_after(last),
    ):
        with pytest.raises(ab.GraphError):
            edit()
    graph.verify()


def test_values_of_another_graph_are_refused_and_nothing_changes():
    graph, stranger = chain(np.sin), chain(np.cos).inputs[0]
    (x,), (sin,) = graph.inputs, graph.nodes
    for edit in (
        lambda: graph.call(np.add, x, stranger),
        lambda: sin.set_input(0, stranger),
        lambda: sin.set_argument("0", stranger),
        lambda: x.replace_all_uses_with(stranger),
    ):
        with pytest.raises(ab.GraphError, match="another graph"):
            edit()
    assert x.users == [sin]
    graph.verify()


def test_an_argument_changes_between_value_literal_and_array():
    graph = ab.Graph()
    x, y = graph.input("x"), graph.input("y")
    graph.output(graph.call(np.add, x, 1))
    (node,) = graph.nodes
    for item, added in [(y, 10 * X), (3, 3), (np.arange(3), np.arange(3)), ([1, 2, 3], [1, 2, 3])]:
        node.set_argument("1", item)
        np.testing.assert_array_equal(ab.interpret(graph, X, 10 * X), X + added)
    node.set_argument("dtype", np.float32)
    assert ab.interpret(graph, X, X).dtype == np.float32
    node.remove_argument("dtype")
    assert ab.interpret(graph, X, X).dtype == np.float64
    with pytest.raises(ab.GraphError, match="no argument 'dtype'"):
        node.remove_argument("dtype")


def test_names():
    graph = chain(np.sin, np.cos, np.exp)
    assert [node.output.name for node in graph.nodes] == ["v0", "v1", "v2"]
    assert [graph.unique_name("x"), graph.unique_name("x")] == ["x_1", "x_2"]
    graph.inputs[0].rename("signal")
    graph.nodes[0].output.rename("x")
    with pytest.raises(ab.GraphError, match="already a value named 'signal'"):
        graph.nodes[1].output.rename("signal")
    displaced = graph.find_value("v1")
    assert graph.input("v1") is graph.find_value("v1") is not displaced
    assert graph.find_value("absent") is None
    np.testing.assert_allclose(ab.interpret(graph, signal=X, v1=0), np.exp(np.cos(np.sin(X))))


def test_finding_nodes_by_target_and_scope():
    graph = ab.Graph()
    x = graph.input("x")
    with graph.in_scope("encoder"), graph.in_scope("1"):
        first = graph.call(np.sin, x).producer
    with graph.in_scope("encoder.10"):
        second = graph.call(sorted, x).producer
    assert first.scope == "encoder.1"
    assert first.origin.file == __file__
    assert graph.find_nodes(np.sin) == graph.find_nodes("numpy.sin") == [first]
    assert graph.find_nodes(sorted) == [second]
    assert graph.find_nodes(scope="encoder") == [first, second]
    assert graph.find_nodes(scope="encoder.1") == [first]


def test_a_copy_is_independent():
    graph, *_ = branching()
    twin = graph.copy()
    twin.find_nodes("prim.If")[0].erase()
    assert (len(twin.find_nodes()), len(graph.find_nodes())) == (2, 6)
    graph.verify()


def scaler(factor):
    graph = ab.Graph()
    x, flag = graph.input("x"), graph.input("flag", bool)
    with graph.in_scope("scale"):
        weight = lambda: graph.constant(np.full(3, factor), "w")  # noqa: E731
        graph.output(graph.cond(flag, lambda: graph.call(np.multiply, x, weight()), lambda: x))
    return graph


def test_inlining_keeps_blocks_and_tells_constants_apart(engine):
    graph, double, twins = ab.Graph(), scaler(2.0), {}
    x = graph.input("x")
    with graph.in_scope("outer"), graph.on_device("sim:0"):
        (y,) = graph.inline(double, [x, True], twins)
    (y,) = graph.inline(scaler(5.0), {"flag": True, "x": y})
    graph.output(*graph.inline(double, [y, True]))
    assert twins[double.inputs[0]] is x
    product = twins[double.find_nodes(np.multiply)[0].output].producer
    assert (product.scope, product.device) == ("outer.scale", "sim:0")
    assert len(graph.constants) == 2
    np.testing.assert_array_equal(engine.compile(graph)(X), 20 * X)
    np.testing.assert_array_equal(ab.interpret(double, X, True), 2 * X)


def test_a_graph_inlines_into_itself():
    graph = chain(np.square)
    graph.block.set_output(0, *graph.inline(graph, graph.outputs))
    np.testing.assert_array_equal(ab.interpret(graph, X), X**4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([1], "'flag' is missing"),
        ([1, True, 2], "got 3 values"),
        ({"y": 1}, "got 'y'"),
        ([1, "no"], "expected bool, got str"),
    ],
)
def test_inlining_with_wrong_inputs_adds_nothing(inputs, message):
    graph = ab.Graph()
    with pytest.raises(ab.GraphError, match=message):
        graph.inline(scaler(2.0), inputs)
    assert graph.nodes == []


def test_loops(engine):
    graph = ab.Graph()
    n = graph.input("n", int)
    total = graph.loop(lambda i, t: (True, graph.call("_operator.add", t, i)), 0, trips=n)

    def double(_, power):
        power = graph.call("_operator.mul", power, 2)
        return graph.call("_operator.lt", power, n), power

    graph.output(total, graph.loop(double, 1))
    assert ab.interpret(graph, 5) == engine.compile(graph)(5) == (10, 8)


def test_a_failed_branch_or_loop_leaves_no_node():
    graph = ab.Graph()
    x = graph.input("x")
    with pytest.raises(ab.GraphError, match="one branch has 1 results, the other 2"):
        graph.cond(x, lambda: x, lambda: (x, x))
    with pytest.raises(ab.GraphError, match="must return a condition and 1 carried"):
        graph.loop(lambda trip, y: y, x)
    assert (graph.nodes, x.uses) == ([], [])


def test_calling_a_graph_outside_a_trace_says_how_to_run_it():
    with pytest.raises(ab.GraphError, match=r"ab\.interpret.*Engine\.compile"):
        chain(np.sin)(X)


def test_forks_and_lazies(engine):
    graph, calls = ab.Graph(), []
    x = graph.input("x", np.ndarray)
    future = graph.fork(lambda: (x, graph.call(np.sin, x)))
    unneeded = graph.lazy(lambda: graph.call(calls.append, x))
    graph.output(graph.call("prim.Wait", future))
    assert (str(future.type), str(unneeded.type)) == ("Future[tuple[Tensor, Any]]", "Lazy[Any]")
    np.testing.assert_array_equal(engine.compile(graph)(X), (X, np.sin(X)))
    assert calls == []
