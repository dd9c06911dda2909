"""State that lies outside plain attributes, reaches the result by a side road, or is a task's."""

import array
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import gc
import hashlib
import io
import operator
import pickle
import queue
import random
import sys
import threading
import time
import types
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.frontends.tracing.state import ReachableState

X = np.array([1.0, -2.0, 3.0])
INPUTS = [X, X * 3, -X, X]
REFUSAL = r"test_hidden_state.py:\d+: "


def methods_of(kind):
    return [name for name, item in vars(kind).items() if callable(item) and name[0] != "_"]


def elsewhere(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def put(target, value):
    target[0] = value


def give_up():
    raise RuntimeError


def factor(x):
    return np.linalg.cholesky(np.diag(abs(x)))


@dataclasses.dataclass
class Stamped:
    at: float = dataclasses.field(default_factory=time.time)


class Frozen:
    def __init__(self):
        self.n = self.__private = 0
        self.weights = np.ones(3)
        self.local = threading.local()
        self.variable = contextvars.ContextVar("n", default=0)
        self.buffer = array.array("d", [0])
        self.cell = ctypes.c_int()
        self.hash = hashlib.sha256()
        self.event = threading.Event()
        self.queue = queue.SimpleQueue()
        self.turns = collections.OrderedDict(a=1, b=2)
        self.memo = functools.cache(lambda: [0])
        self.clock = functools.partial(time.monotonic)
        self.rng = random.Random()

    def _count(self):
        self.n += 1
        return self.n // 9  # A second call does not show it.

    def overwrites_after_reading(self, x):
        y = x * self.weights
        self.weights[:] = 2
        return y

    def in_a_pool(self, x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(self._count).result()

    def in_a_new_thread(self, x):
        found = []
        thread = threading.Thread(target=lambda out: out.append(self._count()), args=(found,))
        thread.start()
        thread.join()
        return x * found[0]

    def clock_of_a_thread(self, x):
        return x * elsewhere(time.perf_counter_ns)

    def in_a_thread_local(self, x):
        self.local.n = getattr(self.local, "n", 0) + 1
        return x * self.local.n

    def in_a_context(self, x):
        self.variable.set(self.variable.get() + 1)
        return x * self.variable.get()

    def in_buffers(self, x):
        self.buffer[0] += 1
        return x * (self.buffer[0] // 9)

    def in_ctypes(self, x):
        self.cell.value += 1
        return x * (self.cell.value // 9)

    def in_a_hash(self, x):
        self.hash.update(b"x")
        return x * self.hash.digest()[0]

    def in_an_event(self, x):
        was_set = self.event.is_set()
        self.event.set()
        return x * was_set

    def in_a_queue(self, x):
        self.queue.put(1)
        return x * (self.queue.qsize() // 9)

    def in_a_dicts_order(self, x):
        self.turns.move_to_end(key := next(iter(self.turns)))
        return x * self.turns[key]

    def behind_a_cache(self, x):
        self.memo()[0] += 1
        return x * self.memo()[0]

    def private(self, x):
        self.__private += 1
        return x * (self.__private // 9)

    def by_a_getter(self, x):
        self.n += 1
        return x * operator.attrgetter("n")(self)

    def asserts(self, x):
        assert self._count() == 0
        return x

    def raises_in_a_helper(self, x):
        if self._count():
            give_up()
        return x

    def exits(self, x):
        if self._count():
            sys.exit()
        return x

    def fills(self, x):
        y = x.copy()
        if self._count():
            y.fill(0)
        return y

    def by_an_argument(self, x):
        weights = np.zeros(3)
        put(weights, self._count())
        return x * weights

    def by_a_pattern(self, x):
        match self._count():
            case gain:
                return x * gain

    def numpys_clock(self, x):
        return x + np.datetime64("now").astype(float)

    def partial_clock(self, x):
        return x + self.clock()

    def stamped(self, x):
        return x + Stamped().at

    def shuffles(self, x):
        order = [0, 1, 2]
        self.rng.shuffle(order)
        return x[order]

    def in_a_returned_lazy(self, x):
        return ab.Lazy(lambda: x + self.rng.random())

    def seeded_for_a_loop(self, x):
        rng = np.random.default_rng(0)
        return ab.while_loop(lambda y: y[0] < 9, lambda y: y + 1 + rng.random(), x)

    def set_in_a_branch(self, x):
        found = {}
        ab.cond(x[0] > 2, lambda: found.update(gain=2.0), lambda: None)
        return x * found.get("gain", 1)

    def left_by_a_task(self, x):
        found = []
        ab.task(lambda y: found.append(y * 2))(x)
        return x + found[0]

    def text(self, x):
        return str(x.sum())

    def raises_again_sometimes(self, x):
        try:
            return factor(x)
        except np.linalg.LinAlgError:
            if self.n:
                raise
            return x

    def suppresses_on_a_stack(self, x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(ValueError))
            return factor(x)
        return x

    def catches_a_group(self, x):
        try:
            x = factor(x)
        except* ValueError:
            pass
        return x

    def numpy_swallows_the_refusal(self, x):
        return x * next(map(np.array_equal, [[x[0]]], [[1.0]]))

    def a_thread_swallows_the_refusal(self, x):
        with ThreadPoolExecutor(1) as pool:
            return x * (pool.submit(float, x[0]).exception() is None)


@pytest.mark.parametrize("name", methods_of(Frozen))
def test_what_would_be_frozen_is_refused(name):
    with pytest.raises(ab.GraphError, match=REFUSAL):
        ab.trace(getattr(Frozen(), name), X)


def test_a_finally_that_returns_is_refused():
    source, space = "def fn(x):\n try: x = factor(x)\n finally: return x", {**globals()}
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # From Python 3.14.
        exec(compile(source, __file__, "exec"), space)
    with pytest.raises(ab.GraphError, match=REFUSAL + "a handler"):
        ab.trace(space["fn"], X)


def test_an_item_that_is_compared_with_none_is_guarded():
    def fn(x):
        found, i = [ab.task(lambda y: y if y[0] > 0 else None)(x)], 0
        return x if found[i] is None else -x

    with pytest.raises(ab.InputError, match="is None"):
        ab.interpret(ab.trace(fn, X), -X)


def test_state_outside_python_is_refused(tmp_path):
    path = tmp_path / "calls"

    def fn(x):
        with path.open("a") as file:
            file.write("x")
        return x * path.stat().st_size

    with pytest.raises(ab.GraphError, match=REFUSAL + "a second call"):
        ab.trace(fn, X)


class Meter:
    count = sum = 0

    def record(self, value):
        self.count += 1
        self.sum += value


class Accepted:
    def __init__(self):
        self.meter, self.count = Meter(), 3
        self.n, self.last, self.cache = 0, None, {}
        self.file, self.log = io.StringIO("2"), io.StringIO()
        self.items = np.zeros(3)
        self.rng = np.random.default_rng(0)

    def shares_names_with_a_meter(self, x):
        self.meter.record(time.time())
        return x.sum() / self.count

    def counts_in_a_message(self, x):
        self.n += 1
        if x.ndim != 1:
            raise ValueError(f"call {self.n} got {x!r}")
        return np.add(x, 1, out=np.empty(3))

    def rewinds_a_file(self, x):
        self.file.seek(0)
        return x * int(self.file.read()), time.strftime("%Y", time.gmtime(0))

    def computes_on_a_thread(self, x):
        return x * elsewhere(lambda: np.arange(3))

    def _table(self):
        return self.cache.setdefault(3, np.arange(3.0))

    def shares_a_cache(self, x):
        y = ab.task(lambda y: y * self._table())(x)
        return ab.cond(y[1] > 0, lambda: y * self._table(), lambda: y) + self._table()

    def logs_in_a_task(self, x):
        ab.task(functools.partial(print, file=self.log), ordered=True)(x)
        return x

    def _difference(self, x):
        y, self.last = x if self.last is None else x - self.last, x
        return y

    def keeps_state_in_a_task(self, x):
        return ab.task(self._difference)(x) * ab.task(self._difference)(x * 2)

    def _add(self, x):
        self.items += x

    def shares_state_between_tasks(self, x):
        ab.task(self._add)(x)
        return ab.task(lambda: self.items.copy())()

    def draws_in_a_task(self, x):
        return x + ab.task(lambda: self.rng.random())()


@pytest.mark.parametrize("name", methods_of(Accepted))
def test_runs_give_what_plain_calls_give(engine, name):
    program, plain = engine.compile(ab.trace(getattr(Accepted(), name), X)), Accepted()
    for x in INPUTS:
        np.testing.assert_equal(program(x), getattr(plain, name)(x))


def test_a_function_that_prints_and_counts_is_called_once(capsys):
    calls = []
    ab.trace(lambda x: calls.append(1) or print("called") or x, X)
    assert (calls, capsys.readouterr().out) == ([1], "called\n")


def test_only_the_attributes_that_code_names_are_looked_into():
    owner = types.SimpleNamespace(gain=2.0, rest=[np.zeros(3)], other=np.zeros(3))

    def fn(x):
        return x * owner.gain + owner.other

    state = ReachableState()
    state.add(fn)
    state.add_code(fn.__code__, fn.__globals__)
    assert state.has_met(owner.other)
    assert not state.has_met(owner.rest)


def test_a_built_in_keeps_no_proxy():
    kept = []
    ab.trace(kept.append, X)
    assert [type(item) for item in kept] == [np.ndarray]


def test_a_pure_task_that_draws_is_not_merged(engine):
    rng = np.random.default_rng()
    noisy = ab.task(lambda x: x + rng.random(), pure=True)
    assert engine.compile(ab.trace(lambda x: noisy(x) - noisy(x), X))(X).all()


def test_a_task_whose_example_cannot_be_undone_is_refused():
    items, packer = iter(range(9)), zlib.compressobj()
    reads = ab.task(lambda x: next(items))
    packs = ab.task(lambda x: packer.compress(x.tobytes()), ordered=True)
    for task in (reads, packs):
        with pytest.raises(ab.GraphError, match=REFUSAL + ".*returns="):
            ab.trace(task, X)


def test_an_ordered_task_forgets_the_example_on_a_device(engine):
    total = ab.to_device(np.zeros(3), "sim:0")

    @ab.task(device="sim:0", ordered=True)
    def add(x):
        total[...] += x
        return total * 1

    np.testing.assert_equal(ab.to_host(engine.compile(ab.trace(add, X))(X)), X)


def limit(y):
    if y.max() > 5:
        y[1:] = 0


def limit_in_a_helper(y):
    limit(y.reshape(-1))


def copy_and_write(y, in_place=False):
    if in_place:
        y *= 2
    y = y.copy()
    y[0] = 1


@pytest.mark.parametrize(
    ("task", "writes"),
    [
        (ab.task(limit), True),
        (ab.task(limit_in_a_helper), True),
        (ab.task(lambda y: np.minimum(y, 5, out=y)), True),
        (ab.task(lambda y: y.fill(0) or 1, returns=1), True),
        (ab.task(lambda y: operator.setitem(y, ..., 0), device="sim:0"), True),
        (ab.task(copy_and_write), False),
    ],
)
def test_a_write_that_the_example_does_not_show_is_declared(engine, task, writes):
    def fn(x):
        y = x * 2
        task(y)
        return y + 1

    graph = ab.trace(fn, X / 2)
    assert ("mutates" in str(graph)) == writes
    np.testing.assert_equal(ab.to_host(engine.compile(graph)(X * 3)), fn(X * 3))


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_errstate_that_silences_holds_in_each_run(engine, size):
    def quiet(x):
        with np.errstate(divide="ignore"):
            return np.tanh(1 / x + 1) * 2

    x = np.zeros(size)
    graph = ab.trace(quiet, x)
    twins = [graph, pickle.loads(pickle.dumps(graph)), ab.parse(str(ab.trace(quiet, x)))]
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        for run in [functools.partial(ab.interpret, graph), *map(engine.compile, twins)]:
            np.testing.assert_equal(run(x), quiet(x))
        with pytest.raises(FloatingPointError):
            engine.compile(ab.trace(lambda x: quiet(x) + 1 / x, x))(x)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_array_of_a_passed_object_is_compared_exactly(engine, order):
    layer = types.SimpleNamespace(weights=np.zeros((3, 10_000), order=order))
    program = engine.compile(ab.trace(lambda x, layer: x @ layer.weights, X, layer))
    assert not program(X, layer).any()
    layer.weights[2, 777] = -0.0
    with pytest.raises(ab.InputError, match="has changed"):
        program(X, layer)


def test_what_the_collector_calls_back_is_not_the_functions_doing(engine):
    def doubled(x):
        gc.collect(0)
        return x * 2

    library = {"count": 0}
    exec("def on_collection(phase, details):\n global count\n count = count + 1", library)
    gc.callbacks.append(library["on_collection"])
    try:
        graph = ab.trace(lambda x: ab.cond(x[0] > 0, doubled, abs, x), X)
    finally:
        gc.callbacks.remove(library["on_collection"])
    assert library["count"] and engine.compile(graph)(X).tolist() == [2, -4, 6]
