"""At the edges, every operator gives on a device the CPU's value or error, or `compile` refuses it.

Each kernel takes CUDA a while to compile. So every operator meets float32, and a seeded sample of
them an integer dtype. ANABRANCH_STRESS=long tries every dtype, and every case of ATen's.
"""

import contextlib
import functools
import importlib.util
import random

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.structure import map_leaves
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import TensorType
from tests import aten_edges, numpy_edges
from tests.aten_invariants import invariants
from tests.oracle.aten_cases import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    family_of,
    is_host_only,
    needs_a_card,
)
from tests.rigs import require_gpu
from tests.stress.harness import FORM

pytestmark = pytest.mark.filterwarnings("ignore")

NUMPY_DTYPES = [F64, F16, *map(np.dtype, "? i1 u1 i2 u2 i4 u4 i8 u8 c8 c16".split())]  # noqa: SIM905
ATEN_DTYPES = [F64, F16, BF16, I8, U8, I32, I64]
REFUSED = "refused by compile"
# Their values are random or not initialised.
UNSPECIFIED = ("empty", "new_empty", "rand", "normal", "uniform", "expon", "bernoulli", "multinom")
# Which of two zeros they give depends on the order of their work, on the CPU too.
EITHER_ZERO = """max min clip sort partition unique 1d median quantile percentile ptp pad linalg fft
dot mm matmul einsum inner cov corr conv poly _lu_"""
NEED_A_CARD = ("asfortranarray", "linalg.eig", "linalg.eigvals")
# A vector's sign is each solver's own choice.
EITHER_SIGN = ("linalg.eig", "linalg.eigh", "linalg.qr", "linalg.svd")


@pytest.fixture(scope="module")
def engine():
    with ab.Engine(threads=1) as engine:
        yield engine


@pytest.fixture(params=["sim:0", "cuda:0"])
def device(request):
    if request.param == "cuda:0":
        require_gpu()
    return request.param


def dtypes_for(name, others):
    if FORM == "long":
        return [F32, *others]
    chance = random.Random(name)
    return [F32, *chance.sample([I8, I64], int(chance.random() < 0.3))]


def arrays_of(case):
    arrays = []
    map_leaves(tuple(case), lambda x: arrays.append(x) if isinstance(x, np.ndarray) else None)
    return arrays


def with_arrays(case, arrays):
    """The case's arguments, with its arrays replaced in order."""
    arrays = iter(arrays)
    return map_leaves(tuple(case), lambda x: next(arrays) if isinstance(x, np.ndarray) else x)


def graph_of(name, case):
    """Traced, unless the call fails or has no array. A ufunc needs nothing of the tracer."""

    def function(*arrays):
        args, kwargs = with_arrays(case, arrays)
        if name.startswith("ndarray."):
            return getattr(args[0], name.removeprefix("ndarray."))(*args[1:], **kwargs)
        return functools.reduce(getattr, name.split("."), np)(*args, **kwargs)

    arrays = arrays_of(case)
    if arrays and name.partition(".")[0] not in numpy_edges.UFUNCS:
        with contextlib.suppress(Exception):
            return ab.trace(function, *(array.copy() for array in arrays))
    graph = ab.Graph()
    inputs = [graph.input(f"x{n}", TensorType(x.dtype, x.shape)) for n, x in enumerate(arrays)]
    args, kwargs = with_arrays(case, inputs)
    graph.output(graph.call(f"numpy.{name}", *args, **kwargs))
    return graph


def compiled(engine, graph, device):
    try:
        return engine.compile(graph, device=device, optimize=False)
    except ab.GraphError as error:
        if "on_device('cpu')" not in str(error):
            raise
        return REFUSED


def kernel_of(overload, case, device):
    """`compile` refuses no arguments of an ATen operator, so its kernel is simply called."""
    op, xp = REGISTRY[aten_edges.PREFIX + overload], ab.Device(device).xp

    def call(*arrays):
        args, _ = op.arrange(op.name_arguments(*with_arrays(case, arrays)))
        results = op.kernel_for(xp)(*args, **{"rng": xp.random.default_rng(0)} if op.random else {})
        return invariants(overload, flat(ab.to_host(results))) or results

    return call


def outcome(function, case, device):
    """The results and then the arguments as they are afterwards, or the error."""
    inputs = [ab.to_device(array.copy(), device) for array in arrays_of(case)]
    try:
        return flat(ab.to_host([function(*inputs), inputs]))
    except Exception as error:
        return error


def flat(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flat(item)]
    return [] if value is None else [np.asarray(value)]


def matches(name, ours, theirs, slack):
    if theirs.dtype.kind not in "fcV":
        return ours == theirs
    ours, theirs = (x.astype(complex if x.dtype.kind == "c" else float) for x in (ours, theirs))
    if name in EITHER_SIGN:
        ours, theirs = abs(ours), abs(theirs)
    same = np.isclose(ours, theirs, slack, slack, equal_nan=True)
    if theirs.dtype.kind == "c":
        return same | ~(np.isfinite(ours) | np.isfinite(theirs))
    if any(word in name for word in EITHER_ZERO.split()):
        return same
    return same & ((ours != 0) | (theirs != 0) | (np.signbit(ours) == np.signbit(theirs)))


def difference(name, found, expected):
    if isinstance(expected, TypeError | ab.GraphError):  # The operator does not take this dtype.
        return None
    if isinstance(expected, Exception) or isinstance(found, Exception):
        shown = (repr(x) if isinstance(x, Exception) else "a value" for x in (found, expected))
        return None if isinstance(found, type(expected)) else " for ".join(shown)
    types = [[f"{x.dtype}{list(x.shape)}" for x in arrays] for arrays in (found, expected)]
    if types[0] != types[1]:
        return f"{types[0]} for {types[1]}"
    if name.startswith(UNSPECIFIED):
        return None
    if name == "unique_values":  # NumPy's are in no order.
        expected[0].sort()
    slacks = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5}
    slack = max((slacks.get(x.dtype.name, 1e-9) for x in expected), default=0)
    for ours, theirs in zip(found, expected, strict=True):
        if (wrong := np.flatnonzero(~matches(name, ours, theirs, slack))).size:
            wrong = wrong[:: -(-wrong.size // 4)]
            return f"{ours.flat[wrong].tolist()} for {theirs.flat[wrong].tolist()} at {wrong}"
    return None


def described(case):
    arrays = arrays_of(case)
    return with_arrays(
        case, (x.tolist() if 0 < x.size < 7 else f"{x.dtype}{x.shape}" for x in arrays)
    )


def test_every_numpy_operator_has_a_case():
    assert sorted(numpy_edges.cases_for(F32)) == numpy_edges.NAMES


@pytest.mark.parametrize("name", numpy_edges.NAMES)
def test_a_numpy_operator(engine, name, device):
    if device == "cuda:0" and name in NEED_A_CARD and importlib.util.find_spec("cuda_standin"):
        pytest.skip("the stand-in lacks its library routine")
    problems = []
    for dtype in dtypes_for(name, NUMPY_DTYPES):
        for case in numpy_edges.cases_for(dtype)[name]:
            graph = graph_of(name, case)
            program = compiled(engine, graph, device)
            if device != "sim:0":
                assert (program is REFUSED) == (compiled(engine, graph, "sim:0") is REFUSED)
            if program is REFUSED:
                continue
            expected = outcome(compiled(engine, graph, "cpu"), case, "cpu")
            if problem := difference(name, outcome(program, case, device), expected):
                problems.append(f"{described(case)}: {problem}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("name", aten_edges.OVERLOADS)
def test_an_aten_operator(name, device):
    if is_host_only(name):
        with pytest.raises(AttributeError, match="CuPy lacks"):
            REGISTRY[aten_edges.PREFIX + name].kernel_for(ab.Device(device).xp)
        return
    try:
        REGISTRY[aten_edges.PREFIX + name].kernel_for(np)
    except ab.GraphError:
        pytest.importorskip("scipy")
        raise
    originals, problems = aten_edges.originals(name), []
    first = next(originals, None)
    assert first is not None, "no case fits this operator"
    places = ["cpu" if REGISTRY[aten_edges.PREFIX + name].on_host else device, "cpu"]
    for original in [first, *(originals if FORM == "long" else ())]:
        for dtype in dtypes_for(family_of(name), ATEN_DTYPES):
            for case in aten_edges.at_the_edges(name, original, dtype):
                if needs_a_card(name, case, device):
                    continue
                outcomes = (outcome(kernel_of(name, case, on), case, on) for on in places)
                if problem := difference(name, *outcomes):
                    problems.append(f"{described(case)}: {problem}")
    assert not problems, "\n".join(problems)
