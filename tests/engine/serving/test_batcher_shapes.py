"""What is joined, padded, trimmed and refused. Every answer is the one the request gets alone."""

import dataclasses
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.sizes import Expression, Symbol
from anabranch.engine.ir.types import TensorType
from tests.engine.serving.batching import NEVER, Spy, assert_same, numbered, results, spied
from tests.rigs import TIMEOUT, until_quiet

pytestmark = pytest.mark.usefixtures("past_the_checks")

ARCHIVES = Path(__file__).parents[1] / "frontends" / "pt2" / "archives"
EXAMPLE = np.ones((2, 3))
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    item: np.ndarray


def together(spy, batcher, program, first, *requests):
    """Check the answers to requests that all wait at once. Returns the batches that ran."""
    with spy.busy(batcher, *first):
        futures = [batcher.submit(*inputs) for inputs in requests]
    answers, batches = ab.to_host(results(futures)), list(spy.shapes)
    assert_same(answers, [ab.to_host(program(*inputs)) for inputs in requests])
    return batches


def show_lengths(batcher, requests):
    """The spy is a task, past which only a run can tell how long an output is."""
    for inputs in requests:
        batcher.submit(*inputs).result(TIMEOUT)


def singles(*shapes):
    return [(x,) for x in numbered(*shapes)]


def declared(engine, fn, shape, *output_shapes):
    """A program whose types name their sizes, as an exported model's do."""
    spy, graph = Spy(), ab.Graph()
    x = graph.call(spy._watch, graph.input("x", TensorType(np.float64, shape)))
    for position, output_shape in enumerate(output_shapes):
        output = graph.call(lambda x, position: fn(x)[position], x, position)
        output.type = TensorType(np.float64, output_shape)
        graph.output(output)
    return spy, engine.compile(graph)


def test_without_pad_requests_are_grouped_by_shape(engine):
    spy, program = spied(engine, lambda x: x - x.mean(1, keepdims=True), EXAMPLE, dynamic=(0, 1))
    requests = singles((1, 7), (1, 4), (2, 5), (2, 4), (3, 5))
    assert together(spy, ab.Batcher(program, 16, NEVER), program, *requests) == [(3, 4), (5, 5)]


def test_each_input_is_padded_with_its_own_value(engine):
    spy, program = spied(
        engine, lambda x, y: (x + y, x.sum(1) + y.max(1)), EXAMPLE, EXAMPLE, dynamic=(0, 1)
    )
    batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0, "y": -np.inf})
    requests = [(x, -x) for x in numbered((1, 3), (1, 2), (2, 7), (1, 1))]
    show_lengths(batcher, requests)
    assert together(spy, batcher, program, *requests) == [(4, 7)]


def test_several_axes_are_padded_and_trimmed_wherever_they_end_up(engine):
    spy, program = spied(engine, lambda x: x.swapaxes(1, 2), np.ones((2, 3, 4)), dynamic=(0, 1, 2))
    batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0})
    requests = singles((1, 3, 4), (1, 4, 6), (2, 6, 3), (1, 5, 5))
    show_lengths(batcher, requests)
    assert together(spy, batcher, program, *requests) == [(4, 6, 6)]


def pooled_and_not(x):
    return x * 2, x.sum(1, keepdims=True) * np.arange(5)


def test_an_axis_whose_length_merely_matches_is_not_trimmed(engine):
    requests = singles((1, 5), (1, 2), (1, 5), (1, 3))
    for spy, program in [
        declared(engine, pooled_and_not, ("b", "n"), ("b", "n"), ("b", 5)),
        spied(engine, pooled_and_not, EXAMPLE, dynamic=(0, 1)),
    ]:
        batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0})
        show_lengths(batcher, requests)
        assert together(spy, batcher, program, *requests) == [(3, 5)]


def test_a_request_whose_shape_is_in_doubt_runs_alone_and_settles_it(engine):
    spy, program = spied(engine, pooled_and_not, np.ones((2, 5)), dynamic=(0, 1))
    batcher, requests = ab.Batcher(program, 16, NEVER, {"x": 0}), singles((1, 5), (1, 2), (1, 5))
    assert together(spy, batcher, program, *requests) == [(2, 5), (1, 2)]
    assert together(spy, batcher, program, *requests) == [(2, 5)]


def test_an_output_that_cannot_be_trimmed_ends_the_padding(engine, logged):
    def twice(x):
        return [np.concatenate([x, x], axis=1)]

    requests = singles((1, 3), (1, 2), (1, 5), (1, 2))
    doubled = Expression("mul", (2, Symbol("n")))
    for spy, program in [
        declared(engine, twice, ("b", "n"), ("b", doubled)),
        spied(engine, twice, EXAMPLE, dynamic=(0, 1)),
    ]:
        batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0})
        together(spy, batcher, program, *requests)
        assert together(spy, batcher, program, *requests) == [(2, 2), (1, 5)]
    assert ["groups by shape" in message for message in logged()] == [True, True]


@pytest.mark.parametrize("traced_length", [2, 9])
@pytest.mark.parametrize(
    "fn", [lambda x: x[:, :4], lambda x: x[:, ::2], lambda x: x[:, 1:], lambda x: x[:, -3:]]
)
def test_an_axis_that_is_cut_from_a_padded_one_gets_no_padding(engine, fn, traced_length):
    spy, program = spied(engine, fn, np.ones((2, traced_length)), dynamic=(0, 1))
    batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0})
    together(spy, batcher, program, *singles((1, 9), (1, 2), (1, 10), (1, 1)))


def test_padding_keeps_a_broadcast_and_a_mismatch(engine):
    spy, program = spied(engine, np.add, EXAMPLE, EXAMPLE, dynamic=(0, 1))
    batcher = ab.Batcher(program, 16, NEVER, pad={"x": 0, "y": 0})
    one, three, four = numbered((1, 1), (1, 3), (1, 4))
    with spy.busy(batcher, three, three):
        futures = [batcher.submit(x, y) for x, y in [(one, four), (four, four), (four, one)]]
        mismatched = batcher.submit(three, four)
    assert_same(results(futures), [one + four, four + four, four + one])
    with pytest.raises(ValueError, match="broadcast"):
        mismatched.result(TIMEOUT)


def test_nested_inputs_and_outputs_and_no_answer_leads_to_another(engine):
    def nested(x, y):
        return {"pair": Pair(x, [x + y["a"], None]), "box": Box(x * y["b"].item)}

    def arguments(x):
        return x, {"a": x + 1, "b": Box(x + 2)}

    spy, program = spied(engine, nested, *arguments(EXAMPLE))
    batcher, requests = ab.Batcher(program, 8, NEVER), numbered((1, 3), (2, 3))
    with spy.busy(batcher, *arguments(EXAMPLE)):
        futures = [batcher.submit(*arguments(x)) for x in requests]
    first, second = results(futures)
    assert spy.shapes == [(3, 3)]
    assert first["pair"].right is not second["pair"].right
    for x, answer in zip(requests, [first, second], strict=True):
        expected = nested(*arguments(x))
        assert_same([answer["pair"], answer["box"].item], [expected["pair"], expected["box"].item])
        for array in (answer["pair"].left, answer["pair"].right[0], answer["box"].item):
            assert array.base is None


@pytest.mark.parametrize(
    ("one", "other"),
    [(2.0, 3.0), (np.arange(3.0), np.ones(3)), (np.array(2.0), np.array(3.0))],
)
def test_an_input_without_the_batch_axis_must_be_equal_within_a_batch(engine, one, other):
    spy, program = spied(engine, np.multiply, EXAMPLE, one, dynamic={"x": [0]})
    settings = [one, one, other, one + 0 if np.ndim(one) else one, other]
    requests = zip(numbered(*[(1, 3)] * 4, (2, 3)), settings, strict=True)
    assert together(spy, ab.Batcher(program, 8, NEVER), program, *requests) == [(2, 3), (3, 3)]


def test_a_table_of_another_varying_length_is_not_joined(engine):
    spy, program = spied(engine, lambda x, y: x + y.sum(0), EXAMPLE, np.ones((5, 3)))
    x, table, other = numbered((1, 3), (1, 3), (1, 3))
    requests = [(x, table), (x, table), (x, other), (-x, table)]
    assert together(spy, ab.Batcher(program, 8, NEVER), program, *requests) == [(2, 3), (1, 3)]


def test_a_graph_without_types_groups_by_dtype_and_rank(engine):
    spy, graph = Spy(), ab.Graph()
    graph.output(graph.call(np.negative, graph.call(spy._watch, graph.input("x"))))
    program = engine.compile(graph)
    batcher = ab.Batcher(program, 8, NEVER, pad={"x": 0})
    requests = [*singles((1, 4), (1, 2), (2, 3), (5,)), (np.ones((1, 2), np.int8),)]
    show_lengths(batcher, requests)
    assert together(spy, batcher, program, *requests) == [(3, 3), (5,), (1, 2)]
    with pytest.raises(ab.InputError, match="no array with that axis"):
        batcher.submit(3.0)


def test_an_exported_model(engine):
    program = engine.compile(ab.load(ARCHIVES / "layers.pt2"))
    batcher = ab.Batcher(program, 8, 0.01)
    requests = [x.astype(np.float32) / 1000 for x in numbered(*[(2, 4), (3, 4)] * 5)]
    for x, answer in zip(requests, results([batcher.submit(x) for x in requests]), strict=True):
        np.testing.assert_allclose(answer, program(x), atol=1e-5, strict=True)


def test_a_batch_stays_within_the_rows_that_the_program_takes(engine):
    rows = Symbol("b", 1, 3)
    spy, program = declared(engine, lambda x: [x], (rows, 3), (rows, 3))
    batches = together(spy, ab.Batcher(program, 64, NEVER), program, *singles(*[(1, 3)] * 7))
    assert batches == [(3, 3), (3, 3)]


def write(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("fn", "dynamic", "message"),
    [
        (lambda x: x * 2, [1], "none of whose inputs may vary along axis 0"),
        (lambda x: x.sum(), [0], "the output has no batch axis"),
        (lambda x: x.T, [0], "the output has no batch axis"),
        (lambda x: {"y": x * 2, "total": x.sum(0)}, [0], "output 'total' has no batch axis"),
        (lambda x: (x * 2, np.ones(2)), [0], "output 1 has no batch axis"),
        (lambda x: (x * 2, x.shape[0]), [0], "output 1 has no batch axis"),
        (lambda x: None, [0], "returns no array"),
        (ab.task(np.copy, ordered=True), [0], "with state: it has the ordered task 'copy'"),
        (write, [0], "writes its input 'x'"),
    ],
)
def test_what_cannot_be_batched_is_refused(engine, fn, dynamic, message):
    program = engine.compile(ab.trace(lambda x: fn(x), EXAMPLE, dynamic={"x": dynamic}))
    with pytest.raises(ab.GraphError, match=message):
        ab.Batcher(program, 8, 0)


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        ("counter", "with state: it writes its constant 'steps'"),
        ("branches", "output 1 has no batch axis"),
        ("derived_sizes", "axis 0 of input 'y' depends on the number of rows"),
    ],
)
def test_an_exported_model_that_cannot_be_batched_is_refused(engine, archive, message):
    with pytest.raises(ab.GraphError, match=message):
        ab.Batcher(engine.compile(ab.load(ARCHIVES / f"{archive}.pt2")), 8, 0)


def test_an_output_with_the_rows_on_a_second_axis_shows_no_other_request(engine):
    _, program = declared(engine, lambda x: [x @ x.T], ("b", 3), ("b", "b"))
    with pytest.raises(ab.GraphError, match="depends on the number of rows along axis 1"):
        ab.Batcher(program, 8, 0)
    spy, program = spied(engine, lambda x: x @ x.T, EXAMPLE)
    together(spy, ab.Batcher(program, 8, NEVER), program, *singles((1, 3), (1, 3), (2, 3)))


def test_a_total_that_happens_to_be_as_long_as_the_batch_is_never_split(engine):
    spy, program = spied(engine, lambda x: x.sum(0), np.ones((3, 3)))
    batcher = ab.Batcher(program, 8, NEVER)
    with spy.busy(batcher, np.ones((3, 3))):
        futures = [batcher.submit(x) for x in numbered(*[(1, 3)] * 3)]
    for future in futures:
        with pytest.raises(ab.GraphError, match="has no batch axis"):
            future.result(TIMEOUT)


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        ({"z": 0}, r"'z', but the inputs are \['x', 'y'\]"),
        ({"y": 0}, "no array with the batch axis"),
        ({"x": "0"}, "a number"),
        ({"x": 0.5}, "is no uint8"),
        ({"x": -1}, "is no uint8"),
        ({"x": np.nan}, "is no uint8"),
    ],
)
def test_a_wrong_pad_is_named(engine, pad, message):
    _, program = spied(engine, np.add, np.ones((2, 3), np.uint8), 1, dynamic={"x": [0, 1]})
    with pytest.raises(ab.InputError, match=message):
        ab.Batcher(program, 8, 0, pad)


@pytest.mark.parametrize("output_device", [None, "cpu"])
def test_device_inputs_from_many_streams_and_outputs_of_their_own(rig, engine, output_device):
    spy, program = spied(
        engine, lambda x: x * 2, EXAMPLE, dynamic=(0, 1), device=rig.device,
        output_device=output_device,
    )  # fmt: skip
    batcher, requests = ab.Batcher(program, 4, NEVER, {"x": 0}), numbered((1, 2), (2, 5), (1, 4))
    show_lengths(batcher, [(ab.to_device(x, rig.device),) for x in requests])
    upload = ab.task(lambda x: x + 0, device=rig.device)
    with spy.busy(batcher, EXAMPLE):
        futures = [batcher.submit(engine.submit(upload, requests[0]))]
        for x in requests[1:]:
            with ab.Stream(rig.device):
                rig.lag()
                futures.append(batcher.submit(ab.to_device(x, rig.device) + 0))
        assert spy.next_batch() == (4, 5)
    for x, answer in zip(requests, results(futures), strict=True):
        assert isinstance(answer, ab.Device(output_device or rig.device).xp.ndarray)
        assert answer.base is None
        with ab.Stream(rig.device):
            assert_same(ab.to_host(answer), x * 2)


def test_a_program_is_busy_until_its_device_work_ends(rig, engine):
    spy, program = spied(engine, lambda x: x * 2, EXAMPLE, device=rig.device)
    batcher, requests = ab.Batcher(program, 8, NEVER), numbered(*[(1, 3)] * 4)
    with rig.stall():
        futures = [batcher.submit(requests[0])]
        until_quiet(engine)
        futures += [batcher.submit(x) for x in requests[1:]]
    assert_same(ab.to_host(results(futures)), [x * 2 for x in requests])
    assert spy.shapes[1:] == [(1, 3), (3, 3)]


def test_an_input_that_is_late_on_its_device_holds_up_no_other_request(rig, engine):
    _, program = spied(engine, lambda x: x * 2, EXAMPLE, device=rig.device)
    batcher, slow = ab.Batcher(program, 8, NEVER), ab.Stream(rig.device)
    x = ab.to_device(EXAMPLE, rig.device)
    ab.current_stream(rig.device).synchronize()
    with rig.stall(slow):
        with slow:
            late = batcher.submit(x + 1)
        assert_same(ab.to_host(batcher.submit(x).result(TIMEOUT)), EXAMPLE * 2)
    assert_same(ab.to_host(late.result(TIMEOUT)), EXAMPLE * 4)


def test_an_error_that_the_device_reports_late_fails_only_its_request(rig, engine):
    spy, graph = Spy(), ab.Graph()
    ids = graph.call(spy._watch, graph.input("ids"))
    table = np.arange(8.0).reshape(4, 2)
    graph.output(graph.call("torch.ops.aten.embedding.default", table, ids))
    batcher = ab.Batcher(engine.compile(graph, device=rig.device), 8, NEVER)
    with spy.busy(batcher, np.array([0])):
        good, bad = batcher.submit(np.array([3])), batcher.submit(np.array([4]))
    assert_same(ab.to_host(good.result(TIMEOUT)), table[3:])
    with pytest.raises(IndexError):
        bad.result(TIMEOUT)
    assert spy.shapes == [(2,), (1,), (1,)]
