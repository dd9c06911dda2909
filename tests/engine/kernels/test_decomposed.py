"""On a device, the pieces of a decomposed operator become that operator again."""

import numpy as np
import pytest

import anabranch as ab
from tests.engine.kernels.decompositions import FORMS, MASK, decomposed_attention, operands
from tests.engine.kernels.helpers import Builder, normal, steps

ATTENTION = "scaled_dot_product_attention"


def checked_steps(engine, graph, *inputs):
    program = engine.compile(graph, device="sim:0")
    actual, expected = ab.to_host(program(*inputs)), ab.interpret(graph, *inputs)
    for pair in (
        zip(actual, expected, strict=True) if len(graph.outputs) > 1 else [(actual, expected)]
    ):
        tolerance = 1e-3 if pair[1].dtype == np.float16 else 1e-5
        np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, strict=True)
    return [name for name in steps(program) if name != "prim.Transfer"]


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_joined(engine, form):
    inputs, options = FORMS[form]
    left = checked_steps(engine, decomposed_attention(*inputs, **options), *inputs)
    assert [name for name in left if "where" not in name] == [
        ATTENTION,
        "permute",
        "clone",
        "permute",
    ]


@pytest.mark.parametrize("options", [{"dim": 2}, {"fill": 1}, {"returns_weights": True}], ids=str)
def test_what_only_resembles_attention_is_left(engine, options):
    inputs = *operands(), MASK
    assert ATTENTION not in checked_steps(engine, decomposed_attention(*inputs, **options), *inputs)


def test_another_diagonal_stays_a_mask(engine):
    inputs = FORMS["long"][0]
    assert ATTENTION in checked_steps(engine, decomposed_attention(*inputs, diagonal=1), *inputs)


def test_a_copy_is_dropped_unless_it_is_returned_written_or_reinterpreted(engine):
    def left_of(use):
        b, x = Builder(), normal(4, 6)
        graph = b.finish(use(b, b.clone(b.t(b.input(x.copy())), "contiguous_format")))
        before = x.copy()
        left = checked_steps(engine, graph, x)
        np.testing.assert_array_equal(x, before)
        return left

    assert "clone" not in left_of(lambda b, x: b.neg(x))
    assert "clone" in left_of(lambda b, x: b.t(x))
    assert "clone" in left_of(lambda b, x: b.neg(b.zero_(x)))
    assert "clone" in left_of(lambda b, x: b.neg(b.view__dtype(x, np.dtype("i2"))))


def test_a_mean_of_planes_is_a_pool(engine):
    b, x = Builder(), normal(2, 3, 4, 5)
    given = b.input(x)
    graph = b.finish(b.mean__dim(given, [-1, -2], True), b.mean__dim(given, [-1, -2]))
    assert checked_steps(engine, graph, x) == ["adaptive_avg_pool2d", "mean.dim"]


def test_sibling_layers_are_merged_in_their_decomposed_form(engine):
    b, x = Builder(), normal(5, 4)
    given = b.input(x)
    graph = b.finish(b.mul__Tensor(*(b.addmm(normal(3), given, normal(4, 3)) for _ in range(2))))
    assert checked_steps(engine, graph, x) == [
        "linear",
        "slice.Tensor",
        "slice.Tensor",
        "mul.Tensor",
    ]
