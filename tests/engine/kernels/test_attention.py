from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.attention import Attention
from anabranch.engine.kernels.numba.builder.abi import PART_SIZE
from tests.engine.kernels.helpers import (
    Builder,
    assert_same,
    check_every_form,
    launches,
    normal,
    steps,
    warm_up,
)


def attention(query, key, value, mask=None, **options):
    """With its heads first moved out of the last axis, and then joined again, as in a model."""
    b = Builder()
    operands = [b.transpose__int(b.input(x), 1, 2) for x in (query, key, value)]
    operands[0] = b.contiguous(operands[0])
    mask = mask if mask is None else b.input(mask)
    result = b.scaled_dot_product_attention(*operands, mask, **options)
    return b.finish(b.neg(b.flatten__using_ints(b.transpose__int(result, 1, 2), 2))), *b.inputs


def masks():
    keep = normal(3, 1, 70, 101) > 0
    keep[1, 0, 5] = False
    return {
        "none": None,
        "truths, with a row masked throughout": keep,
        "per key": keep[:, :, :1],
        "per query": keep[..., :1],
        "one truth, expanded": np.broadcast_to(True, (3, 1, 70, 101)),
        "numbers per query, expanded": np.broadcast_to(normal(70, 1), (3, 6, 70, 101)),
        "transposed": normal(101, 70).T > 0,
        "a matrix": normal(70, 101),
        "per head": np.where(normal(3, 6, 70, 101) > 1, -np.inf, 0).astype("f4"),
        "far from zero": np.full((70, 101), -80, "f4"),
        "large": normal(70, 101) * 60,
    }


@pytest.mark.parametrize("mask", list(masks()))
@pytest.mark.parametrize("groups", [6, 2, 1])
def test_masks_and_grouped_heads(engine, mask, groups):
    operands = normal(3, 70, 6, 20), normal(3, 101, groups, 20), normal(3, 101, groups, 37)
    graph, *inputs = attention(*operands, masks()[mask], enable_gqa=True)
    program = check_every_form(engine, graph, *inputs)
    assert "attention" in steps(program) and "contiguous" not in steps(program)
    with launches() as launched:
        program(*inputs)
    assert launched


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_causal_sequences_are_cut_between_queries(engine, dtype):
    graph, *inputs = attention(*normal(3, 1, 900, 1, 32, dtype=dtype), is_causal=True, scale=0.3)
    program = check_every_form(engine, graph, *inputs)
    with launches() as launched:
        program.submit(*inputs).result()
    (launch,) = launched
    assert len(launch.parts) > PART_SIZE


@pytest.mark.parametrize(
    ("length", "span", "depth", "width"),
    [(1, 1, 1, 1), (1, 130, 64, 64), (49, 16, 16, 33), (300, 33, 35, 15), (7, 96, 8, 130)],
)
def test_sizes_around_those_of_a_vector(engine, length, span, depth, width):
    heads = 2100 // (length * width) + 1
    operands = (
        normal(2, *s) for s in [(length, heads, depth), (span, heads, depth), (span, heads, width)]
    )
    graph, *inputs = attention(*operands, normal(length, span) > -1)
    program = check_every_form(engine, graph, *inputs)
    with launches() as launched:
        program(*inputs)
    assert launched


@pytest.mark.parametrize("gain", [30, 60, 200, -45, -200])
def test_scores_far_from_zero_with_large_values(engine, gain):
    query, key, value = normal(3, 2, 70, 3, 16)
    query[..., 0], key[..., 0] = 4, gain
    keep = normal(70, 70) > -1
    check_every_form(engine, *attention(query, key, value * np.float32(1e20), keep), tolerance=1e-4)


def test_a_masked_key_that_is_not_finite_spoils_what_it_does_unfused(engine):
    query, key, value = normal(3, 3, 70, 2, 16)
    key[0, 69, 0], key[1, 3, 1], value[2, 69, 0, 0] = np.inf, np.nan, np.inf
    check_every_form(engine, *attention(query, key, value, np.arange(70)[None] % 3 > 0))


def test_nan_spreads_as_it_does_unfused(engine):
    query, key, value = normal(3, 2, 60, 4, 16)
    query[0, 3, 1, 0] = key[1, 7, 2, 5] = value[0, 9, 3, 2] = np.nan
    check_every_form(engine, *attention(query, key, value))


def test_keys_that_broadcast_over_the_batch(engine):
    check_every_form(engine, *attention(normal(3, 50, 4, 16), *normal(2, 1, 50, 4, 16)))


@pytest.mark.parametrize(("usual", "faint"), [(-60, -110), (-30, -110), (30, -80)])
def test_an_infinite_value_with_a_faint_weight(engine, usual, faint):
    query, key, value = *np.zeros((2, 2, 70, 4, 16), "f4"), normal(2, 70, 4, 16)
    query[..., 0], key[..., 0], key[:, 3, :, 0], value[:, 3] = 4, usual, faint, np.inf
    check_every_form(engine, *attention(query, key, value))


def test_scores_that_are_finite_only_once_scaled(engine):
    huge = np.full((2, 70, 4, 16), 2.0**62, "f4")  # A power of two, so that no score is rounded.
    check_every_form(engine, *attention(huge, huge, normal(2, 70, 4, 16)))


def test_operands_in_the_other_byte_order():
    kernel, given = Attention(use_numba=True, heads_last=False), normal(3, 2, 4, 70, 16)
    expected = kernel(*given, None, False, None, False)
    swapped = partial(kernel, *given.astype(given.dtype.newbyteorder()), None, False, None, False)
    warm_up(swapped)
    assert_same(swapped().astype("f4"), expected)


def layer(b, x):
    return b.linear(x, normal(192, 192) / 14, normal(192))


def attended(b, batch, length, mask=None, join=(1, 2), groups=4, **options):
    query = b.input(normal(batch, 4, length, 48))
    key, value = (b.input(normal(batch, groups, 70, 48)) for _ in "kv")
    mask = mask if mask is None else b.input(mask)
    heads = b.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    return b.reshape(b.transpose__int(heads, *join), [batch, length, 192])


def check_in_blocks(graph, inputs):
    """Reused buffers hold the answers to other inputs, so an early read would show."""
    with ab.Engine(threads=3) as engine:
        program = engine.compile(graph, jit=False)
        assert steps(program)[0] == "attention"
        for sign in (1, -1, 2, -2):
            given = [x if x.dtype == bool else x * sign for x in inputs]
            assert_same(program.submit(*given).result(), ab.interpret(graph, *given))


@pytest.mark.parametrize(
    ("batch", "length"), [(1, 12), (5, 19), (6, 16), (1, 200), (5, 61), (40, 33), (300, 1)]
)
@pytest.mark.parametrize("mask", ["none", "causal", "per key", "per query and head"])
def test_rows_are_cut_anywhere_within_or_between_sequences(batch, length, mask):
    b = Builder()
    masks = {"per key": normal(batch, 1, 1, 70) > -1, "per query and head": normal(4, length, 70)}
    first = b.gelu(
        layer(b, attended(b, batch, length, masks.get(mask), groups=2, is_causal=mask == "causal"))
    )
    graph = b.finish(layer(b, first), first)
    check_in_blocks(graph, b.inputs)


@pytest.mark.parametrize("join", [(2, 3), (0, 2), (1, 1)])
def test_views_that_mix_the_queries(join):
    b = Builder()
    check_in_blocks(b.finish(layer(b, attended(b, 4, 64, join=join))), b.inputs)


def test_an_error_in_attention_names_it():
    b = Builder()
    graph = b.finish(layer(b, attended(b, 2, 100)))
    for value in b._known:
        shape = (*[None for _ in value.type.shape[1:]], value.type.shape[-1])
        value.type = TensorType(value.type.dtype, shape, value.type.example)
    query, key, value = b.inputs
    with ab.Engine() as engine:
        program = engine.compile(graph, jit=False)
        assert steps(program)[0] == "attention"
        with pytest.raises(ValueError, match=r"in node %v0 "):
            program(query, key, value[:, :, :60])
