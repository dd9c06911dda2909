"""On NumPy alone, workers meet once for an attention and the regions after it."""

import threading

import pytest

import anabranch as ab
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.team import team
from tests.engine.kernels.tuned import Builder, assert_same, normal, steps
from tests.rigs import TIMEOUT


def layer(b, x):
    return b.linear(x, normal(192, 192) / 14, normal(192))


def attended(b, batch, length, mask=None, join=(1, 2), groups=4, **options):
    query = b.input(normal(batch, 4, length, 48))
    key, value = (b.input(normal(batch, groups, 70, 48)) for _ in "kv")
    mask = mask if mask is None else b.input(mask)
    heads = b.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    return b.reshape(b.transpose__int(heads, *join), [batch, length, 192])


def run(graph, inputs, threads=3):
    """Its steps. Reused buffers hold the answers to other inputs, so an early read would show."""
    with ab.Engine(threads=threads) as engine:
        program = engine.compile(graph, jit=False)
        for sign in (1, -1, 2, -2):
            given = [x if x.dtype == bool else x * sign for x in inputs]
            assert_same(program.submit(*given).result(), ab.interpret(graph, *given))
    return steps(program)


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
    assert run(graph, b.inputs) == ["attention+product+add+gelu+product+add"]


def test_workers_meet_once(monkeypatch):
    b = Builder()
    first = layer(b, attended(b, 2, 100))
    graph, shares, share = b.finish(layer(b, first), first), [], team.share
    monkeypatch.setattr(team, "share", lambda *args: shares.append(args[2]) or share(*args))
    with ab.Engine(threads=2) as engine:
        engine.compile(graph, jit=False).submit(*b.inputs).result()
    assert [hands for hands in shares if hands > 1] == [2]


@pytest.mark.parametrize("join", [(2, 3), (0, 2), (1, 1)])
def test_views_that_mix_the_queries_wait_for_all_of_them(join):
    b = Builder()
    assert run(b.finish(layer(b, attended(b, 4, 64, join=join))), b.inputs) == [
        "attention+product+add"
    ]


def test_a_region_that_repeats_the_rows_of_the_last_waits_for_all_of_them():
    b = Builder()
    first = layer(b, b.input(normal(1, 300, 192)))
    graph = b.finish(layer(b, b.add__Tensor(first, b.input(normal(3, 300, 192)))), first)
    assert len(run(graph, b.inputs)) == 2


def test_nothing_is_chained_past_another_reader():
    b = Builder()
    joined = attended(b, 2, 100)
    first = layer(b, joined)
    graph = b.finish(layer(b, b.add__Tensor(first, b.flip(first, [1]))), joined)
    assert not any(
        "attention+" in step or step.count("product") > 1 for step in run(graph, b.inputs)
    )


def test_a_link_that_cannot_start_runs_after_the_others():
    b = Builder()
    first = layer(b, attended(b, 2, 100))
    graph = b.finish(layer(b, b.add__Tensor(first, b.input(normal(100, 192)))), first)
    assert run(graph, b.inputs) == ["attention+product+add+add+product+add"]


def test_the_next_layers_residual_does_not_end_a_chain():
    b = Builder()
    first = layer(b, attended(b, 2, 100))
    mixed = b.flip(layer(b, first), [1])
    graph = b.finish(layer(b, b.add__Tensor(first, mixed)))
    assert run(graph, b.inputs)[0] == "attention+product+add+product+add"


@pytest.mark.parametrize("jit", [False, True])
def test_other_readers_do_not_wait_for_the_next_regions_operands(jit):
    was_read = threading.Event()

    @ab.task(blocking=True)
    def fetch(x):
        assert was_read.wait(TIMEOUT)
        return x

    @ab.task(blocking=True)
    def read(_):
        was_read.set()

    b = Builder()
    x = b.input(normal(200, 192))
    first, fetched = layer(b, x), b.graph.call(fetch, x)
    fetched.type, b._known[fetched] = x.type, b.inputs[0]
    graph = b.finish(layer(b, b.add__Tensor(first, fetched)), b.graph.call(read, first))
    with ab.Engine(threads=2) as engine:
        answer, _ = engine.compile(graph, jit=jit).submit(*b.inputs).result()
    assert_same(answer, ab.interpret(graph, *b.inputs)[0])


def test_an_error_in_a_chained_attention_names_it():
    b = Builder()
    graph = b.finish(layer(b, attended(b, 2, 100)))
    for value in b._known:
        shape = (*[None for _ in value.type.shape[1:]], value.type.shape[-1])
        value.type = TensorType(value.type.dtype, shape, value.type.example)
    query, key, value = b.inputs
    with ab.Engine() as engine:
        program = engine.compile(graph, jit=False)
        assert steps(program) == ["attention+product+add"]
        with pytest.raises(ValueError, match=r"in node %v0 "):
            program(query, key, value[:, :, :60])
