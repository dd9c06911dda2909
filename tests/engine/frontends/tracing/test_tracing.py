"""What tracing fixes, what it leaves to run time, and what it refuses."""

import gc
from dataclasses import dataclass

import numpy as np
import pytest

import anabranch as ab

X = np.array([1.0, -2.0, 3.0])
TABLE = np.arange(4.0)


def branches(x):
    return x if x.sum() > 0 else -x


def branches_on_a_count(x):
    return x if x[x > 0].size else -x


def branches_on_closeness(x):
    return x if np.allclose(x, 0) else -x


@pytest.mark.parametrize("fn", [branches, branches_on_a_count, branches_on_closeness])
def test_branching_on_a_value_shows_the_line_and_names_cond(fn):
    line = fn.__code__.co_firstlineno + 1
    pattern = rf"(?s)test_tracing.py:{line}: .*ab\.cond.*ab\.task.*return x if"
    with pytest.raises(ab.GraphError, match=pattern):
        ab.trace(fn, X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: float(x[0]),
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: f"{x[0]:.2f}",
        lambda x: list(map(np.asarray, [x])),
        lambda x: [1.0, 2.0, 3.0][x.argmax()],
        lambda x: np.apply_along_axis(sum, 0, x),
        lambda x: np.frompyfunc(abs, 1, 1)(x),
        lambda x: np.median(x, overwrite_input=True),
        lambda x: np.nan_to_num(x, False),
        lambda x: x + np.ma.masked_array(X, [0, 1, 0]),
    ],
)
def test_an_unsupported_call_shows_the_line_and_names_task_and_jit(fn):
    with pytest.raises(ab.GraphError, match=r"test_tracing.py:\d+: .*ab\.task.*ab\.jit"):
        ab.trace(fn, X)


def test_writes_to_captured_arrays_are_refused_and_change_nothing():
    state = np.zeros(3)
    holder = {"state": state}

    def by_out(x):
        np.add(state, x, out=state)

    def by_another_name(x):
        local = state
        local += x

    def by_item(x):
        holder["state"] += x

    def by_nonlocal(x):
        nonlocal state
        state += x

    def by_view(x):
        state[:] += x

    def by_like(x):
        np.asarray(state, like=x)[0] = 1

    def by_task(x):
        ab.task(np.copyto, mutates=[0])(state, x)

    def by_branch(x):
        ab.cond(x[0] > 0, np.copy, lambda _: state, x)[0] = 1

    def by_loop(x):
        ab.while_loop(lambda total: total[0] < 9, lambda total: np.add(total, x, out=total), state)

    writers = [by_out, by_another_name, by_item, by_nonlocal, by_view, by_like, by_task]
    for fn in [*writers, by_branch, by_loop]:
        with pytest.raises(ab.GraphError, match="captured"):
            ab.trace(fn, X)
    assert holder["state"] is state
    assert type(state) is np.ndarray
    assert not state.any()


def test_a_scratch_total_starts_afresh_in_each_run(engine):
    def total(x):
        result = np.ones(3)
        result += x
        return result

    program = engine.compile(ab.trace(total, X))
    assert program(X).tolist() == program(X).tolist() == [2, -1, 4]


def test_captured_arrays_are_copied_as_they_are_at_each_use():
    weights = np.ones(3)

    def twice(x):
        weights[:] = 1
        first = x * weights
        weights[:] = 2
        return first + x * weights

    graph = ab.trace(twice, X)
    weights[:] = 100
    assert ab.interpret(graph, X).tolist() == [3, -6, 9]


def test_recording_a_call_does_not_search_the_graph_so_far(monkeypatch):
    def visits(length):
        def chain(x):
            for _ in range(length):
                x = x + x
            return x

        seen, referents = [], gc.get_referents
        with monkeypatch.context() as patch:
            patch.setattr(gc, "get_referents", lambda item: seen.append(1) or referents(item))
            ab.trace(chain, X)
        return len(seen)

    assert visits(40) <= 4 * visits(10)


def test_examples_are_not_written_and_placeholders_do_not_warn():
    example = np.zeros(3)
    graph = ab.trace(lambda x: np.divide(1, x, out=x), example)
    assert not example.any()
    assert ab.interpret(graph, np.full(3, 4.0)).tolist() == [0.25] * 3


def test_draws_that_would_be_frozen_are_refused():
    rng = np.random.default_rng()
    for noisy in (lambda x: x + np.random.rand(3), lambda x: x + rng.random()):  # noqa: NPY002
        with pytest.raises(ab.GraphError, match=r"test_tracing.py:\d+: random.*ab\.task"):
            ab.trace(noisy, X)
    graph = ab.trace(lambda x: x + ab.task(rng.random, ordered=True)(3), X)
    assert (ab.interpret(graph, X) != ab.interpret(graph, X)).all()


def test_sizes_are_read_at_run_time(engine):
    def fn(x):
        rows, columns = x.shape
        return x.reshape(rows * columns)[: rows + 1] / np.sqrt(rows), rows, np.ones(rows, like=x)

    program = engine.compile(ab.trace(fn, np.ones((2, 3)), dynamic={"x": [0]}))
    other = np.arange(12.0).reshape(4, 3)
    np.testing.assert_equal(program(other), fn(other))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + np.zeros(x.shape),
        lambda x: (x * 2).reshape(len(x * 2), 1),
        lambda x: sum(x),
        lambda x: x if x.shape[0] < 4 else -x,
        lambda x: np.split(x, x.shape[0]),
        lambda x: x / len(x[x > 0]),
    ],
)
def test_a_size_that_python_has_seen_is_guarded(engine, fn):
    program = engine.compile(ab.trace(fn, X, dynamic={"x": 0}))
    np.testing.assert_equal(program(X), fn(X))
    with pytest.raises(ab.InputError, match=r"fixed when the function was traced, at .*tracing"):
        program(np.ones(5))


def test_isinstance_takes_the_untraced_branch():
    def fn(x, k):
        return x * k if isinstance(x, np.ndarray) and isinstance(k, int) else None

    assert ab.interpret(ab.trace(fn, X, 2), X, 3).tolist() == [3, -6, 9]


def test_changes_to_an_inputs_containers_are_repeated(engine):
    def fn(batch):
        batch["double"] = batch["x"] * 2
        batch["log"].append(batch["x"].sum())

    batch = {"x": np.ones(3), "log": []}
    engine.compile(ab.trace(fn, {"x": X, "log": []}))(batch)
    np.testing.assert_equal(batch, {"x": np.ones(3), "log": [3.0], "double": np.full(3, 2.0)})
    with pytest.raises(ab.GraphError, match="removal"):
        ab.trace(lambda batch: batch.pop("x"), {"x": X})


@dataclass
class Layer:
    weights: np.ndarray
    gain: float
    last: object = 0.0

    def __post_init__(self):
        self.weights = self.weights * 2


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_dataclasses_go_in_and_out(engine, device):
    def fn(layer):
        layer.weights *= layer.gain
        layer.last = layer.gain + 1
        return Layer(layer.weights + 1, 0.5)

    program = engine.compile(ab.trace(fn, Layer(X, 1.0)), device=device)
    given, untraced = ab.to_device(Layer(-X, 3.0), device), Layer(-X, 3.0)
    np.testing.assert_equal(vars(ab.to_host(program(given))), vars(fn(untraced)))
    np.testing.assert_equal(vars(ab.to_host(given)), vars(untraced))


def test_writing_a_copy_of_an_input_asks_nothing_of_the_input(engine):
    def fn(z):
        copies = [z[[0, 1]], z.astype(complex), z.conj(), np.diff(z), z.round(), np.copy(z)]
        for copy in copies:
            copy *= 2
        return copies

    read_only = np.broadcast_to(X + 1j, 3)
    found = engine.compile(ab.trace(fn, read_only), device="sim:0")(read_only)
    np.testing.assert_equal(ab.to_host(found), fn(read_only))


def test_a_written_attribute_is_never_copied_to_a_device(engine):
    graph = ab.trace(lambda layer: layer.weights.fill(0), Layer(X, 1.0))
    with pytest.raises(ab.InputError, match="must be on sim:0"):
        engine.compile(graph, device="sim:0")(Layer(X, 1.0))


def test_a_task_is_called_once_or_not_at_all():
    calls = []
    noted = ab.task(lambda x: calls.append(1) or x)
    told = ab.task(lambda x: calls.append(2) or x, returns=X)
    ab.trace(lambda x: ab.while_loop(lambda y: y[0] < 9, lambda y: told(noted(y)) + 1, x), X)
    assert calls == [1]


def test_what_a_task_returns_may_change_size(engine):
    positives = ab.task(lambda x: [value for value in x if value > 0])
    whole = engine.compile(ab.trace(lambda x: ab.task(len)(positives(x)), X))
    assert whole(np.ones(3)) == 3
    by_item = engine.compile(ab.trace(lambda x: sum(positives(x)), X))
    assert by_item(X * 2) == 8
    with pytest.raises(ab.InputError, match="expected 2, got 3"):
        by_item(np.ones(3))


def test_the_parts_of_a_tasks_result_can_be_used(engine):
    describe = ab.task(lambda x: ({"low": x.min(), "n": len(x)}, x[::-1]))

    def fn(x):
        facts, backwards = describe(x)
        return {**facts}, backwards * facts["n"]

    np.testing.assert_equal(engine.compile(ab.trace(fn, X))(X * 2), fn(X * 2))


def test_a_value_cannot_leave_its_trace():
    def escapes(x):
        raise KeyError(x)

    with pytest.raises(KeyError) as caught:
        ab.trace(escapes, X)
    np.testing.assert_equal(caught.value.args[0] + 1, X + 1)  # By now it serves as the example.
    with pytest.raises(ab.GraphError, match="outside the trace"):
        ab.trace(lambda x: ab.trace(lambda y: y + x, X), X)


def test_a_graph_can_be_called_inside_a_trace(engine):
    scale = ab.trace(lambda x, k: {"y": x * k, "n": x.shape[0]}, X, 2.0, dynamic={"x": 0})
    fixed = ab.trace(lambda x: x / len(x) + TABLE[:3], X)

    def fn(x):
        return scale(scale(x, 3.0)["y"][1:], k=0.5), fixed(x)

    program = engine.compile(ab.trace(fn, X, dynamic={"x": 0}))
    np.testing.assert_equal(program(X), ({"y": X[1:] * 1.5, "n": 2}, X / 3 + TABLE[:3]))
    with pytest.raises(ab.InputError):
        program(np.ones(1))
    with pytest.raises(ab.GraphError, match=r"input 'x': expected float64\[3\]"):
        ab.trace(fixed, np.ones(4))
