"""Arrays that a traced function makes, converts or looks things up in."""

import collections
import functools
import itertools
import random
import threading
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import anabranch as ab

X = np.array([1.0, -2.0, 3.0, 0.5])
OTHER = np.array([-4.0, 7.0, 0.25, 9.0])
TABLE = np.arange(12.0).reshape(4, 3)
RIGHT = []


def right(fn):
    RIGHT.append(fn)
    return fn


def ids_of(x):
    return np.argsort(x)


def fill(out, x):
    out[1:] = x[:-1]


@right
def elements(x):
    out = np.empty(4, np.float32)
    for i in range(4):
        out[i] = x[3 - i] * i
    return out


@right
def each_maker(x):
    made = [np.ones(4), np.full(4, -0.0), np.eye(4)[1], np.arange(4), np.linspace(0, 1, 4)]
    made += [np.ndarray((4,)), TABLE[:, 0].copy(), TABLE[:, 1] * 2, np.empty_like(X)]
    made[5][:] = made[8][:] = 7
    for array in made:
        array[2] = x[0]
    return made


@right
def updates(x):
    out = np.ones((3, 4))
    out[1:-1] += x
    out[0, 1] -= x[2]
    out[2][1:3] *= x[:2]
    other = np.ones(4)
    other[[0, 2]] += x[:2]
    return out, other


@right
def ufunc_outputs(x):
    total, whole, rest, masked = np.ones(4), np.empty(4), np.empty(4), np.full(4, 5.0)
    np.add(total, x, out=total)
    np.modf(x, rest, whole)
    np.negative(x, out=masked, where=x > 0)
    half = np.arange(8.0)
    np.cumsum(x, out=half[::2])
    return total * 2, whole, rest, masked, half


@right
def functions_that_write(x):
    counts, copied, square, filled, put = (np.zeros(n) for n in (4, 4, (4, 4), 2, 4))
    np.add.at(counts, ids_of(x) // 2, x)
    np.copyto(copied, x)
    np.fill_diagonal(square, x)
    filled.fill(x[0])
    put.put(ids_of(x)[:2], x[:2])
    return counts, copied, square, filled, put


@right
def views_and_aliases(x):
    grid = np.zeros((4, 4))
    alias, inner, flat, flipped = grid, grid[1:-1, 1:-1], grid.reshape(-1), grid.T[::-1]
    before = grid + 1
    inner[0] = x[:2]
    flat[::5] += x
    flipped[0] += 1
    return alias, inner.sum(), before, alias is grid


@right
def fortran_order(x):
    out = np.asfortranarray(TABLE).copy("F")
    out[:, 1] = x
    return out, out.T.reshape(-1)


@right
def helpers_and_closures(x):
    first, second = np.zeros(4), np.zeros(4)

    def add(i):
        second[i] += x[i]

    fill(first, x)
    add(1), add(2)
    return first, second, [first[i] + TABLE[ids_of(x)[i], 0] for i in range(2)]


@dataclass
class Fields:
    x: np.ndarray

    def __post_init__(self):
        self.u = np.zeros(4)
        self.u[0] = np.asarray(self.x)[1]
        self.v = np.zeros(4)

    def __call__(self, k):
        self.v[1:] += self.u[:-1] * k


@right
def objects_and_containers(x):
    fields, named, pair = Fields(x), {"a": np.zeros(2), "b": np.ones(2)}, (np.zeros(4), 1)
    fields(2)
    for name, array in named.items():
        array[len(name)] = x[0]
    pair[0][:] = x
    space = types.SimpleNamespace(total=np.zeros(4))
    space.total += x
    return fields.v, named, pair, space.total


@right
def loops_over_rows(x):
    a, b, c, u, v = (np.ones((4, 2)) for _ in range(5))
    for row in a:
        row += x[:2] + a.sum()
    for i, row in enumerate(b):
        row[0] = x[i] + b[i - 1, 0]
    for row, value in zip(c, x, strict=True):
        row[:] = value
    for array in (u, v, u):
        array[:, 0] += x
    return a, b, c, u, v


@right
def swapped_buffers(x):
    old, new = np.zeros(4), np.zeros(4)
    for _ in range(3):
        new[1:] = old[:-1] + x[1:]
        old, new = new, old
    return old, new


@right
def traced_indices(x):
    ids = ids_of(x)
    sums, marks, signs = np.zeros((4, 4)), np.zeros(4, bool), np.zeros(4)
    sums[ids[0]] += x
    marks[ids[:2]] = True
    signs[x > 0] = 1
    return sums, marks, signs


@right
def conversions(x):
    same, copy = np.asarray(y := x * 1, dtype=float), np.array(y)
    same[0] = copy[1] = 0
    np.ascontiguousarray(y)[2] = np.asanyarray(y)[3]
    np.array(y, copy=False)[3] = 8
    np.asarray(y, np.float32)[1] = 9
    return y, copy, same is y, np.asarray(x[0]), np.float32(x[1]), np.array(x, int, ndmin=2)


@right
def lists_of_values(x):
    rotation = np.array([[np.cos(x[0]), -x[1]], [0, 1]])
    return rotation, np.asarray([x, x * 2]), np.mean([x, -x], axis=0), np.full(3, x[0])


class Embedding:
    def __init__(self):
        self.table = TABLE * 2

    def look_up(self, ids, default=TABLE):
        return self.table[ids] + default[ids, ::-1]


EMBEDDING = Embedding()


@right
def tables(x):
    ids = ids_of(x)
    taken = TABLE.take(ids), np.take(TABLE, ids, axis=0), TABLE.T.dot(x)
    return TABLE[ids], TABLE[ids[0]] * 1, TABLE[x > 0].sum(), EMBEDDING.look_up(ids), *taken


@right
def in_blocks(x):
    def shifted(y):
        out = np.zeros(4)
        fill(out, y)
        return out + TABLE[ids_of(y), 0]

    looped = ab.while_loop(lambda y, n: n < 2, lambda y, n: (shifted(y), n + 1), x, 0)[0]
    return ab.cond(x[0] > 0, shifted, np.negative, x), ab.join(ab.fork(shifted, x)), looped


@right
def array_api(x):
    xp = x.__array_namespace__()
    out = xp.zeros((2, 4), dtype=x.dtype, device=x.device)
    out[0, ...] = xp.pow(xp.asarray(x), 2).to_device(x.device)
    joined = xp.concat([out, xp.permute_dims(out, (1, 0)).mT])
    return xp.astype(joined, xp.float32), xp.linalg.diagonal(joined), xp.linalg.trace(joined)


def passed_on(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


@right
def decorated_helpers(x):
    made = [np.ones(4) for _ in range(5)]
    passed_on(passed_on(fill))(made[0], x)
    passed_on(fill)(x=x, out=made[1])
    np.errstate(all="ignore")(fill)(made[2], x=x)
    functools.singledispatch(fill)(made[3], x)
    fill(*(item for item in (made[4], x)))
    return made, passed_on(lambda a, **named: a + named["if"])(np.ones(4), **{"if": x})


@right
def indices_of_each_kind_in_a_loop(x):
    a, b, c, d, e = (np.ones((4, 4)) for _ in range(5))
    found = []
    for i in range(2):
        k = ids_of(x)[i]
        a[i, 0] = a[i - 1, 0] + i
        a[k, 1] = b[i, [k, 0]] = 5
        c[i][1:3] = x[:2]
        d[i] += x
        e[k, ::2] *= 2
        found += [TABLE[k, i], TABLE[[k]], TABLE[i, 1:]]
    return a, b, c, d, e, found


@right
def identities_and_types(x):
    out = np.ones(4)
    view = out[:]
    view[0] = x[0]
    iterators = isinstance(zip(TABLE, TABLE, strict=True), zip), isinstance(enumerate(X), enumerate)
    return out, len({id(out), id(view)}), iterators


@right
def chosen_and_then_written(x):
    chosen = ab.cond(x[0] > 0, np.asarray, lambda y: y * x, np.ones(4))
    chosen[1:] += x[1:]
    last = ab.while_loop(lambda y: y[0] < x[0], lambda y: y + 1, np.zeros(4))
    last[1:] += x[1:]
    return chosen, last


@right
def carried_as_a_copy(x):
    def body(i, out):
        out[i] = x[i]
        return i + 1, out

    first = np.ones(4)
    return first, ab.while_loop(lambda i, out: i < 3, body, 0, first.copy())[1]


def assert_same(found, expected):
    if isinstance(expected, dict):
        found, expected = list(found.items()), list(expected.items())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, 1e-6, strict=True)


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("fn", RIGHT)
def test_each_run_gives_the_plain_answer(engine, fn, device):
    program = engine.compile(ab.trace(fn, X), device=device)
    results = [program(x) for x in (X, OTHER, X)]
    assert_same(ab.to_host(results), [fn(x) for x in (X, OTHER, X)])


def test_a_task_may_write_a_scratch_array():
    def fn(x):
        out = np.ones(4)
        ab.task(fill, mutates=[0])(out, x)
        return out

    assert_same(ab.interpret(ab.trace(fn, X), OTHER), fn(OTHER))


def random_view(array, choices):
    for _ in range(choices.randrange(4)):
        way = choices.randrange(4)
        if way == 0:
            array = array.transpose(choices.sample(range(array.ndim), array.ndim))
        elif way == 1 and array.flags.c_contiguous:
            array = array.reshape(choices.choice([(-1,), (1, -1), array.shape[::-1]]))
        elif way == 2 and array.ndim > 1:
            array = array[choices.randrange(len(array))]
        else:
            ends = [(None, None, -1), (None, None, 2), (1, None), (None,), (None, None, -2)]
            parts = [choices.choice(ends) if size > 1 else (None,) for size in array.shape]
            array = array[tuple(itertools.starmap(slice, parts))]
    return array


@pytest.mark.parametrize("seed", range(40))
def test_views_that_were_made_before_the_store_see_it(seed):
    def fn(x):
        choices = random.Random(seed)
        base = np.arange(24.0).reshape(2, 3, 4).copy(choices.choice("CF"))
        views = [random_view(base, choices) for _ in range(3)]
        for i, view in enumerate(views):
            view += x[i]
        return base, views

    assert_same(ab.interpret(ab.trace(fn, X), OTHER), fn(OTHER))


def test_arrays_that_get_no_traced_value_stay_plain():
    def fn(x, n):
        sizes, boxes = np.zeros(2, int), np.empty(1, object)
        sizes[0], sizes[1], boxes[0] = n, 2, x
        assert type(sizes) is np.ndarray
        assert memoryview(np.asarray([n])).tolist() == [2]
        return boxes[0].reshape(sizes.tolist()) if sizes.all() else None

    graph = ab.trace(fn, X, 2)
    assert not any(node.written() for node in graph.nodes)
    assert_same(ab.interpret(graph, OTHER, 2), fn(OTHER, 2))


def test_an_array_of_one_value_is_no_constant():
    def fn(x):
        zeros, ones = np.empty(1000), np.ones(1000)
        zeros[:4] = ones[:4] = x
        return zeros[:4], ones

    assert not ab.trace(fn, X).constants


def test_an_array_that_is_older_than_the_call_or_outlives_it_is_refused_and_unchanged():
    kept, hidden = [], functools.cache(lambda: np.zeros(4))
    in_a_list = functools.cache(lambda: [np.zeros(4)])

    def by_element(x):
        TABLE[0, 0] = x[0]

    def by_conversion(x):
        np.asarray(TABLE)[ids_of(x)] += 1

    def by_looked_up_row(x):
        TABLE[ids_of(x)[0]][0] = 1

    def by_keeping(x):
        kept.append(out := np.zeros(4))
        out[:] = x

    def by_cache(x):
        hidden()[0] += x[0]

    def by_cached_list(x):
        arrays = in_a_list()
        arrays[0] += x
        print()  # So that no second call is made.

    for fn in (by_element, by_conversion, by_looked_up_row, by_keeping, by_cache, by_cached_list):
        with pytest.raises(ab.GraphError, match=r"test_plain_arrays.py:\d+: .*captured.*ab\.jit"):
            ab.trace(fn, X)
    for array in (*kept, hidden(), *in_a_list()):
        assert type(array) is np.ndarray
        assert not array.any()
    assert TABLE.ravel().tolist() == list(range(12))


def already_on_the_stack(x):
    out = np.zeros(4)
    return out * len([fill(out, x)])


def held_by_a_buffer(x):
    out = np.zeros(4)
    buffer = memoryview(out)
    out[0] = x[0]
    return buffer[0]


def held_by_an_iterator(x):
    out = np.zeros(4)
    rest = collections.deque([out.flat])
    out[0] = x[0]
    return next(rest[0])


def viewed_as_another_dtype(x):
    out = np.zeros(4)
    bits = out.view(np.int64)
    out[0] = x[0]
    return bits


def made_outside_the_loop(x):
    total = np.zeros(4)

    def body(y):
        total[0] += y[0]
        return y + total + 1

    return ab.while_loop(lambda y: y[3] < 12, body, x)


def row_of_a_table_that_then_changes(x):
    table = TABLE.copy()
    row = table[x.argmax()]
    table[:] = 0
    return row


def row_of_a_table_that_is_then_traced(x):
    table = TABLE.copy()
    row = table[x.argmax()]
    table[:, 0] = x
    return row


def chosen_by_a_branch_and_then_traced(x):
    out = np.zeros(4)
    chosen = ab.cond(x[0] > 0, np.negative, np.asarray, out)
    out[0] = x[0]
    return chosen


def chosen_by_a_branch_and_then_changed(x):
    out = np.zeros(4)
    chosen = ab.cond(x[0] > 0, lambda: out, lambda: x)
    out[0] = 5
    return chosen


def carried_for_no_trip_and_then_changed(x):
    out = np.zeros(4)
    last = ab.while_loop(lambda y: y[0] < x[0], lambda y: y + 1, out)
    out[0] = 5
    return last


def held_weakly(x):
    out = np.zeros(4)
    by_name = weakref.WeakValueDictionary(out=out)
    out[0] = x[0]
    return by_name.get("out", x)


def known_by_its_id(x):
    out = np.zeros(4)
    scales = {id(out): 2}
    out[0] = x[0]
    return x * scales.get(id(out), 1)


def broadcast_and_then_changed(x):
    out = np.zeros(4)
    wide, _ = np.broadcast_arrays(out, x)
    out[0] = 3
    return wide


def viewed_by_a_task_and_then_changed(x):
    out = np.zeros(4)
    head = ab.task(lambda array: array[:2])(out)
    out[0] = 3
    return head


@pytest.mark.parametrize(
    "fn",
    [
        chosen_by_a_branch_and_then_changed,
        carried_for_no_trip_and_then_changed,
        held_weakly,
        known_by_its_id,
        broadcast_and_then_changed,
        viewed_by_a_task_and_then_changed,
        already_on_the_stack,
        held_by_a_buffer,
        held_by_an_iterator,
        viewed_as_another_dtype,
        made_outside_the_loop,
        row_of_a_table_that_then_changes,
        row_of_a_table_that_is_then_traced,
        chosen_by_a_branch_and_then_traced,
    ],
)
def test_an_alias_that_would_miss_a_write_is_refused(fn):
    with pytest.raises(ab.GraphError, match=r"like=x"):
        ab.trace(fn, X)


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: ab.task(fill)(np.zeros(4), x), "mutates"),
        (lambda x: np.zeros(4).flat.__setitem__(0, x[0]), "a real array"),
        (lambda x: setattr(x * 2, "shape", (2, 2)), "a real array"),
        (lambda x: np.complex128(x[0], x[1]), "only at run time"),
    ],
)
def test_numpys_own_errors_become_refusals(fn, advice):
    with pytest.raises(ab.GraphError, match=advice):
        ab.trace(fn, X)


def test_an_array_that_a_task_has_captured_is_refused():
    def fn(x):
        out = np.zeros(4)
        before = ab.task(lambda: out.sum())()
        out[:] = x
        return before

    with pytest.raises(ab.GraphError, match="a task holds"):
        ab.trace(fn, X)


@pytest.mark.parametrize("wrap", [lambda fn: fn, functools.lru_cache(0), lambda fn: [fn]])
def test_an_array_that_a_tasks_callback_has_captured_is_refused(wrap):
    def fn(x):
        out = np.zeros(4)
        before = ab.task(lambda read: np.ravel(read)[0]())(wrap(lambda: out.sum()))
        out[:] = x
        return before

    with pytest.raises(ab.GraphError, match=r"a task holds|captured"):
        ab.trace(fn, X)


def test_rows_that_a_loop_takes_from_an_iterator_are_refused():
    def fn(x):
        rows = enumerate(np.eye(4))
        return ab.while_loop(lambda y: y[0] < 3, lambda y: y + next(rows)[1] + 1, x)

    with pytest.raises(ab.GraphError, match="changed in a branch, loop or lazy"):
        ab.trace(fn, X)


def test_a_jitted_function_is_widened_too():
    class Model:
        @ab.jit
        def step(self, x):
            out = np.zeros(4)
            ab.jit(fill)(out, np.asarray(x))
            return out

    step = Model().step
    for fn in (step, lambda x: step(x)):
        assert_same(ab.interpret(ab.trace(fn, X), OTHER), step(OTHER))


def test_numpy_and_the_function_are_unchanged_for_other_threads():
    seen, originals = [], (np.zeros, np.asarray, fill.__code__)

    def fn(x):
        thread = threading.Thread(target=lambda: seen.append((np.zeros, np.asarray, fill.__code__)))
        fill(out := np.zeros(4), x)
        thread.start()
        thread.join()
        return out

    ab.trace(fn, X)
    assert set(seen) == {originals}


def test_an_error_comes_from_the_functions_own_line():
    def fn(x):
        out = np.zeros(2)
        out[5] = x[0]

    with pytest.raises(IndexError) as caught:
        ab.trace(fn, X)
    (entry,) = (entry for entry in caught.traceback if entry.name == "fn")
    assert entry.lineno + 1 == fn.__code__.co_firstlineno + 2


def test_a_function_without_source_is_widened_too():
    space = {"np": np, "__name__": "typed_in"}
    exec("def fn(x):\n out = np.zeros(4)\n out[1:] = np.asarray(x)[1:]\n return out", space)
    assert_same(ab.interpret(ab.trace(space["fn"], X), OTHER), space["fn"](OTHER))
