"""Halves and int8: weights that keep their width, and the loops and attention around them."""

import tracemalloc

import numba
import numpy as np
import pytest
from ml_dtypes import bfloat16

import anabranch as ab
from anabranch.engine.ir.types import type_of
from anabranch.engine.kernels.matrices import PackedMatrix
from anabranch.engine.kernels.numba.builder import storage
from anabranch.engine.kernels.operators import kernel_of
from anabranch.engine.ops.aten.narrow import multiply_narrow, widened_quickly
from anabranch.engine.ops.aten.rules import limits
from tests.engine.kernels.helpers import Builder, assert_same, launches, normal, steps, warm_up

F16, BF16, F32, I8 = map(np.dtype, (np.float16, bfloat16, np.float32, np.int8))
HALVES = pytest.mark.parametrize("half", [BF16, F16], ids=str)


def bytes_of(*shape):
    return (normal(*shape) * 40).clip(-128, 127).astype(I8)


def matrices(program):
    fused = program.compiled.graph.find_nodes("fused.Rows")
    members = [node for rows in fused for node in kernel_of(rows).routine.members]
    kernels = [kernel_of(node) for node in members if node.target == "fused.RowMap"]
    return [kernel.matrix for kernel in kernels if kernel.name == "product"]


def every_form(engine, graph, *inputs):
    """A program with NumPy alone, and one with compiled kernels."""
    compiled = engine.compile(graph)
    warm_up(compiled, *inputs)
    return engine.compile(graph, jit=False), compiled


def assert_near(actual, expected, roundings=1):
    """Within so many roundings of the largest element."""
    actual, eps = ab.to_host(actual), max(float(limits(actual.dtype).eps), 1e-5)
    assert actual.shape == expected.shape
    expected = expected.astype(float)
    tolerance = roundings * eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype(F32))
    assert actual.dtype == expected.dtype
    assert np.array_equal(np.isnan(actual.astype(F32)), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("half", "is_native"), [(BF16, False), (F16, False), (F16, True)])
def test_every_half_is_converted_as_numpy_does(monkeypatch, half, is_native):
    if not is_native:
        monkeypatch.setattr(storage, "converts_float16", lambda: False)
    widen, narrow = (storage.conversions()[f"{way}_{half.name}"] for way in ("from", "to"))

    @numba.njit
    def convert(bits, wide, floats, rounded):
        for index in range(len(bits)):
            wide[index] = widen(bits[index])
        for index in range(len(floats)):
            rounded[index] = narrow(floats[index])

    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    exact = every.astype(F32)
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(F32)
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    floats = np.concatenate([exact, ties, *beside, np.float32([65519.99, 65520, 3.4e38, 1e-45])])
    wide, rounded = np.empty_like(exact), np.empty(len(floats), np.uint16)
    convert(every.view(np.uint16), wide, floats, rounded)
    assert_same_bits(wide, exact)
    assert_same_bits(rounded.view(half), floats.astype(half))
    for x in (every, every[np.isfinite(exact)], every.reshape(256, 256).T, every[::3]):
        assert_same_bits(widened_quickly(x), x.astype(F32))


@HALVES
def test_numpy_multiplies_by_halves_in_any_layout(half):
    whole, rows = normal(600, 700, dtype=half), normal(3, 300)
    for right in (whole[:300], whole.T[:300], whole[::-2, ::3], whole[:300, :1], whole[:300, :0]):
        assert_near(multiply_narrow(rows, right), rows.astype(float) @ right.astype(float))
    for x in (np.broadcast_to(whole[0], (9, 700)), whole.reshape(6, 100, 700).swapaxes(0, 1)):
        assert_same_bits(widened_quickly(x), x.astype(F32))


@pytest.mark.parametrize("stored", [BF16, F16, I8], ids=str)
def test_a_narrow_product_at_every_kind_of_edge(engine, stored):
    for depth, width in [(385, 96), (802, 203), (3100, 17)]:
        weights = bytes_of(width, depth) if stored == I8 else normal(width, depth, dtype=stored)
        b = Builder()
        x = b.input(normal(2, depth))
        result = b.mm(x, b.to__dtype(b.t(weights), F32))
        for value in (x, result):
            value.type = ab.ir.TensorType(F32, (None, value.type.shape[1]), value.type.example)
        plain, compiled = every_form(engine, b.finish(result), *b.inputs)
        (packed,), (unpacked,) = matrices(compiled), matrices(plain)
        assert isinstance(packed.form, PackedMatrix)
        for rows in [*range(10), 133]:
            x = normal(rows, depth)
            for program in (plain, compiled):
                assert_near(program(x), x.astype(float) @ weights.astype(float).T)
        assert packed.form.dense().dtype == unpacked.form.dense().dtype == stored


AFFINE = "torch.ops.torchao.dequantize_affine.default"


def dequantized(b, target, weights, *arguments):
    weights.flags.writeable = False
    value = b.graph.call(target, weights, *arguments)
    b._known[value] = wide = value.producer.op.kernel_for(np)(weights, *arguments)
    value.type = type_of(wide)
    return value


@pytest.mark.parametrize(
    ("shape", "block"), [((203, 3200), [1, 32]), ((70, 480), [2, 96]), ((90, 416), [90, 416])]
)
def test_a_product_dequantises_groups_and_zero_points_as_it_reads(engine, shape, block):
    counts, b = np.floor_divide(shape, block), Builder()
    parameters = abs(normal(*counts)) / 50, bytes_of(*counts) | 1
    weights = dequantized(b, AFFINE, bytes_of(*shape), block, *parameters, I8)
    x, exact = b.input(normal(2, shape[1])), b._known[weights].astype(float).T
    result = b.mm(x, b.numpy_T(weights))
    for value in (x, result):
        value.type = ab.ir.TensorType(F32, (None, value.type.shape[1]), value.type.example)
    plain, compiled = every_form(engine, b.finish(result), *b.inputs)
    assert isinstance(matrices(compiled)[0].form, PackedMatrix)
    for program in (plain, compiled):
        (matrix,) = matrices(program)
        assert (steps(program), matrix.stored) == (["product"], I8)
        assert np.array_equal(matrix.form.dense(), exact)
        for rows in [*range(10), 133]:
            x = normal(rows, shape[1])
            assert_near(program(x), x.astype(float) @ exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_dequantisation_of_one_matrix_keeps_its_own_meaning(engine):
    b, weights, ranges = Builder(), bytes_of(520, 512), (-128, 127, I8)
    scales, zeros, unbounded = abs(normal(520)), bytes_of(520), np.full(520, np.inf, F32)
    by_channel = "torch.ops.quantized_decomposed.dequantize_per_channel.default"
    by_group = "torch.ops.quantized_decomposed.dequantize_per_channel_group.default"
    forms = [
        dequantized(b, by_channel, weights, *parameters, *ranges)
        for parameters in [
            (scales, zeros.astype(int), 0),
            (scales, -zeros.astype(int) // 2, 0),
            (scales, zeros, 0),
            (scales, zeros.astype(int) * 3, 0),
            (scales[:512], None, 1),
            (unbounded, None, 0),
            (scales, None, 0),
        ]
    ]
    forms[-1] = b.to__dtype(b.to__dtype(forms[-1], BF16), F32)
    parameters = normal(520, 4), bytes_of(520, 4).astype(F32)
    forms.append(dequantized(b, by_group, weights, *parameters, *ranges, 128, F32))
    x = b.input(normal(3, 512))
    graph = b.finish(*(b.linear(x, form) for form in forms))
    program = engine.compile(graph, jit=False)
    assert len(matrices(program)) == 3
    assert_same(program(*b.inputs), ab.interpret(graph, *b.inputs))


@pytest.mark.parametrize(("block", "dtype"), [([1, 32], F32), ([2, 128], BF16), ([5000, 128], F16)])
def test_an_embedding_dequantises_only_its_rows(engine, block, dtype):
    counts, b = np.floor_divide((5000, 128), block), Builder()
    parameters = (abs(normal(*counts)) / 50).astype(dtype), bytes_of(*counts), I8, None, None, dtype
    table = dequantized(b, AFFINE, bytes_of(5000, 128), block, *parameters)
    graph = b.finish(b.embedding(table, b.input(np.array([[0, 4999, 7], [7, 8, 2501]]))))
    program = engine.compile(graph, jit=False)
    assert not any("dequantize" in step for step in steps(program))
    assert_same_bits(program(*b.inputs), ab.interpret(graph, *b.inputs))
    with pytest.raises(IndexError):
        program(b.inputs[0] + 1)


def gated_block(x, make_layer):
    """Llama's norm and feed-forward block, as transformers spells them."""
    b, width = Builder(), x.shape[-1]
    given = b.input(x)
    b.graph.insert(
        "torch.ops.aten._assert_tensor_metadata.default", {"a": given, "dtype": x.dtype}, []
    )
    wide = b.to__dtype(given, F32)
    scale = b.rsqrt(b.add__Tensor(b.mean__dim(b.pow__Tensor_Scalar(wide, 2), [-1], True), 1e-6))
    normed = b.mul__Tensor(
        normal(width, dtype=x.dtype), b.to__dtype(b.mul__Tensor(wide, scale), x.dtype)
    )
    gate, up = (make_layer(b, normed, 200, width) for _ in range(2))
    hidden = b.mul__Tensor(b.silu(gate), up)
    return b.finish(b.add__Tensor(given, make_layer(b, hidden, width, 200)))


def plain_layer(b, x, width, depth):
    dtype = x.type.dtype
    return b.linear(x, (normal(width, depth) / 16).astype(dtype), normal(width, dtype=dtype))


def int8_layer(b, x, width, depth):
    """As torchao exports it."""
    dtype, head = x.type.dtype, x.type.shape[:-1]
    product = b.mm(b.reshape(x, [-1, depth]), b.to__dtype(b.t(bytes_of(width, depth)), dtype))
    scaled = b.mul__Tensor(product, (abs(normal(width)) / 640).astype(dtype))
    return b.add___Tensor(b.reshape(scaled, [*head, width]), normal(width, dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "make_layer"),
    [(BF16, plain_layer), (F16, plain_layer), (F32, int8_layer), (BF16, int8_layer)],
)
@pytest.mark.parametrize("rows", [1, 70])
def test_a_decoders_block_is_one_launch(engine, rig, dtype, make_layer, rows):
    x = normal(1, rows, 192, dtype=dtype)
    graph = gated_block(x, make_layer)
    expected = ab.interpret(graph, x)
    plain, compiled = every_form(engine, graph, x)
    assert len(steps(compiled)) == 1
    stored = I8 if make_layer is int8_layer else dtype
    assert [matrix.form.dense().dtype for matrix in matrices(compiled)] == [stored] * 3
    with launches() as seen:
        assert_near(compiled(x), expected, 3)
    assert len(seen) == 1
    for program in (plain, engine.compile(graph, device=rig.device)):
        assert program(x).dtype == dtype
        assert_near(program(x), expected, 3)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_int8_siblings_merge_with_their_scales(engine, dtype):
    b = Builder()
    x = b.input(normal(2, 3, 256, dtype=dtype))
    q, k, v = (int8_layer(b, x, width, 256) for width in (128, 130, 140))
    graph = b.finish(b.cat([q, k, v], -1))
    program = engine.compile(graph, jit=False)
    assert [matrix.width for matrix in matrices(program)] == [398]
    assert_near(program(*b.inputs), ab.interpret(graph, *b.inputs), 2)


def test_a_reshape_that_copied_before_a_write_stays(engine):
    b = Builder()
    x = b.transpose__int(b.neg(b.input(normal(4, 3, 256))), 0, 1)
    rows = b.reshape(x, [-1, 256])
    b.mul___Scalar(x, 2.0)
    graph = b.finish(b.reshape(b.mm(rows, normal(256, 200)), [3, 4, 200]), x)
    assert_near(engine.compile(graph)(*b.inputs)[0], ab.interpret(graph, *b.inputs)[0])


def test_inputs_and_outputs_end_the_search_for_a_layer(engine):
    b = Builder()
    x, table, rows = (b.input(normal(*shape)) for shape in [(2, 3, 200), (200, 200), (6, 200)])
    counter = b.graph.constant(np.array(0))
    b._known[counter] = np.array(0)
    graph = b.finish(
        b.reshape(b.mm(b.neg(rows), b.t(table)), [2, 3, 200]),
        *(b.neg(b.linear(x, normal(200, 200))) for _ in range(2)),
        b.t(b.to__dtype(bytes_of(200, 200), F32)),
        b.copy_(counter, b.input(np.array(3))),
    )
    results = engine.compile(graph, jit=False)(*b.inputs)
    assert_same(results, ab.interpret(graph, *b.inputs))


def test_a_check_of_a_dtype_that_fails_stays(engine):
    b = Builder()
    x = b.neg(b.input(normal(64, 64)))
    b.graph.insert("torch.ops.aten._assert_tensor_metadata.default", {"a": x, "dtype": F16}, [])
    with pytest.raises(ab.InputError, match="float16"):
        engine.compile(b.finish(x))(*b.inputs)


def test_a_convolutional_network_of_halves_keeps_its_filters_narrow(engine):
    def constant(*shape):
        return (normal(*shape) / 4).astype(BF16)

    def batch_norm(x):
        return b.batch_norm(x, *constant(3, 32), abs(constant(32)) + 1, False, 0.1, 1e-5, False)

    b = Builder()
    x = b.conv2d(b.input(constant(2, 3, 50, 52)), constant(32, 3, 5, 5), constant(32), [1], [2])
    x = b.max_pool2d(b.relu_(batch_norm(x)), [3, 3], [2, 2], [1, 1])
    y = b.conv2d(x, constant(32, 1, 3, 3), None, [1], [1], [1], 32)
    graph = b.finish(b.add___Tensor(batch_norm(b.conv2d(y, constant(32, 32, 1, 1))), x))
    expected = ab.interpret(graph, *b.inputs)
    for program in every_form(engine, graph, *b.inputs):
        assert steps(program).count("permute") == 2
        assert [matrix.form.dense().dtype for matrix in matrices(program)] == [BF16, BF16]
        assert program(*b.inputs).dtype == BF16
        assert_near(program(*b.inputs), expected, 2)


def test_a_lone_vector_is_multiplied_by_the_kernel_too(engine):
    b = Builder()
    graph = b.finish(b.linear(b.input(normal(200, dtype=BF16)), normal(300, 200, dtype=BF16)))
    plain, compiled = every_form(engine, graph, *b.inputs)
    assert isinstance(matrices(compiled)[0].form, PackedMatrix)
    for program in (plain, compiled):
        assert_near(program(*b.inputs), ab.interpret(graph, *b.inputs))


@pytest.mark.parametrize("stored", [BF16, F16, I8], ids=str)
def test_numpy_makes_no_float32_copy_of_the_weights(engine, stored):
    weights = bytes_of(2048, 1024).astype(stored)
    weights.flags.writeable = False
    b = Builder()
    x = b.input(normal(1, 1024, dtype=F32 if stored == I8 else stored))
    graph = b.finish(b.linear(x, b.to__dtype(weights, x.type.dtype)))
    warm_up(engine.compile(graph, jit=False), *b.inputs)  # For imports, and other tests' kernels.
    tracemalloc.start()
    try:
        warm_up(engine.compile(graph, jit=False), *b.inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * weights.size


def test_a_dynamic_int8_layer_reads_its_weights_as_bytes(engine):
    b = Builder()
    x, weights = b.input(bytes_of(2, 5, 1500)), bytes_of(40, 1500)
    sums = b.to__dtype(b._int_mm(b.reshape(x, [-1, 1500]), b.t(weights)), F32)
    graph = b.finish(b.reshape(sums, [2, 5, 40]))
    for program in every_form(engine, graph, *b.inputs):
        assert [matrix.form.dense().dtype for matrix in matrices(program)] == [I8]
        assert np.array_equal(program(*b.inputs), b.inputs[0].astype(int) @ weights.T)


def test_an_integer_product_is_exact_beyond_float32(engine, rig):
    b = Builder()
    x = np.full((3, 4001), 127, I8)
    graph = b.finish(b._int_mm(b.input(x), b.input(x.T)))
    for device in ("cpu", rig.device):
        result = ab.to_host(engine.compile(graph, device=device)(x, x.T))
        assert (result.dtype, set(result.flat)) == (np.int32, {4001 * 127 * 127})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@HALVES
def test_a_fused_loop_rounds_after_each_operator(engine, half):
    x, y = (normal(300, 257) * 100).astype(half), normal(257, dtype=half)
    x[0, :4] = np.nan, np.inf, -0.0, 1e-7
    b = Builder()
    given = b.input(x)
    square = b.mul__Tensor(b.add__Tensor(given, y), given)
    graph = b.finish(b.relu(b.sub__Tensor(b.div__Tensor(square, 3.0), y)))
    for program in every_form(engine, graph, x):
        assert len(steps(program)) == 1
        assert_same_bits(program(x), ab.interpret(graph, x))


@HALVES
@pytest.mark.parametrize(("length", "span", "depth"), [(70, 101, 40), (1, 37, 21)])
def test_attention_reads_halves(engine, half, length, span, depth):
    b = Builder()
    shapes = (8, 16, length, depth), (8, 2, span, depth), (8, 2, span, depth)
    operands = [b.input(normal(*shape, dtype=half)) for shape in shapes]
    mask = b.input(normal(length, span, dtype=half))
    graph = b.finish(b.scaled_dot_product_attention(*operands, mask, enable_gqa=True))
    plain, compiled = every_form(engine, graph, *b.inputs)
    with launches() as seen:
        for program in (plain, compiled):
            assert program(*b.inputs).dtype == half
            assert_near(program(*b.inputs), ab.interpret(graph, *b.inputs))
    assert len(seen) == 2
