"""A look-up and its check are one launch, and all the checks of a run share one download."""

import os
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import anabranch as ab
from anabranch.engine.ops import cuda_lookups
from tests.engine.compiler.replay.helpers import WARM
from tests.engine.kernels.helpers import Builder, normal
from tests.engine.ops.test_late_index_errors import GRAPHS, first
from tests.gpu.launches import downloads, launches, queued_by

X = np.arange(360).reshape(3, 4, 5, 6)
ROWS, COLUMNS = np.array([[2], [0], [1]]), np.array([1, 2, 0, 2], np.int32)


def aten(build, *inputs):
    builder = Builder()
    return builder.finish(build(builder, *map(builder.input, inputs)))


def check(engine, graph, *inputs):
    program = engine.compile(graph, device="cuda:0")
    actual, expected = ab.to_host(program(*inputs)), ab.interpret(graph, *inputs)
    np.testing.assert_array_equal(actual, expected, strict=True)
    queued = queued_by(program, *inputs, warm_up=0)
    assert downloads(queued) == 1
    return launches(queued)


@pytest.mark.parametrize("dtype", [bool, np.float16, bfloat16, np.float32, np.int64, complex])
def test_an_embedding_is_one_launch(engine, dtype):
    inputs = X.reshape(6, 60).astype("f4").astype(dtype), ROWS
    assert check(engine, aten(lambda b, w, i: b.embedding(w, i), *inputs), *inputs) == 1


ATEN = {
    "index_select": lambda b, x, i, j: b.index_select(b.transpose__int(x, 0, 2), -2, j),
    "gather": lambda b, x, i, j: b.gather(b.select__int(b.select__int(x, 0, 1), 2, 3), 1, i),
    "take": lambda b, x, i, j: b.take(x, i),
    "index": lambda b, x, i, j: b.index__Tensor(x, [None, None, i]),
}
NUMPY = {
    "rows": (lambda x, i, j: x[i], 1),
    "take": (lambda x, i, j: np.take(x[::-1], j, axis=-1), 1),
    "neighbouring axes": (lambda x, i, j: x[:, i, j], 2),
    "axes apart": (lambda x, i, j: x[:, i, :, j], 2),
    "one element": (lambda x, i, j: x[0, 0, 0][j[:1].reshape(())], 1),
}


@pytest.mark.parametrize("build", ATEN.values(), ids=ATEN)
def test_atens_look_ups_are_one_launch(engine, build):
    assert check(engine, aten(build, X, ROWS, COLUMNS), X, ROWS, COLUMNS) == 1


@pytest.mark.parametrize(("function", "count"), NUMPY.values(), ids=NUMPY)
def test_numpys_look_ups_count_from_the_end_too(engine, function, count):
    inputs = X, ROWS - 2, COLUMNS - 1
    assert check(engine, ab.trace(function, *inputs), *inputs) == count


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_every_operator_with_indices_checks_them(engine, build):
    graph, good = build(), np.array([3, 1])
    program = engine.compile(graph, device="cuda:0")
    np.testing.assert_allclose(*map(first, (ab.to_host(program(good)), ab.interpret(graph, good))))
    for bad in (4, 1 << 40, -5):
        with pytest.raises(IndexError, match="out of range for an axis of size 4"):
            program(np.array([bad, 1]))


def test_one_bad_index_is_found_among_more_than_the_grid_has_threads(engine, monkeypatch):
    monkeypatch.setattr(cuda_lookups, "_MAX_BLOCKS", 40)
    monkeypatch.setattr("anabranch.engine.ops.cuda_indexing.MAX_INT", 100)
    x, index = np.arange(3.0), np.arange(25_000, dtype=np.uint64) % 3
    graph = ab.trace(lambda x, i: x[i] + x[i[:1]], x, index)
    check(engine, graph, x, index)
    index[20_000] = (1 << 64) - 1
    with pytest.raises(IndexError):
        engine.compile(graph, device="cuda:0")(x, index)


def test_each_of_very_many_checks_keeps_its_own_verdict(engine):
    def function(x, index):
        return sum(x[: n + 1][index[n : n + 1]] for n in range(70))

    x, index = np.arange(70.0), np.arange(70)
    graph = ab.trace(function, x, index)
    check(engine, graph, x, index)
    index[67] += 1
    with pytest.raises(IndexError, match="size 68"):
        engine.compile(graph, device="cuda:0")(x, index)


def encoder():
    """MiniLM's operators and their order, with narrower layers."""
    b, width, heads = Builder(), 16, 2
    ids, mask = (b.input(np.ones((2, 16), np.int64)) for _ in range(2))

    def linear(x, outputs):
        return b.linear(x, normal(outputs, x.type.shape[-1]) / 4, normal(outputs))

    def norm(x, y):
        return b.layer_norm(b.add__Tensor(x, y), [width], normal(width), normal(width))

    kinds = b.gather(np.zeros((2, 16), np.int64), 1, mask)
    words, kinds, places = (b.embedding(normal(20, width), i) for i in (ids, kinds, b.arange(16)))
    x = norm(b.add__Tensor(words, kinds), places)
    rows, columns = b.view(b.arange(2), [2, 1, 1, 1]), b.view(b.arange(16), [1, 1, 1, 16])
    seen = b.index__Tensor(b.to__dtype(mask, np.dtype(bool)), [rows, columns])
    for _ in range(6):
        parts = (b.view(linear(x, width), [2, 16, heads, -1]) for _ in range(3))
        mixed = b.scaled_dot_product_attention(*(b.transpose__int(p, 1, 2) for p in parts), seen)
        x = norm(linear(b.reshape(b.transpose__int(mixed, 1, 2), [2, 16, width]), width), x)
        x = norm(linear(b.gelu(linear(x, 4 * width)), width), x)
    return b.finish(x, b.tanh(linear(b.select__int(x, 1, 0), width)))


def minilm(name="minilm.pt2"):
    path = Path(os.environ.get("ANABRANCH_MODELS", "."), name)
    return ab.load(path) if path.exists() else pytest.skip("ANABRANCH_MODELS has no MiniLM")


def decomposed_minilm():
    return minilm("minilm.core.pt2")


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("model", [encoder, minilm, decomposed_minilm])
def test_minilm_at_2_by_16(engine, model, capture):
    graph, rng = model(), np.random.default_rng(0)
    program = engine.compile(graph, device="cuda:0", capture=capture)
    ids, mask = rng.integers(0, 20, (2, 16)), (np.arange(16) < [[16], [9]]).astype(np.int64)
    inputs = dict(zip([value.name for value in graph.inputs], (ids, mask), strict=True))
    queued = queued_by(program, warm_up=WARM if capture else 1, **inputs)
    actual, expected = ab.to_host(program(**inputs)), ab.interpret(graph, **inputs)
    if isinstance(expected, dict):
        actual, expected = (list(each.values()) for each in (actual, expected))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-4)
    ids[1, 3] = 10**6
    with pytest.raises(IndexError, match="embedding"):
        program(**inputs)
    assert downloads(queued) == 1
    assert (queued["replayed look_up"] >= 4) == capture
    assert launches(queued) <= 110
