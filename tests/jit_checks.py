"""Comparing an `ab.jit` function with the plain one, and making it defer whatever it costs."""

import contextlib
import dataclasses
import itertools
import traceback
import types
import warnings

import numpy as np

from anabranch.engine.jit import context, decorator, fast_paths, functions
from anabranch.engine.jit.context import Context
from anabranch.engine.jit.programs import RegionProgram
from anabranch.engine.jit.timing import Timing

CALLS = 4  # A region is timed in one, may be cut in the next, and its parts are timed in a third.


def as_ours(function):
    """An error that passes through a frame of other code is taken for a signal handler's."""
    names = function.__globals__ | {"__name__": "anabranch"}
    return types.FunctionType(function.__code__, names, closure=function.__closure__)


def always_defer(monkeypatch):
    """Each region gets a program after its first plain run. Returns the list of programs run."""
    ran, run = [], RegionProgram.run

    def noting(program, *args):
        results = run(program, *args)
        ran.append(program)
        return results

    for name in ("LEAST_SECONDS", "LEAST_SIZE", "_SURE_SECONDS", "_BRANCH_SECONDS"):
        monkeypatch.setattr(fast_paths, name, 0)
    monkeypatch.setattr(context, "_START_AFTER_SECONDS", 0)
    for module in (decorator, functions):
        monkeypatch.setattr(module, "LEAST_SECONDS", 0)
    monkeypatch.setattr(decorator, "_CALLS_PER_PROBE", 0)
    monkeypatch.setattr(Timing, "prefers_program", lambda timing, may_gain: True)
    monkeypatch.setattr(Context, "may_spend", lambda *_: True)
    monkeypatch.setattr(RegionProgram, "run", as_ours(noting))
    return ran


@contextlib.contextmanager
def default_warnings():
    """As outside the tests, where no filter asks for NumPy's warnings. Those that come are lost."""
    with warnings.catch_warnings(record=True):
        warnings.resetwarnings()
        yield


@dataclasses.dataclass
class Failure:
    kind: type
    text: str
    line: int


def outcome(function, args):
    try:
        return function(*args)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if "anabranch" not in f.filename and f.filename != __file__]
        return Failure(type(error), str(error), own[-1].lineno if own else 0)


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(value, "__dict__") and not isinstance(value, np.ndarray | Failure | type):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        return [type(value), len(value), *itertools.chain(*map(leaves, value))]
    return [value]


def aliases(items):
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    return [(a is b, np.shares_memory(a, b)) for a, b in itertools.combinations(arrays, 2)]


def assert_same(got, expected):
    """Values, types, dtypes and which arrays share memory."""
    got, expected = leaves(got), leaves(expected)
    assert list(map(type, got)) == list(map(type, expected)), (got, expected)
    for one, other in zip(got, expected, strict=True):
        if not isinstance(other, np.ndarray | np.generic | float):
            assert one == other
        elif np.asarray(other).dtype.kind in "fc":
            tolerance = min(2000 * np.finfo(np.asarray(other).dtype).eps, 0.02)
            finite = np.abs(np.asarray(other)[np.isfinite(other)])
            scale = float(finite.max(initial=1))
            np.testing.assert_allclose(one, other, tolerance, tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(one, other, strict=True)
    assert aliases(got) == aliases(expected)


def assert_like_plain(jitted, make_args, calls=CALLS):
    """`make_args(rng)` is called twice with equal generators, so the arguments may alias."""
    for seed in range(calls):
        ours, theirs = (make_args(np.random.default_rng(seed)) for _ in range(2))
        expected = outcome(jitted.__wrapped__, theirs)
        assert_same([outcome(jitted, ours), ours], [expected, theirs])
