"""Errors that depend on a device's data come late, and the rest are refusals by `compile`."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import anabranch as ab
from tests.engine.ops.test_device_values import matches
from tests.numpy_edges import edges
from tests.rigs import TIMEOUT, require_gpu, rig_for, until_quiet

EYE, ONES, GAPS = np.eye(2, dtype="f4"), np.ones((2, 2), "f4"), np.full((2, 2), np.nan, "f4")
LOW, HIGH = np.array([0, 1]), np.array([5, -1])
# A function, an input that it takes, one that it does not, and the error.
LATE = {
    "inv": (np.linalg.inv, EYE, ONES, LinAlgError),
    "solve": (lambda a: np.linalg.solve(a, a[0] * 0), EYE, ONES, LinAlgError),
    "cholesky": (np.linalg.cholesky, EYE, ONES, LinAlgError),
    "power": (lambda k: (k + 1) ** k * 2, LOW, HIGH, ValueError),
    "ravel_multi_index": (lambda k: np.ravel_multi_index((k,), (3,)), LOW, HIGH, ValueError),
    "unravel_index": (lambda k: np.unravel_index(k, (2, 2)), LOW, HIGH, ValueError),
    "choose": (lambda k: np.choose(k, [k, k]), LOW, HIGH, ValueError),
    "reduceat": (lambda k: np.add.reduceat(k, k), LOW, HIGH, IndexError),
    "nanargmax": (np.nanargmax, EYE, GAPS, ValueError),
    "quantile": (lambda a: np.quantile(a, a[0]), EYE, GAPS, ValueError),
    "average": (lambda a: np.average(a, weights=a - 1), EYE, ONES, ZeroDivisionError),
}
EXPRESSIONS = {
    "//": lambda x, y: x // y * 2,
    "%": lambda x, y: x % y * 2,
    "divmod": lambda x, y: np.stack(divmod(x, y)) * 2,
    "root": lambda x, y: x**0.5 * 2,
    "clip": lambda x, y: np.clip(x, y, 2) * 2,
    "clip to numbers": lambda x, y: x.clip(0, 1) * 2,
    "maximum": lambda x, y: np.maximum(x, y) * 2,
    "minimum": lambda x, y: np.minimum(x, y) * 2,
}


@pytest.mark.parametrize("name", LATE)
def test_cuda_fails_late_and_no_thread_waits(engine, name):
    require_gpu()
    function, good, bad, error = LATE[name]
    program = engine.compile(ab.trace(function, good), device="cuda:0")
    np.testing.assert_allclose(ab.to_host(program(good)), function(good))
    with rig_for("cuda").stall():
        run = program.submit(bad)
        until_quiet(engine)
        assert not run.done()
    with pytest.raises(error):
        run.result(TIMEOUT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_fused_and_unfused_expressions_give_numpys_values(engine, rig, name):
    function, values = EXPRESSIONS[name], edges(np.dtype("f4"))
    x, y = np.repeat(values, values.size), np.tile(values, values.size)
    graph = ab.trace(function, x, y)
    fused, unfused = (
        ab.to_host(engine.compile(graph, device=rig.device, optimize=optimize)(x, y))
        for optimize in (True, False)
    )
    assert matches(name, unfused, function(x, y), 1e-6).all()
    assert matches("with the signs of zeros", fused, unfused, 1e-6).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, 1, "median"),
        lambda x: np.quantile(x, 0.5, method="hazen"),
        lambda x: np.histogram(x, "auto"),
        lambda x: np.packbits(x, axis=0),
        lambda x: x < 2**70,
    ],
)
def test_compile_refuses_a_setting_that_the_device_lacks(engine, rig, function):
    with pytest.raises(ab.GraphError, match=r"test_device_errors.py.*CuPy lacks.*on_device"):
        engine.compile(ab.trace(function, LOW), device=rig.device)
