"""Python's own constructs mean under `ab.jit` what they mean without it."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import sys
import types
import warnings
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.jit import programs
from tests.jit_checks import CALLS, as_ours, assert_like_plain, assert_same

Pair = collections.namedtuple("Pair", "scale shift")
TABLE = np.arange(10.0)


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float = 0.5


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs) * 2 + 1

    return wrapper


@doubled
def decorated(x, *, by=3):
    return x * by - 1


class Base:
    def apply(self, x):
        return x * 2 - 1


class Layer(Base):
    def __init__(self):
        self.__weight = 3.0

    def apply(self, x):
        return super().apply(x + 1) * self.__weight + x

    def __call__(self, x):
        return self.apply(x * x + 1)


def comprehensions(a, b):
    scale = a * 2 + 1
    rows = [row * 2 + scale[0] for row in b if row.sum() > 1]
    return rows, {i: a * i + b for i in range(2)}, sum(a * i - b for i in range(3))


def closures(a, b):
    total = a * 0

    def add(x):
        nonlocal total
        total = total + x * 2

    add(b - 1)
    add(a * b + 1)
    return total, (lambda x: x * total + 1)(b)


def callables(a, b):
    return decorated(a + b), decorated(a, by=2), Layer()(a), functools.partial(decorated, by=4)(b)


def containers(a, b):
    pair, table, settings = Pair(2.0, a), {"w": b, 3: [a, b]}, Settings()
    space = types.SimpleNamespace(x=a)
    return pair.shift * pair.scale + table["w"] * table[3][-1] - settings.rate * space.x


def walrus_and_chains(a, b):
    x = y = (z := a * 2) + b
    x += 1
    p, q = z * y, 0 < a.max() - 1 < b.max() + 5
    return x, y, p, q


def handler_sees_earlier_values(a, b):
    x = y = None
    try:
        x = a * 2 + 1
        y = x[:2] + b[:3]
    except ValueError as error:
        return x, y, str(error)
    return None


def finally_and_suppress(a, b):
    x = a
    with contextlib.suppress(IndexError):
        x = a * b + 1
        x = x * b[100]
    try:
        return x * 2 - b
    finally:
        a[...] = x * 3 + 1


def an_error_comes_before_a_later_store(a, b):
    unused = a[:2] + b[:3]  # noqa: F841
    a[...] = b * 2 + 1


def a_store_comes_before_a_later_error(a, b):
    a += b * 2
    return a[:2] + b[:3]


def a_name_is_unbound(a, b):
    if a.size < 0:
        late = 1
    x = a * 2
    return x + late


def deleted(a, b):
    t = a * 2
    u = t + b
    del t
    return u * u


def reads_its_frame(a, b):
    t = a * 2
    u = t + b
    return u, eval("t")


def _look_up():
    return sys._getframe(1).f_locals["t"]


def has_its_frame_read(a, b):
    t = a * 2
    u = t + b
    return u, _look_up()


def sees_real_arrays(a, b):
    t = a * 2 + b
    return type(t) is np.ndarray, t.flags.owndata, memoryview(t).nbytes, t.tolist()


def views_of_results(a, b):
    t = a * 2 + b
    v, w, x = t[1:], t.T, t.reshape(-1)
    v[0] = 7
    return t, v, w, x, a[1:], a[1:], a.astype(float, copy=False), np.real(a.T), np.real(a.T)


def updates_through_a_call(a, b):
    same = a.astype(float, copy=False)
    same += b * 2
    return a[0] * 2 + same


def a_positional_out(a, b):
    np.add(a * 2, b, a)
    np.clip(a * 2, 0, 1, a)
    return a[0, 0] * 2 + a


def other_types(a, b):
    masked = np.ma.masked_less(a, 0.5)
    return (masked * 2 + b).filled(0), [1] * 2 + [3], "a" * 2 + "b", a.astype(object) * 2 + 1


def a_table(a, b):
    return TABLE[(a * 9).astype(int)] * 2 + np.asarray([1, 2, 3, 4]) * b


def single_values(a, b):
    total = same = (a * 2).sum()
    total += 1
    whole = np.where(a.sum() > 0, a.max(), 2.0)
    return total, same, whole, ~np.allclose(a * 2, b), np.squeeze(a[:1] * 2 + b[:1]).ndim


class Constants:
    rate = 0.5


def class_attributes_and_generator_expressions(a, b):
    return sum(a * k + b * Constants.rate for k in range(3)), (a + b).dtype


def _slope(f, h=0.5, *, axis=0):
    middle = f[2:] - f[:-2]
    return middle / (2 * h) + TABLE[axis]


def small_functions(a, b):
    return _slope(a) * b[1:-1] + _slope(h=2, f=b * a, axis=1), Base().apply(a) + 1


def a_match(a, b):
    match (a * 2).shape, b.sum() > 0:
        case (rows, _), np.True_:
            return a * rows + b
    return None


FUNCTIONS = [
    *(comprehensions, closures, callables, containers, walrus_and_chains, a_match, a_table),
    *(handler_sees_earlier_values, finally_and_suppress, a_store_comes_before_a_later_error),
    *(deleted, reads_its_frame, has_its_frame_read, sees_real_arrays, views_of_results),
    *(updates_through_a_call, a_positional_out, single_values, small_functions),
    class_attributes_and_generator_expressions,
]


def two_arrays(rng):
    return rng.random((5, 4)), rng.random((5, 4))


@pytest.mark.parametrize("device", [None, "sim:0"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_gives_the_plain_results(ran, function, device):
    assert_like_plain(ab.jit(function, device=device), two_arrays)
    assert ran


@pytest.mark.parametrize("device", [None, "sim:0"])
@pytest.mark.parametrize(
    "function", [an_error_comes_before_a_later_store, a_name_is_unbound, other_types]
)
def test_so_does_what_cannot_be_deferred(ran, function, device):
    assert_like_plain(ab.jit(function, device=device), two_arrays)


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_an_error_that_only_later_data_has_comes_at_its_line_and_before_the_store(ran, device):
    def gather(out, table, ids, other):
        picked = table[ids] * 2
        out[...] = picked + other

    def arguments(rng):
        calls.append(None)
        number = (len(calls) - 1) // 2
        ids = np.array([0, 1, 99 if number == 4 else 2])
        out = np.zeros(3)
        out.flags.writeable = number != 6
        return out, rng.random(5), ids, np.ones(4 if number == 5 else 3)

    calls = []
    assert_like_plain(ab.jit(gather, device=device), arguments, calls=8)
    assert ran


def test_other_dtypes_ranks_and_classes_each_get_their_own_answer(ran):
    scaled = ab.jit(lambda x, k: (x * k + 1) ** k)
    arrays = [np.arange(6, dtype=dtype) for dtype in (float, np.float32, np.int8, complex)]
    arrays += [np.ones((2, 3)), np.array(2.0), np.float32(2), 3, np.ma.arange(3), np.ones(3, bool)]
    for x in arrays:
        for k in (2, 0.5, True, np.float32(2), np.int64(3)):
            for _ in range(2):
                assert_same(scaled(x, k), scaled.__wrapped__(x, k))
    assert ran


@pytest.mark.parametrize("exponent", [2, -1, 0.5, 3])
def test_a_complex_power_is_the_function_that_the_operator_picks(ran, exponent):
    z = np.random.default_rng(0).random(200).view(complex)
    jitted = ab.jit(lambda z: z**exponent)
    assert jitted(z).tobytes() == jitted(z).tobytes() and ran


def test_a_name_that_is_rebound_gives_the_new_function(ran):
    def apply(x):
        return function(x * 2) + 1

    jitted, x = ab.jit(apply), np.arange(4.0)
    for function in (np.exp, np.sin, lambda v: v[::-1], np.exp):  # noqa: B007
        for _ in range(CALLS):
            assert_same(jitted(x), apply(x))
    assert ran


def test_fusion_crosses_small_functions_which_may_change_at_any_time(ran, monkeypatch):
    class Rod:
        def gradient(self, u):
            return _slope(u) * self.scale

        def flux(self, u):
            return self.gradient(u) * u[1:-1] + 1

    rod, x = Rod(), np.arange(9.0) ** 2
    rod.scale, jitted = 2.0, ab.jit(rod.flux)

    def check():
        for _ in range(CALLS):
            assert_same(jitted(x), rod.flux(x))

    check()
    assert {name for program in ran for name in program.fused} == {
        "subtract+divide+add+multiply+multiply+add"
    }
    monkeypatch.setattr(_slope, "__defaults__", (4.0,))
    monkeypatch.setitem(globals(), "TABLE", TABLE + 5)
    check()
    monkeypatch.setitem(globals(), "_slope", lambda u: u[2:] * 3)
    check()
    rod.gradient = lambda u: -u[2:]
    check()


def test_a_comprehension_is_fused_inside(ran):
    jitted = ab.jit(
        lambda a: [a * k + Constants.rate for k in range(3)] + [*(a * a - 1 for _ in "ab")]
    )
    jitted(np.ones(3))
    assert {name for program in ran for name in program.fused} == {
        "multiply+add",
        "multiply+subtract",
    }


def test_a_ufunc_of_python_code_is_called_once(ran):
    calls = []
    count = np.frompyfunc(lambda x: calls.append(x) or len(calls), 1, 1)
    jitted = ab.jit(lambda a, t: a * count(t) + 1)
    assert [jitted(np.ones(1), 0.5)[0] for _ in range(3)] == [2, 3, 4]


def test_work_whose_result_is_not_read_still_raises(ran):
    jitted = ab.jit(lambda a, b: ((a + b).dtype, a * 2 + 1))
    sizes = iter([3] * 2 * CALLS + [4, 4])
    assert_like_plain(jitted, lambda rng: (np.ones(3), np.ones(next(sizes))), CALLS + 1)
    assert ran


@pytest.mark.parametrize("device", [None, "sim:0"])
@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_an_error_that_comes_after_a_store_is_raised_and_the_store_is_made_once(
    ran, monkeypatch, device, error
):
    def add(a, b):
        a += b * 2

    def interrupted(*args):
        """As by a signal's handler, or by the engine's own lack of memory."""
        run(*args)
        raise error

    jitted, a, run = ab.jit(add, device=device), np.zeros(3), programs.run_inline
    jitted(np.zeros(3), np.ones(3))
    monkeypatch.setattr(
        programs, "run_inline", as_ours(interrupted) if error is MemoryError else interrupted
    )
    with pytest.raises(error):
        jitted(a, np.ones(3))
    assert a.max() <= 2


def test_a_property_runs_once_and_in_its_turn(ran):
    class Source:
        reads = 0

        @property
        def bump(self):
            self.reads += 1
            x[0] += 1
            return 2.0

    x, source = np.zeros(3), Source()
    jitted = ab.jit(lambda: x * 2 + 1 + source.bump * x)
    for reads in range(1, 6):
        assert jitted()[0] == 2 * (reads - 1) + 1 + 2 * reads
        assert source.reads == reads
    assert ran


def test_a_generator_and_a_coroutine_go_on_with_fast_paths(ran):
    def steps(x):
        for _ in range(3):
            x = x * 2 + 1
            yield x

    async def later(x):
        return x * 2 + 1

    assert_same(list(ab.jit(steps)(np.ones(3))), list(steps(np.ones(3))))
    assert len(ran) == 2
    jitted = ab.jit(later)
    assert inspect.iscoroutinefunction(jitted)
    for _ in range(2):
        with pytest.raises(StopIteration) as stop:
            jitted(np.ones(3)).send(None)
        assert stop.value.value.tolist() == [3, 3, 3]
    assert len(ran) == 3


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_errstate_and_filters_report_at_the_users_line(ran, device):
    def update(u, d):
        t = u * 2
        u += t / d

    jitted, line = ab.jit(update, device=device), update.__code__.co_firstlineno + 2
    for _ in range(CALLS):
        jitted(np.ones(3), np.ones(3))
    u, zeros = np.ones(3), np.zeros(3)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="in divide"):
        jitted(u, zeros)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        jitted(u, zeros)
    assert u.tolist() == [1, 1, 1]
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        jitted(u, zeros)
    assert [(item.filename, item.lineno) for item in caught] == [(__file__, line)]


def test_an_update_that_raises_after_its_write_is_made_once(ran):
    def update(u, step):
        u += step * 1

    jitted, step = ab.jit(update), np.array([1, 1e308])
    with np.errstate(over="raise"):
        for _ in range(CALLS):
            jitted(np.zeros(2), step)
        assert ran
        u = np.array([1, 1e308])
        with pytest.raises(FloatingPointError):
            jitted(u, step)
    assert u.tolist() == [2, np.inf]


class Model:
    weight = 2.0

    @ab.jit
    def method(self, x: np.ndarray, shift: float = 1.0) -> np.ndarray:
        """Scale and shift."""
        return x * self.weight + shift

    @ab.jit
    @staticmethod
    def static(x):
        return x * 2 + 1

    @classmethod
    @ab.jit
    def of_class(cls, x):
        return x * cls.weight + 1


@ab.jit
def at_top_level(x):
    return x * 2 + 1


def test_methods_bind_and_keep_their_signature(ran):
    model, x = Model(), np.ones(2)
    for method in (
        model.method,
        model.static,
        Model.of_class,
        functools.partial(Model.method, model),
    ):
        assert [method(x).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert model.method.submit(x, shift=2).result().tolist() == [4, 4]
    assert list(inspect.signature(model.method).parameters) == ["x", "shift"]
    assert (Model.method.__doc__, Model.method.__name__) == ("Scale and shift.", "method")
    assert "fused" in model.method.explain() and ran
    assert model.method in {model.method} and model.method != Model().method


def test_it_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(at_top_level)) is at_top_level is copy.deepcopy(at_top_level)
    for jitted in (ab.jit(decorated), ab.jit(Model().method), Model().method):
        assert_same(pickle.loads(pickle.dumps(jitted))(np.ones(2)), jitted(np.ones(2)))


def test_it_is_a_plain_call_inside_a_trace(engine):
    program = engine.compile(ab.trace(lambda x: at_top_level(x) + 1, np.ones(2)))
    assert program(np.full(2, 3.0)).tolist() == [8, 8]


def test_what_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="needs a function, got 3"):
        ab.jit(3)
    with pytest.raises(TypeError, match="must be an Engine"):
        ab.jit(abs, "cuda:0")
    assert ab.jit(np.sqrt)(4.0) == 2


def test_nothing_keeps_the_function_or_its_arrays_alive(ran):
    def make():
        weights = np.ones(3)

        class Local:
            shift = 1.0

            @ab.jit
            def apply(self, x):
                return x * weights + self.shift

        return Local(), weakref.ref(weights)

    model, weights = make()
    x = np.ones(3)
    for _ in range(CALLS):
        result = weakref.ref(model.apply(x))
    x = weakref.ref(x)
    assert ran and x() is None and result() is None
    del model
    gc.collect()
    assert weights() is None
