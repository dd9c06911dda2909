"""A fault reaches exactly the work that needs the device, and any pending future can be ended."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.testing import hold, inject_fault
from tests.rigs import TIMEOUT, queued

X = np.ones(2)


def add_one(x):
    return x + 1


def on(device):
    return ab.task(add_one, device)


def program(engine, **options):
    return engine.compile(ab.trace(add_one, X), **options)


def fault():
    return inject_fault("sim:0", ab.DeviceError("a fault"))


def moved_by_callback(device):
    return lambda engine: engine.submit(on("sim:0"), X).then(
        lambda parent: ab.to_device(parent.value() + 1, device)
    )


# Each gives a future of threes that came through sim:0, and has left it.
LEFT = {
    "a task on the CPU": lambda engine: engine.submit(on("cpu"), engine.submit(on("sim:0"), X)),
    "a task on sim:1": lambda engine: engine.submit(on("sim:1"), engine.submit(on("sim:0"), X)),
    "a download": lambda engine: program(engine, device="sim:0", output_device="cpu").submit(X + 1),
    "a run on sim:1": lambda engine: program(engine, device="sim:1").submit(
        program(engine, device="sim:0").submit(X)
    ),
    "a callback to the CPU": moved_by_callback("cpu"),
    "a callback to sim:1": moved_by_callback("sim:1"),
}
GOING_ON = {
    "wait": lambda engine, future: future.wait(TIMEOUT) + 1,
    "result": lambda engine, future: future.result(TIMEOUT) + 1,
    "then": lambda engine, future: future.then(lambda parent: parent.value() + 1).result(TIMEOUT),
    "gather": lambda engine, future: ab.gather([future]).result(TIMEOUT)[0] + 1,
    "a function": lambda engine, future: engine.submit(add_one, future).result(TIMEOUT),
    "a task on the CPU": lambda engine, future: engine.submit(on("cpu"), future).result(TIMEOUT),
    "a task on sim:1": lambda engine, future: engine.submit(on("sim:1"), future).result(TIMEOUT),
    "a run": lambda engine, future: program(engine, device="sim:1").submit(future).result(TIMEOUT),
}


@pytest.mark.parametrize("leave", LEFT.values(), ids=LEFT)
def test_a_finished_result_that_has_left_the_device_can_still_be_used(engine, leave):
    future = leave(engine)
    future.result(TIMEOUT)
    with fault():
        found = {name: ab.to_host(use(engine, future)).tolist() for name, use in GOING_ON.items()}
    assert found == {name: [4, 4] for name in GOING_ON}


@pytest.mark.parametrize("leave", LEFT.values(), ids=LEFT)
def test_pending_work_on_a_result_that_has_left_the_device_goes_on(engine, leave):
    future, later = leave(engine), ab.Future()
    future.result(TIMEOUT)
    pending = [
        engine.submit(lambda x, _: x, future, later),
        ab.gather([future, later]).then(lambda both: both.value()[0]),
        future.then_async(lambda parent: later.then(lambda _: parent.wait())),
    ]
    with fault():
        later.set_result(None)
        assert [ab.to_host(each.result(TIMEOUT)).tolist() for each in pending] == [[3, 3]] * 3


async def wait_for_ever(x):
    await ab.Future()


def under_a_stream(engine, x, never):
    with ab.Stream("sim:0"):  # With a future for an input, its device would still be open.
        return engine.submit(wait_for_ever, None)


@contextlib.contextmanager
def held_engine():
    """A close waits for the device, so the `close` that this gives runs on another thread."""
    engine = ab.Engine(1)
    try:
        with ThreadPoolExecutor(1) as closer, hold("sim:0"):
            yield engine, lambda: closer.submit(engine.close, cancel=True)
    finally:
        engine.close(cancel=True)


# Each gives a future that needs sim:0, and stays pending while it is held. `x` is an array there.
PENDING = {
    "a placed task": lambda engine, x, never: engine.submit(on("sim:0"), never),
    "a coroutine under a stream": under_a_stream,
    "a function of an array": lambda engine, x, never: engine.submit(np.add, x, never),
    "a function of a future": lambda engine, x, never: engine.submit(
        np.add, engine.submit(add_one, x), never
    ),
    "a function that returned a future": lambda engine, x, never: engine.submit(lambda x: never, x),
    "a coroutine of an array": lambda engine, x, never: engine.submit(wait_for_ever, x),
    "a coroutine of a future": lambda engine, x, never: engine.submit(
        wait_for_ever, engine.submit(add_one, x)
    ),
    "a coroutine callback": lambda engine, x, never: engine.submit(add_one, x).then_async(
        lambda parent: engine.submit(wait_for_ever, parent)
    ),
    "a run": lambda engine, x, never: program(engine, device="sim:0").submit(never),
    "a run with a check": lambda engine, x, never: engine.compile(
        ab.trace(np.take, X, np.array([0])), device="sim:0"
    ).submit(x, np.array([0])),
    "a download": lambda engine, x, never: program(
        engine, device="sim:0", output_device="cpu"
    ).submit(x),
    "a task on the CPU": lambda engine, x, never: engine.submit(on("cpu"), x),
    "a run on the CPU": lambda engine, x, never: program(engine).submit(x),
}


@pytest.mark.parametrize("start", PENDING.values(), ids=PENDING)
@pytest.mark.parametrize(
    ("end", "error"),
    [("fault", ab.DeviceError), ("cancel", ab.FutureCancelled), ("close", ab.Error)],
)
def test_a_pending_future_of_the_device_is_ended_by(end, error, start):
    never, called = ab.Future(), []
    with held_engine() as (engine, close):
        future = start(engine, ab.to_device(X, "sim:0"), never)
        children = [future.then(lambda done: called.append(done.exception())) for _ in range(3)]
        queued(engine.submit(int))
        assert not future.done()
        with fault() if end == "fault" else contextlib.nullcontext():
            if end != "fault":
                future.cancel() if end == "cancel" else close()
            queued(future, *children)
    assert isinstance(future.exception(), error)
    assert called == [future.exception()] * 3


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_a_task_whose_value_waits_for_a_download_is_ended_by(engine, end):
    labels = program(engine, device="sim:0", output_device="cpu")(X)
    with held_engine() as (held, close):
        future = held.submit(ab.task(lambda x: (x + 1, labels), "sim:0"), X)
        queued(held.submit(int))
        future.cancel() if end == "cancel" else close()
        queued(future)


def test_every_callback_of_a_future_whose_device_has_failed_is_called_with_the_error(engine):
    seen = []

    def note(parent):
        seen.append(type(parent.exception()))
        return "fallback"

    with hold("sim:0"):
        future = engine.submit(on("sim:0"), X)
        queued(future)
        with fault():
            children = [future.then(note), future.then(note), future.then(note, executor=engine)]
            assert [child.result(TIMEOUT) for child in children] == ["fallback"] * 3
    assert seen == [ab.DeviceError] * 3


def test_gather_lists_a_fault_beside_the_other_results(engine):
    with hold("sim:0"):
        members = [engine.submit(on(device), X) for device in ("cpu", "sim:0", "sim:1")]
        queued(*members)
        with fault():
            first, error, last = ab.gather(members, return_exceptions=True).result(TIMEOUT)
    assert isinstance(error, ab.DeviceError)
    assert first.tolist() == ab.to_host(last).tolist() == [2, 2]


def test_a_coroutine_finishes_its_clean_up_while_the_device_has_failed(engine):
    started, closed = threading.Event(), threading.Event()

    async def serve(x):
        try:
            asyncio.get_running_loop().call_soon(started.set)
            await ab.Future()
        finally:
            for _ in range(3):
                await asyncio.sleep(0)
            closed.set()

    future = engine.submit(ab.task(serve, "sim:0"), X)
    assert started.wait(TIMEOUT)
    with fault():
        assert closed.wait(TIMEOUT)
        with pytest.raises(ab.DeviceError):
            future.result(TIMEOUT)
