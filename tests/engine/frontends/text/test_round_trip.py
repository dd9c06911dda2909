import collections
import enum
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import anabranch as ab
from anabranch import ir
from anabranch.engine.ir.sizes import Expression
from anabranch.engine.ir.types import Example
from tests.engine.frontends.text.comparing import round_trip


class Mode(enum.Flag):
    FAST = 1
    SAFE = 2


class Pair(NamedTuple):
    count: int
    rate: float


class Items(list):
    pass


TRICKY = ["return", "block", "like", "Tensor", "Device", "task", "None", "inf", "list", "0", "01"]
TRICKY += ["a.b", "a.", "%", "&", '"', "\\", "\\n", "#", "x::y(", "%x.1", "\ud800", "\ufeff", "\r"]
LITERALS = [
    *(None, True, ..., 0, -(2**63), 2**64, -(10**5000), 1e300, 5e-324, -0.0, 5.0),
    *(float(text) for text in ("nan", "-nan", "inf", "-inf")),
    *(complex(-0.0, float("nan")), 1j, b"\x00\xff", "", "naïve \U0001f600\U000e0001\x00", *TRICKY),
    *((), (1,), [], {}, [[1, 2.0], (None, {"a": [()], (1, 2): 3})], Pair(1, 2.0), Pair),
    *(
        slice(None),
        slice(1, np.int64(5), -1),
        range(1, 9, 2),
        ab.Device("cuda:3"),
        ab.Device("cpu"),
    ),
    *(int, float, bool, str, np.float32, np.bool_, np.longlong, np.floating, ml_dtypes.bfloat16),
    *map(np.dtype, ("f4", ">i2", "U3", "M8[ns]", "O", "V8", "i4,f8", ml_dtypes.float8_e4m3fn)),
    *(np.float32(0.1), np.float16(-0.0), np.uint64(2**64 - 1), np.True_, np.complex64(1 - 0.1j)),
    *(np.longdouble(1) / 3, np.datetime64("2024-01-01"), np.timedelta64(3, "ns"), np.str_("a")),
    *(np.str_("a\0"), np.bytes_(b""), ml_dtypes.bfloat16(0.3), np.float32("nan"), np.float64(2)),
    *(Mode.FAST, Mode.FAST | Mode.SAFE, Mode, ab.Scalar(1.5), {1, 2}, Items([1]), object(), len),
    *(collections.OrderedDict(a=1), np.arange(3)),
]
SIZES = [0, 7, None, ir.Symbol("n"), ir.Symbol("n", 2, 9), ir.Symbol("n", 0), ir.Symbol("x[0]", -1)]
SIZES += [ir.Symbol("like"), Expression("add", (Expression("mul", (2, ir.Symbol("n", 1))), -1))]


def holding(item):
    graph = ab.Graph()
    graph.input("x", ir.LiteralType(item))
    graph.insert("foo", {}).attributes["item"] = item
    return graph


@pytest.mark.parametrize("item", LITERALS, ids=range(len(LITERALS)))
def test_each_kind_of_literal(item):
    round_trip(holding(item))


def test_what_has_a_spelling_needs_no_functions():
    unspelt = [item for item in LITERALS if holding(item).functions]
    assert {type(item).__name__ for item in unspelt} == {
        *("Pair", "type", "VoidDType", "str_", "Mode", "EnumType", "set", "Items", "object"),
        *("builtin_function_or_method", "OrderedDict", "ndarray"),
    }


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    numpy_st.scalar_dtypes(),
    numpy_st.scalar_dtypes().flatmap(numpy_st.from_dtype),
)


@settings(max_examples=150)
@given(
    st.recursive(
        ATOMS,
        lambda part: st.one_of(
            st.lists(part),
            st.lists(part).map(tuple),
            st.dictionaries(st.text() | st.integers(), part),
            st.builds(slice, part, part, part),
        ),
        max_leaves=8,
    )
)
def test_any_literal(item):
    round_trip(holding(item))


def test_a_list_that_holds_itself_goes_by_name():
    items = [1]
    items.append(items)
    assert "item=[1, &list]" in str(holding(items))


def random_type(draw, depth=2):
    def part():
        return random_type(draw, depth - 1)

    def parts():
        return [part() for _ in range(draw.randrange(3))]

    def tensor():
        dtype = draw.choice([None, "f4", "bool", ">i2", "U3", "i4,f8", ml_dtypes.bfloat16])
        shape = draw.choice([None, draw.choices(SIZES, k=draw.randrange(4))])
        return ir.TensorType(dtype, shape, draw.choice([None, Example((7,), 4), Example((), 1)]))

    leaves = [
        tensor,
        tensor,
        lambda: ir.ScalarType(draw.choice([bool, int, float, complex, str]), draw.choice(SIZES)),
        lambda: ir.LiteralType(draw.choice(LITERALS)),
        lambda: draw.choice([ir.Type(), ir.DeviceType(), ir.DTypeType(), ir.EnumType(Mode)]),
    ]
    branches = [
        lambda: ir.SequenceType(draw.choice([list, tuple, slice, Pair, Items]), parts()),
        lambda: ir.DictType(dict(zip(["a", 1], parts(), strict=False))),
        lambda: ir.ObjectType(draw.choice([object, Items]), {"a b": part()}),
        lambda: ir.MappingType(part(), part()),
        lambda: draw.choice([ir.ListType, ir.OptionalType, ir.FutureType, ir.LazyType])(part()),
    ]
    return draw.choice(leaves + branches if depth else leaves)()


def random_graph(draw):
    graph = ab.Graph()
    tasks = [ab.task(lambda: 0), ab.task(lambda x: 1, "sim:1", mutates=["x"]), ab.task(len)]

    def name():
        return draw.choice([*TRICKY, "x", "v1", "é"])

    def fill(block, visible, depth):
        for _ in range(draw.randrange(3)):
            visible = [*visible, block.add_input(random_type(draw), name())]
        for _ in range(draw.randrange(5)):
            with graph.inserting_before(block), graph.in_scope(draw.choice(["", name()])):
                visible = [*visible, graph.constant(np.ones(2), name())]
                node = graph.insert(draw.choice([name(), "numpy.add", *tasks]), {}, [])
            keys = [*map(str, range(draw.randrange(4))), *draw.sample(["k", "a b", "like"], 2)]
            for key in draw.sample(keys, len(keys)) if draw.random() < 0.3 else keys:
                if draw.random() < 0.5:
                    node.add_input(key, draw.choice(visible))
                else:
                    node.attributes[key] = draw.choice(LITERALS)
            node.device = draw.choice([node.device, ab.Device("cuda:1")])
            node.origin = draw.choice([None, ir.SourceLine(name(), 3)])
            if node.target in TRICKY and not node.task:
                for _ in range(draw.randrange(3) if depth else 0):
                    fill(node.add_block(), visible, depth - 1)
            for _ in range(draw.randrange(3)):
                visible = [*visible, node.add_output(random_type(draw), name())]
        for value in draw.choices(visible, k=draw.randrange(3)) if visible else ():
            block.add_output(value)

    fill(graph.block, [], 2)
    return graph


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed):
    draw = random.Random(seed)
    for _ in range(15):
        round_trip(random_graph(draw))


def test_a_traced_graph_runs_the_same(engine):
    weights = np.arange(3.0)

    @ab.task
    def halve(x):
        return x / 2

    def fn(x, scale, options):
        with ab.on_device("sim:0"):
            y = (x[..., ::-1] + weights).astype(np.float32) * np.float32(0.1)
        return halve(y), Pair(options["bias"] * scale, np.linalg.eigh(x.T @ x).eigenvalues)

    graph = ab.trace(fn, np.ones((2, 3)), 2, {"bias": np.ones(2)}, dynamic={"x": 0})
    inputs = np.arange(12.0).reshape(4, 3), 3, {"bias": np.arange(2.0)}
    y, pair = engine.compile(round_trip(graph), output_device="cpu")(*inputs)
    expected_y, expected_pair = fn(*inputs)
    assert type(pair) is Pair
    for found, expected in zip((y, *pair), (expected_y, *expected_pair), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_traced_control_flow_and_slices_of_values():
    def fn(x, n):
        head = ab.fork(lambda: x[: n + 1].sum())
        x = ab.cond(x[0] > 0, np.negative, np.square, x)
        x = ab.while_loop(lambda x: abs(x).max() < 50, lambda x: x * 2, x)
        return x + ab.join(head)

    graph = ab.trace(fn, np.ones(4), 1)
    assert graph.functions == {}
    x = np.arange(-2.0, 2.0)
    np.testing.assert_array_equal(ab.interpret(round_trip(graph), x, 2), fn(x, 2))


def test_a_named_tuple_that_is_not_supplied_keeps_its_name_and_fields():
    graph = ab.Graph()
    graph.output(Pair(graph.input("x"), 0.5))
    assert repr(ab.interpret(ab.parse(str(graph)), 1)) == "Pair(count=1, rate=0.5)"


def test_a_plain_function_gets_the_options_in_the_text():
    def bump(x):
        x += 1

    graph = ab.Graph()
    x, task = graph.input("x"), ab.task(bump, "sim:0", ordered=True, mutates=[0], blocking=True)
    graph.call(task, x)
    graph.call(task, x)
    twin = ab.parse(str(graph), functions={"bump": lambda x: bump(x)})
    assert str(twin) == str(graph)
    assert twin.nodes[0].task is twin.nodes[1].task


def test_functions_of_the_same_name_are_told_apart():
    graph = ab.Graph()
    graph.output(graph.call(lambda: 1), graph.call(lambda: 2))
    assert list(graph.functions) == ["<lambda>", "<lambda>_1"]
    assert ab.interpret(round_trip(graph)) == (1, 2)


def test_a_long_graph_needs_no_recursion():
    graph = ab.Graph()
    x = graph.input("x")
    for _ in range(3000):
        x = graph.insert("_operator.add", {"a": x, "b": 1}).output
    graph.output(x)
    assert ab.interpret(round_trip(graph), 0) == 3000
