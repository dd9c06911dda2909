"""What generated functions call for nodes that may wait: tasks, downloads and control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices import device_of
from anabranch.devices.fence import capture, device_arrays
from anabranch.devices.stream import current_lane, entered_device
from anabranch.devices.structure import map_leaves
from anabranch.devices.transfer import bring
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.runtime.frames import Activation
from anabranch.engine.runtime.waits import Steps, download, finish, is_deferred, landed


def settle(activation: Activation, result: Any) -> Steps[Any]:
    """Finish with what a task has returned: a future, a coroutine, or other devices' arrays."""
    run = activation.run
    if is_deferred(result):
        future = yield from finish(result, run.core, activation.work_so_far())
        result = future.value()
        activation.follow(future._fence)
    elif run.tracks_devices:
        own = activation.strand.device
        if strays := [array for array in device_arrays(result) if device_of(array) is not own]:
            activation.follow(capture(strays))
    return result


def call_task(
    fn: Callable[..., Any], blocking: bool, activation: Activation, /, *args: Any, **kwargs: Any
) -> Steps[Any]:
    core = activation.run.core
    if blocking:
        core.blocking_workers.require_thread()
        yield core.blocking_workers
    result = fn(*args, **kwargs)
    if blocking:
        yield core.workers
    return (yield from settle(activation, result))


def in_turn(
    first_uses: Sequence[Turnstile],
    last_uses: Sequence[Turnstile],
    steps: Callable[..., Steps[Any]],
    activation: Activation,
    /,
    *args: Any,
    **kwargs: Any,
) -> Steps[Any]:
    """A run holds an ordered task from the first node that calls it to the end of the last."""
    turns = activation.run.turns
    for turnstile in first_uses:
        activation.follow((yield from turns[turnstile].come()))
    result = yield from steps(activation, *args, **kwargs)
    for turnstile in last_uses:
        turns[turnstile].end(activation.work_so_far())
    if activation.frame.window:  # An ordered task's arrays are held until its stream has passed.
        yield from landed(activation.work_so_far())
    return result


def to_host(activation: Activation, value: Any) -> Steps[Any]:
    return download(value, activation.fence)


def to_current_device(is_tensor: bool, value: Any) -> Any:
    # A reduction on the host gives a NumPy scalar, which a device wants as an array.
    value = np.asarray(value) if is_tensor and isinstance(value, np.generic) else value
    return map_leaves(value, partial(bring, lane=current_lane(entered_device())))


def by_way_of_host(move: Callable[[Any], Any], activation: Activation, value: Any) -> Steps[Any]:
    """For a graph with both real and simulated GPUs, between which there is no direct copy."""
    own_kind = [activation.strand.device.kind]
    return move((yield from download(value, activation.fence, own_kind)))


def new_generator(activation: Activation) -> Any:
    """A generator for one draw. One that lived longer would be shared between streams."""
    seed = int(activation.run.seeds().integers(1 << 63))
    return activation.strand.device.xp.random.default_rng(seed)
