"""What generated functions call for nodes that may wait: tasks, downloads and control flow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices import device_of
from anabranch.devices.backend import Array
from anabranch.devices.checks import FlagCheck, collector, send
from anabranch.devices.fence import Fence, capture, device_arrays, join
from anabranch.devices.foreign import foreign_in
from anabranch.devices.lease import Lease
from anabranch.devices.reach import arrays_of
from anabranch.devices.stream import current_lane, entered_device
from anabranch.devices.structure import map_leaves
from anabranch.devices.transfer import bring
from anabranch.engine.ir.task import Task, Turnstile
from anabranch.engine.ops.draws import CounterGenerator
from anabranch.engine.ordering.access import enclosing
from anabranch.engine.runtime.frames import Activation
from anabranch.engine.runtime.waits import Steps, download, finish, is_deferred, landed
from anabranch.futures.future import SUCCEEDED, landing_of


def settle(
    activation: Activation, result: Any, lease: Lease | None = None, writes: bool = False
) -> Steps[Any]:
    """Finish with what a task has returned: a future, a coroutine, or other streams' arrays."""
    if is_deferred(result):
        future = yield from finish(
            result, activation.run.core, lease, enclosing.get() if writes else None
        )
        _follow(activation, lease, future._fence)
        return future._value if future._state == SUCCEEDED else future._value.throw()
    if lease is not None:
        own = None if lease.has_state else activation.strand.device
        strays = [array for array in device_arrays(result) if device_of(array) is not own]
        if (foreign := foreign_in(result)) and activation.lane:
            activation.borrowed.append(foreign)
        more = capture(strays, lease.fence, foreign) if strays or foreign else None
        _follow(activation, lease, more)
    return result


def _follow(activation: Activation, lease: Lease | None, more: Fence | None) -> None:
    work = join([lease.fence if lease and lease.reaches_a_device else None, more])
    if work is not None:
        activation.run.note_work(work)
        activation.follow(work)


def call_task(
    task: Task, fn: Callable[..., Any], activation: Activation, /, *args: Any, **kwargs: Any
) -> Steps[Any]:
    run = activation.run
    yield from checked(activation)
    if task.blocking:
        run.core.blocking_workers.require_thread()
        yield run.core.blocking_workers
    lease = _lease_for(task, activation, (args, kwargs)) if run.tracks_devices else None
    try:
        if lease:
            run.leases[lease] = None
        with lease or contextlib.nullcontext():
            result = fn(*args, **kwargs)
        if lease:
            yield from landed(lease.fence.on_host())
        if task.blocking:
            yield run.core.workers
        result = yield from settle(activation, result, lease, bool(task.op.writes))
        if task.turnstile:
            run.note_call(task.turnstile)
        return result
    finally:
        if lease:
            if lease.reaches_a_device:
                run.note_work(lease.fence)
            del run.leases[lease]


def _lease_for(task: Task, activation: Activation, arguments: object) -> Lease:
    after, turnstile = activation.fence, task.turnstile
    if turnstile:  # It leaves the strand's stream for its own.
        after = join([activation.work_so_far(), arrays_of(arguments)])
    return Lease(
        after,
        origin=activation.run.origin,
        code=[task.fn],
        device=activation.strand.device,
        lane=activation.lane,
        state_lanes=turnstile.lanes if turnstile else None,
    )


def checked(activation: Activation) -> Steps[None]:
    """Wait until the checks behind this point have passed, and raise the error of one that fails.

    Without that, a wrong value would reach what no later error can take back.
    """
    activation.send_checks()
    if activation.fence is not None and (verdict := activation.fence.verdict()):
        yield from landed(verdict)


def call_checked(
    kernel: Callable[..., Any], activation: Activation, /, *args: Any, **kwargs: Any
) -> Steps[Any]:
    """For a node that writes the caller's arrays or the program's state."""

    def wait_for_verdict(flags: Array, error: Exception) -> None:
        check = FlagCheck(flags, error)
        send([check])
        landing_of(Fence(check.events, checks=[check])).wait()

    yield from checked(activation)
    outer, collector.collect = collector.collect, wait_for_verdict
    try:
        return kernel(*args, **kwargs)
    finally:
        collector.collect = outer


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
        activation.run.require_whole_state()
    result = yield from steps(activation, *args, **kwargs)
    for turnstile in last_uses:
        activation.run.pass_turn(turnstile, activation.work_so_far())
    if activation.frame.window:  # An ordered task's arrays are held until its stream has passed.
        yield from landed(activation.work_so_far())
    return result


def to_host(activation: Activation, value: Any) -> Steps[Any]:
    activation.send_checks()
    return download(value, activation.fence)


def to_current_device(is_tensor: bool, value: Any) -> Any:
    # A reduction on the host gives a NumPy scalar, which a device wants as an array.
    value = np.asarray(value) if is_tensor and isinstance(value, np.generic) else value
    return map_leaves(value, partial(bring, lane=current_lane(entered_device())))


def by_way_of_host(move: Callable[[Any], Any], activation: Activation, value: Any) -> Steps[Any]:
    """For a graph with both real and simulated GPUs, between which there is no direct copy."""
    activation.send_checks()
    own_kind = [activation.strand.device.kind]
    return move((yield from download(value, activation.fence, own_kind)))


def new_generator(is_users: bool, activation: Activation) -> Any:
    """A generator for one draw. One that lived longer would be shared between streams.

    A user's operator may call any method of the array library's own.
    """
    seed, device = int(activation.run.seeds().integers(1 << 63)), activation.strand.device
    if device.kind == "cuda" and not is_users:
        return CounterGenerator(device.xp, seed)
    return device.xp.random.default_rng(seed)
