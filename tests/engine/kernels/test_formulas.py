"""A compiled loop gives what its members give, for NaN, infinities and dtypes too."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from tests.engine.kernels import formula_cases as cases
from tests.engine.kernels.helpers import compiled_calls, steps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES, DTYPES = [*cases.ELEMENTWISE, *cases.ROWS], [np.float32, np.float64]


def case(name, dtype):
    return (cases.rows if name in cases.ROWS else cases.elementwise)(name, dtype)


@pytest.fixture(scope="module")
def _compiled():
    """Together, since each compiling process takes seconds to start."""
    with ab.Engine() as engine:
        for name in NAMES:
            for dtype in DTYPES:
                graph, inputs = case(name, dtype)
                engine.compile(graph)(*inputs)
    kernel_cache.finish()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_on_a_device_a_fused_loop_gives_the_unfused_answer(engine, rig, name, dtype):
    graph, inputs = case(name, dtype)
    fused, plain = (engine.compile(graph, device=rig.device, optimize=on) for on in (True, False))
    assert sum("+" in step for step in steps(fused)) == 1
    cases.assert_as_unfused(name, ab.to_host(fused(*inputs)), ab.to_host(plain(*inputs)))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("_compiled")
@pytest.mark.timeout(400)
def test_on_the_host_a_fused_loop_gives_the_unfused_answer(engine, name, dtype, jit):
    graph, inputs = case(name, dtype)
    program = engine.compile(graph, jit=jit)
    program(*inputs)
    kernel_cache.finish()
    with compiled_calls() as calls:
        result = program(*inputs)
    assert bool(calls) == jit
    cases.assert_as_unfused(name, result, ab.interpret(graph, *inputs))
