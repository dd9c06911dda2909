"""The ways to read an outcome. Each gives what `look` saw, under the reader's own streams.

A way that needs no host wait does all of its reading while the devices are still held.
"""

import contextlib
from functools import partial
from typing import NamedTuple

import anabranch as ab
from tests.streams.work import Scenes, beside, device_of


class Seen(NamedTuple):
    error: Exception | None
    copies: list
    events: list


def look(number, touched, read):
    """Call `read`. Then copy and overwrite its value and all that the work has touched."""
    try:
        error, arrays = None, [*touched, read()]
    except TimeoutError:
        raise
    except Exception as caught:
        error, arrays = caught, touched
    scene, copies, events = Scenes.by_number[number], [], []
    if isinstance(error, ab.DeviceError | ab.RaceError):
        return Seen(error, copies, events)
    scene.follow_submitter_if_never_called()
    for array in arrays:
        with beside(array):
            copies.append(array.copy())
            array[...] = -1
            events.append(ab.current_stream(device_of(array)).record())
    return Seen(error, copies, events)


def unwrapped(outcome):
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextlib.contextmanager
def as_reader_of(scene, outcome):
    """An error orders the streams that were current as it was raised. The reader's follow."""
    devices = scene.bench.devices[1:] if isinstance(outcome, Exception) else ()
    current = {}
    for device in devices:
        with contextlib.suppress(ab.DeviceError):
            current[device] = ab.current_stream(device).record()
    with scene.as_reader():
        for device, event in current.items():
            ab.current_stream(device).wait(event)
        yield


def wait(scene, future, pick=lambda value: value):
    scene.until_done(future)
    return scene.look(lambda: pick(future.wait(scene.patience)))


def result(scene, future):
    scene.until_finished(future)
    return scene.look(lambda: future.result(scene.patience))


def exception(scene, future):
    scene.until_done(future)
    return scene.look(lambda: unwrapped(future.exception() or future.wait(scene.patience)))


def awaiting(loop, adapt=lambda future: future):
    def read(scene, future):
        async def reader():
            try:
                outcome = await adapt(future)
            except Exception as error:
                outcome = error
            with as_reader_of(scene, outcome):
                return scene.look(partial(unwrapped, outcome))

        case = scene.case
        if case.way.is_lazy and (case.outcome.startswith("late") or case.layout.source == "cpu"):
            scene.until_done(future)  # Its function waits on the host, which would block the loop.
        seen = scene.bench.start_on(loop, reader)
        scene.until_finished(future)
        return seen.result(scene.patience)

    return read


def to_concurrent(scene, future):
    adapter = future.to_concurrent()
    scene.until_finished(future)
    return scene.look(lambda: adapter.result(scene.patience))


def callback(scene, future):
    inspect, seen = scene.look, []
    child = future.then(lambda parent: seen.append(inspect(parent.value)))
    scene.until_done(child)
    if not seen:
        raise AssertionError(f"the callback did not finish: {child.exception()!r}")
    child.exception()
    return seen.pop()


def later_task(scene, future):
    inspect, seen = scene.look, []
    child = scene.engine.submit(lambda value: seen.append(inspect(lambda: value)), future)
    scene.until_done(child)
    return seen.pop() if seen else wait(scene, child)


def later_run(scene, future):
    return wait(scene, scene.bench.copiers[scene.home].submit(future))


def gather(scene, future):
    return wait(scene, ab.gather([future]), lambda values: values[0])


def gather_outcomes(scene, future):
    outcomes = ab.gather([future], return_exceptions=True)
    scene.until_done(outcomes)
    (outcome,) = outcomes.wait(scene.patience)
    return scene.look(partial(unwrapped, outcome))


def collect_any(scene, future):
    return wait(scene, ab.collect_any([ab.Future(), future]))


WAYS_OF_READING = {
    "wait": wait,
    "result": result,
    "exception": exception,
    "await on asyncio": awaiting("asyncio"),
    "await on trio": awaiting("trio"),
    "to_asyncio": awaiting("asyncio", lambda future: future.to_asyncio()),
    "to_concurrent": to_concurrent,
    "a callback": callback,
    "a later task": later_task,
    "a later run": later_run,
    "gather": gather,
    "gather with return_exceptions": gather_outcomes,
    "collect_any": collect_any,
}


def looping(return_exceptions=False, has_later_stage=False):
    """A loop waits for the device, so these run on a thread of their own."""

    def read(scene, stages):
        inspect, seen = scene.look, []
        later = [lambda value: seen.append(inspect(lambda: value))] if has_later_stage else []
        pipeline = ab.Pipeline(scene.engine, [*stages, *later])
        with scene.as_submitter():
            results = pipeline.map([scene.given], return_exceptions)
            scene.started.set()
            with contextlib.closing(results):
                try:
                    outcome = next(results)
                except Exception as error:
                    assert not return_exceptions, f"{error!r} was raised, and not yielded"
                    outcome = error
                with as_reader_of(scene, outcome):
                    return seen.pop() if seen else inspect(partial(unwrapped, outcome))

    return read


WAYS_OF_LOOPING = {
    "a loop": looping(),
    "a loop with return_exceptions": looping(return_exceptions=True),
    "a later stage": looping(has_later_stage=True),
}
