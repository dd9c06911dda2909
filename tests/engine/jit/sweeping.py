"""Putting a call between deferred operations, and comparing with the plain function many times."""

import contextlib
import dataclasses
import random
import re
import traceback
import warnings

import numpy as np

import anabranch as ab
from anabranch.engine.kernels.numba.kernel_cache import KernelCache
from tests.engine.jit.sweep_calls import variables_in
from tests.jit_checks import CALLS, aliases, assert_same, leaves
from tests.stress.harness import amount

_FOR_ANY_RESULT = [
    "r = {call}; return r, t + 1, x * 3",
    "r = {call}; return r, t + 1, {variables}",
    "r = {call}; s = {call}; return r, s, t + x",
    "r = {call}; x *= x; return r, t + x",
    "{call}; return t + 1, {variables}",
]
_FOR_AN_ARRAY = [
    "r = {call}; r[...] = 1; return t + 1, {variables}",
    "r = {call}; s = {call}; s[..., :1] = 0; return r + s, t + x",
]
_FOR_ARITHMETIC = [
    "r = {call}; s = r; r *= r; return r, s, r.dtype, t + 1, {variables}",
    "r = {call}; return r * 2 + 1, r.shape, r.ndim, r.dtype, t + 1",
    "r = {call} * 2; return r.sum() + r.size, r.ndim, r.dtype, t + 1",
    "r = {call}; s = r * 2; x[...] = 1; return s, r * 3, r.shape, t + 1",
]
_FOR_A_SEQUENCE = ["r, *s = {call}; return r * 2, s, t + 1", "r = {call}; return r[-1] * 2, t + 1"]
# These are exact, so a function with a step in it gets the very same values.
_DEFERRED = {"b": "~{}", "i": "{} // 2", "u": "{} // 2", "f": "{} * 0.5 + 0.25", "c": "{} * 0.5"}


def build_no_kernels(monkeypatch):
    """Each would take a second. Fused loops then run by NumPy, as they do until a kernel comes."""
    monkeypatch.setattr(KernelCache, "_request", lambda cache, handle: None)


def sample(items, share):
    """All of them in the long form."""
    return random.Random(0).sample(items, round(len(items) * amount(share, 1)))


def define(call, lines, **more):
    names = dict.fromkeys(["x", *variables_in(call.text)])
    source = "\n    ".join([f"def f({', '.join(names)}):", *lines])
    namespace = call.namespace | more | {"__name__": "swept"}
    exec(compile(source, "<swept>", "exec"), namespace)
    namespace["f"].source = source
    return namespace["f"]


def between_deferred_work(call, chance):
    """A function that makes the call on some of its own arguments and some deferred values."""
    result, forms = None, _FOR_ANY_RESULT
    with contextlib.suppress(Exception):
        result = call.result()
    if isinstance(result, np.ndarray | np.generic):
        forms = forms + _FOR_ARITHMETIC + _FOR_AN_ARRAY * (result.ndim > 0)
    elif isinstance(result, tuple | list) and result and isinstance(result[0], np.ndarray):
        forms = forms + _FOR_A_SEQUENCE
    arrays = {n: a for n, a in call.arguments(call.layout, 0).items() if type(a) is np.ndarray}
    lines = ["t = x * 2 + 1"]
    for name, array in arrays.items():
        if array.dtype.kind in _DEFERRED and chance.random() < 0.6:
            lines.append(f"{name} = {_DEFERRED[array.dtype.kind].format(name)}")
    form = chance.choice(forms).format(call=call.text, variables=", ".join(arrays))
    return define(call, [*lines, *form.split("; ")])


def changing_layouts(first, chance, dtypes):
    """The first until a program has run. That program then meets what it was not recorded for."""
    shape, like = first.shape, lambda **changes: dataclasses.replace(first, **changes)
    axis = chance.randrange(len(shape) or 1)

    def with_size(size):
        return like(shape=tuple(size if place == axis else n for place, n in enumerate(shape)))

    return [
        *[first] * CALLS,
        like(shape=tuple(n + 2 for n in shape), order=chance.choice(["F", "strided"])),
        with_size(chance.choice([2, 3, 4])),
        with_size(1),
        like(shape=(1,) * len(shape)),
        with_size(0),
        like(oddity="edges"),
        like(oddity=chance.choice(["aliased", "read-only"])),
        *[chance.choice([like(dtype=chance.choice(dtypes)), like(shape=shape[1:])])] * 2,
    ]


@contextlib.contextmanager
def warnings_as_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def _outcome(function, arguments, context):
    """The result or the error, and the arguments as the call has left them."""
    try:
        with context():
            return [function(**arguments), arguments]
    except Exception as error:
        places = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
        lines = [place for place in places if "anabranch" not in place[0]]
        return [f"{type(error)}: {re.sub('0x[0-9a-f]+', '', str(error))} at {lines}", arguments]


def _exactly(item):
    if isinstance(item, np.ndarray | np.generic | float | complex):
        array = np.asarray(item)
        return type(item), array.dtype, array.shape, array.tobytes()
    return type(item), item.tobytes() if isinstance(item, memoryview) else item


def _flags(items, has_order):
    flags = [item.flags for item in items if isinstance(item, np.ndarray)]
    return [
        (f.writeable, has_order and f.c_contiguous, has_order and f.f_contiguous) for f in flags
    ]


def _assert_alike(got, expected, has_order):
    ours, theirs = leaves(got), leaves(expected)
    if [*map(_exactly, ours)] == [*map(_exactly, theirs)]:  # It saves most of the time.
        assert aliases(ours) == aliases(theirs), "other arrays share memory"
    else:
        assert_same(got, expected)
    one, other = _flags(ours, has_order), _flags(theirs, has_order)
    assert one == other, f"the flags (writeable, C, F) are {one}, and not {other}"


def is_repeatable(call):
    """False where a result is random, or is an object that equals no other, as an iterator."""
    try:
        _assert_alike(call.result(), call.result(), True)
    except Exception:
        return False
    return True


class Sweep:
    """It goes on after a difference, so that one run shows them all."""

    def __init__(self, ran, device=None):
        self.ran, self.device = ran, device
        self.differences = []
        self.count = 0
        self.covered = set()  # The functions in or around which a program has run.
        self.taken = set()  # Those that were themselves part of a program.

    def jit(self, function):
        return ab.jit(function, device=self.device)

    def compare(self, name, call, plain, jitted, layouts):
        """Two more calls ask to hear of floating-point errors and of warnings."""
        edges = next((layout for layout in layouts if layout.oddity == "edges"), call.layout)
        rounds = [(layout, contextlib.nullcontext) for layout in layouts]
        rounds += [(edges, lambda: np.errstate(all="raise")), (edges, warnings_as_errors)]
        self.ran.clear()
        self.count += 1
        for seed, (layout, context) in enumerate(rounds):
            expected = _outcome(plain, call.arguments(layout, seed), context)
            got = _outcome(jitted, call.arguments(layout, seed), context)
            try:
                _assert_alike(got, expected, has_order=self.device is None)
            except AssertionError as error:
                where = f"call {seed + 1} of {len(rounds)}, {layout}, after {call.layout}"
                texts = [f"{outcome[0]!r:.300}" for outcome in (got, expected)]
                self.differences.append(
                    "\n".join([plain.source, where, f"{error!s:.300}", *texts, ""])
                )
                break
        work = {part for p in self.ran for part in re.split(r"\W", " ".join(p.fused + p.unfused))}
        self.covered |= {name} if self.ran else set()
        self.taken |= {name} if name.rpartition(".")[2] in work else set()

    def compare_between(self, name, call, chance, dtypes):
        function = between_deferred_work(call, chance)
        layouts = changing_layouts(call.layout, chance, dtypes)
        self.compare(name, call, function, self.jit(function), layouts)

    def assert_no_differences(self):
        if self.differences:
            raise AssertionError("\n".join([f"{len(self.differences)} differ", *self.differences]))
