"""What scientific code needs of a fused loop: stores, masks, rolls, totals and complex numbers."""

import functools
import sys
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.numba import part_queue
from anabranch.engine.kernels.numba.kernel_cache import has_numba, kernel_cache
from anabranch.engine.kernels.operators import request_kernels
from tests.engine.kernels import loop_cases
from tests.engine.kernels.helpers import (
    as_region,
    check_every_form,
    compiled_calls,
    launches,
    normal,
    run_region,
    steps,
)

pytestmark = [
    pytest.mark.skipif(not has_numba(), reason="needs the jit extra"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.timeout(400),
]


def smooth(u, v):
    u[2:-2, 1:-1] += 0.25 * (u[4:, 1:-1] + u[:-4, 1:-1] + u[2:-2, 2:] - v[2:-2, :-2])


def shortest(u, v):
    u[:] = np.minimum(u, np.add.outer(u[:, 5], u[7]))


def masked(u, v):
    u[u > 0] = u[u > 0] ** 2 / v[u > 0]


def rolling(u, v):
    across = np.roll(u, 1, 0)
    u += np.roll(across, -2, axis=1) - np.roll(v, (700, -1), (0, 1)) * across


def temporary(u, v):
    total = u * v
    total += u
    total /= v
    return total + 1


def two_results(u, v):
    shared = u * v + 1
    return shared * shared, shared - u, np.abs(shared).max()


def complex_numbers(u, v):
    z, w = u + 1j * v, v.astype(complex) - 2j
    return np.where(np.abs(z) < 1.5, np.square(z) * w, np.conj(w) / z - np.power(z, 3))


def nearest(u, v):
    return np.sqrt(((u[:, None, :3] - v[None, :99, :3]) ** 2).sum(-1))


def ratio(u, v):
    u[...] = np.maximum(u / v, -9) + 1


def totals(u, v):
    product = (u * v).astype(np.float32)
    return product.sum(), product.mean()


def columns(u, v):
    return (u * v).sum(0)


EXACT = [smooth, shortest, masked, rolling, temporary, two_results, complex_numbers, nearest, ratio]


def operands(rows=400):
    return list(np.random.default_rng(rows).standard_normal((2, rows, 300)))


@functools.cache
def region(function):
    return as_region(function, *operands())


@pytest.fixture(scope="module")
def _kernels():
    """Together, since each compiling process takes seconds to start."""
    with ab.Engine(threads=2) as engine, np.errstate(all="ignore"):
        for function in (*EXACT, totals, columns):
            run_region(region(function), engine, *operands())
        with np.errstate(divide="raise"):
            run_region(region(ratio), engine, *operands())
        kernel_cache.finish()


compiled = pytest.mark.usefixtures("_kernels")


def run_compiled(engine, function, *inputs):
    with compiled_calls() as calls:
        result = run_region(region(function), engine, *inputs)
    assert calls
    return result


@compiled
@pytest.mark.parametrize("function", EXACT)
@pytest.mark.parametrize("rows", [400, 50, 1001])
def test_one_kernel_gives_numpys_very_bits(engine, function, rows):
    work = [s for s in steps(region(function)) if not s.startswith("numpy.ndarray.__")]
    assert len(work) == 1
    ours, theirs = operands(rows), operands(rows)
    for arrays in (ours, theirs):
        arrays[0][3, :4], arrays[1][3, 2:6] = (0, np.nan, np.inf, 0), (1, 0, np.inf, 0)
    loop_cases.assert_alike(run_compiled(engine, function, *ours), function(*theirs), True)
    np.testing.assert_array_equal(ours, theirs)


def test_an_update_of_a_temporary_must_not_broadcast_it(engine):
    def widening(u, v):
        total = u * 2
        total += v
        return total + 1

    u, v = operands()
    with pytest.raises(ValueError, match="non-broadcastable"):
        run_region(as_region(widening, u, v), engine, u[:1], v)


@compiled
def test_a_stencil_in_place_needs_no_copy_of_its_target(engine):
    u, v = operands(3000)
    run_compiled(engine, smooth, u, v)
    pool.forget()
    tracemalloc.start()
    try:
        run_compiled(engine, smooth, u, v)
        assert tracemalloc.get_traced_memory()[1] < u.nbytes / 2
    finally:
        tracemalloc.stop()


@compiled
def test_a_target_that_is_read_only_or_overlaps_itself_is_left_to_numpy(engine):
    (u, v), before = operands(), operands()[0]
    u.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        run_region(region(ratio), engine, u, v)
    np.testing.assert_array_equal(u, before)
    ours, theirs = (np.lib.stride_tricks.as_strided(x.copy(), strides=(8, 8)) for x in (u, u))
    run_region(region(ratio), engine, ours, v)
    ratio(theirs, v)
    np.testing.assert_array_equal(ours, theirs)


def test_a_casting_rule_is_obeyed():
    def narrowing(u, v):
        u += v * 2

    graph = ab.trace(narrowing, *operands())
    graph.inputs[0].type = ab.ir.TensorType(np.int64, (400, 300))
    with ab.Engine() as engine, pytest.raises(TypeError, match="same_kind"):
        engine.compile(graph)(np.ones((400, 300), np.int64), operands()[1])


@compiled
def test_when_errors_are_to_raise_clean_data_runs_fused_and_other_data_stores_nothing(engine):
    (u, v), (expected, _) = operands(), operands()
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        run_compiled(engine, ratio, u, v)
        ratio(expected, v)
        u[-1, -1] = expected[-1, -1] = -1
        v[-1, -1] = 0  # The maximum would hide it.
        with pytest.raises(FloatingPointError, match="divide by zero"):
            run_region(region(ratio), engine, u, v)
        v[5, 5] = u[5, 5] = expected[5, 5] = 1e308
        with pytest.raises(FloatingPointError, match="overflow"):
            run_region(as_region(lambda u, v: np.add(u, v + 0, out=u), u, v), engine, u, v)
    np.testing.assert_array_equal(u, expected)
    reports = []
    with np.errstate(divide="call", call=lambda *report: reports.append(report)):
        run_region(region(ratio), engine, u, v)
        ratio(expected, v)
    assert len(reports) == 2 and reports[0] == reports[1]
    np.testing.assert_array_equal(u, expected)


@compiled
def test_a_store_that_has_begun_is_finished_before_ctrl_c_is_raised(engine, monkeypatch):
    (u, v), (expected, _) = operands(3000), operands(3000)
    smooth(expected, v)

    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(part_queue.PartQueue, "work", interrupted)
    with launches() as seen, pytest.raises(KeyboardInterrupt):
        run_region(region(smooth), engine, u, v)
    assert len(seen) == 1 and threading.current_thread() is threading.main_thread()
    np.testing.assert_array_equal(u, expected)


@compiled
@pytest.mark.parametrize("function", [totals, columns])
def test_sums_are_accurate_and_the_same_on_any_number_of_threads(function):
    u, v = (np.abs(x) + 100 for x in operands(6000))
    results = []
    for threads in (1, 2, 5):
        with ab.Engine(threads=threads) as engine:
            results.append(run_compiled(engine, function, u, v))
    assert type(results[0][0]) is type(function(u, v)[0])
    np.testing.assert_array_equal(results[1:], results[:2])
    exact = function(u, v) if function is columns else [(u * v).sum(), (u * v).mean()]
    np.testing.assert_allclose(results[0], exact, rtol=1e-14 if function is columns else 2e-7)


def test_kernels_can_be_asked_for_before_any_run(engine):
    u, v = operands()
    update = as_region(lambda u, v: np.multiply(u, v + 7, out=u), u, v)
    request_kernels(update.graph)
    kernel_cache.finish()
    with compiled_calls() as calls:
        run_region(update, engine, u, v)
    assert calls


def test_a_read_is_not_put_off_until_after_a_write(engine):
    def function(u, v):
        before = u * 2 + v
        u[1:] = v[1:] * 3 + 1
        v[:-1] -= u[1:] * before[1:]
        return before * u + 1, np.roll(v, 1, 0) + u

    program, ours, theirs = engine.compile(ab.trace(function, *operands())), operands(), operands()
    assert sum("+" in step for step in steps(program)) == 5
    np.testing.assert_array_equal(program(*ours), function(*theirs))
    np.testing.assert_array_equal(ours, theirs)


def test_a_loop_too_small_to_gain_may_read_the_result_of_a_later_one(engine):
    def function(u, v, w):
        shared = u * v
        early = shared + 1
        w[...] = ((((shared * u + v) * u + v) * u + v) * u + v) * u + shared
        return early * 2

    ours, theirs = (np.random.default_rng(0).random((3, 3000)) for _ in range(2))
    program = engine.compile(ab.trace(function, *ours.copy()))
    np.testing.assert_array_equal(program(*ours), function(*theirs))
    np.testing.assert_array_equal(ours, theirs)


def test_an_update_of_a_temporary_keeps_its_order_and_its_errstate(engine):
    def function(u, v):
        total = u * 2
        with np.errstate(divide="ignore"):
            total /= v
        return total

    u, v = operands()
    u, v[0, 0] = u.copy("F"), 0
    with np.errstate(divide="raise"):
        result, expected = run_region(as_region(function, u, v), engine, u, v), function(u, v)
    np.testing.assert_array_equal(result, expected)
    assert result.strides == expected.strides


def test_equal_masks_that_are_updated_stay_distinct(engine):
    def function(u, v):
        first, second = u > 0, u > 0
        first &= v > 0
        second &= v > 0
        u[...] = v + 1
        return first, second

    assert not np.shares_memory(*run_region(region(function), engine, *operands(2)))


def test_the_dtype_of_out_does_not_decide_what_is_computed(engine, caplog):
    def wider(whole, out):
        np.power(np.abs(whole + 1, out=out).real + 1, 2, out=out)

    def halves(whole, out):
        np.sqrt(whole + 1, out=out)

    whole = np.arange(90_000).astype(np.uint8)
    pairs = [(wider, np.zeros(90_000, complex)), (halves, np.zeros(90_000, np.float32))]
    cases = [(function, as_region(function, whole, out), out) for function, out in pairs]
    for _ in range(2):
        for function, compiled_region, out in cases:
            ours, theirs = out.copy(), out.copy()
            run_region(compiled_region, engine, whole, ours)
            function(whole, theirs)
            np.testing.assert_array_equal(ours, theirs)
        kernel_cache.finish()
    assert not caplog.records


def run_warm(engine, function, *inputs):
    compiled_region = as_region(function, *inputs)
    run_region(compiled_region, engine, *inputs)
    kernel_cache.finish()
    with compiled_calls() as calls:
        result = run_region(compiled_region, engine, *inputs)
    assert calls
    return result


def test_a_power_of_complex_zero_has_no_sign(engine):
    zeros = np.tile([complex(a, b) for a in (0.0, -0.0) for b in (0.0, -0.0)], (400, 75))
    assert run_warm(engine, lambda z: -(z**3), zeros).tobytes() == (-(zeros**3)).tobytes()


def test_a_sum_over_operands_of_mixed_orders_is_as_accurate_as_numpys(engine):
    u, v = np.full((2, 4, 500_000), 1.1, np.float32)
    u = u.copy("F")
    result = run_warm(engine, lambda u, v: (u * v).sum(-1), u, v)
    np.testing.assert_allclose(result, (u * v).sum(-1, dtype=float), rtol=1e-6)


def fill(x, mask):
    x[mask] = 7


def add_sines(x, mask):
    x[mask] = np.sin(x[mask]) + 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs private maps that follow their file")
@pytest.mark.parametrize(("function", "dtype"), [(fill, "f8"), (fill, "u1"), (add_sines, "f8")])
def test_a_store_does_not_write_what_its_mask_leaves_out(engine, function, dtype):
    """Another thread may be writing that. Here a write would make a private copy of the page."""
    size = 1 << 18
    mask = np.arange(size) < size // 2
    mask[:999] = np.random.default_rng(0).random(999) < 0.5
    update = as_region(function, np.zeros(size, dtype), mask)
    expected = np.zeros(size, dtype)
    function(expected, mask)
    expected[size // 2 :] = 1
    for _ in range(3):
        with tempfile.TemporaryFile() as file, compiled_calls() as calls:
            shared = np.memmap(file, dtype, "w+", shape=size)
            private = np.asarray(np.memmap(file, dtype, "c", shape=size))
            run_region(update, engine, private, mask)
            shared[:] = 1
            np.testing.assert_allclose(private, expected, rtol=1e-14)
        kernel_cache.finish()
    assert calls


def test_a_cast_under_a_mask_that_is_to_raise_stores_all_or_nothing(engine):
    def function(u, v):
        u[v > 0] = v[v > 0] + u[v > 0]

    u, v = operands(2)
    ours, theirs = u.astype(np.float32), u.astype(np.float32)
    with np.errstate(over="raise"):
        run_region(update := as_region(function, ours, v), engine, ours, v)
        function(theirs, v)
        v[-1, -1] = 1e300
        with pytest.raises(FloatingPointError, match="overflow"):
            run_region(update, engine, ours, v)
    np.testing.assert_array_equal(ours, theirs)


def test_variances_and_norms_along_any_axis(engine):
    def function(x):
        return x.std(0), np.var(x + 1e3, axis=(0, 2), keepdims=True), np.linalg.norm(x, axis=-1)

    x = normal(50, 40, 70, dtype=np.float64)
    program = check_every_form(engine, ab.trace(function, x), x, tolerance=1e-12)
    assert not {"numpy.std", "numpy.var", "numpy.linalg.norm"} & set(steps(program))


@pytest.mark.parametrize("function", [f for f in EXACT if f is not complex_numbers])
def test_on_a_device_a_traced_program_gives_numpys_answer(engine, rig, function):
    program = engine.compile(ab.trace(function, *operands(9)), device=rig.device)
    assert any("+" in step for step in steps(program))
    ours, theirs = ab.to_device(operands(9), rig.device), operands(9)
    loop_cases.assert_alike(ab.to_host(program(*ours)), function(*theirs), False)
    np.testing.assert_array_equal(ab.to_host(ours), theirs)
