"""Fused rows, compiled and on NumPy, at row counts on each side of every change of method."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import anabranch as ab
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.kernels import fused_rows
from anabranch.engine.kernels.numba.call_lists import tapered
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from tests.engine.kernels.helpers import (
    Builder,
    assert_same,
    check_every_form,
    launches,
    normal,
    steps,
    warm_up,
)
from tests.rigs import TIMEOUT

ROWS = [1, 2, 7, 48, 95, 96, 131, 700, 2500]


def gated_block(rows, dtype="f4"):
    """It reuses places, reads one intermediate twice, and has a column and a scalar as operands."""
    b = Builder()
    x, gain, offset = (b.input(normal(*s, dtype=dtype)) for s in [(rows, 200), (rows, 1), ()])

    def layer(x, depth, width):
        return b.linear(x, normal(width, depth, dtype=dtype) / 16, normal(width, dtype=dtype))

    first = b.add__Tensor(layer(x, 200, 200), offset)
    hidden = b.silu(layer(first, 200, 333))
    second = b.layer_norm(b.add__Tensor(layer(hidden, 333, 200), first), [200])
    third = b.mul__Tensor(b.add__Tensor(layer(second, 200, 200), x), gain)
    graph = b.finish(b.softmax__int(layer(third, 200, 165), -1))
    for value in (*graph.inputs, *(v for node in graph.block for v in node.outputs)):
        if getattr(value.type, "shape", ())[:1] == (rows,):
            type_ = value.type
            value.type = type(type_)(type_.dtype, (Symbol("n"), type_.shape[1]), type_.example)
    return graph, *b.inputs


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_number_of_rows_in_any_spacing(threads, jit):
    graph, x, gain, offset = gated_block(100)
    with ab.Engine(threads=threads) as engine:
        program = engine.compile(graph, jit=jit)
        assert len(steps(program)) == 1
        warm_up(program, x, gain, offset)
        for rows in ROWS:
            x, gain = normal(rows, 400), normal(rows, 1)
            for given in (x[:, :200], x[::-1, 200:], np.broadcast_to(x[:1, :200], (rows, 200))):
                inputs = given, gain, offset
                expected = ab.interpret(graph, *inputs)
                assert_same(program.submit(*inputs).result(), expected)
                kernel_cache.finish()
                with launches() as launched:
                    assert_same(program.submit(*inputs).result(), expected)
                assert len(launched) == jit


@pytest.mark.parametrize("jit", [False, True])
def test_sizes_that_come_in_turn_are_planned_once_each(engine, monkeypatch, jit):
    planned, plan = [], fused_rows._plan
    monkeypatch.setattr(fused_rows, "_plan", lambda *args: planned.append(1) or plan(*args))
    graph, x, gain, offset = gated_block(210)
    program = engine.compile(graph, jit=jit)
    with threadpool_limits(1):  # On a busy machine, BLAS's threads wait long for each other.
        for rows in [*range(1, 201)] * 2:
            program(x[:rows], gain[:rows], offset)
    assert len(planned) == 200


@pytest.mark.parametrize("rows", [3, 200])
def test_a_gelu_that_overflows_on_its_way_gives_no_warning(engine, rows):
    b = Builder()
    graph = b.finish(b.gelu(b.linear(b.input(normal(rows, 200)), normal(900, 200), normal(900))))
    x = b.inputs[0] * 100
    x[1, 0], x[2] = np.nan, x[2] * 1e25
    with warnings.catch_warnings(action="error"):
        check_every_form(engine, graph, x[:1].repeat(rows, 0))
        check_every_form(engine, graph, x)


def test_rows_that_a_call_list_cannot_read_are_left_to_the_members(engine):
    graph, x, gain, offset = gated_block(100)
    program = check_every_form(engine, graph, x, gain, offset)
    inputs = normal(100, 400)[:, ::2], gain, offset
    for runner in (program, engine.compile(graph, jit=False)):
        assert_same(runner(*inputs), ab.interpret(graph, *inputs))


def test_runs_at_the_same_time_keep_their_own_answers(engine):
    graph, x, gain, offset = gated_block(100)
    program = check_every_form(engine, graph, x, gain, offset)
    inputs = [(normal(rows, 200), normal(rows, 1), offset) for rows in ROWS[1:-1] * 2]
    expected = [ab.interpret(graph, *each) for each in inputs]
    with ThreadPoolExecutor(3) as callers:
        answers = list(callers.map(lambda each: program(*each), inputs * 10))
    assert_same(tuple(answers), tuple(expected * 10))


def test_compiled_rows_still_raise_under_errstate(engine):
    x, weights = normal(64, 200), normal(200, 200)
    program = check_every_form(engine, ab.trace(lambda x: np.exp(x @ weights / 100) + 1, x), x)
    with launches() as launched:
        program(x)
    assert launched
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        program(x * 1e4)


def test_tapered_pieces_cover_their_total_in_whole_units():
    rng = random.Random(0)
    for _ in range(2000):
        total, threads, unit = rng.randint(1, 3000), rng.randint(1, 9), rng.choice([1, 6, 64])
        least = rng.randint(0, 300)
        most = rng.randint(1, 600)
        starts, lengths = zip(*tapered(total, threads, least, most, unit), strict=True)
        assert list(starts) == [sum(lengths[:i]) for i in range(len(lengths))]
        assert sum(lengths) == total and min(lengths) > 0
        assert not any(start % unit for start in starts)
        assert max(lengths) < most + unit + least // 2 + 1


@pytest.mark.parametrize("jit", [False, True])
def test_other_readers_do_not_wait_for_the_next_nodes_operands(jit):
    was_read = threading.Event()

    @ab.task(blocking=True)
    def fetch(x):
        assert was_read.wait(TIMEOUT)
        return x

    @ab.task(blocking=True)
    def read(_):
        was_read.set()

    def layer(x):
        return b.linear(x, normal(192, 192) / 14, normal(192))

    b = Builder()
    x = b.input(normal(200, 192))
    first, fetched = layer(x), b.graph.call(fetch, x)
    fetched.type, b._known[fetched] = x.type, b.inputs[0]
    graph = b.finish(layer(b.add__Tensor(first, fetched)), b.graph.call(read, first))
    with ab.Engine(threads=2) as engine:
        answer, _ = engine.compile(graph, jit=jit).submit(*b.inputs).result()
    assert_same(answer, ab.interpret(graph, *b.inputs)[0])
