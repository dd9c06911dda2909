"""What the comparison with PyTorch cannot show: operators inside graphs, and random draws."""

import math

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY

devices = pytest.mark.parametrize("device", ["cpu", "sim:0"])


def aten(graph, overload, *args, **kwargs):
    return graph.call(
        f"torch.ops.aten.{overload}" + ".default" * ("." not in overload), *args, **kwargs
    )


def run(engine, device, overload, *args):
    graph, arrays = ab.Graph(), [arg for arg in args if isinstance(arg, np.ndarray)]
    operands = [
        graph.input(f"x{i}") if isinstance(a, np.ndarray) else a for i, a in enumerate(args)
    ]
    graph.output(aten(graph, overload, *operands))
    return ab.to_host(engine.compile(graph, device=device, seed=0)(*arrays))


@devices
def test_writes_pass_through_views_and_not_through_copies(engine, device):
    graph = ab.Graph()
    matrix = aten(graph, "clone", graph.input("x"))
    before = aten(graph, "clone", matrix)
    aten(graph, "zero_", aten(graph, "diagonal", matrix))
    aten(graph, "add_.Tensor", aten(graph, "select.int", aten(graph, "t", matrix), 0, 1), 10)
    aten(graph, "mul_.Tensor", aten(graph, "expand", matrix, [1, 2, 2]), 2)
    aten(graph, "fill_.Scalar", aten(graph, "contiguous", aten(graph, "t", matrix)), 99)
    graph.output(matrix, before)
    results = ab.to_host(engine.compile(graph, device=device)(np.ones((2, 2), np.float32)))
    assert [result.tolist() for result in results] == [[[0, 22], [2, 20]], [[1, 1], [1, 1]]]


@devices
@pytest.mark.parametrize(
    ("overload", "args", "dtype", "expected"),
    [
        ("div.Tensor", (np.array([1, 3]), 2), np.float32, [0.5, 1.5]),
        ("add.Tensor", (np.array([1]), np.array([1], np.float16)), np.float16, [2]),
        ("add.Tensor", (np.array([1], np.int8), np.array(1)), np.int8, [2]),
        ("log", (np.array([0, 1]),), np.float32, [-math.inf, 0]),
        ("sum", (np.array([200, 200], np.uint8),), np.int64, 400),
        ("sum", (np.ones(4096, np.float16),), np.float16, 4096),
    ],
)
def test_pytorch_decides_the_dtype(engine, device, overload, args, dtype, expected):
    result = run(engine, device, overload, *args)
    assert isinstance(result, np.ndarray)
    assert (result.dtype, result.tolist()) == (dtype, expected)


@devices
def test_bad_indices_and_literals_fail_the_run(engine, device):
    with pytest.raises(IndexError, match="size 3"):
        run(engine, device, "scatter.value", np.zeros(3), 0, np.array([3]), 1)
    with pytest.raises(OverflowError, match="float16"):
        run(engine, device, "masked_fill.Scalar", np.zeros(1, np.float16), np.array([True]), -1e9)


@devices
def test_strides_cannot_leave_a_tensor(engine, device):
    for size, stride in [([5], [1]), ([2], [-1]), ([2, 2], [3, 1])]:
        with pytest.raises(IndexError, match="leaves a tensor of 4 elements"):
            run(engine, device, "as_strided", np.zeros(4), size, stride)


@devices
def test_experts_multiply_their_own_rows(engine, device):
    graph = ab.Graph()
    operands = map(graph.input, ("rows", "experts", "ends"))
    graph.output(graph.call("torch.ops.transformers.grouped_mm_fallback.default", *operands))
    experts = np.array([2.0, 5, 7]).reshape(3, 1, 1)
    result = engine.compile(graph, device=device)(np.ones((4, 1)), experts, np.array([1, 1, 3]))
    assert ab.to_host(result).ravel().tolist() == [2, 7, 7, 0]


@devices
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("lower", [-1e10, 1, math.inf]),
        ("higher", [1, math.inf, math.inf]),
        ("nearest", [1, 1, math.inf]),
    ],
)
def test_a_quantile_by_rank_is_one_of_the_values(engine, device, method, expected):
    x, q = np.array([1, math.inf, -1e10], np.float32), np.array([0.4, 0.6, 1], np.float32)
    assert run(engine, device, "quantile", x, q, None, False, method).tolist() == expected


@devices
def test_an_interpolation_reaches_its_end_from_afar(engine, device):
    start, end = np.full(2, -1e10, np.float32), np.ones(2, np.float32)
    assert run(engine, device, "lerp.Scalar", start, end, 1.0).tolist() == [1, 1]
    weights = np.array([0, 1], np.float32)
    assert run(engine, device, "lerp.Tensor", start, end, weights).tolist() == [-1e10, 1]


COUNT = 20_000
ONES = np.ones(COUNT, np.float32)


@devices
@pytest.mark.parametrize(
    ("overload", "args", "mean", "variance"),
    [
        ("rand", ([COUNT],), 1 / 2, 1 / 12),
        ("rand_like", (ONES.astype(np.float16),), 1 / 2, 1 / 12),
        ("randn", ([COUNT],), 0, 1),
        ("randint.low", (2, 5, [COUNT]), 3, 2 / 3),
        ("uniform", (ONES, 1.0, 4.0), 5 / 2, 3 / 4),
        ("normal.Tensor_float", (ONES, 3.0), 1, 9),
        ("exponential", (ONES, 2.0), 1 / 2, 1 / 4),
        ("bernoulli", (ONES / 4,), 1 / 4, 3 / 16),
        ("multinomial", (np.array([1.0, 0, 3]), COUNT, True), 3 / 2, 3 / 4),
        ("multinomial", (np.tile([1.0, 0, 3], (COUNT, 1)), 1), 3 / 2, 3 / 4),
        ("dropout", (ONES, 0.2, True), 1, 1 / 4),
        ("alpha_dropout", (np.tile([1.0, -1], COUNT), 0.2, True), 0, 1),
        ("rrelu", (-ONES, 0.0, 1.0, True), -1 / 2, 1 / 12),
    ],
)
def test_draws_have_their_distributions_moments(engine, device, overload, args, mean, variance):
    drawn = run(engine, device, overload, *args).astype(float)
    assert drawn.mean() == pytest.approx(mean, abs=5 * math.sqrt(variance / COUNT))
    assert drawn.var() == pytest.approx(variance, rel=0.1)


@devices
@pytest.mark.parametrize(
    ("overload", "args", "mean", "variance"),
    [
        ("rand_like", (), 0.5 + 0.5j, 1 / 12),
        ("randn_like", (), 0, 1 / 2),
        ("uniform", (1.0, 4.0), 2.5 + 2.5j, 3 / 4),
        ("normal_functional", (3.0, 2.0), 3 + 3j, 2),
        ("normal.Tensor_float", (2.0,), 1, 2),
    ],
)
def test_both_parts_of_a_complex_number_are_drawn(engine, device, overload, args, mean, variance):
    drawn = run(engine, device, overload, ONES.astype(np.complex64), *args)
    assert (drawn.dtype, drawn.shape) == (np.complex64, ONES.shape)
    assert drawn.mean() == pytest.approx(mean, abs=5 * math.sqrt(2 * variance / COUNT))
    np.testing.assert_allclose(np.cov(drawn.real, drawn.imag) / variance, np.eye(2), atol=0.1)


@devices
def test_a_permutation_has_each_number_once(engine, device):
    drawn = run(engine, device, "randperm", 50).tolist()
    assert drawn != sorted(drawn) == list(range(50))


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        ("torch.sym_max", {"a": 3, "b": 2.0}, 3.0),
        ("torch.sym_min", {"a": 3, "b": 2}, 2),
        ("torch.sym_ite", {"b": False, "t": 1, "f": 2}, 2),
        ("torch.sym_int", {"a": -2.7}, -2),
        ("torch.sym_float", {"a": 2}, 2.0),
        ("torch.sym_not", {"a": True}, False),
        ("torch._sym_sqrt", {"a": 9}, 3.0),
        ("math.trunc", {"x": 2.7}, 2),
    ],
)
def test_arithmetic_on_sizes_takes_the_names_that_exports_use(target, arguments, expected):
    op = REGISTRY[target]
    assert repr(op.kernel_for(np)(*op.arrange(arguments)[0])) == repr(expected)
