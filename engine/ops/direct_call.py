"""Calling a task and waiting for it, with no scheduler: for tracing and the interpreter."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Mapping
from typing import Any

import numpy as np

from anabranch.devices import (
    CPU,
    Device,
    DeviceError,
    current_stream,
    device_of,
    to_device,
    to_host,
)
from anabranch.devices.device import backend_of
from anabranch.devices.fence import all_arrays
from anabranch.devices.lease import Lease
from anabranch.devices.structure import ATOMS, map_leaves
from anabranch.devices.threads import spawn
from anabranch.engine.ir import Task
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ops.prim import COPY_INTO
from anabranch.futures import Future, as_future
from anabranch.futures.lowlevel import is_foreign_future


def call_directly(
    task: Task, device: Device | None, arguments: Mapping[str, Any]
) -> tuple[Any, frozenset[str]]:
    """Run `task` on host arguments, on its device if that is here.

    Returns its result on the host, and the names of the arguments that it shares memory with.
    """
    if device is None or device is CPU or not _is_present(device):
        result = _call(task, arguments)
        return to_host(result), _shared_with(result, arguments)

    def upload(item: Any) -> Any:
        return to_device(item, device) if isinstance(item, np.ndarray | np.generic) else item

    with Lease(None, device=device):
        moved = map_leaves(dict(arguments), upload)
        result = _call(task, moved)
        for name in moved.keys() & task.op.writes:
            REGISTRY[COPY_INTO].kernel_for(np)(arguments[name], to_host(moved[name]))
        current_stream(device).synchronize()
        return to_host(result), _shared_with(result, moved)


def _memories(value: Any) -> set[int]:
    arrays = all_arrays(value)
    found = {id(backend_of(device_of(array) or CPU).memory_of(array)) for array in arrays}
    return found if type(value) in ATOMS else found | {id(value)}


def _shared_with(result: Any, arguments: Mapping[str, Any]) -> frozenset[str]:
    returned = _memories(result)
    return frozenset(name for name, given in arguments.items() if returned & _memories(given))


def _is_present(device: Device) -> bool:
    try:
        backend_of(device)
    except DeviceError:
        return False  # `placement` may yet map it to one that is.
    return True


def _call(task: Task, arguments: Mapping[str, Any]) -> Any:
    args, kwargs = task.op.arrange(arguments)
    result = task.fn(*args, **kwargs)
    if isinstance(result, Future) or is_foreign_future(result):
        return as_future(result).to_concurrent().result()
    return _finish(result) if inspect.isawaitable(result) else result


def _finish(awaitable: Awaitable[Any]) -> Any:
    """Run it on a loop and a thread of its own, since the caller's loop is blocked by tracing."""
    import asyncio

    outcome: Future[Any] = Future()

    async def run() -> None:
        try:
            outcome.set_result(await awaitable)
        except BaseException as error:
            outcome.set_exception(error)

    spawn(lambda: asyncio.run(run()))
    return outcome.to_concurrent().result()
