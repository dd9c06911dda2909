"""A request with more than `max_size` rows is split, where that leaves its answer the same."""

import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import TensorType
from tests.engine.serving.batching import NEVER, assert_same, numbered, results, spied, until
from tests.rigs import TIMEOUT, until_quiet

EXAMPLE = np.ones((2, 3))
(LARGE,) = numbered((11, 3))


def traced(engine, fn, **options):
    return engine.compile(ab.trace(fn, EXAMPLE, dynamic={"x": [0]}), **options)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_rows_that_the_graph_keeps_apart_are_split_unchecked(engine, device):
    def fn(x):
        return {"twice": x * 2, "rest": (x.sum(1), None)}

    batcher = ab.Batcher(traced(engine, fn, device=device), 4, NEVER, max_queued=0)
    for x in (LARGE, ab.to_device(LARGE, device)):
        assert_same(ab.to_host(batcher(x)), fn(LARGE))
    found = batcher.statistics()
    assert (found.finished, found.batches, found.rows) == (2, 6, 22)


def test_a_graph_without_a_proof_is_cut_in_two_ways_at_first(engine):
    batcher = ab.Batcher(traced(engine, lambda x: np.einsum("ij,ij->i", x, x)), 4, NEVER)
    counts = []
    for _ in range(3):
        assert_same(batcher(LARGE), (LARGE * LARGE).sum(1))
        counts.append(batcher.statistics().batches)
    assert counts == [7, 14, 17]


def test_a_task_runs_whole_too_until_that_many_rows_have_agreed(engine):
    spy, program = spied(engine, lambda x: x * 2, EXAMPLE)
    batcher, largest = ab.Batcher(program, 4, NEVER), []
    for x in [np.ones((11, 3))] * 3 + [LARGE] * 3 + [LARGE[:9], np.tile(LARGE, (2, 1))]:
        spy.shapes.clear()
        assert_same(batcher(x), x * 2)
        largest.append(max(spy.shapes)[0])
    assert largest == [11, 11, 11, 11, 11, 4, 3, 22]


@pytest.mark.parametrize(
    "fn", [np.negative, lambda x: x - x.mean(0), lambda x: x + np.ones((5, 1))[: len(x)]]
)
def test_a_check_calls_a_function_with_the_whole_request_only_once(engine, logged, fn):
    sizes = []
    batcher = ab.Batcher(lambda x: sizes.append(len(x)) or fn(x), 4, NEVER, engine=engine)
    ab.gather([batcher.submit(LARGE)], return_exceptions=True).result(TIMEOUT)
    assert sorted(sizes) == [3, 4, 4, 11]


def keep_the_best_six(x):
    return x * (np.argsort(-x[:, 0]).argsort() < 6)[:, None]


def doubled_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("max_size", [1, 4])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(0),
        lambda x: np.einsum("ij,kj->ij", x, x),
        lambda x: x / x.shape[0],
        lambda x: x * (x.shape[0] > 8),
        lambda x: x + x.shape[0] // 8,
        lambda x: keep_the_best_six(x),
    ],
)
def test_rows_that_depend_on_each_other_run_whole(engine, logged, fn, max_size, as_task):
    program = fn if as_task else traced(engine, fn)
    batcher = ab.Batcher(program, max_size, NEVER, engine=engine)
    for _ in range(2):
        assert_same(batcher(LARGE), fn(LARGE))
    assert len(logged()) == 1


def test_parts_that_do_not_fit_together_run_whole(engine, logged):
    batcher = ab.Batcher(lambda x: x[:, : (x != 0).sum(1).max()], 2, NEVER, engine=engine)
    assert_same(batcher(np.tri(4)), np.tri(4))


@pytest.mark.parametrize("item", [str, lambda row: row[row % 2 == 0]])
def test_outputs_may_be_objects(engine, item):
    def fn(x):
        return np.fromiter(map(item, x), object, len(x))

    answer = ab.Batcher(fn, 4, NEVER, engine=engine)(LARGE)
    assert list(map(str, answer)) == list(map(str, fn(LARGE)))


def test_a_function_that_writes_its_input_does_so_once(engine):
    assert_same(ab.Batcher(doubled_in_place, 4, NEVER, engine=engine)(LARGE.copy()), LARGE * 2)


def test_a_failed_part_shows_the_error_of_the_whole(engine, logged):
    def picky(x):
        if (x > 20).any():
            raise KeyError(f"in {len(x)} rows")
        return x

    batcher = ab.Batcher(picky, 2, NEVER, engine=engine)
    with pytest.raises(KeyError, match="in 7 rows"):
        batcher(LARGE[:7])
    until_quiet(engine)
    assert not logged()


def test_a_request_may_exceed_the_rows_that_the_program_takes(engine):
    graph, rows = ab.Graph(), Symbol("b", 1, 3)
    ids = graph.input("ids", TensorType(np.int64, (rows,)))
    vectors = graph.call("torch.ops.aten.embedding.default", LARGE, ids)
    vectors.type = TensorType(np.float64, (rows, 3))
    graph.output(vectors)
    batcher = ab.Batcher(engine.compile(graph), 8, NEVER)
    assert_same(batcher(np.arange(11)), LARGE)
    with pytest.raises(IndexError):
        batcher(np.arange(12))
    with pytest.raises(ab.InputError, match="from 1 to 3"):
        batcher(np.arange(0))


def test_a_small_request_gets_its_turn_between_the_parts(engine):
    spy, program = spied(engine, lambda x: x * 2, EXAMPLE, max_in_flight=1)
    batcher = ab.Batcher(program, 2, NEVER, max_queued=1)
    with spy.busy(batcher, LARGE[:10]) as large:
        small, refused = (batcher.submit(LARGE[:1]) for _ in range(2))
        assert isinstance(refused.exception(), ab.Overloaded)
    assert_same(results([large, small]), [LARGE[:10] * 2, LARGE[:1] * 2])
    assert spy.shapes[:3] == [(2, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize("ending", ["cancel", "close", "close and cancel"])
def test_a_split_request_ends_with_all_its_parts(engine, logged, ending):
    spy, program = spied(engine, lambda x: x * 2, EXAMPLE, max_in_flight=1)
    batcher = ab.Batcher(program, 2, NEVER)
    with spy.busy(batcher, LARGE) as large:
        if ending == "cancel":
            large.cancel()
        closed = engine.work_scheduler.close(cancel=ending == "close and cancel")
    closed.result(TIMEOUT)
    if ending == "close":
        assert_same(large.value(), LARGE * 2)
    else:
        assert large.cancelled()
        assert not spy.shapes
    assert not (batcher._runner.queue._parts or logged())


def test_parts_overlap(engine):
    both = threading.Barrier(2, timeout=TIMEOUT)

    def meet(x):
        if len(x) == 2:
            both.wait()
        return x

    assert_same(ab.Batcher(meet, 2, NEVER, engine=engine)(LARGE[:4]), LARGE[:4])
    assert not both.broken


def test_a_cancel_covers_the_copying_of_a_part_whose_run_never_began(engine):
    spy, program = spied(engine, lambda x: x * 2, EXAMPLE, device="sim:0", max_in_flight=1)
    batcher, x = ab.Batcher(program, 2, NEVER), ab.to_device(np.ones((4, 3)), "sim:0")
    with spy.busy(program, EXAMPLE):
        future = batcher.submit(x)
        until(lambda: any(part.run for part in list(future.parts)))
        future.cancel()
        assert isinstance(future.exception(), ab.FutureCancelled)
        x += 1
    assert_same(ab.to_host(x), np.full((4, 3), 2.0))
