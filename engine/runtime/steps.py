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
from anabranch.devices.fence import Fence, device_arrays, merge_fences, record_fence
from anabranch.devices.foreign import foreign_in
from anabranch.devices.lease import Lease
from anabranch.devices.reach import arrays_of
from anabranch.devices.stream import current_backend_stream, entered_device
from anabranch.devices.structure import map_leaves
from anabranch.devices.transfer import bring
from anabranch.engine.ir.task import Task, Turnstile
from anabranch.engine.ordering.access import enclosing
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.waits import device_done, download, finish, is_deferred
from anabranch.futures.lowlevel import SUCCEEDED, completion_of


def settle(
    strand_run: StrandRun, result: Any, lease: Lease | None = None, writes: bool = False
) -> Steps[Any]:
    """Finish with what a task has returned: a future, a coroutine, or other streams' arrays."""
    if is_deferred(result):
        future = yield from finish(
            result, strand_run.run.scheduler, lease, enclosing.get() if writes else None
        )
        _follow(strand_run, lease, future.fence)
        return (
            future.settled_value
            if future.settle_state == SUCCEEDED
            else future.settled_value.throw()
        )
    if lease is not None:
        own = None if lease.has_state else strand_run.strand.device
        strays = [array for array in device_arrays(result) if device_of(array) is not own]
        if (foreign := foreign_in(result)) and strand_run.stream:
            strand_run.borrowed.append(foreign)
        more = record_fence(strays, lease.fence, foreign) if strays or foreign else None
        _follow(strand_run, lease, more)
    return result


def _follow(strand_run: StrandRun, lease: Lease | None, more: Fence | None) -> None:
    work = merge_fences([lease.fence if lease and lease.reaches_a_device else None, more])
    if work is not None:
        strand_run.run.note_work(work)
        strand_run.follow(work)


def call_task(
    task: Task, fn: Callable[..., Any], strand_run: StrandRun, /, *args: Any, **kwargs: Any
) -> Steps[Any]:
    run = strand_run.run
    yield from checked(strand_run)
    if task.blocking:
        run.scheduler.blocking_workers.require_thread()
        yield run.scheduler.blocking_workers
    lease = _lease_for(task, strand_run, (args, kwargs)) if run.tracks_devices else None
    try:
        if lease:
            run.leases[lease] = None
        with lease or contextlib.nullcontext():
            result = fn(*args, **kwargs)
        if lease:
            yield from device_done(lease.fence.on_host())
        if task.blocking:
            yield run.scheduler.workers
        result = yield from settle(strand_run, result, lease, bool(task.op.writes))
        if task.turnstile:
            run.note_call(task.turnstile)
        return result
    finally:
        if lease:
            if lease.reaches_a_device:
                run.note_work(lease.fence)
            del run.leases[lease]


def _lease_for(task: Task, strand_run: StrandRun, arguments: object) -> Lease:
    after, turnstile = strand_run.fence, task.turnstile
    if turnstile:  # It leaves the strand's stream for its own.
        after = merge_fences([strand_run.work_so_far(), arrays_of(arguments)])
    return Lease(
        after,
        origin=strand_run.run.origin,
        code=[task.fn],
        device=strand_run.strand.device,
        stream=strand_run.stream,
        state_streams=turnstile.streams if turnstile else None,
    )


def checked(strand_run: StrandRun) -> Steps[None]:
    """Wait until the checks behind this point have passed, and raise the error of one that fails.

    Without that, a wrong value would reach what no later error can take back.
    """
    strand_run.send_checks()
    if strand_run.fence is not None and (verdict := strand_run.fence.verdict()):
        yield from device_done(verdict)


def call_checked(
    kernel: Callable[..., Any], strand_run: StrandRun, /, *args: Any, **kwargs: Any
) -> Steps[Any]:
    """For a node that writes the caller's arrays or the program's state."""

    def wait_for_verdict(flags: Array, error: Exception) -> None:
        check = FlagCheck(flags, error)
        send([check])
        completion_of(Fence(check.events, checks=[check])).wait()

    yield from checked(strand_run)
    outer, collector.collect = collector.collect, wait_for_verdict
    try:
        return kernel(*args, **kwargs)
    finally:
        collector.collect = outer


def in_turn(
    first_uses: Sequence[Turnstile],
    last_uses: Sequence[Turnstile],
    steps: Callable[..., Steps[Any]],
    strand_run: StrandRun,
    /,
    *args: Any,
    **kwargs: Any,
) -> Steps[Any]:
    """A run holds an ordered task from the first node that calls it to the end of the last."""
    turns = strand_run.run.turns
    for turnstile in first_uses:
        strand_run.follow((yield from turns[turnstile].come()))
        strand_run.run.require_whole_state()
    result = yield from steps(strand_run, *args, **kwargs)
    for turnstile in last_uses:
        strand_run.run.pass_turn(turnstile, strand_run.work_so_far())
    if strand_run.frame.budget:  # An ordered task's arrays are held until its stream has passed.
        yield from device_done(strand_run.work_so_far())
    return result


def to_host(strand_run: StrandRun, value: Any) -> Steps[Any]:
    strand_run.send_checks()
    return download(value, strand_run.fence)


def to_current_device(is_tensor: bool, value: Any) -> Any:
    # A reduction on the host gives a NumPy scalar, which a device wants as an array.
    value = np.asarray(value) if is_tensor and isinstance(value, np.generic) else value
    return map_leaves(value, partial(bring, stream=current_backend_stream(entered_device())))


def by_way_of_host(move: Callable[[Any], Any], strand_run: StrandRun, value: Any) -> Steps[Any]:
    """For a graph with both real and simulated GPUs, between which there is no direct copy."""
    strand_run.send_checks()
    own_kind = [strand_run.strand.device.kind]
    return move((yield from download(value, strand_run.fence, own_kind)))
