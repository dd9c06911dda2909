"""NumPy's public functions, called between deferred operations, give the plain call's results.

Each that a region can hold gets one seeded call on the CPU. The others, and the devices, get a
sample. ANABRANCH_STRESS=long takes them all, with more calls for each.
"""

import random
import re

import numpy as np
import pytest

from anabranch.engine.jit.callees import ARRAY_METHODS, works_on_arrays
from tests.engine.jit.sweep_calls import Call, Layout, Target, find_call, parameters, parameters_of
from tests.engine.jit.sweeping import (
    Sweep,
    between_deferred_work,
    build_no_kernels,
    is_repeatable,
    sample,
)
from tests.rigs import require_gpu
from tests.stress.harness import amount

pytestmark = pytest.mark.timeout(amount(120, 1200))

NAMESPACE = {"np": np}
DTYPES = ["f8", "f8", "f8", "f4", "f4", "f2", "i8", "i8", "i4", "u1", "?", "c16"]
SHAPES = [
    (),
    (7,),
    (7,),
    (3,),
    (6, 6),
    (6, 6),
    (5, 8),
    (5, 8),
    (6, 1),
    (4, 3),
    (2, 5, 5),
    (1, 6, 3),
]
LAYOUTS = [Layout(s, d, o) for s in SHAPES for d in DTYPES for o in ("C", "C", "F", "strided")]

# They touch files, the terminal or global settings.
LEFT_OUT = """dump fromfile fromregex genfromtxt get_include info load loadtxt printoptions save
savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall show_config
show_runtime test tofile""".split()  # noqa: SIM905
GIVEN = {
    "np.apply_along_axis": ("np.sum, 0, x", "np.sort, -1, x"),
    "np.apply_over_axes": ("np.sum, x, [0]",),
    "np.einsum": (
        *("'ij,ij->i', x, y", "'ij,kj', x, y", "'ii->i', x", "'...i->i...', x", "'i,i', v, v"),
        *("'...,...', x, y, out=x", "x, [0, 1], [1, 0]", "'ij,kj,k', x, y, v, optimize=True"),
    ),
    "np.einsum_path": ("'ij,kj', x, y",),
    # What they make is not initialised.
    "np.empty": ("x.shape, x.dtype).fill(c",),
    "np.empty_like": ("x).fill(c",),
    "np.fromfunction": ("np.add, x.shape",),
    "np.histogramdd": ("x[:, :2], 3",),  # Its result has an axis for each column.
    "np.linalg.cholesky": ("x @ x.T + np.eye(len(x))",),
    "np.mask_indices": ("len(x), np.triu",),
    "np.put_along_axis": ("x, j, c, -1", "x, j, y, 0"),
    "np.ravel_multi_index": ("(j, j), (2, 3)",),
    "np.unravel_index": ("i, (2, 3)", "j, x.shape"),
    "np.where": ("m, x, y", "m, x, c", "m, k, 2", "m", "x > 0.5, x, 0", "m, v, j"),
}
UFUNC_METHODS = {
    "accumulate": parameters("array", "axis dtype out"),
    "at": parameters("a indices b"),
    "outer": parameters("A B", "dtype"),
    "reduce": parameters("array", "axis dtype out keepdims initial where"),
    "reduceat": parameters("array indices", "axis dtype out"),
}
UFUNCS = {name: item for name, item in sorted(vars(np).items()) if isinstance(item, np.ufunc)}


def functions_of(module, prefix):
    for name in sorted(set(module.__all__) - {*LEFT_OUT}):
        function, name = getattr(module, name), f"{prefix}.{name}"
        if callable(function) and not isinstance(function, type | np.ufunc):
            yield Target(name, parameters_of(function), GIVEN.get(name, ()))


def ufuncs():
    for name, ufunc in UFUNCS.items():
        inputs = " ".join(f"x{place}" for place in range(ufunc.nin))
        where = "where" * (ufunc.nout == 1)  # It would leave a second result uninitialised.
        yield Target(f"np.{name}", parameters(inputs, f"out {where} dtype order casting"))


def ufunc_methods():
    for name, ufunc in UFUNCS.items():
        if name == ufunc.__name__ and ufunc.nout == 1 and ufunc.signature is None:
            if ufunc.nin == 1:
                yield Target(f"np.{name}.at", parameters("a indices"))
            elif ufunc.nin == 2:
                yield from (Target(f"np.{name}.{m}", p) for m, p in UFUNC_METHODS.items())


def members():
    for name in dir(np.ndarray):
        if not name.startswith("_") and name not in LEFT_OUT:
            member = getattr(np.ones((1, 1)), name)
            yield Target(f"x.{name}", parameters_of(member) if callable(member) else None)


GROUPS = {
    "functions": [*functions_of(np, "np")],
    "linalg-fft": [*functions_of(np.linalg, "np.linalg"), *functions_of(np.fft, "np.fft")],
    "ufuncs": [*ufuncs()],
    "ufunc-methods": [*ufunc_methods()],
    "ndarray": [*members()],
}
TARGETS = [target for group in GROUPS.values() for target in group]


def may_join(target):
    if target.name.startswith("x."):
        return target.name[2:] in ARRAY_METHODS
    return works_on_arrays(eval(target.name, NAMESPACE))


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    build_no_kernels(monkeypatch)


def sweep_over(targets, sweep, count):
    for target in targets:
        for number in range(count * amount(1, 3) if may_join(target) else count):
            chance = random.Random(f"{target.name} {sweep.device} {number}")
            call = find_call(target, chance, LAYOUTS, NAMESPACE)
            if call and is_repeatable(call):
                sweep.compare_between(target.name, call, chance, DTYPES)
    sweep.assert_no_differences()


@pytest.mark.parametrize(
    ("group", "covered", "taken"),
    [
        ("functions", amount(130, 235), amount(75, 100)),
        ("linalg-fft", amount(35, 44), amount(25, 32)),
        ("ufuncs", 85, 65),
        ("ufunc-methods", amount(45, 200), amount(15, 80)),
        ("ndarray", amount(30, 60), amount(12, 16)),
    ],
)
def test_on_the_cpu(ran, group, covered, taken):
    targets, sweep = GROUPS[group], Sweep(ran)
    others = sample([target for target in targets if not may_join(target)], 0.25)
    sweep_over([*filter(may_join, targets), *others], sweep, amount(1, 2))
    assert len(sweep.covered) >= covered
    assert len(sweep.taken) >= taken


def test_on_sim(ran):
    sweep = Sweep(ran, "sim:0")
    sweep_over(sample(TARGETS, 0.12), sweep, 1)
    assert len(sweep.covered) >= amount(70, 630)
    assert len(sweep.taken) >= amount(20, 200)


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_refused_calls_fail_alike(ran, device):
    sweep = Sweep(ran, device)
    for target in sample([*filter(may_join, TARGETS)], 0.08):
        chance = random.Random(f"{target.name} {device}")
        if call := find_call(target, chance, LAYOUTS, NAMESPACE, is_accepted=False):
            sweep.compare_between(target.name, call, chance, DTYPES)
    sweep.assert_no_differences()
    assert sweep.count >= amount(20, 260)


# Trial seldom finds these. They write or return an argument, or their result's type varies.
UNUSUAL = """np.nan_to_num(x, copy=False); np.nan_to_num(x, False)
np.median(x, overwrite_input=True); np.maximum(x, y, y); np.squeeze(x.T)
np.quantile(x, c, 0, overwrite_input=True); x.astype(x.dtype, copy=False); np.diff(x, k)
np.astype(x, float, copy=False); x.conj(); j.round(); np.round(j, k); np.clip(x, None, None)
np.real(x); np.imag(x); x.real; np.positive(x); np.asarray(x, order='F'); np.atleast_1d(x[0, 0])
np.linalg.matrix_power(x, 1); np.linalg.matrix_power(j, k - 1); np.einsum('ii->i', x)
np.diag(x); np.diagonal(x); np.broadcast_to(v, x.shape); x.ravel('K'); x.T.ravel(); x.copy('K')
np.lib.stride_tricks.sliding_window_view(v, 2); np.broadcast_arrays(x, v); np.rot90(x, k)
np.linalg.eigvals(x); np.linalg.lstsq(x, v); np.linalg.solve(x, v); np.cov(x); x.squeeze()
np.linalg.matrix_rank(v); np.linalg.cond(x); np.linalg.slogdet(x); np.gradient(x); np.bincount(i, v)
np.allclose(x, y); np.array_equal(x, y); np.count_nonzero(m); np.isclose(x[0, 0], c); np.ptp(j)
np.where(x.sum() > 9, c, k); np.tensordot(x, y); np.copy(x.sum()); np.sum(x, out=x[0, 0, ...])
np.add(x, y, out=(o,)); np.divmod(x, y, x, y); np.modf(x, out=(y, None)); np.add(x.T, y, out=x)
np.power(x, c); np.power(j, k - 1); np.add(j.astype('u1'), k * 300); np.less(j.astype('u1'), -k)
np.clip(j.astype('u1'), -k, 300); np.where(m, j.astype('i1'), k * 300); np.floor_divide(j, k)
np.multiply(x.astype('f4'), np.float64(c)); np.add(x, 1, where=m, out=o); np.add(x, [[c]])
np.maximum.reduce(x, axis=()); np.maximum.reduce([x, y]); x.sum(where=m); x.max(initial=c)
x.mean(0, keepdims=True); x.var(ddof=k); x.sum(dtype=int); m.sum(0); np.dot(x, c); abs(j - 1)
np.take(x, i, mode='wrap'); np.take(x, k); np.choose(j, [x, c]); np.searchsorted(np.sort(v), c)
np.average(x, 0, v, True); np.unique(j, return_inverse=True); np.interp(c, np.sort(v), v); x[m]
x[i]; x[k, i]; x[i[0]]; x[x.argmax(0)[0]]; x[..., None][m]; np.fft.ifft(x, out=x.astype(complex))"""


def calls_in(table, first):
    for text in table.replace("\n", "; ").split("; "):
        yield Call(text, re.sub(r", out=\(?o(,\))?", "", text), first, NAMESPACE)


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_unusual_calls(ran, device):
    sweep = Sweep(ran, device)
    calls = sample([*calls_in(UNUSUAL, Layout((6, 6), "f8"))], 0.4 if device else 1)
    for call in calls:
        for number in range(amount(1, 5)):
            chance = random.Random(f"{call.text} {device} {number}")
            sweep.compare_between(call.text, call, chance, DTYPES)
    sweep.assert_no_differences()
    assert len(sweep.covered) >= 0.8 * len(calls)


# Few, and of one dtype, since each new kernel takes a while to compile.
ON_CUDA = """np.exp(x); np.maximum(x, y, out=o); np.add(x, v, x); np.where(m, x, c); x.sum(axis=0)
np.mean(x); x.argmax(-1); np.cumsum(x, 1); np.dot(x, y.T); np.sort(x); np.clip(x, 0.25, c)
x.astype(np.int32); x.T; x.reshape(-1); np.take(x, i, axis=1); np.diff(x); np.stack([x, y])
np.add.reduce(x); np.linalg.norm(x); np.fft.rfft(x); np.nonzero(m); np.copyto(x, y); np.i0(x)"""


def test_on_cuda(ran):
    require_gpu()
    sweep, first = Sweep(ran, "cuda:0"), Layout((5, 8), "f4")
    layouts = [*[first] * 4, *(Layout(shape, "f4") for shape in [(7, 6), (1, 6), (0, 6)])]
    calls = sample([*calls_in(ON_CUDA, first)], 0.5)
    for call in calls:
        function = between_deferred_work(call, random.Random(call.text))
        sweep.compare(call.text.partition("(")[0], call, function, sweep.jit(function), layouts)
    sweep.assert_no_differences()
    assert len(sweep.covered) >= 0.8 * len(calls)
    assert len(sweep.taken) >= 0.4 * len(calls)
