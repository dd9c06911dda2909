"""What jobs and strands both wait for: a task's deferred result, the device, and downloads."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from contextvars import copy_context
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

from anabranch.devices import device_of
from anabranch.devices.fence import Fence, device_arrays
from anabranch.devices.lease import Lease
from anabranch.devices.structure import map_leaves
from anabranch.devices.transfer import start_download
from anabranch.engine.ir.task import Task
from anabranch.engine.ordering.access import Access, follow_finished_writes
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.threads.timing import current
from anabranch.futures import Future, as_future
from anabranch.futures.lowlevel import (
    CoroutineFuture,
    completion_of,
    discard,
    home_loop,
    is_foreign_future,
    local,
    may_be_filling,
    needs,
    wait_shielded,
)

T = TypeVar("T")

COROUTINE = "a coroutine"  # The reason for a pause, during which a task goes on elsewhere.
_OUR_GENERATORS = "anabranch.engine."  # How the names of their modules begin.


def is_coroutine_function(fn: Any) -> bool:
    """Tasks and callable objects too. `inspect` would take a third as long as a whole submit."""
    while (kind := type(fn)) is not FunctionType:
        if kind is BuiltinFunctionType or kind is type:
            return False
        if kind is MethodType:
            fn = fn.__func__
        elif isinstance(fn, partial):
            fn = fn.func
        elif isinstance(fn, Task):
            fn = fn.fn
        elif hasattr(fn, "__code__"):  # Such as one that Cython has compiled.
            return inspect.iscoroutinefunction(fn)
        elif type(fn := kind.__call__) is not FunctionType:
            return False
    return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)


def is_deferred(result: object) -> bool:
    """Whether a task has returned a future or a coroutine, and so has not finished."""
    return isinstance(result, Future) or inspect.iscoroutine(result) or is_foreign_future(result)


def finish(
    result: Any, scheduler: Scheduler, lease: Lease | None, writer: Access | None = None
) -> Steps[Future[Any]]:
    """Wait for a task's deferred result. A coroutine runs on its home loop, or the engine's own."""
    if not inspect.iscoroutine(result):
        future = as_future(result)
        if not future.settle_state and needs(future, local.thread.work):
            raise RuntimeError(
                "a task returned its own future, or one that waits for it: it would hang"
            )
        if writer is not None:
            writer.last_until(future)
        yield from until(future)
        return future
    try:
        loop = home_loop.get() or scheduler.own_loop()
    except BaseException:
        discard(result)
        raise
    future = CoroutineFuture(loop, local.thread.work)
    scheduler.coroutines[future] = False
    try:
        future.start(result, lease, copy_context())
        scheduler.coroutines[future] = True
        scheduler.abandon_if_blocked(future)
        yield from until(future.ended, is_sure=True, cancels=future, reason=COROUTINE)
        yield from until(future, is_sure=True)  # Its value may be host memory, still filling.
    finally:
        del scheduler.coroutines[future]
    return future


def device_done(fence: Fence | None) -> Steps[None]:
    """Wait for the device work behind `fence`, and raise its error."""
    completion = completion_of(fence)
    yield from until(completion, is_sure=True, reason="the device")
    completion.value()
    for event in fence.events if fence else ():
        event.acknowledge()


def download(value: T, after: Fence | None, except_kinds: Collection[str] = ()) -> Steps[T]:
    """`value` with its arrays in host memory. They are ready on their devices after `after`."""

    def is_wanted(item: Any) -> bool:
        device = device_of(item)
        return device is not None and device.kind not in except_kinds

    def start() -> Any:
        return map_leaves(value, lambda x: start_download(x) if is_wanted(x) else x)

    if devices := [device_of(array) for array in device_arrays(value) if is_wanted(array)]:
        homes = list(filter(None, devices))
        with Lease(after, device=homes[0], devices=homes) as lease:
            track = current.track
            value = start() if track is None else track.time_download(start, devices)
        yield from device_done(lease.fence)
    elif not except_kinds and after and after.events and may_be_filling(value):
        yield from device_done(after)
    return value


async def await_or_cancel(future: Future[T], writes_ended: Future[None] | None) -> T:
    """Cancelling the awaiter cancels `future`, and raises only once its writes have ended."""
    try:
        return await future
    except GeneratorExit:  # It is being thrown away, and may not await again.
        writes_ended = None
        raise
    finally:
        future.cancel()
        del future  # An error's traceback keeps this frame.
        if writes_ended is not None:
            await wait_shielded(writes_ended)
            follow_finished_writes()


def unwrapped(error: BaseException) -> BaseException:
    """A task's own StopIteration, where one of our generators has turned it into RuntimeError."""
    cause = error.__cause__
    if type(error) is RuntimeError and isinstance(cause, StopIteration) and cause.__traceback__:
        module = cause.__traceback__.tb_frame.f_globals.get("__name__", "")
        if module.startswith(_OUR_GENERATORS):
            return cause
    return error
