"""The steps of a decoder: rotary embeddings, writes to its cache, and attention over that."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import anabranch as ab
from tests.engine.kernels.helpers import (
    Builder,
    assert_same,
    check_every_form,
    compiled_calls,
    normal,
    steps,
    warm_up,
)

TINY_DECODER = Path(__file__).parents[3] / "examples/data/tiny_decoder.pt2"


def rotary(x, cos, sin, split=8):
    b = Builder()
    given = b.transpose__int(b.input(x), 1, 2)
    first, second = b.slice__Tensor(given, 3, 0, split), b.slice__Tensor(given, 3, split, 2**63 - 1)
    swapped = b.cat([b.neg(second), first], -1)
    result = b.add__Tensor(b.mul__Tensor(given, b.input(cos)), b.mul__Tensor(swapped, b.input(sin)))
    return b.finish(b.clone(result))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_rotary_embedding_is_one_pass_with_the_same_bits(engine, dtype):
    inputs = [normal(*shape, dtype=dtype) for shape in [(2, 50, 3, 16), (2, 1, 50, 16), (50, 16)]]
    graph = rotary(*inputs)
    expected = ab.interpret(graph, *inputs)
    for jit in (False, True):
        program = engine.compile(graph, jit=jit)
        assert steps(program) == ["transpose.int", "rotary", "clone"]
        warm_up(program, *inputs)
        with compiled_calls() as calls:
            assert program(*inputs).tobytes() == expected.tobytes()
        assert bool(calls) == jit


def test_unequal_parts_are_no_rotary_embedding(engine):
    inputs = normal(2, 50, 3, 16), normal(50, 16), normal(50, 16)
    assert "rotary" not in steps(check_every_form(engine, rotary(*inputs, split=4), *inputs))


def cached_attention(mask, write_again=False):
    """Two groups of three heads, with the keys and values repeated as transformers does it."""
    b = Builder()
    query, new, slot = map(b.input, (normal(1, 6, 1, 16), normal(1, 2, 1, 16), np.array([5])))
    repeated = []
    for _ in range(2):
        cache = b.graph.constant(initial := normal(1, 2, 80, 16))
        b._known[cache] = initial.copy()
        written = b.index_copy_(cache, 2, slot, new)
        spread = b.expand(b.unsqueeze(written, 2), [1, 2, 3, 80, 16])
        repeated.append(b.reshape(spread, [1, 6, 80, 16]))
        if write_again:
            b.mul___Scalar(written, 2.0)
    return b.finish(b.scaled_dot_product_attention(query, *repeated, b.input(mask))), b.inputs


def up_to(count):
    return (np.arange(80) < count).reshape(1, 1, 1, 80)


MASKS = {
    "a prefix": up_to(6),
    "all": up_to(80),
    "none": up_to(0),
    "a window": up_to(43) & ~up_to(20),
    "per head": np.arange(80) < np.arange(1, 60, 10).reshape(6, 1, 1),
    "numbers": np.where(up_to(19), normal(80), -np.inf).astype("f4"),
    "a row that is masked throughout": np.arange(80) < np.arange(0, 60, 10).reshape(6, 1, 1),
    "all as low as is finite": np.full(80, np.finfo("f4").min),
    "a low bias": np.where(up_to(19), 0, -8).astype("f4"),
    "expanded": np.broadcast_to(True, (1, 1, 1, 80)),
}


@pytest.mark.parametrize("mask", list(MASKS))
def test_attention_reads_a_cache_in_place(engine, mask):
    graph, inputs = cached_attention(MASKS[mask])
    program = check_every_form(engine, graph, *inputs)
    assert steps(program) == ["fused.CacheWrite", "fused.CacheWrite", "attention"]


def test_repeated_heads_stay_copies_if_the_cache_is_written_meanwhile(engine):
    graph, inputs = cached_attention(up_to(30), write_again=True)
    assert_same(engine.compile(graph)(*inputs), ab.interpret(graph, *inputs))


@pytest.mark.parametrize("slot", [-1, 80])
def test_a_slot_outside_the_cache_is_an_error(engine, slot):
    graph, (query, new, _, mask) = cached_attention(up_to(6))
    with pytest.raises(IndexError):
        engine.compile(graph)(query, new, np.array([slot]), mask)


def test_a_counter_is_read_as_it_was_at_each_point(engine):
    b = Builder()
    x, position = b.input(np.arange(3000)), b.input(np.array(7))
    counter = b.graph.constant(np.array(0))
    b._known[counter] = np.array(0)
    filled = b.copy_(counter, position)
    before = b.add__Tensor(x, filled)
    b.add___Tensor(filled, 5)
    program = engine.compile(b.finish(before, b.add__Tensor(x, filled)))
    assert [result[0] for result in program(*b.inputs)] == [7, 12]


def test_a_decoder_gives_the_same_logits_in_every_form(engine, rig):
    graph, text = ab.load(TINY_DECODER), list(b"Count to five.\nOne, two")
    expected = ab.interpret(graph, input_ids=[text], cache_position=np.arange(len(text)))
    compiled = engine.compile(graph)
    assert steps(compiled).count("rotary") == 2 * steps(compiled).count("attention") == 4
    compiled.warm_up(input_ids=[[1]], cache_position=[0]).result()
    others = engine.compile(graph, jit=False), engine.compile(graph, device=rig.device)
    for program in (compiled, *others):
        for start, end in [(0, 15), (15, 16), (16, 17), (17, 23), (3, 4)]:
            logits = program(input_ids=[text[start:end]], cache_position=np.arange(start, end))
            assert_same(logits, expected[:, start:end], 1e-4)
