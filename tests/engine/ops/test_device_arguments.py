"""Calls whose keywords, numbers, overlaps or dtypes CuPy treats otherwise than NumPy does."""

import ml_dtypes
import numpy as np
import pytest

import anabranch as ab
from tests.engine.ops.test_device_values import difference, outcome
from tests.numpy_edges import edges

pytestmark = pytest.mark.filterwarnings("ignore")

M = np.array([[3, 1, 0, 2], [5, 1, 7, 2], [4, 6, 1, 3]], "f4")
V, POINT, BYTES = M[1], np.array(2, "f4"), M.astype("u1")
GAPS = np.array([[np.inf, np.nan, np.inf], [1, np.nan, 4], [3, 1, 2], [np.nan] * 3], "f4")
BFLOATS = edges(np.dtype(ml_dtypes.bfloat16))
HALVES = edges(np.dtype("f2"))


def ratio_where_defined(x):
    with np.errstate(divide="ignore"):
        return np.divide(1, x, out=np.zeros_like(x), where=x != 0)


SAME = {
    "a write ahead of the read": (lambda x: np.maximum(x[:-1], 0, out=x[1:]), M),
    "a write in reverse": (lambda x: np.remainder(x, 3, out=x[::-1]), V),
    "a clip that overlaps": (lambda x: np.clip(x[:-1], 1, 5, out=x[1:]), M),
    "where in an errstate": (ratio_where_defined, M),
    "where with a cast": (
        lambda k: np.add(k, 0.5, out=k, where=k > 1, casting="unsafe"),
        BYTES,
    ),
    "where hides a bad exponent": (lambda k: np.power(k, k, out=k, where=k > 0), np.arange(-1, 3)),
    "fractions added at integers": (lambda k: (np.add.at(k, [0, 0, 1], -0.5), k)[1], BYTES),
    "a wide maximum at bytes": (lambda k: (np.maximum.at(k, [0], 258), k)[1], BYTES),
    "integers taken from bools": (lambda b: (np.subtract.at(b, [0, 1, 1], 1), b)[1], M > 1),
    "one out of two": (lambda x: np.divmod(x, 2, x * 0), V),
    "var of integers in a dtype": (lambda k: np.var(k, dtype="f4"), BYTES),
    "nanstd in a dtype": (lambda x: np.nanstd(x, 1, "f8"), GAPS[1:]),
    "median into out": (lambda x: np.median(x, 1, out=x[:, 0] * 0), GAPS),
    "nanmedian of infinities": (lambda x: np.nanmedian(x, 1, keepdims=True), GAPS),
    "einsum into out": (lambda x: np.einsum("ij->j", x, out=x[0] * 0), M),
    "an axis of a scalar": (lambda x: (x.sum(0), x.cumsum(-1), np.maximum.reduce(x)), POINT),
    "reduce by position": (lambda x: np.maximum.reduce(x, 0, None, x[0] * 0), M),
    "numbers for arrays": (
        lambda x: (np.inner(x, 2), np.convolve(2, x), np.broadcast_arrays(x, 2), np.clip(2, x, 9)),
        V,
    ),
    "lists to compare": (lambda x: (np.array_equal(x, 2), np.array_equiv([5, 1, 7, 2], x)), V),
    "a constant condition": (lambda x: np.where(True, x, 1), V),
    "a number to choose": (lambda x: np.choose(x > 2, [x, 1]), V),
    "choose into out": (lambda x: np.choose(x > 2, [x, -x], out=x.astype("f8")), V),
    "narrow indices": (
        lambda k: [np.take(np.tile(k, 99), k * 30, mode=mode) for mode in ("clip", "wrap")],
        BYTES,
    ),
    "a pad that wraps": (lambda k: np.pad(k, 1, constant_values=(-1, 300)), BYTES),
    "bfloat16 angles": (np.radians, BFLOATS),
    "the longest side": (lambda x: np.hypot(x[:, None], x), edges(np.dtype("f8"))),
    "a step from infinity": (lambda x: np.nextafter(x[:, None], x), HALVES),
    "bfloat16 division": (lambda x: (x[:, None] // x, x[:, None] % x, divmod(x, 2)), BFLOATS),
    "bfloat16 choices": (
        lambda x: (np.where(x > 0, x, 2.5), np.clip(x, 0.5, 2), np.tril(x), np.sign(x)),
        BFLOATS,
    ),
    "bfloat16 arithmetic": (
        lambda x: (x @ x.T, x.var(), np.round(x / 8, 1), x.round(), np.float_power(x, 2)),
        M.astype(BFLOATS.dtype),
    ),
}
REFUSED = {
    "cov with weights": (lambda x: np.cov(x, aweights=x[1]), M),
    "clip in a dtype": (lambda x: np.clip(x, 0, 2, dtype="f8"), V),
    "einsum with a cast": (lambda x: np.einsum("i,i", x, x, casting="same_kind"), V),
    "an extreme in a dtype": (lambda x: np.maximum.reduce(x, dtype="f8"), V),
    "where for two results": (lambda x: np.modf(x, out=(x * 0, x * 0), where=x > 1), V),
    "var in integers": (lambda k: np.var(k, dtype="u1"), BYTES),
    "the order in memory": (lambda x: (x.T * 2).ravel("K"), M),
    "a bfloat16 transform": (np.fft.fft, BFLOATS),
}


@pytest.mark.parametrize("name", SAME)
def test_a_call_gives_the_cpus_result(engine, rig, name):
    function, x = SAME[name]
    graph, case = ab.trace(function, x.copy()), ((x,), {})
    expected = outcome(function, case, "cpu")
    assert not isinstance(expected, Exception)
    for optimize in (False, True):
        program = engine.compile(graph, device=rig.device, optimize=optimize)
        assert difference(name, outcome(program, case, rig.device), expected) is None


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_an_empty_mask_must_fit_an_aten_index(engine, device):
    graph = ab.Graph()
    graph.output(graph.call("torch.ops.aten.index.Tensor", graph.input("x"), [graph.input("mask")]))
    with pytest.raises(IndexError, match="does not fit"):
        engine.compile(graph, device=device)(M, np.ones((3, 0), bool))


@pytest.mark.parametrize("name", REFUSED)
def test_compile_refuses_a_call(engine, rig, name):
    function, x = REFUSED[name]
    graph = ab.trace(function, x)
    with pytest.raises(ab.GraphError, match=r"CuPy lacks.*on_device"):
        engine.compile(graph, device=rig.device)
