import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.matrices import PackedMatrix, StackedMatrix
from anabranch.engine.kernels.numba import objects
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from anabranch.engine.threads.blas import budget
from tests.engine.kernels.helpers import (
    Builder,
    assert_same,
    check_every_form,
    normal,
    steps,
    warm_up,
)


def matrices(program):
    (fused,) = program.compiled.graph.find_nodes("fused.Rows")
    members = fused.attributes["0"].routine.members
    return [node.attributes["0"].matrix for node in members if node.target == "fused.RowMap"]


def test_a_feed_forward_block_is_one_node(engine):
    b = Builder()
    x = b.input(normal(3, 130, 96))
    hidden = b.gelu(b.linear(x, normal(400, 96), normal(400)))
    y = b.layer_norm(b.add__Tensor(b.linear(hidden, normal(96, 400)), x), [96], normal(96))
    program = check_every_form(engine, b.finish(y), *b.inputs)
    assert steps(program) == ["product+add+gelu+product+add+layer_norm"]


@pytest.mark.parametrize(("dtype", "tile"), [("f4", None), ("f8", None), ("f4", (64, 4))])
def test_the_packed_product_at_every_kind_of_edge(engine, monkeypatch, dtype, tile):
    if tile:  # As for AVX-512. LLVM splits the vectors on other processors.
        monkeypatch.setattr(objects, "tile_shape", lambda: tile)
        monkeypatch.setattr(kernel_cache, "_handles", {})
    for depth, width in [(1, 5), (385, 64), (800, 203)]:
        weights = normal(depth, width, dtype=dtype)
        graph = ab.trace(
            lambda x, w=weights: x @ w, normal(2, depth, dtype=dtype), dynamic={"x": [0]}
        )
        program = engine.compile(graph)
        warm_up(program, normal(2, depth, dtype=dtype))
        assert isinstance(matrices(program)[0].form, PackedMatrix)
        for rows in [*range(15), 131, 133, 1100]:
            x = normal(rows, depth, dtype=dtype)
            for given in (x, np.asfortranarray(x), x[::-2], np.broadcast_to(x[:1], x.shape)):
                assert_same(program.submit(given).result(), given @ weights)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("depth", "width"), [(400, 192), (1100, 203), (2700, 70)])
def test_the_stacked_product_at_every_kind_of_edge(engine, monkeypatch, dtype, depth, width):
    monkeypatch.setattr(budget, "kernels", lambda: {"SkylakeX"})
    weights = normal(depth, width, dtype=dtype)
    graph = ab.trace(lambda x: x @ weights, normal(2, depth, dtype=dtype), dynamic={"x": [0]})
    program = engine.compile(graph, jit=False)
    warm_up(program, normal(2, depth, dtype=dtype))
    assert isinstance(matrices(program)[0].form, StackedMatrix)
    for rows in [0, 1, 5, 16, 41, 94, 131, 600]:
        x = normal(rows, depth, dtype=dtype)
        for given in (x, np.asfortranarray(x), x[::-2], np.broadcast_to(x[:1], x.shape)):
            assert_same(program.submit(given).result(), given @ weights)


@pytest.mark.parametrize("kernels", [set(), {None}, {"Haswell"}, {"SkylakeX", None}])
def test_weights_are_stacked_only_for_a_blas_that_gains_by_it(engine, monkeypatch, kernels):
    monkeypatch.setattr(budget, "kernels", lambda: kernels)
    x, weights = normal(8, 400), normal(400, 192)
    program = engine.compile(ab.trace(lambda x: x @ weights, x), jit=False)
    warm_up(program, x)
    assert not isinstance(matrices(program)[0].form, StackedMatrix)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_reach_only_their_own_rows(engine):
    x, weights = normal(100, 300), normal(300, 150)
    graph = ab.trace(lambda x: x @ weights, x)
    x[3, 7], x[98, 299] = np.nan, np.inf
    check_every_form(engine, graph, x)


def test_siblings_merge_unless_the_caller_gets_one(engine, rig):
    b = Builder()
    x = b.input(normal(2, 40, 256))
    q, k = b.linear(x, normal(130, 256), normal(130)), b.linear(x, normal(130, 256))
    v, shown = b.linear(x, normal(140, 256), normal(140)), b.linear(x, normal(150, 256))
    graph = b.finish(b.mul__Tensor(q, k), b.neg(v), shown)
    program = check_every_form(engine, graph, *b.inputs)
    assert sum("product" in step for step in steps(program)) == 2
    assert program(*b.inputs)[2].flags.c_contiguous
    on_device = engine.compile(graph, device=rig.device)
    assert steps(on_device).count("linear") == 2
    assert_same(on_device(*b.inputs), ab.interpret(graph, *b.inputs))


def test_a_flattened_addmm_is_a_layer_like_any_other(engine):
    b = Builder()
    x = b.input(normal(4, 30, 200))
    rows = b.addmm(normal(200), b.view(x, [-1, 200]), normal(200, 200))
    scaled = b.addmm(normal(200), b.view(x, [-1, 200]), normal(200, 200), alpha=2)
    graph = b.finish(b.add__Tensor(b.view(rows, [4, 30, 200]), x), scaled)
    assert steps(check_every_form(engine, graph, *b.inputs)) == ["view", "addmm", "product+add+add"]


def test_weights_are_copied_only_once_they_are_busy_and_within_a_limit(engine, monkeypatch):
    b = Builder()
    first, second = normal(300, 300), normal(300, 300)
    first.flags.writeable = second.flags.writeable = False
    graph = b.finish(b.linear(b.linear(b.linear(b.input(normal(8, 300)), first), second), first))
    monkeypatch.setattr("anabranch.engine.kernels.matrices._MAX_COPIED_BYTES", first.nbytes)
    monkeypatch.setattr(budget, "kernels", lambda: {"Haswell"})
    program = engine.compile(graph, jit=False)
    expected = program(*b.inputs)
    kernel_cache.finish()
    one, other, again = matrices(program)
    assert one is again and np.shares_memory(one.form.parts[0], first)
    warm_up(program, *b.inputs)
    assert one.form.parts[0].flags.c_contiguous and np.shares_memory(other.form.parts[0], second)
    assert_same(program(*b.inputs), expected)


def test_weights_that_the_graph_writes_are_left_alone(engine):
    b = Builder()
    weights = b.graph.constant(normal(200, 200))
    b._known[weights] = normal(200, 200)
    graph = b.finish(b.linear(b.input(normal(8, 200)), b.mul___Scalar(weights, 2.0)))
    program = engine.compile(graph)
    first = program(*b.inputs)
    for power in range(1, 6):
        assert_same(program(*b.inputs), first * 2**power)
