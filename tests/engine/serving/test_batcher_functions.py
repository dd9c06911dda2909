"""Any function or task over arrays can be batched."""

import threading

import ml_dtypes
import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import device_of
from tests.engine.serving.batching import NEVER, Spy, assert_same, numbered, results
from tests.rigs import TIMEOUT

ROW = np.ones((1, 3))


def test_arguments_come_as_they_were_given_and_all_but_the_rows_must_be_equal(
    engine, past_the_checks
):
    spy, table = Spy(), np.arange(15.0).reshape(5, 3)

    def score(x, table, *more, scale=1, **named):
        return {"y": spy(x) @ table.T * scale, "rest": [*more, *named.values()]}

    batcher = ab.Batcher(score, 16, NEVER, engine=engine)
    calls = [
        ((x, table, -x), {"scale": scale, "mask": x > 2})
        for x, scale in zip(numbered((1, 3), (2, 3), (4, 3), (3, 3)), [2, 2, 3, 2], strict=True)
    ]
    with spy.busy(batcher, ROW, table):
        futures = [batcher.submit(*args, **kwargs) for args, kwargs in calls]
    answers = results(futures)
    assert spy.shapes == [(6, 3), (4, 3)]
    assert_same(answers, [score(*args, **kwargs) for args, kwargs in calls])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_checked_and_trimmed(engine, side):
    spy, requests = Spy(), numbered((1, 2), (1, 4), (2, 3))
    batcher = ab.Batcher(lambda x: spy(x) * 2, 16, NEVER, {"x": 0}, engine=engine, pad_side=side)
    for _ in range(10):
        with spy.busy(batcher, ROW):
            futures = [batcher.submit(x) for x in requests]
        assert_same(results(futures), [x * 2 for x in requests])
    assert spy.shapes == [(4, 4)]


def test_a_function_that_mixes_rows_is_found(engine, logged):
    spy, requests = Spy(), numbered(*[(1, 3)] * 3)
    batcher = ab.Batcher(lambda x: x / spy(x).max(), 16, NEVER, engine=engine)
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(x) for x in requests]
    assert_same(results(futures), [x / x.max() for x in requests])
    assert len(logged()) == 1


def test_the_rounding_of_bfloat16_is_no_difference(engine, logged):
    def rounded_by_batch(x):
        return (spy(x) * (1 + 2**-7 * (len(x) > 1))).astype(ml_dtypes.bfloat16)

    spy = Spy()
    batcher = ab.Batcher(rounded_by_batch, 16, NEVER, engine=engine)
    with spy.busy(batcher, ROW):
        futures = [batcher.submit(x) for x in numbered(*[(1, 3)] * 3)]
    results(futures)
    assert spy.shapes[0] == (3, 3)
    assert not logged()


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("statistic", [np.mean, np.max, np.min, None])
@pytest.mark.parametrize(
    ("dtype", "device"), [(ml_dtypes.bfloat16, "cpu"), (np.float16, "cpu"), (np.float16, "sim:0")]
)
def test_rows_that_mix_by_less_than_the_tolerance_of_halves_are_found(
    engine, logged, dtype, device, statistic, is_split
):
    step = float(ml_dtypes.finfo(dtype).eps)

    def fn(x):
        others = statistic(x) - x.mean(1, keepdims=True) if statistic else float(len(x) > 2)
        return (1 + step * (x + 1.5 * others)).astype(dtype)

    spy, rows = Spy(), np.arange(1.0, 5)[:, None].repeat(3, 1)
    x = ab.to_device(rows, device)
    batcher = ab.Batcher(lambda x: fn(spy(x)), 2 if is_split else 4, NEVER, engine=engine)
    if is_split:
        assert_same(ab.to_host(batcher(x)), fn(rows))
    else:
        with spy.busy(batcher, x[:1]):
            futures = [batcher.submit(x[row : row + 1]) for row in range(4)]
            assert spy.next_batch() == (4, 3)
        results(futures)
    assert ["with the other rows" in line for line in logged()] == [True] * bool(statistic)


async def negated_later(x):
    return -x


class Model:
    @ab.task(device="sim:0")
    def negated(self, x):
        assert device_of(x) == ab.Device("sim:0")
        return -x


@pytest.mark.parametrize("fn", [np.negative, negated_later, Model().negated, ab.jit(lambda x: -x)])
def test_kinds_of_callable(engine, fn):
    batcher, requests = ab.Batcher(fn, 4, 0.001, engine=engine), numbered(*[(1, 3)] * 9, (9, 3))
    futures = [batcher.submit(ab.Lazy(x.copy)) for x in requests]
    assert_same(ab.to_host(results(futures)), [-x for x in requests])


def test_a_blocking_task_has_more_batches_running_than_there_are_workers():
    everyone = threading.Barrier(3, timeout=TIMEOUT)
    with ab.Engine(threads=1) as engine:
        task = ab.task(lambda x: x + 0 * everyone.wait(), blocking=True)
        batcher = ab.Batcher(task, 1, NEVER, engine=engine)
        assert_same(results([batcher.submit(ROW) for _ in range(3)]), [ROW] * 3)


def test_what_is_wrong_is_named(engine):
    def fn(x):
        return x.sum()

    graph = ab.trace(np.negative, ROW, dynamic={"x": [0]})
    for wrong, options in [(fn, {}), (graph, {"engine": engine}), (fn, {"engine": "cpu"})]:
        with pytest.raises(TypeError, match="engine"):
            ab.Batcher(wrong, 4, 0, **options)
    with ab.Engine() as other, pytest.raises(ValueError, match="leave engine= out"):
        ab.Batcher(other.compile(graph), 4, 0, engine=engine)
    for options, message in [({"ordered": True}, "has state"), ({"mutates": [0]}, "writes")]:
        with pytest.raises(ab.GraphError, match=message):
            ab.Batcher(ab.task(fn, **options), 4, 0, engine=engine)
    with pytest.raises(ab.InputError, match=r"'y', but the inputs are \['x'\]"):
        ab.Batcher(fn, 4, 0, {"y": 0}, engine=engine)
    batcher = ab.Batcher(fn, 4, 0, engine=engine)
    with pytest.raises(ab.InputError, match=r"'y'; expected fn\(x\)"):
        batcher.submit(ROW, y=1)
    with pytest.raises(ab.InputError, match="no array with that axis"):
        batcher.submit([[1.0]])
    with pytest.raises(ab.GraphError, match="has no batch axis"):
        batcher(ROW)
