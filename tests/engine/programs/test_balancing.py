import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.fence import Fence
from anabranch.engine.programs.balancing import Balancer, replica_devices


@pytest.fixture
def balancer():
    return Balancer(replica_devices(["sim:0", "sim:1", "sim:2"]))


def finish_on(balancer, inputs=None):
    assignment = balancer.choose(inputs)
    assignment.end(Fence([ab.Stream(balancer.devices[assignment.index]).record()]))
    return assignment.index


def test_idle_replicas_take_turns(balancer):
    assert [finish_on(balancer) for _ in range(6)] == [0, 1, 2, 0, 1, 2]


def test_work_counts_until_its_device_has_finished_it(balancer):
    with ab.testing.hold("sim:1"):
        assert [finish_on(balancer) for _ in range(7)] == [0, 1, 2, 0, 2, 0, 2]
    assert finish_on(balancer) == 1


def test_the_holder_of_most_bytes_is_chosen_however_busy(balancer):
    inputs = {"a": ab.to_device(np.ones(2), "sim:0"), "b": [ab.to_device(np.ones(9), "sim:2")]}
    assert [balancer.choose([inputs, np.ones(99)]).index for _ in range(3)] == [2, 2, 2]
    assert balancer.choose(inputs, among=[0, 1]).index == 0


def test_a_failed_device_is_never_chosen(balancer):
    there = ab.to_device(np.ones(2), "sim:1")
    with ab.testing.inject_fault("sim:1", ab.DeviceError("lost")):
        assert [balancer.choose(there).index for _ in range(4)] == [0, 2, 0, 2]
        with pytest.raises(ab.DeviceError, match="lost"):
            balancer.choose(among=[1])


@pytest.mark.parametrize(
    ("devices", "error", "words"),
    [("sim:0", TypeError, "a list"), ([], ValueError, "empty"), (["gpu"], ab.DeviceError, "gpu")],
)
def test_bad_devices_are_named(devices, error, words):
    with pytest.raises(error, match=words):
        replica_devices(devices)
