"""No request's answer depends on its company, or on padding."""

import sys

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.types import TensorType
from anabranch.engine.serving.batch_checks import ENOUGH
from tests.engine.serving.batching import NEVER, Spy, assert_same, numbered, results, spied
from tests.rigs import TIMEOUT

EXAMPLE = np.ones((2, 3))


class Service:
    def __init__(self, engine, fn, pad=None, example=EXAMPLE, side="right", **options):
        self.spy, self.program = spied(engine, fn, example, dynamic=(0, 1), **options)
        fills = None if pad is None else {"x": pad}
        self.batcher = ab.Batcher(self.program, 64, NEVER, fills, pad_side=side)

    def runs_for(self, requests):
        """Check the answers to requests that wait together. Returns the shapes that ran."""
        with self.spy.busy(self.batcher, requests[0]):
            futures = [self.batcher.submit(x) for x in requests]
        answers, shapes = ab.to_host(results(futures)), list(self.spy.shapes)
        for x, answer in zip(requests, answers, strict=True):
            np.testing.assert_allclose(answer, ab.to_host(self.program(x)), 1e-5, strict=True)
        return shapes

    def warm_up(self, requests):
        for _ in range(ENOUGH):
            self.runs_for(requests)


def of_lengths(*lengths):
    return numbered(*[(1, length) for length in lengths])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_early_batches_are_compared_with_single_runs_and_later_ones_are_not(engine, device):
    service = Service(engine, lambda x: x * 2, pad=0, device=device)
    requests = of_lengths(2, 5, 3)
    assert service.runs_for(requests) == [(3, 5), (1, 2), (1, 5), (1, 3)]
    service.warm_up(requests)
    assert service.runs_for(of_lengths(4, 2, 5)) == [(3, 5)]


def subtract_in_place(x):
    y = x.copy()
    y[:, :1] -= np.maximum(x.max(), 1e6)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / x.max(),
        lambda x: x - (x * 2).mean(axis=0),
        lambda x: x + x.T.sum(1),
        lambda x: np.maximum.accumulate(x),
        lambda x: np.sort(x, axis=-2),
        lambda x: x[::-1],
        lambda x: x @ (x.T @ x),
        lambda x: (x[:, None] - x).min(1),
        lambda x: ab.cond(x.max() > 1e9, lambda: x * 0, lambda: x * 2),
        subtract_in_place,
    ],
)
def test_rows_that_the_graph_mixes_are_never_joined(engine, logged, fn):
    service = Service(engine, fn)
    assert set(service.runs_for(of_lengths(3, 3, 3))) == {(1, 3)}
    (message,) = logged()
    assert "across rows" in message
    assert __file__ in message


@pytest.mark.parametrize(("dim", "largest"), [(0, (1, 3)), (1, (2, 3))])
def test_an_exports_symbols_show_which_axis_an_operator_works_along(engine, logged, dim, largest):
    spy, graph, type_ = Spy(), ab.Graph(), TensorType(np.float64, ("b", 3))
    x = graph.call(spy._watch, graph.input("x", type_))
    y = graph.call("torch.ops.aten.cumsum.default", x, dim)
    x.type = y.type = type_
    graph.output(y)
    batcher, requests = ab.Batcher(engine.compile(graph), 8, NEVER), of_lengths(3, 3)
    with spy.busy(batcher, requests[0]):
        futures = [batcher.submit(x) for x in requests]
    assert_same(results(futures), [x.cumsum(dim) for x in requests])
    assert max(spy.shapes) == largest
    assert len(logged()) == (dim == 0)


@pytest.mark.parametrize(
    ("fn", "is_proven"),
    [
        (lambda x: np.tanh(x @ np.ones((3, 4))) - x.max(1, keepdims=True), True),
        (lambda x: x + np.ones((2, 3)), False),
        (lambda x: x / x.shape[0], False),
        (lambda x: x + x.sum(1)[:, None].T.sum(1), False),
        (lambda x: np.einsum("ij,kj->ij", x, x), False),
        (lambda x: ab.task(np.copy)(x), False),
    ],
)
def test_only_a_graph_that_cannot_mix_rows_goes_unchecked(engine, logged, fn, is_proven):
    program = engine.compile(ab.trace(fn, EXAMPLE, dynamic={"x": [0]}))
    assert ab.Batcher(program, 8, 0)._runner.checks._trusts_rows == is_proven


def test_a_log_may_look_at_a_whole_batch(engine):
    def logging(x):
        ab.task(lambda largest: None)(x.max())
        return x.T.sum(0)

    assert Service(engine, logging).runs_for(of_lengths(3, 3))[0] == (2, 3)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_rows_that_a_task_mixes_are_found_however_many_equal_requests_came(engine, logged, device):
    service = Service(engine, ab.task(lambda x: x / x.max()), device=device)
    service.warm_up([EXAMPLE] * 4)
    assert service.runs_for([EXAMPLE] * 4) == [(8, 3), (2, 3)]
    service.runs_for(of_lengths(3, 3))
    assert service.runs_for(of_lengths(3, 3)) == [(1, 3), (1, 3)]
    assert ["differed from a single run" in message for message in logged()] == [True]


def test_each_value_of_a_flag_is_checked(engine, logged):
    spy, graph = Spy(), ab.Graph()
    x = graph.call(spy._watch, graph.input("x"))
    graph.output(graph.call(lambda x, on: x - on * x.mean(), x, graph.input("on")))
    batcher, requests = ab.Batcher(engine.compile(graph), 64, NEVER), of_lengths(*[3] * ENOUGH)
    for on in (False, False, False, True):
        with spy.busy(batcher, EXAMPLE, on):
            futures = [batcher.submit(x, on) for x in requests]
        assert_same(results(futures), [x - on * x.mean() for x in requests])
    assert len(logged()) == 1


def test_rounding_is_no_difference(engine):
    weights = np.random.default_rng(0).standard_normal((300, 50), np.float32)
    requests = list(np.random.default_rng(1).standard_normal((8, 1, 300), np.float32))
    spy, program = spied(engine, lambda x: x @ weights, np.ones((2, 300), np.float32))
    batcher = ab.Batcher(program, 64, NEVER)
    for _ in range(3):
        with spy.busy(batcher, requests[0]):
            futures = [batcher.submit(x) for x in requests]
        results(futures)
    assert spy.shapes == [(8, 300)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.mean(1),
        lambda x: x[:, -1],
        lambda x: x / x.shape[1],
        lambda x: np.median(x, axis=1),
        ab.task(lambda x: x[:, ::-1]),
    ],
)
def test_padding_that_changes_an_answer_ends_and_joining_goes_on(engine, logged, fn):
    service = Service(engine, fn, pad=0)
    service.runs_for(of_lengths(2, 5, 2))
    assert service.runs_for(of_lengths(2, 5, 2))[0] == (2, 2)
    assert ["groups by shape" in message for message in logged()] == [True]


@pytest.mark.parametrize(
    ("fn", "fill", "pads"),
    [
        (lambda x: x.max(1), 0, False),
        (lambda x: (x * 2).argmax(1), 0, False),
        (lambda x: (-x).min(1), 0, False),
        (lambda x: x.max(1), -np.inf, True),
        (lambda x: (-x).min(1), -np.inf, True),
        (lambda x: np.abs(x).max(1), 0, True),
        (lambda x: np.where(x != 0, x, -1e9).max(1), 0, True),
    ],
)
def test_an_extreme_is_padded_only_with_what_cannot_win(engine, logged, fn, fill, pads):
    service, requests = Service(engine, fn, pad=fill), of_lengths(2, 3, 5)
    service.warm_up(requests)
    assert ((3, 5) in service.runs_for([-x for x in requests])) == pads
    assert len(logged()) == (not pads)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize(
    ("fn", "pads"),
    [
        (lambda x: x * 2, True),
        (lambda x: x[:, -1], True),
        (lambda x: x[:, 1:], True),
        (lambda x: x.cumsum(1), True),
        (lambda x: x[:, 0], False),
        (lambda x: x[:, ::2], False),
        (lambda x: np.abs(x).argmax(1), False),
        (ab.task(lambda x: x + x[:, :1]), False),
    ],
)
def test_padding_on_the_left(engine, logged, device, fn, pads):
    service, requests = Service(engine, fn, 0, side="left", device=device), of_lengths(2, 3, 5)
    service.warm_up(requests)
    assert (service.runs_for(requests) == [(3, 5)]) == pads
    assert len(logged()) == (not pads)


def test_a_request_shorter_than_any_checked_is_checked(engine, logged):
    service = Service(engine, lambda x: x[:, :4].mean(1), pad=0)
    service.warm_up(of_lengths(4, 6, 9))
    assert service.runs_for(of_lengths(4, 6, 9)) == [(3, 9)]
    service.runs_for(of_lengths(2, 6, 9))
    assert len(logged()) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, ::8],
        ab.task(lambda x: np.pad(x, [(0, 0), (0, -x.shape[1] % 8)])),
    ],
)
def test_a_length_is_used_only_once_it_has_been_seen(engine, fn):
    service = Service(engine, fn, pad=0, example=np.ones((2, 16)))
    service.warm_up(of_lengths(8, 16, 24))
    assert service.runs_for(of_lengths(8, 13, 24)) == [(3, 24), (1, 13)]
    assert service.runs_for(of_lengths(8, 13, 24)) == [(3, 24)]


def test_lengths_that_the_operators_give_need_no_run(engine):
    def embed(x):
        return {"tokens": np.sin(x[..., None] * np.arange(4)) @ np.ones((4, 2)), "sum": x.sum(1)}

    graph = ab.trace(embed, EXAMPLE, dynamic={"x": [0, 1]})
    known = ab.Batcher(engine.compile(graph), 8, 0, {"x": 0})._runner._splitter._known
    assert known[("tokens",), 1] == {(("x",), 1)}
    assert known[("tokens",), 2] == set()


def test_a_length_that_varies_with_the_data_ends_the_joining(engine, logged):
    service = Service(engine, ab.task(lambda x: x[:, : (x != 0).sum(1).max()]))
    service.warm_up(of_lengths(3, 3, 3))
    service.runs_for([np.array([[1.0, 0, 0]])] * 2)
    service.runs_for([np.array([[1.0, 2, 3]]), np.array([[1.0, 0, 0]])])
    assert ["varies with the data" in message for message in logged()] == [True]


def test_an_error_that_only_a_single_run_meets_reaches_its_request(engine):
    service = Service(engine, lambda x: x[:, 2], pad=0)
    with service.spy.busy(service.batcher, EXAMPLE):
        short, long = (service.batcher.submit(x) for x in of_lengths(2, 3))
    assert_same(long.result(TIMEOUT), np.array([1003.0]))
    with pytest.raises(IndexError):
        short.result(TIMEOUT)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize(
    ("fn", "odd"),
    [
        (lambda x: x / np.maximum(x.max(), 1), 1.001),
        (lambda x: x - np.minimum(x.min(), 0), -0.001),
        (lambda x: x + np.isnan(x).any(), np.nan),
        (lambda x: x + np.isinf(x).any(), -np.inf),
        (lambda x: x + (x.sum(1) == 0).any(), 0),
    ],
)
def test_a_batch_with_unusual_values_is_checked(engine, logged, device, fn, odd):
    service = Service(engine, ab.task(fn), device=device)
    usual = [ab.to_device(np.full((1, 3), n / 8), device) for n in range(9)]
    usual[0] = ab.to_device(np.array([[0, 0.5, 0.5]]), device)
    for _ in range(3):
        shapes = service.runs_for(usual)
    assert shapes == [(9, 3)]
    service.runs_for([*usual[:3], ab.to_device(np.full((1, 3), float(odd)), device)])
    assert len(logged()) == 1


def test_checks_never_quite_end(engine, logged):
    service = Service(engine, ab.task(lambda x: x + (x == 1.5).any()))
    usual = of_lengths(*[3] * 8)
    runs = [len(service.runs_for(usual)) for _ in range(40)]
    assert [count for count in runs[2:] if count > 1] == [3, 3]
    for _ in range(2 * ENOUGH):
        with service.spy.busy(service.batcher, usual[0]):
            futures = [service.batcher.submit(x) for x in (*usual[:2], np.full((1, 3), 1.5))]
        results(futures)
    assert len(logged()) == 1


def centred_if_marked(x):
    if (x == 0.3).any():
        return x - x.mean()
    return x


def centred_on_an_error(x):
    try:
        1 / int((x != 0.3).all())
    except ZeroDivisionError:
        return x - x.mean()
    return x


@pytest.mark.skipif(sys.gettrace() is not None, reason="another tracer has the events")
@pytest.mark.parametrize("options", [{}, {"blocking": True}])
@pytest.mark.parametrize(
    "fn",
    [
        centred_if_marked,
        centred_on_an_error,
        lambda x: centred_if_marked(x) * 2,
        lambda x: x - x.mean() if (x == 0.3).any() else x,
    ],
)
def test_a_batch_that_sends_a_task_a_new_way_is_checked(engine, logged, fn, options):
    service = Service(engine, ab.task(fn, **options))
    usual = [np.full((1, 3), n / 8) for n in range(1, 9)]
    assert [len(service.runs_for(usual)) for _ in range(3)] == [9, 9, 1]
    service.runs_for([*usual[:3], np.full((1, 3), 0.3)])
    assert len(logged()) == 1
