"""SciPy's ufuncs in a trace, on a device and in a graph's text."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import anabranch as ab

X = np.array([0.25, 0.5, 0.75, 0.125])
DEVICES = ["cpu", "sim:0", *["cuda:0"] * ("cuda:0" in map(str, ab.available_devices()))]


def mixed(x):
    out = np.ones(4)
    special.expit(x, out=out)
    counts = (x * 8).astype(np.int32)
    single = special.digamma(x.astype(np.float32))
    return special.erf(x) + out, special.gammaln(counts), special.xlogy(2, x), single


@pytest.mark.parametrize("device", DEVICES)
def test_values_and_dtypes_are_scipys(engine, device):
    program = engine.compile(ab.trace(mixed, X), device=device)
    for found, expected in zip(
        ab.to_host(program(X[::-1] + 0.125)), mixed(X[::-1] + 0.125), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-5, strict=True)


@pytest.mark.parametrize(
    "fn",
    [special.airy, special.spence, lambda x: special.erf(x * 1j), lambda x: special.zeta(x, 2)],
)
def test_what_cupy_lacks_runs_only_on_the_cpu(engine, fn):
    graph = ab.trace(lambda x: fn(x), X)
    np.testing.assert_equal(engine.compile(graph)(X + 1), fn(X + 1))
    with pytest.raises(ab.GraphError, match="CuPy lacks"):
        engine.compile(graph, device="sim:0")


def test_scipys_own_checks_are_refused():
    def checked(x):
        with special.errstate(all="raise"):
            return special.gammaln(x)

    with pytest.raises(ab.GraphError, match="errstate"):
        ab.trace(checked, X)


def test_scipy_is_imported_only_for_a_graph_that_needs_it(tmp_path):
    path = tmp_path / "graph.txt"
    path.write_text(str(ab.trace(lambda x: special.ndtr(x), X)))
    script = f"""
import sys, numpy as np, anabranch as ab
ab.interpret(ab.trace(np.sin, np.ones(2)), np.ones(2))
assert "scipy" not in sys.modules
assert ab.interpret(ab.load({str(path)!r}), np.zeros(4)).tolist() == [0.5] * 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=50)


@pytest.mark.parametrize(
    "name",
    [
        "scipy.special.softmax",
        "scipy.special.test",
        "scipy.special.__class__",
        "scipy.special._ufuncs.erf",
        "scipy.odr.odr",
        "this.s",
    ],
)
def test_a_text_can_name_nothing_but_a_ufunc(name):
    text = str(ab.trace(lambda x: special.ndtr(x), X)).replace("scipy.special.ndtr", name)
    modules = set(sys.modules)
    with pytest.raises(ab.GraphError, match=name):
        ab.interpret(ab.parse(text), X)
    assert not any(new.startswith(("scipy", "this")) for new in sys.modules.keys() - modules)
