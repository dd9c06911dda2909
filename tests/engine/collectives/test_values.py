"""Collectives give NumPy's answers, move no more than they must, and refuse bad input."""

import concurrent.futures
import functools
import subprocess
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anabranch as ab
from anabranch.devices.device import backend_of
from anabranch.engine.collectives import reducing
from tests.engine.collectives.helpers import (
    CALLS,
    EXPECTED,
    SIMS,
    assert_results,
    complete,
    halos,
    numbered,
    placed,
    produced,
)
from tests.rigs import TIMEOUT

OPS = ["sum", "mean", "max", "min"]
every_collective = pytest.mark.parametrize("name", CALLS)


@given(st.data())
@settings(max_examples=150)
def test_random_collectives_give_numpys_answers(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    devices = data.draw(st.lists(st.sampled_from(["cpu", *SIMS[:4]]), min_size=1, max_size=5))
    shape = data.draw(st.lists(st.sampled_from([3, 2, 1, 0]), min_size=1, max_size=3))
    axis, name = draw(*range(-len(shape), len(shape))), draw(*CALLS)
    random, dtype = np.random.default_rng(0), draw("f8", "f4", "i2", "?")
    arrays, parts, late = [], [], []
    for device in devices:
        if name != "all_reduce":
            shape[axis] = draw(2, 0, 1, 5, 7)
        arrays.append(array := random.integers(0, 99, shape).astype(dtype))
        # A view that is neither packed nor in order.
        part = ab.to_device(array.T[::-1].copy(), device)[::-1].T
        form = draw("array", "done", "pending")
        parts.append(part if form == "array" else ab.Future())
        if form == "done":
            complete(parts[-1], array, device)
        elif form == "pending":
            late.append((parts[-1], part))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reducing, "LARGE_BYTES", draw(0, 1 << 20))
        if name == "scatter":
            results = ab.scatter(parts[0], devices, axis)
            expected = np.array_split(arrays[0], len(devices), axis)
        elif name == "broadcast":
            results, expected = ab.broadcast(parts[0], devices), [arrays[0]] * len(devices)
        elif name == "all_reduce":
            results = ab.all_reduce(parts, op := draw(*OPS))
            expected = [getattr(np.stack(arrays), op)(axis=0)] * len(devices)
        elif name == "all_gather":
            results = ab.all_gather(parts, axis)
            expected = [np.concatenate(arrays, axis)] * len(devices)
        else:
            options = draw(1, 0, 2, 6, 23), axis, draw(False, True)
            results, expected = ab.exchange_halos(parts, *options), halos(arrays, *options)
        for future, part in data.draw(st.permutations(late)):
            future.set_result(part)
        assert_results(results, expected, devices)


@every_collective
@pytest.mark.parametrize("rows", [5, 0, 1 << 16])
def test_devices_of_all_kinds_take_part_together(rig, name, rows):
    devices = [rig.device, "cpu", rig.other, rig.device, "sim:5"]
    arrays = numbered(len(devices), rows)
    for parts in (placed(arrays, devices), produced(arrays, devices)):
        assert_results(CALLS[name](parts, devices), EXPECTED[name](arrays), devices)


def test_a_wide_halo_along_the_last_axis_takes_parts_of_edges(rig):
    devices = [rig.device, rig.other, rig.other, rig.device]
    arrays = np.split(np.arange(30, dtype=np.float32).reshape(3, 10), [4, 4, 5], axis=1)
    for periodic in (False, True):
        results = ab.exchange_halos(placed(arrays, devices), 3, axis=-1, periodic=periodic)
        assert_results(results, halos(arrays, 3, -1, periodic), devices)


def test_one_periodic_part_is_padded_as_numpy_wraps_it():
    x = np.arange(3)
    assert_results(ab.exchange_halos([x], 7, periodic=True), [np.pad(x, 7, "wrap")], ["cpu"])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtypes", ["???", "bbb", "eee", "FFF", "bfd"])
def test_a_reduction_has_numpys_dtype(rig, op, dtypes):
    devices = [rig.device, rig.other, "cpu"]
    rows = [[127, 0, 1, 120], [127, 0, 0, 60], [127, 0, 0, -90]]
    scale = 500 if dtypes == "eee" and op != "sum" else 1  # Their sum is too large for float16.
    arrays = [
        (np.array(row) * scale).astype(dtype) for row, dtype in zip(rows, dtypes, strict=True)
    ]
    expected = getattr(np.stack(arrays), op)(axis=0)
    assert_results(ab.all_reduce(placed(arrays, devices), op), [expected] * 3, devices)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ">f4", "u1"])
@pytest.mark.parametrize("devices", [["cpu", "cpu"], ["cpu", "sim:0"]])
def test_rarer_dtypes_are_reduced(op, dtype, devices):
    arrays = [np.array([200, 3], dtype), np.array([100, 4], dtype)]
    expected = getattr(np.stack(arrays), op)(axis=0)
    assert_results(ab.all_reduce(placed(arrays, devices), op), [expected] * 2, devices)


@pytest.mark.parametrize("op", OPS)
def test_a_nan_in_any_part_spreads_as_in_numpy(rig, op):
    nan, inf, devices = np.nan, np.inf, [rig.device, rig.other, rig.device]
    rows = np.float32([[nan, 1, 1, inf, -inf], [2, nan, 2, -inf, 1], [3, 3, nan, 0, 2]])
    with np.errstate(invalid="ignore"):
        expected = getattr(rows, op)(axis=0)
    assert_results(ab.all_reduce(placed(rows, devices), op), [expected] * 3, devices)


def test_numbers_and_arrays_of_no_axes_are_reduced(rig):
    parts = [1, ab.to_device(np.array(2.0), rig.device), np.float32(6)]
    assert_results(ab.all_reduce(parts, "mean"), [np.array(3.0)] * 3, ["cpu", rig.device, "cpu"])


@pytest.mark.parametrize("size", [1000, 100_003])
def test_every_device_gets_the_bits_of_a_sum_from_first_to_last(rig, size):
    devices = [rig.other, rig.device, "cpu", "sim:2", "sim:3"]
    arrays = np.random.default_rng(0).lognormal(0, 5, (5, size)).astype(np.float32)
    expected = functools.reduce(np.add, arrays)
    assert (expected != functools.reduce(np.add, arrays[::-1])).any()
    parts = [ab.Future() for _ in devices]
    results = ab.all_reduce(parts)
    for n in (3, 0, 4, 2, 1):
        complete(parts[n], arrays[n], devices[n])
    assert_results(results, [expected] * 5, devices)


def test_gathered_parts_are_promoted_as_concatenate_does(rig):
    arrays, devices = [np.int8([1, 2]), np.float32([0.5])], [rig.device, rig.other]
    assert_results(ab.all_gather(placed(arrays, devices)), [np.float32([1, 2, 0.5])] * 2, devices)


@every_collective
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("form", ["array", "pending"])
def test_results_share_memory_with_nothing(name, device, count, form):
    arrays, devices = numbered(count), [device] * count
    originals = placed(arrays, devices)
    parts = originals if form == "array" else [ab.Future() for _ in devices]
    results = CALLS[name](parts, devices)
    for part, original in zip(parts, originals, strict=True) if form == "pending" else ():
        part.set_result(original)
    for result, expected in zip(results, EXPECTED[name](arrays), strict=True):
        assert_results([result], [expected], [device])
        result.value()[...] = -1
    np.testing.assert_array_equal(ab.to_host(originals), arrays)


@every_collective
def test_parts_may_be_lazy_or_of_another_library(name):
    arrays, foreign = numbered(3), concurrent.futures.Future()

    class Exported:
        __dlpack__, __dlpack_device__ = arrays[2].__dlpack__, arrays[2].__dlpack_device__

    results = CALLS[name]([foreign, ab.Lazy(np.copy, arrays[1]), Exported()], ["cpu"] * 3)
    foreign.set_result(arrays[0])
    assert_results(results, EXPECTED[name](arrays), ["cpu"] * 3)


def test_collectives_load_no_scheduler_and_no_graphs():
    script = (
        "import sys, anabranch as ab\n"
        "ab.wait_all(ab.all_reduce(ab.scatter([1, 2], ['sim:0', 'cpu'])))\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = {f"anabranch.engine.{name}" for name in ("engine", "runtime", "ir", "compiler")}
    assert unwanted.isdisjoint(loaded)


def test_a_profile_shows_a_collective_on_each_device(engine, tmp_path):
    with engine.profile() as profile:
        ab.wait_all(ab.exchange_halos(placed(numbered(2), SIMS[:2]), 1))
    ab.wait_all(ab.all_gather(placed(numbered(2), SIMS[:2])))
    profile.save(tmp_path / "trace.json")
    trace = (tmp_path / "trace.json").read_text()
    assert all(word in trace for word in ("exchange_halos", "sim:0", "sim:1"))
    assert "all_gather" not in trace


# Bytes


@pytest.fixture
def traffic(monkeypatch):
    """Counts the bytes of one kind of device, by direction and device."""

    def watch(device):
        backend, moved = backend_of(device), Counter()

        def counting(method, array, *args, **kwargs):
            if method.__name__ == "copy_across":
                moved["out", backend.device_of(array)] += array.nbytes
                moved["in", args[0]] += array.nbytes
                moved["copies"] += 1
            else:
                moved["host"] += array.nbytes
            return method(array, *args, **kwargs)

        for name in ("copy_across", "upload", "download"):
            monkeypatch.setattr(backend, name, functools.partial(counting, getattr(backend, name)))
        return moved

    return watch


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_a_large_reduction_moves_under_twice_the_array_for_each_device(rig, traffic, count):
    if rig.device.kind != "sim" and count > 2:
        pytest.skip("needs more than two GPUs")
    devices = [rig.device, rig.other, *SIMS[2:count]]
    parts = placed([x := np.ones(120 * 1024, np.float32)] * count, devices)
    moved = traffic(rig.device)
    ab.wait_all(ab.all_reduce(parts))
    for device in devices:
        assert moved["in", device] == moved["out", device] == 2 * x.nbytes * (count - 1) // count
    assert moved["host"] == 0


def test_a_small_reduction_takes_two_copies_for_each_further_device(traffic):
    parts, moved = placed(numbered(8), SIMS), traffic(SIMS[0])
    ab.wait_all(ab.all_reduce(parts))
    assert (moved["copies"], moved["host"]) == (14, 0)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("scatter", 3), ("broadcast", 6), ("all_gather", 6), ("exchange_halos", 2)],
)
def test_a_device_gets_only_the_rows_that_it_lacks_and_none_by_the_host(rig, traffic, name, rows):
    devices, arrays = [rig.device, rig.other], numbered(2)
    parts, moved = placed(arrays, devices), traffic(rig.device)
    ab.wait_all(CALLS[name](parts, devices))
    assert (moved["in", rig.other], moved["host"]) == (rows * arrays[0][0].nbytes, 0)


# Bad input

X = np.ones((4, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ab.scatter(X, "sim:0"), TypeError, "scatter takes a list of devices, got str"),
        (lambda: ab.broadcast(X, 2), TypeError, "list of devices, got int"),
        (lambda: ab.broadcast(X, []), ValueError, "empty list of devices"),
        (lambda: ab.scatter(X, ["sim:0", "gpu"]), ab.DeviceError, "'gpu' is no device"),
        (lambda: ab.scatter(X, ["cuda:99"]), ab.DeviceError, "cuda:99|CuPy"),
        (lambda: ab.scatter(X, ["cpu"], axis=None), TypeError, "axis must be an integer"),
        (lambda: ab.all_reduce(X), TypeError, "list of parts, got ndarray"),
        (lambda: ab.all_gather(ab.Future()), TypeError, "list of parts, got Future"),
        (lambda: ab.all_gather([]), ValueError, "empty list of parts"),
        (lambda: ab.all_reduce([X], "prod"), ValueError, "op must be 'sum'.* got 'prod'"),
        (lambda: ab.exchange_halos([X], -1), ValueError, "width must not be negative"),
        (lambda: ab.exchange_halos([X], 1.5), TypeError, "width must be an integer"),
    ],
)
def test_a_bad_argument_is_refused_by_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ab.scatter(X, SIMS, axis=2), "scatter: axis 2 is out of bounds"),
        (lambda: ab.all_gather([1.0, 2.0]), "all_gather: axis 0 is out of bounds"),
        (lambda: ab.all_reduce([X, X, X[:1]]), r"one shape.* \(4, 2\) and part 2 has \(1, 2\)"),
        (lambda: ab.all_reduce([X, X.T]), "one shape"),
        (lambda: ab.all_gather([X, X[:, :1]]), "differ only along axis 0, but part 0"),
        (lambda: ab.all_gather([X, X[0]], -1), "differ only along axis -1"),
        (lambda: ab.exchange_halos([X, X[:, :1]], 1), "differ only along axis 0"),
        (lambda: ab.all_reduce([X, X.astype(str)]), "needs numbers, but part 1"),
        (lambda: ab.all_reduce([X, None]), "part 1 of all_reduce must be one array.* got NoneType"),
        (lambda: ab.broadcast({"w": X}, SIMS), "must be one array.* got dict"),
        (lambda: ab.all_reduce([(X, X[0])] * 2), "must be one array.* got tuple"),
        (lambda: ab.all_gather([ab.to_device([X, X], "sim:0")]), "must be one array.* got list"),
        (lambda: ab.all_gather([np.ma.array(X), X]), "part 0 of all_gather.* lose its mask"),
    ],
)
def test_bad_parts_fail_the_results(call, message):
    for result in call():
        with pytest.raises(ValueError, match=message):
            result.result(TIMEOUT)
