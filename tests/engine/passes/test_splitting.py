"""A graph's stages, run one after another, give what the whole graph gives."""

import contextlib
import copy
import itertools

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import assert_answers, path_of
from tests.engine.frontends.pt2.test_programs import NAMES, WRITING_INPUTS
from tests.engine.frontends.tracing.test_numpy_cases import assert_same
from tests.engine.passes import test_random_blocks
from tests.engine.programs.test_random_graphs import EXAMPLE, random_function
from tests.numpy_cases import CASES

SIMS = [f"sim:{index}" for index in range(8)]
X = np.linspace(-1, 1, 32 * 64).reshape(32, 64)


def finest(graph, devices=SIMS, most=40):
    """The graph in as many stages as it allows."""
    for count in range(min(most, len(graph.nodes) + 1), 0, -1):
        with contextlib.suppress(ab.GraphError):
            return ab.split(graph, itertools.islice(itertools.cycle(devices), count))
    raise AssertionError("one stage is always possible")


def caller(engine, stages):
    """A function that calls the first stage, and sends its result through the others."""
    first, rest = engine.compile(stages[0]), ab.Pipeline(engine, [*stages[1:], lambda x: x])
    return lambda *args, **kwargs: next(rest.map([first.submit(*args, **kwargs)]))


def layered(widths):
    """One product per layer, each in a module `layers.N`."""
    graph, rng = ab.Graph(), np.random.default_rng(0)
    x = graph.input("x", ab.ir.TensorType(np.float64, (32, widths[0])))
    for index, shape in enumerate(itertools.pairwise(widths)):
        weight = rng.standard_normal(shape) / 8
        layer = ab.trace(lambda x, w=weight: np.abs(x @ w), np.zeros((32, shape[0])))
        with graph.in_scope(f"layers.{index}"):
            (x,) = graph.inline(layer, [x])
    graph.output(x)
    return graph


def layers_of(stage):
    return sorted({int(node.scope.split(".")[1]) for node in stage.find_nodes(np.matmul)})


def test_a_pipeline_of_stages_with_a_skip_connection_and_dynamic_rows(engine, rig):
    weights = np.random.default_rng(0).standard_normal((4, 64, 64)) / 8
    weights = [w.copy() for w in weights]

    def model(x, gain):
        hidden = x
        for weight in weights:
            hidden = np.tanh(hidden @ weight)
        return {"y": (hidden + x * gain).reshape(x.shape[0], 8, 8), "rows": x.shape[0]}

    graph = ab.trace(model, X, X[0], dynamic={"x": [0]})
    before = str(graph)
    stages = ab.split(graph, [rig.device] * 4)
    assert str(graph) == before
    assert sorted(name for stage in stages for name in stage.constants) == sorted(graph.constants)
    items = [(X[:rows], X[rows]) for rows in (1, 7, 20, 3)]
    for item, result in zip(items, ab.Pipeline(engine, stages).map(items), strict=True):
        assert_same(ab.to_host(result), model(*item))


def test_stages_are_balanced_by_cost_and_placed():
    stages = ab.split(layered([256, 1024, 1024, 256, 1024, 256, 1024, 256]), SIMS[:2])
    assert list(map(layers_of, stages)) == [[0, 1], [2, 3, 4, 5, 6]]
    for stage, device in zip(stages, SIMS, strict=False):
        assert {node.device for node in stage.nodes} == {ab.Device(device)}
        assert str(ab.parse(str(stage), stage.constants)) == str(stage)


def test_of_equally_good_cuts_the_narrowest_is_taken():
    stages = ab.split(layered([512, 512, 512, 2, 512, 512, 512]), SIMS[:2])
    assert [value.type.shape for value in stages[1].inputs] == [(32, 2)]


def test_at_cuts_before_module_paths(engine):
    graph = layered([64] * 13)
    stages = ab.split(graph, SIMS[:3], at=["layers.1", "layers.11"])
    assert list(map(layers_of, stages)) == [[0], list(range(1, 11)), [11]]
    assert_same(ab.to_host(caller(engine, stages)(X)), ab.interpret(graph, X))
    exported = ab.split(ab.load(path_of("layers")), SIMS[:2], at="head")
    assert list(exported[1].constants) == ["head.weight", "head.bias"]


def test_a_weight_that_two_stages_use_is_held_by_both_and_never_forwarded(engine):
    graph = ab.Graph()
    tied = graph.call(np.transpose, np.eye(64) * 2)
    graph.output(graph.call(np.matmul, graph.call(np.matmul, graph.input("x"), tied), tied))
    stages = ab.split(graph, SIMS[:2])
    assert [(len(stage.inputs), len(stage.constants)) for stage in stages] == [(1, 1)] * 2
    assert_same(ab.to_host(caller(engine, stages)(X)), X * 4)


def test_host_nodes_and_tasks_with_a_device_stay_there():
    def function(x):
        with ab.on_device("cpu"):
            x = np.sin(x)
        with ab.on_device("sim:5"):
            x = np.cos(x)
        return ab.task(np.tan, device="sim:6")(x)

    (stage,) = ab.split(ab.trace(function, X), ["sim:0"])
    assert [str(node.device) for node in stage.nodes] == ["cpu", "sim:0", "sim:6"]


def test_an_array_that_is_updated_in_place_is_carried_through_the_stages(engine):
    def function(x):
        total = x + 1
        for _ in range(4):
            total += np.tanh(total)
        return total

    stages = ab.split(ab.trace(function, X), SIMS[:4])
    assert_same(ab.to_host(caller(engine, stages)(X)), function(X))


def test_an_input_is_written_by_the_first_stage(engine):
    def function(x):
        x += np.sin(np.cos(x))
        return np.exp(x)

    stages, given, expected = finest(ab.trace(function, X), ["cpu"]), X.copy(), X.copy()
    assert len(stages) == 2
    assert_same(caller(engine, stages)(given), function(expected))
    assert_same(given, expected)


def test_stages_between_which_nothing_passes(engine):
    graph, calls = ab.Graph(), []
    graph.call(calls.append, graph.input("x"))
    graph.output(graph.call(lambda: len(calls)))
    assert list(ab.Pipeline(engine, ab.split(graph, ["cpu"] * 2)).map([7])) == [1]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WRITING_INPUTS])
def test_archives_cut_everywhere_match_pytorch(engine, name):
    assert_answers(caller(engine, finest(ab.load(path_of(name)))), name)


def test_traced_numpy_cut_everywhere_gives_the_untraced_result(engine):
    for name, (fn, inputs, _) in CASES.items():
        stages = finest(ab.trace(fn, *inputs), ["cpu"], most=6)
        ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        try:
            assert_same([caller(engine, stages)(*ours), ours], [fn(*theirs), theirs])
        except Exception as error:
            error.add_note(name)
            raise


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_views_writes_and_tasks(engine, seed):
    function = random_function(seed)
    graph = ab.trace(function, EXAMPLE, EXAMPLE, dynamic={"x": [0]} if seed % 2 else {})
    items = list(map(tuple, np.random.default_rng(seed).standard_normal((3, 2, 4, 4))))
    results = ab.Pipeline(engine, finest(graph, most=2 + seed)).map(items)
    for item, result in zip(items, results, strict=True):
        assert_same(ab.to_host(result), function(*item))


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_branches_loops_and_futures(engine, seed):
    graph = test_random_blocks.Builder(seed, ["cpu", None, None]).graph
    x = np.random.default_rng(seed).normal(size=(2, 2))
    actual = caller(engine, finest(graph))(x)
    np.testing.assert_equal(ab.to_host(actual), ab.interpret(graph, x))


def two_names(x):
    y = x + 1
    row = y[0]
    y += np.sin(x)
    return row


def waits_late(x):
    later = ab.Lazy(np.sin, x)
    return np.cos(x) + ab.join(later)


def calls_twice(x):
    count = ab.task(np.sin, ordered=True)
    return count(count(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (two_names, "is shared, and is written later"),
        (waits_late, "has not been waited for"),
        (calls_twice, "the ordered task sin is called on both sides"),
        (np.sin, "only 1 node"),
    ],
)
def test_cuts_that_would_change_the_answer_are_refused(engine, function, reason):
    graph = ab.trace(function, X)
    with pytest.raises(ab.GraphError, match=reason):
        ab.split(graph, SIMS[:4])
    assert_same(ab.to_host(caller(engine, finest(graph))(X)), function(X))


def test_state_stays_in_one_stage():
    graph = ab.Graph()
    total = graph.constant(np.zeros(64), "total")
    y = graph.call(np.add, graph.input("x"), total)
    with graph.in_scope("update"):
        graph.call(np.copyto, total, y)
    graph.output(y)
    with pytest.raises(ab.GraphError, match="'update': the state 'total' is used on both sides"):
        ab.split(graph, SIMS[:2], at=["update"])


@pytest.mark.parametrize(
    ("devices", "at", "error", "message"),
    [
        ("sim:0", None, TypeError, "devices must be a list"),
        (2, None, TypeError, "devices must be a list"),
        ([], None, ValueError, "at least one device"),
        (SIMS[:3], ["layers.1"], ValueError, r"3 device\(s\) need 2 path"),
        (SIMS[:2], ["layer.1"], ab.GraphError, "most similar are 'layers.1'"),
        (SIMS[:2], ["layers"], ab.GraphError, "no work comes before"),
        (SIMS[:3], ["layers.2", "layers.1"], ab.GraphError, "must begin after 'layers.2'"),
    ],
)
def test_mistakes_are_named(devices, at, error, message):
    with pytest.raises(error, match=message):
        ab.split(layered([64] * 4), devices, at)
