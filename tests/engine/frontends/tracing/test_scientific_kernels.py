"""Ordinary kernels trace, unless they branch on their data."""

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.tracing.test_numpy_cases import assert_same
from tests.scientific_kernels import KERNELS, escape_time, selection

BRANCHING = [escape_time, selection]
EXAMPLE, OTHER = np.random.default_rng(0).random((2, 6, 6))


@pytest.mark.parametrize("fn", [fn for fn in KERNELS if fn not in BRANCHING])
def test_a_kernel_gives_the_plain_answer_for_other_data(engine, fn):
    program = engine.compile(ab.trace(fn, EXAMPLE))
    for data in (OTHER, EXAMPLE):
        given, plain = data.copy(), data.copy()
        assert_same((program(given), given), (fn(plain), plain))


@pytest.mark.parametrize("fn", BRANCHING)
def test_a_kernel_that_branches_is_sent_to_jit(fn):
    with pytest.raises(ab.GraphError, match=r"ab\.jit"):
        ab.trace(fn, EXAMPLE)
    assert_same(ab.jit(fn)(OTHER), fn(OTHER))
