"""What a capture promises, on the simulator and on a GPU alike."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.capture import capture_for
from anabranch.devices.pool import POOL_STREAMS


@pytest.fixture
def home(rig):
    with ab.Stream(rig.device) as stream:
        yield stream.backend_stream


def test_captured_work_runs_only_at_a_launch_and_on_the_same_memory(rig, home):
    x, made = rig.full(1), []
    with capture_for(home) as capture:
        event = capture.add(lambda: x.__iadd__(1))
        capture.add(lambda: made.append(x * 2), [event])
    assert rig.read(x) == 1
    for expected in (2, 3):
        capture.launch()
        assert (rig.read(x), rig.read(made[0])) == (expected, 2 * expected)


def test_a_simulated_result_is_garbage_until_the_first_launch():
    with ab.Stream("sim:0") as stream:
        x, made = ab.to_device(np.ones(4), "sim:0"), []
        with capture_for(stream.backend_stream) as capture:
            capture.add(lambda: made.append(x + 1))
        assert np.isnan(ab.to_host(made[0])).all()


def test_temporaries_outlive_other_allocations(rig, home):
    x, made = rig.full(1), []
    with capture_for(home) as capture:
        capture.add(lambda: made.append((x + 1) * 2 + x))
    assert (capture.allocations, capture.nbytes) == (3, 3 * x.nbytes)
    others = [rig.full(9) for _ in range(8)]
    capture.launch()
    assert [rig.read(array) for array in (*made, *others)] == [5] + [9] * 8


def test_independent_work_gets_branches_and_a_chain_keeps_one(rig, home):
    x, streams, made = rig.full(1), [], []

    def work(source):
        streams.append(ab.current_stream())
        made.append(source + 1)

    with capture_for(home) as capture:
        events = [capture.add(lambda: work(x)) for _ in range(POOL_STREAMS + 2)]
        capture.add(lambda: work(made[4]), [events[4]])
        capture.add(lambda: work(made[0] + made[5]), [events[0], events[5]])
    capture.launch()
    assert [rig.read(array) for array in made] == [2] * (POOL_STREAMS + 2) + [3, 5]
    assert len(set(streams[:POOL_STREAMS])) == len(set(streams)) == POOL_STREAMS
    assert streams[-2] == streams[4]


def swallowed_wait(xp, x):
    with pytest.raises(ab.DeviceError):
        ab.current_stream().synchronize()


REFUSED = {
    "a read": lambda xp, x: float(x[0, 0]),
    "a download": lambda xp, x: x.get(),
    "a wait": lambda xp, x: ab.current_stream().synchronize(),
    "a wait whose error is swallowed": swallowed_wait,
    "a size from the data": lambda xp, x: xp.nonzero(x),
    "a mask": lambda xp, x: x[x > 0],
    "an upload": lambda xp, x: xp.asarray(np.ones(3)),
    "an upload of a list": lambda xp, x: xp.asarray([1.0, 2.0]),
    "an upload of an index": lambda xp, x: x[[0, 1]],
    "our own upload": lambda xp, x: ab.to_device(np.ones(3), ab.current_device()),
    "cuBLAS": lambda xp, x: x @ x,
    "cuSOLVER": lambda xp, x: xp.linalg.inv(x),
    "cuRAND": lambda xp, x: xp.random.rand(4),
    "an FFT": lambda xp, x: xp.fft.fft(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_captured_fails_and_leaves_the_device_usable(rig, home, name):
    xp = rig.device.xp
    x = xp.eye(4)
    if name != "a wait whose error is swallowed":
        REFUSED[name](xp, x)
    with pytest.raises(RuntimeError), capture_for(home) as capture:
        capture.add(lambda: x + 1)
        capture.add(lambda: REFUSED[name](xp, x))
    assert ab.current_stream().backend_stream is home
    assert ab.to_host(x + x).trace() == 8
