"""The user code of the matrix, the ways for it to capture arrays, and its serial answer."""

import asyncio
import contextlib
from typing import ClassVar

import numpy as np
import trio

import anabranch as ab
from anabranch.devices import device

SIZE = 4
INPUT, STATE, WEIGHTS = 3, 5, 7  # What is written into each array just before the submit.
BAD_INDEX = np.array([0, 1, 2, SIZE])


class Scenes:
    """Code finds its scene here. No search for captured arrays enters a class."""

    by_number: ClassVar = {}


def device_of(array):
    return device.device_of(array) or ab.Device("cpu")


def beside(array):
    """Make the device of `array` current, on the stream that is current there already."""
    is_on_host = isinstance(array, np.ndarray)
    return contextlib.nullcontext() if is_on_host else ab.current_stream(device_of(array))


def write_input(case, x):
    if case.writes_input:
        x *= 2


def write_state(case, state, weights):
    with beside(state):
        target = state if case.way.has_state else state.copy()
        target += weights


def compute(case, x, state, weights):
    y = x + 1
    write_input(case, x)
    write_state(case, state, weights)
    return y + x


def body(number, x, state, weights):
    scene = Scenes.by_number[number]
    with scene.running(), contextlib.ExitStack() as stack:
        with scene.queuing():
            x = scene.received(x)
            if scene.case.waits_itself:
                stack.enter_context(beside(x))
            y = compute(scene.case, x, state, weights)
            del state, weights
        return scene.end(y)


async def in_turn(*helpers):
    for helper in helpers:
        await helper()


async def under_gather(*helpers):
    await asyncio.gather(*(helper() for helper in helpers))


async def in_task_group(*helpers):
    async with asyncio.TaskGroup() as group:
        for helper in helpers:
            group.create_task(helper())


async def in_nursery(*helpers):
    async with trio.open_nursery() as nursery:
        for helper in helpers:
            nursery.start_soon(helper)


async def async_body(number, x, captured):
    """`body`, with its writes in helpers that give way to the loop first."""
    scene = Scenes.by_number[number]
    case = scene.case
    sleep = trio.sleep if case.way.loop == "trio" else asyncio.sleep

    async def first():
        await sleep(0)
        write_input(case, x)

    async def second():
        await sleep(0)
        write_state(case, *captured())

    with scene.running():
        with scene.queuing():
            x = scene.received(x)
            y = x + 1
            await case.way.helpers(first, second)
            y = y + x
        return await scene.end_async(y)


# Each of these gives the code as a function and as a coroutine function, and a setter of weights.


def in_a_closure(number, state, weights):
    def function(x):
        return body(number, x, state, weights)

    async def coroutine(x):
        return await async_body(number, x, lambda: (state, weights))

    def replace(new):
        nonlocal weights
        weights = new

    return function, coroutine, replace


def in_a_dict(number, state, weights):
    model = {"state": state, "weights": weights}

    def function(x):
        return body(number, x, model["state"], model["weights"])

    async def coroutine(x):
        return await async_body(number, x, model.values)

    return function, coroutine, lambda new: model.update(weights=new)


class Model:
    def __init__(self, number, state, weights):
        self.number, self.state, self.weights = number, state, weights

    def function(self, x):
        return body(self.number, x, self.state, self.weights)

    async def coroutine(self, x):
        return await async_body(self.number, x, lambda: (self.state, self.weights))

    def replace(self, new):
        self.weights = new


def in_self(number, state, weights):
    model = Model(number, state, weights)
    return model.function, model.coroutine, model.replace


CAPTURES = {"a closure": in_a_closure, "a dict": in_a_dict, "self": in_self}


def look_up(table, index):
    return np.take(table, index)


def serially(case):
    """The type of the error, or None, and the input, state and value that a reader finds."""
    x, state, weights = (np.full(SIZE, float(fill)) for fill in (INPUT, STATE, WEIGHTS))
    try:
        if case.outcome == "late error in the input":
            look_up(x, BAD_INDEX)
        y = compute(case, x, state, weights)
        if case.outcome == "late error":
            look_up(y, BAD_INDEX)
    except IndexError:
        return IndexError, [x.tolist(), state.tolist()]
    errors = {"error": ValueError, "cancel": ab.FutureCancelled}
    if case.layout.home != "cpu":
        errors["fault"] = ab.DeviceError
    if case.outcome in errors:
        return errors[case.outcome], [x.tolist(), state.tolist()]
    return None, [x.tolist(), state.tolist(), y.tolist()]
