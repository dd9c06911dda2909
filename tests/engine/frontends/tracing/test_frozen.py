"""A trace freezes nothing that a plain call would find changed, and accepts what only looks so."""

import collections
import contextlib
import cProfile
import datetime
import functools
import io
import itertools
import logging
import os
import queue
import random
import sys
import time
import types
import uuid
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import anabranch as ab

X = np.array([1.0, -2.0, 3.0])
LOG = logging.getLogger(__name__)
RNG = np.random.default_rng()
STEPS = 0
REFUSAL = r"test_frozen.py:\d+: "


def noise():
    return RNG.normal(size=3)


def step():
    global STEPS
    STEPS += 1
    return STEPS


class Stateful:
    shared = 0

    def __init__(self):
        self.tail = np.zeros(3)
        self.count = 0
        self.last = None
        self.gain = 1.0
        self.window = collections.deque([1.0], maxlen=3)
        self.gains = [1.0] * 9
        self.nested = {"a": [{"n": 0}]}
        self.items = iter([1.0] * 9)
        self.cycle = itertools.cycle([1.0, 1.0, 2.0])
        self.ticks = itertools.count()
        self.source = (n // 5 for n in range(9))
        self.file = io.StringIO("1\n1\n2\n")
        self.queue = queue.Queue()
        self.queue.queue.extend([1, 1, 2])
        self.slots = Slotted()

    def rebinds(self, x):
        y, self.tail = x + self.tail, x * 0
        return y

    def starts_with_none(self, x):
        y = x if self.last is None else x - self.last
        self.last = x
        return y

    def keeps_a_number(self, x):
        self.gain *= 0.5
        return x * self.gain

    def warms_up(self, x):
        self.count += 1
        if self.count > 100:
            x = x * 2
        return x

    def decides_in_a_helper(self, x):
        self.count += 1
        return scaled(x, self.count % 50 == 0)

    def is_first(self, x):
        is_first, self.count = not self.count, 1
        return x * 0 if is_first else x

    def writes_in_place(self, x):
        self.tail += 1
        return x + self.tail

    def appends(self, x):
        self.window.append(x)
        return sum(self.window)

    def pops(self, x):
        return x * self.gains.pop()

    def nests(self, x):
        entry = self.nested["a"][0]
        entry["n"] += 1
        return x * (entry["n"] // 10)

    def in_its_class(self, x):
        type(self).shared += 1
        return x * self.shared

    def in_a_slot(self, x):
        self.slots.n += 1
        return x * self.slots.n

    def by_name(self, x):
        vars(self)["count"] += 1
        return x * vars(self)["count"]

    def in_a_global(self, x):
        return x * (step() // 1000)

    def in_a_default(self, x, seen=[]):  # noqa: B006
        seen.append(1)
        return x * len(seen)

    def iterates(self, x):
        return x * next(self.items)

    def cycles(self, x):
        return x * next(self.cycle)

    def counts(self, x):
        return x * (next(self.ticks) // 9)

    def generates(self, x):
        return x * next(self.source)

    def reads(self, x):
        return x * int(self.file.readline())

    def takes(self, x):
        return x * self.queue.get()

    def through_a_task(self, x):
        self.count += 1
        count = self.count
        return ab.task(lambda y: y * count)(x)

    def for_a_task(self, x):
        self.count += 1
        return ab.task(lambda y: y * self.count)(x)

    def resets(self, x):
        self.count += 1
        if self.count == 5:
            self._reset()
        return x * self.gain

    def _reset(self):
        self.gain = 0.0

    def in_a_branch(self, x):
        y = ab.cond(x[0] > 0, lambda: setattr(self, "count", 1), lambda: None)
        return y, self.count

    def in_a_loop(self, x):
        rate = [1.0]

        def body(y):
            rate[0] /= 2
            return y * rate[0]

        return ab.while_loop(lambda y: y[0] > 0.1, body, x)


class Slotted:
    __slots__ = ("n",)

    def __init__(self):
        self.n = 0


def scaled(x, twice):
    return x * 2 if twice else x


def methods_of(kind):
    return [name for name, item in vars(kind).items() if callable(item) and name[0] != "_"]


def assert_no_proxy(item):
    assert "<traced" not in repr(item)


@pytest.mark.parametrize("name", methods_of(Stateful))
def test_state_that_feeds_the_result_is_refused(name):
    owner = Stateful()
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*(ordered=True|carry it)"):
        ab.trace(getattr(owner, name), X)
    assert_no_proxy(vars(owner))


def test_state_is_found_in_arguments_and_without_source():
    def decay(holder, x):
        holder["gain"] /= 2
        return x * holder["gain"]

    namespace = {"n": 0}
    exec("def fn(x):\n global n\n n += 1\n return x * n", namespace)
    for fn in (functools.partial(decay, {"gain": 1.0}), namespace["fn"]):
        with pytest.raises(ab.GraphError, match="same state"):
            ab.trace(fn, X)
    with pytest.raises(ab.GraphError, match="same state"):
        ab.trace(lambda x, owner: owner.keeps_a_number(x), X, Stateful())
    with pytest.raises(ab.GraphError, match="same state"):
        ab.trace(lambda x, items: x * next(items), X, iter([1, 1, 2]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + noise(),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x + np.random.RandomState().rand(),
        lambda x: x + RNG.spawn(1)[0].random(),
        lambda x: x * 2 if random.random() < 1e-9 else x,
        lambda x: x + random.Random().random(),
        lambda x: x + random.SystemRandom().random(),
        lambda x: x + os.urandom(1)[0] // 255,
        lambda x: (x, uuid.uuid4().hex),
        lambda x: x + time.time(),
        lambda x: x if time.monotonic() > 0 else -x,
        lambda x: x * datetime.datetime.now().year,
        lambda x: (x, time.strftime("%Y")),
        lambda x: ab.cond(x[0] > 0, lambda: x + noise(), lambda: x),
    ],
)
def test_draws_and_clocks_are_refused(fn):
    with pytest.raises(ab.GraphError, match=REFUSAL + "(random|the clock).*ab.task"):
        ab.trace(fn, X)


@contextlib.contextmanager
def timed(times):
    start = time.perf_counter()
    try:
        yield
    finally:
        times.append(time.perf_counter() - start)


@functools.cache
def window(n):
    return np.hanning(int(n))


def gained(x, settings):
    return x * settings["gain"]


class Harmless:
    def __init__(self):
        self.calls = 0
        self.log = []
        self.cache = {}
        self.settings = {"gain": 2.0, "calls": 0}
        self.table = None
        self.spy = mock.MagicMock()
        self.double = mock.Mock(wraps=lambda x: x * 2)
        self.ids = itertools.count()
        self.stream = io.StringIO()

    def counts(self, x):
        self.calls += 1
        self.settings["calls"] += 1
        next(self.ids)
        settings = self.settings
        return gained(self.double(x), settings) * getattr(np, "pi")  # noqa: B009

    def logs(self, x):
        self.calls += 1
        if self.calls % 100 == 1:
            LOG.warning("call %d of %s, %s", self.calls, type(x).__name__, uuid.uuid4())
        if random.random() < 0.5:
            print(datetime.datetime.now(), x.shape, file=self.stream)
        self.log.append((self.calls, x.sum() * 2, {"x": [x]}))
        self.spy(x)
        return self.log.append(1) or x * 2

    def times(self, x):
        start = time.time()
        with timed(self.log):
            y = x * 2
        self.log.append(time.time() - start)
        return y

    def fills_caches(self, x):
        self.calls += 1
        n = x.shape[0]
        if n not in self.cache:
            self.cache[n] = np.arange(n)
        if self.table is None:
            self.table = np.random.default_rng(0).random(3)
        return ab.task(np.negative)(x * self.cache[n] + self.table + window(n))

    def in_blocks(self, x):
        def body(y):
            self.calls += 1
            return y / self.cache.setdefault("by", np.full(3, 2.0))

        return ab.while_loop(lambda y: y[0] > 0.1, body, x)

    def caches_a_traced_table(self, x):
        if self.table is None:
            self.table = np.asarray(X, like=x)
        self.settings["calls"] = self.settings.get("calls", 0) + 1
        return x * self.table * self.settings.get("gain")

    def keeps_the_last(self, x):
        self.last = x * 2
        return self.last + 1

    def seeds(self, x):
        random.seed(0)
        return x + random.random() + random.Random(1).random() + np.random.RandomState(2).rand()

    def handles_other_errors(self, x):
        try:
            y = x * self.cache["gain"] + 1
        except KeyError:
            y = x + 1
        try:
            y = y * 2
        except Exception:
            LOG.exception("failed")
            raise
        finally:
            self.calls += 1
        with contextlib.suppress(KeyError), np.errstate(all="ignore"):
            y = y / 2
        return y

    def tests_what_is_certain(self, x, bias=None):
        y = x if bias is None or x is None else x + bias
        return y if type(y) is dict or type(y) in (list, tuple) else ab.task(abs)(y)


@pytest.mark.parametrize("dynamic", [None, {"x": 0}])
@pytest.mark.parametrize("name", methods_of(Harmless))
def test_logs_counts_and_caches_are_accepted(name, dynamic):
    owner, plain = Harmless(), Harmless()
    graph = ab.trace(getattr(owner, name), X, dynamic=dynamic)
    assert owner.calls <= 1
    assert_no_proxy([vars(owner), owner.spy.mock_calls])
    for x in (X, X * 3):
        np.testing.assert_equal(ab.interpret(graph, x), getattr(plain, name)(x))


def test_a_refused_trace_puts_back_what_its_proxies_replaced():
    owner = Stateful()
    tail = owner.tail

    def fn(x):
        owner.tail = x
        owner.gains.append([x])
        return float(x[0])

    with pytest.raises(ab.GraphError):
        ab.trace(fn, X)
    assert owner.tail is tail
    assert owner.gains == [1.0] * 9


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except ValueError:
        pass


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is not None


@pytest.mark.parametrize("example", [np.eye(2), np.zeros((2, 2))])
@pytest.mark.parametrize("call", [np.linalg.cholesky, ab.task(np.linalg.inv), lambda a: float(a)])
def test_handlers_are_refused_whether_or_not_the_example_takes_them(call, example):
    def by_clause(a):
        try:
            return call(a)
        except KeyError:
            raise
        except (TypeError, ValueError):
            return a

    def by_bare_clause(a):
        try:
            return call(a)
        except:  # noqa: E722
            return a

    def by_manager(manager, a):
        with manager():
            return call(a)
        return a

    managers = (forgiving, Forgiving, lambda: contextlib.suppress(ValueError))
    for fn in [by_clause, by_bare_clause, *(functools.partial(by_manager, m) for m in managers)]:
        with pytest.raises(ab.GraphError, match=REFUSAL + ".*ab.task"):
            ab.trace(fn, example)


def test_checks_of_floating_point_errors_are_refused():
    @np.errstate(divide="raise")
    def by_errstate(x):
        return 1 / x

    def by_filter(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            return 1 / x

    for fn in (by_errstate, by_filter):
        with pytest.raises(ab.GraphError, match=REFUSAL + "np.errstate"):
            ab.trace(fn, X)


detect = ab.task(lambda x: x * 2 if x[0] > 0 else None)


def by_rebinding(x):
    hit = detect(x)
    if hit is None:
        hit = x
    return hit


@pytest.mark.parametrize(
    "fn",
    [
        by_rebinding,
        lambda x: x if detect(x) is None else -x,
        lambda x: hit if (hit := detect(x)) is not None else x,
        lambda x: [hit for hit in [detect(x)] if hit is not None],
        lambda x: (lambda found: found["hit"] is None)({"hit": detect(x)}),
        lambda x: (lambda found: None is found.hit)(types.SimpleNamespace(hit=detect(x))),
        lambda x: x if isinstance(detect(x), np.ndarray) else -x,
    ],
)
def test_a_test_of_a_tasks_result_is_guarded(engine, fn):
    program = engine.compile(ab.trace(fn, X))
    np.testing.assert_equal(program(X * 2), fn(X * 2))
    with pytest.raises(ab.InputError, match=r"traced, at .*test_frozen.py"):
        program(-X)
    with pytest.raises(ab.GraphError, match=REFUSAL):
        ab.trace(fn, -X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x if type(s) is float else -x,
        lambda x, s: x if type(x * 2) in (np.ndarray, list) else -x,
        lambda x, s: x if type(x).__name__ == "ndarray" else -x,
        lambda x, s: x if (s > 1) is True else -x,
        lambda x, s: x if ab.task(bool)(s) is True else -x,
        lambda x, s: x if isinstance(ab.task(dict)(a=x), dict) else -x,
    ],
)
def test_a_test_that_a_proxy_would_fail_is_refused(fn):
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*task"):
        ab.trace(fn, X, 2.0)


@dataclass
class Settings:
    gain: float


class Layer:
    def __init__(self):
        self.weights = np.ones(3)
        self.inner = [Settings(1.0)]
        self.calls = 0
        self.note = ""

    def __call__(self, x):
        self.calls += 1
        return x * self.weights * self.inner[0].gain


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weights.fill(2),
        lambda layer: setattr(layer, "weights", np.zeros(3)),
        lambda layer: setattr(layer.inner[0], "gain", 2.0),
    ],
)
def test_an_object_that_has_changed_is_refused(engine, change):
    layer = Layer()
    program = engine.compile(ab.trace(lambda x, layers: layers[0](x), X, [layer]))
    layer.note = "nothing reads this"
    np.testing.assert_equal(layer(X), program(X, [layer]))
    change(layer)
    with pytest.raises(ab.InputError, match=r"'layers'\[0\] has changed.*Trace again"):
        program(X, [layer])


def test_an_object_that_only_a_task_reads_may_change(engine):
    settings = Settings(1.0)
    scale = ab.task(lambda x, settings: x * settings.gain)
    program = engine.compile(ab.trace(lambda x, settings: scale(x, settings), X, settings))
    settings.gain = 2.0
    np.testing.assert_equal(program(X, settings), X * 2)


def test_what_a_task_writes_is_declared_for_it(engine):
    def fn(x):
        first, second = np.zeros_like(x), np.zeros_like(x)
        ab.task(np.copyto)(first, x + 1)
        ab.task(np.negative)(x, out=second)
        return first + 1, second + 1

    np.testing.assert_equal(engine.compile(ab.trace(fn, np.zeros(3)))(X), fn(X))
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*mutates"):
        ab.trace(lambda x: ab.task(np.copyto, pure=True)(x * 2, x), X)


def test_an_ordered_task_forgets_the_example(engine):
    def make():
        total, seen, rng = np.zeros(3), [], np.random.default_rng(0)

        def add(x):
            total[:] += x
            seen.append(x)
            return total * len(seen) + rng.random()

        task = ab.task(add, ordered=True)
        return lambda x: task(x) + task(x * 2)

    program, plain = engine.compile(ab.trace(make(), X)), make()
    for _ in range(2):
        np.testing.assert_equal(program(X), plain(X))
    items = iter([1, 2])
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*`items`.*returns="):
        ab.trace(lambda x: x * ab.task(lambda: next(items), ordered=True)(), X)


def test_an_ordered_method_forgets_the_example():
    class Total:
        value = 0.0

        @ab.task(ordered=True)
        def add(self, x):
            self.value += x.sum()
            return self.value

    total = Total()
    assert ab.interpret(ab.trace(lambda x: total.add(x), X), X) == 2
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*`value`.*Return it"):
        ab.trace(lambda x: total.add(x) + total.value, X)


def test_a_mask_squared_has_numpys_dtype():
    def fn(x):
        return (x > 0) ** 2, (x > 0) ** 3, (x[0] > 0) ** 2, x**2

    assert [y.dtype for y in ab.interpret(ab.trace(fn, X), X)] == [y.dtype for y in fn(X)]


def test_profilers_and_debuggers_are_put_back():
    before = sys.gettrace()
    with cProfile.Profile():
        profiler = sys.getprofile()
        ab.trace(by_rebinding, X)
        assert sys.getprofile() is profiler
    assert sys.gettrace() is before
