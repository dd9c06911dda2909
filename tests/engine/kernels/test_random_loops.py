"""Fused loops give NumPy's answer for any dtypes, layouts and overlaps, with kernels and without.

Set ANABRANCH_LOOP_SEEDS to a range, such as 0:200, for the long form.
"""

import functools
import os

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels import blocks
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from tests.engine.kernels import loop_cases as cases
from tests.engine.kernels.helpers import as_region, run_region

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice")
LONG_FORM = os.environ.get("ANABRANCH_LOOP_SEEDS")
SEEDS = range(*map(int, (LONG_FORM or "0:16").split(":")))
LAYOUTS = cases.LAYOUTS if LONG_FORM else cases.COMMON_LAYOUTS


@functools.cache
def compiled(seed, jit=True):
    case = cases.Case(seed)
    return case, as_region(case.function, *case.operands("sliced")[0], jit=jit)


def check(engine, case, region, layout):
    (ours, our_base), (theirs, their_base) = case.operands(layout), case.operands(layout)
    actual = cases.outcome(functools.partial(run_region, region, engine), ours)
    expected = cases.outcome(case.function, theirs)
    cases.assert_alike(actual, expected, is_exact=not case.sums)
    np.testing.assert_array_equal(our_base, their_base)
    pairs = zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
    for ours, theirs in pairs:
        assert type(ours) is type(theirs)
        if type(theirs) is np.ndarray:
            assert ours.base is None
            assert ours.flags.c_contiguous == theirs.flags.c_contiguous or layout == "mixed orders"


@pytest.fixture(scope="module")
def _kernels():
    """Together, since each compiling process takes seconds to start."""
    with ab.Engine(threads=2) as engine:
        for _ in range(2):  # A staged store asks for its copy once its own kernel has come.
            for case, region in map(compiled, SEEDS):
                for layout in LAYOUTS:
                    run = functools.partial(run_region, region, engine)
                    cases.outcome(run, case.operands(layout)[0])
            kernel_cache.finish()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("_kernels")
@pytest.mark.timeout(900)
def test_with_compiled_kernels(engine, seed):
    for layout in LAYOUTS:
        check(engine, *compiled(seed), layout)


@pytest.mark.parametrize("seed", SEEDS if LONG_FORM else range(40))
def test_with_numpy_on_blocks(engine, monkeypatch, seed):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    for layout in cases.LAYOUTS if LONG_FORM else cases.LAYOUTS[seed % 3 :: 3]:
        check(engine, *compiled(seed, jit=False), layout)
