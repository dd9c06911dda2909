"""An input means to a program what it means to the plain function, or it is refused."""

import contextlib
import gc

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import device_of
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.nodes import Node
from anabranch.engine.ordering.regions import Layout, Region, RegionIndex
from tests.stress.harness import forget_other_accesses

TABLE = np.array([10.0, 20.0, 30.0])
MASK = np.array([False, False, True])
MASKED = np.ma.masked_greater([1.0, 3.0, 999.0], 100)


def look_up(which):
    return np.asarray(TABLE, like=which)[which]


@pytest.mark.parametrize(
    ("fn", "given", "cause"),
    [
        (look_up, MASK, "mask for indices"),
        (look_up, MASK.tolist(), "mask for indices"),
        (lambda a: look_up(a[::-1].copy()), MASK, "mask for indices"),
        (lambda a: np.ones((3, 3), like=a)[:, a], MASK, "mask for indices"),
        (lambda a: ~a, MASK, "invert"),
        (lambda a: a + a, MASK, "wrap round in bool"),
        (lambda a: a / np.iinfo(a.dtype).max, np.int32([1, 2, 3]), "its dtype"),
        (lambda a: a[1:].itemsize * 1.0 * a, np.int32([1, 2, 3]), "its dtype"),
        (lambda a: a.view(np.float64), np.int32([1, 2, 3]), "view"),
        (lambda a: a + 100, np.uint8([1, 2, 200]), "wrap round in uint8"),
        (lambda a: (a - 2) / 2, np.uint8([1, 2, 3]), "wrap round in uint8"),
        (lambda a: a * a, np.int32([1, 2, 100_000]), "wrap round in int32"),
        (lambda a: a << 7, np.int8([1, 2, 3]), "left_shift"),
        (lambda a: (ab.task(np.copy)(b := a + 1), b * 2), np.int8([1, 2, 3]), "the task"),
        (lambda a: (ab.task(np.copy)(a), a + 100), np.int8([1, 2, 127]), "wrap round in int8"),
        (lambda a: ab.task(np.copy)(np.arange(3, like=a)[a]), MASK, "mask for indices"),
        (lambda a: np.cumsum(a) - 2, np.uint8([1, 2, 3]), "wrap round in uint64"),
        (lambda a: -a.sum(), np.uint16([1, 2, 3]), "wrap round in uint64"),
        (lambda a: a[1:].prod() - a, np.uint8([9, 2, 3]), "wrap round in uint64"),
        (lambda a: np.diff(np.cumprod(a, 0)), np.uint8([1, 2, 0]), "wrap round in uint64"),
        (lambda a: a.sum(initial=1) - 9, np.uint8([1, 2, 3]), "wrap round in uint64"),
    ],
)
def test_widening_that_would_change_a_value_is_refused(engine, fn, given, cause):
    graph = ab.trace(lambda a: fn(a), np.arange(3))
    for call in engine.compile(graph), lambda a: ab.interpret(graph, a):
        with pytest.raises(ab.InputError, match=f"{cause}.*astype"):
            call(given)


@pytest.mark.parametrize(
    ("fn", "given"),
    [
        (look_up, np.uint8([2, 0, 1])),
        (lambda a: look_up(a * 2 - a), np.int32([2, 0, 1])),
        (lambda a: a * TABLE, MASK),
        (lambda a: a.sum() + (a > 0), MASK),
        (lambda a: a * a + 100, np.uint8([1, 2, 3])),
        (lambda a: a * np.arange(3), np.int8([127, 127, 127])),
        (lambda a: np.cumsum(a) - 2, np.uint8([2, 0, 3])),
        (lambda a: np.cumsum(a) - 2, np.int8([1, 2, 3])),
        (lambda a: np.cumsum(a, dtype=int) - 2, np.uint8([1, 2, 3])),
        (lambda a: look_up(a.sum(axis=0, keepdims=True) - 1), np.uint8([1, 1, 0])),
        (lambda a: a[1:].sum() * 2 + a.prod(), np.uint8([255, 255, 255])),
    ],
)
def test_harmless_widening_gives_the_plain_values(engine, fn, given):
    program = engine.compile(ab.trace(fn, np.arange(3)))
    np.testing.assert_array_equal(program(given), fn(given))


def test_a_sum_of_bools_is_not_made_unsigned(engine):
    program = engine.compile(ab.trace(lambda a: a.sum() - 2, np.uint8([1, 1, 1])))
    assert program(~MASK) == 0
    with pytest.raises(ab.InputError, match="wrap round in uint64"):
        program(MASK)


describe = ab.task(lambda *parts, **named: repr((parts, named)))


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda d: describe(d["a"]),
        lambda d: (describe(d), d["a"] * TABLE, d["a"].shape),
        lambda d: (describe(d["a"][1:], n=d["a"] + 100, all=[d["a"].sum()]), d["a"] // 2),
        lambda d: ab.task(np.flip)(d["a"]) + d["a"] * 2,
        lambda d: ab.cond(d["a"][0] > 0, lambda: describe(d["a"]), lambda: describe()),
    ],
)
def test_a_task_gets_an_input_as_it_came(engine, fn, device):
    def on_the_host(d):
        with ab.on_device("cpu"):
            return fn(d)

    graph = ab.trace(on_the_host, {"a": np.arange(1, 4)})
    program = engine.compile(graph, device=device)
    for a in np.uint8([1, 2, 200]), np.arange(1, 4):
        np.testing.assert_equal(ab.interpret(graph, {"a": a}), fn({"a": a}))
        np.testing.assert_equal(ab.to_host(program({"a": ab.to_device(a, device)})), fn({"a": a}))


def test_a_task_gets_a_narrow_input_through_a_batcher_and_a_pipeline(engine):
    def fn(a):
        return ab.task(lambda a: a * 0 + a.itemsize)(a), a * 0.5

    program = engine.compile(ab.trace(fn, np.arange(3), dynamic={"a": 0}))
    given = np.int16([1, 2])
    np.testing.assert_equal(ab.Batcher(program, 8, 0).submit(given).wait(), fn(given))
    np.testing.assert_equal(list(ab.Pipeline(engine, [program]).map([given])), [fn(given)])


def test_widening_is_judged_for_each_part_and_survives_graph_text(engine):
    def fn(parts, step):
        return parts["ids"] + step, parts["image"] / np.iinfo(parts["image"].dtype).max

    wide, narrow = np.arange(3), np.arange(3, dtype=np.int8)
    graph = ab.trace(fn, {"ids": wide, "image": wide}, 1)
    program = engine.compile(ab.parse(str(graph)))
    assert program({"ids": narrow, "image": wide}, 5)[0].tolist() == [5, 6, 7]
    with pytest.raises(ab.InputError, match=r"\['ids'\].*wrap round"):
        program({"ids": narrow, "image": wide}, 126)
    with pytest.raises(ab.InputError, match=r"\['image'\].*its dtype"):
        program({"ids": narrow, "image": narrow}, 5)


def test_pytorchs_operators_take_narrow_ids_and_no_mask_for_indices(engine):
    graph = ab.Graph()
    ids = graph.input("ids", ab.ir.TensorType("int64", ("n",)))
    count = graph.call("torch.ops.aten.sym_size.int", ids, 0)
    rows = graph.call("torch.ops.aten.index.Tensor", TABLE, [ids])
    graph.output(rows, graph.call("torch.ops.aten.arange.default", count))
    program = engine.compile(graph)
    assert program(np.int32([2, 0]))[0].tolist() == [30, 10]
    with pytest.raises(ab.InputError, match="mask for indices"):
        program(MASK.astype(np.uint8))


def test_an_int_that_a_float_would_round_is_refused(engine):
    with pytest.raises(ab.InputError, match="rounded"):
        engine.compile(ab.trace(lambda n: n % 2, 1.0))(2**53 + 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda d: np.concatenate(list(d.values())),
        lambda d: d[next(iter(d))],
        lambda d: d[next(reversed(d))],
        lambda d: next(iter({**d}.values())),
        lambda d: next(iter(d.copy().values())),
        ab.task(lambda d: next(iter(d.values()))),
    ],
)
def test_a_dict_whose_order_is_used_must_keep_it(engine, fn):
    example = {"a": np.zeros(1), "b": np.ones(1)}
    program = engine.compile(ab.trace(lambda nest: fn(nest[0]), [example]))
    np.testing.assert_array_equal(program([example]), fn(example))
    for b in example["b"], [1.0]:
        with pytest.raises(ab.InputError, match=r"order.*test_input_meaning\.py"):
            program([{"b": b, "a": example["a"]}])


def test_a_dict_that_is_read_by_key_may_come_in_any_order(engine):
    program = engine.compile(ab.trace(lambda d: d["a"] - d["b"], {"a": TABLE, "b": TABLE}))
    assert program({"b": TABLE, "a": TABLE * 2}).tolist() == TABLE.tolist()


def joined(**columns):
    return np.concatenate(list(columns.values()))


def less(a, b):
    return a - b


def passing_on(fn):
    return lambda *args, **kwargs: fn(*args, **kwargs)


class Joiner:
    def __call__(self, **columns):
        return np.concatenate([columns[key] for key in columns])


@pytest.mark.parametrize(
    "fn",
    [
        joined,
        Joiner(),
        passing_on(joined),
        passing_on(ab.task(joined)),
        lambda **columns: np.concatenate(list(dict(**columns).values())),
        lambda **columns: np.concatenate(list({**columns}.values())),
        lambda **columns: ab.task(lambda d: joined(**d))(columns),
    ],
)
def test_keywords_whose_order_is_used_must_keep_it(engine, fn):
    traced = ab.trace(fn, a=TABLE, b=TABLE)
    for graph in traced, ab.trace(passing_on(traced), a=TABLE, b=TABLE):
        program = engine.compile(graph)
        np.testing.assert_array_equal(program(a=TABLE, b=-TABLE), joined(a=TABLE, b=-TABLE))
        with pytest.raises(ab.InputError, match=r"kwargs, at .*test_input_meaning\.py.*a, b in"):
            program(b=TABLE, a=TABLE)


@pytest.mark.parametrize(
    "fn",
    [
        less,
        passing_on(passing_on(less)),
        passing_on(ab.task(less)),
        passing_on(ab.trace(less, TABLE, TABLE)),
        lambda **columns: columns["a"] - columns.pop("b"),
        lambda a, b: np.diff(ab.trace(joined, a=TABLE, b=TABLE)(a=b, b=a).reshape(2, 3), axis=0)[0],
    ],
)
def test_other_keywords_may_come_in_any_order(engine, fn):
    program = engine.compile(ab.trace(fn, a=TABLE, b=TABLE))
    assert program(b=TABLE, a=TABLE * 2).tolist() == TABLE.tolist()


def test_the_order_of_keywords_outlives_text_and_a_split(engine):
    graph = ab.trace(lambda **columns: np.sort(joined(**columns)), a=TABLE, b=TABLE)
    pipeline = ab.Pipeline(engine, ab.split(ab.parse(str(graph)), ["cpu", "cpu"]))
    got, refusal = pipeline.map([{"a": TABLE, "b": TABLE}, {"b": TABLE, "a": TABLE}], True)
    assert got.tolist() == [10, 10, 20, 20, 30, 30]
    assert "a, b in that order" in str(refusal)
    with pytest.raises(ab.GraphError, match="a, b in that order"):
        ab.trace(lambda x: graph(b=x, a=x), TABLE)


class Reversed(np.ndarray):
    def __getitem__(self, key):
        return np.asarray(self)[::-1][key]


class Labelled(np.ndarray):
    def __array_finalize__(self, source):
        self.label = "metres"


@pytest.mark.parametrize("given", [MASKED, TABLE.view(Reversed), TABLE.view(np.matrix)])
def test_a_subclass_with_a_meaning_of_its_own_is_refused(engine, given):
    plain = np.asarray(given)
    for call in (
        lambda: ab.trace(np.sum, given),
        lambda: ab.trace(lambda x: x + given, plain),
        lambda: engine.compile(ab.trace(np.sum, plain))(given),
        lambda: engine.compile(ab.trace(np.sum, plain[None]))([given]),
        lambda: ab.to_device({"x": given}, "sim:0"),
        lambda: engine.submit(ab.task(np.sum, "sim:0"), given).wait(),
    ):
        with pytest.raises((ab.InputError, ab.GraphError), match=r"would lose its \w+: pass"):
            call()


def test_a_subclass_that_computes_as_an_array_does_is_accepted(engine, tmp_path):
    mapped = np.memmap(tmp_path / "table", float, "w+", shape=3)
    mapped[:] = TABLE
    for given in mapped, TABLE.view(Labelled):
        assert ab.to_host(engine.compile(ab.trace(np.sum, given), device="sim:0")(given)) == 60


def test_nested_shards_are_written_on_their_own_devices(engine):
    def step(state):
        for number, (name, shard) in enumerate(state["shards"].items()):
            with ab.on_device(f"sim:{number}"):
                shard[1:] += state["gain"][1:] * len(name)

    def make(first, second):
        shards = {"a": ab.to_device(np.zeros(2), first), "bb": ab.to_device(np.zeros(2), second)}
        return {"shards": shards, "gain": np.ones(2)}

    program = engine.compile(ab.trace(step, make("cpu", "cpu")))
    program(state := make("sim:0", "sim:1"))
    assert [ab.to_host(shard).tolist() for shard in state["shards"].values()] == [[0, 1], [0, 2]]
    with pytest.raises(ab.InputError, match=r"\['bb'\] is written.*must be on sim:1"):
        program(make("sim:0", "sim:0"))


@pytest.mark.parametrize("home", ["cpu", "sim:0", "sim:1"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda v, n: v[n] * 2,
        lambda v, n: v[:, 3],
        lambda v, n: v[1:][n : n + 2, ::2] + v[0, 0],
        lambda v, n: v[..., None, -1].sum(),
        lambda v, n: v.T[n] + np.swapaxes(v, 0, 1)[0],
        lambda v, n: np.moveaxis(v[None], 0, 2)[::-1][n],
        lambda v, n: v.reshape(-1, 8)[n] + v.ravel()[:8],
        lambda v, n: np.flip(v, 0)[0] + v.diagonal(),
    ],
)
def test_only_the_slices_of_an_array_are_moved(engine, fn, home):
    volume = np.arange(40_000.0).reshape(200, 200)
    program = engine.compile(ab.trace(fn, volume, 1), device="sim:0", memory_limit=50_000)
    result = program(ab.to_device(volume, home), 5)
    assert device_of(result) is ab.Device("sim:0")
    np.testing.assert_array_equal(ab.to_host(result), fn(volume, 5))


def test_slices_that_add_up_to_the_array_share_one_transfer():
    graph = ab.passes.place(ab.trace(lambda x: x[1:] - x[:-1], np.ones(9)), "sim:0")
    assert sum(node.target == "prim.Transfer" for node in graph.block) == 1


@pytest.mark.parametrize("later", [0.5, True, np.float32(2), np.ones(2)])
@pytest.mark.parametrize("first", [1, np.float64(1)])
def test_a_cut_changes_no_type(engine, first, later):
    pick = ab.task(lambda x: later if x[0] else first)
    name = ab.task(lambda x: type(x).__name__)
    graph = ab.trace(lambda x: name(pick(x)), np.zeros(1))
    stages = ab.split(graph, ["cpu", "cpu"])
    assert list(ab.Pipeline(engine, stages).map([np.ones(1)])) == [type(later).__name__]


def test_a_numpy_scalar_crosses_a_cut_as_a_scalar(engine):
    name = ab.task(lambda x: type(x).__name__)
    stages = ab.split(ab.trace(lambda x: name(x.sum()), TABLE), ["cpu", "cpu"])
    assert list(ab.Pipeline(engine, stages).map([TABLE])) == ["float64"]


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or method(*a, **k))
    return calls


def test_compiling_updates_in_place_takes_linear_work(engine, monkeypatch):
    def fn(x):
        total = x + 1
        for _ in range(200):
            total += x
        return total

    x = np.ones(4096, np.float32)
    graph, calls = ab.trace(fn, x), count_calls(monkeypatch, Node, "set_input")
    program = engine.compile(graph)
    assert len(calls) < 10 * 200
    assert not any(node.written() for node in program.compiled.graph.block)
    np.testing.assert_array_equal(program(x), fn(x))


def test_checking_written_inputs_for_overlap_takes_linear_work(engine, monkeypatch):
    def decay(arrays):
        for array in arrays:
            array *= 0.5

    rows = list(np.ones((100, 4)))
    program = engine.compile(ab.trace(decay, rows))
    calls = count_calls(monkeypatch, Region, "shares_memory")
    program(rows)
    assert len(calls) < 5 * 100
    assert np.sum(rows) == 200
    with pytest.raises(ab.InputError, match="must not overlap"):
        program([*rows[1:], rows[50][::-1]])


def test_checking_a_matrixs_columns_for_overlap_takes_linear_work(engine, monkeypatch):
    def decay(arrays):
        for array in arrays:
            array *= 0.5

    volume = np.ones((3, 2, 200))
    columns = list(volume.transpose(2, 0, 1))
    program = engine.compile(ab.trace(decay, columns))
    calls = count_calls(monkeypatch, Region, "shares_memory")
    program(columns)
    assert len(calls) < 5 * 200
    assert volume.sum() == 600
    with pytest.raises(ab.InputError, match="must not overlap"):
        program([*columns[1:], volume[1, 1, 50:56].reshape(3, 2)])


def test_the_index_of_regions_misses_no_overlap():
    rng, memory = np.random.default_rng(0), np.zeros((6, 8, 40))

    def view():
        starts = rng.integers(memory.shape)
        steps = rng.choice([1, 1, 2, -1], 3)
        return memory[
            *(
                slice(a, None if rng.random() < 0.5 else a + 1, b)
                for a, b in zip(starts, steps, strict=True)
            )
        ]

    arrays = [array for array in (view() for _ in range(200)) if array.size]
    regions, index = {Region(Layout.of(array), object): array for array in arrays}, RegionIndex()
    for region in regions:
        index.add(region)
    for region, array in regions.items():
        sharing = {other for other in regions if np.shares_memory(array, regions[other])}
        assert sharing <= set(index.near(region))
    for region in regions:
        index.discard(region)
    assert not index._lists


ARITHMETIC = [
    lambda a: np.where(a > 1, a, -1) + 1,
    lambda a: np.clip(a, 0, 2) + 1,
    lambda a: a % 3 + 1,
    lambda a: a // -1,
    lambda a: a // 2 + 1,
    lambda a: a**3,
    lambda a: np.diff(a),
    lambda a: a @ a,
    lambda a: np.outer(a, a),
    lambda a: (a >> 1) + (a << 2),
    lambda a: (a & 6) + (a ^ 1) + (a | 3),
    lambda a: np.concatenate([a, a]) * 2,
    lambda a: np.concatenate([a, np.int8([127])]) - 1,
    lambda a: np.maximum(a, 2) - np.minimum(a, 1),
    lambda a: abs(a) + np.sign(a) + np.square(a),
    lambda a: np.pad(a, 1, constant_values=2) + 1,
    lambda a: np.zeros_like(a) + a + np.full_like(a, 3),
    lambda a: ab.cond(a[0] > 0, lambda: a + 1, lambda: a) * 2,
]


@pytest.mark.parametrize("fn", ARITHMETIC)
def test_widening_is_refused_only_near_the_ends_of_a_dtype(engine, fn):
    program = engine.compile(ab.trace(fn, np.arange(3)))
    np.testing.assert_array_equal(program(np.int16([3, -2, 9])), fn(np.int16([3, -2, 9])))
    for given in np.int8([-128, 1, 0]), np.int8([127, 5, 90]), np.uint8([0, 255, 3]), MASK:
        with contextlib.suppress(ab.InputError, OverflowError, TypeError):
            np.testing.assert_array_equal(program(given), fn(given))


@pytest.mark.parametrize(
    ("last", "harmless", "harmful", "cause"),
    [
        (lambda x, a, n: x.sum() + (a + n), np.int8([1, 2, 3]), np.int8([1, 2, 127]), "wrap"),
        (lambda x, a, n: x[a], np.int8([1, 2, 0]), MASK, "mask"),
        (lambda x, a, n: x / np.iinfo(a.dtype).max, np.arange(3), np.int8([1, 2, 3]), "dtype"),
    ],
)
@pytest.mark.parametrize("store", [lambda graph: graph, lambda graph: ab.parse(str(graph))])
def test_widening_is_judged_by_every_stage(engine, store, last, harmless, harmful, cause):
    def fn(x, a, n):
        return last(np.sort(np.sort(np.sort(np.sort(x)))), a, n)

    x = np.arange(3.0)
    graph = ab.trace(fn, x, np.arange(3), 1)
    stages = [store(ab.passes.drop_dead_nodes(stage)) for stage in ab.split(graph, ["cpu"] * 3)]
    got, refusal = ab.Pipeline(engine, stages).map([(x, a, 1) for a in (harmless, harmful)], True)
    np.testing.assert_array_equal(got, fn(x, harmless, 1))
    assert isinstance(refusal, ab.InputError)
    assert cause in str(refusal)


def test_the_use_of_a_dtype_outlives_the_passes(engine):
    graph = ab.trace(lambda a: a / np.iinfo(a.dtype).max, np.uint16([1]))
    for rewrite in ab.passes.drop_dead_nodes, ab.passes.fold_constants, ab.passes.merge_duplicates:
        rewrite(graph)
    program = engine.compile(graph)
    assert len(list(program.compiled.graph.block)) == 1
    with pytest.raises(ab.InputError, match="its dtype"):
        program(np.uint8([255]))


def test_a_numpy_integer_does_not_take_a_small_arrays_dtype(engine):
    image = np.uint8([200, 3])
    program = engine.compile(ab.trace(lambda a, n, at: a[at:] + n * 2, image, 1, 0))
    assert program(image, np.uint8(5), np.int64(1)).tolist() == [13]
    with pytest.raises(ab.InputError, match=r"wrap round in uint8.*np.int64"):
        program(image, np.int64(50), 0)


class Series:
    """Like pandas': it converts to an array, and has operations of its own."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return NotImplemented


def test_a_labelled_array_is_refused(engine):
    fn, series = ab.task(lambda x: Series(x) if x[0] else x), Series(TABLE)
    for call in (
        lambda: engine.compile(ab.trace(np.mean, TABLE))(series),
        lambda: engine.compile(ab.trace(np.mean, TABLE[None]))([series]),
        lambda: engine.compile(ab.trace(lambda x: fn(x) * 2, TABLE * 0))(TABLE),
        lambda: ab.to_device(series, "sim:0"),
    ):
        with pytest.raises(ab.InputError, match=r"Series.*would lose its meaning"):
            call()


as_matrix = ab.task(lambda x: x.view(np.matrix))
as_masked = ab.task(lambda x: np.ma.masked_greater(x, 2))
SQUARE = np.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: as_matrix(x) * x,
        lambda x: as_matrix(x).T[:] ** 2,
        lambda x: ab.task(lambda x: (1, as_matrix(x)))(x)[1] * x,
        lambda x: ab.cond(x[0, 0] == 0, lambda: as_matrix(x), lambda: as_matrix(-x)) * x,
        lambda x: (as_masked(x) + 1).dot(x),
    ],
)
def test_a_subclass_from_a_task_is_refused_where_it_would_lose_its_meaning(engine, fn):
    graph = ab.trace(fn, SQUARE)
    for call in engine.compile(graph), lambda x: ab.interpret(graph, x):
        with pytest.raises(ab.InputError, match=r"test_input_meaning.py:\d+.*would lose its"):
            call(SQUARE)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ab.task(lambda m: m[0].shape)(as_matrix(x)),
        lambda x: as_matrix(x).sum() * x,
        lambda x: (as_masked(x) * 2 + x).mean(axis=0),
        lambda x: ab.task(lambda x: (as_matrix(x), x))(x)[1] * x,
    ],
)
def test_a_subclass_from_a_task_keeps_its_meaning_elsewhere(engine, fn):
    assert repr(engine.compile(ab.trace(fn, SQUARE))(SQUARE)) == repr(fn(SQUARE))


def test_a_slice_is_taken_first_though_another_device_reads_the_whole(engine):
    def fn(v):
        with ab.on_device("cpu"):
            total = v.sum()
        return ab.cond(total > 0, lambda: v[0] + total, lambda: v[1] * 2)

    volume = np.ones((200, 200))
    program = engine.compile(ab.trace(fn, volume), device="sim:0")
    moved = [n.output.type for n in program.compiled.graph.block.walk() if "Transfer" in n.target]
    assert [str(type_) for type_ in moved if len(type_.shape or ()) == 2] == ["float64[200, 200]"]
    np.testing.assert_array_equal(ab.to_host(program(volume)), volume[0] + 40_000)


@pytest.mark.parametrize("home", ["cpu", "sim:1"])
def test_pytorchs_views_are_taken_first(engine, home):
    volume, graph = np.arange(40_000.0).reshape(200, 200), ab.Graph()
    x, count = graph.input("x", ab.ir.TensorType("float64", volume.shape)), graph.input("n", int)
    for name, args, shape in [
        ("t.default", (), (200, 200)),
        ("unsqueeze.default", (0,), (1, 200, 200)),
        ("slice.Tensor", (1, 0, count), (1, 2, 200)),
        ("select.int", (0, 0), (2, 200)),
    ]:
        x = graph.call(f"torch.ops.aten.{name}", x, *args)
        x.type = ab.ir.TensorType("float64", shape)
    graph.output(x)
    program = engine.compile(graph, device="sim:0", memory_limit=50_000)
    np.testing.assert_array_equal(ab.to_host(program(ab.to_device(volume, home), 2)), volume.T[:2])


def test_a_call_that_writes_many_arrays_makes_few_objects_for_the_collector(engine, monkeypatch):
    forget_other_accesses(monkeypatch)

    def decay(arrays):
        for array in arrays:
            array *= 0.5
        return count()

    count, arrays = ab.task(lambda: len(gc.get_objects())), [np.ones(1) for _ in range(500)]
    program = engine.compile(ab.trace(decay, arrays))
    program(arrays)
    with collector_paused():
        assert -count() + program(arrays) < 250
