"""Attention on CUDA gives the CPU's answer, in one launch or two."""

from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ops.aten.cuda import launching
from tests.engine.compiler.replay.helpers import WARM, segments
from tests.engine.kernels.decompositions import FORMS, decomposed_attention
from tests.engine.kernels.helpers import Builder
from tests.gpu.launches import FLOATS, Call, assert_close, launches_of, normal, spoilt


@pytest.fixture
def attention(engine):
    return partial(Call, engine, "scaled_dot_product_attention")


def operands(length=9, span=70, depth=8, width=5, dtype="f4", batch=(2, 3)):
    shapes = (length, depth), (span, depth), (span, width)
    return [normal(*batch, *shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def masks():
    keep = normal(2, 1, 9, 70) > 0
    keep[1, 0, 5] = False
    return {
        "truths, with a row masked throughout": keep,
        "per key": keep[:, :, :1],
        "per query": keep[..., :1],
        "a vector": keep[0, 0, 0],
        "expanded": np.broadcast_to(keep[0, 0, 0], (2, 3, 9, 70)),
        "transposed": (normal(70, 9) > 0).T,
        "with more axes than the operands": normal(2, 1, 1, 9, 70) > 0,
        "numbers": normal(3, 9, 70) * 60,
        "minus infinity": np.where(keep, 0, -np.inf).astype("f4"),
        "the lowest number": np.where(keep, 0, np.finfo("f4").min).astype("f4"),
        "not finite": spoilt(normal(9, 70)),
    }


@pytest.mark.parametrize("mask", list(masks()))
def test_masks(attention, mask):
    attention(*operands(), masks()[mask]).check(launches=1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_dtype(attention, dtype):
    given = operands(dtype=dtype)
    attention(*given).check(launches=1)
    attention(*given, is_causal=True, scale=0.3).check(launches=1)
    attention(*given, normal(9, 70) > 0).check(launches=1)
    attention(*given, normal(9, 70, dtype=dtype)).check(launches=1)


def test_scores_beyond_the_range_of_a_half(attention):
    query, key, value = operands(dtype="f2")
    attention(query * 300, key * 300, value).check()


@pytest.mark.parametrize("sizes", [(70, 130, 40, 64), (130, 70, 33, 150), (1, 1, 1, 1)], ids=str)
def test_several_tiles(attention, sizes):
    attention(*operands(*sizes, batch=(2,)), is_causal=True).check(launches=1)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_blocks_share_a_long_row(attention, dtype):
    keep = normal(3, 1100) > 0
    keep[0], keep[1, :900] = False, False
    attention(*operands(3, 1100, dtype=dtype, batch=()), keep).check(launches=2)


def test_a_block_loops_over_what_the_grid_does_not_cover(attention, monkeypatch):
    monkeypatch.setattr(launching, "_MAX_BLOCKS", 1)
    attention(*operands(span=600)).check()


def test_attention_is_replayed_with_its_neighbours(engine):
    b, inputs = Builder(), operands()
    x, key, value = map(b.input, inputs)
    for _ in range(7):
        x = b.scaled_dot_product_attention(x, key, key)
    graph = b.finish(b.scaled_dot_product_attention(x, key, value))
    program = engine.compile(graph, device="cuda:0", capture=True)
    for step in range(WARM):
        given = [inputs[0] + step % 3, *inputs[1:]]
        assert_close(program(*given), ab.interpret(graph, *given))
    assert [bool(segment.cache.ready) for segment in segments(program)] == [True]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_grouped_heads(attention, groups):
    _, key, value = operands(batch=(2, groups))
    attention(normal(2, 6, 9, 8), key, value, enable_gqa=True).check(launches=1)


def test_strided_and_broadcast_operands(attention):
    packed = normal(2, 20, 3, 4, 8)
    query, key, value = (packed[:, :, n].swapaxes(1, 2) for n in range(3))
    attention(query, key, value).check(launches=1)
    attention(query[..., ::-1], normal(4, 8, 20).swapaxes(1, 2), value[:, :1]).check(launches=1)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_and_infinities(attention, which, is_causal):
    given = operands()
    given[which] = spoilt(given[which])
    attention(*given, is_causal=is_causal).check()


@pytest.mark.parametrize("empty", [{"length": 0}, {"span": 0}, {"depth": 0}, {"width": 0}], ids=str)
def test_empty_axes(attention, empty):
    attention(*operands(**empty), scale=1.0).check(launches=1)
    attention(*operands(**empty, batch=(0, 3)), scale=1.0).check(launches=0)


def test_operands_that_do_not_fit(attention):
    query, key, value = operands()
    attention(query, key[..., :4], value).check_error()
    attention(query, key, value[..., :4, :]).check_error()
    attention(query, key[:, :2], value[:, :2]).check_error()
    attention(query, key[:, :2], value[:, :2], enable_gqa=True).check_error()
    attention(query, key, value, normal(9, 4)).check_error()


@pytest.mark.parametrize("span", [20, 600])
def test_splitting_and_joining_heads_copies_nothing(engine, span):
    b = Builder()
    inputs = [normal(2, n, 4, 8, seed=seed) for seed, n in enumerate((5, span, span))]
    heads = [b.contiguous(b.transpose__int(b.input(x), 1, 2)) for x in inputs]
    joined = b.flatten__using_ints(
        b.transpose__int(b.scaled_dot_product_attention(*heads), 1, 2), 2
    )
    graph = b.finish(b.neg(joined))
    program, given = engine.compile(graph, device="cuda:0"), ab.to_device(inputs, "cuda:0")
    assert_close(program(*given), ab.interpret(graph, *inputs))
    assert launches_of(program, *given) <= 2 + (span > 512)


@pytest.mark.parametrize("form", FORMS)
def test_its_decomposed_form(engine, form):
    inputs, options = FORMS[form]
    graph = decomposed_attention(*inputs, **options)
    program = engine.compile(graph, device="cuda:0")
    assert_close(program(*inputs), ab.interpret(graph, *inputs))
    assert launches_of(program, *inputs) <= 3
