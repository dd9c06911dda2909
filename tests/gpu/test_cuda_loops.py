"""Generated kernels for NumPy's code: stores, integers, any reductions, several results."""

import os

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.cuda import launching
from anabranch.engine.kernels.operators import FUSED_LOOP, kernel_of
from tests.engine.kernels import loop_cases as cases
from tests.engine.kernels.helpers import as_region, assert_same
from tests.gpu.launches import launches, normal, queued_by

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SEEDS = range(*map(int, os.environ.get("ANABRANCH_LOOP_SEEDS", "0:16").split(":")))


def run_on_device(region, *inputs):
    """Its nodes in turn, on arrays that are on the device already and may overlap."""
    known = dict(zip(region.graph.inputs, inputs, strict=True))
    for node in region.graph.block:
        given = {
            n: known[v] if isinstance(v, ab.ir.Value) else v for n, v in node.arguments.items()
        }
        args, kwargs = node.op.arrange(given)
        is_transfer = node.target == "prim.Transfer"
        made = args[0] if is_transfer else node.op.kernel_for(node.device.xp)(*args, **kwargs)
        known |= zip(node.outputs, [made] if len(node.outputs) == 1 else made or (), strict=True)
    (result,) = [known[value] for value in region.graph.outputs] or [None]
    return ab.to_host(result)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_loops_give_numpys_answer(cupy, monkeypatch, seed):
    monkeypatch.setattr(cases, "SHAPE", (5, 6, 37))
    case = cases.Case(seed, is_portable=True)
    region = as_region(case.function, *case.operands("sliced")[0], device="cuda:0")
    for layout in ("sliced", "same", "shifted", "mismatched"):
        ours, our_base = case.operands(layout, place=cupy.asarray)
        theirs, their_base = case.operands(layout)
        actual = cases.outcome(lambda *inputs: run_on_device(region, *inputs), ours)
        cases.assert_alike(actual, cases.outcome(case.function, theirs), not case.sums)
        np.testing.assert_array_equal(our_base.get(), their_base)


def stencil(a, b):
    b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])


def in_place(a, b):
    a[1:] = a[:-1] * b[1:] + 1


def masked(a, b):
    a[a > 0] = a[a > 0] ** -1.5 + b[a > 0]


def integers(a, b):
    whole = (a > 0) * 7 - (b > 0) * 9
    return ((whole << 3) // 5 % 4).astype(np.uint8) ^ 255


def several(a, b):
    new = a * 0.5 + b
    return new, np.abs(new - a).max(), (new > 0).sum()


@pytest.mark.parametrize(
    ("function", "shape", "count"),
    [
        (stencil, (20, 30), 1),
        (in_place, (20, 30), 1),
        (masked, (20, 30), 1),
        (integers, (20, 30), 1),
        (several, (20, 30), 1),
        (lambda a, b: (a * b).sum((0, 2)), (5, 6, 40), 1),
        (lambda a, b: np.hypot(a[:, None], b).min(-1) + 1, (9, 3), 1),
        (lambda a, b: np.arctan2(a, b).mean(), (200, 200), 3),
        (lambda a, b: (a * b).max(0), (40_000, 2), 2),
    ],
)
def test_launches(engine, function, shape, count):
    ours, theirs = ([normal(*shape, dtype="f8", seed=seed) for seed in (0, 1)] for _ in range(2))
    program = engine.compile(ab.trace(function, *(x.copy() for x in ours)), device="cuda:0")
    (node,) = program.compiled.graph.find_nodes(FUSED_LOOP)
    assert kernel_of(node).formula
    on_device = ab.to_device(ours, "cuda:0")
    result, expected = program(*on_device), function(*theirs)
    if expected is not None:
        assert_same(result, expected, 1e-13)
    assert_same(tuple(on_device), tuple(theirs), 1e-13)
    queued = queued_by(program, *ours)
    assert queued["kernel fused"] == 1 and launches(queued) == count


def test_a_masked_store_writes_only_the_elements_that_it_picks(cupy, monkeypatch):
    def clamp(x, bound):
        x[x * 2 > bound] = 0

    sources, compile_kernel = [], launching._kernel
    monkeypatch.setattr(
        launching, "_kernel", lambda xp, text: sources.append(text) or compile_kernel(xp, text)
    )
    x, bound = np.arange(6.0), np.full(6, 5.0)
    there = cupy.asarray(x)
    run_on_device(as_region(clamp, x, bound, device="cuda:0"), there, cupy.asarray(bound))
    assert there.get().tolist() == [0, 1, 2, 0, 0, 0]
    (stores,) = [[line for line in text.splitlines() if "out0[" in line] for text in sources]
    assert [line.startswith("if (") for line in stores] == [True]
