"""With `device=`, arrays stay there for as long as nothing on the host needs them."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.device import backend_of
from anabranch.engine.jit.mirrors import Mirrors
from tests.jit_checks import assert_same


@pytest.fixture
def copies(rig, monkeypatch):
    """The sizes of the arrays that have gone up to the device, and down from it."""
    backend, sizes = backend_of(rig.device), {"upload": [], "download": []}
    for name, seen in sizes.items():

        def counted(array, *args, copy=getattr(backend, name), seen=seen, **kwargs):  # noqa: B008
            seen.append(array.size)
            return copy(array, *args, **kwargs)

        monkeypatch.setattr(backend, name, counted)
    return sizes


def laplacian(u):
    return u[2:] - 2 * u[1:-1] + u[:-2]


class Rod:
    def __init__(self, u):
        self.u, self.time = u, 0.0

    @ab.jit
    def step(self, rate):
        self.u[1:-1] += rate * laplacian(self.u)
        self.u *= 0.99
        self.time += rate


def simulate(u, steps):
    rod = Rod(u)
    for number in range(steps):
        if number % 2 == 0:
            rod.step(0.1)
    return rod.u, rod.time


def test_a_time_loop_copies_each_array_once_each_way(ran, rig, copies):
    ours, theirs = np.linspace(0, 1, 50) ** 2, np.linspace(0, 1, 50) ** 2
    result = ab.jit(simulate, device=rig.device)(ours, 20)
    assert copies == {"upload": [50], "download": [48, 50]}
    assert_same([result, ours], [simulate(theirs, 20), theirs])


def test_arguments_on_the_device_stay_there_and_the_host_does_not_wait(ran, rig, copies):
    def diffuse(u, steps):
        for _ in range(steps):
            u[1:-1] += 0.1 * laplacian(u)
        return u * 2, steps

    start = np.linspace(0, 1, 50) ** 2
    jitted = ab.jit(diffuse, device=rig.device)
    jitted(ab.to_device(start, rig.device), 4)  # Loading a kernel waits for a whole GPU.
    u = ab.to_device(start, rig.device)
    with rig.stall():
        result, _ = jitted(u, 20)
        assert copies["download"] == []
    assert result.device == u.device
    assert_same(ab.to_host([result, u]), [diffuse(start, 20)[0], start])


def test_foreign_code_gets_real_arrays_and_its_writes_count(ran, rig):
    def function(x):
        y = x * 2 + 1
        y.sort()
        np.copyto(x, np.cumsum(y.tolist()))
        return x - y, x

    ours, theirs = np.array([3.0, 1.0, 2.0]), np.array([3.0, 1.0, 2.0])
    assert_same([ab.jit(function, device=rig.device)(ours), ours], [function(theirs), theirs])


def test_what_is_kept_in_an_object_is_filled_in_at_once(ran, rig, monkeypatch):
    def advance(rod, kept):
        rod.u = rod.u * 2 + 1
        kept["pair"] = rod.u * 2 + 1, 0
        kept["all"].append(rod.u * 3 + 1)

    monkeypatch.setattr(Mirrors, "drop", lambda mirrors: None)  # As other threads see it.
    rod, kept = Rod(np.ones(2)), {"all": [], "pair": None}
    ab.jit(advance, device=rig.device)(rod, kept)
    assert [rod.u[0], kept["pair"][0][0], kept["all"][0][0]] == [3, 7, 10]


def test_an_argument_on_the_device_is_itself_under_every_name(ran, rig):
    def function(a, state, host):
        a += 1
        print(end="")
        state["u"] *= 10
        state["kept"] = a
        return a * host + 1, state, host

    a, host = rig.full(1.0, 2), np.ones(2, np.float32)
    state = {"u": a}
    result, same, same_host = ab.jit(function, device=rig.device)(a, state, host)
    assert (rig.read(a), rig.read(result)) == (20, 21)
    assert same is state and state["kept"] is a and same_host is host


def test_an_array_that_the_function_makes_comes_back_where_the_arguments_are(ran, rig):
    def function(a):
        out = np.zeros(3, np.float32)
        out[1:] = a * 2 + 1
        return out

    result = ab.jit(function, device=rig.device)(rig.full(1.0, 2))
    assert type(result) is not np.ndarray and ab.to_host(result).tolist() == [0, 3, 3]


def test_what_the_device_lacks_runs_on_the_cpu(ran, rig):
    def function(x):
        return np.maximum.accumulate(x * 2 - 3) + x * x

    jitted, x = ab.jit(function, device=rig.device), np.array([3.0, 1.0, 4.0])
    assert_same(jitted(x), function(x))
    assert_same(ab.to_host(jitted(ab.to_device(x, rig.device))), function(x))
    assert len(ran) == 2 and "at least once" not in jitted.explain()
    assert f"on the CPU: {rig.device} lacks numpy.maximum.accumulate" in jitted.explain()
    assert f"fused on {rig.device}: multiply+subtract" in jitted.explain()


def test_only_what_was_written_goes_back(ran, rig, copies):
    def update(part):
        part += part * 2

    whole = np.ones(8)
    ab.jit(update, device=rig.device)(whole[2:4])
    assert whole.tolist() == [1, 1, 3, 3, 1, 1, 1, 1] and copies["download"] == [2]


def test_a_small_part_of_a_large_array_goes_by_itself(ran, rig, copies):
    whole = np.ones((1000, 300))
    assert_same(ab.jit(lambda x: x[5] * 2 + 1, device=rig.device)(whole), np.full(300, 3.0))
    assert copies["upload"] == [300]


def test_writes_before_an_error_are_kept(ran, rig):
    def function(x):
        x *= x + 1
        raise KeyError

    x = np.full(2, 2.0)
    with pytest.raises(KeyError):
        ab.jit(function, device=rig.device)(x)
    assert x.tolist() == [6, 6] and ran


def test_a_devices_own_arrays_are_fused_where_they_are(ran, rig):
    jitted = ab.jit(lambda x: (x * 2 + 1) * x)
    result = jitted(rig.full(2.0))
    assert rig.read(result) == 10
    assert [program.device for program in ran] == [rig.device]


def test_results_come_back_to_the_device_of_the_arguments(ran):
    def function(x):
        x += x * 2
        return x + 1

    x = ab.to_device(np.ones(2), "sim:1")
    result = ab.jit(function, device="sim:0")(x)
    assert result.device == "sim:1" and [program.device for program in ran] == ["sim:0"] * 2
    assert_same(ab.to_host([result, x]), [np.full(2, 4.0), np.full(2, 3.0)])


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_results_are_laid_out_as_numpys_are(ran, rig, axes):
    def function(x):
        y, z = x[1:] * 2 + x[:-1], x.sum(axis=0)
        print(end="")
        return y, z, (y + 1).ravel("K"), y.strides, z.strides

    x = np.arange(210.0).reshape(5, 6, 7).transpose(axes)
    jitted = ab.jit(function, device=rig.device)
    for _ in range(2):
        assert_same(jitted(x), function(x))
    assert ran


def test_code_that_cannot_be_rewritten_works_on_the_arguments_themselves(rig):
    def steps(x):
        for _ in range(3):
            x += 1
            yield

    x = rig.full(1.0)
    list(ab.jit(steps, device=rig.device)(x))
    assert rig.read(x) == 4


def test_an_absent_device_is_an_error():
    with pytest.raises(ab.DeviceError):
        ab.jit(lambda x: x + 1, device="cuda:99")(np.ones(2))
