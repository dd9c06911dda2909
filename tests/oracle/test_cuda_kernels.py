"""Generated CUDA kernels: NVRTC makes a GPU's machine code of them, and the stand-in runs them."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.cuda.launching import DeviceKernel
from anabranch.engine.kernels.operators import FUSED_LOOP, kernel_of
from tests.engine.kernels import formula_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CASES = [(name, dtype) for name in (*cases.ELEMENTWISE, *cases.ROWS) for dtype in ("f4", "f8")]


def mixed():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (5, 3, 8, 18), np.uint8)[..., ::-2]
    inputs = pixels, rng.random((3, 1, 1), np.float32), 0.25, rng.random(9) > 0.5
    return ab.trace(lambda x, m, k, on: (x.astype("f4") / 255 - m > k) & on, *inputs), inputs


def case(name, dtype):
    if name == "mixed":
        return mixed()
    return (cases.rows if name in cases.ROWS else cases.elementwise)(name, np.dtype(dtype).type)


def run_group(graph, inputs, xp):
    with ab.Engine() as engine:
        optimised = engine.compile(graph, device="sim:0").compiled.graph
    (node,) = optimised.find_nodes(FUSED_LOOP)
    loop, upstream = kernel_of(node), optimised.copy()
    upstream.block.remove_output(0)
    upstream.output(*upstream.find_nodes(FUSED_LOOP)[0].inputs)
    ab.passes.drop_dead_nodes(upstream)
    operands = ab.interpret(upstream, *inputs)
    return DeviceKernel(loop.formula, loop.routine.expected, xp).run(operands, None)


@pytest.mark.parametrize(("name", "dtype"), [*CASES, ("mixed", None)])
def test_nvrtc_compiles_a_group(name, dtype):
    from cupy.cuda import nvrtc

    binaries = []

    class Compiling:
        ndarray, empty = np.ndarray, staticmethod(np.empty)

        def RawKernel(self, source, name, options):
            program = nvrtc.createProgram(source, f"{name}.cu", [], [])
            nvrtc.compileProgram(program, [*options, "-arch=sm_90"])
            assert not nvrtc.getProgramLog(program).count("error")
            binaries.append(nvrtc.getCUBIN(program))
            return lambda *launch: None

    run_group(*case(name, dtype), Compiling())
    assert len(binaries) == 1 and b"fused" in binaries[0]


@pytest.mark.parametrize(("name", "dtype"), [*CASES, ("mixed", None)])
def test_a_generated_kernel_computes_the_interpreters_answer(engine, name, dtype):
    cuda_standin = pytest.importorskip("cuda_standin")
    graph, inputs = case(name, dtype)
    if name != "mixed":
        # CuPy flushes subnormals. At the edges, test_formulas.py compares with unfused kernels.
        inputs = [np.where((abs(x) > 1e-3) & (abs(x) < 50), x, 1.5) for x in inputs]
    program = engine.compile(graph, device="cuda:0")
    with cuda_standin.counting() as queued:
        actual, expected = ab.to_host(program(*inputs)), ab.interpret(graph, *inputs)
    assert queued["kernel fused"] == 1
    if name == "mixed":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        cases.assert_as_unfused(name, actual, expected)
