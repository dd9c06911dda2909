"""What the example does not show: later failures, warnings, other results of tasks, and writes."""

import collections
import concurrent.futures
import contextlib
import copy
import functools
import heapq
import io
import itertools
import logging
import pickle
import queue
import threading
import types
import warnings

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.warning_filters import IGNORE_ALL, filtered

X = np.array([1.0, -2.0, 3.0])
REFUSAL = r"test_unseen.py:\d+: "


def dropping(items, x):
    next(items)
    return x


def returning_early(items, x):
    try:
        next(items)
    except StopIteration:
        return -x
    return x


def skipping_the_rest(items, x):
    with contextlib.suppress(StopIteration):
        next(items)
        x = x * 2
    return x


def passing(items, x):
    try:  # noqa: SIM105
        next(items)
    except StopIteration:
        pass
    next(items, None)
    return x


def forever():
    while True:
        yield from range(2)


@pytest.mark.parametrize("fn", [dropping, returning_early, skipping_the_rest])
@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(9)),
        lambda: (n for n in [1] * 9),
        lambda: itertools.islice(itertools.count(), 9),
        lambda: io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"a\n" * 9))),
    ],
)
def test_an_iterator_that_will_run_out_is_refused(fn, make):
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*`items`.*ordered=True"):
        ab.trace(fn, make(), X)
    with pytest.raises(ab.GraphError, match=REFUSAL):
        ab.trace(functools.partial(fn, make()), X)
    np.testing.assert_equal(ab.interpret(ab.trace(passing, make(), X), x=X), X)


@pytest.mark.parametrize(
    "make",
    [itertools.count, lambda: itertools.cycle("abc"), forever, lambda: enumerate(forever())],
)
def test_an_endless_iterator_may_be_advanced(make):
    np.testing.assert_equal(ab.interpret(ab.trace(dropping, make(), X), x=X), X)


def test_a_container_that_will_run_out_is_refused():
    tokens, turns = [1] * 9, collections.deque([1] * 9)

    def pops(x):
        tokens.pop()
        return x

    def pops_a_heap(x):
        heapq.heappop(tokens)
        return x

    def in_a_loop(x):
        items = iter(range(3))
        return ab.while_loop(lambda y: y[0] < 9, lambda y: dropping(items, y) + 1, x)

    def looks_first(x):
        if turns:
            turns.popleft()
        return x

    for fn in (pops, pops_a_heap, in_a_loop):
        with pytest.raises(ab.GraphError, match=REFUSAL):
            ab.trace(fn, X)
    np.testing.assert_equal(ab.interpret(ab.trace(looks_first, X), X), X)


def noisy(x):
    return np.log(x) * 2 + np.nanmean(x * np.nan)


def ignoring(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return noisy(x)


def ignoring_one(x):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty")
        return noisy(x)


def ignoring_all_but_one(x):
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("always", "Mean of empty")
        return noisy(x)


def recording(x):
    with warnings.catch_warnings(record=True, action="always") as found:
        y = ab.task(noisy)(x)
    logging.getLogger(__name__).debug("%s", found)
    return y


def messages(run, x):
    with warnings.catch_warnings(record=True, action="always") as found:
        run(x)
    return sorted(str(item.message) for item in found)


@pytest.mark.parametrize("fn", [ignoring, ignoring_one, ignoring_all_but_one, recording])
def test_filters_of_warnings_hold_in_each_run(engine, fn):
    with warnings.catch_warnings(record=True):
        graph = ab.trace(fn, abs(X))
    twins = [graph, copy.deepcopy(graph), *([] if fn is recording else [ab.parse(str(graph))])]
    for run in [functools.partial(ab.interpret, graph), *map(engine.compile, twins)]:
        assert messages(run, X) == messages(fn, X)


def test_a_filter_holds_for_a_graph_that_is_called_under_it(engine):
    inner = ab.trace(np.log, X)

    def fn(x):
        with warnings.catch_warnings(action="ignore"):
            return inner(x)

    assert messages(engine.compile(inner), X)
    assert not messages(engine.compile(ab.trace(fn, X)), X)


def test_a_recorded_filter_leaves_other_threads_alone():
    thread = threading.Thread(target=warnings.warn, args=["theirs"])
    with warnings.catch_warnings(record=True, action="always") as found:
        with filtered(IGNORE_ALL):
            warnings.warn("ours", stacklevel=1)
            thread.start()
            thread.join()
        warnings.warn("later", stacklevel=1)
    assert [str(item.message) for item in found] == ["theirs", "later"]


def test_recorded_warnings_that_feed_the_result_are_refused():
    def fn(x):
        with warnings.catch_warnings(record=True, action="always") as found:
            y = np.log(x)
        return x if found else y

    with pytest.raises(ab.GraphError, match=REFUSAL + "the warnings.*ab.task"):
        ab.trace(fn, X)


detect = ab.task(lambda x: x * 2 if x[0] > 0 else None)
find = ab.task(lambda x: types.SimpleNamespace(**{"gain" if x[0] > 0 else "loss": 2.0}))
choose = ab.task(lambda x: "none" if x[0] > 0 else abs)


def by_a_handler(x):
    found = find(x)
    try:
        return x * found.loss
    except AttributeError:
        return x


def on_several_lines(x, is_on=True):
    # fmt: off
    return x if (
        detect(x)
        if is_on
        else None
    ) is None else -x
    # fmt: on


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if hasattr(detect(x), "sum") else -x,
        lambda x: x * getattr(detect(x), "ndim", 5),
        lambda x: x * getattr(find(x), "gain", 5),
        lambda x: x * getattr(find(x), "loss", x.size + 1),
        lambda x: x if callable(choose(x)) else -x,
        by_a_handler,
        on_several_lines,
        lambda x: x if (detect(x) if x.ndim else None) is None else -x,
        lambda x: ((None if x.ndim > 1 else detect(x)) is None, x),
        lambda x: (None is (0 if x.ndim > 1 else detect(x) if x.ndim else 1), x),
        lambda x: x if isinstance(detect(x) if x.ndim else 0, np.ndarray) else -x,
    ],
)
def test_a_question_about_a_tasks_result_is_guarded(engine, fn):
    program = engine.compile(ab.trace(fn, X))
    np.testing.assert_equal(program(X * 2), fn(X * 2))
    with pytest.raises(ab.InputError, match=r"traced, at .*test_unseen.py"):
        program(-X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if callable(choose(-x)) else -x,
        lambda x: x if hasattr(x.sum(), "__len__") else -x,
        lambda x: x if hasattr(ab.task(len)(x), "real") else -x,
        lambda x: x if (detect(-x) if x.ndim else x) is None else -x,
    ],
)
def test_a_question_that_a_proxy_answers_wrongly_is_refused(fn):
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*task"):
        ab.trace(fn, X)


def test_the_branch_that_was_not_taken_is_not_tested():
    def fn(x):
        hit = detect(-x)
        return x if (hit if x.ndim > 1 else x) is None or not hasattr(x, "shape") else -x

    np.testing.assert_equal(ab.interpret(ab.trace(fn, X), -X), X)


@pytest.mark.parametrize(
    "task",
    [
        ab.task(lambda y, z: np.fmin(y, z + 5, y)),
        ab.task(lambda y, z: np.clip(y, -5, z + 5, y), pure=True),
        ab.task(lambda y, z: np.nan_to_num(y, copy=False), ordered=True),
    ],
)
def test_a_write_by_compiled_code_is_declared(engine, task):
    def fn(x):
        y = x * 2
        task(y, x)
        return y + 1

    graph, x = ab.trace(fn, X), np.array([9, np.nan, 1])
    assert [set(node.task.op.writes) for node in graph.block if node.task] == [{"0"}]
    np.testing.assert_equal(engine.compile(graph)(x), fn(x))


def test_looking_for_writes_leaves_no_mark(capsys):
    calls, sent = [], queue.SimpleQueue()
    tasks = [ab.task(lambda y: calls.append(1)), ab.task(print), ab.task(lambda y: sent.put(y))]
    graph = ab.trace(lambda x: [task(x) for task in tasks], X)
    assert (calls, sent.qsize(), capsys.readouterr().out) == ([1], 1, f"{X}\n")
    assert "mutates" not in str(graph)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_proxy_that_cannot_be_replaced_serves_as_its_example(caplog, is_refused):
    sent, future = queue.SimpleQueue(), concurrent.futures.Future()
    rows, kept = [[] for _ in range(10_001)], []

    def fn(x, n):
        logging.getLogger(__name__).warning("%s of %d", x, n)
        sent.put(x * 2)
        future.set_result(x * 2)
        rows[7].append(x * 2)
        kept.append(functools.partial(np.multiply, x, n))
        return float(x[0]) if is_refused else x

    with pytest.raises(ab.GraphError) if is_refused else contextlib.nullcontext():
        ab.trace(fn, X, 2)
    assert caplog.records[0].getMessage() == f"{X} of 2"
    for y in [sent.get(), future.result(), rows[7][0], *(make() for make in kept)]:
        assert isinstance(y, np.ndarray)
        assert (repr(y), y.tolist(), float(y[0]), len(y)) == (repr(X * 2), [2, -4, 6], 2, 3)
        for same in (pickle.loads(pickle.dumps(y)), 0 + y, np.stack([y])[0], np.asarray(y)):
            assert type(same) is np.ndarray
            np.testing.assert_equal(same, X * 2)
        np.testing.assert_equal(ab.interpret(ab.trace(lambda x: x + y, X), X), X * 3)  # noqa: B023


def handled(call, kind):
    def fn(x):
        try:
            return call(x)
        except kind:
            return None

    return fn


@pytest.mark.parametrize(
    ("call", "kind", "dynamic"),
    [
        (lambda x: x * 2 + X, ValueError, None),
        (lambda x: x[0] * x[[1, 2]].max() ** 2, Exception, None),
        (lambda x: x.reshape(2, 2), ValueError, None),
        (lambda x: np.linalg.norm(x) / x, (ValueError, ZeroDivisionError), None),
        (lambda x: np.tanh(x[1:] * 2).sum() / x.shape[0], Exception, {"x": 0}),
        (lambda x: x @ x, np.linalg.LinAlgError, {"x": 0}),
    ],
)
def test_a_handler_that_no_run_could_take_is_accepted(call, kind, dynamic):
    fn = handled(call, kind)
    np.testing.assert_equal(ab.interpret(ab.trace(fn, X, dynamic=dynamic), -X), fn(-X))


@pytest.mark.parametrize(
    ("call", "kind", "dynamic"),
    [
        (lambda x: x + X, ValueError, {"x": 0}),
        (lambda x: x[0], IndexError, {"x": 0}),
        (lambda x: x[x > 0].max(), ValueError, None),
        (lambda x: x[x.astype(int) // 2], IndexError, None),
        (lambda x: 2 ** abs(x).astype(int), ValueError, None),
        (lambda x: 1 / x.shape[0], ZeroDivisionError, {"x": 0}),
        (np.nanargmax, ValueError, None),
        (np.log, FloatingPointError, None),
    ],
)
def test_a_handler_that_some_run_could_take_is_refused(call, kind, dynamic):
    with pytest.raises(ab.GraphError, match=REFUSAL + "a handler"):
        ab.trace(handled(call, kind), X, dynamic=dynamic)


def test_a_comprehensions_variable_is_its_own():
    n = 0

    def shadows(x):
        nonlocal n
        n += 1
        return x * sum(n for n in range(3)) * max([n * m for n in (1, 2) for m in range(n)])

    def reads(x):
        nonlocal n
        n += 1
        return x * sum(n for n in range(n // 9))

    np.testing.assert_equal(ab.interpret(ab.trace(shadows, X), X), X * 6)
    with pytest.raises(ab.GraphError, match=REFUSAL + ".*`n`"):
        ab.trace(reads, X)
