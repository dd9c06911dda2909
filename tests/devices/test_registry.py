"""A back end that is added as CONTRIBUTING.md says, in a process that has no other."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from anabranch.devices.registry import register

SETUP = """
import sys
import numpy as np
import anabranch as ab
from anabranch.devices.registry import has_streams, register

register("toy", "tests.devices.toy_backend")
assert ab.Device("toy") == "toy:0" and not has_streams()
x = ab.to_device(np.ones(4, np.float32), "toy:0")
from tests.devices.toy_backend import paused

def produced(factor):
    with ab.Stream("toy:0"):
        future = ab.Future()
        future.set_result(x * factor)
    return future

def queued(future):
    return next(ab.as_completed([future], 60))

def read(array):
    return ab.to_host(array).tolist()
"""


def run(*parts):
    end = "assert not {'cupy', 'anabranch.devices.sim'} & set(sys.modules)"
    script = "\n".join(map(textwrap.dedent, (*parts, end)))
    command = [sys.executable, "-W", "error", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert not (done.returncode or done.stderr), done.stderr


def test_the_futures_of_a_new_back_end_record_events_and_order_their_readers():
    script = """
    assert read(x) == [1] * 4
    with paused():
        two = produced(2)
        (event,) = two.fence.events
        assert event.source.device == "toy:0" and not event.query()
        with ab.Stream("toy:0"):
            unordered = two.value() + 1
    assert np.isnan(read(unordered)).all()
    with paused():
        child = produced(2).then(lambda parent: parent.value() + 1)
    assert read(child.result()) == [3] * 4
    with paused():
        two, three = produced(2), produced(3)
        both = ab.collect_all([two, three]).then(lambda _: two.value() * three.value())
    assert read(both.result()) == [6] * 4

    sys.modules["cupy"] = None  # Or the list would import it.
    assert ab.available_devices() == ["cpu", "toy:0"]
    del sys.modules["cupy"]
    try:
        ab.Stream("toy:1")
    except ab.DeviceError as error:
        assert "there is no toy:1" in str(error)
    else:
        raise AssertionError
    """
    run(SETUP, script)


def test_tasks_and_graphs_run_in_order_on_a_new_back_end():
    script = """
    def function(a):
        for _ in range(8):  # Enough for a replay to be tried.
            a = a + 1
        return (a + 1) * (a * 2)

    with ab.Engine(threads=2) as engine:
        with paused():
            future = queued(engine.submit(ab.task(lambda a: a + 1, device="toy:0"), produced(2)))
        assert read(future.result()) == [3] * 4

        graph = ab.trace(function, np.ones(4, np.float32))
        program = engine.compile(graph, device="toy:0")
        for factor in range(6):
            with paused():
                future = queued(program.submit(produced(factor)))
            assert read(future.result()) == [function(factor)] * 4
        written = ab.to_device(np.ones(4, np.float32), "toy:0")
        graph = ab.trace(lambda a: np.add(a, 1, out=a), np.ones(4, np.float32))
        engine.compile(graph, device="toy:0")(written)
        assert read(written) == [2] * 4
        with engine.profile():
            assert read(program(np.ones(4, np.float32))) == [function(1)] * 4
    """
    run(SETUP, script)


def test_the_arrays_of_a_library_that_the_user_imports_first_are_found():
    script = """
    import sys, types
    import anabranch as ab
    from anabranch.devices.registry import register

    register("toy", "tests.devices.toy_backend", library="toy_library")
    ab.Future().set_result([object()])
    assert "tests.devices.toy_backend" not in sys.modules
    sys.modules["toy_library"] = types.ModuleType("toy_library")
    ab.Future().set_result([object()])
    assert "tests.devices.toy_backend" in sys.modules
    """
    run(script)


@pytest.mark.parametrize("kind", ["cpu", "sim", "toy:0", ""])
def test_a_name_that_is_taken_or_could_not_be_parsed_is_refused(kind):
    with pytest.raises(ValueError, match="cannot name"):
        register(kind, "anything")
