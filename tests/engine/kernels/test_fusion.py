"""Which nodes fuse, and that a fused node copes with whatever operands it meets."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels import blocks, fused_rows
from tests.engine.kernels.helpers import (
    assert_same,
    check_every_form,
    compiled_calls,
    normal,
    steps,
    warm_up,
)

SHAPE = (300, 700)


def chain(x, y):
    return np.tanh(x * y + 1) * x - np.abs(y)


def softmax(x, y):
    weights = np.exp(x + y - (x + y).max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def test_a_chain_is_one_node_and_small_arrays_are_left_alone(engine):
    x, y = normal(*SHAPE), normal(*SHAPE)
    program = check_every_form(engine, ab.trace(chain, x, y), x, y)
    assert steps(program) == ["multiply+add+tanh+multiply+absolute+subtract"]
    assert len(steps(engine.compile(ab.trace(chain, x[0], y[0])))) == 6
    assert len(steps(engine.compile(ab.trace(chain, x, y), optimize=False))) == 6


def test_a_value_that_is_read_elsewhere_is_a_second_result_unless_it_is_needed_sooner(engine):
    def function(x):
        shared = np.exp(x) + 1
        return shared * 2 + 1, np.sort(shared)

    def sooner(x):
        shared = np.exp(x) + 1
        return np.sort(shared), shared * 2 + 1

    x = normal(*SHAPE)
    program = engine.compile(ab.trace(function, x), jit=False)
    assert steps(program) == ["exp+add+multiply+add", "numpy.sort"]
    assert_same(program(x), function(x))
    program = engine.compile(ab.trace(sooner, x), jit=False)
    assert steps(program) == ["exp+add", "numpy.sort", "multiply+add"]
    assert_same(program(x), sooner(x))


def test_an_operator_without_a_formula_still_runs_in_blocks(engine):
    x = normal(*SHAPE)
    program = check_every_form(engine, ab.trace(lambda x: np.cbrt(x * 2 + 1) // 0.3, x), x)
    assert steps(program) == ["multiply+add+cbrt+floor_divide"]


@pytest.mark.parametrize("function", [chain, softmax])
def test_operands_of_any_shape_and_layout(engine, function):
    graph = ab.trace(
        function, normal(4, 5, 6), normal(4, 5, 6), dynamic={"x": [0, 1, 2], "y": [0, 1, 2]}
    )
    full = normal(6, 90, 500)
    others = [normal(*shape) for shape in [(1, 1, 500), (6, 1, 500), (1, 90, 1), (1, 1, 1)]]
    others += [
        full,
        full[::-1, :, ::-1],
        np.asfortranarray(full),
        normal(6, 180, 1000)[:, ::2, ::2],
    ]
    others += [np.broadcast_to(normal(500), full.shape), np.broadcast_to(normal(90, 1), full.shape)]
    pairs = [(full, other) for other in others] + [(others[2], others[1]), (full[:0], full[:0])]
    pairs += [(normal(1, 1, 200_000),) * 2, (normal(50_000, 2, 1),) * 2, (normal(1, 1, 1),) * 2]
    for jit in (False, True):
        program = engine.compile(graph, jit=jit)
        warm_up(lambda program=program: [program(*pair) for pair in pairs])
        for pair in pairs:
            actual, expected = program.submit(*pair).result(), function(*pair)
            assert_same(actual, expected)
            assert actual.flags.c_contiguous == expected.flags.c_contiguous


def test_a_column_beside_a_reduction_stays_a_column(engine):
    def function(x, y):
        return np.exp(y) * 2 + (x * x).sum(axis=-1, keepdims=True)

    graph = ab.trace(function, normal(4, 6), normal(4, 6), dynamic={"x": [0, 1], "y": [0, 1]})
    program = check_every_form(engine, graph, normal(*SHAPE), normal(*SHAPE))
    for widths in [(700, 1), (1, 700), (700, 9)]:
        x, y = (normal(300, width) for width in widths)
        assert_same(program(x, y), function(x, y))


def test_a_task_may_return_another_dtype_than_when_it_was_traced(engine):
    given = [normal(*SHAPE)]
    graph = ab.trace(lambda: np.exp(ab.task(lambda: given[0])()) * 2 + 1)
    program = check_every_form(engine, graph)
    given[0] = normal(*SHAPE, dtype=np.float64)
    assert_same(program(), np.exp(given[0]) * 2 + 1, 1e-14)


def test_integers_truths_and_numbers_as_operands(engine):
    def function(pixels, is_on, gain, count):
        return ((pixels.astype(np.float32) / 255 - gain) * count * is_on > 0.1) & is_on

    pixels = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    inputs = pixels, normal(700) > 0, 0.25, 3
    program = engine.compile(ab.trace(function, *inputs))
    warm_up(program, *inputs)
    with compiled_calls() as calls:
        np.testing.assert_array_equal(program(*inputs), function(*inputs), strict=True)
    assert calls


def test_a_huge_angle_is_left_to_numpy(engine):
    def function(x):
        return np.sin(np.cumsum(x, 0) * 2) + 1  # The group could overwrite its operand.

    x = normal(*SHAPE, dtype=np.float64)
    program = check_every_form(engine, ab.trace(function, x), x)
    x[-1, -1] = 1e200
    assert_same(program(x), function(x), 1e-14)


def test_an_error_names_the_member_and_errstate_holds_for_compiled_loops(engine):
    x = np.abs(normal(*SHAPE)) + 1
    program = check_every_form(engine, ab.trace(lambda x: np.log(x - 0.5) * 2 + 1, x), x)
    x[-1] = 0.5
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError) as caught:
        program.submit(x).result()
    (note,) = caught.value.__notes__
    assert "(numpy.log)" in note and "test_fusion.py" in note


def test_buffers_come_back_only_when_the_caller_has_let_go(engine):
    x, y = normal(*SHAPE), normal(*SHAPE)
    program = engine.compile(ab.trace(chain, x, y), jit=False)
    view = program(x, y)[5:].T
    address, expected = view.ctypes.data, view.copy()
    assert not np.shares_memory(program(y, x), view)
    np.testing.assert_array_equal(view, expected)
    del view
    assert address in [result[5:].ctypes.data for result in [program(x, y), program(x, y)]]


def test_private_writes_fuse_and_visible_ones_stay(engine):
    def private(x):
        y = x * 2
        y += x
        np.exp(y, out=y)
        return y

    def visible(x):
        y = x * 2
        row = y[0]
        y += 1
        x *= y
        return row

    def by_layout(x):
        y = x.T * 2
        y += x.T.copy()
        y.reshape(-1)[0] = 9  # A copy, since `y` is not C-contiguous.
        return y

    def narrowing(x):
        y, z = x * 2, x * 3
        y += x.astype(np.float64)
        np.less(z, 0, out=z)
        return y, z

    x = normal(*SHAPE)
    assert steps(engine.compile(ab.trace(private, x))) == ["multiply+add+exp"]
    for function in (private, visible, by_layout, narrowing):
        ours, theirs = x.copy(), x.copy()
        assert_same(engine.compile(ab.trace(function, x), jit=False)(ours), function(theirs))
        assert_same(ours, theirs)


def _random_function(seed):
    def function(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        for _ in range(rng.integers(3, 25)):
            a, b = (values[-min(len(values), rng.geometric(0.4))] for _ in range(2))
            match rng.integers(11):
                case 0 | 1:
                    values.append(a + b)
                case 2:
                    values.append(np.tanh(a) * b)
                case 3:
                    values.append(np.where(a > 0, b, 0.5))
                case 4:
                    values.append(a - a.mean(axis=-1, keepdims=True))
                case 5:
                    values.append(a.max(axis=rng.choice([-1, 0]), keepdims=True))
                case 6:
                    values.append(np.arcsinh(a))
                case 7 | 8 if a.ndim > 1 and a.shape[-1] == 190:
                    values.append(a @ (rng.random((190, 190), np.float32) / 95))
                case 9 if len(values) > len(inputs):
                    values[-1] *= 0.5
                case 10:
                    values.append(ab.cond(a.sum() > -1e30, lambda v: np.cos(v) * 2, np.abs, a))
        return values[-1], values[rng.integers(len(values))]

    return function


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_the_interpreters_answer(engine, monkeypatch, seed):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 13)
    monkeypatch.setattr(fused_rows, "_MIN_ROWS", 4)
    inputs = [normal(*shape) for shape in [(190,), (3, 1, 190), (3, 50, 1), (3, 50, 190)]]
    graph = ab.trace(_random_function(seed), *inputs)
    program, expected = engine.compile(graph, jit=False), ab.interpret(graph, *inputs)
    for future in [program.submit(*inputs) for _ in range(3)]:
        assert_same(future.result(), expected, 1e-4)
    assert_same(program.submit(*inputs).result(), expected, 1e-4)
