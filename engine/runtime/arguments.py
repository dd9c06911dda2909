"""What a submission inherits from its caller: futures to wait for, and streams to follow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from anabranch.devices import CPU, Device
from anabranch.devices.fence import Fence, capture, device_arrays, join
from anabranch.devices.stream import current_lane
from anabranch.devices.structure import ATOMS, map_leaves
from anabranch.futures import Future

T = TypeVar("T")

PLAIN = ATOMS | {np.ndarray}


def futures_in(arguments: object) -> list[Future[Any]]:
    found = []

    def note(item: Any) -> Any:
        if isinstance(item, Future):
            found.append(item)
        return item

    map_leaves(arguments, note, in_dataclasses=False)
    return found


def with_values(arguments: T) -> T:
    """`arguments` with each future, which has succeeded, replaced by its value."""

    def replace(item: Any) -> Any:
        return item.value() if isinstance(item, Future) else item

    return map_leaves(arguments, replace, in_dataclasses=False)  # type: ignore[no-any-return]


def callers_work(arguments: object, task_devices: Iterable[Device]) -> Fence | None:
    """The work on this thread's current streams that a submission must follow.

    That is the streams of its arrays, and those of its tasks' devices, because a task may read
    arrays that it has captured.
    """
    fence = capture(device_arrays(arguments))
    covered = fence.devices() if fence else []
    lanes = [current_lane(d) for d in task_devices if d is not CPU and d not in covered]
    events = [event for lane in lanes if (event := lane.unfinished_work())]
    return join([fence, Fence(events)]) if events else fence
